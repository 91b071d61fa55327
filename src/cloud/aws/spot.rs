//! Spot requests, which alone tell whether an interrupted machine was stopped or hibernated.

use aws_sdk_ec2::Client;
use aws_sdk_ec2::types::{self as ec2, SpotInstanceRequest};

use super::pages::{self, PAGE, filter};
use super::{fault, translate};
use crate::cloud::Result;

const ACTION: &str = "ec2:DescribeSpotInstanceRequests";

pub struct SpotRequests(Result<Vec<SpotInstanceRequest>>);

impl SpotRequests {
    /// Reads the requests of the Spot machines that are stopped or stopping. Usually there are
    /// none.
    pub async fn read(client: &Client, machines: &[ec2::Instance]) -> Self {
        let ids: Vec<_> = machines.iter().filter_map(needed_for).collect();
        Self(match ids.is_empty() {
            true => Ok(Vec::new()),
            false => describe(client, &ids).await,
        })
    }

    /// A failed read fails only the machines whose state depends on it.
    pub fn of(&self, machine: &ec2::Instance) -> Result<Option<&SpotInstanceRequest>> {
        let Some(id) = needed_for(machine) else {
            return Ok(None);
        };
        let mut requests = self.0.as_ref().map_err(Clone::clone)?.iter();
        Ok(requests.find(|it| it.spot_instance_request_id() == Some(id)))
    }
}

/// Asks for a request that does not exist, to see whether we may ask.
pub async fn check_access(client: &Client) -> Result<()> {
    describe(client, &["sir-00000000"]).await.map(drop)
}

fn needed_for(machine: &ec2::Instance) -> Option<&str> {
    let is_down = matches!(translate::state_name(machine), "stopped" | "stopping");
    machine.spot_instance_request_id().filter(|_| is_down)
}

async fn describe(client: &Client, ids: &[&str]) -> Result<Vec<SpotInstanceRequest>> {
    let request = (client.describe_spot_instance_requests())
        .filters(filter("spot-instance-request-id", ids.iter().copied()))
        .max_results(PAGE);
    let page = |token| {
        let sent = request.clone().set_next_token(token).send();
        async {
            let page = sent.await.map_err(|error| fault::of(ACTION, &error))?;
            Ok((page.spot_instance_requests, page.next_token))
        }
    };
    pages::all(ACTION, page).await
}
