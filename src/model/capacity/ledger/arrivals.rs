//! Who may still take something from the hosts: every Machine, every replica that has no Machine yet, and every claim.

use std::{cell::LazyCell, ptr, slice};

use foldhash::{HashMap, HashMapExt};
use jiff::Timestamp;

use crate::model::{
    base::{
        ids::{HostName, ObjectKey, Uid},
        units::count,
    },
    observed::{
        infrastructure::{ProxmoxMachine, ProxmoxMachineSpec},
        inventory::Inventory,
        objects::{IpPoolRef, MachineDeployment, MachineSet, ObjectMeta},
        pve::Guest,
        replacements::Stage,
        world::World,
    },
    resolve::{
        guests::{ListedGuest, locate},
        known_machines::{KnownMachine, known_machines},
        links::MachineLinks,
        owners::Owners,
        placement::Placement,
        rollout::{current_set, is_current, why_blocked},
    },
};

/// One Machine, all the replicas of one MachineDeployment that have none yet, or the VMs of one claim.
pub struct Arrival<'a> {
    pub cluster: &'a ObjectKey,
    /// Its MachineDeployment. It is looked up only while it has no host.
    pub group: Option<&'a ObjectKey>,
    pub placement: &'a Placement<'a>,
    pub count: u32,
    pub proxmox_machine: Option<&'a ProxmoxMachine>,
    /// Its VM, if PVE lists it.
    pub listed: Option<ListedGuest<'a>>,
    /// The pool of each address that it has been given. A finished Machine wants no more, so its own are not looked up.
    pub addresses: &'a [&'a IpPoolRef],
    pub has_node: bool,
    /// It has failed or is being deleted, so it will take nothing more than it has.
    pub has_ended: bool,
    pub is_our_worker: bool,
    pub is_control_plane: bool,
}

impl Arrival<'_> {
    /// The hosts to charge. Until the provider has picked one, that is every host that it might pick.
    pub fn hosts(&self) -> &[HostName] {
        // A worker that has migrated counts where it runs. An unfinished clone says nothing about that, since PVE
        // lists it on its template's host.
        if let Some(listed) = self.listed.filter(|listed| !listed.guest.being_made) {
            return slice::from_ref(listed.host);
        }
        match self.proxmox_machine.and_then(|machine| machine.host.as_ref()) {
            Some(host) => slice::from_ref(host),
            None => &self.placement.hosts,
        }
    }

    /// Its VM, if that host lists it.
    pub fn guest_on(&self, host: &HostName) -> Option<&Guest> {
        self.listed
            .filter(|listed| listed.host == host)
            .map(|listed| listed.guest)
    }

    /// By Kubernetes' word, the provider is still making it.
    pub fn is_unfinished(&self) -> bool {
        !self.has_ended && !self.proxmox_machine.is_some_and(|machine| machine.provisioned)
    }

    pub fn vmid(&self) -> Option<u32> {
        self.proxmox_machine?.vmid
    }

    pub fn was_finished_at(&self, reading: Option<Timestamp>) -> bool {
        self.proxmox_machine
            .is_some_and(|machine| machine.was_finished_at(reading))
    }
}

