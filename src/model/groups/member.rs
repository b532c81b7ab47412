//! A Machine as a member of its group: joined, failed, being removed, and safe to delete or not.

use std::{ops::Deref, sync::Arc, time::Duration};

use jiff::Timestamp;

use crate::model::{
    base::{ids::Uid, units::age},
    observed::{
        infrastructure::ProxmoxMachine,
        node::Node,
        objects::{Failure, FailureCode},
        removals::{DeleteAnnotation, NodeWhenMarked, PendingRemovals},
        world::World,
    },
    resolve::{links::MachineLinks, other_pves::clusters_elsewhere},
};

/// How long a Machine may have no VM while its provider reports an error.
const NO_VM_PATIENCE: Duration = Duration::from_secs(120);

/// PVE is read again before a deletion. If it is too slow for that, the last regular poll will do.
const VOUCHING_AGE: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub struct Member {
    links: MachineLinks,
    /// It is among the group's pending removals: `replicas` has already been lowered for it.
    pub removal_pending: bool,
    /// Never set for a Machine that has joined.
    pub failure: Option<Failure>,
    /// Why deleting it could destroy a guest that is not its own.
    pub vmid_hazard: Option<String>,
}

impl Deref for Member {
    type Target = MachineLinks;
    fn deref(&self) -> &MachineLinks {
        &self.links
    }
}

impl Member {
    pub fn assess(links: MachineLinks, pending: &PendingRemovals, world: &World) -> Self {
        let mut member = Self {
            removal_pending: pending.machines.contains(&links.machine.meta.uid),
            failure: None,
            vmid_hazard: None,
            links,
        };
        // A Node is proof that the VM was made and is this Machine's own, whatever the provider says.
        if !member.has_joined() {
            member.failure = failure(&member, world);
            member.vmid_hazard = member
                .proxmox_machine
                .as_ref()
                .and_then(|machine| vmid_hazard(machine, world));
        }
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
        self.node.as_ref().is_some_and(is_unhealthy)
    }

    /// [`Self::vmid_hazard`] for a deletion that is about to happen, which needs readings from about now.
    pub fn deletion_hazard(&self, world: &World) -> Option<String> {
        if self.has_joined() || self.vmid_hazard.is_some() {
            return self.vmid_hazard.clone();
        }
        let machine = self.proxmox_machine.as_ref()?;
        let vmid = machine.vmid?;
        let cluster_read = world.pve.resources.at();
        let host_read = machine.host.as_ref().and_then(|host| world.pve.host(host).usage.at());
        let is_old = |read: Timestamp| age(world.now, read) > VOUCHING_AGE;
        let is_unconfirmed = cluster_read.is_some_and(is_old) || host_read.is_some_and(is_old);
        is_unconfirmed.then(|| format!("PVE did not confirm just now which guest has VMID {vmid}"))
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

/// CAPMOX deletes a machine by destroying whatever guest has its VMID, without looking at the name. A machine whose
/// clone failed still has its id written down, and PVE may since have given that to somebody's database. So the id
/// must be known to be free, or the machine's own.
fn vmid_hazard(machine: &ProxmoxMachine, world: &World) -> Option<String> {
    let World { pve, policy, now, .. } = world;
    if machine.meta.unreadable.is_some() {
        return Some("its ProxmoxMachine cannot be read".to_owned());
    }
    let vmid = machine.vmid?;

    let host_is_failing = machine
        .host
        .as_ref()
        .is_some_and(|host| pve.host(host).usage.error.is_some());
    let pve_is_failing = pve.resources.error.is_some() || host_is_failing;
    let resources = match pve.resources.within(policy.cluster_max_age(), *now) {
        Some(resources) if !pve_is_failing && pve.saw_every_guest(&pve.resources) => resources,
        _ => return Some(format!("PVE cannot tell us which guest has VMID {vmid}")),
    };

    // A host's own list has live names. The cluster's can still show the id's previous holder.
    let row = resources.guests.get(&vmid);
    let host = row.map(|row| &row.host).or(machine.host.as_ref());
    let guest = host.and_then(|host| pve.host(host).usage.within(policy.max_age, *now)?.guests.get(&vmid));
    let is_its_own = match (guest, row) {
        (Some(guest), _) => guest.name == machine.meta.name(),
        (None, Some(row)) => row.name.as_deref() == Some(machine.meta.name()),
        // The id is free now, but another machine that has it written down is about to clone into it.
        (None, None) => {
            let is_claimed = is_given_to_another(vmid, machine, world);
            return is_claimed.then(|| format!("another machine has also been given VMID {vmid}"));
        }
    };
    (!is_its_own).then(|| format!("VMID {vmid} belongs to a guest that does not bear its name"))
}

fn is_given_to_another(vmid: u32, machine: &ProxmoxMachine, world: &World) -> bool {
    let is_on_another_pve = |other: &ProxmoxMachine| {
        let mut machines = world.inventory.machines.values();
        let owner = machines.find(|owner| owner.proxmox_machine.as_ref() == Some(&other.meta.key));
        owner.is_some_and(|owner| clusters_elsewhere(world).contains(&owner.cluster))
    };
    let mut all = world.inventory.proxmox_machines.values();
    all.any(|other| other.vmid == Some(vmid) && other.meta.uid != machine.meta.uid && !is_on_another_pve(other))
}
