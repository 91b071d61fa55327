//! The watchdog repairs dead mounts with no call arriving.

use std::{
    fs,
    os::unix::fs::symlink,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use testbed::{
    eventually,
    node::{Backend, Container, Gluster, Method, NodeBed, Order, Pod, Propagation, mounts},
};

use crate::scene::*;

tests![
    a_client_started_at_stage_is_staged_again,
    a_client_started_at_publish_is_published_beside_the_target,
    a_driver_with_no_stage_is_repaired,
    glusterfs_heals_with_its_synced_writes,
    mounts_heal_after_the_driver_and_the_sidecar_die_together,
    mounts_heal_once_a_driver_that_was_down_returns,
    a_repair_cut_short_by_the_sidecars_death_is_finished,
    a_failing_stage_is_retried_with_back_off,
    a_failing_publish_leaves_the_floor_and_is_retried,
    nothing_is_written_beneath_a_mount_point,
    fifty_repairs_at_stage_leave_a_bounded_mount_table,
    fifty_repairs_at_publish_leave_a_bounded_mount_table,
    paths_may_hold_spaces_and_backslashes,
    the_kubelet_directory_may_be_a_symlink,
];

async fn a_client_started_at_stage_is_staged_again() {
    let node = setup().start().await;
    let mut volume = node.volume("v", Backend::FuseAtStage);
    volume.mount_flags = vec!["noatime".to_owned()];
    let first = node.kubelet.start_first_pod(&volume).await;
    let second = node.kubelet.start_pod(&volume).await;
    let floor = mounts::stack(&first.target).remove(0);

    node.kill_and_heal(&first).await;
    until_alive(&second.target).await;

    for pod in [&first, &second] {
        node.assert_reaches(&pod.target, pod);
        assert_eq!(layers(&pod.target), 2);
    }
    assert_eq!(mounts::stack(&first.target)[0], floor);
    assert_eq!(layers(&volume.staging), 1);
    let stages = node.driver.calls_of(Method::Stage, "v");
    assert_eq!(stages.len(), 2);
    assert!(stages[1].had_secret);
    assert_eq!(stages[1].staging, volume.staging);
    assert_eq!(stages[1].mount_flags, volume.mount_flags);
    assert_eq!(
        node.driver.calls_of(Method::Publish, "v").len(),
        2,
        "kubelet's alone"
    );
    node.until_reported("repaired", &volume).await;
}

async fn a_client_started_at_publish_is_published_beside_the_target() {
    let node = setup().start().await;
    let pod = node.running("v", Backend::FuseAtPublish).await;
    let bystander = node.kubelet.start_pod(&pod.volume).await;
    let floor = mounts::stack(&pod.target).remove(0);
    let clients = node.driver.clients("v");

    clients
        .iter()
        .find(|it| it.mount_point == pod.target)
        .unwrap()
        .kill();
    until_alive(&pod.target).await;

    node.assert_reaches(&pod.target, &pod);
    assert_eq!(mounts::stack(&pod.target)[0], floor);
    assert_eq!((layers(&pod.target), layers(&bystander.target)), (2, 1));
    let replays = node.driver.calls_of(Method::Publish, "v").split_off(2);
    assert_eq!(replays.len(), 1);
    assert_eq!(replays[0].target, pod.target.with_extension("unstick"));
    assert!(replays[0].had_secret);
    node.until_reported("repaired", &pod.volume).await;
}

async fn a_driver_with_no_stage_is_repaired() {
    let mut setup = setup();
    setup.driver.stages = false;
    let node = setup.start().await;
    let pod = node.running("v", Backend::FuseAtPublish).await;

    node.kill_and_heal(&pod).await;

    node.assert_reaches(&pod.target, &pod);
    node.kubelet.delete_last_pod(&pod).await;
    assert_eq!(node.mounts(), []);
    assert!(node.driver.calls_of(Method::Stage, "v").is_empty());
    assert!(!node.journal_file(&pod.volume).exists());
}

async fn glusterfs_heals_with_its_synced_writes() {
    let gluster = Gluster::start();
    let node = setup().start().await;
    let volume = node.kubelet.volume("v", gluster.backend());
    let pod = node.kubelet.start_first_pod(&volume).await;
    let container = Container::start(&pod.target, Propagation::HostToContainer);
    write_synced(&container.volume().join("before")).unwrap();

    node.kill_and_heal(&pod).await;

    assert_eq!(
        fs::read_to_string(container.volume().join("before")).unwrap(),
        SYNCED
    );
    assert_stored(&container.volume(), &gluster.brick());
    drop(container);
    node.kubelet.delete_last_pod(&pod).await;
    assert_eq!(node.mounts(), []);
}

async fn one_pod_of_each_kind(node: &NodeBed) -> Vec<Pod> {
    futures::future::join_all(FUSE_KINDS.map(|(id, kind)| node.running(id, kind))).await
}

async fn assert_all_heal(node: &NodeBed, pods: &[Pod]) {
    for pod in pods {
        until_alive(&pod.target).await;
        node.assert_reaches(&pod.target, pod);
        assert_eq!(layers(&pod.target), 2);
    }
}

async fn kill_the_driver(node: &mut NodeBed, pods: &[Pod]) {
    node.driver.kill();
    eventually("the mounts die", || {
        pods.iter().all(|pod| mounts::is_dead(&pod.target))
    })
    .await;
}

async fn mounts_heal_after_the_driver_and_the_sidecar_die_together() {
    let mut node = setup().start().await;
    let pods = one_pod_of_each_kind(&node).await;

    // The second time, the new sidecar finds layers that an earlier one laid.
    for _ in 0..2 {
        node.sidecar.kill();
        kill_the_driver(&mut node, &pods).await;
        node.driver.restart().await;
        node.sidecar.restart().await;
        assert_all_heal(&node, &pods).await;
    }

    for pod in &pods {
        node.kubelet.delete_last_pod(pod).await;
    }
    assert_eq!(node.mounts(), []);
}

async fn mounts_heal_once_a_driver_that_was_down_returns() {
    let mut node = setup().start().await;
    let pods = one_pod_of_each_kind(&node).await;
    node.sidecar.kill();
    kill_the_driver(&mut node, &pods).await;
    node.sidecar.restart().await;
    some_probe_intervals().await;
    assert!(
        pods.iter().all(|pod| mounts::is_dead(&pod.target)),
        "the floors stay"
    );

    node.driver.restart().await;

    assert_all_heal(&node, &pods).await;
}

async fn a_repair_cut_short_by_the_sidecars_death_is_finished() {
    let mut node = setup().start().await;
    let pods = one_pod_of_each_kind(&node).await;
    for (pod, method) in pods.iter().zip([Method::Stage, Method::Publish]) {
        node.driver.order(method, Order::Block);
        node.driver.kill_clients(&pod.volume.id);
        let replayed = || node.driver.calls_of(method, &pod.volume.id).len() == 2;
        eventually("the replay reaches the driver", replayed).await;
    }

    node.sidecar.kill();
    node.driver.order(Method::Stage, Order::Work);
    node.driver.order(Method::Publish, Order::Work);
    let is_idle = || node.driver.calls().iter().all(|call| call.answer.is_some());
    eventually("the driver finishes", is_idle).await;
    node.sidecar.restart().await;

    assert_all_heal(&node, &pods).await;
}

async fn a_failing_stage_is_retried_with_back_off() {
    let node = setup().start().await;
    let pod = node.running("v", Backend::FuseAtStage).await;
    node.driver.order(Method::Stage, Order::Fail);
    let replays = || node.driver.calls_of(Method::Stage, "v").len() - 1;

    let killed = Instant::now();
    node.driver.kill_clients("v");
    eventually("Stage has been replayed four times", || replays() >= 4).await;

    // One replay at every probe would have taken 0.4 s.
    assert!(killed.elapsed() > Duration::from_secs(1), "no back-off");
    assert!(node.has_reported("repair_failed", &pod.volume));
    assert!(mounts::is_dead(&pod.target), "the floor stays");
    node.driver.order(Method::Stage, Order::Work);
    assert_all_heal(&node, &[pod]).await;
}

async fn a_failing_publish_leaves_the_floor_and_is_retried() {
    let node = setup().start().await;
    let pod = node.running("v", Backend::FuseAtPublish).await;
    node.driver.order(Method::Publish, Order::Fail);

    node.driver.kill_clients("v");
    node.until_reported("repair_failed", &pod.volume).await;

    assert!(mounts::is_dead(&pod.target), "the floor stays");
    node.driver.order(Method::Publish, Order::Work);
    assert_all_heal(&node, &[pod]).await;
}

/// Writes one new file after another, by path, as a restarting container would.
struct Writer {
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Vec<String>>,
}

impl Writer {
    fn start(directory: PathBuf) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = thread::spawn(move || {
            (0..)
                .take_while(|_| !stopped.load(Ordering::Relaxed))
                .inspect(|_| thread::sleep(Duration::from_micros(200)))
                .map(|number: u32| number.to_string())
                .filter(|name| fs::write(directory.join(name), "data").is_ok())
                .collect()
        });
        Self { stop, thread }
    }

    /// The files whose writes succeeded.
    fn finish(self) -> Vec<String> {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.join().unwrap()
    }
}

