//! `csi-unstick check`: tests an installation, and says how to mend it.

mod cloud;
mod driver;
mod findings;
mod install;
mod rights;
mod wiring;

use std::collections::BTreeSet;

use futures::stream::{FuturesOrdered, StreamExt};

use crate::admin::{Caller, Upkeep, Workload};
use crate::cli::Failure;
use crate::cli::flags::{CloudFlags, driver_name, object_name};
use crate::cli::person::{KubeFlags, OutputFlag};
use crate::cloud::Provider;
use crate::safety::ClusterFault;
use driver::Driver;
use findings::{Finding, Findings};
use install::{Component, Install};
use rights::RequiredRights;

const EXAMPLES: &str = "\
Examples:
  csi-unstick check
  csi-unstick check --driver-name ebs.csi.aws.com -n kube-system -o json
  kubectl exec -n kube-system deploy/ebs-csi-controller -c csi-unstick -- /csi-unstick check";

const CLUSTER: &str = "cluster";
const INSTALLED: &str = "installed";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Only this driver. Default: every driver that is registered on a node
    #[arg(long, env = "CSI_UNSTICK_DRIVER_NAME", value_name = "NAME", value_parser = driver_name)]
    driver_name: Option<String>,

    /// Look for our workloads only in this namespace. Default: in all
    #[arg(long, short, env = "CSI_UNSTICK_NAMESPACE", value_parser = object_name)]
    namespace: Option<String>,

    #[command(flatten)]
    cloud: CloudFlags,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    kube: KubeFlags,
}

struct Check<'a> {
    api: Upkeep,
    args: &'a Args,
    caller: Caller,
    findings: &'a mut Findings,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let api = Upkeep::new(&args.kube.connect().await?);
    let mut findings = Findings::new(args.output);
    match api.caller().await {
        Ok(caller) => {
            let message = format!("the API server answers, and knows you as {}", caller.user);
            findings.add(CLUSTER, Finding::ok("reachable", message));
            let check = Check {
                api,
                args: &args,
                caller,
                findings: &mut findings,
            };
            check.run().await;
        }
        Err(fault) => {
            let remedy = "see --kubeconfig and --context, and whether kubectl auth whoami works";
            findings.add(CLUSTER, Finding::failed("reachable", fault, remedy));
        }
    }
    findings.conclude()
}

