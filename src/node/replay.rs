//! The calls that we make to the driver in kubelet's place.

use std::path::Path;
use std::time::{Duration, Instant};

use prost::Message;
use tonic::Code;

use super::entry::SavedRequest;
use super::kubelet::spare_of;
use super::mounter::{make_directory, remove_directory};
use super::{MountManager, VolumeGuard};
use crate::csi;
use crate::proxy::{Failure, UnaryCall};
use crate::runtime::before;
use crate::safety::{Health, Medium, Mount, Permit, RepairError, Restage};
use crate::telemetry::code_name;

/// Half of what kubelet gives a call, which may be waiting for its turn behind this one.
const TIMEOUT: Duration = Duration::from_secs(60);

impl MountManager {
    pub(super) async fn restage(
        &self,
        permit: Permit<Restage>,
        path: &Path,
        request: &SavedRequest,
    ) -> Result<(), RepairError> {
        self.may_replay_at(path)?;
        self.mounter.may_restage(permit, path)?;
        let stage = async || {
            // Kubelet makes it before each call, and a driver may remove it after a failed one.
            make_directory(path).map_err(|errno| failed("make the staging directory", errno))?;
            self.call(csi::NODE_STAGE, &request.0).await
        };
        stage().await?;
        if self.mounts_at(path)?.stack.is_empty() {
            // The driver goes by its memory, which has the volume staged still.
            self.undo_stage(request).await?;
            // The permit is spent, and may be minutes old.
            if self.mounts_at(path)?.stack.is_empty() {
                stage().await?;
            }
        }
        Ok(())
    }

    /// Waits for the staging mount of a replay to answer, and undoes the replay if it never does.
    pub(super) async fn confirm_staging(
        &self,
        guard: &VolumeGuard,
        path: &Path,
        request: Option<&SavedRequest>,
    ) -> Result<(), RepairError> {
        let fresh = self.usable(guard, path).await;
        if fresh == Err(RepairError::Unanswered)
            && self.abandon_if_silent(path).await?
            && let Some(request) = request
        {
            // This lets the driver stop its client. If it fails, kubelet's Unstage is still to come.
            let _ = self.undo_stage(request).await;
        }
        fresh.map(|_| self.set_under_repair(guard, path, false))
    }

    async fn undo_stage(&self, request: &SavedRequest) -> Result<(), RepairError> {
        let asked: csi::NodeStageVolumeRequest = decoded(request)?;
        let undo = csi::NodeTeardownRequest {
            volume_id: asked.volume_id,
            path: asked.staging_target_path,
        };
        self.call(csi::NODE_UNSTAGE, &undo.encode_to_vec()).await
    }

    /// Has the driver publish beside `target`. It would unmount the target itself first.
    pub(super) async fn publish_spare(
        &self,
        guard: &VolumeGuard,
        target: &Path,
        request: &SavedRequest,
    ) -> Result<Mount, RepairError> {
        let (spare, asked) = (
            spare_of(target),
            decoded::<csi::NodePublishVolumeRequest>(request)?,
        );
        let state = self.observe(&spare).await?;
        if state.top().is_none_or(|it| it.medium != Medium::Remote) || state.dead_top().is_some() {
            self.may_replay_at(&spare)?;
            self.unpublish_spare(guard, target, &asked.target_path)
                .await?;
            // Should the call outlast us, this tells the pod's teardown to ask the driver about it.
            make_directory(&spare).map_err(|errno| failed("make our own directory", errno))?;
            let named = spare_of(&asked.target_path);
            let moved = csi::with_target(&request.0, &named.to_string_lossy());
            self.call(csi::NODE_PUBLISH, &moved).await?;
        }
        let fresh = self.usable(guard, &spare).await;
        if fresh == Err(RepairError::Unanswered) && self.abandon_if_silent(&spare).await? {
            self.unpublish_spare(guard, target, &asked.target_path)
                .await?;
        }
        fresh
    }

    /// `named` is `target` as kubelet, and so the driver, knows it.
    pub(super) async fn unpublish_spare(
        &self,
        guard: &VolumeGuard,
        target: &Path,
        named: &str,
    ) -> Result<(), RepairError> {
        let spare = spare_of(target);
        // With a mount on it, a look at the directory itself could hang.
        let exists = !self.mounts_at(&spare)?.stack.is_empty() || spare.symlink_metadata().is_ok();
        if !exists || self.context.policy.dry_run {
            return Ok(());
        }
        // A client that is only slow may be writing, and is left for its driver to end.
        if let Some(top) = self.mounts_at(&spare)?.top()
            && self.prober.check_until_hung(top, || false).await == Health::Hung
        {
            self.unmount_silent(&self.observe(&spare).await?, false)
                .await?;
        }
        let undo = unpublish_request(guard, &spare_of(named).to_string_lossy());
        let mut code = self.ask(csi::NODE_UNPUBLISH, &undo).await?;
        if self.clear(guard, &spare).await? && code != Code::Ok {
            code = self.ask(csi::NODE_UNPUBLISH, &undo).await?;
        }
        // Some drivers fail for a path with nothing on it, and would hold up the pod for ever. One
        // that is still at work, though, may be about to mount there.
        let is_at_work = matches!(
            code,
            Code::Aborted | Code::DeadlineExceeded | Code::Cancelled
        );
        if is_at_work || !self.mounts_at(&spare)?.stack.is_empty() {
            judge(csi::NODE_UNPUBLISH, code)?;
        }
        remove_directory(&spare).map_err(|errno| failed("remove our own directory", errno))
    }

    pub(super) async fn unpublish_at(
        &self,
        guard: &VolumeGuard,
        named: &str,
    ) -> Result<(), RepairError> {
        self.call(csi::NODE_UNPUBLISH, &unpublish_request(guard, named))
            .await
    }

    async fn call(&self, path: &'static str, message: &[u8]) -> Result<(), RepairError> {
        judge(path, self.ask(path, message).await?)
    }

    /// Only the status is kept: a driver's message can quote the mount options.
    async fn ask(&self, path: &'static str, message: &[u8]) -> Result<Code, RepairError> {
        let (call, deadline) = (UnaryCall::to(path, message), Some(Instant::now() + TIMEOUT));
        match before(deadline, call.send(&self.context.driver, deadline)).await {
            Some(Err(Failure::Unreachable(_))) => Err(RepairError::DriverDown),
            Some(reply) => Ok(crate::driver::code_of(&reply)),
            None => Ok(Code::DeadlineExceeded),
        }
    }
}

fn judge(path: &'static str, code: Code) -> Result<(), RepairError> {
    let (method, name) = (csi::method_name(path), code_name(code));
    let why = format!("{method} ended with {name}; see the driver's log");
    match code {
        Code::Ok => Ok(()),
        Code::InvalidArgument
        | Code::AlreadyExists
        | Code::FailedPrecondition
        | Code::PermissionDenied
        | Code::Unauthenticated => Err(RepairError::Rejected(why)),
        _ => Err(RepairError::Failed(why)),
    }
}

fn unpublish_request(guard: &VolumeGuard, named: &str) -> Vec<u8> {
    let request = csi::NodeTeardownRequest {
        volume_id: guard.volume.as_str().to_owned(),
        path: named.to_owned(),
    };
    request.encode_to_vec()
}

fn decoded<M: Message + Default>(request: &SavedRequest) -> Result<M, RepairError> {
    M::decode(request.0.clone())
        .map_err(|_| RepairError::Failed("the journal's request is malformed".to_owned()))
}

fn failed(what: &str, errno: nix::errno::Errno) -> RepairError {
    RepairError::Failed(format!("cannot {what}: {}", errno.desc()))
}
