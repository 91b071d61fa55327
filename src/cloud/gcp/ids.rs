//! The names of disks and machines. They go into URLs and filters, so they are parsed strictly.

use std::fmt;

use crate::safety::{InstanceId, VolumeId};

/// Stands for the project or the zone in the handle of a volume from before CSI.
pub const UNSPECIFIED: &str = "UNSPECIFIED";

/// A handle with this zone means a different read-only disk in each zone, so we leave it alone.
const MULTI_ZONE: &str = "multi-zone";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ResourceKind {
    Disk,
    RegionalDisk,
    Machine,
}

/// All the resources of one kind in one zone or region of a project.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Collection {
    pub kind: ResourceKind,
    pub project: String,
    pub location: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Resource {
    pub collection: Collection,
    pub name: String,
}

impl Collection {
    fn within_project(&self) -> String {
        let (scope, kind) = match self.kind {
            ResourceKind::Disk => ("zones", "disks"),
            ResourceKind::RegionalDisk => ("regions", "disks"),
            ResourceKind::Machine => ("zones", "instances"),
        };
        format!("{scope}/{}/{kind}", self.location)
    }
}

impl fmt::Display for Collection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "projects/{}/{}", self.project, self.within_project())
    }
}

impl Resource {
    fn split(path: &str) -> Option<Self> {
        let parts: Vec<_> = path.split('/').collect();
        let ["projects", project, scope, location, kind, name] = parts[..] else {
            return None;
        };
        let kind = match (scope, kind) {
            ("zones", "disks") => ResourceKind::Disk,
            ("regions", "disks") => ResourceKind::RegionalDisk,
            ("zones", "instances") => ResourceKind::Machine,
            _ => return None,
        };
        let collection = Collection {
            kind,
            project: project.to_owned(),
            location: location.to_owned(),
        };
        is_name(name).then(|| Self {
            collection,
            name: name.to_owned(),
        })
    }

    /// A CSI volume handle, whose project and location may be [`UNSPECIFIED`].
    pub fn of_handle(handle: &str) -> Option<Self> {
        Self::split(handle).filter(|Self { collection: it, .. }| {
            it.kind != ResourceKind::Machine
                && (it.project == UNSPECIFIED || is_project(&it.project))
                && (it.location == UNSPECIFIED || is_name(&it.location))
                && it.location != MULTI_ZONE
        })
    }

    /// A CSI node ID. The rules compare machines by their IDs' text, so a machine has one spelling:
    /// that with its project's ID, which the driver always uses, and never with a number.
    pub fn of_node_id(node_id: &str) -> Option<Self> {
        Self::split(node_id).filter(|Self { collection: it, .. }| {
            it.kind == ResourceKind::Machine && is_project_id(&it.project) && is_name(&it.location)
        })
    }

    /// A full or partial URL in one of Compute's answers.
    pub fn of_link(link: &str) -> Option<Self> {
        let start = link.find("/projects/").filter(|_| link.contains("://"));
        let path = &link[start.map_or(0, |it| it + 1)..];
        Self::split(&path.replace("%3A", ":").replace("%3a", ":"))
            .filter(|Self { collection: it, .. }| is_project(&it.project) && is_name(&it.location))
    }

    /// Whether Compute's `link` is this resource. Links give a project by its ID, which cannot be
    /// compared with a number.
    pub fn is(&self, link: &Self) -> bool {
        let (ours, theirs) = (&self.collection.project, &link.collection.project);
        self.within_project() == link.within_project()
            && (ours == theirs || is_number(ours) != is_number(theirs))
    }

    pub fn within_project(&self) -> String {
        format!("{}/{}", self.collection.within_project(), self.name)
    }

    pub fn moved(&self, project: &str, location: &str) -> Self {
        let mut moved = self.clone();
        project.clone_into(&mut moved.collection.project);
        location.clone_into(&mut moved.collection.location);
        moved
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.collection, self.name)
    }
}

