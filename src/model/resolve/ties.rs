//! The hosts on which a Node's pods could run again, by their volumes, node selectors and required affinities.

use std::collections::BTreeSet;

use super::{
    links::MachineLinks,
    volumes::{Volumes, topic},
};
use crate::model::{
    base::{
        ids::{HostName, ObjectKey},
        selector::{Requirement, Selector},
    },
    observed::{
        node::{HOSTNAME, NAME_FIELD, Node},
        world::World,
    },
};

/// Something that keeps a pod off some hosts.
#[derive(Clone, Debug, PartialEq)]
pub struct Tie {
    pub pod: ObjectKey,
    /// The claim of its volume, or `None` for its own selector or affinity.
    pub claim: Option<ObjectKey>,
    /// Where a new Node would do. With none, only the Node that it is on will.
    pub hosts: BTreeSet<HostName>,
}

/// None until its Node has been surveyed. `machines` are the whole cluster's.
pub fn of(links: &MachineLinks, machines: &[MachineLinks], volumes: &Volumes<'_>, world: &World) -> Vec<Tie> {
    let surveyed = world.surveys.get(&links.machine.meta.uid);
    let (Some(Ok(pods)), Some(node)) = (surveyed.map(|surveyed| &surveyed.result), &links.node) else {
        return Vec::new();
    };
    let new_node = NewNode {
        replacing: node,
        machines,
        world,
    };
    let mut ties = Vec::new();
    for pod in pods.iter() {
        let of_volume = |claim: &ObjectKey| {
            let volume = volumes.of_claim(claim)?;
            // One on the Node itself keeps the Node anyway, unless it has been given up.
            let is_local = volumes
                .living_on(links)
                .iter()
                .any(|local| local.meta.key == volume.meta.key);
            (!is_local).then(|| (Some(claim.clone()), &volume.affinity))
        };
        let of_pod = (!pod.affinity.is_empty()).then_some((None, &pod.affinity));
        for (claim, terms) in pod.claims.iter().filter_map(of_volume).chain(of_pod) {
            let suits = |host: &&HostName| terms.iter().any(|term| new_node.would_match(term, host));
            if !world.pve.host_names().all(|host| suits(&host)) {
                let hosts = world.pve.host_names().filter(suits).cloned().collect();
                ties.push(Tie {
                    pod: pod.key.clone(),
                    claim,
                    hosts,
                });
            }
        }
    }
    ties
}

/// It has the labels of the Node that it replaces, but for its name and those that follow the host.
struct NewNode<'a> {
    replacing: &'a Node,
    machines: &'a [MachineLinks],
    world: &'a World,
}

impl NewNode<'_> {
    fn would_match(&self, term: &Selector, host: &HostName) -> bool {
        term.0.iter().all(|requirement| self.would_meet(requirement, host))
    }

    fn would_meet(&self, requirement: &Requirement, host: &HostName) -> bool {
        let key = requirement.key.as_str();
        let is_a_host = |value: &String| self.world.pve.cluster_host(&value.as_str().into()).is_some();
        if key == HOSTNAME || key == NAME_FIELD {
            // A new Node is on no list of names. But the pod can do without it if another Node is.
            let mut others = self
                .world
                .inventory
                .nodes
                .values()
                .filter(|node| node.meta.key != self.replacing.meta.key);
            requirement.wanted().is_empty() || others.any(|node| requirement.allows(node.label(key)))
        } else if requirement.values.iter().flatten().any(is_a_host) {
            requirement.allows(Some(host))
        } else if topic(key) == "zone" && requirement.values.is_some() {
            // A zone can be a rack or an HA group. Only the Nodes that a host has already tell which it is in.
            let mut there = self
                .machines
                .iter()
                .filter(|links| links.host(&self.world.pve) == Some(host));
            let zone = there.find_map(|links| links.node.as_ref()?.label(key));
            requirement.allows(zone)
        } else {
            true
        }
    }
}
