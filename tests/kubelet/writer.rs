//! Pods that write numbered records to a volume, and tell the node of each one that was synced.

use std::{collections::HashMap, fs, sync::Arc, time::Duration};

use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    core::v1::Pod,
};
use kube::{ResourceExt, api::DeleteParams};
use serde_json::{Value, json};
use testbed::{
    cluster::{JsonApi, is_deleting, is_pod_ready, until, until_some},
    host::BUSYBOX,
};

use crate::scene::{CLAIM, Scene};

const RECEIPTS: &str = "/var/log/receipts";
/// The file is opened afresh for each record, since one that is already open stays broken.
const SCRIPT: &str = r#"
    trap 'while [ -e /receipts/linger ]; do sleep 0.5; done; exit' TERM
    life=$(cat /proc/sys/kernel/random/uuid)
    while sleep 0.5; do
        record="$POD_UID $life $((n = n + 1))"
        echo "$record" | dd of="/data/$life.records" oflag=append conv=notrunc,fsync status=none &&
            outcome=synced || outcome=failed
        echo "$record" >>"/receipts/$POD_UID.$outcome"
    done"#;

#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    Synced,
    Failed,
}

#[derive(Clone, Copy, Debug)]
pub enum Owner {
    Deployment,
    StatefulSet,
    Nobody,
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub owner: Owner,
    pub host_to_container: bool,
    pub liveness_probe: bool,
    pub sub_path: bool,
}

/// A Deployment of one replica, which only a new pod can bring back from a dead mount.
pub const PLAIN: Shape = Shape {
    owner: Owner::Deployment,
    host_to_container: false,
    liveness_probe: false,
    sub_path: false,
};

/// Its next pod is made only once the last has gone.
pub const STATEFUL: Shape = Shape {
    owner: Owner::StatefulSet,
    ..PLAIN
};

/// One that sees what is later mounted on the node.
pub const FOLLOWER: Shape = Shape {
    host_to_container: true,
    ..PLAIN
};

/// A workload of one pod, whichever pod that is at the moment.
#[derive(Clone, Copy, Debug)]
pub struct Writer {
    pub name: &'static str,
    owner: Owner,
}

