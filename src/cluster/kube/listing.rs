//! Lists the cluster once, for a command that cannot wait for watches.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1 as storage;
use kube::ResourceExt;

use super::objects::join_few_at_once;
use super::{Access, Kube, LeaseName, NODE_LEASES, details, events, fields, translate};
use crate::cloud::Cloud;
use crate::cluster::{
    AttachmentDetails, ClusterClient, ControllerSigns, Coverage, Feature, Kind, Outcome,
    PodDetails, PodEvents, PodScope, Role, Snapshot, Update, View,
};
use crate::runtime::Runtime;
use crate::safety::{ClaimName, ClusterFault, Heartbeat, NodeName, Now, PvName};

/// With more lists than this to make, one of every pod is quicker.
const MOST_POD_LISTS: usize = 50;

pub struct Listing {
    access: Access,
    runtime: Runtime,
    lease_namespace: String,
    /// When the heartbeats had been read.
    read_at: Now,
    nodes: Vec<core::Node>,
    registrations: Vec<storage::CSINode>,
    /// `None` if we may not read them.
    heartbeats: Option<BTreeMap<String, Timestamp>>,
    volumes: Vec<core::PersistentVolume>,
    attachments: Vec<storage::VolumeAttachment>,
    /// `None` if we may not read them.
    drivers: Option<Vec<storage::CSIDriver>>,
}

/// `None` for a read that is forbidden, so that a person with few rights still gets a partial answer.
fn unless_denied<T>(result: Outcome<T>) -> Outcome<Option<T>> {
    match result {
        Err(ClusterFault::Denied(_)) => Ok(None),
        other => other.map(Some),
    }
}

impl Listing {
    pub async fn take(access: &Access, runtime: &Runtime, lease_namespace: &str) -> Outcome<Self> {
        let heartbeats = async {
            let leases = unless_denied(access.within(NODE_LEASES).list_lean().await)?;
            Ok((leases, runtime.now()))
        };
        let (nodes, registrations, (leases, read_at), volumes, attachments, drivers) = futures::try_join!(
            access.all().list_lean(),
            access.all().list_lean(),
            heartbeats,
            access.all().list_lean(),
            access.all().list_lean(),
            async { unless_denied(access.all().list_lean().await) },
        )?;
        let renewed = |it: &Lease| Some((it.name_any(), fields::renewed(it)?));
        Ok(Self {
            access: access.clone(),
            runtime: runtime.clone(),
            lease_namespace: lease_namespace.to_owned(),
            read_at,
            nodes,
            registrations,
            heartbeats: leases.map(|it| it.iter().filter_map(renewed).collect()),
            volumes,
            attachments,
            drivers,
        })
    }

    /// The moment against which the ages in the snapshot are measured.
    pub fn read_at(&self) -> Now {
        self.read_at
    }

    pub fn default_namespace(&self) -> &str {
        self.access.namespace()
    }

    pub fn snapshot(&self) -> Snapshot {
        let registrations =
            BTreeMap::from_iter(self.registrations.iter().map(|it| (it.name_any(), it)));
        let nodes = self.nodes.iter().map(|node| {
            let name = node.name_any();
            let registration = registrations.get(&name).copied();
            let details = details::node(node, registration, self.heartbeat(&name));
            (NodeName::new(&name), Arc::new(details))
        });
        let volumes = (self.volumes.iter())
            .map(|it| (PvName::new(&it.name_any()), Arc::new(details::volume(it))));
        let attachments = self.attachments.iter().map(details::attachment);
        let attachless = self.drivers.as_ref().map(|drivers| {
            let found = (drivers.iter()).filter(|it| it.spec.attach_required == Some(false));
            found.map(ResourceExt::name_any).collect()
        });
        let unread = [
            (self.heartbeats.is_none()).then_some(
                "the Leases in kube-node-lease, so a node that has fallen silent may pass for a live one",
            ),
            (self.drivers.is_none())
                .then_some("CSIDrivers, so an attach that was never asked for goes unseen"),
        ];
        Snapshot {
            unread: unread.into_iter().flatten().collect(),
            nodes: nodes.collect(),
            volumes: volumes.collect(),
            attachments: attachments.map(Arc::new).collect(),
            attachless,
        }
    }

    fn heartbeat(&self, node: &str) -> Option<Timestamp> {
        self.heartbeats.as_ref()?.get(node).copied()
    }

