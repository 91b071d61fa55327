//! Addresses, variables, and the settings under which the sidecar only forwards.

use std::fs::{self, File};
use std::path::Path;

use serde_json::Value;
use testbed::driver::{Publish, Unpublish};
use testbed::ec2::{InstanceId, InstanceState, VolumeId};
use testbed::sidecar::Program;
use testbed::{Bed, Code, client::CsiClient, eventually};
use tokio::process::{Child, Command};

use crate::rig::BINARY;

/// A sidecar that gets no flag but those given, and listens on `ours.sock` in its home.
struct Bare {
    program: Program,
    _child: Child,
}

impl Bare {
    async fn start(program: Program, flags: &[&str]) -> Self {
        let child = Command::from(program.command())
            .arg("controller")
            .args(flags)
            .stderr(File::create(program.home().join("log")).unwrap())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let socket = program.home().join("ours.sock");
        let listens = || std::os::unix::net::UnixStream::connect(&socket).is_ok();
        eventually("the sidecar listens", listens).await;
        Self {
            program,
            _child: child,
        }
    }

    fn client(&self) -> CsiClient {
        CsiClient::new(&self.program.home().join("ours.sock"))
    }

    fn log(&self) -> String {
        fs::read_to_string(self.program.home().join("log")).unwrap()
    }
}

/// A volume on a stopped machine, and a driver that can do nothing about it.
async fn stuck() -> (Bed, VolumeId, InstanceId) {
    let bed = Bed::start(BINARY).await;
    let holder = bed.ec2.launch();
    let volume = bed.ec2.volume_on(holder);
    bed.ec2.set_state(holder, InstanceState::Stopped);
    let (driver, code) = (&bed.driver, Code::Internal);
    driver.on_unpublish([Unpublish::Fail(code, "stuck")]);
    driver.on_publish([Publish::Fail(code, "stuck")]);
    (bed, volume, holder)
}

async fn assert_only_forwards(bed: &Bed, client: CsiClient, volume: VolumeId, holder: InstanceId) {
    for error in [
        client.unpublish(volume, holder).await.unwrap_err(),
        client.publish(volume, bed.ec2.launch()).await.unwrap_err(),
    ] {
        assert_eq!((error.code(), error.message()), (Code::Internal, "stuck"));
    }
    assert!(bed.ec2.sidecar_calls().is_empty());
}

#[tokio::test]
async fn every_form_of_address_works_on_both_sides() {
    let bed = Bed::start(BINARY).await;
    for scheme in ["", "unix:", "unix://"] {
        let program = bed.program();
        let address = |path: &Path| format!("{scheme}{}", path.display());
        let listen = address(&program.home().join("ours.sock"));
        let driver = address(bed.driver.socket());
        let sidecar = Bare::start(program, &["--listen", &listen, "--driver", &driver]).await;
        let (volume, node) = (bed.ec2.create_volume(), bed.ec2.launch());
        sidecar.client().publish(volume, node).await.unwrap();
        assert_eq!(bed.ec2.holders(volume), [node]);
        let log = sidecar.log();
        assert!(log.contains("INFO started"), "text is the default: {log}");
        assert!(!log.contains("serving health"), "off unless given: {log}");
    }
}

#[tokio::test]
async fn variables_stand_in_for_every_flag() {
    let (bed, volume, holder) = stuck().await;
    bed.driver.set_name("unknown.example.com");
    let program = (bed.program())
        .env("CSI_UNSTICK_LISTEN", "ours.sock")
        .env("CSI_UNSTICK_DRIVER", bed.driver.socket())
        .env("CSI_UNSTICK_CLOUD", "aws")
        .env("CSI_UNSTICK_DRY_RUN", "true")
        .env("CSI_UNSTICK_HTTP_ENDPOINT", "127.0.0.1:0")
        .env("CSI_UNSTICK_LOG_LEVEL", "debug")
        .env("CSI_UNSTICK_LOG_FORMAT", "json");
    let sidecar = Bare::start(program, &[]).await;

    let error = sidecar.client().unpublish(volume, holder).await;

    assert!(error.unwrap_err().message().contains("dry run"));
    assert_eq!(bed.ec2.sidecar_mutations(), []);
    let log = sidecar.log();
    let parse = |line| serde_json::from_str(line).unwrap();
    let lines: Vec<Value> = log.lines().map(parse).collect();
    assert!(lines.iter().any(|line| line["level"] == "DEBUG"), "{log}");
    assert!(log.contains("serving health and metrics"), "{log}");
}

#[tokio::test]
async fn a_flag_beats_its_variable() {
    let (bed, volume, holder) = stuck().await;
    let program = (bed.program())
        .env("CSI_UNSTICK_LISTEN", "other.sock")
        .env("CSI_UNSTICK_DRIVER", bed.driver.socket())
        .env("CSI_UNSTICK_CLOUD", "none")
        .env("CSI_UNSTICK_DRY_RUN", "false");
    let sidecar = Bare::start(program, &["--listen=unix:ours.sock", "--cloud=aws"]).await;
    sidecar.client().unpublish(volume, holder).await.unwrap();
    assert_eq!(bed.ec2.holders(volume), []);
}

#[tokio::test]
async fn with_cloud_none_it_only_forwards() {
    let (bed, volume, holder) = stuck().await;
    let sidecar = bed.sidecar_with(|it| it.args(["--cloud", "none"])).await;
    assert_only_forwards(&bed, sidecar.client(), volume, holder).await;
}

#[tokio::test]
async fn for_an_unknown_driver_it_only_forwards_and_says_so_once() {
    let (bed, volume, holder) = stuck().await;
    bed.driver.set_name("unknown.example.com");
    let sidecar = bed.sidecar().await;
    assert_only_forwards(&bed, sidecar.client(), volume, holder).await;
    let output = sidecar.output();
    assert_eq!(output.matches("only forwarded").count(), 1);
    assert!(output.contains("unknown.example.com"));
}
