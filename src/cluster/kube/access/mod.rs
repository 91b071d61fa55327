//! How we reach the API server: a kubeconfig, or the pod's service account.

mod client;
mod token;

use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::authentication::v1::{SelfSubjectReview, UserInfo};
use kube::api::PostParams;
use kube::config::{Kubeconfig, KubeconfigError};
use kube::{Api, Client, Resource};

use super::events::PendingEvents;
use super::fault::call;
use crate::cluster::Outcome;
use crate::safety::{NodeName, OwnNode};
use token::TokenError;

const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

/// The libraries' own messages are left out where they can quote the file, token and all.
#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    #[error("cannot read the kubeconfig {0}: {1}")]
    Unreadable(PathBuf, std::io::Error),
    #[error("the kubeconfig is not valid YAML, or not a kubeconfig{}", .line.map(|it| format!(": see line {it}")).unwrap_or_default())]
    Malformed { line: Option<u64> },
    #[error("the kubeconfig is not usable: {0}")]
    Unusable(KubeconfigError),
    #[error("the kubeconfig's server must begin with https:// or http://")]
    Server,
    #[error("cannot use the kubeconfig's token: {0}")]
    Token(TokenError),
    #[error("cannot use the kubeconfig's token file {0}: {1}")]
    TokenFile(String, TokenError),
    #[error("cannot run the kubeconfig's credential plugin: {0}")]
    PluginMissing(std::io::Error),
    #[error("the kubeconfig's credential plugin failed ({0})")]
    PluginFailed(ExitStatus),
    #[error("the pod's service account is not usable: {0}")]
    ServiceAccount(kube::config::InClusterError),
    #[error("the cluster's certificates, credentials or proxy cannot be loaded")]
    Credentials,
    #[error("found no cluster: pass --kubeconfig, or set KUBECONFIG")]
    NoCluster,
}

impl From<KubeconfigError> for AccessError {
    fn from(error: KubeconfigError) -> Self {
        match error {
            KubeconfigError::ReadConfig(error, path) => Self::Unreadable(path, error),
            KubeconfigError::Parse(error) => Self::Malformed {
                line: error.location().map(|it| it.line()),
            },
            other => Self::Unusable(other),
        }
    }
}

#[derive(Clone)]
pub struct Access {
    client: Client,
    pub(super) pending_events: Arc<PendingEvents>,
}

impl Access {
    /// `None` if there is no cluster to be found. `~/.kube/config` is never used unasked: it would
    /// point a trial run at whatever cluster its owner last worked on.
    pub async fn find(kubeconfig: Option<&Path>) -> Result<Option<Self>, AccessError> {
        let file = match kubeconfig {
            Some(path) => Some(Kubeconfig::read_from(path)?),
            None => Kubeconfig::from_env()?,
        };
        Self::open(file, None).await
    }

    /// Finds the cluster as kubectl does.
    pub async fn for_a_person(
        kubeconfig: Option<&Path>,
        context: Option<&str>,
    ) -> Result<Self, AccessError> {
        let at_home = std::env::home_dir().map(|it| it.join(".kube/config"));
        let file = match (kubeconfig, Kubeconfig::from_env().transpose()) {
            (Some(path), _) => Some(Kubeconfig::read_from(path)?),
            (None, Some(named)) => Some(named?),
            (None, None) => {
                (at_home.filter(|it| it.exists()).map(Kubeconfig::read_from)).transpose()?
            }
        };
        Self::open(file, context)
            .await?
            .ok_or(AccessError::NoCluster)
    }

    async fn open(
        file: Option<Kubeconfig>,
        context: Option<&str>,
    ) -> Result<Option<Self>, AccessError> {
        let client = match file {
            Some(file) => client::from_file(file, context).await?,
            None if context.is_none()
                && is_in_pod()
                && Path::new(SERVICE_ACCOUNT_TOKEN).exists() =>
            {
                client::in_pod()?
            }
            None => return Ok(None),
        };
        let pending_events = Arc::default();
        Ok(Some(Self {
            client,
            pending_events,
        }))
    }

    /// For a process that is about to exit. Fails if any Event so far could not be written.
    pub async fn events_sent(&self) -> Outcome<()> {
        self.pending_events.emptied().await
    }

    /// The context's namespace, or the pod's.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// A pod's token names its node, from Kubernetes 1.30.
    pub async fn own_node(&self) -> OwnNode {
        if !is_in_pod() {
            return OwnNode::Outside;
        }
        const NODE: &str = "authentication.kubernetes.io/node-name";
        let user = self.user().await.ok();
        let name = user.and_then(|it| it.extra?.remove(NODE)?.pop());
        name.map_or(OwnNode::Unknown, |it| OwnNode::Named(NodeName::new(&it)))
    }

    /// Who the API server takes us for.
    pub async fn user(&self) -> Outcome<UserInfo> {
        let (params, question) = (PostParams::default(), SelfSubjectReview::default());
        let review = call(self.all::<SelfSubjectReview>().create(&params, &question)).await?;
        Ok((review.status.and_then(|it| it.user_info)).unwrap_or_default())
    }

    pub fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub fn within<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// With `None`, in every namespace.
    pub fn scoped<K>(&self, namespace: Option<&str>) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        namespace.map_or_else(|| self.all(), |it| self.within(it))
    }
}

fn is_in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}
