//! Whether Cluster API would drain the Machine's Node, and so honour its PodDisruptionBudgets.
//!
//! It takes a cluster with no control-plane Machine for one that is being torn down, unless the control plane says that
//! it is externally managed. It does the same once the control plane is being deleted. It then destroys the VM at once.

use super::{KeepReason, Objection, Outlook};
use crate::model::{
    groups::member::Member,
    observed::{
        objects::{ControlPlane, ControlPlaneRef},
        world::World,
    },
};

pub const NO_CONTROL_PLANE: &str = "the cluster has no control-plane Machine and no externally managed control plane, or its control plane is being deleted";
pub const TO_BE_DRAINED: &str = "Give the Cluster a controlPlaneRef to an object with status.externalManagedControlPlane: true, \
     or bring its control-plane Machines back.";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Draining {
    Happens,
    IsSkipped,
    Unknown,
}

impl Draining {
    pub fn of_cluster(world: &World) -> Self {
        match (control_plane_ref(world), world.notes.control_plane) {
            (Some(_), ControlPlane::Deleting) => Self::IsSkipped,
            _ if has_a_control_plane_machine(world) => Self::Happens,
            (None, _) | (_, ControlPlane::NotHosted) => Self::IsSkipped,
            (_, ControlPlane::Hosted) => Self::Happens,
            (_, ControlPlane::Unread) => Self::Unknown,
        }
    }
}

/// Whether the control plane is worth reading even while no step is due.
pub fn rests_on_the_control_plane(world: &World) -> bool {
    let machines_decide = has_a_control_plane_machine(world) && world.notes.control_plane != ControlPlane::Deleting;
    control_plane_ref(world).is_some() && !machines_decide
}

pub fn control_plane_ref(world: &World) -> Option<&ControlPlaneRef> {
    world
        .inventory
        .clusters
        .get(&world.policy.cluster)?
        .control_plane
        .as_ref()
}

fn has_a_control_plane_machine(world: &World) -> bool {
    let mut machines = world.inventory.machines.values();
    machines.any(|machine| machine.control_plane && !machine.meta.deleting && machine.cluster == world.policy.cluster)
}

pub(super) fn objection(draining: Draining, member: &Member) -> Option<Objection> {
    // Cluster API's start-up taint has kept every workload off it.
    let never_had_pods = member.machine.node_ref.is_none() && member.node.as_ref().is_none_or(|node| node.awaits_capi);
    if !member.has_joined() || never_had_pods || member.machine.skips_drain {
        return None;
    }
    let (outlook, why, fix) = match draining {
        Draining::IsSkipped => (Outlook::Lasts, NO_CONTROL_PLANE, TO_BE_DRAINED),
        Draining::Unknown => (
            Outlook::Unknown,
            "the control plane has not been read yet",
            "Restore access to the API server.",
        ),
        Draining::Happens if member.machine.node_ref.is_some() => return None,
        // Every Node is like this for a moment after it joins.
        Draining::Happens => (
            Outlook::Unknown,
            "it has not matched the Machine to its Node",
            "If this lasts, `pve-autoscaler doctor` says what is wrong with its providerID.",
        ),
    };
    Some(Objection::new(
        KeepReason::NoDrain,
        outlook,
        format!("Cluster API would not be sure to drain it, as {why}"),
        fix,
    ))
}
