//! The Machines of every cluster that we see, each with its ProxmoxMachine.

use super::links::MachineLinks;
use crate::model::observed::{infrastructure::ProxmoxMachine, objects::Machine, world::World};

pub struct KnownMachine<'a> {
    pub machine: &'a Machine,
    pub proxmox_machine: &'a ProxmoxMachine,
    pub has_node: bool,
}

/// `ours` are this cluster's Machines. One whose ProxmoxMachine we have not seen is left out.
pub fn known_machines<'a>(world: &'a World, ours: &'a [MachineLinks]) -> impl Iterator<Item = KnownMachine<'a>> {
    let ours = ours.iter().filter_map(|links| {
        Some(KnownMachine {
            machine: &links.machine,
            proxmox_machine: links.proxmox_machine.as_deref()?,
            has_node: links.node.is_some(),
        })
    });
    let all = world.inventory.machines.values();
    let neighbours = all
        .filter(|machine| machine.cluster != world.policy.cluster)
        .filter_map(|machine| {
            Some(KnownMachine {
                machine,
                proxmox_machine: world
                    .inventory
                    .proxmox_machines
                    .get(machine.proxmox_machine.as_ref()?)?,
                // We cannot see another cluster's Nodes, so we take Cluster API's word.
                has_node: machine.node_ref.is_some(),
            })
        });
    ours.chain(neighbours)
}
