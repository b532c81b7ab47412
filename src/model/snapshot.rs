//! Every answer that the provider gives, worked out once and indexed.

mod index;
mod poll_targets;

use std::{collections::BTreeMap, sync::LazyLock};

use self::index::GroupIndex;
use super::{
    base::ids::{GroupId, ObjectKey, Uid},
    capacity::{
        budget::sharing::{self, Sharer},
        ledger::Ledger,
    },
    groups::{
        floors,
        group::{BalancingKey, ClusterContext, NodeGroup},
        holds::{self, Hold},
        instance_id::NodeKey,
        look_alikes,
        member::Member,
        newcomers,
        node_template::{Samples, hidden_bootstrap},
        open_order, orphans,
        pools::{self, MachinesByDeployment, spread::Spread},
        problems::{self, Problem},
        readiness::Readiness,
        selection::{SkippedDeployment, skip_reason},
        verdict::drain::Draining,
    },
    observed::{admission::AdmissionRule, objects::MachineDeployment, pve::PollTargets, world::World},
    resolve::{
        adoption,
        links::{MachineLinks, link_machines},
        owners::Owners,
        pools::{Pool, gather},
        volumes::Volumes,
    },
};

#[derive(Clone, Debug)]
pub struct Snapshot {
    /// What it was made from.
    pub world: World,
    /// By name.
    pub groups: Vec<NodeGroup>,
    pub pools: Vec<Pool>,
    /// By pool.
    spreads: BTreeMap<String, Spread>,
    pub skipped: Vec<SkippedDeployment>,
    /// Problems that concern no one group.
    pub cluster_problems: Vec<Problem>,
    /// Those that every group has.
    pub cluster_holds: Vec<Hold>,
    pub admission: AdmissionRule,
    pub ledger: Ledger,
    /// What has to be read from PVE to judge these groups.
    pub poll_targets: PollTargets,
    /// Kubernetes has been listed, and every poll target has been tried.
    pub complete: bool,
    /// All of the cluster's, in a group or not.
    pub machines: Vec<MachineLinks>,
    index: GroupIndex,
}

impl Snapshot {
    pub fn build(world: World) -> Self {
        Self::of_some(world, |_| true)
    }

    /// For a question about a few groups of many. The others' Machines still take their room.
    pub fn of_some(mut world: World, is_wanted: impl Fn(&MachineDeployment) -> bool) -> Self {
        world.inventory.follow_moved_machines();
        let World { inventory, policy, .. } = &world;

        // What belongs to what.
        let owners = Owners::new(inventory);
        let machines = link_machines(inventory, &policy.cluster);
        let pools = gather(&world, &is_wanted);
        let strays = adoption::strays(&world);
        let volumes = Volumes::new(&world);
        let draining = Draining::of_cluster(&world);

        // What is already spoken for.
        let admission = inventory
            .proxmox_cluster(&policy.cluster)
            .map(|cluster| cluster.admission)
            .unwrap_or_default();
        let ledger = Ledger::build(&world, admission, &owners, &machines);

        // Each group by itself.
        let readiness = Readiness::of_cluster(&world, &machines);
        let cluster_holds = holds::of_cluster(&world, &machines, readiness);
        let samples = Samples::gather(&world, &machines);
        let context = ClusterContext {
            world: &world,
            owners: &owners,
            machines: &machines,
            volumes: &volumes,
            strays: &strays,
            draining,
            admission,
            ledger: &ledger,
            samples: &samples,
            holds: &cluster_holds,
            staying: &newcomers::staying(&machines, &owners, &world),
        };
        let mut machines_by_deployment = by_deployment(&machines, &owners);
        let mut pool_terms: BTreeMap<&ObjectKey, _> = BTreeMap::new();
        let mut spreads = BTreeMap::new();
        for pool in &pools {
            let spread = Spread::of(pool, &machines_by_deployment, &world);
            pool_terms.extend(pools::terms(pool, &machines_by_deployment, &spread, &context));
            spreads.insert(pool.name.clone(), spread);
        }
        let mut groups = Vec::new();
        let mut skipped = Vec::new();
        for deployment in inventory
            .machine_deployments
            .values()
            .filter(|found| found.cluster == policy.cluster && is_wanted(found))
        {
            let terms = pool_terms.remove(&deployment.meta.key);
            if let Some(reason) = skip_reason(deployment, policy).filter(|_| terms.is_none()) {
                skipped.push(SkippedDeployment {
                    name: deployment.meta.name().to_owned(),
                    reason,
                });
            } else {
                let members = machines_by_deployment
                    .remove(&Some(&deployment.meta.key))
                    .unwrap_or_default();
                groups.push(NodeGroup::assess(&context, deployment, members, terms));
            }
        }
        let in_no_group = Vec::from_iter(machines_by_deployment.into_values().flatten());

        // The groups together.
        if admission.spreads_evenly() {
            open_order::hold_back_others(&mut groups, &ledger, &world);
        }
        if policy.divide_budgets {
            share_budgets(&mut groups, world.autoscaler.scans);
        }
        let poll_targets = PollTargets {
            ha_groups: samples.topology.has_ha_groups,
            ..poll_targets::of(&groups, &pools, &ledger, &world)
        };
        let mut cluster_problems = [problems::of_cluster(&world, &in_no_group), hidden_bootstrap(&world)].concat();
        cluster_problems.extend(readiness.autoscaler_problem(&world));
        cluster_problems.extend(problems::of_removals(&world, draining));
        cluster_problems.extend(problems::of_chores(&world).chain(problems::of_claims(&world)));
        cluster_problems.extend(pools::ownership::of_strays(&strays, &world));
        cluster_problems.extend(orphans::of_cluster(&world, &machines, &pools));
        look_alikes::pin(&mut groups, &world);
        floors::of_closed_groups(&mut groups, &world);
        for pool in &pools {
            floors::of_pool(pool, &mut groups, &world);
            let spread = spreads.get(&pool.name);
            let of_spread = spread.and_then(|spread| spread.problem(pool, &groups, &world));
            // They go with the source, which is where its operator looks, and gets their Events.
            let source = groups
                .iter_mut()
                .find(|group| pool.source().is_some() && group.name() == pool.name);
            let problems = source.map_or(&mut cluster_problems, |source| &mut source.problems);
            problems.extend(pools::problems::of_pool(pool, &world));
            problems.extend(of_spread);
        }
        let index = GroupIndex::new(&groups);
        Self {
            complete: inventory.is_usable() && world.pve.has_tried(&poll_targets),
            cluster_problems,
            cluster_holds,
            machines,
            index,
            groups,
            pools,
            spreads,
            skipped,
            admission,
            ledger,
            poll_targets,
            world,
        }
    }

