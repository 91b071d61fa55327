//! What a machine is where there is no cloud to ask: only a taint on its Node can say that it is off.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::limits::{CLOCK_SKEW, READ_LAG};
use super::{DeathTaint, DeathTaintKind, Instance, InstanceId, NodeInfo, Now, State, TaintRecord};

impl NodeInfo {
    /// The record that the Node should carry. It covers our own taint too: another driver's
    /// controller counts that as someone else's, and both must want the same record.
    pub fn wanted_taint_record(&self) -> Option<TaintRecord> {
        let until: BTreeMap<String, Timestamp> = (self.node.death_taints.iter())
            .filter_map(|it| Some((it.text.clone(), self.wanted_until(it)?)))
            .collect();
        (!until.is_empty()).then_some(TaintRecord { until })
    }

    fn wanted_until(&self, taint: &DeathTaint) -> Option<Timestamp> {
        let sighting = self.tainted.get(&taint.text)?;
        let seen = self.heartbeat.and_then(|heartbeat| {
            let node_clock = Now {
                instant: heartbeat.changed_at,
                wall: heartbeat.renewed?,
            };
            Some(node_clock.wall_at(sighting.since + READ_LAG))
        });
        // The same taint, taken off and set again, is a new claim that the machine is off.
        let is_set_anew = |old: &Timestamp| {
            sighting.witnessed && old.checked_add(READ_LAG).is_ok_and(|it| seen > Some(it))
        };
        (self.stored_until(taint).filter(|it| !is_set_anew(it))).or(seen)
    }

    fn stored_until(&self, taint: &DeathTaint) -> Option<Timestamp> {
        let record = self.node.taint_record.as_ref()?;
        record.until.get(&taint.text).copied()
    }

    /// Whether the kubelet has sent a heartbeat since the taint was set, as we saw or as any record shows.
    fn has_outlived(&self, taint: &DeathTaint) -> bool {
        let Some(heartbeat) = self.heartbeat else {
            return false;
        };
        let sighting = self.tainted.get(&taint.text);
        let added = (taint.added).and_then(|it| it.checked_add(READ_LAG + CLOCK_SKEW).ok());
        let was_seen_set = sighting.is_some_and(|it| it.witnessed);
        let recorded = self.stored_until(taint).filter(|_| !was_seen_set);
        sighting.is_some_and(|it| heartbeat.heard_after(it.since + READ_LAG))
            || (added.into_iter().chain(recorded)).any(|it| heartbeat.renewed > Some(it))
    }

    /// Each taint is judged by itself, so that a stale one never counts again because another changed.
    fn has_taint(&self, kind: DeathTaintKind, is_outlived: bool) -> bool {
        (self.node.death_taints.iter())
            .any(|it| it.kind == kind && self.has_outlived(it) == is_outlived)
    }
}

/// `node_info`: the node that `id` is.
pub fn machine_by_taints(
    id: &InstanceId,
    node_info: Option<&NodeInfo>,
    trusts_shutdown_taint: bool,
    now: Now,
) -> Instance {
    let node_info = node_info.filter(|it| it.instance() == Some(id));
    let stands = |kind| node_info.is_some_and(|it| it.has_taint(kind, false));
    let is_stale = |kind| node_info.is_some_and(|it| it.has_taint(kind, true));
    let (state, status) = match node_info.and_then(|it| it.heartbeat) {
        None if node_info.is_some() => (State::Unknown, "its kubelet's heartbeats cannot be read"),
        None => (
            State::Unknown,
            "there is no Node for it, so no taint can say that it is off",
        ),
        // A taint may stay after the machine is back, so it counts only while the kubelet is silent.
        Some(heartbeat) if !heartbeat.is_overdue(now) => (State::Live, "its kubelet is not silent"),
        Some(_) if stands(DeathTaintKind::OutOfService) => (
            State::Off,
            "by the word of whoever tainted its Node out of service",
        ),
        Some(_) if stands(DeathTaintKind::Shutdown) && trusts_shutdown_taint => (
            State::Off,
            "by the cloud controller's shutdown taint, and --trust shutdown-taint",
        ),
        Some(_) if is_stale(DeathTaintKind::OutOfService) || is_stale(DeathTaintKind::Shutdown) => {
            (
                State::Unknown,
                "its kubelet has spoken since its Node was tainted; if it is off now, set the taint anew",
            )
        }
        Some(_) if stands(DeathTaintKind::Shutdown) => (
            State::Unknown,
            "it has the shutdown taint, which counts only with --trust shutdown-taint",
        ),
        Some(_) => (
            State::Unknown,
            "its kubelet is silent; once it is off, taint its Node node.kubernetes.io/out-of-service",
        ),
    };
    Instance {
        id: id.clone(),
        state,
        status: status.to_owned(),
        running: false,
        health: None,
        kind: None,
        local_disks: None,
        deleted_with_machine: Vec::new(),
        deleted_by_detach: Vec::new(),
        launched: None,
        incarnation: None,
        root_device: None,
        volumes: Vec::new(),
    }
}
