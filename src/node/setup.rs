//! NodeStage and NodePublish: the way is cleared first, and what the driver mounts is recorded.

use std::path::Path;

use tonic::Code;

use super::entry::{Origin, SavedRequest, Stage, Target};
use super::repair::Repair;
use super::sidecar::Answer;
use super::{MountManager, VolumeGuard};
use crate::csi;
use crate::driver::code_of;
use crate::proxy::UnaryCall;
use crate::safety::{
    Medium, Mount, MountFault, PublishDecision, RepairError, decide_publish, decide_rebind,
};

/// The paths of a NodePublish, as the mount table names them.
pub(super) struct PublishCall<'a> {
    pub staging: Option<&'a Path>,
    pub target: &'a Path,
    pub asked: &'a csi::NodePublishVolumeRequest,
}

impl MountManager {
    pub(super) async fn stage(&self, guard: &VolumeGuard, path: &Path, call: &UnaryCall) -> Answer {
        let record = |medium: Option<Medium>, request: Option<SavedRequest>| {
            self.journal.update(&guard.volume, |entry| {
                let old = entry.stage.take().filter(|it| it.path == path);
                let is_afresh = medium.is_some() && request.is_some();
                let under_repair = !is_afresh && old.as_ref().is_some_and(|it| it.under_repair);
                let (old_medium, old_request) = old.map(|it| (it.medium, it.request)).unzip();
                // A driver that goes by its memory says OK although the mount is gone.
                let medium = medium.or(old_medium.flatten());
                let request = request.or(old_request.flatten());
                entry.stage = Some(Stage {
                    path: path.to_owned(),
                    medium,
                    request: request.filter(|_| medium == Some(Medium::Remote)),
                    under_repair,
                });
            });
        };
        let medium = || Ok::<_, RepairError>(self.mounts_at(path)?.top().map(|it| it.medium));
        if let Some(medium) = medium()? {
            // From here on, a Publish knows that a bare directory is not the volume.
            record(Some(medium), None);
            self.abandon_silent_replay(guard, path).await?;
            self.clear(guard, path).await?;
        }
        let reply = self.send(call).await;
        if code_of(&reply) == Code::Ok {
            record(medium()?, Some(SavedRequest(call.message())));
        }
        Ok(reply)
    }

    pub(super) async fn publish(
        &self,
        guard: &VolumeGuard,
        publish: &PublishCall<'_>,
        call: &UnaryCall,
    ) -> Answer {
        let (target, dry_run) = (publish.target, self.context.policy.dry_run);
        let _own = self.locks.lock_target(&guard.volume, target).await;
        let was_mounted = self.mounts_at(target)?.top().cloned();
        let mut repair = Repair::begin(self, guard);
        if let Some(staging) = publish.staging {
            repair.staging(staging).await;
        }
        // Kubelet publishes again under running pods, and a driver would unmount a dead target.
        if let Some(top) = &was_mounted {
            self.record_target(guard, publish, top, call)?;
            repair.target(target).await;
        }
        let doubt = match repair.end() {
            Err(error) if !dry_run => match self.judge_publish(publish, &error).await? {
                PublishDecision::Forward => None,
                PublishDecision::Try => Some(error),
                PublishDecision::Refuse => return Err(error.into()),
            },
            _ => None,
        };

        let reply = self.send(call).await;
        if code_of(&reply) != Code::Ok {
            return Ok(reply);
        }
        if let Some(error) = doubt
            && self.usable(guard, target).await.is_err()
        {
            self.unmount_silent(&self.observe(target).await?, false)
                .await?;
            self.unpublish_at(guard, &publish.asked.target_path).await?;
            return Err(error.into());
        }
        let (state, table) = (self.mounts_at(target)?, self.table()?);
        let Some(top) = state.top() else {
            return Ok(reply);
        };
        if self.shows_bare_staging(guard, publish, top)? {
            if dry_run {
                tracing::warn!(volume = %guard.volume, reason = "no_entry", "the pod was given a bare directory");
                return Ok(reply);
            }
            if was_mounted.is_none() {
                self.unpublish_at(guard, &publish.asked.target_path).await?;
            }
            return Err(RepairError::NoEntry(MountFault::Missing).into());
        }
        self.record_target(guard, publish, top, call)?;
        let has_peer = was_mounted.is_none() && table.peers(top).next().is_some();
        if let Some(permit) = decide_rebind(&state, has_peer, &self.context.policy)
            && let Err(error) = self.mounter.rebind(permit).await
        {
            // If the driver's bind is still there, the pod loses no more than a later repair.
            if self.mounts_at(target)?.top() != Some(top) {
                return Err(error.into());
            }
            tracing::warn!(volume = %guard.volume, detail = %error, "the target shares its peer group");
        }
        Ok(reply)
    }

    async fn judge_publish(
        &self,
        publish: &PublishCall<'_>,
        error: &RepairError,
    ) -> Result<PublishDecision, RepairError> {
        let (state, table) = (self.observe(publish.target).await?, self.table()?);
        let host = publish.staging.and_then(|it| table.holder(it.parent()?));
        let is_hosts = state
            .top()
            .zip(host)
            .is_some_and(|(top, host)| top.device == host.device);
        Ok(decide_publish(&state, is_hosts, error))
    }

    fn record_target(
        &self,
        guard: &VolumeGuard,
        publish: &PublishCall<'_>,
        top: &Mount,
        call: &UnaryCall,
    ) -> Result<(), RepairError> {
        let table = self.table()?;
        let staged = publish.staging.and_then(|it| Some((it, table.top(it)?)));
        let bound = staged.filter(|(_, it)| it.device == top.device);
        self.journal.update(&guard.volume, |entry| {
            if let Some((path, mount)) = staged.filter(|(path, _)| entry.stage_at(path).is_none()) {
                entry.stage = Some(Stage::found(path, Some(mount.medium)));
            }
            let old = entry.targets.remove(publish.target);
            let repaired = old.as_ref().and_then(|it| it.repaired);
            let layered_sub_paths = old.as_ref().map(|it| it.layered_sub_paths.clone());
            let origin = match (old.map(|it| it.origin), bound.and(top.root.clone())) {
                (Some(kept @ Origin::Staging { .. }), _) => kept,
                (None, Some(root)) => Origin::Staging { root },
                // The latest request, since the tokens in it run out.
                (Some(Origin::Publish { .. }), _) | (None, None) => Origin::Publish {
                    request: (top.medium == Medium::Remote).then(|| SavedRequest(call.message())),
                },
            };
            let record = Target {
                medium: top.medium,
                restrictions: top.restrictions,
                origin,
                repaired,
                layered_sub_paths: layered_sub_paths.unwrap_or_default(),
            };
            entry.targets.insert(publish.target.to_owned(), record);
        });
        Ok(())
    }

    /// Where we did not see the Stage, this is the only sign that its mount has been lost.
    fn shows_bare_staging(
        &self,
        guard: &VolumeGuard,
        publish: &PublishCall<'_>,
        top: &Mount,
    ) -> Result<bool, RepairError> {
        let (entry, table) = (self.journal.entry(&guard.volume), self.table()?);
        Ok(publish.staging.is_some_and(|staging| {
            entry.stage_at(staging).is_none()
                && table.is_bind_of_bare(top, staging)
                && staging.read_dir().is_ok_and(|mut it| it.next().is_none())
        }))
    }
}
