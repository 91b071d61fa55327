use std::path::PathBuf;

use tempfile::TempDir;

use crate::{
    client::CsiClient,
    driver::Driver,
    ec2::Ec2,
    sidecar::{Program, Sidecar},
};

/// A simulated cloud and a running driver, ready for a sidecar.
pub struct Bed {
    pub ec2: Ec2,
    pub driver: Driver,
    binary: PathBuf,
    _sockets: TempDir,
}

impl Bed {
    /// Tests pass `env!("CARGO_BIN_EXE_csi-unstick")` as `binary`.
    pub async fn start(binary: impl Into<PathBuf>) -> Self {
        let sockets = TempDir::new().expect("a temporary directory");
        let ec2 = Ec2::start().await;
        let driver = Driver::new(&ec2, sockets.path().join("csi.sock"));
        driver.start();
        Self {
            ec2,
            driver,
            binary: binary.into(),
            _sockets: sockets,
        }
    }

    /// The binary, pointed at this cloud.
    pub fn program(&self) -> Program {
        Program::new(&self.binary, &self.ec2)
    }

    pub async fn sidecar(&self) -> Sidecar {
        self.sidecar_with(|program| program).await
    }

    /// A sidecar with extra flags or another environment.
    pub async fn sidecar_with(&self, adjust: impl FnOnce(Program) -> Program) -> Sidecar {
        Sidecar::start(adjust(self.program()), self.driver.socket()).await
    }

    /// A client that talks straight to the driver.
    pub fn direct_client(&self) -> CsiClient {
        CsiClient::new(self.driver.socket())
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        eprintln!("--- calls to the driver ---");
        for call in self.driver.calls() {
            let age = call.at.elapsed();
            eprintln!(
                "{age:.2?} ago: {:?} {} {} {:?}",
                call.method, call.volume, call.node, call.outcome
            );
        }
        eprintln!("--- calls to the cloud ---");
        for call in self.ec2.calls() {
            let age = call.at.elapsed();
            eprintln!(
                "{age:.2?} ago: {} {:?} {:?}",
                call.caller.access_key, call.params, call.outcome
            );
        }
    }
}
