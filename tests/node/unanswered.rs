//! A call hangs in the driver, and later calls are told its age.

use std::time::Duration;

use testbed::{
    Code, Status, eventually,
    node::{Backend, Disk, FakeKubelet, Method, NodeBed, Order, Pod},
};

use crate::scene::*;

tests![
    each_call_that_keeps_the_drivers_lock_is_named_with_its_age,
    a_call_that_waits_for_our_own_lock_is_told_why,
];

const DEADLINE: Duration = Duration::from_secs(2);

fn impatient(node: &NodeBed) -> FakeKubelet {
    let mut kubelet = node.kubelet.clone();
    kubelet.deadline = DEADLINE;
    kubelet
}

async fn call(kubelet: &FakeKubelet, method: Method, pod: &Pod) -> Result<(), Status> {
    match method {
        Method::Stage => kubelet.stage(&pod.volume).await,
        Method::Publish => kubelet.publish(pod).await,
        Method::Unpublish => kubelet.unpublish(pod).await,
        _ => kubelet.unstage(&pod.volume).await,
    }
}

async fn each_call_that_keeps_the_drivers_lock_is_named_with_its_age() {
    use Method::*;
    let node = without_watchdog().await;
    let (kubelet, disk) = (impatient(&node), Disk::create(scratch("disk.img")));
    let volumes = [
        node.volume("files", Backend::FuseAtStage),
        kubelet.volume("block", disk.as_raw_block()),
    ];
    let pods = volumes.map(|it| kubelet.pod(&it));

    for (round, method) in [Stage, Publish, Unpublish, Unstage].into_iter().enumerate() {
        node.driver.order(method, Order::Block);
        let first = pods.iter().map(|pod| call(&kubelet, method, pod));
        assert!(
            futures::future::join_all(first)
                .await
                .iter()
                .all(Result::is_err)
        );

        for pod in pods.iter().chain(&pods) {
            let refusal = call(&node.kubelet, method, pod).await.unwrap_err();
            assert_eq!(refusal.code(), Code::Aborted);
            let start = format!(
                "another operation holds the volume; csi-unstick: the driver has not answered a Node{method:?}Volume for this volume, sent "
            );
            let rest = refusal.message().strip_prefix(&start);
            let (age, _) = rest
                .and_then(|it| it.split_once("s ago"))
                .unwrap_or_else(|| panic!("{}", refusal.message()));
            assert!(age.parse::<u64>().unwrap() >= 1, "{refusal}");
        }
        let logged = pods.len() * (round + 1);
        eventually("each is logged once", || {
            node.reports("call_unanswered").len() == logged
        })
        .await;

        node.driver.order(method, Order::Work);
        eventually("the driver has ended its calls", || {
            node.driver.calls().iter().all(|it| it.answer.is_some())
        })
        .await;
        for pod in &pods {
            call(&node.kubelet, method, pod).await.unwrap();
        }
    }
    assert_eq!(node.mounts(), []);
}

async fn a_call_that_waits_for_our_own_lock_is_told_why() {
    let node = setup().start().await;
    let first = node.running("v", Backend::FuseAtStage).await;
    node.driver.order(Method::Stage, Order::Block);
    node.driver.kill_clients("v");
    eventually("the driver has our replay", || {
        node.driver.calls_of(Method::Stage, "v").len() == 2
    })
    .await;
    let second = node.kubelet.pod(&first.volume);

    let refusal = impatient(&node).publish(&second).await.unwrap_err();

    assert_eq!(refusal.code(), Code::DeadlineExceeded);
    let cause = "the driver has not answered a NodeStageVolume for this volume, sent ";
    assert!(refusal.message().contains(cause), "{refusal}");
    assert_eq!(node.driver.calls_of(Method::Publish, "v").len(), 1);
    node.driver.order(Method::Stage, Order::Work);
    node.kubelet.publish(&second).await.unwrap();
    node.assert_reaches(&second.target, &second);
}
