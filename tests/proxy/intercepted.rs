//! Publish and Unpublish are decoded only to be read. What cannot be read is the driver's to judge.

use bytes::Bytes;
use testbed::Code;
use testbed::ec2::{InstanceState, Mutation};

use crate::rig::{Rig, intercepted_calls, publish, unpublish};
use crate::wire::{Data, MIB, Reply, Request, frame, headers, noise, status};

const PREFIX: usize = 5;
const BUFFER_LIMIT: usize = 4 * MIB;

fn with_data(call: &Request, data: impl Into<Bytes>) -> Request {
    Request {
        data: Data(data.into()),
        ..call.clone()
    }
}

/// Adds what encoding the message afresh would lose: fields from a later CSI, before and after the
/// known ones, and a number written in more bytes than it needs.
fn from_the_future(call: &Request) -> Request {
    let (before, after) = (b"\xa2\x06\x03new", b"\xa8\x06\x81\x80\x00");
    let message = [before, &call.data.0[PREFIX..], after].concat();
    with_data(call, frame(message)).with(headers(&[("trace-bin", "AP8A/w")]))
}

/// Grows the message to exactly `size` bytes with an unknown field.
fn padded(call: &Request, size: usize) -> Request {
    const FOUR_BYTE_LENGTH: usize = 4;
    let mut message = [&call.data.0[PREFIX..], b"\xa2\x06"].concat();
    let padding = size - message.len() - FOUR_BYTE_LENGTH;
    prost::encode_length_delimiter(padding, &mut message).unwrap();
    message.extend(noise(padding));
    assert_eq!(message.len(), size);
    with_data(call, frame(message))
}

/// Sends an Unpublish and a Publish that would be cured if they were read, in every form that
/// `spoil` makes of them.
async fn assert_left_to_the_driver(spoil: impl Fn(&Request) -> Vec<Request>) {
    let mut rig = Rig::start().await;
    let (volume, holder) = rig.volume_on(InstanceState::Stopped);
    let verdict = Reply::trailers_only(Code::Internal, "the driver's verdict");
    for call in [unpublish(volume, holder), publish(volume, rig.ec2.launch())] {
        for spoiled in spoil(&call) {
            rig.assert_passes(&spoiled, &verdict).await;
        }
    }
    assert!(rig.ec2.calls().is_empty());
}

#[tokio::test]
async fn unknown_fields_pass_both_ways_and_success_costs_no_cloud_call() {
    let mut rig = Rig::start().await;
    let reply = Reply::ok(frame(b"\xa2\x06\x03new"));
    for call in intercepted_calls() {
        rig.assert_passes(&from_the_future(&call), &reply).await;
    }
    assert!(rig.ec2.calls().is_empty());
}

#[tokio::test]
async fn the_second_unpublish_is_the_callers_bytes_again() {
    let mut rig = Rig::start().await;
    let (volume, holder) = rig.volume_on(InstanceState::Stopped);
    let call = from_the_future(&unpublish(volume, holder));
    let failure = Reply::trailers_only(Code::Internal, "no");

    let (first, reply) = rig.exchange(&call, &failure).await;
    let mut second = rig.driver.answer(&failure).await;

    assert_eq!(reply, Reply::ok(frame("")));
    assert_eq!(first, call);
    assert!(second.headers.remove("grpc-timeout").is_some());
    assert_eq!(second, call);
}

#[tokio::test]
async fn the_second_publish_is_the_callers_bytes_again_with_the_time_that_is_left() {
    let mut rig = Rig::start().await;
    let (volume, _) = rig.volume_on(InstanceState::Stopped);
    let call = from_the_future(&publish(volume, rig.ec2.launch()));
    let timed = call.clone().with(headers(&[("grpc-timeout", "60S")]));
    let success = Reply::ok(frame(b"\xa2\x06\x03new"));

    let mut caller = rig.caller.send(&timed).await;
    let in_use = Reply::trailers_only(Code::FailedPrecondition, "in use");
    rig.driver.answer(&in_use).await;
    let mut second = rig.driver.answer(&success).await;

    assert_eq!(caller.reply().await.unwrap(), success);
    // Confirming the detach took two reads, a second apart.
    assert!((1..=59_000).contains(&take_timeout_millis(&mut second)));
    assert_eq!(second, call);
}

#[tokio::test]
async fn the_deadline_reaches_the_driver_and_is_never_extended() {
    let mut rig = Rig::start().await;
    for call in intercepted_calls() {
        let timed = call.clone().with(headers(&[("grpc-timeout", "360000m")]));
        let (mut arrived, _) = rig.exchange(&timed, &Reply::ok(frame(""))).await;
        assert!((300_000..=360_000).contains(&take_timeout_millis(&mut arrived)));
        assert_eq!(arrived, call);
    }
}

