//! The world as another cluster's provider would see it, and the world with a host out of service.

use std::sync::Arc;

use crate::model::{
    base::ids::{ClaimId, HostName, ObjectKey},
    observed::{
        claims::{Claim, Claims, SeenClaim},
        host_states::{HOSTS_CONFIG_MAP, HostState, HostStates},
        inventory::{Kind, Object},
        node::Node,
        objects::{ControlPlane, Machine, ObjectMeta},
        table::Table,
        world::World,
    },
};

/// If we have not looked into that cluster, Cluster API's word stands in for its Nodes.
pub fn as_cluster(world: &World, cluster: &ObjectKey) -> World {
    let mut seen = world.clone();
    if *cluster == world.policy.cluster && !world.policy.every_cluster {
        return seen;
    }
    let namespace = cluster.namespace.as_deref().unwrap_or_default();
    if namespace != world.policy.namespace {
        seen.inventory
            .unavailable
            .extend(world.inventory.unavailable_elsewhere.clone());
    }
    if *cluster != world.policy.cluster {
        seen.inventory.volumes = Table::default();
        seen.inventory.unavailable.remove(&Kind::Volume);
        seen.notes.control_plane = ControlPlane::Unread;
    }
    seen.policy.cluster = cluster.clone();
    namespace.clone_into(&mut seen.policy.namespace);

    let workload = world.workloads.get(cluster);
    let is_planned = |node: &Node| world.inventory.nodes.contains_key(&node.meta.key);
    let machines = world
        .inventory
        .machines
        .values()
        .filter(|machine| machine.cluster == *cluster);
    let nodes = machines.filter_map(|machine| node_of(machine));
    let nodes = nodes.filter(|node| workload.is_none() || is_planned(node));
    seen.inventory.nodes = nodes.map(|node| (node.meta.key.clone(), Arc::new(node))).collect();
    if let Some(workload) = workload {
        seen.notes.control_plane = workload.control_plane;
        workload.objects.iter().for_each(|object| seen.put(object.clone()));
    }
    seen
}

pub(super) fn node_of(machine: &Machine) -> Option<Node> {
    let name = machine.node_ref.as_ref().filter(|_| !machine.node_is_gone)?;
    Some(Node {
        meta: ObjectMeta {
            key: ObjectKey::cluster_scoped(name),
            ..machine.meta.clone()
        },
        // Without one, it would look as if Cluster API could not match it.
        provider_id: Some(machine.provider_id.clone().unwrap_or_default()),
        ready: true,
        was_ready: true,
        ..Node::default()
    })
}

/// Other clusters' providers have said that their workers would take this room.
pub fn with_room_taken(world: &World, taken: &[Claim]) -> World {
    let entry = |(number, claim): (usize, &Claim)| {
        // Of the claims that share a UID and a generation, only one would count.
        let id = format!("planned-{number}");
        let claim = Claim {
            uid: id.as_str().into(),
            at: None,
            ..claim.clone()
        };
        let seen = SeenClaim {
            claim: Some(claim),
            first_seen: world.now,
        };
        (ClaimId::from(id.as_str()), seen)
    };
    let planned = Claims {
        entries: taken.iter().enumerate().map(entry).collect(),
        ..Claims::default()
    };
    let mut world = world.clone();
    world.inventory.claims.insert(ObjectKey::default(), Arc::new(planned));
    world
}

pub fn draining(world: &World, host: &HostName) -> World {
    let mut states = world.host_states().cloned().unwrap_or_else(HostStates::default);
    states.meta.key = ObjectKey::namespaced(&world.policy.shared_namespace, HOSTS_CONFIG_MAP);
    states.entries.insert(host.clone(), HostState::Draining.to_string());
    let mut world = world.clone();
    world.inventory.unavailable.remove(&Kind::HostStates);
    world.put(Object::HostStates(Arc::new(states)));
    world
}

/// The host is offline, and its workers are wanted elsewhere. Quorum stays as it was.
pub fn losing(world: &World, host: &HostName) -> World {
    let mut world = draining(world, host);
    if let Some(member) = world
        .pve
        .resources
        .get_mut()
        .and_then(|resources| resources.hosts.get_mut(host))
    {
        member.offline = true;
    }
    world
}
