//! The kernel's NFS and SMB clients, with their servers in the same machine.

use std::{fs, path::PathBuf};

use testbed::{
    eventually,
    node::{Backend, Container, Method, NodeBed, Pod, Propagation, Setup, Share, mounts},
};

use crate::{machine::sh, scene::*};

const STOP_NFS: &str = "rpc.nfsd 0; exportfs -f";
const START_NFS: &str = "rpc.nfsd --no-nfs-version 3 --grace-time 10 --lease-time 10";

fn storage(name: &str) -> PathBuf {
    scratch("export").join(name).join("data")
}

/// Each share is a file system, whose handles hold the `fsid` that it is exported with.
fn start_nfs_server() {
    sh(r#"mkdir "$TMPDIR/export"; cd "$TMPDIR/export"
        for it in at-stage at-publish; do mkdir $it; mount -t tmpfs share $it; mkdir -p $it/data/sub; done
        modprobe nfsd; mount -t nfsd nfsd /proc/fs/nfsd; rpc.mountd --no-nfs-version 3"#);
    export(1);
}

fn export(generation: u32) {
    sh(&format!(
        r#"cd "$TMPDIR/export"; options=rw,no_root_squash,no_subtree_check; exportfs -ua
        exportfs -o $options,fsid=0 "127.0.0.1:$PWD"
        exportfs -o $options,fsid={generation}1 "127.0.0.1:$PWD/at-stage"
        exportfs -o $options,fsid={generation}2 "127.0.0.1:$PWD/at-publish"
        {START_NFS}"#
    ));
}

/// As after a restore from backup: the same files, with other inodes.
fn restore_from_backup() {
    sh(&format!(
        r#"{STOP_NFS}; cd "$TMPDIR/export"
        for it in */data; do cp -a $it $it.copy; rm -r $it; mv $it.copy $it; done; {START_NFS}"#
    ));
}

/// csi-driver-nfs mounts at Publish, and Azure's drivers at Stage.
async fn pod_on_nfs(node: &NodeBed, name: &str) -> Pod {
    let share = Share {
        kind: "nfs".to_owned(),
        source: format!("127.0.0.1:/{name}/data"),
        options: "vers=4.1,hard".to_owned(),
        at_stage: name == "at-stage",
    };
    node.kubelet
        .start_first_pod(&node.kubelet.volume(name, Backend::Share(share)))
        .await
}

pub async fn stale_nfs_handles_are_repaired() {
    start_nfs_server();
    let node = setup().start().await;
    let mut pods = Vec::new();
    for name in ["at-stage", "at-publish"] {
        let pod = pod_on_nfs(&node, name).await;
        write_synced(&pod.target.join("before")).unwrap();
        let container = Container::start(&pod.target, Propagation::HostToContainer);
        pods.push((pod.bind_sub_path("sub", 0), container, pod));
    }

    for generation in [2, 3] {
        let repairs = node.reports("repaired").len();
        sh(STOP_NFS);
        export(generation);

        eventually("both are repaired", || {
            node.reports("repaired").len() >= repairs + 2
        })
        .await;
        for (sub_path, container, pod) in &pods {
            until_alive(sub_path).await;
            assert_stored(&container.volume(), &storage(&pod.volume.id));
            assert_stored(sub_path, &storage(&pod.volume.id).join("sub"));
            assert_eq!(
                fs::read_to_string(pod.target.join("before")).unwrap(),
                SYNCED
            );
            assert_eq!(layers(&pod.target), 2);
        }
    }

    for (_, container, pod) in pods {
        drop(container);
        node.kubelet.delete_last_pod(&pod).await;
    }
    assert_eq!(node.mounts(), []);
}

/// The kernel then lets nothing be mounted on the stale directory. It also gives the stale mount
/// and a fresh one the same device number, so one must not be probed in the other's place.
pub async fn a_pod_on_a_replaced_nfs_directory_is_reported_and_the_next_pod_works() {
    start_nfs_server();
    let mut node = setup().start().await;
    let pods = [
        pod_on_nfs(&node, "at-stage").await,
        pod_on_nfs(&node, "at-publish").await,
    ];
    node.sidecar.kill();
    restore_from_backup();
    eventually("it is stale", || mounts::is_dead(&pods[0].target)).await;
    let alone = node.kubelet_without_sidecar();
    alone.unstage(&pods[0].volume).await.unwrap();
    alone.stage(&pods[0].volume).await.unwrap();

    node.sidecar.restart().await;

    for old in &pods {
        node.until_reported("stale_floor", &old.volume).await;
        eventually("no spare path is left", || {
            !old.target.with_extension("unstick").exists()
        })
        .await;
        let new = node.kubelet.start_pod(&old.volume).await;
        assert_stored(&new.target, &storage(&old.volume.id));
        node.kubelet.delete_pod(old).await;
        node.kubelet.delete_last_pod(&new).await;
    }
    assert_eq!(node.mounts(), []);
}

pub async fn an_nfs_server_that_only_restarts_is_left_alone() {
    start_nfs_server();
    let node = impatient().start().await;
    let pod = pod_on_nfs(&node, "at-stage").await;
    is_waited_for(&node, &pod, STOP_NFS, START_NFS).await;
}

pub async fn an_smb_server_that_goes_away_is_waited_for() {
    const START: &str = r#"smbd --daemon --configfile "$TMPDIR/smb.conf""#;
    let config = format!(
        "[global]\nmap to guest = Bad User\nload printers = no\ninterfaces = 127.0.0.1\n\
         [share]\npath = {}\nguest ok = yes\nread only = no\nforce user = root\n",
        storage("smb").display()
    );
    fs::create_dir_all(storage("smb")).unwrap();
    fs::write(scratch("smb.conf"), config).unwrap();
    sh(&format!("mkdir -p /run/samba; {START}"));
    eventually("smbd listens", || {
        std::net::TcpStream::connect("127.0.0.1:445").is_ok()
    })
    .await;
    let node = impatient().start().await;
    let share = Share {
        kind: "cifs".to_owned(),
        source: "//127.0.0.1/share".to_owned(),
        options: "guest".to_owned(),
        at_stage: true,
    };
    let pod = node
        .kubelet
        .start_first_pod(&node.kubelet.volume("smb", Backend::Share(share)))
        .await;
    is_waited_for(
        &node,
        &pod,
        "busybox killall -9 smbd; rm -f /run/samba/smbd.pid",
        START,
    )
    .await;
}

fn impatient() -> Setup {
    setup().flags(&["--hung-after=3s"])
}

/// The client reconnects by itself, so a repair or a restart could only do harm.
async fn is_waited_for(node: &NodeBed, pod: &Pod, stop: &str, start: &str) {
    let container = Container::start(&pod.target, Propagation::None);
    assert_stored(&container.volume(), &storage(&pod.volume.id));
    let before = node.mounts();

    sh(stop);
    node.until_reported("hung", &pod.volume).await;
    // Past the 10 s after which the SMB client fails a call.
    tokio::time::sleep(std::time::Duration::from_secs(25)).await;
    sh(start);

    eventually("a write succeeds", || {
        write_synced(&container.volume().join("after")).is_ok()
    })
    .await;
    assert_stored(&container.volume(), &storage(&pod.volume.id));
    assert_eq!(node.mounts(), before);
    assert_eq!(node.driver.calls_of(Method::Stage, &pod.volume.id).len(), 1);
    assert_eq!(node.sidecar.logged("a mount is broken").len(), 0);
}
