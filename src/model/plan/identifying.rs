//! Gives a worker's Node the providerID that nothing else will.
//!
//! Cluster API finds a Machine's Node by that id alone. Talos never sets one, and nor does a cluster with no cloud
//! controller manager. It is our only write to a Node's spec, and it can never be changed, so any doubt forbids it.

use std::sync::Arc;

use crate::model::{
    groups::member::Member,
    observed::{node::Node, world::World},
    resolve::links::same_uuid,
    snapshot::Snapshot,
};

/// Each Node, with the id that it is to get.
pub fn plan(snapshot: &Snapshot) -> Vec<(Arc<Node>, String)> {
    if !snapshot.world.policy.sets_provider_id {
        return Vec::new();
    }
    let groups = snapshot.groups.iter().filter(|group| group.may_be_written());
    let members = groups.flat_map(|group| &group.members);
    members.filter_map(|member| identify(member, snapshot)).collect()
}

fn identify(member: &Member, Snapshot { world, machines, .. }: &Snapshot) -> Option<(Arc<Node>, String)> {
    // A cloud controller manager would put its own id there, and passes over a Node that has another.
    let node = member
        .node
        .as_ref()
        .filter(|node| node.provider_id.is_none() && !node.awaits_ccm)?;
    let (id, uuid) = member.expected_id().zip(member.uuid())?;

    // A name proves nothing, as anybody can join under it.
    let runs_on_its_vm = |node: &Node| node.system_uuid.as_deref().is_some_and(|own| same_uuid(own, uuid));
    let has_a_twin =
        other_nodes(node, world).any(|other| runs_on_its_vm(other) || other.provider_id.as_deref() == Some(id));
    let is_shared = machines
        .iter()
        .any(|other| other.machine.meta.uid != *member.uid() && other.expected_id() == Some(id));
    let is_sure = runs_on_its_vm(node) && !has_a_twin && !is_shared;
    (is_sure && !member.is_deleting()).then(|| (node.clone(), id.to_owned()))
}

fn other_nodes<'a>(node: &'a Node, world: &'a World) -> impl Iterator<Item = &'a Arc<Node>> {
    world
        .inventory
        .nodes
        .values()
        .filter(|other| other.meta.key != node.meta.key)
}
