//! Finds the Nodes whose provider ID names a machine that their kubelet does not run on, and marks
//! them so that no later process takes that machine's state for theirs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::future::join_all;

use super::Repair;
use super::decision::About;
use crate::cluster::{Annotation, EventSubject, Feature};
use crate::runtime;
use crate::safety::{
    BootId, Lookup, Machine, NodeInfo, NodeName, ProviderIdCheck, Reason, Stamp, check_provider_id,
};

/// A new machine brings a new boot, which is checked at once. This is for an old machine that was
/// still running then.
const RECHECK: Duration = Duration::from_secs(10 * 60);
/// A machine that the node ID confirms cannot leave our account without a new boot.
const RECHECK_CONFIRMED: Duration = Duration::from_secs(24 * 60 * 60);
const RETRY: Duration = Duration::from_secs(2 * 60);
const AWAIT_HEARTBEAT: Duration = Duration::from_secs(10);

struct LastCheck {
    boot: Option<BootId>,
    result: ProviderIdCheck,
    next: Instant,
}

/// What one term of leadership has checked.
pub struct ProviderIdChecks<'a> {
    repair: &'a Repair,
    nodes: BTreeMap<NodeName, LastCheck>,
}

impl<'a> ProviderIdChecks<'a> {
    pub fn new(repair: &'a Repair) -> Self {
        let nodes = BTreeMap::new();
        Self { repair, nodes }
    }

    /// Checks up to `most` of the nodes that are due, and returns whether there were any.
    pub async fn check_some(&mut self, most: usize) -> bool {
        let (observer, due) = (&self.repair.observer, self.due(most));
        let read = async |it: &NodeInfo| {
            Some(
                observer
                    .machine(it.node.provider.id()?, it.node.created)
                    .await,
            )
        };
        let machines = Vec::from_iter(join_all(due.iter().map(read)).await.into_iter().flatten());
        let not_found_counts = machines.iter().any(|it| it.lookup == Lookup::NotFound)
            && observer.not_found_counts(&[], &machines).await;
        for (node_info, machine) in due.iter().zip(&machines) {
            let machine = machine.judge(not_found_counts, observer.now());
            self.conclude(node_info, machine).await;
        }
        !due.is_empty()
    }

    /// The ones in doubt come first, and then those that have not been checked in this boot.
    fn due(&mut self, most: usize) -> Vec<NodeInfo> {
        let now = self.repair.now();
        let mut due: Vec<_> = self.repair.observer.cached(|cache| {
            self.nodes.retain(|name, last| {
                (cache.node_info(name)).is_some_and(|it| it.node.boot == last.boot)
            });
            let with_rank = |it: NodeInfo| match self.nodes.get(&it.node.name) {
                Some(last) if now.instant < last.next => None,
                Some(last) if matches!(last.result, ProviderIdCheck::Doubted(_)) => {
                    Some(((0, None), it))
                }
                None => Some(((1, None), it)),
                Some(last) => Some(((2, Some(last.next)), it)),
            };
            // A disk that the platform's own driver has attached shows the machine to be in our account.
            let may_be_elsewhere = |it: &NodeInfo| {
                cache.has_unsourced_volumes()
                    && !(cache.attachments_on(&it.node.name))
                        .any(|it| it.attached && it.published_to.id().is_some())
            };
            let wanted = (cache.node_infos())
                .filter(|it| it.provider_to_check(may_be_elsewhere(it), now).is_some());
            wanted.filter_map(with_rank).collect()
        });
        due.sort_by_key(|(rank, _)| *rank);
        due.into_iter().take(most).map(|(_, it)| it).collect()
    }

    async fn conclude(&mut self, node_info: &NodeInfo, machine: Machine) {
        let (repair, node) = (self.repair, &node_info.node);
        let earlier =
            (self.nodes.get(&node.name)).map_or(ProviderIdCheck::Undecided, |it| it.result);
        let result = check_provider_id(node_info, &machine, earlier, repair.now());
        let mut pause = match result {
            ProviderIdCheck::Right if node_info.registered.id().is_some() => RECHECK_CONFIRMED,
            ProviderIdCheck::Right | ProviderIdCheck::Wrong => RECHECK,
            ProviderIdCheck::Doubted(_) => AWAIT_HEARTBEAT,
            ProviderIdCheck::Undecided => RETRY,
        };
        let stamp = Stamp {
            instance: machine.id.clone(),
            at: repair.now().wall,
        };
        let may_mark = repair
            .observer
            .cluster
            .iter()
            .any(|it| it.can(Feature::Taint));
        // We never remove the mark: that the old machine runs again does not make it the node.
        if result == ProviderIdCheck::Wrong && !node.has_wrong_provider && may_mark {
            let entry = Annotation::WrongProviderId(node.name.clone(), stamp);
            if let Err(fault) = repair.executor.annotate(entry).await {
                tracing::debug!(node = %node.name, %fault, "cannot mark the provider ID yet");
                pause = AWAIT_HEARTBEAT;
            }
        }
        if result == ProviderIdCheck::Wrong {
            let mut about = About {
                subjects: vec![EventSubject::Node(node.name.clone())],
                ..About::unread_node(&node.name)
            };
            about.related.machines.push(machine.id.clone());
            (repair.executor).refuse(Reason::WrongProviderId(machine), about);
        }
        let (boot, next) = (node.boot.clone(), runtime::instant() + pause);
        (self.nodes).insert(node.name.clone(), LastCheck { boot, result, next });
    }
}
