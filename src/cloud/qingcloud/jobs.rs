//! Detaches and stops, which QingCloud accepts at once and carries out later, as jobs.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::client::{Action, Client, Record};
use super::ids;
use super::sign::Query;
use crate::expiring_map::ExpiringMap;
use crate::runtime::{self, before, lock};
use crate::safety::{CloudFault, Detach, FaultKind, InstanceId, Now, Permit, VolumeId};

/// The pause before each look at a new job. One that outlasts them is looked at again only when the
/// same change is next asked for, because every look draws on the account's quota.
const FIRST_POLLS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
const FIRST_POLLS_TIMEOUT: Duration = Duration::from_secs(4);
/// A later look must leave most of the permit's life for the change that follows it.
const LATER_POLL_TIMEOUT: Duration = Duration::from_secs(2);

/// Longer than the longest pause between two requests for one change.
const REMEMBER: Duration = Duration::from_secs(15 * 60);

#[derive(Deserialize)]
struct Accepted {
    job_id: String,
}

#[derive(Deserialize)]
struct Job {
    job_id: String,
    status: String,
}

impl Record for Job {
    const LISTED_BY: Action = Action::DescribeJobs;
    const FILTER: &'static str = "jobs";
    const SET: &'static str = "job_set";

    fn id(&self) -> &str {
        &self.job_id
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum JobStatus {
    Running,
    Succeeded,
    Failed,
    Unknown,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    Detach(VolumeId, InstanceId),
    Stop(InstanceId),
}

impl Change {
    fn request(&self) -> (Action, Query) {
        match self {
            Self::Detach(volume, instance) => (
                Action::DetachVolumes,
                Query::default()
                    .with_list("volumes", &[volume.as_str()])
                    .with("instance", instance.as_str()),
            ),
            Self::Stop(instance) => (
                Action::StopInstances,
                Query::default()
                    .with_list("instances", &[instance.as_str()])
                    .with("force", 1),
            ),
        }
    }
}

/// The job of each change that we did not see end, with the time at which we last asked about it.
#[derive(Default)]
pub struct Jobs(Mutex<ExpiringMap<Change, (String, Instant)>>);

impl Jobs {
    pub async fn detach(&self, client: &Client, permit: &Permit<Detach>) -> Result<(), CloudFault> {
        let Detach {
            volume, instance, ..
        } = permit.action();
        let change = Change::Detach(volume.clone(), instance.clone());
        let advice = match permit.machine() {
            Some(it) if !it.state.cannot_write() => "unmount the disk or stop its machine",
            _ => "have QingCloud's support free the disk",
        };
        let failed = |job| failure(Action::DetachVolumes, job, advice);
        let earlier = match self.last_job(client, &change).await {
            Some((_, JobStatus::Running)) => return Ok(()),
            Some((job, JobStatus::Failed)) => Some(failed(job)),
            _ => None,
        };
        match (self.begin(client, change, permit.expires()).await?, earlier) {
            ((job, JobStatus::Failed), _) => Err(failed(job)),
            ((_, JobStatus::Succeeded), _) | (_, None) => Ok(()),
            // The new job may still land, so the caller must not take this for a refusal.
            (_, Some(fault)) => Err(CloudFault {
                kind: FaultKind::Unanswered,
                detail: format!("{}, and another has begun", fault.detail),
                ..fault
            }),
        }
    }

    /// If the last stop's job has failed since we looked, this returns that failure and sends
    /// nothing. The caller then knows that no stop is under way, and can fence another machine.
    pub async fn stop(
        &self,
        client: &Client,
        instance: &InstanceId,
        expires: Now,
    ) -> Result<(), CloudFault> {
        let change = Change::Stop(instance.clone());
        let latest = match self.last_job(client, &change).await {
            Some(earlier @ (_, JobStatus::Running | JobStatus::Failed)) => earlier,
            _ => self.begin(client, change, expires).await?,
        };
        match latest {
            (job, JobStatus::Failed) => Err(failure(
                Action::StopInstances,
                job,
                "stop the machine by hand",
            )),
            _ => Ok(()),
        }
    }

    /// What has become of the last job for `change`, if we did not see it end.
    async fn last_job(&self, client: &Client, change: &Change) -> Option<(String, JobStatus)> {
        let now = runtime::instant();
        let job = {
            let mut jobs = lock(&self.0);
            jobs.expire(now, |(_, asked)| now - *asked < REMEMBER);
            let (job, asked) = jobs.entries.get_mut(change)?;
            *asked = now;
            job.clone()
        };
        let progress = before(Some(now + LATER_POLL_TIMEOUT), poll(client, &job)).await?;
        if matches!(progress, JobStatus::Succeeded | JobStatus::Failed) {
            lock(&self.0).entries.remove(change);
        }
        Some((job, progress))
    }

    /// Asks for the change once, and follows its job for a few seconds.
    async fn begin(
        &self,
        client: &Client,
        change: Change,
        expires: Now,
    ) -> Result<(String, JobStatus), CloudFault> {
        let (action, query) = change.request();
        let Accepted { job_id } = client.call(action, query, Some(expires)).await?;
        if !ids::is_job(&job_id) {
            return Err(CloudFault::malformed(action.right()));
        }
        let began = runtime::instant();
        let progress = before(Some(began + FIRST_POLLS_TIMEOUT), follow(client, &job_id)).await;
        let progress = progress.unwrap_or(JobStatus::Unknown);
        let jobs = &mut lock(&self.0).entries;
        match progress {
            JobStatus::Succeeded | JobStatus::Failed => jobs.remove(&change),
            JobStatus::Running | JobStatus::Unknown => jobs.insert(change, (job_id.clone(), began)),
        };
        Ok((job_id, progress))
    }
}

async fn follow(client: &Client, job: &str) -> JobStatus {
    for pause in FIRST_POLLS {
        tokio::time::sleep(pause).await;
        match poll(client, job).await {
            JobStatus::Running => {}
            other => return other,
        }
    }
    JobStatus::Running
}

async fn poll(client: &Client, job: &str) -> JobStatus {
    let jobs = client.list::<Job>(&[job], Query::default()).await;
    let jobs = jobs.inspect_err(|fault| tracing::debug!(job, %fault, "cannot follow the job"));
    match jobs
        .unwrap_or_default()
        .get(job)
        .map(|it| it.status.as_str())
    {
        Some("pending" | "working") => JobStatus::Running,
        Some("successful") => JobStatus::Succeeded,
        Some("failed" | "done with failure") => JobStatus::Failed,
        _ => JobStatus::Unknown,
    }
}

fn failure(action: Action, job: String, advice: &str) -> CloudFault {
    let detail = format!("its job {job} failed (look it up in the console, then {advice})");
    CloudFault::new(action.right(), FaultKind::Rejected, detail)
}
