//! Which Machine to replace next, where, and in which order.

use std::cmp::Reverse;

use super::{Attempt, Campaign, Candidate, Effect, Step, Subject, WaitReason, Waiting, held, write};
use crate::model::{
    base::{limit_name::LimitName, units::count},
    capacity::evaluation::Limit,
    groups::{group::NodeGroup, holds::HoldReason, verdict::Occasion},
    observed::{
        removals::RemovalEntry,
        replacements::{MOST_ENTRIES, Replacement, Stage},
        world::World,
    },
    plan::what_if,
    snapshot::Snapshot,
};

/// With more unready Nodes than this in a group, cluster-autoscaler calls it unhealthy and will not grow it.
const MOST_NEWCOMERS: usize = 3;

/// One for each group that has a Machine to replace and each choice of places, since the rest would meet the same answer.
pub fn attempts<'a>(world: &'a World, campaign: &'a Campaign<'a>) -> impl Iterator<Item = Attempt> + 'a {
    let is_under_way = |candidate: &Candidate<'_>| entries(campaign).any(|entry| entry.old == *candidate.uid());
    let mut queue = Vec::from_iter(campaign.candidates.iter().filter(|candidate| !is_under_way(candidate)));
    // The newcomer of a replacement that is no longer wanted is undone, and needs none of its own.
    queue.retain(|candidate| !candidate.group.newcomers.hides(candidate.member));
    // Cluster API cannot remediate in an outdated group, so what is broken goes first. Among the rest, what can go.
    queue.sort_by_key(|candidate| {
        let member = candidate.member;
        let is_sound = member.is_ready() && !member.machine.unhealthy;
        (obstacle(candidate).is_some(), is_sound, member.machine.meta.created)
    });
    let mut seen = Vec::new();
    queue.retain(|candidate| {
        let kind = (
            &candidate.group.id,
            Vec::from_iter(candidate.to.iter().map(|group| &group.id)),
        );
        let is_first = !seen.contains(&kind);
        seen.push(kind);
        is_first
    });
    queue
        .into_iter()
        .map(move |candidate| begin(world, campaign, candidate))
}

fn entries<'a>(campaign: &'a Campaign<'_>) -> impl Iterator<Item = &'a Replacement> {
    campaign
        .groups
        .iter()
        .flat_map(|group| &group.deployment.replacements.entries)
}

/// Why its removal would be refused or would do harm. No Machine is added for one that cannot go.
fn obstacle(candidate: &Candidate<'_>) -> Option<Waiting> {
    candidate.obstacle().or_else(|| held(candidate.group))
}

/// Why it is not replaced, wherever there is room.
pub fn hindrance(campaign: &Campaign<'_>, candidate: &Candidate<'_>) -> Option<Waiting> {
    campaign.pause.clone().or_else(|| obstacle(candidate))
}

/// The best group for its replacement to be added to.
pub fn place_with_room<'a>(
    world: &World,
    campaign: &Campaign<'a>,
    candidate: &Candidate<'a>,
) -> Result<&'a NodeGroup, Waiting> {
    let places = places(world, campaign, candidate)?;
    let with_room = places.iter().copied().find(|group| group.room_for_surge() > 0);
    with_room.ok_or_else(|| no_room(places[0]))
}

