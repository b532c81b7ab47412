//! Writes down what a group's Nodes really have, for when it has none.
//!
//! A guest can have far less than we estimate, as with a crash kernel. With nothing remembered, cluster-autoscaler would
//! add a Node for a pod that does not fit it, remove that Node, and add the next.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde_json::json;

use crate::model::{
    base::{
        labels::Labels,
        units::{Bytes, parse_milli},
    },
    groups::{
        group::NodeGroup,
        node_template::{
            OwnNodes, is_extended_resource,
            memory::{Recipe, keeper},
        },
    },
    observed::{
        last_node::{LONGEST_LAST_NODE_BYTES, LastNode},
        node::Node,
        objects::MachineDeployment,
        world::World,
    },
    snapshot::Snapshot,
};

/// VMs of one kind differ by a little memory, and a gain of less than this is not worth a write.
const SMALLEST_GAIN: Bytes = Bytes::mib(8);

/// A device plugin reports some time after its Node is ready. cluster-autoscaler gives it this long too.
const DEVICE_PATIENCE: Duration = Duration::from_secs(900);

/// A Node, with its group.
type Sample<'a> = (&'a NodeGroup, &'a Node);

/// Each keeper whose record is to change, with the new record.
pub fn plan(snapshot: &Snapshot) -> Vec<(Arc<MachineDeployment>, LastNode)> {
    let world = &snapshot.world;
    let mut by_keeper = BTreeMap::<&str, Vec<Sample<'_>>>::new();
    for group in &snapshot.groups {
        let keeper = keeper(&group.deployment, group.role(), world);
        if let Some((keeper, nodes)) = keeper.zip(OwnNodes::among(&group.deployment, &group.sets, &group.members)) {
            let samples = nodes.all().map(|node| (group, node));
            by_keeper.entry(keeper.meta.name()).or_default().extend(samples);
        }
    }
    let change = |group: &NodeGroup| {
        let samples = by_keeper.get(group.name()).map_or(&[][..], Vec::as_slice);
        Some((
            group.deployment.clone(),
            next_record(&group.deployment, samples, world)?,
        ))
    };
    let keepers = snapshot
        .groups
        .iter()
        .filter(|group| !group.deployment.is_host_group() && group.may_be_written());
    keepers.filter_map(change).collect()
}

/// `None` if the stored one will do.
fn next_record(keeper: &MachineDeployment, samples: &[Sample<'_>], world: &World) -> Option<LastNode> {
    let stored = keeper.last_node.as_deref();
    if stored.is_none() && samples.is_empty() {
        return None;
    }
    let recipe = Recipe::of(keeper, world);
    let blank = recipe.blank()?;
    let mut record = stored.map_or(blank, |stored| recipe.what_holds(stored, world));

    // A Node's time is rounded down to the second.
    let is_of_this_recipe = |(_, node): &&Sample<'_>| node.meta.created.as_second() >= record.since.as_second();
    let mut samples = Vec::from_iter(samples.iter().filter(is_of_this_recipe).copied());
    let is_settled = samples
        .iter()
        .any(|(_, node)| world.age_of_node(node) >= DEVICE_PATIENCE);
    // Nodes with equal resources share their maps, so a large group comes down to a few.
    samples.dedup_by_key(|(group, node)| {
        (
            group.name(),
            Arc::as_ptr(&node.capacity),
            Arc::as_ptr(&node.allocatable),
        )
    });

    if let Some(smallest) = samples.iter().min_by_key(|(_, node)| memory_of(&node.allocatable)) {
        take_resources(&mut record, *smallest);
    }
    if is_settled {
        record.devices.clear();
    }
    record.devices.extend(devices_of(&samples));

    let is_news = stored != Some(&record);
    (is_news && json!(record).to_string().len() <= LONGEST_LAST_NODE_BYTES).then_some(record)
}

/// The copies of a pool's template can differ. So any Node lowers the record, and only one from the same copy raises it.
fn take_resources(record: &mut LastNode, (group, node): Sample<'_>) {
    let from = group.pve_template.as_ref().map(|id| format!("{}/{}", id.host, id.vmid));
    let from = from.unwrap_or_default();
    let [capacity, allocatable] = [&node.capacity, &node.allocatable].map(|resources| without_devices(resources));

    let (recorded, real) = (memory_of(&record.allocatable), memory_of(&allocatable));
    let is_lower = real < recorded;
    let differs_otherwise = allocatable
        .iter()
        .any(|(name, amount)| name != "memory" && record.allocatable.get(name) != Some(amount));
    let has_changed = real - recorded >= SMALLEST_GAIN || differs_otherwise;
    if record.allocatable.is_empty() || is_lower || (has_changed && from == record.from) {
        record.from = from;
        record.capacity = capacity;
        record.allocatable = allocatable;
    }
}

/// The most that any has, since the others may be waiting for their device plugin.
fn devices_of(samples: &[Sample<'_>]) -> Labels {
    let resources = samples.iter().flat_map(|(_, node)| node.capacity.iter());
    let is_a_device = |(name, amount): &(&String, &String)| is_extended_resource(name) && parse_milli(amount) > Some(0);
    let mut devices = Vec::from_iter(resources.filter(is_a_device));
    devices.sort_by_key(|(_, amount)| parse_milli(amount));
    devices
        .into_iter()
        .map(|(name, amount)| (name.clone(), amount.clone()))
        .collect()
}

fn without_devices(resources: &Labels) -> Labels {
    let mut rest = resources.clone();
    rest.retain(|name, _| !is_extended_resource(name));
    rest
}

fn memory_of(resources: &Labels) -> Bytes {
    resources
        .get("memory")
        .and_then(|text| Bytes::from_quantity(text))
        .unwrap_or_default()
}
