//! The node's side: a CSI node driver that makes real mounts, and ways to break them.
//!
//! ```text
//! kubelet ─▶ Sidecar ─▶ NodeDriver ─▶ bindfs | GlusterFS | ext4 on a loop device
//! ```
//!
//! The driver is a process of its own, so that it can die with its FUSE clients or run in another
//! mount namespace. That process is the test binary again: give it `harness = false`, and call
//! [`serve_if_asked`] first in `main`.

mod backend;
mod bed;
mod container;
mod disk;
mod driver;
mod fuse;
mod gluster;
pub mod isolation;
mod kubelet;
pub mod mounts;

use std::{env, process};

pub use backend::{Backend, FileSystem, Share};
pub use bed::{NodeBed, Setup};
pub use container::{Container, Propagation};
pub use disk::Disk;
pub use driver::{
    Call, DriverSpec, Habits, Locking, Method, NodeDriver, Order, SECRET_KEY, Staging, Unmounting,
};
pub use fuse::FuseClient;
pub use gluster::Gluster;
pub use kubelet::{FakeKubelet, Pod, Volume};

/// Never returns if this process was started to be the driver ([`DriverSpec::args`]) or a
/// [`Container`].
pub fn serve_if_asked() {
    let args: Vec<_> = env::args().skip(1).collect();
    let [role, settings] = args.as_slice() else {
        return;
    };
    match role.as_str() {
        driver::ROLE => driver::serve(serde_json::from_str(settings).expect("settings")),
        container::ROLE => container::serve(serde_json::from_str(settings).expect("settings")),
        _ => return,
    }
    process::exit(0);
}
