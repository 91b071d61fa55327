//! What kubelet does for a CSI volume: its directories, its files and its calls.

use std::{
    collections::HashMap,
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use nix::mount::umount;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::time::sleep;
use tonic::Status;

use super::{Backend, DriverSpec, SECRET_KEY, mounts};
use crate::{
    client::CsiClient,
    csi::{
        volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume},
        *,
    },
    patiently,
};

const FIRST_BACK_OFF: Duration = Duration::from_millis(500);
pub(super) const VOL_DATA: &str = "vol_data.json";

/// A PersistentVolume. Its fields go into every request as they are.
#[derive(Clone, Debug)]
pub struct Volume {
    pub id: String,
    pub pv: String,
    pub backend: Backend,
    pub staging: PathBuf,
    pub context: HashMap<String, String>,
    pub publish_context: HashMap<String, String>,
    pub mount_flags: Vec<String>,
}

/// One pod's use of one volume.
#[derive(Clone, Debug)]
pub struct Pod {
    pub volume: Volume,
    /// `pods/<uid>`.
    pub dir: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
}

#[derive(Clone)]
pub struct FakeKubelet {
    pub root: PathBuf,
    pub driver: DriverSpec,
    /// The sidecar's, or the driver's own.
    pub socket: PathBuf,
    pub deadline: Duration,
}

impl Volume {
    /// The hexadecimal SHA-256 of its ID.
    pub fn digest(&self) -> String {
        hex_digest(&self.id)
    }

    fn is_block(&self) -> bool {
        matches!(self.backend, Backend::RawBlock(_))
    }

    fn capability(&self) -> Option<VolumeCapability> {
        let access_type = if self.is_block() {
            AccessType::Block(BlockVolume {})
        } else {
            let (fs_type, mount_flags) = (String::new(), self.mount_flags.clone());
            AccessType::Mount(MountVolume {
                fs_type,
                mount_flags,
            })
        };
        Some(VolumeCapability {
            access_type: Some(access_type),
            access_mode: Some(AccessMode {
                mode: Mode::MultiNodeMultiWriter.into(),
            }),
        })
    }
}

impl Pod {
    /// Binds `sub_path` of the volume, a directory or a file, for container `app`'s mount `index`.
    pub fn bind_sub_path(&self, sub_path: &str, index: usize) -> PathBuf {
        let (source, parent) = (self.target.join(sub_path), self.sub_paths());
        let bind = parent.join(index.to_string());
        fs::create_dir_all(parent).expect("a directory");
        if source.is_dir() {
            fs::create_dir(&bind).expect("a directory");
        } else {
            File::create(&bind).expect("a file");
        }
        mounts::bind(&source, &bind, false).expect("the subPath binds");
        bind
    }

    fn sub_paths(&self) -> PathBuf {
        self.dir
            .join("volume-subpaths")
            .join(&self.volume.pv)
            .join("app")
    }

    /// One attempt takes one layer off each bind, and stops at the first that has more.
    fn clean_sub_paths(&self) -> Result<(), Status> {
        let entries = fs::read_dir(self.sub_paths()).into_iter().flatten();
        let mut binds: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        binds.sort();
        for bind in binds {
            if mounts::is_mounted(&bind) {
                umount(&bind).map_err(std::io::Error::from)?;
            }
            if mounts::is_mounted(&bind) {
                return Err(Status::internal("a subPath is still mounted"));
            }
            fs::remove_dir(&bind).or_else(|_| fs::remove_file(&bind))?;
        }
        Ok(())
    }
}

impl FakeKubelet {
    /// What the real one gives each call.
    pub const DEADLINE: Duration = Duration::from_secs(120);

    /// Names a volume, and does nothing yet.
    pub fn volume(&self, id: &str, backend: Backend) -> Volume {
        let pv = format!("pv-{id}");
        let staging = match backend {
            Backend::RawBlock(_) => format!("volumeDevices/staging/{pv}"),
            _ => format!("{}/{}/globalmount", self.driver.name, hex_digest(id)),
        };
        Volume {
            id: id.to_owned(),
            pv,
            staging: self.plugin_dir().join(staging),
            context: backend.volume_context(),
            backend,
            publish_context: HashMap::new(),
            mount_flags: Vec::new(),
        }
    }

    /// Names a pod, and does nothing yet.
    pub fn pod(&self, volume: &Volume) -> Pod {
        let uid = format!("00000000-0000-4000-8000-{:012x}", fastrand::u64(..1 << 48));
        let (dir, pv) = (self.root.join("pods").join(&uid), &volume.pv);
        let target = if volume.is_block() {
            self.plugin_dir()
                .join(format!("volumeDevices/publish/{pv}/{uid}"))
        } else {
            dir.join(format!("volumes/kubernetes.io~csi/{pv}/mount"))
        };
        Pod {
            volume: volume.clone(),
            dir,
            target,
            read_only: false,
        }
    }

    /// Stages the volume if the driver stages, and publishes it to a first pod.
    pub async fn start_first_pod(&self, volume: &Volume) -> Pod {
        if self.driver.stages {
            self.stage(volume).await.expect("NodeStage succeeds");
        }
        self.start_pod(volume).await
    }

    /// Publishes only: kubelet remembers that it has staged, and does not check.
    pub async fn start_pod(&self, volume: &Volume) -> Pod {
        let pod = self.pod(volume);
        self.publish(&pod).await.expect("NodePublish succeeds");
        pod
    }

