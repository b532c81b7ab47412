//! Which of a pool's Machines to move, and where to, so that its hosts have equally many. Those of a pool that has
//! ended all go back to its former source.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::{Deserialize, Serialize};

use super::{
    fitting::why_it_takes_none,
    keeping,
    moves::{self, Purpose},
    pool::{has_role, outdated},
    replacement::Candidate,
    what_if,
};
use crate::model::{
    base::ids::{HostName, Uid},
    groups::{group::NodeGroup, member::Member, verdict::Outlook},
    observed::{
        annotations::MAX_SIZE,
        replacements::{Replacement, Stage},
        world::World,
    },
    resolve::pools::{Pool, Role},
    snapshot::Snapshot,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rebalancing {
    pub moves: Vec<PlannedMove>,
    /// Each Machine that cannot be moved, and why.
    pub kept: BTreeMap<String, String>,
    /// The pool's Machines on each host afterwards.
    pub sizes: BTreeMap<HostName, u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlannedMove {
    pub machine: Uid,
    pub name: String,
    pub from: HostName,
    pub to: HostName,
}

/// The group that takes the workers of a pool that has ended.
fn heir<'a>(snapshot: &'a Snapshot, pool: &Pool) -> Option<&'a NodeGroup> {
    let mut groups = snapshot.groups.iter().filter(|_| pool.has_ended());
    groups.find(|group| group.name() == pool.name)
}

pub fn why_not_now(snapshot: &Snapshot, pool: &Pool) -> Option<String> {
    let name = &pool.name;
    let heir = heir(snapshot, pool);
    if pool.has_ended() && heir.is_none() {
        return Some(format!(
            "pool {name} has ended, and its workers can only go to a MachineDeployment {name} that has the annotation {MAX_SIZE}"
        ));
    }
    if (pool.active().is_none() && heir.is_none()) || !pool.has_host_groups() {
        return Some(format!(
            "pool {name} has no host groups that can grow; see `pve-autoscaler doctor`"
        ));
    }
    if let Some(hold) = snapshot.cluster_holds.first() {
        return Some(format!("{}. {}", hold.message, hold.fix));
    }
    // A worker that is kept for good would otherwise stop every rebalancing.
    let mut kept = keeping::kept(snapshot);
    kept.retain(|kept| kept.objection.outlook == Outlook::Lasts);
    let will_go = |machine: &Uid| kept.iter().all(|kept| kept.member.uid() != machine);
    // Once a surge's old Machine is gone, only its entry is left to clear. A lost host's Machines stay as they are.
    let is_under_way = |entry: &&Replacement| match snapshot.member(&entry.old) {
        Some((_, old)) => will_go(&entry.old) && !old.is_on_a_lost_host(&snapshot.world.pve),
        None => entry.stage != Stage::Surge,
    };
    let groups = snapshot.groups_of(pool).chain(heir);
    let living = groups.filter(|group| !group.pool_host().is_some_and(|host| snapshot.world.pve.is_lost(host)));
    let entries = living.flat_map(|group| &group.deployment.replacements.entries);
    let under_way = Vec::from_iter(entries.filter(is_under_way));
    if outdated(snapshot, pool).any(|(_, member)| will_go(member.uid())) || under_way.iter().any(|entry| !entry.is_move)
    {
        return Some(format!("pool {name} is being upgraded; try again when that is over"));
    }
    (!under_way.is_empty()).then(|| format!("a Machine of pool {name} is being moved; try again when that is over"))
}

/// With the world after those moves. The pool's Nodes must have been surveyed. The error says why it cannot be done now.
pub fn plan(snapshot: &Snapshot, pool: &Pool) -> Result<(Rebalancing, World), String> {
    if let Some(why) = why_not_now(snapshot, pool) {
        return Err(why);
    }
    let mut rebalancing = Rebalancing::default();
    let mut movable = Vec::new();
    for group in snapshot.groups_of(pool) {
        for member in group.staying() {
            match why_it_stays(snapshot, group, member) {
                Some(why) => drop(rebalancing.kept.insert(member.name().to_owned(), why)),
                None => movable.push(member.machine.meta.uid.clone()),
            }
        }
    }

    // Each round takes one Machine out of the world, and its replacement is not among the movable ones. So it ends.
    let mut world = snapshot.world.clone();
    loop {
        let now = Snapshot::build(world.clone());
        rebalancing.sizes = sizes(&now, pool);
        let Some(choice) = choose(&now, pool, &movable, &rebalancing.sizes) else {
            if let Some(heir) = heir(&now, pool) {
                let left = now
                    .groups_of(pool)
                    .flat_map(NodeGroup::staying)
                    .filter(|member| movable.contains(member.uid()));
                rebalancing
                    .kept
                    .extend(left.map(|member| (member.name().to_owned(), why_it_takes_none(heir))));
            }
            return Ok((rebalancing, world));
        };
        world = what_if::without_machine(&world, choice.group, choice.member);
        let to = what_if::add_worker(&mut world, &now, choice.destination);
        rebalancing.moves.push(PlannedMove {
            machine: choice.member.machine.meta.uid.clone(),
            name: choice.member.name().to_owned(),
            from: choice.from.clone(),
            to: to.ok_or_else(|| format!("the VMs of {} are of unknown size", choice.destination.name()))?,
        });
    }
}

