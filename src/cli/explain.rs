//! `csi-unstick explain`: one volume's story, from the pod down to the disk.

use serde::Serialize;

use super::Failure;
use super::diagnosis::{DiagnosisFlags, Overview, VolumeReport, read_pods};
use super::lookup::{NameLookup, Target};
use super::person::{Tone, warn};
use super::subject::{Subject, SubjectArgs};
use super::table::aligned;
use crate::cluster::{Listing, PodScope};
use crate::diagnose::{
    Clouds, ControllerState, Diagnoser, Diagnosis, Inventory, Row, RowKind, VolumeInfo, VolumeKey,
    chain,
};
use crate::repair::{Decision, Phase};
use crate::safety::{NodeName, printable};

const EXAMPLES: &str = "\
Examples:
  csi-unstick explain db/postgres-0
  csi-unstick explain sts/postgres -n db
  kubectl unstick explain node/worker-3
  csi-unstick explain vol-0123456789abcdef0 -o json";

/// A longer name, such as a VolumeAttachment's, gets a line of its own.
const LONGEST_NAME: usize = 44;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    subject: SubjectArgs,

    #[command(flatten)]
    flags: DiagnosisFlags,
}

/// Fields may be added, but never renamed or removed.
#[derive(Serialize)]
struct Report {
    volumes: Vec<Explained>,
    /// Claims that are missing or not bound, and the like.
    notes: Vec<String>,
    #[serde(flatten)]
    overview: Overview,
}

#[derive(Serialize)]
struct Explained {
    #[serde(flatten)]
    volume: VolumeReport,
    chain: Vec<Row>,
}

/// What a name leads to.
#[derive(Default)]
struct Selection {
    keys: Vec<VolumeKey>,
    node: Option<NodeName>,
    notes: Vec<String>,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let (flags, subject) = (&args.flags, args.subject.subject()?);
    let (access, clouds) = (flags.kube.connect().await?, Clouds::new(&flags.cloud));
    let listing = Listing::take(&access, &clouds.runtime, &flags.kube.lease_namespace).await?;
    let inventory = Inventory::new(listing.snapshot(), listing.read_at());
    let snapshot = inventory.snapshot.clone();
    let mut diagnoser = flags.diagnoser(&listing, inventory, &clouds).await?;
    let lookup = NameLookup {
        listing: &listing,
        snapshot: &snapshot,
        clouds: &clouds,
        namespace: args.subject.namespace(),
    };
    let Selection { keys, node, notes } = select(&subject, &lookup, &mut diagnoser).await?;
    read_pods(&listing, &mut diagnoser.inventory, &keys).await?;
    let diagnosed = diagnoser.all(&keys).await;

    let explain = |(info, diagnoses): &(VolumeInfo, Vec<Diagnosis>)| Explained {
        volume: VolumeReport::new(info, diagnoses),
        chain: chain(
            info,
            &Vec::from_iter(diagnoses.iter().map(|it| &it.finding)),
            listing.read_at(),
        ),
    };
    let is_unplaced = diagnosed
        .iter()
        .flat_map(|it| &it.0.pods)
        .any(|it| it.node.is_none());
    let concerns = |name: &NodeName| {
        node.as_ref() == Some(name)
            || is_unplaced
            || diagnosed.iter().any(|it| it.0.nodes.contains_key(name))
    };
    let report = Report {
        volumes: diagnosed.iter().map(explain).collect(),
        overview: Overview::new(flags, &diagnoser, &keys, concerns),
        notes,
    };
    report.overview.warnings.iter().for_each(warn);
    if flags.output.is_data() {
        return flags.output.json(&report);
    }
    let (overview, mut lines) = (&report.overview, report.notes.clone());
    let mut screens = vec![overview.who_acts().join("\n")];
    for (Explained { volume, chain }, (_, diagnoses)) in report.volumes.iter().zip(&diagnosed) {
        let verdict = |name: &str| {
            overview.all_clear(
                &format!("{name} is not stuck"),
                &format!("{name} does not seem stuck"),
            )
        };
        match &volume.persistent_volume {
            // A node's sound volumes get a line each, so that its stuck ones stay on the screen.
            Some(name) if node.is_some() && diagnoses.is_empty() => {
                lines.push(verdict(&format!("pv/{name}")))
            }
            _ => {
                screens.push(screen(chain, diagnoses));
                screens.extend((!volume.is_stuck()).then(|| verdict("The volume")));
            }
        }
    }
    screens.extend((!lines.is_empty()).then(|| lines.join("\n")));
    let text = [screens.join("\n\n")]
        .into_iter()
        .chain(overview.node_lines());
    flags.output.say(Vec::from_iter(text).join("\n"));
    Ok(())
}

