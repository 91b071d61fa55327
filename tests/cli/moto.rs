//! The AWS module against moto, an EC2 server that we did not write. It checks our wire format;
//! it has no stuck volumes.

use std::fs::{self, File};
use std::process::Stdio;

use testbed::driver::Unpublish;
use testbed::ec2::{REGION, VolumeId, ZONE};
use testbed::sidecar::Program;
use testbed::{Bed, Code, Tap, eventually_some, patiently, tools};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::scene::{BINARY, Checks, detach};

struct Moto {
    address: String,
    /// Between the product and moto. The test's own requests go round it.
    tap: Tap,
    /// For its driver. Its simulated cloud goes unused.
    bed: Bed,
    _server: Child,
}

impl Moto {
    async fn start() -> Option<Self> {
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut server = Command::new(tools::require("moto_server")?)
            .args(["--host", "127.0.0.1", "--port", "0"])
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
            .stdout(Stdio::null())
            .stderr(File::create(&log).unwrap())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let address = eventually_some("moto listens", || {
            let log = fs::read_to_string(&log).unwrap();
            assert_eq!(server.try_wait().unwrap(), None, "moto exited: {log}");
            between(&log, "Running on http://", "\n")
        })
        .await;
        Some(Self {
            tap: Tap::start(&format!("http://{address}")).await,
            address,
            bed: Bed::start(BINARY).await,
            _server: server,
        })
    }

    fn aim(&self, program: Program) -> Program {
        program.env("AWS_ENDPOINT_URL", self.tap.url())
    }

    fn program(&self) -> Program {
        self.aim(self.bed.program())
    }

    /// moto reads the service and the region from the signature's scope, and checks no more.
    async fn call(&self, action: &str, params: &str) -> String {
        let form = format!("Action={action}&Version=2016-11-15&{params}");
        let request = format!(
            "POST / HTTP/1.0\r\n\
             Host: {}\r\n\
             Authorization: AWS4-HMAC-SHA256 Credential=test/20250101/{REGION}/ec2/aws4_request, \
             SignedHeaders=host, Signature=0\r\n\
             Content-Type: application/x-www-form-urlencoded\r\n\
             Content-Length: {}\r\n\r\n{form}",
            self.address,
            form.len(),
        );
        let mut stream = TcpStream::connect(&self.address).await.unwrap();
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        let read = patiently("moto answers", stream.read_to_string(&mut response));
        read.await.unwrap();
        assert_eq!(response.split(' ').nth(1), Some("200"), "{response}");
        response
    }

    /// A data volume, and the running instance that holds it.
    async fn volume_in_use(&self) -> (String, String) {
        let params =
            format!("MinCount=1&MaxCount=1&ImageId=ami-12345678&Placement.AvailabilityZone={ZONE}");
        let instance = element(&self.call("RunInstances", &params).await, "instanceId");
        let params = format!("Size=1&AvailabilityZone={ZONE}");
        let volume = element(&self.call("CreateVolume", &params).await, "volumeId");
        let params = format!("VolumeId={volume}&InstanceId={instance}&Device=/dev/xvdba");
        self.call("AttachVolume", &params).await;
        assert_eq!(self.holder(&volume).await.as_ref(), Some(&instance));
        (volume, instance)
    }

    async fn stop(&self, instance: &str) {
        let params = format!("InstanceId.1={instance}");
        self.call("StopInstances", &params).await;
    }

    async fn root_volume(&self, instance: &str) -> String {
        let params = format!("InstanceId.1={instance}");
        element(&self.call("DescribeInstances", &params).await, "volumeId")
    }

    async fn holder(&self, volume: &str) -> Option<String> {
        let params = format!("VolumeId.1={volume}");
        let described = self.call("DescribeVolumes", &params).await;
        between(&described, "<instanceId>", "<")
    }

    /// The actions that the product asked for, other than reads.
    fn mutations(&self) -> Vec<String> {
        let requests = self.tap.requests();
        assert!(requests.contains("Action=DescribeVolumes"), "{requests}");
        let actions = requests.split("Action=").skip(1);
        actions
            .filter_map(|rest| rest.split('&').next())
            .filter(|action| !action.starts_with("Describe"))
            .map(str::to_owned)
            .collect()
    }
}

fn between(text: &str, start: &str, end: &str) -> Option<String> {
    Some(text.split_once(start)?.1.split_once(end)?.0.to_owned())
}

/// The text of the first XML element with this name.
fn element(xml: &str, name: &str) -> String {
    between(xml, &format!("<{name}>"), "<").unwrap_or_else(|| panic!("no {name} in {xml}"))
}

#[tokio::test]
async fn detach_refuses_what_is_unsafe_and_frees_a_volume_once_its_holder_stops() {
    let Some(moto) = Moto::start().await else {
        return;
    };
    let program = moto.program();
    let (volume, instance) = moto.volume_in_use().await;
    let root = moto.root_volume(&instance).await;
    assert_ne!(root, volume);

    let running = detach(&program, &volume, &["--yes"]).await;
    running.complains(3, &format!("{instance} is Live (running)"));
    moto.stop(&instance).await;
    let root_disk = detach(&program, &root, &["--yes", "--force"]).await;
    root_disk.complains(3, "root disk");
    let unknown = detach(&program, VolumeId::random(), &["--yes"]).await;
    unknown.complains(1, "was not found");
    assert_eq!(moto.mutations(), [""; 0]);

    for result in ["detached", "nothing_to_do"] {
        let output = detach(&program, &volume, &["--yes", "-o", "json"]).await;
        output.reports(0, result, "not_attached");
    }
    assert_eq!(moto.mutations(), ["DetachVolume"]);
    assert_eq!(moto.holder(&volume).await, None);
    assert_eq!(moto.holder(&root).await, Some(instance));
}

#[tokio::test]
async fn the_sidecar_answers_a_failed_unpublish_with_ok_only_when_that_is_a_fact() {
    let Some(moto) = Moto::start().await else {
        return;
    };
    let (terminated_volume, terminated) = moto.volume_in_use().await;
    let (volume, instance) = moto.volume_in_use().await;
    let failure = Unpublish::Fail(Code::NotFound, "no such node");
    moto.bed.driver.on_unpublish([failure]);
    let sidecar = moto.bed.sidecar_with(|program| moto.aim(program)).await;
    let client = sidecar.client();

    let refused = client.unpublish(&volume, &instance).await.unwrap_err();
    assert_eq!(refused.code(), Code::NotFound);
    assert!(refused.message().contains("Live (running)"), "{refused}");

    let params = format!("InstanceId.1={terminated}");
    moto.call("TerminateInstances", &params).await;
    let (gone, elsewhere, deleted) = tokio::join!(
        client.unpublish(&terminated_volume, &terminated),
        client.unpublish(&volume, &terminated),
        client.unpublish(VolumeId::random(), &instance),
    );
    gone.and(elsewhere).and(deleted).unwrap();
    assert_eq!(moto.mutations(), [""; 0]);

    moto.stop(&instance).await;
    for _ in 0..2 {
        client.unpublish(&volume, &instance).await.unwrap();
    }
    assert_eq!(moto.mutations(), ["DetachVolume"]);
    assert_eq!(moto.holder(&volume).await, None);
}
