//! A cluster's Nodes that have no Machine, such as those that were there before it was attached, and their VMs.
//!
//! We never change one, and never remove one. But whoever reboots a host needs to know what such a guest is.

use std::sync::Arc;

use foldhash::HashSet;

use crate::model::{
    base::{
        ids::{HostName, ObjectKey},
        units::Bytes,
    },
    observed::{
        node::Node,
        pve::{GuestRow, VmLocation},
        world::World,
    },
    plan::what_if,
    resolve::{
        links::{link_machines, same_uuid, vmid_in},
        residents::clusters_answered_for,
    },
};

#[derive(Clone, Debug)]
pub struct OwnNode {
    pub cluster: ObjectKey,
    pub node: Arc<Node>,
    /// `None` for a Node that is no guest of this PVE, or is not known to be.
    pub vm: Option<VmLocation>,
}

impl OwnNode {
    pub fn is_on(&self, host: &HostName) -> bool {
        self.vm.as_ref().is_some_and(|vm| vm.host == *host)
    }

    pub fn has_role(&self, role: &str) -> bool {
        self.node
            .labels
            .contains_key(&format!("node-role.kubernetes.io/{role}"))
    }
}

/// Of every cluster that is answered for.
pub fn of_all(world: &World) -> Vec<OwnNode> {
    let mut found = Vec::new();
    for cluster in clusters_answered_for(world) {
        let world = what_if::as_cluster(world, cluster);
        let links = link_machines(&world.inventory, cluster);
        let of_machines = HashSet::from_iter(links.iter().filter_map(|links| Some(links.node.as_ref()?.meta.name())));
        let guests = Vec::from_iter(guests_of_no_machine(&world));
        let nodes = world.inventory.nodes.values();
        found.extend(
            nodes
                .filter(|node| !of_machines.contains(node.meta.name()))
                .map(|node| OwnNode {
                    cluster: cluster.clone(),
                    node: node.clone(),
                    vm: vm_of(node, &guests, &world),
                }),
        );
    }
    found
}

/// The guests whose SMBIOS UUID could place a Node that its name has not. Only their own configuration tells it.
pub fn worth_reading(world: &World) -> Vec<VmLocation> {
    let unplaced = of_all(world).into_iter().filter(|own| own.vm.is_none());
    let sizes = Vec::from_iter(unplaced.filter_map(|own| Bytes::from_quantity(own.node.capacity.get("memory")?)));
    // A guest's kernel keeps some of its memory, and never half.
    let could_be_one = |row: &GuestRow| {
        let fits = |seen: &Bytes| row.memory.is_some_and(|memory| (*seen..=*seen * 2).contains(&memory));
        sizes.iter().any(fits) && !world.pve.is_lost(&row.host)
    };
    let guests = guests_of_no_machine(world).filter(|(_, row)| could_be_one(row));
    guests.map(location).collect()
}

/// A UUID that has been read decides. Without one, the providerID or the name must point to just one guest.
fn vm_of(node: &Node, guests: &[(u32, &GuestRow)], world: &World) -> Option<VmLocation> {
    let uuids_agree = |vmid: u32| {
        let uuid = world.pve.vms.get(&vmid)?.get()?.uuid.as_deref();
        Some(same_uuid(uuid?, node.system_uuid.as_deref()?))
    };
    let named_vmid = node.provider_id.as_deref().and_then(vmid_in);
    let is_it = |(vmid, row): &(u32, &GuestRow)| {
        let by_name = || {
            row.name
                .as_deref()
                .is_some_and(|name| short(name).eq_ignore_ascii_case(short(node.meta.name())))
        };
        uuids_agree(*vmid).unwrap_or_else(|| named_vmid.map_or_else(by_name, |named| named == *vmid))
    };
    let mut matches = guests.iter().copied().filter(is_it);
    let only = matches.next()?;
    matches.next().is_none().then(|| location(only))
}

/// Without its domain.
fn short(name: &str) -> &str {
    name.split_once('.').map_or(name, |(host, _)| host)
}

fn guests_of_no_machine(world: &World) -> impl Iterator<Item = (u32, &GuestRow)> {
    let machines = world.inventory.proxmox_machines.values();
    let mut others = HashSet::from_iter(machines.filter_map(|machine| machine.vmid));
    let resources = world.pve.resources.get();
    others.extend(resources.into_iter().flat_map(|resources| &resources.templates));
    let guests = resources.into_iter().flat_map(|resources| &resources.guests);
    guests
        .map(|(vmid, row)| (*vmid, row))
        .filter(move |(vmid, _)| !others.contains(vmid))
}

fn location((vmid, row): (u32, &GuestRow)) -> VmLocation {
    VmLocation {
        host: row.host.clone(),
        vmid,
    }
}