impl Check<'_> {
    async fn run(mut self) {
        // Without the right to list pods we cannot tell; that right is reported with the others.
        let own_pod = self.api.own_pod(&self.caller).await.unwrap_or_default();
        let in_pod = own_pod.is_some();
        let workloads = match own_pod {
            Some(pod) => Some(vec![pod]),
            None => self.workloads().await,
        };
        let named = self.args.driver_name.as_ref();
        let mut installs: Vec<_> = workloads.iter().flatten().filter_map(Install::of).collect();
        installs.retain(|it| {
            it.driver()
                .zip(named)
                .is_none_or(|(own, named)| own == *named)
        });
        if workloads.is_some() && installs.is_empty() {
            self.findings.add(CLUSTER, none_installed());
        }
        let mut drivers = match named {
            Some(name) => BTreeSet::from([name.clone()]),
            None => self.drivers(&installs).await,
        };
        let presumed = presumed_driver(&drivers).cloned();
        let driver_of = |it: &Install| it.driver().or_else(|| presumed.clone());

        for install in &installs {
            self.check_install(*install, driver_of(install)).await;
        }
        if workloads.is_none() {
            self.check_own_rights(presumed.clone()).await;
        }
        let controller_of = |name: &String| {
            let mut controllers = installs
                .iter()
                .filter(|it| it.component == Component::Controller);
            controllers
                .find(|it| driver_of(it).as_ref() == Some(name))
                .copied()
        };
        // A pod's credentials say nothing about any driver but its own.
        drivers.retain(|it| !in_pod || controller_of(it).is_some());
        let drivers = drivers.iter().map(|name| Driver {
            api: &self.api,
            args: self.args,
            name,
            controller: controller_of(name),
            in_pod,
        });
        // Together, since each may wait to see whether its Lease is renewed.
        let mut checks: FuturesOrdered<_> = drivers.map(Driver::check).collect();
        while let Some((subject, found)) = checks.next().await {
            (found.into_iter()).for_each(|it| self.findings.add(&subject, it));
        }
    }

    /// `None` if they cannot be listed.
    async fn workloads(&mut self) -> Option<Vec<Workload>> {
        let listed = self.api.workloads(self.args.namespace.as_deref()).await;
        let report = |fault: &ClusterFault| {
            let finding = Finding::failed(
                INSTALLED,
                format!("our workloads were not checked: {fault}"),
                "pass -n, or run check as someone who may list Deployments, StatefulSets and DaemonSets",
            );
            let is_denied = matches!(fault, ClusterFault::Denied(_));
            self.findings.add(CLUSTER, finding.failing_if(!is_denied));
        };
        listed.inspect_err(report).ok()
    }

    async fn drivers(&mut self, installs: &[Install<'_>]) -> BTreeSet<String> {
        let mut drivers: BTreeSet<_> = installs.iter().filter_map(|it| it.driver()).collect();
        let is_node_only =
            !installs.is_empty() && installs.iter().all(|it| it.component == Component::Node);
        match self.api.drivers().await {
            Ok(registered) => drivers.extend(registered),
            // The node sidecar's own account may not list them, and has no need to.
            Err(ClusterFault::Denied(_)) if is_node_only => return drivers,
            Err(fault) => {
                let message = format!("the drivers cannot be listed: {fault}");
                (self.findings).add(
                    CLUSTER,
                    Finding::failed("drivers", message, "pass --driver-name"),
                );
                return drivers;
            }
        }
        if drivers.is_empty() {
            let (message, remedy) = (
                "no CSI driver is registered on any node",
                "install the driver first",
            );
            self.findings
                .add(CLUSTER, Finding::failed("drivers", message, remedy));
        }
        drivers
    }

    async fn check_install(&mut self, install: Install<'_>, driver: Option<String>) {
        let subject = format!(
            "{} in {}",
            install.workload.name, install.workload.namespace
        );
        let needs = RequiredRights {
            account: install.account(),
            component: install.component,
            evicts: install.is_on("evict-pods"),
            driver,
            lease_namespace: (install.lease_namespace())
                .unwrap_or_else(|| self.args.kube.lease_namespace.clone()),
        };
        let mut found = vec![install.readiness()];
        if install.component == Component::Controller && needs.driver.is_none() {
            found.push(Finding::warning(
                "drivers",
                "its manifest does not say which driver it serves",
                "pass --driver-name, to check or to the controller",
            ));
        }
        found.extend(wiring::check(install));
        found.extend(needs.check(&self.api, &self.caller).await);
        (found.into_iter()).for_each(|it| self.findings.add(&subject, it));
    }

    /// A service account that can see no workload is taken for a controller's.
    async fn check_own_rights(&mut self, driver: Option<String>) {
        let Some(account) = self.caller.account.clone() else {
            return;
        };
        let needs = RequiredRights {
            account,
            component: Component::Controller,
            evicts: false,
            driver,
            lease_namespace: self.args.kube.lease_namespace.clone(),
        };
        for finding in needs.check(&self.api, &self.caller).await {
            self.findings.add(CLUSTER, finding);
        }
    }
}

fn none_installed() -> Finding {
    Finding::failed(
        INSTALLED,
        "no Deployment, StatefulSet or DaemonSet runs a controller or node container named csi-unstick",
        "install the chart, or pass the driver's manifests through csi-unstick inject",
    )
}

/// A sidecar asks its driver for the name, so its manifest need not say whose it is.
fn presumed_driver(drivers: &BTreeSet<String>) -> Option<&String> {
    let may_be_meant = |it: &&String| drivers.len() == 1 || Provider::of_driver(it).is_some();
    let mut candidates = drivers.iter().filter(may_be_meant);
    candidates.next().filter(|_| candidates.next().is_none())
}
