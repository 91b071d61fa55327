//! The simulator's strictness is what gives the product's tests their meaning, so it is pinned here.

use std::time::Duration;

use super::*;

async fn code(ec2: &Ec2, params: Params) -> Result<(), &'static str> {
    let result = ec2.call(Caller::driver(), params).await;
    result.map(drop).map_err(|error| error.code)
}

fn detach(volume: VolumeId, instance: InstanceId) -> Params {
    Params::new(Action::DetachVolume)
        .with("VolumeId", volume)
        .with("InstanceId", instance)
}

fn volumes_filtered_by(ids: impl IntoIterator<Item = VolumeId>) -> Params {
    let params = Params::new(Action::DescribeVolumes).with("Filter.1.Name", "volume-id");
    (1..).zip(ids).fold(params, |params, (index, id)| {
        params.with(&format!("Filter.1.Value.{index}"), id)
    })
}

#[tokio::test]
async fn an_unknown_id_fails_a_list_but_not_a_filter() {
    let ec2 = Ec2::start().await;
    let (known, unknown) = (ec2.create_volume(), VolumeId::random());
    let list = Params::new(Action::DescribeVolumes)
        .with("VolumeId.1", known)
        .with("VolumeId.2", unknown);

    assert_eq!(code(&ec2, list).await, Err("InvalidVolume.NotFound"));
    let found = ec2
        .call(Caller::driver(), volumes_filtered_by([known, unknown]))
        .await
        .unwrap();
    assert!(found.contains(&known.to_string()) && !found.contains(&unknown.to_string()));
}

#[tokio::test]
async fn a_filter_takes_at_most_200_values() {
    let ec2 = Ec2::start().await;
    let filter = |count| volumes_filtered_by((0..count).map(|_| VolumeId::random()));

    assert_eq!(code(&ec2, filter(200)).await, Ok(()));
    assert_eq!(code(&ec2, filter(201)).await, Err("FilterLimitExceeded"));
}

#[tokio::test]
async fn a_stuck_volume_stays_in_use_until_it_is_forced() {
    let ec2 = Ec2::start().await;
    let (old, new) = (ec2.launch(), ec2.launch());
    let volume = ec2.volume_on(old);
    ec2.set_detach(volume, Detach::NeedsForce);
    let attach = Params::new(Action::AttachVolume)
        .with("VolumeId", volume)
        .with("InstanceId", new)
        .with("Device", "/dev/xvdb");

    assert_eq!(code(&ec2, detach(volume, old)).await, Ok(()));
    assert_eq!(code(&ec2, attach.clone()).await, Err("VolumeInUse"));
    assert_eq!(
        code(&ec2, detach(volume, old).with("Force", true)).await,
        Ok(())
    );
    assert_eq!(code(&ec2, detach(volume, old)).await, Err("IncorrectState"));
    assert_eq!(code(&ec2, attach).await, Ok(()));
    assert_eq!(
        code(&ec2, detach(volume, old)).await,
        Err("InvalidAttachment.NotFound")
    );
    assert_eq!(ec2.holders(volume), [new]);
}

#[tokio::test]
async fn a_reboot_in_mid_detach_makes_it_need_force() {
    let ec2 = Ec2::start().await;
    ec2.configure(|settings| settings.detach_latency = Duration::from_secs(600));
    let instance = ec2.launch();
    let volume = ec2.volume_on(instance);
    code(&ec2, detach(volume, instance)).await.unwrap();

    ec2.reboot(instance);
    ec2.configure(|settings| settings.detach_latency = Duration::ZERO);

    code(&ec2, detach(volume, instance)).await.unwrap();
    assert_eq!(ec2.holders(volume), [instance]);
    code(&ec2, detach(volume, instance).with("Force", true))
        .await
        .unwrap();
    assert_eq!(ec2.holders(volume), []);
}

#[tokio::test]
async fn a_dry_run_stops_nothing_and_a_real_one_does() {
    let ec2 = Ec2::start().await;
    let instance = ec2.launch();
    let stop = Params::new(Action::StopInstances).with("InstanceId.1", instance);

    assert_eq!(
        code(&ec2, stop.clone().with("DryRun", true)).await,
        Err("DryRunOperation")
    );
    assert_eq!(
        ec2.instance(instance).unwrap().state,
        InstanceState::Running
    );
    assert_eq!(code(&ec2, stop).await, Ok(()));
    assert_eq!(
        ec2.instance(instance).unwrap().state,
        InstanceState::Stopped
    );
}
