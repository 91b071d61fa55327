//! Puts each decision on record: a log line with its evidence, metrics, and Events.

use std::time::Duration;

use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::{Phase, Recovery, Status};
use crate::cluster::{Event, Subject};
use crate::runtime::lock;
use crate::safety::{Cause, DetachEvidence, InstanceId, NodeName, Reason, VolumeId};

/// An ordinary detach from a healthy machine can take this long, and is no cause for a warning.
const ORDINARY_DETACH: Duration = Duration::from_secs(30);

impl Phase {
    pub fn code(self) -> &'static str {
        match self {
            Self::Acting => "act",
            Self::Waiting => "wait",
            Self::Refused => "refuse",
            Self::Done => "done",
        }
    }
}

/// Keeps a decision that is made over and over from being told more than once.
#[derive(Default)]
pub struct Deduplicator(Option<(Phase, &'static str)>);

impl Deduplicator {
    pub fn is_news(&mut self, Status { phase, reason, .. }: &Status) -> bool {
        let code = match reason {
            Reason::Reading => return false,
            Reason::DryRun(action) => action.code(),
            _ => reason.code(),
        };
        self.0.replace((*phase, code)) != Some((*phase, code)) || *phase == Phase::Acting
    }
}

/// What a decision was about.
#[derive(Default)]
pub struct Topic<'a> {
    pub cause: &'static str,
    pub node: Option<&'a NodeName>,
    pub volume: Option<&'a VolumeId>,
    pub instance: Option<&'a InstanceId>,
    pub evidence: Option<String>,
    /// Where its Event goes.
    pub subjects: Vec<Subject>,
}

impl Recovery {
    /// Each decision about a volume from now on, for a command that has a person and no log.
    pub fn listen(&self) -> UnboundedReceiver<Status> {
        let (listener, decisions) = mpsc::unbounded_channel();
        *lock(&self.listener) = Some(listener);
        decisions
    }

    pub(super) fn report(
        &self,
        deduplicator: &mut Deduplicator,
        evidence: &DetachEvidence,
        status: &Status,
    ) {
        let (case, now) = (&evidence.case, self.runtime.now());
        let ordinary = matches!(status.reason, Reason::HolderMayWrite(_))
            && matches!(evidence.attachment(), Ok(Some(it)) if it.state.is_detaching())
            && now.instant - evidence.asked_since < ORDINARY_DETACH;
        if !ordinary {
            self.mark_stuck(&case.volume, status);
        }
        if !deduplicator.is_news(status) {
            return;
        }
        // An Event can name a Node that has been deleted.
        let node = evidence.context.as_ref().ok().and_then(|it| {
            let present = it.node_info.as_ref().map(|it| &it.node.name);
            present.or(it.attachments.first().map(|it| &it.node))
        });
        let mut subjects = Vec::new();
        if !ordinary && status.phase != Phase::Waiting {
            subjects.extend(
                self.claims_of(&case.volume)
                    .into_iter()
                    .chain(node.cloned().map(Subject::Node)),
            );
        }
        let topic = Topic {
            cause: case.cause.code(),
            node,
            volume: Some(&case.volume),
            instance: case.holder.as_ref(),
            evidence: Some(evidence.summary(now)),
            subjects,
        };
        self.tell(topic, status);
    }

    /// For a refusal that came before there was a holder to gather evidence on.
    pub(super) fn report_refusal(&self, volume: &VolumeId, cause: Cause, reason: &Reason) {
        let status = Status::new(Phase::Refused, reason.clone());
        self.mark_stuck(volume, &status);
        let topic = Topic {
            cause: cause.code(),
            volume: Some(volume),
            subjects: self.claims_of(volume),
            ..Topic::default()
        };
        self.tell(topic, &status);
    }

    pub(super) fn tell(&self, topic: Topic<'_>, status: &Status) {
        if let Some(listener) = lock(&self.listener)
            .as_ref()
            .filter(|_| topic.volume.is_some())
        {
            let _ = listener.send(status.clone());
        }
        let Status { phase, reason, .. } = status;
        tracing::info!(
            node = topic.node.map(tracing::field::display),
            volume = topic.volume.map(tracing::field::display),
            instance = topic.instance.map(tracing::field::display),
            cause = topic.cause,
            verdict = phase.code(),
            reason = reason.code(),
            detail = reason.to_string(),
            evidence = topic.evidence,
            "decision",
        );
        let refused = *phase == Phase::Refused && !matches!(reason, Reason::DryRun(_));
        if refused {
            self.metrics.actions.refused(reason.code());
        }
        let Some(cluster) = self.cluster.as_ref().filter(|_| !topic.subjects.is_empty()) else {
            return;
        };
        let about = match (topic.volume, topic.instance, topic.node) {
            (Some(volume), Some(instance), _) => format!("{volume} on {instance}: "),
            (Some(volume), None, _) => format!("{volume}: "),
            (None, _, Some(node)) => format!("node {node}: "),
            (None, _, None) => String::new(),
        };
        for subject in topic.subjects {
            cluster.api.event(Event {
                subject,
                volume: topic.volume.cloned(),
                code: reason.code(),
                message: format!("{about}{reason}"),
                warning: refused,
            });
        }
    }

    pub(super) fn mark_stuck(&self, volume: &VolumeId, status: &Status) {
        match (status.phase, &status.reason) {
            (Phase::Done, _) => self.metrics.stuck.clear(volume),
            (_, Reason::Reading | Reason::Watching) => {}
            (_, reason) => self.metrics.stuck.set(volume, reason.code()),
        }
    }

    pub(super) fn claims_of(&self, volume: &VolumeId) -> Vec<Subject> {
        let Some(cluster) = &self.cluster else {
            return Vec::new();
        };
        let cache = cluster.view.read();
        let claims = cache.volumes_of(volume).filter_map(|it| it.claim.clone());
        claims
            .map(|(name, uid)| Subject::Claim(name, uid))
            .collect()
    }
}
