//! Simulators and harnesses that drive the real `csi-unstick` binary over real sockets.
//!
//! ```text
//! CsiClient ─▶ Sidecar ─▶ Driver ─▶ Ec2
//!                 └──── HTTP ────────┘
//! ```
//!
//! [`Bed`] wires them together, and [`cluster::Cluster`] adds a real control plane.
//! Harness faults panic, since the caller is always a test.

mod bed;
pub mod client;
pub mod cluster;
pub mod credentials;
pub mod csi;
pub mod driver;
pub mod ec2;
mod http;
mod janitor;
pub mod sidecar;
mod tap;
pub mod tools;
mod wait;

pub use bed::Bed;
pub use tap::Tap;
pub use tonic::{Code, Status};
pub use wait::{eventually, eventually_some, patiently};
