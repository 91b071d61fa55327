//! The handles that Kubernetes makes up when it hands a volume from before CSI to a CSI driver.

use k8s_openapi::api::core::v1::{AWSElasticBlockStoreVolumeSource, PersistentVolume};
use kube::ResourceExt;

/// In the order in which Kubernetes tries them.
const ZONE_LABELS: [&str; 2] = [
    "failure-domain.beta.kubernetes.io/zone",
    "topology.kubernetes.io/zone",
];

pub fn ebs_handle(source: &AWSElasticBlockStoreVolumeSource) -> String {
    let id = source.volume_id.rsplit('/').next();
    id.unwrap_or_default().to_owned()
}

/// A regional disk's label names its zones, joined by `__`.
pub fn google_handle(pv: &PersistentVolume) -> Option<String> {
    let disk = &pv.spec.as_ref()?.gce_persistent_disk.as_ref()?.pd_name;
    let mut labels = ZONE_LABELS.iter().filter_map(|it| pv.labels().get(*it));
    let zones = labels.find(|it| !it.is_empty());
    let location = match zones.map(|it| (it, it.split_once("__"))) {
        None => "zones/UNSPECIFIED".to_owned(),
        Some((zone, None)) => format!("zones/{zone}"),
        Some((_, Some((first, _)))) => {
            let region = first.rsplit_once('-').map_or(first, |it| it.0);
            format!("regions/{region}")
        }
    };
    Some(format!("projects/UNSPECIFIED/{location}/disks/{disk}"))
}
