//! Whether the caller's cloud credentials can do what a controller must. Nothing is changed.

use super::findings::Finding;
use crate::admin::Inventory;
use crate::cloud::{Answers, Cloud, DryRunResult};
use crate::safety::{CloudFault, FaultKind, Instance, Lookup, Volume};

pub const CREDENTIALS: &str = "cloud_credentials";

/// `in_the_pod` is the command that runs this with the controller's credentials, unless these are.
pub async fn check(cloud: &Cloud, inventory: &Inventory, in_the_pod: Option<&str>) -> Vec<Finding> {
    let batch = cloud
        .volumes
        .limits()
        .batch
        .min(cloud.machines.limits().batch);
    let volume_ids = &inventory.volumes[..inventory.volumes.len().min(batch)];
    let instance_ids = &inventory.instances[..inventory.instances.len().min(batch)];
    if volume_ids.is_empty() || instance_ids.is_empty() {
        let message =
            "cloud rights were not checked: the driver has no volume, or no node, to try them on";
        return vec![Finding::warning(
            CREDENTIALS,
            message,
            "run check again once it has both",
        )];
    }
    let (volumes, instances) = futures::join!(
        cloud.volumes.volumes(volume_ids),
        cloud.machines.instances(instance_ids)
    );
    let volumes = volumes.and_then(|it| found(&it, volume_ids));
    let instances = instances.and_then(|it| found(&it, instance_ids));
    if let Err(fault) = &volumes
        && fault.kind == FaultKind::Unconfigured
    {
        return vec![unconfigured(fault, in_the_pod)];
    }
    let mut findings = vec![
        match in_the_pod {
            Some(command) => Finding::warning(
                CREDENTIALS,
                "the cloud is asked with your credentials, which may not be the controller's",
                format!("to test the controller's, run {command}"),
            ),
            None => Finding::ok(
                CREDENTIALS,
                "the cloud is asked with this pod's credentials",
            ),
        },
        visible("cloud_volumes", "volumes", volume_ids.len(), &volumes),
        visible("cloud_machines", "machines", instance_ids.len(), &instances),
    ];
    if instances.is_ok()
        && let Err(fault) = cloud.machines.check_hibernation_reads().await
    {
        let condition = ", if any node is a Spot machine that can be stopped or hibernated";
        findings.push(failed("cloud_hibernation", &fault, condition).failing_if(false));
    }
    let (volumes, instances) = (volumes.unwrap_or_default(), instances.unwrap_or_default());
    // A policy may depend on tags, so only the cluster's own resources show what it allows.
    if let Some((volume, instance)) = volumes.first().zip(instances.first()) {
        findings.push(may_detach(cloud, volume, instance).await);
        findings.push(may_stop(cloud, instance).await);
    }
    findings
}

pub fn unconfigured(fault: &CloudFault, in_the_pod: Option<&str>) -> Finding {
    let message = format!("cloud rights were not checked: {}", fault.detail);
    match in_the_pod {
        Some(command) => Finding::warning(CREDENTIALS, message, format!("run {command}")),
        None => Finding::failed(
            CREDENTIALS,
            message,
            "give our container the driver's credentials and settings: its variables, its mounts, and its configuration file as --cloud-config",
        ),
    }
}

/// Some clouds are asked for one ID at a time, and a read that failed is not one that found nothing.
fn found<K: Clone + Ord, V: Clone>(
    answers: &Answers<K, V>,
    ids: &[K],
) -> Result<Vec<V>, CloudFault> {
    let each = ids.iter().filter_map(|id| match answers.of(id) {
        Lookup::Found(it) => Some(Ok(it)),
        Lookup::NotFound => None,
        Lookup::Failed(fault) => Some(Err(fault)),
    });
    each.collect()
}

fn visible<T>(
    test: &'static str,
    what: &str,
    asked: usize,
    answer: &Result<Vec<T>, CloudFault>,
) -> Finding {
    let found = match answer {
        Ok(found) => found.len(),
        Err(fault) => return failed(test, fault, ""),
    };
    let message =
        format!("{found} of {asked} {what} of the cluster are visible with these credentials");
    match found {
        0 => Finding::failed(
            test,
            message,
            "use the driver's account or project, and its region or zone",
        ),
        _ if found < asked => Finding::warning(
            test,
            message,
            "see whether the others were deleted, or are in another account, project or region",
        ),
        _ => Finding::ok(test, message),
    }
}

async fn may_detach(cloud: &Cloud, volume: &Volume, instance: &Instance) -> Finding {
    const TEST: &str = "cloud_detach";
    match cloud.volumes.dry_run_detach(&volume.id, &instance.id).await {
        Ok(answer) => dry_run_result(TEST, answer, &format!("detach of {}", volume.id)),
        // A dry run that is rejected for the disk's state says nothing of the right.
        Err(fault) => failed(TEST, &fault, "").failing_if(fault.kind != FaultKind::Rejected),
    }
}

async fn may_stop(cloud: &Cloud, instance: &Instance) -> Finding {
    const TEST: &str = "cloud_stop";
    let answer = async {
        let answer = cloud.machines.dry_run_stop(&instance.id).await?;
        cloud
            .machines
            .has_local_disks(instance)
            .await
            .map(|_| answer)
    };
    match answer.await {
        Ok(answer) => dry_run_result(TEST, answer, &format!("stop of {}", instance.id)),
        Err(fault) => {
            failed(TEST, &fault, ", if you use --fence or release --stop").failing_if(false)
        }
    }
}

fn dry_run_result(test: &'static str, answer: DryRunResult, what: &str) -> Finding {
    match answer {
        DryRunResult::Allowed => {
            Finding::ok(test, format!("a {what} would be allowed, by a dry run"))
        }
        DryRunResult::NoDryRun => Finding::warning(
            test,
            format!("a {what} was not tried, since this cloud has no dry run"),
            "compare the credentials' rights with the docs for this cloud",
        ),
    }
}

fn failed(test: &'static str, fault: &CloudFault, condition: &str) -> Finding {
    let remedy = match fault.kind {
        FaultKind::Denied => format!(
            "use valid credentials whose role or policy allows {}",
            fault.action
        ),
        FaultKind::Rejected => format!("see that the role or policy allows {}", fault.action),
        _ => "see that the cloud's endpoint can be reached, and try again".to_owned(),
    };
    Finding::failed(test, fault, remedy + condition)
}
