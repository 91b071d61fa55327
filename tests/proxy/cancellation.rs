//! A caller that gives up must stop the driver's work, as it would without the proxy.

use h2::Reason;
use testbed::Code;
use testbed::ec2::{InstanceId, VolumeId};
use tokio::net::{UnixListener, UnixStream};

use crate::rig::{Rig, every_kind_of_call, unpublish};
use crate::wire::{Caller, Reply, UNKNOWN, frame, request};

#[tokio::test]
async fn cancelling_a_pending_call_reaches_the_driver() {
    let mut rig = Rig::start().await;
    for call in every_kind_of_call() {
        let (mut caller, mut driver) = rig.pending(&call).await;
        caller.cancel();
        assert_eq!(driver.was_reset().await, Reason::CANCEL, "{}", call.uri);
    }
    let metrics = rig.sidecar.metrics().await;
    let cancelled = metrics.sum("csi_unstick_grpc_calls_total", &[("code", "CANCELLED")]);
    assert_eq!(cancelled, 2.0, "the Publish and the Unpublish");
}

#[tokio::test]
async fn cancelling_a_server_stream_reaches_the_driver() {
    let mut rig = Rig::start().await;
    let (mut caller, mut driver) = rig.pending(&request(UNKNOWN, frame(""))).await;
    driver.write(&frame("one"));
    let mut responses = caller.responses().await;
    responses.expect(&frame("one")).await;
    caller.cancel();
    assert_eq!(driver.was_reset().await, Reason::CANCEL);
}

/// A driver that saw a clean end would act on half of a request.
#[tokio::test]
async fn a_cancelled_client_stream_does_not_look_complete() {
    let mut rig = Rig::start().await;
    for answered in [false, true] {
        let (mut caller, mut driver) = rig.stream().await;
        let mut responses = None;
        if answered {
            driver.write(&frame("go on"));
            responses = Some(caller.responses().await);
        }
        caller.cancel();
        let error = driver.body.rest().await.unwrap_err();
        assert_eq!(error.reason(), Some(Reason::CANCEL));
        drop(responses);
    }
}

#[tokio::test]
async fn an_unpublish_cancelled_before_its_end_never_reaches_the_driver() {
    let mut rig = Rig::start().await;
    let call = unpublish(VolumeId::random(), InstanceId::random());
    let mut caller = rig.caller.open(&call).await;
    // Each of these fails if the driver's next call is any other.
    rig.assert_still_forwards().await;
    caller.cancel();
    rig.assert_still_forwards().await;
    rig.assert_still_forwards().await;
}

#[tokio::test]
async fn a_caller_that_dies_cancels_all_its_calls() {
    let mut rig = Rig::start().await;
    let relay_socket = rig.program.home().join("relay.sock");
    let relay = UnixListener::bind(&relay_socket).unwrap();
    let mut sidecar = UnixStream::connect(rig.sidecar.socket()).await.unwrap();
    let line = tokio::spawn(async move {
        let (mut caller, _) = relay.accept().await?;
        tokio::io::copy_bidirectional(&mut caller, &mut sidecar).await
    });
    let survivor = std::mem::replace(&mut rig.caller, Caller::connect(&relay_socket).await);
    let mut calls = vec![rig.stream().await];
    for call in every_kind_of_call() {
        calls.push(rig.pending(&call).await);
    }

    line.abort();

    for (_, driver) in &mut calls {
        assert_eq!(driver.was_reset().await, Reason::CANCEL);
    }
    rig.caller = survivor;
    rig.assert_still_forwards().await;
}

/// HTTP/2 libraries take many resets for an attack, and hang up on every other call.
#[tokio::test]
async fn thousands_of_cancellations_spare_the_call_beside_them() {
    let mut rig = Rig::start().await;
    let (mut bystander, mut its_driver) = rig.pending(&request(UNKNOWN, frame(""))).await;
    for _ in 0..3 {
        let mut calls = Vec::new();
        for _ in 0..1000 {
            calls.push(rig.stream().await);
        }
        // Each answer crosses its cancellation on the wire.
        for (caller, driver) in &mut calls {
            driver.write(&frame("too late"));
            caller.cancel();
        }
        for (_, driver) in &mut calls {
            assert_eq!(driver.was_reset().await, Reason::CANCEL);
        }
    }
    its_driver.reply(&Reply::ok(frame("")));
    assert_eq!(bystander.reply().await.unwrap().code(), Code::Ok);
}

#[tokio::test]
async fn calls_that_are_cancelled_while_we_are_stalled_never_reach_the_driver() {
    let mut rig = Rig::start().await;
    rig.assert_still_forwards().await;
    rig.sidecar.freeze();
    for call in every_kind_of_call() {
        let mut caller = rig.caller.send(&call).await;
        rig.caller.flush().await;
        caller.cancel();
    }
    rig.caller.flush().await;

    rig.sidecar.thaw();

    rig.assert_still_forwards().await;
    rig.assert_still_forwards().await;
    let metrics = rig.sidecar.metrics().await;
    let intercepted = metrics.sum("csi_unstick_grpc_calls_total", &[("code", "CANCELLED")]);
    assert_eq!(intercepted, 0., "nor do they reach an interceptor");
}
