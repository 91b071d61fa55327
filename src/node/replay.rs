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
use crate::host::before;
use crate::proxy::{Failure, UnaryCall};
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
        self.mounter.may_restage(permit, path)?;
        let stage = async || {
            // Kubelet makes it before each call, and a driver may remove it after a failed one.
            make_directory(path).map_err(|errno| failed("make the staging directory", errno))?;
            self.call(csi::NODE_STAGE, &request.0).await
        };
        stage().await?;
        if self.glance(path)?.stack.is_empty() {
            // The driver goes by its memory, which has the volume staged still.
            let asked: csi::NodeStageVolumeRequest = decoded(request)?;
            let undo = csi::NodeTeardownRequest {
                volume_id: asked.volume_id,
                path: asked.staging_target_path,
            };
            self.call(csi::NODE_UNSTAGE, &undo.encode_to_vec()).await?;
            // The permit is spent, and may be minutes old.
            if self.glance(path)?.stack.is_empty() {
                stage().await?;
            }
        }
        self.usable(path).await.map(drop)
    }

    /// Has the driver publish beside `target`. It would unmount the target itself first.
    pub(super) async fn publish_spare(
        &self,
        turn: &Turn,
        target: &Path,
        request: &Request,
    ) -> Result<Mount, Trouble> {
        let spare = spare_of(target);
        let spot = self.observe(&spare).await?;
        if spot.top().is_some_and(|it| it.medium == Medium::Remote) && spot.death().is_none() {
            return self.usable(&spare).await;
        }
        let asked: csi::NodePublishVolumeRequest = decoded(request)?;
        self.unpublish_spare(turn, target, &asked.target_path)
            .await?;
        let named = spare_of(&asked.target_path);
        let moved = csi::with_target(&request.0, &named.to_string_lossy());
        self.call(csi::NODE_PUBLISH, &moved).await?;
        self.usable(&spare).await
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
        self.clear(turn, &spare).await?;
        match self
            .unpublish_at(turn, &spare_of(named).to_string_lossy())
            .await
        {
            // Some drivers fail for a path with nothing on it, and would hold up the pod for ever.
            Err(Trouble::Failed(_) | Trouble::Rejected(_))
                if self.glance(&spare)?.stack.is_empty() => {}
            result => result?,
        }
        remove_directory(&spare).map_err(|errno| failed("remove our own directory", errno))
    }

    pub(super) async fn unpublish_at(&self, turn: &Turn, named: &str) -> Result<(), Trouble> {
        let undo = csi::NodeTeardownRequest {
            volume_id: turn.volume.as_str().to_owned(),
            path: named.to_owned(),
        };
        self.call(csi::NODE_UNPUBLISH, &undo.encode_to_vec()).await
    }

    /// The mount at `path`, if it is fit to be given to a pod.
    pub(super) async fn usable(&self, path: &Path) -> Result<Mount, Trouble> {
        let mut spot = self.observe(path).await?;
        let flaw = match (spot.stack.pop(), spot.health) {
            (None, _) => "the driver mounted nothing".to_owned(),
            (_, Some(Health::Dead(death))) => format!("the fresh mount is dead too ({death})"),
            (_, Some(Health::Hung)) => "the fresh mount hangs".to_owned(),
            // Such as a bind of a directory whose own mount has gone: the pod would write to the host.
            (Some(mount), _) if mount.medium == Medium::Local => {
                return Err(Trouble::Rejected(
                    "the driver mounted something of the host's".to_owned(),
                ));
            }
            (Some(mount), _) => return Ok(mount),
        };
        Err(Trouble::Failed(flaw))
    }

    /// Only the status is kept: a driver's message can quote the mount options.
    async fn call(&self, path: &'static str, message: &[u8]) -> Result<(), Trouble> {
        let (call, deadline) = (UnaryCall::to(path, message), Some(Instant::now() + TIMEOUT));
        let code = match before(deadline, call.send(&self.parts.driver, deadline)).await {
            Some(Err(Failure::Unreachable(_))) => return Err(Trouble::DriverDown),
            Some(reply) => crate::driver::code_of(&reply),
            None => Code::DeadlineExceeded,
        };
        let method = csi::method_name(path);
        let why = format!(
            "{method} ended with {}; see the driver's log",
            code_name(code)
        );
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
}

fn decoded<M: Message + Default>(request: &Request) -> Result<M, Trouble> {
    M::decode(request.0.clone())
        .map_err(|_| Trouble::Failed("the journal's request is malformed".to_owned()))
}

fn failed(what: &str, errno: nix::errno::Errno) -> Trouble {
    Trouble::Failed(format!("cannot {what}: {}", errno.desc()))
}
