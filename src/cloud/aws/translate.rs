//! EC2's records in our terms. `None` means that a record lacks something that we rely on.

use aws_sdk_ec2::primitives::DateTime;
use aws_sdk_ec2::types as ec2;
use jiff::Timestamp;

use crate::cloud::{device_name, is_among};
use crate::safety::{
    AttachState, Attachment, Instance, InstanceId, State, Volume, VolumeId, printable,
};

/// The names that AWS's images use for root disks. They guard a disk whose machine is no longer
/// there to ask. The EBS driver attaches under none of them.
const ROOT_DEVICES: [&str; 4] = ["sda", "sda1", "xvda", "xvda1"];

pub fn volume(volume: &ec2::Volume) -> Option<Volume> {
    Some(Volume {
        id: VolumeId::new(volume.volume_id()?),
        shared: volume.multi_attach_enabled().unwrap_or(false),
        attachments: volume.attachments().iter().filter_map(attachment).collect(),
        in_use_by_nobody: volume.attachments().is_empty()
            && volume.state == Some(ec2::VolumeState::InUse),
    })
}

fn attachment(attachment: &ec2::VolumeAttachment) -> Option<Attachment> {
    let state = match attachment.state().map(ec2::VolumeAttachmentState::as_str) {
        Some("detached") => return None,
        Some("attaching") => AttachState::Attaching,
        Some("attached") => AttachState::Attached,
        Some("detaching") => AttachState::Detaching,
        Some("busy") => AttachState::Busy,
        _ => AttachState::Unknown,
    };
    let device = attachment.device().map(device_name);
    let instance = attachment.instance_id().filter(|it| !it.is_empty());
    Some(Attachment {
        instance: instance.map(InstanceId::new),
        state,
        reserved_for_root: is_among(&device, &ROOT_DEVICES),
        device,
        since: attachment.attach_time().and_then(timestamp),
    })
}

/// `request` is the machine's Spot request, if it has one and EC2 listed it.
pub fn instance(
    id: &InstanceId,
    instance: &ec2::Instance,
    request: Option<&ec2::SpotInstanceRequest>,
) -> Instance {
    let (state, status) = state(instance, request);
    let disks = (instance.block_device_mappings().iter())
        .filter_map(|it| it.ebs())
        .filter(|it| it.status() != Some(&ec2::AttachmentStatus::Detached));
    let volume_id = |it: &ec2::EbsInstanceBlockDevice| it.volume_id().map(VolumeId::new);
    Instance {
        id: id.clone(),
        state,
        running: state_name(instance) == "running",
        health: None,
        kind: instance.instance_type().map(|it| it.as_str().to_owned()),
        status,
        local_disks: None,
        deleted_with_machine: (disks.clone())
            .filter(|it| it.delete_on_termination() != Some(false))
            .filter_map(volume_id)
            .collect(),
        deleted_by_detach: Vec::new(),
        incarnation: None,
        launched: instance.launch_time().and_then(timestamp),
        root_device: instance.root_device_name().map(device_name),
        volumes: disks.filter_map(volume_id).collect(),
    }
}

pub fn state_name(instance: &ec2::Instance) -> &str {
    let name = instance.state().and_then(|it| it.name());
    name.map_or("no state", |it| it.as_str())
}

fn state(instance: &ec2::Instance, request: Option<&ec2::SpotInstanceRequest>) -> (State, String) {
    let name = state_name(instance);
    let state = match name {
        "terminated" => State::Gone,
        "shutting-down" => State::Dying,
        "stopped" | "stopping" => match hibernation(instance, request) {
            Some(how) => return (State::Live, format!("{name}, {how}")),
            None if name == "stopped" => State::Off,
            None => State::Dying,
        },
        "pending" | "running" => State::Live,
        _ => State::Unknown,
    };
    (state, printable(name))
}

/// A hibernated machine resumes with its mounts and its page cache. Only a hibernation that a user
/// asked for has a reason code of its own, so a machine that can hibernate is Off only after a
/// user's plain stop. To EC2, a guest that hibernates by itself has simply shut down.
fn hibernation(
    instance: &ec2::Instance,
    request: Option<&ec2::SpotInstanceRequest>,
) -> Option<&'static str> {
    use ec2::InstanceInterruptionBehavior::{Stop, Terminate};

    let reason = instance.state_reason().and_then(|it| it.code());
    if reason == Some("Client.UserInitiatedHibernate") {
        return Some("hibernated");
    }
    let is_spot = instance.spot_instance_request_id().is_some()
        || instance.instance_lifecycle() == Some(&ec2::InstanceLifecycleType::Spot)
        || reason == Some("Server.SpotInstanceShutdown");
    // A Spot request can ask for hibernation although the machine's own option is off.
    let behavior = request.and_then(|it| it.instance_interruption_behavior());
    let configured = instance.hibernation_options().and_then(|it| it.configured);
    let can_hibernate =
        configured == Some(true) || (is_spot && !matches!(behavior, Some(Stop | Terminate)));
    // An interruption by AWS's fault injection service can show as a user's stop on the machine.
    let status = request.and_then(|it| it.status()?.code());
    let stopped_by_a_user = reason == Some("Client.UserInitiatedShutdown")
        && (!is_spot || status == Some("instance-stopped-by-user"));
    (can_hibernate && !stopped_by_a_user).then_some("perhaps hibernated")
}

pub fn timestamp(time: &DateTime) -> Option<Timestamp> {
    Timestamp::from_second(time.secs()).ok()
}
