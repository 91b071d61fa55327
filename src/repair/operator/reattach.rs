//! A person's cure for drift: has the disk attached again, and then evicts the pods whose mount died.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::drift::Correction;
use super::news::{Awaited, News};
use super::{CommandEnd, NoPlan, in_time};
use crate::cluster::{Annotation, none_if_transient};
use crate::repair::Repair;
use crate::repair::decision::{About, Deduplicator, Phase};
use crate::repair::observe::Request;
use crate::safety::{
    AttachState, Cause, Drift, EvictionRecord, InstanceId, Lookup, Pod, Reason, Uid, Volume,
    VolumeAttachment, VolumeId, WaitFor, decide_eviction,
};

const POLL: Duration = Duration::from_secs(1);

/// A disruption budget that has refused an eviction seldom changes its answer within seconds.
const AFTER_REFUSAL: Duration = Duration::from_secs(5);

pub struct ReattachPlan {
    repair: Arc<Repair>,
    volume: VolumeId,
    pub disk: Lookup<Volume>,
    /// Nearly always one. A multi-node volume can need a cure on several nodes.
    pub cures: Vec<Cure>,
    /// Why another of the volume's attachments is left as it is.
    pub left: Option<NoPlan>,
}

/// What is done about one VolumeAttachment.
pub struct Cure {
    pub attachment: Arc<VolumeAttachment>,
    /// `None` if only its pods are left to see to.
    pub correction: Option<Correction>,
    /// The pods whose mount is dead: those that we evict, and those that a person must restart.
    pub evicted_pods: Vec<Pod>,
    pub kept_pods: Vec<Pod>,
}

impl Cure {
    async fn find(
        repair: &Repair,
        (attachment, volume): (Arc<VolumeAttachment>, &VolumeId),
        show: &mut impl FnMut(News),
    ) -> Result<Option<Self>, NoPlan> {
        let correction = Correction::find(repair, (&attachment.name, volume), show).await?;
        let broken: Vec<Pod> = match &correction {
            Some(it) => it.evidence.broken_pods().cloned().collect(),
            None => match repair
                .observer
                .eviction_evidence(&attachment.name, None)
                .await?
            {
                Some((evidence, _)) => evidence.broken_pods().into_iter().cloned().collect(),
                None => Vec::new(),
            },
        };
        let is_needed = correction.is_some() || !broken.is_empty();
        let (evicted_pods, kept_pods) = broken.into_iter().partition(Pod::has_controller);
        Ok(is_needed.then_some(Self {
            attachment,
            correction,
            evicted_pods,
            kept_pods,
        }))
    }

    /// The dead machine that still has the disk, and must lose it first.
    pub fn old_holder(&self) -> Option<&InstanceId> {
        match &self.correction.as_ref()?.evidence.first.drift {
            Drift::LeftBehind(old) => Some(old),
            _ => None,
        }
    }
}

impl ReattachPlan {
    /// The policy of `repair` must allow evictions.
    pub async fn new(
        repair: &Arc<Repair>,
        volume: &VolumeId,
        mut show: impl FnMut(News),
    ) -> Result<Self, NoPlan> {
        let (mut cures, mut left) = (Vec::new(), None);
        for attachment in repair.observer.cached(|it| it.attachments_of(volume)) {
            match Cure::find(repair, (attachment, volume), &mut show).await {
                Ok(cure) => cures.extend(cure),
                Err(why) => left = left.or(Some(why)),
            }
        }
        if let Some(why) = left.take_if(|_| cures.is_empty()) {
            return Err(why);
        }
        let disk = match repair.observer.cloud.volume(volume).await {
            Lookup::Failed(fault) => return Err(NoPlan::Stopped(Reason::CloudUnreadable(fault))),
            disk => disk,
        };
        Ok(Self {
            repair: Arc::clone(repair),
            volume: volume.clone(),
            disk,
            cures,
            left,
        })
    }

    /// Carries out what the person has agreed to. Also gives the pods that still need a restart.
    pub async fn run(&self, deadline: Instant, show: impl FnMut(News)) -> (CommandEnd, Vec<Pod>) {
        let mut run = Run {
            plan: self,
            show,
            deadline,
            awaited: None,
            history: Vec::new(),
            broken: Vec::new(),
        };
        let end = run.all().await.unwrap_or_else(|end| end);
        (end, run.broken)
    }
}

