use std::{collections::HashMap, path::PathBuf};

use serde::{Deserialize, Serialize};

const CONTEXT_KEY: &str = "backend";

/// What a volume is made of, and so which kind of driver ours is for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Backend {
    /// bindfs of this directory at Stage, and a bind at Publish.
    FuseAtStage(PathBuf),
    /// bindfs of this directory at Publish, one client for each target. Stage mounts nothing.
    FuseAtPublish(PathBuf),
    /// As GoogleCloudPlatform/gcs-fuse-csi-driver: Publish only mounts `/dev/fuse`, and offers the
    /// descriptor to a client in the pod, which asks once. bindfs of this directory stands in for
    /// that client, and nobody serves the pod's later mounts.
    FuseHandedOver(PathBuf),
    /// A bind of this directory at Publish. Stage mounts nothing.
    HostDirectory(PathBuf),
    /// A loop device on this image, bound onto a file at Publish.
    RawBlock(PathBuf),
    /// ext4 on a loop device on this image at Stage, and a bind at Publish. See [`super::Disk`].
    Ext4(PathBuf),
    /// The same with XFS.
    Xfs(PathBuf),
    /// The device in the request's `devicePath` at Stage, unchecked, and a bind at Publish.
    NamedDevice(FileSystem),
    /// ext4 on this device at Stage, whichever the request names, and a bind at Publish.
    FoundDevice(PathBuf),
    Share(Share),
    /// A GlusterFS client at Stage, and a bind at Publish. See [`super::Gluster`].
    Gluster {
        network_namespace: PathBuf,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum FileSystem {
    Ext4,
    Xfs,
}

/// What `mount` is given for a network file system.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    pub kind: String,
    pub source: String,
    pub options: String,
    /// If not, each target gets a mount of its own.
    pub at_stage: bool,
}

impl Backend {
    /// A request's `volume_context`, or a PersistentVolume's `volumeAttributes`.
    pub fn volume_context(&self) -> HashMap<String, String> {
        let json = serde_json::to_string(self).expect("paths are UTF-8");
        [(CONTEXT_KEY.to_owned(), json)].into()
    }

    pub(super) fn from_context(context: &HashMap<String, String>) -> Option<Self> {
        serde_json::from_str(context.get(CONTEXT_KEY)?).ok()
    }
}
