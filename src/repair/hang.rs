//! What a person is told of a machine that runs while its kubelet is silent: the cloud's evidence,
//! and the command that stops it.

use super::observe::Observer;
use crate::safety::{CloudFault, NodeEvidence, NodeName, Remedy, remedy_for_hang};

#[derive(Clone, Debug)]
pub struct HangAdvice {
    pub is_impaired: bool,
    health: Option<String>,
    /// What else must be true before the command is run.
    condition: Option<String>,
    command: Command,
}

#[derive(Clone, Debug)]
enum Command {
    /// The arguments of our own.
    Ours(String),
    Clouds(String),
}

impl HangAdvice {
    /// `refusal`: why the cloud would not stop the machine for us. `None` if no machine runs.
    pub fn new(
        observer: &Observer,
        (node, evidence): (&NodeName, &NodeEvidence),
        local_disks: Option<bool>,
        refusal: Option<&CloudFault>,
    ) -> Option<Self> {
        let machine = evidence.running_machine()?;
        let release = |flag| Command::Ours(format!("release node/{node} --stop{flag}"));
        let remedy = remedy_for_hang(evidence, local_disks.or(machine.local_disks), refusal);
        let (condition, command) = match remedy {
            Remedy::Release {
                has_local_disks: false,
            } => (None, release("")),
            Remedy::Release {
                has_local_disks: true,
            } => (
                Some("and you can lose its local disks".to_owned()),
                release(" --fence-local-disks"),
            ),
            Remedy::ReleaseAfterKeeping(volume) => (
                Some(format!(
                    "and {volume} is no longer set to be deleted with it"
                )),
                release(""),
            ),
            Remedy::InCloud => {
                let it = observer.cloud.stop_command(machine, refusal)?;
                (it.condition.map(str::to_owned), Command::Clouds(it.line))
            }
        };
        Some(Self {
            is_impaired: evidence.impairment().is_some(),
            health: evidence.health_summary(),
            condition,
            command,
        })
    }

    /// `our_command` makes a whole command line of our program's arguments.
    pub fn text(&self, our_command: impl FnOnce(&str) -> String) -> String {
        let health = String::from_iter(self.health.iter().map(|it| format!("{it}; ")));
        let condition = String::from_iter(self.condition.iter().map(|it| format!(" {it}")));
        let command = match &self.command {
            Command::Ours(arguments) => our_command(arguments),
            Command::Clouds(line) => line.clone(),
        };
        format!("{health}if the machine hangs{condition}, run: {command}")
    }
}