    /// Takes a [`GroupId`], or the text that cluster-autoscaler sent for one.
    pub fn group(&self, id: &str) -> Option<&NodeGroup> {
        self.groups.get(*self.index.by_id.get(id)?)
    }

    /// Whether it is a host group that was deleted in the last minutes. cluster-autoscaler may still ask about it.
    pub fn has_just_departed(&self, id: &str) -> bool {
        let World {
            inventory, policy, now, ..
        } = &self.world;
        let mut departed = inventory.recently_departed(*now);
        departed.any(|key| &*GroupId::new(&policy.namespace, &key.name) == id)
    }

    /// A Machine, if it is in one of the groups.
    pub fn member(&self, machine: &Uid) -> Option<(&NodeGroup, &Member)> {
        self.groups.iter().find_map(|group| {
            let member = group
                .members
                .iter()
                .find(|member| member.machine.meta.uid == *machine)?;
            Some((group, member))
        })
    }

    pub fn pool(&self, name: &str) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.name == name)
    }

    pub fn spread(&self, pool: &Pool) -> &Spread {
        static NONE: LazyLock<Spread> = LazyLock::new(Spread::default);
        self.spreads.get(&pool.name).unwrap_or(&NONE)
    }

    pub fn groups_of<'a>(&'a self, pool: &'a Pool) -> impl Iterator<Item = &'a NodeGroup> {
        let is_member = |group: &&NodeGroup| group.pool.as_ref().is_some_and(|member| member.pool == pool.name);
        self.groups.iter().filter(is_member)
    }

    pub fn group_for_node(&self, node: &NodeKey) -> Option<&NodeGroup> {
        if let Some(pending) = node.pending_id() {
            return self.group(&pending.group_id());
        }
        let by_name = node.name.as_deref().and_then(|name| self.index.by_node_name.get(name));
        let by_provider_id = || self.index.by_provider_id.get(node.provider_id.as_deref()?);
        self.groups.get(*by_name.or_else(by_provider_id)?)
    }

    /// Every problem, with the group that it concerns if there is one.
    pub fn problems(&self) -> impl Iterator<Item = (Option<&NodeGroup>, &Problem)> {
        let of_cluster = self.cluster_problems.iter().map(|problem| (None, problem));
        let of_groups = self
            .groups
            .iter()
            .flat_map(|group| group.problems.iter().map(move |problem| (Some(group), problem)));
        of_cluster.chain(of_groups)
    }
}

fn by_deployment<'a>(machines: &[MachineLinks], owners: &Owners<'a>) -> MachinesByDeployment<'a> {
    let mut by_deployment = MachinesByDeployment::new();
    // A MachineSet's Machines are named after it, so they mostly stand together and take one search.
    for siblings in machines.chunk_by(|a, b| a.machine.meta.owner == b.machine.meta.owner) {
        let deployment = siblings.first().and_then(|links| owners.deployment_of(&links.machine));
        let key = deployment.map(|deployment| &deployment.meta.key);
        by_deployment.entry(key).or_default().extend_from_slice(siblings);
    }
    by_deployment
}

/// Lowers what each group is offered to its share among its look-alikes.
fn share_budgets(groups: &mut [NodeGroup], scan: u64) {
    let mut look_alikes: BTreeMap<BalancingKey<'_>, Vec<usize>> = BTreeMap::new();
    for (position, group) in groups.iter().enumerate() {
        look_alikes.entry(group.balancing_key()).or_default().push(position);
    }
    for positions in Vec::from_iter(look_alikes.into_values()) {
        let sharer = |position: &usize| Sharer {
            demand: &groups[*position].demand,
            headroom: groups[*position].headroom,
        };
        let shares = sharing::divide(&Vec::from_iter(positions.iter().map(sharer)), scan);
        for (position, share) in positions.into_iter().zip(shares) {
            groups[position].offered = share;
        }
    }
}
