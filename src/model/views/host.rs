//! A host as people see it. Part of the format of `/status.json` and `status -o json`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use foldhash::HashMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::own_nodes;
use crate::model::{
    base::{
        ids::{HostName, ObjectKey},
        units::{Bytes, age, counted},
    },
    observed::{
        host_states::HostState,
        pve::{Guest, HostUsage},
        world::World,
    },
    plan::decision::abridged,
    resolve::{
        pools::Pool,
        residents::{Resident, residents},
    },
    snapshot::Snapshot,
};

const LARGEST_GUESTS: usize = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostReport {
    pub name: HostName,
    pub up: bool,
    pub reading_age_seconds: Option<f64>,
    pub error: Option<String>,
    pub memory: Option<HostMemory>,
    pub largest_guests: Vec<GuestReport>,
    pub neighbours: Vec<Neighbour>,
    pub state: HostState,
    pub has_group: bool,
    /// A provider does not ask a host that has no group. `up` is then the word of the PVE cluster.
    pub polled: bool,
    /// Of our own cluster.
    pub workers: u32,
    pub clusters: Vec<ClusterShare>,
    /// The Nodes there that have no Machine.
    #[serde(default)]
    pub own_nodes: Vec<String>,
}

/// What one cluster has on a host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterShare {
    /// As `namespace/name`.
    pub cluster: String,
    pub workers: u32,
    /// Configured for its VMs, those of its control plane included.
    pub memory_bytes: Bytes,
}

impl fmt::Display for ClusterShare {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.cluster, self.memory_bytes)
    }
}

/// Another cluster whose Machines are on their way to a host. PVE does not show them in full yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Neighbour {
    pub cluster: String,
    pub machines: u32,
}

impl fmt::Display for Neighbour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on the way for cluster {}", self.machines, self.cluster)
    }
}

/// In bytes. `other_guests + workers` is what the provider's admission rule counts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostMemory {
    pub total: Bytes,
    pub used: Bytes,
    pub other_guests: Bytes,
    pub workers: Bytes,
    pub on_the_way: Bytes,
    pub reservable: Bytes,
    /// The part of the counted memory that belongs to stopped guests.
    pub stopped_guests: Bytes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GuestReport {
    pub vmid: u32,
    pub name: String,
    pub memory_bytes: Bytes,
    pub running: bool,
}

/// Every host of the PVE cluster, and any other that a group names.
pub fn of_all(snapshot: &Snapshot, now: Timestamp) -> Vec<HostReport> {
    let world = &snapshot.world;
    let listed = world.pve.host_names();
    let names = BTreeSet::from_iter(listed.chain(&snapshot.poll_targets.hosts));

    let pool_hosts = snapshot
        .pools
        .iter()
        .filter_map(Pool::active)
        .flat_map(|active| &active.hosts);
    let planned = pool_hosts.filter(|host| host.draft.is_some()).map(|host| &host.name);
    let with_a_group = BTreeSet::from_iter(snapshot.groups.iter().flat_map(|group| &group.hosts).chain(planned));

    let mut shares = shares(snapshot);
    let own_nodes = own_nodes::of_all(world);
    let report = |name: &HostName| {
        let own_nodes = own_nodes.iter().filter(|own| own.is_on(name));
        let clusters = shares.remove(name).unwrap_or_default();
        HostReport {
            has_group: with_a_group.contains(name),
            workers: clusters.get(&world.policy.cluster).map_or(0, |ours| ours.workers),
            clusters: clusters.into_values().collect(),
            own_nodes: own_nodes.map(|own| own.node.meta.name().to_owned()).collect(),
            ..HostReport::new(snapshot, name, now)
        }
    };
    names.into_iter().map(report).collect()
}

fn shares(snapshot: &Snapshot) -> HashMap<&HostName, BTreeMap<&ObjectKey, ClusterShare>> {
    let world = &snapshot.world;
    let mut shares: HashMap<_, BTreeMap<_, _>> = HashMap::default();
    for resident in residents(world, &snapshot.machines) {
        let cluster = &resident.machine.cluster;
        let share = shares
            .entry(resident.host)
            .or_default()
            .entry(cluster)
            .or_insert_with(|| ClusterShare {
                cluster: cluster.to_string(),
                workers: 0,
                memory_bytes: Bytes::ZERO,
            });
        share.workers += u32::from(!resident.machine.control_plane);
        share.memory_bytes += memory_of(resident, world).unwrap_or_default();
    }
    shares
}

