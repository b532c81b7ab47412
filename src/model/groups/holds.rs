//! Reasons to keep cluster-autoscaler away from a group.
//!
//! cluster-autoscaler evicts a node's pods before it asks us to delete the node, so a refusal comes too late. A hold
//! acts earlier: the group reports `minSize = target`, and cluster-autoscaler does not try.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr, VariantArray};

use super::{member::Member, readiness::Readiness, verdict::KeepReason};
use crate::model::{
    observed::{
        objects::{MachineDeployment, ObjectMeta},
        removals::{DELETE_MACHINE, DeleteAnnotation},
        world::World,
    },
    resolve::{links::MachineLinks, owners::Owners, rollout::is_rolling_out},
};

/// A delete annotation of ours that is younger than this belongs to a write that may still be under way.
pub const WRITE_IN_PROGRESS: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, IntoStaticStr, VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum HoldReason {
    ApiUnreachable,
    Contested,
    DryRun,
    ForeignMark,
    HostOffline,
    LeftoverMark,
    NoNodes,
    Paused,
    Rollout,
    Topology,
    Unreadable,
    UnreadyNodes,
    WrongOwner,
    WrongWorkloadCluster,
}

impl HoldReason {
    /// A group's holds are shown in this order, and a refusal names the first. The most far-reaching come first.
    pub const BY_PRECEDENCE: &[Self] = &[
        Self::ApiUnreachable,
        Self::WrongWorkloadCluster,
        Self::UnreadyNodes,
        Self::Paused,
        Self::WrongOwner,
        Self::Topology,
        Self::Unreadable,
        Self::Contested,
        Self::NoNodes,
        Self::Rollout,
        Self::HostOffline,
        Self::ForeignMark,
        Self::LeftoverMark,
        Self::DryRun,
    ];

    /// Its place in [`Self::BY_PRECEDENCE`].
    pub fn precedence(self) -> usize {
        let place = Self::BY_PRECEDENCE.iter().position(|reason| *reason == self);
        place.unwrap_or(usize::MAX)
    }

