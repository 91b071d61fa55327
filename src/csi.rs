//! The CSI messages that we read, and the paths of their methods.

use std::collections::BTreeMap;

use prost::Message;
use secrecy::zeroize::Zeroize;

use crate::safety::AccessMode;
use volume_capability::access_mode::Mode;

include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));

pub const GET_PLUGIN_INFO: &str = "/csi.v1.Identity/GetPluginInfo";
pub const PROBE: &str = "/csi.v1.Identity/Probe";
pub const CONTROLLER_PUBLISH: &str = "/csi.v1.Controller/ControllerPublishVolume";
pub const CONTROLLER_UNPUBLISH: &str = "/csi.v1.Controller/ControllerUnpublishVolume";
pub const CONTROLLER_CAPABILITIES: &str = "/csi.v1.Controller/ControllerGetCapabilities";
pub const CONTROLLER_GET_VOLUME: &str = "/csi.v1.Controller/ControllerGetVolume";
pub const LIST_VOLUMES: &str = "/csi.v1.Controller/ListVolumes";
pub const NODE_STAGE: &str = "/csi.v1.Node/NodeStageVolume";
pub const NODE_UNSTAGE: &str = "/csi.v1.Node/NodeUnstageVolume";
pub const NODE_PUBLISH: &str = "/csi.v1.Node/NodePublishVolume";
pub const NODE_UNPUBLISH: &str = "/csi.v1.Node/NodeUnpublishVolume";

/// The calls that mount and unmount a volume.
pub const NODE_CALLS: [&str; 4] = [NODE_STAGE, NODE_PUBLISH, NODE_UNPUBLISH, NODE_UNSTAGE];

/// `NodeStageVolume`, for [`NODE_STAGE`].
pub fn method_name(path: &'static str) -> &'static str {
    path.rsplit('/').next().unwrap_or(path)
}

impl ProbeResponse {
    pub fn not_ready() -> Self {
        Self {
            ready: Some(probe_response::Ready { value: false }),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.ready.is_none_or(|ready| ready.value)
    }
}

impl ControllerPublishVolumeRequest {
    pub fn access(&self) -> AccessMode {
        let access_mode = self.volume_capability.and_then(|it| it.access_mode);
        match access_mode.map_or(Mode::Unknown, |it| it.mode()) {
            Mode::SingleNodeWriter
            | Mode::SingleNodeReaderOnly
            | Mode::SingleNodeSingleWriter
            | Mode::SingleNodeMultiWriter => AccessMode::SingleNode,
            Mode::MultiNodeReaderOnly
            | Mode::MultiNodeSingleWriter
            | Mode::MultiNodeMultiWriter => AccessMode::MultiNode,
            Mode::Unknown => AccessMode::Unknown,
        }
    }
}

pub fn is_block(capability: Option<&NodeCapability>) -> bool {
    capability.is_some_and(|it| it.block.is_some())
}

/// The secret `cloud`, with which the Cinder driver chooses among its configured clouds.
pub fn chosen_cloud(secrets: &[MapEntry]) -> Option<&str> {
    let last = secrets.iter().rfind(|it| it.key == b"cloud")?;
    str::from_utf8(&last.value).ok()
}

impl Zeroize for MapEntry {
    fn zeroize(&mut self) {
        self.key.zeroize();
        self.value.zeroize();
    }
}

impl Zeroize for UnpublishSecrets {
    fn zeroize(&mut self) {
        self.secrets.zeroize();
    }
}

/// Whether a NodeStage message may hold a secret. One that cannot be decoded may.
pub fn stage_has_secrets(message: &[u8]) -> bool {
    NodeStageVolumeRequest::decode(message)
        .ok()
        .is_none_or(|it| has_secrets([it.secrets, it.volume_context], it.volume_capability))
}

pub fn publish_has_secrets(message: &[u8]) -> bool {
    NodePublishVolumeRequest::decode(message)
        .ok()
        .is_none_or(|it| has_secrets([it.secrets, it.volume_context], it.volume_capability))
}

fn has_secrets(maps: [Vec<Vec<u8>>; 2], capability: Option<NodeCapability>) -> bool {
    let flags = capability.and_then(|it| it.mount).map(|it| it.mount_flags);
    maps.iter().chain(&flags).any(|it| !it.is_empty())
}

/// A NodePublish message with another target. We append the field rather than encode the message
/// again, which would lose the fields that we do not know. In protobuf the last value wins.
pub fn with_target(message: &[u8], target: &str) -> Vec<u8> {
    let change = NodePublishVolumeRequest {
        target_path: target.to_owned(),
        ..Default::default()
    };
    [message, &change.encode_to_vec()].concat()
}

/// The NodeStage that kubelet sends for a NodePublish's volume, if that volume has no stage secret.
pub fn stage_for(publish: &[u8]) -> Option<StageFields> {
    const OF_THE_POD: [&[u8]; 3] = [
        b"csi.storage.k8s.io/pod.",
        b"csi.storage.k8s.io/serviceAccount.",
        b"csi.storage.k8s.io/ephemeral",
    ];
    let mut it = PublishFields::decode(publish).ok()?;
    (it.volume_context).retain(|it| !OF_THE_POD.iter().any(|prefix| it.key.starts_with(prefix)));
    Some(StageFields {
        volume_id: it.volume_id,
        publish_context: it.publish_context,
        staging_target_path: it.staging_target_path,
        volume_capability: it.volume_capability,
        volume_context: it.volume_context,
    })
}

/// A NodeStage message with the `publish_context` of a later NodePublish, appended as in [`with_target`].
pub fn with_publish_context(stage: &[u8], publish: &[u8]) -> Vec<u8> {
    let change = StageFields {
        publish_context: PublishContext::decode(publish).unwrap_or_default().entries,
        ..Default::default()
    };
    [stage, &change.encode_to_vec()].concat()
}

/// The device that a NodeStage names: `devicePath` for EBS, and `DevicePath` for Cinder.
pub fn device_path(stage: &[u8]) -> Option<String> {
    let mut context = publish_context(stage).into_iter();
    let (_, path) = context.find(|(key, _)| key.eq_ignore_ascii_case(b"devicePath"))?;
    String::from_utf8(path).ok()
}

/// What the attach has told the node, from a NodeStage or a NodePublish.
pub fn publish_context(message: &[u8]) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let entries = PublishContext::decode(message).unwrap_or_default().entries;
    entries.into_iter().map(|it| (it.key, it.value)).collect()
}
