//! EC2's status checks, which it runs on every machine once a minute.

use std::time::Duration;

use aws_sdk_ec2::Client;
use aws_sdk_ec2::types::{InstanceStatus, InstanceStatusSummary, SummaryStatus};

use super::{fault, pages, translate};
use crate::cloud::{Answers, Result};
use crate::safety::{CloudFault, InstanceId, MachineHealth};

pub const ACTION: &str = "ec2:DescribeInstanceStatus";

/// The most IDs that one request may list. This call has no filter on IDs.
pub const BATCH: usize = 100;

pub async fn read(
    client: &Client,
    ids: &[InstanceId],
) -> Result<Answers<InstanceId, MachineHealth>> {
    let request = (client.describe_instance_status())
        .set_instance_ids(Some(ids.iter().map(ToString::to_string).collect()))
        .include_managed_resources(true);
    let page = |token| {
        let sent = request.clone().set_next_token(token).send();
        async {
            let page = sent.await.map_err(|error| fault::of(ACTION, &error))?;
            Ok::<_, CloudFault>((page.instance_statuses, page.next_token))
        }
    };
    let records = pages::all(ACTION, page).await?;
    let entry = |it: &InstanceStatus| Some((InstanceId::new(it.instance_id()?), health(it)));
    Ok(Answers::complete(ids, records.iter().filter_map(entry)))
}

/// The check of attached volumes is left out, since a stop does not cure a volume.
fn health(record: &InstanceStatus) -> MachineHealth {
    let checks = [
        ("the system status check failed", record.system_status()),
        ("the instance status check failed", record.instance_status()),
    ];
    let has = |check: Option<&InstanceStatusSummary>, status| {
        check.and_then(|it| it.status()) == Some(&status)
    };
    let failed = checks
        .iter()
        .filter(|it| has(it.1, SummaryStatus::Impaired));
    // Of two failures, the later is the one that may be about the present silence.
    match failed
        .map(|(what, check)| (check.and_then(began_by), *what))
        .max()
    {
        Some((began_by, what)) => MachineHealth::impaired(what, began_by),
        None if checks.iter().all(|it| has(it.1, SummaryStatus::Ok)) => MachineHealth::NoFault,
        None => MachineHealth::Unreported("EC2's status checks have no result yet"),
    }
}

/// A time with no seconds may have been rounded down to its minute.
fn began_by(check: &InstanceStatusSummary) -> Option<jiff::Timestamp> {
    let times = check.details().iter().filter_map(|it| it.impaired_since());
    let since = times.filter_map(translate::timestamp).max()?;
    let rounding = if since.as_second() % 60 == 0 { 60 } else { 1 };
    since.checked_add(Duration::from_secs(rounding)).ok()
}

#[cfg(test)]
mod tests {
    use aws_sdk_ec2::primitives::DateTime;
    use aws_sdk_ec2::types::InstanceStatusDetails;

    use super::*;

    fn of(system: (&str, Option<i64>), instance: (&str, Option<i64>)) -> MachineHealth {
        let check = |(status, since): (&str, Option<i64>)| {
            let details = InstanceStatusDetails::builder();
            let details = details.set_impaired_since(since.map(DateTime::from_secs));
            let check = InstanceStatusSummary::builder().status(status.into());
            check.details(details.build()).build()
        };
        let record = InstanceStatus::builder().system_status(check(system));
        health(&record.instance_status(check(instance)).build())
    }

    #[test]
    fn only_a_failed_check_is_an_impairment_and_the_later_one_dates_it() {
        let (ok, at) = (("ok", None), |it| jiff::Timestamp::from_second(it).ok());
        let [system, instance] =
            ["system", "instance"].map(|it| format!("the {it} status check failed"));
        let impairment = |health| match health {
            MachineHealth::Impaired(it) => Some((it.what.to_owned(), it.began_by)),
            _ => None,
        };
        assert_eq!(of(ok, ok), MachineHealth::NoFault);
        for status in ["initializing", "insufficient-data", "not-applicable", "new"] {
            assert!(matches!(
                of(ok, (status, Some(5))),
                MachineHealth::Unreported(_)
            ));
        }
        assert_eq!(
            impairment(of(ok, ("impaired", None))),
            Some((instance.clone(), None))
        );
        assert_eq!(
            impairment(of(("impaired", Some(600)), ok)),
            Some((system, at(660)))
        );
        let both = of(("impaired", Some(5)), ("impaired", Some(605)));
        assert_eq!(impairment(both), Some((instance, at(606))));
    }
}