    /// Every hold stops scale-down. Some stop growth too.
    pub fn stops_growth(self) -> bool {
        match self {
            Self::ApiUnreachable
            | Self::WrongWorkloadCluster
            | Self::UnreadyNodes
            | Self::Paused
            | Self::WrongOwner
            | Self::Topology
            | Self::Unreadable => true,
            Self::Contested
            | Self::NoNodes
            | Self::Rollout
            | Self::HostOffline
            | Self::ForeignMark
            | Self::LeftoverMark
            | Self::DryRun => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub reason: HoldReason,
    pub message: String,
    pub fix: String,
}

impl Hold {
    pub fn new(reason: HoldReason, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            reason,
            message: message.into(),
            fix: fix.into(),
        }
    }
}

/// Whether we may write unasked under these holds.
pub fn allow_writing(holds: &[Hold]) -> bool {
    !holds
        .iter()
        .any(|hold| hold.reason.stops_growth() || hold.reason == HoldReason::DryRun)
}

/// Holds on every group of the cluster.
pub fn of_cluster(world: &World, machines: &[MachineLinks], readiness: Readiness) -> Vec<Hold> {
    let World { inventory, policy, .. } = world;
    let name = &policy.cluster.name;
    let mut holds = Vec::new();

    if let Some((kind, outage)) = inventory.required_outage() {
        holds.push(Hold::new(
            HoldReason::ApiUnreachable,
            format!("the {} cluster cannot be watched: {outage}", kind.side()),
            "Restore access to the API server. The provider reconnects by itself.",
        ));
    }
    holds.extend(missing_nodes(world, machines));
    holds.extend(readiness.hold(world));
    match inventory.clusters.get(&policy.cluster) {
        None => holds.push(Hold::new(
            HoldReason::Unreadable,
            format!("there is no Cluster {name}"),
            "Check --cluster-name.",
        )),
        Some(cluster) => {
            if let Some(why) = &cluster.meta.unreadable {
                holds.push(Hold::new(
                    HoldReason::Unreadable,
                    format!("the Cluster cannot be read: {why}"),
                    "Correct the Cluster.",
                ));
            }
            if cluster.paused || cluster.meta.deleting {
                holds.push(Hold::new(
                    HoldReason::Paused,
                    "the Cluster is paused or being deleted",
                    "Unpause the Cluster.",
                ));
            }
        }
    }
    if policy.dry_run {
        holds.push(Hold::new(HoldReason::DryRun, "this is a dry run", "Remove --dry-run."));
    }
    holds
}

/// With the kubeconfig of another cluster, every Machine would look as if it had never joined, and be deleted for it.
fn missing_nodes(world: &World, machines: &[MachineLinks]) -> Option<Hold> {
    // Cluster API has its own way to the workload cluster, so a Node that it misses too is really gone.
    let should_have_a_node = |links: &&MachineLinks| {
        let machine = &links.machine;
        machine.node_ref.is_some() && !machine.meta.deleting && !machine.node_is_gone
    };
    let expected = || machines.iter().filter(should_have_a_node);
    if expected().next().is_none() || expected().any(|links| links.node.is_some()) {
        return None;
    }

    let name = &world.policy.cluster.name;
    let message = format!("none of the Nodes that the Machines of {name} refer to can be seen");
    // A hosted control plane has no Node, so such a cluster can lose its last one and must then be able to grow.
    let may_have_lost_them_all =
        world.inventory.nodes.is_empty() && !expected().any(|links| links.machine.control_plane);
    Some(if may_have_lost_them_all {
        let fix = "This ends when Cluster API notices, or a Node joins. If it lasts, check --workload-kubeconfig.";
        Hold::new(HoldReason::NoNodes, message, fix)
    } else {
        let fix = "Point --workload-kubeconfig at that cluster.";
        Hold::new(HoldReason::WrongWorkloadCluster, message, fix)
    })
}

/// Holds on one group.
pub fn of_group(world: &World, owners: &Owners<'_>, deployment: &MachineDeployment, members: &[Member]) -> Vec<Hold> {
    let mut holds = Vec::new();
    if deployment.paused || deployment.meta.deleting {
        holds.push(Hold::new(
            HoldReason::Paused,
            "the MachineDeployment is paused or being deleted",
            "Remove its cluster.x-k8s.io/paused annotation and spec.paused.",
        ));
    }
    if let Some(entry) = &deployment.topology_name
        && let Some(cluster) = world.inventory.clusters.get(&deployment.cluster)
        && cluster.fixed_replicas.contains(entry)
    {
        holds.push(Hold::new(
            HoldReason::Topology,
            format!("the Cluster's topology fixes the replicas of {entry}"),
            super::advice::to_give_up_replicas(
                deployment,
                "remove replicas from that entry of the Cluster's spec.topology.workers.machineDeployments",
            ),
        ));
    }

    let sets = owners.sets_of(deployment).iter().map(|set| &set.meta);
    let machines = members.iter().map(|member| &member.machine.meta);
    let mut objects = [&deployment.meta].into_iter().chain(sets).chain(machines);
    if let Some(why) = objects.find_map(ObjectMeta::why_unreadable) {
        holds.push(Hold::new(HoldReason::Unreadable, why, "Correct that field."));
    }

    // With two MachineSets, Cluster API chooses which one shrinks without looking at any Machine's annotation.
    if is_rolling_out(deployment, owners, world) {
        holds.push(Hold::new(
            HoldReason::Rollout,
            "a rollout is under way, so Cluster API might remove another Machine than the one named",
            "Let the rollout finish.",
        ));
    }
    holds.extend(members.iter().find_map(vm_out_of_reach));
    holds.extend(
        members
            .iter()
            .filter_map(|member| stray_delete_annotation(member, world)),
    );
    holds
}

/// Cluster API prefers a Machine with no healthy Node whenever `replicas` falls, and would then wait for that host.
fn vm_out_of_reach(member: &Member) -> Option<Hold> {
    let objection = member.objection.as_ref().filter(|_| !member.is_deleting())?;
    matches!(objection.reason, KeepReason::HostOffline | KeepReason::HostGone)
        .then(|| Hold::new(HoldReason::HostOffline, &objection.message, &objection.fix))
}

/// Whenever `replicas` falls, Cluster API takes an annotated Machine first, and that may not be the one we mean.
fn stray_delete_annotation(member: &Member, world: &World) -> Option<Hold> {
    let name = member.name();
    if member.machine.delete_annotation == Some(DeleteAnnotation::Foreign) && !member.is_being_removed() {
        return Some(Hold::new(
            HoldReason::ForeignMark,
            format!("Machine {name} has somebody else's delete-machine mark, so it would be removed first"),
            format!(
                "kubectl -n {} annotate machine {name} {DELETE_MACHINE}-",
                world.policy.namespace
            ),
        ));
    }
    (member.unrecorded_mark_age(world)? > WRITE_IN_PROGRESS).then(|| {
        Hold::new(
            HoldReason::LeftoverMark,
            format!("Machine {name} still has the mark of a removal that did not finish"),
            "The provider clears it after a minute.",
        )
    })
}
