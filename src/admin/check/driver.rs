//! Whether one driver's volumes are protected: something can tell where they are, and a controller is at work.

use super::findings::Finding;
use super::install::Install;
use super::{Args, cloud};
use crate::admin::Upkeep;
use crate::cli::flags::{CloudChoice, CloudFlags, Trust};
use crate::cloud::Provider;
use crate::cluster::LeaseName;
use crate::cluster::Outcome;
use crate::inject::CONTAINER;
use crate::runtime::Runtime;
use crate::safety::{Absence, ClusterFault, printable};

const KNOWN: &str = "cloud_known";
const LEASE: &str = "lease";

pub struct Driver<'a> {
    pub api: &'a Upkeep,
    pub args: &'a Args,
    pub name: &'a str,
    pub controller: Option<Install<'a>>,
    pub in_pod: bool,
}

impl Driver<'_> {
    /// Returns the subject, and what was found of it.
    pub async fn check(self) -> (String, Vec<Finding>) {
        let subject = format!("driver {}", printable(self.name));
        let flags = self.cloud_flags();
        let found = match flags.provider_of(self.name) {
            Some(provider) => self.with_cloud(provider, &flags).await,
            None => self.without_cloud(&flags).await,
        };
        (subject, found)
    }

    /// The caller's flags, and the controller's where the caller gave none.
    fn cloud_flags(&self) -> CloudFlags {
        let mut flags = self.args.cloud.clone();
        // That we are to ask no cloud says nothing of what the controller does.
        if flags.cloud == CloudChoice::None {
            flags.cloud = CloudChoice::Auto;
        }
        let Some(controller) = self.controller else {
            return flags;
        };
        if flags.cloud == CloudChoice::Auto {
            flags.cloud = controller.cloud().unwrap_or(CloudChoice::Auto);
        }
        if flags.cloud_config.is_empty() {
            flags.cloud_config = controller.cloud_config(self.in_pod);
        }
        if flags.trust.is_empty() {
            flags.trust = controller.trust();
        }
        flags
    }

    async fn with_cloud(&self, provider: &Provider, flags: &CloudFlags) -> Vec<Finding> {
        let cloud = provider.open(&Runtime::system(), &flags.settings());
        let caveat = match cloud.capabilities().absence {
            Absence::Unproven => {
                ", where a machine that is not found counts as gone only with --trust not-found"
            }
            Absence::Trusted => ", where a machine that is not found is trusted to be gone",
            Absence::Gone | Absence::NameIsFree => "",
        };
        let mut found = vec![
            Finding::ok(KNOWN, format!("its cloud is {}{caveat}", provider.name)),
            self.lease(|name| self.vacant(name)).await,
        ];
        if self.args.cloud.cloud == CloudChoice::None {
            return found;
        }
        let command = (!self.in_pod).then(|| self.command_in_the_pod());
        // What the caller's machine has at the controller's paths is not the controller's.
        if let Some((command, file)) = command.as_ref().zip(flags.cloud_config.first())
            && self.args.cloud.cloud_config.is_empty()
        {
            let file = printable(&file.to_string_lossy());
            found.push(Finding::warning(
                cloud::CREDENTIALS,
                format!("cloud rights were not checked: {file} is in the controller's pod"),
                format!("run {command}"),
            ));
        } else if let Err(fault) = cloud.check_config().await {
            found.push(cloud::unconfigured(&fault, command.as_deref()));
        } else {
            match self.api.inventory(self.name, cloud.clone()).await {
                Ok(inventory) => {
                    found.extend(cloud::check(&*cloud, &inventory, command.as_deref()).await)
                }
                Err(fault) => found.push(unread(cloud::CREDENTIALS, fault)),
            }
        }
        found
    }

    /// A sidecar takes the Lease only if its driver says where volumes are published.
    async fn without_cloud(&self, flags: &CloudFlags) -> Vec<Finding> {
        const NAME_IT: &str =
            "if its volumes are in a cloud that we know, pass --cloud to the controller";
        let Some(controller) = self.controller else {
            // A sidecar whose manifest names no driver may still be this one's.
            return match self.holder(&self.lease_name()).await {
                Ok(Some(held)) => vec![held],
                _ => vec![Finding::warning(
                    KNOWN,
                    "no cloud is known for it, and no controller holds its Lease",
                    format!("add the controller sidecar, which asks the driver; {NAME_IT}"),
                )],
            };
        };
        if flags.cloud == CloudChoice::None {
            let message = "--cloud is none, so the controller frees no volume";
            return vec![Finding::failed(KNOWN, message, "take that flag off")];
        }
        if !controller.is_sidecar() {
            return vec![Finding::failed(
                KNOWN,
                "no cloud is known for it, and a standalone controller cannot ask the driver instead",
                format!("run the controller as a sidecar; {NAME_IT}"),
            )];
        }
        let taints = match flags.trust.contains(&Trust::ShutdownTaint) {
            true => "the out-of-service or the shutdown taint",
            false => "someone else's out-of-service taint",
        };
        let source = format!(
            "no cloud is asked: the evidence comes from the driver, and a machine counts as dead by {taints}"
        );
        let vacant = |name: &LeaseName| {
            if controller.is_on("dry-run") {
                return self.vacant(name);
            }
            Finding::failed(
                LEASE,
                format!(
                    "no controller holds the Lease {name}, so the driver seems to offer no evidence, and calls are only forwarded"
                ),
                format!(
                    "see in kubectl logs {} -c {CONTAINER} whether the driver lacks LIST_VOLUMES_PUBLISHED_NODES, which some offer behind a flag; {NAME_IT}",
                    controller.target()
                ),
            )
        };
        vec![Finding::ok(KNOWN, source), self.lease(vacant).await]
    }

    async fn lease(&self, vacant: impl FnOnce(&LeaseName) -> Finding) -> Finding {
        let name = self.lease_name();
        match self.holder(&name).await {
            Ok(held) => held.unwrap_or_else(|| vacant(&name)),
            Err(fault) => unread(LEASE, fault),
        }
    }

    fn lease_name(&self) -> LeaseName {
        let namespace = self.controller.and_then(Install::lease_namespace);
        let namespace = namespace
            .as_ref()
            .unwrap_or(&self.args.kube.lease_namespace);
        LeaseName::new(namespace, self.name)
    }

    /// `None` if nobody renews the Lease.
    async fn holder(&self, name: &LeaseName) -> Outcome<Option<Finding>> {
        let lease = match self.api.lease(name).await? {
            Some(lease) if self.api.is_renewed(&lease).await? => lease.state,
            _ => return Ok(None),
        };
        let holder = printable(&lease.holder.unwrap_or_default());
        let mode = if lease.standalone {
            "standalone"
        } else {
            "as a sidecar"
        };
        let message = format!("{holder} holds the Lease {name}, {mode}");
        Ok(Some(if lease.paused {
            let namespace = &name.namespace;
            let (driver, message) = (name.driver(), format!("{message}, but is paused"));
            let remedy =
                format!("csi-unstick resume --driver-name {driver} --lease-namespace {namespace}");
            Finding::warning(LEASE, message, remedy)
        } else {
            Finding::ok(LEASE, message)
        }))
    }

    fn vacant(&self, name: &LeaseName) -> Finding {
        let message = format!("no controller holds the Lease {name}, so no dead node is released");
        match self.controller {
            Some(it) if it.is_on("dry-run") => Finding::warning(
                LEASE,
                message,
                "take --dry-run off the controller when you trust it",
            ),
            Some(it) => {
                let remedy = format!("see why in kubectl logs {} -c {CONTAINER}", it.target());
                Finding::failed(LEASE, message, remedy)
            }
            None => Finding::failed(
                LEASE,
                message,
                "install a controller, or pass its --lease-namespace",
            ),
        }
    }

    fn command_in_the_pod(&self) -> String {
        let target = self
            .controller
            .map_or_else(|| "POD".to_owned(), Install::target);
        let driver = printable(self.name);
        format!("kubectl exec {target} -c {CONTAINER} -- /csi-unstick check --driver-name {driver}")
    }
}

fn unread(test: &'static str, fault: ClusterFault) -> Finding {
    Finding::failed(test, fault, "mend that, and run check again")
}
