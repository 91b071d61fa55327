//! What a person names on the command line, as kubectl writes it: `pvc/data`.

use super::Failure;
use crate::cluster::{Access, Listing, object_name};
use crate::safety::{ClaimName, NodeName, PvName};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    Pod(String),
    Claim(String),
    Volume(PvName),
    Node(NodeName),
    /// A volume, as its cloud or its driver names it.
    Handle(String),
}

pub fn subject(text: &str) -> Result<Subject, String> {
    let (kind, name) = text.split_once('/').unwrap_or_default();
    Ok(match kind.to_ascii_lowercase().as_str() {
        "po" | "pod" | "pods" => Subject::Pod(object_name(name)?),
        "pvc" | "pvcs" | "persistentvolumeclaim" | "persistentvolumeclaims" => {
            Subject::Claim(object_name(name)?)
        }
        "pv" | "pvs" | "persistentvolume" | "persistentvolumes" => {
            Subject::Volume(PvName::new(&object_name(name)?))
        }
        "no" | "node" | "nodes" => Subject::Node(NodeName::new(&object_name(name)?)),
        _ => Subject::Handle(text.to_owned()),
    })
}

/// `node/NAME`, or the name alone.
pub fn node(text: &str) -> Result<NodeName, String> {
    match subject(text)? {
        Subject::Node(name) => Ok(name),
        Subject::Handle(name) if !name.contains('/') => Ok(NodeName::new(&object_name(&name)?)),
        _ => Err("expected node/NAME".to_owned()),
    }
}

#[derive(Clone, clap::Args)]
pub struct NamespaceFlag {
    /// The namespace of the pod or claim. Default: the context's
    #[arg(long, short, value_name = "NAMESPACE", value_parser = object_name, help_heading = "Cluster")]
    namespace: Option<String>,
}

impl NamespaceFlag {
    pub fn resolve(&self, access: &Access) -> String {
        self.namespace
            .as_deref()
            .unwrap_or(access.namespace())
            .to_owned()
    }
}

/// The claim's volume; `None` if it is not bound yet.
pub async fn volume_of(listing: &Listing, claim: &ClaimName) -> Result<Option<PvName>, Failure> {
    let found = listing.bound_volume(claim).await?;
    found.ok_or_else(|| Failure::Failed(format!("there is no claim {claim}; see --namespace")))
}

pub fn no_such_volume(name: &PvName) -> Failure {
    Failure::Failed(format!("there is no PersistentVolume {name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_kubectls_names_and_takes_the_rest_for_a_volume_id() {
        assert_eq!(subject("Pods/db-0"), Ok(Subject::Pod("db-0".to_owned())));
        assert_eq!(subject("pvc/data"), Ok(Subject::Claim("data".to_owned())));
        for handle in [
            "vol-1",
            "aws:///vol-1",
            "projects/p/zones/z/disks/d",
            "pvc-1",
        ] {
            assert_eq!(subject(handle), Ok(Subject::Handle(handle.to_owned())));
        }
        for bad in ["pod/", "pod/a/b", "pv/../x", "node/a?b"] {
            assert!(subject(bad).is_err(), "{bad}");
        }
        assert_eq!(node("a.b"), node("node/a.b"));
        assert!(node("pod/a").is_err() && node("x/a").is_err());
    }
}
