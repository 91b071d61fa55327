//! The CSI messages that we read, and the paths of their methods.

use crate::safety::Access;
use volume_capability::access_mode::Mode;

include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));

pub const GET_PLUGIN_INFO: &str = "/csi.v1.Identity/GetPluginInfo";
pub const PROBE: &str = "/csi.v1.Identity/Probe";
pub const CONTROLLER_PUBLISH: &str = "/csi.v1.Controller/ControllerPublishVolume";
pub const CONTROLLER_UNPUBLISH: &str = "/csi.v1.Controller/ControllerUnpublishVolume";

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
    pub fn access(&self) -> Access {
        let access_mode = self.volume_capability.and_then(|it| it.access_mode);
        match access_mode.map_or(Mode::Unknown, |it| it.mode()) {
            Mode::SingleNodeWriter
            | Mode::SingleNodeReaderOnly
            | Mode::SingleNodeSingleWriter
            | Mode::SingleNodeMultiWriter => Access::SingleNode,
            Mode::MultiNodeReaderOnly
            | Mode::MultiNodeSingleWriter
            | Mode::MultiNodeMultiWriter => Access::MultiNode,
            Mode::Unknown => Access::Unknown,
        }
    }
}
