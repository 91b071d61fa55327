//! What a large, healthy cluster costs the cloud, and how soon a drift in it is repaired.

use std::time::{Duration, Instant};

use futures::{StreamExt, future::join_all, stream};
use k8s_openapi::api::{
    core::v1::{PersistentVolume, Pod},
    storage::v1::VolumeAttachment,
};
use kube::ResourceExt;
use serde_json::json;
use testbed::{
    client::DEFAULT_DEADLINE,
    cluster::{Cluster, ControlPlane, JsonApi, Machine, Mode, until},
    ec2::{Action, Call, VolumeId},
};
use tokio::time::sleep;

use crate::{figures::Spread, tested_binary};

const VOLUMES: usize = 5_000;
const NODES: usize = 25;
const WRITES_AT_ONCE: usize = 16;

/// Not the scenario's, so that the simulated kubelets spend no time on the pods.
const POD_NAMESPACE: &str = "default";

/// A whole number of sweeps.
const HEALTHY_FOR: Duration = Duration::from_secs(120);

/// One a second, so that they fall all over a sweep.
const DRIFTS: u64 = 40;

#[tokio::main]
pub async fn run() {
    let (cluster, machines) = cluster_with(NODES).await;
    let disks = populate(&cluster, &machines, VOLUMES).await;
    println!("{} attached volumes on {NODES} nodes", disks.len());

    let started = Instant::now();
    let product = cluster.replica(Mode::Sidecar, &[]).await;
    until_all_on_record(&cluster).await;
    let took = started.elapsed();
    println!("First start: every attachment is on record after {took:.0?}");
    cluster.restart_attacher(&product.socket(), DEFAULT_DEADLINE);

    let healthy_since = Instant::now();
    sleep(HEALTHY_FOR).await;
    print_reads(&cluster.ec2.sidecar_calls(), started, healthy_since);

    let chosen = fastrand::choose_multiple(&disks, DRIFTS as usize);
    add_pods(&cluster, chosen.iter().copied()).await;
    let repairs = chosen.into_iter().zip(0..).map(async |(disk, number)| {
        sleep(Duration::from_secs(number)).await;
        repair_time(&cluster, disk).await.as_secs_f64()
    });
    let spread = Spread::of(join_all(repairs).await).expect("some drifts");
    println!("Seconds until a disk detached by hand is attached again, {DRIFTS} disks: {spread}");
}

/// With no attacher, since [`populate`] leaves what one would.
pub async fn cluster_with(nodes: usize) -> (Cluster, Vec<Machine>) {
    let cluster = Cluster::start(ControlPlane::start().await, tested_binary()).await;
    cluster.stop_attacher();
    let names: Vec<_> = (0..nodes).map(|number| format!("n{number}")).collect();
    let machines = join_all(names.iter().map(|name| cluster.add_node(name))).await;
    (cluster, machines)
}

pub struct Disk<'a> {
    pub volume: VolumeId,
    machine: &'a Machine,
}

/// The objects that an attacher leaves behind, without the pods, which a sweep never reads.
pub async fn populate<'a>(
    cluster: &Cluster,
    machines: &'a [Machine],
    count: usize,
) -> Vec<Disk<'a>> {
    let disks: Vec<_> = (machines.iter().cycle().take(count))
        .map(|machine| Disk {
            volume: VolumeId::random(),
            machine,
        })
        .collect();
    stream::iter(&disks)
        .for_each_concurrent(WRITES_AT_ONCE, |disk| declare(cluster, disk))
        .await;
    for Disk { volume, machine } in &disks {
        cluster.ec2.create_volume_as(*volume);
        cluster.ec2.attach(*volume, machine.instance);
    }
    until("every attachment is seen", || {
        cluster.attachments.all().len() == count
    })
    .await;
    disks
}

