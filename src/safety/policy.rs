//! What the operator allows, and the fixed times that the rules rest on.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Policy {
    /// How long a machine that may still write gets to finish before a force.
    pub force_after: Duration,
    /// Decide and report, but change nothing.
    pub dry_run: bool,
}

pub mod limits {
    use std::time::Duration;

    /// How long a plain detach gets before anything is forced.
    pub const PLAIN_GRACE: Duration = Duration::from_secs(10);

    /// A force that has not worked is repeated this rarely.
    pub const FORCE_REPEAT: Duration = Duration::from_secs(30);

    /// The least gap between two reads that count as separate witnesses.
    pub const READS_APART: Duration = Duration::from_secs(1);

    /// How far a cloud's reads may lag behind an attach that the driver has confirmed.
    pub const READ_LAG: Duration = Duration::from_secs(5);

    /// How late a request whose answer never came may still take effect.
    pub const LATE_LANDING: Duration = Duration::from_secs(60);

    /// A permit's life, counted from the start of the reads behind it. No machine boots and
    /// mounts a disk this fast.
    pub const PERMIT_LIFE: Duration = Duration::from_secs(10);

    /// A note's life: a permit, a late landing, and room for slow reads and clock skew.
    pub const NOTE_LIFE: Duration = Duration::from_secs(90);

    /// How long we leave a volume to whoever else has just noted a detach of it.
    pub const NOTE_COURTESY: Duration = Duration::from_secs(15);

    /// A machine younger than this may be missing from reads although it runs.
    pub const NEW_MACHINE: Duration = Duration::from_secs(5 * 60);

    /// Sightings further apart than this may hide a stop and a start between them.
    pub const SIGHTING_GAP: Duration = Duration::from_secs(60);
}
