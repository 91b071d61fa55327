//! The post-renderer plugin, under the real Helm.

use std::fs;
use std::path::Path;
use std::process::Command;

use testbed::tools;

use crate::scene::*;

#[test]
fn helm_renders_a_chart_through_the_plugin() {
    let Some(helm) = tools::require("helm") else {
        return;
    };
    let home = tempfile::tempdir().unwrap();
    let chart = home.path().join("chart");
    fs::create_dir_all(chart.join("templates")).unwrap();
    fs::write(
        chart.join("Chart.yaml"),
        "{apiVersion: v2, name: driver, version: 1.0.0}",
    )
    .unwrap();
    fs::write(chart.join("templates/driver.yaml"), CINDER).unwrap();
    let helm = |args: &[&str]| {
        let output = Command::new(&helm)
            .args(args)
            .current_dir(home.path())
            .env_clear()
            .env("HOME", home.path())
            .env(
                "PATH",
                Path::new(env!("CARGO_BIN_EXE_csi-unstick"))
                    .parent()
                    .unwrap(),
            )
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    helm(&[
        "plugin",
        "install",
        &testbed::deploy::path("helm-post-renderer"),
    ]);
    let rendered = helm(&[
        "template",
        "./chart",
        "--post-renderer=csi-unstick",
        "--post-renderer-args=--image=unstick:1",
    ]);
    let (rendered, expected) = (objects(&rendered), objects(&inject(CINDER, &[])));
    assert_eq!(rendered.len(), expected.len());
    for object in expected {
        let is_same = |it: &serde_json::Value| {
            ["kind", "spec", "rules", "subjects"]
                .iter()
                .all(|field| it[field] == object[field])
        };
        assert!(rendered.iter().any(is_same), "Helm lost {object}");
    }
}
