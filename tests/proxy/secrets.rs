//! Secrets reach the driver and the cloud, and nowhere else.

use std::fs;
use std::path::Path;

use testbed::csi::{
    ControllerPublishVolumeRequest, ControllerUnpublishVolumeRequest,
    volume_capability::{AccessType, MountVolume},
};
use testbed::ec2::{Action, ApiError, Ec2, Fault, InstanceId, InstanceState, VolumeId};
use testbed::sidecar::Program;
use testbed::{Code, Tap};

use crate::rig::{BINARY, Rig, on_aws};
use crate::wire::{Data, PUBLISH, Reply, Request, UNKNOWN, UNPUBLISH, encode, headers, request};

/// Part of every secret, so that a secret cut short is found too.
const MARK: &str = "Hush";

const PUBLISH_SECRET: &str = "HushPublishSecret";
const UNPUBLISH_SECRET: &str = "HushUnpublishSecret";
const MOUNT_FLAG: &str = "HushMountFlag";
const VOLUME_CONTEXT: &str = "HushVolumeContext";
const METADATA: &str = "HushMetadata";
const ACCESS_KEY_ID: &str = "HushAccessKeyId";
const SECRET_KEY: &str = "HushSecretKey";
const SESSION_TOKEN: &str = "HushSessionToken";

/// Drivers do quote their requests. Their words go back to the caller, but not to our log.
const DRIVER_ERROR: &str = "failed with HushQuotedByTheDriver";

fn publish(volume: VolumeId, node: InstanceId) -> Request {
    let mut message = ControllerPublishVolumeRequest::new(volume, node);
    message.secrets = [("key".into(), PUBLISH_SECRET.into())].into();
    message.volume_context = [("token".into(), VOLUME_CONTEXT.into())].into();
    let capability = message.volume_capability.as_mut().unwrap();
    capability.access_type = Some(AccessType::Mount(MountVolume {
        fs_type: "ext4".into(),
        mount_flags: vec![format!("password={MOUNT_FLAG}")],
    }));
    request(PUBLISH, encode(&message)).with(headers(&[("authorization", METADATA)]))
}

fn unpublish(volume: VolumeId, node: InstanceId) -> Request {
    let mut message = ControllerUnpublishVolumeRequest::new(volume, node);
    message.secrets = [("key".into(), UNPUBLISH_SECRET.into())].into();
    request(UNPUBLISH, encode(&message)).with(headers(&[("authorization", METADATA)]))
}

/// Also gathers every directory that a process may think is its own into the one that we search.
fn with_secret_keys(program: Program, tap: &Tap) -> Program {
    let home = program.home().to_owned();
    program
        .env("AWS_ENDPOINT_URL", tap.url())
        .env("AWS_ACCESS_KEY_ID", ACCESS_KEY_ID)
        .env("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
        .env("AWS_SESSION_TOKEN", SESSION_TOKEN)
        .env("TMPDIR", home)
        .env("RUST_LOG", "trace")
        .env("RUST_BACKTRACE", "full")
}

/// AWS's signature errors quote the request.
fn cloud_errors() -> [Fault; 4] {
    let quoting = |error| ApiError {
        message: format!("Credential={ACCESS_KEY_ID} {SECRET_KEY} token:{SESSION_TOKEN}"),
        ..error
    };
    [
        Fault::error(quoting(ApiError::auth_failure())),
        Fault::error(quoting(ApiError::client("SignatureDoesNotMatch", ""))),
        Fault::error(quoting(ApiError::internal())).on(Action::DescribeInstances),
        Fault::error(quoting(ApiError::unauthorized())).on(Action::DetachVolume),
    ]
}

#[track_caller]
fn assert_clean(place: &str, text: &str) {
    let decimal = MARK.bytes().map(|it| it.to_string()).collect::<Vec<_>>();
    let hex: String = MARK.bytes().map(|it| format!("{it:02x}")).collect();
    for form in [MARK, &decimal.join(", "), &hex] {
        assert!(!text.contains(form), "a secret is in {place}: {text}");
    }
}

fn assert_files_are_clean(directory: &Path) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.display().to_string();
        if path.is_dir() {
            assert_files_are_clean(&path);
        } else if path.is_file() {
            assert_clean(&name, &String::from_utf8_lossy(&fs::read(&path).unwrap()));
        }
    }
}

/// The secret key itself is never sent; it makes the signature.
fn assert_keys_were_used(tap: &Tap) {
    let requests = tap.requests();
    for sent in [ACCESS_KEY_ID, SESSION_TOKEN, "Signature="] {
        assert!(requests.contains(sent), "{sent} never reached the cloud");
    }
}

/// A sidecar at trace level, and everything that its driver has received.
struct Watched {
    rig: Rig,
    received: Vec<Request>,
}

impl Watched {
    /// Makes a call that the driver fails `times` times. Returns our part of the answer.
    async fn fail(&mut self, call: &Request, times: usize) -> (Code, String) {
        let failure = Reply::trailers_only(Code::Internal, DRIVER_ERROR);
        let mut caller = self.rig.caller.send(call).await;
        for _ in 0..times {
            let arrived = self.rig.driver.answer(&failure).await;
            assert_eq!(arrived.data, call.data);
            self.received.push(arrived);
        }
        let reply = caller.reply().await.unwrap();
        let reply_without_quote = format!("{reply:?}").replacen(DRIVER_ERROR, "", 1);
        assert_clean("a reply", &reply_without_quote);
        (reply.code(), reply.message().replacen(DRIVER_ERROR, "", 1))
    }

