//! A healthy world: pod `db/pg-0` runs on `node-1`, which is machine `i-1` and holds `vol-1`.

use std::sync::LazyLock;
use std::time::Instant;

use jiff::Timestamp;

use super::*;

pub const MS: Duration = Duration::from_millis(1);
pub const SEC: Duration = Duration::from_secs(1);
pub const MIN: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);

pub fn now() -> Now {
    // A day ahead, so that `ago` works on a machine that has just booted.
    static BASE: LazyLock<Instant> = LazyLock::new(|| Instant::now() + 24 * HOUR);
    Now {
        instant: *BASE,
        wall: Timestamp::constant(1_800_000_000, 0),
    }
}

pub fn ago(span: Duration) -> Now {
    Now {
        instant: now().instant - span,
        wall: now().wall - span,
    }
}

pub fn ahead(span: Duration) -> Now {
    Now {
        instant: now().instant + span,
        wall: now().wall + span,
    }
}

pub fn id(number: u8) -> InstanceId {
    InstanceId::new(&format!("i-{number}"))
}

pub fn named(number: u8) -> MachineRef {
    MachineRef::Id(id(number))
}

pub fn vol(number: u8) -> VolumeId {
    VolumeId::new(&format!("vol-{number}"))
}

pub fn owner(name: &str) -> Owner {
    Owner(name.to_owned())
}

pub fn policy() -> Policy {
    Policy {
        force_after: 2 * MIN,
        ..Policy::default()
    }
}

pub fn fault(kind: FaultKind) -> CloudFault {
    CloudFault {
        action: "Describe",
        kind,
        detail: "code 7".to_owned(),
    }
}

pub fn throttled<T>() -> Lookup<T> {
    Lookup::Failed(fault(FaultKind::Throttled))
}

pub fn instance(number: u8, state: State) -> Instance {
    Instance {
        id: id(number),
        state,
        status: "status".to_owned(),
        running: state == Live,
        health: None,
        kind: None,
        local_disks: None,
        deleted_with_machine: Vec::new(),
        deleted_by_detach: Vec::new(),
        incarnation: None,
        launched: Some(ago(2 * HOUR).wall),
        root_device: Some("/dev/root".to_owned()),
        volumes: Vec::new(),
    }
}

/// A machine that every read for `span` has shown in `state`.
pub fn watched(number: u8, state: State, span: Duration) -> MachineEvidence {
    let instance = instance(number, state);
    let earlier = (1..=span.as_secs() / 30).rev();
    let reads = std::iter::once(span)
        .chain(earlier.map(|it| Duration::from_secs(it * 30)))
        .chain([Duration::ZERO]);
    MachineEvidence {
        id: id(number),
        sighting: reads.fold(None, |seen, age| {
            Some(Sighting::after(seen, &instance, ago(age)))
        }),
        lookup: Lookup::Found(instance),
        existed: None,
        absence: Absence::Gone,
    }
}

pub fn seen(number: u8, state: State) -> MachineEvidence {
    watched(number, state, HOUR)
}

pub fn machine(number: u8, state: State) -> Machine {
    seen(number, state).judge(true, now())
}

pub fn attachment(holder: u8) -> Attachment {
    Attachment {
        instance: Some(id(holder)),
        state: AttachState::Attached,
        device: Some("/dev/data".to_owned()),
        reserved_for_root: false,
        since: Some(ago(HOUR).wall),
    }
}

pub fn disk(holders: &[u8]) -> Lookup<Volume> {
    Lookup::Found(Volume {
        id: vol(1),
        shared: false,
        attachments: holders.iter().copied().map(attachment).collect(),
        in_use_by_nobody: false,
    })
}

/// A Lease that we saw renewed `silence` ago.
pub fn heartbeat(silence: Duration) -> Heartbeat {
    let renewal = ago(silence);
    Heartbeat::first_seen(None, ago(2 * HOUR).instant).updated(Some(renewal.wall), renewal.instant)
}

pub fn node_info() -> NodeInfo {
    let node = Node {
        created: Some(ago(2 * HOUR).wall),
        provider: named(1),
        boot: Some(BootId::new("first")),
        in_use: vec![vol(1)],
        attached: vec![vol(1)],
        ..Node::bare(NodeName::new("node-1"), Version::new("1"))
    };
    NodeInfo {
        node: Arc::new(node),
        registered: named(1),
        heartbeat: Some(heartbeat(SEC)),
        tainted: TaintSightings::new(),
    }
}

/// Our record on a node that fell silent a minute ago.
pub fn release() -> Release {
    Release {
        attachments: vec![va().name.clone()],
        heartbeat: Some(ago(MIN).wall),
    }
}

pub fn claim(name: &str) -> ClaimName {
    ClaimName {
        namespace: "db".to_owned(),
        name: name.to_owned(),
    }
}

pub fn pv() -> Arc<PersistentVolume> {
    Arc::new(PersistentVolume {
        name: PvName::new("pv-1"),
        version: Version::new("1"),
        driver: Some(DriverName::new("disks")),
        kind: VolumeKind::Sourced,
        handle: "vol-1".to_owned(),
        volume: vol(1),
        access: AccessMode::SingleNode,
        claim: Some((claim("data"), Uid::new("claim"))),
        is_released: false,
        storage_class: Some("fast".to_owned()),
        intent: None,
        late_detaches: Vec::new(),
    })
}

pub fn record(holder: u8, age: Duration) -> AttachRecord {
    AttachRecord {
        volume: vol(1),
        instance: id(holder),
        boot: Some(BootId::new("first")),
        at: ago(age).wall,
    }
}

