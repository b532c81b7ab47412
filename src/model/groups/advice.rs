//! Advice on a MachineDeployment's annotations and size that is safe to follow to the letter.

use std::collections::BTreeMap;

use super::group::NodeGroup;
use crate::model::{
    base::shell::quoted,
    observed::{
        annotations::{CAPACITY, DEFAULT_GPU, MAX_SIZE, MIN_SIZE, parse_size},
        objects::{MachineDeployment, Tool},
        pool::MADE_AS,
    },
};

/// How far beyond today's size a proposed `max-size` lets it grow.
const PROPOSED_GROWTH: u32 = 5;

pub fn proposed_max_size(deployment: &MachineDeployment) -> u32 {
    deployment.replicas.saturating_add(PROPOSED_GROWTH)
}

/// The size annotations for one that has no `max-size`. They remove no node.
pub fn proposed_sizes(deployment: &MachineDeployment) -> Vec<(&'static str, String)> {
    let min = size(deployment, MIN_SIZE);
    let max = proposed_max_size(deployment).max(min.unwrap_or(0));
    let lacking_min = min.is_none().then(|| (MIN_SIZE, deployment.replicas.to_string()));
    lacking_min.into_iter().chain([(MAX_SIZE, max.to_string())]).collect()
}

/// How to put annotations on it so that they stay. Whoever keeps it from a manifest may take off what is not in there.
pub fn to_annotate(deployment: &MachineDeployment, annotations: &[(&str, String)]) -> String {
    let cluster = &deployment.cluster;
    let name = deployment.meta.name();
    let mut annotations = BTreeMap::from_iter(annotations.iter().cloned());
    if deployment.topology_name.is_some() || deployment.tool.is_some() {
        for (key, needed) in sizes_that_hold_replicas(deployment) {
            let asked = annotations.entry(key).or_insert_with(|| needed.to_string());
            if parse_size(asked) < Some(needed) {
                *asked = needed.to_string();
            }
        }
    }
    let lines =
        |line: fn(&str, &str) -> String| String::from_iter(annotations.iter().map(|(key, value)| line(key, value)));
    let yaml = lines(|key, value| format!("\n{key}: {value:?}"));
    // Without the sizes, Cluster API would answer the loss of `replicas` with 1. So that goes in a second step.
    let then = "\nOnce that is applied, take replicas";
    match (&deployment.topology_name, deployment.tool) {
        (Some(entry), _) => format!(
            "In Cluster {}, add to the metadata.annotations of the entry {entry} of \
             spec.topology.workers.machineDeployments:{yaml}{then} off the entry.",
            cluster.name,
        ),
        (None, Some(Tool::Flux)) => {
            format!("In Git, add to the metadata.annotations of {name}:{yaml}{then} out of that manifest.")
        }
        (None, Some(Tool::ArgoCd)) => format!(
            "In Git, add to the metadata.annotations of {name}:{yaml}{then} out of that manifest, and list \
             /spec/replicas in the Application's ignoreDifferences."
        ),
        (None, Some(Tool::Helm)) => format!(
            "In its Helm chart or that chart's values, add to the metadata.annotations of {name}:{yaml}{then} out of the template."
        ),
        (None, Some(Tool::Terraform)) => format!(
            "In its Terraform resource, add to the metadata.annotations of {name}:{}{then} out of the manifest.",
            lines(|key, value| format!("\n{key:?} = {value:?}"))
        ),
        (None, None) => format!(
            "kubectl -n {} annotate machinedeployment {}{}",
            quoted(cluster.namespace.as_deref().unwrap_or_default()),
            quoted(name),
            lines(|key, value| format!(" {key}={}", quoted(value))),
        ),
    }
}

/// How to tell an empty group of a resource that only a Node would show, such as a GPU or huge pages.
pub fn to_declare(group: &NodeGroup, resource: &str, amount: &str) -> String {
    let owner = group.living_pool().unwrap_or(group.name());
    let annotations = match resource {
        DEFAULT_GPU => format!("{CAPACITY}gpu-count={amount}"),
        _ if resource.starts_with("hugepages-") => format!("{CAPACITY}{resource}={amount}"),
        _ => format!("{CAPACITY}gpu-count={amount} and {CAPACITY}gpu-type={resource}"),
    };
    format!(
        "If each of its Nodes has {amount} of {resource}, annotate the MachineDeployment {owner} with {annotations}."
    )
}

/// When `replicas` is removed, Cluster API fills it in again: with 1 unless both size annotations are there, and
/// otherwise with no more than `max-size`. So these have to come first. One that was set by hand does not count, as the
/// tool that applies the removal may take it off.
fn sizes_that_hold_replicas(deployment: &MachineDeployment) -> Vec<(&'static str, u32)> {
    let replicas = deployment.replicas;
    let is_by_hand = |annotation| deployment.annotated_by_hand.contains(&annotation);
    let mut first = Vec::new();
    if !deployment.annotations.contains_key(MIN_SIZE) || is_by_hand(MIN_SIZE) {
        first.push((MIN_SIZE, size(deployment, MIN_SIZE).unwrap_or(0)));
    }
    let max = size(deployment, MAX_SIZE);
    if max.is_none_or(|max| max < replicas) || is_by_hand(MAX_SIZE) {
        first.push((MAX_SIZE, max.unwrap_or(1).max(replicas)));
    }
    first
}

/// `removal` begins in lower case.
pub fn to_give_up_replicas(deployment: &MachineDeployment, removal: &str) -> String {
    let sizes = sizes_that_hold_replicas(deployment).into_iter();
    let first = Vec::from_iter(sizes.map(|(key, size)| format!("{key}={size}")));
    if first.is_empty() {
        return format!("Keep both size annotations in the manifest, and {removal}.");
    }
    format!(
        "First add the annotation {} to the manifest and apply it, or Cluster API will change the size. Then {removal}.",
        first.join(" and ")
    )
}

/// For one whose `replicas` another field manager sets too.
pub fn to_end_a_contest(deployment: &MachineDeployment) -> String {
    if deployment.annotations.contains_key(MADE_AS) {
        return "A host group has no manifest, so do not scale it. Set the min-size of its pool's source instead."
            .to_owned();
    }
    to_give_up_replicas(deployment, "remove spec.replicas from the manifest that it applies")
}

fn size(deployment: &MachineDeployment, annotation: &str) -> Option<u32> {
    parse_size(deployment.annotations.get(annotation)?)
}
