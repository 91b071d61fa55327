//! Which objects hear of each kind of decision.

use super::decision::About;
use super::observe::Observer;
use crate::cluster::EventSubject;
use crate::safety::{DetachEvidence, NodeEvidence, NodeName, Pod, Reason, VolumeId};

impl About {
    /// Its Event goes to the volume's claim, and to `node`.
    pub fn volume(
        observer: &Observer,
        cause: &'static str,
        volume: &VolumeId,
        node: Option<&NodeName>,
    ) -> Self {
        let mut subjects = claims_of(observer, volume);
        subjects.extend(node.cloned().map(EventSubject::Node));
        Self {
            cause,
            node: node.cloned(),
            volume: Some(volume.clone()),
            subjects,
            ..Self::default()
        }
    }

    /// The same, and the volume counts as stuck.
    pub(super) fn stuck(mut self) -> Self {
        self.stuck.extend(self.volume.clone());
        self
    }

    /// The same, with an Event on `pod` alone.
    pub(super) fn pod(&self, pod: &Pod) -> Self {
        Self {
            subjects: vec![EventSubject::from(pod)],
            stuck: Vec::new(),
            ..self.clone()
        }
    }

    pub(super) fn detach(observer: &Observer, evidence: &DetachEvidence, reason: &Reason) -> Self {
        let (case, now) = (&evidence.case, observer.now());
        let node = evidence.context.as_ref().ok().and_then(|it| it.node());
        let mut about = Self::volume(observer, case.cause.code(), &case.volume, node);
        (about.instance, about.evidence) = (case.holder.clone(), Some(evidence.summary(now)));
        if matches!(reason, Reason::HolderMayWrite(_)) && evidence.may_be_ordinary(now) {
            about.subjects.clear();
            return about;
        }
        about.stuck()
    }

    /// For a node of which nothing could be read.
    pub(super) fn unread_node(name: &NodeName) -> Self {
        Self {
            cause: "node",
            node: Some(name.clone()),
            ..Self::default()
        }
    }

    /// `dry_run`: no later step will follow, so the pods hear of this one.
    pub(super) fn node(
        observer: &Observer,
        (name, evidence): (&NodeName, &NodeEvidence),
        reason: &Reason,
        dry_run: bool,
    ) -> Self {
        let concerns = |pod: &&Pod| match reason {
            Reason::Taint(_) | Reason::DeleteAttachments(_) => dry_run,
            Reason::DeletePods(_) => dry_run || pod.may_be_deleted(),
            _ => true,
        };
        let node = [EventSubject::Node(name.clone())].into_iter();
        let claims = evidence.volumes().flat_map(|it| claims_of(observer, it));
        let pods = evidence.pods_with_our_volumes().filter(concerns);
        let subjects = match reason {
            Reason::Watching | Reason::Released | Reason::Leaving(_) | Reason::NotLeading => {
                Vec::new()
            }
            Reason::Untaint | Reason::TaintKept => node.collect(),
            _ => node
                .chain(claims)
                .chain(pods.map(EventSubject::from))
                .collect(),
        };
        Self {
            evidence: Some(evidence.summary(observer.now())),
            subjects,
            stuck: evidence.volumes().cloned().collect(),
            ..Self::unread_node(name)
        }
    }
}

fn claims_of(observer: &Observer, volume: &VolumeId) -> Vec<EventSubject> {
    observer.cached(|cache| {
        let claims = cache.volumes_of(volume).filter_map(|it| it.claim.clone());
        claims
            .map(|(name, uid)| EventSubject::Claim(name, uid))
            .collect()
    })
}
