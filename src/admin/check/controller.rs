//! Whether one controller can work: the cloud or the driver gives it evidence, and it holds its Lease.

use super::findings::Finding;
use super::install::Install;
use super::{Check, cloud};
use crate::admin::leases::OurLease;
use crate::cloud::{CloudChoice, CloudFlags, Provider, Trust};
use crate::cluster::{Coverage, LeaseName, Outcome};
use crate::inject::CONTAINER;
use crate::runtime::Runtime;
use crate::safety::{Absence, ClusterFault, printable};

const KNOWN: &str = "cloud_known";
const LEASE: &str = "lease";
const NAME_IT: &str = "if its volumes are in a cloud that we know, pass --cloud to the controller";

#[derive(Clone, Copy)]
pub struct Controller<'a> {
    pub check: &'a Check,
    /// `None` if we have found no workload that runs it.
    pub install: Option<Install<'a>>,
    /// Whether we run in one of our own pods, and so have its credentials and files.
    pub in_pod: bool,
}

impl Controller<'_> {
    fn flags(&self) -> CloudFlags {
        self.check.cloud_flags(self.install, self.in_pod)
    }

    /// The platform that it asks, if it serves this one driver.
    pub fn platform(&self, driver: &str) -> Option<&'static Provider> {
        match self.install.is_some_and(Install::is_sidecar) {
            true => self.flags().volume_source_of(driver),
            false => self.flags().provider_of(driver),
        }
    }

    pub fn asks_its_driver(&self) -> bool {
        self.install.is_some_and(Install::is_sidecar) && self.flags().cloud != CloudChoice::None
    }

    /// For a controller for every driver. Returns the subject, and what was found of it.
    pub async fn check_platform(self, platform: &'static Provider) -> (String, Vec<Finding>) {
        let found = self.with_cloud(Coverage::all(platform), platform).await;
        (format!("platform {}", platform.name), found)
    }

    pub async fn with_cloud(&self, coverage: Coverage, provider: &Provider) -> Vec<Finding> {
        let settings = self.flags().settings(provider);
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
            self.lease(&coverage.name(), true).await,
        ];
        if self.check.cloud.cloud == CloudChoice::None {
            return found;
        }
        let command = (!self.in_pod).then(|| self.command_in_the_pod(&coverage));
        // The controller's paths are in its pod. The caller's machine may have other files there.
        if let Some((command, file)) = command.as_ref().zip(settings.config.first())
            && self.check.cloud.cloud_config.is_empty()
        {
            let file = printable(&file.to_string_lossy());
            found.push(Finding::warning(
                cloud::CREDENTIALS,
                format!("cloud rights were not checked: {file} is in the controller's pod"),
                format!("run {command}"),
            ));
        } else {
            let checked = cloud::check(&self.check.access, coverage, &cloud, command.as_deref());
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
    pub async fn without_cloud(&self, driver: &str) -> Vec<Finding> {
        let flags = self.flags();
        let Some(controller) = self.install else {
            // A sidecar whose manifest names no driver may still be this one's.
            let held = (self.holder(&self.lease_name(driver)).await).unwrap_or_else(|fault| {
                Some(Finding::unread(LEASE, "who holds its Lease", &fault))
            });
            let message = "no cloud is known for it, and no controller holds its Lease";
            let remedy = format!("add the controller sidecar, which asks the driver; {NAME_IT}");
            return vec![held.unwrap_or_else(|| Finding::warning(KNOWN, message, remedy))];
        };
        if flags.cloud == CloudChoice::None {
            let message = "--cloud is none, so the controller frees no volume";
            return vec![Finding::failed(KNOWN, message, "take that flag off")];
        }
        if !controller.is_sidecar() {
            let message = "no cloud is known for it, and a standalone controller cannot ask the driver instead";
            let remedy =
                format!("take --driver-name off, so that it covers every driver; {NAME_IT}");
            return vec![Finding::failed(KNOWN, message, remedy)];
        }
        let taints = match flags.trust.contains(&Trust::ShutdownTaint) {
            true => "the out-of-service or the shutdown taint",
            false => "someone else's out-of-service taint",
        };
        let source = format!(
            "no cloud is asked: the evidence comes from the driver, and a machine counts as dead by {taints}"
        );
        vec![Finding::ok(KNOWN, source), self.lease(driver, false).await]
    }

    /// A controller for every driver heeds the pause on each driver's own Lease too.
    pub async fn pause_of(&self, driver: &str) -> Option<Finding> {
        let name = self.lease_name(driver);
        let lease = match OurLease::get(&self.check.access, &name).await {
            Ok(lease) => lease?,
            Err(fault) => return Some(Finding::unread(LEASE, "whether it is paused", &fault)),
        };
        let message = format!("it is paused, by the Lease {name}");
        (lease.state.paused).then(|| Finding::warning(LEASE, message, self.resume(&name)))
    }

    async fn lease(&self, driver: &str, has_cloud: bool) -> Finding {
        let name = self.lease_name(driver);
        match self.holder(&name).await {
            Ok(held) => held.unwrap_or_else(|| self.vacant(&name, has_cloud)),
            Err(fault) => unread(LEASE, fault),
        }
    }

    fn lease_name(&self, driver: &str) -> LeaseName {
        LeaseName::new(&self.check.lease_namespace(self.install), driver)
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
        Ok(Some(Finding::warning(
            LEASE,
            message + ", but is paused",
            self.resume(name),
        )))
    }

    fn vacant(&self, name: &LeaseName, has_cloud: bool) -> Finding {
        let message = format!("no controller holds the Lease {name}, so no dead node is released");
        let Some(controller) = self.install else {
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

    fn command_in_the_pod(&self, coverage: &Coverage) -> String {
        let target = self.install.map_or("POD".to_owned(), Install::target);
        let flag = (coverage.only.iter()).map(|it| format!(" --driver-name {}", printable(it)));
        let flag = String::from_iter(flag);
        (self.check.invocation).kubectl(&format!(
            "exec {target} -c {CONTAINER} -- /csi-unstick check{flag}"
        ))
    }

    fn resume(&self, lease: &LeaseName) -> String {
        let (driver, namespace) = (lease.driver(), &lease.namespace);
        self.check.invocation.line_for_cluster(&format!(
            "resume --driver-name {driver} --lease-namespace {namespace}"
        ))
    }
}

fn unread(test: &'static str, fault: ClusterFault) -> Finding {
    Finding::failed(test, fault, "mend that, and run check again")
}
