//! What a person may have done with the CLI: release a node, stop its machine, or detach one volume.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use super::limits::{CLOCK_SKEW, LAST_HEARTBEAT, OVERDUE};
use super::{
    Cause, Change, CloudFault, DetachEvidence, FaultKind, FollowUp, InstanceId, Machine, Next,
    NodeEvidence, Now, Pod, PodStage, Policy, Reason, State, Stop, Verdict, VolumeId, WaitFor,
    decide_detach, decide_release, grace_period, loses_no_disk,
};

/// What `release` proposes. It permits nothing: each step is decided afresh.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReleasePlan {
    Untaint,
    /// The machine runs, and is to be stopped before the node is released.
    Stop(InstanceId),
    /// The machine is Dying, and gets its grace before the node is released.
    AwaitShutdown,
    Release,
}

/// `first_heartbeat`: the renewal that the Lease showed when the command began to watch it.
/// `stop`: whether the person has asked us to stop a machine that runs.
pub fn plan_release(
    evidence: &NodeEvidence,
    (order, stop): (&StopOrder, bool),
    first_heartbeat: Option<Timestamp>,
    policy: &Policy,
    now: Now,
) -> Verdict<ReleasePlan> {
    let (release, live) = (
        decide_release(evidence, policy, now),
        evidence.live_machine(now),
    );
    let stops = stop && live.is_some();
    let watch = |until| Verdict::wait(until, WaitFor::NextTry, Reason::Watching);
    if matches!(
        release.action().map(Vec::as_slice),
        Some([Change::Untaint(_)])
    ) && !stops
    {
        return Verdict::prepare(ReleasePlan::Untaint, release.reason);
    }
    if !evidence.may_have_volumes() {
        return Verdict::done(Reason::Released);
    }
    // Its next heartbeat, or the lack of one, is at most seconds away.
    if let Some(heartbeat) = evidence.heartbeat().filter(|_| !evidence.is_silent()) {
        let is_alive = heartbeat.renewed != first_heartbeat
            || evidence.read_at.instant > order.watched_since + 2 * OVERDUE;
        return match is_alive {
            true => Verdict::refuse(Reason::NodeAlive),
            false => watch(heartbeat.overdue_at()),
        };
    }
    if stops {
        let Verdict { next, reason, .. } = decide_stop(evidence, order, policy, now);
        return match next {
            Next::Prepare(Stop(machine)) => Verdict::prepare(ReleasePlan::Stop(machine), reason),
            Next::Refuse => Verdict::refuse(reason),
            _ => watch(order.watched_since + OVERDUE),
        };
    }
    let proven_at = silence_proven_at(evidence, order.watched_since);
    match (release.next, release.follow_up, live) {
        (Next::Refuse, ..) => Verdict::refuse(release.reason),
        (.., Some(machine)) => Verdict::refuse(Reason::NodeSilent(machine)),
        _ if evidence.read_at.instant < proven_at => watch(proven_at),
        (Next::Wait(_, WaitFor::Grace), ..) | (_, Some(FollowUp::DetachFrom(_)), _) => {
            Verdict::prepare(ReleasePlan::AwaitShutdown, release.reason)
        }
        _ => Verdict::prepare(ReleasePlan::Release, release.reason),
    }
}

/// When the node's silence can no longer be the effect of our clock being ahead of its own. Until then,
/// a dead machine's replacement may be sending heartbeats under its name.
fn silence_proven_at(node: &NodeEvidence, watched_since: Instant) -> Instant {
    node.heartbeat().map_or(node.read_at.instant, |it| {
        (it.overdue_at() + CLOCK_SKEW).min(watched_since + OVERDUE)
    })
}

/// Whether a node that we have not yet tainted is alive after all, so that `release` gives up.
pub fn is_alive_after_all(evidence: &NodeEvidence, now: Now) -> bool {
    let is_released = (evidence.node_info.as_ref()).is_some_and(|it| it.is_released());
    let is_heard = evidence.heartbeat().is_some() && !evidence.is_silent();
    !is_released && (is_heard || evidence.live_machine(now).is_some())
}

