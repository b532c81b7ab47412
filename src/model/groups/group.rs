//! One MachineDeployment as a node group: its members, holds, limits and sizes.

use std::{sync::Arc, time::Duration};

use foldhash::HashSet;
use jiff::Timestamp;

use super::{
    holds::{self, Hold, HoldReason},
    instances::InstanceList,
    lost_hosts, machine_problems,
    member::Member,
    newcomers::Newcomers,
    node_template::{NodeTemplate, OwnNodes, Samples, is_extended_resource, memory},
    own_limits,
    pools::{Membership, Terms, ownership},
    problems::{self, Problem},
    verdict::{self, Evidence, Grounds, Objection, Occasion, drain::Draining},
};
use crate::model::{
    base::{
        ids::{GroupId, HostName, TemplateId, Uid},
        labels::Taint,
        limit_name::LimitName,
        units::Bytes,
    },
    capacity::{
        budget::Demand,
        evaluation::{Evaluation, Limit, evaluate},
        ledger::Ledger,
        limits::Context,
    },
    observed::{
        admission::AdmissionRule,
        annotations::GroupSettings,
        objects::{Machine, MachineDeployment, MachineSet},
        pool::PoolTie,
        removals::{Mark, NodeWhenMarked},
        volumes::DISCARD_LOCAL_VOLUMES,
        world::World,
    },
    resolve::{
        adoption::Stray, links::MachineLinks, owners::Owners, placement::Placement, pools::Role, rollout::why_blocked,
        volumes::Volumes,
    },
};

const GROUP_SETUP: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct NodeGroup {
    pub id: GroupId,
    pub deployment: Arc<MachineDeployment>,
    /// In a pool, its sizes are the pool's doing.
    pub settings: GroupSettings,
    pub pool: Option<Membership>,
    pub sets: Vec<Arc<MachineSet>>,
    pub members: Vec<Member>,
    grounds: Grounds,
    pub newcomers: Newcomers,
    /// It reports its target as its minimum, as a replacement is under way in its pool or among its look-alikes.
    pub is_pinned: bool,
    pub instance_list: InstanceList,
    /// By precedence.
    pub holds: Vec<Hold>,
    pub hosts: Vec<HostName>,
    /// The workers of its pool that its host has, or outside a pool its own. We spread by this number.
    pub peers: u32,
    pub pve_template: Option<TemplateId>,
    pub vcpus: Option<u32>,
    pub memory: Option<Bytes>,
    pub node_template: Option<NodeTemplate>,
    /// By precedence.
    pub limits: Vec<Limit>,
    pub demand: Demand,
    /// How many more VMs fit, if no other group grows.
    pub headroom: u32,
    /// Its share of that, when look-alike groups grow together.
    pub offered: u32,
    pub problems: Vec<Problem>,
}

/// What every group of one snapshot is judged against.
pub struct ClusterContext<'a> {
    pub world: &'a World,
    pub owners: &'a Owners<'a>,
    pub machines: &'a [MachineLinks],
    pub volumes: &'a Volumes<'a>,
    pub strays: &'a [Stray<'a>],
    pub draining: Draining,
    pub admission: AdmissionRule,
    pub ledger: &'a Ledger,
    pub samples: &'a Samples<'a>,
    pub holds: &'a [Hold],
    /// See [`super::newcomers::staying`].
    pub staying: &'a HashSet<&'a Uid>,
}

/// Groups with equal keys are look-alikes, which cluster-autoscaler may grow together in one scale-up.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct BalancingKey<'a> {
    vcpus: Option<u32>,
    memory: Option<Bytes>,
    taints: Option<&'a [Taint]>,
    extended_resources: Vec<(&'a String, &'a String)>,
}

