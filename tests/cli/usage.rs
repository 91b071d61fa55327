//! Exit 2: one line that names the cause, before anything is done.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use testbed::ec2::InstanceState::Stopped;

use crate::scene::{Checks, Scene};

const VOLUME: &str = "vol-0123456789abcdef0";
const DETACH: &[&str] = &["detach", VOLUME, "--yes"];
const CONTROLLER: &[&str] = &["controller", "--listen=ours.sock", "--driver=theirs.sock"];

/// Runs `command` with each set of extra arguments, and expects its cause.
async fn assert_bad_usage(command: &[&str], cases: &[(&[&str], &str)]) {
    let scene = Scene::with_holder(Stopped).await;
    for (extra, cause) in cases {
        let output = scene.program.run(command.iter().chain(*extra)).await;
        assert_eq!(output.complains(2, cause).stdout, "");
    }
    assert!(scene.ec2.calls().is_empty());
    assert_eq!(scene.program.home().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn unknown_and_missing_arguments() {
    let cases: &[(&[&str], &str)] = &[
        (&["detatch"], "'detach'"),
        (&["--bogus"], "'--bogus'"),
        (&["detach"], "<NAME>"),
        (&["detach", VOLUME, "--froce"], "'--force'"),
        (&["detach", VOLUME, "extra"], "'extra'"),
        (&["detach", VOLUME, "--instance"], "--instance"),
        (&["controller", "--listen=ours.sock"], "--driver"),
        (&["controller", "--driver=theirs.sock"], "--listen"),
    ];
    assert_bad_usage(&[], cases).await;
}

#[tokio::test]
async fn values_outside_a_flags_choices() {
    let cases: &[(&[&str], &str)] = &[
        (&["-o", "xml"], "text, wide, json, yaml"),
        (&["--cloud", "fog"], "'fog'"),
        (&["--cloud", "none"], "needs a cloud"),
    ];
    assert_bad_usage(DETACH, cases).await;
    let cases: &[(&[&str], &str)] = &[
        (&["--log-level", "loud"], "--log-level"),
        (&["--log-format", "xml"], "--log-format"),
        (&["--cloud", "fog"], "--cloud"),
    ];
    assert_bad_usage(CONTROLLER, cases).await;
}

#[tokio::test]
async fn bad_socket_addresses() {
    let long = "x".repeat(200);
    let cases: &[(&[&str], &str)] = &[
        (&[""], "empty"),
        (&["tcp://127.0.0.1:1"], "only Unix sockets"),
        (&["unix://relative.sock"], "must be absolute"),
        (&[&long], "too long"),
        (&["unix:./same.sock"], "the same socket"),
    ];
    assert_bad_usage(&["controller", "--driver=same.sock", "--listen"], cases).await;
    assert_bad_usage(&["controller", "--listen=same.sock", "--driver"], cases).await;
}

#[tokio::test]
async fn bad_http_endpoints() {
    let cases: &[(&[&str], &str)] = &[
        (&["--http-endpoint=9810"], "HOST:PORT"),
        (&["--http-endpoint=http://127.0.0.1:9810"], "HOST:PORT"),
        (&["--http-endpoint=127.0.0.1:65536"], "the port"),
    ];
    assert_bad_usage(CONTROLLER, cases).await;
}

#[tokio::test]
async fn bad_durations() {
    let cases: &[(&[&str], &str)] = &[
        (&["--force-after=90"], "such as 90s"),
        (&["--force-after=0s"], "positive"),
        (&["--force-after=-5s"], "positive"),
        (&["--force-after=99999h"], "longer than a year"),
    ];
    assert_bad_usage(DETACH, cases).await;
    assert_bad_usage(CONTROLLER, cases).await;
    assert_bad_usage(DETACH, &[(&["--timeout=soon"], "--timeout")]).await;
}

#[tokio::test]
async fn bad_ids() {
    let cases: &[(&[&str], &str)] = &[
        (&[""], "'' is not a volume ID"),
        (&["vol-123"], "'vol-123' is not a volume ID"),
        (&["vol-*"], "'vol-*' is not a volume ID"),
        (&["pvc-1234"], "'pvc-1234' is not a volume ID"),
        (&["i-0123abcd"], "'i-0123abcd' is not a volume ID"),
        (&["aws://us-east-1a/"], "is not a volume ID"),
        (&[VOLUME, "--instance=node-1"], "not an instance ID"),
        (&[VOLUME, "--instance="], "not an instance ID"),
        (&[VOLUME, "--instance=i-*"], "not an instance ID"),
    ];
    assert_bad_usage(&["detach", "--yes"], cases).await;
}

#[tokio::test]
async fn control_characters_reach_no_terminal() {
    let nasty = "a\n\n\x1b[2J\r\x07\u{9b}b";
    let cases: &[(&[&str], &str)] = &[
        (&[nasty], "is not a volume ID"),
        (&[VOLUME, "--instance", nasty], "is not an instance ID"),
        (&[VOLUME, "--timeout", nasty], "positive duration"),
        (&[VOLUME, "-o", nasty], "json, yaml"),
        (&[VOLUME, &format!("--{nasty}")], "unexpected argument"),
    ];
    assert_bad_usage(&["detach"], cases).await;
}

#[tokio::test]
async fn bad_variables() {
    for (name, value, cause) in [
        ("CSI_UNSTICK_FORCE_AFTER", "soon".as_bytes(), "'soon'"),
        ("CSI_UNSTICK_DRY_RUN", b"perhaps", "'perhaps'"),
        ("CSI_UNSTICK_FORCE_AFTER", b"\xff", "UTF-8"),
    ] {
        let scene = Scene::with_holder(Stopped).await;
        let scene = scene.adjust(|program| program.env(name, OsStr::from_bytes(value)));
        scene.detach(&["--yes"]).await.complains(2, cause);
        scene.program.run(CONTROLLER).await.complains(2, cause);
        scene.assert_untouched();
    }
}

#[tokio::test]
async fn with_no_terminal_yes_is_required() {
    let scene = Scene::with_holder(Stopped).await;
    for flags in [&[][..], &["--force"]] {
        let output = scene.detach(flags).await;
        output.complains(2, "pass --yes").prints("Plan ");
    }
    scene.assert_untouched();
}

#[tokio::test]
async fn help_and_version_go_to_stdout_and_no_command_is_bad_usage() {
    let Scene { program, .. } = Scene::with_holder(Stopped).await;
    let version = program.run(["--version"]).await;
    version.exits(0).prints(env!("CARGO_PKG_VERSION"));
    let help = program.run(["--help"]).await;
    help.exits(0).prints("detach").prints("Exit codes");
    let help = program.run(["detach", "--help"]).await;
    help.exits(0).prints("--force").prints("Examples:");
    let bare = program.run([""; 0]).await;
    assert!(bare.exits(2).stderr.contains("Usage:"), "{bare:#?}");
}

#[tokio::test]
async fn bash_completes_a_command_from_our_script() {
    let program = Scene::with_holder(Stopped).await.program;
    let script = program.run(["completions", "bash"]).await.stdout;
    let ask = r#"COMP_WORDS=(csi-unstick expl) COMP_CWORD=1
        $(complete -p csi-unstick | sed 's/.*-F \([^ ]*\).*/\1/') csi-unstick expl csi-unstick
        echo "${COMPREPLY[@]}""#;
    let file = program.home().join("script");
    std::fs::write(&file, script + ask).unwrap();

    let answer = std::process::Command::new("bash").arg(file).output();

    assert_eq!(
        String::from_utf8_lossy(&answer.unwrap().stdout),
        "explain\n"
    );
}
