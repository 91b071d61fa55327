//! The drivers whose dead mounts we leave to them. Each entry was read in that driver's source.

use std::time::Duration;

/// What a driver does about its own dead mounts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SelfRepair {
    /// How long it gets before a pod whose mount is still dead needs a restart.
    pub takes: Duration,
    /// Whether it also replaces the mount inside running containers.
    pub reaches_containers: bool,
    /// Whether a new pod may be given the same dead staging mount.
    pub trusts_staging: bool,
}

impl SelfRepair {
    /// `None` for a driver that we help.
    pub fn of(driver: &str) -> Option<Self> {
        let within = |seconds: u64| Self {
            takes: Duration::from_secs(seconds),
            ..Self::default()
        };
        match driver {
            // It mounts again at kubelet's next NodePublish, which comes about once a minute, and it
            // accepts no target but the pod's own.
            "s3.csi.aws.com" => Some(within(180)),
            // Its client is in the pod, and cannot be started again. A NodeUnpublish for our spare
            // path would also remove the socket of the pod's own target.
            "gcsfuse.csi.storage.gke.io" => Some(Self {
                trusts_staging: true,
                ..within(0)
            }),
            // Its watchdog ends the TLS tunnel of a mount that is no longer at the path that it was
            // made at, as one from our spare path would be.
            "efs.csi.aws.com" => Some(within(0)),
            // It starts a new mount pod and stacks binds on each target, and would remove our layers.
            "csi.juicefs.com" => Some(within(300)),
            // It looks every 30 s, and would find nothing to do for the containers after our repair.
            "seaweedfs-csi-driver" => Some(Self {
                reaches_containers: true,
                ..within(90)
            }),
            _ => None,
        }
    }
}
