//! The world with one worker more, or one less.

use std::sync::Arc;

use jiff::Timestamp;

use super::{clusters::node_of, with_deployment};
use crate::model::{
    base::{
        ids::{GroupId, HostName},
        limit_name::LimitName,
    },
    capacity::budget::CandidateHost,
    groups::{
        group::{NodeGroup, placement},
        member::Member,
    },
    observed::{
        infrastructure::ProxmoxMachine,
        inventory::{Inventory, Kind, Object},
        objects::{IpAddressClaim, IpPoolRef, Machine, ObjectMeta},
        pve::{Guest, GuestRow, LOWEST_VMID, Store},
        world::World,
    },
    resolve::{guests::host_of, placement::Placement, rollout::is_current},
    snapshot::Snapshot,
};

/// The Machine has gone with its replica, and its VM has given everything back.
pub fn without_machine(world: &World, group: &NodeGroup, member: &Member) -> World {
    let mut after = with_deployment(world, &group.deployment, |deployment| {
        deployment.replicas = deployment.replicas.saturating_sub(1);
    });
    after
        .inventory
        .retain(Kind::Machine, |meta| meta.uid != member.machine.meta.uid);
    let Some(machine) = member.proxmox_machine.as_deref() else {
        return after;
    };
    after
        .inventory
        .retain(Kind::ProxmoxMachine, |meta| meta.uid != machine.meta.uid);
    free_addresses(&mut after, machine);
    if let Some(host) = host_of(machine, &world.pve) {
        free_memory(&mut after, machine, host);
        let placement = Placement::resolve(&machine.spec, None, &world.pve);
        for (store, size) in placement.disks(host, &world.pve) {
            edit_store(&mut after, host, store, |store| store.available += size);
        }
    }
    after
}

fn free_addresses(world: &mut World, machine: &ProxmoxMachine) {
    let inventory = &mut world.inventory;
    let claims = inventory
        .ip_address_claims
        .extract_if(.., |_, claim| claim.meta.is_owned_by(&machine.meta));
    for pool in Vec::from_iter(claims.filter_map(|(_, claim)| claim.bound_to.clone())) {
        count_free_addresses(inventory, &pool, 1);
    }
}

fn free_memory(world: &mut World, machine: &ProxmoxMachine, host: &HostName) {
    let Some(vmid) = machine.vmid else { return };
    if let Some(resources) = world.pve.resources.get_mut() {
        resources.guests.remove(&vmid);
    }
    if let Some(usage) = world.pve.host_mut(host).usage.get_mut()
        && let Some(guest) = usage.guests.remove(&vmid)
        && guest.running
    {
        usage.used = usage.used - guest.resident.unwrap_or(guest.memory);
    }
}

fn count_free_addresses(inventory: &mut Inventory, pool: &IpPoolRef, change: i64) {
    let pool = match pool {
        IpPoolRef::InCluster(key) => inventory.ip_pools.get_mut(key),
        IpPoolRef::Global(key) => inventory.global_ip_pools.get_mut(key),
    };
    if let Some(counts) = pool.and_then(|pool| Arc::make_mut(pool).addresses.as_mut()) {
        counts.free = counts.free.saturating_add(change);
    }
}

/// In every list that has it. A shared store is in every host's.
fn edit_store(world: &mut World, host: &HostName, name: &str, edit: impl Fn(&mut Store)) {
    let edit_list = |on: &HostName, stores: &mut [Store]| {
        let is_it = |store: &&mut Store| store.name == name && (store.shared || on == host);
        stores.iter_mut().filter(is_it).for_each(&edit);
    };
    for (on, readings) in &mut world.pve.hosts {
        if let Some(storage) = readings.storage.get_mut() {
            edit_list(on, &mut storage.stores);
        }
    }
    for (on, member) in world
        .pve
        .resources
        .get_mut()
        .into_iter()
        .flat_map(|resources| &mut resources.hosts)
    {
        edit_list(on, &mut member.stores);
    }
}

