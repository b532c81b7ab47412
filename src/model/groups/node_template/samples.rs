//! What the cluster's live Nodes teach about every group.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::{REGIONS, ZONES, resources::Shape};
use crate::model::{
    base::ids::HostName,
    observed::{infrastructure::ProxmoxMachineSpec, node::Node, pve::PveReadings, world::World},
    resolve::{links::MachineLinks, placement::Placement},
};

#[derive(Default)]
pub struct Samples<'a> {
    by_shape: HashMap<Shape, &'a Node>,
    /// The topology labels that the CCM sets. Zones have no value here, as theirs is the host.
    pub(super) topology: BTreeMap<&'static str, Option<&'a str>>,
}

impl<'a> Samples<'a> {
    pub fn gather(world: &World, machines: &'a [MachineLinks]) -> Self {
        let mut samples = Self::default();
        // One Node for each machine spec is enough. Equal specs are one copy.
        let mut seen = foldhash::HashSet::<*const ProxmoxMachineSpec>::default();
        for links in machines {
            let (Some(machine), Some(node)) = (&links.proxmox_machine, &links.node) else {
                continue;
            };
            if !node.has_reported() || !seen.insert(Arc::as_ptr(&machine.spec)) {
                continue;
            }
            if !links.machine.control_plane {
                let shape = Shape::of(&Placement::resolve(&machine.spec, None, &world.pve));
                samples.by_shape.entry(shape).or_insert(node);
            }
            samples.learn_topology(node, &world.pve);
        }
        samples
    }

    /// A worker of any group on a VM of this shape.
    pub(super) fn of_shape(&self, shape: Shape) -> Option<&'a Node> {
        // Two VMs of unknown size need not be alike.
        shape.memory?;
        self.by_shape.get(&shape).copied()
    }

    fn learn_topology(&mut self, node: &'a Node, pve: &PveReadings) {
        for key in ZONES {
            let zone = node.labels.get(key).map(|zone| HostName::from(zone.as_str()));
            if zone.is_some_and(|zone| pve.cluster_host(&zone).is_some()) {
                self.topology.insert(key, None);
            }
        }
        for key in REGIONS {
            if let Some(region) = node.labels.get(key) {
                self.topology.insert(key, Some(region));
            }
        }
    }
}
