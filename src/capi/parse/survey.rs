//! Pods and volumes, as far as they speak against removing a Node.

use std::cell::OnceCell;

use serde_json::Value;

use super::selectors;
use crate::{
    capi::{fields::Fields, interner::Interner},
    model::{
        base::{ids::ObjectKey, selector::Selector},
        observed::{
            moves::SurveyedPod,
            objects::ObjectMeta,
            volumes::{Volume, VolumeClaim},
        },
    },
};

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

/// `None` if it asks for nothing, has finished, or belongs to its Node and so is not moved.
pub fn pod(value: &Value) -> Option<SurveyedPod> {
    let fault = OnceCell::new();
    let names = Interner::default();
    let pod = Fields::new(value, None, &names, &fault);
    let has_finished = matches!(pod.str("status.phase"), Some("Succeeded" | "Failed"));
    let mut owners = pod.items("metadata.ownerReferences");
    if has_finished || owners.any(|owner| matches!(owner.str("kind"), Some("DaemonSet" | "Node"))) {
        return None;
    }
    let key = ObjectKey::namespaced(pod.str("metadata.namespace")?, pod.str("metadata.name")?);
    let claims = pod
        .items("spec.volumes")
        .filter_map(|volume| volume.str("persistentVolumeClaim.claimName"));
    let surveyed = SurveyedPod {
        is_unevictable: pod.entry("metadata.annotations", SAFE_TO_EVICT) == Some("false"),
        claims: claims.map(|claim| key.sibling(claim)).collect(),
        affinity: affinity(pod.at("spec")),
        key,
    };
    let asks_for_something = surveyed.is_unevictable || !surveyed.claims.is_empty() || !surveyed.affinity.is_empty();
    asks_for_something.then_some(surveyed)
}

/// The node selector has to hold as well as one of the terms, so it goes into each.
fn affinity(spec: Fields<'_>) -> Vec<Selector> {
    let by_selector = selectors::equalities(spec.at("nodeSelector"));
    let required = spec.at("affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution");
    let mut terms = selectors::node_terms(required);
    if terms.is_empty() && !by_selector.is_empty() {
        terms.push(Selector::default());
    }
    terms.iter_mut().for_each(|term| term.0.extend_from_slice(&by_selector));
    terms
}

pub fn volume(volume: Fields<'_>) -> Volume {
    let spec = volume.at("spec");
    let claim = spec.str("claimRef.namespace").zip(spec.str("claimRef.name"));
    let has_lost_its_claim = matches!(volume.str("status.phase"), Some("Released" | "Failed"));
    let is_retained = has_lost_its_claim && spec.str("persistentVolumeReclaimPolicy") == Some("Retain");
    let holds_data = !has_lost_its_claim || is_retained;
    Volume {
        meta: ObjectMeta::default(),
        claim: claim
            .filter(|_| holds_data)
            .map(|(namespace, name)| ObjectKey::namespaced(namespace, name)),
        is_retained,
        is_a_path: spec.has("local") || spec.has("hostPath"),
        affinity: selectors::node_terms(spec.at("nodeAffinity.required")),
    }
}

pub fn volume_claim(claim: Fields<'_>) -> VolumeClaim {
    let mut owners = claim.items("metadata.ownerReferences");
    VolumeClaim {
        meta: ObjectMeta::default(),
        is_ephemeral: owners.any(|owner| owner.flag("controller") && owner.str("kind") == Some("Pod")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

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
            let counts = pod(&json!({"metadata": metadata, "spec": spec, "status": {"phase": phase}})).is_some();
            assert_eq!(counts, expected, "{owner} {phase}");
        }
    }
}
