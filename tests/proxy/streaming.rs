//! Streams. Each message is awaited before the next is sent, so a proxy that buffered would stall.

use h2::Reason;
use testbed::Code;

use crate::rig::Rig;
use crate::wire::{Data, MIB, Reply, UNKNOWN, frame, noise, request, status};

#[tokio::test]
async fn a_server_stream_arrives_message_by_message_and_then_its_status() {
    let mut rig = Rig::start().await;
    let (mut caller, mut driver) = rig.pending(&request(UNKNOWN, frame("list"))).await;
    driver.write(&frame("first"));
    let mut responses = caller.responses().await;
    responses.expect(&frame("first")).await;
    for size in [0, 1, 70_000, 5] {
        driver.write(&frame(noise(size)));
        responses.expect(&frame(noise(size))).await;
    }
    let trailers = status(Code::OutOfRange, "no more");
    driver.finish(trailers.clone());
    let rest = responses.rest().await.unwrap();
    assert_eq!(rest, (Data::default(), Some(trailers)));
}

#[tokio::test]
async fn a_client_stream_arrives_message_by_message_and_then_its_end() {
    let mut rig = Rig::start().await;
    let (mut caller, mut driver) = rig.stream().await;
    for size in [0, 1, 70_000, 5] {
        caller.write(&frame(noise(size)));
        driver.body.expect(&frame(noise(size))).await;
    }
    caller.finish();
    assert_eq!(driver.request().await.data, Data::default());
    let reply = Reply::ok(frame("got five"));
    driver.reply(&reply);
    assert_eq!(caller.reply().await.unwrap(), reply);
}

#[tokio::test]
async fn a_bidirectional_stream_takes_turns_and_outlasts_the_callers_half() {
    let mut rig = Rig::start().await;
    let (mut caller, mut driver) = rig.stream().await;
    driver.write(&frame("hello"));
    let mut responses = caller.responses().await;
    responses.expect(&frame("hello")).await;
    for turn in 0..20 {
        let (ping, pong) = (frame(format!("ping {turn}")), frame(format!("pong {turn}")));
        caller.write(&ping);
        driver.body.expect(&ping).await;
        driver.write(&pong);
        responses.expect(&pong).await;
    }
    caller.finish();
    assert_eq!(driver.request().await.data, Data::default());
    driver.write(&frame("bye"));
    driver.finish(status(Code::Ok, ""));
    let rest = responses.rest().await.unwrap();
    assert_eq!(rest, (Data(frame("bye")), Some(status(Code::Ok, ""))));
}

/// Go servers follow such an answer with a reset, which must not displace it.
#[tokio::test]
async fn an_answer_given_before_the_request_ends_reaches_the_caller() {
    let mut rig = Rig::start().await;
    for reply in [
        Reply::trailers_only(Code::ResourceExhausted, "too large"),
        Reply::ok(frame("enough")),
    ] {
        let (mut caller, mut driver) = rig.stream().await;
        caller.write(&frame(noise(MIB)));
        driver.reply(&reply);
        drop(driver);
        let returned = caller.reply().await.unwrap();
        assert_eq!(returned, reply);
    }
}

#[tokio::test]
async fn a_reset_in_mid_stream_reaches_the_caller_with_its_reason() {
    let mut rig = Rig::start().await;
    for reason in [Reason::CANCEL, Reason::INTERNAL_ERROR] {
        let (mut caller, mut driver) = rig.stream().await;
        driver.write(&frame("one"));
        let mut responses = caller.responses().await;
        responses.expect(&frame("one")).await;
        driver.reset(reason);
        assert_eq!(responses.rest().await.unwrap_err().reason(), Some(reason));
    }
}

#[tokio::test]
async fn streams_that_nobody_reads_hold_up_no_other_call() {
    let mut rig = Rig::start().await;
    let flood = frame(noise(4 * MIB));
    let mut stalled = Vec::new();
    for _ in 0..4 {
        let (mut caller, mut driver) = rig.stream().await;
        caller.write(&flood);
        driver.write(&flood);
        stalled.push((caller.responses().await, caller, driver));
    }
    for _ in 0..20 {
        rig.assert_still_forwards().await;
    }
    for (responses, _, driver) in &mut stalled {
        driver.body.expect(&flood).await;
        responses.expect(&flood).await;
    }
}
