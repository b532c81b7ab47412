//! How many of a pool's workers each host has. A worker counts where it runs, whichever group it is in.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::MachinesByDeployment;
use crate::model::{
    base::{
        ids::{HostName, Uid},
        shell::quoted,
        units::count,
    },
    groups::{
        group::{NodeGroup, placement},
        problems::{Problem, ProblemCode},
    },
    observed::{pool::POOL_MAX_SKEW, replacements::Stage, world::World},
    resolve::{
        links::MachineLinks,
        pools::{Pool, PoolMember},
    },
};

#[derive(Clone, Debug, Default)]
pub struct Spread(BTreeMap<HostName, OnHost>);

#[derive(Clone, Copy, Debug, Default)]
pub struct OnHost {
    /// What it has once all that is under way is over.
    pub workers: u32,
    /// On top of those: the workers that are being replaced on another host.
    pub leaving: u32,
}

impl Spread {
    pub fn of(pool: &Pool, machines: &MachinesByDeployment<'_>, world: &World) -> Self {
        let mut replaced_on: HashMap<&Uid, Option<&HostName>> = HashMap::default();
        for member in &pool.members {
            let entries = member.deployment.replacements.entries.iter();
            replaced_on.extend(entries.map(|entry| (&entry.old, member.host.as_ref())));
        }

        let mut spread = Self::default();
        for member in &pool.members {
            let deployment = &member.deployment;
            let home = home_of(member, world);
            let is_staying = |links: &&MachineLinks| {
                let meta = &links.machine.meta;
                !meta.deleting && !deployment.pending_removals.machines.contains(&meta.uid)
            };
            let all = machines.get(&Some(&deployment.meta.key)).into_iter().flatten();
            let staying = Vec::from_iter(all.filter(is_staying));
            for links in &staying {
                let Some(host) = links.settled_host(&world.pve).or(home.as_ref()) else {
                    continue;
                };
                let on_host = spread.0.entry(host.clone()).or_default();
                match replaced_on.get(&links.machine.meta.uid) {
                    None => on_host.workers += 1,
                    // Its replacement stands for it.
                    Some(destination) if *destination == Some(host) => {}
                    Some(_) => on_host.leaving += 1,
                }
            }

            let owed = count(deployment.replacements.in_stage(Stage::Owed));
            let wanted = world.replicas_of(deployment).saturating_add(owed);
            let coming = wanted.saturating_sub(count(staying.iter()));
            if let Some(home) = home.filter(|_| coming > 0) {
                let on_host = spread.0.entry(home).or_default();
                on_host.workers = on_host.workers.saturating_add(coming);
            }
        }
        spread
    }

    pub fn on(&self, host: &HostName) -> OnHost {
        self.0.get(host).copied().unwrap_or_default()
    }

    /// Only the hosts that have some.
    pub fn workers(&self) -> impl Iterator<Item = (&HostName, u32)> {
        let all = self.0.iter().map(|(host, on_host)| (host, on_host.workers));
        all.filter(|(_, workers)| *workers > 0)
    }

    /// If one host's loss would more than halve the pool, and a move would lessen that.
    ///
    /// With `pool-max-skew` the operator has said how uneven it may be.
    pub fn problem(&self, pool: &Pool, groups: &[NodeGroup], world: &World) -> Option<Problem> {
        pool.active().filter(|active| active.settings.max_skew.is_none())?;
        let living = || self.workers().filter(|(host, _)| !world.pve.is_lost(host));
        let all = living().map(|(_, workers)| workers).fold(0, u32::saturating_add);
        let (host, most) = living().find(|(_, workers)| *workers > all / 2)?;
        let would_even_it_out = |group: &NodeGroup| {
            group.living_pool() == Some(&pool.name) && group.peers < most - 1 && group.takes_a_replacement()
        };
        groups.iter().any(would_even_it_out).then(|| {
            Problem::new(
                ProblemCode::PoolConcentrated,
                format!(
                    "pool {} has {most} of its {all} workers on {host}, though another host has room",
                    pool.name
                ),
                format!(
                    "Run `pve-autoscaler rebalance {}`. To keep it even, give its source the annotation {POOL_MAX_SKEW}.",
                    quoted(&pool.name)
                ),
            )
        })
    }
}

/// Where its new Machines go, if that can only be one host.
fn home_of(member: &PoolMember, world: &World) -> Option<HostName> {
    member.host.clone().or_else(|| {
        let [only] = placement(&member.deployment, world).ok()?.hosts.try_into().ok()?;
        Some(only)
    })
}
