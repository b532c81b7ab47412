//! The Machines that a group has been given in order to replace others.
//!
//! Raising `replicas` does not say which Machine it brings, and cluster-autoscaler may raise it too. But the replicas of
//! a group are all alike. So each replacement takes one new Machine for its own, and writes its UID into the record.

use std::{collections::BTreeSet, iter, time::Duration};

use foldhash::HashSet;

use super::member::Member;
use crate::model::{
    base::{ids::Uid, units::count},
    observed::{
        objects::MachineDeployment,
        replacements::{Replacement, Stage},
        world::World,
    },
    resolve::{links::MachineLinks, owners::Owners},
};

/// A drain that never ends must not stop scale-down for ever.
const LONGEST_PIN: Duration = Duration::from_secs(1800);

#[derive(Clone, Debug, Default)]
pub struct Newcomers {
    /// The replacements that need a new Node, in the record's order.
    pub awaited: Vec<Awaited>,
    /// What cluster-autoscaler is not told of. It takes replicas that it did not ask for, and that have no Node, for a
    /// mistake. It then tries to undo them, and skips the rest of each loop.
    pub hidden_machines: BTreeSet<Uid>,
    pub hidden_replicas: u32,
}

#[derive(Clone, Debug)]
pub struct Awaited {
    /// As it is recorded, which can be behind `newcomer`.
    pub entry: Replacement,
    pub newcomer: Newcomer,
}

#[derive(Clone, Debug)]
pub enum Newcomer {
    /// Cluster API has yet to make its Machine.
    EmptyReplica,
    /// It has never been ready, so it runs no pods and may be undone.
    Starting(Member),
    /// It has been ready, so it is an ordinary worker, even if it is not ready just now.
    Worker(Member),
    /// Somebody has taken its replica away.
    Lost,
}

impl Newcomer {
    fn of(member: &Member, was_recorded_ready: bool) -> Self {
        if was_recorded_ready || member.may_have_been_ready() {
            Self::Worker(member.clone())
        } else {
            Self::Starting(member.clone())
        }
    }

    pub fn member(&self) -> Option<&Member> {
        match self {
            Self::Starting(member) | Self::Worker(member) => Some(member),
            Self::EmptyReplica | Self::Lost => None,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.member().is_some_and(Member::is_ready)
    }
}

impl Awaited {
    /// The entry as it should be recorded, if that says more than it does.
    pub fn news(&self) -> Option<Replacement> {
        let member = self.newcomer.member()?;
        let is_named = self.entry.newcomer.as_ref() == Some(member.uid());
        let current = Replacement {
            newcomer: Some(member.uid().clone()),
            newcomer_name: self.entry.newcomer_name.clone().filter(|_| is_named),
            was_ready: member.is_ready() || (is_named && self.entry.was_ready),
            ..self.entry.clone()
        };
        (current != self.entry).then_some(current)
    }
}

/// The cluster's Machines that are not being removed. With no replacement under way, nobody asks.
pub fn staying<'a>(machines: &'a [MachineLinks], owners: &Owners<'_>, world: &World) -> HashSet<&'a Uid> {
    let mut deployments = world.inventory.machine_deployments.values();
    if deployments.all(|deployment| deployment.replacements.entries.is_empty()) {
        return HashSet::default();
    }
    let is_staying = |links: &&MachineLinks| {
        let meta = &links.machine.meta;
        let deployment = owners.deployment_of(&links.machine);
        !meta.deleting && deployment.is_some_and(|deployment| !deployment.pending_removals.machines.contains(&meta.uid))
    };
    machines
        .iter()
        .filter(is_staying)
        .map(|links| &links.machine.meta.uid)
        .collect()
}

/// Whether cluster-autoscaler must remove nothing for now. It would take the idle newcomer for spare room, and remove
/// an unrelated node whose pods fit there.
pub fn pins_sizes(deployment: &MachineDeployment, world: &World) -> bool {
    let is_recent = |entry: &Replacement| world.api_clocks.management.age(world.now, entry.since) < LONGEST_PIN;
    deployment.replacements.entries.iter().any(is_recent)
}

impl Newcomers {
    pub fn assess(deployment: &MachineDeployment, members: &[Member], staying: &HashSet<&Uid>) -> Self {
        let is_awaited = |entry: &&Replacement| match entry.stage {
            Stage::Surge => staying.contains(&entry.old),
            Stage::Owed => false,
            Stage::Refill => true,
        };
        let entries = Vec::from_iter(deployment.replacements.entries.iter().filter(is_awaited));
        let present = || members.iter().filter(|member| !member.is_being_removed());
        let named = |entry: &Replacement| present().find(|member| entry.newcomer.as_ref() == Some(member.uid()));
        let lacking = Vec::from_iter(entries.iter().copied().filter(|entry| named(entry).is_none()));
        let mut unnamed = choose(deployment, members, &lacking).into_iter();

        let mut newcomers = Self::default();
        for entry in entries {
            let newcomer = match named(entry) {
                Some(member) => Newcomer::of(member, entry.was_ready),
                None => match unnamed.next() {
                    // A health check deletes a Machine and leaves its replica, whose next Machine takes over. One that
                    // is a worker already may be anybody's.
                    Some(Newcomer::Worker(_)) if entry.newcomer.is_some() => Newcomer::Lost,
                    chosen => chosen.unwrap_or(Newcomer::Lost),
                },
            };
            match &newcomer {
                Newcomer::EmptyReplica => newcomers.hidden_replicas += 1,
                Newcomer::Starting(member) if !member.has_joined() => {
                    newcomers.hidden_machines.insert(member.uid().clone());
                }
                _ => {}
            }
            let entry = entry.clone();
            newcomers.awaited.push(Awaited { entry, newcomer });
        }
        newcomers
    }

