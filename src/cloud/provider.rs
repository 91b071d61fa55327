//! The clouds in this build, and how to open each.

use std::path::PathBuf;
use std::sync::Arc;

use super::Cloud;
use crate::runtime::Runtime;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    #[cfg(feature = "aws")]
    Aws,
    #[cfg(feature = "gcp")]
    Gcp,
    #[cfg(feature = "openstack")]
    OpenStack,
    #[cfg(feature = "qingcloud")]
    QingCloud,
}

/// What the command line says about a cloud. The rest comes from the cloud's own variables.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The driver's configuration. Later files override earlier ones.
    pub config: Vec<PathBuf>,
    pub trusts_not_found: bool,
    /// A volume that a person named, which may say where it lives.
    pub handle: Option<String>,
}

impl Provider {
    pub fn of_driver(name: &str) -> Option<Self> {
        match name {
            #[cfg(feature = "aws")]
            "ebs.csi.aws.com" | "ebs.csi.eks.amazonaws.com" => Some(Self::Aws),
            #[cfg(feature = "gcp")]
            "pd.csi.storage.gke.io" => Some(Self::Gcp),
            #[cfg(feature = "openstack")]
            "cinder.csi.openstack.org" => Some(Self::OpenStack),
            #[cfg(feature = "qingcloud")]
            "disk.csi.qingcloud.com" | "csi-qingcloud" => Some(Self::QingCloud),
            _ => None,
        }
    }

    /// The cloud that a bare volume ID on the command line is taken to be in. QingCloud's IDs
    /// look like Amazon's, so it is never guessed.
    pub fn of_handle(handle: &str) -> Option<Self> {
        let is_uuid = handle.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
        Self::of_driver(match handle {
            _ if handle.starts_with("projects/") => "pd.csi.storage.gke.io",
            _ if is_uuid => "cinder.csi.openstack.org",
            _ => "ebs.csi.aws.com",
        })
    }

    /// As `--cloud` takes it.
    pub fn name(self) -> &'static str {
        match self {
            #[cfg(feature = "aws")]
            Self::Aws => "aws",
            #[cfg(feature = "gcp")]
            Self::Gcp => "gcp",
            #[cfg(feature = "openstack")]
            Self::OpenStack => "openstack",
            #[cfg(feature = "qingcloud")]
            Self::QingCloud => "qingcloud",
        }
    }

    /// Does no I/O. Configuration and credentials are read on first use, so that a fault in them
    /// cannot keep a sidecar from forwarding.
    #[cfg_attr(not(any(feature = "aws", feature = "rest")), expect(unused_variables))]
    pub fn open(self, runtime: &Runtime, settings: &Settings) -> Arc<Cloud> {
        match self {
            #[cfg(feature = "aws")]
            Self::Aws => Cloud::of_platform(Arc::new(super::aws::Aws::new(runtime, settings))),
            #[cfg(feature = "gcp")]
            Self::Gcp => Cloud::of_platform(Arc::new(super::gcp::Gcp::new(runtime, settings))),
            #[cfg(feature = "openstack")]
            Self::OpenStack => Cloud::of_platform(Arc::new(super::openstack::OpenStack::new(
                runtime, settings,
            ))),
            #[cfg(feature = "qingcloud")]
            Self::QingCloud => Cloud::of_platform(Arc::new(super::qingcloud::QingCloud::new(
                runtime, settings,
            ))),
        }
    }
}