impl NodeGroup {
    pub fn assess(
        cluster: &ClusterContext<'_>,
        deployment: &Arc<MachineDeployment>,
        machines: Vec<MachineLinks>,
        terms: Option<Terms>,
    ) -> Self {
        let ClusterContext {
            world,
            owners,
            admission,
            ledger,
            ..
        } = *cluster;
        let namespace = &world.policy.namespace;
        let grounds = Grounds {
            discards_local_volumes: discards_local_volumes(deployment, world),
            draining: cluster.draining,
        };
        let assess_member = |links| Member::assess(links, &deployment.pending_removals, grounds, cluster);
        let members: Vec<Member> = machines.into_iter().map(assess_member).collect();

        let settings = GroupSettings::parse(&deployment.annotations);
        let placement = placement(deployment, world);
        let hosts = placement
            .as_ref()
            .map(|placement| placement.hosts.clone())
            .unwrap_or_default();

        let mut holds = cluster.holds.to_vec();
        for why in [settings.as_ref().err(), placement.as_ref().err()]
            .into_iter()
            .flatten()
        {
            holds.push(Hold::new(HoldReason::Unreadable, why, "Correct that object."));
        }
        holds.extend(holds::of_group(world, owners, deployment, &members));
        if let Some(hold) = ownership::hold(deployment, cluster.strays, world) {
            // To Cluster API it is a rollout, but not one to let finish.
            holds.retain(|hold| hold.reason != HoldReason::Rollout);
            holds.push(hold);
        }
        holds.sort_by_key(|hold| hold.reason.precedence());
        // What holds a whole pool is one problem of the pool's, and not one for each group.
        let own_holds = holds.clone();
        holds.extend(terms.iter().flat_map(|terms| terms.holds.clone()));
        holds.sort_by_key(|hold| hold.reason.precedence());
        let mut settings = settings.unwrap_or_default();
        if let Some(terms) = &terms {
            settings.min = 0;
            settings.max = terms.max;
        }
        let placement = placement.as_ref().ok();

        let blocked = why_blocked(deployment, owners, world);
        let newcomers = Newcomers::assess(deployment, &members, cluster.staying);
        let is_held = !holds.is_empty();
        let instance_list = InstanceList::new(namespace, deployment, &members, &newcomers, is_held, blocked.as_deref());

        let mut own_checks = match &terms {
            Some(terms) => terms.checks.clone(),
            None => vec![(LimitName::MaxSize, own_limits::max_size(&settings, deployment))],
        };
        // Whatever else would limit a group that is not meant to grow is of no interest.
        let may_grow = terms.as_ref().is_none_or(Terms::may_grow);
        if may_grow {
            own_checks.extend(own_limits::of_state(
                world,
                deployment,
                &members,
                &instance_list,
                &holds,
                blocked,
            ));
        }
        let context = placement.filter(|_| may_grow).map(|placement| Context {
            world,
            ledger,
            admission,
            group: &deployment.meta.key,
            placement,
        });
        let Evaluation { limits, demand } = evaluate(context.as_ref(), own_checks, &settings.ignored);
        let headroom = limits.iter().filter_map(|limit| limit.nodes).min().unwrap_or(0);

        let sets = owners.sets_of(deployment);
        let mut problems = problems::of_group(world, deployment, &settings, &members, &own_holds);
        problems.extend(machine_problems::of_group(world, owners, deployment, &members));

        problems.extend(lost_hosts::of_group(world, deployment, &members, &own_holds));

        let role = terms.as_ref().map(|terms| terms.membership.role);
        Self {
            id: GroupId::new(namespace, deployment.meta.name()),
            node_template: NodeTemplate::build(
                world,
                cluster.samples,
                deployment,
                &settings,
                placement,
                OwnNodes::among(deployment, sets, &members),
                memory::recall(deployment, role, world),
            ),
            problems,
            pve_template: placement.and_then(Placement::template_id).cloned(),
            vcpus: placement.and_then(|placement| placement.vcpus),
            memory: placement.and_then(|placement| placement.memory),
            deployment: deployment.clone(),
            sets: sets.to_vec(),
            offered: headroom,
            peers: terms.as_ref().map_or(deployment.replicas, |terms| terms.peers),
            is_pinned: terms.as_ref().is_some_and(|terms| terms.is_pinned),
            pool: terms.map(|terms| terms.membership),
            grounds,
            newcomers,
            settings,
            members,
            instance_list,
            holds,
            hosts,
            limits,
            demand,
            headroom,
        }
    }

    pub fn name(&self) -> &str {
        self.deployment.meta.name()
    }

    /// The pool whose replacements it shares in. The groups of a pool that has ended share in those outside the pools,
    /// since their workers go back to its former source.
    pub fn living_pool(&self) -> Option<&str> {
        let membership = self.pool.as_ref().filter(|membership| !membership.has_ended)?;
        Some(&membership.pool)
    }

    pub fn role(&self) -> Option<Role> {
        self.pool.as_ref().map(|membership| membership.role)
    }

    /// Of a host group.
    pub fn pool_host(&self) -> Option<&HostName> {
        self.pool.as_ref()?.host.as_ref()
    }

    /// Cluster API gives a new group its MachineSet within seconds.
    pub fn is_new(&self, world: &World) -> bool {
        world.age_of(&self.deployment.meta) < GROUP_SETUP
    }

    pub fn target(&self) -> u32 {
        self.instance_list.target
    }

    pub fn is_held(&self) -> bool {
        !self.holds.is_empty()
    }

    pub fn is_held_for(&self, reason: HoldReason) -> bool {
        self.holds.iter().any(|hold| hold.reason == reason)
    }

    /// Why one of its Machines may not go, if it may not.
    pub fn objection(
        &self,
        world: &World,
        member: &Member,
        occasion: &Occasion,
        evidence: Evidence,
    ) -> Option<Objection> {
        verdict::judge(world, self.grounds, member, occasion, evidence)
    }

