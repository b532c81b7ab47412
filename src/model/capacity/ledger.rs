//! What the Machines that are on their way will still take.
//!
//! Between a rise in `replicas` and a running VM lie minutes, in which PVE shows the VM not at all, or smaller than it
//! will be. The ledger holds the difference, so that each Machine counts exactly once: first here, and then in PVE's
//! own figures.
//!
//! Kubernetes and PVE are read at different moments, and the PVE reading is usually the older. So a charge ends only
//! when the reading itself shows that it can. If it ended when Kubernetes called the VM finished, a reading from ten
//! seconds earlier would lack the VM too, and its room would be offered twice.

mod arrivals;
mod charges;
mod unplaced;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    sync::LazyLock,
};

use foldhash::{HashMap, HashSet};

use crate::model::{
    base::{
        ids::{HostName, ObjectKey, TemplateId},
        units::Bytes,
    },
    observed::{admission::AdmissionRule, inventory::Inventory, objects::IpPoolRef, pve::PciRequest, world::World},
    resolve::{links::MachineLinks, other_pves::clusters_elsewhere, owners::Owners},
};
use arrivals::Arrival;
use unplaced::Unplaced;

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    hosts: HashMap<HostName, HostCharges>,
    /// By shared store: disk space that no host's reading of it includes.
    pub shared_disks: BTreeMap<String, Bytes>,
    /// Addresses that Machines and replicas have yet to be given.
    pub addresses_wanted: BTreeMap<IpPoolRef, u32>,
    /// Addresses that claims hold. A pool's own status can trail this by seconds.
    pub addresses_bound: BTreeMap<IpPoolRef, u32>,
    pub vmids_wanted: Vec<VmidsWanted>,
    /// Every VMID that a guest has or a ProxmoxMachine was given, sorted.
    pub vmids_taken: Vec<u32>,
    /// What the Machines on their way are cloned from, whoever they belong to. We need their sizes, so we read them.
    pub templates: BTreeSet<TemplateId>,
}

/// Machines or replicas that have no VMID yet.
#[derive(Clone, Debug)]
pub struct VmidsWanted {
    /// With none, each takes PVE's lowest free id.
    pub range: Option<RangeInclusive<u32>>,
    pub count: u32,
}

#[derive(Clone, Debug, Default)]
pub struct HostCharges {
    /// Memory that the provider's admission rule will count, and does not yet.
    ///
    /// A 2 GiB worker from a 4 GiB template is charged 4 GiB before its clone starts, 3.5 GiB while PVE lists the
    /// clone at 512 MiB, and nothing once PVE lists it with its final 2 GiB.
    pub reserved: Bytes,
    /// We reserve the larger of a VM's own memory and its template's, since a clone has the template's for a while.
    /// CAPMOX checks a new VM against its own memory only, so the last one admitted needs less than we reserve:
    /// 2 GiB less, with a 4 GiB template and 2 GiB workers. We cannot know which will be last, so this is the smallest
    /// such difference among the VMs that wait to be admitted. `None` if none waits.
    pub min_clone_overhead: Option<Bytes>,
    /// Memory that Machines were promised and have not touched.
    ///
    /// A host counts only the pages that a guest has written to as used. A fresh 8 GiB worker may occupy 1 GiB, and
    /// will take the other 7 as soon as pods run on it.
    pub untouched: Bytes,
    /// The vCPUs of VMs that the admission rule does not count yet.
    pub vcpus: u32,
    /// The memory and vCPUs of VMs that will run and do not yet, for the operator's ceilings.
    pub unstarted_memory: Bytes,
    pub unstarted_vcpus: u32,
    /// VMs of any cluster that are on their way here, or may be.
    pub coming: u32,
    /// Clones that are running, or have yet to start.
    pub clones: u32,
    /// The PCI devices of VMs whose own configuration has not been read while they ran: each `hostpciN` of their
    /// template, and for how many VMs.
    pub devices: Vec<(PciRequest, u32)>,
    /// The VMIDs of the running VMs among those.
    pub device_holders: HashSet<u32>,
    /// By local store: disk space that the last reading of that store does not include.
    pub disks: BTreeMap<String, Bytes>,
    /// A VMID that is being freed here. CAPMOX destroys the VM, and ten seconds later destroys whatever has that id
    /// once more. A new VM that was given the id in between would be lost.
    pub releasing: Option<u32>,
    /// How many of this cluster's workers the provider has placed here, or is about to. CAPMOX spreads new ones by this count.
    pub placed: u32,
    /// The groups whose workers have no host yet, and may come here. `None` stands for a Machine in no group.
    pub unplaced: BTreeSet<Option<ObjectKey>>,
    /// The VMIDs of the guests here that are this cluster's workers, or for a command about every cluster anybody's.
    pub workers: HashSet<u32>,
    /// By cluster, other than ours: how many of its VMs are on their way here, or may be.
    pub neighbours: BTreeMap<ObjectKey, u32>,
    /// The bridges that Machines run on here. A VM does not start without its bridge, so these exist.
    pub bridges_in_use: HashSet<String>,
}