async fn nothing_is_written_beneath_a_mount_point() {
    let node = setup().start().await;
    for pod in one_pod_of_each_kind(&node).await {
        let storage = node.storage(&pod.volume.id);
        fs::create_dir(storage.join("sub")).unwrap();
        let sub_path = pod.bind_sub_path("sub", 0);
        let writers = [
            (&pod.target, storage.clone()),
            (&sub_path, storage.join("sub")),
        ]
        .map(|(path, stored)| (Writer::start(path.clone()), stored));

        for _ in 0..6 {
            node.driver.kill_clients(&pod.volume.id);
            let newcomer = node.kubelet.pod(&pod.volume);
            if node.kubelet.publish(&newcomer).await.is_ok() {
                node.assert_reaches(&newcomer.target, &pod);
            }
            until_alive(&pod.target).await;
            until_alive(&sub_path).await;
            node.kubelet.delete_pod(&newcomer).await;
        }

        for (writer, stored) in writers {
            let written = writer.finish();
            assert!(!written.is_empty());
            let lost = written.iter().find(|name| !stored.join(name).exists());
            assert_eq!(lost, None, "acknowledged, but not in {stored:?}");
        }
    }
    assert_eq!(node.files_on_the_hosts_disk(), [] as [PathBuf; 0]);
}