/// Without a pod, an attachment is one that nothing wants.
pub async fn add_pods<'a>(cluster: &Cluster, disks: impl IntoIterator<Item = &'a Disk<'a>>) {
    let pods = &cluster.within::<Pod>(POD_NAMESPACE);
    let add = async |Disk { volume, machine }: &Disk<'_>| {
        let name = volume.to_string();
        let pod = json!({"metadata": {"name": name}, "spec": {
            "nodeName": machine.name,
            "containers": [{"name": "main", "image": "never-pulled"}],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}],
        }});
        pods.add(pod).await.expect("a new pod");
        let running = pods.merge_status(&name, json!({"phase": "Running"}));
        running.await.expect("a pod");
    };
    stream::iter(disks)
        .for_each_concurrent(WRITES_AT_ONCE, add)
        .await;
}

async fn declare(cluster: &Cluster, Disk { volume, machine }: &Disk<'_>) {
    let (name, driver) = (volume.to_string(), &cluster.driver_name);
    let finalizers = [format!("external-attacher/{}", driver.replace('.', "-"))];
    let persistent_volume = json!({
        "metadata": {"name": name, "finalizers": finalizers},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "8Gi"},
            "csi": {"driver": driver, "volumeHandle": name},
            "claimRef": {"namespace": POD_NAMESPACE, "name": name},
        },
    });
    let attachment = json!({
        "metadata": {
            "name": name,
            "finalizers": finalizers,
            "annotations": {"csi.alpha.kubernetes.io/node-id": machine.instance.to_string()},
        },
        "spec": {
            "attacher": driver,
            "nodeName": machine.name,
            "source": {"persistentVolumeName": name},
        },
    });
    let volumes = cluster.api::<PersistentVolume>();
    volumes.add(persistent_volume).await.expect("a new volume");
    let attachments = cluster.api::<VolumeAttachment>();
    attachments.add(attachment).await.expect("a new attachment");
    let attached = attachments.merge_status(&name, json!({"attached": true}));
    attached.await.expect("an attachment");
}

/// Waits for as long as the records keep coming.
async fn until_all_on_record(cluster: &Cluster) {
    let on_record = || {
        let mut attachments = cluster.attachments.all();
        attachments.retain(|it| it.annotations().contains_key("csi-unstick/attached"));
        attachments.len()
    };
    while let count @ ..VOLUMES = on_record() {
        eprintln!("{count} attachments on record");
        let next = (count + VOLUMES / 10).min(VOLUMES);
        until("more attachments are on record", || on_record() >= next).await;
    }
}

fn print_reads(calls: &[Call], started: Instant, healthy_since: Instant) {
    let count = |action| calls.iter().filter(|call| call.is(action)).count();
    println!(
        "All nodes healthy for {:.0?}: {} requests, {} DescribeInstances, {} DescribeVolumes",
        started.elapsed(),
        calls.len(),
        count(Action::DescribeInstances),
        count(Action::DescribeVolumes),
    );
    let times = calls.iter().map(|call| call.at);
    let times: Vec<_> = times.filter(|at| *at >= healthy_since).collect();
    let within = |span: Duration| {
        let from = |start: &Instant| {
            let window = *start..*start + span;
            times.iter().filter(|at| window.contains(*at)).count()
        };
        times.iter().map(from).max().unwrap_or_default()
    };
    println!(
        "Last {HEALTHY_FOR:?}: {:.2} requests a second; at most {} in 1 s and {} in 10 s",
        times.len() as f64 / HEALTHY_FOR.as_secs_f64(),
        within(Duration::from_secs(1)),
        within(Duration::from_secs(10)),
    );
}

async fn repair_time(cluster: &Cluster, Disk { volume, machine }: &Disk<'_>) -> Duration {
    let detached = Instant::now();
    cluster.ec2.release(*volume);
    until("the disk is attached again", || {
        cluster.ec2.holders(*volume) == [machine.instance]
    })
    .await;
    detached.elapsed()
}
