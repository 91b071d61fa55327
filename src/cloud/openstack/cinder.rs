//! Volumes: their records in our terms, and the removal of an attachment that Nova left behind.

use std::collections::BTreeMap;

use http::{Method, StatusCode};
use serde::Deserialize;

use super::keystone::Service;
use super::search::Readable;
use super::session::{Call, Session};
use super::wire::{self, Page, PageLink, Uuid};
use crate::cloud::{Result, device_name};
use crate::safety::{AttachState, Attachment, CloudFault, InstanceId, Now, Volume, VolumeId};

/// Only an administrator is told a server's root device, so we take the first disk on each bus for
/// one.
const ROOT_DEVICES: [&str; 4] = ["vda", "sda", "xvda", "hda"];

#[derive(Deserialize)]
struct VolumeRecord {
    id: Uuid,
    status: String,
    multiattach: Option<bool>,
    /// `"true"` or `"false"`.
    bootable: Option<String>,
    updated_at: Option<String>,
    /// Cinder lists here only the attachments that are complete.
    attachments: Vec<CompletedAttachment>,
}

#[derive(Deserialize)]
struct CompletedAttachment {
    attachment_id: Uuid,
    server_id: Option<String>,
    device: Option<String>,
    attached_at: Option<String>,
}

/// An attachment in any state. We never ask for its details, which hold the storage's passwords.
#[derive(Deserialize)]
struct AttachmentSummary {
    id: Uuid,
    volume_id: Uuid,
    instance: Option<String>,
    status: String,
}

#[derive(Deserialize)]
struct VolumeResponse {
    volume: VolumeRecord,
}

#[derive(Deserialize)]
struct Volumes {
    volumes: Vec<VolumeRecord>,
    #[serde(default)]
    volumes_links: Vec<PageLink>,
}

#[derive(Deserialize)]
struct Attachments {
    attachments: Vec<AttachmentSummary>,
}

impl Page for Volumes {
    type Item = VolumeRecord;
    const SERVICE: Service = Service::Cinder;
    const ACTION: &'static str = "volume:get_all";

    fn id(volume: &VolumeRecord) -> &Uuid {
        &volume.id
    }

    fn open(self) -> (Vec<VolumeRecord>, bool) {
        (self.volumes, wire::has_next(&self.volumes_links))
    }
}

impl Page for Attachments {
    type Item = AttachmentSummary;
    const SERVICE: Service = Service::Cinder;
    const ACTION: &'static str = "the list of Cinder's attachments";

    fn id(attachment: &AttachmentSummary) -> &Uuid {
        &attachment.id
    }

    /// This list has no links, and is cut without notice at a size that the site sets. We assume
    /// only that the size is more than one, which saves a request in the usual case.
    fn open(self) -> (Vec<AttachmentSummary>, bool) {
        let may_be_cut = self.attachments.len() > 1;
        (self.attachments, may_be_cut)
    }
}

/// Attachments are read before volumes, so that no attachment is newer than its volume's
/// `updated_at`.
impl Readable for Volume {
    type Id = VolumeId;

    fn id(&self) -> &VolumeId {
        &self.id
    }

    async fn get(session: &Session, id: &VolumeId) -> Result<Option<Self>> {
        let found = read(session, id).await?;
        Ok(found.map(|(record, summaries)| record.translate(&summaries)))
    }

    async fn list(session: &Session) -> Result<Vec<Self>> {
        let mut by_volume = BTreeMap::<_, Vec<_>>::new();
        for summary in wire::list::<Attachments>(session, "attachments", None).await? {
            let of_volume = by_volume.entry(summary.volume_id.clone()).or_default();
            of_volume.push(summary);
        }
        let records = wire::list::<Volumes>(session, "volumes/detail", None).await?;
        let translate =
            |it: &VolumeRecord| it.translate(by_volume.get(&it.id).map_or(&[], Vec::as_slice));
        Ok(records.iter().map(translate).collect())
    }
}

async fn read(
    session: &Session,
    id: &VolumeId,
) -> Result<Option<(VolumeRecord, Vec<AttachmentSummary>)>> {
    const ACTION: &str = "volume:get";
    let filter = Some(("volume_id", id.as_str()));
    let mut summaries = wire::list::<Attachments>(session, "attachments", filter).await?;
    // A site can turn the filter off.
    summaries.retain(|it| it.volume_id.as_str() == id.as_str());
    let call = Call::new(Service::Cinder, ACTION, format!("volumes/{id}"));
    let reply = session.send(&call).await?;
    if wire::is_missing(&reply, id.as_str()) {
        return Ok(None);
    }
    let record = wire::body::<VolumeResponse>(&reply)?.volume;
    (record.id.as_str() == id.as_str())
        .then_some(Some((record, summaries)))
        .ok_or_else(|| CloudFault::malformed(ACTION))
}

impl VolumeRecord {
    fn translate(&self, summaries: &[AttachmentSummary]) -> Volume {
        let attachments: Vec<_> = self.attachments(summaries).map(|(_, it)| it).collect();
        let is_held = ["in-use", "reserved", "attaching", "detaching"].contains(&&*self.status);
        Volume {
            id: VolumeId::new(self.id.as_str()),
            shared: self.multiattach == Some(true),
            in_use_by_nobody: is_held && attachments.is_empty(),
            attachments,
        }
    }

