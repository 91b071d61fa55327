//! `reattach` cures drift with no controller, and `detach` tells drift from a holder that may write.

use k8s_openapi::api::{
    core::v1::Node, policy::v1::PodDisruptionBudget, storage::v1::VolumeAttachment,
};
use kube::ResourceExt;
use serde_json::{Value, json};
use testbed::{
    cluster::{JsonApi, Shape, Workload, is_attached, until},
    ec2::Mutation,
};

use super::{
    Night, OnCall,
    pasting::{advised, interrupt_once_it_says, paste},
    record::assert_on_record,
};
use crate::{
    runner::once,
    scene::{OPT_OUT, assert_mentions},
};

impl Night {
    async fn reattach(&self, of: &Workload, flags: &str) -> (i32, Value) {
        self.ask(&format!("reattach pvc/{} {flags}", of.claim))
            .await
    }

    /// As the JSON names the workload's pod.
    pub fn pod_of(&self, workload: &Workload) -> String {
        format!("{}/{}", self.namespace, workload.pod)
    }

    fn uid_of(&self, workload: &Workload) -> Option<String> {
        self.pods.get(&workload.pod)?.uid()
    }
}

#[track_caller]
fn assert_ends((code, report): &(i32, Value), expected: (i32, &str, &str)) {
    let text = |field: &str| report[field].as_str().unwrap();
    assert_eq!(
        (*code, text("result"), text("reason")),
        expected,
        "{report:#}"
    );
}

#[test]
fn detach_advises_a_reattach_that_evicts_only_a_pod_that_would_be_replaced() {
    once(async {
        let night = Night::new().await;
        let shape = Shape {
            bare: true,
            ..Shape::default()
        };
        let (db, bare) = (&night.db, &night.deploy_as(shape, "bare", &night.old).await);
        let (db_uid, bare_uid) = (night.uid_of(db), night.uid_of(bare));
        assert_ends(
            &night.reattach(db, "--yes").await,
            (0, "nothing_to_do", "watching"),
        );
        let (_, attached) = night.ask(&format!("detach {} --yes", night.claim())).await;
        let advice = attached["message"].as_str().unwrap();
        assert_mentions(advice, format!("the node {}", night.old.name));
        assert_mentions(
            advice,
            format!("kubectl delete pod {} -n {}", db.pod, night.namespace),
        );
        assert!(!advice.contains("stop"), "{advice}");
        let nodes = night.api::<Node>();
        (nodes.annotate(&night.old.name, OPT_OUT, Some("true")).await).unwrap();

        night.ec2.release(db.volume);
        night.ec2.release(bare.volume);

        let detach = format!("detach {} --yes --lease-namespace ours", night.claim());
        let unasked = format!("reattach {}", night.claim());
        let (refusal, plan, bare_plan, unasked) = tokio::join!(
            night.ask(&detach),
            night.reattach(db, "--dry-run"),
            night.reattach(bare, "--dry-run"),
            night.run(&unasked),
        );
        assert_ends(&refusal, (3, "refused", "drift"));
        assert_mentions(refusal.1["message"].as_str().unwrap(), "attached nowhere");
        assert_ends(&plan, (0, "dry_run", "mark_detached"));
        assert_eq!(plan.1["pods_to_evict"], json!([night.pod_of(db)]));
        assert_eq!(bare_plan.1["pods_to_evict"], json!([]));
        assert_eq!(bare_plan.1["pods_to_restart"], json!([night.pod_of(bare)]));
        assert_eq!(unasked.code, Some(2), "{unasked:#?}");
        assert!(is_attached(&night.attachment(db, &night.old).unwrap()));
        assert_eq!(night.ec2.holders(db.volume), []);

        let line = advised(&refusal.1);
        assert_mentions(line, "--lease-namespace=ours --cloud=aws");
        let (cured, by_hand) = tokio::join!(paste(&night, line), night.reattach(bare, "--yes"));

        let claim = ["PersistentVolumeClaim", &db.claim, "mark_detached"];
        assert_on_record(&night, &cured, &[claim, ["Pod", &db.pod, "evict_pod"]]).await;
        assert_mentions(&cured.stdout, "a second must agree 5s later");
        night.runs_on(db, &night.old).await;
        assert_ne!(night.uid_of(db), db_uid);
        assert_ends(&by_hand, (3, "refused", "pod_needs_restart"));
        let restart = format!("kubectl delete pod {} -n {}", bare.pod, night.namespace);
        assert_eq!(advised(&by_hand.1), restart);
        assert_eq!(night.ec2.holders(bare.volume), [night.old.instance]);
        assert_eq!(night.uid_of(bare), bare_uid);

        // Pasted late, it leaves the new pod alone, and still knows of the one that is broken.
        let new_uid = night.uid_of(db);
        assert_mentions(&paste(&night, line).await.stdout, "nothing to do");
        assert_eq!(night.uid_of(db), new_uid);
        assert_ends(
            &night.reattach(bare, "").await,
            (3, "refused", "pod_needs_restart"),
        );
        assert_eq!(night.ec2.sidecar_mutations(), []);
    });
}

