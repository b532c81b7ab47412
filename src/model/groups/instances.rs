//! A group's Machines and replicas, as cluster-autoscaler must see them.
//!
//! One rule shapes all of this. The group's Nodes, plus its Node-less instances that are not Deleting, must never
//! number less than its target size. Otherwise cluster-autoscaler decides that the target is wrong, tries to repair
//! it, and skips the rest of every loop, for all groups. So each replica is either listed or taken off the target.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    instance_id::{PendingId, Subject},
    member::Member,
    newcomers::Newcomers,
};
use crate::model::{
    base::{ids::Uid, units::count},
    observed::objects::{Failure, FailureCode, MachineDeployment},
};

/// A mistyped `replicas` must not exhaust our memory. No cluster is this large.
const MAX_EMPTY_REPLICAS: u32 = 10_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Instance {
    pub id: Arc<str>,
    pub state: InstanceState,
}

#[derive(Clone, Debug, PartialEq)]
pub enum InstanceState {
    Running,
    Creating,
    /// cluster-autoscaler asks at once to have it deleted, whatever the group's minimum.
    Failed(Failure),
    Deleting,
}

#[derive(Clone, Debug, Default)]
pub struct InstanceList {
    /// `replicas`, less those that are not listed.
    pub target: u32,
    pub instances: Vec<Instance>,
    /// The positions of the replicas that have no Machine, in order.
    pub empty_replicas: Vec<u32>,
    /// That of one which is a newcomer's, and is not listed.
    pub hidden_replica: Option<u32>,
    /// Failed Machines that we would refuse to remove. They are left out: listed as failed they would draw a refused
    /// request in every loop, and listed as creating they would count as nodes that are about to come.
    pub stuck: BTreeSet<Uid>,
}

impl InstanceList {
    /// `blocked` is why Cluster API makes no Machine for an empty replica.
    pub fn new(
        namespace: &str,
        deployment: &MachineDeployment,
        members: &[Member],
        newcomers: &Newcomers,
        is_held: bool,
        blocked: Option<&str>,
    ) -> Self {
        let pending_id = |subject| {
            PendingId {
                namespace,
                group: deployment.meta.name(),
                subject,
            }
            .to_string()
            .into()
        };
        let replicas = deployment.replicas;
        let staying = count(members.iter().filter(|member| !member.is_being_removed()));
        let mut unfilled = replicas.saturating_sub(staying);
        let mut list = Self::default();

        let mut hidden = 0;
        for member in members {
            // When something else deletes a Machine, such as a health check, `replicas` stays as it is. The Machine
            // stands for that replica until it is gone, because Cluster API makes the replacement only then.
            let is_awaiting_replacement = member.is_deleting() && !member.removal_pending && unfilled > 0;
            if is_awaiting_replacement {
                unfilled -= 1;
            }
            let Some(state) = state_of(member, is_awaiting_replacement, is_held) else {
                list.stuck.insert(member.machine.meta.uid.clone());
                continue;
            };
            if newcomers.hides(member) {
                hidden += 1;
                continue;
            }
            // cluster-autoscaler deletes an instance whose id no Node has. So a joined Machine goes under its Node's
            // own providerID, and is left out if the Node has none. The Node itself still counts towards the target.
            let id = match &member.node {
                Some(node) => node.provider_id.clone(),
                None => Some(pending_id(Subject::Machine(member.name()))),
            };
            list.instances.extend(id.map(|id| Instance { id, state }));
        }

        // Empty replicas are numbered on from the filled ones, skipping those that were cancelled. With 1 of 4 filled
        // they are 2, 3 and 4. After 2 is cancelled they are 3 and 4, so a repeated request for 2 finds it gone.
        let state = state_of_empty_replicas(members, is_held, blocked);
        let listed = if state.is_some() {
            unfilled
                .saturating_sub(newcomers.hidden_replicas)
                .min(MAX_EMPTY_REPLICAS)
        } else {
            0
        };
        let cancelled = &deployment.pending_removals.empty_replicas;
        let candidates = replicas - unfilled + 1..=u32::MAX;
        let mut positions = cancelled.gaps(&candidates).flatten();
        list.empty_replicas = positions.by_ref().take(listed as usize).collect();
        list.hidden_replica = positions.next().filter(|_| newcomers.hidden_replicas > 0);
        for position in &list.empty_replicas {
            let id = pending_id(Subject::EmptyReplica(*position));
            list.instances.extend(state.clone().map(|state| Instance { id, state }));
        }

        // A stuck Machine comes off the target only if it fills a replica. One that a rollout added on top fills none:
        // with 2 replicas, 2 healthy Machines and a stuck third, the target stays 2.
        let stuck = count(list.stuck.iter());
        let replicas_left_for_stuck = replicas.saturating_sub(staying - stuck);
        let filled_by_stuck = stuck.min(replicas_left_for_stuck);
        let unlisted = unfilled - listed;
        list.target = (replicas - filled_by_stuck - unlisted).saturating_sub(hidden);
        list
    }
}

/// `None` for a Machine that is stuck.
fn state_of(member: &Member, is_awaiting_replacement: bool, is_held: bool) -> Option<InstanceState> {
    if member.is_being_removed() && !is_awaiting_replacement {
        return Some(InstanceState::Deleting);
    }
    if member.has_joined() {
        return Some(InstanceState::Running);
    }
    match &member.failure {
        None => Some(InstanceState::Creating),
        // Its error would have cluster-autoscaler give the replica up, though a replacement is coming.
        Some(_) if is_awaiting_replacement => Some(InstanceState::Creating),
        Some(_) if is_held || member.objection.is_some() => None,
        Some(failure) => Some(InstanceState::Failed(failure.clone())),
    }
}

/// `None` if they will get no Machine and we would refuse to cancel them. They are then left out, as stuck Machines are.
fn state_of_empty_replicas(members: &[Member], is_held: bool, blocked: Option<&str>) -> Option<InstanceState> {
    let Some(why) = blocked else {
        return Some(InstanceState::Creating);
    };
    let mut staying = members.iter().filter(|member| !member.is_being_removed());
    let could_cost_a_machine =
        staying.any(|member| member.ranks_with_a_newborn() || (!member.has_joined() && member.objection.is_some()));
    (!is_held && !could_cost_a_machine).then(|| {
        InstanceState::Failed(Failure {
            code: FailureCode::NoMachine,
            message: format!("Cluster API makes no Machine: {why}"),
        })
    })
}
