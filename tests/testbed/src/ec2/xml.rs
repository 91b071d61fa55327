//! Responses in EC2's XML format, API version 2016-11-15.

use std::{collections::BTreeMap, fmt::Display};

use jiff::Timestamp;

use super::{
    Action, ApiError, Attachment, Instance, InstanceId, InstanceState, Interruption, StatusCheck,
    Volume, VolumeId, World,
};

const PROLOGUE: &str = r#"<?xml version="1.0" encoding="UTF-8"?>"#;
const NAMESPACE: &str = "http://ec2.amazonaws.com/doc/2016-11-15/";

pub(super) fn response(action: Action, body: &str) -> String {
    let id = tag("requestId", request_id());
    format!("{PROLOGUE}\n<{action:?}Response xmlns=\"{NAMESPACE}\">{id}{body}</{action:?}Response>")
}

pub(super) fn error(error: &ApiError) -> String {
    let message = error.message.replace('&', "&amp;").replace('<', "&lt;");
    let error = group("Error", [tag("Code", error.code), tag("Message", message)]);
    let response = group(
        "Response",
        [tag("Errors", error), tag("RequestID", request_id())],
    );
    format!("{PROLOGUE}\n{response}")
}

pub(super) fn reservations(world: &World, instances: &[&Instance], next: Option<usize>) -> String {
    let mut devices: BTreeMap<_, _> = instances.iter().map(|it| (it.id, Vec::new())).collect();
    for volume in world.volumes.values() {
        for held in &volume.attachments {
            if let Some(list) = held.instance.and_then(|it| devices.get_mut(&it)) {
                list.push((volume.id, held));
            }
        }
    }
    let reservations = instances.iter().map(|one| {
        [
            tag("reservationId", one.id.to_string().replacen('i', "r", 1)),
            tag("ownerId", "123456789012"),
            set("instancesSet", [instance(one, &devices[&one.id])]),
        ]
        .concat()
    });
    set("reservationSet", reservations) + &optional("nextToken", next)
}

fn instance(instance: &Instance, devices: &[(VolumeId, &Attachment)]) -> String {
    let reason = instance
        .state_reason
        .map(|code| tag("code", code) + &tag("message", code));
    let devices = devices.iter().map(|&(volume, held)| {
        tag("deviceName", &held.device) + &tag("ebs", attachment_status(volume, held))
    });
    [
        tag("instanceId", instance.id),
        state("instanceState", instance.state),
        optional("stateReason", reason),
        tag("instanceType", instance.instance_type),
        time("launchTime", instance.launched_at),
        tag("placement", tag("availabilityZone", instance.zone)),
        optional("instanceLifecycle", instance.spot.map(|_| "spot")),
        optional("spotInstanceRequestId", instance.spot_request_id()),
        tag("rootDeviceType", instance.root_device_type),
        tag("rootDeviceName", instance.root_device_name),
        set("blockDeviceMapping", devices),
        tag(
            "hibernationOptions",
            tag("configured", instance.hibernation_configured),
        ),
    ]
    .concat()
}

pub(super) fn instance_statuses(instances: &[&Instance], next: Option<usize>) -> String {
    let items = instances.iter().map(|instance| {
        // A host that fails also fails the checks of its guests.
        let system = (instance.impairment).filter(|it| it.check == StatusCheck::System);
        [
            tag("instanceId", instance.id),
            tag("availabilityZone", instance.zone),
            state("instanceState", instance.state),
            status_check("systemStatus", system.map(|it| it.since)),
            status_check("instanceStatus", instance.impairment.map(|it| it.since)),
        ]
        .concat()
    });
    set("instanceStatusSet", items) + &optional("nextToken", next)
}

/// The time of a failure is given only to the minute.
fn status_check(name: &str, failed: Option<Timestamp>) -> String {
    let (summary, detail) = match failed {
        Some(_) => ("impaired", "failed"),
        None => ("ok", "passed"),
    };
    let since = failed.map(|it| it.strftime("%Y-%m-%dT%H:%M:00.000Z"));
    let detail =
        tag("name", "reachability") + &tag("status", detail) + &optional("impairedSince", since);
    group(name, [tag("status", summary), set("details", [detail])])
}

