//! csi-sanity judges the hostpath driver alike, directly and through each sidecar.
//!
//! No package has these two programs, so the environment names them.

use std::{
    env,
    fs::{self, File},
    os::unix::net::UnixStream,
    path::{self, Path, PathBuf},
    process::Stdio,
};

use serde::Deserialize;
use tempfile::TempDir;
use testbed::{
    client::CsiClient,
    clouds::{Front, openstack::OpenStack},
    csi::GetPluginInfoRequest,
    ec2::Ec2,
    eventually,
    sidecar::{Program, Sidecar},
};
use tokio::process::{Child, Command};

use crate::scene::BINARY;

tests![
    controller_with_no_cloud_changes_no_result,
    controller_that_looks_for_a_cloud_changes_no_result,
    controller_that_consults_a_cloud_changes_no_result,
    node_changes_no_result,
];

const SANITY: &str = "CSI_SANITY_BIN";
const HOSTPATH: &str = "CSI_HOSTPATH_BIN";

/// Enough to tell a real run from one in which everything fails or is skipped alike.
const FEWEST_PASSES: usize = 80;

/// A UUID, as hostpath's volume IDs are, so that both can pass for OpenStack's.
const NODE_ID: &str = "5a1e7c52-0d3b-4f6a-9c48-2b7e91d0a6f3";

const CONTROLLER_METHODS: [&str; 2] = ["ControllerPublishVolume", "ControllerUnpublishVolume"];
const NODE_METHODS: [&str; 4] = [
    "NodeStageVolume",
    "NodePublishVolume",
    "NodeUnpublishVolume",
    "NodeUnstageVolume",
];

/// Whether both programs are named. If not, the skip has been announced.
pub fn is_possible() -> bool {
    let is_possible = program(SANITY).and(program(HOSTPATH)).is_some();
    if !is_possible {
        eprintln!("SKIPPED sanity: set {SANITY} and {HOSTPATH} to csi-sanity and hostpathplugin");
    }
    is_possible
}

async fn controller_with_no_cloud_changes_no_result() {
    compare_controller(Program::without_cloud(BINARY).args(["--cloud=none"])).await;
}

/// Hostpath lists its volumes, but does not claim to know where they are published.
async fn controller_that_looks_for_a_cloud_changes_no_result() {
    let sidecar = compare_controller(Program::without_cloud(BINARY).args(["--cloud=auto"])).await;
    let reason = "lacks the capability LIST_VOLUMES_PUBLISHED_NODES";
    assert!(sidecar.output().contains(reason));
}

/// Only with a cloud do calls go through recovery. This one has heard of none of the volumes.
async fn controller_that_consults_a_cloud_changes_no_result() {
    let cloud = OpenStack::start(&Ec2::start().await).await;
    let program = cloud.configure(Program::without_cloud(BINARY));
    let _sidecar = compare_controller(program.args(["--cloud=openstack"])).await;
    assert!(!cloud.exchanges("/volumes").is_empty());
}

async fn node_changes_no_result() {
    let driver = Hostpath::start().await;
    let program = Program::without_cloud(BINARY).args([
        format!("--kubelet-dir={}", driver.path(KUBELET).display()),
        format!("--state-dir={}", driver.path("journal").display()),
    ]);
    let sidecar = Sidecar::node(program, &driver.path(SOCKET)).await;
    compare(&driver, &sidecar, &NODE_METHODS).await;
}

async fn compare_controller(program: Program) -> Sidecar {
    let driver = Hostpath::start().await;
    let sidecar = Sidecar::start(program, &driver.path(SOCKET)).await;
    compare(&driver, &sidecar, &CONTROLLER_METHODS).await;
    sidecar
}

