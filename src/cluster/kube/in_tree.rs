//! Volumes from before CSI, which Kubernetes hands to a CSI driver under a handle that it makes up.

use k8s_openapi::api::core::v1 as core;

use crate::cloud::PROVIDERS;

/// Where a PV's disk comes from.
#[derive(Debug, PartialEq, Eq)]
pub struct Source<'a> {
    /// The PV's field, if it is in-tree.
    pub field: Option<&'static str>,
    pub driver: &'a str,
    /// As in the name of a VolumeAttachment, and in a Node's status.
    pub handle: String,
}

/// `None` for a volume that no CSI driver serves.
pub fn source(pv: &core::PersistentVolume) -> Option<Source<'_>> {
    if let Some(csi) = &pv.spec.as_ref()?.csi {
        return Some(Source {
            field: None,
            driver: &csi.driver,
            handle: csi.volume_handle.clone(),
        });
    }
    PROVIDERS.iter().find_map(|provider| {
        let in_tree = provider.in_tree.as_ref()?;
        Some(Source {
            field: Some(in_tree.field),
            driver: provider.drivers.first()?,
            handle: (in_tree.handle)(pv)?,
        })
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn handle(labels: Value, spec: Value) -> Option<String> {
        let pv = json!({"metadata": {"labels": labels}, "spec": spec});
        Some(source(&serde_json::from_value(pv).unwrap())?.handle)
    }

    #[test]
    fn a_google_disk_takes_its_place_from_its_zone_label() {
        let old = "failure-domain.beta.kubernetes.io/zone";
        let new = "topology.kubernetes.io/zone";
        for (labels, place) in [
            (json!({}), "zones/UNSPECIFIED"),
            (json!({old: "us-east1-b"}), "zones/us-east1-b"),
            (
                json!({old: "us-east1-b", new: "us-east1-c"}),
                "zones/us-east1-b",
            ),
            (json!({new: "us-east1-b__us-east1-c"}), "regions/us-east1"),
        ] {
            assert_eq!(
                handle(labels, json!({"gcePersistentDisk": {"pdName": "d"}})),
                Some(format!("projects/UNSPECIFIED/{place}/disks/d"))
            );
        }
    }

    #[test]
    fn other_volumes_go_by_their_bare_id() {
        for (spec, expected) in [
            (
                json!({"awsElasticBlockStore": {"volumeID": "aws://z/vol-1"}}),
                Some("vol-1"),
            ),
            (json!({"cinder": {"volumeID": "a-b"}}), Some("a-b")),
            (
                json!({"csi": {"driver": "d", "volumeHandle": "a/b"}}),
                Some("a/b"),
            ),
            (json!({"hostPath": {"path": "/"}}), None),
        ] {
            assert_eq!(handle(json!({}), spec).as_deref(), expected);
        }
    }
}
