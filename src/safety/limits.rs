//! The fixed times and counts that the rules rest on.

use std::time::Duration;

/// How long a plain detach gets before anything is forced.
pub const PLAIN_GRACE: Duration = Duration::from_secs(10);

/// An ordinary detach from a healthy machine can take this long, and is no cause for a warning.
pub(super) const ORDINARY_DETACH: Duration = Duration::from_secs(30);

/// A forced detach or a stop that has not worked is repeated at this interval.
pub(super) const FORCE_REPEAT: Duration = Duration::from_secs(30);

/// Where there is no force, a plain detach is repeated at least this often.
pub(super) const LONGEST_REPEAT: Duration = Duration::from_secs(5 * 60);

/// Where there is no force, a detach that the cloud shows as running gets this long before it is
/// repeated. Such clouds refuse a second request while the first runs.
pub(super) const RUNNING_DETACH: Duration = Duration::from_secs(60);

/// Two reads confirm each other only if they are at least this far apart.
pub(super) const READS_APART: Duration = Duration::from_secs(1);

/// How far a cloud's reads may lag behind an attach that the driver has confirmed.
pub const READ_LAG: Duration = Duration::from_secs(5);

/// How late a request whose answer never came may still take effect.
pub const LATE_LANDING: Duration = Duration::from_secs(60);

/// A permit's life, counted from the start of the reads behind it. No machine boots and mounts a
/// disk this fast.
pub const PERMIT_LIFE: Duration = Duration::from_secs(10);

/// How far the wall clocks of two replicas, or of a node and a person's computer, may differ.
pub(super) const CLOCK_SKEW: Duration = Duration::from_secs(10);

/// How long a detach intent lasts: a permit, a late landing, clock skew, and room for slow reads.
pub const INTENT_LIFE: Duration = Duration::from_secs(120);

/// This long after it was written, a detach intent has expired by every replica's clock.
pub const INTENTS_EXPIRED: Duration = INTENT_LIFE.saturating_add(CLOCK_SKEW);

/// How long we leave a volume to another operation that has just announced a detach of it.
pub(super) const INTENT_COURTESY: Duration = Duration::from_secs(15);

/// A detach intent is removed this long after it expires, when no replica's clock is behind it.
pub(super) const STALE_INTENT: Duration = CLOCK_SKEW.saturating_mul(2);

/// How long our taint waits, on a node that is back, for a detach that it caused.
pub const TAINT_GRACE: Duration = Duration::from_secs(60);

/// A stop that the cloud has refused is asked for again at this interval.
pub(super) const REFUSED_STOP_REPEAT: Duration = Duration::from_secs(2 * 60);

/// A machine younger than this may be missing from reads although it runs.
pub(super) const NEW_MACHINE: Duration = Duration::from_secs(5 * 60);

/// Two reads of a machine that are further apart than this may hide a stop and a start.
pub(super) const SIGHTING_GAP: Duration = Duration::from_secs(60);

/// A kubelet renews its Lease every 10 s, so after this much silence it has missed a renewal.
pub(super) const OVERDUE: Duration = Duration::from_secs(12);

/// A heartbeat older than this, by the node's own clock, does not prove that the node is alive.
pub(super) const HEARTBEAT_AGE: Duration = Duration::from_secs(60);

/// A heartbeat this soon after the last read that showed its machine up was sent before it went down.
pub(super) const LAST_HEARTBEAT: Duration = Duration::from_secs(3);

/// A running machine can be silent for this long and be well: a live migration may freeze it. So a
/// shorter silence is not worth a person's attention, and is never fenced.
pub(super) const SILENCE_REPORTED: Duration = Duration::from_secs(30);

/// A machine is fenced for its silence alone only if no other was fenced in this time.
pub(super) const FENCE_INTERVAL: Duration = Duration::from_secs(10 * 60);

/// From a driver whose detaches are slow, an OK sooner than this means that it was already done.
pub(super) const TOO_QUICK_TO_DETACH: Duration = Duration::from_secs(5);

/// How long an attach waits for the API server, where our watches show no cause to hold it.
pub const READ_PATIENCE: Duration = Duration::from_secs(1);

/// For how long a driver that counts its failures is kept from retries. After that, an attacher's
/// retries are minutes apart.
pub const RETRIES_HELD_FOR: Duration = Duration::from_secs(10 * 60);

/// How long the OK to an Unpublish waits for a new sidecar's first listing of the cluster.
pub const FIRST_LISTING_PATIENCE: Duration = Duration::from_secs(2);

/// An intent is renewed while it still has this much to spare for the second Unpublish.
pub const RENEW_AHEAD: Duration = Duration::from_secs(20);

/// A release waits this many polls for the record of a boot, and then goes on without it.
pub const RECORD_TRIES: u32 = 10;

/// After this much silence `status` calls a node down, as Kubernetes itself begins to.
pub const LONG_SILENCE: Duration = Duration::from_secs(40);
