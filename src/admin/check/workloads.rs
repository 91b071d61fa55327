//! Finds the workloads that run a container with our name.

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::authentication::v1::UserInfo;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use serde_json::Value;

use crate::cluster::kube::fields;
use crate::cluster::kube::objects::Object;
use crate::cluster::kube::review::ServiceAccount;
use crate::cluster::{Access, Outcome};
use crate::inject::CONTAINER;
use crate::safety::printable;

const POD_NAME: &str = "authentication.kubernetes.io/pod-name";

pub struct Workload {
    /// As kubectl writes it: `deployment/NAME`.
    pub name: String,
    pub namespace: String,
    /// The spec of its pods as JSON, which is how `inject` reads one.
    pub spec: Value,
    /// How many pods it wants, how many are ready, and how many have the present template.
    pub pods: [i32; 3],
}

impl Workload {
    fn new<K: Object>(object: &K, spec: &PodSpec, pods: [Option<i32>; 3]) -> Option<Self> {
        let mut containers = (spec.containers.iter()).chain(spec.init_containers.iter().flatten());
        containers.find(|it| it.name == CONTAINER)?;
        let kind = K::kind(&()).to_ascii_lowercase();
        Some(Self {
            name: format!("{kind}/{}", printable(&object.name_any())),
            namespace: object.namespace()?,
            spec: serde_json::to_value(spec).ok()?,
            pods: pods.map(Option::unwrap_or_default),
        })
    }
}

/// The pod that `user`'s token was issued to, if it is one of ours. Also `None` if we may not list
/// pods, since that missing right is reported with the others.
pub async fn own_pod(access: &Access, user: &UserInfo) -> Option<Workload> {
    let account = ServiceAccount::of_user(user.username.as_ref()?)?;
    let name = user.extra.as_ref()?.get(POD_NAME)?.last()?;
    let workload = |pod: Pod| {
        let ready = fields::conditions(&pod).any(|it| it.type_ == "Ready" && it.status == "True");
        Workload::new(&pod, pod.spec.as_ref()?, [1, ready.into(), 1].map(Some))
    };
    // A sidecar may list pods, but not get one.
    let (pods, named) = (
        access.within(&account.namespace),
        format!("metadata.name={name}"),
    );
    pods.list_where(&named, workload).await.ok()?.pop()
}

/// Those in `namespace`, or with `None` in any.
pub async fn list(access: &Access, namespace: Option<&str>) -> Outcome<Vec<Workload>> {
    let (deployments, stateful_sets) = (access.scoped(namespace), access.scoped(namespace));
    let daemon_sets = access.scoped(namespace);
    let found = futures::try_join!(
        deployments.list(|it: Deployment| {
            let (spec, now) = (it.spec.as_ref()?, it.status.as_ref()?);
            let pods = [spec.replicas, now.ready_replicas, now.updated_replicas];
            Workload::new(&it, spec.template.spec.as_ref()?, pods)
        }),
        stateful_sets.list(|it: StatefulSet| {
            let (spec, now) = (it.spec.as_ref()?, it.status.as_ref()?);
            let pods = [spec.replicas, now.ready_replicas, now.updated_replicas];
            Workload::new(&it, spec.template.spec.as_ref()?, pods)
        }),
        daemon_sets.list(|it: DaemonSet| {
            let (spec, now) = (it.spec.as_ref()?, it.status.as_ref()?);
            let (wanted, ready) = (now.desired_number_scheduled, now.number_ready);
            let pods = [Some(wanted), Some(ready), now.updated_number_scheduled];
            Workload::new(&it, spec.template.spec.as_ref()?, pods)
        }),
    )?;
    Ok(<[_; 3]>::from(found).into_iter().flatten().collect())
}
