//! `csi-unstick status`: every stuck volume, and what happens next.

mod report;

use std::io::{Write, stdout};
use std::time::Duration;

use super::diagnosis::{DiagnosisFlags, Overview, VolumeReport, read_pods};
use super::person::{Format, warn};
use super::{Failure, program};
use crate::cluster::{Access, Listing, object_name};
use crate::diagnose::{Clouds, Inventory, VolumeKey};
use crate::runtime;
use crate::safety::NodeName;
use report::Report;

const EXAMPLES: &str = "\
Exits with 3 if any volume is stuck, and otherwise with 1 if something could not be read.

Examples:
  csi-unstick status
  csi-unstick status --watch -o wide
  kubectl unstick status -n db -o json";

const SHORTEST_PAUSE: Duration = Duration::from_secs(5);

/// Each look lists the whole cluster, so in a large one we pause this many times as long as it took.
const PAUSE_PER_LOOK: u32 = 4;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    flags: DiagnosisFlags,

    /// Keep looking until interrupted, and report each change
    #[arg(long, short)]
    watch: bool,

    /// Only the volumes that are claimed in this namespace
    #[arg(long, short, value_name = "NAMESPACE", value_parser = object_name, help_heading = "Cluster")]
    namespace: Option<String>,

    /// Every namespace, even if one is named. This is the default
    #[arg(long, short = 'A', help_heading = "Cluster")]
    all_namespaces: bool,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let (access, clouds) = (
        args.flags.kube.connect().await?,
        Clouds::new(&args.flags.cloud),
    );
    let began = runtime::instant();
    let first = look(&args, &access, &clouds).await?;
    let (is_read, mut last) = (show(&args, &first)?, Ok(first));
    if args.watch && is_read {
        tokio::select! {
            failed = watch(&args, (&access, &clouds), began.elapsed(), &mut last) => failed?,
            _ = tokio::signal::ctrl_c() => {}
        }
    }
    let report = last?;
    match (report.stuck.len(), report.overview.warnings.is_empty()) {
        (0, true) => Ok(()),
        (0, false) => Err(Failure::Failed(
            "not everything could be read, so a stuck volume may have been missed".to_owned(),
        )),
        (count, _) => Err(Failure::Stuck(format!(
            "{count} of {} volumes; `{} explain NAME` says more",
            report.checked,
            program()
        ))),
    }
}

/// A look that fails does not end the watch, since the control plane may be part of the outage.
async fn watch(
    args: &Args,
    (access, clouds): (&Access, &Clouds<'_>),
    mut took: Duration,
    last: &mut Result<Report, Failure>,
) -> Result<(), Failure> {
    let gist =
        |it: &Result<Report, Failure>| it.as_ref().map(Report::gist).map_err(Failure::to_string);
    let mut is_read = true;
    while is_read {
        tokio::time::sleep((took * PAUSE_PER_LOOK).clamp(SHORTEST_PAUSE, 12 * SHORTEST_PAUSE))
            .await;
        let began = runtime::instant();
        let next = look(args, access, clouds).await;
        took = began.elapsed();
        match &next {
            _ if gist(&next) == gist(last) => {}
            Ok(report) => is_read = show(args, report)?,
            Err(failure) => warn(format_args!(
                "cannot look just now, so the last report may be out of date: {failure}"
            )),
        }
        *last = next;
    }
    Ok(())
}

/// Says whether anyone still reads our output.
fn show(args: &Args, report: &Report) -> Result<bool, Failure> {
    let output = args.flags.output;
    report.overview.warnings.iter().for_each(warn);
    let text = output.data(report)?.unwrap_or_else(|| {
        let time = args.watch.then(|| format!("--- {:.0}", report.at));
        let lines = report.lines(output.output == Format::Wide);
        Vec::from_iter(time.into_iter().chain(lines)).join("\n")
    });
    Ok(writeln!(stdout(), "{text}").is_ok())
}

async fn look(args: &Args, access: &Access, clouds: &Clouds<'_>) -> Result<Report, Failure> {
    let flags = &args.flags;
    let namespace = args.namespace.as_deref().filter(|_| !args.all_namespaces);
    let listing = Listing::take(access, &clouds.runtime, &flags.kube.lease_namespace).await?;
    let mut inventory = Inventory::new(listing.snapshot(), listing.read_at());
    let mut keys = Vec::from_iter(inventory.keys());
    if let Some(namespace) = namespace {
        let is_there = |key: &VolumeKey| {
            inventory
                .volume(key)
                .is_some_and(|it| it.namespace() == Some(namespace))
        };
        keys.retain(is_there);
        if keys.is_empty() {
            match listing.has_namespace(namespace).await? {
                Some(true) => {}
                Some(false) => {
                    return Err(Failure::Failed(format!(
                        "there is no namespace {namespace}"
                    )));
                }
                None => (inventory.snapshot.unread)
                    .push("the namespace, which has no volume and may be mistyped"),
            }
        }
    }
    let mut diagnoser = flags.diagnoser(&listing, inventory, clouds).await?;
    read_pods(&listing, &mut diagnoser.inventory, &keys).await?;
    let diagnosed = diagnoser.suspects(&keys).await;
    let reports = diagnosed
        .iter()
        .filter(|(_, it)| it.iter().any(|it| it.finding.is_news()));
    let mut reports = Vec::from_iter(reports.map(|(info, it)| VolumeReport::new(info, it)));
    reports.sort_by(|a, b| a.claim.cmp(&b.claim));
    let (stuck, remarks) = reports.into_iter().partition(VolumeReport::is_stuck);
    // A namespace is hurt by a tainted node only if it has a pod that may be waiting for one.
    let is_unplaced = diagnosed
        .iter()
        .flat_map(|it| &it.0.pods)
        .any(|it| it.node.is_none());
    let concerns = |node: &NodeName| {
        namespace.is_none()
            || is_unplaced
            || diagnosed.iter().any(|it| it.0.nodes.contains_key(node))
    };
    Ok(Report {
        at: listing.read_at().wall,
        checked: keys.len(),
        stuck,
        remarks,
        overview: Overview::new(flags, &diagnoser, &keys, concerns),
    })
}