#[test]
fn an_eviction_that_a_budget_refuses_is_not_awaited_in_silence_and_a_second_run_makes_it() {
    once(async {
        let night = Night::new().await;
        let (db, budgets) = (&night.db, night.local::<PodDisruptionBudget>());
        let budget = json!({
            "metadata": {"name": "db"},
            "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": db.name}}},
        });
        budgets.add(budget).await.unwrap();
        let uid = night.uid_of(db);
        night.ec2.release(db.volume);

        let reminder = format!(
            "still waiting: the eviction of the pod {} is refused",
            night.pod_of(db)
        );
        interrupt_once_it_says(
            &night,
            &format!("reattach {} --yes", night.claim()),
            &reminder,
        )
        .await;

        assert_eq!(night.ec2.holders(db.volume), [night.old.instance]);
        assert_eq!(night.uid_of(db), uid);
        budgets.delete("db", &Default::default()).await.unwrap();
        let second = night.reattach(db, "--yes").await;
        assert_ends(&second, (0, "reattached", "evict_pod"));
        assert_eq!(second.1["actions"], json!(["evict_pod"]));
        night.runs_on(db, &night.old).await;
    });
}

#[test]
fn a_disk_that_is_elsewhere_or_deleted_or_whose_node_is_down_is_not_reattached() {
    once(async {
        let night = Night::new().await;
        let (moved, deleted) = tokio::join!(
            night.deploy("moved", &night.new),
            night.deploy("deleted", &night.new)
        );
        night.stop_old();
        night.ec2.release(night.db.volume);
        night.ec2.release(moved.volume);
        night.ec2.attach(moved.volume, night.ec2.launch());
        night.ec2.release(deleted.volume);
        night.ec2.delete_volume(deleted.volume);

        let detach = format!("detach pvc/{} --yes", deleted.claim);
        let (down, elsewhere, missing, wanted) = tokio::join!(
            night.reattach(&night.db, "--yes"),
            night.reattach(&moved, "--yes"),
            night.reattach(&deleted, "--yes"),
            night.ask(&detach),
        );

        assert_ends(&down, (3, "refused", "node_silent"));
        assert_mentions(advised(&down.1), format!("release {}", night.old_node()));
        assert_ends(&elsewhere, (3, "refused", "attached_elsewhere"));
        assert_ends(&missing, (3, "refused", "volume_missing"));
        assert_ends(&wanted, (3, "refused", "volume_missing"));
        for (workload, machine) in [
            (&night.db, &night.old),
            (&moved, &night.new),
            (&deleted, &night.new),
        ] {
            let attachment = night.attachment(workload, machine).unwrap();
            assert!(is_attached(&attachment) && attachment.metadata.deletion_timestamp.is_none());
        }
        assert_eq!(
            night
                .run(&format!("reattach {}", night.old_node()))
                .await
                .code,
            Some(2)
        );
    });
}

#[test]
fn a_disk_left_on_a_stopped_machine_follows_the_nodes_name() {
    once(async {
        let night = Night::new().await;
        let (db, uid) = (&night.db, night.uid_of(&night.db));
        night.stop_old();
        let heir = night.join(night.old.name.clone(), night.ec2.launch());
        until("the new machine is the node", || {
            heir.last_heartbeat().is_some()
        })
        .await;
        night.stuck_with("drift", "").await;

        let cured = night.reattach(db, "--yes").await;

        assert_ends(&cured, (0, "reattached", "mark_detached"));
        let detach = Mutation::Detach(db.volume, night.old.instance);
        assert_eq!(night.ec2.sidecar_mutations(), [detach]);
        night.runs_on(db, &heir).await;
        assert_eq!(night.uid_of(db), uid);
    });
}

#[test]
fn an_attachment_that_nothing_wants_needs_no_force_once_its_disk_is_off_the_live_machine() {
    once(async {
        let night = Night::new().await;
        let attach = async |name| {
            let idle = night.provision(Shape::default(), name).await;
            let attachment = json!({"metadata": {"name": night.global_name(name)}, "spec": {
                "attacher": night.driver_name,
                "nodeName": night.old.name,
                "source": {"persistentVolumeName": idle.persistent_volume},
            }});
            night
                .api::<VolumeAttachment>()
                .add(attachment)
                .await
                .unwrap();
            let is_there = || {
                night
                    .attachment(&idle, &night.old)
                    .is_some_and(|it| is_attached(&it))
            };
            until("it is attached", is_there).await;
            idle
        };
        let (pulled, deleted) = tokio::join!(attach("pulled"), attach("deleted"));
        let detach = async |it: &Workload| {
            night
                .ask(&format!("detach pv/{} --yes", it.persistent_volume))
                .await
        };
        let attached = detach(&pulled).await;
        assert_ends(&attached, (3, "refused", "holder_may_write"));
        assert_mentions(
            attached.1["message"].as_str().unwrap(),
            "is sending heartbeats",
        );

        // A script must not take the disk for free while another live machine has it.
        night.ec2.release(pulled.volume);
        night.ec2.attach(pulled.volume, night.new.instance);
        assert_ends(&detach(&pulled).await, (3, "refused", "holder_may_write"));

        night.ec2.release(pulled.volume);
        night.ec2.release(deleted.volume);
        night.ec2.delete_volume(deleted.volume);
        let ends = tokio::join!(detach(&pulled), detach(&deleted));

        assert_ends(&ends.0, (0, "detached", "not_attached"));
        assert_ends(&ends.1, (0, "detached", "volume_deleted"));
        for (workload, (_, report)) in [(&pulled, ends.0), (&deleted, ends.1)] {
            assert_eq!(report["actions"][0], "delete_attachment");
            until("the attachment is gone", || {
                night.attachment(workload, &night.old).is_none()
            })
            .await;
        }
        night.assert_untouched();
    });
}
