//! What the machine that we run on can tell: kubelet's credentials, and its disks.

use std::fs;
use std::path::{Path, PathBuf};

/// Where kubeadm puts kubelet's kubeconfig, and where EKS, kOps and others do.
const KUBECONFIGS: [&str; 2] = ["etc/kubernetes/kubelet.conf", "var/lib/kubelet/kubeconfig"];

pub fn kubelet_kubeconfig(root: &Path) -> Option<PathBuf> {
    let mut paths = KUBECONFIGS.iter().map(|it| root.join(it));
    // A path that we may not look at is chosen too, so that the error names it.
    paths.find(|it| it.try_exists().unwrap_or(true))
}

/// The IDs of the EBS volumes that are attached as NVMe disks.
pub fn ebs_volumes(root: &Path) -> Vec<String> {
    let disks = fs::read_dir(root.join("sys/block")).into_iter().flatten();
    disks
        .filter_map(|disk| fs::read_to_string(disk.ok()?.path().join("device/serial")).ok())
        .filter_map(|serial| volume_id(&serial))
        .collect()
}

/// An EBS disk's serial number is its volume ID without the hyphen, padded with spaces.
pub fn volume_id(serial: &str) -> Option<String> {
    let hex = serial.trim().strip_prefix("vol")?.trim_start_matches('-');
    (!hex.is_empty() && hex.bytes().all(|it| it.is_ascii_hexdigit())).then(|| format!("vol-{hex}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_ebs_serial_names_a_volume() {
        for (serial, id) in [
            ("vol0123456789abcdef0\n", Some("vol-0123456789abcdef0")),
            ("vol0123abcd         \n", Some("vol-0123abcd")),
            ("AWS1A2B3C4D5E6F7G8H9\n", None),
            ("volume-7", None),
            ("vol", None),
        ] {
            assert_eq!(volume_id(serial).as_deref(), id, "{serial:?}");
        }
    }
}
