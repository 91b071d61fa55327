//! The real binary between a bare caller and a bare driver.

use tempfile::TempDir;
use testbed::csi::{ControllerPublishVolumeRequest, ControllerUnpublishVolumeRequest};
use testbed::ec2::{Ec2, InstanceId, InstanceState, VolumeId};
use testbed::sidecar::{Program, Sidecar};

use crate::wire::{
    Caller, Driver, Incoming, Outgoing, PROBE, PUBLISH, Reply, Request, UNKNOWN, UNPUBLISH, encode,
    frame, request,
};

pub const BINARY: &str = env!("CARGO_BIN_EXE_csi-unstick");

pub struct Rig {
    pub caller: Caller,
    pub sidecar: Sidecar,
    pub driver: Driver,
    pub ec2: Ec2,
    pub program: Program,
    _sockets: TempDir,
}

impl Rig {
    /// The cloud is named, so that the driver gets no calls but the test's.
    pub async fn start() -> Self {
        Self::start_with(on_aws).await
    }

    pub async fn start_with(adjust: impl FnOnce(Program) -> Program) -> Self {
        let mut rig = Self::before_the_driver(Ec2::start().await, adjust).await;
        rig.driver.start();
        rig
    }

    pub async fn before_the_driver(ec2: Ec2, adjust: impl FnOnce(Program) -> Program) -> Self {
        let sockets = TempDir::new().unwrap();
        let driver = Driver::new(sockets.path().join("csi.sock"));
        let program = adjust(Program::new(BINARY, &ec2));
        let sidecar = Sidecar::start(program.clone(), driver.socket()).await;
        Self {
            caller: Caller::connect(&sidecar.socket()).await,
            sidecar,
            driver,
            ec2,
            program,
            _sockets: sockets,
        }
    }

    /// Makes a call that the driver answers with `reply`. Returns what each side received.
    pub async fn exchange(&mut self, request: &Request, reply: &Reply) -> (Request, Reply) {
        tokio::join!(self.driver.answer(reply), self.caller.call(request))
    }

    pub async fn assert_passes(&mut self, request: &Request, reply: &Reply) {
        let (arrived, returned) = self.exchange(request, reply).await;
        assert_eq!(&arrived, request);
        assert_eq!(&returned, reply);
    }

    pub async fn assert_still_forwards(&mut self) {
        let (request, reply) = (request(UNKNOWN, frame("ping")), Reply::ok(frame("pong")));
        self.assert_passes(&request, &reply).await;
    }

    /// Both ends of a call that the driver has read and not yet answered.
    pub async fn pending(&mut self, request: &Request) -> (Outgoing, Incoming) {
        let outgoing = self.caller.send(request).await;
        let mut incoming = self.driver.accept().await;
        assert_eq!(incoming.request().await.data, request.data);
        (outgoing, incoming)
    }

    /// Both ends of a call on which either may yet send.
    pub async fn stream(&mut self) -> (Outgoing, Incoming) {
        let outgoing = self.caller.open(&request(UNKNOWN, frame("first"))).await;
        let mut incoming = self.driver.accept().await;
        incoming.body.expect(&frame("first")).await;
        (outgoing, incoming)
    }

    /// A volume and its holder.
    pub fn volume_on(&self, state: InstanceState) -> (VolumeId, InstanceId) {
        let holder = self.ec2.launch();
        let volume = self.ec2.volume_on(holder);
        self.ec2.set_state(holder, state);
        (volume, holder)
    }
}

pub fn on_aws(program: Program) -> Program {
    program.args(["--cloud", "aws"])
}

pub fn publish(volume: VolumeId, node: InstanceId) -> Request {
    let message = ControllerPublishVolumeRequest::new(volume, node);
    request(PUBLISH, encode(&message))
}

pub fn unpublish(volume: VolumeId, node: InstanceId) -> Request {
    let message = ControllerUnpublishVolumeRequest::new(volume, node);
    request(UNPUBLISH, encode(&message))
}

pub fn probe() -> Request {
    request(PROBE, frame(""))
}

/// A Publish and an Unpublish, each of a volume that nothing else names.
pub fn intercepted_calls() -> [Request; 2] {
    [publish, unpublish].map(|call| call(VolumeId::random(), InstanceId::random()))
}

/// One call for each way through the proxy.
pub fn every_kind_of_call() -> [Request; 4] {
    let [publish, unpublish] = intercepted_calls();
    [request(UNKNOWN, frame("?")), probe(), publish, unpublish]
}
