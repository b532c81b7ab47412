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
        objects::Machine,
        pool::POOL_LABEL,
        world::World,
    },
};

/// The Proxmox cloud controller manager gives a Node one of these for each HA group of its host.
const HA_GROUP_LABELS: &str = "group.topology.proxmox.sinextra.dev/";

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
    let surveyed = world.notes.surveys.get(&links.machine.meta.uid);
    let (Some(Ok(pods)), Some(node)) = (surveyed.map(|surveyed| &surveyed.result), &links.node) else {
        return Vec::new();
    };
    let new_node = NewNode {
        replacing: node,
        kin: kin(&links.machine),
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
            let hosts = BTreeSet::from_iter(world.pve.host_names().filter(suits).cloned());
            if hosts.len() < world.pve.host_names().count() {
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

/// The pool or the MachineDeployment whose templates it was made from.
fn kin(machine: &Machine) -> Option<&str> {
    let pool = machine.labels.get(POOL_LABEL).map(String::as_str);
    pool.or(machine.deployment_label.as_deref())
}

/// It has the labels that all its kin have, and those that follow its host.
struct NewNode<'a> {
    replacing: &'a Node,
    kin: Option<&'a str>,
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
        let is_met_by = |node: &Node| requirement.allows(node.label(key));
        let is_met_elsewhere = || {
            let mut nodes = self.world.inventory.nodes.values();
            nodes.any(|node| node.meta.key != self.replacing.meta.key && is_met_by(node))
        };
        let is_a_zone = topic(key) == "zone" && requirement.values.is_some();
        if key == HOSTNAME || key == NAME_FIELD {
            // A new Node is on no list of names. But the pod can do without it if another Node is.
            requirement.wanted().is_empty() || is_met_elsewhere()
        } else if requirement.values.iter().flatten().any(is_a_host) {
            requirement.allows(Some(host))
        } else if is_a_zone || key.starts_with(HA_GROUP_LABELS) {
            // A zone can be a rack or an HA group. The Nodes that a host has tell which it is in. With none, it is in
            // the one that all the others are in.
            let mut there = self.nodes_of(|links| links.host(&self.world.pve) == Some(host));
            there
                .next()
                .map_or_else(|| self.nodes_of(|_| true).all(is_met_by), is_met_by)
        } else {
            // A label that some of its kin lack was set by hand, and will not be on a new Node.
            let mut of_its_kin = self.nodes_of(|links| kin(&links.machine) == self.kin);
            of_its_kin.all(is_met_by) || !is_met_by(self.replacing) || is_met_elsewhere()
        }
    }

    /// Only those that have all their labels by now. One that a prediction has made up has no kubelet's report.
    fn nodes_of(&self, is_wanted: impl Fn(&MachineLinks) -> bool) -> impl Iterator<Item = &Node> {
        let wanted = self.machines.iter().filter(move |links| is_wanted(links));
        let nodes = wanted.filter_map(|links| links.node.as_deref());
        nodes.filter(|node| !node.awaits_capi && !node.awaits_ccm && !node.capacity.is_empty())
    }
}
