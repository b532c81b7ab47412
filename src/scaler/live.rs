//! Reads groups straight from the API servers, since no Machine is removed on the word of a cache.

use std::{collections::HashSet, sync::Arc};

use futures::{
    StreamExt, TryStreamExt,
    future::{try_join, try_join_all},
    stream,
};

use super::{Cache, cache::run_blocking};
use crate::{
    capi::Api,
    model::{
        base::ids::{ObjectKey, Uid},
        groups::group::NodeGroup,
        observed::{
            inventory::{Change, Kind, Object},
            objects::{Machine, MachineDeployment, ObjectMeta},
            world::World,
        },
        snapshot::Snapshot,
    },
    ports::ApiError,
};

const MAX_LABEL_LENGTH: usize = 63;
const LOOKUPS_AT_ONCE: usize = 32;

/// Up to this many Node-less Machines are looked up one by one, and more by listing both kinds whole.
const FEW_MACHINES: usize = 8;

/// On a large cluster those lists are the slower way. One lookup costs about as much as listing this many Nodes.
const NODES_PER_LOOKUP: usize = 25;

/// Listing more would take longer than a write may. Their watch then has to do, as long as it is sound.
const MOST_VOLUMES_LISTED: usize = 2000;

pub async fn deployment(api: &Api, key: &ObjectKey) -> Result<Arc<MachineDeployment>, ApiError> {
    as_deployment(api.get(Kind::MachineDeployment, key).await?)
}

pub fn as_deployment(object: Object) -> Result<Arc<MachineDeployment>, ApiError> {
    match object {
        Object::MachineDeployment(deployment) => Ok(deployment),
        _ => Err(ApiError::Unknown("the reply is no MachineDeployment".to_owned())),
    }
}

/// What the servers have just said, to be laid over the cache.
#[derive(Default)]
pub struct Reads {
    pub deployments: Vec<Object>,
    pub groups: Vec<Fetched>,
    /// `None` for one that is gone.
    pub nodes: Vec<(ObjectKey, Option<Object>)>,
    /// `None` if the cache has to do.
    pub volumes: Option<Vec<Object>>,
    /// All that our namespace has. With none, Cluster API may skip the drain.
    pub control_plane_machines: Option<Vec<Object>>,
}

impl Reads {
    pub fn laid_over(self, mut world: World) -> World {
        for deployment in self.deployments {
            // The cache may have a later version, from an increase that landed since.
            world.inventory.apply(Change::Put(deployment), world.now);
        }
        if let Some(machines) = self.control_plane_machines {
            let cluster = &world.policy.cluster;
            let is_ours = |machine: &Machine| machine.control_plane && machine.cluster == *cluster;
            world.inventory.machines.retain(|_, machine| !is_ours(machine));
            machines.into_iter().for_each(|machine| world.put(machine));
        }
        self.groups.into_iter().for_each(|group| group.put_into(&mut world));
        for (key, node) in self.nodes {
            match node {
                Some(node) => world.put(node),
                None => drop(world.inventory.nodes.remove(&key)),
            }
        }
        if let Some(objects) = self.volumes {
            let listed = Change::Listed {
                kind: Kind::Volume,
                objects,
                requested: world.now,
            };
            world.inventory.apply(listed, world.now);
        }
        world
    }

    pub fn snapshot(self, cache: &Cache) -> Snapshot {
        run_blocking(|| Snapshot::build(self.laid_over(cache.world())))
    }
}

/// Everything that bears on a removal from these groups, which are the cache's.
pub async fn for_removal(api: &Api, cache: &Cache, cached: &[NodeGroup]) -> Result<Reads, ApiError> {
    let (reads, volumes) = try_join(groups(api, cache, cached), volumes(api, cache)).await?;
    Ok(Reads { volumes, ..reads })
}

/// The same without the volumes, for a write that removes no Machine.
pub async fn groups(api: &Api, cache: &Cache, cached: &[NodeGroup]) -> Result<Reads, ApiError> {
    Ok(Reads {
        groups: try_join_all(cached.iter().map(|group| fetch(api, cache, group))).await?,
        ..Reads::default()
    })
}

pub async fn volumes(api: &Api, cache: &Cache) -> Result<Option<Vec<Object>>, ApiError> {
    let has_to_do = {
        let inventory = &cache.snapshot().world.inventory;
        let is_watched = !inventory.unavailable.contains_key(&Kind::Volume);
        inventory.is_closed_to_us(Kind::Volume) || (is_watched && inventory.volumes.len() > MOST_VOLUMES_LISTED)
    };
    if has_to_do {
        return Ok(None);
    }
    api.list(Kind::Volume, None).await.map(Some)
}

/// One group's objects.
pub struct Fetched {
    own_sets: HashSet<Uid>,
    objects: Vec<Object>,
}

impl Fetched {
    /// In place of what the world has of that group.
    fn put_into(self, world: &mut World) {
        let is_in_group = |machine: &ObjectMeta| {
            machine
                .owner
                .as_ref()
                .is_some_and(|owner| self.own_sets.contains(owner))
        };
        world
            .inventory
            .retain(Kind::MachineSet, |set| !self.own_sets.contains(&set.uid));
        world.inventory.retain(Kind::Machine, |machine| !is_in_group(machine));
        for object in self.objects {
            world.put(object);
        }
    }
}

