//! Why a node template may lack what its bootstrap template says.

use std::collections::BTreeMap;

use crate::model::{
    groups::{
        problems::{Problem, ProblemCode},
        selection::skip_reason,
    },
    observed::{
        annotations::{CAPACITY, RESERVED},
        inventory::OutageCause,
        objects::MachineDeployment,
        world::World,
    },
};

/// A problem for each kind of bootstrap template that a group uses and that we cannot watch.
pub fn hidden_bootstrap(World { inventory, policy, .. }: &World) -> Vec<Problem> {
    let mut hidden = BTreeMap::new();
    for deployment in inventory.machine_deployments.values() {
        let is_a_group = deployment.cluster == policy.cluster && skip_reason(deployment, policy).is_none();
        if is_a_group
            && let Some(reference) = &deployment.template_spec.bootstrap
            && let Some(kind) = deployment.bootstrap_kind()
            && let Some(outage) = inventory.unavailable.get(&kind)
        {
            hidden.insert(&reference.kind, outage);
        }
    }

    let mut problems = Vec::new();
    for (kind, outage) in hidden {
        let plural = format!("{}s", kind.to_lowercase());
        let fix = match outage.cause {
            OutageCause::Forbidden => format!("Let the provider list and watch {plural}."),
            OutageCause::NotInstalled => format!("Install the bootstrap provider that serves {plural}."),
            OutageCause::Failing | OutageCause::Unauthorized => {
                format!("Check the API server, and the webhook that converts {plural}.")
            }
        };
        let message = format!("an empty group's node template may lack what its {kind} tells the kubelet: {outage}");
        problems.push(Problem::new(ProblemCode::BootstrapHidden, message, fix));
    }
    problems
}

pub fn unreadable_bootstrap(world: &World, deployment: &MachineDeployment) -> Option<Problem> {
    let template = world.inventory.bootstrap_template(deployment)?;
    let why = template.meta.unreadable.as_ref()?;
    // Settings may be out of our sight on purpose, as in a Secret. Annotations are then the whole cure.
    let is_described_by_hand = deployment
        .annotations
        .keys()
        .any(|key| key.starts_with(CAPACITY) || key == RESERVED);
    if is_described_by_hand {
        return None;
    }
    let name = template.meta.name();
    Some(Problem::new(
        ProblemCode::BootstrapUnreadable,
        format!("the node template may lack part of what bootstrap template {name} tells the kubelet: {why}"),
        format!("Correct that part, or describe the Node with {CAPACITY}* annotations on the MachineDeployment."),
    ))
}
