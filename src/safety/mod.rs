//! The safety rules, as pure functions of evidence, policy and the time.
//!
//! Nothing here does I/O or reads a clock. Only this module can build a [`Permit`], and nothing
//! changes in the cloud or the cluster without one. Missing, stale or contradictory evidence
//! means no.

mod detach;
mod facts;
mod ids;
mod machine;
mod note;
mod policy;
mod progress;
mod reason;
mod time;
mod verdict;

pub use detach::{Case, Cause, Detach, DetachEvidence, PublishActivity, Step, decide_detach};
pub use facts::{
    Access, AttachState, Attachment, CloudFault, FaultKind, Instance, Lookup, Volume, printable,
};
pub use ids::{InstanceId, VolumeId};
pub use machine::{Machine, MachineEvidence, Sighting, State};
pub use note::{Note, Owner};
pub use policy::{Policy, limits};
pub use progress::Progress;
pub use reason::Reason;
pub use time::{Now, Span};
pub use verdict::{Next, Permit, Verdict};
