//! Replays: the calls that we make to the driver in kubelet's place, from the journal's requests.

use std::path::Path;
use std::time::{Duration, Instant};

use prost::Message;
use tonic::Code;

use super::entry::SavedRequest;
use super::syscalls::make_directory;
use super::volume::LockedVolume;
use crate::csi::{self, NODE_UNPUBLISH};
use crate::proxy::{Failure, UnaryCall};
use crate::runtime::before;
use crate::safety::{Mount, Permit, RepairError, RepairResult, Restage, require_usable};
use crate::telemetry::code_name;

/// Half of what kubelet gives a call, since one may be waiting for the lock that the replay holds.
const TIMEOUT: Duration = Duration::from_secs(60);

impl LockedVolume<'_> {
    /// The mount at `path`, once it has answered a probe and so may be given to a pod.
    pub async fn usable(&self, path: &Path) -> RepairResult<Mount> {
        let mut state = self.mounts_at(path)?;
        if let Some(top) = state.top() {
            let has_waiters = || self.manager.locks.has_waiters(&self.id);
            state.health = Some(self.manager.prober.check_until_hung(top, has_waiters).await);
        }
        require_usable(&state).cloned()
    }

    pub async fn restage(
        &self,
        permit: Permit<Restage>,
        path: &Path,
        request: &SavedRequest,
    ) -> RepairResult<()> {
        self.manager.mounter.may_restage(permit, path, None)?;
        self.send_stage(path, request).await?;
        if self.top(path)?.is_none() {
            // The driver said OK and mounted nothing, because it remembers the volume as staged.
            self.undo_stage(request).await?;
            // The permit may be minutes old by now, so we check again that nothing is mounted.
            if self.top(path)?.is_none() {
                self.send_stage(path, request).await?;
            }
        }
        Ok(())
    }

    pub async fn send_stage(&self, path: &Path, request: &SavedRequest) -> RepairResult<()> {
        // Kubelet makes it before each call, and a driver may remove it after a failed one.
        make_directory(path).map_err(failed("make the staging directory"))?;
        self.call(csi::NODE_STAGE, &request.0).await
    }

    /// Waits for the staging mount of a replay to answer, and undoes the replay if it never does.
    pub async fn confirm_staging(
        &self,
        path: &Path,
        request: Option<&SavedRequest>,
    ) -> RepairResult<()> {
        let mount = self.usable(path).await;
        if mount == Err(RepairError::Unanswered)
            && self.abandon_if_silent(path).await?
            && let Some(request) = request
        {
            // This lets the driver stop its client. If it fails, kubelet's Unstage is still to come.
            let _ = self.undo_stage(request).await;
        }
        mount.map(|_| self.set_under_repair(path, false))
    }

    pub async fn undo_stage(&self, request: &SavedRequest) -> RepairResult<()> {
        let path = decode::<csi::NodeStageVolumeRequest>(request)?.staging_target_path;
        self.call(csi::NODE_UNSTAGE, &self.teardown_request(path))
            .await
    }

    pub async fn undo_publish(&self, named: &str) -> RepairResult<()> {
        self.call(NODE_UNPUBLISH, &self.teardown_request(named))
            .await
    }

    pub fn teardown_request(&self, path: impl Into<String>) -> Vec<u8> {
        let (volume_id, path) = (self.id.as_str().to_owned(), path.into());
        csi::NodeTeardownRequest { volume_id, path }.encode_to_vec()
    }

    pub async fn call(&self, method: &'static str, message: &[u8]) -> RepairResult<()> {
        require_ok(method, self.send(method, message).await?)
    }

    /// Only the status code is kept, because a driver's message can quote secret mount options.
    pub async fn send(&self, method: &'static str, message: &[u8]) -> RepairResult<Code> {
        let call = UnaryCall::to(method, message);
        let deadline = Some(Instant::now() + TIMEOUT);
        let sent = (self.manager.unanswered).send(&self.context.driver, &call, deadline);
        match before(deadline, sent).await {
            Some(Err(Failure::Unreachable(_))) => Err(RepairError::DriverDown),
            Some(reply) => Ok(crate::driver::code_of(&reply)),
            None => Ok(Code::DeadlineExceeded),
        }
    }
}

pub fn require_ok(method: &'static str, code: Code) -> RepairResult<()> {
    let (method, name) = (csi::method_name(method), code_name(code));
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

pub fn decode<M: Message + Default>(request: &SavedRequest) -> RepairResult<M> {
    M::decode(request.0.clone())
        .map_err(|_| RepairError::Failed("the journal's request is malformed".to_owned()))
}

pub fn failed(action: &str) -> impl FnOnce(nix::errno::Errno) -> RepairError {
    move |errno| RepairError::cannot(action, errno.desc())
}
