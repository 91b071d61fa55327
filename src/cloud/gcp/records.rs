//! Compute's records of disks and machines, and what they mean in the rules' terms.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;

use super::api::{Listed, Record};
use super::fault;
use super::ids::{self, Resource, UNSPECIFIED};
use crate::cloud::Result;
use crate::safety::{
    AttachState, Attachment, CloudFault, FaultKind, Incarnation, Instance, InstanceId,
    MachineHealth, State, Volume, VolumeId,
};

/// The number that handles have used for a project, by the project's ID.
pub type ProjectNumbers = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    self_link: String,
    status: String,
    /// Compute leaves out an empty list.
    #[serde(default)]
    users: Vec<String>,
    access_mode: Option<String>,
    last_attach_timestamp: Option<Timestamp>,
}

impl Listed for Disk {
    const LIST: &str = "compute.disks.list";
    const LIST_KIND: &str = "compute#diskList";
    const FIELDS: &str = "selfLink,status,users,accessMode,lastAttachTimestamp";
}

impl Record for Disk {
    const GET: &str = "compute.disks.get";

    fn self_link(&self) -> &str {
        &self.self_link
    }
}

impl Disk {
    pub fn volume(&self, id: &VolumeId, disk: &Resource) -> Result<Volume> {
        let doubt = |detail: String| CloudFault::new(Self::GET, FaultKind::Unanswered, detail);
        // The users of an UNAVAILABLE disk may be out of date.
        if !["READY", "CREATING", "RESTORING", "DELETING", "FAILED"].contains(&&*self.status) {
            return Err(doubt(format!(
                "the disk is {}",
                printable_status(&self.status)
            )));
        }
        // We must not skip a user that we cannot parse, since it may be the machine in question.
        let attachments = self.users.iter().map(|link| {
            Some(Attachment {
                instance: Some(ids::instance(&Resource::of_link(link)?.to_string())?),
                state: AttachState::Attached,
                device: Some(device(disk)),
                reserved_for_root: false,
                since: self.last_attach_timestamp,
            })
        });
        let attachments: Vec<_> = (attachments.collect::<Option<_>>())
            .ok_or_else(|| doubt("cannot tell which machine one of its users is".to_owned()))?;
        let allows_many = (self.access_mode.as_ref()).is_some_and(|it| it != "READ_WRITE_SINGLE");
        Ok(Volume {
            id: id.clone(),
            shared: allows_many || attachments.len() > 1,
            attachments,
            in_use_by_nobody: false,
        })
    }
}

