//! Simulators and harnesses that drive the real `csi-unstick` binary over real sockets.
//!
//! ```text
//! CsiClient ─▶ Sidecar ─▶ Driver ─▶ Ec2
//!                 └──── HTTP ────────┘
//! ```
//!
//! [`Bed`] wires them together, and [`cluster::Cluster`] adds a real control plane.
//! [`clouds`] puts the other clouds' APIs in front of the same model.
//! [`node`] has the other side: a node driver that makes real mounts.
//! Harness faults panic, since the caller is always a test.

mod bed;
pub mod client;
pub mod clouds;
pub mod cluster;
pub mod credentials;
pub mod csi;
pub mod deploy;
pub mod driver;
pub mod ec2;
pub mod host;
mod http;
mod janitor;
pub mod node;
mod repository;
pub mod sidecar;
mod tap;
pub mod tools;
mod wait;

pub use bed::Bed;
pub use janitor::scratch;
pub use libtest_mimic;
pub use repository::in_repository;
pub use tap::Tap;
pub use tonic::{Code, Status};
pub use wait::{eventually, eventually_some, patiently};
