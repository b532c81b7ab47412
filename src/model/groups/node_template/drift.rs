//! How a group's Nodes differ from the template that will stand for them once the group is empty.

use std::collections::BTreeSet;

use super::{
    NodeTemplate, Samples, Sources, is_extended_resource, labels::is_automatic, memory, own_nodes::OwnNodes,
    resources::Shape, taints::lasts,
};
use crate::model::{
    base::{
        labels::{Labels, Taint},
        units::parse_milli,
    },
    groups::group::NodeGroup,
    observed::world::World,
};

/// Memory varies a little between VMs of one shape.
const MOST_OVERSTATED: f64 = 1.01;
/// Our estimate errs low on purpose.
const MOST_UNDERSTATED: f64 = 0.9;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Difference {
    #[error("only the Nodes have the label {0}={1}")]
    LabelOnNodes(String, String),
    #[error("only the template has the label {0}={1}")]
    LabelInTemplate(String, String),
    #[error("only the Nodes have the taint {0}")]
    TaintOnNodes(Taint),
    #[error("only the template has the taint {0}")]
    TaintInTemplate(Taint),
    #[error("allocatable {resource} is {on_nodes} on the Nodes and {in_template} in the template")]
    Allocatable {
        resource: String,
        on_nodes: String,
        in_template: String,
    },
}

/// Empty for a group with no Node to compare.
pub fn differences(world: &World, group: &NodeGroup) -> Vec<Difference> {
    // With its bootstrap template gone, a group has no next Node to be wrong about.
    if world.inventory.lacks_bootstrap_template(&group.deployment) {
        return Vec::new();
    }
    let nodes = OwnNodes::among(&group.deployment, &group.sets, &group.members);
    let (Some(nodes), Some(template)) = (nodes, template_once_empty(world, group)) else {
        return Vec::new();
    };
    let mut differences = Vec::new();

    let labels = nodes.common_labels();
    for (key, value) in labels_missing(&labels, &template.labels) {
        differences.push(Difference::LabelOnNodes(key, value));
    }
    for (key, value) in labels_missing(&template.labels, &labels) {
        differences.push(Difference::LabelInTemplate(key, value));
    }

    let taints = Vec::from_iter(nodes.common_taints().filter(|taint| lasts(taint, &world.policy)));
    for taint in taints.iter().filter(|taint| !template.taints.contains(taint)) {
        differences.push(Difference::TaintOnNodes(Taint::clone(taint)));
    }
    for taint in template.taints.iter().filter(|taint| !taints.contains(taint)) {
        differences.push(Difference::TaintInTemplate(taint.clone()));
    }

    differences.extend(of_allocatable(&nodes.first.allocatable, &template.allocatable));
    differences
}

/// With no Node to learn from, in this group or any other.
fn template_once_empty(world: &World, group: &NodeGroup) -> Option<NodeTemplate> {
    let sources = Sources {
        world,
        samples: &Samples::default(),
        deployment: &group.deployment,
        settings: &group.settings,
        shape: Shape {
            vcpus: group.vcpus,
            memory: group.memory,
            disk: None,
        },
        hosts: &group.hosts,
        own_nodes: None,
        last_node: memory::recall(&group.deployment, group.role(), world),
    };
    sources.template()
}

/// The labels of somebody's choosing that `these` have and `those` lack.
fn labels_missing(these: &Labels, those: &Labels) -> Labels {
    let mut missing = these.clone();
    missing.retain(|key, value| !is_automatic(key) && those.get(key) != Some(value));
    missing
}

fn of_allocatable(on_nodes: &Labels, in_template: &Labels) -> Vec<Difference> {
    // The size of the file system is too rough an estimate to compare.
    let is_compared = |name: &&String| matches!(name.as_str(), "cpu" | "memory" | "pods") || is_extended_resource(name);
    let resources = BTreeSet::from_iter(on_nodes.keys().chain(in_template.keys()).filter(is_compared));

    let difference = |resource: &String| {
        let on_nodes = on_nodes.get(resource).map_or("0", String::as_str);
        let in_template = in_template.get(resource).map_or("0", String::as_str);
        let real = parse_milli(on_nodes)? as f64;
        let told = parse_milli(in_template)? as f64;
        let is_close = (real * MOST_UNDERSTATED..=real * MOST_OVERSTATED).contains(&told);
        (!is_close).then(|| Difference::Allocatable {
            resource: resource.clone(),
            on_nodes: on_nodes.to_owned(),
            in_template: in_template.to_owned(),
        })
    };
    resources.into_iter().filter_map(difference).collect()
}
