//! When a mount may be removed, made again, or given to a pod.

use std::path::PathBuf;

use super::error::{MountFault, RepairError, RepairResult};
use super::{DiskFault, DiskState, Health, Medium, Mount, PathState, Recorded};
use crate::safety::{Permit, Policy};

/// Takes this mount away, if it is still the top one.
#[derive(Debug, PartialEq, Eq)]
pub struct Unmount(pub Mount);

impl Unmount {
    /// Files that are open on a dead client would keep its mount busy for ever, so it is detached
    /// lazily. A disk's mount must really be gone, because kubelet then has the disk detached.
    pub fn is_lazy(&self) -> bool {
        self.0.medium == Medium::Remote
    }
}

/// Sends the journal's NodeStage again.
#[derive(Debug, PartialEq, Eq)]
pub struct Restage;

/// Puts a layer on `path`, if its top mount is still `floor`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddLayer {
    pub path: PathBuf,
    pub floor: Option<Mount>,
}

/// Swaps a bind that nobody uses yet for the same bind, in a peer group of its own.
#[derive(Debug, PartialEq, Eq)]
pub struct Rebind(pub Mount);

#[derive(Debug)]
pub enum RepairStep<A> {
    Unneeded,
    /// After this the caller must observe the path and decide again.
    Unmount(Permit<Unmount>),
    Mount(Permit<A>),
}

impl PathState {
    /// Whether taking the top mount away would show the volume, dead or alive, and not the host.
    fn has_floor(&self) -> bool {
        matches!(self.stack.as_slice(), [.., below, _] if below.medium == Medium::Remote)
    }

    fn permit<A>(&self, action: A) -> Permit<A> {
        Permit::new(action, self.read_at)
    }

    fn permit_unmount(&self, top: &Mount) -> Permit<Unmount> {
        self.permit(Unmount(top.clone()))
    }
}

/// Whether the path needs a repair. It is an error if it needs one that we may not make.
fn needs_repair(
    state: &PathState,
    recorded: Option<Recorded>,
    policy: &Policy,
) -> RepairResult<bool> {
    let (fault, medium) = match (state.dead_top(), recorded) {
        (Some((top, cause)), _) => (MountFault::Dead(cause), top.medium),
        (None, Some(recorded)) if state.stack.is_empty() => (MountFault::Missing, recorded.medium),
        (None, _) => return Ok(false),
    };
    if medium == Medium::Local || recorded.is_some_and(|it| it.medium == Medium::Local) {
        Err(RepairError::DeadDevice(fault))
    } else if !recorded.is_some_and(|it| it.replayable) {
        Err(RepairError::NoEntry(fault))
    } else if policy.dry_run {
        Err(RepairError::DryRun(fault))
    } else {
        Ok(true)
    }
}

/// For a staging path. No pod sees it, so it needs no floor: we refuse every Publish while nothing
/// is mounted there.
pub fn decide_staging(
    state: &PathState,
    recorded: Option<Recorded>,
    policy: &Policy,
) -> RepairResult<RepairStep<Restage>> {
    match (needs_repair(state, recorded, policy)?, state.top()) {
        (false, _) => Ok(RepairStep::Unneeded),
        (true, Some(top)) => Ok(RepairStep::Unmount(state.permit_unmount(top))),
        (true, None) => may_replay(state).map(|()| RepairStep::Mount(state.permit(Restage))),
    }
}

/// For any path of a driver that repairs its own mounts, and may unmount them to do so.
pub fn decide_only_watch<A>(state: &PathState) -> RepairResult<RepairStep<A>> {
    match state.dead_top() {
        Some((_, cause)) => Err(RepairError::LeftToDriver(cause)),
        None => Ok(RepairStep::Unneeded),
    }
}

/// About a disk whose staging mount is dead or missing, at a new pod's NodePublish.
#[derive(Clone, Copy, Debug)]
pub struct DiskRestageEvidence {
    /// Whether another pod has the volume, or may have. A second mount would then share the dead
    /// file system, or be a second writer to the disk.
    pub is_in_use: bool,
    pub has_request: bool,
    pub disk: DiskState,
    /// Whether the request tells the driver where the disk is, and says the same as before the fault.
    pub may_name_old_slot: bool,
    /// Whether the driver has already unstaged it for us, and may have disconnected the disk to do so.
    pub is_under_way: bool,
}

