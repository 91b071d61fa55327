//! What the driver's calls show about an attach or a detach that may still land.

use tonic::Code;

use super::CallResult::{Answered, Lost, NotSent};
use super::*;

/// One run of Unpublish calls that all ended just now.
fn after_unpublishes(results: &[CallResult]) -> CallHistory {
    let mut history = CallHistory::default();
    for result in results {
        history.unpublish_arrived(now().instant);
        history.record_unseen_call(false);
        history.unpublish_ended(*result, now().instant);
    }
    history
}

#[test]
fn a_detach_may_land_for_a_minute_after_an_unpublish_with_no_sure_result() {
    let unsure = Some(ahead(MIN).instant);
    for (results, lands_by) in [
        (&[CallResult::OK][..], None),
        (&[NotSent], None),
        (&[Answered(Code::NotFound)], None),
        (&[CallResult::ABORTED], None),
        (&[Lost], unsure),
        (&[Answered(Code::Internal)], unsure),
        (&[Answered(Code::DeadlineExceeded), CallResult::OK], unsure),
    ] {
        let history = after_unpublishes(results);
        assert_eq!(
            history.detach_lands_by(now().instant),
            lands_by,
            "{results:?}"
        );
        assert_eq!(history.detach_lands_by(ahead(MIN).instant), None);
    }
}

#[test]
fn a_driver_that_found_it_done_ends_the_doubt_of_one_earlier_call_but_not_of_two() {
    let is_in_doubt = |results: &[CallResult], is_slow, took| {
        let mut history = after_unpublishes(results);
        history.driver_detached(is_slow, took);
        history.detach_lands_by(now().instant).is_some()
    };
    assert!(!is_in_doubt(&[Lost, CallResult::OK], true, 5 * SEC - MS));
    assert!(is_in_doubt(&[Lost, CallResult::OK], false, MS));
    assert!(is_in_doubt(&[Lost, CallResult::OK], true, 5 * SEC));
    assert!(is_in_doubt(
        &[Lost, Lost, CallResult::OK],
        true,
        5 * SEC - MS
    ));
}

#[test]
fn an_attach_settles_after_the_read_lag_or_a_minute_more_if_its_result_is_unsure() {
    for (result, settles) in [(NotSent, None), (CallResult::OK, Some(5)), (Lost, Some(65))] {
        let mut history = CallHistory::default();
        history.publish_arrived(now().instant);
        assert!(history.has_publish_in_flight());
        history.publish_ended(result, now().instant);
        let activity = history.add_activity(PublishActivity::default(), ago(SEC).instant);
        assert_eq!(activity.settles, settles.map(|it| ahead(it * SEC).instant));
        assert!(activity.supersedes && !activity.in_flight);
    }
}

#[test]
fn a_failed_call_or_a_deletion_before_our_first_call_shows_an_unpublish_that_we_missed() {
    let first = CallStream::after(None, ago(30 * SEC).instant);
    let stream = CallStream::after(Some(first), now().instant);
    table! {
        let it = VolumeAttachment::clone(&deleting_va()); check stream.has_missed(&it, now());
        => false;
        it.detach_error = Some(AttacherError::CouldNotCall) => false;
        it.detach_error = Some(AttacherError::Failed) => true;
        it.deleted_at = Some(ago(40 * SEC).wall) => false;
        it.deleted_at = Some(ago(40 * SEC + MS).wall) => true;
    }
}
