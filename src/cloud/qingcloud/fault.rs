//! What a `ret_code` means. The message beside it is never read: it can quote the request.

use crate::safety::{CloudFault, FaultKind};

const NOT_FOUND: u32 = 2100;
pub const QUOTA_SPENT: u32 = 2500;

pub fn of(action: &'static str, is_change: bool, code: u32) -> CloudFault {
    use FaultKind::{Denied, Rejected, Throttled, Unanswered};
    let by_action = |read, change| if is_change { change } else { read };
    let (kind, meaning) = match code {
        1200 => (Denied, "the access key is unknown, or its secret is wrong"),
        1300 => (
            Denied,
            "the time stamp has expired, so this machine's clock is probably off",
        ),
        // For a change it may mean only a wrong state, which can end, so it must not count as
        // lasting.
        1400 => (
            by_action(Denied, Rejected),
            "the key lacks this right, or the disk or machine is in the wrong state for it",
        ),
        // It does not say which ID is missing. As Unanswered, a batch is split to spare the others.
        NOT_FOUND => (
            by_action(Unanswered, Rejected),
            "something that the request names was not found",
        ),
        2400 => (Denied, "the account's balance is too low"),
        QUOTA_SPENT => (
            Throttled,
            "the account's API quota is spent; it resets daily at midnight, and QingCloud's \
             support can raise it",
        ),
        // Also given for a timeout, after which a change may still take effect.
        5100 => (by_action(Throttled, Unanswered), "the server is busy"),
        5300 => (
            by_action(Throttled, Unanswered),
            "the service is being updated",
        ),
        1000..5000 => (Rejected, "the request was not accepted"),
        _ => (Unanswered, "an error in the server"),
    };
    CloudFault::new(action, kind, format!("ret_code {code} ({meaning})"))
}

/// Whether a read failed because something that it names does not exist.
pub fn is_not_found(fault: &CloudFault) -> bool {
    *fault == of(fault.action, false, NOT_FOUND)
}
