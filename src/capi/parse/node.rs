//! The workload cluster's Nodes.

use super::{Parser, taint};
use crate::{
    capi::fields::Fields,
    model::observed::{
        node::{HOSTNAME, KEPT, Node, SCALE_DOWN_DISABLED, ScaleDownAnnotation},
        objects::ObjectMeta,
        volumes::DISCARD_LOCAL_VOLUMES,
    },
};

impl Parser {
    pub(super) fn node(&self, node: Fields<'_>) -> Node {
        let tainted = |key: &str| node.items("spec.taints").any(|taint| taint.str("key") == Some(key));
        let annotation = |key| node.entry("metadata.annotations", key);
        let mut labels = node.map("metadata.labels");
        let hostname = labels.remove(HOSTNAME);
        let readiness = node.condition("Ready").and_then(|ready| ready.str("status"));
        Node {
            meta: ObjectMeta::default(),
            provider_id: node.name("spec.providerID"),
            system_uuid: node.str("status.nodeInfo.systemUUID").map(str::to_ascii_lowercase),
            kubelet_version: node.name("status.nodeInfo.kubeletVersion"),
            ready: readiness == Some("True"),
            was_ready: readiness == Some("True"),
            readiness_has_changed: readiness_has_changed(node),
            is_silent: readiness == Some("Unknown"),
            awaits_capi: tainted("node.cluster.x-k8s.io/uninitialized"),
            awaits_ccm: tainted("node.cloudprovider.kubernetes.io/uninitialized"),
            is_unneeded: tainted("DeletionCandidateOfClusterAutoscaler") || tainted("ToBeDeletedByClusterAutoscaler"),
            scale_down_annotation: scale_down_annotation(node),
            kept: annotation(KEPT).map(String::from),
            discards_local_volumes: annotation(DISCARD_LOCAL_VOLUMES) == Some("true"),
            hostname: hostname.map(|name| self.names.get(name.as_str())),
            labels: self.maps.get(labels),
            taints: node.items("spec.taints").filter_map(taint).collect(),
            capacity: self.maps.get(node.map("status.capacity")),
            allocatable: self.maps.get(node.map("status.allocatable")),
        }
    }
}

/// A kubelet dates its first `Ready` condition when it registers, give or take its clock.
fn readiness_has_changed(node: Fields<'_>) -> bool {
    const LEEWAY_SECONDS: i64 = 10;
    let registered = node.time("metadata.creationTimestamp");
    let changed = node
        .condition("Ready")
        .and_then(|ready| ready.time("lastTransitionTime"));
    changed
        .zip(registered)
        .is_some_and(|(changed, registered)| changed.duration_since(registered).as_secs() > LEEWAY_SECONDS)
}

/// We write both annotations together. So whoever manages the one without the other has set it for a reason of their own.
fn scale_down_annotation(node: Fields<'_>) -> ScaleDownAnnotation {
    let Some(value) = node.entry("metadata.annotations", SCALE_DOWN_DISABLED) else {
        return ScaleDownAnnotation::Absent;
    };
    let disables = value == "true";
    let has_our_reason = node.entry("metadata.annotations", KEPT).is_some();
    let is_anothers_too = node
        .managers_of_annotation(SCALE_DOWN_DISABLED)
        .any(|manager| node.managers_of_annotation(KEPT).all(|ours| ours != manager));
    if disables && has_our_reason && !is_anothers_too {
        ScaleDownAnnotation::Ours
    } else {
        ScaleDownAnnotation::Foreign { disables }
    }
}