    /// Tears the pod's volume down, with retries, and removes the pod's directory.
    pub async fn delete_pod(&self, pod: &Pod) {
        with_retries("the pod's volume is torn down", async || {
            pod.clean_sub_paths()?;
            self.unpublish(pod).await
        })
        .await;
        assert_eq!(mounts::Table::ours().under(&pod.dir), []);
        if !pod.volume.is_block() {
            // Some drivers leave the empty target to kubelet.
            let _ = fs::remove_dir(&pod.target);
            // Kubelet never removes this directory recursively, so anything left would wedge the pod.
            fs::remove_file(pod.target.with_file_name(VOL_DATA)).expect("vol_data.json is there");
            fs::remove_dir(parent(&pod.target)).expect("nothing is left beside the target");
            fs::remove_dir_all(&pod.dir).expect("the pod's directory goes");
        }
    }

    /// As [`Self::delete_pod`], and then unstages.
    pub async fn delete_last_pod(&self, pod: &Pod) {
        self.delete_pod(pod).await;
        let volume = &pod.volume;
        if self.driver.stages {
            with_retries("the volume is unstaged", async || {
                self.unstage(volume).await
            })
            .await;
            fs::remove_dir(&volume.staging).expect("the staging directory is bare and empty");
            if !volume.is_block() {
                fs::remove_dir_all(parent(&volume.staging)).expect("its parent goes");
            }
        }
    }

    pub async fn stage(&self, volume: &Volume) -> Result<(), Status> {
        // The real one gives up here if the mount is dead. Other orchestrators make the call.
        let _ = fs::create_dir_all(&volume.staging);
        self.write_vol_data(volume, &volume.staging, json!({}));
        let message = NodeStageVolumeRequest {
            volume_id: volume.id.clone(),
            staging_target_path: text(&volume.staging),
            volume_capability: volume.capability(),
            secrets: self.secrets(),
            volume_context: volume.context.clone(),
            publish_context: volume.publish_context.clone(),
        };
        let client = self.dial();
        client
            .finish(client.node().node_stage_volume(client.request(message)))
            .await
            .map(drop)
    }

    pub async fn publish(&self, pod: &Pod) -> Result<(), Status> {
        let volume = &pod.volume;
        fs::create_dir_all(parent(&pod.target)).expect("the target's parent");
        let more = json!({
            "specVolID": volume.pv,
            "nodeName": self.driver.node_id,
            "attachmentID": format!("csi-{}", volume.digest()),
            "volumeLifecycleMode": "Persistent",
        });
        self.write_vol_data(volume, &pod.target, more);
        let staging = self.driver.stages.then(|| text(&volume.staging));
        let message = NodePublishVolumeRequest {
            volume_id: volume.id.clone(),
            staging_target_path: staging.unwrap_or_default(),
            target_path: text(&pod.target),
            volume_capability: volume.capability(),
            readonly: pod.read_only,
            secrets: self.secrets(),
            volume_context: volume.context.clone(),
            publish_context: volume.publish_context.clone(),
        };
        let client = self.dial();
        client
            .finish(client.node().node_publish_volume(client.request(message)))
            .await
            .map(drop)
    }

    pub async fn unpublish(&self, pod: &Pod) -> Result<(), Status> {
        let message = NodeUnpublishVolumeRequest {
            volume_id: pod.volume.id.clone(),
            target_path: text(&pod.target),
        };
        let client = self.dial();
        client
            .finish(client.node().node_unpublish_volume(client.request(message)))
            .await
            .map(drop)
    }

    pub async fn unstage(&self, volume: &Volume) -> Result<(), Status> {
        let message = NodeUnstageVolumeRequest {
            volume_id: volume.id.clone(),
            staging_target_path: text(&volume.staging),
        };
        let client = self.dial();
        client
            .finish(client.node().node_unstage_volume(client.request(message)))
            .await
            .map(drop)
    }

    /// Kubelet makes a new connection for every call.
    pub fn dial(&self) -> CsiClient {
        CsiClient::new(&self.socket).with_deadline(self.deadline)
    }

    fn plugin_dir(&self) -> PathBuf {
        self.root.join("plugins/kubernetes.io/csi")
    }

    fn secrets(&self) -> HashMap<String, String> {
        let secret = self.driver.secret.clone();
        secret
            .map(|it| (SECRET_KEY.to_owned(), it))
            .into_iter()
            .collect()
    }

    fn write_vol_data(&self, volume: &Volume, beside: &Path, mut data: Value) {
        if !volume.is_block() {
            data["driverName"] = json!(self.driver.name);
            data["volumeHandle"] = json!(volume.id);
            fs::write(beside.with_file_name(VOL_DATA), format!("{data}\n")).expect("vol_data.json");
        }
    }
}

async fn with_retries(what: &str, attempt: impl AsyncFn() -> Result<(), Status>) {
    let mut back_off = FIRST_BACK_OFF;
    patiently(what, async {
        while let Err(status) = attempt().await {
            eprintln!("kubelet will try again until {what}: {status}");
            sleep(back_off).await;
            back_off *= 2;
        }
    })
    .await;
}

fn hex_digest(text: &str) -> String {
    Sha256::digest(text)
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

fn parent(path: &Path) -> &Path {
    path.parent().expect("not the root")
}

fn text(path: &Path) -> String {
    path.to_str().expect("paths are UTF-8").to_owned()
}