struct Run<'a, F> {
    plan: &'a ReattachPlan,
    show: F,
    deadline: Instant,
    /// The wait that was last shown.
    awaited: Option<Awaited>,
    history: Vec<EvictionRecord>,
    /// The pods that still have a dead mount.
    broken: Vec<Pod>,
}

impl<F: FnMut(News)> Run<'_, F> {
    async fn all(&mut self) -> Result<CommandEnd, CommandEnd> {
        let (plan, mut reason) = (self.plan, Reason::EvictPod);
        if plan.cures.is_empty() {
            return Ok(CommandEnd::NothingToDo(Reason::Watching));
        }
        for correction in plan.cures.iter().flat_map(|it| &it.correction) {
            if !(correction.apply(&plan.repair, self.deadline, &mut self.show)).await? {
                self.record_broken_pods(correction).await?;
            }
            reason = correction.reason.clone();
        }
        for cure in &plan.cures {
            if self.await_disk(cure).await? {
                self.evict(cure).await?;
            }
        }
        Ok(CommandEnd::Done(reason))
    }

    /// Someone else has attached the disk since the plan, which does not bring its pods' mounts back.
    async fn record_broken_pods(&self, correction: &Correction) -> Result<(), CommandEnd> {
        let (repair, evidence) = (&self.plan.repair, &correction.evidence);
        let planned = &evidence.first.attachment;
        let current = (repair.refresh(&planned.name).await?).filter(|it| it.uid == planned.uid);
        let is_unrecorded = |it: &VolumeAttachment| it.broken_pods == planned.broken_pods;
        if let Some((attachment, record)) = current.filter(is_unrecorded).zip(evidence.new_record())
        {
            let entry = Annotation::BrokenPods(attachment.into(), Some(record));
            repair.executor.annotate(entry).await?;
        }
        Ok(())
    }

    async fn wait(
        &mut self,
        awaited: Awaited,
        time: Duration,
        why: &Reason,
    ) -> Result<(), CommandEnd> {
        if self.awaited.replace(awaited.clone()).as_ref() != Some(&awaited) {
            (self.show)(News::Waiting(awaited));
        }
        in_time(self.deadline, why, sleep(time)).await
    }

    /// Says whether the disk is back. If not, Kubernetes no longer wants it on the node.
    async fn await_disk(&mut self, cure: &Cure) -> Result<bool, CommandEnd> {
        let (repair, node) = (&self.plan.repair, &cure.attachment.node);
        let mut old_holder = cure.old_holder();
        loop {
            let is_same = |it: &VolumeAttachment| it.uid == cure.attachment.uid && !it.deleting;
            let read = none_if_transient(repair.refresh(&cure.attachment.name).await)?;
            let awaited = match read.map(|it| it.filter(is_same)) {
                Some(None) => return Ok(false),
                Some(Some(it)) if it.attached && self.is_shown(&it).await? => return Ok(true),
                Some(Some(it)) if it.attached => Awaited::DiskShown(node.clone()),
                Some(Some(it)) if it.is_failing() => {
                    if let Some(old) = old_holder.take_if(|old| it.instance() != Some(old)) {
                        self.detach_from(old).await?;
                    }
                    Awaited::FailingAttach(node.clone())
                }
                _ => Awaited::Attach(node.clone()),
            };
            self.wait(awaited, POLL, &Reason::MarkDetached).await?;
        }
    }

    async fn is_shown(&self, attachment: &VolumeAttachment) -> Result<bool, CommandEnd> {
        let observer = &self.plan.repair.observer;
        let disk = observer.cloud.volume(&self.plan.volume);
        let disk = in_time(self.deadline, &Reason::Reading, disk).await?;
        let machine = observer.cached(|it| it.node_info(&attachment.node)?.instance().cloned());
        let held = (disk.found().zip(machine)).and_then(|(disk, id)| disk.attachment_to(&id));
        Ok(held.is_some_and(|it| it.state == AttachState::Attached))
    }

    /// As a controller does for an attach that fails because a dead machine has the disk.
    async fn detach_from(&mut self, old: &InstanceId) -> Result<(), CommandEnd> {
        let (repair, volume) = (&self.plan.repair, &self.plan.volume);
        let access = repair.observer.cached_pv(volume).map(|it| it.access);
        let cause = Cause::Publish(access.ok_or(CommandEnd::Stopped(Reason::VolumeMissing))?);
        let mut decisions = (repair.detach(Request::new(volume, Some(old), cause), None)).await;
        let mut last = Reason::Reading;
        while let Some(decision) = in_time(self.deadline, &last, decisions.recv()).await? {
            match decision.phase {
                Phase::Done => break,
                Phase::Refused => return Err(CommandEnd::Stopped(decision.reason)),
                _ if decision.is_pending() || decision.reason == last => {}
                _ => {
                    (self.show)(News::Decided(&decision));
                    last = decision.reason;
                }
            }
        }
        Ok(())
    }

    /// Evicts only the pods that the person was shown.
    async fn evict(&mut self, cure: &Cure) -> Result<(), CommandEnd> {
        let (repair, attachment) = (&self.plan.repair, &cure.attachment);
        let is_agreed = |pod: &&Pod| cure.evicted_pods.iter().any(|it| it.uid == pod.uid);
        let about = About {
            node: Some(attachment.node.clone()),
            ..About::volume(&repair.observer, "operator", &self.plan.volume, None)
        };
        let mut seen = BTreeMap::<Uid, Deduplicator>::new();
        loop {
            let evidence = repair.observer.eviction_evidence(&attachment.name, None);
            let evidence = in_time(self.deadline, &Reason::Reading, evidence).await??;
            let Some((evidence, _)) = evidence else {
                return Ok(());
            };
            let broken = evidence.broken_pods();
            if broken.is_empty() {
                // A record that stays does no harm, since its pods are gone.
                let forget = Annotation::BrokenPods(evidence.attachment.clone().into(), None);
                let _ = repair.executor.annotate(forget).await;
            }
            let (agreed, others): (Vec<&Pod>, Vec<&Pod>) = broken.into_iter().partition(is_agreed);
            for pod in others {
                if self.broken.iter().all(|it| it.uid != pod.uid) {
                    self.broken.push(pod.clone());
                }
            }
            if agreed.is_empty() {
                return Ok(());
            }
            let mut next = None;
            for pod in agreed {
                let verdict = decide_eviction(pod, &evidence, &self.history, &repair.policy);
                let seen = seen.entry(pod.uid.clone()).or_default();
                let (decision, result) =
                    repair.executor.change(verdict, about.pod(pod), seen).await;
                let hold = match (decision.phase, result) {
                    (_, Err(fault)) if !fault.is_lasting() => {
                        let (pod, cause) = (pod.to_string(), fault.to_string());
                        (Awaited::EvictionAllowed { pod, cause }, AFTER_REFUSAL)
                    }
                    (Phase::Refused, _) => return Err(CommandEnd::Stopped(decision.reason)),
                    (Phase::Waiting(WaitFor::Attach), _) => {
                        (Awaited::DiskShown(attachment.node.clone()), POLL)
                    }
                    (Phase::Waiting(_), _) => (Awaited::EvictionTurn(pod.to_string()), POLL),
                    (Phase::Acting | Phase::Done, _) => {
                        self.note_eviction(pod, attachment);
                        (self.show)(News::Decided(&decision));
                        continue;
                    }
                };
                next = next.or(Some((hold, decision.reason)));
            }
            match next {
                Some(((awaited, time), why)) => self.wait(awaited, time, &why).await?,
                None => in_time(self.deadline, &Reason::EvictPod, sleep(super::POLL)).await?,
            }
        }
    }

    fn note_eviction(&mut self, pod: &Pod, attachment: &VolumeAttachment) {
        let record = pod.owner.clone().map(|owner| EvictionRecord {
            pod: pod.uid.clone(),
            owner,
            pv: attachment.pv.clone(),
            at: self.plan.repair.now().wall,
            trial: None,
        });
        self.history.extend(record);
    }
}
