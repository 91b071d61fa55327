//! What a person does with a command's output: pastes its advice, or reads it as it comes.

use std::process::Stdio;

use serde_json::Value;
use testbed::{cluster::Cluster, patiently, sidecar::Output};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::OnCall;

/// The command that a report's message ends with.
#[track_caller]
pub fn advised(report: &Value) -> &str {
    let message = report["message"].as_str().unwrap();
    let advice = message.rsplit_once("run: ");
    advice
        .unwrap_or_else(|| panic!("no command in {message:?}"))
        .1
}

/// Runs one of our own commands as it was printed, and agrees to it.
pub async fn paste(cluster: &Cluster, line: &str) -> Output {
    let arguments = line.strip_prefix("csi-unstick ").unwrap();
    cluster.run(&format!("{arguments} --yes")).await
}

pub async fn interrupt_once_it_says(cluster: &Cluster, line: &str, text: &str) {
    let person = cluster.person();
    let mut command = tokio::process::Command::from(person.command());
    command.args(line.split_whitespace()).kill_on_drop(true);
    let command = command.stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().unwrap();
    let (mut lines, mut said) = (
        BufReader::new(child.stdout.take().unwrap()).lines(),
        String::new(),
    );
    while !said.contains(text) {
        let line = patiently(text, lines.next_line()).await.unwrap();
        said += &(line.unwrap_or_else(|| panic!("no {text:?} in {said}")) + "\n");
    }
    child.kill().await.unwrap();
}
