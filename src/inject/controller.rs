//! The sidecar between the attacher and the driver.

use serde_json::{Value, json};

use super::mounts::SidecarMounts;
use super::options::ControllerOptions;
use super::pod::{CSI_ADDRESS, Container, Pod, list, sidecar_socket};
use super::refusal::{BadInput, InContainer};
use super::settings::{COMPUTE_ENDPOINT, Settings};
use super::sidecar::{Addition, node_name_variable};

pub fn is_attacher(container: Container) -> bool {
    let name = container.name();
    name == "attacher" || name.ends_with("-attacher") || container.image().contains("attacher")
}

pub fn addition<'a>(
    pod: Pod<'a>,
    image: &str,
    options: &ControllerOptions,
) -> Result<Addition<'a>, BadInput> {
    let attacher = pod.only("the attacher", is_attacher)?;
    let attacher = attacher.ok_or(BadInput::Missing("the attacher"))?;
    let kubeconfig = attacher.flag("kubeconfig")?;
    if kubeconfig.is_some_and(|it| !it.value.is_empty()) {
        return Err(attacher.error(InContainer::OtherCluster));
    }
    let socket = attacher.socket()?;
    let driver = pod.driver(&socket)?;
    let address = sidecar_socket(&socket.path)?;
    let mut settings = Settings::of(driver, options)?;
    let mut mounts = SidecarMounts::choose(pod, driver, &socket, &mut settings)?;
    let mut notes = Vec::new();
    for path in &options.cloud_config {
        // The person may have built the file into our image.
        if mounts.add(path).is_err() {
            notes.push(format!(
                "the sidecar can mount no volume that holds {}, so that file must be in its image",
                path.display()
            ));
        }
    }
    let mut args = vec![
        "controller".to_owned(),
        format!("--listen={address}"),
        format!("--driver={}", socket.path.display()),
    ];
    args.extend(settings.args());
    let mut container = options.flags.container(pod, image, "64Mi", &args)?;
    let context = security_context(pod, attacher, driver);
    notes.extend(mounts.check_readable(&context, settings.family)?);
    let names_a_user = |it| !pod.security(it, "runAsUser").is_null();
    if context["runAsUser"] == 0 && ![attacher, driver].into_iter().any(names_a_user) {
        notes.push(
            "names no user, so the sidecar runs as root, as the attacher's image does. Where the platform assigns the user, as OpenShift does, set runAsNonRoot on the pod and inject again".to_owned(),
        );
    }
    container["securityContext"] = context;
    container["volumeMounts"] = mounts.into_json()?;
    // We copy all variables, since each cloud reads different ones and one may be built from another.
    let mut env = list(&driver.0["env"]).to_vec();
    env.retain(|it| it["name"] != "CSI_ENDPOINT");
    let endpoint = settings.compute_endpoint;
    let endpoint = endpoint.map(|url| json!({"name": COMPUTE_ENDPOINT, "value": url}));
    // Before Kubernetes 1.30 the token does not name the pod's node, and nothing would be fenced.
    let own_node = options
        .fence
        .then(|| node_name_variable("CSI_UNSTICK_NODE_NAME"));
    // Ours come last, so that they can be built from the others.
    for variable in endpoint.into_iter().chain(own_node) {
        env.retain(|it| it["name"] != variable["name"]);
        env.push(variable);
    }
    for (field, items) in [("env", &env[..]), ("envFrom", list(&driver.0["envFrom"]))] {
        if !items.is_empty() {
            container[field] = items.into();
        }
    }
    Ok(Addition {
        container,
        volumes: Vec::new(),
        client: attacher,
        flag: attacher.flag(CSI_ADDRESS)?,
        address,
        notes,
    })
}

/// We run as the attacher's user, so that we can open the driver's socket and it can open ours.
fn security_context<'a>(pod: Pod<'a>, attacher: Container<'a>, driver: Container<'a>) -> Value {
    let inherited = |field| {
        let values = [attacher, driver].map(|it| pod.security(it, field));
        values.into_iter().find(|it| !it.is_null())
    };
    let mut context = json!({"readOnlyRootFilesystem": true});
    for field in ["runAsUser", "runAsGroup", "seLinuxOptions"] {
        if let Some(value) = inherited(field) {
            context[field] = value.clone();
        }
    }
    // Where no user is named, each image's own applies. Theirs is nearly always root, and ours is not.
    if context["runAsUser"].is_null() && inherited("runAsNonRoot").is_none_or(|it| it != true) {
        context["runAsUser"] = 0.into();
    }
    let is_root = context["runAsUser"] == 0;
    context["runAsNonRoot"] = (!is_root).into();
    // Under SELinux, only a privileged container can reach another privileged container's socket.
    if attacher.0["securityContext"]["privileged"] == true {
        context["privileged"] = true.into();
        return context;
    }
    context["allowPrivilegeEscalation"] = false.into();
    context["seccompProfile"] = json!({"type": "RuntimeDefault"});
    context["capabilities"] = json!({"drop": ["ALL"]});
    if is_root {
        // The driver's image may have a user of its own, who then owns the socket.
        context["capabilities"]["add"] = json!(["DAC_OVERRIDE"]);
    }
    context
}
