//! A pod, as far as it decides which Nodes can take it.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{self as core, Container, PodSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::ResourceExt;

use super::selectors;
use crate::model::{
    base::{ids::ObjectKey, units::parse_milli},
    observed::pod::{Pod, Toleration},
};

type Requests = BTreeMap<String, u128>;

pub fn pod(pod: &core::Pod) -> Pod {
    let spec = pod.spec.clone().unwrap_or_default();
    let key = ObjectKey::namespaced(&pod.namespace().unwrap_or_default(), &pod.name_any());
    let claim = |volume: &core::Volume| {
        let named = volume.persistent_volume_claim.as_ref();
        let generated = volume
            .ephemeral
            .as_ref()
            .map(|_| format!("{}-{}", key.name, volume.name));
        Some(key.sibling(&named.map(|claim| claim.claim_name.clone()).or(generated)?))
    };
    Pod {
        claims: spec.volumes.iter().flatten().filter_map(claim).collect(),
        node_affinity: selectors::node_terms(required_of_nodes(&spec)),
        key,
        uid: pod.uid().unwrap_or_default().as_str().into(),
        requests: requests(&spec),
        other_demands: other_demands(&spec),
        node: spec.node_name,
        node_selector: spec.node_selector.unwrap_or_default(),
        tolerations: spec.tolerations.into_iter().flatten().map(toleration).collect(),
    }
}

/// An empty key or effect stands for any.
fn toleration(toleration: core::Toleration) -> Toleration {
    let compares_values = matches!(toleration.operator.as_deref(), None | Some("" | "Equal"));
    Toleration {
        key: toleration.key.filter(|key| !key.is_empty()),
        value: compares_values.then(|| toleration.value.unwrap_or_default()),
        effect: toleration.effect.filter(|effect| !effect.is_empty()),
    }
}

fn amounts(quantities: Option<&BTreeMap<String, Quantity>>) -> Requests {
    let amount = |(resource, quantity): (&String, &Quantity)| Some((resource.clone(), parse_milli(&quantity.0)?));
    quantities.into_iter().flatten().filter_map(amount).collect()
}

fn requested(resources: Option<&ResourceRequirements>) -> Requests {
    amounts(resources.and_then(|resources| resources.requests.as_ref()))
}

fn combine(mut into: Requests, other: Requests, operation: fn(u128, u128) -> u128) -> Requests {
    for (resource, amount) in other {
        let known = into.entry(resource).or_default();
        *known = operation(*known, amount);
    }
    into
}

/// An init container runs alone, but for the sidecars before it. Sidecars go on beside the containers.
fn requests(spec: &PodSpec) -> Requests {
    let plus = |sum, container: &Container| combine(sum, requested(container.resources.as_ref()), u128::saturating_add);
    let mut sidecars = Requests::new();
    let mut while_starting = Requests::new();
    for container in spec.init_containers.iter().flatten() {
        let together = plus(sidecars.clone(), container);
        if container.restart_policy.as_deref() == Some("Always") {
            sidecars.clone_from(&together);
        }
        while_starting = combine(while_starting, together, u128::max);
    }
    let while_running = spec.containers.iter().fold(sidecars, plus);
    let mut requests = combine(while_running, while_starting, u128::max);
    // The pod's own requests take the place of its containers'.
    requests.extend(requested(spec.resources.as_ref()));
    combine(requests, amounts(spec.overhead.as_ref()), u128::saturating_add)
}

fn required_of_nodes(spec: &PodSpec) -> Option<&core::NodeSelector> {
    let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
    affinity.required_during_scheduling_ignored_during_execution.as_ref()
}

fn other_demands(spec: &PodSpec) -> Vec<&'static str> {
    let affinity = spec.affinity.clone().unwrap_or_default();
    let terms = required_of_nodes(spec)
        .into_iter()
        .flat_map(|required| &required.node_selector_terms);
    let mut expressions = terms.flat_map(|term| term.match_expressions.iter().flatten());
    let compares_numbers = expressions.any(|expression| matches!(expression.operator.as_str(), "Gt" | "Lt"));
    let to_pods = affinity
        .pod_affinity
        .and_then(|all| all.required_during_scheduling_ignored_during_execution);
    let from_pods = affinity
        .pod_anti_affinity
        .and_then(|all| all.required_during_scheduling_ignored_during_execution);
    let mut constraints = spec.topology_spread_constraints.iter().flatten();
    let mut ports = spec
        .containers
        .iter()
        .flat_map(|container| container.ports.iter().flatten());
    let demands = [
        ("node affinity", compares_numbers),
        ("pod affinity", to_pods.is_some() || from_pods.is_some()),
        (
            "topology spread",
            constraints.any(|constraint| constraint.when_unsatisfiable == "DoNotSchedule"),
        ),
        ("host ports", ports.any(|port| port.host_port.is_some())),
        ("resource claims", spec.resource_claims.is_some()),
        ("scheduling gates", spec.scheduling_gates.is_some()),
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
            let found = serde_json::from_value(json!({"spec": spec})).unwrap();
            assert_eq!(pod(&found).requests["cpu"], millicpus, "{case}");
        }
    }
}
