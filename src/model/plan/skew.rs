//! Keeps a pool within its `pool-max-skew`, by asking for one move at a time as `rebalance` would.

use std::cmp::Reverse;

use super::{
    moves::{self, Purpose},
    pool::has_role,
    rebalance,
    replacement::Candidate,
};
use crate::model::{
    base::ids::HostName,
    groups::{group::NodeGroup, holds::HoldReason, member::Member},
    observed::moves::{REBALANCE, Rebalance},
    resolve::pools::{Pool, Role},
    snapshot::Snapshot,
};

/// The workers whose move would lessen the skew. Their pods have to be looked at before one is chosen.
pub fn prospects<'a>(snapshot: &'a Snapshot, pool: &'a Pool) -> Vec<Candidate<'a>> {
    let world = &snapshot.world;
    if max_skew(pool).is_none() {
        return Vec::new();
    }
    let open = Vec::from_iter(snapshot.groups_of(pool).filter(|group| is_open(group)));
    let mut prospects = Vec::new();
    for group in snapshot.groups_of(pool).filter(|group| !group.is_held()) {
        // An upgrade moves the outdated ones, and a drain those of its host.
        let is_ours_to_move = |member: &&Member| {
            member.is_ready() && !has_role(group, Role::Outdated) && !moves::is_on_a_draining_host(member, world)
        };
        for member in group.staying().filter(is_ours_to_move) {
            let mut to = open.clone();
            to.retain(|destination| exceeds_skew(snapshot, pool, member, destination));
            if !to.is_empty() {
                prospects.push(moves::candidate(world, group, member, &to, Purpose::Skew));
            }
        }
    }
    if !prospects.is_empty() && !is_at_rest(snapshot, pool) {
        prospects.clear();
    }
    prospects
}

/// The youngest worker that can leave the fullest host goes to the emptiest.
pub fn next_move(snapshot: &Snapshot, pool: &Pool) -> Option<Rebalance> {
    let world = &snapshot.world;
    let mut prospects = prospects(snapshot, pool);
    let is_surveyed = |prospect: &Candidate<'_>| world.notes.surveys.contains_key(prospect.uid());
    if !prospects.iter().all(is_surveyed) {
        return None;
    }
    prospects.retain(|prospect| prospect.obstacle().is_none());
    let chosen = prospects.iter().max_by_key(|prospect| {
        let member = prospect.member;
        (workers_beside(snapshot, pool, member), member.machine.meta.created)
    })?;
    let emptiest = |group: &&&NodeGroup| (group.peers, Reverse(group.room_for_surge()));
    let host = chosen.to.iter().min_by_key(emptiest)?.hosts.first()?;
    let only_move = [(chosen.uid().clone(), chosen.member.name().to_owned(), host.clone())];
    Some(Rebalance {
        is_for_skew: true,
        ..Rebalance::new(world.management_now(), only_move)
    })
}

/// Whether a move that we have asked for should go on. Nobody waits for it, so it does not wait long for room.
///
/// A request that is withdrawn under its first step costs a VM, and would then be made again.
pub fn is_still_wanted(snapshot: &Snapshot, pool: &Pool, candidate: &Candidate<'_>, is_new: bool) -> bool {
    candidate.to.iter().any(|destination| {
        let deployment = &destination.deployment;
        let record = &deployment.replacements;
        // Its Machine counts on the new host from its claim on, which is before the entry says whom it replaces.
        let is_claimed = snapshot.world.replicas_of(deployment) > deployment.replicas;
        let has_begun = is_claimed || record.entries.iter().any(|entry| entry.old == *candidate.uid());
        let is_about_to = is_new && max_skew(pool).is_some();
        // With the request its failure would be forgotten, and the next try would come at once.
        let can_be_made = destination.takes_a_replacement() || record.failure.is_some();
        has_begun || is_about_to || (can_be_made && exceeds_skew(snapshot, pool, candidate.member, destination))
    })
}

fn max_skew(pool: &Pool) -> Option<u32> {
    pool.active()?.settings.max_skew
}

fn is_open(group: &NodeGroup) -> bool {
    has_role(group, Role::Current) && group.takes_a_replacement()
}

fn exceeds_skew(snapshot: &Snapshot, pool: &Pool, member: &Member, destination: &NodeGroup) -> bool {
    let gap = workers_beside(snapshot, pool, member).saturating_sub(destination.peers);
    max_skew(pool).is_some_and(|max_skew| gap > max_skew)
}

/// With itself.
fn workers_beside(snapshot: &Snapshot, pool: &Pool, member: &Member) -> u32 {
    let on_host = |host: &HostName| snapshot.spread(pool).on(host).workers;
    member.host(&snapshot.world.pve).map_or(0, on_host)
}

/// Whatever else is under way will change the numbers. A lost host's Machines never end what they have begun.
fn is_at_rest(snapshot: &Snapshot, pool: &Pool) -> bool {
    let pve = &snapshot.world.pve;
    let is_settled = |member: &Member| {
        // cluster-autoscaler is about to remove such a Node.
        let is_needed = member.node.as_ref().is_some_and(|node| !node.is_unneeded);
        member.is_on_a_lost_host(pve) || (is_needed && !member.is_being_removed())
    };
    let is_calm = |group: &NodeGroup| {
        let lacks_a_machine = group.deployment.replicas as usize > group.staying().count();
        let is_lost = group.hosts.iter().all(|host| pve.is_lost(host));
        (is_lost || !lacks_a_machine) && !group.is_held_for(HoldReason::Rollout) && group.members.iter().all(is_settled)
    };
    let is_requested = pool
        .source()
        .is_some_and(|source| source.annotations.contains_key(REBALANCE));
    let is_draining = moves::of_pool(snapshot, pool)
        .iter()
        .any(|candidate| candidate.why_it_stays().is_none());
    snapshot.groups_of(pool).all(is_calm)
        && !is_requested
        && !is_draining
        && rebalance::why_not_now(snapshot, pool).is_none()
}
