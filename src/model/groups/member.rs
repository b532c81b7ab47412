//! A Machine as a member of its group: joined, failed, being removed, and safe to delete or not.

use std::{ops::Deref, sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{
    group::ClusterContext,
    verdict::{self, Evidence, Grounds, Objection, Occasion},
};
use crate::model::{
    base::{ids::Uid, units::age},
    observed::{
        infrastructure::ProxmoxMachine,
        node::Node,
        objects::{Failure, FailureCode},
        removals::{DeleteAnnotation, NodeWhenMarked, PendingRemovals},
        volumes::Volume,
        world::World,
    },
    resolve::{
        links::MachineLinks,
        ties::{self, Tie},
    },
};

/// How long a Machine may have no VM while its provider reports an error.
const NO_VM_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub struct Member {
    links: MachineLinks,
    /// It is among the group's pending removals: `replicas` has already been lowered for it.
    pub removal_pending: bool,
    /// Never set for a Machine that has joined.
    pub failure: Option<Failure>,
    /// The volumes that would be destroyed with it.
    pub local_volumes: Vec<Arc<Volume>>,
    /// Of its pods, if they have been surveyed.
    pub ties: Vec<Tie>,
    /// Why cluster-autoscaler may not remove it, by what is last known.
    pub objection: Option<Objection>,
}

impl Deref for Member {
    type Target = MachineLinks;
    fn deref(&self) -> &MachineLinks {
        &self.links
    }
}

impl Member {
    pub fn assess(
        links: MachineLinks,
        pending: &PendingRemovals,
        grounds: Grounds,
        cluster: &ClusterContext<'_>,
    ) -> Self {
        let ClusterContext {
            world,
            volumes,
            machines,
            ..
        } = *cluster;
        let mut member = Self {
            removal_pending: pending.machines.contains(&links.machine.meta.uid),
            // A Node is proof that the VM was made, whatever the provider says.
            failure: links.node.is_none().then(|| failure(&links, world)).flatten(),
            local_volumes: volumes.living_on(&links).iter().copied().cloned().collect(),
            ties: ties::of(&links, machines, volumes, world),
            objection: None,
            links,
        };
        member.objection = verdict::judge(world, grounds, &member, &Occasion::ScaleDown, Evidence::LastKnown);
        member
    }

    pub fn name(&self) -> &str {
        self.machine.meta.name()
    }

    pub fn has_joined(&self) -> bool {
        self.node.is_some()
    }

    /// Its Node takes pods, and Cluster API knows it.
    pub fn is_ready(&self) -> bool {
        let takes_pods = |node: &Arc<Node>| node.ready && !node.awaits_capi && !node.awaits_ccm;
        self.machine.node_ref.is_some() && self.node.as_ref().is_some_and(takes_pods)
    }

    /// Whether pods may ever have run on it. In doubt they may: a Node that is silent or gone tells nothing of its past.
    pub fn may_have_been_ready(&self) -> bool {
        let has_never_taken_pods = |node: &Arc<Node>| {
            let is_still_starting = !node.ready && !node.was_ready && !node.is_silent && !node.readiness_has_changed;
            is_still_starting || node.awaits_capi || node.awaits_ccm
        };
        self.machine.node_ref.is_some() && !self.node.as_ref().is_some_and(has_never_taken_pods)
    }

    pub fn uid(&self) -> &Uid {
        &self.machine.meta.uid
    }

    pub fn is_deleting(&self) -> bool {
        self.machine.meta.deleting
    }

    pub fn is_being_removed(&self) -> bool {
        self.removal_pending || self.is_deleting()
    }

    /// It runs pods, and yet Cluster API would as soon remove it as a Machine that was born a moment ago.
    pub fn ranks_with_a_newborn(&self) -> bool {
        let is_unhealthy = |node: &Arc<Node>| !node.ready || self.machine.unhealthy || self.machine.node_ref.is_none();
        self.machine.is_updating || self.node.as_ref().is_some_and(is_unhealthy)
    }

    /// What keeps the provider from destroying its VM, once that has gone on for too long. CAPMOX itself says only that
    /// it failed.
    pub fn why_its_deletion_fails(&self, world: &World) -> Option<String> {
        let machine = self
            .proxmox_machine
            .as_ref()
            .filter(|machine| world.deletion_is_failing(machine))?;
        let objection = self
            .objection
            .as_ref()
            .filter(|objection| objection.is_known() && objection.reason.is_about_the_vm());
        Some(match objection {
            Some(objection) => format!("{}. {}", objection.message, objection.fix),
            None => format!(
                "the infrastructure provider says {}, and its log has more",
                machine.error.as_ref()?
            ),
        })
    }

    /// When we annotated it for deletion, if `replicas` has not been lowered for it. That is the state between the two
    /// writes of a removal, and it lasts if we crash there.
    pub fn unrecorded_delete_annotation(&self) -> Option<Timestamp> {
        match self.machine.delete_annotation {
            Some(DeleteAnnotation::Ours(at)) if !self.is_being_removed() => Some(at),
            _ => None,
        }
    }

    /// How long it has been in that state.
    pub fn unrecorded_mark_age(&self, world: &World) -> Option<Duration> {
        let marked = self.unrecorded_delete_annotation()?;
        // Version 0.1.0 noted no Node, and dated its marks by its own clock.
        let now = match self.machine.node_when_marked {
            Some(_) => world.management_now(),
            None => world.now,
        };
        Some(age(now, marked))
    }

    /// Whether it has a Node that it did not have when we marked it.
    pub fn joined_since_marked(&self, world: &World) -> bool {
        let (Some(node), Some(DeleteAnnotation::Ours(marked))) = (&self.node, self.machine.delete_annotation) else {
            return false;
        };
        match &self.machine.node_when_marked {
            Some(NodeWhenMarked(uid)) => uid.as_ref() != Some(&node.meta.uid),
            // Version 0.1.0 left only the time by its own clock, for which ours is the best guide. A Node's time is
            // rounded down to the second, so one from the mark's own second may be the later.
            None => node.meta.created.as_second() >= world.api_clocks.workload.earliest(marked).as_second(),
        }
    }
}

fn failure(links: &MachineLinks, world: &World) -> Option<Failure> {
    let proxmox_machine = links.proxmox_machine.as_deref();
    let reported = proxmox_machine
        .and_then(|machine| machine.failure.as_ref())
        .or(links.machine.failure.as_ref());
    reported.cloned().or_else(|| never_made(proxmox_machine?, world))
}

/// CAPMOX retries a rejected clone for ever and never calls it a failure, so after a while we do.
fn never_made(machine: &ProxmoxMachine, world: &World) -> Option<Failure> {
    let error = machine.error.as_ref()?;
    let is_overdue = world.age_of(&machine.meta) >= NO_VM_PATIENCE;
    let pve_lacks = |vmid| {
        world
            .pve
            .resources
            .get()
            .is_some_and(|all| !all.guests.contains_key(&vmid))
    };
    let has_no_vm = machine.vmid.is_none_or(pve_lacks);
    (is_overdue && has_no_vm).then(|| Failure {
        code: FailureCode::NoVm,
        message: format!("no VM after two minutes: {error}"),
    })
}
