//! How many more workers fit.
//!
//! It adds finished VMs to a copy of the world, and asks the model again after each round. So the answers obey every
//! limit, and every budget that groups or clusters share.

use std::{collections::BTreeMap, sync::Arc};

use super::{replacement::no_room, what_if};
use crate::model::{
    base::{
        ids::{GroupId, HostName, ObjectKey},
        limit_name::LimitName,
        units::Bytes,
    },
    capacity::budget::sharing::{self, Sharer},
    groups::group::NodeGroup,
    observed::{annotations::MAX_SIZE, objects::MachineDeployment, pool::POOL_MAX_PER_HOST, world::World},
    snapshot::Snapshot,
};

/// Counting stops here.
pub const MOST_COUNTED: u32 = 1000;

/// What is `None` stays as the group has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct VmSize {
    pub vcpus: Option<u32>,
    pub memory: Option<Bytes>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filling {
    pub by_host: BTreeMap<HostName, u32>,
    /// What stops each of the groups in the end.
    pub limits: Vec<LimitName>,
}

impl Filling {
    pub fn total(&self) -> u32 {
        self.by_host.values().sum()
    }
}

/// Fills some groups together, until none has room. They are of the pool `name`, or are the one group of that name.
pub fn fill(mut world: World, cluster: &ObjectKey, name: &str, groups: &[GroupId]) -> Filling {
    let is_concerned = |found: &MachineDeployment| found.meta.name() == name || found.pool_name() == Some(name);
    let mut filling = Filling::default();
    loop {
        let snapshot = Snapshot::of_some(what_if::as_cluster(&world, cluster), is_concerned);
        let groups = Vec::from_iter(groups.iter().filter_map(|id| snapshot.group(id)));
        let sharers = groups.iter().map(|group| Sharer {
            demand: &group.demand,
            headroom: group.headroom,
        });
        let shares = sharing::divide(&Vec::from_iter(sharers), 0);

        let before = filling.total();
        for (group, share) in groups.iter().zip(shares) {
            // With several hosts, each VM changes which one the provider picks next.
            let at_once = if group.hosts.len() == 1 { share } else { share.min(1) };
            for _ in 0..at_once.min(MOST_COUNTED - filling.total()) {
                let Some(host) = what_if::add_worker(&mut world, &snapshot, group) else {
                    break;
                };
                *filling.by_host.entry(host).or_default() += 1;
            }
        }
        if filling.total() == before {
            filling.limits = groups.iter().filter_map(|group| Some(group.binding()?.name)).collect();
            filling.limits.sort_by_key(|limit| limit.precedence());
            filling.limits.dedup();
            return filling;
        }
    }
}

/// So that only the hosts limit these groups.
pub fn lift_sizes(world: &mut World, groups: &[&NodeGroup]) {
    for group in groups {
        if let Some(deployment) = world.inventory.machine_deployments.get_mut(&group.deployment.meta.key) {
            let annotations = &mut Arc::make_mut(deployment).annotations;
            annotations.remove(POOL_MAX_PER_HOST);
            annotations.insert(MAX_SIZE.to_owned(), i32::MAX.to_string());
        }
    }
}

pub fn resize(world: &mut World, group: &NodeGroup, size: VmSize) {
    let reference = group.deployment.template_spec.infrastructure.as_ref();
    let templates = &mut world.inventory.proxmox_machine_templates;
    let Some(template) = reference.and_then(|reference| templates.get_mut(&reference.key)) else {
        return;
    };
    let spec = &mut Arc::make_mut(template).spec;
    spec.memory = size.memory.or(spec.memory);
    if size.vcpus.is_some() {
        spec.sockets = Some(1);
        spec.cores = size.vcpus;
    }
}

pub fn why_it_takes_none(group: &NodeGroup) -> String {
    let maximum = group.limits.iter().find(|limit| limit.name == LimitName::MaxSize);
    match maximum.filter(|_| group.is_at_its_maximum()) {
        Some(limit) => format!("{} has no room, by {}: {}", group.name(), limit.name, limit.detail),
        None => no_room(group).detail,
    }
}
