//! What is left to do after removals: finishing those that did not take effect, and clearing their traces.
//!
//! A removal can fail to take effect. Cluster API counts a Machine that is already deleting towards a scale-down. So
//! if a health check deletes one just as we lower `replicas` for another, ours survives.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use crate::model::{
    base::{ids::Uid, units::count},
    groups::{
        group::NodeGroup,
        holds::HoldReason,
        member::Member,
        verdict::{Evidence, Objection, Occasion},
    },
    observed::{
        objects::{Machine, MachineSet},
        removals::{DeleteAnnotation, PendingRemovals},
        world::World,
    },
};

/// By then no write that relied on an annotation can still land, whichever replica of the provider sent it.
const ANNOTATION_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub struct Tidy {
    /// Machines to take our `delete-machine` annotation off.
    pub unmark: Vec<Arc<Machine>>,
    /// Survivors, to be deleted directly.
    pub delete: Vec<Arc<Machine>>,
    /// The pending removals without those that are over, if any is.
    pub pending: Option<PendingRemovals>,
}

impl Tidy {
    pub fn is_empty(&self) -> bool {
        self.unmark.is_empty() && self.delete.is_empty() && self.pending.is_none()
    }
}

pub fn plan(world: &World, group: &NodeGroup, evidence: Evidence) -> Tidy {
    let mut tidy = Tidy::default();
    if !group.may_be_written() {
        return tidy;
    }

    let may_finish_removals = cluster_api_is_done(group) && !group.is_held_for(HoldReason::HostOffline);
    let mut pending = still_pending(group);
    for member in &group.members {
        let annotation_age = member.unrecorded_mark_age(world);
        // `clusterctl move` makes the Machine anew, under a UID that the record of its removal lacks. Without the
        // annotation, Cluster API would take another for the lower `replicas`.
        let was_moved_since = member
            .unrecorded_delete_annotation()
            .is_some_and(|at| at < member.machine.meta.created);
        let is_about_to_go = was_moved_since && count(group.staying()) > group.deployment.replicas;
        let annotation_has_expired = annotation_age.is_some_and(|age| age > ANNOTATION_LIFETIME) && !is_about_to_go;
        let has_survived = may_finish_removals && is_still_to_be_deleted(member);
        // It was given up for not joining. Deleting it now would only trade a healthy Node for a replacement.
        let is_reprieved = has_survived && member.joined_since_marked(world);

        let objection = has_survived
            .then(|| group.objection(world, member, &Occasion::ScaleDown, evidence))
            .flatten();
        let is_kept = objection.as_ref().is_some_and(Objection::is_known);

        let is_given_up = is_reprieved || is_kept;
        if is_given_up && member.machine.delete_annotation == Some(DeleteAnnotation::Foreign) {
            // Somebody has put their own mark in place of ours. It is theirs to take off, so only our record goes.
            pending.machines.remove(member.uid());
        } else if annotation_has_expired || is_given_up {
            tidy.unmark.push(member.machine.clone());
        } else if has_survived && objection.is_none() {
            tidy.delete.push(member.machine.clone());
        }
    }

    if pending != group.deployment.pending_removals {
        tidy.pending = Some(pending);
    }
    tidy
}

/// Taking the annotation off is how an operator keeps a Machine that we meant to remove.
pub fn is_still_to_be_deleted(member: &Member) -> bool {
    member.removal_pending && member.machine.delete_annotation.is_some() && !member.is_deleting()
}

/// Cluster API has seen the lower `replicas` and will delete no more. Until then, a Machine that we deleted ourselves
/// might be gone by the time it looks, and it would take another.
fn cluster_api_is_done(group: &NodeGroup) -> bool {
    let has_no_surplus = |set: &Arc<MachineSet>| {
        let machines = group
            .members
            .iter()
            .filter(|member| member.machine.meta.is_owned_by(&set.meta));
        count(machines.filter(|member| !member.is_deleting())) <= set.replicas
    };
    group.replicas_propagated() && group.sets.iter().all(has_no_surplus)
}

fn still_pending(group: &NodeGroup) -> PendingRemovals {
    let mut pending = group.deployment.pending_removals.clone();
    let unfinished = group
        .members
        .iter()
        .filter(|member| member.is_deleting() || is_still_to_be_deleted(member));
    let unfinished: BTreeSet<&Uid> = unfinished.map(|member| &member.machine.meta.uid).collect();
    pending.machines.retain(|uid| unfinished.contains(uid));
    // The cancelled positions keep the numbers of the other empty replicas steady, for as long as there are any.
    if group.instance_list.empty_replicas.is_empty() && group.instance_list.hidden_replica.is_none() {
        pending.empty_replicas.clear();
    }
    pending
}