    /// Of the replacement for this old Machine.
    pub fn for_old(&self, old: &Uid) -> Option<&Awaited> {
        self.awaited.iter().find(|awaited| awaited.entry.old == *old)
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.awaited.iter().filter_map(|awaited| awaited.newcomer.member())
    }

    pub fn hides(&self, member: &Member) -> bool {
        self.hidden_machines.contains(member.uid())
    }
}

/// Newcomers for the replacements that have none, the oldest first.
///
/// Whatever is not ready yet may be ours, so that is taken first. A ready worker could be cluster-autoscaler's, or have
/// stood for another old Machine already. It is ours for sure only once nothing else is still to come.
fn choose(deployment: &MachineDeployment, members: &[Member], lacking: &[&Replacement]) -> Vec<Newcomer> {
    let Some(earliest) = lacking.iter().map(|entry| entry.since).min() else {
        return Vec::new();
    };
    let present = || members.iter().filter(|member| !member.is_being_removed());
    let entries = &deployment.replacements.entries;
    let is_free = |member: &&Member| {
        let is_named = entries
            .iter()
            .any(|entry| entry.newcomer.as_ref() == Some(member.uid()));
        // A Machine's time is rounded down to the second.
        !is_named && member.machine.meta.created.as_second() >= earliest.as_second()
    };
    let (mut workers, mut starting): (Vec<_>, Vec<_>) = present()
        .filter(is_free)
        .partition(|member| member.may_have_been_ready());
    // A failure comes first, so that we are the ones to undo it and to back off.
    starting.sort_by_key(|member| (member.failure.is_none(), member.machine.meta.created));
    workers.sort_by_key(|member| (member.is_ready(), member.machine.meta.created));
    let empty_replicas = deployment.replicas.saturating_sub(count(present()));

    let of_member = |member| Newcomer::of(member, false);
    let by_doubt = starting
        .into_iter()
        .map(of_member)
        .chain(iter::repeat_n(Newcomer::EmptyReplica, empty_replicas as usize))
        .chain(workers.into_iter().map(of_member));
    let mut chosen = Vec::from_iter(by_doubt.take(lacking.len()));
    chosen.sort_by_key(|newcomer| {
        let created = newcomer.member().map(|member| member.machine.meta.created);
        (created.is_none(), created)
    });
    chosen
}
