//! Which boot is the last that can have a volume mounted.

use super::*;

struct Leaving {
    attachment: Arc<VolumeAttachment>,
    known: Option<BootId>,
    node_info: NodeInfo,
}

impl Leaving {
    fn node(&mut self) -> &mut Node {
        edit(&mut self.node_info.node)
    }

    fn boot(&self) -> Option<&str> {
        let subject = (&vol(1), &*self.attachment);
        last_mount_boot(subject, self.known.as_ref(), &self.node_info, now()).map(BootId::as_str)
    }
}

/// Attached in the first boot, and in use in the second as its attachment is deleted.
fn leaving() -> Leaving {
    let mut it = Leaving {
        attachment: deleting_va(),
        known: None,
        node_info: node_info(),
    };
    it.node().boot = Some(BootId::new("second"));
    it
}

#[test]
fn it_is_the_boot_that_the_node_shows_after_the_deletion() {
    table! {
        let it = leaving(); check it.boot();
        => Some("second");
        it.node_info.heartbeat = Some(heartbeat(HOUR)) => Some("second");
        edit(&mut it.attachment).record = None => Some("second");
        it.known = Some(BootId::new("first")) => Some("first");
        it.attachment = va() => None;
        it.node().boot = None => None;
        it.node_info.registered = named(2) => None;
        it.node_info.registered = MachineRef::Absent => Some("second");
        it.node().provider = named(2) => None;
    }
}

#[test]
fn it_is_the_boot_of_the_attach_once_a_live_kubelet_has_let_the_volume_go() {
    table! {
        let it = leaving(); check { it.node().in_use.clear(); it.boot() };
        => Some("first");
        it.known = Some(BootId::new("second")) => Some("first");
        it.node_info.heartbeat = Some(heartbeat(12 * SEC)) => Some("second");
        it.node().created = Some(ago(MIN - MS).wall) => Some("second");
        it.node().created = Some(ago(MIN).wall) => Some("first");
        edit(&mut it.attachment).record = None => Some("second");
    }
}
