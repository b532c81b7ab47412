//! The labels that follow a Node's host: its zone, its region and its HA groups.
//!
//! The Proxmox cloud controller manager sets them. A zone is the host's name, unless that manager is told to use the
//! host's first HA group. Other managers have zones of their own.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{
    base::{ids::HostName, labels::Labels},
    observed::{node::Node, pve::PveReadings, world::World},
};

pub const ZONES: [&str; 3] = [
    "topology.kubernetes.io/zone",
    "topology.proxmox.sinextra.dev/zone",
    "failure-domain.beta.kubernetes.io/zone",
];
pub const REGIONS: [&str; 3] = [
    "topology.kubernetes.io/region",
    "topology.proxmox.sinextra.dev/region",
    "failure-domain.beta.kubernetes.io/region",
];
const HA_GROUP_PREFIX: &str = "group.topology.proxmox.sinextra.dev/";

/// What a zone label holds in this cluster.
#[derive(Clone, Copy, PartialEq)]
enum Zoning {
    Host,
    FirstHaGroup,
    Other,
}

/// As the cluster's Nodes show it.
#[derive(Default)]
pub struct Topology {
    regions: Labels,
    zonings: BTreeMap<&'static str, Zoning>,
    pub has_ha_groups: bool,
    /// What all the Nodes on a host agree on.
    by_host: BTreeMap<HostName, Labels>,
}

pub fn depends_on_host(key: &str) -> bool {
    ZONES.contains(&key) || key.starts_with(HA_GROUP_PREFIX)
}

impl Topology {
    /// `host` is where the Node was made, unless it may have been migrated since it got its labels.
    pub fn learn(&mut self, node: &Node, host: Option<&HostName>, pve: &PveReadings) {
        let labels = &node.labels;
        let regions = Vec::from_iter(REGIONS.iter().filter_map(|key| labels.get_key_value(*key)));
        self.regions.extend(
            regions
                .iter()
                .map(|(key, value)| (String::clone(key), String::clone(value))),
        );

        let first_ha_group = labels.keys().find_map(|key| key.strip_prefix(HA_GROUP_PREFIX));
        self.has_ha_groups |= first_ha_group.is_some();
        // A manager sets the region too. A zone alone is the doing of one group's kubelet, or of a person.
        let is_from_a_manager = !regions.is_empty();
        for (key, zone) in ZONES.into_iter().filter_map(|key| Some((key, labels.get(key)?))) {
            if first_ha_group == Some(zone) {
                self.zonings.insert(key, Zoning::FirstHaGroup);
            } else if pve.cluster_host(&zone.as_str().into()).is_some() {
                self.zonings.insert(key, Zoning::Host);
            } else if is_from_a_manager {
                self.zonings.entry(key).or_insert(Zoning::Other);
            }
        }

        if let Some(host) = host.filter(|_| is_from_a_manager) {
            let common = self
                .by_host
                .entry(host.clone())
                .or_insert_with(|| Labels::clone(labels));
            common.retain(|key, value| depends_on_host(key) && labels.get(key) == Some(value));
        }
    }

    /// Those that a new Node gets on whichever of these hosts it is made.
    pub fn labels(&self, hosts: &[HostName], world: &World) -> Labels {
        let mut labels = self.regions.clone();
        if let Some(region) = &world.policy.region {
            labels.extend(REGIONS[..2].iter().map(|key| ((*key).to_owned(), region.clone())));
        }
        labels.extend(common_to(hosts, |host| self.of_host(host, world)));
        labels
    }

    fn of_host(&self, host: &HostName, World { pve, policy, .. }: &World) -> Labels {
        let mut labels = self.by_host.get(host).cloned().unwrap_or_default();

        // PVE is the better guide: a Node keeps the labels that it joined with.
        let no_groups = BTreeSet::new();
        let ha_groups = pve.ha_groups.get().filter(|_| self.has_ha_groups);
        let ha_groups = ha_groups.map(|by_host| by_host.get(host).unwrap_or(&no_groups));
        if let Some(groups) = ha_groups {
            labels.retain(|key, _| !key.starts_with(HA_GROUP_PREFIX));
            labels.extend(
                groups
                    .iter()
                    .map(|group| (format!("{HA_GROUP_PREFIX}{group}"), String::new())),
            );
        }

        for key in ZONES {
            // `--region` says that the manager runs, and until a Node shows more, its default is the best guess.
            let by_default = (policy.region.is_some() && ZONES[..2].contains(&key)).then_some(Zoning::Host);
            let zone = match (self.zonings.get(key).copied().or(by_default), ha_groups) {
                (Some(Zoning::Host), _) => Some(host.to_string()),
                (Some(Zoning::FirstHaGroup), Some(groups)) => groups.first().cloned(),
                _ => continue,
            };
            labels.remove(key);
            labels.extend(zone.map(|zone| (key.to_owned(), zone)));
        }
        labels
    }
}

pub fn common_to(hosts: &[HostName], labels_of: impl Fn(&HostName) -> Labels) -> Labels {
    let keep_common = |mut common: Labels, other: Labels| {
        common.retain(|key, value| other.get(key) == Some(value));
        common
    };
    hosts.iter().map(labels_of).reduce(keep_common).unwrap_or_default()
}
