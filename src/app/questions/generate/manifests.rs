//! Copies of a MachineDeployment and its template, in the API versions that they came in.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{
    capi::copies::{is_a_claim, object_at, pin, remove},
    model::{
        base::ids::TemplateId,
        groups::group::NodeGroup,
        observed::node::HOSTNAME,
        observed::{
            annotations::{CAPACITY, IGNORE_LIMITS, MAX_SIZE, MIN_SIZE, OPTIONS, RESERVED},
            objects::{CLUSTER_LABEL, DEPLOYMENT_LABEL},
        },
    },
};

#[derive(Serialize, Deserialize)]
pub struct Source {
    pub deployment: Value,
    pub template: Value,
}

pub struct Draft {
    pub name: String,
    pub deployment: Value,
    pub template: Value,
}

fn filtered(map: &Value, keep: impl Fn(&str) -> bool) -> Map<String, Value> {
    map.as_object()
        .into_iter()
        .flatten()
        .filter(|(key, _)| keep(key))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

fn renamed(object: &Value, name: &str) -> Value {
    let meta = &object["metadata"];
    let labels = filtered(&meta["labels"], |key| key != DEPLOYMENT_LABEL && !is_a_claim(key));
    let mut metadata = json!({"name": name, "namespace": meta["namespace"]});
    if !labels.is_empty() {
        metadata["labels"] = labels.into();
    }
    json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "metadata": metadata, "spec": object["spec"]})
}

impl Source {
    /// A copy that is a node group, and places its machines as the source does.
    pub fn unchanged(&self, name: &str) -> Draft {
        let mut deployment = renamed(&self.deployment, name);
        let is_setting = |key: &str| {
            key.starts_with(CAPACITY) || key.starts_with(OPTIONS) || [IGNORE_LIMITS, RESERVED].contains(&key)
        };
        deployment["metadata"]["annotations"] =
            filtered(&self.deployment["metadata"]["annotations"], is_setting).into();
        remove(&mut deployment["spec"], &["replicas", "paused", "rolloutAfter"]);
        object_at(&mut deployment, &["spec", "template", "spec", "infrastructureRef"])["name"] = name.into();
        let mut draft = Draft {
            name: name.to_owned(),
            deployment,
            template: renamed(&self.template, name),
        };
        draft.set_max_size(i32::MAX.unsigned_abs());
        draft
    }

    pub fn pinned(&self, name: &str, host: &str, pve_template: Option<TemplateId>) -> Draft {
        let mut draft = self.unchanged(name);
        pin(&mut draft.template, host, pve_template.as_ref());

        let spec = object_at(&mut draft.deployment, &["spec"]);
        let cluster = spec["clusterName"].as_str().unwrap_or_default().to_owned();
        spec["selector"] = json!({"matchLabels": {CLUSTER_LABEL: cluster, DEPLOYMENT_LABEL: name}});
        let labels = object_at(spec, &["template", "metadata", "labels"]);

        (labels[CLUSTER_LABEL], labels[DEPLOYMENT_LABEL]) = (cluster.into(), name.into());

        if let Some(rollout) = spec.get_mut("rollout") {
            remove(rollout, &["after"]);
        }
        draft
    }
}

impl Draft {
    fn annotate(&mut self, key: &str, value: String) {
        object_at(&mut self.deployment, &["metadata", "annotations"])[key] = value.into();
    }

    pub fn set_max_size(&mut self, max: u32) {
        self.annotate(MIN_SIZE, "0".to_owned());
        self.annotate(MAX_SIZE, max.to_string());
    }

    /// What the built-in `clusterapi` provider needs in order to scale from zero.
    pub fn add_capacity(&mut self, like: &NodeGroup) {
        let Some(node) = &like.node_template else { return };
        for (key, resource) in [
            ("cpu", "cpu"),
            ("memory", "memory"),
            ("ephemeral-disk", "ephemeral-storage"),
            ("maxPods", "pods"),
        ] {
            if let Some(quantity) = node.allocatable.get(resource) {
                self.annotate(&format!("{CAPACITY}{key}"), quantity.clone());
            }
        }
        let mut labels = node.labels.clone();
        labels.retain(|key, _| key != HOSTNAME && !key.ends_with("/zone"));

        self.annotate(
            &format!("{CAPACITY}labels"),
            Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(","),
        );
        if !node.taints.is_empty() {
            let taints = node
                .taints
                .iter()
                .map(|taint| format!("{}={}:{}", taint.key, taint.value, taint.effect));
            self.annotate(&format!("{CAPACITY}taints"), Vec::from_iter(taints).join(","));
        }
    }
}
