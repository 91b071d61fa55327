//! NodeStage and NodePublish. Dead mounts are dealt with first, and what the driver mounts is recorded.

use std::path::Path;

use tonic::Code;

use super::Answer;
use super::entry::{Origin, SavedRequest, Stage, Target};
use super::kubelet::volume_data;
use super::repair::Repair;
use super::volume::LockedVolume;
use crate::driver::code_of;
use crate::proxy::UnaryCall;
use crate::safety::{
    BareBindDecision, Medium, Mount, MountFault, PublishDecision, RepairError, RepairResult,
    decide_bare_bind, decide_publish, decide_rebind,
};

/// A NodePublish, with its paths as the mount table spells them.
pub struct PublishCall<'a> {
    pub call: &'a UnaryCall,
    pub staging: Option<&'a Path>,
    pub target: &'a Path,
    /// The target as kubelet spells it.
    pub named_target: &'a str,
    pub is_read_only: bool,
}

impl LockedVolume<'_> {
    pub(super) async fn stage(&self, path: &Path, call: &UnaryCall) -> Answer {
        if let Some(top) = self.top(path)? {
            // With this record, a Publish knows that an empty directory there is not the volume.
            self.record_stage(path, Some(top.medium), None);
            self.abandon_silent_replay(path).await?;
            // While pods have the read-only file system, a second mount would be read-only too.
            if top.medium == Medium::Remote || !self.observe(path).await?.has_turned_read_only() {
                self.unmount_dead(path).await?;
            }
        }
        if self.table()?.at_or_beneath(path).is_none() {
            self.check_disk(&call.message()).await?;
        }
        let reply = self.forward(call).await;
        if code_of(&reply) == Code::Ok {
            let medium = self.top(path)?.map(|it| it.medium);
            self.record_stage(path, medium, Some(SavedRequest(call.message())));
            self.update_stage(|it| it.restaging = false);
            self.record_file_system(path).await?;
        }
        Ok(reply)
    }

    fn record_stage(&self, path: &Path, medium: Option<Medium>, request: Option<SavedRequest>) {
        let has_mount = self
            .table()
            .is_ok_and(|it| it.at_or_beneath(path).is_some());
        self.update(|entry| {
            entry.stage.take_if(|it| it.path != path);
            let stage = entry.stage.get_or_insert_with(|| Stage::found(path, None));
            if medium.is_some() && request.is_some() {
                stage.under_repair = false;
            }
            // A driver that remembers the volume as staged says OK although the mount is gone.
            stage.medium = medium.or(stage.medium);
            let request = request.or(stage.request.take());
            stage.request = request.filter(|_| has_mount || stage.medium.is_some());
        });
    }

    pub(super) async fn publish(&self, publish: &PublishCall<'_>) -> Answer {
        let (target, policy) = (publish.target, &self.context.policy);
        let _target_lock = (self.manager.lock_for(publish.call, &self.id, Some(target))).await?;
        let was_mounted = self.top(target)?;
        let unrepaired = match self.only_reads_stopped_disk(publish).await? {
            true => None,
            false => self.repair_before(publish, was_mounted.as_ref()).await?,
        };

        let reply = self.forward(publish.call).await;
        if code_of(&reply) != Code::Ok {
            return Ok(reply);
        }
        if let Some(error) = unrepaired
            && self.usable(target).await.is_err()
        {
            self.unmount_silent(target).await?;
            self.undo_publish(publish.named_target).await?;
            return Err(error.into());
        }
        let (state, table) = (self.mounts_at(target)?, self.table()?);
        let Some(top) = state.top() else {
            return Ok(reply);
        };
        // If we did not see the Stage, a bind of its empty directory is the only sign that the
        // staging mount has been lost.
        if let Some(staging) = publish.staging
            && self.entry().stage_at(staging).is_none()
            && table.is_bind_of_bare(top, staging)
            && staging.read_dir().is_ok_and(|mut it| it.next().is_none())
        {
            match decide_bare_bind(was_mounted.is_some(), policy) {
                BareBindDecision::Report => {
                    tracing::warn!(volume = %self.id, reason = "no_entry", "the pod was given a bare directory");
                    return Ok(reply);
                }
                BareBindDecision::Refuse => {}
                BareBindDecision::UnpublishAndRefuse => {
                    self.undo_publish(publish.named_target).await?
                }
            }
            return Err(RepairError::NoEntry(MountFault::Missing).into());
        }
        self.record_target(publish, top)?;
        let has_peer = was_mounted.is_none() && table.peers(top).next().is_some();
        if let Some(permit) = decide_rebind(&state, has_peer, policy)
            && let Err(error) = self.manager.mounter.rebind(permit).await
        {
            // If the driver's bind is still there the pod works, and only a later repair may not.
            if self.top(target)?.as_ref() != Some(top) {
                return Err(error.into());
            }
            tracing::warn!(volume = %self.id, detail = %error, "the target shares its peer group");
        }
        Ok(reply)
    }

    /// A disk that the kernel has made read-only still serves a pod that only reads.
    async fn only_reads_stopped_disk(&self, publish: &PublishCall<'_>) -> RepairResult<bool> {
        let table = self.table()?;
        let staged = publish.staging.and_then(|it| table.at_or_beneath(it));
        let Some(disk) = staged.filter(|it| it.medium == Medium::Local) else {
            return Ok(false);
        };
        Ok(self.observe(&disk.path).await?.has_turned_read_only()
            && (publish.is_read_only || self.pod_only_reads(publish.target).await == Some(true)))
    }

    /// The request does not tell if only the pod's containers mount the volume read-only.
    async fn pod_only_reads(&self, target: &Path) -> Option<bool> {
        let (client, volume) = (
            self.context.pod_client.as_ref()?,
            self.context.kubelet.pod_volume(target)?,
        );
        let pods = client.on(&volume_data(target)?.node_name?).await.ok()?;
        Some(
            client
                .of(&pods, &volume.pod, &volume.name)
                .await
                .ok()??
                .only_reads,
        )
    }

    /// Fails if the call must be refused. `Some` is the error to answer with if the target does not
    /// work after the driver's try.
    async fn repair_before(
        &self,
        publish: &PublishCall<'_>,
        top: Option<&Mount>,
    ) -> RepairResult<Option<RepairError>> {
        let mut repair = Repair::for_call(self);
        if let Some(staging) = publish.staging {
            if top.is_none() {
                let message = publish.call.message();
                self.prepare_staging(staging, publish.target, &message)
                    .await?;
            }
            repair.staging(staging).await;
        }
        // Kubelet publishes again under running pods, and a driver would unmount a dead target.
        if let Some(top) = top {
            self.record_target(publish, top)?;
            repair.target(publish.target).await;
        }
        let Err(error) = repair.end() else {
            return Ok(None);
        };
        let (state, table) = (self.observe(publish.target).await?, self.table()?);
        let host = publish.staging.and_then(|it| table.holder(it.parent()?));
        let both = host.zip(state.top());
        let is_hosts = both.is_some_and(|(host, top)| host.device == top.device);
        match decide_publish(&state, is_hosts, &error, &self.context.policy) {
            PublishDecision::Forward => Ok(None),
            PublishDecision::Try => Ok(Some(error)),
            PublishDecision::Refuse => Err(error),
        }
    }

    fn record_target(&self, publish: &PublishCall<'_>, top: &Mount) -> RepairResult<()> {
        let table = self.table()?;
        let staged = publish.staging.and_then(|it| table.top(it));
        let is_bind = staged.is_some_and(|it| it.device == top.device);
        let bound_root = top.root.clone().filter(|_| is_bind);
        let request = (top.medium == Medium::Remote).then(|| SavedRequest(publish.call.message()));
        self.update(|entry| {
            if let Some(mount) = staged.filter(|it| entry.stage_at(&it.path).is_none()) {
                entry.stage = Some(Stage::found(&mount.path, Some(mount.medium)));
            }
            let old = entry.targets.remove(publish.target);
            let origin = match (old.as_ref().map(|it| &it.origin), bound_root) {
                (Some(kept @ Origin::Staging { .. }), _) => kept.clone(),
                (None, Some(root)) => Origin::Staging { root },
                // We keep the latest request, since the tokens in an older one expire.
                (Some(Origin::Publish { .. }), _) | (None, None) => Origin::Publish { request },
            };
            let record = Target {
                medium: top.medium,
                restrictions: top.restrictions,
                origin,
                repaired: old.as_ref().and_then(|it| it.repaired),
                layered_sub_paths: old.map(|it| it.layered_sub_paths).unwrap_or_default(),
            };
            entry.targets.insert(publish.target.to_owned(), record);
        });
        Ok(())
    }
}
