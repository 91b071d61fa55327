//! `csi-unstick check`: tests an installation, and says how to mend it.

use serde::Serialize;

use super::Failure;
use super::person::{KubeFlags, OutputFlag, Tone};
use crate::admin::check::{Check, Finding, Status};
use crate::cloud::CloudFlags;
use crate::cluster::{driver_name, object_name};

const EXAMPLES: &str = "\
Examples:
  csi-unstick check
  csi-unstick check --driver-name ebs.csi.aws.com -n kube-system -o json
  kubectl exec -n kube-system deploy/ebs-csi-controller -c csi-unstick -- /csi-unstick check";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Only this driver. Default: every driver that is registered on a node
    #[arg(long, value_name = "NAME", value_parser = driver_name)]
    driver_name: Option<String>,

    /// Look for our workloads only in this namespace. Default: in all
    #[arg(long, short, value_parser = object_name)]
    namespace: Option<String>,

    #[command(flatten)]
    cloud: CloudFlags,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    kube: KubeFlags,
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    checks: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    subject: String,
    #[serde(flatten)]
    finding: Finding,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let check = Check {
        access: args.kube.connect().await?,
        invocation: args.kube.invocation(&args.cloud),
        driver: args.driver_name,
        namespace: args.namespace,
        lease_namespace: args.kube.lease_namespace,
        cloud: args.cloud,
    };
    let (output, mut checks) = (args.output, Vec::<Row>::new());
    let mut add = |subject: &str, finding| {
        let subject = subject.to_owned();
        let row = Row { subject, finding };
        print(output, &row, checks.last());
        checks.push(row);
    };
    check.run(&mut add).await;

    let count = |status| {
        checks
            .iter()
            .filter(|it| it.finding.status == status)
            .count()
    };
    let [passed, warned, failed] = [Status::Ok, Status::Warning, Status::Failed].map(count);
    let summary = format!("{passed} passed, {warned} warned, {failed} failed");
    let ok = failed == 0;
    output.json(&Report { ok, checks })?;
    output.say("");
    if !ok {
        return Err(Failure::Failed(summary));
    }
    output.say(summary);
    Ok(())
}

fn print(output: OutputFlag, Row { subject, finding }: &Row, previous: Option<&Row>) {
    if previous.is_none_or(|it| it.subject != *subject) {
        let gap = if previous.is_some() { "\n" } else { "" };
        output.say(format_args!("{gap}{}", Tone::Heading.paint(subject)));
    }
    let mark = match finding.status {
        Status::Ok => Tone::Good.paint("ok  "),
        Status::Warning => Tone::Doubtful.paint("warn"),
        Status::Failed => Tone::Bad.paint("FAIL"),
    };
    output.say(format_args!("  {mark}  {}", finding.message));
    if let Some(remedy) = &finding.remedy {
        output.say(format_args!("        -> {remedy}"));
    }
}
