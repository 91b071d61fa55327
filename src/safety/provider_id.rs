//! Whether a Node's provider ID names the machine that its kubelet runs on.
//!
//! A machine that takes over a Node's name cannot change the provider ID. Unless a driver's node ID
//! gives that away, the old machine's death would later pass for the new one's. A machine in another
//! account would likewise pass for Gone.

use std::time::Instant;

use super::limits::READ_LAG;
use super::{InstanceId, Machine, MachineRef, NodeInfo, Now, State, VolumeAttachment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProviderIdCheck {
    Right,
    /// The machine has been down since then, and the kubelet has not been heard since.
    Doubted(Instant),
    Wrong,
    Undecided,
}

impl NodeInfo {
    /// The machine of a live node that only its provider ID identifies. If `may_be_elsewhere`, also
    /// one that its node ID confirms, since that says nothing about the account that it is in.
    pub fn provider_to_check(&self, may_be_elsewhere: bool, now: Now) -> Option<&InstanceId> {
        let id = self.node.provider.id().filter(|_| self.is_alive(now))?;
        let is_wanted = match &self.registered {
            MachineRef::Opaque => true,
            registered => may_be_elsewhere && registered.id() == Some(id),
        };
        is_wanted.then_some(id)
    }
}

/// Whether our record on the attachment names a machine that its node is known not to be. The mark
/// goes when the Node is deleted, and that machine's death would then pass for the node's.
pub fn has_wrong_record(
    attachment: &VolumeAttachment,
    node_info: impl FnOnce() -> Option<NodeInfo>,
) -> bool {
    let is_unidentified = |it: NodeInfo| it.node.has_wrong_provider && it.instance().is_none();
    !attachment.has_volume_source
        && attachment.record.is_some()
        && node_info().is_some_and(is_unidentified)
}

/// The machines that the CSI node ID and the provider ID name, if they differ and the attach is new.
/// It is new until we have put it on record.
pub fn node_id_mismatch(
    attachment: &VolumeAttachment,
    node_info: impl FnOnce() -> Option<NodeInfo>,
) -> Option<(InstanceId, InstanceId)> {
    if !attachment.has_volume_source || attachment.deleting || attachment.current_record().is_some()
    {
        return None;
    }
    let node_info = node_info()?;
    let (node_id, provider) = node_info
        .registered
        .id()
        .zip(node_info.node.provider.id())?;
    (node_id != provider).then(|| (node_id.clone(), provider.clone()))
}

/// `node_info` must have been read before `machine`, so that a heartbeat which it shows lies between
/// two reads of a machine that is down. `earlier` is the result of the last check in this boot.
pub fn check_provider_id(
    node_info: &NodeInfo,
    machine: &Machine,
    earlier: ProviderIdCheck,
    now: Now,
) -> ProviderIdCheck {
    let is_heard_after = |it| (node_info.heartbeat).is_some_and(|h| h.heard_after(it + READ_LAG));
    match (machine.state, earlier) {
        (State::Live, _) => ProviderIdCheck::Right,
        (State::Dying | State::Unknown, _) => ProviderIdCheck::Undecided,
        (_, ProviderIdCheck::Doubted(since)) if is_heard_after(since) => ProviderIdCheck::Wrong,
        (_, ProviderIdCheck::Doubted(_) | ProviderIdCheck::Wrong) => earlier,
        (State::Off | State::Gone, _) => ProviderIdCheck::Doubted(now.instant),
    }
}
