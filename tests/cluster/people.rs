//! The roles of `deploy/people-rbac.yaml`, and `check` on a node that comes back with no controller.

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, Config, config::Kubeconfig};
use serde_json::{Value, json};
use testbed::{
    cluster::{Account, JsonApi, poll, until},
    ec2::Detach,
    sidecar::{Output, Program},
};

use crate::{
    chores::{assert_says, report},
    on_call::{Night, OnCall},
    runner::once,
    scene::empty_cluster,
};

const VIEW: &str = "csi-unstick-view";
const ACT: &str = "csi-unstick-act";

async fn run(program: &Program, line: &str) -> Output {
    program.run(line.split_whitespace()).await
}

#[test]
fn one_role_finds_a_dead_node_and_its_taint_and_only_the_other_changes_them() {
    once(async {
        let night = Night::in_cluster(empty_cluster().await, Default::default()).await;
        let viewer = Account::for_person(&night.plane, &night, &[VIEW]).await;
        let actor = Account::for_person(&night.plane, &night, &[VIEW, ACT]).await;
        let [viewing, acting] =
            [&viewer, &actor].map(|it| night.person().env("KUBECONFIG", &it.kubeconfig));
        let (node, driver) = (night.old_node(), &night.driver_name);
        let (release, pause) = (
            format!("release {node} --yes"),
            format!("pause --driver-name {driver}"),
        );
        let taints = async || {
            let output = run(&viewing, &format!("check --driver-name {driver} -o json")).await;
            let found: Value = serde_json::from_str(&output.stdout).unwrap();
            let mut checks = found["checks"].as_array().unwrap().iter();
            checks.find(|it| it["test"] == "taints").unwrap().clone()
        };
        let denied = |account: &Account| {
            let mut requests = night.plane.requests_of(&account.user);
            requests.retain(|it| it.status == 403);
            requests
        };
        night.ec2.release(night.db.volume);
        assert_says(
            &run(&acting, &format!("reattach {} --yes", night.claim())).await,
            0,
            &["evicted"],
        );
        night.runs_on(&night.db, &night.old).await;
        night.ec2.set_detach(night.db.volume, Detach::NeedsForce);
        night.stop_old();

        let status = poll("status finds the node", || async {
            let output = run(&viewing, "status -o json").await;
            if output.code != Some(3) {
                tokio::time::sleep(std::time::Duration::from_secs(2)).await;
                return None;
            }
            Some(report(&output, 3))
        })
        .await;
        assert_eq!(status["stuck"][0]["findings"][0]["problem"], "node_down");
        assert_eq!(status["warnings"], json!([]));
        for line in [
            format!("explain pod/{}", night.db.pod),
            format!("release {node} --dry-run"),
        ] {
            assert_says(&run(&viewing, &line).await, 0, &[]);
        }
        assert_eq!(denied(&viewer), []);
        for line in [&release, &pause] {
            assert_says(&run(&viewing, line).await, 1, &["forbidden"]);
        }
        night.assert_untouched();

        assert_says(&run(&acting, &release).await, 0, &[]);
        night.runs_on(&night.db, &night.new).await;
        assert_eq!(taints().await["status"], "ok", "the node is still dead");
        let comes_back = async || {
            let last = night.old.last_heartbeat();
            night.ec2.power_on(night.old.instance);
            until("a heartbeat", || night.old.last_heartbeat() != last).await;
        };
        comes_back().await;
        night.stop_old();
        assert_eq!(taints().await["status"], "ok", "the node has died again");
        comes_back().await;
        let found = poll("check finds the taint", || async {
            Some(taints().await).filter(|it| it["status"] == "failed")
        })
        .await;
        let remedy = found["remedy"].as_str().unwrap();
        assert!(
            remedy.starts_with(&format!("csi-unstick release {node}")),
            "{remedy}"
        );
        assert_says(&run(&acting, &release).await, 0, &[]);
        assert_eq!(taints().await["status"], "ok");

        for line in [pause, format!("resume --driver-name {driver}")] {
            let done = report(&run(&acting, &format!("{line} -o json")).await, 0);
            assert_eq!(done["leases"][0]["changed"], true);
        }
        assert_eq!(denied(&actor), []);
        assert_cannot_write_anothers_lease(&night, &actor).await;
    });
}

async fn assert_cannot_write_anothers_lease(night: &Night, actor: &Account) {
    let (name, leases) = (
        night.global_name("theirs"),
        night.within::<Lease>("kube-system"),
    );
    leases
        .add(json!({"metadata": {"name": name}}))
        .await
        .unwrap();
    let kubeconfig = Kubeconfig::read_from(&actor.kubeconfig).unwrap();
    let config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await;
    let client = Client::try_from(config.unwrap()).unwrap();
    let leases = Api::<Lease>::namespaced(client, "kube-system");
    let refusal = leases.annotate(&name, "a", Some("b")).await.unwrap_err();
    assert!(refusal.to_string().contains("forbidden"), "{refusal}");
}
