//! Which MachineDeployment would adopt a host group's MachineSet, and which has.
//!
//! A restore drops every owner reference. Cluster API then gives each set to the first MachineDeployment whose selector
//! matches it. A set with another template is an old one to its new owner, which scales it to 0.

use crate::model::{
    base::{ids::ObjectKey, labels::Labels},
    observed::{
        objects::{DEPLOYMENT_LABEL, MachineDeployment, MachineSet},
        world::World,
    },
};

/// `withheld` are the labels that the group's template lacks.
pub fn would_adopt(deployment: &MachineDeployment, group: &MachineDeployment, withheld: &Labels) -> bool {
    let label = |key: &str| match key {
        DEPLOYMENT_LABEL => Some(group.meta.name()),
        _ if withheld.contains_key(key) => None,
        _ => group.machine_labels.get(key).map(String::as_str),
    };
    // Cluster API refuses to work with an empty selector.
    let is_another = deployment.meta.key != group.meta.key && !deployment.selector.0.is_empty();
    is_another && deployment.selector.matches_by(label)
}

/// A host group's MachineSet that the group does not own.
#[derive(Clone, Copy)]
pub struct Stray<'a> {
    pub set: &'a MachineSet,
    /// The group that it was made for, which need not exist.
    pub group: &'a ObjectKey,
    pub owner: Option<&'a MachineDeployment>,
}

/// Those that still have replicas or Machines.
///
/// An adopter overwrites the set's labels. But a set keeps its name and its template, which both have its group's name.
pub fn strays(world: &World) -> Vec<Stray<'_>> {
    let inventory = &world.inventory;
    let is_in_use = |set: &&MachineSet| !set.meta.deleting && (set.replicas > 0 || set.observed_replicas > 0);
    let stray = |set| {
        let set: &MachineSet = set;
        let group = &set.template_spec.infrastructure.as_ref()?.key;
        let is_named_after_it = set
            .meta
            .name()
            .rsplit_once('-')
            .is_some_and(|(prefix, _)| prefix == &*group.name);
        let deployment = inventory.machine_deployments.get(group);
        let is_a_host_groups = match deployment {
            Some(deployment) => deployment.is_host_group(),
            None => inventory
                .proxmox_machine_templates
                .get(group)
                .is_some_and(|template| template.made_for.is_some()),
        };
        let is_at_home = deployment.is_some_and(|deployment| set.meta.is_owned_by(&deployment.meta));
        (is_named_after_it && is_a_host_groups && !is_at_home).then(|| {
            let mut deployments = inventory.machine_deployments.values().map(|deployment| &**deployment);
            Stray {
                set,
                group,
                owner: deployments.find(|deployment| set.meta.is_owned_by(&deployment.meta)),
            }
        })
    };
    let ours = inventory
        .machine_sets
        .values()
        .map(|set| &**set)
        .filter(|set| set.meta.key.namespace == world.policy.cluster.namespace);
    ours.filter(is_in_use).filter_map(stray).collect()
}
