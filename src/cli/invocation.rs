//! How we were started: by our own name, or by kubectl as its plugin `kubectl-unstick`.

use std::env;
use std::ffi::OsString;
use std::io::{ErrorKind, Write, stdout};
use std::path::Path;

use clap_complete::Shell;

use super::Failure;
use super::flags::with_usual_spellings;

const PLUGIN: &str = "kubectl-unstick";

/// kubectl's users write these before the command as often as after it.
const LEADING_FLAGS: [&str; 6] = [
    "-n",
    "--namespace",
    "--context",
    "--kubeconfig",
    "-o",
    "--output",
];
const LEADING_SWITCHES: [&str; 2] = ["-A", "--all-namespaces"];

fn is_plugin() -> bool {
    let path = env::args_os().next().unwrap_or_default();
    Path::new(&path).file_name().is_some_and(|it| it == PLUGIN)
}

/// What a person types to run us.
pub fn program() -> &'static str {
    if is_plugin() {
        "kubectl unstick"
    } else {
        "csi-unstick"
    }
}

pub fn parse<C: clap::Parser>(command: clap::Command) -> Result<C, clap::Error> {
    let arguments = command_first(env::args_os().collect());
    let command = with_usual_spellings(command).bin_name(program());
    C::from_arg_matches(&command.try_get_matches_from(arguments)?)
}

/// Moves the command in front of any leading flags, since clap takes those only after it.
fn command_first(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let mut at = 1;
    while let Some(word) = arguments.get(at).and_then(|it| it.to_str()) {
        let has_value = |flag: &&str| {
            word.strip_prefix(*flag)
                .is_some_and(|rest| rest.starts_with('=') || flag.len() == 2)
        };
        let name = word.split_once('=').map_or(word, |(name, _)| name);
        at += match word {
            _ if LEADING_FLAGS.contains(&word) => 2,
            _ if LEADING_SWITCHES.contains(&name) || LEADING_FLAGS.iter().any(has_value) => 1,
            _ => {
                arguments[1..=at].rotate_right(1);
                break;
            }
        };
    }
    arguments
}

pub fn print_completions(shell: Shell, mut command: clap::Command) -> Result<(), Failure> {
    // Into memory first, since the generator panics on a closed pipe.
    let mut script = Vec::new();
    let name = if is_plugin() { PLUGIN } else { program() };
    clap_complete::generate(shell, &mut command, name, &mut script);
    match stdout().write_all(&script) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::Failed(format!("cannot write the script: {error}")))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubectls_flags_may_come_before_the_command() {
        for (typed, parsed) in [
            ("x -n db explain pod/a", "x explain -n db pod/a"),
            (
                "x -A --context=c -ojson status",
                "x status -A --context=c -ojson",
            ),
            ("x -A=false status", "x status -A=false"),
            ("x status -n db", "x status -n db"),
            ("x --version", "x --version"),
            ("x -n", "x -n"),
            ("x", "x"),
        ] {
            let words = |it: &str| it.split(' ').map(OsString::from).collect::<Vec<_>>();
            assert_eq!(command_first(words(typed)), words(parsed));
        }
    }
}
