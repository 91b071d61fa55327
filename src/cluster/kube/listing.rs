//! Lists the cluster once, for a command that cannot wait for watches.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1 as storage;
use kube::ResourceExt;
use kube::api::ListParams;

use super::fault::call;
use super::list::{list, list_lean};
use super::{Access, Kube, LeaseName, NODE_LEASES, details, lease, on_node, translate};
use crate::cloud::Cloud;
use crate::cluster::{
    AttachmentDetails, ClusterClient, Feature, Kind, LeaderLease, Outcome, PodDetails, PodScope,
    RestartEvent, Role, Snapshot, Update, View,
};
use crate::runtime::Runtime;
use crate::safety::{AttachmentName, ClaimName, ClusterFault, Heartbeat, NodeName, Now, PvName};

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
    drivers: Option<Vec<storage::CSIDriver>>,
}

/// A person with few rights still gets what the rest can tell.
fn unless_denied<T>(result: Outcome<T>) -> Outcome<Option<T>> {
    match result {
        Err(ClusterFault::Denied(_)) => Ok(None),
        other => other.map(Some),
    }
}

impl Listing {
    pub async fn take(access: &Access, runtime: &Runtime, lease_namespace: &str) -> Outcome<Self> {
        let heartbeats = async {
            let leases = list_lean(access.within(NODE_LEASES)).await;
            Ok((unless_denied(leases)?, runtime.now()))
        };
        let (nodes, registrations, (heartbeats, read_at), volumes, attachments, drivers) = futures::try_join!(
            list_lean(access.all()),
            list_lean(access.all()),
            heartbeats,
            list_lean(access.all()),
            list_lean(access.all()),
            async { unless_denied(list_lean(access.all()).await) },
        )?;
        let by_name = |leases: Vec<Lease>| {
            let renewed = |it: &Lease| Some((it.name_any(), translate::renewed(it)?));
            leases.iter().filter_map(renewed).collect()
        };
        Ok(Self {
            access: access.clone(),
            runtime: runtime.clone(),
            lease_namespace: lease_namespace.to_owned(),
            read_at,
            nodes,
            registrations,
            heartbeats: heartbeats.map(by_name),
            volumes,
            attachments,
            drivers,
        })
    }

    /// The moment that the census speaks of.
    pub fn read_at(&self) -> Now {
        self.read_at
    }

    pub fn snapshot(&self) -> Snapshot {
        let registrations: BTreeMap<_, _> = self
            .registrations
            .iter()
            .map(|it| (it.name_any(), it))
            .collect();
        let node = |node: &core::Node| {
            let name = node.name_any();
            let details = details::node(
                node,
                registrations.get(&name).copied(),
                self.heartbeat(&name),
            );
            (NodeName::new(&name), Arc::new(details))
        };
        let volume = |it: &core::PersistentVolume| {
            (PvName::new(&it.name_any()), Arc::new(details::volume(it)))
        };
        let attachless = |drivers: &Vec<storage::CSIDriver>| {
            let attachless = drivers
                .iter()
                .filter(|it| it.spec.attach_required == Some(false));
            attachless.map(ResourceExt::name_any).collect()
        };
        Snapshot {
            nodes: self.nodes.iter().map(node).collect(),
            volumes: self.volumes.iter().map(volume).collect(),
            attachments: self
                .attachments
                .iter()
                .map(details::attachment)
                .map(Arc::new)
                .collect(),
            attachless: self.drivers.as_ref().map(attachless),
        }
    }

    pub fn locate_nodes(&self, cloud: &Cloud) {
        for node in &self.nodes {
            translate::locate(node, cloud);
        }
    }

    fn heartbeat(&self, node: &str) -> Option<Timestamp> {
        self.heartbeats.as_ref()?.get(node).copied()
    }

    /// The cluster as `driver`'s controller would see it, with this listing in place of watches.
    pub fn cluster(&self, driver: &str, cloud: Arc<Cloud>, role: Role) -> Arc<ClusterClient> {
        let view = Arc::new(View::default());
        let api = Kube::new(
            &self.access,
            &self.runtime,
            (driver, &self.lease_namespace),
            cloud,
            &view,
        );
        let translator = &api.translator;
        for kind in Kind::REQUIRED
            .into_iter()
            .chain(self.heartbeats.as_ref().map(|_| Kind::Heartbeat))
        {
            view.listed(kind, &BTreeSet::new());
        }
        // A right that a person lacks shows when it is used.
        let unheard = (Feature::Heartbeats, "list leases in kube-node-lease");
        view.set_missing(
            self.heartbeats
                .is_none()
                .then_some(unheard)
                .into_iter()
                .collect(),
        );
        for node in &self.nodes {
            let name = NodeName::new(&node.name_any());
            let heartbeat = Heartbeat::dated(self.heartbeat(name.as_str()), self.read_at);
            view.apply(Update::Node(name.clone(), Some(translator.node(node))));
            view.apply(Update::DatedHeartbeat(name, heartbeat));
        }
        for it in &self.registrations {
            view.apply(Update::Registration(
                NodeName::new(&it.name_any()),
                translator.registration(it),
            ));
        }
        for it in &self.volumes {
            view.apply(Update::Volume(
                PvName::new(&it.name_any()),
                translator.volume(it),
            ));
        }
        for it in &self.attachments {
            view.apply(Update::Attachment(
                AttachmentName::new(&it.name_any()),
                translator.attachment(it),
            ));
        }
        ClusterClient::new(api, view, role)
    }

    pub async fn pods(&self, scope: &PodScope) -> Outcome<Vec<PodDetails>> {
        let (access, all) = (&self.access, ListParams::default());
        let (api, params) = match scope {
            PodScope::Pending => (access.all(), all.fields("status.phase=Pending")),
            PodScope::On(node) => (access.all(), on_node(node)),
            PodScope::In(namespace) => (access.within(namespace), all),
            PodScope::All => (access.all(), all),
        };
        Ok(list(api, params).await?.iter().map(details::pod).collect())
    }

    pub async fn restart_events(&self) -> Outcome<Vec<RestartEvent>> {
        let ours = ListParams::default().fields("reason=PodNeedsRestart,source=csi-unstick");
        let events = unless_denied(list(self.access.all(), ours).await)?;
        Ok(events
            .iter()
            .flatten()
            .filter_map(details::restart_event)
            .collect())
    }

    /// `None` if there is no such claim, and `Some(None)` if it is not bound.
    pub async fn bound_volume(&self, claim: &ClaimName) -> Outcome<Option<Option<PvName>>> {
        let claims = self
            .access
            .within::<core::PersistentVolumeClaim>(&claim.namespace);
        let found = call(claims.get_opt(&claim.name)).await?;
        Ok(found.map(|it| {
            it.spec?
                .volume_name
                .filter(|it| !it.is_empty())
                .as_deref()
                .map(PvName::new)
        }))
    }

    /// As they are now.
    pub async fn attachments(&self) -> Outcome<Vec<AttachmentDetails>> {
        let all = list_lean(self.access.all()).await?;
        Ok(all.iter().map(details::attachment).collect())
    }

    /// `driver`'s controller, by its Lease.
    pub async fn lease(&self, driver: &str) -> Outcome<Option<LeaderLease>> {
        lease(&self.access, &LeaseName::new(&self.lease_namespace, driver)).await
    }
}