fn why_it_stays(snapshot: &Snapshot, group: &NodeGroup, member: &Member) -> Option<String> {
    let world = &snapshot.world;
    if moves::is_on_a_draining_host(member, world) {
        return Some("its host is draining".to_owned());
    }
    if !member.is_ready() {
        return Some("it has no ready Node".to_owned());
    }
    if let Some(hold) = group.holds.first() {
        return Some(format!("{} is held: {}", group.name(), hold.message));
    }
    let candidate = moves::candidate(
        world,
        group,
        member,
        &moves::destinations(snapshot, group),
        Purpose::Rebalance,
    );
    let of_verdict = candidate.objection.as_ref().map(|objection| objection.message.as_str());
    // Its own host's group may be the only one that suits its pods.
    let is_elsewhere = |other: &&NodeGroup| other.id != group.id;
    let tie = candidate
        .not_to
        .first()
        .filter(|_| !candidate.to.iter().any(is_elsewhere));
    candidate
        .why_it_stays()
        .or(of_verdict)
        .or(tie.map(|(_, tie)| tie.message.as_str()))
        .map(String::from)
}

fn sizes(snapshot: &Snapshot, pool: &Pool) -> BTreeMap<HostName, u32> {
    let current = snapshot.groups_of(pool).filter(|group| has_role(group, Role::Current));
    let mut sizes = BTreeMap::from_iter(current.flat_map(|group| &group.hosts).map(|host| (host.clone(), 0)));
    sizes.extend(
        snapshot
            .spread(pool)
            .workers()
            .map(|(host, workers)| (host.clone(), workers)),
    );
    let of_heir = heir(snapshot, pool).into_iter().flat_map(NodeGroup::staying);
    for host in of_heir.filter_map(|member| member.settled_host(&snapshot.world.pve)) {
        *sizes.entry(host.clone()).or_default() += 1;
    }
    sizes
}

struct Choice<'a> {
    group: &'a NodeGroup,
    member: &'a Member,
    from: &'a HostName,
    destination: &'a NodeGroup,
}

/// Machines of a group that is meant to empty go first, since they have to move anyway. Any other goes only if that
/// leaves two hosts closer in size. Among equals the youngest goes.
fn choose<'a>(
    snapshot: &'a Snapshot,
    pool: &'a Pool,
    movable: &[Uid],
    sizes: &BTreeMap<HostName, u32>,
) -> Option<Choice<'a>> {
    let size = |host: &HostName| sizes.get(host).copied().unwrap_or(0);
    let must_empty = |group: &NodeGroup| {
        [Role::Source, Role::HandMade, Role::Departed]
            .into_iter()
            .any(|role| has_role(group, role))
    };
    let mut choices = Vec::new();
    for group in snapshot.groups_of(pool) {
        let mut with_room = moves::destinations(snapshot, group);
        with_room.retain(|destination| destination.room_for_surge() > 0);
        for member in group
            .staying()
            .filter(|member| movable.contains(&member.machine.meta.uid))
        {
            let Some(from) = member.host(&snapshot.world.pve) else {
                continue;
            };
            let mut open = with_room.clone();
            open.retain(|destination| !destination.is_at_its_maximum_for(Some(from)));
            let size_after = |destination: &NodeGroup| {
                let to = destination.hosts.first();
                to.map_or(u32::MAX, |to| size(to) + u32::from(to != from))
            };
            let best = Candidate::new(&snapshot.world, group, member, &open)
                .to
                .into_iter()
                .min_by_key(|other| {
                    (
                        size_after(other),
                        !other.hosts.contains(from),
                        Reverse(other.room_for_surge()),
                    )
                });
            if let Some(destination) = best.filter(|best| must_empty(group) || size_after(best) < size(from)) {
                choices.push(Choice {
                    group,
                    member,
                    from,
                    destination,
                });
            }
        }
    }
    let rank = |choice: &Choice<'_>| {
        Reverse((
            must_empty(choice.group),
            size(choice.from),
            choice.member.machine.meta.created,
        ))
    };
    choices.into_iter().min_by_key(rank)
}
