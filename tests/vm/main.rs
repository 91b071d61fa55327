//! `csi-unstick node` on a real kernel in QEMU, for what the host's kernel may lack: NFS, SMB, and
//! disks that are unplugged. Each test boots a machine of its own, which has no network.
//!
//! `tests/run --test vm`

mod disks;
mod machine;
#[allow(dead_code, reason = "it is the node suite's, which uses the rest")]
#[path = "../node/scene.rs"]
mod scene;
mod shares;

use std::{env, process::ExitCode};

use futures::future::LocalBoxFuture;
use testbed::{
    libtest_mimic::{self, Arguments, Trial},
    node,
};

type Test = (&'static str, fn() -> LocalBoxFuture<'static, ()>);

macro_rules! tests {
    ($($test:path),* $(,)?) => {
        &[$((stringify!($test), || Box::pin($test()))),*]
    };
}

const TESTS: &[Test] = tests![
    disks::an_nvme_disk_that_returns_under_another_name_is_staged_for_the_next_pod,
    disks::a_virtio_disk_that_returns_under_another_name_is_staged_for_the_next_pod,
    disks::an_unknown_platforms_disk_is_not_staged_again_while_another_has_its_name,
    disks::a_stage_waits_while_its_device_is_another_volume,
    disks::a_stage_waits_while_its_disk_cannot_be_read,
    disks::a_driver_that_finds_the_disk_itself_is_not_held_to_the_named_device,
    disks::a_disk_that_the_kernel_remounts_read_only_is_dead,
    shares::stale_nfs_handles_are_repaired,
    shares::a_pod_on_a_replaced_nfs_directory_is_reported_and_the_next_pod_works,
    shares::an_nfs_server_that_only_restarts_is_left_alone,
    shares::an_smb_server_that_goes_away_is_waited_for,
];

fn main() -> ExitCode {
    node::serve_if_asked();
    if let [role, name] = &env::args().skip(1).collect::<Vec<_>>()[..]
        && role == machine::GUEST
    {
        let (_, test) = TESTS
            .iter()
            .find(|(it, _)| it == name)
            .expect("a test's name");
        run_here(*test);
        println!("{}", machine::PASSED);
        return ExitCode::SUCCESS;
    }
    let kernel = machine::kernel();
    let trial = |(name, _): &Test| {
        let (name, found) = (*name, kernel.clone());
        Trial::test(name, move || {
            Ok(machine::run(&found.expect("a kernel"), name)?)
        })
        .with_ignored_flag(kernel.is_none())
    };
    libtest_mimic::run(&Arguments::from_args(), TESTS.iter().map(trial).collect()).exit_code()
}

#[tokio::main(flavor = "current_thread")]
async fn run_here(test: fn() -> LocalBoxFuture<'static, ()>) {
    test().await;
}
