//! Whether one driver's volumes are protected: the cloud or the driver can tell where they are, and
//! a controller holds the driver's Lease.

use super::findings::Finding;
use super::install::Install;
use super::{Check, cloud};
use crate::admin::leases::OurLease;
use crate::cloud::{CloudChoice, Provider, Settings, Trust};
use crate::cluster::{LeaseName, Outcome};
use crate::inject::CONTAINER;
use crate::runtime::Runtime;
use crate::safety::{Absence, ClusterFault, printable};

const KNOWN: &str = "cloud_known";
const LEASE: &str = "lease";
const NAME_IT: &str = "if its volumes are in a cloud that we know, pass --cloud to the controller";

pub struct Driver<'a> {
    pub check: &'a Check,
    pub name: &'a str,
    pub controller: Option<Install<'a>>,
    /// Whether we run in one of our own pods, and so have its credentials and files.
    pub in_pod: bool,
}

impl Driver<'_> {
    /// Returns the subject, and what was found of it.
    pub async fn check(self) -> (String, Vec<Finding>) {
        // The caller's `--cloud none` only keeps `check` from asking the cloud. It says nothing of
        // what the controller does.
        let choice = match self.check.cloud {
            CloudChoice::Auto | CloudChoice::None => self.controller.and_then(Install::cloud),
            given => Some(given),
        };
        let choice = choice.unwrap_or(CloudChoice::Auto);
        let found = match choice.provider(|| Provider::of_driver(self.name)) {
            Some(provider) => self.with_cloud(provider).await,
            None => self.without_cloud(choice).await,
        };
        (format!("driver {}", printable(self.name)), found)
    }

    fn trusts(&self, what: Trust) -> bool {
        match self.controller {
            Some(it) if self.check.trust.is_empty() => it.trust().contains(&what),
            _ => self.check.trust.contains(&what),
        }
    }

    async fn with_cloud(&self, provider: &Provider) -> Vec<Finding> {
        let settings = Settings {
            config: match self.controller {
                Some(it) if self.check.cloud_config.is_empty() => it.cloud_config(self.in_pod),
                _ => self.check.cloud_config.clone(),
            },
            trusts_not_found: self.trusts(Trust::NotFound),
            handle: None,
        };
        let cloud = provider.open(&Runtime::system(), &settings);
        let caveat = match cloud.capabilities().absence {
            Absence::Unproven => {
                ", where a machine that is not found counts as gone only with --trust not-found"
            }
            Absence::Trusted => ", where a machine that is not found is trusted to be gone",
            Absence::Gone | Absence::NameIsFree => "",
        };
        let mut found = vec![
            Finding::ok(KNOWN, format!("its cloud is {}{caveat}", provider.name)),
            self.lease(true).await,
        ];
        if self.check.cloud == CloudChoice::None {
            return found;
        }
        let command = (!self.in_pod).then(|| self.command_in_the_pod());
        // The controller's paths are in its pod. The caller's machine may have other files there.
        if let Some((command, file)) = command.as_ref().zip(settings.config.first())
            && self.check.cloud_config.is_empty()
        {
            let file = printable(&file.to_string_lossy());
            found.push(Finding::warning(
                cloud::CREDENTIALS,
                format!("cloud rights were not checked: {file} is in the controller's pod"),
                format!("run {command}"),
            ));
        } else {
            let checked = cloud::check(&self.check.access, self.name, &cloud, command.as_deref());
            found.extend(
                checked
                    .await
                    .unwrap_or_else(|it| vec![unread(cloud::CREDENTIALS, it)]),
            );
        }
        found
    }

    /// For a driver whose cloud we do not know. A sidecar then takes the Lease only if the driver says
    /// where its volumes are published, so the Lease shows whether it does.
    async fn without_cloud(&self, choice: CloudChoice) -> Vec<Finding> {
        let Some(controller) = self.controller else {
            // A sidecar whose manifest names no driver may still be this one's.
            let held = self.holder(&self.lease_name()).await.unwrap_or_default();
            let message = "no cloud is known for it, and no controller holds its Lease";
            let remedy = format!("add the controller sidecar, which asks the driver; {NAME_IT}");
            return vec![held.unwrap_or_else(|| Finding::warning(KNOWN, message, remedy))];
        };
        if choice == CloudChoice::None {
            let message = "--cloud is none, so the controller frees no volume";
            return vec![Finding::failed(KNOWN, message, "take that flag off")];
        }
        if !controller.is_sidecar() {
            let message = "no cloud is known for it, and a standalone controller cannot ask the driver instead";
            let remedy = format!("run the controller as a sidecar; {NAME_IT}");
            return vec![Finding::failed(KNOWN, message, remedy)];
        }
        let taints = match self.trusts(Trust::ShutdownTaint) {
            true => "the out-of-service or the shutdown taint",
            false => "someone else's out-of-service taint",
        };
        let source = format!(
            "no cloud is asked: the evidence comes from the driver, and a machine counts as dead by {taints}"
        );
        vec![Finding::ok(KNOWN, source), self.lease(false).await]
    }

    async fn lease(&self, has_cloud: bool) -> Finding {
        let name = self.lease_name();
        match self.holder(&name).await {
            Ok(held) => held.unwrap_or_else(|| self.vacant(&name, has_cloud)),
            Err(fault) => unread(LEASE, fault),
        }
    }

    fn lease_name(&self) -> LeaseName {
        LeaseName::new(&self.check.lease_namespace(self.controller), self.name)
    }

    /// `None` if nobody renews the Lease.
    async fn holder(&self, name: &LeaseName) -> Outcome<Option<Finding>> {
        let lease = match OurLease::get(&self.check.access, name).await? {
            Some(lease) if lease.is_renewed(&self.check.access).await? => lease.state,
            _ => return Ok(None),
        };
        let holder = printable(&lease.holder.unwrap_or_default());
        let mode = match lease.standalone {
            true => "standalone",
            false => "as a sidecar",
        };
        let message = format!("{holder} holds the Lease {name}, {mode}");
        if !lease.paused {
            return Ok(Some(Finding::ok(LEASE, message)));
        }
        let (driver, namespace) = (name.driver(), &name.namespace);
        let remedy =
            format!("csi-unstick resume --driver-name {driver} --lease-namespace {namespace}");
        Ok(Some(Finding::warning(
            LEASE,
            message + ", but is paused",
            remedy,
        )))
    }

    fn vacant(&self, name: &LeaseName, has_cloud: bool) -> Finding {
        let message = format!("no controller holds the Lease {name}, so no dead node is released");
        let Some(controller) = self.controller else {
            let remedy = "install a controller, or pass its --lease-namespace";
            return Finding::failed(LEASE, message, remedy);
        };
        let logs = format!("kubectl logs {} -c {CONTAINER}", controller.target());
        if controller.is_on("dry-run") {
            let remedy = "take --dry-run off the controller when you trust it";
            Finding::warning(LEASE, message, remedy)
        } else if has_cloud {
            Finding::failed(LEASE, message, format!("see why in {logs}"))
        } else {
            let message = format!(
                "no controller holds the Lease {name}, so the driver seems to offer no evidence, and calls are only forwarded"
            );
            let remedy = format!(
                "see in {logs} whether the driver lacks LIST_VOLUMES_PUBLISHED_NODES, which some offer behind a flag; {NAME_IT}"
            );
            Finding::failed(LEASE, message, remedy)
        }
    }

    fn command_in_the_pod(&self) -> String {
        let target = self.controller.map_or("POD".to_owned(), Install::target);
        let driver = printable(self.name);
        format!("kubectl exec {target} -c {CONTAINER} -- /csi-unstick check --driver-name {driver}")
    }
}

fn unread(test: &'static str, fault: ClusterFault) -> Finding {
    Finding::failed(test, fault, "mend that, and run check again")
}
