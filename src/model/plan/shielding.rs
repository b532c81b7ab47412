//! Keeps a pool's host groups safe from adoption, as `resolve::adoption` describes it, with no Machine replaced.

use std::sync::Arc;

use crate::model::{
    base::{ids::ObjectKey, labels::Labels},
    groups::group::NodeGroup,
    observed::{objects::Machine, pool::labels_to_withhold},
    resolve::{adoption::would_adopt, pools::Pool},
    snapshot::Snapshot,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Shielding {
    /// Put these labels on each of the Machines, and then take them out of the group's template. In that order no
    /// Machine is ever without them, so health checks go on covering it.
    Group {
        group: ObjectKey,
        machines: Vec<Arc<Machine>>,
        labels: Labels,
    },
    /// Put the withheld labels on a new Machine.
    Machine(Arc<Machine>, Labels),
    /// The topology no longer looks at a MachineSet that has lost its label, so its finalizer would hang the deletion.
    Unfinalize(ObjectKey),
}

pub fn plan(snapshot: &Snapshot, pool: &Pool) -> Vec<Shielding> {
    let groups = Vec::from_iter(
        snapshot
            .groups_of(pool)
            .filter(|group| group.deployment.is_host_group()),
    );
    let mut steps = Vec::new();
    for group in groups.iter().filter(|group| !group.deployment.paused) {
        match exposed(group, &groups, pool) {
            Some(step) => steps.push(step),
            None => steps.extend(unlabelled(group)),
        }
        let sets = group.sets.iter().filter(|set| set.has_stray_finalizer);
        steps.extend(sets.map(|set| Shielding::Unfinalize(set.meta.key.clone())));
    }
    steps
}

fn exposed(group: &NodeGroup, siblings: &[&NodeGroup], pool: &Pool) -> Option<Shielding> {
    let deployment = &group.deployment;
    let mut labels = deployment.withheld_labels.clone();
    labels.extend(
        pool.origin()
            .iter()
            .flat_map(|source| labels_to_withhold(&source.selector, &deployment.machine_labels)),
    );
    let could_take_a_siblings = siblings
        .iter()
        .any(|sibling| would_adopt(deployment, &sibling.deployment, &sibling.deployment.withheld_labels));
    let is_due = (labels != deployment.withheld_labels || could_take_a_siblings) && !deployment.meta.deleting;
    is_due.then(|| {
        let living = group
            .members
            .iter()
            .filter(|member| !member.is_deleting() && !labels.is_empty());
        Shielding::Group {
            group: deployment.meta.key.clone(),
            machines: living.map(|member| member.machine.clone()).collect(),
            labels,
        }
    })
}

fn unlabelled(group: &NodeGroup) -> impl Iterator<Item = Shielding> {
    let labels = &group.deployment.withheld_labels;
    let lacks_one = |machine: &&Arc<Machine>| labels.iter().any(|(key, value)| machine.labels.get(key) != Some(value));
    let living = group
        .members
        .iter()
        .map(|member| &member.machine)
        .filter(|machine| !machine.meta.deleting);
    living
        .filter(lacks_one)
        .map(|machine| Shielding::Machine(machine.clone(), labels.clone()))
}
