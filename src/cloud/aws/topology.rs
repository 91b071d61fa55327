//! Where the cluster's machines are, as its Nodes and volumes tell.

use std::collections::{BTreeMap, BTreeSet};

use super::ids;
use crate::cloud::Zone;
use crate::cloud::recent::Recent;
use crate::safety::InstanceId;

/// Each holds a region, or a zone whose name begins with its region's.
const LABELS: [&str; 3] = [
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
    "topology.ebs.csi.aws.com/zone",
];

#[derive(Default)]
pub struct Topology {
    regions: BTreeSet<String>,
    /// A machine's zone is forgotten once nothing has mentioned the machine for an hour.
    zones: Recent<InstanceId, Zone, 3600>,
}

impl Topology {
    pub fn add_node(&mut self, provider_id: Option<&str>, labels: &BTreeMap<String, String>) {
        let provider_id = provider_id.unwrap_or_default();
        // A Node that runs outside AWS may have any labels, which would pass for another region.
        if !provider_id.is_empty() && !provider_id.starts_with("aws://") {
            return;
        }
        let zone = ids::zone(provider_id);
        let labels = LABELS.iter().filter_map(|it| labels.get(*it));
        let mut names = zone.into_iter().chain(labels.map(String::as_str));
        self.regions.extend(names.find_map(ids::region_of));
        if let Some((machine, zone)) = ids::instance(provider_id).zip(zone) {
            self.add_machine(machine, zone);
        }
    }

    pub fn add_machine(&self, machine: InstanceId, zone: &str) {
        self.zones.set(machine, Some(Zone(zone.into())));
    }

    pub fn zone(&self, machine: &InstanceId) -> Option<Zone> {
        let zone = self.zones.get(machine)?;
        self.add_machine(machine.clone(), &zone.0);
        Some(zone)
    }

    /// The one region that the Nodes are in, or why there is none. With several, a guess would
    /// make the machines of the others look gone.
    pub fn region(&self) -> Result<String, String> {
        let mut regions = Vec::from_iter(self.regions.iter().cloned());
        let nodes = match regions.len() {
            0 => String::new(),
            1 => return Ok(regions.remove(0)),
            _ => format!(", and the Nodes are in {}", regions.join(", ")),
        };
        Err(format!(
            "no AWS region is configured{nodes}; set AWS_REGION, or pass --region"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_region_is_in_its_provider_id_or_else_its_labels() {
        let [region, zone, drivers] = LABELS;
        for (provider_id, (label, value), expected) in [
            (
                "aws:///eu-west-1a/i-0123abcd",
                (zone, "us-east-1a"),
                Some("eu-west-1"),
            ),
            (
                "aws:////i-0123abcd",
                (region, "eu-west-1"),
                Some("eu-west-1"),
            ),
            ("", (zone, "us-west-2-lax-1a"), Some("us-west-2")),
            ("", (drivers, "cn-north-1b"), Some("cn-north-1")),
            ("", (zone, "rack-1"), None),
            ("", (region, "x.example/eu-west-1"), None),
            ("eks-hybrid:///eu-west-1/c/n", (zone, "on-prem-1"), None),
        ] {
            let mut topology = Topology::default();
            let labels = [(label.to_owned(), value.to_owned())].into();
            topology.add_node(Some(provider_id), &labels);
            assert_eq!(topology.region().ok().as_deref(), expected, "{value}");
        }
    }
}
