//! A pool as people see it: one thing, whatever groups it is made of. Part of the format of `/status.json`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::{
    base::{
        ids::HostName,
        limit_name::LimitName,
        units::{count, counted},
    },
    groups::{group::NodeGroup, member::Member, pools::problems::left_out},
    observed::{notes::Duty, replacements::Replacement, world::World},
    plan::{
        moves,
        pool::{self, is_upgrading},
        replacement::{Next, WaitReason},
        what_if,
    },
    resolve::pools::{Pool, PoolState, Role},
    snapshot::Snapshot,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolReport {
    pub name: String,
    pub state: State,
    /// `None` unless it is active.
    pub min: Option<u32>,
    pub max: Option<u32>,
    /// What counts against `max`.
    pub size: u32,
    pub ready: u32,
    /// Its Machines by Kubernetes version.
    pub versions: BTreeMap<String, u32>,
    pub hosts: Vec<PoolHostReport>,
    pub left_out: Vec<LeftOut>,
    pub upgrade: Option<Upgrade>,
    pub moves: Option<Moves>,
    /// None of its groups has room, though its sizes would let it grow.
    pub blocked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum State {
    Active,
    Unreadable,
    Abandoned,
}

/// A host on which the pool grows, or has Machines, or would grow if it were up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolHostReport {
    pub name: HostName,
    pub standing: Standing,
    /// The one that grows there, or else one that has Machines there. Empty if there is neither.
    pub group: String,
    /// The group does not exist yet, and this is what it would offer.
    pub planned: bool,
    /// Of the whole pool, on this host.
    pub machines: u32,
    pub headroom: u32,
    pub binding_limit: Option<LimitName>,
}

/// What a host is to a pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Standing {
    #[default]
    Used,
    Offline,
    /// It has left the PVE cluster.
    Gone,
    /// The pool has Machines there, and no group that grows.
    Unused,
}

impl Standing {
    pub fn is_lost(self) -> bool {
        matches!(self, Self::Offline | Self::Gone)
    }
}

impl PoolHostReport {
    /// `preview` has the groups that are yet to be made.
    fn of_all(pool: &Pool, groups: &[&NodeGroup], world: &World, preview: &Snapshot) -> Vec<Self> {
        let pve = &world.pve;
        let mut machines: BTreeMap<&HostName, Vec<&NodeGroup>> = BTreeMap::new();
        for group in groups {
            for host in group.members.iter().filter_map(|member| member.settled_host(pve)) {
                machines.entry(host).or_default().push(group);
            }
        }
        let current = preview
            .groups_of(pool)
            .filter(|group| pool::has_role(group, Role::Current));
        let growing = BTreeMap::from_iter(current.filter_map(|group| Some((group.pool_host()?, group))));
        let wanted = pool.active().into_iter().flat_map(|active| &active.hosts);
        let offline = wanted.map(|host| &host.name).filter(|host| pve.is_offline(host));
        let hosts = BTreeSet::from_iter(machines.keys().chain(growing.keys()).copied().chain(offline));

        let report = |host: &HostName| {
            let grows = growing.get(host).copied();
            let there = machines.get(host).map_or(&[][..], Vec::as_slice);
            let group = grows.or(there.first().copied());
            Self {
                name: host.clone(),
                standing: match grows {
                    _ if pve.has_left(host) => Standing::Gone,
                    _ if pve.is_offline(host) => Standing::Offline,
                    Some(_) => Standing::Used,
                    None => Standing::Unused,
                },
                group: group.map(|group| group.name().to_owned()).unwrap_or_default(),
                planned: grows.is_some_and(|grows| groups.iter().all(|group| group.id != grows.id)),
                machines: count(there.iter()),
                headroom: grows.map_or(0, |group| group.headroom),
                binding_limit: grows.and_then(NodeGroup::binding).map(|limit| limit.name),
            }
        };
        hosts.into_iter().map(report).collect()
    }

