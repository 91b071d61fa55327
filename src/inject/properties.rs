//! What holds of YAML as we read, write and edit it, and of `inject` and `uninject`.

use serde_json::{Value, json};

use super::manifest::Manifest;
use super::yaml::{self, Budget, Node};
use super::{ControllerOptions, Flags, NodeOptions, Options, Refusal, inject, uninject};
use crate::properties::{Property, dice, owned};

pub const YAML: Property = Property {
    check: |bytes| {
        let text = &*String::from_utf8_lossy(bytes);
        is_written_faithfully(
            &json!({"a": text, "b": Vec::from_iter(text.split(['\n', '\0']))}),
            None,
        );
        // A document, and after a NUL what it is to become.
        let (text, wanted) = text.split_once('\0').unwrap_or((text, "a: b"));
        let Some(root) = read(text) else {
            return false;
        };
        is_written_faithfully(&root.value(), Some(&root));
        let untouched = yaml::splice(text, &root, &root.value(), "\n");
        assert!(untouched.is_none_or(|it| it == text));
        if let Some(wanted) = meaning(wanted) {
            is_written_faithfully(&wanted, Some(&root));
            let edited = yaml::splice(text, &root, &wanted, "\n");
            assert!(edited.is_none_or(|it| meaning(&it) == Some(wanted)));
        }
        true
    },
    samples: || {
        owned(&[
            "a: # b\n- 'c'\n- {name: d, e: 0644}\nf: \"g's\"\n\0{a: [x, {name: d}, z], f: h, i: {}}",
            "a: &a {b: yes, 1: ~}\nc:\n  <<: *a\n  d: |\n    e\n\0c: {b: true, d: [1e3]}",
            "{\"a\": [1.5, null, \"\\u00e9\"], \"b\": !!str 2}\0a: [-0x1f]",
        ])
    },
    cases: 300,
};

fn read(text: &str) -> Option<Node> {
    yaml::read(text, &mut Budget::default()).ok()?
}

fn meaning(text: &str) -> Option<Value> {
    read(text).as_ref().map(Node::value)
}

fn is_written_faithfully(value: &Value, origin: Option<&Node>) {
    for text in [yaml::to_yaml(value, origin), yaml::to_json(value, None, "")] {
        assert_eq!(meaning(&text).as_ref(), Some(value), "{text}");
    }
}

const DRIVERS: [&str; 4] = [
    include_str!("../../tests/inject/fixtures/anchors.yaml"),
    include_str!("../../tests/inject/fixtures/cinder.yaml"),
    include_str!("../../tests/inject/fixtures/fuse.yaml"),
    include_str!("../../tests/inject/fixtures/gcp.yaml"),
];

pub const MANIFEST: Property = Property {
    check: |bytes| uninject_undoes_inject(&String::from_utf8_lossy(bytes)),
    samples: || {
        let as_json = yaml::to_json(&objects(DRIVERS[2])[0], None, " ");
        let with_sidecar = injected(DRIVERS[2]).expect("it is a driver");
        owned(&[&DRIVERS[..], &[&as_json, &with_sidecar]].concat())
    },
    cases: 48,
};

fn injected(text: &str) -> Result<String, Refusal> {
    let flags = || Flags {
        words: Vec::new(),
        http_endpoint: None,
    };
    let options = Options {
        image: "image:1".to_owned(),
        namespace: Some("drivers".to_owned()),
        controller: ControllerOptions {
            flags: flags(),
            driver_name: None,
            cloud: None,
            cloud_config: Vec::new(),
            lease_namespace: "leases".to_owned(),
            fence: false,
        },
        node: Some(NodeOptions {
            flags: flags(),
            kubelet_dir: None,
            evict_pods: true,
            lease_namespace: "kube-system".to_owned(),
        }),
    };
    Ok(inject(text, &options)?.text)
}

fn objects(text: &str) -> Vec<Value> {
    let manifest = Manifest::read(text).expect("we read what we write");
    manifest.objects.into_iter().map(|it| it.value).collect()
}

fn uninject_undoes_inject(text: &str) -> bool {
    let Ok(manifest) = Manifest::read(text) else {
        return false;
    };
    assert_eq!(manifest.write(&mut Vec::new()), text);
    // What an earlier run left, perhaps edited since, has no original to compare with.
    if text.contains("unstick") {
        let _ = injected(text);
        return uninject(text).is_ok();
    }
    let Ok(once) = injected(text) else {
        return false;
    };
    let undone = |text: &str| uninject(text).expect("we undo what we did").text;
    let original = objects(text);
    assert_eq!(objects(&undone(&once)), original);
    assert_eq!(injected(&once).expect("it took it before"), once);

    let plain = in_block_style(&original, &mut dice(text.as_bytes()));
    assert_eq!(undone(&injected(&plain).expect("it means the same")), plain);
    true
}

/// With no alias or flow collection, which an edit may rewrite, so that every byte must come back.
fn in_block_style(objects: &[Value], dice: &mut fastrand::Rng) -> String {
    let newline = if dice.bool() { "\n" } else { "\r\n" };
    let mut text = String::from(if dice.bool() { "\u{feff}" } else { "" });
    for object in objects {
        for line in format!("---\n{}", yaml::to_yaml(object, None)).lines() {
            let extra = ["# a comment\n", "\n"].get(dice.usize(..8));
            text += &format!("{line}\n{}", extra.unwrap_or(&"")).replace('\n', newline);
        }
    }
    text
}
