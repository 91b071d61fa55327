//! Where we are installed, with what rights, and for which drivers.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::authorization::v1::{SubjectAccessReview, SubjectAccessReviewSpec};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use k8s_openapi::api::storage::v1::CSINode;
use kube::api::{ListParams, PostParams};
use kube::{Api, Resource, ResourceExt};
use serde_json::Value;

use super::{Upkeep, gather, in_turns};
use crate::cloud::Cloud;
use crate::cluster::LeaseName;
use crate::cluster::Outcome;
use crate::cluster::Right;
use crate::cluster::kube::fault::call;
use crate::cluster::kube::review;
use crate::cluster::kube::translate::Translator;
use crate::inject::CONTAINER;
use crate::safety::{InstanceId, VolumeId, printable};

const ACCOUNT_PREFIX: &str = "system:serviceaccount:";
const POD_NAME: &str = "authentication.kubernetes.io/pod-name";

/// Something that runs a container of our name.
pub struct Workload {
    /// As kubectl writes it: `deployment/NAME`.
    pub name: String,
    pub namespace: String,
    /// That of its pods, as JSON.
    pub spec: Value,
    pub pods: PodCounts,
}

#[derive(Clone, Copy, Default)]
pub struct PodCounts {
    pub wanted: i32,
    pub ready: i32,
    pub updated: i32,
}

impl PodCounts {
    fn new([wanted, ready, updated]: [Option<i32>; 3]) -> Self {
        Self {
            wanted: wanted.unwrap_or_default(),
            ready: ready.unwrap_or_default(),
            updated: updated.unwrap_or_default(),
        }
    }
}

impl Workload {
    fn new<K: Resource<DynamicType = ()>>(
        object: &K,
        spec: Option<&PodSpec>,
        counts: [Option<i32>; 3],
    ) -> Option<Self> {
        let spec = spec?;
        let mut containers = (spec.containers.iter()).chain(spec.init_containers.iter().flatten());
        containers.find(|it| it.name == CONTAINER)?;
        let kind = K::kind(&()).to_ascii_lowercase();
        Some(Self {
            name: format!("{kind}/{}", printable(&object.name_any())),
            namespace: object.namespace()?,
            spec: serde_json::to_value(spec).ok()?,
            pods: PodCounts::new(counts),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceAccount {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for ServiceAccount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}/{}",
            printable(&self.namespace),
            printable(&self.name)
        )
    }
}

/// Whose credentials we have.
pub struct Caller {
    pub user: String,
    pub account: Option<ServiceAccount>,
    /// The pod that the token was issued to.
    pod: Option<String>,
}

/// What the cluster has in one driver's cloud.
pub struct Inventory {
    pub volumes: Vec<VolumeId>,
    pub instances: Vec<InstanceId>,
}

impl Upkeep {
    pub async fn caller(&self) -> Outcome<Caller> {
        let info = self.access.user().await?;
        let user = info.username.unwrap_or_default();
        let account = (user.strip_prefix(ACCOUNT_PREFIX)).and_then(|it| it.split_once(':'));
        Ok(Caller {
            account: account.map(|(namespace, name)| ServiceAccount {
                namespace: namespace.to_owned(),
                name: name.to_owned(),
            }),
            pod: info.extra.and_then(|mut it| it.remove(POD_NAME)?.pop()),
            user: printable(&user),
        })
    }

    /// The pod that we run in, if it is one of ours. A sidecar may list pods, but not get one.
    pub async fn own_pod(&self, caller: &Caller) -> Outcome<Option<Workload>> {
        let Some((account, name)) = caller.account.as_ref().zip(caller.pod.as_ref()) else {
            return Ok(None);
        };
        let named = ListParams::default().fields(&format!("metadata.name={name}"));
        let found = gather(self.access.within(&account.namespace), named, |pod: Pod| {
            let mut conditions = pod
                .status
                .iter()
                .flat_map(|it| it.conditions.iter().flatten());
            let ready = conditions.any(|it| it.type_ == "Ready" && it.status == "True");
            Workload::new(&pod, pod.spec.as_ref(), [1, ready.into(), 1].map(Some))
        });
        Ok(found.await?.pop())
    }

