//! QingCloud's records in our terms.

use jiff::Timestamp;
use serde::Deserialize;

use super::client::Record;
use super::ids;
use crate::cloud::{device_name, is_among};
use crate::safety::{
    AttachState, Attachment, Instance, InstanceId, MachineHealth, State, Volume, VolumeId,
    printable,
};

/// The API describes a system disk as part of its machine. Should it list one as a volume, this is
/// where it would be attached.
const ROOT_DEVICES: [&str; 2] = ["sda", "vda"];

/// Stands in for a missing `transition_status`, which must not pass for an empty one: only that
/// says that no transition is under way.
const NO_TRANSITION_FIELD: &str = "transition untold";

#[derive(Deserialize)]
pub struct VolumeRecord {
    volume_id: String,
    status: String,
    transition_status: Option<String>,
    status_time: Option<String>,
    instance: Option<Holder>,
    /// A NeonSAN disk can have several.
    instances: Option<Vec<Holder>>,
}

/// A volume that is attached nowhere has one with an empty ID.
#[derive(Deserialize)]
struct Holder {
    instance_id: Option<String>,
    device: Option<String>,
}

#[derive(Deserialize)]
pub struct InstanceRecord {
    instance_id: String,
    status: String,
    transition_status: Option<String>,
    status_time: Option<String>,
    instance_type: Option<String>,
    volume_ids: Option<Vec<String>>,
}

impl Record for VolumeRecord {
    const LISTED_BY: &'static str = "ecm:DescribeVolumes";
    const FILTER: &'static str = "volumes";
    const SET: &'static str = "volume_set";

    fn id(&self) -> &str {
        &self.volume_id
    }
}

impl Record for InstanceRecord {
    const LISTED_BY: &'static str = "ecm:DescribeInstances";
    const FILTER: &'static str = "instances";
    const SET: &'static str = "instance_set";

    fn id(&self) -> &str {
        &self.instance_id
    }
}

/// `None` for a volume that has been deleted.
pub fn volume(record: VolumeRecord) -> Option<Volume> {
    let mut holders: Vec<(&str, Option<&str>)> = Vec::new();
    let further = record.instances.iter().flatten();
    for holder in record.instance.iter().chain(further) {
        let id = holder.instance_id.as_deref().unwrap_or_default();
        if !id.is_empty() && holders.iter().all(|(known, _)| *known != id) {
            holders.push((id, holder.device.as_deref()));
        }
    }
    let transition = record
        .transition_status
        .as_deref()
        .unwrap_or(NO_TRANSITION_FIELD);
    let (state, may_be_free) = match (record.status.as_str(), transition) {
        ("ceased", "") => return None,
        // It can be recovered for two hours, but comes back attached nowhere.
        ("deleted", "") if holders.is_empty() => return None,
        ("in-use", "") => (AttachState::Attached, false),
        ("available" | "in-use", "attaching") => (AttachState::Attaching, false),
        ("available" | "in-use", "detaching") => (AttachState::Detaching, false),
        (
            "pending" | "available" | "suspended" | "deleted",
            "" | "creating" | "suspending" | "resuming" | "deleting" | "recovering",
        ) => (AttachState::Unknown, true),
        _ => (AttachState::Unknown, false),
    };
    let shared = holders.len() > 1;
    let attachments = holders.iter().map(|(id, device)| {
        let device = device.filter(|it| !it.is_empty()).map(device_name);
        Attachment {
            instance: ids::instance(id),
            state,
            reserved_for_root: is_among(&device, &ROOT_DEVICES),
            device,
            // The time is the volume's, so it dates only a sole attachment that is complete.
            since: timestamp(record.status_time.as_deref())
                .filter(|_| state == AttachState::Attached && !shared),
        }
    });
    Some(Volume {
        id: VolumeId::new(&record.volume_id),
        shared,
        attachments: attachments.collect(),
        in_use_by_nobody: holders.is_empty() && !may_be_free,
    })
}

