//! Whether Cluster API would drain the Machine's Node, and so honour its PodDisruptionBudgets.
//!
//! It takes a cluster with no control-plane Machine for one that is being torn down, unless the control plane says that
//! it is externally managed. It then destroys the VM at once.

use super::{KeepReason, Objection, Outlook};
use crate::model::{
    groups::member::Member,
    observed::{
        objects::{ControlPlane, ControlPlaneRef},
        world::World,
    },
};

pub const NO_CONTROL_PLANE: &str = "the cluster has no control-plane Machine and no externally managed control plane";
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
        if has_a_control_plane_machine(world) {
            return Self::Happens;
        }
        match (control_plane_ref(world), world.control_plane) {
            (None, _) | (_, ControlPlane::NotHosted) => Self::IsSkipped,
            (_, ControlPlane::Hosted) => Self::Happens,
            (_, ControlPlane::Unread) => Self::Unknown,
        }
    }
}

/// The object that decides, if the Machines do not.
pub fn control_plane_to_read(world: &World) -> Option<&ControlPlaneRef> {
    control_plane_ref(world).filter(|_| !has_a_control_plane_machine(world))
}

fn control_plane_ref(world: &World) -> Option<&ControlPlaneRef> {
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
    if !member.has_joined() || member.machine.skips_drain {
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
