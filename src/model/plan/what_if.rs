//! Copies of the world with one thing changed, to be judged by the same model as the real one.

mod clusters;
mod workers;

use std::sync::Arc;

pub use self::{
    clusters::{as_cluster, draining, losing, with_room_taken},
    workers::{add_worker, refund, spend, without_machine},
};
use crate::model::{
    observed::{
        infrastructure::{HostChoice, ProxmoxMachineTemplate, VmSource},
        inventory::Object,
        objects::{MachineDeployment, MachineSet, ObjectMeta},
        pool::{HOST_LABEL, MADE_AS, MadeFor, POOL_HOSTS, POOL_LABEL, REVISION_LABEL},
        world::World,
    },
    resolve::{
        pools::{Pool, drafts::Draft, gather},
        residents::clusters_here,
    },
};

pub fn with_deployment(
    world: &World,
    deployment: &MachineDeployment,
    edit: impl FnOnce(&mut MachineDeployment),
) -> World {
    let mut edited = deployment.clone();
    edit(&mut edited);
    let mut world = world.clone();
    world.put(Object::MachineDeployment(Arc::new(edited)));
    world
}

/// With every host group that any cluster's provider would make.
pub fn with_planned_groups(world: &World) -> World {
    let mut planned = world.clone();
    for cluster in clusters_here(world) {
        let seen = as_cluster(world, cluster);
        add_planned_groups(&mut planned, &gather(&seen, |_| true), &seen);
    }
    planned
}

/// Adds the host groups that these pools lack. `seen` is the world as their cluster sees it. Returns whether any did.
pub fn add_planned_groups(world: &mut World, pools: &[Pool], seen: &World) -> bool {
    let mut has_added = false;
    for active in pools.iter().filter_map(Pool::active) {
        let drafts = active.hosts.iter().filter_map(|host| host.draft.as_ref());
        for draft in drafts.filter(|draft| draft.existing(seen).is_none() && !draft.is_taken(seen)) {
            add_host_group(world, &active.source, draft);
            has_added = true;
        }
    }
    has_added
}

/// Adds a host group as it will be once we and Cluster API have made it.
fn add_host_group(world: &mut World, source: &MachineDeployment, draft: &Draft) {
    let Some(original) = world.inventory.proxmox_machine_template(source).cloned() else {
        return;
    };
    let mut spec = original.spec.clone();
    let key = source.meta.key.sibling(&draft.name);
    let meta = ObjectMeta {
        key: key.clone(),
        uid: key.to_string().as_str().into(),
        created: world.management_now(),
        ..ObjectMeta::default()
    };
    spec.hosts = HostChoice::Allowed(vec![draft.host.clone()]);
    spec.source = draft.template.clone().map_or(VmSource::Image, VmSource::Template);
    let made_for = Some(MadeFor {
        cluster: source.cluster.clone(),
        pool: draft.pool.clone(),
        host: draft.host.clone(),
    });
    let template = ProxmoxMachineTemplate {
        meta: meta.clone(),
        spec,
        made_for,
        ..ProxmoxMachineTemplate::clone(&original)
    };
    world.put(Object::ProxmoxMachineTemplate(Arc::new(template)));

    let mut group = MachineDeployment {
        meta: meta.clone(),
        replicas: 0,
        topology_name: None,
        rollout_after: None,
        replica_managers: Vec::new(),
        resets: Vec::new(),
        ..source.clone()
    };
    group.annotations.remove(POOL_HOSTS);
    group.annotations.insert(MADE_AS.to_owned(), draft.name.clone());
    group.scheduler_hints.host_pattern = None;
    group.template_spec.bootstrap = None;
    group
        .template_spec
        .infrastructure
        .iter_mut()
        .for_each(|reference| reference.key = key.clone());
    for (label, value) in [
        (POOL_LABEL, &*draft.pool),
        (HOST_LABEL, &draft.host),
        (REVISION_LABEL, &draft.revision),
    ] {
        group.labels.insert(label.to_owned(), value.to_owned());
    }
    let set = MachineSet {
        meta: ObjectMeta {
            uid: format!("{key}-set").as_str().into(),
            owner: Some(meta.uid.clone()),
            ..meta
        },
        observed: true,
        template_spec: group.template_spec.clone(),
        ..MachineSet::default()
    };
    world.put(Object::MachineSet(Arc::new(set)));
    world.put(Object::MachineDeployment(Arc::new(group)));
}
