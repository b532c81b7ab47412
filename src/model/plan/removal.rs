//! Which Machines may go, and what `replicas` becomes.
//!
//! Cluster API has no call that removes one named Machine together with its replica. When `replicas` falls, it picks
//! the victims itself: Machines that are already deleting, then those with the `delete-machine` annotation, then those
//! without a healthy Node. So we annotate first and lower `replicas` second, and [`guards`] makes sure that its choice
//! can then only be ours.

mod guards;
mod targets;

use std::sync::Arc;

use super::{decision::abridged, refusal::Refusal};
use crate::model::{
    base::units::count,
    groups::{group::NodeGroup, instance_id::NodeKey, member::Member, verdict::Occasion},
    observed::{
        objects::Machine,
        removals::{DeleteAnnotation, PendingRemovals, RemovalEntry},
        world::World,
    },
};
pub use guards::no_machine_can_be_taken_instead;
use targets::Target;

#[derive(Clone, Debug)]
pub enum RemovalRequest {
    /// DeleteNodes.
    Nodes(Vec<NodeKey>),
    /// DecreaseTargetSize: up to this many replicas that have never had a Node.
    Unjoined(u32),
    /// For a replacement: its old Machine, or a newcomer that is undone. Either is on top of the minimum.
    Replaced(RemovalEntry, Occasion),
}

impl RemovalRequest {
    /// The Machines that it may cost, whose VMs are to be read again first.
    pub fn may_cost<'a>(&self, world: &World, group: &'a NodeGroup) -> Vec<&'a Member> {
        let targets = match self {
            Self::Nodes(keys) => Vec::from_iter(
                keys.iter()
                    .filter_map(|key| targets::named(world, group, key).ok().flatten()),
            ),
            Self::Unjoined(_) => targets::never_joined(group),
            Self::Replaced(entry, _) => Vec::from_iter(targets::of_entry(group, entry)),
        };
        // Cluster API may take any Machine that has not joined in place of an empty replica.
        let cancels_a_replica = targets.iter().any(|target| matches!(target, Target::EmptyReplica(_)));
        let is_a_target = |member: &Member| {
            targets
                .iter()
                .any(|target| matches!(target, Target::Machine(named) if named.uid() == member.uid()))
        };
        group
            .staying()
            .filter(|member| is_a_target(member) || (cancels_a_replica && !member.has_joined()))
            .collect()
    }
}

/// Whether a plan that was made on one version of a Machine holds for a later one. Its status may say anything else.
pub fn still_applies_to(planned: &Machine, current: &Machine) -> bool {
    current.meta.uid == planned.meta.uid
        && current.meta.owner == planned.meta.owner
        && current.node_ref == planned.node_ref
        && !current.meta.deleting
}

#[derive(Clone, Debug)]
pub struct Removal {
    /// To be annotated before `replicas` is lowered.
    pub machines: Vec<Arc<Machine>>,
    /// To be written in one patch with `pending`.
    pub replicas: u32,
    pub pending: PendingRemovals,
    /// What is removed, in words.
    pub removed: Vec<String>,
    pub refusals: Vec<Refusal>,
    /// The refusal comes from another write that is about to end, so asking again shortly may succeed.
    pub transient: bool,
}

/// Each node is decided by itself, so that one refusal does not keep the others.
pub fn plan(world: &World, group: &NodeGroup, request: &RemovalRequest) -> Removal {
    let mut removal = Removal::of_nothing(group);
    match request {
        RemovalRequest::Nodes(keys) => {
            for key in keys {
                match targets::named(world, group, key) {
                    Ok(Some(target)) => removal.try_add(world, group, target, &Occasion::ScaleDown),
                    Ok(None) => {}
                    Err(refusal) => removal.refusals.push(refusal),
                }
            }
        }
        RemovalRequest::Unjoined(asked) => {
            let wanted = asked.saturating_sub(taken_by_earlier_try(group));
            for target in targets::never_joined(group) {
                if removal.count() >= wanted {
                    break;
                }
                removal.try_add(world, group, target, &Occasion::ScaleDown);
            }
        }
        RemovalRequest::Replaced(entry, occasion) => {
            if let Some(target) = targets::of_entry(group, entry) {
                removal.try_add(world, group, target, occasion);
            }
        }
    }
    if removal.count() > 0
        && let Some(obstacle) = guards::obstacle(group, &removal.pending)
    {
        return Removal {
            refusals: vec![obstacle.refusal],
            transient: obstacle.transient,
            ..Removal::of_nothing(group)
        };
    }
    removal
}

/// An earlier try of this request can have annotated a Machine and then lost its patch of `replicas` to a conflict.
/// If Cluster API was still working off another scale-down, it has taken that Machine for it. The Machine is going as
/// the request wanted, so it counts, or the request would cost one more than it asked for.
fn taken_by_earlier_try(group: &NodeGroup) -> u32 {
    count(group.members.iter().filter(|member| {
        let we_annotated_it = matches!(member.machine.delete_annotation, Some(DeleteAnnotation::Ours(_)));
        we_annotated_it && member.is_deleting() && !member.removal_pending
    }))
}

impl Removal {
    pub fn summary(&self, group: &NodeGroup) -> String {
        let from = group.deployment.replicas;
        let removed = abridged(self.removed.iter().map(String::as_str), ", ");
        format!("lowered replicas {from} to {}, removing {removed}", self.replicas)
    }

    /// All the refusals as one, under the first one's reason.
    pub fn refusal(&self) -> Option<Refusal> {
        let mut messages = Vec::from_iter(self.refusals.iter().map(|refusal| refusal.message.as_str()));
        messages.dedup();
        Some(Refusal::new(
            self.refusals.first()?.reason,
            abridged(messages.into_iter(), "; "),
        ))
    }

    fn of_nothing(group: &NodeGroup) -> Self {
        Self {
            machines: Vec::new(),
            replicas: group.deployment.replicas,
            pending: group.deployment.pending_removals.clone(),
            removed: Vec::new(),
            refusals: Vec::new(),
            transient: false,
        }
    }

    fn count(&self) -> u32 {
        count(self.removed.iter())
    }

    /// Adds a target if the guards allow it. One that is already going is left as it is, which is success.
    fn try_add(&mut self, world: &World, group: &NodeGroup, target: Target<'_>, occasion: &Occasion) {
        let entry = target.entry();
        let is_deleting = matches!(target, Target::Machine(member) if member.is_deleting());
        if is_deleting || self.pending.contains(&entry) {
            return;
        }
        if let Err(refusal) = guards::check(world, group, target, self.count(), occasion) {
            return self.refusals.push(refusal);
        }
        if let Target::Machine(member) = target {
            self.machines.push(member.machine.clone());
        }
        self.replicas = self.replicas.saturating_sub(1);
        self.pending.insert(entry);
        self.removed.push(target.to_string());
    }
}
