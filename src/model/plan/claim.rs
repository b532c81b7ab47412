//! The claim that goes before an increase.

use std::sync::Arc;

use crate::model::{
    base::ids::Uid,
    groups::group::{NodeGroup, placement},
    observed::{claims::Claim, objects::IpPoolRef, world::World},
};

/// For `count` more VMs. `None` if we make no claims.
pub fn of(world: &World, group: &NodeGroup, count: u32) -> Option<Claim> {
    describe(world, group, count).filter(|_| world.uses_claims())
}

/// What `count` more VMs would take, for a provider that may not see the group.
pub fn describe(world: &World, group: &NodeGroup, count: u32) -> Option<Claim> {
    let deployment = &group.deployment;
    let placement = placement(deployment, world).ok()?;
    let spec = placement.spec;
    let template_store = || Some(placement.config?.disks.first()?.store.clone());
    let mut claim = Claim {
        namespace: world.policy.namespace.clone(),
        cluster: deployment.cluster.name.to_string(),
        group: group.name().to_owned(),
        uid: deployment.meta.uid.clone(),
        generation: deployment.generation.saturating_add(1),
        at: Some(world.management_now()),
        count,
        hosts: placement.hosts.clone(),
        vcpus: placement.vcpus,
        memory_bytes: placement.memory,
        template: placement.template_id().cloned(),
        store: spec.storage.clone().or_else(template_store),
        boot_volume: spec.boot_volume.clone(),
        vmid_range: placement.vmid_range.clone(),
        ..Claim::default()
    };
    for pool in &placement.pools {
        match pool {
            IpPoolRef::InCluster(key) => claim.ip_pools.push(key.name.to_string()),
            IpPoolRef::Global(key) => claim.global_ip_pools.push(key.name.to_string()),
        }
    }
    Some(claim)
}

/// Frees the room that an earlier provider of ours has claimed for this group.
///
/// That provider's patch and ours are conditional on the same spec, so only one can land, and ours may have its room.
pub fn take_over(world: &mut World, group: &Uid) {
    for lease in world.inventory.claims.values_mut() {
        for entry in Arc::make_mut(lease).entries.values_mut() {
            entry.claim.take_if(|claim| claim.uid == *group);
        }
    }
}