/// The host's own list is the more current one, where we read it.
fn memory_of(
    Resident {
        proxmox_machine,
        host,
        row,
        ..
    }: Resident<'_>,
    world: &World,
) -> Option<Bytes> {
    let row = row?;
    let guest = world
        .pve
        .host(host)
        .usage
        .get()
        .and_then(|usage| usage.guests.get(&proxmox_machine.vmid?));
    guest.map(|guest| guest.memory).or(row.memory)
}

impl HostReport {
    /// What sets it apart from a host that is simply in use, such as `draining, 2 workers left`.
    pub fn remark(&self) -> Option<String> {
        // Whoever waits to reboot it waits for every cluster.
        let workers = self
            .clusters
            .iter()
            .map(|share| share.workers)
            .fold(0, u32::saturating_add);
        match self.state {
            HostState::Draining => Some(format!("draining, {} left", counted(workers, "worker"))),
            HostState::Cordoned => Some(self.state.to_string()),
            HostState::Open => (!self.has_group).then(|| "no group".to_owned()),
        }
    }

    pub fn of_own_nodes(&self) -> Option<String> {
        let names = abridged(self.own_nodes.iter().map(String::as_str), ", ");
        (!names.is_empty()).then(|| format!("this cluster's own: {names}"))
    }

    /// Without what takes a look at every Machine.
    fn new(snapshot: &Snapshot, name: &HostName, now: Timestamp) -> Self {
        let pve = &snapshot.world.pve;
        let usage = &pve.host(name).usage;
        // What a blind token reads would show as an empty host.
        let is_blind = usage.get().is_some() && !pve.saw_every_guest(usage);
        let reading = if is_blind { None } else { usage.get() };
        let hidden = is_blind.then(|| "the token cannot see every guest".to_owned());
        let mut guests: Vec<_> = reading
            .iter()
            .flat_map(|reading| &reading.guests)
            .filter(|(_, g)| weighs(snapshot, g))
            .collect();
        guests.sort_by_key(|(_, guest)| std::cmp::Reverse(guest.memory));
        let describe = |(vmid, guest): (&u32, &Guest)| GuestReport {
            vmid: *vmid,
            name: guest.name.clone(),
            memory_bytes: guest.memory,
            running: guest.running,
        };
        let neighbour = |(cluster, machines): (&ObjectKey, &u32)| Neighbour {
            cluster: cluster.name.to_string(),
            machines: *machines,
        };
        let polled = snapshot.poll_targets.hosts.contains(name);
        Self {
            state: snapshot.world.host_state(name),
            has_group: false,
            polled,
            workers: 0,
            clusters: Vec::new(),
            own_nodes: Vec::new(),
            name: name.clone(),
            neighbours: snapshot.ledger.host(name).neighbours.iter().map(neighbour).collect(),
            up: if polled {
                usage.get().is_some() && usage.error.is_none()
            } else {
                !pve.is_offline(name)
            },
            reading_age_seconds: usage.at().map(|at| age(now, at).as_secs_f64()),
            error: usage.error.as_ref().map(ToString::to_string).or(hidden),
            memory: reading.map(|reading| HostMemory::new(snapshot, name, reading)),
            largest_guests: guests.into_iter().take(LARGEST_GUESTS).map(describe).collect(),
        }
    }
}

/// With no admission rule that counts guests, the running ones are what fills a host.
fn weighs(snapshot: &Snapshot, guest: &Guest) -> bool {
    if snapshot.admission.counts_guests() {
        snapshot.admission.counts(guest)
    } else {
        guest.running
    }
}

impl HostMemory {
    fn new(snapshot: &Snapshot, name: &HostName, reading: &HostUsage) -> Self {
        let charges = snapshot.ledger.host(name);
        let sum = |test: &dyn Fn(&u32, &Guest) -> bool| -> Bytes {
            reading
                .guests
                .iter()
                .filter(|(id, g)| weighs(snapshot, g) && test(id, g))
                .map(|(_, g)| g.memory)
                .sum()
        };
        let workers = sum(&|vmid, _| charges.workers.contains(vmid));
        let other_guests = sum(&|vmid, _| !charges.workers.contains(vmid));
        Self {
            total: reading.total,
            used: reading.used,
            other_guests,
            workers,
            on_the_way: charges.reserved,
            reservable: snapshot.admission.ceiling(reading.total) - other_guests - workers - charges.reserved,
            stopped_guests: sum(&|_, guest| !guest.running && !guest.being_made),
        }
    }

    /// The parts of a stacked bar, from the left.
    pub fn segments(&self) -> [(&'static str, Bytes); 4] {
        [
            ("other guests", self.other_guests),
            ("workers", self.workers),
            ("on their way", self.on_the_way),
            ("free", self.reservable),
        ]
    }
}