pub fn volume(handle: &str) -> Option<VolumeId> {
    Resource::of_handle(handle).map(|_| VolumeId::new(handle))
}

/// From a CSI node ID, or a provider ID: `gce://PROJECT/ZONE/NAME`.
pub fn instance(id: &str) -> Option<InstanceId> {
    let node_id = match id.strip_prefix("gce://") {
        Some(provider_id) => {
            let (project, rest) = provider_id.split_once('/')?;
            let (zone, name) = rest.split_once('/')?;
            format!("projects/{project}/zones/{zone}/instances/{name}")
        }
        None => id.to_owned(),
    };
    Resource::of_node_id(&node_id).map(|_| InstanceId::new(&node_id))
}

pub fn region_of(zone: &str) -> Option<&str> {
    let (region, _) = zone.rsplit_once('-')?;
    (is_name(zone) && is_name(region) && region.contains('-')).then_some(region)
}

/// A label of RFC 1035, in lower case.
pub fn is_name(text: &str) -> bool {
    text.starts_with(|it: char| it.is_ascii_lowercase()) && is_label(text)
}

fn is_label(text: &str) -> bool {
    let is_allowed = |it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-');
    (1..=63).contains(&text.len()) && text.bytes().all(is_allowed) && !text.ends_with('-')
}

pub fn is_project(text: &str) -> bool {
    is_project_id(text) || is_number(text)
}

/// Old projects are scoped by a domain, as in `example.com:shop`.
fn is_project_id(text: &str) -> bool {
    match text.split_once(':') {
        Some((domain, name)) => domain.split('.').all(is_label) && is_name(name),
        None => is_name(text),
    }
}

pub fn is_number(text: &str) -> bool {
    (1..=19).contains(&text.len()) && text.bytes().all(|it| it.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_is_kept_as_written() {
        for handle in [
            "projects/shop/zones/us-east1-b/disks/pvc-1",
            "projects/example.com:shop/regions/us-east1/disks/d",
            "projects/123456/zones/us-east1-b/disks/d",
            "projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d",
        ] {
            assert_eq!(volume(handle), Some(VolumeId::new(handle)));
            assert_eq!(Resource::of_handle(handle).unwrap().to_string(), handle);
        }
    }

    #[test]
    fn anything_else_is_foreign() {
        for handle in [
            "projects/shop/zones/multi-zone/disks/d",
            "projects/shop/zones/z/instances/d",
            "projects/shop/zones/z/disks/123",
            "projects/shop/zones/z/disks/a|b",
            "projects/shop/zones/z/disks/UNSPECIFIED",
            "projects/shop/zones/z/disks/",
            "projects/../zones/z/disks/d",
            "projects/..:shop/zones/z/disks/d",
            "/projects/shop/zones/z/disks/d",
        ] {
            assert_eq!(volume(handle), None, "{handle}");
        }
    }

    #[test]
    fn a_machine_has_one_spelling() {
        let node_id = "projects/example.com:shop/zones/us-east1-b/instances/vm";
        for same in [node_id, "gce://example.com:shop/us-east1-b/vm"] {
            assert_eq!(instance(same), Some(InstanceId::new(node_id)));
        }
        for other in [
            "projects/123456/zones/us-east1-b/instances/vm",
            "projects/UNSPECIFIED/zones/us-east1-b/instances/vm",
            "projects/shop/zones/us-east1-b/instances/987",
            "gce://123456/us-east1-b/vm",
            "gce://shop/us-east1-b/vm/x",
        ] {
            assert_eq!(instance(other), None, "{other}");
        }
    }

    #[test]
    fn a_link_may_be_partial_or_escaped() {
        let path = "projects/example.com:shop/zones/z/disks/d";
        for link in [
            path,
            "https://www.googleapis.com/compute/v1/projects/example.com:shop/zones/z/disks/d",
            "https://compute.example/compute/beta/projects/example.com%3Ashop/zones/z/disks/d",
        ] {
            assert_eq!(Resource::of_link(link), Resource::of_handle(path), "{link}");
        }
    }
}
