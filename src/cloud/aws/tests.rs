//! What the simulator's answers become, where the binary does not show it.

use aws_sdk_ec2::config::{BehaviorVersion, Config, Credentials, Region};
use testbed::ec2::{Ec2, InstanceState, REGION, SIDECAR_KEY, StopRefusal};

use super::*;

/// It is given every setting, so it looks nothing up.
fn client_of(ec2: &Ec2) -> Client {
    let config = Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .http_client(client::http_client())
        .credentials_provider(Credentials::new(SIDECAR_KEY, "secret", None, None, "test"))
        .region(Region::new(REGION))
        .endpoint_url(ec2.url());
    Client::from_conf(config.build())
}

impl Aws {
    fn with_client(client: Client) -> Self {
        Self {
            client: (client, RegionFrom::Settings).into(),
            ..Self::new(&Runtime::system(), &Settings::default())
        }
    }
}

#[tokio::test]
async fn a_refused_stop_is_not_one_that_may_still_land() {
    let ec2 = Ec2::start().await;
    let client = client_of(&ec2);
    for (why, kind, code) in [
        (
            StopRefusal::OneTimeSpot,
            FaultKind::Rejected,
            "UnsupportedOperation",
        ),
        (
            StopRefusal::FleetSpot,
            FaultKind::Rejected,
            "UnsupportedOperation",
        ),
        (
            StopRefusal::Protected,
            FaultKind::Rejected,
            "OperationNotPermitted",
        ),
        (
            StopRefusal::Managed,
            FaultKind::Denied,
            "UnauthorizedOperation",
        ),
    ] {
        let machine = ec2.launch();
        ec2.refuse_stop(machine, why);

        let stop = client.stop_instances().instance_ids(machine.to_string());
        let fault = fault::of("the stop", &stop.send().await.unwrap_err());

        assert_eq!((fault.kind, &*fault.detail), (kind, code), "{why:?}");
        assert_eq!(ec2.instance(machine).unwrap().state, InstanceState::Running);
    }
}

#[tokio::test]
async fn a_machine_lists_the_volumes_that_its_termination_would_delete() {
    let ec2 = Ec2::start().await;
    let machine = ec2.launch();
    let (_kept, doomed) = (ec2.volume_on(machine), ec2.volume_on(machine));
    ec2.edit_volume(doomed, |it| it.attachments[0].delete_on_termination = true);
    let aws = Aws::with_client(client_of(&ec2));

    let id = InstanceId::new(&machine.to_string());
    let answers = aws.instances(std::slice::from_ref(&id)).await.unwrap();

    let mut expected = [ec2.root_volume(machine), doomed].map(|it| VolumeId::new(&it.to_string()));
    expected.sort();
    assert_eq!(
        answers.of(&id).found().unwrap().deleted_with_machine,
        expected
    );
}
