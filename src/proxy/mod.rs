//! Byte-level gRPC forwarding over Unix sockets. Knows nothing of volumes.

mod address;
mod authority;
mod body;
mod frame;
mod gathered;
mod grpc;
mod listener;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod server;
mod socket;
mod unary;
mod upstream;

pub use address::Address;
pub use body::Body;
pub use listener::Listener;
pub use server::{Outcome, serve};
pub use unary::{Received, Reply, UnaryCall};
pub use upstream::{Failure, Upstream};
