//! The commands take the names that people type and that `status` prints, and give the formats that kubectl does.

use std::{process::Stdio, time::Duration};

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Node, PersistentVolumeClaim},
};
use kube::ResourceExt;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};
use testbed::cluster::{JsonApi, Shape, until_some};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Night, OnCall};
use crate::{runner::once, scene::assert_mentions};

impl Night {
    async fn explained_volumes(&self, name: &str) -> Vec<String> {
        let (code, report) = self.ask(&format!("explain {name}")).await;
        assert_eq!(code, 0, "{name}");
        let volumes = report["volumes"].as_array().unwrap().iter();
        volumes
            .map(|it| it["persistent_volume"].as_str().unwrap().to_owned())
            .collect()
    }
}

#[test]
fn whatever_status_prints_is_accepted_back() {
    once(async {
        let night = Night::new().await;
        let (db, namespace) = (&night.db, &night.namespace);
        night.stop_old();
        night.stuck_with("node_down", "").await;

        let wide = night.run("status -o wide").await.stdout;
        let row = wide
            .lines()
            .find(|it| it.starts_with(namespace.as_str()))
            .unwrap();
        let cells = Vec::from_iter(row.split_whitespace());
        let attachment = night.attachment(db, &night.old).unwrap().name_any();
        let printed = [0, 1, 2, 6, 7, 8].map(|it| cells[it].to_owned());
        let typed = [
            "db-0",
            "pod db-0",
            "sts/db",
            "statefulset.apps/db",
            "data-db-0",
            &attachment,
        ];
        for name in printed.iter().map(String::as_str).chain(typed) {
            assert_eq!(
                night.explained_volumes(name).await,
                [db.persistent_volume.as_str()],
                "{name}"
            );
        }

        for line in [
            format!("detach {}", cells[0]),
            format!("detach {}", cells[1]),
            "detach sts db".to_owned(),
            format!("release {}", night.old.instance),
            format!("release node {}", night.old.name),
        ] {
            let (code, report) = night.ask(&format!("{line} --dry-run")).await;
            assert_eq!((code, &report["result"]), (0, &json!("dry_run")), "{line}");
        }

        let (code, report) = night.ask(&format!("reattach {} --dry-run", cells[8])).await;
        assert_eq!((code, &report["volume"]), (3, &json!(cells[8])));

        // The ID of a machine still leads to its volumes once its Node is deleted.
        night.api::<Node>().remove(&night.old.name).await.unwrap();
        assert_eq!(night.explained_volumes(cells[6]).await.len(), 1);
    });
}

#[test]
fn a_deployment_or_a_stray_machine_is_found_and_an_ambiguous_name_gets_the_candidates() {
    once(async {
        let night = Night::new().await;
        let (name, namespace) = (night.global_name("web"), &night.namespace);
        let web = night.provision(Shape::default(), "web").await;
        let mut spec = night.pod_spec(Shape::default(), &night.new);
        spec["volumes"] =
            json!([{"name": "data", "persistentVolumeClaim": {"claimName": web.claim}}]);
        let labels = json!({"app": "web"});
        let deployment = json!({"metadata": {"name": name}, "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        }});
        night.local::<Deployment>().add(deployment).await.unwrap();
        let pod = until_some("the Deployment has a pod", || {
            (night.pods.all().iter().map(|it| it.name_any())).find(|it| it.starts_with(&name))
        })
        .await;
        let deploy = format!("deploy/{name}");
        assert_eq!(
            night.explained_volumes(&deploy).await,
            [web.persistent_volume.as_str()]
        );

        let anywhere = night.person().without_env("CSI_UNSTICK_NAMESPACE");
        assert_mentions(
            &anywhere.run(["explain", &pod]).await.stdout,
            &web.persistent_volume,
        );
        let elsewhere = anywhere.run(["explain", &deploy]).await;
        assert_eq!(elsewhere.code, Some(1));
        assert_mentions(
            &elsewhere.stderr,
            format!("other namespaces have deployment/{namespace}/{name}"),
        );

        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        let claims = night.local::<PersistentVolumeClaim>();
        claims
            .add(json!({"metadata": {"name": "db-0"}, "spec": spec}))
            .await
            .unwrap();
        let ambiguous = night.run("explain db-0").await;
        let candidates = [
            format!("pod/{namespace}/db-0"),
            format!("pvc/{namespace}/db-0"),
        ];
        assert_eq!(ambiguous.code, Some(2));
        assert_mentions(&ambiguous.stderr, candidates.join(", "));
        assert_eq!(night.explained_volumes(&candidates[0]).await.len(), 1);

        let rescue = night.ec2.launch();
        night.ec2.release(night.db.volume);
        night.ec2.attach(night.db.volume, rescue);
        let held = night.explained_volumes(&rescue.to_string()).await;
        assert_eq!(held, [night.db.persistent_volume.as_str()]);
    });
}

#[test]
fn a_watch_reports_each_change_and_yaml_says_what_json_does() {
    once(async {
        let night = Night::new().await;
        let person = night.person();
        let mut command = tokio::process::Command::from(person.command());
        command
            .args(["status", "--watch"])
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        let mut watch = command.spawn().unwrap();
        let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
        let mut shows = async |text: &str| {
            let shown =
                async { while !lines.next_line().await.unwrap().unwrap().contains(text) {} };
            tokio::time::timeout(Duration::from_secs(120), shown)
                .await
                .expect(text);
        };
        shows("No volume is stuck").await;

        night.ec2.release(night.db.volume);

        shows("drift").await;
        kill(Pid::from_raw(watch.id().unwrap() as i32), Signal::SIGINT).unwrap();
        assert_eq!(watch.wait().await.unwrap().code(), Some(3));

        let yaml = night.run("status -o yaml").await;
        let (code, json) = night.ask("status").await;
        let mut parsed: Value = serde_saphyr::from_str(&yaml.stdout).unwrap();
        parsed["at"] = json["at"].clone();
        assert_eq!((yaml.code, parsed), (Some(code), json));
    });
}
