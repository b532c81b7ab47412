//! What the cluster's live Nodes teach about every group.

use std::{collections::HashMap, sync::Arc};

use foldhash::HashSet;

use super::{resources::Shape, topology::Topology};
use crate::model::{
    base::{ids::HostName, labels::Labels},
    observed::{
        infrastructure::{HostChoice, ProxmoxMachine, ProxmoxMachineSpec},
        node::Node,
        world::World,
    },
    resolve::{guests::host_of, links::MachineLinks, placement::Placement},
};

#[derive(Default)]
pub struct Samples<'a> {
    by_shape: HashMap<Shape, &'a Node>,
    pub topology: Topology,
}

impl<'a> Samples<'a> {
    pub fn gather(world: &World, machines: &'a [MachineLinks]) -> Self {
        let mut samples = Self::default();
        // Equal specs are one copy, and so are equal labels. One Node of each kind is enough.
        let mut specs = HashSet::<*const ProxmoxMachineSpec>::default();
        let mut placings = HashSet::<(*const Labels, Option<&HostName>)>::default();
        for links in machines {
            let (Some(machine), Some(node)) = (&links.proxmox_machine, &links.node) else {
                continue;
            };
            if !node.has_reported() {
                continue;
            }
            if !links.machine.control_plane && specs.insert(Arc::as_ptr(&machine.spec)) {
                let shape = Shape::of(&Placement::resolve(&machine.spec, None, &world.pve));
                samples.by_shape.entry(shape).or_insert(node);
            }
            if !node.awaits_ccm && placings.insert((Arc::as_ptr(&node.labels), machine.host.as_ref())) {
                samples.topology.learn(node, birthplace(machine, world), &world.pve);
            }
        }
        samples
    }

    /// A worker of any group on a VM of this shape.
    pub(super) fn of_shape(&self, shape: Shape) -> Option<&'a Node> {
        // Two VMs of unknown size need not be alike.
        shape.memory?;
        self.by_shape.get(&shape).copied()
    }
}

/// Its host, unless there is a sign that it was made on another.
fn birthplace<'a>(machine: &'a ProxmoxMachine, world: &'a World) -> Option<&'a HostName> {
    let host = host_of(machine, &world.pve).filter(|host| Some(*host) == machine.host.as_ref())?;
    let could_be_made_there = match &machine.spec.hosts {
        HostChoice::Target(target) => target == host,
        HostChoice::Allowed(hosts) => hosts.contains(host),
        HostChoice::Online { .. } | HostChoice::Inherited => true,
    };
    could_be_made_there.then_some(host)
}
