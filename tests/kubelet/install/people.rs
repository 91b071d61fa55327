//! The chart's copy of the roles for people.

use serde_json::{Value, json};
use testbed::deploy;

use super::{
    files::{render, rights_in},
    is_installed, text,
};

async fn for_people(values: Value) -> Vec<Value> {
    let mut objects = rights_in(render(json!({"people": values})).await);
    objects.retain(|it| it["metadata"]["name"] != "csi-unstick");
    objects
}

pub async fn the_chart_binds_the_roles_for_people_only_to_those_it_is_given() {
    if !is_installed(&["helm"]) {
        return;
    }
    let roles = rights_in(deploy::documents("people-rbac.yaml"));
    assert!(for_people(json!({})).await.is_empty());
    assert_eq!(for_people(json!({"createRoles": true})).await, roles);

    let [viewer, actor] = ["a: b", "on-call"].map(|it| json!({"kind": "Group", "name": it}));
    let objects = for_people(json!({"view": [viewer], "act": [actor]})).await;
    let is_binding = |it: &Value| text(&it["kind"]).ends_with("Binding");
    let (bindings, others): (Vec<_>, Vec<_>) = objects.into_iter().partition(is_binding);
    assert_eq!((&others, bindings.len()), (&roles, roles.len()));
    for (binding, role) in bindings.iter().zip(&roles) {
        assert_eq!(binding["metadata"], role["metadata"]);
        assert_eq!(binding["roleRef"]["name"], role["metadata"]["name"]);
        let subjects = match text(&role["metadata"]["name"]) {
            "csi-unstick-act" => json!([actor]),
            _ => json!([viewer, actor]),
        };
        assert_eq!(binding["subjects"], subjects);
    }
}