async fn select(
    subject: &Subject,
    lookup: &NameLookup<'_>,
    diagnoser: &mut Diagnoser,
) -> Result<Selection, Failure> {
    let all = Vec::from_iter(diagnoser.inventory.keys());
    let mut selection = Selection::default();
    let Selection { keys, node, notes } = &mut selection;
    keys.extend(
        subject
            .id()
            .into_iter()
            .flat_map(|it| diagnoser.volumes_with_id(it)),
    );
    if !keys.is_empty() {
        return Ok(selection);
    }
    let Some(target) = lookup.find(subject).await? else {
        if let Some(id) = subject.id() {
            *keys = diagnoser.volumes_held_by(id).await;
        }
        return match keys.is_empty() {
            true => Err(lookup.missing(subject).await),
            false => Ok(selection),
        };
    };
    let mut claims = target.claims();
    match &target {
        Target::Volume(key) => keys.push(key.clone()),
        Target::Node(name) => {
            let pods = lookup.listing.pods(&PodScope::On(name.clone())).await?;
            let used = Target::Pods(String::new(), pods).claims();
            let is_there = |key: &&VolumeKey| {
                let info = diagnoser.inventory.info(key, &diagnoser.clients);
                let claim = info.volume.as_ref().and_then(|it| it.claim.as_ref());
                info.nodes.contains_key(name) || claim.is_some_and(|it| used.contains(it))
            };
            keys.extend(all.iter().filter(is_there).cloned());
            notes.extend((keys.is_empty()).then(|| format!("The node {name} has no volumes.")));
            *node = Some(name.clone());
        }
        _ => notes.extend((claims.is_empty()).then(|| format!("{target} uses no claim."))),
    }
    while let Some(claim) = claims.pop_first() {
        let shown = printable(&claim.to_string());
        match lookup.listing.bound_volume(&claim).await? {
            Some(Some(volume)) => keys.push(VolumeKey::Volume(volume)),
            Some(None) => notes.push(format!(
                "The claim {shown} is not bound to a volume yet: see its Events."
            )),
            None => notes.push(format!("The claim {shown} does not exist.")),
        }
    }
    Ok(selection)
}

fn screen(chain: &[Row], diagnoses: &[Diagnosis]) -> String {
    let (mut rows, mut are_marked) = (Vec::new(), Vec::new());
    for row in chain {
        let kind = match row.kind {
            RowKind::PersistentVolumeClaim => "PVC".to_owned(),
            RowKind::PersistentVolume => "PV".to_owned(),
            kind => format!("{kind:?}"),
        };
        let mut cells = vec![
            format!("{} {kind}", if row.disagrees { '!' } else { ' ' }),
            row.name.clone(),
        ];
        if row.name.len() > LONGEST_NAME {
            rows.push(std::mem::replace(&mut cells, vec![String::new(); 2]));
        }
        cells.push(row.state.clone());
        rows.push(cells);
        are_marked.resize(rows.len(), row.disagrees);
    }
    let painted = |(line, is_marked)| {
        if is_marked {
            Tone::Bad.paint(line)
        } else {
            line
        }
    };
    let mut lines = Vec::from_iter(aligned(&rows).into_iter().zip(are_marked).map(painted));
    let labelled = |label: &str, text: &str| Tone::Heading.paint(format!("{label:9}")) + text;
    for it in diagnoses {
        let node = (it.finding.node.as_ref()).map_or_else(String::new, |it| format!("{it}: "));
        let label = if it.finding.is_note { "Note" } else { "Why" };
        lines.push(String::new());
        lines.push(labelled(label, &format!("{node}{}", it.finding.problem)));
        if let Some(Decision { phase, reason, .. }) = &it.decision {
            let verdict = match (phase, &it.controller) {
                (Phase::Refused | Phase::Done, _) | (_, ControllerState::Running) => {
                    phase.code().to_owned()
                }
                _ => format!("a controller would {}", phase.code()),
            };
            lines.push(labelled("Verdict", &format!("{verdict}: {reason}")));
        }
        lines.push(labelled("Next", &it.next));
    }
    lines.join("\n")
}
