//! What fits: more workers, or the workers of a host that goes.
//!
//! It adds finished VMs to a copy of the world, and asks the model again after each round. So the answers obey every
//! limit, and every budget that groups or clusters share.

use std::{collections::BTreeMap, sync::Arc};

use serde::Serialize;

use super::{
    moves,
    replacement::{Candidate, no_room},
    what_if,
};
use crate::model::{
    base::{
        ids::{GroupId, HostName, ObjectKey, Uid},
        limit_name::LimitName,
        units::Bytes,
    },
    capacity::budget::sharing::{self, Claimant},
    groups::{group::NodeGroup, verdict::Outlook},
    observed::{annotations::MAX_SIZE, pool::POOL_MAX_PER_HOST, world::World},
    resolve::{
        links::{MachineLinks, link_machines},
        residents::{Resident, residents},
    },
    snapshot::Snapshot,
};

/// Counting stops here.
pub const MOST_COUNTED: u32 = 1000;

/// What is `None` stays as the group has it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct VmSize {
    pub vcpus: Option<u32>,
    pub memory: Option<Bytes>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filling {
    pub by_host: BTreeMap<HostName, u32>,
    /// What stops each of the groups in the end.
    pub limits: Vec<LimitName>,
}

impl Filling {
    pub fn total(&self) -> u32 {
        self.by_host.values().sum()
    }
}

/// Fills some groups of one cluster together, until none has room.
pub fn fill(mut world: World, cluster: &ObjectKey, groups: &[GroupId]) -> Filling {
    let mut filling = Filling::default();
    loop {
        let snapshot = Snapshot::build(what_if::as_cluster(&world, cluster));
        let groups = Vec::from_iter(groups.iter().filter_map(|id| snapshot.group(id)));
        let claimants = groups.iter().map(|group| Claimant {
            demand: &group.demand,
            headroom: group.headroom,
        });
        let shares = sharing::divide(&Vec::from_iter(claimants), 0);

        let before = filling.total();
        for (group, share) in groups.iter().zip(shares) {
            // With several hosts, each VM changes which one the provider picks next.
            let at_once = if group.hosts.len() == 1 { share } else { share.min(1) };
            for _ in 0..at_once.min(MOST_COUNTED - filling.total()) {
                let Some(host) = what_if::add_worker(&mut world, &snapshot, group) else {
                    break;
                };
                *filling.by_host.entry(host).or_default() += 1;
            }
        }
        if filling.total() == before {
            filling.limits = groups.iter().filter_map(|group| Some(group.binding()?.name)).collect();
            filling.limits.sort_by_key(|limit| limit.precedence());
            filling.limits.dedup();
            return filling;
        }
    }
}

/// So that only the hosts limit these groups. `snapshot` is their cluster's.
pub fn lift_sizes(world: &mut World, snapshot: &Snapshot) {
    for group in &snapshot.groups {
        if let Some(deployment) = world.inventory.machine_deployments.get_mut(&group.deployment.meta.key) {
            let annotations = &mut Arc::make_mut(deployment).annotations;
            annotations.remove(POOL_MAX_PER_HOST);
            annotations.insert(MAX_SIZE.to_owned(), i32::MAX.to_string());
        }
    }
}

pub fn resize(world: &mut World, group: &NodeGroup, size: VmSize) {
    let reference = group.deployment.template_spec.infrastructure.as_ref();
    let templates = &mut world.inventory.proxmox_machine_templates;
    let Some(template) = reference.and_then(|reference| templates.get_mut(&reference.key)) else {
        return;
    };
    let spec = &mut Arc::make_mut(template).spec;
    spec.memory = size.memory.or(spec.memory);
    if size.vcpus.is_some() {
        spec.sockets = Some(1);
        spec.cores = size.vcpus;
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Departure {
    /// Each old VM gives back its address, its VMID and its disk once it has been replaced.
    Drain,
    /// Its VMs cannot be destroyed, so they keep those. Its templates cannot be cloned.
    Loss,
}

/// Where one host's workers would go. Part of the format of `plan -o json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Evacuation {
    /// Without those that are being replaced or deleted already.
    pub workers: u32,
    pub moved_to: BTreeMap<HostName, u32>,
    pub stranded: Vec<Stranded>,
}

/// The workers of one group that would have nowhere to go.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Stranded {
    /// As `namespace/name`.
    pub cluster: String,
    pub group: Option<String>,
    pub workers: u32,
    /// For each group that might have taken them, its limit and the arithmetic. For a worker that may not go, why.
    pub reasons: Vec<String>,
}

