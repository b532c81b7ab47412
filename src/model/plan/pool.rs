//! What to write for a pool: its host groups, and the replacement of Machines that are outdated or in the wrong place.

use std::{fmt, time::Duration};

use foldhash::HashSet;
use jiff::Timestamp;

use super::{
    moves,
    replacement::{self, Campaign, Candidate, Next, WaitReason, Waiting},
    shielding::{self, Shielding},
};
use crate::model::{
    base::{
        ids::{Digest, GroupId, HostName, ObjectKey},
        units::age,
    },
    groups::{
        group::NodeGroup,
        holds::{self, HoldReason},
        member::Member,
    },
    observed::{
        inventory::Kind,
        pool::{BOOTSTRAP_SYNCED, Extent, POOL_HOSTS, SYNCED},
        world::World,
    },
    resolve::{
        adoption,
        pools::{
            ActivePool, Pool, PoolMember, PoolState, Role,
            drafts::{Draft, PoolHost},
        },
    },
    snapshot::Snapshot,
};

/// An edit inside a bootstrap template that we do not watch is passed on after this long at most.
const BOOTSTRAP_READ_INTERVAL: Duration = Duration::from_secs(60);

/// By then, the write that made a template has made its group too, or has been given up.
const TEMPLATE_GRACE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub enum Upkeep {
    /// Make whatever is missing of a host group, and pass on what has changed in place.
    Write(Draft),
    /// Pass changes on to a group that no longer grows, and still has Machines.
    PassOn(ObjectKey, Extent),
    /// Fetch the source's bootstrap template, since no watch shows it.
    ReadBootstrap,
    Shield(Shielding),
    Delete(GroupId),
    /// Delete this template, whose group is gone, and with a machine template its bootstrap template. Cluster API
    /// makes the Cluster their owner, so the garbage collector never would.
    Sweep(Kind, ObjectKey),
}

impl fmt::Display for Upkeep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write(draft) => write!(f, "write host group {}", draft.name),
            Self::PassOn(group, _) | Self::Shield(Shielding::Group { group, .. }) => {
                write!(f, "update host group {group}")
            }
            Self::ReadBootstrap => write!(f, "read the bootstrap template"),
            Self::Shield(Shielding::Machine(machine, _)) => write!(f, "label Machine {}", machine.meta.name()),
            Self::Shield(Shielding::Unfinalize(set)) => write!(f, "take a finalizer off MachineSet {set}"),
            Self::Delete(group) => write!(f, "delete host group {group}"),
            Self::Sweep(_, template) => write!(f, "delete template {template}"),
        }
    }
}

pub fn is_upgrading(snapshot: &Snapshot, pool: &Pool) -> bool {
    let mut entries = snapshot
        .groups_of(pool)
        .flat_map(|group| &group.deployment.replacements.entries);
    outdated(snapshot, pool).next().is_some() || entries.any(|entry| !entry.is_move)
}

/// New groups come before deletions, so that a pool is never without any in between.
pub fn upkeep(snapshot: &Snapshot, pool: &Pool) -> Vec<Upkeep> {
    let world = &snapshot.world;
    let is_paused = pool.source().is_some_and(|source| source.paused);
    let is_faulty = matches!(pool.state, PoolState::Faulty { .. });
    if is_paused || is_faulty || !holds::allow_writing(&snapshot.cluster_holds) {
        return Vec::new();
    }

    let drafts = Vec::from_iter(
        pool.active()
            .iter()
            .flat_map(|active| &active.hosts)
            .filter_map(|host| host.draft.as_ref()),
    );
    // Whatever else is written to a group takes the labels out of its template too, so its Machines get them first. A
    // finalizer needs a right of its own, and comes last so that a refusal stops nothing else.
    let is_a_finalizer = |step: &Shielding| matches!(step, Shielding::Unfinalize(_));
    let (finalizers, labels): (Vec<_>, Vec<_>) = shielding::plan(snapshot, pool).into_iter().partition(is_a_finalizer);
    let mut steps = Vec::from_iter(labels.into_iter().map(Upkeep::Shield));
    if let Some(active) = pool.active() {
        steps.extend(is_bootstrap_read_due(pool, active, world).then_some(Upkeep::ReadBootstrap));
        let due = drafts.iter().filter(|draft| needs_writing(draft, pool, active, world));
        steps.extend(due.map(|draft| Upkeep::Write((*draft).clone())));
        steps.extend(snapshot.groups_of(pool).filter_map(|group| passing_on(group, active)));
    }
    let spent = snapshot.groups_of(pool).filter(|group| is_spent(group, pool, world));
    steps.extend(spent.map(|group| Upkeep::Delete(group.id.clone())));

    steps.extend(sweeps(pool, &drafts, world));
    steps.extend(finalizers.into_iter().map(Upkeep::Shield));

    // A stray MachineSet needs its group and its templates to go back to. A new, empty group would scale it to 0.
    for stray in adoption::strays(world) {
        let name = &*stray.group.name;
        steps.retain(|step| match step {
            Upkeep::Write(draft) => draft.name != name || draft.existing(world).is_some(),
            Upkeep::Delete(id) => *id != GroupId::new(&world.policy.namespace, name),
            Upkeep::Sweep(_, template) => template != stray.group,
            Upkeep::PassOn(..) | Upkeep::ReadBootstrap | Upkeep::Shield(_) => true,
        });
    }
    steps
}

