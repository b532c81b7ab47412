//! Where a host's workers would go if it were drained or lost. It is the planner that answers, on a copy of the world.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    claim,
    fitting::why_it_takes_none,
    moves, pool,
    replacement::{self, Campaign, Candidate},
    what_if,
};
use crate::model::{
    base::ids::{GroupId, HostName, ObjectKey, Uid},
    groups::{group::NodeGroup, verdict::Outlook},
    observed::{claims::Claim, objects::Machine, replacements::Stage, world::World},
    resolve::{
        links::{MachineLinks, link_machines},
        residents::{Resident, clusters_answered_for, is_answered_for, residents},
    },
    snapshot::Snapshot,
};

pub const NOT_IN_A_GROUP: &str = "only the Machines of a MachineDeployment that has the max-size annotation are moved";

#[derive(Clone, Copy, PartialEq)]
pub enum Departure {
    /// Each old VM gives back its address, its VMID and its disk once it has been replaced.
    Drain,
    /// Its VMs cannot be destroyed, so they keep those. Its templates cannot be cloned.
    Loss,
}

/// Where one host's workers would go. Part of the format of `plan -o json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Evacuation {
    /// Without those that are being deleted, or have their replacement already.
    pub workers: u32,
    pub moved_to: BTreeMap<HostName, u32>,
    pub stranded: Vec<Stranded>,
    /// The room that it uses, which the next cluster's provider must leave alone.
    #[serde(skip)]
    pub taken: Vec<Claim>,
}

/// The workers of one group that would have nowhere to go.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stranded {
    /// As `namespace/name`.
    pub cluster: String,
    pub group: Option<String>,
    pub workers: u32,
    /// For each group that might have taken them, its limit and the arithmetic. For a worker that may not go, why.
    pub reasons: Vec<String>,
    /// Some of them could move, if there were room.
    pub lacks_room: bool,
}

/// Replaces a host's workers one at a time, as the providers would. Returns the world after that, too.
pub fn evacuate(world: &World, host: &HostName, departure: Departure) -> (Evacuation, World) {
    let before = match departure {
        Departure::Drain => what_if::draining(world, host),
        // A host that cloned its template gets a group for its own copy.
        Departure::Loss => what_if::with_planned_groups(&what_if::losing(world, host)),
    };
    rehearse(&before, host, departure, None)
}

/// By cluster.
type Snapshots = BTreeMap<ObjectKey, Snapshot>;

/// By lost host: the room that the workers of other clusters would take.
pub type TakenByLoss = BTreeMap<HostName, Vec<Claim>>;

/// What the loss of each host would come to, each as if it were the only one.
pub fn lose_each_host<'a>(
    world: &'a World,
    taken: &'a TakenByLoss,
) -> impl Iterator<Item = (&'a HostName, Evacuation)> {
    let calm = without_surges(world.clone());
    let of_cluster = |cluster: &ObjectKey| (cluster.clone(), Snapshot::build(what_if::as_cluster(&calm, cluster)));
    let intact = Snapshots::from_iter(clusters_answered_for(world).map(of_cluster));
    // Copying a large snapshot costs more than a loss does, so one copy serves for every host.
    let mut copies = intact.clone();
    world.pve.host_names().map(move |host| {
        if let Some(taken) = taken.get(host).filter(|taken| !taken.is_empty()) {
            let world = what_if::with_room_taken(world, taken);
            return (host, evacuate(&world, host, Departure::Loss).0);
        }
        // A lost host changes no other host's room, except by its templates. So most losses need no new snapshot.
        let clones_from_it = |group: &NodeGroup| {
            let is_there = group.pve_template.as_ref().is_some_and(|id| id.host == *host);
            is_there && !group.hosts.contains(host)
        };
        if intact
            .values()
            .flat_map(|snapshot| &snapshot.groups)
            .any(clones_from_it)
        {
            return (host, evacuate(world, host, Departure::Loss).0);
        }
        for (copy, original) in copies.values_mut().zip(intact.values()) {
            what_if::refund(copy, original);
            copy.world = what_if::losing(&original.world, host);
        }
        let before = what_if::losing(world, host);
        (host, rehearse(&before, host, Departure::Loss, Some(&mut copies)).0)
    })
}