/// The first step of its replacement.
pub fn begin(world: &World, campaign: &Campaign<'_>, candidate: &Candidate<'_>) -> Attempt {
    if let Some(waiting) = hindrance(campaign, candidate) {
        return Err(waiting);
    }
    let Surge { under_way, allowed } = surge(campaign, candidate);
    if allowed > 0 && under_way >= allowed {
        return Err(Waiting::new(
            WaitReason::Node,
            "as many are under way as maxSurge allows",
        ));
    }
    let (destination, stage) = match place_with_room(world, campaign, candidate) {
        Ok(group) if allowed > 0 => (group, Stage::Surge),
        // A surge that is under way will free the room of its old Machine.
        Err(waiting) if under_way > 0 || candidate.moving.is_some() => return Err(waiting),
        Ok(group) if under_way > 0 => return Err(no_room(group)),
        _ => (by_removing_first(world, campaign, candidate)?, Stage::Owed),
    };

    let name = candidate.member.name();
    let before = &destination.deployment.replacements;
    let record = match candidate.moving {
        Some(_) => before.with_move(candidate.uid(), world.management_now()),
        None => before.with(candidate.uid(), stage, world.management_now()),
    };
    let step = match stage {
        Stage::Surge => write(
            destination,
            Effect::AddOne,
            record,
            format!("added a Machine to replace {name}"),
        ),
        _ => write(
            destination,
            Effect::RecordOnly,
            record,
            format!("set room aside for the Machine that will replace {name}"),
        ),
    };
    step.map(|step| Step {
        relies_on: Some(candidate.group.id.clone()),
        subject: Some(Subject {
            group: candidate.group.id.clone(),
            entry: RemovalEntry::Machine(candidate.uid().clone()),
            occasion: Occasion::Replacement(destination.hosts.clone()),
        }),
        ..step
    })
}

struct Surge {
    under_way: u32,
    allowed: u32,
}

/// How `maxSurge` stands for one candidate. A replacement that is stalled does not count. It would stop all the others.
fn surge(campaign: &Campaign<'_>, candidate: &Candidate<'_>) -> Surge {
    let own_max_surge = candidate.moving.as_ref().and_then(|moving| moving.own_max_surge);
    let counts = |entry: &&Replacement| {
        !campaign.is_stalled(entry) && (own_max_surge.is_none() || is_for_a_machine_of(candidate.group, entry))
    };
    let groups = campaign
        .groups
        .iter()
        .filter(|group| !group.is_held_for(HoldReason::HostOffline));
    let surges = groups.flat_map(|group| group.deployment.replacements.in_stage(Stage::Surge));
    let max_surge = own_max_surge.unwrap_or(campaign.max_surge);
    Surge {
        under_way: count(surges.filter(counts)),
        allowed: if candidate.moving.is_some() {
            max_surge.max(1)
        } else {
            max_surge
        },
    }
}

fn is_for_a_machine_of(group: &NodeGroup, entry: &Replacement) -> bool {
    group.members.iter().any(|member| member.machine.meta.uid == entry.old)
}

/// The groups that its replacement may go to: its own host's first, and then from the emptiest host up. Never none.
fn places<'a>(
    world: &World,
    campaign: &Campaign<'a>,
    candidate: &Candidate<'a>,
) -> Result<Vec<&'a NodeGroup>, Waiting> {
    if let Some(home) = candidate.home {
        if let Some(waiting) = unavailable(world, campaign, home) {
            return Err(waiting);
        }

        // Only a host that is full or out of service is left. Any other block passes, or is the host's to mend. And a
        // Machine that is on its way out will free its room there.
        let sends_away = |limit: &Limit| {
            limit.name.is_used_up_by_vms() || matches!(limit.name, LimitName::Maintenance | LimitName::Vcpu)
        };
        if !blocks(home).all(sends_away) {
            return Err(no_room(home));
        }
        if entries(campaign).any(|entry| is_for_a_machine_of(candidate.group, entry) && !campaign.is_stalled(entry)) {
            return Ok(vec![home]);
        }
    }

    let is_home = |group: &NodeGroup| candidate.home.is_some_and(|home| home.id == group.id);
    let allowed = &candidate.to;
    let mut places = allowed.clone();
    let host = candidate.member.host(&world.pve);
    places.retain(|group| {
        is_home(group) || (unavailable(world, campaign, group).is_none() && !group.is_at_its_maximum_for(host))
    });
    places.sort_by_key(|group| (!is_home(group), group.peers, Reverse(group.room_for_surge())));
    if places.is_empty() {
        let name = candidate.member.name();
        let at_maximum = Waiting::new(
            WaitReason::Room,
            format!("no group can take the place of {name}, within its maximum"),
        );
        return Err(allowed
            .iter()
            .find_map(|group| unavailable(world, campaign, group))
            .unwrap_or(at_maximum));
    }
    Ok(places)
}

