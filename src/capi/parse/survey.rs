//! Pods and PersistentVolumes, as far as they speak against moving a Node.

use std::cell::OnceCell;

use serde_json::Value;

use crate::capi::{fields::Fields, interner::Interner};

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

/// A pod that a drain would evict.
#[derive(Debug, PartialEq)]
pub struct Pod {
    /// As `namespace/name`, like its claims.
    pub name: String,
    pub is_unevictable: bool,
    pub claims: Vec<String>,
}

/// A bound volume that not every Node can reach.
#[derive(Debug, PartialEq)]
pub struct Volume {
    pub claim: String,
    /// A Node must match one term. Each term is here as the values that each of its `In` requirements allows.
    terms: Vec<Vec<Vec<String>>>,
}

impl Volume {
    /// `places` are the names of one Node and of its host. The label's key differs from driver to driver.
    pub fn is_tied_to(&self, places: &[&str]) -> bool {
        let allows_no_other = |values: &Vec<String>| values.iter().all(|value| places.contains(&value.as_str()));
        self.terms.iter().all(|term| term.iter().any(allows_no_other))
    }
}

/// `None` if it has finished, or belongs to its Node and so is not moved.
pub fn pod(value: &Value) -> Option<Pod> {
    let fault = OnceCell::new();
    let names = Interner::default();
    let pod = Fields::new(value, None, &names, &fault);
    let has_finished = matches!(pod.str("status.phase"), Some("Succeeded" | "Failed"));
    let mut owners = pod.items("metadata.ownerReferences");
    if has_finished || owners.any(|owner| matches!(owner.str("kind"), Some("DaemonSet" | "Node"))) {
        return None;
    }
    let namespace = pod.str("metadata.namespace")?;
    let claims = pod
        .items("spec.volumes")
        .filter_map(|volume| volume.str("persistentVolumeClaim.claimName"));
    Some(Pod {
        name: format!("{namespace}/{}", pod.str("metadata.name")?),
        is_unevictable: pod.entry("metadata.annotations", SAFE_TO_EVICT) == Some("false"),
        claims: claims.map(|claim| format!("{namespace}/{claim}")).collect(),
    })
}

pub fn volume(value: &Value) -> Option<Volume> {
    let fault = OnceCell::new();
    let names = Interner::default();
    let spec = Fields::new(value, None, &names, &fault).at("spec");
    let allowed = |term: Fields<'_>| {
        let requirements = term.items("matchExpressions").chain(term.items("matchFields"));
        let listing = requirements.filter(|requirement| requirement.str("operator") == Some("In"));
        Vec::from_iter(listing.map(|requirement| requirement.strings("values")))
    };
    let volume = Volume {
        claim: format!("{}/{}", spec.str("claimRef.namespace")?, spec.str("claimRef.name")?),
        terms: spec
            .items("nodeAffinity.required.nodeSelectorTerms")
            .map(allowed)
            .collect(),
    };
    (!volume.terms.is_empty()).then_some(volume)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_volume_is_tied_if_no_term_lets_another_host_reach_it() {
        let term = |operator: &str, values: &[&str]| json!({"matchExpressions": [{"key": "any", "operator": operator, "values": values}]});
        let region_and_zone = json!({"matchExpressions": [
            {"key": "topology.kubernetes.io/region", "operator": "In", "values": ["homelab"]},
            {"key": "topology.kubernetes.io/zone", "operator": "In", "values": ["pv1"]},
        ]});
        for (case, terms, expected) in [
            ("a path on the Node", json!([term("In", &["worker-1"])]), true),
            ("a disk on the host's own store", json!([region_and_zone]), true),
            ("a shared store", json!([term("In", &["homelab"])]), false),
            ("a copy on a second host", json!([term("In", &["pv1", "pv2"])]), false),
            (
                "the same as two terms",
                json!([term("In", &["pv1"]), term("In", &["pv2"])]),
                false,
            ),
            ("anywhere else", json!([term("NotIn", &["pv1"])]), false),
            ("no affinity", json!(null), false),
        ] {
            let spec = json!({"claimRef": {"namespace": "shop", "name": "data"}, "nodeAffinity": {"required": {"nodeSelectorTerms": terms}}});
            let is_tied = volume(&json!({"spec": spec})).is_some_and(|volume| volume.is_tied_to(&["worker-1", "pv1"]));
            assert_eq!(is_tied, expected, "{case}");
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
            let counts = pod(&json!({"metadata": metadata, "status": {"phase": phase}})).is_some();
            assert_eq!(counts, expected, "{owner} {phase}");
        }
    }
}
