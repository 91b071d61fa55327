//! `csi-unstick explain`: one volume's story, from the pod down to the disk.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Failure;
use super::diagnosis::{DiagnosisFlags, VolumeReport, warnings};
use super::person::Tone;
use super::subject::{NamespaceFlag, Subject, no_such_volume, subject, volume_of};
use super::table::aligned;
use crate::cluster::PodScope;
use crate::diagnose::{Diagnoser, Diagnosis, Row, RowKind, VolumeInfo, VolumeKey, chain};
use crate::repair::Decision;
use crate::safety::{ClaimName, printable};

const EXAMPLES: &str = "\
Examples:
  csi-unstick explain pod/postgres-0 -n db
  kubectl unstick explain node/worker-3
  csi-unstick explain vol-0123456789abcdef0 -o json";

/// A VolumeAttachment's name has 68 characters; this many still tell it from the rest.
const SHORT_NAME: usize = 16;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// pod/NAME, pvc/NAME, pv/NAME, node/NAME, or a volume's ID
    #[arg(value_parser = subject)]
    subject: Subject,

    #[command(flatten)]
    flags: DiagnosisFlags,

    #[command(flatten)]
    namespace: NamespaceFlag,
}

/// Fields may be added, but never renamed or removed.
#[derive(Serialize)]
struct Report {
    volumes: Vec<Explained>,
    /// Claims that are missing or not bound, and the like.
    notes: Vec<String>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Explained {
    #[serde(flatten)]
    volume: VolumeReport,
    chain: Vec<Row>,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let (flags, mut notes) = (&args.flags, Vec::new());
    let (access, mut diagnoser) = flags.open().await?;
    let namespace = args.namespace.resolve(&access);
    let keys = find(&mut diagnoser, &args.subject, namespace, &mut notes).await?;

    let claims = (diagnoser.infos(&keys).into_iter()).filter_map(|it| it.volume?.claim.clone());
    diagnoser
        .read_pods(claims.map(|it| PodScope::In(it.namespace)).collect())
        .await?;
    let mut infos = diagnoser.infos(&keys);
    diagnoser.read_disks(&mut infos, |_| true).await;
    let diagnoses = diagnoser
        .diagnose(&mut infos, flags.stuck_after, &flags.invocation())
        .await;

    let explain = |(info, diagnoses): (&VolumeInfo, &Vec<Diagnosis>)| Explained {
        volume: VolumeReport::new(info, diagnoses),
        chain: chain(
            info,
            &Vec::from_iter(diagnoses.iter().map(|it| &it.finding)),
            diagnoser.now(),
        ),
    };
    let volumes = infos.iter().zip(&diagnoses).map(explain).collect();
    let report = Report {
        volumes,
        notes,
        warnings: warnings(&diagnoser),
    };
    if flags.output.is_json() {
        return flags.output.json(&report);
    }
    // A node's sound volumes get a line each, so that its stuck ones stay on the screen.
    let is_brief = matches!(args.subject, Subject::Node(_));
    let (mut screens, mut lines) = (Vec::new(), report.notes.clone());
    for (volume, diagnoses) in report.volumes.iter().zip(&diagnoses) {
        match &volume.volume.persistent_volume {
            Some(name) if is_brief && diagnoses.is_empty() => {
                lines.push(format!("pv/{name} is not stuck."))
            }
            _ => screens.push(screen(&volume.chain, diagnoses)),
        }
    }
    screens.extend((!lines.is_empty()).then(|| lines.join("\n")));
    flags.output.say(screens.join("\n\n"));
    Ok(())
}

async fn find(
    diagnoser: &mut Diagnoser,
    subject: &Subject,
    namespace: String,
    notes: &mut Vec<String>,
) -> Result<BTreeSet<VolumeKey>, Failure> {
    let unbound =
        |claim| format!("The claim {claim} is not bound to a volume yet: see its Events.");
    let mut keys = diagnoser.keys();
    match subject {
        Subject::Volume(name) => {
            keys.retain(|it| *it == VolumeKey::Volume(name.clone()));
            keys.first().ok_or_else(|| no_such_volume(name))?;
        }
        Subject::Claim(name) => {
            let claim = ClaimName {
                namespace,
                name: name.clone(),
            };
            keys = BTreeSet::from_iter(
                volume_of(&diagnoser.listing, &claim)
                    .await?
                    .map(VolumeKey::Volume),
            );
            notes.extend(keys.is_empty().then(|| unbound(claim)));
        }
        Subject::Pod(name) => {
            let scope = PodScope::In(namespace.clone());
            let pods = diagnoser.read_pods([scope].into()).await?;
            let Some(pod) = pods.iter().map(|it| &it.pod).find(|it| it.name == *name) else {
                let missing = format!("there is no pod {namespace}/{name}; see --namespace");
                return Err(Failure::Failed(missing));
            };
            keys.clear();
            notes.extend((pod.claims.is_empty()).then(|| format!("The pod {pod} uses no claim.")));
            for claim in pod.claim_names() {
                let shown = printable(&claim.to_string());
                match diagnoser.listing.bound_volume(&claim).await? {
                    Some(Some(volume)) => drop(keys.insert(VolumeKey::Volume(volume))),
                    Some(None) => notes.push(unbound(claim)),
                    None => notes.push(format!("The claim {shown} does not exist.")),
                }
            }
        }
        Subject::Node(name) => {
            diagnoser
                .read_pods([PodScope::On(name.clone())].into())
                .await?;
            keys.retain(|it| diagnoser.info(it).nodes.contains_key(name));
            if keys.is_empty() && !diagnoser.snapshot.nodes.contains_key(name) {
                return Err(Failure::Failed(format!(
                    "there is no node {name}, and no volume is attached to one"
                )));
            }
            notes.extend(
                keys.is_empty()
                    .then(|| format!("The node {name} has no volumes.")),
            );
        }
        Subject::Handle(handle) => {
            keys.retain(|it| diagnoser.is_named(&diagnoser.info(it), handle));
            keys.first().ok_or_else(|| {
                Failure::Failed(format!(
                    "no PersistentVolume has the ID '{}'; for an object, write pod/NAME, pvc/NAME, pv/NAME or node/NAME",
                    printable(handle)
                ))
            })?;
        }
    }
    Ok(keys)
}

fn screen(chain: &[Row], diagnoses: &[Diagnosis]) -> String {
    let cells = |row: &Row| {
        let (kind, name) = match row.kind {
            RowKind::PersistentVolumeClaim => ("PVC".to_owned(), row.name.clone()),
            RowKind::PersistentVolume => ("PV".to_owned(), row.name.clone()),
            RowKind::VolumeAttachment if row.name.len() > 2 * SHORT_NAME => (
                "VolumeAttachment".to_owned(),
                format!("{:.SHORT_NAME$}...", row.name),
            ),
            kind => (format!("{kind:?}"), row.name.clone()),
        };
        [
            format!("{} {kind}", if row.disagrees { '!' } else { ' ' }),
            name,
            row.state.clone(),
        ]
    };
    let table = aligned(&Vec::from_iter(chain.iter().map(cells)));
    let painted = |(line, row): (String, &Row)| match row.disagrees {
        true => Tone::Bad.paint(line),
        false => line,
    };
    let mut lines: Vec<_> = table.into_iter().zip(chain).map(painted).collect();
    let labelled = |label: &str, text: &str| Tone::Heading.paint(format!("{label:9}")) + text;
    for it in diagnoses {
        let node = (it.finding.node.as_ref()).map_or_else(String::new, |it| format!("{it}: "));
        let label = if it.finding.is_note { "Note" } else { "Why" };
        lines.push(String::new());
        lines.push(labelled(label, &format!("{node}{}", it.finding.problem)));
        if let Some(Decision { phase, reason, .. }) = &it.decision {
            lines.push(labelled("Verdict", &format!("{}: {reason}", phase.code())));
        }
        lines.push(labelled("Next", &it.next));
    }
    if diagnoses.iter().all(|it| it.finding.is_note) {
        lines.extend([String::new(), Tone::Good.paint("The volume is not stuck.")]);
    }
    lines.join("\n")
}
