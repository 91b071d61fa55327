//! `/healthz`, `/readyz` and `/metrics`.

use testbed::Code;
use testbed::ec2::{Ec2, InstanceState};

use crate::rig::{Rig, intercepted_calls, on_aws, unpublish};
use crate::wire::{PROBE, Reply, frame, request};

#[tokio::test]
async fn without_the_driver_it_is_healthy_but_not_ready() {
    let rig = Rig::before_the_driver(Ec2::start().await, on_aws).await;
    assert_eq!(rig.sidecar.http_get("/healthz").await.0, 200);
    assert_eq!(rig.sidecar.http_get("/metrics").await.0, 200);
    assert_eq!(rig.sidecar.http_get("/").await.0, 404);
    let (status, why) = rig.sidecar.http_get("/readyz").await;
    assert_eq!((status, why.trim()), (503, "the driver is not ready"));
    assert!(rig.ec2.calls().is_empty());
}

#[tokio::test]
async fn readiness_follows_the_drivers_probe() {
    let mut rig = Rig::start().await;
    for (probed, expected) in [
        (Reply::ok(frame(b"\x0a\x02\x08\x01")), 200),
        (Reply::ok(frame(b"\x0a\x00")), 503),
        (Reply::ok(frame("")), 200),
        (Reply::trailers_only(Code::FailedPrecondition, "ill"), 503),
    ] {
        let (asked, (status, _)) =
            tokio::join!(rig.driver.answer(&probed), rig.sidecar.http_get("/readyz"));
        assert_eq!((asked.uri.path(), status), (PROBE, expected), "{probed:?}");
    }
}

#[tokio::test]
async fn with_a_driver_that_hangs_it_is_healthy_but_not_ready() {
    let rig = Rig::start().await;
    assert_eq!(rig.sidecar.http_get("/readyz").await.0, 503);
    assert_eq!(rig.sidecar.http_get("/healthz").await.0, 200);
}

#[tokio::test]
async fn metrics_count_calls_cures_and_refusals_and_name_no_resource() {
    let mut rig = Rig::start().await;
    let [publish, _] = intercepted_calls();
    for call in [publish, request("/made.Up/ByTheCaller", frame(""))] {
        rig.assert_passes(&call, &Reply::ok(frame(""))).await;
    }
    for state in [InstanceState::Running, InstanceState::Stopped] {
        let (volume, holder) = rig.volume_on(state);
        let failure = Reply::trailers_only(Code::NotFound, "no");
        rig.exchange(&unpublish(volume, holder), &failure).await;
    }

    // A cure is counted before the second Unpublish goes out.
    rig.driver.answer(&Reply::ok(frame(""))).await;

    let metrics = rig.sidecar.metrics().await;
    let call = |method, code| vec![("method", method), ("code", code)];
    for (name, labels) in [
        ("grpc_calls_total", call("ControllerPublishVolume", "OK")),
        ("grpc_calls_total", call("ControllerUnpublishVolume", "OK")),
        ("grpc_calls_total", vec![("code", "NOT_FOUND")]),
        ("refusals_total", vec![("reason", "holder_may_write")]),
        (
            "actions_total",
            vec![("action", "detach"), ("outcome", "ok")],
        ),
        ("cloud_requests_total", vec![("operation", "detach")]),
        ("recovery_seconds_count", vec![]),
    ] {
        let count = metrics.sum(&format!("csi_unstick_{name}"), &labels);
        assert_eq!(count, 1.0, "{name} {labels:?} in {}", metrics.0);
    }
    for unbounded in ["vol-", "\"i-", "ByTheCaller"] {
        assert!(!metrics.0.contains(unbounded), "{}", metrics.0);
    }
}

#[tokio::test]
async fn a_port_in_use_is_named_and_leaves_no_socket_behind() {
    let rig = Rig::start().await;
    let taken = rig.sidecar.http_address().await.to_string();
    let flags = [
        "--listen=a.sock",
        "--driver=b.sock",
        "--http-endpoint",
        &taken,
    ];
    let output = rig.program.run(["controller"].iter().chain(&flags)).await;
    assert_eq!(output.code, Some(1), "{output:?}");
    let expected = format!("error: cannot serve HTTP on {taken}: Address already in use");
    assert!(output.stderr.starts_with(&expected), "{output:?}");
    assert!(!rig.program.home().join("a.sock").exists());
}
