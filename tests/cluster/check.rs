//! `check`, on an installation that is sound, and with each part of it broken.

mod clouds;
mod missing;

use std::fs;

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    authentication::v1::TokenRequest,
    core::v1::ServiceAccount,
    rbac::v1::{ClusterRoleBinding, RoleBinding},
};
use kube::ResourceExt;
use serde_json::{Value, json};
use testbed::{
    cluster::{Account, Cluster, JsonApi, Machine, Mode, Right, Shape, poll},
    ec2::{Action, ApiError, Fault, OTHER_ACCOUNT_KEY},
    sidecar::{Output, Program},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{
    chores::{admin, assert_says, for_driver, program},
    runner::once,
    scene::{assert_mentions, empty_cluster, leads},
};

/// One node and one volume. The service account `driver` has the controller's roles.
struct Scene {
    cluster: Cluster,
    node: Machine,
}

impl Scene {
    async fn new(withheld: Option<Right>) -> Self {
        let cluster = empty_cluster().await;
        let node = cluster.add_node("node").await;
        cluster.provision(Shape::default(), "db").await;
        match withheld {
            Some(right) => cluster.withhold(right).await,
            None => drop(cluster.program().await),
        }
        let scene = Self { cluster, node };
        let places = ["kube-system", "kube-node-lease"];
        scene.add_account("driver", &["csi-unstick"], &places).await;
        scene
    }

    /// Adds it to the bindings that have these names, in the cluster and in `namespaces`.
    async fn add_account(&self, name: &str, bindings: &[&str], namespaces: &[&str]) {
        let cluster = &self.cluster;
        let account = json!({"metadata": {"name": name}});
        cluster
            .local::<ServiceAccount>()
            .add(account)
            .await
            .unwrap();
        for binding in bindings.iter().map(|it| cluster.global_name(it)) {
            let subjects = json!({"subjects": [
                {"kind": "ServiceAccount", "name": binding, "namespace": "kube-system"},
                {"kind": "ServiceAccount", "name": name, "namespace": cluster.namespace},
            ]});
            let everywhere = cluster.api::<ClusterRoleBinding>();
            everywhere.merge(&binding, subjects.clone()).await.unwrap();
            for namespace in namespaces {
                let within = cluster.within::<RoleBinding>(namespace);
                within.merge(&binding, subjects.clone()).await.unwrap();
            }
        }
    }

    /// The socket's volume is at a different path in each container, and we are a native sidecar.
    fn controller(&self) -> Value {
        let mut spec = self.cluster.pod_spec(Shape::default(), &self.node);
        spec["serviceAccountName"] = json!("driver");
        spec["volumes"] = json!([{"name": "sockets", "emptyDir": {}}]);
        spec["containers"] = json!([{
            "name": "csi-attacher", "image": "attacher",
            "args": ["--csi-address=/run/csi/csi.sock", "--csi-address", "$(DIR)/unstick.sock"],
            "env": [{"name": "DIR", "value": "/run/csi"}],
            "volumeMounts": [{"name": "sockets", "mountPath": "/run/csi"}],
        }]);
        spec["initContainers"] = json!([{
            "name": "csi-unstick", "image": "ours", "restartPolicy": "Always",
            "args": ["controller", "--listen", "unix:///csi/unstick.sock", "--driver=/csi/csi.sock", "--fence"],
            "env": [{"name": "CSI_UNSTICK_CLOUD", "value": "aws"}],
            "volumeMounts": [{"name": "sockets", "mountPath": "/csi"}],
        }]);
        spec
    }

    fn node_plugin(&self) -> Value {
        let mut spec = self.cluster.pod_spec(Shape::default(), &self.node);
        let on_host = |name, path| json!({"name": name, "hostPath": {"path": path}});
        spec["serviceAccountName"] = json!("plugin");
        spec["volumes"] = json!([
            on_host("sockets", "/data/kubelet/plugins/my-driver/"),
            on_host("kubelet", "/data/kubelet"),
            on_host("state", "/run/csi-unstick/my-driver"),
        ]);
        spec["containers"] = json!([{
            "name": "registrar", "image": "registrar",
            "args": ["--kubelet-registration-path=/data/kubelet/plugins/my-driver/unstick.sock"],
        }, {
            "name": "csi-unstick", "image": "ours", "securityContext": {"privileged": true},
            "command": ["csi-unstick", "node"],
            "args": ["--listen=/my-driver/unstick.sock", "--driver=/my-driver/csi.sock", "--kubelet-dir=/data/kubelet"],
            "volumeMounts": [
                {"name": "sockets", "mountPath": "/my-driver"},
                {"name": "kubelet", "mountPath": "/data/kubelet", "mountPropagation": "Bidirectional"},
                {"name": "state", "mountPath": "/run/csi-unstick"},
            ],
        }]);
        spec
    }

    async fn install_controller(&self, spec: Value) {
        let deployments = self.cluster.local::<Deployment>();
        deployments.add(workload("controller", spec)).await.unwrap();
        poll("the controller is ready", || async {
            deployments
                .get("controller")
                .await
                .ok()?
                .status?
                .ready_replicas
        })
        .await;
    }

    async fn install_node_plugin(&self, spec: Value) {
        let sets = self.cluster.local::<DaemonSet>();
        sets.add(workload("plugin", spec)).await.unwrap();
        poll("the node plugin is ready", || async {
            (sets.get("plugin").await.ok()?.status?.number_ready == 1).then_some(())
        })
        .await;
    }

    fn admin(&self) -> Program {
        for_driver(&self.cluster).args(["-n", &self.cluster.namespace])
    }

    /// With a token that is bound to the controller's pod, as the one in the pod is.
    async fn inside_controller(&self) -> Program {
        let cluster = &self.cluster;
        let pod = cluster.pods.all().pop().unwrap().name_any();
        let request =
            json!({"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod}}});
        let (accounts, params) = (cluster.local::<ServiceAccount>(), Default::default());
        let granted = accounts.create_subresource("token", "driver", &params, &request);
        let granted: TokenRequest = granted.await.unwrap();
        let admins = cluster.plane.admin_kubeconfig();
        let mut config: Value = serde_json::from_slice(&fs::read(&admins).unwrap()).unwrap();
        config["users"][0]["user"]["token"] = json!(granted.status.unwrap().token);
        let path = admins.with_file_name(cluster.global_name("pod.kubeconfig"));
        fs::write(&path, config.to_string()).unwrap();
        program(cluster, &path).args(["--driver-name", &cluster.driver_name])
    }
}

fn workload(name: &str, spec: Value) -> Value {
    let labels = json!({"app": name});
    json!({"metadata": {"name": name}, "spec": {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": spec},
    }})
}

async fn check(program: &Program) -> Output {
    program.run(["check", "-o", "json"]).await
}

/// Asserts which tests failed and which warned, and that the exit code follows.
#[track_caller]
fn assert_finds(output: &Output, failed: &[&str], warned: &[&str]) {
    let report: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
    let with = |status: &str| -> Vec<_> {
        let checks = report["checks"].as_array().unwrap().iter();
        let checks = checks.filter(|it| it["status"] == status);
        let checks = checks.inspect(|it| assert!(it["remedy"].is_string(), "{it}"));
        checks.map(|it| it["test"].as_str().unwrap()).collect()
    };
    assert_eq!(
        [with("failed"), with("warning")],
        [failed, warned],
        "{}",
        output.stderr
    );
    assert_eq!(report["ok"], failed.is_empty());
    assert_eq!(output.code, Some((!failed.is_empty()).into()));
}

const YOURS: &str = "cloud_credentials";

#[test]
fn a_sound_installation_passes_from_outside_and_from_its_pod() {
    once(async {
        let scene = Scene::new(None).await;
        let cluster = &scene.cluster;
        let replica = cluster.replica(Mode::Sidecar, &[]).await;
        scene.install_controller(scene.controller()).await;
        let inside = scene.inside_controller().await;
        Account::for_node(&cluster.plane, cluster).await;
        scene
            .add_account(
                "plugin",
                &["csi-unstick-node", "csi-unstick-node-evict"],
                &[&cluster.namespace],
            )
            .await;
        let mut plugin = scene.node_plugin();
        plugin["containers"][1]["env"] =
            json!([{"name": "CSI_UNSTICK_LEASE_NAMESPACE", "value": cluster.namespace}]);
        scene.install_node_plugin(plugin).await;
        leads(&replica).await;

        let outside = scene.admin();
        let (text, json, from_pod) =
            tokio::join!(outside.run(["check"]), check(&outside), check(&inside));

        println!("{}", text.stdout);
        assert_finds(&json, &[], &[YOURS]);
        let exec = format!(
            "kubectl exec -n {} deployment/controller",
            cluster.namespace
        );
        assert_says(
            &text,
            0,
            &["as a sidecar", "daemonset/plugin", &exec, "0 failed"],
        );
        assert_finds(&from_pod, &[], &[]);
        assert_says(
            &from_pod,
            0,
            &[
                "pod/controller-",
                "calls our socket",
                "this pod's credentials",
            ],
        );
        assert_eq!(cluster.ec2.sidecar_mutations(), []);
        let no_cloud = outside.clone().env("CSI_UNSTICK_CLOUD", "none");
        assert_finds(&check(&no_cloud).await, &[], &[]);

        assert_says(&for_driver(cluster).run(["pause"]).await, 0, &[]);
        let (outside, inside) = (outside.without_keys(), inside.without_keys());
        let (outside, inside) = tokio::join!(check(&outside), check(&inside));
        assert_finds(&outside, &[], &["lease", YOURS]);
        assert_says(&outside, 0, &["is paused", "no AWS credentials"]);
        assert_finds(&inside, &[YOURS], &["lease"]);
    });
}

#[test]
fn each_fault_in_the_wiring_and_the_roles_is_named() {
    once(async {
        let (verb, resource) = ("patch", "nodes");
        let scene = Scene::new(Some(Right { verb, resource })).await;
        assert_finds(
            &check(&scene.admin()).await,
            &["installed"],
            &["cloud_known", "coverage"],
        );
        let mut controller = scene.controller();
        controller["containers"][0]["args"]
            .as_array_mut()
            .unwrap()
            .rotate_left(1);
        scene.install_controller(controller).await;
        let inside = scene.inside_controller().await;
        let mut plugin = scene.node_plugin();
        plugin["containers"][0]["args"][0] =
            json!("--kubelet-registration-path=/data/kubelet/plugins/my-driver/csi.sock");
        plugin["containers"][1]["volumeMounts"][1]["mountPropagation"] = json!("HostToContainer");
        plugin["volumes"][2] = json!({"name": "state", "emptyDir": {}});
        plugin["containers"][1]["env"] = json!([
            {"name": "CSI_UNSTICK_EVICT_PODS", "value": "false"},
            {"name": "CSI_UNSTICK_DRY_RUN", "value": "true"},
        ]);
        plugin["nodeSelector"] = json!({"no": "such-node"});
        scene.add_account("plugin", &[], &[]).await;
        let sets = scene.cluster.local::<DaemonSet>();
        sets.add(workload("plugin", plugin)).await.unwrap();

        let (outside, inside) = (check(&scene.admin()).await, check(&inside).await);

        let failed = [
            "wired",
            "rights",
            "ready",
            "wired",
            "kubelet_dir",
            "state_dir",
            "lease",
        ];
        let warned = [&["repairs"][..], &["rights"; 7], &[YOURS]].concat();
        assert_finds(&outside, &failed, &warned);
        assert_finds(&inside, &["wired", "rights", "lease"], &[]);
        for output in [&outside, &inside] {
            assert_says(
                output,
                1,
                &["may not patch nodes", "calls csi.sock in volume sockets"],
            );
        }
        assert_mentions(
            &outside.stdout,
            "--kubelet-registration-path=/data/kubelet/plugins/my-driver/unstick.sock",
        );
    });
}

#[test]
fn a_switch_that_is_set_to_false_is_off_whatever_its_variable_says() {
    once(async {
        let scene = Scene::new(None).await;
        let mut spec = scene.controller();
        let ours = &mut spec["initContainers"][0];
        (ours["args"].as_array_mut().unwrap()).push(json!("--dry-run=false"));
        let variable = json!({"name": "CSI_UNSTICK_DRY_RUN", "value": "true"});
        ours["env"].as_array_mut().unwrap().push(variable);
        scene.install_controller(spec).await;

        // Only a dry run would excuse the Lease that nobody holds.
        assert_finds(&check(&scene.admin()).await, &["lease"], &[YOURS]);
    });
}

#[test]
fn cloud_rights_are_tried_without_changing_anything() {
    once(async {
        let scene = Scene::new(None).await;
        let (cluster, ec2) = (&scene.cluster, &scene.cluster.ec2);
        // A standalone controller in a dry run, which takes no Lease.
        let mut spec = scene.controller();
        let args = [
            "controller",
            "--driver-name",
            &cluster.driver_name,
            "--cloud=AWS",
            "--dry-run=true",
        ];
        spec["containers"] = json!([{"name": "csi-unstick", "image": "ours", "args": args}]);
        spec["initContainers"] = Value::Null;
        scene.install_controller(spec).await;
        let program = scene.inside_controller().await;
        let unnamed = admin(cluster).args(["-n", &cluster.namespace]);
        let found = format!("driver {}\n  ok    its cloud is aws", cluster.driver_name);
        // Its exit code depends on the taints of other scenarios' nodes.
        let said = unnamed.run(["check"]).await.stdout;
        for text in [&found, "standalone", "hung machines are not covered"] {
            assert_mentions(&said, text);
        }

        for (action, failed, warned) in [
            (Action::DescribeVolumes, &["cloud_volumes"][..], &[][..]),
            (Action::DescribeInstances, &["cloud_machines"], &[]),
            (Action::DetachVolume, &["cloud_detach"], &[]),
            (Action::StopInstances, &[], &["cloud_stop"]),
            (Action::DescribeInstanceStatus, &[], &["cloud_health"]),
        ] {
            ec2.inject(Fault::error(ApiError::unauthorized()).on(action));
            let output = check(&program).await;
            assert_finds(&output, failed, &[&["fencing", "lease"], warned].concat());
            assert_mentions(&output.stdout, format!("allows ec2:{action:?}"));
            ec2.clear_faults();
        }
        let elsewhere = program.clone().env("AWS_ACCESS_KEY_ID", OTHER_ACCOUNT_KEY);
        assert_finds(
            &check(&elsewhere).await,
            &["cloud_volumes", "cloud_machines"],
            &["fencing", "lease"],
        );

        let lookalike = program.env("AWS_ENDPOINT_URL", ignoring_dry_runs(&ec2.url()).await);
        assert_finds(
            &check(&lookalike).await,
            &[],
            &["fencing", "lease", "cloud_detach", "cloud_stop"],
        );
        assert_eq!(ec2.sidecar_mutations(), []);
    });
}

/// The URL of a relay to the simulator that garbles the DryRun parameter.
async fn ignoring_dry_runs(url: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let ours = format!("http://{}", listener.local_addr().unwrap());
    let theirs = url.trim_start_matches("http://").to_owned();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (mut requests, mut to_client) = client.into_split();
            let (mut answers, mut to_cloud) =
                TcpStream::connect(&theirs).await.unwrap().into_split();
            tokio::spawn(async move { tokio::io::copy(&mut answers, &mut to_client).await });
            tokio::spawn(async move {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(length @ 1..) = requests.read(&mut buffer).await {
                    let text =
                        String::from_utf8_lossy(&buffer[..length]).replace("DryRun", "Unused");
                    to_cloud.write_all(text.as_bytes()).await.unwrap();
                }
            });
        }
    });
    ours
}

#[test]
fn a_cluster_that_turns_us_away_fails_the_first_test_and_no_other() {
    once(async {
        let cluster = empty_cluster().await;
        let program = admin(&cluster);
        let config = fs::read_to_string(cluster.plane.admin_kubeconfig()).unwrap();
        let config = config.replace(r#""token":"admin""#, r#""token":"expired""#);
        fs::write(program.home().join("config"), config).unwrap();

        let output = check(&program.args(["--kubeconfig", "config"])).await;

        assert_finds(&output, &["reachable"], &[]);
        assert_mentions(&output.stdout, "401");
    });
}