/// Adds a replica whose Machine has joined, on the host that the provider would pick. Its VM uses all its memory.
///
/// `group` is of `snapshot`, which may be of an earlier state of `world`. Returns the host, or `None` if nothing is
/// known of such a VM.
pub fn add_worker(world: &mut World, snapshot: &Snapshot, group: &NodeGroup) -> Option<HostName> {
    let deployment = &group.deployment;
    let placement = placement(deployment, &snapshot.world).ok()?;
    let host = placement.hosts.get(group.demand.next_host()?)?;
    let vmid = free_vmid(world, snapshot, &placement)?;
    let name = format!("{}-planned-{vmid}", group.name());
    let meta = ObjectMeta {
        key: deployment.meta.key.sibling(&name),
        uid: format!("{}/{name}", deployment.meta.uid).as_str().into(),
        created: world.management_now(),
        ..ObjectMeta::default()
    };

    add_guest(world, host, vmid, &name, &placement)?;
    for (store, size) in placement.disks(host, &snapshot.world.pve) {
        edit_store(world, host, store, |store| store.available = store.available - size);
    }
    for (number, pool) in placement.pools.iter().enumerate() {
        count_free_addresses(&mut world.inventory, pool, -1);
        let key = meta.key.sibling(&format!("{name}-{number}"));
        let meta = ObjectMeta {
            key,
            owner: Some(meta.uid.clone()),
            ..ObjectMeta::default()
        };
        world.put(Object::IpAddressClaim(Arc::new(IpAddressClaim {
            meta,
            bound_to: Some(pool.clone()),
        })));
    }

    let proxmox_machine = ProxmoxMachine {
        meta: meta.clone(),
        spec: Arc::new(placement.spec.clone()),
        vmid: Some(vmid),
        host: Some(host.clone()),
        provisioned: true,
        // So that every reading counts as including it.
        provisioned_seen: Some(Timestamp::MIN),
        ..ProxmoxMachine::default()
    };
    world
        .inventory
        .proxmox_machines
        .insert(meta.key.clone(), Arc::new(proxmox_machine));

    let set = group.sets.iter().find(|set| is_current(set, deployment, world));
    if set.is_some()
        && let Some(deployment) = world.inventory.machine_deployments.get_mut(&deployment.meta.key)
    {
        Arc::make_mut(deployment).replicas = deployment.replicas.saturating_add(1);
    }
    let machine = Machine {
        proxmox_machine: Some(meta.key.clone()),
        meta: ObjectMeta {
            owner: set.map(|set| set.meta.uid.clone()),
            ..meta
        },
        cluster: deployment.cluster.clone(),
        node_ref: Some(name.into()),
        ..Machine::default()
    };
    world.put(Object::Node(Arc::new(node_of(&machine)?)));
    world.put(Object::Machine(Arc::new(machine)));
    Some(host.clone())
}

/// Takes a worker that `to` has got on `host` out of every group's room. That is far cheaper than a new snapshot, and
/// leaves the limits' words as they were.
pub fn spend(snapshot: &mut Snapshot, to: &GroupId, host: &HostName, taken: &CandidateHost) {
    let is_our_worker = snapshot.group(to).is_some();
    for group in &mut snapshot.groups {
        let touched = group.demand.spend(taken);
        for (name, candidate) in group.hosts.iter().zip(&mut group.demand.hosts) {
            candidate.workers += u32::from(is_our_worker && name == host);
        }
        for limit in &mut group.limits {
            if touched.contains(&limit.name) {
                limit.nodes = limit.nodes.min(Some(group.demand.fits(limit.name)));
            } else if limit.name == LimitName::MaxSize && group.id == *to {
                limit.nodes = limit.nodes.map(|nodes| nodes.saturating_sub(1));
            }
        }
        group.peers = group.peers.saturating_add(u32::from(group.id == *to));
    }
}

/// Undoes every [`spend`] on a copy of `original`.
pub fn refund(copy: &mut Snapshot, original: &Snapshot) {
    for (group, original) in copy.groups.iter_mut().zip(&original.groups) {
        group.demand.refund(&original.demand);
        for (limit, original) in group.limits.iter_mut().zip(&original.limits) {
            limit.nodes = original.nodes;
        }
        group.peers = original.peers;
    }
}

fn free_vmid(world: &World, snapshot: &Snapshot, placement: &Placement<'_>) -> Option<u32> {
    let listed = &world.pve.resources.get()?.guests;
    let is_free = |vmid: &u32| !listed.contains_key(vmid) && snapshot.ledger.vmids_taken.binary_search(vmid).is_err();
    let range = placement.vmid_range.clone().unwrap_or(LOWEST_VMID..=u32::MAX);
    // The id after the highest is nearly always free, which spares a search through all those below it.
    let highest = listed.range(..=range.end()).next_back().map_or(0, |(vmid, _)| *vmid);
    (highest.max(*range.start())..=*range.end()).chain(range).find(is_free)
}

fn add_guest(world: &mut World, host: &HostName, vmid: u32, name: &str, placement: &Placement<'_>) -> Option<()> {
    let memory = placement.memory?;
    let guest = Guest {
        name: name.to_owned(),
        running: true,
        memory,
        resident: Some(memory),
        vcpus: placement.vcpus?,
        ..Guest::default()
    };
    let usage = world.pve.host_mut(host).usage.get_mut()?;
    usage.guests.insert(vmid, guest);
    usage.used += memory;
    let row = GuestRow {
        host: host.clone(),
        name: Some(name.to_owned()),
        memory: Some(memory),
        ..GuestRow::default()
    };
    world.pve.resources.get_mut()?.guests.insert(vmid, row);
    Some(())
}
