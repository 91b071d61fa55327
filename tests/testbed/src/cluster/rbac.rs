//! Gives the product the rights in one of the manifests in `deploy/`, and no others.

use std::path::PathBuf;

use k8s_openapi::api::{
    authentication::v1::TokenRequest,
    authorization::v1::SubjectAccessReview,
    core::v1::ServiceAccount,
    rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding},
};
use serde_json::{Value, json};

use super::{ControlPlane, JsonApi, Scope, wait::poll};
use crate::{deploy, driver::EBS_DRIVER};

const NODE_ACCOUNT: &str = "csi-unstick-node";
const NAMESPACE: &str = "kube-system";

/// A verb on a resource, as RBAC writes them.
#[derive(Clone, Copy, Debug)]
pub struct Right {
    pub verb: &'static str,
    pub resource: &'static str,
}

/// One scenario's copy of the product's service account.
pub struct Account {
    pub user: String,
    pub kubeconfig: PathBuf,
}

impl Account {
    pub(super) async fn create(
        plane: &ControlPlane,
        scope: &Scope,
        withheld: Option<Right>,
    ) -> Self {
        let name = scope.global_name("csi-unstick");
        let mut objects = read("rbac.yaml", EBS_DRIVER, &scope.driver_name);
        for object in &mut objects {
            rename(object, &name);
        }
        if scope.has_block_driver {
            let account = format!("name: {name}\n");
            objects.extend(read(
                "all-drivers-rbac.yaml",
                "name: csi-unstick\n",
                &account,
            ));
        }
        if let Some(right) = withheld {
            let before = objects.clone();
            objects.iter_mut().for_each(|role| withhold(role, right));
            assert_ne!(objects, before, "the manifest does not grant {right:?}");
        }
        Self::install(plane, scope, &name, &objects).await
    }

    /// That of `csi-unstick node`, with the scope's namespace as its `--lease-namespace`.
    pub async fn for_node(plane: &ControlPlane, scope: &Scope) -> Self {
        let name = scope.global_name(NODE_ACCOUNT);
        let mut objects = read("node-rbac.yaml", NODE_ACCOUNT, &name);
        for object in objects
            .iter_mut()
            .filter(|it| it["kind"] == "Role" || it["kind"] == "RoleBinding")
        {
            object["metadata"]["namespace"] = json!(scope.namespace);
        }
        Self::install(plane, scope, &name, &objects).await
    }

    /// A person's, bound to those `roles` of `people-rbac.yaml` as the docs say.
    pub async fn for_person(plane: &ControlPlane, scope: &Scope, roles: &[&str]) -> Self {
        let name = scope.global_name(&roles.join("-"));
        let account = json!({"kind": "ServiceAccount", "name": name, "namespace": NAMESPACE});
        let metadata = json!({"name": name, "namespace": NAMESPACE});
        let mut objects = vec![json!({"kind": "ServiceAccount", "metadata": metadata})];
        for mut role in read("people-rbac.yaml", EBS_DRIVER, &scope.driver_name) {
            let Some(shared) = roles.iter().find(|it| role["metadata"]["name"] == **it) else {
                continue;
            };
            role["metadata"]["name"] = json!(format!("{name}-{shared}"));
            let kind = role["kind"].as_str().expect("a kind");
            let binding = json!({
                "kind": format!("{kind}Binding"),
                "metadata": role["metadata"],
                "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": role["metadata"]["name"]},
                "subjects": [account],
            });
            objects.extend([role, binding]);
        }
        Self::install(plane, scope, &name, &objects).await
    }

    async fn install(plane: &ControlPlane, scope: &Scope, name: &str, objects: &[Value]) -> Self {
        let user = format!("system:serviceaccount:{NAMESPACE}:{name}");
        for object in objects {
            let created = create(scope, object.clone()).await;
            created.expect("the API server accepts the manifest");
        }
        for role in objects.iter().filter(|it| it["rules"].is_array()) {
            wait_until_in_force(scope, role, &user).await;
        }

        let accounts = scope.within::<ServiceAccount>(NAMESPACE);
        let request = json!({"spec": {"expirationSeconds": 24 * 3600}});
        let granted: TokenRequest = accounts
            .create_subresource("token", name, &Default::default(), &request)
            .await
            .expect("a token is issued");
        let token = granted.status.expect("a granted request").token;
        Self {
            kubeconfig: plane.write_kubeconfig(name, &token),
            user,
        }
    }
}

/// The objects of a manifest, with `ours` in the place of a name that scenarios cannot share.
fn read(file: &str, shared: &str, ours: &str) -> Vec<Value> {
    deploy::parse(&deploy::text(file).replace(shared, ours))
}

fn rename(object: &mut Value, name: &str) {
    for field in ["/metadata/name", "/roleRef/name", "/subjects/0/name"] {
        if let Some(value) = object.pointer_mut(field) {
            *value = json!(name);
        }
    }
}

/// Splits the rules that grant `right`, so that they grant all else.
fn withhold(role: &mut Value, right: Right) {
    let Some(rules) = role.get_mut("rules").and_then(Value::as_array_mut) else {
        return;
    };
    let strike = |list: &Value, word: &str| {
        let mut list = list.as_array()?.clone();
        list.remove(list.iter().position(|it| it == word)?);
        Some(list)
    };
    for mut rule in std::mem::take(rules) {
        let other_verbs = strike(&rule["verbs"], right.verb);
        let other_resources = strike(&rule["resources"], right.resource);
        if let Some((verbs, resources)) = other_verbs.zip(other_resources) {
            let mut rest = rule.clone();
            rest["resources"] = json!(resources);
            rules.push(rest);
            rule["resources"] = json!([right.resource]);
            rule["verbs"] = json!(verbs);
        }
        rules.push(rule);
    }
    rules.retain(|rule| rule["verbs"] != json!([]) && rule["resources"] != json!([]));
}

async fn create(scope: &Scope, object: Value) -> kube::Result<()> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let namespace = text(&object["metadata"]["namespace"]);
    match &*text(&object["kind"]) {
        "ServiceAccount" => drop(
            scope
                .within::<ServiceAccount>(&namespace)
                .add(object)
                .await?,
        ),
        "Role" => drop(scope.within::<Role>(&namespace).add(object).await?),
        "RoleBinding" => drop(scope.within::<RoleBinding>(&namespace).add(object).await?),
        "ClusterRole" => drop(scope.api::<ClusterRole>().add(object).await?),
        "ClusterRoleBinding" => drop(scope.api::<ClusterRoleBinding>().add(object).await?),
        kind => panic!("the manifest has a {kind}"),
    }
    Ok(())
}

/// The authorizer learns of a role through a watch, and the product checks its rights as it starts.
async fn wait_until_in_force(scope: &Scope, role: &Value, user: &str) {
    let rule = &role["rules"][0];
    if rule.is_null() {
        return;
    }
    let review = json!({"spec": {"user": user, "resourceAttributes": {
        "namespace": role["metadata"]["namespace"],
        "group": rule["apiGroups"][0],
        "resource": rule["resources"][0],
        "name": rule["resourceNames"][0],
        "verb": rule["verbs"][0],
    }}});
    let reviews = scope.api::<SubjectAccessReview>();
    poll("the role is in force", || async {
        let status = reviews.add(review.clone()).await.ok()?.status?;
        status.allowed.then_some(())
    })
    .await;
}
