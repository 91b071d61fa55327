//! On AWS, with no region configured, and with rights that only some machines need.

use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};
use testbed::{
    cluster::{ControlPlane, JsonApi},
    ec2::{Action, ApiError, Fault},
    sidecar::{Output, Program, Sidecar},
};

use crate::{
    on_call::{Night, OnCall},
    runner::once,
    scene::{assert_mentions, cluster_on, empty_cluster},
};

async fn night() -> Night {
    Night::in_cluster(empty_cluster().await, Default::default()).await
}

async fn without_region(person: Program, line: &str) -> Output {
    let person = person.without_env("AWS_REGION");
    person.run(line.split_whitespace()).await
}

/// What `check` says in one of its tests.
fn finding(output: &Output, test: &str) -> Value {
    let report: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
    let mut checks = report["checks"].as_array().unwrap().iter();
    let found = checks.find(|it| it["test"] == test);
    found.cloned().unwrap_or_default()
}

fn check(night: &Night) -> String {
    format!("check --driver-name {} -o json", night.driver_name)
}

#[test]
fn the_controller_takes_the_region_from_the_nodes() {
    once(async {
        let night = night().await;
        let program = night.program().await.without_env("AWS_REGION");
        let _product =
            Sidecar::standalone(program.args(["--driver-name", &night.driver_name])).await;

        night.stop_old();

        night.runs_on(&night.db, &night.new).await;
    });
}

#[test]
fn each_command_takes_the_region_from_the_nodes() {
    once(async {
        let night = night().await;
        let run = async |line: String| without_region(night.person(), &line).await;
        night.stop_old();

        let checked = run(check(&night)).await;
        assert_eq!(finding(&checked, "cloud_machines")["status"], "ok");
        for line in [
            format!("explain {}", night.claim()),
            format!("detach {} --dry-run", night.claim()),
            format!("release {} --dry-run", night.old_node()),
        ] {
            let output = run(line).await;
            assert_mentions(&output.stdout, "Off (stopped)");
        }

        let elsewhere = night.person().env("AWS_REGION", "eu-west-1");
        let checked = elsewhere.run(check(&night).split(' ')).await;
        assert_eq!(finding(&checked, "cloud_machines")["status"], "failed");
    });
}

#[test]
fn no_region_is_guessed_when_the_nodes_are_in_several() {
    once(async {
        // Its own, or every other scenario would see this Node.
        let cluster = cluster_on(ControlPlane::start().await).await;
        let night = Night::in_cluster(cluster, Default::default()).await;
        let labels = json!({"topology.kubernetes.io/zone": "eu-west-1b"});
        let far = json!({"metadata": {"name": "far", "labels": labels}});
        night.api::<Node>().add(far).await.unwrap();
        night.stop_old();

        let release = format!("release {} --yes", night.old_node());
        let output = without_region(night.person(), &release).await;

        assert_ne!(output.code, Some(0));
        let said = output.stdout + &output.stderr;
        assert_mentions(&said, "eu-west-1, us-east-1; set AWS_REGION");
        night.assert_untouched();
    });
}

#[test]
fn check_warns_when_spot_requests_cannot_be_read() {
    once(async {
        let night = night().await;
        let spot = async || finding(&night.run(&check(&night)).await, "cloud_hibernation");
        assert_eq!(spot().await, Value::Null);

        let denial = Fault::error(ApiError::unauthorized());
        (night.ec2).inject(denial.on(Action::DescribeSpotInstanceRequests));

        let found = spot().await;
        assert_eq!(found["status"], "warning");
        let remedy = found["remedy"].as_str().unwrap();
        assert_mentions(remedy, "allows ec2:DescribeSpotInstanceRequests");
    });
}

#[test]
fn check_names_the_right_to_read_status_checks() {
    once(async {
        let night = night().await;
        let health = async || finding(&night.run(&check(&night)).await, "cloud_health");
        assert_eq!(health().await["status"], "ok");

        let denial = Fault::error(ApiError::unauthorized());
        night.ec2.inject(denial.on(Action::DescribeInstanceStatus));

        let found = health().await;
        assert_eq!(found["status"], "warning");
        let remedy = found["remedy"].as_str().unwrap();
        assert_mentions(remedy, "allows ec2:DescribeInstanceStatus");
    });
}