async fn fifty_repairs_at_stage_leave_a_bounded_mount_table() {
    fifty_repairs(Backend::FuseAtStage).await;
}

async fn fifty_repairs_at_publish_leave_a_bounded_mount_table() {
    fifty_repairs(Backend::FuseAtPublish).await;
}

async fn fifty_repairs(kind: Kind) {
    let node = setup().start().await;
    let pods = [
        node.running("v", kind).await,
        node.kubelet.start_pod(&node.volume("v", kind)).await,
    ];
    fs::create_dir(node.storage("v").join("sub")).unwrap();
    let sub_path = pods[0].bind_sub_path("sub", 0);
    let container = Container::start(&pods[0].target, Propagation::HostToContainer);
    let count = || {
        (
            mounts::Table::ours().0.len(),
            mounts::Table::of(container.pid()).0.len(),
        )
    };
    let mut after_the_first = None;

    for repair in 1..=50 {
        node.driver.kill_clients("v");
        for path in [
            &pods[0].target,
            &pods[1].target,
            &sub_path,
            &container.volume(),
        ] {
            until_alive(path).await;
        }
        for spare in pods
            .each_ref()
            .map(|it| it.target.with_extension("unstick"))
        {
            eventually("the spare path goes", || layers(&spare) == 0).await;
        }
        assert_eq!(
            count(),
            *after_the_first.get_or_insert(count()),
            "after repair {repair}"
        );
    }

    assert_eq!(
        [&pods[0].target, &pods[1].target, &sub_path].map(|it| layers(it)),
        [2; 3]
    );
    node.assert_reaches(&container.volume(), &pods[0]);
    assert!(node.driver.clients("v").len() <= pods.len());
}

async fn heals_and_tears_down(node: &NodeBed, name: &str) {
    for (id, kind) in FUSE_KINDS {
        let pod = node.running(&format!("{id}{name}"), kind).await;
        let stored = node.storage(&pod.volume.id).join(name);
        fs::create_dir(&stored).unwrap();
        let sub_path = pod.bind_sub_path(name, 0);

        node.kill_and_heal(&pod).await;
        until_alive(&sub_path).await;

        node.assert_reaches(&pod.target, &pod);
        assert_stored(&sub_path, &stored);
        node.kubelet.delete_last_pod(&pod).await;
    }
    assert_eq!(node.mounts(), []);
}

async fn paths_may_hold_spaces_and_backslashes() {
    let mut setup = setup();
    setup.kubelet_dir = scratch("var lib/the\tkubelet");
    setup.state_dir = scratch("our state");
    heals_and_tears_down(&setup.start().await, r" a b\040c").await;
}

async fn the_kubelet_directory_may_be_a_symlink() {
    let setup = setup();
    fs::create_dir(scratch("big disk")).unwrap();
    symlink(scratch("big disk"), &setup.kubelet_dir).unwrap();
    heals_and_tears_down(&setup.start().await, "plain").await;
}