pub fn for_each(world: &World, owners: &Owners<'_>, ours: &[MachineLinks], mut visit: impl FnMut(&Arrival<'_>)) {
    let World {
        inventory, pve, policy, ..
    } = world;
    // A Machine whose ProxmoxMachine has yet to reach our cache is charged as one of its MachineDeployment's replicas.
    let machines = Vec::from_iter(known_machines(world, ours));

    let addresses = LazyCell::new(|| addresses_by_owner(inventory));
    // Thousands of Machines share a few specs, and resolving one can mean searching PVE's templates. Equal specs are
    // one copy, so its address tells them apart, and is cheaper to hash.
    let mut placements: HashMap<(&ObjectKey, *const ProxmoxMachineSpec), Placement<'_>> = HashMap::new();
    for &KnownMachine {
        machine,
        proxmox_machine,
        has_node,
    } in &machines
    {
        let spec = &*proxmox_machine.spec;
        let placement = placements
            .entry((&machine.cluster, ptr::from_ref(spec)))
            .or_insert_with(|| Placement::resolve(spec, inventory.proxmox_cluster(&machine.cluster), pve));
        let own_addresses = (!proxmox_machine.provisioned).then(|| addresses.get(&proxmox_machine.meta.uid));
        let group = proxmox_machine.host.is_none().then(|| owners.deployment_of(machine));
        visit(&Arrival {
            cluster: &machine.cluster,
            group: group.flatten().map(|deployment| &deployment.meta.key),
            placement,
            count: 1,
            proxmox_machine: Some(proxmox_machine),
            listed: locate(proxmox_machine, placement, pve),
            addresses: own_addresses.flatten().map_or(&[], Vec::as_slice),
            has_node,
            has_ended: machine.meta.deleting || proxmox_machine.failure.is_some(),
            is_our_worker: machine.cluster == policy.cluster && !machine.control_plane,
            is_control_plane: machine.control_plane,
        });
    }

    let filled = filled_replicas(&machines, owners);
    for deployment in inventory.machine_deployments.values() {
        let empty = machines_to_come(deployment, &filled, owners, world);
        if empty > 0
            && let Some(template) = inventory.proxmox_machine_template(deployment)
        {
            let cluster = inventory.proxmox_cluster(&deployment.cluster);
            visit(&Arrival {
                cluster: &deployment.cluster,
                group: Some(&deployment.meta.key),
                placement: &Placement::resolve(&template.spec, cluster, pve).with_hints(&deployment.scheduler_hints),
                count: empty,
                proxmox_machine: None,
                listed: None,
                addresses: &[],
                has_node: false,
                has_ended: false,
                is_our_worker: deployment.cluster == policy.cluster,
                is_control_plane: false,
            });
        }
    }

    for claim in world.open_claims() {
        let cluster = claim.key_of(&claim.cluster);
        visit(&Arrival {
            cluster: &cluster,
            group: Some(&claim.key_of(&claim.group)),
            placement: &Placement::resolve(&claim.spec(), None, pve),
            count: claim.count,
            proxmox_machine: None,
            listed: None,
            addresses: &[],
            has_node: false,
            has_ended: false,
            is_our_worker: cluster == policy.cluster,
            is_control_plane: false,
        });
    }
}

fn addresses_by_owner(inventory: &Inventory) -> HashMap<&Uid, Vec<&IpPoolRef>> {
    let mut addresses: HashMap<&Uid, Vec<&IpPoolRef>> = HashMap::with_capacity(inventory.ip_address_claims.len());
    for claim in inventory.ip_address_claims.values() {
        if let (Some(owner), Some(pool)) = (&claim.meta.owner, &claim.bound_to) {
            addresses.entry(owner).or_default().push(pool);
        }
    }
    addresses
}

/// By MachineSet: the replicas that have a Machine. One that is leaving fills none. If `replicas` was not
/// lowered for it, Cluster API will make a replacement, and that needs room of its own.
fn filled_replicas<'a>(machines: &[KnownMachine<'a>], owners: &Owners<'_>) -> HashMap<&'a Uid, u32> {
    let mut filled = HashMap::new();
    for siblings in machines.chunk_by(|a, b| a.machine.meta.owner == b.machine.meta.owner) {
        let [KnownMachine { machine: first, .. }, ..] = siblings else {
            continue;
        };
        let (Some(deployment), Some(set)) = (owners.deployment_of(first), &first.meta.owner) else {
            continue;
        };
        let is_leaving = |meta: &ObjectMeta| meta.deleting || deployment.pending_removals.machines.contains(&meta.uid);
        *filled.entry(set).or_default() += count(siblings.iter().filter(|known| !is_leaving(&known.machine.meta)));
    }
    filled
}

/// How many more Machines Cluster API will make for a MachineDeployment as it stands.
fn machines_to_come(
    deployment: &MachineDeployment,
    filled: &HashMap<&Uid, u32>,
    owners: &Owners<'_>,
    world: &World,
) -> u32 {
    let cluster = world.inventory.clusters.get(&deployment.cluster);
    let is_paused = cluster.is_some_and(|cluster| cluster.pauses_its_objects)
        || current_set(deployment, owners, world).is_some_and(|set| set.paused);
    if deployment.meta.deleting || is_paused || why_blocked(deployment, owners, world).is_some() {
        return 0;
    }

    let sets = || owners.sets_of(deployment).iter().map(|set| &**set);
    let machines_of = |set: &MachineSet| filled.get(&set.meta.uid).copied().unwrap_or(0);
    // Nothing new reaches its MachineSets, but they still fill what they were given.
    if deployment.controller_paused {
        let lacking = sets().map(|set| set.replicas.saturating_sub(machines_of(set)));
        return lacking.fold(0, u32::saturating_add);
    }

    // A replacement that removes its old Machine first has set aside the room that this frees.
    let owed = count(deployment.replacements.in_stage(Stage::Owed));
    let replicas = world.replicas_of(deployment).saturating_add(owed);
    // Each Machine of a surge stands beside an old one. With one old Machine left, `maxSurge: 10` adds one.
    let outdated = sets().filter(|set| !is_current(set, deployment, world));
    let surge = deployment.surge().min(outdated.map(machines_of).sum());
    replicas
        .saturating_add(surge)
        .saturating_sub(sets().map(machines_of).sum())
}
