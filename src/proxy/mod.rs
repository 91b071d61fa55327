//! Forwards gRPC calls between Unix sockets as bytes, with hyper. Knows nothing of volumes.
//!
//! [`serve`] hands each call to a tower service. The service either streams the call to the driver
//! through [`Upstream`], or first reads it into memory as a [`UnaryCall`].

mod address;
mod authority;
mod body;
mod failure;
mod grpc;
mod listener;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod reply;
mod server;
mod unary;
mod upstream;

pub use address::Address;
pub use body::Body;
pub use failure::Failure;
pub use listener::Listener;
pub use reply::Reply;
pub use server::serve;
pub use unary::{Received, UnaryCall};
pub use upstream::Upstream;

/// What a service answers. An error resets the caller's stream with that reason.
pub type Outcome = Result<http::Response<Body>, h2::Reason>;
