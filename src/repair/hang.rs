//! What a person is told of a machine that runs while its kubelet is silent: the cloud's evidence,
//! and the command that stops it.

use super::observe::Observer;
use crate::safety::{CloudFault, MachineHealth, NodeEvidence, NodeName, Remedy, remedy_for_hang};

#[derive(Clone, Debug)]
pub struct HangAdvice {
    /// `None` if the platform's checks were not read.
    pub is_impaired: Option<bool>,
    health: Option<String>,
    /// What else must be true before the command is run.
    conditions: Vec<String>,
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
        let wipes = |may: bool| may.then(|| "you can lose any local disks that it has".to_owned());
        let (conditions, command) = match remedy {
            Remedy::Release { has_local_disks } => {
                let flag = has_local_disks.then_some(" --fence-local-disks");
                let command = release(flag.unwrap_or_default());
                (Vec::from_iter(wipes(has_local_disks)), command)
            }
            Remedy::ReleaseAfterKeeping(volume) => {
                let is_kept = format!("{volume} is no longer set to be deleted with it");
                (vec![is_kept], release(""))
            }
            Remedy::InCloud {
                may_have_local_disks,
            } => {
                let it = observer.cloud.stop_command(machine, refusal)?;
                let own = it.condition.map(str::to_owned).into_iter();
                let conditions = own.chain(wipes(may_have_local_disks)).collect();
                (conditions, Command::Clouds(it.line))
            }
        };
        let is_read = !matches!(evidence.health, None | Some(MachineHealth::Unread(_)));
        Some(Self {
            is_impaired: is_read.then(|| evidence.impairment().is_some()),
            health: evidence.health_summary(),
            conditions,
            command,
        })
    }

    /// `our_command` makes a whole command line of our program's arguments.
    pub fn text(&self, our_command: impl FnOnce(&str) -> String) -> String {
        let health = String::from_iter(self.health.iter().map(|it| format!("{it}; ")));
        let conditions = match self.conditions.as_slice() {
            [] => String::new(),
            [only] => format!(" and {only}"),
            several => String::from_iter(several.iter().map(|it| format!(", and if {it}"))),
        };
        let command = match &self.command {
            Command::Ours(arguments) => our_command(arguments),
            Command::Clouds(line) => line.clone(),
        };
        format!("{health}if the machine hangs{conditions}, run: {command}")
    }
}
