//! Clients that we did not write, and whose `:authority` h2 alone would refuse.

use testbed::{in_repository, patiently, tools};
use tokio::process::Command;

use crate::rig::Rig;
use crate::wire::{PLUGIN_INFO, Reply, Request, UNKNOWN, frame, request};

/// A GetPluginInfoResponse.
const ANSWER: &str = "\x0a\x04name";

/// Answers `calls` calls of the client. Gives what it printed, and the authority that each call had.
async fn serve(rig: &mut Rig, client: &mut Command, calls: usize) -> (String, Vec<String>) {
    let answer = async {
        let mut authorities = Vec::new();
        for _ in 0..calls {
            let Request { uri, .. } = rig.driver.answer(&Reply::ok(frame(ANSWER))).await;
            assert_eq!(uri.path(), PLUGIN_INFO);
            authorities.push(uri.authority().unwrap().to_string());
        }
        authorities
    };
    let run = async {
        let output = patiently("the client ends", client.kill_on_drop(true).output()).await;
        let output = output.unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    tokio::join!(run, answer)
}

#[tokio::test]
async fn grpcio_with_its_default_options_is_served_call_after_call() {
    let Some(python) = tools::require("python-with-grpcio") else {
        return;
    };
    let mut rig = Rig::start().await;
    let mut client = Command::new(python);
    client.arg(in_repository("tests/proxy/grpcio_client.py"));
    client.arg(rig.sidecar.socket()).arg("3");

    let (printed, authorities) = serve(&mut rig, &mut client, 3).await;

    assert_eq!(printed, format!("{ANSWER}\n").repeat(3));
    // It percent-encodes the path, and from the second call on only refers to it.
    assert!(
        authorities.iter().all(|it| it.contains("-2F")),
        "{authorities:?}"
    );
}

#[tokio::test]
async fn grpcurl_is_served_whatever_its_authority() {
    let Some(grpcurl) = tools::require("grpcurl") else {
        return;
    };
    let mut rig = Rig::start().await;
    for (sent, forwarded) in [
        ("localhost", "localhost"),
        (
            "/var/lib/kubelet/plugins/x/csi.sock",
            "-var-lib-kubelet-plugins-x-csi.sock",
        ),
        ("%2Fcsi%2Fcsi.sock", "-2Fcsi-2Fcsi.sock"),
    ] {
        let mut client = Command::new(&grpcurl);
        client.args([
            "-plaintext",
            "-authority",
            sent,
            "-proto",
            "csi.proto",
            "-import-path",
        ]);
        client.arg(in_repository("tests/testbed/proto"));
        client.arg(format!("unix://{}", rig.sidecar.socket().display()));
        client.arg(&PLUGIN_INFO[1..]);

        let (printed, authorities) = serve(&mut rig, &mut client, 1).await;

        assert!(printed.contains(r#""name": "name""#), "{printed}");
        assert_eq!(authorities, [forwarded]);
    }
}

#[tokio::test]
async fn a_call_with_no_authority_is_served() {
    let mut rig = Rig::start().await;
    let (usual, reply) = (request(UNKNOWN, frame("ping")), Reply::ok(frame("pong")));
    let bare = Request {
        uri: UNKNOWN.parse().unwrap(),
        ..usual.clone()
    };
    assert_eq!(rig.exchange(&bare, &reply).await, (usual, reply));
}