/// It takes one round trip if the cache was up to date.
async fn fetch(api: &Api, cache: &Cache, cached: &NodeGroup) -> Result<Fetched, ApiError> {
    let label = usable_label(cached);
    let node_count = cache.snapshot().world.inventory.nodes.len();
    // A Machine that the cache calls Node-less may have joined, or been given a VMID, a moment ago.
    let nodeless = cached.members.iter().filter(|member| !member.has_joined());
    let expected = Vec::from_iter(nodeless.filter_map(|member| Lookup::of(&member.machine)));

    let mut known = cached.deployment.clone();
    let (deployment, cluster, sets, machines, vms, mut found) = loop {
        let read = futures::try_join!(
            deployment(api, &known.meta.key),
            api.get(Kind::Cluster, &known.cluster),
            api.list(Kind::MachineSet, label),
            api.list(Kind::Machine, label),
            // Where the provider believes each VM to be.
            api.list(Kind::ProxmoxMachine, label),
            look_up_all(api, &expected, node_count),
        )?;
        // A write that is conditional on the MachineDeployment vouches for the lists only if it has not changed since
        // before they began. What we knew of it is from before.
        let current = &read.0;
        let is_as_known = current.meta.uid == known.meta.uid
            && current.generation == known.generation
            && current.pending_removals == known.pending_removals;
        if is_as_known {
            break read;
        }
        known = current.clone();
    };

    let cached_sets = cached.sets.iter().map(|set| &set.meta);
    let all_sets = cached_sets.chain(sets.iter().map(Object::meta));
    let own_sets: HashSet<Uid> = all_sets
        .filter(|set| set.is_owned_by(&deployment.meta))
        .map(|set| set.uid.clone())
        .collect();
    let is_in_group = |machine: &ObjectMeta| machine.owner.as_ref().is_some_and(|owner| own_sets.contains(owner));

    let joined = cached.members.iter().filter(|member| member.has_joined());
    let joined: HashSet<&Uid> = joined.map(|member| &member.machine.meta.uid).collect();
    let mut unexpected = Vec::new();
    for object in &machines {
        if let Object::Machine(machine) = object
            && is_in_group(&machine.meta)
            && !joined.contains(&machine.meta.uid)
        {
            unexpected.extend(Lookup::of(machine).filter(|lookup| !expected.contains(lookup)));
        }
    }
    found.extend(look_up_all(api, &unexpected, node_count).await?);

    let objects = [
        vec![Object::MachineDeployment(deployment), cluster],
        sets,
        machines,
        vms,
        found,
    ]
    .concat();
    Ok(Fetched { own_sets, objects })
}

/// What to read about one Machine that has no Node in the cache.
#[derive(PartialEq)]
struct Lookup {
    proxmox_machine: ObjectKey,
    node_ref: Option<Arc<str>>,
}

impl Lookup {
    fn of(machine: &Machine) -> Option<Self> {
        Some(Self {
            proxmox_machine: machine.proxmox_machine.clone().filter(|_| !machine.meta.deleting)?,
            node_ref: machine.node_ref.clone(),
        })
    }
}

async fn look_up_all(api: &Api, lookups: &[Lookup], node_count: usize) -> Result<Vec<Object>, ApiError> {
    if lookups.len() > FEW_MACHINES.max(node_count / NODES_PER_LOOKUP) {
        let (machines, nodes) = try_join(api.list(Kind::ProxmoxMachine, None), api.list(Kind::Node, None)).await?;
        return Ok([machines, nodes].concat());
    }
    let mut requests = Vec::new();
    for Lookup {
        proxmox_machine,
        node_ref,
    } in lookups
    {
        let node_name = node_ref.as_deref().unwrap_or(&proxmox_machine.name);
        requests.push(look_up(api, Kind::ProxmoxMachine, proxmox_machine.clone()));
        requests.push(look_up(api, Kind::Node, ObjectKey::cluster_scoped(node_name)));
    }
    let found: Vec<Option<Object>> = stream::iter(requests).buffered(LOOKUPS_AT_ONCE).try_collect().await?;
    Ok(found.into_iter().flatten().collect())
}

pub async fn look_up(api: &Api, kind: Kind, key: ObjectKey) -> Result<Option<Object>, ApiError> {
    match api.get(kind, &key).await {
        Err(ApiError::NotFound(_)) => Ok(None),
        found => found.map(Some),
    }
}

/// Ownership decides what belongs to a group. Cluster API's label only spares us listing the whole namespace, and is
/// used only where it agrees.
fn usable_label(group: &NodeGroup) -> Option<&str> {
    let name = group.name();
    let on_sets = group.sets.iter().map(|set| &set.deployment_label);
    let on_machines = group.members.iter().map(|member| &member.machine.deployment_label);
    let agrees = !group.sets.is_empty() && on_sets.chain(on_machines).all(|label| label.as_deref() == Some(name));
    (agrees && name.len() <= MAX_LABEL_LENGTH).then_some(name)
}
