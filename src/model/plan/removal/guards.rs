//! Each way in which a removal could cost another Machine or guest than the one meant.

use super::targets::Target;
use crate::model::{
    base::units::count,
    groups::{
        group::NodeGroup,
        holds::HoldReason,
        member::Member,
        verdict::{Evidence, Occasion},
    },
    observed::{removals::PendingRemovals, world::World},
    plan::refusal::{Refusal, RefusalReason},
};

/// Whether one target may go, given how many the same plan removes already.
pub fn check(
    world: &World,
    group: &NodeGroup,
    target: Target<'_>,
    already_removed: u32,
    occasion: &Occasion,
) -> Result<(), Refusal> {
    // A leftover annotation is harmless on a Machine that goes now, so `obstacle` weighs it against the whole plan.
    if let Some(hold) = group.holds.iter().find(|hold| hold.reason != HoldReason::LeftoverMark) {
        let message = format!("{} is held: {}. {}", group.name(), hold.message, hold.fix);
        return Err(Refusal::new(RefusalReason::Hold(hold.reason), message));
    }
    // A call is planned on fresh readings. A replacement's step is planned first, and confirmed once they are in.
    let is_a_call = *occasion == Occasion::ScaleDown;
    let evidence = if is_a_call {
        Evidence::Fresh
    } else {
        Evidence::LastKnown
    };
    match target {
        Target::Machine(member) => {
            // A replacement is on top of the minimum. One that never joined adds nothing to it, and holds a replica.
            if is_a_call && member.has_joined() {
                keeps_minimum(group, member, already_removed)?;
            }
            let objection = group.objection(world, member, occasion, evidence);
            objection.map_or(Ok(()), |objection| Err(Refusal::of_kept(member, &objection)))
        }
        Target::EmptyReplica(_) => {
            is_really_empty(group)?;
            no_machine_can_be_taken_instead(world, group, evidence)
        }
    }
}

fn keeps_minimum(group: &NodeGroup, member: &Member, already_removed: u32) -> Result<(), Refusal> {
    let min = group.settings.min;
    let size_before = group.target().saturating_sub(already_removed);
    if size_before <= min {
        let message = format!("removing {} would leave fewer than min-size {min}", member.name());
        return Err(Refusal::new(RefusalReason::MinSize, message));
    }
    Ok(())
}

/// Cancelling an empty replica annotates nothing. If the replica is not empty in Cluster API's eyes, Cluster API is
/// free to take any Machine for it.
fn is_really_empty(group: &NodeGroup) -> Result<(), Refusal> {
    // We count a Machine as gone once `replicas` was lowered for it. If something else used that decrement up, the
    // Machine survives and still fills a replica, which we list as empty.
    let has_survivor = group
        .members
        .iter()
        .any(|member| member.removal_pending && !member.is_deleting());
    if has_survivor {
        return Err(Refusal::new(
            RefusalReason::UnsafeVictim,
            "an earlier removal has yet to take effect",
        ));
    }
    // A replica is empty for a moment after every increase, until the MachineSet controller gets to it.
    if !group.replicas_propagated() {
        return Err(Refusal::new(
            RefusalReason::UnsafeVictim,
            "Cluster API may be making a Machine for that replica just now",
        ));
    }
    Ok(())
}

/// The replica's Machine can still be born between our read and our write. Cluster API then has one Machine too many,
/// and takes one without a healthy Node. That is the newborn, unless the group has another such Machine.
pub fn no_machine_can_be_taken_instead(world: &World, group: &NodeGroup, evidence: Evidence) -> Result<(), Refusal> {
    // Losing one that has not joined is as good as cancelling the replica, provided that it may go.
    let would_be_a_loss = |member: &&Member| {
        let is_kept = || group.objection(world, member, &Occasion::ScaleDown, evidence).is_some();
        member.ranks_with_a_newborn() || (!member.has_joined() && is_kept())
    };
    match group.staying().find(would_be_a_loss) {
        Some(member) => Err(Refusal::new(
            RefusalReason::UnsafeVictim,
            format!(
                "Cluster API might remove Machine {} in place of the empty replica",
                member.name()
            ),
        )),
        None => Ok(()),
    }
}

/// Something that forbids a plan as a whole.
pub struct Obstacle {
    pub refusal: Refusal,
    /// It should pass by itself within seconds.
    pub transient: bool,
}

/// `pending` is what the plan would write.
pub fn obstacle(group: &NodeGroup, pending: &PendingRemovals) -> Option<Obstacle> {
    // With two Machines annotated and `replicas` lowered by one, Cluster API may take either.
    let mut meant_to_stay = group
        .staying()
        .filter(|member| !pending.machines.contains(&member.machine.meta.uid));
    if let Some(member) = meant_to_stay.find(|member| member.unrecorded_delete_annotation().is_some()) {
        let message = format!(
            "Machine {} has the mark of an unfinished removal, and might go instead",
            member.name()
        );
        return Some(Obstacle {
            refusal: Refusal::new(RefusalReason::Hold(HoldReason::LeftoverMark), message),
            // Until it is old enough to hold the group, it belongs to a write that is still under way.
            transient: !group.is_held_for(HoldReason::LeftoverMark),
        });
    }

    // Somebody has lowered `replicas` from 3 to 2, and all 3 Machines are still there. Cluster API would delete our
    // annotated Machine to satisfy that scale-down, and then pick a second one itself for ours.
    let has_surplus = count(group.staying()) > group.deployment.replicas;
    has_surplus.then(|| Obstacle {
        refusal: Refusal::new(
            RefusalReason::Surplus,
            "Cluster API has yet to carry out somebody else's scale-down, and could spend our mark on it",
        ),
        transient: true,
    })
}
