//! Whose Machines are on which host, over all the clusters that we see.

use super::{
    guests::{host_by, row_of},
    known_machines::known_machines,
    links::MachineLinks,
    other_pves::clusters_elsewhere,
};
use crate::model::{
    base::ids::{HostName, ObjectKey},
    observed::{infrastructure::ProxmoxMachine, objects::Machine, pve::GuestRow, world::World},
};

/// A Machine that has been given a host.
#[derive(Clone, Copy)]
pub struct Resident<'a> {
    pub machine: &'a Machine,
    pub proxmox_machine: &'a ProxmoxMachine,
    pub host: &'a HostName,
    /// Its VM in the cluster's list.
    pub row: Option<&'a GuestRow>,
}

/// `ours` are this cluster's Machines, which come first.
pub fn residents<'a>(world: &'a World, ours: &'a [MachineLinks]) -> impl Iterator<Item = Resident<'a>> {
    let elsewhere = clusters_elsewhere(world);
    known_machines(world, ours)
        .filter(move |known| !elsewhere.contains(&known.machine.cluster))
        .filter_map(|known| {
            let row = row_of(known.proxmox_machine, &world.pve);
            Some(Resident {
                machine: known.machine,
                proxmox_machine: known.proxmox_machine,
                host: host_by(row, known.proxmox_machine)?,
                row,
            })
        })
}

/// The clusters that have their VMs on our PVE.
pub fn clusters_here(world: &World) -> impl Iterator<Item = &ObjectKey> {
    let elsewhere = clusters_elsewhere(world);
    let all = world.inventory.clusters.keys();
    all.filter(move |key| world.inventory.proxmox_cluster(key).is_some() && !elsewhere.contains(key))
}

/// A provider knows only its own cluster's settings and Nodes. Of the others it sees just what they take of the hosts.
pub fn is_answered_for(world: &World, cluster: &ObjectKey) -> bool {
    world.policy.every_cluster || *cluster == world.policy.cluster
}

pub fn clusters_answered_for(world: &World) -> impl Iterator<Item = &ObjectKey> {
    clusters_here(world).filter(|cluster| is_answered_for(world, cluster))
}
