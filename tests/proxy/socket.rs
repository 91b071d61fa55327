//! Taking our socket at the start, and giving it up at the end.

use std::fs;
use std::path::Path;

use testbed::{Code, eventually};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use crate::rig::{Rig, every_kind_of_call};
use crate::wire::{Caller, Reply, frame};

/// Starts a second sidecar on `listen`, which must fail for this cause.
async fn assert_cannot_listen(rig: &Rig, listen: &Path, cause: &str) {
    let (listen, driver) = (listen.display(), rig.driver.socket().display());
    let flags = [format!("--listen={listen}"), format!("--driver={driver}")];
    let output = (rig.program)
        .run(["controller".to_owned()].iter().chain(&flags))
        .await;
    assert_eq!(output.code, Some(1), "{output:?}");
    assert_eq!(output.stderr.lines().count(), 1, "{output:?}");
    let expected = format!("error: cannot listen on {listen}: {cause}");
    assert!(output.stderr.starts_with(&expected), "{output:?}");
}

#[tokio::test]
async fn a_socket_left_by_a_killed_sidecar_is_replaced() {
    let mut rig = Rig::start().await;
    rig.sidecar.kill();
    assert!(rig.sidecar.socket().exists());
    rig.sidecar.restart().await;
    rig.caller = Caller::connect(&rig.sidecar.socket()).await;
    rig.assert_still_forwards().await;
}

#[tokio::test]
async fn a_socket_in_use_is_refused_and_its_owner_keeps_it() {
    let mut rig = Rig::start().await;
    assert_cannot_listen(&rig, &rig.sidecar.socket(), "the socket is in use").await;
    rig.caller = Caller::connect(&rig.sidecar.socket()).await;
    rig.assert_still_forwards().await;
}

#[tokio::test]
async fn anything_but_a_socket_is_refused_and_left_as_it_was() {
    let rig = Rig::start().await;
    let [file, directory, link] = ["file", "dir", "link"].map(|it| rig.program.home().join(it));
    fs::write(&file, "precious").unwrap();
    fs::create_dir(&directory).unwrap();
    std::os::unix::fs::symlink(&file, &link).unwrap();
    for path in [&file, &directory, &link] {
        assert_cannot_listen(&rig, path, "it exists and is not a socket").await;
    }
    assert_eq!(fs::read_to_string(link).unwrap(), "precious");
    assert!(directory.is_dir());
}

#[tokio::test]
async fn a_missing_directory_is_named() {
    let rig = Rig::start().await;
    let path = rig.program.home().join("missing/unstick.sock");
    assert_cannot_listen(&rig, &path, "No such file or directory").await;
}

#[tokio::test]
async fn sigterm_gives_up_the_socket_and_lets_calls_in_flight_finish() {
    let mut rig = Rig::start().await;
    let mut calls = vec![rig.stream().await];
    for call in every_kind_of_call() {
        calls.push(rig.pending(&call).await);
    }

    rig.sidecar.send_sigterm();
    eventually("the socket is gone", || !rig.sidecar.socket().exists()).await;

    for (mut caller, mut driver) in calls {
        assert_eq!(rig.sidecar.exit_status(), None);
        driver.reply(&Reply::ok(frame("finished")));
        assert_eq!(caller.reply().await.unwrap(), Reply::ok(frame("finished")));
    }
    assert_eq!(rig.sidecar.wait_for_exit().await.code(), Some(0));
    assert!(!rig.sidecar.output().contains("still in flight"));
}

#[tokio::test]
async fn idle_connections_do_not_hold_up_the_exit() {
    let mut rig = Rig::start().await;
    let _silent = UnixStream::connect(rig.sidecar.socket()).await.unwrap();
    rig.assert_still_forwards().await;
    rig.sidecar.send_sigterm();
    assert_eq!(rig.sidecar.wait_for_exit().await.code(), Some(0));
    assert!(!rig.sidecar.output().contains("still in flight"));
}

#[tokio::test]
async fn a_call_that_never_ends_does_not_prevent_the_exit() {
    let mut rig = Rig::start().await;
    let (mut caller, _driver) = rig.stream().await;
    rig.sidecar.send_sigterm();
    assert_eq!(rig.sidecar.wait_for_exit().await.code(), Some(0));
    assert!(rig.sidecar.output().contains("still in flight"));
    let ending = caller.reply().await.map(|reply| reply.code());
    assert!(
        matches!(ending, Err(_) | Ok(Code::Unavailable)),
        "{ending:?}"
    );
}

#[tokio::test]
async fn leaving_does_not_remove_a_successors_socket() {
    let mut rig = Rig::start().await;
    rig.assert_still_forwards().await;
    fs::remove_file(rig.sidecar.socket()).unwrap();
    let _successor = tokio::net::UnixListener::bind(rig.sidecar.socket()).unwrap();
    rig.sidecar.send_sigterm();
    assert_eq!(rig.sidecar.wait_for_exit().await.code(), Some(0));
    UnixStream::connect(rig.sidecar.socket()).await.unwrap();
}

#[tokio::test]
async fn a_client_that_does_not_speak_http2_disturbs_nobody() {
    let mut rig = Rig::start().await;
    let mut confused = UnixStream::connect(rig.sidecar.socket()).await.unwrap();
    let http1 = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n";
    confused.write_all(http1).await.unwrap();
    let mut nowhere = tokio::io::sink();
    let hung_up = tokio::io::copy(&mut confused, &mut nowhere);
    // An orderly close and a reset are both a hang-up.
    let _ = testbed::patiently("the sidecar hangs up", hung_up).await;
    rig.assert_still_forwards().await;
}
