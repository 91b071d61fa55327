//! Reads machines, also while a zone is disrupted.
//!
//! A filter is the better way to ask, since an unknown ID does not fail it. But while any zone is
//! disrupted, EC2 answers only a request that lists its machines by ID, and has none in that zone.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use aws_sdk_ec2::Client;
use aws_sdk_ec2::error::ProvideErrorMetadata;
use aws_sdk_ec2::operation::describe_instances::builders::DescribeInstancesFluentBuilder as Request;
use aws_sdk_ec2::types as ec2;

use super::pages::{self, PAGE, filter};
use super::{fault, spot, translate};
use crate::cloud::{Answers, Result};
use crate::runtime::{self, lock};
use crate::safety::{CloudFault, FaultKind, Instance, InstanceId, Lookup};

pub const ACTION: &str = "ec2:DescribeInstances";

/// How long after a failure we still ask as if a zone were disrupted.
const OUTAGE_LASTS: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct InstanceReader {
    failed_at: Mutex<Option<Instant>>,
}

struct DescribeError {
    fault: CloudFault,
    /// EC2's message, if it rejects some of the IDs, which it names. Like all its messages, it must
    /// never be shown.
    invalid_ids: Option<String>,
}

impl From<CloudFault> for DescribeError {
    fn from(fault: CloudFault) -> Self {
        Self {
            fault,
            invalid_ids: None,
        }
    }
}

impl InstanceReader {
    pub fn suspects_an_outage(&self) -> bool {
        lock(&self.failed_at).is_some_and(|at| runtime::instant() < at + OUTAGE_LASTS)
    }

    pub async fn read(
        &self,
        client: &Client,
        ids: &[InstanceId],
    ) -> Result<Answers<InstanceId, Instance>> {
        if !self.suspects_an_outage() {
            match self.by_filter(client, ids).await {
                Ok(records) => return answers(client, ids, &records, None).await,
                Err(fault) if may_be_an_outage(&fault) => {}
                Err(fault) => return Err(fault),
            }
        }
        let mut records = self.by_id(client, ids).await?;
        let is_listed = |id: &str| records.iter().any(|it| it.instance_id() == Some(id));
        let mut missing = ids.to_vec();
        missing.retain(|id| !is_listed(id.as_str()));
        // AWS does not say which error a machine in the disrupted zone gives, so only a filter's
        // answer can show that one does not exist.
        let doubt = match self.by_filter(client, &missing).await {
            Ok(more) => {
                records.extend(more);
                None
            }
            Err(fault) if fault.kind == FaultKind::Throttled => return Err(fault),
            Err(fault) => Some(fault),
        };
        answers(client, ids, &records, doubt).await
    }

    async fn by_filter(&self, client: &Client, ids: &[InstanceId]) -> Result<Vec<ec2::Instance>> {
        let request = (client.describe_instances())
            .filters(filter("instance-id", ids.iter().map(InstanceId::as_str)))
            .max_results(PAGE);
        self.send(request, ids).await.map_err(|it| it.fault)
    }

    /// If EC2 rejects some of the IDs as invalid, it is asked once more without them.
    async fn by_id(&self, client: &Client, ids: &[InstanceId]) -> Result<Vec<ec2::Instance>> {
        let listing = |ids: &[InstanceId]| {
            let ids = ids.iter().map(|it| it.as_str().to_owned()).collect();
            client.describe_instances().set_instance_ids(Some(ids))
        };
        let invalid_ids = match self.send(listing(ids), ids).await {
            Ok(records) => return Ok(records),
            Err(failure) => failure.invalid_ids.ok_or(failure.fault)?,
        };
        let mut rest = ids.to_vec();
        rest.retain(|id| !invalid_ids.contains(id.as_str()));
        match self.send(listing(&rest), &rest).await {
            Err(failure) if failure.invalid_ids.is_some() => Ok(Vec::new()),
            answer => answer.map_err(|it| it.fault),
        }
    }

    async fn send(
        &self,
        request: Request,
        ids: &[InstanceId],
    ) -> Result<Vec<ec2::Instance>, DescribeError> {
        // With no ID the whole account would be listed.
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        // An account can hide the machines that AWS manages for it; hidden must not read as gone.
        let request = request.include_managed_resources(true);
        let page = |token| {
            let sent = request.clone().set_next_token(token).send();
            async {
                let page = sent.await.map_err(|error| DescribeError {
                    fault: fault::of(ACTION, &error),
                    invalid_ids: (error.code())
                        .filter(|it| it.starts_with("InvalidInstanceID."))
                        .map(|_| error.message().unwrap_or_default().to_owned()),
                })?;
                Ok((page.reservations, page.next_token))
            }
        };
        let reservations = pages::all(ACTION, page)
            .await
            .inspect_err(|it: &DescribeError| {
                if it.invalid_ids.is_none() && may_be_an_outage(&it.fault) {
                    *lock(&self.failed_at) = Some(runtime::instant());
                }
            })?;
        let records = reservations.into_iter().filter_map(|it| it.instances);
        Ok(records.flatten().collect())
    }
}

fn may_be_an_outage(fault: &CloudFault) -> bool {
    matches!(fault.kind, FaultKind::Unanswered | FaultKind::Rejected)
}

/// An ID that has no record does not exist, unless the read that would prove it failed with
/// `doubt`.
async fn answers(
    client: &Client,
    ids: &[InstanceId],
    records: &[ec2::Instance],
    doubt: Option<CloudFault>,
) -> Result<Answers<InstanceId, Instance>> {
    let requests = spot::SpotRequests::read(client, records).await;
    let absent = doubt.map_or(Lookup::NotFound, Lookup::Failed);
    let absent = ids.iter().map(|id| Ok((id.clone(), absent.clone())));
    let found = records.iter().map(|record| {
        let id = record.instance_id().map(InstanceId::new);
        let id = id.ok_or_else(|| CloudFault::malformed(ACTION))?;
        let lookup = match requests.of(record) {
            Ok(request) => Lookup::Found(translate::instance(&id, record, request)),
            Err(fault) => Lookup::Failed(fault),
        };
        Ok((id, lookup))
    });
    absent.chain(found).collect()
}
