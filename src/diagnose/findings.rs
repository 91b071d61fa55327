//! Where the accounts of a volume disagree. Pure: it only looks at a dossier.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::dossier::{Bond, Dossier};
use super::problem::{Finding, Problem};
use crate::cluster::{AttachmentStage, PodSheet, Requirement};
use crate::safety::{Lookup, NodeName, Now, PodStage, printable};

/// The likeliest cause first. `patience`: how long a step that reports no error may take.
pub fn findings(dossier: &Dossier, patience: Duration, now: Now) -> Vec<Finding> {
    let mut search = Search {
        dossier,
        patience,
        now,
        found: Vec::new(),
    };
    dossier.bonds.iter().for_each(|it| search.attachment(it));
    dossier.pods.iter().for_each(|it| search.pod(it));
    search.notes();
    let mut found = search.found;
    found.sort();
    let mut seen = BTreeSet::new();
    found.retain(|it| seen.insert((it.problem.code(), it.node.clone())));
    found
}

struct Search<'a> {
    dossier: &'a Dossier,
    patience: Duration,
    now: Now,
    found: Vec<Finding>,
}

impl Search<'_> {
    fn add(&mut self, problem: Problem, node: Option<&NodeName>, since: Option<Timestamp>) {
        self.found.push(Finding {
            is_note: false,
            problem,
            node: node.cloned(),
            since,
        });
    }

    /// A new node may yet register its driver, and an autoscaler may yet add one in the right zone.
    fn add_if_lasting(
        &mut self,
        problem: Problem,
        node: Option<&NodeName>,
        since: Option<Timestamp>,
    ) {
        self.found.push(Finding {
            is_note: !self.has_lasted(since),
            problem,
            node: node.cloned(),
            since,
        });
    }

    fn has_lasted(&self, since: Option<Timestamp>) -> bool {
        since.is_none_or(|it| self.now.age_of(it) >= self.patience)
    }

    fn attachment(&mut self, bond: &Bond) {
        let (dossier, sheet) = (self.dossier, &bond.sheet);
        let (node, is_down) = (&sheet.node, dossier.is_down(&sheet.node, self.now));
        let is_late = sheet.error.is_some() || self.has_lasted(sheet.since);
        let error = sheet
            .error
            .as_ref()
            .map_or_else(String::new, |it| format!(": {}", printable(it)));
        let state = dossier.places.get(node).and_then(|it| it.node.as_ref());
        match sheet.stage {
            AttachmentStage::Detaching if is_late => {
                self.add(Problem::DetachStuck(error), Some(node), sheet.since)
            }
            AttachmentStage::Detaching => {}
            _ if is_down => {
                let how = if state.is_some() { "down" } else { "deleted" };
                self.add(
                    Problem::NodeDown(how),
                    Some(node),
                    state.and_then(|it| it.heartbeat),
                );
            }
            _ if dossier.disk == Some(Lookup::NotFound) => {
                self.add(Problem::VolumeMissing, Some(node), None)
            }
            AttachmentStage::Attached => self.established(bond),
            AttachmentStage::Attaching if is_late => {
                self.obstacles(node, sheet.since);
                let target = dossier.instance_of(node);
                let other = dossier.holders().find(|it| Some(*it) != target);
                let problem = match other.filter(|_| dossier.is_single_node() && target.is_some()) {
                    Some(holder) => Problem::HeldElsewhere(holder.clone()),
                    None => Problem::AttachStuck(error),
                };
                self.add(problem, Some(node), sheet.since);
            }
            AttachmentStage::Attaching => {}
        }
    }

    fn established(&mut self, Bond { sheet, .. }: &Bond) {
        let (dossier, node) = (self.dossier, &sheet.node);
        let disk = dossier.disk.as_ref().and_then(Lookup::found);
        if let Some((disk, instance)) = disk.zip(dossier.instance_of(node))
            && !disk.in_use_by_nobody
            && disk.attachment_to(instance).is_none()
        {
            return self.add(Problem::Drift(disk.to_string()), Some(node), None);
        }
        let name = dossier.volume.as_ref().and_then(|it| it.listed_as.as_ref());
        let state = dossier.places.get(node).and_then(|it| it.node.as_ref());
        let is_unlisted = name
            .zip(state)
            .is_some_and(|(name, it)| !it.attached.contains(name));
        let waiting = dossier
            .pods
            .iter()
            .find(|it| is_waiting(it) && it.node.as_ref() == Some(node));
        // The entry follows the attach by a moment, and goes a moment before the detach.
        if let Some(pod) = waiting.filter(|_| is_unlisted)
            && let since = pod.created.max(sheet.since)
            && self.has_lasted(since)
        {
            self.add(Problem::NotListed, Some(node), since);
        }
    }

    fn pod(&mut self, pod: &PodSheet) {
        let dossier = self.dossier;
        let complaint = dossier.complaints.iter().find(|it| {
            let restarted = pod.running_since.is_some_and(|since| since > it.last);
            it.pod == pod.pod.uid && !restarted
        });
        if let Some(complaint) = complaint {
            let problem = Problem::DeadMount(printable(&complaint.message));
            self.add(problem, pod.node.as_ref(), Some(complaint.first));
        }
        if !is_waiting(pod) {
            return;
        }
        let Some(node) = &pod.node else {
            return self.unplaced(pod);
        };
        if dossier.is_down(node, self.now) {
            return;
        }
        self.obstacles(node, pod.created);
        let elsewhere = dossier.bonds.iter().map(|it| &it.sheet).filter(|it| {
            it.node != *node
                && it.stage == AttachmentStage::Attached
                && !dossier.is_down(&it.node, self.now)
        });
        for holder in elsewhere
            .filter(|_| dossier.is_single_node())
            .collect::<Vec<_>>()
        {
            let there = || {
                dossier
                    .pods
                    .iter()
                    .filter(|it| it.node.as_ref() == Some(&holder.node))
            };
            if let Some(rival) = there().find(|it| is_live(it)) {
                let pods = format!("{} on {} and {} on {node}", rival.pod, holder.node, pod.pod);
                self.add(
                    Problem::TwoPods {
                        scope: "node",
                        pods,
                    },
                    Some(&holder.node),
                    pod.created,
                );
            } else if self.has_lasted(pod.created) {
                let why = match there().any(|it| it.pod.stage == PodStage::Terminating) {
                    true => "its pod is still terminating",
                    false => "the kubelet has not unmounted it",
                };
                self.add(Problem::StillHeld(why), Some(&holder.node), pod.created);
            }
        }
        let is_unasked = match dossier.is_single_node() {
            true => dossier.bonds.is_empty(),
            false => dossier.bond_on(node).is_none(),
        };
        if dossier.needs_attach && is_unasked && self.has_lasted(pod.created) {
            let problem =
                Problem::AttachStuck(": Kubernetes has made no VolumeAttachment".to_owned());
            self.add(problem, Some(node), pod.created);
        }
    }

    /// The scheduler gives its reasons only in words.
    fn unplaced(&mut self, pod: &PodSheet) {
        let (dossier, words) = (
            self.dossier,
            pod.unschedulable.as_deref().unwrap_or_default(),
        );
        let affinity = dossier.volume.as_ref().map_or(&[][..], |it| &it.affinity);
        let zone_words = [
            "volume node affinity conflict",
            "PersistentVolume's node affinity",
        ];
        if !affinity.is_empty() && zone_words.iter().any(|it| words.contains(it)) {
            let needs = format!(
                "{}, and no node there can take the pod",
                described(affinity)
            );
            self.add_if_lasting(Problem::WrongZone(needs), None, pod.created);
        }
        if words.contains("max volume count") && dossier.needs_attach {
            self.add_if_lasting(
                Problem::NoSlot(" on any node that could take the pod".to_owned()),
                None,
                pod.created,
            );
        }
        let rival = dossier
            .pods
            .iter()
            .find(|it| it.node.is_some() && is_live(it));
        if let Some(rival) = rival.filter(|_| words.contains("ReadWriteOncePod")) {
            let pods = format!("{} and {}", rival.pod, pod.pod);
            self.add(
                Problem::TwoPods { scope: "pod", pods },
                rival.node.as_ref(),
                pod.created,
            );
        }
    }

    /// What keeps the volume from ever being attached to `node`.
    fn obstacles(&mut self, node: &NodeName, since: Option<Timestamp>) {
        let dossier = self.dossier;
        let place = dossier.places.get(node);
        let (Some(volume), Some(place), Some(state)) = (
            &dossier.volume,
            place,
            place.and_then(|it| it.node.as_ref()),
        ) else {
            return;
        };
        let meets = |it: &Requirement| {
            state
                .labels
                .get(&it.key)
                .is_some_and(|value| it.values.contains(value))
        };
        // Kubernetes renames the labels of an in-tree volume before it compares them.
        let is_judged = !volume.affinity.is_empty()
            && (volume.in_tree.is_none()
                || volume
                    .affinity
                    .iter()
                    .flatten()
                    .all(|it| state.labels.contains_key(&it.key)));
        if is_judged && !volume.affinity.iter().any(|term| term.iter().all(meets)) {
            self.add_if_lasting(
                Problem::WrongZone(described(&volume.affinity)),
                Some(node),
                since,
            );
        }
        let is_attached = dossier
            .bond_on(node)
            .is_some_and(|it| it.sheet.stage != AttachmentStage::Attaching);
        match (&dossier.driver, dossier.registration(node)) {
            (Some(driver), None) => {
                self.add_if_lasting(Problem::Unregistered(printable(driver)), Some(node), since)
            }
            (_, Some(registration)) if !is_attached => {
                if let Some(slots) = registration.slots.filter(|it| place.slots_used >= *it) {
                    self.add_if_lasting(
                        Problem::NoSlot(format!(": all {slots} of the node's are taken")),
                        Some(node),
                        since,
                    );
                }
            }
            _ => {}
        }
    }

    fn notes(&mut self) {
        let dossier = self.dossier;
        for (node, place) in &dossier.places {
            if let (Some(registered), Some(provider)) =
                (place.registered.clone(), place.provider.clone())
                && registered != provider
            {
                let waiting = dossier
                    .pods
                    .iter()
                    .find(|it| is_waiting(it) && it.node.as_ref() == Some(node));
                let since = waiting.and_then(|it| it.created);
                self.found.push(Finding {
                    is_note: waiting.is_none() || !self.has_lasted(since),
                    problem: Problem::IdMismatch {
                        registered,
                        provider,
                    },
                    node: Some(node.clone()),
                    since,
                });
            }
        }
        if let Some(field) = dossier.volume.as_ref().and_then(|it| it.in_tree) {
            self.found.push(Finding {
                is_note: true,
                problem: Problem::InTree(field),
                node: None,
                since: None,
            });
        }
    }
}

pub fn is_waiting(pod: &PodSheet) -> bool {
    pod.pending && pod.pod.stage == PodStage::Waiting
}

fn is_live(pod: &PodSheet) -> bool {
    matches!(pod.pod.stage, PodStage::Running | PodStage::Waiting)
}

fn described(affinity: &[Vec<Requirement>]) -> String {
    let requirement = |it: &Requirement| format!("{}={}", it.key, it.values.join("|"));
    let term = |it: &Vec<Requirement>| it.iter().map(requirement).collect::<Vec<_>>().join(",");
    printable(&affinity.iter().map(term).collect::<Vec<_>>().join(" or "))
}
