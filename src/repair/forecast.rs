//! All that would follow a step of a dry run, which never gets to the later steps.

use crate::safety::{
    DriftEvidence, HeldBack, HeldVolume, NodeEvidence, Now, Pod, PodFate, PodStage, Policy, Reason,
};

/// An Event's message is cut at 1,024 characters, and must have room for every kind of step.
const NAMES_IN_AN_EVENT: usize = 3;

const DELETE_ATTACHMENTS: &str = "have these VolumeAttachments deleted";

#[derive(Clone, Debug, Default)]
pub struct Forecast {
    /// What would be done, and to which objects.
    steps: Vec<(&'static str, Vec<String>)>,
    /// Every pod that a step names.
    pub(super) pods: Vec<Pod>,
}

impl Forecast {
    /// Empty unless `reason` is that of a step toward the node's release.
    pub(super) fn of_node(
        evidence: &NodeEvidence,
        reason: &Reason,
        policy: &Policy,
        now: Now,
    ) -> Self {
        let mut forecast = Self::default();
        use Reason::{DeleteAttachments, DeletePods, Fence, StuckDying, Taint};
        if !matches!(
            reason,
            Fence(_) | StuckDying(_) | Taint(_) | DeletePods(_) | DeleteAttachments(_)
        ) {
            return forecast;
        }
        if matches!(reason, Fence(_)) {
            let unfinished = (evidence.pods.iter()).filter(|it| it.stage != PodStage::Finished);
            forecast.add_pods("end these pods by the stop", unfinished);
        }
        let held_back = HeldBack::of(evidence, policy, now);
        let with_fate = |goes: bool| {
            let fate = |pod| PodFate::of(pod, evidence, &held_back);
            Vec::from_iter(
                evidence
                    .pods
                    .iter()
                    .filter(|it| fate(it).is_some_and(|it| it.goes() == goes)),
            )
        };
        let (deleted, left) = (with_fate(true), with_fate(false));
        let is_freed = |held: &&HeldVolume| {
            !held.attachment.deleting && !left.iter().any(|it| held.may_be_used_by(it))
        };
        let freed = held_back.others(evidence).filter(is_freed);
        let freed = freed.map(|it| it.attachment.name.to_string()).collect();
        forecast.add_pods("delete these pods", deleted);
        forecast.add(DELETE_ATTACHMENTS, freed);
        forecast.add_pods("leave these pods in place", left);
        forecast
    }

    pub(super) fn of_drift(evidence: &DriftEvidence, reason: &Reason, policy: &Policy) -> Self {
        let mut forecast = Self::default();
        if *reason == Reason::DeleteUnwanted {
            let name = evidence.first.attachment.name.to_string();
            forecast.add(DELETE_ATTACHMENTS, vec![name]);
        } else if *reason == Reason::MarkDetached {
            let (evicted, left): (Vec<_>, Vec<_>) =
                (evidence.broken_pods()).partition(|it| evidence.evicts(it, policy));
            forecast.add_pods("evict these pods", evicted);
            forecast.add_pods("leave these pods for a person to restart", left);
        }
        forecast
    }

    fn add(&mut self, what: &'static str, names: Vec<String>) {
        if !names.is_empty() {
            self.steps.push((what, names));
        }
    }

    fn add_pods<'a>(&mut self, what: &'static str, pods: impl IntoIterator<Item = &'a Pod>) {
        let pods = Vec::from_iter(pods);
        self.add(what, pods.iter().map(|it| it.to_string()).collect());
        for pod in pods {
            if !self.pods.contains(pod) {
                self.pods.push(pod.clone());
            }
        }
    }

    /// Every name, for the log.
    pub(super) fn in_full(&self) -> Option<String> {
        self.text(usize::MAX, None)
    }

    /// For an Event. If that is on a pod, `pod` is among the names that are shown.
    pub(super) fn in_short(&self, pod: Option<&str>) -> Option<String> {
        self.text(NAMES_IN_AN_EVENT, pod)
    }

    fn text(&self, most: usize, first: Option<&str>) -> Option<String> {
        let steps = Vec::from_iter(self.steps.iter().map(|(what, names)| {
            let mut names = Vec::from_iter(names.iter().map(String::as_str));
            names.sort_by_key(|it| (Some(*it) != first, *it));
            let (shown, rest) = names.split_at(most.min(names.len()));
            match rest.len() {
                0 => format!("{what}: {}", shown.join(", ")),
                more => format!("{what}: {} and {more} more", shown.join(", ")),
            }
        }));
        (!steps.is_empty()).then(|| steps.join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_is_cut_short_only_in_an_event_and_never_loses_that_events_pod() {
        let mut forecast = Forecast::default();
        forecast.add("skip", Vec::new());
        assert_eq!(forecast.in_full(), None);
        forecast.add("end", ["e", "d", "c", "b", "a"].map(String::from).into());
        forecast.add("delete", vec!["a".to_owned()]);
        let (full, short) = (forecast.in_full(), forecast.in_short(Some("e")));
        assert_eq!(full.unwrap(), "end: a, b, c, d, e; delete: a");
        assert_eq!(short.unwrap(), "end: e, a, b and 2 more; delete: a");
    }
}