pub(super) fn spot_requests(instances: &[&Instance], next: Option<usize>) -> String {
    let items = instances.iter().filter_map(|instance| {
        let request = instance.spot?;
        let behavior = match request.interruption {
            Interruption::Stop => "stop",
            Interruption::Hibernate => "hibernate",
        };
        let fields = [
            tag("spotInstanceRequestId", instance.spot_request_id()?),
            tag("type", "persistent"),
            tag("status", tag("code", request.status)),
            tag("instanceId", instance.id),
            tag("instanceInterruptionBehavior", behavior),
        ];
        Some(fields.concat())
    });
    set("spotInstanceRequestSet", items) + &optional("nextToken", next)
}

pub(super) fn instance_types(types: &[(&str, bool)]) -> String {
    let items = types.iter().map(|(name, has_local_disks)| {
        tag("instanceType", name) + &tag("instanceStorageSupported", has_local_disks)
    });
    set("instanceTypeSet", items)
}

pub(super) fn volumes(world: &World, volumes: &[&Volume], next: Option<usize>) -> String {
    let details = world.settings.tagged_volumes.then(details);
    let items = (volumes.iter()).map(|it| volume(it) + details.as_deref().unwrap_or_default());
    set("volumeSet", items) + &optional("nextToken", next)
}

/// What else EC2 says of a volume that the EBS driver made.
fn details() -> String {
    const PV: &str = "pvc-6f1c2a34-8d7e-4b59-9c10-52e3a7b8d4f6";
    let tags = [
        ("CSIVolumeName", PV),
        ("KubernetesCluster", "production"),
        ("Name", &format!("production-dynamic-{PV}")),
        ("ebs.csi.aws.com/cluster", "true"),
        ("kubernetes.io/cluster/production", "owned"),
        ("kubernetes.io/created-for/pv/name", PV),
        ("kubernetes.io/created-for/pvc/name", "data-database-0"),
        ("kubernetes.io/created-for/pvc/namespace", "default"),
    ];
    let tags = tags.map(|(key, value)| tag("key", key) + &tag("value", value));
    [
        time("createTime", Timestamp::UNIX_EPOCH),
        tag("iops", 3000),
        tag("throughput", 125),
        tag("encrypted", false),
        set("tagSet", tags),
    ]
    .concat()
}

fn volume(volume: &Volume) -> String {
    let in_use = volume.attachments.iter().any(Attachment::is_live);
    [
        tag("volumeId", volume.id),
        tag("size", 8),
        tag("availabilityZone", volume.zone),
        tag("status", if in_use { "in-use" } else { "available" }),
        set(
            "attachmentSet",
            volume
                .attachments
                .iter()
                .map(|held| attachment(volume.id, held)),
        ),
        tag(
            "volumeType",
            if volume.multi_attach { "io2" } else { "gp3" },
        ),
        tag("multiAttachEnabled", volume.multi_attach),
    ]
    .concat()
}

pub(super) fn attachment(volume: VolumeId, held: &Attachment) -> String {
    let holder = match held.instance {
        Some(instance) => tag("instanceId", instance) + &tag("device", &held.device),
        None => tag("instanceOwningService", "ecs.amazonaws.com"),
    };
    holder + &attachment_status(volume, held)
}

fn attachment_status(volume: VolumeId, held: &Attachment) -> String {
    [
        tag("volumeId", volume),
        tag("status", held.state.name()),
        time("attachTime", held.attached_at),
        tag("deleteOnTermination", held.delete_on_termination),
    ]
    .concat()
}

pub(super) fn state_changes(changes: &[(InstanceId, (InstanceState, InstanceState))]) -> String {
    let items = changes.iter().map(|&(id, (before, after))| {
        [
            tag("instanceId", id),
            state("currentState", after),
            state("previousState", before),
        ]
        .concat()
    });
    set("instancesSet", items)
}

fn state(name: &str, state: InstanceState) -> String {
    group(name, [tag("code", state.code()), tag("name", state.name())])
}

fn time(name: &str, at: Timestamp) -> String {
    tag(name, at.strftime("%Y-%m-%dT%H:%M:%S.000Z"))
}

fn request_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

fn tag(name: &str, content: impl Display) -> String {
    format!("<{name}>{content}</{name}>")
}

fn optional(name: &str, content: Option<impl Display>) -> String {
    content
        .map(|content| tag(name, content))
        .unwrap_or_default()
}

fn group(name: &str, children: impl IntoIterator<Item = String>) -> String {
    tag(name, children.into_iter().collect::<String>())
}

fn set(name: &str, items: impl IntoIterator<Item = String>) -> String {
    group(name, items.into_iter().map(|item| tag("item", item)))
}