    /// Those in `namespace`, or with `None` in any.
    pub async fn workloads(&self, namespace: Option<&str>) -> Outcome<Vec<Workload>> {
        let all = ListParams::default;
        let deployments = gather(self.access.scoped(namespace), all(), |it: Deployment| {
            let (spec, status) = (it.spec.as_ref()?, it.status.as_ref()?);
            let counts = [
                spec.replicas,
                status.ready_replicas,
                status.updated_replicas,
            ];
            Workload::new(&it, spec.template.spec.as_ref(), counts)
        });
        let stateful_sets = gather(self.access.scoped(namespace), all(), |it: StatefulSet| {
            let (spec, status) = (it.spec.as_ref()?, it.status.as_ref()?);
            let counts = [
                spec.replicas,
                status.ready_replicas,
                status.updated_replicas,
            ];
            Workload::new(&it, spec.template.spec.as_ref(), counts)
        });
        let daemon_sets = gather(self.access.scoped(namespace), all(), |it: DaemonSet| {
            let (spec, status) = (it.spec.as_ref()?, it.status.as_ref()?);
            let (wanted, ready) = (status.desired_number_scheduled, status.number_ready);
            let counts = [Some(wanted), Some(ready), status.updated_number_scheduled];
            Workload::new(&it, spec.template.spec.as_ref(), counts)
        });
        let found = futures::try_join!(deployments, stateful_sets, daemon_sets)?;
        Ok(<[_; 3]>::from(found).into_iter().flatten().collect())
    }

    /// Those that are registered on some node.
    pub async fn drivers(&self) -> Outcome<BTreeSet<String>> {
        let drivers = |it: CSINode| Some(it.spec.drivers);
        let drivers = gather(self.access.all(), ListParams::default(), drivers).await?;
        Ok(drivers.into_iter().flatten().map(|it| it.name).collect())
    }

    pub async fn inventory(&self, driver: &str, cloud: Arc<Cloud>) -> Outcome<Inventory> {
        let (all, driver) = (ListParams::default, driver.to_owned());
        let translator = Translator { driver, cloud };
        let volumes = gather(self.access.all(), all(), |it| {
            Some(translator.volume(&it)?.volume)
        });
        let instances = gather(self.access.all(), all(), |it| {
            translator.registration(&it).id().cloned()
        });
        // The cloud learns its region from the Nodes. A person who may not list them can still set it.
        let nodes = gather(self.access.all(), all(), |it| {
            Some(translator.node(&it).name)
        });
        let (volumes, instances, _) = futures::join!(volumes, instances, nodes);
        let (volumes, instances) = (volumes?, instances?);
        Ok(Inventory { volumes, instances })
    }

    /// Those of `rights` that `account` lacks, or with `None` that the caller does.
    pub async fn lacking(
        &self,
        account: Option<&ServiceAccount>,
        rights: &[Right],
        lease: &LeaseName,
    ) -> Outcome<Vec<Right>> {
        let questions = rights.iter().map(|right| async move {
            let attributes = review::attributes(right, lease);
            let Some(ServiceAccount { namespace, name }) = account else {
                return review::may_we(&self.access, attributes).await;
            };
            let spec = SubjectAccessReviewSpec {
                user: Some(format!("{ACCOUNT_PREFIX}{namespace}:{name}")),
                groups: Some(vec![
                    "system:authenticated".to_owned(),
                    "system:serviceaccounts".to_owned(),
                    format!("system:serviceaccounts:{namespace}"),
                ]),
                resource_attributes: Some(attributes),
                ..Default::default()
            };
            let question = SubjectAccessReview {
                spec,
                ..Default::default()
            };
            let reviews: Api<SubjectAccessReview> = self.access.all();
            let answer = call(reviews.create(&PostParams::default(), &question)).await?;
            Ok(answer.status.is_some_and(|it| it.allowed))
        });
        let answers = rights.iter().zip(in_turns(questions).await?);
        Ok(answers
            .filter_map(|(right, allowed)| (!allowed).then_some(*right))
            .collect())
    }
}