fn sweeps(pool: &Pool, drafts: &[&Draft], world: &World) -> Vec<Upkeep> {
    let inventory = &world.inventory;
    let mut sweeps = Vec::new();
    for (kind, template, made_for) in inventory.template_copies() {
        let key = &template.key;
        let is_ours = made_for.pool == pool.name && made_for.cluster == world.policy.cluster;
        // A bootstrap template is left alone like this only if one replica made it while another was sweeping.
        let goes_with_another = kind.is_bootstrap_template() && inventory.proxmox_machine_templates.contains_key(key);
        if !is_ours || template.deleting || goes_with_another {
            continue;
        }
        let is_wanted = drafts.iter().any(|draft| *draft.name == *key.name) || is_in_use(key, world);
        let had_its_group = || inventory.recently_departed(world.now).any(|departed| departed == key);
        if !is_wanted && (had_its_group() || world.age_of(template) >= TEMPLATE_GRACE) {
            sweeps.push(Upkeep::Sweep(kind, key.clone()));
        }
    }
    sweeps
}

/// Somebody may have pointed a MachineDeployment of their own at our template.
fn is_in_use(template: &ObjectKey, world: &World) -> bool {
    world.inventory.machine_deployments.values().any(|deployment| {
        let spec = &deployment.template_spec;
        let mut references = spec.infrastructure.iter().chain(&spec.bootstrap);
        deployment.meta.key == *template || references.any(|reference| reference.key == *template)
    })
}

/// From the watch where we have one, and otherwise as last fetched.
fn bootstrap_digest<'a>(active: &ActivePool, world: &'a World) -> Option<&'a Digest> {
    let watched = world
        .inventory
        .bootstrap_template(&active.source)
        .map(|template| &template.digest);
    watched.or_else(|| fetched_bootstrap(active, world).map(|(digest, _)| digest))
}

fn fetched_bootstrap<'a>(active: &ActivePool, world: &'a World) -> Option<&'a (Digest, Timestamp)> {
    world.notes.pools.get(active.source.meta.name())?.bootstrap.as_ref()
}

fn is_bootstrap_read_due(pool: &Pool, active: &ActivePool, world: &World) -> bool {
    let source = &active.source;
    let inventory = &world.inventory;
    let is_watched = inventory.bootstrap_template(source).is_some() || inventory.lacks_bootstrap_template(source);
    let is_old = fetched_bootstrap(active, world).is_none_or(|(_, at)| age(world.now, *at) >= BOOTSTRAP_READ_INTERVAL);
    source.template_spec.bootstrap.is_some() && !is_watched && pool.has_host_groups() && is_old
}

fn needs_writing(draft: &Draft, pool: &Pool, active: &ActivePool, world: &World) -> bool {
    let inventory = &world.inventory;
    if draft.is_taken(world) || inventory.lacks_bootstrap_template(&active.source) {
        return false;
    }
    let Some(group) = draft.existing(world) else {
        return true;
    };
    let is_current = pool
        .members
        .iter()
        .any(|member| member.deployment.meta.key == group.meta.key && member.role == Role::Current);
    let is_behind = |annotation, wanted: Option<&Digest>| {
        wanted.is_some_and(|wanted| group.annotations.get(annotation).map(String::as_str) != Some(wanted))
    };
    let has_changes = is_behind(SYNCED, active.source.settings_digest.as_ref())
        || is_behind(BOOTSTRAP_SYNCED, bootstrap_digest(active, world));
    let lacks_the_name = draft.original.is_some() && draft.original != group.known_template();
    let lacks_a_template =
        inventory.proxmox_machine_template(group).is_none() || inventory.lacks_bootstrap_template(group);
    is_current && !group.meta.deleting && !group.paused && (has_changes || lacks_the_name || lacks_a_template)
}

