//! A pod, as far as it decides which Nodes can take it.

use std::{cell::OnceCell, collections::BTreeMap};

use serde_json::Value;

use crate::{
    capi::{fields::Fields, interner::Interner},
    model::{
        base::{ids::ObjectKey, units::parse_milli},
        observed::pod::{Pod, Toleration},
    },
};

type Requests = BTreeMap<String, u128>;

pub fn pod(value: &Value) -> Pod {
    let fault = OnceCell::new();
    let names = Interner::default();
    let pod = Fields::new(value, None, &names, &fault);
    let spec = pod.at("spec");
    Pod {
        key: ObjectKey::namespaced(&pod.text("metadata.namespace"), &pod.text("metadata.name")),
        uid: pod.text("metadata.uid").as_str().into(),
        node: spec.string("nodeName"),
        requests: requests(spec),
        node_selector: spec.map("nodeSelector"),
        tolerations: spec.items("tolerations").map(toleration).collect(),
        other_demands: other_demands(spec),
    }
}

fn toleration(toleration: Fields<'_>) -> Toleration {
    let compares_values = matches!(toleration.str("operator"), None | Some("Equal"));
    Toleration {
        key: toleration.string("key"),
        value: compares_values.then(|| toleration.text("value")),
        effect: toleration.string("effect"),
    }
}

fn amounts(parent: Fields<'_>, path: &str) -> Requests {
    let amount = |(resource, quantity): (&str, &str)| Some((resource.to_owned(), parse_milli(quantity)?));
    parent.pairs(path).filter_map(amount).collect()
}

fn combine(mut into: Requests, other: Requests, operation: fn(u128, u128) -> u128) -> Requests {
    for (resource, amount) in other {
        let known = into.entry(resource).or_default();
        *known = operation(*known, amount);
    }
    into
}

/// An init container runs alone, but for the sidecars before it. Sidecars go on beside the containers.
fn requests(spec: Fields<'_>) -> Requests {
    let plus =
        |sum, container: Fields<'_>| combine(sum, amounts(container, "resources.requests"), u128::saturating_add);
    let mut sidecars = Requests::new();
    let mut while_starting = Requests::new();
    for container in spec.items("initContainers") {
        let together = plus(sidecars.clone(), container);
        if container.str("restartPolicy") == Some("Always") {
            sidecars.clone_from(&together);
        }
        while_starting = combine(while_starting, together, u128::max);
    }
    let while_running = spec.items("containers").fold(sidecars, plus);
    let mut requests = combine(while_running, while_starting, u128::max);
    // The pod's own requests take the place of its containers'.
    requests.extend(amounts(spec, "resources.requests"));
    combine(requests, amounts(spec, "overhead"), u128::saturating_add)
}

fn other_demands(spec: Fields<'_>) -> Vec<&'static str> {
    let requires = |kind: &str| {
        spec.has(&format!(
            "affinity.{kind}.requiredDuringSchedulingIgnoredDuringExecution"
        ))
    };
    let mut constraints = spec.items("topologySpreadConstraints");
    let mut ports = spec.items("containers").flat_map(|container| container.items("ports"));
    let is_claimed = |volume: Fields<'_>| volume.has("persistentVolumeClaim") || volume.has("ephemeral");
    let demands = [
        ("node affinity", requires("nodeAffinity")),
        ("pod affinity", requires("podAffinity") || requires("podAntiAffinity")),
        (
            "topology spread",
            constraints.any(|constraint| constraint.str("whenUnsatisfiable") == Some("DoNotSchedule")),
        ),
        ("volumes", spec.items("volumes").any(is_claimed)),
        ("host ports", ports.any(|port| port.has("hostPort"))),
        ("resource claims", spec.has("resourceClaims")),
        ("scheduling gates", spec.has("schedulingGates")),
    ];
    demands
        .into_iter()
        .filter(|(_, is_made)| *is_made)
        .map(|(name, _)| name)
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn requests_add_up_as_the_scheduler_has_it() {
        let cpu = |amount: &str| json!({"resources": {"requests": {"cpu": amount}}});
        let sidecar = json!({"restartPolicy": "Always", "resources": {"requests": {"cpu": "200m"}}});
        for (case, spec, millicpus) in [
            ("containers", json!({"containers": [cpu("1"), cpu("500m"), {}]}), 1500),
            (
                "a larger init container",
                json!({"initContainers": [cpu("2")], "containers": [cpu("1")]}),
                2000,
            ),
            (
                "a sidecar",
                json!({"initContainers": [sidecar], "containers": [cpu("1")]}),
                1200,
            ),
            (
                "a sidecar, then an init container",
                json!({"initContainers": [sidecar, cpu("2")]}),
                2200,
            ),
            (
                "the other way round",
                json!({"initContainers": [cpu("2"), sidecar]}),
                2000,
            ),
            (
                "overhead",
                json!({"containers": [cpu("1")], "overhead": {"cpu": "250m"}}),
                1250,
            ),
            (
                "the pod's own",
                json!({"containers": [cpu("1")], "resources": {"requests": {"cpu": "3"}}}),
                3000,
            ),
        ] {
            assert_eq!(pod(&json!({"spec": spec})).requests["cpu"], millicpus, "{case}");
        }
    }
}