    async fn cures(&mut self) {
        let (volume, holder) = self.rig.volume_on(InstanceState::Stopped);
        assert_eq!(self.fail(&unpublish(volume, holder), 2).await.0, Code::Ok);
        let (volume, _) = self.rig.volume_on(InstanceState::Stopped);
        self.fail(&publish(volume, self.rig.ec2.launch()), 2).await;
        assert_eq!(self.rig.ec2.holders(volume), []);
    }

    /// Both calls fail, for a volume whose holder is in `state`, and we add `reason`.
    async fn refusals(&mut self, state: InstanceState, reason: &str) {
        let (volume, holder) = self.rig.volume_on(state);
        let elsewhere = self.rig.ec2.launch();
        for call in [unpublish(volume, holder), publish(volume, elsewhere)] {
            let (_, ours) = self.fail(&call, 1).await;
            assert!(ours.contains(reason), "{ours}");
        }
    }

    async fn unreadable_and_broken_calls(&mut self) {
        let call = publish(VolumeId::random(), InstanceId::random());
        let (mut cut_short, mut unknown) = (call.clone(), call.clone());
        cut_short.data = Data(call.data.0.slice(..call.data.0.len() - 1));
        unknown.uri = request(UNKNOWN, "".into()).uri;
        self.fail(&cut_short, 1).await;
        self.fail(&unknown, 1).await;

        let (mut caller, mut driver) = self.rig.pending(&call).await;
        caller.cancel();
        driver.was_reset().await;
        let (mut caller, _driver) = self.rig.pending(&call).await;
        self.rig.driver.kill().await;
        let lost = caller.reply().await.unwrap();
        for reply in [lost, self.rig.caller.call(&call).await] {
            assert_eq!(reply.code(), Code::Unavailable);
            assert_clean("a reply", &format!("{reply:?}"));
        }
    }

    fn assert_driver_got_the_secrets(&self) {
        for secret in [PUBLISH_SECRET, UNPUBLISH_SECRET, MOUNT_FLAG, VOLUME_CONTEXT] {
            let holds = |it: &Request| String::from_utf8_lossy(&it.data.0).contains(secret);
            assert!(self.received.iter().any(holds), "{secret}");
        }
        for request in &self.received {
            assert_eq!(request.headers["authorization"], METADATA);
        }
    }
}

async fn assert_sidecar_keeps_secrets(log_format: &str) {
    let ec2 = Ec2::start().await;
    let tap = Tap::start(&ec2.url()).await;
    let flags = ["--log-level", "trace", "--log-format", log_format];
    let adjust = |program| with_secret_keys(on_aws(program), &tap).args(flags);
    let mut watched = Watched {
        rig: Rig::before_the_driver(ec2.clone(), adjust).await,
        received: Vec::new(),
    };
    watched.rig.driver.start();

    watched.cures().await;
    watched
        .refusals(InstanceState::Running, "may still write")
        .await;
    for fault in cloud_errors() {
        ec2.inject(fault);
        watched.refusals(InstanceState::Stopped, "ec2:").await;
        ec2.clear_faults();
    }
    watched.unreadable_and_broken_calls().await;

    watched.assert_driver_got_the_secrets();
    assert_keys_were_used(&tap);
    let Rig {
        sidecar, program, ..
    } = &mut watched.rig;
    let metrics = sidecar.metrics().await;
    assert!(metrics.sum("csi_unstick_refusals_total", &[]) > 0.0);
    assert_clean("/metrics", &metrics.0);
    assert_clean("/readyz", &sidecar.http_get("/readyz").await.1);
    sidecar.send_sigterm();
    sidecar.wait_for_exit().await;
    let output = sidecar.output();
    for logged in ["DEBUG", "decision", "AuthFailure", "UnauthorizedOperation"] {
        assert!(output.contains(logged), "{logged} was not logged");
    }
    assert_clean("stdout or stderr", &output);
    assert_files_are_clean(program.home());
    assert_files_are_clean(sidecar.socket().parent().unwrap());
}

#[tokio::test]
async fn the_sidecar_leaks_none_with_text_logs() {
    assert_sidecar_keeps_secrets("text").await;
}

#[tokio::test]
async fn the_sidecar_leaks_none_with_json_logs() {
    assert_sidecar_keeps_secrets("json").await;
}

async fn assert_detach_keeps_secrets(format: &str) {
    let ec2 = Ec2::start().await;
    let tap = Tap::start(&ec2.url()).await;
    let program = with_secret_keys(Program::new(BINARY, &ec2), &tap);
    let detach = async |state, exit_code, saying| {
        let holder = ec2.launch();
        let volume = ec2.volume_on(holder).to_string();
        ec2.set_state(holder, state);
        let output = program.run(["detach", &volume, "-y", "-o", format]).await;
        let printed = output.stdout + &output.stderr;
        assert_eq!(output.code, Some(exit_code), "{printed}");
        assert!(printed.contains(saying), "{printed}");
        assert_clean("stdout or stderr", &printed);
    };

    detach(InstanceState::Stopped, 0, "detached").await;
    detach(InstanceState::Running, 3, "refused").await;
    for fault in cloud_errors() {
        ec2.inject(fault);
        detach(InstanceState::Stopped, 1, "ec2:").await;
        ec2.clear_faults();
    }

    assert_keys_were_used(&tap);
    assert_files_are_clean(program.home());
}

#[tokio::test]
async fn detach_leaks_none_as_text() {
    assert_detach_keeps_secrets("text").await;
}

#[tokio::test]
async fn detach_leaks_none_as_json() {
    assert_detach_keeps_secrets("json").await;
}
