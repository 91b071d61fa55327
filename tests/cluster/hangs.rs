//! What the platform's own checks of a silent machine change, and what they do not.
//!
//! `--fence-after` keeps its default, which is longer than any test waits.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use testbed::{
    cluster::{Mode, poll, until},
    ec2::{Action, ApiError, Fault, InstanceState, StatusCheck, StopRefusal},
};

use crate::{
    on_call::{Night, OnCall},
    runner::once,
    scene::{Scene, assert_mentions, empty_cluster},
};

impl Scene {
    pub fn hang_old(&self, check: StatusCheck) {
        self.old.partition();
        self.ec2.impair(self.old.instance, check);
    }

    /// Waits for an Event on the Node `old` whose message has `text`, and gives that message.
    pub async fn event_saying(&self, text: &str) -> String {
        poll(&format!("an Event says {text:?}"), || async {
            let events = self.product_events("Node", &self.old.name).await.ok()?;
            (events.into_iter().filter_map(|it| it.message)).find(|it| it.contains(text))
        })
        .await
    }

    async fn reads_again(&self, action: Action) {
        let so_far = self.cloud_calls(action).len();
        let has_read = || self.cloud_calls(action).len() >= so_far + 3;
        until("the product has looked again", has_read).await;
    }
}

#[test]
fn both_machines_of_a_failed_host_are_fenced_without_the_long_wait_or_the_cap() {
    once(async {
        let scene = Scene::with_flags(Mode::Standalone, &["--fence"]).await;
        // Two nodes in ten are too few for the brake.
        let names: Vec<_> = (2..10).map(|index| format!("spare{index}")).collect();
        join_all(names.iter().map(|name| scene.add_node(name))).await;

        scene.hang_old(StatusCheck::System);
        scene.new.partition();
        scene.ec2.impair(scene.new.instance, StatusCheck::System);

        let evidence = scene.decision("fence").await.evidence;
        assert_mentions(evidence.as_str().unwrap(), "the system status check failed");
        for (workload, machine) in [(&scene.db, &scene.old), (&scene.bystander, &scene.new)] {
            until(
                "the volume is mounted elsewhere",
                || matches!(scene.mounted_on(workload.volume)[..], [it] if it != machine.instance),
            )
            .await;
        }
        let stops = scene.cloud_calls(Action::StopInstances);
        assert_eq!(stops.len(), 2);
        let stop = stops.iter().find(|it| it.params.names(scene.old.instance));
        let silence = stop.unwrap().at - scene.old.last_heartbeat().unwrap();
        assert!(silence >= Duration::from_secs(29), "{silence:?}");
    });
}

#[test]
fn without_the_flag_an_impaired_machine_is_reported_with_the_evidence_and_the_command() {
    once(async {
        let scene = Scene::new(Mode::Sidecar).await;
        let command = format!("run: csi-unstick release node/{} --stop", scene.old.name);

        let failing = Fault::error(ApiError::internal()).on(Action::DescribeInstanceStatus);
        scene.ec2.inject(failing);

        scene.old.partition();
        assert_mentions(&scene.event_saying("could not be read").await, &command);
        scene.ec2.clear_faults();
        assert_mentions(&scene.event_saying("checks show no fault").await, &command);
        scene.ec2.impair(scene.old.instance, StatusCheck::Instance);

        let evidence = "calls the machine impaired: the instance status check failed";
        assert_mentions(&scene.event_saying(evidence).await, &command);
        let finding = scene.stuck_with("node_down", "").await;
        for text in [evidence, &command] {
            assert_mentions(finding["next"].as_str().unwrap(), text);
        }
        scene.assert_untouched();
    });
}

#[test]
fn a_report_that_is_stale_or_absent_or_cannot_be_read_shortens_no_wait() {
    once(async {
        let scene = Scene::with_flags(Mode::Standalone, &["--fence"]).await;
        let (ec2, machine) = (&scene.ec2, scene.old.instance);
        let earlier = Timestamp::now() - Duration::from_secs(120);
        ec2.impair_since(machine, StatusCheck::Instance, earlier);

        scene.old.partition();

        scene.event_saying("but the machine has worked since").await;
        scene.reads_again(Action::DescribeInstanceStatus).await;
        ec2.edit_instance(machine, |it| it.impairment = None);
        scene.reads_again(Action::DescribeInstanceStatus).await;
        ec2.inject(Fault::error(ApiError::unauthorized()).on(Action::DescribeInstanceStatus));
        ec2.impair(machine, StatusCheck::Instance);
        let warnings = || {
            scene
                .product
                .logged("cannot tell a hung machine from a silent one")
        };
        until("the missing right is named", || !warnings().is_empty()).await;
        assert_mentions(
            &warnings()[0].to_string(),
            "ec2:DescribeInstanceStatus was denied",
        );
        let denied = scene.cloud_calls(Action::DescribeInstanceStatus).len();
        scene.reads_again(Action::DescribeInstances).await;
        assert_eq!(
            scene.cloud_calls(Action::DescribeInstanceStatus).len(),
            denied
        );
        scene.assert_untouched();

        scene.stop_old();
        scene.assert_fails_over().await;
    });
}

#[test]
fn for_a_spot_machine_that_cannot_be_stopped_the_event_gives_the_clouds_own_command() {
    once(async {
        let scene = Scene::with_flags(Mode::Sidecar, &["--fence"]).await;
        (scene.ec2).refuse_stop(scene.old.instance, StopRefusal::FleetSpot);

        scene.hang_old(StatusCheck::Instance);

        let command = format!(
            "run: aws ec2 --region us-east-1 terminate-instances --instance-ids {}",
            scene.old.instance
        );
        assert_mentions(&scene.event_saying(&command).await, "status check failed");
        assert_eq!(scene.mounted_on(scene.db.volume), [scene.old.instance]);
    });
}

#[test]
fn while_the_brake_is_on_a_script_stops_a_machine_only_with_a_flag_for_that() {
    once(async {
        let night = Night::in_cluster(empty_cluster().await, Default::default()).await;
        let release = format!("release {} --stop --yes", night.old_node());
        night.old.partition();
        night.new.partition();

        let (code, report) = poll("the silence is noticed", || async {
            Some(night.ask(&release).await).filter(|it| it.1["reason"] != "node_alive")
        })
        .await;
        assert_eq!((code, &report["reason"]), (3, &"fence_brake".into()));
        assert_mentions(report["message"].as_str().unwrap(), "--ignore-brake");
        night.assert_untouched();

        let stopped = async {
            let state = || night.ec2.instance(night.old.instance).unwrap().state;
            until("the machine is stopped", || {
                state() == InstanceState::Stopped
            })
            .await;
            night.new.heal();
        };
        let release = format!("{release} --ignore-brake");
        let (output, ()) = tokio::join!(night.run(&release), stopped);
        assert_eq!(output.code, Some(0), "{output:?}");
        assert_mentions(&output.stderr, "2 of 2 nodes are silent");
    });
}
