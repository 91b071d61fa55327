//! NodeUnpublish and NodeUnstage: the driver finds what it left, and OK must be true.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use tonic::Code;

use super::entry::{Stage, Unpublishing};
use super::kubelet::{is_from_an_earlier_boot, spare_of};
use super::mounter::remove_directory;
use super::sidecar::{Answer, CallRefusal};
use super::{MountManager, VolumeGuard};
use crate::driver::code_of;
use crate::expiring_map::ExpiringMap;
use crate::proxy::{Failure, Reply, UnaryCall};
use crate::runtime::lock;
use crate::safety::{
    CLEAN_UP_TIME, LastUse, Medium, Now, RepairError, TeardownEvidence, VolumeId,
    decide_remove_layer, is_torn_down, printable,
};

/// Between the two tries that the driver gets at a path that is already clear.
const TRIES_APART: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Target,
    Staging,
}

/// Whether the driver has ended its work, in a way that a path with no mount could explain. Other
/// codes say that it may still be at work, or that it refuses the request on purpose.
fn has_failed(reply: &Result<Reply, Failure>) -> bool {
    matches!(
        code_of(reply),
        Code::Internal | Code::Unknown | Code::NotFound
    )
}

impl MountManager {
    /// The second of `paths` is the target as the call gives it.
    pub(super) async fn unpublish(
        &self,
        volume: &VolumeId,
        paths: (&Path, &str),
        call: &UnaryCall,
    ) -> Answer {
        let was_locked = self.locks.is_locked(volume);
        let answer = self.unpublish_locked(volume, paths, call).await;
        let may_be_locked = match &answer {
            Ok(reply) => code_of(reply) == Code::Aborted,
            Err(refusal) => matches!(refusal, CallRefusal::RepairError(_)),
        };
        if may_be_locked && (was_locked || self.locks.is_locked(volume)) {
            // Some drivers lock the whole volume, and a replay of ours may have had that lock.
            let _guard = self.locks.lock_volume(volume).await;
            return self.unpublish_locked(volume, paths, call).await;
        }
        answer
    }

    async fn unpublish_locked(
        &self,
        volume: &VolumeId,
        (target, named): (&Path, &str),
        call: &UnaryCall,
    ) -> Answer {
        let guard = &self.locks.lock_target(volume, target).await;
        // Retired first, so that no crash leaves us a pod to bring back.
        let mounted = self.mounts_at(target)?.top().map(|it| it.medium);
        let record = self.journal.update(volume, |entry| {
            let record = entry.targets.remove(target);
            let medium = record.as_ref().map(|it| it.medium).or(mounted);
            if medium.is_some() && !entry.has_staging_mount() {
                let is_disk = medium == Some(Medium::Local);
                entry
                    .unpublishing
                    .insert(target.to_owned(), Unpublishing { is_disk });
            }
            record
        });
        self.affected.set(volume, target, None);
        let was_repaired = record.map(|it| it.repaired.is_some());
        if was_repaired == Some(false) {
            // A silent mount that the pod was never given has nothing to write, so we do not wait.
            self.abandon_if_silent(&spare_of(target)).await?;
        } else if was_repaired == Some(true)
            && let Some(permit) =
                decide_remove_layer(&self.mounts_at(target)?, &self.context.policy)
        {
            self.mounter.unmount(permit).await?;
        }
        self.unpublish_spare(guard, target, named).await?;
        let reply = self.tear_down(guard, Role::Target, target, call).await?;
        if code_of(&reply) == Code::Ok {
            (self.journal).update(volume, |it| it.unpublishing.remove(target));
        }
        Ok(reply)
    }

