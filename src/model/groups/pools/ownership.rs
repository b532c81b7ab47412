//! The problems of host groups whose MachineSets another MachineDeployment could adopt, or has.

use serde_json::{Value, json};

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
        Some(rightful) => format!(
            "Give it back at once: {kubectl} patch machineset {} --type=json -p {}",
            quoted(set),
            quoted(&giving_back(rightful).to_string())
        ),
        None => format!(
            "Restore the MachineDeployment {name}. We do not make it anew, as an empty one would remove the set's Machines."
        ),
    };
    Problem::new(ProblemCode::WrongOwner, message, fix)
}

/// The adopter has overwritten the set's labels and lowered its size, and the group has made a second set since. Of two
/// sets of the group's size Cluster API keeps the older, which is this one.
fn giving_back(rightful: &MachineDeployment) -> Value {
    let set = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
    let name = rightful.meta.name();
    let mut patch = vec![
        set("/metadata/ownerReferences/0/name", json!(name)),
        set("/metadata/ownerReferences/0/uid", json!(*rightful.meta.uid)),
        set("/spec/replicas", json!(rightful.replicas)),
    ];
    let mut labels = rightful.machine_labels.clone();
    labels.insert(DEPLOYMENT_LABEL.to_owned(), name.to_owned());
    labels.retain(|key, _| rightful.selector.0.iter().any(|requirement| requirement.key == *key));
    let pointer = |key: &str| format!("/metadata/labels/{}", key.replace('/', "~1"));
    patch.extend(labels.iter().map(|(key, value)| set(&pointer(key), json!(value))));
    patch.into()
}