/// Whether to send the NodeUnstage and NodeStage that kubelet would have, had the old pod left first.
pub fn decide_disk_restage(
    state: &PathState,
    evidence: &DiskRestageEvidence,
) -> RepairResult<Option<Permit<Restage>>> {
    let fault = match (state.dead_top(), state.top()) {
        (Some((_, cause)), _) => MountFault::Dead(cause),
        (None, None) => MountFault::Missing,
        (None, Some(_)) => return Ok(None),
    };
    if evidence.is_in_use {
        return Err(RepairError::DeadDevice(fault));
    } else if !evidence.has_request {
        return Err(RepairError::NoEntry(fault));
    }
    match evidence
        .disk
        .trusting(evidence.is_under_way || !evidence.may_name_old_slot)
    {
        DiskState::Readable | DiskState::Unknown => Ok(Some(state.permit(Restage))),
        DiskState::Unreadable | DiskState::Absent => Err(DiskFault::NotBack.into()),
    }
}

/// A silent mount keeps the thread that probed it until its client answers or ends. Another replay
/// before then would most likely cost another thread, and so on for ever.
fn may_replay(state: &PathState) -> RepairResult<()> {
    match state.has_stuck_probe {
        true => Err(RepairError::Unanswered),
        false => Ok(()),
    }
}

/// Whether to replay a NodePublish at the spare path beside a target, from which layers are bound.
pub fn should_publish_spare(spare: &PathState) -> RepairResult<bool> {
    let is_remote = spare.top().is_some_and(|it| it.medium == Medium::Remote);
    match is_remote && spare.dead_top().is_none() {
        true => Ok(false),
        false => may_replay(spare).map(|()| true),
    }
}

/// For the spare path, once the pod has the same file system as `layer`.
pub fn decide_release_spare(
    spare: &PathState,
    layer: Option<&Mount>,
    policy: &Policy,
) -> Option<Permit<Unmount>> {
    let top = spare.top().filter(|it| it.medium == Medium::Remote)?;
    (top.device == layer?.device && !policy.dry_run).then(|| spare.permit_unmount(top))
}

/// For the spare path, before `layer` is removed from the pod's target. The driver must find its
/// mount where it made it, or it would not wait for its client to write everything out.
pub fn decide_restore_spare(spare: &PathState, layer: &Mount) -> Option<Permit<AddLayer>> {
    (spare.stack.is_empty() && layer.medium == Medium::Remote).then(|| {
        spare.permit(AddLayer {
            path: spare.path.clone(),
            floor: None,
        })
    })
}

/// For a path that a running pod sees. `shared`: the top mount has a peer in another pod.
pub fn decide_target(
    state: &PathState,
    recorded: Option<Recorded>,
    shared: bool,
    policy: &Policy,
) -> RepairResult<RepairStep<AddLayer>> {
    // A disk that someone unmounted here still works in the containers that have it.
    let recorded = recorded.filter(|it| it.medium == Medium::Remote || !state.stack.is_empty());
    if !needs_repair(state, recorded, policy)? {
        return Ok(RepairStep::Unneeded);
    }
    match state.top() {
        Some(_) if shared => Err(RepairError::SharedFloor),
        Some(top) if state.has_floor() => Ok(RepairStep::Unmount(state.permit_unmount(top))),
        Some(top) if top.root.is_none() => Err(RepairError::LostDirectory),
        floor => Ok(RepairStep::Mount(state.permit(AddLayer {
            path: state.path.clone(),
            floor: floor.cloned(),
        }))),
    }
}

/// For a path that no running pod sees: kubelet is about to stage it or to tear it down.
pub fn decide_unmount_dead(state: &PathState, policy: &Policy) -> Option<Permit<Unmount>> {
    let (top, _) = state.dead_top().filter(|_| !policy.dry_run)?;
    Some(state.permit_unmount(top))
}

/// For a target or subPath that has our layer on it, and that kubelet is tearing down. A dry run
/// also undoes an earlier repair here, since the driver expects only its own mount there.
pub fn decide_remove_layer(state: &PathState) -> Option<Permit<Unmount>> {
    let top = state.top()?;
    state.has_floor().then(|| state.permit_unmount(top))
}