/// A person's wish to stop a node's machine.
#[derive(Clone, Debug)]
pub struct StopOrder {
    /// Since when we have been reading the node's Lease.
    pub watched_since: Instant,
    /// `None` if the cloud did not say.
    pub local_disks: Option<bool>,
    pub may_wipe: bool,
    /// Whether the brake on fencing is on, and the person has not chosen to go past it.
    pub is_braked: bool,
    /// The machine that the person was shown, and has agreed to.
    pub agreed: Option<InstanceId>,
}

pub fn decide_stop(
    evidence: &NodeEvidence,
    order: &StopOrder,
    policy: &Policy,
    now: Now,
) -> Verdict<Stop> {
    stop(evidence, order, policy, now).unwrap_or_else(Verdict::refuse)
}

fn stop(
    evidence: &NodeEvidence,
    order: &StopOrder,
    policy: &Policy,
    now: Now,
) -> Result<Verdict<Stop>, Reason> {
    let machines = evidence.judged(now);
    // With no Node, nothing tells whether the kubelet lives, or whether it is a control-plane node.
    let Some(node_info) = &evidence.node_info else {
        let live = machines?
            .into_iter()
            .find(|(it, _)| it.state == State::Live);
        return live.map_or(Ok(Verdict::done(Reason::Watching)), |(it, _)| {
            Err(Reason::HolderMayWrite(it))
        });
    };
    if !evidence.is_silent() {
        return Err(Reason::NodeAlive);
    }
    // The Lease was dated by this computer's clock, which may be wrong.
    if evidence.read_at.instant < order.watched_since + OVERDUE {
        let until = order.watched_since + OVERDUE;
        return Ok(Verdict::wait(until, WaitFor::NextTry, Reason::Watching));
    }
    let mut machines = machines?;
    machines.retain(|(it, _)| it.state == State::Live);
    let (machine, facts) = match machines.as_slice() {
        [] => return Ok(Verdict::done(Reason::Watching)),
        [only] => only,
        _ => return Err(Reason::Unidentified),
    };
    // Not a machine that someone has moved a disk to, nor one that is starting or hibernated.
    let instance = (facts.lookup.found())
        .filter(|it| it.running && node_info.instance() == Some(&machine.id))
        .ok_or_else(|| Reason::HolderMayWrite(machine.clone()))?;
    if node_info.node.control_plane {
        return Err(Reason::FenceControlPlane);
    }
    if evidence.is_stop_blocked() {
        return Err(Reason::FenceHostDown);
    }
    evidence.restraints.check(policy)?;
    let may_wipe = order.local_disks == Some(false) || order.may_wipe;
    loses_no_disk(evidence, instance, may_wipe)?;
    let (stop, reason) = (Stop(machine.id.clone()), Reason::Fence(machine.clone()));
    Ok(match &order.agreed {
        Some(agreed) if *agreed != machine.id => Verdict::refuse(Reason::Unidentified),
        Some(_) if order.is_braked => Verdict::refuse(Reason::FenceBrake),
        Some(_) if evidence.fresh => {
            Verdict::act_on(Some(instance), stop, evidence.read_at, reason)
        }
        _ => Verdict::prepare(stop, reason),
    })
}

/// How a person can stop a machine that hangs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// `release --stop`, with `--fence-local-disks` if it has those.
    Release { has_local_disks: bool },
    /// The same, once this volume is no longer set to be deleted with the machine.
    ReleaseAfterKeeping(VolumeId),
    /// That command would refuse or fail, so it takes the cloud's own, which spares no local disk.
    InCloud { may_have_local_disks: bool },
}

/// `refusal`: why the cloud would not stop the machine for us.
pub fn remedy_for_hang(
    evidence: &NodeEvidence,
    local_disks: Option<bool>,
    refusal: Option<&CloudFault>,
) -> Remedy {
    if let Some(volume) = (evidence.running_machine()).and_then(|it| evidence.deleted_with(it)) {
        return Remedy::ReleaseAfterKeeping(volume.clone());
    }
    let restraints = &evidence.restraints;
    let is_refused = restraints.opted_out_node.is_some()
        || !restraints.opted_out_claims.is_empty()
        || (evidence.node_info.as_ref()).is_some_and(|it| it.node.control_plane);
    let would_fail =
        refusal.is_some_and(|it| it.kind == FaultKind::Rejected) || evidence.is_stop_blocked();
    match is_refused || would_fail {
        true => Remedy::InCloud {
            may_have_local_disks: local_disks != Some(false),
        },
        false => Remedy::Release {
            has_local_disks: local_disks == Some(true),
        },
    }
}