fn passing_on(group: &NodeGroup, active: &ActivePool) -> Option<Upkeep> {
    let extent = match group.pool.as_ref()?.role {
        Role::Outdated => Extent::MachineSpec,
        Role::Superseded | Role::Departed => Extent::All,
        _ => return None,
    };
    let deployment = &group.deployment;
    let wanted = active.source.settings_digest.as_ref()?;
    let synced = deployment.annotations.get(SYNCED);
    let is_in_step = [Extent::All, extent]
        .iter()
        .any(|extent| synced == Some(&extent.synced(wanted)));
    let is_due = !is_in_step && !group.members.is_empty() && !deployment.paused && !deployment.meta.deleting;
    is_due.then(|| Upkeep::PassOn(deployment.meta.key.clone(), extent))
}

/// Empty, and never to grow again.
fn is_spent(group: &NodeGroup, pool: &Pool, world: &World) -> bool {
    let deployment = &group.deployment;
    let Some(membership) = &group.pool else { return false };
    let is_over = match (membership.role, pool.active()) {
        // Until its successor exists, it is what remembers the template's name, and what a revert would go back to.
        (Role::Outdated, Some(active)) => {
            let mut hosts = active.hosts.iter();
            let its_host = hosts.find(|host| Some(&host.name) == membership.host.as_ref());
            let has_a_successor =
                |host: &PoolHost| host.draft.as_ref().is_some_and(|draft| draft.existing(world).is_some());
            world.pve.resources.get().is_some() && its_host.is_none_or(has_a_successor)
        }
        (Role::Superseded, _) | (Role::Departed, None) => true,
        // A pattern that matches nothing may be a typing mistake for this very host.
        (Role::Departed, Some(active)) => {
            let has_left_the_cluster = membership.host.as_ref().is_some_and(|host| world.pve.has_left(host));
            has_left_the_cluster || active.unmatched_patterns(world).is_empty()
        }
        _ => false,
    };
    let is_empty = world.replicas_of(deployment) == 0
        && group.members.is_empty()
        && group
            .sets
            .iter()
            .all(|set| set.replicas == 0 && set.observed_replicas == 0)
        && deployment.replacements.entries.is_empty();
    let is_left_alone = deployment.paused
        || deployment.meta.deleting
        || deployment.meta.unreadable.is_some()
        || deployment.annotations.contains_key(POOL_HOSTS);
    is_over && is_empty && !is_left_alone && !is_needed_to_remember(group, pool, world)
}

/// Once the template's host is lost, only the host groups know the template's name. If all of those are on hosts that
/// have left, they stay until a host with a copy has its group.
fn is_needed_to_remember(group: &NodeGroup, pool: &Pool, world: &World) -> bool {
    let pve = &world.pve;
    let original = pool.active().and_then(|active| active.original.as_ref());
    let will_go_on_remembering = |member: &PoolMember| {
        let is_on_a_host = member.host.as_ref().is_some_and(|host| !pve.has_left(host));
        is_on_a_host && member.deployment.known_template().is_some()
    };
    original.is_some_and(|original| pve.is_lost(&original.host))
        && group.deployment.known_template().is_some()
        && !pool.members.iter().any(will_go_on_remembering)
}

/// The Machines of earlier revisions. Those of a host that has left PVE can never be replaced, and hold nothing up.
pub fn outdated<'a>(snapshot: &'a Snapshot, pool: &'a Pool) -> impl Iterator<Item = (&'a NodeGroup, &'a Member)> {
    let groups = snapshot.groups_of(pool).filter(|group| has_role(group, Role::Outdated));
    let machines = groups.flat_map(|group| group.staying().map(move |member| (group, member)));
    machines.filter(|(_, member)| member.former_host(&snapshot.world.pve).is_none())
}

pub fn has_role(group: &NodeGroup, role: Role) -> bool {
    group.pool.as_ref().is_some_and(|membership| membership.role == role)
}

/// The next step of a pool, or with `None` of the groups that are in no pool.
pub fn next_in(snapshot: &Snapshot, pool: Option<&str>) -> Next {
    match pool {
        Some(name) => snapshot
            .pool(name)
            .map_or(Next::Done, |pool| next_replacement(snapshot, pool)),
        None => moves::next_outside_pools(snapshot),
    }
}

/// The next step of the pool's upgrade, drain or rebalancing. They share one `maxSurge`. A pool that cannot be read
/// only winds up what was under way.
pub fn next_replacement(snapshot: &Snapshot, pool: &Pool) -> Next {
    if pool.has_ended() {
        return moves::next_outside_pools(snapshot);
    }
    let (campaign, held_back) = campaign(snapshot, pool);
    match (replacement::next(&snapshot.world, &campaign), held_back) {
        (Next::Done, Some(waiting)) => Next::Wait(waiting),
        (next, _) => next,
    }
}