    /// What to write on one of its Machines in order to remove it. `at` is by the management cluster's clock.
    pub fn mark(&self, machine: &Machine, at: Timestamp) -> Mark {
        let mut members = self.members.iter();
        let member = members.find(|member| member.machine.meta.uid == machine.meta.uid);
        let node = member.and_then(|member| member.node.as_ref());
        Mark {
            at,
            node: NodeWhenMarked(node.map(|node| node.meta.uid.clone())),
        }
    }

    /// The Machines that are not being removed.
    pub fn staying(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.is_being_removed())
    }

    /// cluster-autoscaler passes over a group at its `maxSize` for free, whereas a refused increase backs the group
    /// off for five minutes. So this is how a full host shows.
    pub fn max_size(&self) -> u32 {
        let max = self.settings.max.min(self.target().saturating_add(self.offered));
        // A held group's minimum is its target, and the maximum must not be below that.
        if self.is_held() { max.max(self.target()) } else { max }
    }

    /// Never above `max_size`: `--enforce-node-group-min-size` asks for the minimum whatever the maximum is.
    pub fn min_size(&self) -> u32 {
        if self.is_held() || self.is_pinned {
            self.target()
        } else {
            self.settings.min.min(self.max_size())
        }
    }

    /// Whether Cluster API has passed `replicas` down to the MachineSets, and their controller has seen it.
    pub fn replicas_propagated(&self) -> bool {
        let in_sets: u64 = self.sets.iter().map(|set| u64::from(set.replicas)).sum();
        // During a rollout the sets add up to more or less than `replicas`, by the surge or the unavailable.
        let adds_up = in_sets == u64::from(self.deployment.replicas) || self.is_held_for(HoldReason::Rollout);
        self.deployment.observed && adds_up && self.sets.iter().all(|set| set.observed)
    }

    /// How many more VMs fit, whatever sizes the operator has set. The new Machine of a replacement is on top of those.
    pub fn room_for_surge(&self) -> u32 {
        let physical = self.limits.iter().filter(|limit| !limit.name.is_a_set_size());
        physical.filter_map(|limit| limit.nodes).min().unwrap_or(0)
    }

    /// By its own `max-size`, or in a pool by `pool-max-per-host`.
    pub fn is_at_its_maximum(&self) -> bool {
        let mut limits = self.limits.iter();
        limits.any(|limit| limit.name == LimitName::MaxSize && limit.nodes == Some(0))
    }

    /// The same for the replacement of a worker on `host`. One for its own host adds nothing there.
    pub fn is_at_its_maximum_for(&self, host: Option<&HostName>) -> bool {
        let stays_on_its_host = host.is_some() && host == self.pool_host();
        self.is_at_its_maximum() && !stays_on_its_host
    }

    pub fn takes_a_replacement(&self) -> bool {
        self.room_for_surge() > 0 && !self.is_at_its_maximum()
    }

    /// Whether we may write to it unasked.
    pub fn may_be_written(&self) -> bool {
        holds::allow_writing(&self.holds)
    }

    /// The tightest limit.
    pub fn binding(&self) -> Option<&Limit> {
        self.limits.iter().find(|limit| limit.nodes == Some(self.headroom))
    }

    pub fn balancing_key(&self) -> BalancingKey<'_> {
        let resources = self.settings.resources.iter();
        BalancingKey {
            vcpus: self.vcpus,
            memory: self.memory,
            taints: self.node_template.as_ref().map(|node| node.declared_taints.as_slice()),
            extended_resources: resources.filter(|(name, _)| is_extended_resource(name)).collect(),
        }
    }
}

/// A source speaks for all its host groups, the outdated ones too.
fn discards_local_volumes(deployment: &MachineDeployment, world: &World) -> bool {
    let says_so = |found: &MachineDeployment| {
        found
            .annotations
            .get(DISCARD_LOCAL_VOLUMES)
            .is_some_and(|value| value == "true")
    };
    let source = match deployment.pool_tie() {
        Some(PoolTie::HostGroup { pool, .. }) => world
            .inventory
            .machine_deployments
            .get(&deployment.meta.key.sibling(pool)),
        _ => None,
    };
    says_so(deployment) || source.is_some_and(|source| says_so(source))
}

pub fn placement<'a>(deployment: &MachineDeployment, world: &'a World) -> Result<Placement<'a>, String> {
    let inventory = &world.inventory;
    let reference = deployment.template_spec.infrastructure.as_ref();
    let name = &reference
        .ok_or("the MachineDeployment has no infrastructureRef")?
        .key
        .name;
    let template = inventory
        .proxmox_machine_template(deployment)
        .ok_or_else(|| format!("there is no ProxmoxMachineTemplate {name}"))?;
    let cluster = inventory
        .proxmox_cluster(&deployment.cluster)
        .ok_or("the Cluster has no ProxmoxCluster")?;
    match template.meta.why_unreadable().or_else(|| cluster.meta.why_unreadable()) {
        Some(why) => Err(why),
        None => {
            Ok(Placement::resolve(&template.spec, Some(cluster), &world.pve).with_hints(&deployment.scheduler_hints))
        }
    }
}
