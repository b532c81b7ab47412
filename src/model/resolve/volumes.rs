//! Which volumes live on a Node's own disks, and so die with its VM.
//!
//! Only a volume's node affinity says where it is, and each driver has its own key for that. So no list of keys decides.
//! A volume lives on a Node if its affinity picks that Node by a label which no other Node shares.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use super::links::MachineLinks;
use crate::model::{
    base::{
        ids::ObjectKey,
        selector::{Requirement, Selector},
    },
    observed::{node::Node, volumes::Volume, world::World},
};

/// The volumes that hold data, and that not every Node can reach.
pub struct Volumes<'a> {
    by_claim: HashMap<&'a ObjectKey, &'a Volume>,
    by_node: HashMap<&'a str, Vec<&'a Arc<Volume>>>,
    /// By each value that their affinities ask for.
    by_value: HashMap<&'a str, Vec<&'a Arc<Volume>>>,
}

impl<'a> Volumes<'a> {
    /// It takes one pass over the Nodes for each key in use, and none if there are no such volumes.
    pub fn new(world: &'a World) -> Self {
        let inventory = &world.inventory;
        let mut volumes = Self {
            by_claim: HashMap::new(),
            by_node: HashMap::new(),
            by_value: HashMap::new(),
        };
        let mut nodes_by_key: HashMap<&str, NodesByValue<'a>> = HashMap::new();
        for volume in inventory.volumes.values().filter(|volume| !volume.affinity.is_empty()) {
            let Some(claim) = &volume.claim else { continue };
            if !volume.is_retained {
                if inventory
                    .volume_claims
                    .get(claim)
                    .is_some_and(|claim| claim.is_ephemeral)
                {
                    continue;
                }
                volumes.by_claim.insert(claim, volume);
            }
            for (term, requirement, value) in wanted_labels(volume)
                .filter(|(_, requirement, value)| may_name_a_node(volume, requirement, value, world))
            {
                let key = requirement.key.as_str();
                let nodes = nodes_by_key.entry(key).or_insert_with(|| nodes_by_value(key, world));
                let labelled = nodes.get(value).map_or(&[][..], Vec::as_slice);
                // A path is on the Node that wrote it. If several have the label, that may be any of them.
                if labelled.len() == 1 || volume.is_a_path {
                    for node in labelled.iter().filter(|node| term.matches_by(|key| node.label(key))) {
                        volumes.by_node.entry(node.meta.name()).or_default().push(volume);
                    }
                }
                volumes.by_value.entry(value).or_default().push(volume);
            }
        }
        volumes
    }

    /// A Node that was deleted has taken its labels with it. Its VM still has the data, which is then known by its name.
    pub fn living_on(&self, links: &MachineLinks) -> &[&'a Arc<Volume>] {
        let found = match (&links.node, &links.machine.node_ref) {
            (Some(node), _) => self.by_node.get(node.meta.name()),
            (None, Some(name)) => self.by_value.get(&**name),
            (None, None) => None,
        };
        found.map_or(&[], Vec::as_slice)
    }

    pub fn of_claim(&self, claim: &ObjectKey) -> Option<&'a Volume> {
        self.by_claim.get(claim).copied()
    }
}

type NodesByValue<'a> = HashMap<&'a str, Vec<&'a Node>>;

fn nodes_by_value<'a>(key: &str, world: &'a World) -> NodesByValue<'a> {
    let mut by_value = NodesByValue::new();
    for node in world.inventory.nodes.values() {
        if let Some(value) = node.label(key) {
            by_value.entry(value).or_default().push(node);
        }
    }
    by_value
}

fn wanted_labels(volume: &Volume) -> impl Iterator<Item = (&Selector, &Requirement, &str)> {
    volume.affinity.iter().flat_map(|term| {
        term.0.iter().flat_map(move |requirement| {
            requirement
                .wanted()
                .iter()
                .map(move |value| (term, requirement, value.as_str()))
        })
    })
}

/// A zone that has only one Node just now is still no Node. A driver that asks for one keeps its data outside the VM.
fn may_name_a_node(volume: &Volume, requirement: &Requirement, value: &str, world: &World) -> bool {
    match topic(&requirement.key) {
        "os" | "arch" => false,
        "hostname" => true,
        "zone" | "region" => volume.is_a_path,
        _ => volume.is_a_path || world.pve.cluster_host(&value.into()).is_none(),
    }
}

/// What a label is about: `zone` for `topology.kubernetes.io/zone`.
pub fn topic(key: &str) -> &str {
    key.rsplit('/').next().unwrap_or(key)
}