    /// Every attachment that either read shows, with its ID.
    fn attachments<'a>(
        &'a self,
        summaries: &'a [AttachmentSummary],
    ) -> impl Iterator<Item = (&'a Uuid, Attachment)> {
        // The status is the volume's, and does not say which of several servers it means.
        let state = match (self.status.as_str(), self.attachments.len()) {
            ("detaching", 1) => AttachState::Detaching,
            _ => AttachState::Attached,
        };
        let completed = self.attachments.iter().map(move |it| {
            let mut attachment = self.attachment(&it.server_id, state, it.device.as_deref());
            attachment.since = wire::time(it.attached_at.as_deref()).or(attachment.since);
            (&it.attachment_id, attachment)
        });
        let others = summaries
            .iter()
            .filter(|summary| (self.attachments.iter()).all(|it| it.attachment_id != summary.id))
            .filter_map(|it| Some((&it.id, self.attachment(&it.instance, it.state()?, None))));
        completed.chain(others)
    }

    fn attachment(
        &self,
        server: &Option<String>,
        state: AttachState,
        device: Option<&str>,
    ) -> Attachment {
        let device = device.map(device_name);
        Attachment {
            // Without a server, it is attached to a host: Glance's, or a backup service's.
            instance: server.as_deref().and_then(super::ids::server),
            state,
            reserved_for_root: match &device {
                Some(name) => ROOT_DEVICES.contains(&name.as_str()),
                None => self.bootable.as_deref() == Some("true"),
            },
            device,
            since: wire::time(self.updated_at.as_deref()),
        }
    }
}

impl AttachmentSummary {
    fn state(&self) -> Option<AttachState> {
        Some(match self.status.as_str() {
            "detached" | "deleted" => return None,
            "reserved" | "attaching" | "error_attaching" => AttachState::Attaching,
            "attached" => AttachState::Attached,
            "error_detaching" => AttachState::Detaching,
            _ => AttachState::Unknown,
        })
    }
}

/// Deletes the attachments of one server, of which a failed migration leaves two.
pub async fn detach(
    session: &Session,
    server: &InstanceId,
    volume: &VolumeId,
    expires: Now,
) -> Result<()> {
    const ACTION: &str = "volume:attachment_delete";
    let found = read(session, volume).await;
    let Some((record, summaries)) = found.map_err(|it| it.before(ACTION))? else {
        return Ok(());
    };
    let of_server: Vec<_> = (record.attachments(&summaries))
        .filter(|(_, it)| it.instance.as_ref() == Some(server))
        .map(|(id, _)| id.as_str())
        .collect();
    for id in of_server {
        let path = format!("attachments/{id}");
        let call = Call::new(Service::Cinder, ACTION, path).change(Method::DELETE, expires);
        let reply = session.send(&call).await?;
        if wire::is_missing(&reply, id) {
            continue;
        }
        wire::outcome(&reply, |_| match reply.status {
            // To ask Nova about the attachment, Cinder exchanges our token for another.
            StatusCode::INTERNAL_SERVER_ERROR => Some(
                "Cinder cannot ask Nova about an attachment for an application credential or a \
                 trust, so if we use one, have us log in with a password, or run `openstack volume \
                 attachment delete` with yours",
            ),
            StatusCode::CONFLICT => Some(
                "Cinder says that Nova still uses the attachment, so the server may exist after \
                 all: have the cloud's operator find it, and detach the volume through Nova",
            ),
            StatusCode::BAD_REQUEST => {
                Some("the volume's state does not allow it: the cloud's operator must repair it")
            }
            _ => None,
        })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const ID: &str = "f7223234-1afc-4d19-bfa3-d19deb6235ef";

    fn volume(status: &str, bootable: &str, attachment: Option<(Value, &str)>) -> Volume {
        let record = json!({"id": ID, "status": status, "bootable": bootable, "multiattach": null, "attachments": []});
        let summary = attachment.map(|(server, status)| {
            let fields = json!({"id": ID, "volume_id": ID, "instance": server, "status": status});
            AttachmentSummary::deserialize(fields).unwrap()
        });
        VolumeRecord::deserialize(record)
            .unwrap()
            .translate(summary.as_slice())
    }

    #[test]
    fn a_volume_that_is_held_with_no_attachment_is_a_contradiction() {
        for status in ["in-use", "reserved", "attaching", "detaching"] {
            assert!(volume(status, "false", None).in_use_by_nobody, "{status}");
        }
        let free = volume("available", "false", Some((ID.into(), "detached")));
        assert_eq!((free.in_use_by_nobody, free.attachments), (false, vec![]));
    }

    #[test]
    fn a_bootable_volume_with_no_device_may_be_a_root_disk() {
        let is_root = |bootable| {
            let shelved = volume("reserved", bootable, Some((ID.into(), "reserved")));
            shelved.attachments[0].reserved_for_root
        };
        assert_eq!((is_root("true"), is_root("false")), (true, false));
    }

    #[test]
    fn an_attachment_of_an_unknown_kind_is_kept() {
        let held = &volume("error", "false", Some((Value::Null, "novel"))).attachments[0];
        assert_eq!((&held.instance, held.state), (&None, AttachState::Unknown));
    }
}
