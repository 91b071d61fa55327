//! The API calls of `check`, `pause`, `resume`, `cleanup` and `wait-detached`. They keep no cache
//! and need no cloud.

mod departure;
mod installs;
mod leases;
mod traces;

use super::Access;
use super::list::{gather, in_turns};
pub use departure::{Departure, Held, Stage};
pub use installs::{Account, Caller, Estate, PodCounts, Workload};
pub use leases::{OurLease, Switched};
pub use traces::Trace;

pub struct Upkeep {
    access: Access,
}

impl Upkeep {
    pub fn new(access: &Access) -> Self {
        Self {
            access: access.clone(),
        }
    }
}
