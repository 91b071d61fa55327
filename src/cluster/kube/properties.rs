//! What holds of the annotations that we store, and of the names that Kubernetes gives a volume.

use std::fmt::Debug;

use kube::core::ObjectMeta;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::annotations::{self, LateDetaches, Released};
use super::{in_tree, translate};
use crate::properties::{Property, dice, owned};
use crate::safety::{AttachRecord, DetachIntent, Stamp, TaintRecord, Waits};

pub const ANNOTATIONS: Property = Property {
    check: |bytes| {
        let text = &String::from_utf8_lossy(bytes);
        reads_back::<DetachIntent>(text)
            | reads_back::<Stamp>(text)
            | reads_back::<AttachRecord>(text)
            | reads_back::<Released>(text)
            | reads_back::<LateDetaches>(text)
            | reads_back::<TaintRecord>(text)
            | reads_back::<Waits>(text)
    },
    samples: || {
        owned(&[
            r#"{"v":1,"instance":"i-1","expires":"9999-12-30T03:04:05.5Z","owner":"ab"}"#,
            r#"{"v":1,"volume":"v","instance":"i","boot":"b","at":"2026-01-02T03:04:05+01:00"}"#,
            r#"{"v":1,"driver":"d","attachments":["csi-1"],"heartbeat":"1970-01-01T00:00:00Z"}"#,
            r#"{"v":1,"detaches":[{"instance":"i-1","expires":"2026-01-02T03:04:05Z"}]}"#,
            r#"{"v":1,"until":{"k=v:NoExecute":"2026-01-02T03:04:05Z"}}"#,
            r#"{"v":1,"instance":"i","machine":{"state":"dying","since":"2026-01-02T03:04:05Z"}}"#,
        ])
    },
    cases: 1000,
};

fn decode<T: DeserializeOwned>(text: &str) -> Option<T> {
    let meta = ObjectMeta {
        annotations: Some([(String::new(), text.to_owned())].into()),
        ..ObjectMeta::default()
    };
    annotations::decode(&meta, "")
}

/// Also with a later release's fields, and never when it is cut short.
fn reads_back<T: Serialize + DeserializeOwned + Debug + PartialEq>(text: &str) -> bool {
    let value = decode::<T>(text);
    let Some(stored) = value.as_ref().map(annotations::encode) else {
        return false;
    };
    let stored = stored.expect("what we read can be written");
    assert_eq!(decode(&stored), value);
    assert_eq!(decode(&stored.replacen('{', r#"{"new":[1],"#, 1)), value);
    let cut = stored.floor_char_boundary(dice(text.as_bytes()).usize(..stored.len()));
    assert_eq!(decode::<T>(&stored[..cut]), None);
    true
}

/// A volume is found again in a Node's status, whatever its handle or its zone's label holds.
pub const HANDLES: Property = Property {
    check: |bytes| {
        let text = &*String::from_utf8_lossy(bytes);
        let Some((_, handle)) = translate::listed_handle(text) else {
            return false;
        };
        let bare = &handle[handle.rfind('/').map_or(0, |at| at + 1)..];
        let csi = json!({"csi": {"driver": "d", "volumeHandle": handle}});
        assert_eq!(listed("", csi), handle);
        let ebs = json!({"awsElasticBlockStore": {"volumeID": handle}});
        assert_eq!(listed("", ebs), bare);
        let google = listed(bare, json!({"gcePersistentDisk": {"pdName": "d"}}));
        let parts = Vec::from_iter(google.split('/'));
        let ["projects", "UNSPECIFIED", scope, place, "disks", "d"] = parts[..] else {
            panic!("{google}");
        };
        assert_eq!(scope == "regions", bare.contains("__"), "{google}");
        assert!(bare.starts_with(place) || bare.is_empty(), "{google}");
        true
    },
    samples: || {
        owned(&[
            "kubernetes.io/csi/ebs.csi.aws.com^aws://us-west-2a/vol-0123abcd",
            "kubernetes.io/csi/d^server#share^a/b",
            "kubernetes.io/csi/d^us-east1-b__us-east1-c",
        ])
    },
    cases: 1000,
};

/// The handle that we read from a Node's entry for this PV.
fn listed(zone: &str, spec: serde_json::Value) -> String {
    let pv = json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zone}}, "spec": spec});
    let pv = serde_json::from_value(pv).expect("a PersistentVolume");
    let source = in_tree::source(&pv).expect("a volume that a driver serves");
    let entry = translate::listed_as(&source);
    let (driver, handle) = translate::listed_handle(&entry).expect("what we wrote");
    assert_eq!(driver, source.driver);
    handle.to_owned()
}
