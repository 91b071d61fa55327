//! The calls that we make to the driver in kubelet's place.

use std::path::Path;
use std::time::{Duration, Instant};

use prost::Message;
use tonic::Code;

use super::entry::Request;
use super::kubelet::spare_of;
use super::mounter::{make_directory, remove_directory};
use super::{Steward, Turn};
use crate::csi;
use crate::proxy::{Failure, UnaryCall};
use crate::runtime::before;
use crate::safety::{Health, Medium, Mount, Permit, Restage, Trouble};
use crate::telemetry::code_name;

/// Half of what kubelet gives a call, which may be waiting for its turn behind this one.
const TIMEOUT: Duration = Duration::from_secs(60);

impl Steward {
    pub(super) async fn restage(
        &self,
        permit: Permit<Restage>,
        path: &Path,
        request: &Request,
    ) -> Result<(), Trouble> {
        self.may_replay_at(path)?;
        self.mounter.may_restage(permit, path)?;
        let stage = async || {
            // Kubelet makes it before each call, and a driver may remove it after a failed one.
            make_directory(path).map_err(|errno| failed("make the staging directory", errno))?;
            self.call(csi::NODE_STAGE, &request.0).await
        };
        stage().await?;
        if self.glance(path)?.stack.is_empty() {
            // The driver goes by its memory, which has the volume staged still.
            self.undo_stage(request).await?;
            // The permit is spent, and may be minutes old.
            if self.glance(path)?.stack.is_empty() {
                stage().await?;
            }
        }
        Ok(())
    }

    /// Waits for the staging mount of a replay to answer, and undoes the replay if it never does.
    pub(super) async fn confirm_staging(
        &self,
        turn: &Turn,
        path: &Path,
        request: Option<&Request>,
    ) -> Result<(), Trouble> {
        let fresh = self.usable(turn, path).await;
        if fresh == Err(Trouble::Unanswered)
            && self.give_up_on(path).await?
            && let Some(request) = request
        {
            // This lets the driver stop its client. If it fails, kubelet's Unstage is still to come.
            let _ = self.undo_stage(request).await;
        }
        fresh.map(|_| self.note_disturbed(turn, path, false))
    }

    async fn undo_stage(&self, request: &Request) -> Result<(), Trouble> {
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
        turn: &Turn,
        target: &Path,
        request: &Request,
    ) -> Result<Mount, Trouble> {
        let (spare, asked) = (
            spare_of(target),
            decoded::<csi::NodePublishVolumeRequest>(request)?,
        );
        let spot = self.observe(&spare).await?;
        if spot.top().is_none_or(|it| it.medium != Medium::Remote) || spot.death().is_some() {
            self.may_replay_at(&spare)?;
            self.unpublish_spare(turn, target, &asked.target_path)
                .await?;
            // Should the call outlast us, this tells the pod's teardown to ask the driver about it.
            make_directory(&spare).map_err(|errno| failed("make our own directory", errno))?;
            let named = spare_of(&asked.target_path);
            let moved = csi::with_target(&request.0, &named.to_string_lossy());
            self.call(csi::NODE_PUBLISH, &moved).await?;
        }
        let fresh = self.usable(turn, &spare).await;
        if fresh == Err(Trouble::Unanswered) && self.give_up_on(&spare).await? {
            self.unpublish_spare(turn, target, &asked.target_path)
                .await?;
        }
        fresh
    }

    /// `named` is `target` as kubelet, and so the driver, knows it.
    pub(super) async fn unpublish_spare(
        &self,
        turn: &Turn,
        target: &Path,
        named: &str,
    ) -> Result<(), Trouble> {
        let spare = spare_of(target);
        // With a mount on it, a look at the directory itself could hang.
        let exists = !self.glance(&spare)?.stack.is_empty() || spare.symlink_metadata().is_ok();
        if !exists || self.parts.policy.dry_run {
            return Ok(());
        }
        // A client that is only slow may be writing, and is left for its driver to end.
        if let Some(top) = self.glance(&spare)?.top()
            && self.prober.insist(top, || false).await == Health::Hung
        {
            self.withdraw(&self.observe(&spare).await?, false).await?;
        }
        let undo = unpublishing(turn, &spare_of(named).to_string_lossy());
        let mut code = self.ask(csi::NODE_UNPUBLISH, &undo).await?;
        if self.clear(turn, &spare).await? && code != Code::Ok {
            code = self.ask(csi::NODE_UNPUBLISH, &undo).await?;
        }
        // Some drivers fail for a path with nothing on it, and would hold up the pod for ever. One
        // that is still at work, though, may be about to mount there.
        let is_at_work = matches!(
            code,
            Code::Aborted | Code::DeadlineExceeded | Code::Cancelled
        );
        if is_at_work || !self.glance(&spare)?.stack.is_empty() {
            judge(csi::NODE_UNPUBLISH, code)?;
        }
        remove_directory(&spare).map_err(|errno| failed("remove our own directory", errno))
    }

    pub(super) async fn unpublish_at(&self, turn: &Turn, named: &str) -> Result<(), Trouble> {
        self.call(csi::NODE_UNPUBLISH, &unpublishing(turn, named))
            .await
    }

    async fn call(&self, path: &'static str, message: &[u8]) -> Result<(), Trouble> {
        judge(path, self.ask(path, message).await?)
    }

    /// Only the status is kept: a driver's message can quote the mount options.
    async fn ask(&self, path: &'static str, message: &[u8]) -> Result<Code, Trouble> {
        let (call, deadline) = (UnaryCall::to(path, message), Some(Instant::now() + TIMEOUT));
        match before(deadline, call.send(&self.parts.driver, deadline)).await {
            Some(Err(Failure::Unreachable(_))) => Err(Trouble::DriverDown),
            Some(reply) => Ok(crate::driver::code_of(&reply)),
            None => Ok(Code::DeadlineExceeded),
        }
    }
}

fn judge(path: &'static str, code: Code) -> Result<(), Trouble> {
    let (method, name) = (csi::method_name(path), code_name(code));
    let why = format!("{method} ended with {name}; see the driver's log");
    match code {
        Code::Ok => Ok(()),
        Code::InvalidArgument
        | Code::AlreadyExists
        | Code::FailedPrecondition
        | Code::PermissionDenied
        | Code::Unauthenticated => Err(Trouble::Rejected(why)),
        _ => Err(Trouble::Failed(why)),
    }
}

fn unpublishing(turn: &Turn, named: &str) -> Vec<u8> {
    let request = csi::NodeTeardownRequest {
        volume_id: turn.volume.as_str().to_owned(),
        path: named.to_owned(),
    };
    request.encode_to_vec()
}

fn decoded<M: Message + Default>(request: &Request) -> Result<M, Trouble> {
    M::decode(request.0.clone())
        .map_err(|_| Trouble::Failed("the journal's request is malformed".to_owned()))
}

fn failed(what: &str, errno: nix::errno::Errno) -> Trouble {
    Trouble::Failed(format!("cannot {what}: {}", errno.desc()))
}
