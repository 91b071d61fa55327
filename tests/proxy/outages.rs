//! The driver comes and goes; the caller's one connection stays.

use tempfile::TempDir;
use testbed::Code;
use testbed::ec2::{Ec2, InstanceState};
use testbed::sidecar::{Program, Sidecar};

use crate::rig::{BINARY, Rig, intercepted_calls, on_aws, probe, unpublish};
use crate::wire::{Caller, Data, Driver, PLUGIN_INFO, Reply, Request, UNKNOWN, frame, request};

/// `ready` is present and false. An empty response would mean ready.
fn not_ready() -> Reply {
    Reply::ok(frame(b"\x0a\x00"))
}

fn calls_other_than_probe() -> [Request; 3] {
    let [publish, unpublish] = intercepted_calls();
    [request(UNKNOWN, frame("")), publish, unpublish]
}

async fn assert_driver_is_reported_down(rig: &Rig) {
    for call in calls_other_than_probe() {
        let reply = rig.caller.call(&call).await;
        assert_eq!(reply.code(), Code::Unavailable, "{}", call.uri);
        assert!(reply.message().starts_with("csi-unstick: "), "{reply:?}");
        assert!(reply.message().contains("the driver"), "{reply:?}");
    }
    assert_eq!(rig.caller.call(&probe()).await, not_ready());
}

#[tokio::test]
async fn it_starts_before_the_driver_and_logs_the_wait_once() {
    let mut rig = Rig::before_the_driver(Ec2::start().await, on_aws).await;
    assert_driver_is_reported_down(&rig).await;
    rig.driver.start();
    rig.assert_still_forwards().await;
    let output = rig.sidecar.output();
    assert_eq!(output.matches("the driver is not reachable").count(), 1);
}

#[tokio::test]
async fn the_callers_connection_outlives_restarts_of_the_driver() {
    let mut rig = Rig::start().await;
    for _ in 0..3 {
        rig.assert_still_forwards().await;
        rig.driver.kill().await;
        assert_driver_is_reported_down(&rig).await;
        rig.driver.start();
    }
    rig.assert_still_forwards().await;
}

#[tokio::test]
async fn a_restart_between_calls_costs_no_call() {
    let mut rig = Rig::start().await;
    // Many, since each is a race between the call and the news of the hang-up.
    for _ in 0..200 {
        rig.assert_still_forwards().await;
        rig.driver.kill().await;
        rig.driver.start();
    }
    rig.assert_still_forwards().await;
}

#[tokio::test]
async fn calls_in_flight_when_the_driver_dies_get_unavailable_and_probe_gets_not_ready() {
    let mut rig = Rig::start().await;
    let mut calls = vec![rig.stream().await];
    for call in calls_other_than_probe() {
        calls.push(rig.pending(&call).await);
    }
    let (mut prober, _probed) = rig.pending(&probe()).await;

    rig.driver.kill().await;

    for (caller, _) in &mut calls {
        assert_eq!(caller.reply().await.unwrap().code(), Code::Unavailable);
    }
    assert_eq!(prober.reply().await.unwrap(), not_ready());
}

#[tokio::test]
async fn a_stream_ends_with_unavailable_when_the_driver_dies() {
    let mut rig = Rig::start().await;
    let server_stream = rig.pending(&request(UNKNOWN, frame(""))).await;
    let mut streams = Vec::new();
    for (mut caller, mut driver) in [server_stream, rig.stream().await] {
        driver.write(&frame("one"));
        let mut responses = caller.responses().await;
        responses.expect(&frame("one")).await;
        streams.push((responses, caller, driver));
    }

    rig.driver.kill().await;

    for (responses, ..) in &mut streams {
        let (data, trailers) = responses.rest().await.unwrap();
        assert_eq!(data, Data::default());
        assert_eq!(trailers.unwrap()["grpc-status"], "14");
    }
}

#[tokio::test]
async fn a_driver_that_dies_between_its_message_and_its_status_has_not_answered() {
    let mut rig = Rig::start().await;
    let mut calls = Vec::new();
    for call in intercepted_calls() {
        let (caller, mut driver) = rig.pending(&call).await;
        driver.write(&frame(""));
        calls.push((caller, driver));
    }
    let (mut prober, mut probed) = rig.pending(&probe()).await;
    probed.write(&frame(""));
    // Sent after those messages, so they have arrived too.
    rig.assert_still_forwards().await;

    rig.driver.kill().await;

    for (caller, _) in &mut calls {
        assert_eq!(caller.reply().await.unwrap().code(), Code::Unavailable);
    }
    assert_eq!(prober.reply().await.unwrap(), not_ready());
}

#[tokio::test]
async fn new_calls_go_to_the_new_driver_while_the_old_one_drains() {
    let mut rig = Rig::start().await;
    let (mut caller, mut old_driver) = rig.stream().await;
    old_driver.write(&frame("working"));
    let mut responses = caller.responses().await;
    responses.expect(&frame("working")).await;
    rig.driver.drain();
    // Round trips, after which the sidecar has the GOAWAY.
    for _ in 0..3 {
        caller.write(&frame("ping"));
        old_driver.body.expect(&frame("ping")).await;
        old_driver.write(&frame("pong"));
        responses.expect(&frame("pong")).await;
    }
    rig.driver.start();

    rig.assert_still_forwards().await;

    old_driver.write(&frame("done"));
    responses.expect(&frame("done")).await;
}