/// In `before` the host is draining or lost. `lent` are snapshots of it that are at hand already.
fn rehearse(
    before: &World,
    host: &HostName,
    departure: Departure,
    lent: Option<&mut Snapshots>,
) -> (Evacuation, World) {
    let mut rehearsal = Rehearsal {
        world: without_surges(before.clone()),
        lent,
        built: Snapshots::new(),
        has_spent: false,
        taken: Vec::new(),
    };
    let mut evacuation = Evacuation::default();
    let ours = link_machines(&before.inventory, &before.policy.cluster);
    for worker in queue(before, &ours, host) {
        // The workers of a host that was draining already go on draining.
        let departure = if worker.host == host {
            departure
        } else {
            Departure::Drain
        };
        let outcome = if has_its_replacement(worker.machine, before) {
            rehearsal
                .why_it_stays(worker.machine)
                .filter(|_| departure == Departure::Drain)
                .map(Err)
        } else {
            Some(rehearsal.replace(worker.machine, departure))
        };
        outcome
            .into_iter()
            .filter(|_| worker.host == host)
            .for_each(|outcome| evacuation.count(outcome));
    }
    evacuation.taken = rehearsal.taken;
    (evacuation, rehearsal.world)
}

impl Evacuation {
    pub fn fits(&self) -> bool {
        self.stranded.is_empty()
    }

    /// With that of a further cluster.
    pub fn add(&mut self, other: Self) {
        self.workers = self.workers.saturating_add(other.workers);
        for (host, workers) in other.moved_to {
            let known = self.moved_to.entry(host).or_default();
            *known = known.saturating_add(workers);
        }
        self.stranded.extend(other.stranded);
    }

    /// For a worker of a cluster that has no provider to move it.
    pub fn strand(&mut self, cluster: &ObjectKey, why: &str) {
        self.count(Err(Stranded {
            cluster: cluster.to_string(),
            group: None,
            workers: 1,
            reasons: vec![why.to_owned()],
            lacks_room: false,
        }));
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
                        known.lacks_room |= stranded.lacks_room;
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
    let is_being_removed = |uid: &Uid| {
        let mut groups = world.inventory.machine_deployments.values();
        groups.any(|group| group.pending_removals.machines.contains(uid))
    };
    let is_to_move = |worker: &Resident<'_>| {
        let meta = &worker.machine.meta;
        world.is_draining(worker.host)
            && is_answered_for(world, &worker.machine.cluster)
            && !worker.machine.control_plane
            && !meta.deleting
            && !is_being_removed(&meta.uid)
    };
    let mut turns: BTreeMap<(&ObjectKey, &HostName), u32> = BTreeMap::new();
    let mut workers = Vec::from_iter(residents(world, ours).filter(is_to_move));
    workers.sort_by_key(|worker| worker.machine.meta.created);
    let mut queue = Vec::from_iter(workers.into_iter().map(|worker| {
        let turn = turns.entry((&worker.machine.cluster, worker.host)).or_default();
        *turn += 1;
        ((worker.host == last, *turn), worker)
    }));
    queue.sort_by_key(|(place, worker)| (*place, &worker.machine.meta.key));
    queue.into_iter().map(|(_, worker)| worker).collect()
}

fn has_its_replacement(machine: &Machine, world: &World) -> bool {
    let mut entries = world
        .inventory
        .machine_deployments
        .values()
        .flat_map(|group| &group.replacements.entries);
    entries.any(|entry| entry.old == machine.meta.uid)
}

/// The replacements under way will end. Until then they would only make the planner wait for `maxSurge`.
fn without_surges(mut world: World) -> World {
    for group in world.inventory.machine_deployments.values_mut() {
        if !group.replacements.entries.is_empty() {
            Arc::make_mut(group)
                .replacements
                .entries
                .retain(|entry| entry.stage != Stage::Surge);
        }
    }
    world
}

struct Rehearsal<'a> {
    world: World,
    /// The caller's. They are only spent from, so that it can refund them and lend them again.
    lent: Option<&'a mut Snapshots>,
    built: Snapshots,
    /// Workers were added since those were built, and their room was only taken out of them.
    has_spent: bool,
    taken: Vec<Claim>,
}

