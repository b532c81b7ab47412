//! The problems of host groups whose MachineSets another MachineDeployment could adopt, or has.

use serde_json::json;

use crate::model::{
    base::shell::quoted,
    groups::{
        holds::{Hold, HoldReason},
        problems::{Problem, ProblemCode},
    },
    observed::{
        objects::{DEPLOYMENT_LABEL, MachineDeployment},
        pool::labels_to_withhold,
        world::World,
    },
    resolve::{
        adoption::{Stray, would_adopt},
        pools::Pool,
    },
};

/// A selector that still matches once we have withheld all that we can. Only its owner can mend that.
pub fn adoptable(pool: &Pool, world: &World) -> Option<Problem> {
    let group = &pool.members.iter().find(|member| member.host.is_some())?.deployment;
    let mut withheld = group.withheld_labels.clone();
    withheld.extend(
        pool.origin()
            .iter()
            .flat_map(|source| labels_to_withhold(&source.selector, &group.machine_labels)),
    );
    let mut others = world
        .inventory
        .machine_deployments
        .values()
        .filter(|other| other.cluster == group.cluster && !other.is_host_group());
    let name = others.find(|other| would_adopt(other, group, &withheld))?.meta.name();
    Some(Problem::new(
        ProblemCode::PoolAdoptable,
        format!(
            "the selector of {name} matches the host groups of pool {}, so after a restore it could remove their Machines",
            pool.name
        ),
        format!(
            "In the manifest of {name}, add `{DEPLOYMENT_LABEL}: {name}` to spec.selector.matchLabels and to \
             spec.template.metadata.labels. No Machine is replaced for that."
        ),
    ))
}

/// On a MachineDeployment that has adopted one. Any change of its `replicas` would be spent on that set's Machines.
pub fn hold(deployment: &MachineDeployment, strays: &[Stray<'_>], world: &World) -> Option<Hold> {
    let stray = strays
        .iter()
        .find(|stray| stray.set.meta.is_owned_by(&deployment.meta))?;
    let Problem { message, fix, .. } = wrong_owner(stray, world);
    Some(Hold::new(HoldReason::WrongOwner, message, fix))
}

/// A set with no owner goes back to its group within seconds, unless that group is missing.
pub fn of_strays(strays: &[Stray<'_>], world: &World) -> Vec<Problem> {
    let is_lost =
        |stray: &&Stray<'_>| stray.owner.is_some() || !world.inventory.machine_deployments.contains_key(stray.group);
    strays
        .iter()
        .filter(is_lost)
        .map(|stray| wrong_owner(stray, world))
        .collect()
}

fn wrong_owner(Stray { set, group, owner }: &Stray<'_>, world: &World) -> Problem {
    let (set, name) = (set.meta.name(), &group.name);
    let kubectl = format!("kubectl -n {}", quoted(&world.policy.namespace));
    let message = match owner {
        Some(owner) => format!(
            "MachineSet {set} of host group {name} belongs to {}, which removes its Machines",
            owner.meta.name()
        ),
        None => format!("MachineSet {set} has lost its host group {name}"),
    };
    let fix = match world.inventory.machine_deployments.get(*group) {
        Some(rightful) => {
            let replace = |field: &str, value: &str| json!({"op": "replace", "path": format!("/metadata/ownerReferences/0/{field}"), "value": value});
            let patch = json!([replace("name", name), replace("uid", &rightful.meta.uid)]).to_string();
            format!(
                "Give it back at once: {kubectl} patch machineset {} --type=json -p {}",
                quoted(set),
                quoted(&patch)
            )
        }
        None => format!(
            "Restore the MachineDeployment {name}. We do not make it anew, as an empty one would remove the set's Machines."
        ),
    };
    Problem::new(ProblemCode::WrongOwner, message, fix)
}
