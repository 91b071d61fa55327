//! The starting points that the tests of the detach rule share.

mod actions;
mod proof;

use super::*;

type Asked = Scene<DetachEvidence>;

const PLAIN: Outcome = Act("detach");
const FORCE: Outcome = Act("force_detach");
const MAY_WRITE: Outcome = Refuse("holder_may_write");
const DETACHED: Outcome = Proven("not_attached");

const PUBLISH: Cause = Cause::Publish(AccessMode::SingleNode);
const OPERATOR: Cause = Cause::Operator {
    overrides_live: false,
};
const OVERRIDE: Cause = Cause::Operator {
    overrides_live: true,
};

impl Asked {
    pub(super) fn verdict(&self) -> Verdict<Detach> {
        decide_detach(&self.facts, &self.policy, now())
    }

    pub(super) fn holder(&mut self) -> &mut MachineEvidence {
        self.facts.machine.as_mut().unwrap()
    }

    fn attachment(&mut self) -> &mut Attachment {
        &mut found(&mut self.facts.volume).attachments[0]
    }

    pub(super) fn context(&mut self) -> &mut ClusterContext {
        self.facts.context.as_mut().unwrap()
    }

    fn va(&mut self) -> &mut VolumeAttachment {
        edit(&mut self.context().attachments[0])
    }

    fn node_info(&mut self) -> &mut NodeInfo {
        self.context().node_info.as_mut().unwrap()
    }

    fn node(&mut self) -> &mut Node {
        edit(&mut self.node_info().node)
    }

    /// A plain detach began `span` ago, and a force has been announced.
    pub(super) fn hung_for(&mut self, span: Duration) {
        self.facts.progress.plain_since = Some(ago(span).instant);
        self.facts.announced = Some(Step::Force);
    }

    fn noted(&mut self, holder: u8, by: &str, age: Duration) {
        self.facts.intent = Some(DetachIntent::new(id(holder), owner(by), ago(age)));
    }
}

pub(super) fn asked(cause: Cause, state: State) -> Asked {
    let mut it = Scene::of(detach_evidence());
    it.facts.case.cause = cause;
    *it.holder() = seen(1, state);
    it
}

fn stopped() -> Asked {
    asked(Cause::Unpublish, Off)
}

fn rebooted() -> Asked {
    let mut it = asked(Cause::Unpublish, Live);
    it.node().boot = Some(BootId::new("second"));
    it.node().in_use.clear();
    it.hung_for(2 * MIN);
    it
}

fn forgotten() -> Asked {
    let mut it = asked(PUBLISH, Live);
    it.policy.reclaim_forgotten = true;
    it.context().attachments.clear();
    it.node().in_use.clear();
    it.node().attached.clear();
    it
}

/// The second read that shows no attachment.
fn absent() -> Asked {
    let mut it = asked(Cause::Unpublish, Live);
    it.facts.volume = disk(&[]);
    it.facts.progress.absent_since = Some(ago(SEC).instant);
    it
}