/// For a subPath of a pod in which kubelet has removed the layer from `outer`, another subPath's floor.
///
/// A layer also appears inside the floor of any subPath that holds its directory, and would keep
/// kubelet from unmounting that floor.
pub fn decide_remove_inner_layer(state: &PathState, outer: &Mount) -> Option<Permit<Unmount>> {
    let is_within = state
        .stack
        .first()?
        .root
        .as_ref()?
        .starts_with(outer.root.as_ref()?);
    decide_remove_layer(state).filter(|_| is_within)
}

/// For a target that the driver has just mounted, and that kubelet has not been told of yet.
///
/// Binds of one mount are peers, so a layer for one pod would appear in all of them. It would be
/// writable even where they are read-only, and would vanish from all when one pod ends.
pub fn decide_rebind(state: &PathState, has_peer: bool, policy: &Policy) -> Option<Permit<Rebind>> {
    match state.stack.as_slice() {
        [only] if only.medium == Medium::Remote && has_peer && !policy.dry_run => {
            Some(state.permit(Rebind(only.clone())))
        }
        _ => None,
    }
}

/// For a mount that a pod is about to be given. `Slow` means that it has not answered yet.
///
/// Some drivers say OK as soon as `/dev/fuse` is mounted, and leave the serving to a client that
/// may never come. As a layer, such a mount would turn the pod's errors into hangs.
pub fn require_usable(state: &PathState) -> RepairResult<&Mount> {
    let failed = |why: &str| Err(RepairError::Failed(why.to_owned()));
    match (state.top(), state.health) {
        (None, _) => failed("the driver mounted nothing"),
        (_, Some(Health::Dead(cause))) => failed(&format!("the fresh mount is dead too ({cause})")),
        (_, Some(Health::Hung)) => Err(RepairError::Unanswered),
        (_, Some(Health::Slow) | None) => failed("the fresh mount has not answered yet"),
        // The driver may have bound a directory whose own mount has gone. The pod would write to the host.
        (Some(top), _) if top.medium == Medium::Local => Err(RepairError::Rejected(
            "the driver mounted something of the host's".to_owned(),
        )),
        (Some(top), Some(Health::Healthy | Health::Forbidden)) => Ok(top),
    }
}

/// For a mount that a replay of ours made, at a path that no pod sees. `is_shown`: a pod that
/// stays has the same file system, and could lose it if the driver stopped its client.
pub fn decide_unmount_silent(
    state: &PathState,
    is_shown: bool,
    policy: &Policy,
) -> Option<Permit<Unmount>> {
    let is_silent = matches!(state.health, Some(Health::Slow | Health::Hung));
    let top = state.top().filter(|it| it.medium == Medium::Remote)?;
    (is_silent && !is_shown && !policy.dry_run).then(|| state.permit_unmount(top))
}

/// What becomes of a Publish when a mount of its volume is broken and could not be repaired.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PublishDecision {
    Forward,
    /// Forward it, and undo it unless [`require_usable`] then accepts the target.
    Try,
    Refuse,
}

/// `is_hosts`: what is mounted at the target is of the file system that kubelet's directories are on.
pub fn decide_publish(
    target: &PathState,
    is_hosts: bool,
    error: &RepairError,
    policy: &Policy,
) -> PublishDecision {
    match (target.top(), error) {
        _ if policy.dry_run => PublishDecision::Forward,
        // A driver would unmount a dead target, and could leave the host's directory in its place.
        (Some(_), _) if is_hosts || target.dead_top().is_some() => PublishDecision::Refuse,
        (Some(_), _) => PublishDecision::Forward,
        // Some drivers stage again by themselves, with the secrets of this very call.
        (None, RepairError::NoEntry(_) | RepairError::Rejected(_)) => PublishDecision::Try,
        (None, _) => PublishDecision::Refuse,
    }
}

/// What becomes of a Publish in which the driver has bound the empty staging directory itself, so
/// that the pod would write to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BareBindDecision {
    Report,
    Refuse,
    UnpublishAndRefuse,
}

/// `was_mounted`: the target had a mount before the call, so a running pod may be using it.
pub fn decide_bare_bind(was_mounted: bool, policy: &Policy) -> BareBindDecision {
    match was_mounted {
        _ if policy.dry_run => BareBindDecision::Report,
        true => BareBindDecision::Refuse,
        false => BareBindDecision::UnpublishAndRefuse,
    }
}