/// Why a group takes no further newcomer, whatever its room.
fn unavailable(world: &World, campaign: &Campaign<'_>, group: &NodeGroup) -> Option<Waiting> {
    let entries = &group.deployment.replacements.entries;
    let moving_on = entries.iter().filter(|entry| !campaign.is_stalled(entry));
    let is_crowded = moving_on.count() >= MOST_NEWCOMERS || entries.len() >= MOST_ENTRIES;
    let crowded = || {
        Waiting::new(
            WaitReason::Node,
            format!("{} has {} replacements under way", group.name(), entries.len()),
        )
    };
    backing_off(world, group)
        .or_else(|| rolling_out(group))
        .or_else(|| is_crowded.then(crowded))
}

/// A newcomer is first known by its age, so the Machines of a rollout would pass for them.
pub fn rolling_out(group: &NodeGroup) -> Option<Waiting> {
    let is_rolling = group.is_held_for(HoldReason::Rollout);
    is_rolling.then(|| Waiting::new(WaitReason::ClusterApi, format!("it is rolling out {}", group.name())))
}

pub fn backing_off(world: &World, group: &NodeGroup) -> Option<Waiting> {
    let failure = group.deployment.replacements.failure.as_ref()?;
    let retry_at = failure.retry_at();
    (world.management_now() < retry_at).then(|| {
        Waiting::new(
            WaitReason::Retry,
            format!("{}; the next try is at {retry_at:.0}", failure.cause),
        )
    })
}

fn blocks(group: &NodeGroup) -> impl Iterator<Item = &Limit> {
    let limits = group.limits.iter();
    limits.filter(|limit| limit.nodes == Some(0) && !limit.name.is_a_set_size())
}

pub fn no_room(group: &NodeGroup) -> Waiting {
    let Some(limit) = blocks(group).next() else {
        return Waiting::new(WaitReason::Room, "maxSurge and maxUnavailable allow no more at once");
    };
    let reason = match limit.name {
        LimitName::Held => WaitReason::Hold,
        LimitName::Provider => WaitReason::ClusterApi,
        LimitName::Template => WaitReason::Host,
        _ => WaitReason::Room,
    };
    Waiting::new(
        reason,
        format!("{} has no room, by {}: {}", group.name(), limit.name, limit.detail),
    )
}

/// The group that will have room once the old Machine has gone, if the groups may be short of it meanwhile.
fn by_removing_first<'a>(
    world: &World,
    campaign: &Campaign<'a>,
    candidate: &Candidate<'a>,
) -> Result<&'a NodeGroup, Waiting> {
    let places = places(world, campaign, candidate)?;
    if short(campaign, candidate) >= campaign.max_unavailable {
        return Err(no_room(places[0]));
    }
    let freed = Snapshot::build(what_if::without_machine(world, candidate.group, candidate.member));
    let has_room = |group: &&NodeGroup| freed.group(&group.id).is_some_and(|group| group.room_for_surge() > 0);
    places.iter().copied().find(has_room).ok_or_else(|| no_room(places[0]))
}

/// What counts against `maxUnavailable` when this Machine is to go first: the ready Nodes that the groups lack, or
/// are about to.
pub fn short(campaign: &Campaign<'_>, old: &Candidate<'_>) -> u32 {
    // One that is not ready takes no Node with it. If others like it counted, each would wait for the rest for ever.
    if !old.member.is_ready() {
        return count(entries(campaign).filter(|entry| entry.stage != Stage::Surge));
    }
    let of_group = |group: &&NodeGroup| {
        let ready = count(group.staying().filter(|member| member.is_ready()));
        let owed = count(group.deployment.replacements.in_stage(Stage::Owed));
        group.deployment.replicas.saturating_sub(ready).saturating_add(owed)
    };
    campaign.groups.iter().map(of_group).fold(0, u32::saturating_add)
}
