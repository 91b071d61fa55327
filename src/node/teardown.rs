//! NodeUnpublish and NodeUnstage. We remove our own mounts so that the driver finds only what it
//! made, and we answer OK only for a path that has nothing mounted on it.

use std::io::ErrorKind;
use std::path::Path;

use tonic::Code;

use super::entry::{Stage, Unpublishing};
use super::kubelet::{is_from_an_earlier_boot, spare_of};
use super::syscalls::remove_directory;
use super::volume::LockedVolume;
use super::{Answer, CallRefusal, MountManager};
use crate::driver::code_of;
use crate::proxy::{Failure, Reply, UnaryCall};
use crate::runtime::lock;
use crate::safety::{
    LastTeardown, LastUse, Medium, RepairResult, TEARDOWN_RETRY_PAUSE, TeardownEvidence, VolumeId,
    decide_remove_layer, is_torn_down, printable,
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum PathKind {
    Target,
    Staging,
}

/// What the journal says that our repairs have done at a target.
enum RepairHistory {
    /// The journal has no record, as when kubelet repeats the call, so no mount is known to be ours.
    Unknown,
    NeverRepaired,
    Repaired,
}

/// Whether the driver has ended its work, in a way that a path with no mount could explain. Other
/// codes say that it may still be at work, or that it refuses the request on purpose.
fn has_failed(reply: &Result<Reply, Failure>) -> bool {
    [Code::Internal, Code::Unknown, Code::NotFound].contains(&code_of(reply))
}

impl MountManager {
    /// `named` is `target` as kubelet spells it.
    pub(super) async fn unpublish(
        &self,
        id: &VolumeId,
        target: &Path,
        named: &str,
        call: &UnaryCall,
    ) -> Answer {
        let attempt = async || {
            let volume = self.lock_for(call, id, Some(target)).await?;
            volume.unpublish(target, named, call).await
        };
        let was_locked = self.locks.is_locked(id);
        let answer = attempt().await;
        let may_have_collided = match &answer {
            Ok(reply) => code_of(reply) == Code::Aborted,
            Err(refusal) => matches!(refusal, CallRefusal::Broken(_)),
        };
        if may_have_collided && (was_locked || self.locks.is_locked(id)) {
            // Some drivers lock the whole volume, and a replay of ours may have had that lock.
            let _volume_lock = self.lock_for(call, id, None).await?;
            return attempt().await;
        }
        answer
    }
}

impl LockedVolume<'_> {
    async fn unpublish(&self, target: &Path, named: &str, call: &UnaryCall) -> Answer {
        match self.forget_target(target)? {
            RepairHistory::Unknown => {}
            // A silent mount that the pod was never given has nothing to write, so we do not wait.
            RepairHistory::NeverRepaired => drop(self.abandon_if_silent(&spare_of(target)).await?),
            RepairHistory::Repaired => {
                self.restore_spare(target).await?;
                let state = self.mounts_at(target)?;
                if let Some(permit) = decide_remove_layer(&state) {
                    self.manager.mounter.unmount(permit).await?;
                }
            }
        }
        self.unpublish_spare(target, named).await?;
        let reply = self.tear_down(PathKind::Target, target, call).await?;
        if code_of(&reply) == Code::Ok {
            self.update(|entry| entry.unpublishing.remove(target));
        }
        Ok(reply)
    }

    /// This comes before any unmount, or after a crash we would mount the ending pod's volume again.
    fn forget_target(&self, target: &Path) -> RepairResult<RepairHistory> {
        let mounted = self.top(target)?.map(|it| it.medium);
        let record = self.update(|entry| {
            let record = entry.targets.remove(target);
            let medium = record.as_ref().map(|it| it.medium).or(mounted);
            if medium.is_some() && !entry.has_staging_mount() {
                let is_disk = medium == Some(Medium::Local);
                let pending = Unpublishing { is_disk };
                entry.unpublishing.insert(target.to_owned(), pending);
            }
            record
        });
        self.manager.affected.set(&self.id, target, None);
        Ok(match record {
            None => RepairHistory::Unknown,
            Some(it) if it.repaired.is_none() => RepairHistory::NeverRepaired,
            Some(_) => RepairHistory::Repaired,
        })
    }

    pub(super) async fn unstage(&self, path: &Path, call: &UnaryCall) -> Answer {
        let medium = self.top(path)?.map(|it| it.medium);
        // The request must never be replayed now. The record stays until the driver is done, so
        // that a Publish still knows that an empty directory there is not the volume.
        self.update(|entry| match &mut entry.stage {
            Some(stage) if stage.path == path => stage.request = None,
            unknown @ None if medium.is_some() => *unknown = Some(Stage::found(path, medium)),
            _ => {}
        });
        self.abandon_silent_replay(path).await?;
        let reply = self.tear_down(PathKind::Staging, path, call).await?;
        if code_of(&reply) == Code::Ok {
            self.update(|entry| entry.stage.take_if(|it| it.path == path));
        }
        Ok(reply)
    }

    /// Kubelet takes OK to mean that the disk may be detached, and the directory deleted.
    async fn tear_down(&self, kind: PathKind, path: &Path, call: &UnaryCall) -> Answer {
        let before = self.top(path)?;
        if let Some(top) = &before {
            // A probe that is under way would make the driver's unmount fail as busy.
            self.manager.prober.wait_for_pending(top).await;
        }
        // A dead mount is left for the driver at first, since some fail if there is none to unmount.
        let mut reply = self.forward(call).await;
        if self.context.policy.dry_run {
            return Ok(reply);
        }
        match (before, self.top(path)?) {
            _ if !has_failed(&reply) => {}
            (None, _) if self.is_clear(kind, path)? => {
                tokio::time::sleep(TEARDOWN_RETRY_PAUSE).await;
                reply = self.forward(call).await;
                if has_failed(&reply) && self.is_clear(kind, path)? {
                    // CSI has the driver remove a target. If we cannot, kubelet does it.
                    if kind == PathKind::Target {
                        let _ = remove_directory(path);
                    }
                    tracing::info!(volume = %self.id, reason = "already_unmounted", path = printable(&path.to_string_lossy()), "the driver fails for a path that is clear, so we answer OK");
                    reply = Ok(Reply::ok(&()));
                }
            }
            (Some(_), None) => self.record_teardown(path, false),
            // Some drivers fail because they cannot look at a dead mount, or because it is busy.
            (Some(_), Some(_)) if self.unmount_dead(path).await? => {
                reply = self.forward(call).await
            }
            _ => {}
        }
        if code_of(&reply) == Code::Ok {
            // A driver unmounts only once, and there may have been a dead mount below that one.
            self.unmount_dead(path).await?;
            if self.top(path)?.is_some() {
                return Err(CallRefusal::StillMounted);
            }
            self.record_teardown(path, true);
        }
        Ok(reply)
    }

    fn record_teardown(&self, path: &Path, is_finished: bool) {
        let (at, mut all) = (self.context.runtime.now(), lock(&self.manager.teardowns));
        all.expire(at.instant, |it| it.is_recent(at));
        all.entries
            .insert(path.to_owned(), LastTeardown { at, is_finished });
    }

    fn is_clear(&self, kind: PathKind, path: &Path) -> RepairResult<bool> {
        let (table, entry) = (self.table()?, self.entry());
        let has_mounts = table.top(path).is_some() || table.beneath(path).next().is_some();
        let is_disk = entry.unpublishing.get(path).map(|it| it.is_disk);
        // A disk behind a staging mount stays attached until the Unstage, whatever becomes of a target.
        let is_disk = is_disk.or(entry.has_staging_mount().then_some(false));
        let evidence = TeardownEvidence {
            has_mounts,
            // A look into a mount could hang.
            is_empty: !has_mounts && is_empty_or_absent(path),
            sees_host_mounts: table.is_shared(path),
            last_use: match (kind, entry.stage_at(path), is_disk) {
                (PathKind::Staging, Some(stage), _) => LastUse::Staging {
                    medium: stage.medium,
                    under_repair: stage.under_repair,
                },
                (PathKind::Target, _, Some(is_disk)) => LastUse::Target { is_disk },
                _ => LastUse::Unknown {
                    before_this_boot: is_from_an_earlier_boot(path),
                },
            },
            last_teardown: lock(&self.manager.teardowns).entries.get(path).copied(),
            read_at: self.context.runtime.now(),
        };
        Ok(is_torn_down(&evidence, &self.context.policy))
    }
}

fn is_empty_or_absent(path: &Path) -> bool {
    match path.read_dir() {
        Ok(mut entries) => entries.next().is_none(),
        Err(error) => error.kind() == ErrorKind::NotFound,
    }
}