/// Only the machine's record has device names, and says which disk boots it. So both records give
/// the disk's own path as its device, and the rules find a boot disk by comparing the two.
fn device(disk: &Resource) -> String {
    disk.within_project()
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    self_link: String,
    id: String,
    status: String,
    creation_timestamp: Timestamp,
    last_start_timestamp: Option<Timestamp>,
    #[serde(default)]
    pub disks: Vec<AttachedDisk>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AttachedDisk {
    r#type: Option<String>,
    source: Option<String>,
    pub device_name: Option<String>,
    #[serde(default)]
    pub boot: bool,
    #[serde(default)]
    auto_delete: bool,
}

impl AttachedDisk {
    fn is_local(&self) -> bool {
        self.r#type.as_deref().is_some_and(|it| it != "PERSISTENT")
    }

    pub fn source(&self) -> Option<Resource> {
        Resource::of_link(self.source.as_ref()?)
    }
}

impl Listed for Machine {
    const LIST: &str = "compute.instances.list";
    const LIST_KIND: &str = "compute#instanceList";
    const FIELDS: &str = "selfLink,id,status,creationTimestamp,lastStartTimestamp,disks";
}

impl Record for Machine {
    const GET: &str = "compute.instances.get";

    fn self_link(&self) -> &str {
        &self.self_link
    }
}

impl Machine {
    fn serial(&self) -> Option<u64> {
        self.id.parse().ok()
    }

    /// Whether it is the machine that an earlier read showed, and in the same state.
    pub fn is_still(&self, seen: &Instance) -> bool {
        self.serial() == seen.incarnation.map(|it| it.serial) && self.status == seen.status
    }

    pub fn instance(&self, id: &InstanceId, numbers: &ProjectNumbers) -> Result<Instance> {
        let malformed = || CloudFault::malformed(Self::GET);
        let (mut volumes, mut root_device) = (Vec::new(), None);
        let mut deleted_with_machine = Vec::new();
        for entry in self.disks.iter().filter(|it| !it.is_local()) {
            let disk = entry.source().ok_or_else(malformed)?;
            if entry.boot {
                root_device = Some(device(&disk));
            }
            if entry.auto_delete {
                deleted_with_machine.extend(handles_of(&disk, numbers));
            }
            volumes.extend(handles_of(&disk, numbers));
        }
        Ok(Instance {
            id: id.clone(),
            state: state(&self.status),
            status: printable_status(&self.status).to_owned(),
            running: matches!(&*self.status, "RUNNING" | "PENDING_STOP" | "REPAIRING"),
            health: (self.status == "REPAIRING")
                .then_some(MachineHealth::impaired("it is being repaired", None)),
            kind: None,
            local_disks: Some(self.disks.iter().any(AttachedDisk::is_local)),
            deleted_with_machine,
            deleted_by_detach: Vec::new(),
            launched: Some(self.last_start_timestamp.unwrap_or(self.creation_timestamp)),
            incarnation: Some(Incarnation {
                serial: self.serial().ok_or_else(malformed)?,
                created: self.creation_timestamp,
            }),
            root_device,
            volumes,
        })
    }
}

/// Every handle that may mean `disk`. A surplus one is safe: it can only make the disk seem held.
fn handles_of(disk: &Resource, numbers: &ProjectNumbers) -> Vec<VolumeId> {
    let (project, location) = (&*disk.collection.project, &*disk.collection.location);
    let number = numbers.get(project).map(String::as_str);
    let projects = [project, UNSPECIFIED].into_iter().chain(number);
    projects
        .flat_map(|project| [location, UNSPECIFIED].map(|it| disk.moved(project, it)))
        .map(|it| VolumeId::new(&it.to_string()))
        .collect()
}

fn state(status: &str) -> State {
    match status {
        // TERMINATED is Compute's word for stopped. A deleted machine has no record.
        "TERMINATED" | "STOPPED" => State::Off,
        "STOPPING" | "DEPROVISIONING" => State::Dying,
        // In PENDING_STOP the guest runs as before, for as long as its owner allows.
        "RUNNING" | "PENDING_STOP" | "PENDING" | "PROVISIONING" | "STAGING" | "REPAIRING"
        | "SUSPENDING" | "SUSPENDED" => State::Live,
        _ => State::Unknown,
    }
}

fn printable_status(status: &str) -> &str {
    fault::code(status).unwrap_or("in an unreadable state")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const DISK: &str = "projects/shop/zones/us-east1-b/disks/d";

    fn volume(status: &str, user: &str) -> Result<Volume> {
        let record = json!({"selfLink": DISK, "status": status, "users": [user]});
        let disk: Disk = serde_json::from_value(record).unwrap();
        disk.volume(&VolumeId::new(DISK), &Resource::of_link(DISK).unwrap())
    }

    fn instance(disks: Value) -> Result<Instance> {
        let record = json!({
            "selfLink": "", "id": "7", "status": "RUNNING", "disks": disks,
            "creationTimestamp": "2026-01-02T03:04:05.678-08:00",
        });
        let machine: Machine = serde_json::from_value(record).unwrap();
        machine.instance(&InstanceId::new("vm"), &ProjectNumbers::new())
    }

    #[test]
    fn only_a_machine_that_has_finished_stopping_cannot_write() {
        let statuses = "DEPROVISIONING PENDING PENDING_STOP PROVISIONING REPAIRING RUNNING \
                        STAGING STOPPED STOPPING SUSPENDED SUSPENDING TERMINATED terminated NEW";
        let off = statuses.split(' ').filter(|it| state(it).cannot_write());
        assert_eq!(off.collect::<Vec<_>>(), ["STOPPED", "TERMINATED"]);
    }

    #[test]
    fn a_user_in_another_spelling_fails_the_read() {
        let user = "projects/shop/zones/us-east1-b/instances/vm";
        let held = volume("READY", user).unwrap();
        assert!(held.attachment_to(&InstanceId::new(user)).is_some());
        for other in [
            "projects/123456/zones/us-east1-b/instances/vm",
            "projects/shop/zones/us-east1-b/instances/7",
            "projects/example.com/shop/zones/us-east1-b/instances/vm",
            "zones/us-east1-b/instances/vm",
            "vm",
        ] {
            assert!(volume("READY", other).is_err(), "{other}");
        }
    }

    #[test]
    fn an_unavailable_disk_gives_no_evidence() {
        let fault = volume("UNAVAILABLE", "projects/shop/zones/z/instances/vm").unwrap_err();
        assert_eq!(fault.detail, "the disk is UNAVAILABLE");
    }

    #[test]
    fn an_auto_delete_disk_goes_with_its_machine_under_every_handle() {
        let machine = instance(json!([
            {"source": DISK, "autoDelete": true},
            {"source": format!("{DISK}-kept"), "autoDelete": false},
            {"type": "SCRATCH", "autoDelete": true},
        ]));
        let handles = [
            DISK,
            "projects/shop/zones/UNSPECIFIED/disks/d",
            "projects/UNSPECIFIED/zones/us-east1-b/disks/d",
            "projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d",
        ];
        assert_eq!(
            machine.unwrap().deleted_with_machine,
            handles.map(VolumeId::new)
        );
    }

    #[test]
    fn a_local_ssd_has_no_source_but_every_other_disk_must() {
        let with_ssd = instance(json!([{"type": "SCRATCH"}, {"source": DISK}])).unwrap();
        assert_eq!(with_ssd.local_disks, Some(true));
        let without = instance(json!([{"source": DISK}])).unwrap();
        assert_eq!(without.local_disks, Some(false));
        assert!(instance(json!([{"type": "PERSISTENT", "boot": true}])).is_err());
    }
}
