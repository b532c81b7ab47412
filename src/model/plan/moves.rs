//! Which Machines are in the wrong place, and where each may go: for a drain, or for a pool's rebalancing.

use super::replacement::{self, Campaign, Candidate, Move, Next};
use crate::model::{
    groups::{group::NodeGroup, look_alikes, member::Member, problems::rival_manager},
    observed::{moves::SurveyTarget, node::ScaleDownAnnotation, world::World},
    resolve::pools::{Pool, Role},
    snapshot::Snapshot,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Drain,
    /// It is only for tidiness, so it gives way to more.
    Rebalance,
    /// It would be tried again and again, so it also gives way to whatever might undo it.
    Skew,
}

pub fn avoids_draining_hosts(group: &NodeGroup, world: &World) -> bool {
    !group.hosts.iter().any(|host| world.is_draining(host))
}

pub fn is_on_a_draining_host(member: &Member, world: &World) -> bool {
    member.host(&world.pve).is_some_and(|host| world.is_draining(host))
}

/// The groups that a worker of this one may be replaced in, whatever their room.
pub fn destinations<'a>(snapshot: &'a Snapshot, group: &NodeGroup) -> Vec<&'a NodeGroup> {
    let world = &snapshot.world;
    let is_its_kind = |other: &NodeGroup| match (&group.pool, &other.pool) {
        (Some(ours), None) if ours.has_ended => {
            other.name() == ours.pool && rival_manager(&other.deployment, world.now).is_none()
        }
        (Some(ours), Some(theirs)) => ours.pool == theirs.pool && theirs.role == Role::Current,
        // Another manager of `replicas` would take the new Machine away again.
        _ => look_alikes::are(group, other, world) && rival_manager(&other.deployment, world.now).is_none(),
    };
    let groups = snapshot.groups.iter();
    groups
        .filter(|other| is_its_kind(other) && avoids_draining_hosts(other, world))
        .collect()
}

pub fn why_it_has_no_destination(group: &NodeGroup) -> String {
    match &group.pool {
        Some(membership) if membership.has_ended => format!(
            "pool {} has ended, and no group of that name can take its workers back",
            membership.pool
        ),
        Some(membership) => format!(
            "pool {} cannot avoid the host, as it has no group on another that is not draining",
            membership.pool
        ),
        None => format!(
            "{} cannot avoid the host, as no group whose Nodes look the same is clear of draining hosts",
            group.name()
        ),
    }
}

/// The Machines of one group that are on a draining host.
pub fn draining<'a>(snapshot: &'a Snapshot, group: &'a NodeGroup) -> Vec<Candidate<'a>> {
    let world = &snapshot.world;
    let members = Vec::from_iter(group.staying().filter(|member| is_on_a_draining_host(member, world)));
    if members.is_empty() {
        return Vec::new();
    }
    let to = destinations(snapshot, group);
    let candidate = |member| candidate(world, group, member, &to, Purpose::Drain);
    members.into_iter().map(candidate).collect()
}

/// The Machines that the pool's request names, and that are still there.
pub fn rebalancing<'a>(snapshot: &'a Snapshot, pool: &'a Pool) -> Vec<Candidate<'a>> {
    let world = &snapshot.world;
    let Some(request) = pool.origin().and_then(|source| world.rebalance(source)) else {
        return Vec::new();
    };
    let purpose = if request.is_for_skew {
        Purpose::Skew
    } else {
        Purpose::Rebalance
    };
    let mut candidates = Vec::new();
    for group in snapshot.groups_of(pool) {
        // A drain or an upgrade that has begun since takes its Machines over.
        let is_outdated = group
            .pool
            .as_ref()
            .is_some_and(|membership| membership.role == Role::Outdated);
        for member in group
            .staying()
            .filter(|member| !is_outdated && !is_on_a_draining_host(member, world))
        {
            let Some(host) = request.destination_of(&member.machine.meta) else {
                continue;
            };
            let mut to = destinations(snapshot, group);
            to.retain(|destination| destination.hosts.contains(host) && !world.is_closed(host));
            if !to.is_empty() {
                candidates.push(candidate(world, group, member, &to, purpose));
            }
        }
    }
    candidates
}

