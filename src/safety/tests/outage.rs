//! From when a recovery is counted.

use super::*;

fn made(age: Duration) -> VolumeAttachment {
    VolumeAttachment {
        created: Some(ago(age).wall),
        deleting: false,
        deleted_at: None,
        ..Arc::unwrap_or_clone(va())
    }
}

#[test]
fn a_nodes_fault_began_with_its_last_heartbeat_unless_its_clock_is_wrong() {
    let outage = |heartbeat, attachment: VolumeAttachment| {
        now().instant - node_fault_began(heartbeat, Some(&attachment), now())
    };
    let found = |renewed: Now| Heartbeat::first_seen(Some(renewed.wall), ago(18 * SEC).instant);
    assert_eq!(outage(Some(found(ago(48 * SEC))), made(HOUR)), 48 * SEC);
    assert_eq!(outage(Some(found(now() + HOUR)), made(HOUR)), 18 * SEC);
    assert_eq!(outage(Some(found(ago(2 * HOUR))), made(MIN)), MIN);
    let watched = found(ago(HOUR)).updated(Some(ago(30 * MIN).wall), ago(15 * SEC).instant);
    assert_eq!(outage(Some(watched), made(HOUR)), 15 * SEC);

    let deleted_at = Some(ago(MIN).wall);
    assert_eq!(
        outage(
            None,
            VolumeAttachment {
                deleted_at,
                ..made(HOUR)
            }
        ),
        MIN
    );
    assert_eq!(outage(None, made(HOUR)), Duration::ZERO);
}

#[test]
fn a_detachs_fault_began_with_the_earliest_sign_that_the_cluster_has_dated() {
    struct Case {
        facts: DetachEvidence,
        waiting: Vec<VolumeAttachment>,
    }
    impl Case {
        fn context(&mut self) -> &mut ClusterContext {
            self.facts.context.as_mut().unwrap()
        }

        fn leaves(&mut self, age: Duration) {
            let deleted_at = Some(ago(age).wall);
            self.context().attachments = vec![Arc::new(VolumeAttachment {
                deleted_at,
                ..made(HOUR)
            })];
        }

        fn waits(&mut self, age: Duration) {
            self.waiting = vec![VolumeAttachment {
                attached: false,
                ..made(age)
            }];
        }

        fn heard(&mut self, age: Duration) {
            let heartbeat = Some(heartbeat(age));
            self.context().node_info = Some(NodeInfo {
                heartbeat,
                ..node_info()
            });
        }
    }
    let asked = || {
        let mut facts = detach_evidence();
        (facts.context, facts.volume) = (Ok(ClusterContext::default()), disk(&[1]));
        facts.asked_since = ago(SEC).instant;
        found(&mut facts.volume).attachments[0].since = Some(ago(10 * MIN).wall);
        let waiting = Vec::new();
        Case { facts, waiting }
    };
    table! {
        let it = asked(); check detach_fault_began(&it.facts, &it.waiting, now()).map(|it| now().instant - it);
        => Some(SEC);
        it.leaves(MIN) => Some(MIN);
        it.leaves(5 * SEC), it.heard(8 * SEC) => Some(5 * SEC);
        it.leaves(MIN), it.heard(6 * MIN) => Some(6 * MIN);
        it.waits(MIN) => Some(MIN);
        it.waits(HOUR) => Some(SEC);
        it.facts.case.cause = Cause::Release => None;
        it.heard(MIN), edit(&mut it.context().node_info.as_mut().unwrap().node).tainted_by_us = true => None;
    }
}
