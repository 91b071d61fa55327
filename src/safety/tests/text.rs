//! Evidence as a person reads it.

use super::*;

#[test]
fn a_detach_is_summed_up_by_its_volume_and_machine() {
    table! {
        let it = detach_evidence(); check it.summary(now());
        => "vol-1 is held by i-1 (attached); i-1 is Live (status)";
        it.volume = disk(&[]) => "vol-1 is attached nowhere; i-1 is Live (status)";
        it.machine = None, it.volume = Lookup::NotFound => "vol-1 was not found";
        it.machine = None, it.volume = throttled() => "Describe was throttled: code 7";
        it.machine = None, it.volume = disk(&[1, 2]), found(&mut it.volume).attachments[1].instance = None
            => "vol-1 is held by i-1 (attached) and a service of the cloud (attached)";
    }
}

#[test]
fn a_node_is_summed_up_by_its_heartbeat_and_machines() {
    table! {
        let it = Scene::of(node_evidence()); check it.facts.summary(now());
        => "last heartbeat seen 1s ago; i-1 is Live (status)";
        it.node_info().heartbeat = None => "heartbeats cannot be read; i-1 is Live (status)";
        it.facts.node_info = None, it.facts.machines[0].lookup = Lookup::NotFound
            => "the Node is deleted; i-1 is Gone (not found)";
    }
}

#[test]
fn a_permitted_detach_says_which_step_and_why() {
    let machine = machine(1, Off);
    let text = Reason::ForceDetach(machine).to_string();
    assert_eq!(text, "forced detach, because i-1 is Off (status)");
}

#[test]
fn a_claim_is_shown_with_its_namespace() {
    assert_eq!(pv().claim.as_ref().unwrap().0.to_string(), "db/data");
}

#[test]
fn outside_text_is_cut_short_and_cannot_drive_a_terminal() {
    assert_eq!(printable("a\n\x1b[2J"), r"a\n\u{1b}[2J");
    assert_eq!(printable(r#"'é' "b" \"#), r#"'é' "b" \"#);
    assert_eq!(printable(&"é".repeat(201)), "é".repeat(200));
    assert_eq!(VolumeId::new("a\n\x1b").to_string(), r"a\n\u{1b}");
}
