//! CSI messages, servers and clients.

use std::fmt::Display;

pub use volume_capability::access_mode::Mode;
use volume_capability::{AccessMode, AccessType, MountVolume};

include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));

impl ControllerPublishVolumeRequest {
    /// What the attacher sends for a ReadWriteOnce ext4 volume.
    pub fn new(volume: impl Display, node: impl Display) -> Self {
        Self {
            volume_id: volume.to_string(),
            node_id: node.to_string(),
            volume_capability: Some(VolumeCapability {
                access_type: Some(AccessType::Mount(MountVolume {
                    fs_type: "ext4".into(),
                    mount_flags: Vec::new(),
                })),
                access_mode: None,
            }),
            ..Self::default()
        }
        .with_mode(Some(Mode::SingleNodeWriter))
    }

    pub fn with_mode(mut self, mode: Option<Mode>) -> Self {
        self.volume_capability.get_or_insert_default().access_mode =
            mode.map(|mode| AccessMode { mode: mode.into() });
        self
    }
}

impl ControllerUnpublishVolumeRequest {
    pub fn new(volume: impl Display, node: impl Display) -> Self {
        Self {
            volume_id: volume.to_string(),
            node_id: node.to_string(),
            ..Self::default()
        }
    }
}
