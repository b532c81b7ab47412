//! What a removal has left behind: a VM with no Machine, or a Node with neither. We print the command, and delete nothing.

use foldhash::HashSet;

use super::problems::{Problem, ProblemCode};
use crate::model::{
    base::shell::quoted,
    observed::{neighbours::NeighbourSight, pve::Resources, world::World},
    resolve::{
        links::MachineLinks,
        pools::{Pool, drafts},
    },
};

/// The rest show once these have been dealt with.
const MOST_SHOWN: usize = 10;

/// `machines` are the cluster's own.
pub fn of_cluster(world: &World, machines: &[MachineLinks], pools: &[Pool]) -> Vec<Problem> {
    let World {
        inventory,
        pve,
        policy,
        now,
        ..
    } = world;
    // What seems to be missing may only be out of our sight just now.
    // A restore or a move pauses the Cluster while its objects come back one by one.
    let is_paused = inventory
        .clusters
        .get(&policy.cluster)
        .is_some_and(|cluster| cluster.paused);
    let sees_every_machine = inventory.required_outage().is_none()
        && !matches!(inventory.neighbours, NeighbourSight::Failing(_))
        && !is_paused;
    let resources = pve
        .resources
        .within(policy.cluster_max_age(), *now)
        .filter(|_| sees_every_machine && inventory.is_usable());
    let Some((resources, read)) = resources.zip(pve.resources.at()) else {
        return Vec::new();
    };

    let mut with_a_machine = HashSet::from_iter(inventory.proxmox_machines.keys().map(|key| &*key.name));
    with_a_machine.extend(inventory.machines.keys().map(|key| &*key.name));
    with_a_machine.extend(inventory.machines_departed_since(read));
    let is_orphaned = |name: &str| !with_a_machine.contains(name) && is_named_like_ours(name, world, pools);

    let mut problems = vms(world, resources, &is_orphaned);
    if pve.saw_every_guest(&pve.resources) && inventory.nodes.values().any(|node| !node.ready) {
        problems.extend(nodes(world, machines, resources, &is_orphaned));
    }
    problems
}

fn vms(world: &World, resources: &Resources, is_orphaned: &impl Fn(&str) -> bool) -> Vec<Problem> {
    let guests = resources.guests.iter().filter(|(_, row)| row.lock.is_none());
    let named = guests.filter_map(|(vmid, row)| Some((vmid, &row.host, row.name.as_deref()?)));
    let orphans = named.filter(|(vmid, _, name)| is_orphaned(name) && !resources.templates.contains(vmid));
    let problem = |(vmid, host, name)| {
        // As after a restore from a backup that is older than the worker.
        let mut nodes = world.inventory.nodes.keys();
        let node = nodes.find(|node| without_domain(&node.name) == name);
        let first = node.map_or_else(String::new, |node| {
            format!(
                "It is still a Node. First move the data of its local volumes, and run \
                 `kubectl drain {} --ignore-daemonsets` in the workload cluster. ",
                quoted(&node.name)
            )
        });
        Problem::new(
            ProblemCode::OrphanedVm,
            format!("guest {vmid} ({name}) on {host} is named like a Machine of this cluster, and has none"),
            format!(
                "{first}If it is no other cluster's either, and has no data that you need, run on {host}: \
                 `qm stop {vmid} && qm destroy {vmid} --purge`. To keep it, give it another name."
            ),
        )
    };
    orphans.take(MOST_SHOWN).map(problem).collect()
}

fn nodes(
    world: &World,
    machines: &[MachineLinks],
    resources: &Resources,
    is_orphaned: &impl Fn(&str) -> bool,
) -> Vec<Problem> {
    let has_a_vm = |name: &str| resources.guests.values().any(|row| row.name.as_deref() == Some(name));
    let has_a_machine = |name: &str| {
        machines
            .iter()
            .any(|links| links.node.as_ref().is_some_and(|node| node.meta.name() == name))
    };
    let unready = world
        .inventory
        .nodes
        .values()
        .filter(|node| !node.ready && !node.meta.deleting)
        .map(|node| node.meta.name());
    let orphans = unready.filter(|name| {
        let short = without_domain(name);
        is_orphaned(short) && !has_a_vm(short) && !has_a_machine(name)
    });
    let problem = |name| {
        Problem::new(
            ProblemCode::OrphanedNode,
            format!("Node {name} has neither a Machine nor a VM"),
            format!("In the workload cluster: kubectl delete node {}", quoted(name)),
        )
    };
    orphans.take(MOST_SHOWN).map(problem).collect()
}

fn without_domain(node: &str) -> &str {
    node.split('.').next().unwrap_or(node)
}

/// Cluster API names a Machine `<MachineDeployment>-<five letters>-<five letters>`. A host group is often gone by the
/// time that its last VM is found, so its name only has to be one that a pool would give.
fn is_named_like_ours(name: &str, world: &World, pools: &[Pool]) -> bool {
    let Some(group) = without_random_part(name).and_then(without_random_part) else {
        return false;
    };
    let deployment = world
        .inventory
        .machine_deployments
        .get(&world.policy.cluster.sibling(group));
    match deployment {
        Some(deployment) => deployment.cluster == world.policy.cluster,
        None => pools.iter().any(|pool| {
            world
                .pve
                .host_names()
                .any(|host| drafts::could_be_named(group, &pool.name, host))
        }),
    }
}

/// Kubernetes makes these without vowels, so that they spell no word.
fn without_random_part(name: &str) -> Option<&str> {
    let (rest, last) = name.rsplit_once('-')?;
    (last.len() == 5 && last.chars().all(|c| "bcdfghjklmnpqrstvwxz2456789".contains(c))).then_some(rest)
}