    /// The cluster as a controller would see it, with this listing in place of watches.
    pub fn cluster(&self, coverage: Coverage, cloud: Arc<Cloud>, role: Role) -> Arc<ClusterClient> {
        let (view, whose) = (
            Arc::new(View::default()),
            (coverage, &*self.lease_namespace),
        );
        let api = Arc::new(Kube::new(&self.access, &self.runtime, whose, cloud, &view));
        for kind in Kind::REQUIRED {
            view.listed(kind, &BTreeSet::new());
        }
        // We do not ask which rights a person has. Any other that they lack shows when it is used.
        let mut missing = BTreeMap::new();
        if self.heartbeats.is_some() {
            view.listed(Kind::Heartbeat, &BTreeSet::new());
        } else {
            missing.insert(Feature::Heartbeats, "list leases in kube-node-lease");
        }
        view.set_missing(missing);
        for it in &self.nodes {
            let name = it.name_any();
            let heartbeat = Heartbeat::dated(self.heartbeat(&name), self.read_at);
            view.apply(api.translator.node_update(&name, Some(it)));
            view.apply(Update::DatedHeartbeat(NodeName::new(&name), heartbeat));
        }
        for it in &self.registrations {
            view.apply(api.translator.csi_node_update(&it.name_any(), Some(it)));
        }
        for it in &self.volumes {
            view.apply(api.translator.volume_update(&it.name_any(), Some(it)));
        }
        for it in &self.attachments {
            view.apply(api.translator.attachment_update(&it.name_any(), Some(it)));
        }
        ClusterClient::new(api, view, role)
    }

    pub async fn pods(&self, scope: &PodScope) -> Outcome<Vec<PodDetails>> {
        let (namespace, selector) = match scope {
            PodScope::Named(namespace, name) => {
                (namespace.as_deref(), format!("metadata.name={name}"))
            }
            PodScope::On(node) => (None, format!("spec.nodeName={}", node.as_str())),
            PodScope::In(namespace) => (Some(namespace.as_str()), String::new()),
            PodScope::All => (None, String::new()),
        };
        let pods = self.access.scoped(namespace);
        (pods.list_where(&selector, |it| Some(details::pod(&it)))).await
    }

    /// The pods that have claims, in these namespaces and perhaps in others.
    pub async fn pods_with_claims(&self, namespaces: BTreeSet<&str>) -> Outcome<Vec<PodDetails>> {
        let scopes = match namespaces.len() > MOST_POD_LISTS {
            true => vec![None],
            false => namespaces.into_iter().map(Some).collect(),
        };
        let pick = |it: core::Pod| Some(details::pod(&it)).filter(|it| !it.pod.claims.is_empty());
        let list = async |namespace| self.access.scoped(namespace).list(pick).await;
        let lists = join_few_at_once(scopes.into_iter().map(list)).await?;
        Ok(lists.into_iter().flatten().collect())
    }

    /// `None` if we may not read them.
    pub async fn pod_events(&self, namespace: Option<&str>) -> Outcome<Option<PodEvents>> {
        let events = self.access.scoped(namespace);
        let found = futures::try_join!(
            events.list_where(
                "reason=PodNeedsRestart,source=csi-unstick",
                details::restart_event
            ),
            events.list_where("reason=FailedMount", details::mount_failure),
            events.list_where("reason=FailedMapVolume", details::mount_failure),
        );
        Ok(
            unless_denied(found)?.map(|(restarts, mounts, maps)| PodEvents {
                restarts,
                mount_failures: [mounts, maps].concat(),
            }),
        )
    }

    /// `name`: a driver's, or what stands in for one in the Lease of a controller for every driver.
    pub async fn controller_signs(&self, name: &str) -> Outcome<ControllerSigns> {
        // No controller runs for a name that could not be part of a Lease's.
        if crate::cluster::driver_name(name).is_err() {
            return Ok(ControllerSigns::default());
        }
        let name = LeaseName::new(&self.lease_namespace, name);
        let (leases, events) = (
            self.access.within(&name.namespace),
            self.access.within(&name.namespace),
        );
        // A list, so that it takes no right beyond the one for the pods' Events.
        let notice = format!(
            "metadata.name={}",
            events::dry_run_notice(&name, self.read_at.wall).name_any()
        );
        let refreshed = events.list_where(&notice, |it: core::Event| Some(it.last_timestamp?.0));
        let (lease, refreshed) = futures::join!(leases.get(&name.name), refreshed);
        let (lease, refreshed) = (unless_denied(lease)?, unless_denied(refreshed)?);
        Ok(ControllerSigns {
            is_unread: lease.is_none(),
            lease: lease.flatten().as_ref().map(translate::lease),
            dry_run_at: refreshed.and_then(|mut it| it.pop()),
        })
    }

    /// `None` if we may not know.
    pub async fn has_namespace(&self, name: &str) -> Outcome<Option<bool>> {
        let found = self
            .access
            .all::<core::Namespace>()
            .get_metadata(name)
            .await;
        Ok(unless_denied(found)?.map(|it| it.is_some()))
    }

    /// `None` if there is no such claim, and `Some(None)` if it is not bound.
    pub async fn bound_volume(&self, claim: &ClaimName) -> Outcome<Option<Option<PvName>>> {
        let claims = self.access.within(&claim.namespace);
        let found = claims.get(&claim.name).await?;
        Ok(found.map(|it| fields::bound_volume(&it).map(PvName::new)))
    }

    /// Reads the attachments again.
    pub async fn attachments(&self) -> Outcome<Vec<AttachmentDetails>> {
        let all = self.access.all().list_lean().await?;
        Ok(all.iter().map(details::attachment).collect())
    }
}
