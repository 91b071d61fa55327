//! When a Node's provider ID is taken to name another machine than its kubelet's.

use super::ProviderIdCheck::{Doubted, Right, Undecided, Wrong};
use super::*;

fn opaque() -> NodeInfo {
    let registered = MachineRef::Opaque;
    NodeInfo {
        registered,
        ..node_info()
    }
}

#[test]
fn a_live_node_is_checked_if_no_node_id_identifies_it_or_it_may_be_in_another_account() {
    table! {
        let it = (opaque(), false);
        check it.0.provider_to_check(it.1, now()).cloned();
        => Some(id(1));
        edit(&mut it.0.node).has_wrong_provider = true => Some(id(1));
        it.0.registered = named(1) => None;
        it.0.registered = named(1), it.1 = true => Some(id(1));
        it.0.registered = named(2), it.1 = true => None;
        it.0.registered = MachineRef::Absent, it.1 = true => None;
        it.0.heartbeat = Some(heartbeat(MIN)) => None;
        edit(&mut it.0.node).provider = MachineRef::Foreign => None;
    }
}

#[test]
fn it_is_wrong_only_if_the_kubelet_speaks_between_two_reads_of_a_machine_that_is_down() {
    let doubted = |age| Doubted(ago(age).instant);
    table! {
        let it = (opaque(), Gone, doubted(20 * SEC));
        check check_provider_id(&it.0, &machine(1, it.1), it.2, now());
        => Wrong;
        it.1 = Off => Wrong;
        it.2 = Wrong => Wrong;
        it.2 = doubted(6 * SEC + MS) => Wrong;
        it.2 = doubted(6 * SEC) => doubted(6 * SEC);
        it.0.heartbeat = Some(heartbeat(MIN)) => doubted(20 * SEC);
        it.2 = Undecided => Doubted(now().instant);
        it.2 = Right => Doubted(now().instant);
        it.1 = Live => Right;
        it.1 = Live, it.2 = Wrong => Right;
        it.1 = Dying => Undecided;
        it.1 = State::Unknown => Undecided;
    }
}

#[test]
fn a_wrong_provider_id_identifies_nothing_but_another_node_id_still_does() {
    table! {
        let it = opaque();
        check (it.instance().cloned(), it.covered_machine().cloned(), it.is_on_platform());
        => (Some(id(1)), Some(id(1)), true);
        it.registered = MachineRef::Absent => (Some(id(1)), None, true);
        edit(&mut it.node).has_wrong_provider = true => (None, None, true);
        edit(&mut it.node).has_wrong_provider = true, it.registered = named(2) => (Some(id(2)), Some(id(2)), true);
        edit(&mut it.node).has_wrong_provider = true, it.registered = named(1) => (None, None, true);
        edit(&mut it.node).provider = MachineRef::Foreign => (None, None, false);
        edit(&mut it.node).provider = MachineRef::Absent, it.registered = named(2) => (Some(id(2)), Some(id(2)), true);
    }
}

#[test]
fn a_new_attach_is_warned_of_if_the_node_id_and_the_provider_id_name_two_machines() {
    let attaching = || {
        let (mut attachment, mut node_info) = (Arc::unwrap_or_clone(va()), node_info());
        (attachment.record, attachment.published_to) = (None, named(2));
        node_info.registered = named(2);
        (attachment, node_info)
    };
    table! {
        let it = attaching(); check node_id_mismatch(&it.0, || Some(it.1.clone()));
        => Some((id(2), id(1)));
        it.0.record = Some(record(1, HOUR)) => Some((id(2), id(1)));
        it.0.record = Some(record(2, HOUR)) => None;
        it.0.deleting = true => None;
        it.0.has_volume_source = false => None;
        it.1.registered = named(1) => None;
        it.1.registered = MachineRef::Opaque => None;
        edit(&mut it.1.node).provider = MachineRef::Absent => None;
    }
}
