//! NodeUnpublish and NodeUnstage: the driver finds what it left, and OK must be true.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use tonic::Code;

use super::entry::{Leaving, Stage};
use super::kubelet::{is_from_an_earlier_boot, spare_of};
use super::mounter::remove_directory;
use super::sidecar::{Answer, Refusal};
use super::{Steward, Turn};
use crate::driver::code_of;
use crate::expiring_map::ExpiringMap;
use crate::proxy::{Failure, Reply, UnaryCall};
use crate::runtime::lock;
use crate::safety::{
    CLEAN_UP_TIME, LastUse, Medium, Now, Remains, Trouble, VolumeId, decide_uncovering,
    is_torn_down, printable,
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

impl Steward {
    /// The second of `paths` is the target as the call gives it.
    pub(super) async fn unpublish(
        &self,
        volume: &VolumeId,
        paths: (&Path, &str),
        call: &UnaryCall,
    ) -> Answer {
        let was_taken = self.turns.is_taken(volume);
        let answer = self.unpublish_in_turn(volume, paths, call).await;
        let may_be_locked = match &answer {
            Ok(reply) => code_of(reply) == Code::Aborted,
            Err(refusal) => matches!(refusal, Refusal::Trouble(_)),
        };
        if may_be_locked && (was_taken || self.turns.is_taken(volume)) {
            // Some drivers lock the whole volume, and a replay of ours may have had that lock.
            let _turn = self.turns.of_volume(volume).await;
            return self.unpublish_in_turn(volume, paths, call).await;
        }
        answer
    }

    async fn unpublish_in_turn(
        &self,
        volume: &VolumeId,
        (target, named): (&Path, &str),
        call: &UnaryCall,
    ) -> Answer {
        let turn = &self.turns.of_target(volume, target).await;
        // Retired first, so that no crash leaves us a pod to bring back.
        let mounted = self.glance(target)?.top().map(|it| it.medium);
        let record = self.journal.update(volume, |entry| {
            let record = entry.targets.remove(target);
            let medium = record.as_ref().map(|it| it.medium).or(mounted);
            if medium.is_some() && !entry.has_staging_mount() {
                let is_disk = medium == Some(Medium::Local);
                entry.leaving.insert(target.to_owned(), Leaving { is_disk });
            }
            record
        });
        self.concerns.set(volume, target, None);
        let was_mended = record.map(|it| it.mending.is_some());
        if was_mended == Some(false) {
            // A silent mount that the pod was never given has nothing to write, so we do not wait.
            self.give_up_on(&spare_of(target)).await?;
        } else if was_mended == Some(true)
            && let Some(permit) = decide_uncovering(&self.glance(target)?, &self.parts.policy)
        {
            self.mounter.unmount(permit).await?;
        }
        self.unpublish_spare(turn, target, named).await?;
        let reply = self.tear_down(turn, Role::Target, target, call).await?;
        if code_of(&reply) == Code::Ok {
            (self.journal).update(volume, |it| it.leaving.remove(target));
        }
        Ok(reply)
    }

    pub(super) async fn unstage(&self, turn: &Turn, path: &Path, call: &UnaryCall) -> Answer {
        let medium = self.glance(path)?.top().map(|it| it.medium);
        // Never to be replayed; but until the driver has let go, a bare directory is not the volume.
        self.journal
            .update(&turn.volume, |entry| match &mut entry.stage {
                Some(stage) if stage.path == path => stage.request = None,
                unknown @ None if medium.is_some() => *unknown = Some(Stage::found(path, medium)),
                _ => {}
            });
        self.give_up_on_replay(turn, path).await?;
        let reply = self.tear_down(turn, Role::Staging, path, call).await?;
        if code_of(&reply) == Code::Ok {
            self.journal.update(&turn.volume, |entry| {
                entry.stage.take_if(|it| it.path == path)
            });
        }
        Ok(reply)
    }

    /// Kubelet takes OK to mean that the disk may be detached, and the directory deleted.
    async fn tear_down(&self, turn: &Turn, role: Role, path: &Path, call: &UnaryCall) -> Answer {
        let found = self.glance(path)?;
        if let Some(top) = found.top() {
            self.prober.answer(top).await;
        }
        // A dead mount is left for the driver at first, since some fail if there is none to unmount.
        let mut reply = self.send(call).await;
        if self.parts.policy.dry_run {
            return Ok(reply);
        }
        match (found.top(), self.glance(path)?.top()) {
            _ if code_of(&reply) == Code::Ok => {}
            (None, _) if has_failed(&reply) && self.is_clear(turn, role, path)? => {
                tokio::time::sleep(TRIES_APART).await;
                reply = self.send(call).await;
                if has_failed(&reply) && self.is_clear(turn, role, path)? {
                    // CSI has the driver remove a target, and kubelet does so too if this fails.
                    if role == Role::Target {
                        remove_directory(path).unwrap_or_default();
                    }
                    tracing::info!(volume = %turn.volume, reason = "already_unmounted", path = printable(&path.to_string_lossy()), "the driver fails for a path that is clear, so we answer OK");
                    reply = Ok(Reply::ok(&()));
                }
            }
            (Some(_), None) if has_failed(&reply) => self.note_time(&self.unfinished, path),
            // Others fail because they cannot look at a dead mount, or because it is busy.
            (Some(_), Some(_)) if has_failed(&reply) && self.clear(turn, path).await? => {
                reply = self.send(call).await;
            }
            _ => {}
        }
        if code_of(&reply) == Code::Ok {
            // A driver unmounts once, and may have laid a dead mount bare.
            self.clear(turn, path).await?;
            if !self.glance(path)?.stack.is_empty() {
                return Err(Refusal::StillMounted);
            }
            lock(&self.unfinished).entries.remove(path);
            self.note_time(&self.finished, path);
        }
        Ok(reply)
    }

    fn note_time(&self, times: &Mutex<ExpiringMap<PathBuf, Now>>, path: &Path) {
        let (now, mut times) = (self.parts.runtime.now(), lock(times));
        times.expire(now.instant, |since| !now.reached(*since + CLEAN_UP_TIME));
        times.entries.insert(path.to_owned(), now);
    }

    fn is_clear(&self, turn: &Turn, role: Role, path: &Path) -> Result<bool, Trouble> {
        let (table, entry) = (self.table()?, self.journal.entry(&turn.volume));
        let has_mounts = table.top(path).is_some() || table.beneath(path).next().is_some();
        let remains = Remains {
            has_mounts,
            // A look into a mount could hang.
            is_empty: !has_mounts && is_empty_or_absent(path),
            is_in_view: table.holder(path).is_some_and(|it| it.peer_group.is_some()),
            last_use: match (role, entry.stage_at(path), entry.leaving.get(path)) {
                (Role::Staging, Some(stage), _) => LastUse::Staging(stage.staged()),
                (Role::Target, _, Some(&Leaving { is_disk })) => LastUse::Target { is_disk },
                (Role::Target, ..) if entry.has_staging_mount() => {
                    LastUse::Target { is_disk: false }
                }
                _ => LastUse::Unknown {
                    before_this_boot: is_from_an_earlier_boot(path),
                    torn_down_at: lock(&self.finished).entries.get(path).copied(),
                },
            },
            unfinished_since: lock(&self.unfinished).entries.get(path).copied(),
            read_at: self.parts.runtime.now(),
        };
        Ok(is_torn_down(&remains, &self.parts.policy))
    }
}

fn is_empty_or_absent(path: &Path) -> bool {
    match path.read_dir() {
        Ok(mut entries) => entries.next().is_none(),
        Err(error) => error.kind() == ErrorKind::NotFound,
    }
}