/// Tells Kubernetes that a volume is to come off its holder. Deleting a VolumeAttachment makes the
/// attacher detach, so it needs all that a detach needs. `node`: the attachment's node, read
/// before `evidence`. Only the pods that `may_delete` accepts are deleted.
pub fn decide_delete_attachment(
    evidence: &DetachEvidence,
    node: Option<&NodeEvidence>,
    may_delete: impl Fn(&Pod) -> bool,
    policy: &Policy,
    now: Now,
) -> Verdict<Vec<Change>> {
    let mut afterwards = evidence.clone();
    let mut remaining = Vec::new();
    for attachment in afterwards
        .context
        .iter_mut()
        .flat_map(|it| &mut it.attachments)
    {
        if !attachment.deleting {
            remaining.push(Arc::clone(attachment));
            Arc::make_mut(attachment).deleting = true;
        }
    }
    let verdict = decide_detach(&afterwards, policy, now);
    let machine = match (verdict.next, evidence.holder(now)) {
        (Next::Refuse, _) => return Verdict::refuse(verdict.reason),
        (_, Some(machine)) if !remaining.is_empty() => machine,
        _ => return Verdict::done(verdict.reason),
    };
    // One read that shows no attachment is no reason to trust a machine that may write.
    let overridden =
        matches!(evidence.case.cause, Cause::Operator { overrides_live } if overrides_live);
    match machine.state {
        State::Unknown => return Verdict::refuse(Reason::HolderUnknown(machine)),
        State::Live if !overridden => return Verdict::refuse(Reason::HolderMayWrite(machine)),
        State::Live | State::Dying | State::Off | State::Gone => {}
    }
    // The attacher detaches from the machine that has the node's name now.
    let successor = node
        .and_then(|it| it.node_info.as_ref()?.instance())
        .filter(|it| **it != machine.id);
    if let Some(held) = successor.and_then(|it| evidence.volume.found()?.attachment_to(it)) {
        return Verdict::refuse(Reason::AttachedElsewhere(held.clone()));
    }
    if let Some(wait) = grace_period(evidence, policy, now) {
        return wait;
    }
    // While its pod is there, Kubernetes would attach the volume again.
    let is_dead = |node: &&NodeEvidence| {
        let all_down = node
            .judged(now)
            .is_ok_and(|it| it.iter().all(|it| it.0.state.cannot_write()));
        node.fresh && node.is_silent() && all_down && machine.state.cannot_write()
    };
    let pv = evidence.context.as_ref().ok().and_then(|it| it.pv());
    let pods = node
        .filter(is_dead)
        .into_iter()
        .flat_map(|it| &it.pods)
        .filter(|pod| {
            pv.is_some_and(|it| pod.uses(it))
                && pod.may_be_deleted()
                && may_delete(pod)
                && pod.stage != PodStage::ForceDeleted
        });
    let changes = pods.cloned().map(Change::DeletePod);
    let changes = changes.chain(remaining.into_iter().map(Change::DeleteAttachment));
    let read_at = node.map_or(evidence.read_at, |it| it.read_at);
    Verdict::act(changes.collect(), read_at, Reason::Withdraw(machine))
}

/// A machine that has only just stopped keeps its pods until its node's Lease is overdue. Waiting
/// for that, from `since`, gives the person a plan that deletes them too.
pub fn pods_may_soon_go(
    evidence: &DetachEvidence,
    node: Option<&NodeEvidence>,
    since: Instant,
    now: Now,
) -> bool {
    let is_off = (evidence.holder(now)).is_some_and(|it| it.state.cannot_write());
    let was_too_early = |node: &NodeEvidence| {
        let read_at = node.read_at.instant;
        read_at < silence_proven_at(node, since)
            || !node.is_silent() && read_at <= since + LAST_HEARTBEAT + OVERDUE
    };
    is_off && node.is_some_and(was_too_early)
}

/// `--force` counts only for a machine that the person was warned of, and not for one that starts later.
pub fn force_applies(force: bool, shown: Option<&Machine>) -> bool {
    force && shown.is_some_and(|it| it.state == State::Live)
}
