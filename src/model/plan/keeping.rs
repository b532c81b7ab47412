//! Keeps cluster-autoscaler away from the Nodes that may not go, and has CAPMOX look for the VMs that have migrated.
//!
//! cluster-autoscaler evicts a Node's pods before it asks us, and asks again at every scan. So a refusal alone would
//! empty the Node again and again. Its annotation `scale-down-disabled` stops it before that.

use std::{sync::Arc, time::Duration};

use super::{pool, replacement::Candidate};
use crate::model::{
    base::ids::{HostName, Uid},
    groups::{
        group::NodeGroup,
        holds,
        member::Member,
        selection::{SkipReason, skip_reason},
        verdict::{KeepReason, Objection},
    },
    observed::{
        inventory::Kind,
        node::{Node, ScaleDownAnnotation},
        objects::Machine,
        world::World,
    },
    resolve::{guests::row_of, owners::Owners},
    snapshot::Snapshot,
};

/// CAPMOX retries a failed look by itself, so a further touch only covers one that it has missed.
const TOUCH_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq)]
pub enum Keeping {
    /// With why it is kept, or `None` to let it go.
    Annotate(Arc<Node>, Option<String>),
    /// With the host that has its VM.
    Touch(Arc<Machine>, HostName),
}

pub fn plan(snapshot: &Snapshot) -> Vec<Keeping> {
    let world = &snapshot.world;
    if !holds::allow_writing(&snapshot.cluster_holds) {
        return Vec::new();
    }
    let members = snapshot
        .groups
        .iter()
        .filter(|group| group.may_be_written())
        .flat_map(|group| &group.members);
    let of_members = members.flat_map(|member| annotation(member, world).into_iter().chain(touch(member, world)));
    of_members.chain(leftovers(snapshot)).collect()
}

fn annotation(member: &Member, world: &World) -> Option<Keeping> {
    let node = member.node.as_ref().filter(|_| !member.is_being_removed())?;
    let was_kept_for_data = node
        .kept
        .as_ref()
        .is_some_and(|why| why.starts_with(KeepReason::LocalVolume.into_str()));
    let wanted = match &member.objection {
        _ if matches!(node.scale_down_annotation, ScaleDownAnnotation::Foreign { .. }) => None,
        Some(objection) if objection.is_known() => Some(objection.annotation()),
        // Not knowing neither keeps a Node nor lets one go.
        Some(_) => return None,
        None if was_kept_for_data && world.inventory.is_closed_to_us(Kind::Volume) => return None,
        None => None,
    };
    let lacks_its_guard = wanted.is_some() && node.scale_down_annotation == ScaleDownAnnotation::Absent;
    (node.kept != wanted || lacks_its_guard).then(|| Keeping::Annotate(node.clone(), wanted))
}

/// Whether or not it is about to go, since a health check or a rollout would leave its VM behind too. One that is being
/// drained can still be saved.
fn touch(member: &Member, world: &World) -> Option<Keeping> {
    let host = member.unnoticed_host(&world.pve)?;
    let vm = member.proxmox_machine.as_deref()?;
    let is_settled_there = row_of(vm, &world.pve).is_some_and(|row| row.lock.is_none());
    let was_touched = member.machine.seen_on.as_ref().is_some_and(|(seen_on, at)| {
        seen_on == host && world.api_clocks.management.age(world.now, *at) < TOUCH_INTERVAL
    });
    (is_settled_there && !was_touched && !vm.meta.deleting)
        .then(|| Keeping::Touch(member.machine.clone(), host.clone()))
}

/// The Nodes of a MachineDeployment that is no group any more. One outside `--group-selector` is another provider's.
fn leftovers(snapshot: &Snapshot) -> Vec<Keeping> {
    let world = &snapshot.world;
    if snapshot.skipped.is_empty() {
        return Vec::new();
    }
    let owners = Owners::new(&world.inventory);
    let is_left = |machine: &Machine| {
        owners.deployment_of(machine).is_some_and(|deployment| {
            let is_skipped = snapshot
                .skipped
                .iter()
                .any(|skipped| skipped.name == deployment.meta.name());
            is_skipped && skip_reason(deployment, &world.policy) != Some(SkipReason::NotSelected)
        })
    };
    let left = snapshot.machines.iter().filter(|links| is_left(&links.machine));
    let kept = left
        .filter_map(|links| links.node.clone())
        .filter(|node| node.kept.is_some());
    kept.map(|node| Keeping::Annotate(node, None)).collect()
}

/// A worker that may not go.
pub struct Kept<'a> {
    pub group: &'a NodeGroup,
    pub member: &'a Member,
    pub objection: Objection,
}

/// Those that nothing may remove, and those that are due to be replaced and cannot be.
pub fn kept(snapshot: &Snapshot) -> Vec<Kept<'_>> {
    let candidates = pool::candidates(snapshot);
    let unreplaceable = candidates
        .iter()
        .filter_map(|candidate| Some((candidate.uid(), why_it_is_not_replaced(candidate)?)));
    let unreplaceable: foldhash::HashMap<&Uid, &Objection> = unreplaceable.collect();

    let mut kept = Vec::new();
    for group in &snapshot.groups {
        for member in group.staying() {
            let standing = member.objection.as_ref().filter(|objection| objection.is_known());
            let objection = standing.or_else(|| unreplaceable.get(member.uid()).copied());
            kept.extend(objection.map(|objection| Kept {
                group,
                member,
                objection: with_warning(objection, group),
            }));
        }
    }
    kept
}

/// Only a host group is never rolled by Cluster API.
fn with_warning(objection: &Objection, group: &NodeGroup) -> Objection {
    let mut objection = objection.clone();
    let is_a_loss = matches!(objection.reason, KeepReason::LocalVolume | KeepReason::Vmid);
    if is_a_loss && !group.deployment.is_host_group() && !group.deployment.strategy.on_delete {
        objection.fix = format!(
            "Do not change the version or the templates of {}: Cluster API would replace this Machine without asking. {}",
            group.name(),
            objection.fix
        );
    }
    objection
}

/// A tie keeps it only while the hosts that suit its pods are full, and another is not.
fn why_it_is_not_replaced<'a>(candidate: &'a Candidate<'_>) -> Option<&'a Objection> {
    let has_room = |group: &NodeGroup| group.room_for_surge() > 0;
    let tie = candidate.not_to.iter().find(|(group, _)| has_room(group));
    let tie = tie.filter(|_| !candidate.to.iter().any(|group| has_room(group)));
    candidate.known_objection().or(tie.map(|(_, tie)| tie))
}
