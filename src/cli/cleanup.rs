//! `csi-unstick cleanup`: takes what we wrote out of the cluster, after an uninstall.

use clap::builder::BoolishValueParser;
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use serde::Serialize;

use super::Failure;
use super::flags::driver_name;
use super::person::{KubeFlags, OutputFlag, Tone, consents, warn};
use super::record::on_record;
use crate::admin::{Leftover, OurLease, Upkeep};
use crate::safety::printable;

const EXAMPLES: &str = "\
Examples:
  csi-unstick cleanup --dry-run
  csi-unstick cleanup --yes
  csi-unstick cleanup --driver-name ebs.csi.aws.com    # another driver's controller stays";

const WRITES_AT_ONCE: usize = 8;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Only what this driver's controllers wrote. Default: every driver's
    #[arg(long, env = "CSI_UNSTICK_DRIVER_NAME", value_name = "NAME", value_parser = driver_name)]
    driver_name: Option<String>,

    /// Show the plan, and change nothing
    #[arg(long, env = "CSI_UNSTICK_DRY_RUN", value_parser = BoolishValueParser::new())]
    dry_run: bool,

    /// Do not ask
    #[arg(long, short, env = "CSI_UNSTICK_YES", value_parser = BoolishValueParser::new())]
    yes: bool,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    kube: KubeFlags,
}

/// What was removed and kept or, in a dry run, what would be.
#[derive(Default, Serialize)]
struct Report {
    dry_run: bool,
    objects: Vec<Leftover>,
    leases: Vec<String>,
    /// Why the exit code is not 0.
    error: Option<String>,
}

struct Cleanup<'a> {
    api: Upkeep,
    args: &'a Args,
    driver: Option<&'a str>,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let access = args.kube.connect().await?;
    let cleanup = Cleanup {
        api: Upkeep::new(&access),
        args: &args,
        driver: args.driver_name.as_deref(),
    };
    let mut report = Report {
        dry_run: args.dry_run,
        ..Report::default()
    };
    let result = on_record(&access, cleanup.run(&mut report)).await;
    report.error = result.as_ref().err().map(Failure::to_string);
    args.output.json(&report)?;
    result
}

impl Cleanup<'_> {
    async fn run(&self, report: &mut Report) -> Result<(), Failure> {
        let leases = self.leases().await?;
        self.require_no_controller(&leases).await?;
        let leftovers = self.api.leftovers(self.driver).await?;
        if leftovers.is_empty() && leases.is_empty() {
            self.args.output.say("Nothing of ours is left.");
            return Ok(());
        }
        self.show_plan(&leftovers, &leases);
        let has_work = !leases.is_empty() || leftovers.iter().any(|it| it.removable().is_some());
        if self.args.dry_run || !has_work {
            report.objects = leftovers;
            report.leases = leases.iter().map(|it| it.name.to_string()).collect();
        } else {
            if !consents(self.args.yes)? {
                return Err(Failure::Failed("cancelled; nothing was changed".to_owned()));
            }
            // The question may have waited for a long time.
            if self.leases().await? != leases {
                return Err(Failure::Refused(
                    "our Leases changed meanwhile, so a controller may be running".to_owned(),
                ));
            }
            self.remove(&leftovers, &leases, report).await?;
        }
        match report.objects.iter().filter(|it| it.kept.is_some()).count() {
            0 => Ok(()),
            kept => Err(Failure::Refused(format!(
                "a detach is still under way for {kept} of these; run cleanup again when it has ended"
            ))),
        }
    }

    /// In every namespace, so that a forgotten `--lease-namespace` cannot hide a controller.
    async fn leases(&self) -> Result<Vec<OurLease>, Failure> {
        let mut leases = self.api.leases(None).await?;
        leases.retain(|lease| {
            (self.driver).is_none_or(|it| it.eq_ignore_ascii_case(lease.name.driver()))
        });
        Ok(leases)
    }

    async fn require_no_controller(&self, leases: &[OurLease]) -> Result<(), Failure> {
        let watches = leases.iter().map(|lease| async move {
            let Some(holder) = lease.state.holder.as_deref().map(printable) else {
                return Ok(());
            };
            let name = &lease.name;
            (self.args.output).say(format_args!(
                "Watching whether {holder} still renews {name}"
            ));
            if self.api.is_renewed(lease).await? {
                return Err(Failure::Refused(format!(
                    "{holder} still renews the Lease {name}: uninstall that controller first"
                )));
            }
            Ok(())
        });
        try_join_all(watches).await.map(drop)
    }

    fn show_plan(&self, leftovers: &[Leftover], leases: &[OurLease]) {
        let output = self.args.output;
        output.say(Tone::Heading.paint("Plan"));
        for leftover in leftovers {
            self.tell(leftover, ["  remove", "  keep"]);
        }
        for lease in leases {
            output.say(format_args!("  delete the Lease {}", lease.name));
        }
    }

    fn tell(&self, leftover: &Leftover, [remove, keep]: [&str; 2]) {
        let output = self.args.output;
        if let Some(what) = leftover.removable() {
            output.say(format_args!("{remove} from {leftover}: {what}"));
        }
        if let Some(forced) = &leftover.forced {
            output.say(format_args!(
                "    {leftover} {forced}; check its file system if nobody has"
            ));
        }
        if let Some(what) = &leftover.kept {
            output.say(format_args!("{keep} on {leftover}: {what}"));
        }
    }

    /// One object that cannot be written does not keep the others from being cleaned.
    async fn remove(
        &self,
        leftovers: &[Leftover],
        leases: &[OurLease],
        report: &mut Report,
    ) -> Result<(), Failure> {
        let mut failures = 0;
        let mut removals = stream::iter(leftovers)
            .map(|it| async move { (it, self.api.remove(it, self.driver).await) })
            .buffered(WRITES_AT_ONCE);
        while let Some((planned, result)) = removals.next().await {
            match result {
                Ok(None) => {}
                Ok(Some(leftover)) => {
                    self.tell(&leftover, ["Removed", "Kept"]);
                    report.objects.push(leftover);
                }
                Err(fault) => {
                    warn(format_args!("cannot clean {planned}: {fault}"));
                    failures += 1;
                }
            }
        }
        for lease in leases {
            let name = lease.name.to_string();
            if let Err(fault) = self.api.delete_lease(lease).await {
                warn(format_args!("cannot delete the Lease {name}: {fault}"));
                failures += 1;
            } else {
                (self.args.output).say(format_args!("Deleted the Lease {name}"));
                report.leases.push(name);
            }
        }
        match failures {
            0 => Ok(()),
            _ => Err(Failure::Failed(format!(
                "{failures} of these could not be cleaned; mend the cause and run cleanup again"
            ))),
        }
    }
}
