//! What belonging to a pool does to a group: one size for all, and growth only in the current host groups.

pub mod ownership;
pub mod problems;
pub mod spread;

use std::collections::BTreeMap;

use self::spread::{OnHost, Spread};
use super::{
    advice::to_end_a_contest,
    group::ClusterContext,
    holds::{Hold, HoldReason, allow_writing},
    newcomers::pins_sizes,
    problems::rival_manager,
};
use crate::model::{
    base::{
        ids::{HostName, ObjectKey},
        limit_name::LimitName,
        units::count,
    },
    capacity::{
        budget::{BudgetKey, BudgetUse},
        check::{Check, Verdict},
    },
    observed::{objects::MachineDeployment, pool::PoolSettings, replacements::Stage, world::World},
    resolve::{
        links::MachineLinks,
        pools::{Pool, PoolMember, PoolState, Role},
    },
};

/// A group's place in its pool.
#[derive(Clone, Debug)]
pub struct Membership {
    pub pool: String,
    pub role: Role,
    pub host: Option<HostName>,
    /// The pool's source or its annotation is gone.
    pub has_ended: bool,
    pub is_pool_over_its_maximum: bool,
    /// What it adds to the pool's size.
    pub size: u32,
}

/// What a pool puts in place of a group's own size annotations.
pub struct Terms {
    pub membership: Membership,
    /// A replacement is under way somewhere in the pool.
    pub is_pinned: bool,
    pub max: u32,
    /// The pool's workers on its host.
    pub peers: u32,
    pub checks: Vec<(LimitName, Check)>,
    pub holds: Vec<Hold>,
}

impl Terms {
    pub fn may_grow(&self) -> bool {
        self.membership.role == Role::Current
    }
}

pub type MachinesByDeployment<'a> = BTreeMap<Option<&'a ObjectKey>, Vec<MachineLinks>>;

/// The terms of each member, by its key.
pub fn terms<'a>(
    pool: &'a Pool,
    machines: &MachinesByDeployment<'_>,
    spread: &Spread,
    cluster: &ClusterContext<'_>,
) -> Vec<(&'a ObjectKey, Terms)> {
    let ClusterContext { world, staying, .. } = *cluster;
    // Otherwise cluster-autoscaler's first scan would put the whole minimum into the source, on one host. But where
    // the groups cannot be made, as without the rights or in a dry run, the source is the ordinary group that it was.
    let is_getting_its_groups = allow_writing(cluster.holds) && pool.awaits_a_group(world);
    if !pool.has_host_groups() && !is_getting_its_groups {
        return Vec::new();
    }
    let size_of = |member: &PoolMember| {
        let machines = machines.get(&Some(&member.deployment.meta.key));
        size(&member.deployment, machines.map_or(&[], Vec::as_slice), world)
    };
    // The new Machine of a replacement counts only once the old one is on its way out.
    let surge_of = |member: &PoolMember| {
        let entries = member.deployment.replacements.entries.iter();
        count(entries.filter(|entry| staying.contains(&entry.old)))
    };
    let sizes = Vec::from_iter(
        pool.members
            .iter()
            .map(|member| size_of(member).saturating_sub(surge_of(member))),
    );
    let total = sizes.iter().copied().fold(0, u32::saturating_add);
    let is_pinned = pool.members.iter().any(|member| pins_sizes(&member.deployment, world));

    let of_member = |(member, size): (&'a PoolMember, &u32)| {
        let settings = pool.active().map(|active| &active.settings);
        let on_its_host = member.host.as_ref().map(|host| spread.on(host)).unwrap_or_default();
        let checks = match settings.filter(|_| member.role == Role::Current) {
            Some(settings) => size_checks(&pool.name, settings, total, on_its_host),
            None if member.role == Role::Source && !is_getting_its_groups => {
                vec![without_any_group(pool, world).unwrap_or_else(|| (LimitName::PoolSize, closed(pool, member.role)))]
            }
            None => vec![(LimitName::PoolSize, closed(pool, member.role))],
        };
        let terms = Terms {
            membership: Membership {
                pool: pool.name.clone(),
                role: member.role,
                host: member.host.clone(),
                has_ended: pool.has_ended(),
                is_pool_over_its_maximum: settings.is_some_and(|settings| total > settings.max),
                size: *size,
            },
            is_pinned,
            max: settings
                .map_or(0, |settings| settings.max)
                .max(member.deployment.replicas),
            peers: on_its_host.workers,
            checks,
            holds: holds(pool, member, world),
        };
        (&member.deployment.meta.key, terms)
    };
    pool.members.iter().zip(&sizes).map(of_member).collect()
}

