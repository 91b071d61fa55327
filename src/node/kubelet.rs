//! Kubelet's directory: which paths are ours to touch, and what their names and files tell.

use std::fs::{self, File};
use std::io::{self, Read};

use std::path::{Component, Path, PathBuf};

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::table::MountTable;
use crate::safety::{NodeName, Uid, VolumeId};

const LONGEST_VOLUME_DATA: u64 = 64 << 10;

pub struct KubeletDir {
    /// As kubelet names it in requests.
    named: PathBuf,
    /// With symlinks resolved, as the mount table names it. Every path that we keep is under this.
    real: PathBuf,
}

/// The `vol_data.json` that kubelet writes beside a staging or target path.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeData {
    pub driver_name: String,
    pub volume_handle: VolumeId,
    pub node_name: Option<NodeName>,
}

/// The pod that a target belongs to.
pub struct PodVolume {
    pub pod: Uid,
    /// The PersistentVolume's name, or the name that the pod gives an inline volume.
    pub name: String,
    pub pod_directory: PathBuf,
}

impl KubeletDir {
    pub fn new(path: &Path) -> io::Result<Self> {
        let real = fs::canonicalize(path)?;
        if !real.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        let named = std::path::absolute(path)?;
        Ok(Self { named, real })
    }

    pub fn path(&self) -> &Path {
        &self.real
    }

    pub fn pods(&self) -> PathBuf {
        self.real.join("pods")
    }

    /// The mount table's name for `path`, if it is beneath the directory.
    pub fn resolve(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let strip = |root| path.as_ref().strip_prefix(root).ok();
        let inner = strip(&self.real).or_else(|| strip(&self.named))?;
        let mut components = inner.components().peekable();
        let plain =
            components.peek().is_some() && components.all(|it| matches!(it, Component::Normal(_)));
        plain.then(|| self.real.components().chain(inner.components()).collect())
    }

    fn components<'a>(&self, path: &'a Path) -> Option<Vec<&'a str>> {
        let inner = path.strip_prefix(&self.real).ok()?;
        inner.iter().map(|it| it.to_str()).collect()
    }

    pub fn is_staging(&self, path: &Path) -> bool {
        let components = self.components(path).unwrap_or_default();
        matches!(
            components[..],
            ["plugins", "kubernetes.io", "csi", _, _, "globalmount"]
        )
    }

    /// Where kubelet stages a volume.
    pub fn staging(&self, driver: &str, volume: &VolumeId) -> PathBuf {
        let digest = hex::encode(Sha256::digest(volume.as_str()));
        let plugin = self.real.join("plugins/kubernetes.io/csi").join(driver);
        plugin.join(digest).join("globalmount")
    }

    /// Whether the path is a raw block volume's. A teardown request has no field that tells.
    pub fn is_device(&self, path: &Path) -> bool {
        path.starts_with(self.real.join("plugins/kubernetes.io/csi/volumeDevices"))
    }

    pub fn pod_volume(&self, target: &Path) -> Option<PodVolume> {
        match self.components(target)?[..] {
            ["pods", pod, "volumes", "kubernetes.io~csi", name, "mount"] => Some(PodVolume {
                pod: Uid::new(pod),
                name: name.to_owned(),
                pod_directory: self.pods().join(pod),
            }),
            _ => None,
        }
    }

    /// The binds that kubelet has made of `target`, one for each use of `subPath`.
    pub fn sub_paths(&self, target: &Path, table: &MountTable) -> Vec<PathBuf> {
        let Some(it) = self.pod_volume(target) else {
            return Vec::new();
        };
        let directory = it.pod_directory.join("volume-subpaths").join(it.name);
        let paths = table.beneath(&directory).map(|it| it.path.clone());
        paths
            .filter(|it| it.ancestors().nth(2) == Some(&directory))
            .collect()
    }

    /// Whether `other` is in the directory of a pod, and not of the one that `path` is in.
    pub fn is_in_another_pod(&self, other: &Path, path: &Path) -> bool {
        let pods = self.pods();
        let pod = |it: &Path| Some(it.strip_prefix(&pods).ok()?.iter().next()?.to_owned());
        pod(other).is_some() && pod(other) != pod(path)
    }
}

fn data_file(path: &Path) -> PathBuf {
    path.with_file_name("vol_data.json")
}

pub fn volume_data(path: &Path) -> Option<VolumeData> {
    // If the file were a FIFO, a blocking open would never return.
    let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    let file = File::from(open(&data_file(path), flags, Mode::empty()).ok()?);
    serde_json::from_reader(io::BufReader::new(file.take(LONGEST_VOLUME_DATA))).ok()
}

/// Whether the `vol_data.json` beside `path` is older than this boot. Kubelet writes that file before
/// each Stage and Publish, so nothing has then been mounted at `path` since the boot.
pub fn is_from_an_earlier_boot(path: &Path) -> bool {
    let written = fs::symlink_metadata(data_file(path)).and_then(|it| it.modified());
    let age = written.ok().and_then(|it| it.elapsed().ok());
    let uptime = nix::sys::sysinfo::sysinfo().ok().map(|it| it.uptime());
    age.zip(uptime).is_some_and(|(age, uptime)| age > uptime)
}

/// For a path with nothing mounted on it: whether kubelet has cleaned up after its teardown.
pub fn is_abandoned(path: &Path) -> bool {
    let is_absent = |it: &Path| {
        fs::symlink_metadata(it).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    };
    is_absent(path) && is_absent(&data_file(path))
}

/// The spare path, at which the driver publishes again for a running pod. It is beside the target
/// because a driver may see only the pods' directories, and kubelet deletes no files in this one.
pub fn spare_of(target: impl AsRef<Path>) -> PathBuf {
    target.as_ref().with_added_extension("unstick")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolves_only_plain_paths_beneath_the_directory() {
        let kubelet = KubeletDir {
            named: "/var/kubelet".into(),
            real: "/data/kubelet".into(),
        };
        for path in ["/var/kubelet/a b/c", "/data/kubelet//a b/./c/"] {
            let resolved = kubelet.resolve(path).unwrap();
            assert_eq!(resolved.to_str(), Some("/data/kubelet/a b/c"));
        }
        for path in [
            "",
            "a",
            "/var/kubelet",
            "/var/kubelet2/a",
            "/var/kubelet/a/../../etc",
        ] {
            assert_eq!(kubelet.resolve(path), None, "{path}");
        }
    }
}