impl Scene {
    /// Creates the workload, and does not wait for it.
    pub async fn launch(&self, name: &'static str, shape: Shape) -> Writer {
        let (labels, owner) = (json!({"app": name}), shape.owner);
        let spec = pod_spec(shape, &self.host.name);
        let pod = json!({"metadata": {"name": name, "labels": labels}, "spec": spec});
        let controller = json!({"metadata": {"name": name}, "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        }});
        let created = match owner {
            Owner::Deployment => self.local::<Deployment>().add(controller).await.map(drop),
            Owner::StatefulSet => self.local::<StatefulSet>().add(controller).await.map(drop),
            Owner::Nobody => self.local::<Pod>().add(pod).await.map(drop),
        };
        created.unwrap();
        Writer { name, owner }
    }

    /// Creates the workload, and waits until it writes.
    pub async fn deploy(&self, name: &'static str, shape: Shape) -> (Writer, Arc<Pod>) {
        let writer = self.launch(name, shape).await;
        (writer, self.writes(writer).await)
    }

    /// Deletes the workload gracefully, and waits until kubelet has let go of its pod.
    pub async fn delete(&self, writer: Writer) {
        let (name, how) = (writer.name, &DeleteParams::background());
        let deleted = match writer.owner {
            Owner::Deployment => self.local::<Deployment>().delete(name, how).await.map(drop),
            Owner::StatefulSet => self
                .local::<StatefulSet>()
                .delete(name, how)
                .await
                .map(drop),
            Owner::Nobody => self.local::<Pod>().delete(name, how).await.map(drop),
        };
        deleted.unwrap();
        self.until_no_pod_of(writer).await;
    }

    /// Writers that are told to stop take until `meanwhile` ends to do so.
    pub async fn with_slow_shutdown<T>(&self, meanwhile: impl Future<Output = T>) -> T {
        let flag = self.host.path(RECEIPTS).join("linger");
        fs::write(&flag, "").unwrap();
        let result = meanwhile.await;
        fs::remove_file(flag).unwrap();
        result
    }

    pub async fn until_no_pod_of(&self, writer: Writer) {
        let what = format!("{} has no pod", writer.name);
        until(&what, || self.pods_of(writer).count() == 0).await;
    }

    /// The writer's pod that is not being deleted.
    pub fn pod(&self, writer: Writer) -> Option<Arc<Pod>> {
        self.pods_of(writer).find(|pod| !is_deleting(&**pod))
    }

    fn pods_of(&self, writer: Writer) -> impl Iterator<Item = Arc<Pod>> {
        let pods = self.pods.all().into_iter();
        pods.filter(move |pod| pod.labels()["app"] == writer.name)
    }

    /// Every record that a writer was told is on the disk.
    pub async fn synced_records(&self) -> Vec<String> {
        let all = self.host.sh(r#"cat "$1"/*.synced"#, &[RECEIPTS]).await;
        all.lines().map(str::to_owned).collect()
    }

    /// How many of the pod's writes have ended that way.
    pub fn count(&self, pod: &Pod, outcome: Outcome) -> usize {
        let file = match outcome {
            Outcome::Synced => format!("{RECEIPTS}/{}.synced", uid(pod)),
            Outcome::Failed => format!("{RECEIPTS}/{}.failed", uid(pod)),
        };
        let receipts = fs::read_to_string(self.host.path(file));
        receipts.unwrap_or_default().lines().count()
    }

    /// Waits until a Ready pod has synced a record that it began after this call, and returns it.
    pub async fn writes(&self, writer: Writer) -> Arc<Pod> {
        let mut at_first_sight = HashMap::new();
        until_some(&format!("{} writes", writer.name), || {
            let pod = self.pod(writer)?;
            let synced = self.count(&pod, Outcome::Synced);
            let before = *at_first_sight.entry(pod.uid()).or_insert(synced);
            // The first new receipt may be for a write that was already under way.
            (is_pod_ready(&pod) && synced >= before + 2).then_some(pod)
        })
        .await
    }

    pub async fn until_a_write_fails(&self, pod: &Pod) {
        let what = format!("{} fails to write", pod.name_any());
        let before = self.count(pod, Outcome::Failed);
        until(&what, || self.count(pod, Outcome::Failed) > before).await;
    }

    /// The pod must keep running and failing for `time`, and sync nothing.
    pub async fn stays_broken(&self, pod: &Pod, time: Duration) {
        self.until_a_write_fails(pod).await;
        let synced = self.count(pod, Outcome::Synced);
        tokio::time::sleep(time).await;
        self.until_a_write_fails(pod).await;
        assert_eq!(self.count(pod, Outcome::Synced), synced);
    }

    /// Waits until `old` has gone, and returns the pod that its controller made in its place.
    pub async fn successor(&self, writer: Writer, old: &Pod) -> Arc<Pod> {
        until_some(&format!("{} is replaced", old.name_any()), || {
            let is_gone = self.pods_of(writer).all(|pod| uid(&pod) != uid(old));
            self.pod(writer).filter(|_| is_gone)
        })
        .await
    }

    /// Waits until kubelet has restarted the pod's container, and it writes.
    pub async fn writes_after_restart(&self, writer: Writer) -> Arc<Pod> {
        until(&format!("{} restarts", writer.name), || {
            self.pod(writer).is_some_and(|pod| restart_count(&pod) > 0)
        })
        .await;
        self.writes(writer).await
    }
}

pub fn uid(pod: &Pod) -> &str {
    pod.metadata.uid.as_deref().expect("a stored pod")
}

pub fn restart_count(pod: &Pod) -> i32 {
    let containers = pod.status.iter().flat_map(|it| &it.container_statuses);
    containers.flatten().map(|it| it.restart_count).sum()
}

fn pod_spec(shape: Shape, node: &str) -> Value {
    let probe = json!({
        "exec": {"command": ["stat", "-f", "/data"]},
        "periodSeconds": 3,
        "failureThreshold": 2,
        "timeoutSeconds": 10,
    });
    json!({
        "nodeSelector": {"kubernetes.io/hostname": node},
        "hostNetwork": true,
        "terminationGracePeriodSeconds": 600,
        "automountServiceAccountToken": false,
        "containers": [{
            "name": "writer",
            "image": BUSYBOX,
            "imagePullPolicy": "Never",
            "command": ["sh", "-c", SCRIPT],
            "env": [
                {"name": "POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
            ],
            "livenessProbe": shape.liveness_probe.then_some(probe),
            "volumeMounts": [
                {"name": "receipts", "mountPath": "/receipts"},
                {
                    "name": "data",
                    "mountPath": "/data",
                    "mountPropagation": shape.host_to_container.then_some("HostToContainer"),
                    "subPath": shape.sub_path.then_some("a part"),
                },
            ],
        }],
        "volumes": [
            {"name": "receipts", "hostPath": {"path": RECEIPTS, "type": "DirectoryOrCreate"}},
            {"name": "data", "persistentVolumeClaim": {"claimName": CLAIM}},
        ],
    })
}