pub fn va() -> Arc<VolumeAttachment> {
    Arc::new(VolumeAttachment {
        name: AttachmentName::new("va-1"),
        uid: Uid::new("va"),
        version: Version::new("1"),
        driver: DriverName::new("disks"),
        has_volume_source: true,
        node: NodeName::new("node-1"),
        pv: Some(PvName::new("pv-1")),
        published_to: named(1),
        attached: true,
        deleting: false,
        created: None,
        deleted_at: None,
        has_finalizer: true,
        attach_error: None,
        detach_error: None,
        record: Some(record(1, HOUR)),
        waits: None,
        broken_pods: None,
    })
}

pub fn deleting_va() -> Arc<VolumeAttachment> {
    let mut attachment = va();
    edit(&mut attachment).deleting = true;
    attachment
}

/// Changes the attachment's stored waits.
pub fn store(attachment: &mut Arc<VolumeAttachment>, change: impl FnOnce(&mut Waits)) {
    let (_, waits) = Waits::update(attachment, change).expect("a change");
    edit(attachment).waits = Some(waits.into());
}

pub fn pod(name: &str) -> Pod {
    Pod {
        namespace: "db".to_owned(),
        name: name.to_owned(),
        uid: Uid::new(name),
        claims: vec!["data".to_owned()],
        has_inline_storage: false,
        owner: Some(Uid::new("owner")),
        running_since: None,
        is_crashing: false,
        is_daemon: false,
        means_to_stay: false,
        tolerates_not_ready: false,
        stage: PodStage::Running,
    }
}

pub fn restraints() -> Restraints {
    Restraints {
        volumes: vec![Some(pv())],
        ..Restraints::default()
    }
}

pub fn held() -> HeldVolume {
    HeldVolume {
        attachment: va(),
        pv: Some(pv()),
        disk: Some(disk(&[1])),
    }
}

pub fn node_evidence() -> NodeEvidence {
    NodeEvidence {
        read_at: now(),
        fresh: true,
        node_info: Some(node_info()),
        held: vec![held()],
        ceded: Vec::new(),
        unattached: Some(Vec::new()),
        machines: vec![seen(1, Live)],
        not_found_counts: true,
        health: None,
        pods: vec![pod("pg-0")],
        restraints: restraints(),
        may_mark_unmounted: false,
    }
}

/// An Unpublish that has just arrived, with a plain detach noted and announced.
pub fn detach_evidence() -> DetachEvidence {
    DetachEvidence {
        case: DetachCase {
            volume: vol(1),
            holder: Some(id(1)),
            cause: Cause::Unpublish,
        },
        capabilities: Capabilities {
            detaching: Detaching::Forcible,
            absence: Absence::Gone,
            state_source: StateSource::Cloud,
            sees_in_part: false,
        },
        read_at: now(),
        volume: disk(&[1]),
        machine: Some(seen(1, Live)),
        not_found_counts: true,
        context: Ok(ClusterContext {
            restraints: restraints(),
            attachments: vec![deleting_va()],
            node_info: Some(node_info()),
            registrations: Registrations::new(),
        }),
        publish: PublishActivity::default(),
        asked_since: now().instant,
        publishing_over_since: now().instant,
        progress: Progress::default(),
        owner: owner("us"),
        intent: Some(DetachIntent::new(id(1), owner("us"), now())),
        announced: Some(Step::Plain),
    }
}

/// The second read that shows `vol-1` attached nowhere, while Kubernetes has it on `node-1`.
pub fn drift_evidence() -> DriftEvidence {
    DriftEvidence {
        first: SuspectedDrift {
            attachment: va(),
            pv: pv(),
            drift: Drift::Detached,
            seen_at: ago(MIN).instant,
        },
        read_at: now(),
        attachment: Some(va()),
        node_info: Some(node_info()),
        disk: disk(&[]),
        machines: vec![machine(1, Live)],
        created: None,
        state_source: StateSource::Cloud,
        machine_lists_disk: false,
        pvs: vec![pv()],
        pods: Some(vec![pod("pg-0")]),
        may_evict: true,
        restraints: restraints(),
    }
}

/// A fence of `i-1` that has been announced, in a cluster that has long been calm.
pub fn fence_evidence() -> FenceEvidence {
    FenceEvidence {
        brake_off_since: Some(ago(HOUR).instant),
        has_braked: false,
        last_fence: None,
        refusal: None,
        accepted: None,
        local_disks: Some(false),
        announced: Some(Stop(id(1))),
    }
}

pub fn fencing() -> Fencing {
    Fencing {
        after: 5 * MIN,
        local_disks: false,
        own_node: OwnNode::Named(NodeName::new("node-2")),
    }
}

/// What a decision is given.
pub struct Scene<E> {
    pub facts: E,
    pub policy: Policy,
}

impl<E> Scene<E> {
    pub fn of(facts: E) -> Self {
        let policy = policy();
        Self { facts, policy }
    }
}

pub fn host_is_down() -> MachineHealth {
    MachineHealth::Impaired(Impairment {
        what: "",
        began_by: None,
        blocks_stop: true,
    })
}

/// Of a pod that had a volume of its own name.
pub fn eviction_of(pod: &str, owner: &str, age: Duration) -> EvictionRecord {
    EvictionRecord {
        pod: Uid::new(pod),
        owner: Uid::new(owner),
        pv: Some(PvName::new(pod)),
        at: ago(age).wall,
        trial: None,
    }
}

pub fn trial_on(node: &str) -> Trial {
    Trial {
        driver: "driver".to_owned(),
        disk_on: Some(NodeName::new(node)),
    }
}
