//! Whether cluster-autoscaler will still know a group's Node once the group is empty.

use super::{Findings, Level};
use crate::model::{
    groups::{advice::to_declare, group::NodeGroup, node_template::drift},
    observed::annotations::{CAPACITY, DEFAULT_GPU},
    snapshot::Snapshot,
};

/// A device plugin's operator can put dozens of labels on a Node.
const MOST_SHOWN: usize = 8;

pub fn check(findings: &mut Findings, snapshot: &Snapshot, group: &NodeGroup) {
    check_devices(findings, group);
    check_drift(findings, snapshot, group);
}

fn check_devices(findings: &mut Findings, group: &NodeGroup) {
    if let Some(devices @ 1..) = group.node_template.as_ref().map(|node| node.unnamed_devices) {
        let message = "its VMs get PCI devices, and until it has had a Node, no pod that asks for one makes it grow";
        let fix = format!(
            "{} For another resource, name it in {CAPACITY}gpu-type too.",
            to_declare(group, DEFAULT_GPU, &devices.to_string())
        );
        findings.add(Level::Warning, "node-template", message, fix);
    }
}

fn check_drift(findings: &mut Findings, snapshot: &Snapshot, group: &NodeGroup) {
    let mut differences = drift::differences(&snapshot.world, group);
    if differences.is_empty() {
        return;
    }
    // Labels are the most numerous, and matter only to pods that select them.
    differences.sort_by_key(|difference| matches!(difference, drift::Difference::LabelOnNodes(..)));
    let mut shown = Vec::from_iter(differences.iter().take(MOST_SHOWN).map(ToString::to_string));
    if differences.len() > MOST_SHOWN {
        shown.push(format!("and {} more", differences.len() - MOST_SHOWN));
    }

    let message = format!(
        "its Nodes differ from the template that it would scale from zero by: {}",
        shown.join("; ")
    );
    let source = group.living_pool().unwrap_or(group.name());
    let fix = format!(
        "Where every new Node will be like these, make {source}'s bootstrap template or its {CAPACITY}* \
         annotations say so. List a taint that a starting Node sheds under startupTaints."
    );
    findings.add(Level::Warning, "node-template", message, fix);
}