/// Machines on a lost host do not count, so that the pool can make up for them elsewhere.
fn size(deployment: &MachineDeployment, machines: &[MachineLinks], world: &World) -> u32 {
    let is_stranded = |links: &&MachineLinks| !links.machine.meta.deleting && links.is_on_a_lost_host(&world.pve);
    let owed = count(deployment.replacements.in_stage(Stage::Owed));
    let wanted = world.replicas_of(deployment).saturating_add(owed);
    wanted.saturating_sub(count(machines.iter().filter(is_stranded)))
}

fn size_checks(pool: &str, settings: &PoolSettings, total: u32, on_its_host: OnHost) -> Vec<(LimitName, Check)> {
    let max = settings.max;
    let left = max.saturating_sub(total);
    let budget = BudgetUse::new(BudgetKey::Pool(pool.to_owned()), left.into(), 1);
    let of_pool = Check::new(
        Verdict::Uses(budget),
        match left {
            0 => format!("pool {pool} is at its maximum of {max}"),
            _ => format!("pool {pool} has {total}, and its maximum is {max}"),
        },
    );
    let mut checks = vec![(
        LimitName::PoolSize,
        of_pool.with_fix("Raise the max-size annotation of the pool's source."),
    )];
    if let Some(max) = settings.max_per_host {
        // A move can be given up, so one that is leaving still counts.
        let on_its_host = on_its_host.workers.saturating_add(on_its_host.leaving);
        let left = max.saturating_sub(on_its_host);
        let of_host = Check::new(
            Verdict::Cap(left),
            format!("the pool has {on_its_host} on this host, and pool-max-per-host is {max}"),
        );
        checks.push((
            LimitName::MaxSize,
            of_host.with_fix("Raise the source's pool-max-per-host annotation."),
        ));
    }
    checks
}

/// With no host group that could grow, the source has to say why the pool does not.
fn without_any_group(pool: &Pool, world: &World) -> Option<(LimitName, Check)> {
    let active = pool.active().filter(|_| !pool.has_a_current_group())?;
    let left_out = problems::left_out(active, world);
    let why = left_out.first().map(|(_, problem)| format!(": {}", problem.message));
    let detail = format!(
        "pool {} has no group of its revision on any host{}",
        pool.name,
        why.unwrap_or_default()
    );
    let fix = "`pve-autoscaler status` has the fix for each host.";
    Some((LimitName::Template, Check::block(detail, fix)))
}

fn closed(pool: &Pool, role: Role) -> Check {
    let name = &pool.name;
    let why = match role {
        _ if pool.active().is_none() => format!("pool {name} is gone, or cannot be read"),
        Role::Outdated => format!("it is of an earlier revision of pool {name}"),
        Role::Departed => format!("its host has left pool {name}"),
        Role::Edited => format!("it was edited, and is no longer what pool {name} made"),
        Role::Superseded => format!("a newer group of pool {name} grows on its host"),
        Role::Source | Role::HandMade | Role::Current => format!("the host groups of pool {name} grow in its place"),
    };
    Check::new(Verdict::Cap(0), why)
}

/// What would hold the source as an ordinary group holds the whole pool.
fn holds(pool: &Pool, member: &PoolMember, world: &World) -> Vec<Hold> {
    let mut holds = Vec::new();
    // The source has these two holds by itself, and its own problem says what is wrong.
    if member.role != Role::Source {
        if let PoolState::Faulty { why, .. } = &pool.state {
            let message = format!("pool {} cannot be read: {why}", pool.name);
            holds.push(Hold::new(HoldReason::Unreadable, message, "Correct its source."));
        }
        if pool.source().is_some_and(|source| source.paused) {
            let message = format!("the source of pool {} is paused", pool.name);
            holds.push(Hold::new(HoldReason::Paused, message, "Unpause it."));
        }
    }
    // It would put back each Machine that cluster-autoscaler removes, on top of those that the host groups have.
    if let Some(manager) = rival_manager(&member.deployment, world.now).filter(|_| member.host.is_none()) {
        holds.push(Hold::new(
            HoldReason::Contested,
            format!("field manager {manager} sets its replicas"),
            to_end_a_contest(&member.deployment),
        ));
    }
    holds
}