fn take_timeout_millis(request: &mut Request) -> u64 {
    let timeout = request.headers.remove("grpc-timeout").unwrap();
    let millis = timeout.to_str().unwrap().strip_suffix('m').unwrap();
    millis.parse().unwrap()
}

#[tokio::test]
async fn a_refusal_changes_nothing_of_the_drivers_error_but_the_end_of_its_message() {
    let mut rig = Rig::start().await;
    let (volume, holder) = rig.volume_on(InstanceState::Running);
    let forms: [fn(&str) -> Reply; 2] = [
        |message| Reply::trailers_only(Code::NotFound, message),
        |message| Reply::ending_with(Bytes::new(), status(Code::NotFound, message)),
    ];
    for form in forms {
        let error = |message: &str| form(message).with(headers(&[("request-id", "7")]));
        let call = unpublish(volume, holder);
        let (_, reply) = rig.exchange(&call, &error("caf%C3%A9 %zz")).await;
        let ours = reply.message().strip_prefix("caf%C3%A9 %zz; csi-unstick: ");
        assert!(ours.unwrap().contains(&holder.to_string()), "{reply:?}");
        assert_eq!(reply, error(reply.message()));
    }
    assert_eq!(rig.ec2.sidecar_mutations(), []);
}

#[tokio::test]
async fn a_message_that_comes_byte_by_byte_is_still_read() {
    let mut rig = Rig::start().await;
    let (volume, holder) = rig.volume_on(InstanceState::Stopped);
    let call = unpublish(volume, holder);
    let mut caller = rig.caller.open(&with_data(&call, "")).await;
    for byte in &call.data.0 {
        caller.write(&vec![*byte].into());
    }
    caller.finish();
    let failure = Reply::trailers_only(Code::Internal, "no");
    assert_eq!(rig.driver.answer(&failure).await, call);
    assert_eq!(caller.reply().await.unwrap().code(), Code::Ok);
}

#[tokio::test]
async fn malformed_messages_are_left_to_the_driver() {
    assert_left_to_the_driver(|call| {
        let data = &call.data.0;
        let forms = [
            Bytes::new(),
            data.slice(..3),
            data.slice(..data.len() - 1),
            [&data[..], b"\0"].concat().into(),
            data.repeat(2).into(),
            frame([&data[PREFIX..], b"\xff\xff\xff"].concat()),
            frame([&data[PREFIX..], b"\x0a\x02\xc3\x28"].concat()),
            frame(""),
            Bytes::from_static(b"\0\xff\xff\xff\xffshort"),
        ];
        forms.map(|data| with_data(call, data)).into()
    })
    .await;
}

#[tokio::test]
async fn compressed_messages_are_left_to_the_driver() {
    assert_left_to_the_driver(|call| {
        // Only the flag is set, so that a proxy which ignored it would understand the rest.
        let flagged = [&[1], &call.data.0[1..]].concat();
        vec![with_data(call, flagged).with(headers(&[("grpc-encoding", "gzip")]))]
    })
    .await;
}

#[tokio::test]
async fn messages_over_the_limit_are_left_to_the_driver() {
    assert_left_to_the_driver(|call| vec![padded(call, BUFFER_LIMIT + 1), padded(call, 9 * MIB)])
        .await;
}

#[tokio::test]
async fn a_message_at_the_limit_is_still_read() {
    let mut rig = Rig::start().await;
    let (volume, holder) = rig.volume_on(InstanceState::Stopped);
    let call = padded(&unpublish(volume, holder), BUFFER_LIMIT);
    let failure = Reply::trailers_only(Code::Internal, "no");
    let (arrived, reply) = rig.exchange(&call, &failure).await;
    assert_eq!((arrived, reply.code()), (call, Code::Ok));
    let mutations = rig.ec2.sidecar_mutations();
    assert_eq!(mutations, [Mutation::Detach(volume, holder)]);
}

#[tokio::test]
async fn a_message_over_the_limit_is_not_held_in_either_direction() {
    let mut rig = Rig::start().await;
    let start = frame(noise(BUFFER_LIMIT + 1)).slice(..100);
    for call in intercepted_calls() {
        let _caller = rig.caller.open(&with_data(&call, start.clone())).await;
        let mut driver = rig.driver.accept().await;
        driver.body.expect(&start).await;

        let (mut caller, mut driver) = rig.pending(&call).await;
        driver.write(&start);
        caller.responses().await.expect(&start).await;
    }
}

#[tokio::test]
async fn replies_that_cannot_be_read_pass_whole() {
    let mut rig = Rig::start().await;
    for data in [
        frame(noise(5 * MIB)),
        Bytes::from_static(b"\x01\0\0\0\x02zz"),
    ] {
        for call in intercepted_calls() {
            rig.assert_passes(&call, &Reply::ok(data.clone())).await;
        }
    }
}
