//! Which Machines and replicas a request means.

use std::fmt;

use crate::model::{
    groups::{
        group::NodeGroup,
        instance_id::{NodeKey, PendingId, Subject},
        member::Member,
    },
    observed::{node::Node, removals::RemovalEntry, world::World},
    plan::refusal::{Refusal, RefusalReason},
};

#[derive(Clone, Copy)]
pub enum Target<'a> {
    Machine(&'a Member),
    EmptyReplica(u32),
}

impl Target<'_> {
    pub fn entry(self) -> RemovalEntry {
        match self {
            Self::Machine(member) => RemovalEntry::Machine(member.machine.meta.uid.clone()),
            Self::EmptyReplica(position) => RemovalEntry::EmptyReplica(position),
        }
    }
}

impl fmt::Display for Target<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Machine(member) => write!(f, "Machine {}", member.name()),
            Self::EmptyReplica(position) => write!(f, "replica {position}, which had no Machine"),
        }
    }
}

/// What cluster-autoscaler means by a node. `None` when that is gone, which is success.
pub fn named<'a>(world: &World, group: &'a NodeGroup, key: &NodeKey) -> Result<Option<Target<'a>>, Refusal> {
    let not_ours = || {
        Refusal::new(
            RefusalReason::OtherGroup,
            format!("{} is not a node of {}", key.label(), group.name()),
        )
    };
    let pending = key.pending_id();
    let member = match pending {
        Some(pending) if pending.group_id() != group.id => return Err(not_ours()),
        Some(PendingId {
            subject: Subject::EmptyReplica(position),
            ..
        }) => {
            let is_still_empty = group.instance_list.empty_replicas.binary_search(&position).is_ok();
            return Ok(is_still_empty.then_some(Target::EmptyReplica(position)));
        }
        Some(PendingId {
            subject: Subject::Machine(name),
            ..
        }) => group.members.iter().find(|member| member.name() == name),
        None => {
            let has_that_node = |member: &&Member| member.node.as_ref().is_some_and(|node| is_meant(node, key));
            let member = group.members.iter().find(has_that_node);
            if member.is_none() && world.inventory.nodes.values().any(|node| is_meant(node, key)) {
                return Err(not_ours());
            }
            member
        }
    };
    // A newcomer is a replacement's to undo. To cluster-autoscaler it does not exist.
    let Some(member) = member.filter(|member| !group.newcomers.hides(member)) else {
        return Ok(None);
    };

    // cluster-autoscaler gives up on an instance by a list that can be two minutes old, and drains nothing first.
    let is_taken_for_unjoined = pending.is_some() || key.is_made_up();
    if is_taken_for_unjoined && member.has_joined() && !member.is_being_removed() {
        let message = format!("Machine {} has joined the cluster after all", member.name());
        return Err(Refusal::new(RefusalReason::Joined, message));
    }
    Ok(Some(Target::Machine(member)))
}

pub fn of_entry<'a>(group: &'a NodeGroup, entry: &RemovalEntry) -> Option<Target<'a>> {
    match entry {
        RemovalEntry::Machine(uid) => group
            .members
            .iter()
            .find(|member| member.machine.meta.uid == *uid)
            .map(Target::Machine),
        RemovalEntry::EmptyReplica(position) => Some(Target::EmptyReplica(*position)),
    }
}

/// A providerID with a VMID in it passes to the id's next holder, so a real Node must match by name as well.
fn is_meant(node: &Node, key: &NodeKey) -> bool {
    let has_that_id = key.provider_id.is_some() && node.provider_id.as_deref() == key.provider_id.as_deref();
    match &key.name {
        Some(name) if !key.is_made_up() => node.meta.name() == name && (has_that_id || key.provider_id.is_none()),
        _ => has_that_id,
    }
}

/// Everything that has never had a Node, in the order in which to give it up.
pub fn never_joined(group: &NodeGroup) -> Vec<Target<'_>> {
    // A Machine with a nodeRef has had a Node, even if that has vanished since.
    let has_never_joined = |member: &&Member| !member.has_joined() && member.machine.node_ref.is_none();
    let mut machines = Vec::from_iter(group.members.iter().filter(has_never_joined));
    machines.retain(|member| !group.newcomers.hides(member));
    machines.sort_by_key(|member| (member.failure.is_none(), member.machine.meta.created));
    let (annotated, others): (Vec<_>, Vec<_>) = machines
        .into_iter()
        .partition(|member| member.unrecorded_delete_annotation().is_some());

    // First those that an earlier try annotated, since Cluster API would take them whichever we chose.
    let mut targets = Vec::from_iter(annotated.into_iter().map(Target::Machine));
    // Then replicas with no Machine, which cost nothing to give up.
    targets.extend(
        group
            .instance_list
            .empty_replicas
            .iter()
            .rev()
            .copied()
            .map(Target::EmptyReplica),
    );
    // Then failed Machines, and last the others, from the one that has had longest to join.
    targets.extend(others.into_iter().map(Target::Machine));
    targets
}
