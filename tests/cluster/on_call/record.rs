//! Each write of a command has left its Event and its log line by the time that the command exits.

use testbed::{
    cluster::{Cluster, Right, until},
    ec2::Detach,
    sidecar::Output,
};

use super::{Night, OnCall};
use crate::{
    chores::{assert_says, for_driver},
    runner::once,
    scene::empty_cluster,
};

const CLAIM: &str = "PersistentVolumeClaim";

/// Each write is an object's kind and name, and a reason code.
pub async fn assert_on_record(cluster: &Cluster, output: &Output, writes: &[[&str; 3]]) {
    assert_eq!(output.code, Some(0), "{output:#?}");
    let user = output
        .stderr
        .split('"')
        .skip_while(|it| !it.ends_with(" user="))
        .nth(1);
    let user = user.unwrap_or_else(|| panic!("no user in {output:#?}"));
    assert!(user == "admin" || user.contains("csi-unstick"), "{user}");
    for [kind, name, code] in writes {
        let events = cluster.product_events(kind, name).await.unwrap();
        let events = Vec::from_iter(
            events
                .into_iter()
                .filter_map(|it| it.reason.zip(it.message)),
        );
        let is_it = |(reason, message): &(String, String)| {
            reason.eq_ignore_ascii_case(&code.replace('_', ""))
                && message.ends_with(&format!("(command run by {user})"))
        };
        assert!(
            events.iter().any(is_it),
            "{kind} {name} has {events:?}, and no {code} by {user}"
        );
        let logged =
            format!("cause=\"operator\" user=\"{user}\" verdict=\"act\" reason=\"{code}\"");
        assert!(
            output.stderr.contains(&logged),
            "no {logged} in {output:#?}"
        );
    }
}

#[test]
fn detach_puts_each_of_its_steps_on_record() {
    once(async {
        let night = Night::new().await;
        let (db, node) = (&night.db, &night.old.name);
        night.stop_attacher();
        night.cordon(&night.old).await;
        night.ec2.set_detach(db.volume, Detach::NeedsForce);
        night.stop_old();

        let output = night.run(&format!("detach {} --yes", night.claim())).await;

        let writes = [
            [CLAIM, &db.claim, "drop_finalizer"],
            ["Pod", &db.pod, "delete_pods"],
            [CLAIM, &db.claim, "delete_pods"],
            [CLAIM, &db.claim, "withdraw"],
            ["Node", node, "withdraw"],
            ["Node", node, "detach"],
            ["Node", node, "force_detach"],
        ];
        assert_on_record(&night, &output, &writes).await;
        assert!(!output.stderr.contains("verdict=\"wait\""), "{output:#?}");
    });
}

#[test]
fn release_puts_each_of_its_steps_on_record() {
    once(async {
        let night = Night::new().await;
        let (db, node) = (&night.db, &night.old.name);
        let release = format!("release {} --yes", night.old_node());
        night.old.partition();

        let output = night.run(&format!("{release} --stop")).await;

        let writes = [
            ["Node", node, "fence"],
            ["Node", node, "taint"],
            ["Pod", &db.pod, "delete_pods"],
        ];
        assert_on_record(&night, &output, &writes).await;
        let events = night.product_events(CLAIM, &db.claim).await.unwrap();
        assert!(
            events
                .iter()
                .any(|it| it.reason.as_deref() == Some("Released")),
            "{events:#?}"
        );

        let last = night.old.last_heartbeat();
        night.old.heal();
        night.ec2.power_on(night.old.instance);
        until("a heartbeat", || night.old.last_heartbeat() != last).await;
        let output = night.run(&release).await;
        assert_on_record(&night, &output, &[["Node", node, "untaint"]]).await;
    });
}

#[test]
fn a_leases_switch_and_its_deletion_are_put_on_record() {
    once(async {
        let cluster = empty_cluster().await;
        let program = for_driver(&cluster);
        let lease = &format!("csi-unstick-{}", cluster.driver_name);
        for command in ["pause", "resume"] {
            let output = program.run([command]).await;
            assert_on_record(&cluster, &output, &[["Lease", lease, command]]).await;
        }
        assert_eq!(program.run(["resume"]).await.stderr, "", "nothing changed");
        let output = program.run(["cleanup", "--yes"]).await;
        assert_on_record(&cluster, &output, &[["Lease", lease, "cleanup"]]).await;
    });
}

#[test]
fn a_person_who_may_not_write_events_is_told_so_and_not_stopped() {
    once(async {
        let cluster = empty_cluster().await;
        let (verb, resource) = ("create", "events");
        cluster.withhold(Right { verb, resource }).await;
        let kubeconfig = cluster.kubeconfig().await;
        let program = for_driver(&cluster).env("KUBECONFIG", kubeconfig);

        let output = program.run(["pause"]).await;

        assert_says(
            &output,
            0,
            &["is now paused", "warning: an Event is missing"],
        );
    });
}
