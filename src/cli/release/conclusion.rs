//! How the release of a node ends, and what it advises.

use super::args::Args;
use super::plan::Planned;
use super::platforms::NoPlatform;
use crate::cli::transcript::{CommandResult, Conclusion};
use crate::diagnose::{Invocation, replacement_warning};
use crate::repair::{CommandEnd, Releases};
use crate::safety::{NodeName, Reason, Span};

pub struct Adviser<'a> {
    args: &'a Args,
    node: &'a NodeName,
    invocation: Invocation,
}

impl<'a> Adviser<'a> {
    pub fn new(args: &'a Args, node: &'a NodeName) -> Self {
        let invocation = args.kube.invocation(&args.cloud);
        Self {
            args,
            node,
            invocation,
        }
    }

    fn release(&self, flags: &str) -> String {
        (self.invocation).line(&format!("release node/{}{flags}", self.node))
    }

    /// `release --stop`, with `more`, and the other choices that the person has made already.
    fn stop(&self, more: &str) -> String {
        let mut flags = vec![" --stop", more];
        flags.extend(
            self.args
                .fence_local_disks
                .then_some(" --fence-local-disks"),
        );
        flags.extend(self.args.ignore_brake.then_some(" --ignore-brake"));
        self.release(&flags.concat())
    }

    fn explain(&self) -> String {
        self.invocation.line(&format!("explain node/{}", self.node))
    }

    pub fn no_platform(&self, why: NoPlatform) -> Conclusion {
        let (reason, message) = match why {
            NoPlatform::Empty => return self.nothing_to_do(&Reason::Released),
            NoPlatform::NoSuchNode => (
                "node_not_found",
                format!(
                    "there is no node {}, and no volume is attached to one",
                    self.node
                ),
            ),
            NoPlatform::NoCloud => (
                "no_cloud",
                "release needs a cloud, to prove that the machine is off; see --cloud".to_owned(),
            ),
        };
        Conclusion::new(CommandResult::Failed, reason, message)
    }

    fn nothing_to_do(&self, why: &Reason) -> Conclusion {
        let message = format!("nothing to do: no volume is on {}", self.node);
        Conclusion::new(CommandResult::NothingToDo, why.code(), message)
    }

    /// For a node that had no plan.
    pub fn unplanned(&self, end: CommandEnd, releases: &Releases) -> Conclusion {
        let cached = (releases.repair.observer).cached(|it| it.node_info(self.node));
        match end {
            CommandEnd::Stopped(why @ Reason::NodeAlive)
                if cached.is_some_and(|it| it.node.tainted_by_us) =>
            {
                let message = format!("{}; then run: {}", Reason::TaintKept, self.release(""));
                Conclusion::stopped(&why, message)
            }
            end => self.conclusion(end, false),
        }
    }

    pub fn carried_out(&self, end: CommandEnd, planned: &Planned, has_tainted: bool) -> Conclusion {
        match (end, &planned.held_back.cause) {
            (CommandEnd::Done(Reason::Released), Some(cause)) => {
                let message = match planned.held_back.others(&planned.evidence).next() {
                    Some(_) => format!("the other volumes are released, but {cause}"),
                    None => cause.to_string(),
                };
                Conclusion::stopped(cause, message)
            }
            // A forced deletion frees the pod's volumes, so it is no advice for a machine that may write.
            (CommandEnd::Stopped(ref why @ Reason::PodsLeft { ref machine, .. }), _)
                if machine.state.cannot_write() && planned.pods_left().next().is_some() =>
            {
                let delete = |it| self.invocation.force_delete_pod(it, self.node);
                let warning = replacement_warning(planned.pods_left());
                let commands = Vec::from_iter(planned.pods_left().map(delete)).join(" && ");
                Conclusion::stopped(
                    why,
                    format!("{why}. To delete them, {warning}run: {commands}"),
                )
            }
            (end, _) => self.conclusion(end, has_tainted),
        }
    }

    fn conclusion(&self, end: CommandEnd, has_tainted: bool) -> Conclusion {
        use CommandResult::{Released, TimedOut, Untainted};
        match end {
            CommandEnd::Done(Reason::Untaint) => {
                Conclusion::new(Untainted, "untaint", "the taint is gone")
            }
            CommandEnd::Done(_) if has_tainted => {
                let message = format!(
                    "released. Once the node is back, a controller removes its taint, and so does `{}`",
                    self.release("")
                );
                Conclusion::new(Released, "released", message)
            }
            CommandEnd::Done(_) => Conclusion::new(Released, "released", "done"),
            CommandEnd::NothingToDo(why) => self.nothing_to_do(&why),
            CommandEnd::TimedOut(why) => {
                let (timeout, status) = (Span(self.args.timeout), self.invocation.line("status"));
                let message = format!("timed out after {timeout} ({why}); see `{status}`");
                Conclusion::new(TimedOut, why.code(), message)
            }
            CommandEnd::Stopped(why) => self.stopped(&why),
        }
    }

    pub fn stopped(&self, why: &Reason) -> Conclusion {
        let message = match why {
            Reason::NodeAlive => {
                let drain = format!("drain {} --ignore-daemonsets", self.node);
                let drain = self.invocation.kubectl(&drain);
                format!(
                    "the kubelet of {} is sending heartbeats; to move its pods, drain it: {drain}",
                    self.node
                )
            }
            Reason::NodeSilent(machine) => format!(
                "the kubelet is silent, but {machine} and may still write; if it hangs, run: {}",
                self.stop("")
            ),
            Reason::FenceBrake => format!(
                "{why}; if this machine does hang, run: {}",
                self.stop(" --ignore-brake")
            ),
            Reason::FenceLocalDisks => format!(
                "not stopping the machine: it may have local disks, which a stop wipes; if they may be lost, run: {}",
                self.stop(" --fence-local-disks")
            ),
            why if why.is_fault() => why.to_string(),
            why => format!("{why}; to see more, run: {}", self.explain()),
        };
        Conclusion::stopped(why, message)
    }
}

/// The conclusion for several nodes: the worst of theirs, with a count of each kind.
pub fn overall<'a>(nodes: impl Iterator<Item = (&'a str, &'a Conclusion)>) -> Option<Conclusion> {
    let mut nodes = Vec::from_iter(nodes);
    nodes.sort_by_key(|(_, it)| std::cmp::Reverse(it.result));
    let kinds = nodes
        .chunk_by(|a, b| a.1.result == b.1.result)
        .filter_map(|kind| {
            let result = kind.first()?.1.result;
            let (count, words) = (kind.len(), result.words());
            let names = Vec::from_iter(kind.iter().map(|it| it.0)).join(", ");
            Some(match result >= CommandResult::Refused {
                true => format!("{count} {words} ({names})"),
                false => format!("{count} {words}"),
            })
        });
    let (worst, kinds) = (nodes.first()?.1, Vec::from_iter(kinds).join(", "));
    let message = format!("of {} nodes, {kinds}", nodes.len());
    Some(Conclusion::new(worst.result, worst.reason, message))
}
