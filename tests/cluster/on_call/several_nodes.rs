//! `release` takes several nodes or a selector, and says all that it would do and what it waits for.

use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::{Value, json};
use testbed::{
    cluster::{JsonApi, Machine, Shape, is_pod_ready, poll, until},
    ec2::InstanceState,
};

use super::{
    Night, OnCall,
    pasting::{advised, interrupt_once_it_says},
};
use crate::{runner::once, scene::assert_mentions};

fn entry<'a>(report: &'a Value, machine: &Machine) -> &'a Value {
    let mut nodes = report["nodes"].as_array().unwrap().iter();
    (nodes.find(|it| it["node"] == machine.name)).unwrap_or_else(|| panic!("{report:#}"))
}

#[test]
fn a_selector_releases_the_dead_nodes_and_skips_the_live_one() {
    once(async {
        let night = Night::new().await;
        let second = night.add_node("second").await;
        let (web, bystander) = tokio::join!(
            night.deploy("web", &second),
            night.deploy("bystander", &night.new)
        );
        let label = json!({"metadata": {"labels": {"rack": night.namespace}}});
        for machine in [&night.old, &second, &night.new] {
            (night
                .api::<Node>()
                .merge(&machine.name, label.clone())
                .await)
                .unwrap();
        }
        for (arguments, code, cause) in [
            (&["-l", " "][..], 2, "empty selector"),
            (&["-l", "rack=a", "node/b"], 2, "cannot be used with"),
            (&[], 2, "<NODE>"),
            (&["-l", "rack=none&labelSelector="], 1, "answered 400"),
            (&["-l", "rack=none"], 1, "no node has the labels rack=none"),
        ] {
            let output = night
                .person()
                .run(["release", "-y"].iter().chain(arguments))
                .await;
            assert_eq!(output.code, Some(code), "{output:#?}");
            assert_mentions(&output.stderr, cause);
        }
        night.stop_old();
        night.ec2.set_state(second.instance, InstanceState::Stopped);

        let (old, other) = (&night.old.name, &second.name);
        let (code, plan) = night
            .ask(&format!(
                "release {old} node/{other} {old} nosuch --dry-run"
            ))
            .await;
        let results = plan["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| &it["reason"]);
        assert_eq!(
            Vec::from_iter(results),
            ["dry_run", "dry_run", "node_not_found"]
        );
        assert_eq!((code, &plan["result"]), (1, &json!("failed")));
        assert_eq!(
            entry(&plan, &second)["pods_to_delete"],
            json!([night.pod_of(&web)])
        );
        night.assert_untouched();

        let selector = format!("rack in ({})", night.namespace);
        let output = night
            .person()
            .run(["release", "-l", &selector, "--yes", "-ojson"])
            .await;

        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!(
            (output.code, &report["result"]),
            (Some(3), &json!("refused")),
            "{output:#?}"
        );
        for (machine, workload) in [(&night.old, &night.db), (&second, &web)] {
            let entry = entry(&report, machine);
            assert_eq!(entry["result"], "released", "{output:#?}");
            assert_eq!(
                entry["actions"].as_array().unwrap()[..2],
                ["taint", "delete_pods"]
            );
            assert_eq!(
                entry["volumes"],
                json!({&workload.persistent_volume: night.new.name})
            );
            assert_mentions(
                &output.stderr,
                format!("s   {}: tainting the node", machine.name),
            );
        }
        let alive = entry(&report, &night.new);
        assert_eq!(
            (&alive["reason"], &alive["actions"]),
            (&json!("node_alive"), &json!([]))
        );
        assert_mentions(&output.stderr, format!("Skipped  {}:", night.new.name));
        assert_mentions(&output.stderr, format!("kubectl drain {}", night.new.name));
        assert_mentions(
            &output.stderr,
            format!("1 refused ({}), 2 released", night.new.name),
        );
        night.runs_on(&bystander, &night.new).await;
    });
}

#[test]
fn the_brake_holds_back_every_stop_and_a_plan_lists_each_pod_that_a_stop_ends() {
    once(async {
        let night = Night::new().await;
        let (hung, off) = tokio::join!(night.add_node("hung"), night.add_node("off"));
        let (web, cache) = tokio::join!(night.deploy("web", &hung), night.deploy("cache", &off));
        let mut spec = night.pod_spec(Shape::default(), &night.old);
        spec["nodeName"] = night.old.name.clone().into();
        let stateless = json!({"metadata": {"name": "stateless"}, "spec": spec});
        night.local::<Pod>().add(stateless).await.unwrap();
        until("it runs", || {
            night
                .pods
                .get("stateless")
                .is_some_and(|it| is_pod_ready(&it))
        })
        .await;
        night.old.partition();
        hung.partition();
        night.ec2.set_state(off.instance, InstanceState::Stopped);
        let release = format!(
            "release {} {} {} --stop",
            night.old.name, hung.name, off.name
        );

        // A heartbeat may have been on its way.
        let plan = poll("the silence is noticed", || async {
            let output = night.run(&format!("{release} --dry-run -ojson")).await;
            (output.code == Some(0)).then_some(output)
        })
        .await;
        assert_mentions(&plan.stderr, "the brake on fencing is on: 2 of");
        assert_mentions(&plan.stderr, "/stateless ends with the stop");
        let plan: Value = serde_json::from_str(&plan.stdout).unwrap();
        let (db, stateless) = (
            night.pod_of(&night.db),
            format!("{}/stateless", night.namespace),
        );
        assert_eq!(
            entry(&plan, &night.old)["pods_ended_by_stop"],
            json!([db, stateless])
        );
        assert_eq!(entry(&plan, &night.old)["pods_to_delete"], json!([db]));
        assert_eq!(entry(&plan, &off)["pods_ended_by_stop"], json!([]));

        let (code, report) = night.ask(&format!("{release} --yes")).await;

        assert_eq!(
            (code, &entry(&report, &off)["result"]),
            (3, &json!("released")),
            "{report:#}"
        );
        for machine in [&night.old, &hung] {
            let entry = entry(&report, machine);
            assert_eq!(entry["reason"], "fence_brake");
            assert_mentions(
                advised(entry),
                format!("node/{} --stop --ignore-brake", machine.name),
            );
        }
        night.assert_untouched();

        let (code, report) = night.ask(&format!("{release} --yes --ignore-brake")).await;

        assert_eq!(
            (code, &report["result"]),
            (0, &json!("released")),
            "{report:#}"
        );
        assert_eq!(entry(&report, &hung)["actions"][0], "fence");
        for workload in [&night.db, &web, &cache] {
            night.runs_on(workload, &night.new).await;
        }
    });
}

#[test]
fn the_release_of_a_deleted_node_says_why_it_waits() {
    once(async {
        let night = Night::new().await;
        night.cordon(&night.new).await;
        night.stop_old();
        night.api::<Node>().remove(&night.old.name).await.unwrap();

        let release = format!("release {} --yes", night.old_node());
        interrupt_once_it_says(&night, &release, "still waiting: the Node is deleted").await;
    });
}
