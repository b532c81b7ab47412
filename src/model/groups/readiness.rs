//! The brake for a cluster in which many Nodes are unready.
//!
//! When a network fault cuts Nodes off, their pods turn pending and the Nodes look idle. Adding and removing Machines
//! would only make that worse, so cluster-autoscaler stops altogether. But it stops for one dead host too, just when
//! new nodes are needed. We can tell the two apart. So the charts turn its brake off, and this is the same test
//! without the Nodes that a dead host explains.

use std::time::Duration;

use foldhash::HashMap;

use super::{
    holds::{Hold, HoldReason},
    member::Member,
    problems::{Problem, ProblemCode},
};
use crate::model::{
    capacity::check::Check,
    observed::{
        node::Node,
        policy::UnreadyLimit,
        pve::Quorum,
        world::{AutoscalerHealth, World},
    },
    resolve::links::MachineLinks,
};

/// How long a Node may take to become ready for the first time. It is cluster-autoscaler's default.
const STARTUP_TIME: Duration = Duration::from_secs(900);

const FIND_THE_FAULT: &str = "Look for a network or control-plane fault. If those Nodes are lost for good, delete \
    their Machines, or raise --ok-total-unready-count.";

/// How many Nodes are in each state. Those that are starting or being deleted are in none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Readiness {
    ready: u32,
    /// On a host that PVE calls offline, or has no more.
    explained: u32,
    unexplained: u32,
}

impl Readiness {
    /// Every Node counts, as it does for cluster-autoscaler: the control plane's, and those with no Machine.
    pub fn of_cluster(world: &World, machines: &[MachineLinks]) -> Self {
        let nodes = world.inventory.nodes.values();
        let with_unready_node = machines.iter().filter_map(|links| {
            let node = links.node.as_ref().filter(|node| !node.ready)?;
            Some((node.meta.name(), links))
        });
        let by_node: HashMap<&str, &MachineLinks> = with_unready_node.collect();
        Self::count(
            world,
            nodes.map(|node| (&**node, by_node.get(node.meta.name()).copied())),
        )
    }

    pub fn of_group(world: &World, members: &[Member]) -> Self {
        let joined = members
            .iter()
            .filter_map(|member| Some((member.node.as_deref()?, Some(&**member))));
        Self::count(world, joined)
    }

    fn count<'a>(world: &World, nodes: impl Iterator<Item = (&'a Node, Option<&'a MachineLinks>)>) -> Self {
        let mut readiness = Self::default();
        for (node, links) in nodes {
            let is_being_deleted = links.is_some_and(|links| links.machine.meta.deleting);
            if node.ready {
                readiness.ready += 1;
            } else if is_being_deleted || is_starting(node, world) {
                continue;
            } else if links.is_some_and(|links| is_on_a_dead_host(links, world)) {
                readiness.explained += 1;
            } else {
                readiness.unexplained += 1;
            }
        }
        readiness
    }

    /// Says how many are unready, if that is too many.
    fn excess(self, limit: UnreadyLimit) -> Option<String> {
        let unready = self.unexplained;
        let all = self.ready + unready;
        limit.is_exceeded(unready, all).then(|| {
            let UnreadyLimit { count, percent } = limit;
            format!(
                "{unready} of {all} Nodes are unready with no dead host to explain it, over both {count} and {percent}%"
            )
        })
    }

    /// For the whole cluster.
    pub fn hold(self, world: &World) -> Option<Hold> {
        let excess = self.excess(world.policy.unready_limit)?;
        Some(Hold::new(HoldReason::UnreadyNodes, excess, FIND_THE_FAULT))
    }

    /// For one group, which may still shrink.
    pub fn check(self, world: &World) -> Option<Check> {
        let excess = self.excess(world.policy.unready_limit)?;
        Some(Check::block(format!("in this group, {excess}"), FIND_THE_FAULT))
    }

    /// cluster-autoscaler goes on calling Refresh after its own brake has stopped it, so nothing else would show that.
    pub fn autoscaler_problem(self, world: &World) -> Option<Problem> {
        let unready = self.explained + self.unexplained;
        let all = self.ready + unready;
        let fix = "Start it with --max-total-unready-percentage=100, as the charts do. The provider has the same \
            brake, and leaves out the Nodes of a dead host.";
        match world.autoscaler.health {
            AutoscalerHealth::Halted => Some(Problem::new(
                ProblemCode::AutoscalerHalted,
                "cluster-autoscaler has halted, because too many Nodes are unready for its own brake",
                fix,
            )),
            AutoscalerHealth::Unknown if UnreadyLimit::default().is_exceeded(unready, all) => Some(Problem::new(
                ProblemCode::AutoscalerMayHalt,
                format!(
                    "{unready} of {all} Nodes are unready, which halts cluster-autoscaler at its default flags, and its \
                     status cannot be read (see --autoscaler-status)"
                ),
                fix,
            )),
            AutoscalerHealth::Unknown | AutoscalerHealth::Scaling => None,
        }
    }
}

/// A young Node that was ready once, or whose kubelet has stopped reporting, is in trouble like any other.
fn is_starting(node: &Node, world: &World) -> bool {
    !node.was_ready && !node.is_silent && world.age_of_node(node) < STARTUP_TIME
}

/// A host that is cut off calls all the others offline, so only the majority's recent word counts.
fn is_on_a_dead_host(links: &MachineLinks, world: &World) -> bool {
    let World { pve, policy, .. } = world;
    let is_fresh = pve.resources.within(policy.cluster_max_age(), world.now).is_some();
    let is_quorate = pve.quorum.error.is_none() && pve.quorum.get() == Some(&Quorum::Cluster { quorate: true });
    is_fresh && is_quorate && links.is_on_a_lost_host(pve)
}