pub fn instance(record: InstanceRecord) -> Instance {
    let status = record.status.as_str();
    let transition = record
        .transition_status
        .as_deref()
        .unwrap_or(NO_TRANSITION_FIELD);
    let volumes = record.volume_ids.iter().flatten();
    Instance {
        id: InstanceId::new(&record.instance_id),
        state: state(status, transition),
        status: match transition {
            "" => printable(status),
            _ => printable(&format!("{status}, {transition}")),
        },
        running: (status, transition) == ("running", ""),
        health: Some(MachineHealth::Unreported(
            "QingCloud has no checks of a machine's health",
        )),
        kind: record.instance_type.as_deref().map(printable),
        // A stop loses only what is in memory.
        local_disks: Some(false),
        deleted_with_machine: Vec::new(),
        deleted_by_detach: Vec::new(),
        // The last change of state, which for a running machine is its start.
        launched: timestamp(record.status_time.as_deref()),
        incarnation: None,
        root_device: None,
        volumes: volumes.map(|it| VolumeId::new(it)).collect(),
    }
}

/// The status stays the old one until a transition ends, so a machine that boots is `stopped`.
fn state(status: &str, transition: &str) -> State {
    match (status, transition) {
        ("ceased", "") => State::Gone,
        // A terminated machine can be recovered for two hours.
        ("stopped" | "terminated", "") => State::Off,
        // Suspension is for arrears, and nothing says that the machine boots afresh after it.
        ("pending" | "running" | "suspended", "") => State::Live,
        ("pending" | "running" | "suspended" | "stopped" | "terminated", _) => match transition {
            "stopping" | "terminating" => State::Dying,
            "creating" | "starting" | "restarting" | "suspending" | "resuming" | "recovering"
            | "resetting" => State::Live,
            _ => State::Unknown,
        },
        _ => State::Unknown,
    }
}

fn timestamp(text: Option<&str>) -> Option<Timestamp> {
    text?.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(status: &str, transition: Option<&str>, holders: &[&str]) -> Option<Volume> {
        let holder = |id: &&str| json!({"instance_id": id, "device": "/dev/vdc"});
        let record = json!({
            "volume_id": "vol-aaaaaaaa",
            "status": status,
            "transition_status": transition,
            "instance": holder(holders.first().unwrap_or(&"")),
            "instances": holders.iter().map(holder).collect::<Value>(),
        });
        volume(serde_json::from_value(record).unwrap())
    }

    #[test]
    fn a_machine_in_transition_is_never_off() {
        for (status, transition, expected) in [
            ("stopped", "starting", State::Live),
            ("stopped", "resetting", State::Live),
            ("terminated", "recovering", State::Live),
            ("running", "stopping", State::Dying),
            ("suspended", "terminating", State::Dying),
            ("stopped", "migrating", State::Unknown),
            ("stopped", NO_TRANSITION_FIELD, State::Unknown),
            ("ceased", "recovering", State::Unknown),
            ("rescuing", "stopping", State::Unknown),
        ] {
            assert_eq!(
                state(status, transition),
                expected,
                "{status}, {transition}"
            );
        }
    }

    #[test]
    fn a_volume_that_names_no_holder_is_free_only_if_its_state_agrees() {
        for (status, transition, is_free) in [
            ("available", Some(""), true),
            ("suspended", Some(""), true),
            ("deleted", Some("recovering"), true),
            ("available", Some("attaching"), false),
            ("available", None, false),
            ("in-use", Some(""), false),
            ("in-use", Some("detaching"), false),
            ("migrating", Some(""), false),
        ] {
            let volume = read(status, transition, &[]).unwrap();
            assert_eq!(
                volume.in_use_by_nobody, !is_free,
                "{status}, {transition:?}"
            );
        }
    }

    #[test]
    fn a_holder_that_the_state_contradicts_is_kept_as_unknown() {
        for status in ["available", "suspended", "deleted"] {
            let volume = read(status, Some(""), &["i-aaaaaaaa"]).unwrap();
            assert_eq!(
                volume.attachments[0].state,
                AttachState::Unknown,
                "{status}"
            );
        }
    }

    #[test]
    fn a_holder_that_is_listed_twice_counts_once() {
        let sole = read("in-use", Some(""), &["i-aaaaaaaa"]).unwrap();
        assert_eq!((sole.attachments.len(), sole.shared), (1, false));
        let both = read("in-use", Some(""), &["i-aaaaaaaa", "i-bbbbbbbb"]).unwrap();
        assert_eq!((both.attachments.len(), both.shared), (2, true));
    }
}