    /// Such as `room for 3, by storage`.
    pub fn room(&self) -> String {
        match (self.standing, self.binding_limit) {
            (Standing::Used, Some(LimitName::PoolSize)) => {
                format!("room for {}, up to the pool's maximum", self.headroom)
            }
            (Standing::Used, Some(LimitName::MaxSize)) => {
                format!("room for {}, up to pool-max-per-host", self.headroom)
            }
            (Standing::Used, Some(limit)) => format!("room for {}, by {limit}", self.headroom),
            (Standing::Used, None) => format!("room for {}", self.headroom),
            (Standing::Unused, _) => "does not grow".to_owned(),
            (lost, _) => lost.to_string(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeftOut {
    pub host: HostName,
    pub message: String,
    pub fix: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Upgrade {
    /// Machines of earlier revisions, with those that are being drained.
    pub outdated: u32,
    /// Ready Machines of the source's revision.
    pub updated: u32,
    /// `None` if its next step is due.
    pub waiting_for: Option<WaitReason>,
    pub detail: String,
}

/// Of a drain or a rebalancing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Moves {
    /// Machines that are to be moved, or are being drained for it.
    pub left: u32,
    /// `None` if its next step is due.
    pub waiting_for: Option<WaitReason>,
    pub detail: String,
}

pub fn of_all(snapshot: &Snapshot) -> Vec<PoolReport> {
    let preview = with_planned_groups(snapshot);
    let report = |pool| PoolReport::new(pool, snapshot, preview.as_ref().unwrap_or(snapshot));
    snapshot.pools.iter().map(report).collect()
}

/// The cluster once every missing host group has been made. `None` if none is missing.
fn with_planned_groups(snapshot: &Snapshot) -> Option<Snapshot> {
    let mut world = snapshot.world.clone();
    what_if::add_planned_groups(&mut world, &snapshot.pools, &snapshot.world).then(|| Snapshot::build(world))
}

impl PoolReport {
    fn new(pool: &Pool, snapshot: &Snapshot, preview: &Snapshot) -> Self {
        let world = &snapshot.world;
        let is_member = |group: &&NodeGroup| group.deployment.pool_name() == Some(&pool.name);
        let groups = Vec::from_iter(snapshot.groups.iter().filter(is_member));
        let size = |group: &&NodeGroup| {
            group
                .pool
                .as_ref()
                .map_or(group.deployment.replicas, |member| member.size)
        };

        let mut versions = BTreeMap::new();
        for group in &groups {
            for member in &group.members {
                *versions.entry(version(group, member).to_owned()).or_default() += 1;
            }
        }

        let active = pool.active();
        let left_out = active.iter().flat_map(|active| left_out(active, world));
        let size = groups.iter().map(size).fold(0, u32::saturating_add);
        let is_at_its_maximum = active.is_some_and(|active| size >= active.settings.max);
        Self {
            blocked: !pool.has_ended() && !is_at_its_maximum && !pool.awaits_a_group(world) && has_no_room(&groups),
            name: pool.name.clone(),
            state: match pool.state {
                PoolState::Active(_) => State::Active,
                PoolState::Faulty { .. } => State::Unreadable,
                PoolState::Abandoned { .. } => State::Abandoned,
            },
            min: active.map(|active| active.settings.min),
            max: active.map(|active| active.settings.max),
            size,
            ready: count(
                groups
                    .iter()
                    .flat_map(|group| group.staying())
                    .filter(|member| member.is_ready()),
            ),
            versions,
            hosts: PoolHostReport::of_all(pool, &groups, world, preview),
            left_out: left_out
                .map(|(host, problem)| LeftOut {
                    host: host.name.clone(),
                    message: problem.message,
                    fix: problem.fix,
                })
                .collect(),
            upgrade: is_upgrading(snapshot, pool).then(|| Upgrade::new(pool, snapshot)),
            moves: Moves::new(pool, snapshot),
        }
    }

    /// Such as `2 on pv1, 3 on pv2`. `None` if it has no Machine.
    pub fn spread(&self) -> Option<String> {
        let hosts = self.hosts.iter().filter(|host| host.machines > 0);
        let parts = Vec::from_iter(hosts.map(|host| format!("{} on {}", host.machines, host.name)));
        (!parts.is_empty()).then(|| parts.join(", "))
    }

    /// Such as `4 on pv1, 2 on pv2; none on pv3 (storage)`. Each host's figure holds if no other grows.
    pub fn room(&self) -> String {
        if let Some(max) = self.max.filter(|max| self.size >= *max) {
            return format!("none, as the pool is at its maximum of {max}");
        }
        let (open, closed): (Vec<_>, Vec<_>) = self.hosts.iter().partition(|host| host.headroom > 0);
        let open = Vec::from_iter(open.iter().map(|host| format!("{} on {}", host.headroom, host.name)));

        let mut by_cause: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for host in closed {
            let cause = match (host.standing, host.binding_limit) {
                (Standing::Used, Some(LimitName::MaxSize)) => "pool-max-per-host".to_owned(),
                (Standing::Used, Some(limit)) => limit.to_string(),
                (standing, _) => standing.to_string(),
            };
            by_cause.entry(cause).or_default().push(&host.name);
        }
        for host in self.hosts_left_out() {
            by_cause.entry("left out".to_owned()).or_default().push(host);
        }
        let closed = by_cause
            .iter()
            .map(|(cause, hosts)| format!("none on {} ({cause})", hosts.join(", ")));
        let parts = Vec::from_iter((!open.is_empty()).then(|| open.join(", ")).into_iter().chain(closed));
        if parts.is_empty() {
            "none".to_owned()
        } else {
            parts.join("; ")
        }
    }

    /// Those that have no row among its hosts.
    pub fn hosts_left_out(&self) -> impl Iterator<Item = &HostName> {
        let left_out = self.left_out.iter().map(|left_out| &left_out.host);
        left_out.filter(|name| self.hosts.iter().all(|host| host.name != **name))
    }

    /// Such as `size 8 in 2 to 20, 8 ready, 8 on v1.34.0`.
    pub fn summary(&self) -> String {
        let range = match self.min.zip(self.max) {
            Some((min, max)) => format!(" in {min} to {max}"),
            None => format!(" ({})", self.state),
        };
        let versions = self
            .versions
            .iter()
            .filter(|(version, _)| *version != NO_VERSION)
            .map(|(version, machines)| format!(", {machines} on {version}"));
        let lost = self.hosts.iter().filter(|host| host.standing.is_lost());
        let lost = lost.map(|host| format!("; {} is {} with {}", host.name, host.standing, host.machines));
        format!(
            "size {}{range}, {} ready{}",
            self.size,
            self.ready,
            String::from_iter(versions.chain(lost))
        )
    }
}

/// A pool whose every host has reached `pool-max-per-host` is as large as its operator wants it.
fn has_no_room(groups: &[&NodeGroup]) -> bool {
    let meant_to_grow = |group: &&&NodeGroup| group.pool.is_none() || pool::has_role(group, Role::Current);
    let is_content = |group: &&NodeGroup| group.binding().is_some_and(|limit| limit.name.is_a_set_size());
    let mut growing = groups.iter().filter(meant_to_grow).peekable();
    let has_its_size = growing.peek().is_some() && growing.all(is_content);
    !has_its_size && groups.iter().all(|group| group.headroom == 0)
}

/// A Machine that joins from a Secret names no version, and until it has a Node nothing else does.
const NO_VERSION: &str = "no version";

fn version<'a>(group: &'a NodeGroup, member: &'a Member) -> &'a str {
    let set = group.sets.iter().find(|set| member.machine.meta.is_owned_by(&set.meta));
    set.and_then(|set| set.template_spec.version.as_deref())
        .or_else(|| member.node.as_ref()?.kubelet_version.as_deref())
        .unwrap_or(NO_VERSION)
}

impl Upgrade {
    fn new(pool: &Pool, snapshot: &Snapshot) -> Self {
        let machines_of = |role| {
            let groups = snapshot
                .groups_of(pool)
                .filter(move |group| pool::has_role(group, role));
            groups.flat_map(|group| &group.members)
        };
        let (waiting_for, detail) = next_step(pool, snapshot);
        Self {
            outdated: count(
                machines_of(Role::Outdated).filter(|member| member.former_host(&snapshot.world.pve).is_none()),
            ),
            updated: count(machines_of(Role::Current).filter(|member| member.is_ready())),
            waiting_for,
            detail,
        }
    }

    pub fn summary(&self) -> String {
        let next = describe(self.waiting_for, &self.detail);
        format!("{} up to date and {} to replace; {next}", self.updated, self.outdated)
    }
}

impl Moves {
    pub fn new(pool: &Pool, snapshot: &Snapshot) -> Option<Self> {
        let candidates = moves::of_pool(snapshot, pool);
        let entries = snapshot
            .groups_of(pool)
            .flat_map(|group| &group.deployment.replacements.entries);
        let is_leaving =
            |entry: &&Replacement| entry.is_move && candidates.iter().all(|candidate| *candidate.uid() != entry.old);
        let left = count(candidates.iter()).saturating_add(count(entries.filter(is_leaving)));
        (left > 0).then(|| {
            let (waiting_for, detail) = next_step(pool, snapshot);
            Self {
                left,
                waiting_for,
                detail,
            }
        })
    }

    pub fn summary(&self) -> String {
        format!(
            "{} to move; {}",
            counted(self.left, "Machine"),
            describe(self.waiting_for, &self.detail)
        )
    }
}

fn next_step(pool: &Pool, snapshot: &Snapshot) -> (Option<WaitReason>, String) {
    let failure = snapshot
        .world
        .notes
        .failures
        .get(&Duty::Replacing(Some(pool.name.clone())));
    match (pool::next_replacement(snapshot, pool), failure) {
        (Next::Wait(waiting), _) => (Some(waiting.reason), waiting.detail),
        (Next::Step(_), Some(error)) => (Some(WaitReason::Write), format!("its next step keeps failing: {error}")),
        (Next::Step(_) | Next::Done, _) => {
            let name = &pool.name;
            (
                None,
                format!(
                    "its next step is due. If that lasts while cluster-autoscaler runs, the Events of {name} say why"
                ),
            )
        }
    }
}

fn describe(waiting_for: Option<WaitReason>, detail: &str) -> String {
    waiting_for.map_or_else(|| detail.to_owned(), |reason| format!("waiting for {reason}: {detail}"))
}