/// Replaces a host's workers one at a time, as the providers would. Returns the world after that, too.
pub fn evacuate(world: &World, host: &HostName, departure: Departure) -> (Evacuation, World) {
    let mut after = match departure {
        Departure::Drain => what_if::draining(world, host),
        Departure::Loss => what_if::losing(world, host),
    };
    let mut evacuation = Evacuation::default();
    let before = after.clone();
    let ours = link_machines(&before.inventory, &before.policy.cluster);
    for worker in queue(&before, &ours, host) {
        let frees_its_share = departure == Departure::Drain || worker.host != host;
        let outcome = replace(
            &mut after,
            &worker.machine.cluster,
            &worker.machine.meta.uid,
            frees_its_share,
        );
        if worker.host == host {
            evacuation.count(outcome);
        }
    }
    (evacuation, after)
}

impl Evacuation {
    pub fn fits(&self) -> bool {
        self.stranded.is_empty()
    }

    fn count(&mut self, outcome: Result<HostName, Stranded>) {
        self.workers += 1;
        match outcome {
            Ok(host) => *self.moved_to.entry(host).or_default() += 1,
            Err(stranded) => {
                let is_its_group =
                    |known: &&mut Stranded| known.cluster == stranded.cluster && known.group == stranded.group;
                match self.stranded.iter_mut().find(is_its_group) {
                    Some(known) => {
                        known.workers += 1;
                        let further = Vec::from_iter(
                            stranded
                                .reasons
                                .into_iter()
                                .filter(|reason| !known.reasons.contains(reason)),
                        );
                        known.reasons.extend(further);
                    }
                    None => self.stranded.push(stranded),
                }
            }
        }
    }
}

/// The workers of hosts that are draining already come first. The clusters take turns, as their providers work at once.
fn queue<'a>(world: &'a World, ours: &'a [MachineLinks], last: &HostName) -> Vec<Resident<'a>> {
    let deployments = || world.inventory.machine_deployments.values();
    let is_under_way = |uid: &Uid| {
        deployments().any(|group| {
            group.pending_removals.machines.contains(uid)
                || group.replacements.entries.iter().any(|entry| entry.old == *uid)
        })
    };
    let is_to_move = |worker: &Resident<'_>| {
        let meta = &worker.machine.meta;
        world.is_draining(worker.host) && !worker.machine.control_plane && !meta.deleting && !is_under_way(&meta.uid)
    };
    let mut turns: BTreeMap<(&ObjectKey, &HostName), u32> = BTreeMap::new();
    let mut queue = Vec::from_iter(residents(world, ours).filter(is_to_move).map(|worker| {
        let turn = turns.entry((&worker.machine.cluster, worker.host)).or_default();
        *turn += 1;
        ((worker.host == last, *turn), worker)
    }));
    queue.sort_by_key(|(place, worker)| (*place, &worker.machine.meta.key));
    queue.into_iter().map(|(_, worker)| worker).collect()
}

fn replace(world: &mut World, cluster: &ObjectKey, machine: &Uid, frees_its_share: bool) -> Result<HostName, Stranded> {
    let snapshot = Snapshot::build(what_if::as_cluster(world, cluster));
    let stranded = |group: Option<&NodeGroup>, reasons| Stranded {
        cluster: cluster.to_string(),
        group: group.map(|group| group.name().to_owned()),
        workers: 1,
        reasons,
    };
    let Some((group, member)) = snapshot.member(machine) else {
        return Err(stranded(None, vec![NOT_IN_A_GROUP.to_owned()]));
    };
    let mut destinations = moves::destinations(&snapshot, group);
    if destinations.is_empty() {
        return Err(stranded(Some(group), vec![moves::why_it_has_no_destination(group)]));
    }
    // The worker of a lost host is not removed. Its pods only get a Node elsewhere.
    if frees_its_share {
        let candidate = Candidate::new(&snapshot.world, group, member, &destinations);
        if let Some(objection) = candidate
            .objection
            .filter(|objection| objection.outlook == Outlook::Lasts)
        {
            return Err(stranded(
                Some(group),
                vec![format!("Machine {} is kept, as {}", member.name(), objection.message)],
            ));
        }
        destinations = candidate.to;
    }
    let full = || {
        stranded(
            Some(group),
            destinations.iter().map(|group| why_it_takes_none(group)).collect(),
        )
    };
    let open = destinations.iter().filter(|group| takes_a_replacement(group));
    let roomiest = open
        .min_by_key(|group| std::cmp::Reverse(group.room_for_surge()))
        .ok_or_else(full)?;
    if frees_its_share {
        *world = what_if::without_machine(world, group, member);
    }
    what_if::add_worker(world, &snapshot, roomiest).ok_or_else(full)
}

pub const NOT_IN_A_GROUP: &str = "only the Machines of a MachineDeployment that has the max-size annotation are moved";

pub fn takes_a_replacement(group: &NodeGroup) -> bool {
    group.room_for_surge() > 0 && !group.is_at_its_maximum()
}

pub fn why_it_takes_none(group: &NodeGroup) -> String {
    let maximum = group.limits.iter().find(|limit| limit.name == LimitName::MaxSize);
    match maximum.filter(|_| group.is_at_its_maximum()) {
        Some(limit) => format!("{} has no room, by {}: {}", group.name(), limit.name, limit.detail),
        None => no_room(group).detail,
    }
}
