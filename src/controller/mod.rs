//! What the controller adds to the repair workflows: when to run them, and how to answer the attacher.
//!
//! Two interceptors run them for the attacher's calls. The reconciler runs them for what no call
//! tells us.

mod call;
mod publish;
mod reconciler;
mod sidecar;
mod unpublish;

pub use reconciler::reconcile;
pub use sidecar::Sidecar;
#[cfg(test)]
pub use {
    call::{Answer, Call},
    publish::publish,
    unpublish::unpublish,
};