#[tokio::test]
async fn calls_past_a_new_drivers_limit_wait_their_turn() {
    let mut rig = Rig::start().await;
    rig.assert_still_forwards().await;
    rig.driver.kill().await;
    rig.driver.start_taking(Some(100));
    rig.sidecar.freeze();
    let mut callers = Vec::new();
    for _ in 0..150 {
        callers.push(rig.caller.send(&request(UNKNOWN, frame("ping"))).await);
    }
    rig.caller.flush().await;

    rig.sidecar.thaw();
    // The driver shares this thread, so the calls leave before it has named its limit.
    std::thread::sleep(std::time::Duration::from_secs(1));

    let reply = Reply::ok(frame("pong"));
    for _ in &callers {
        rig.driver.answer(&reply).await;
    }
    for caller in &mut callers {
        assert_eq!(caller.reply().await.unwrap(), reply);
    }
}

#[tokio::test]
async fn a_call_that_waits_its_turn_gets_unavailable_when_the_driver_drains() {
    let mut rig = Rig::before_the_driver(Ec2::start().await, on_aws).await;
    rig.driver.start_taking(Some(1));
    rig.assert_still_forwards().await;
    let (mut first, mut its_driver) = rig.stream().await;
    let mut second = rig.caller.send(&request(UNKNOWN, frame(""))).await;
    // Sent after the second call, so we have that too.
    first.write(&frame("more"));
    its_driver.body.expect(&frame("more")).await;

    rig.driver.drain();

    assert_eq!(second.reply().await.unwrap().code(), Code::Unavailable);
    its_driver.reply(&Reply::ok(frame("")));
    assert_eq!(first.reply().await.unwrap().code(), Code::Ok);
}

#[tokio::test]
async fn a_call_that_is_cancelled_while_it_waits_its_turn_is_not_delivered_later() {
    let mut rig = Rig::before_the_driver(Ec2::start().await, on_aws).await;
    rig.driver.start_taking(Some(1));
    rig.assert_still_forwards().await;
    let (mut first, mut its_driver) = rig.stream().await;
    // After each of these round trips, the sidecar has all that the caller sent before it.
    let mut round_trip = async || {
        first.write(&frame("more"));
        its_driver.body.expect(&frame("more")).await;
    };
    let mut second = rig.caller.send(&request(UNKNOWN, frame("late"))).await;
    round_trip().await;
    second.cancel();
    round_trip().await;

    first.finish();
    its_driver.reply(&Reply::ok(frame("")));
    let _third = rig.caller.send(&request(UNKNOWN, frame("next"))).await;

    // The cancelled call's headers may arrive, followed by its reset.
    let delivered = loop {
        if let Ok((data, _)) = rig.driver.accept().await.body.rest().await {
            break data;
        }
    };
    assert_eq!(delivered, Data(frame("next")));
}

#[tokio::test]
async fn the_drivers_own_answer_to_probe_is_never_replaced() {
    let mut rig = Rig::start().await;
    for reply in [
        Reply::ok(frame(b"\x0a\x02\x08\x01")),
        Reply::trailers_only(Code::FailedPrecondition, "unhealthy"),
        Reply::trailers_only(Code::Unavailable, "the driver's own"),
    ] {
        rig.assert_passes(&probe(), &reply).await;
    }
}

#[tokio::test]
async fn the_cloud_is_told_from_the_name_of_a_driver_that_starts_late() {
    let mut rig = Rig::before_the_driver(Ec2::start().await, |program| program).await;
    let (volume, holder) = rig.volume_on(InstanceState::Stopped);
    let call = unpublish(volume, holder);
    assert_eq!(rig.caller.call(&call).await.code(), Code::Unavailable);
    assert_eq!(rig.ec2.sidecar_mutations(), []);

    rig.driver.start();
    let mut caller = rig.caller.send(&call).await;
    let name = Reply::ok(frame(b"\x0a\x0febs.csi.aws.com"));
    assert_eq!(rig.driver.answer(&name).await.uri.path(), PLUGIN_INFO);
    let failure = Reply::trailers_only(Code::Internal, "no");
    assert_eq!(rig.driver.answer(&failure).await, call);

    assert_eq!(caller.reply().await.unwrap().code(), Code::Ok);
    assert_eq!(rig.ec2.holders(volume), []);
}

/// A NodeStage beside a driver that fails GetPluginInfo, and would answer the Stage with OK.
async fn stage_beside_a_nameless_driver(flags: &[&str]) -> Reply {
    let dir = TempDir::new().unwrap();
    let mut driver = Driver::new(dir.path().join("csi.sock"));
    driver.start();
    let program = Program::without_cloud(BINARY).args([
        format!("--kubelet-dir={}", dir.path().display()),
        format!("--state-dir={}/journal", dir.path().display()),
    ]);
    let sidecar = Sidecar::node(program.args(flags), driver.socket()).await;
    let caller = Caller::connect(&sidecar.socket()).await;

    let serve = async {
        loop {
            let mut call = driver.accept().await;
            let reply = match call.request().await.uri.path() {
                PLUGIN_INFO => Reply::trailers_only(Code::FailedPrecondition, "no version"),
                _ => Reply::ok(frame(b"")),
            };
            call.reply(&reply);
        }
    };
    let stage = request("/csi.v1.Node/NodeStageVolume", frame(b""));
    tokio::select! {
        reply = caller.call(&stage) => reply,
        never = serve => never,
    }
}

#[tokio::test]
async fn a_mount_is_refused_with_the_cause_while_the_driver_will_not_tell_its_name() {
    let reply = stage_beside_a_nameless_driver(&[]).await;
    assert_eq!(reply.code(), Code::Unavailable);
    let cause = "its name: the driver answered FailedPrecondition";
    assert!(reply.message().ends_with(cause), "{}", reply.message());
}

#[tokio::test]
async fn a_dry_run_does_not_refuse_even_that() {
    let reply = stage_beside_a_nameless_driver(&["--dry-run"]).await;
    assert_eq!(reply.code(), Code::Ok);
}