/// Sends every service through the sidecar, which is more than a cluster does.
async fn compare(driver: &Hostpath, sidecar: &Sidecar, intercepted: &[&str]) {
    let (control, socket) = (Hostpath::start().await, sidecar.socket());
    let control_socket = control.path(SOCKET);
    let (direct, proxied) = tokio::join!(control.judge(&control_socket), driver.judge(&socket));

    assert_eq!(direct.len(), proxied.len());
    let differences: Vec<_> = (direct.iter().zip(&proxied))
        .filter(|(direct, proxied)| direct.result() != proxied.result())
        .collect();
    assert!(differences.is_empty(), "direct, proxied: {differences:#?}");
    let passes = direct.iter().filter(|it| it.state == "passed").count();
    assert!(passes >= FEWEST_PASSES, "only {passes} specs passed");

    let metrics = sidecar.metrics().await;
    for method in intercepted {
        let labels = [("method", *method), ("code", "OK")];
        let calls = metrics.sum("csi_unstick_grpc_calls_total", &labels);
        assert!(calls > 0.0, "no {method} succeeded through the sidecar");
    }
}

fn program(variable: &str) -> Option<PathBuf> {
    path::absolute(env::var_os(variable)?).ok()
}

fn command(variable: &str) -> Command {
    let mut command = Command::new(program(variable).expect("the variable is set"));
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

const SOCKET: &str = "csi.sock";
/// csi-sanity mounts beneath this, since the node sidecar leaves other paths alone.
const KUBELET: &str = "kubelet";

/// A driver with no volumes yet, and a node's directories.
struct Hostpath {
    _process: Child,
    dir: TempDir,
}

impl Hostpath {
    async fn start() -> Self {
        let dir = TempDir::new().expect("a temporary directory");
        fs::create_dir(dir.path().join(KUBELET)).expect("kubelet's directory");
        let socket = dir.path().join(SOCKET);
        let log = File::create(dir.path().join("driver.log")).expect("a log file");
        let process = command(HOSTPATH)
            .arg(format!("--endpoint=unix://{}", socket.display()))
            .arg(format!("--statedir={}", dir.path().join("data").display()))
            .args(["--nodeid", NODE_ID, "--enable-attach"])
            // Each of these lets more specs run.
            .args(["--maxvolumespernode=8", "--attach-limit=8"])
            .arg("--enable-controller-modify-volume")
            .arg("--accepted-mutable-parameter-names=tier")
            .stderr(log)
            .spawn()
            .expect("hostpathplugin runs");
        eventually("hostpath listens", || UnixStream::connect(&socket).is_ok()).await;
        let mut identity = CsiClient::new(&socket).identity();
        let name = identity.get_plugin_info(GetPluginInfoRequest {}).await;
        name.expect("hostpathplugin was built with -ldflags '-X main.version=...'");
        Self {
            _process: process,
            dir,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Runs csi-sanity against `socket`, which leads to this driver.
    async fn judge(&self, socket: &Path) -> Vec<Spec> {
        let (report, kubelet) = (self.path("report.json"), self.path(KUBELET));
        let mutable = self.path("mutable.yaml");
        fs::write(&mutable, "tier: fast").expect("a file");
        let output = command(SANITY)
            .arg("--csi.testvolumemutableparameters")
            .arg(mutable)
            .arg(format!("--csi.endpoint=unix://{}", socket.display()))
            .arg(format!("--csi.mountdir={}/pod", kubelet.display()))
            .arg(format!("--csi.stagingdir={}/staging", kubelet.display()))
            .arg(format!("--ginkgo.json-report={}", report.display()))
            .args(["--csi.testnodevolumeattachlimit", "--ginkgo.seed=1"])
            .output()
            .await
            .expect("csi-sanity runs");
        // Its exit status says only that some spec failed, which may be the driver's doing.
        let report = fs::read(report).unwrap_or_else(|_| panic!("no report: {output:?}"));
        let [suite]: [Suite; 1] = serde_json::from_slice(&report).expect("Ginkgo's report");
        suite.spec_reports
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Suite {
    /// In the order of the run, which the seed fixes.
    spec_reports: Vec<Spec>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Spec {
    container_hierarchy_texts: Option<Vec<String>>,
    leaf_node_text: String,
    state: String,
    /// Also says why a spec was skipped.
    failure: Option<serde_json::Value>,
}

impl Spec {
    /// Its name, its state, and the line that failed or skipped it. Messages have random IDs.
    fn result(&self) -> impl PartialEq {
        let name = (&self.container_hierarchy_texts, &self.leaf_node_text);
        let line = (self.failure.as_ref()).map(|it| &it["Location"]["LineNumber"]);
        (name, &self.state, line)
    }
}
