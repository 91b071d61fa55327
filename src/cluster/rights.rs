//! What each feature needs from RBAC. `deploy/rbac.yaml` grants exactly this.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    /// Without the pause switch, the opt-outs and the attachments, no action is safe.
    Observe,
    Detach,
    Heartbeats,
    Lead,
    Pods,
    Taint,
    DeletePods,
    DeleteAttachments,
    Annotate,
    Reattach,
    Evict,
    Events,
}

impl Feature {
    /// What is lost without it.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Observe => "every repair",
            Self::Detach => "detaching through the cloud",
            Self::Heartbeats => "whatever rests on a kubelet's heartbeat",
            Self::Lead => "the cluster loop",
            Self::Pods => "releasing nodes, fencing, and naming pods that need a restart",
            Self::Taint => "releasing nodes that still exist",
            Self::DeletePods => "releasing nodes",
            Self::DeleteAttachments => "releasing deleted nodes",
            Self::Annotate => {
                "recording attachments, repairing drift, waking the attacher and dropping its finalizer"
            }
            Self::Reattach => "repairing drift",
            Self::Evict => "--evict-pods",
            Self::Events => "Events",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RightScope {
    Everywhere,
    NodeLeases,
    /// Our own Lease, by name.
    OwnLease,
    /// A create cannot be limited by name.
    OwnNamespace,
}

#[derive(Clone, Copy, Debug)]
pub struct Right {
    pub feature: Feature,
    pub group: &'static str,
    pub scope: RightScope,
    /// The verb, the resource, and for people, where.
    pub text: &'static str,
}

const fn right(
    feature: Feature,
    group: &'static str,
    scope: RightScope,
    text: &'static str,
) -> Right {
    Right {
        feature,
        group,
        scope,
        text,
    }
}

pub const RIGHTS: &[Right] = {
    use Feature::*;
    use RightScope::*;
    const STORAGE: &str = "storage.k8s.io";
    const LEASES: &str = "coordination.k8s.io";
    &[
        right(Observe, "", Everywhere, "get nodes"),
        right(Observe, "", Everywhere, "list nodes"),
        right(Observe, "", Everywhere, "watch nodes"),
        right(Observe, "", Everywhere, "get persistentvolumes"),
        right(Observe, "", Everywhere, "list persistentvolumes"),
        right(Observe, "", Everywhere, "watch persistentvolumes"),
        right(Observe, "", Everywhere, "get persistentvolumeclaims"),
        right(Observe, STORAGE, Everywhere, "get csinodes"),
        right(Observe, STORAGE, Everywhere, "list csinodes"),
        right(Observe, STORAGE, Everywhere, "watch csinodes"),
        right(Observe, STORAGE, Everywhere, "get volumeattachments"),
        right(Observe, STORAGE, Everywhere, "list volumeattachments"),
        right(Observe, STORAGE, Everywhere, "watch volumeattachments"),
        right(
            Observe,
            LEASES,
            OwnLease,
            "get leases in our Lease's namespace",
        ),
        right(Detach, "", Everywhere, "patch persistentvolumes"),
        right(
            Heartbeats,
            LEASES,
            NodeLeases,
            "get leases in kube-node-lease",
        ),
        right(
            Heartbeats,
            LEASES,
            NodeLeases,
            "list leases in kube-node-lease",
        ),
        right(
            Heartbeats,
            LEASES,
            NodeLeases,
            "watch leases in kube-node-lease",
        ),
        right(
            Lead,
            LEASES,
            OwnNamespace,
            "create leases in our Lease's namespace",
        ),
        right(
            Lead,
            LEASES,
            OwnLease,
            "patch leases in our Lease's namespace",
        ),
        right(Pods, "", Everywhere, "list pods"),
        right(Taint, "", Everywhere, "patch nodes"),
        right(DeletePods, "", Everywhere, "delete pods"),
        right(
            DeleteAttachments,
            STORAGE,
            Everywhere,
            "delete volumeattachments",
        ),
        right(Annotate, STORAGE, Everywhere, "patch volumeattachments"),
        right(
            Reattach,
            STORAGE,
            Everywhere,
            "patch volumeattachments/status",
        ),
        right(Evict, "", Everywhere, "create pods/eviction"),
        right(Events, "", Everywhere, "create events"),
        right(Events, "", Everywhere, "patch events"),
    ]
};

/// The node sidecar's, which `deploy/node-rbac.yaml` grants.
pub const NODE_RIGHTS: &[Right] = {
    use Feature::*;
    use RightScope::*;
    &[
        right(Pods, "", Everywhere, "list pods"),
        right(Pods, "", Everywhere, "get persistentvolumeclaims"),
        right(Evict, "", Everywhere, "create pods/eviction"),
        right(Events, "", Everywhere, "create events"),
        right(Events, "", Everywhere, "patch events"),
    ]
};
