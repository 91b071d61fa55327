//! The API calls of `check`, `pause`, `resume`, `cleanup` and `wait-detached`. They keep no cache
//! and need no cloud.

mod attachments;
pub mod check;
mod installs;
mod leases;
mod leftovers;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;

use crate::cluster::kube::Access;
use crate::cluster::kube::events::{self, Notice};
use crate::cluster::kube::list::{gather, in_turns};
pub use attachments::{AttachedVolume, NodeAttachments, VolumeState};
pub use installs::{Caller, Inventory, PodCounts, ServiceAccount, Workload};
pub use leases::{OurLease, PauseChange};
pub use leftovers::Leftover;

pub struct Upkeep {
    access: Access,
}

impl Upkeep {
    pub fn new(access: &Access) -> Self {
        Self {
            access: access.clone(),
        }
    }

    /// Leaves a log line and an Event for a write that has been made.
    async fn record(&self, object: ObjectReference, code: &'static str, message: &str) {
        tracing::info!(
            kind = object.kind,
            namespace = object.namespace,
            name = object.name,
            cause = "operator",
            verdict = "act",
            reason = code,
            detail = message,
            "decision",
        );
        let notice = Notice {
            object,
            volume: None,
            code,
            message,
            warning: false,
        };
        events::send(&self.access, notice, Timestamp::now()).await;
    }
}
