//! Unary calls pass as they are, in both directions. Whole header maps are compared, so a header
//! that the proxy added or dropped fails these tests.

use bytes::Bytes;
use h2::Reason;
use http::{HeaderMap, StatusCode};
use testbed::Code;

use crate::rig::{Rig, every_kind_of_call};
use crate::wire::{Data, MIB, Reply, UNKNOWN, frame, headers, noise, request, status};

fn awkward_metadata() -> HeaderMap {
    headers(&[
        ("user-agent", "grpc-go/1.75.0"),
        ("padded-bin", "AP8A/w=="),
        ("unpadded-bin", "AP8A/w"),
        ("repeated", "second, in the alphabet"),
        ("empty", ""),
        ("repeated", "first"),
        ("repeated", "first"),
        ("grpc-accept-encoding", "gzip,zstd"),
    ])
}

#[tokio::test]
async fn known_and_unknown_methods_pass_with_no_header_added() {
    let mut rig = Rig::start().await;
    for path in [
        UNKNOWN,
        "/csi.v1.Controller/CreateVolume",
        "/csi.v1.Identity/GetPluginInfo",
        "/csi.v1.Node/NodeStageVolume",
        "/csi.v2.Controller/ControllerUnpublishVolume",
        "/grpc.health.v1.Health/Check",
    ] {
        let reply = Reply::ok(frame(noise(300)));
        rig.assert_passes(&request(path, frame(noise(200))), &reply)
            .await;
    }
    assert!(rig.ec2.calls().is_empty());
}

#[tokio::test]
async fn binary_repeated_and_empty_metadata_pass_in_headers_and_trailers() {
    let mut rig = Rig::start().await;
    let mut trailers = status(Code::Ok, "");
    trailers.extend(awkward_metadata());
    let reply = Reply::ending_with(frame(""), trailers).with(awkward_metadata());
    for call in every_kind_of_call() {
        rig.assert_passes(&call.with(awkward_metadata()), &reply)
            .await;
    }
}

#[tokio::test]
async fn metadata_of_many_frames_passes() {
    let mut rig = Rig::start().await;
    let large = headers(&[("large", &"0123456789".repeat(30_000))]);
    let mut trailers = status(Code::Ok, "");
    trailers.extend(large.clone());
    let reply = Reply::ending_with(frame(""), trailers).with(large.clone());
    for call in every_kind_of_call() {
        rig.assert_passes(&call.with(large.clone()), &reply).await;
    }
}

#[tokio::test]
async fn the_deadline_passes_as_written() {
    let mut rig = Rig::start().await;
    for timeout in ["14999870u", "6M", "1n", "not a timeout"] {
        let call = request(UNKNOWN, frame("")).with(headers(&[("grpc-timeout", timeout)]));
        rig.assert_passes(&call, &Reply::ok(frame(""))).await;
    }
}

#[tokio::test]
async fn every_status_passes_with_its_message_and_details() {
    let mut rig = Rig::start().await;
    for code in 1..=16 {
        let mut trailers = status(Code::from_i32(code), "caf%C3%A9 at 100%25, %zz");
        trailers.extend(headers(&[("grpc-status-details-bin", "CAUSA2Zvbw")]));
        let reply = Reply::ending_with(Bytes::new(), trailers);
        rig.assert_passes(&request(UNKNOWN, frame("")), &reply)
            .await;
    }
}

#[tokio::test]
async fn a_trailers_only_reply_stays_one_frame() {
    let mut rig = Rig::start().await;
    let reply = Reply::trailers_only(Code::Aborted, "busy").with(awkward_metadata());
    for call in every_kind_of_call() {
        rig.assert_passes(&call, &reply).await;
    }
}

#[tokio::test]
async fn a_reply_that_is_not_grpc_passes() {
    let mut rig = Rig::start().await;
    let reply = Reply {
        http_status: StatusCode::BAD_GATEWAY,
        headers: headers(&[("content-type", "text/plain")]),
        data: Some(Data("no upstream".into())),
        trailers: None,
    };
    for call in every_kind_of_call() {
        rig.assert_passes(&call, &reply).await;
    }
}

#[tokio::test]
async fn messages_far_over_the_buffer_limit_pass_both_ways() {
    let mut rig = Rig::start().await;
    let reply = Reply::ok(frame(noise(9 * MIB)));
    rig.assert_passes(&request(UNKNOWN, frame(noise(10 * MIB))), &reply)
        .await;
}

#[tokio::test]
async fn a_reset_by_the_driver_reaches_the_caller_with_its_reason() {
    let mut rig = Rig::start().await;
    for reason in [
        Reason::CANCEL,
        Reason::REFUSED_STREAM,
        Reason::ENHANCE_YOUR_CALM,
        Reason::INTERNAL_ERROR,
    ] {
        for call in every_kind_of_call() {
            let (mut caller, mut driver) = rig.pending(&call).await;
            driver.reset(reason);
            let error = caller.reply().await.unwrap_err();
            assert_eq!(error.reason(), Some(reason), "{}", call.uri);
        }
    }
    rig.assert_still_forwards().await;
}

#[tokio::test]
async fn a_thousand_calls_are_open_at_once_and_each_gets_its_own_answer() {
    let mut rig = Rig::start().await;
    let mut callers = Vec::new();
    for number in 0..1000 {
        let call = request(UNKNOWN, frame(number.to_string()));
        callers.push(rig.caller.send(&call).await);
    }
    // Nothing is answered until all have arrived, so any limit on streams would stall this.
    let mut pending = Vec::new();
    for _ in &callers {
        pending.push(rig.driver.accept().await);
    }
    for call in pending.iter_mut().rev() {
        let echo = Reply::ok(call.request().await.data.0);
        call.reply(&echo);
    }
    for (number, caller) in callers.iter_mut().enumerate() {
        let expected = Reply::ok(frame(number.to_string()));
        assert_eq!(caller.reply().await.unwrap(), expected);
    }
}