/// Every Machine of the cluster that is to be replaced.
pub fn candidates(snapshot: &Snapshot) -> Vec<Candidate<'_>> {
    let living = snapshot.pools.iter().filter(|pool| !pool.has_ended());
    let of_pools = living.flat_map(|pool| campaign(snapshot, pool).0.candidates);
    of_pools.chain(moves::outside_pools(snapshot).candidates).collect()
}

/// The one that replaces this group's Machines.
pub fn campaign_of<'a>(snapshot: &'a Snapshot, group: &NodeGroup) -> Campaign<'a> {
    match group.living_pool().and_then(|name| snapshot.pool(name)) {
        Some(pool) => campaign(snapshot, pool).0,
        None => moves::outside_pools(snapshot),
    }
}

/// With why some outdated Machines are no candidates, if any is not.
fn campaign<'a>(snapshot: &'a Snapshot, pool: &'a Pool) -> (Campaign<'a>, Option<Waiting>) {
    let world = &snapshot.world;
    let groups = Vec::from_iter(snapshot.groups_of(pool));
    let current = Vec::from_iter(groups.iter().copied().filter(|group| has_role(group, Role::Current)));
    let mut destinations = current.clone();
    destinations.retain(|group| moves::avoids_draining_hosts(group, world));
    let size = groups
        .iter()
        .flat_map(|group| &group.pool)
        .map(|membership| membership.size)
        .fold(0, u32::saturating_add);
    let strategy = pool.source().map(|source| source.strategy).unwrap_or_default();

    let mut candidates = moves::of_pool(snapshot, pool);
    let moved = HashSet::from_iter(candidates.iter().map(|candidate| candidate.uid().clone()));
    let mut held_back = None;
    for (group, member) in outdated(snapshot, pool).filter(|(_, member)| !moved.contains(&member.machine.meta.uid)) {
        // A worker that has been migrated stays where it runs, if the pool has that host.
        let has_a_group = |host: &&HostName| current.iter().any(|other| other.pool_host() == Some(*host));
        let host = member
            .settled_host(&world.pve)
            .filter(has_a_group)
            .or(group.pool_host());
        let is_on_its_host = |other: &&NodeGroup| other.pool_host() == host;
        let home = current.iter().copied().find(is_on_its_host);

        if strategy.on_delete {
            held_back = Some(Waiting::new(WaitReason::Operator, "the source's strategy is OnDelete"));
        } else if let Some(why) = host
            .filter(|_| home.is_none())
            .and_then(|host| why_it_keeps_its_machines(host, pool.active()?, world))
        {
            held_back = Some(Waiting::new(WaitReason::Host, why));
        } else {
            let mut candidate = Candidate::new(world, group, member, &destinations);
            candidate.home = candidate.to.iter().copied().find(is_on_its_host);
            candidates.push(candidate);
        }
    }

    let source = groups.iter().find(|group| has_role(group, Role::Source));
    let campaign = Campaign {
        pause: source.and_then(|source| pause(source, world)),
        max_surge: strategy.max_surge(size),
        max_unavailable: strategy.max_unavailable(size),
        groups,
        destinations,
        candidates,
    };
    (campaign, held_back)
}

/// Of a host with no group of the new revision. `None` if it has left the pool, so that they go elsewhere.
fn why_it_keeps_its_machines(host: &str, active: &ActivePool, world: &World) -> Option<String> {
    // Otherwise a template that only one host has yet would pile every Machine onto that host.
    if active.settings.wants(host) {
        return Some(format!(
            "{host} has no group of the new revision, so it keeps its Machines"
        ));
    }
    let pattern = *active.unmatched_patterns(world).first()?;
    Some(format!(
        "{host} keeps its Machines, as {pattern} in {POOL_HOSTS} matches no host and may be a typing mistake for it"
    ))
}

/// Cluster API rolls the source's own Machines by the same `maxSurge`. We go first only once it has got stuck.
fn pause(source: &NodeGroup, world: &World) -> Option<Waiting> {
    if source.deployment.paused {
        return Some(Waiting::new(WaitReason::Operator, "the source is paused"));
    }
    if source.is_held_for(HoldReason::WrongOwner) {
        return Some(Waiting::new(
            WaitReason::Hold,
            "the source has adopted a host group's MachineSet",
        ));
    }
    let is_stuck = |member: &Member| {
        let is_overdue =
            member.machine.node_ref.is_none() && world.age_of(&member.machine.meta) >= world.policy.replacement_timeout;
        member.failure.is_some() || is_overdue
    };
    let is_rolling = source.is_held_for(HoldReason::Rollout) && !source.members.is_empty();
    (is_rolling && !source.staying().any(is_stuck)).then(|| {
        Waiting::new(
            WaitReason::ClusterApi,
            format!("it is rolling the Machines that {} still has", source.name()),
        )
    })
}