pub fn of_pool<'a>(snapshot: &'a Snapshot, pool: &'a Pool) -> Vec<Candidate<'a>> {
    let mut candidates = drained_among(snapshot, snapshot.groups_of(pool));
    candidates.extend(rebalancing(snapshot, pool));
    candidates
}

fn drained_among<'a>(snapshot: &'a Snapshot, groups: impl Iterator<Item = &'a NodeGroup>) -> Vec<Candidate<'a>> {
    if !snapshot.world.is_any_host_draining() {
        return Vec::new();
    }
    groups.flat_map(|group| draining(snapshot, group)).collect()
}

pub fn next_outside_pools(snapshot: &Snapshot) -> Next {
    replacement::next(&snapshot.world, &outside_pools(snapshot))
}

/// The groups that are in no living pool have one campaign between them, since an edit can change
/// which of them look the same while a replacement is under way.
pub fn outside_pools(snapshot: &Snapshot) -> Campaign<'_> {
    let world = &snapshot.world;
    let groups = Vec::from_iter(snapshot.groups.iter().filter(|group| group.living_pool().is_none()));
    let mut destinations = groups.clone();
    destinations.retain(|group| group.pool.is_none() && avoids_draining_hosts(group, world));
    let mut candidates = drained_among(snapshot, groups.iter().copied());
    let ended = snapshot.pools.iter().filter(|pool| pool.has_ended());
    candidates.extend(ended.flat_map(|pool| rebalancing(snapshot, pool)));
    Campaign {
        candidates,
        groups,
        destinations,
        // Each group has its own. The workers of a pool that has ended go one at a time.
        max_surge: 0,
        max_unavailable: 0,
        pause: None,
    }
}

pub fn candidate<'a>(
    world: &World,
    group: &'a NodeGroup,
    member: &'a Member,
    to: &[&'a NodeGroup],
    purpose: Purpose,
) -> Candidate<'a> {
    let deployment = &group.deployment;
    let obstacle = if to.is_empty() {
        Some(why_it_has_no_destination(group))
    } else {
        why_it_is_not_worth_moving(world, group, member, purpose)
    };
    let own_max_surge = group
        .pool
        .is_none()
        .then(|| deployment.strategy.max_surge(deployment.replicas));
    Candidate {
        moving: Some(Move {
            obstacle,
            own_max_surge,
        }),
        ..Candidate::new(world, group, member, to)
    }
}

/// `None` if it has no Node, and so no pods.
pub fn survey_target(member: &Member) -> Option<SurveyTarget> {
    Some(SurveyTarget {
        machine: member.uid().clone(),
        node: member.node.as_ref()?.meta.name().to_owned(),
    })
}

/// No harm would come of these moves, so the verdict allows them. They would be undone, or go against a wish.
fn why_it_is_not_worth_moving(world: &World, group: &NodeGroup, member: &Member, purpose: Purpose) -> Option<String> {
    if let Some(manager) = rival_manager(&group.deployment, world.now) {
        return Some(format!(
            "field manager {manager} sets the replicas of {}, and would put it back",
            group.name()
        ));
    }
    let node = member.node.as_ref().filter(|_| purpose != Purpose::Drain)?;
    let name = node.meta.name();
    if node.scale_down_annotation == (ScaleDownAnnotation::Foreign { disables: true }) {
        return Some(format!("Node {name} has the annotation scale-down-disabled"));
    }
    let pods = world.notes.surveys.get(member.uid())?.result.as_ref().ok()?;
    if let Some(pod) = pods.iter().find(|pod| pod.is_unevictable) {
        return Some(format!("pod {} on Node {name} is not safe-to-evict", pod.key));
    }
    // It might fit in no other zone, and cluster-autoscaler would then add a node where this one was.
    let pod = pods
        .iter()
        .find(|pod| purpose == Purpose::Skew && pod.minds_other_pods_zones)?;
    Some(format!("pod {} on Node {name} has a rule about zones", pod.key))
}
