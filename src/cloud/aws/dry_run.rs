//! EC2's DryRun, which answers with an error whether or not the call is allowed.

use std::error::Error;

use aws_sdk_ec2::Client;
use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};

use super::fault;
use crate::cloud::{DryRun, DryRunResult};
use crate::safety::CloudFault;

pub const PROBE: &str = "ec2:DescribeVolumes";

pub async fn dry_run(client: &Client, change: DryRun<'_>) -> Result<DryRunResult, CloudFault> {
    // An endpoint that only resembles EC2 may ignore DryRun, and would really make the change.
    let probe = client.describe_volumes().max_results(5).dry_run(true);
    if answer(PROBE, probe.send().await)? == DryRunResult::NoDryRun {
        return Ok(DryRunResult::NoDryRun);
    }
    match change {
        DryRun::Detach(volume, instance) => {
            let request = (client.detach_volume().dry_run(true))
                .volume_id(volume.as_str())
                .instance_id(instance.as_str());
            answer("ec2:DetachVolume", request.send().await)
        }
        DryRun::Stop(instance) => {
            let request = (client.stop_instances().dry_run(true)).instance_ids(instance.as_str());
            answer("ec2:StopInstances", request.send().await)
        }
    }
}

fn answer<T, E: ProvideErrorMetadata + Error + 'static>(
    action: &'static str,
    result: Result<T, SdkError<E>>,
) -> Result<DryRunResult, CloudFault> {
    match result {
        Ok(_) => Ok(DryRunResult::NoDryRun),
        Err(error) if error.code() == Some("DryRunOperation") => Ok(DryRunResult::Allowed),
        Err(error) => Err(fault::of(action, &error)),
    }
}
