//! What a person may have done in a cluster: stop a hung machine, or take one volume off a node.

use std::sync::Arc;
use std::time::Instant;

use super::detach::grace_period;
use super::limits::OVERDUE;
use super::{
    Cause, Change, DetachEvidence, InstanceId, Next, NodeEvidence, Now, PodStage, Policy, Reason,
    State, Stop, Verdict, decide_detach,
};

/// A person's wish to stop a node's machine.
#[derive(Clone, Debug)]
pub struct StopOrder {
    /// Since when we have been reading the node's Lease.
    pub watched_since: Instant,
    /// `None` if the cloud did not say.
    pub local_disks: Option<bool>,
    pub may_wipe: bool,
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
    if node_info.heartbeat.is_none_or(|it| !it.is_overdue(now)) {
        return Err(Reason::NodeAlive);
    }
    // The Lease was dated by this computer's clock, which may be wrong.
    if evidence.read_at.instant < order.watched_since + OVERDUE {
        return Ok(Verdict::wait(
            order.watched_since + OVERDUE,
            Reason::Watching,
        ));
    }
    let mut machines = machines?;
    machines.retain(|(it, _)| it.state == State::Live);
    let (machine, facts) = match machines.as_slice() {
        [] => return Ok(Verdict::done(Reason::Watching)),
        [only] => only,
        _ => return Err(Reason::Unidentified),
    };
    // Not a machine that someone has moved a disk to, nor one that is starting or hibernated.
    if node_info.instance() != Some(&machine.id)
        || facts.lookup.found().is_none_or(|it| !it.running)
    {
        return Err(Reason::HolderMayWrite(machine.clone()));
    }
    if node_info.node.control_plane {
        return Err(Reason::FenceControlPlane);
    }
    evidence.restraints.check(policy)?;
    if order.local_disks != Some(false) && !order.may_wipe {
        return Err(Reason::FenceLocalDisks);
    }
    if let Some(volume) = facts
        .lookup
        .found()
        .and_then(|it| evidence.deleted_with(it))
    {
        return Err(Reason::FenceDeletes(volume.clone()));
    }
    let (stop, reason) = (Stop(machine.id.clone()), Reason::Fence(machine.clone()));
    Ok(match &order.agreed {
        Some(agreed) if *agreed != machine.id => Verdict::refuse(Reason::Unidentified),
        Some(_) if evidence.fresh => {
            Verdict::act_on(facts.lookup.found(), stop, evidence.read_at, reason)
        }
        _ => Verdict::prepare(stop, reason),
    })
}

/// Tells Kubernetes that a volume is to come off its holder. Deleting a VolumeAttachment makes the
/// attacher detach, so it needs all that a detach needs. `node`: the attachment's, read no later.
pub fn decide_withdrawal(
    evidence: &DetachEvidence,
    node: Option<&NodeEvidence>,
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
    let overridden = evidence.case.cause
        == Cause::Operator {
            overrides_live: true,
        };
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
        node.fresh && all_down && machine.state.cannot_write()
    };
    let pv = evidence.context.as_ref().ok().and_then(|it| it.pv());
    let pods = node
        .filter(is_dead)
        .into_iter()
        .flat_map(|it| &it.pods)
        .filter(|pod| {
            pv.is_some_and(|it| pod.uses(it))
                && pod.may_be_deleted()
                && pod.stage != PodStage::ForceDeleted
        });
    let changes = pods.cloned().map(Change::DeletePod);
    let changes = changes.chain(remaining.into_iter().map(Change::DeleteAttachment));
    let read_at = node.map_or(evidence.read_at, |it| it.read_at);
    Verdict::act(changes.collect(), read_at, Reason::Withdraw(machine))
}
