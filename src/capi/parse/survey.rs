//! Pods and volumes, as far as they speak against removing a Node.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod, PodSpec};
use kube::ResourceExt;

use super::selectors;
use crate::model::{
    base::{ids::ObjectKey, selector::Selector},
    observed::{
        moves::SurveyedPod,
        node::HOSTNAME,
        objects::ObjectMeta,
        volumes::{Volume, VolumeClaim},
    },
};

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

/// `None` if it asks for nothing, has finished, or belongs to its Node and so is not moved.
pub fn pod(pod: &Pod) -> Option<SurveyedPod> {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let has_finished = matches!(phase, Some("Succeeded" | "Failed"));
    let mut owners = pod.owner_references().iter();
    if has_finished || owners.any(|owner| matches!(owner.kind.as_str(), "DaemonSet" | "Node")) {
        return None;
    }
    let key = ObjectKey::namespaced(pod.metadata.namespace.as_ref()?, pod.metadata.name.as_ref()?);
    let spec = pod.spec.as_ref()?;
    let claims = spec
        .volumes
        .iter()
        .flatten()
        .filter_map(|volume| volume.persistent_volume_claim.as_ref());
    let surveyed = SurveyedPod {
        is_unevictable: pod
            .annotations()
            .get(SAFE_TO_EVICT)
            .is_some_and(|value| value == "false"),
        minds_other_pods_zones: topology_keys(spec).any(|key| key != HOSTNAME),
        claims: claims.map(|claim| key.sibling(&claim.claim_name)).collect(),
        affinity: affinity(spec),
        key,
    };
    let asks_for_a_place =
        surveyed.minds_other_pods_zones || !surveyed.claims.is_empty() || !surveyed.affinity.is_empty();
    (surveyed.is_unevictable || asks_for_a_place).then_some(surveyed)
}

/// Of the topology spread and the affinities to other pods that the scheduler must keep to.
fn topology_keys(spec: &PodSpec) -> impl Iterator<Item = &str> {
    let spreads = spec.topology_spread_constraints.iter().flatten();
    let of_spreads = spreads
        .filter(|spread| spread.when_unsatisfiable == "DoNotSchedule")
        .map(|spread| spread.topology_key.as_str());
    let affinity = spec.affinity.as_ref();
    let beside = affinity.and_then(|affinity| affinity.pod_affinity.as_ref());
    let apart = affinity.and_then(|affinity| affinity.pod_anti_affinity.as_ref());
    let required = [
        beside.and_then(|rules| rules.required_during_scheduling_ignored_during_execution.as_ref()),
        apart.and_then(|rules| rules.required_during_scheduling_ignored_during_execution.as_ref()),
    ];
    of_spreads.chain(
        required
            .into_iter()
            .flatten()
            .flatten()
            .map(|term| term.topology_key.as_str()),
    )
}

/// The node selector has to hold as well as one of the terms, so it goes into each.
fn affinity(spec: &PodSpec) -> Vec<Selector> {
    let labels = spec.node_selector.iter().flatten();
    let by_selector = Vec::from_iter(labels.map(|(key, value)| selectors::equality(key, value)));
    let affinity = spec
        .affinity
        .as_ref()
        .and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    let mut terms = selectors::node_terms(required);
    if terms.is_empty() && !by_selector.is_empty() {
        terms.push(Selector::default());
    }
    terms.iter_mut().for_each(|term| term.0.extend_from_slice(&by_selector));
    terms
}

pub fn volume(volume: PersistentVolume) -> Volume {
    let spec = volume.spec.unwrap_or_default();
    let claim = spec
        .claim_ref
        .and_then(|claim| Some(ObjectKey::namespaced(&claim.namespace?, &claim.name?)));
    let phase = volume.status.and_then(|status| status.phase);
    let has_lost_its_claim = matches!(phase.as_deref(), Some("Released" | "Failed"));
    let is_retained = has_lost_its_claim && spec.persistent_volume_reclaim_policy.as_deref() == Some("Retain");
    let holds_data = !has_lost_its_claim || is_retained;
    Volume {
        meta: ObjectMeta::default(),
        claim: claim.filter(|_| holds_data),
        is_retained,
        is_a_path: spec.local.is_some() || spec.host_path.is_some(),
        affinity: selectors::node_terms(spec.node_affinity.and_then(|affinity| affinity.required).as_ref()),
    }
}

pub fn volume_claim(claim: &PersistentVolumeClaim) -> VolumeClaim {
    let mut owners = claim.owner_references().iter();
    VolumeClaim {
        meta: ObjectMeta::default(),
        is_ephemeral: owners.any(|owner| owner.controller == Some(true) && owner.kind == "Pod"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_hard_rule_over_more_than_a_node_minds_zones() {
        let spread =
            |key, when| json!({"topologySpreadConstraints": [{"topologyKey": key, "whenUnsatisfiable": when}]});
        let required = |kind: &str, key| json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": key}]}}});
        for (spec, expected) in [
            (spread("topology.kubernetes.io/zone", "DoNotSchedule"), true),
            (spread("topology.kubernetes.io/zone", "ScheduleAnyway"), false),
            (spread(HOSTNAME, "DoNotSchedule"), false),
            (required("podAntiAffinity", "rack"), true),
            (required("podAffinity", "rack"), true),
            (required("podAntiAffinity", HOSTNAME), false),
        ] {
            let found = json!({"metadata": {"namespace": "shop", "name": "db"}, "spec": spec});
            let surveyed = pod(&serde_json::from_value(found).unwrap());
            assert_eq!(
                surveyed.is_some_and(|pod| pod.minds_other_pods_zones),
                expected,
                "{spec}"
            );
        }
    }

    #[test]
    fn only_pods_that_a_drain_evicts_count() {
        for (owner, phase, expected) in [
            ("StatefulSet", "Running", true),
            ("StatefulSet", "Pending", true),
            ("Job", "Succeeded", false),
            ("DaemonSet", "Running", false),
            ("Node", "Running", false),
        ] {
            let metadata = json!({"namespace": "shop", "name": "db", "ownerReferences": [{"kind": owner}]});
            let spec = json!({"nodeSelector": {"disk": "ssd"}});
            let found = json!({"metadata": metadata, "spec": spec, "status": {"phase": phase}});
            let counts = pod(&serde_json::from_value(found).unwrap()).is_some();
            assert_eq!(counts, expected, "{owner} {phase}");
        }
    }
}
