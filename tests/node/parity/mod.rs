//! Each story is played with each driver twice: alone, and behind the sidecar. A test fails if any
//! step goes worse behind the sidecar.

mod side;
mod stories;

use std::time::Duration;

use futures::future::LocalBoxFuture;
use testbed::node::{Backend, FuseClient, Habits, Locking, Staging, Unmounting};

use crate::{Start, scene::Kind};
use side::Side;

#[derive(Clone, Copy)]
struct Driver {
    name: &'static str,
    kind: Kind,
    stages: bool,
    habits: Habits,
}

struct Story {
    name: &'static str,
    play: for<'a> fn(&'a mut Side) -> LocalBoxFuture<'a, ()>,
    suits: fn(&Driver) -> bool,
}

/// [`Habits`] says what each was read in. FUSE stands in for NFS and SMB, which the kernel may lack.
fn drivers() -> [Driver; 6] {
    let driver = |name, kind: Kind, stages, habits| Driver {
        name,
        kind,
        stages,
        habits,
    };
    let by_path = Habits {
        locking: Locking::Path,
        ..Habits::default()
    };
    let network = Habits {
        unmounting: Unmounting::AfterAsking,
        mount_time: Duration::from_millis(300),
        ..by_path
    };
    let strict = Habits {
        unmounting: Unmounting::Always,
        locking: Locking::None,
        ..Habits::default()
    };
    let reviving = Habits {
        staging: Staging::RevivedIfMissing,
        ..strict
    };
    let remembering = Habits {
        staging: Staging::Remembered,
        ..Habits::default()
    };
    [
        // yandex-cloud/k8s-csi-s3. Its Unstage drops the error of its `umount`, and this one does not.
        driver("s3", Backend::FuseAtStage, true, reviving),
        // The same unmount, in a driver that mounts at Publish.
        driver("strict", Backend::FuseAtPublish, false, strict),
        // GoogleCloudPlatform/gcs-fuse-csi-driver.
        driver("gcs", Backend::FuseHandedOver, false, by_path),
        // kubernetes-csi/csi-driver-nfs.
        driver("nfs", Backend::FuseAtPublish, false, network),
        // kubernetes-csi/csi-driver-smb.
        driver("smb", Backend::FuseAtStage, true, network),
        // seaweedfs/seaweedfs-csi-driver. It queues a volume's calls, where this one says ABORTED.
        driver("seaweedfs", Backend::FuseAtStage, true, remembering),
    ]
}

pub fn tests() -> impl Iterator<Item = (String, Start)> {
    stories::ALL.iter().flat_map(|story| {
        drivers()
            .into_iter()
            .filter(story.suits)
            .map(move |driver| {
                let start: Start = Box::new(move || Box::pin(compare(driver, story)));
                (format!("parity::{}::{}", story.name, driver.name), start)
            })
    })
}

async fn compare(driver: Driver, story: &Story) {
    let play = async |mut side: Side| {
        (story.play)(&mut side).await;
        side
    };
    let (alone, behind) = tokio::join!(
        play(Side::alone(driver).await),
        play(Side::behind_sidecar(driver).await)
    );
    // A sidecar cannot be killed while a stopped client has read its probe and not answered.
    for side in [&alone, &behind] {
        side.driver
            .clients(side::VOLUME)
            .iter()
            .for_each(FuseClient::kill);
    }

    let (theirs, ours) = (alone.steps(), behind.steps());
    assert!(!theirs.is_empty() && theirs.iter().map(|it| it.0).eq(ours.iter().map(|it| it.0)));
    let worse: Vec<_> = (theirs.iter().zip(&ours))
        .filter(|(theirs, ours)| ours.1 > theirs.1)
        .map(|(theirs, ours)| format!("{}: {:?} alone, {:?} with us", ours.0, theirs.1, ours.1))
        .collect();
    assert!(worse.is_empty(), "{worse:#?}");
}