impl Ledger {
    /// Covers every cluster that we see, since they share the hosts. `ours` are this cluster's Machines.
    pub fn build(world: &World, admission: AdmissionRule, owners: &Owners<'_>, ours: &[MachineLinks]) -> Self {
        let elsewhere = clusters_elsewhere(world);
        let mut ledger = Self {
            vmids_taken: vmids_taken(world, &elsewhere),
            addresses_bound: addresses_bound(&world.inventory),
            ..Self::default()
        };
        let mut unplaced = Vec::new();
        arrivals::for_each(world, owners, ours, |arrival| {
            // An IP pool is Kubernetes' own, so clusters on two PVEs can share one.
            ledger.charge_addresses(arrival, &world.inventory);
            if elsewhere.contains(arrival.cluster) {
                return;
            }
            ledger.charge(arrival, admission, world);
            ledger.note_release(arrival, world);
            ledger.note_worker(arrival, world.policy.every_cluster);
            ledger.note_bridges(arrival);
            unplaced.extend(Unplaced::of(arrival));
        });
        ledger.place(unplaced, admission, &world.pve);
        ledger
    }

    pub fn host(&self, name: &HostName) -> &HostCharges {
        static NONE: LazyLock<HostCharges> = LazyLock::new(HostCharges::default);
        self.hosts.get(name).unwrap_or(&NONE)
    }

    fn host_mut(&mut self, host: &HostName) -> &mut HostCharges {
        self.hosts.entry(host.clone()).or_default()
    }

    fn note_release(&mut self, arrival: &Arrival<'_>, world: &World) {
        let Some(machine) = arrival.proxmox_machine else { return };
        // While its VM cannot be destroyed the id stays taken, so nobody else can be given it.
        let deletion_is_stuck = world.deletion_is_failing(machine) && arrival.listed.is_some();
        if machine.meta.deleting
            && !deletion_is_stuck
            && let (Some(host), Some(vmid)) = (&machine.host, machine.vmid)
        {
            self.host_mut(host).releasing = Some(vmid);
        }
    }

    fn note_bridges(&mut self, arrival: &Arrival<'_>) {
        let Some(listed) = arrival.listed.filter(|listed| listed.guest.running) else {
            return;
        };
        let in_use = &mut self.host_mut(listed.host).bridges_in_use;
        // Not those that it inherits: its template may have been changed since.
        for nic in &arrival.placement.spec.nics {
            if !in_use.contains(&nic.bridge) {
                in_use.insert(nic.bridge.clone());
            }
        }
    }

    fn note_worker(&mut self, arrival: &Arrival<'_>, every_cluster: bool) {
        let Some(machine) = arrival.proxmox_machine else { return };
        if arrival.is_our_worker
            && let Some(host) = &machine.host
        {
            self.host_mut(host).placed += 1;
        }
        let is_shown = arrival.is_our_worker || (every_cluster && !arrival.is_control_plane);
        if is_shown && let (Some(listed), Some(vmid)) = (arrival.listed, machine.vmid) {
            self.host_mut(listed.host).workers.insert(vmid);
        }
    }
}

fn addresses_bound(inventory: &Inventory) -> BTreeMap<IpPoolRef, u32> {
    let mut counts: HashMap<&IpPoolRef, u32> = HashMap::default();
    for pool in inventory
        .ip_address_claims
        .values()
        .filter_map(|claim| claim.bound_to.as_ref())
    {
        *counts.entry(pool).or_default() += 1;
    }
    counts.into_iter().map(|(pool, count)| (pool.clone(), count)).collect()
}

/// The three sources are read at different moments, so any of them can be the first to know of an id.
fn vmids_taken(world: &World, elsewhere: &BTreeSet<&ObjectKey>) -> Vec<u32> {
    let mut taken: Vec<u32> = Vec::new();
    if let Some(resources) = world.pve.resources.get() {
        taken.extend(resources.guests.keys());
    }
    for usage in world.pve.hosts.values().filter_map(|host| host.usage.get()) {
        taken.extend(usage.guests.keys());
    }
    let machines = world.inventory.machines.values();
    let on_other_pves: HashSet<&ObjectKey> = machines
        .filter(|machine| elsewhere.contains(&machine.cluster))
        .filter_map(|machine| machine.proxmox_machine.as_ref())
        .collect();
    for (key, machine) in &world.inventory.proxmox_machines {
        if !on_other_pves.contains(key) {
            taken.extend(machine.vmid);
        }
    }
    // This sort merges runs that are in order already, as PVE's lists are.
    taken.sort();
    taken.dedup();
    taken
}