impl Rehearsal<'_> {
    fn start_afresh(&mut self) {
        self.lent = None;
        self.built.clear();
        self.has_spent = false;
    }

    /// With the world, which may have got further workers since.
    fn snapshot(&mut self, cluster: &ObjectKey) -> (&Snapshot, &mut World) {
        let build = || Snapshot::build(what_if::as_cluster(&self.world, cluster));
        let snapshot = match self.lent.as_ref().and_then(|lent| lent.get(cluster)) {
            Some(lent) => lent,
            None => self.built.entry(cluster.clone()).or_insert_with(build),
        };
        (snapshot, &mut self.world)
    }

    fn why_it_stays(&mut self, machine: &Machine) -> Option<Stranded> {
        let unhindered = |campaign: &Campaign<'_>, candidate: Candidate<'_>| {
            replacement::hindrance(campaign, &lasting(candidate)).map_or(Ok(()), |why| Err(vec![why.detail]))
        };
        ask(self.snapshot(&machine.cluster).0, machine, unhindered).err()
    }

    fn replace(&mut self, machine: &Machine, departure: Departure) -> Result<HostName, Stranded> {
        let cluster = &machine.cluster;
        let chosen = match destination(self.snapshot(cluster).0, machine, departure) {
            // What was taken out of a snapshot is missing from its arithmetic.
            Err(_) if self.has_spent => {
                self.start_afresh();
                destination(self.snapshot(cluster).0, machine, departure)
            }
            chosen => chosen,
        }?;

        let unknown = || Stranded::new(machine, None, vec![format!("the VMs of {chosen} are of unknown size")]);
        let (snapshot, world) = self.snapshot(cluster);
        let group = snapshot.group(&chosen).ok_or_else(unknown)?;
        let host = what_if::add_worker(world, snapshot, group).ok_or_else(unknown)?;
        let claim = claim::describe(&snapshot.world, group, 1).map(|claim| Claim {
            hosts: vec![host.clone()],
            ..claim
        });
        match (departure, snapshot.member(&machine.meta.uid)) {
            (Departure::Drain, Some((group, member))) => {
                *world = what_if::without_machine(world, group, member);
                self.start_afresh();
            }
            // Every host is lost in turn, and a new snapshot for each worker would make that quadratic.
            _ => {
                let taken = group.demand.next_vm().cloned().unwrap_or_default();
                let lent = self.lent.iter_mut().flat_map(|lent| lent.values_mut());
                for snapshot in lent.chain(self.built.values_mut()) {
                    what_if::spend(snapshot, &chosen, &host, &taken);
                }
                self.has_spent = true;
            }
        }
        self.taken.extend(claim);
        Ok(host)
    }
}

fn destination(snapshot: &Snapshot, machine: &Machine, departure: Departure) -> Result<GroupId, Stranded> {
    let world = &snapshot.world;
    let mut lacks_room = false;
    let chosen = ask(snapshot, machine, |campaign, candidate| {
        let candidate = lasting(candidate);
        let chosen = match departure {
            Departure::Drain => {
                if let Some(hindrance) = replacement::hindrance(campaign, &candidate) {
                    return Err(vec![hindrance.detail]);
                }
                replacement::begin(world, campaign, &candidate).map(|step| step.group)
            }
            // Nothing is removed, so nothing can speak against it. Its pods only get a Node elsewhere.
            Departure::Loss if candidate.to.is_empty() => {
                return Err(vec![moves::why_it_has_no_destination(candidate.group)]);
            }
            Departure::Loss => replacement::place_with_room(world, campaign, &candidate).map(|group| group.id.clone()),
        };
        lacks_room = chosen.is_err() && !candidate.to.is_empty();
        let are_all_full = !candidate.to.iter().any(|group| group.takes_a_replacement());
        chosen.map_err(|waiting| match are_all_full {
            true => candidate.to.iter().map(|group| why_it_takes_none(group)).collect(),
            false => vec![waiting.detail],
        })
    });
    chosen.map_err(|stranded| Stranded { lacks_room, ..stranded })
}

/// Puts a question about a Machine on a draining host. Its error is the reasons for which that Machine is stranded.
fn ask<T>(
    snapshot: &Snapshot,
    machine: &Machine,
    question: impl FnOnce(&Campaign<'_>, Candidate<'_>) -> Result<T, Vec<String>>,
) -> Result<T, Stranded> {
    let Some((group, member)) = snapshot.member(&machine.meta.uid) else {
        return Err(Stranded::new(machine, None, vec![NOT_IN_A_GROUP.to_owned()]));
    };
    let to = moves::destinations(snapshot, group);
    let candidate = moves::candidate(&snapshot.world, group, member, &to, moves::Purpose::Drain);
    question(&pool::campaign_of(snapshot, group), candidate)
        .map_err(|reasons| Stranded::new(machine, Some(group), reasons))
}

/// Without an objection that will pass, as a backup's lock does, or that only a provider's own readings settle.
fn lasting(mut candidate: Candidate<'_>) -> Candidate<'_> {
    candidate
        .objection
        .take_if(|objection| objection.outlook != Outlook::Lasts);
    candidate
}

impl Stranded {
    fn new(machine: &Machine, group: Option<&NodeGroup>, reasons: Vec<String>) -> Self {
        Self {
            cluster: machine.cluster.to_string(),
            group: group.map(|group| group.name().to_owned()),
            workers: 1,
            reasons,
            lacks_room: false,
        }
    }
}
