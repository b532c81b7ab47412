//! The MachineDeployment controller. It chooses which MachineSet shrinks without looking at any mark.

use serde_json::{Value, json};

use super::{Controllers, View, machine_set::is_up_for_adoption, owned_by, set_status};
use crate::lab::{
    kube::{Object, Write},
    manifests::{DEPLOYMENT_LABEL, MIN_SIZE, patched},
};

/// A change to any other field is made in place.
pub fn is_current(set: &Value, deployment: &Value) -> bool {
    let (of_set, wanted) = (
        &set["spec"]["template"]["spec"],
        &deployment["spec"]["template"]["spec"],
    );
    ["version", "infrastructureRef", "bootstrap", "failureDomain"]
        .iter()
        .all(|field| of_set[field] == wanted[field])
}

fn set_labels(deployment: &Value) -> Value {
    let of_template = deployment["spec"]["template"]["metadata"]["labels"].clone();
    patched(of_template, &json!({DEPLOYMENT_LABEL: deployment.name()}))
}

/// The merge patch from one set of labels to another.
fn relabelling(from: &Value, to: &Value) -> Value {
    let keys = [from, to]
        .into_iter()
        .flat_map(|labels| labels.as_object().into_iter().flatten());
    let changed = keys.filter(|(key, _)| from[key] != to[key]);
    Value::from_iter(changed.map(|(key, _)| (key.clone(), to[key].clone())))
}

fn replicas(object: &Value) -> u64 {
    object["spec"]["replicas"].number()
}

pub fn reconcile(lab: &mut Controllers, view: &View, writes: &mut Vec<Write>) {
    for deployment in view
        .all("machinedeployments")
        .filter(|deployment| !view.is_paused(deployment))
    {
        if lab.deployments_stopped {
            return;
        }
        let (name, spec) = (deployment.name(), &deployment["spec"]);
        if spec["replicas"].is_null() {
            // In a real cluster this is the webhook's doing.
            let min: u64 = deployment["metadata"]["annotations"][MIN_SIZE]
                .text_or_empty()
                .parse()
                .unwrap_or(1);
            writes.push(Write::patch(
                "machinedeployments",
                name,
                json!({"spec": {"replicas": min}}),
            ));
            continue;
        }
        // Of two that match, the first by name wins.
        for set in view
            .all("machinesets")
            .filter(|set| is_up_for_adoption(set, deployment))
        {
            let conditional = json!({"metadata": {"resourceVersion": set["metadata"]["resourceVersion"]}});
            writes.push(Write::patch(
                "machinesets",
                set.name(),
                owned_by(conditional, deployment),
            ));
        }
        if view.all("machinesets").any(|set| is_up_for_adoption(set, deployment)) {
            continue;
        }
        let mut sets: Vec<&Value> = view
            .all("machinesets")
            .filter(|set| set.is_owned_by(deployment))
            .collect();
        sets.sort_by_key(|set| (set["metadata"]["creationTimestamp"].text(), set.name()));
        let total = |field: &str| {
            sets.iter()
                .map(|set| set["status"][field].number_or_zero())
                .sum::<u64>()
        };
        let status = json!({"observedGeneration": deployment["metadata"]["generation"], "replicas": total("replicas"), "readyReplicas": total("readyReplicas")});
        set_status(writes, "machinedeployments", deployment, status);

        match sets.iter().find(|set| is_current(set, deployment)) {
            Some(current) => {
                let template = &current["spec"]["template"];
                let relabelling = relabelling(&current["metadata"]["labels"], &set_labels(deployment));
                if patched(template.clone(), &spec["template"]) != *template || relabelling != json!({}) {
                    let template = patched(json!({"metadata": {"labels": relabelling}}), &spec["template"]);
                    let in_place = json!({"metadata": {"labels": relabelling}, "spec": {"selector": spec["selector"], "template": template}});
                    writes.push(Write::patch("machinesets", current.name(), in_place));
                }
                roll(deployment, current, &sets, writes);
            }
            None => {
                let set_spec = json!({"clusterName": spec["clusterName"], "replicas": 0, "selector": spec["selector"], "template": spec["template"]});
                let set = view
                    .flavour
                    .object("machinesets", &format!("{name}-{}", lab.suffix()), set_spec);
                writes.push(Write::create(owned_by(
                    patched(set, &json!({"metadata": {"labels": set_labels(deployment)}})),
                    deployment,
                )));
            }
        }
    }
}

/// The new set shrinks only if it alone is too large. Otherwise the old ones do, the oldest first.
fn roll(deployment: &Value, current: &Value, sets: &[&Value], writes: &mut Vec<Write>) {
    let spec = &deployment["spec"];
    let rolling = &spec["rollout"].get("strategy").unwrap_or(&spec["strategy"])["rollingUpdate"];
    let (wanted, surge) = (replicas(deployment), rolling["maxSurge"].as_u64().unwrap_or(1));
    let mut resize = |set: &Value, size: u64| {
        if size != replicas(set) {
            writes.push(Write::patch(
                "machinesets",
                set.name(),
                json!({"spec": {"replicas": size}}),
            ));
        }
    };
    // A Machine that is still being deleted keeps its slot.
    let occupied: u64 = sets
        .iter()
        .map(|set| replicas(set).max(set["status"]["replicas"].number_or_zero()))
        .sum();
    resize(
        current,
        wanted.min(replicas(current) + (wanted + surge).saturating_sub(occupied)),
    );

    let ready = |set: &Value| set["status"]["readyReplicas"].number_or_zero().min(replicas(set));
    let least_available = wanted.saturating_sub(rolling["maxUnavailable"].number_or_zero());
    let total: u64 = sets.iter().map(|set| replicas(set)).sum();
    let mut spare = total.saturating_sub(least_available + replicas(current) - ready(current));
    for old in sets.iter().filter(|set| set.name() != current.name()) {
        let taken = spare.min(replicas(old));
        resize(old, replicas(old) - taken);
        spare -= taken;
    }
}