    pub(super) async fn unstage(
        &self,
        guard: &VolumeGuard,
        path: &Path,
        call: &UnaryCall,
    ) -> Answer {
        let medium = self.mounts_at(path)?.top().map(|it| it.medium);
        // Never to be replayed; but until the driver has let go, a bare directory is not the volume.
        self.journal
            .update(&guard.volume, |entry| match &mut entry.stage {
                Some(stage) if stage.path == path => stage.request = None,
                unknown @ None if medium.is_some() => *unknown = Some(Stage::found(path, medium)),
                _ => {}
            });
        self.abandon_silent_replay(guard, path).await?;
        let reply = self.tear_down(guard, Role::Staging, path, call).await?;
        if code_of(&reply) == Code::Ok {
            self.journal.update(&guard.volume, |entry| {
                entry.stage.take_if(|it| it.path == path)
            });
        }
        Ok(reply)
    }

    /// Kubelet takes OK to mean that the disk may be detached, and the directory deleted.
    async fn tear_down(
        &self,
        guard: &VolumeGuard,
        role: Role,
        path: &Path,
        call: &UnaryCall,
    ) -> Answer {
        let found = self.mounts_at(path)?;
        if let Some(top) = found.top() {
            self.prober.answer(top).await;
        }
        // A dead mount is left for the driver at first, since some fail if there is none to unmount.
        let mut reply = self.send(call).await;
        if self.context.policy.dry_run {
            return Ok(reply);
        }
        match (found.top(), self.mounts_at(path)?.top()) {
            _ if code_of(&reply) == Code::Ok => {}
            (None, _) if has_failed(&reply) && self.is_clear(guard, role, path)? => {
                tokio::time::sleep(TRIES_APART).await;
                reply = self.send(call).await;
                if has_failed(&reply) && self.is_clear(guard, role, path)? {
                    // CSI has the driver remove a target, and kubelet does so too if this fails.
                    if role == Role::Target {
                        remove_directory(path).unwrap_or_default();
                    }
                    tracing::info!(volume = %guard.volume, reason = "already_unmounted", path = printable(&path.to_string_lossy()), "the driver fails for a path that is clear, so we answer OK");
                    reply = Ok(Reply::ok(&()));
                }
            }
            (Some(_), None) if has_failed(&reply) => self.note_time(&self.unfinished, path),
            // Others fail because they cannot look at a dead mount, or because it is busy.
            (Some(_), Some(_)) if has_failed(&reply) && self.clear(guard, path).await? => {
                reply = self.send(call).await;
            }
            _ => {}
        }
        if code_of(&reply) == Code::Ok {
            // A driver unmounts once, and may have laid a dead mount bare.
            self.clear(guard, path).await?;
            if !self.mounts_at(path)?.stack.is_empty() {
                return Err(CallRefusal::StillMounted);
            }
            lock(&self.unfinished).entries.remove(path);
            self.note_time(&self.finished, path);
        }
        Ok(reply)
    }

    fn note_time(&self, times: &Mutex<ExpiringMap<PathBuf, Now>>, path: &Path) {
        let (now, mut times) = (self.context.runtime.now(), lock(times));
        times.expire(now.instant, |since| !now.reached(*since + CLEAN_UP_TIME));
        times.entries.insert(path.to_owned(), now);
    }

    fn is_clear(&self, guard: &VolumeGuard, role: Role, path: &Path) -> Result<bool, RepairError> {
        let (table, entry) = (self.table()?, self.journal.entry(&guard.volume));
        let has_mounts = table.top(path).is_some() || table.beneath(path).next().is_some();
        let evidence = TeardownEvidence {
            has_mounts,
            // A look into a mount could hang.
            is_empty: !has_mounts && is_empty_or_absent(path),
            sees_host_mounts: table.holder(path).is_some_and(|it| it.peer_group.is_some()),
            last_use: match (role, entry.stage_at(path), entry.unpublishing.get(path)) {
                (Role::Staging, Some(stage), _) => LastUse::Staging(stage.staged()),
                (Role::Target, _, Some(&Unpublishing { is_disk })) => LastUse::Target { is_disk },
                (Role::Target, ..) if entry.has_staging_mount() => {
                    LastUse::Target { is_disk: false }
                }
                _ => LastUse::Unknown {
                    before_this_boot: is_from_an_earlier_boot(path),
                    torn_down_at: lock(&self.finished).entries.get(path).copied(),
                },
            },
            unfinished_since: lock(&self.unfinished).entries.get(path).copied(),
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
