//! The objects of a host group, as copies of its source's, in the API versions that those came in.
//!
//! They are edited as JSON, so that fields which we have never heard of are passed on too.

use serde_json::{Map, Value, json};

use super::parse::selectors;
use crate::model::{
    base::{
        ids::{Digest, TemplateId},
        labels::Labels,
    },
    observed::{
        annotations::{IGNORE_LIMITS, MAX_SIZE, MIN_SIZE, RESERVED},
        inventory::Kind,
        objects::{CLUSTER_LABEL, DEPLOYMENT_LABEL},
        pool::{
            BOOTSTRAP_SYNCED, Extent, HOST_LABEL, MACHINE_LABELS, MADE_AS, POOL_LABEL, PVE_TEMPLATE, REVISION_LABEL,
            SYNCED, labels_to_withhold,
        },
    },
    resolve::pools::drafts::Draft,
};

/// On our machine template: `Kind.group` of the bootstrap template that has the same name. A released format.
pub const BOOTSTRAP_KIND: &str = "pve-autoscaler/bootstrap-kind";

/// An object that is read in an older API version has the fields which that version lacks in here.
const CONVERSION_DATA: &str = "cluster.x-k8s.io/conversion-data";

/// Parts of the keys by which a topology or a deployment tool would claim a copy, and then prune it.
const CLAIMS: [&str; 9] = [
    "topology.cluster.x-k8s.io/",
    "toolkit.fluxcd.io/",
    "argocd.argoproj.io/",
    "app.kubernetes.io/",
    "helm.sh/",
    "kapp.k14s.io/",
    "objectset.rio.cattle.io/",
    "applyset.kubernetes.io/",
    "config.k8s.io/",
];

/// Annotations that are about the one object which has them.
const PRIVATE_ANNOTATIONS: [&str; 8] = [
    MIN_SIZE,
    MAX_SIZE,
    "machinedeployment.clusters.x-k8s.io/",
    "kubectl.kubernetes.io/last-applied-configuration",
    CONVERSION_DATA,
    "cluster.x-k8s.io/paused",
    "cluster.x-k8s.io/cloned-from-",
    // CAPPX's choice of hosts, which could exclude the one that a copy is pinned to.
    "node.qemu-scheduler/regex",
];

/// The objects in a MachineDeployment that have both shared fields and fields of its own.
const MIXED: [&str; 10] = [
    "/metadata",
    "/metadata/labels",
    "/metadata/annotations",
    "/spec",
    "/spec/rollout",
    "/spec/template",
    "/spec/template/metadata",
    "/spec/template/metadata/labels",
    "/spec/template/metadata/annotations",
    "/spec/template/spec",
];

pub fn is_a_claim(key: &str) -> bool {
    CLAIMS.iter().any(|claim| key.contains(claim))
}

/// Whether a field may differ between a source and its host groups. `parent` is one of [`MIXED`], or the root.
fn is_own(parent: &str, key: &str) -> bool {
    let is_ours = key.starts_with("pve-autoscaler/") && key != IGNORE_LIMITS && key != RESERVED;
    let is_identity = is_ours || key == CLUSTER_LABEL || key == DEPLOYMENT_LABEL;
    match parent {
        "" => !matches!(key, "metadata" | "spec"),
        "/metadata" => !matches!(key, "labels" | "annotations"),
        "/metadata/labels" => is_identity || is_a_claim(key),
        // Machines keep a topology's labels, so that its health check covers them and its upgrades wait for them.
        // See `shield` for how they get there.
        "/spec/template/metadata/labels" => is_identity,
        "/metadata/annotations" | "/spec/template/metadata/annotations" => {
            is_ours || is_a_claim(key) || PRIVATE_ANNOTATIONS.iter().any(|private| key.starts_with(private))
        }
        "/spec" => matches!(key, "replicas" | "selector" | "paused" | "rolloutAfter"),
        "/spec/rollout" => key == "after",
        // A change to one of these would make Cluster API roll the group.
        "/spec/template/spec" => matches!(key, "version" | "infrastructureRef" | "bootstrap" | "failureDomain"),
        _ => false,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Shared,
    Own,
}

/// Objects that come out empty are left out, as v1beta2 refuses them.
fn part_of(object: &Value, path: &str, part: Part) -> Value {
    let mut kept = Map::new();
    for (key, value) in object.as_object().into_iter().flatten() {
        let inner_path = format!("{path}/{key}");
        if MIXED.contains(&inner_path.as_str()) {
            let inner = part_of(value, &inner_path, part);
            if inner != json!({}) {
                kept.insert(key.clone(), inner);
            }
        } else if is_own(path, key) == (part == Part::Own) {
            kept.insert(key.clone(), value.clone());
        }
    }
    kept.into()
}

pub fn digest(content: &Value) -> Digest {
    let mut sorted = content.clone();
    sorted.sort_all_objects();
    Digest::of(&sorted.to_string())
}

/// The same for a source and for each host group that is in step with it.
pub fn settings_digest(deployment: &Value) -> Digest {
    let mut shared = part_of(deployment, "", Part::Shared);
    for (key, value) in withheld_labels(deployment) {
        object_at(&mut shared, &TEMPLATE_LABELS)[key] = value.into();
    }
    digest(&shared)
}

const TEMPLATE_LABELS: [&str; 4] = ["spec", "template", "metadata", "labels"];

pub fn withheld_labels(group: &Value) -> Labels {
    let text = group["metadata"]["annotations"][MACHINE_LABELS].as_str();
    text.and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default()
}

/// Makes sure that a host group's MachineSet is adopted by no other MachineDeployment, once a restore has dropped its
/// owner. Cluster API changes labels and selectors in place, so no Machine is replaced for this.
pub fn shield(group: &mut Value, source: &Value) {
    let mut withheld = withheld_labels(group);
    let name = group["metadata"]["name"].clone();
    let labels = object_at(group, &TEMPLATE_LABELS);
    let in_template = serde_json::from_value(labels.clone()).unwrap_or_default();
    withheld.extend(labels_to_withhold(&selectors::of_deployment(source), &in_template));
    remove(labels, &Vec::from_iter(withheld.keys().map(String::as_str)));

    // Two groups of one host and revision differ in nothing else.
    labels[DEPLOYMENT_LABEL] = name.clone();
    object_at(group, &["spec", "selector", "matchLabels"])[DEPLOYMENT_LABEL] = name;
    if !withheld.is_empty() {
        object_at(group, &["metadata", "annotations"])[MACHINE_LABELS] = json!(withheld).to_string().into();
    }
}

/// The object at a path, made if it is absent or something else.
pub fn object_at<'a>(value: &'a mut Value, path: &[&str]) -> &'a mut Value {
    let at = path.iter().fold(value, |value, key| &mut object_at(value, &[])[*key]);
    if !at.is_object() {
        *at = json!({});
    }
    at
}

pub fn remove(object: &mut Value, keys: &[&str]) {
    if let Some(object) = object.as_object_mut() {
        object.retain(|key, _| !keys.contains(&key.as_str()));
    }
}

/// Makes a ProxmoxMachineTemplate place its VMs on one host. With no PVE template, it is CAPPX's.
pub fn pin(template: &mut Value, host: &str, pve_template: Option<&TemplateId>) {
    let machine = object_at(template, &["spec", "template", "spec"]);
    match pve_template {
        Some(TemplateId { host: source, vmid }) => {
            remove(machine, &["templateSelector", "target"]);
            machine["sourceNode"] = json!(source);
            machine["templateID"] = json!(vmid);
            machine["allowedNodes"] = json!([host]);
        }
        None => machine["node"] = host.into(),
    }
}

/// The same for a ProxmoxMachineTemplate and each copy that [`pin`] makes of it.
pub fn unpinned_digest(template: &Value) -> Digest {
    let mut spec = template["spec"].clone();
    let pinned = [
        "templateSelector",
        "target",
        "sourceNode",
        "templateID",
        "allowedNodes",
        "node",
    ];
    remove(object_at(&mut spec, &["template", "spec"]), &pinned);
    digest(&spec)
}

/// Whether we made this very object.
pub fn is_ours(object: &Value) -> bool {
    let metadata = &object["metadata"];
    metadata["name"].is_string() && metadata["annotations"][MADE_AS] == metadata["name"]
}

/// A host group with its source's present settings. All that is its own stays as it is.
pub fn passed_on(source: &Value, group: &Value, extent: Extent) -> Value {
    let mut whole = part_of(source, "", Part::Shared);
    json_patch::merge(&mut whole, &part_of(group, "", Part::Own));
    let mut synced = match extent {
        Extent::All => {
            // The source's labels are all there again, and may be others than were withheld.
            remove(object_at(&mut whole, &["metadata", "annotations"]), &[MACHINE_LABELS]);
            whole
        }
        Extent::MachineSpec => {
            let mut partly = group.clone();
            *object_at(&mut partly, &["spec", "template", "spec"]) = whole["spec"]["template"]["spec"].clone();
            partly
        }
    };
    shield(&mut synced, source);
    object_at(&mut synced, &["metadata", "annotations"])[SYNCED] = extent.synced(&settings_digest(source)).into();
    synced
}

/// A pool's source and its templates, as the API server has them.
pub struct Originals {
    pub deployment: Value,
    pub machine_template: Value,
    pub bootstrap_template: Option<Value>,
}

impl Originals {
    fn labels(&self, draft: &Draft) -> Value {
        json!({
            CLUSTER_LABEL: self.deployment["spec"]["clusterName"],
            POOL_LABEL: draft.pool,
            HOST_LABEL: draft.host,
            REVISION_LABEL: draft.revision,
        })
    }

    /// The kinds of those that were converted for us, so that a copy might lose fields.
    pub fn converted_kinds(&self) -> Vec<Kind> {
        let bootstrap = self.bootstrap_template.iter();
        let bootstrap =
            bootstrap.filter_map(|found| Some((Kind::of_bootstrap_template(found["kind"].as_str()?)?, found)));
        let others = [
            (Kind::MachineDeployment, &self.deployment),
            (Kind::ProxmoxMachineTemplate, &self.machine_template),
        ];
        let is_converted =
            |(_, object): &(Kind, &Value)| object["metadata"]["annotations"][CONVERSION_DATA].is_string();
        bootstrap
            .chain(others)
            .filter(is_converted)
            .map(|(kind, _)| kind)
            .collect()
    }

    /// Whether an object that has a draft's name is one that we made for it.
    pub fn is_copy(&self, object: &Value, draft: &Draft) -> bool {
        let labels = self.labels(draft);
        let mut labels = labels.as_object().into_iter().flatten();
        is_ours(object) && labels.all(|(key, value)| object["metadata"]["labels"][key] == *value)
    }

    /// The shared part of an object, under a draft's name and labels.
    fn renamed(&self, original: &Value, draft: &Draft) -> Value {
        let mut copy = part_of(original, "", Part::Shared);
        let metadata = json!({"name": draft.name, "namespace": original["metadata"]["namespace"], "labels": self.labels(draft), "annotations": {MADE_AS: draft.name}});
        let identity = json!({"apiVersion": original["apiVersion"], "kind": original["kind"], "metadata": metadata});
        json_patch::merge(&mut copy, &identity);
        copy
    }

    fn template_copy(&self, original: &Value, draft: &Draft) -> Value {
        let mut copy = self.renamed(original, draft);
        copy["spec"] = original["spec"].clone();
        copy
    }

    pub fn machine_template_for(&self, draft: &Draft) -> Value {
        let mut copy = self.template_copy(&self.machine_template, draft);
        pin(&mut copy, &draft.host, draft.template.as_ref());
        if let Some(kind) = BootstrapKind::of(&self.deployment) {
            object_at(&mut copy, &["metadata", "annotations"])[BOOTSTRAP_KIND] = kind.value().into();
        }
        copy
    }

    /// A topology or a chart deletes the original within seconds of moving on to another, so each group has its own.
    pub fn bootstrap_template_for(&self, draft: &Draft) -> Option<Value> {
        Some(self.template_copy(self.bootstrap_template.as_ref()?, draft))
    }

    pub fn deployment_for(&self, draft: &Draft) -> Value {
        let mut machine = part_of(
            &self.deployment["spec"]["template"]["spec"],
            "/spec/template/spec",
            Part::Own,
        );
        for reference in ["/infrastructureRef", "/bootstrap/configRef"] {
            if let Some(reference) = machine.pointer_mut(reference) {
                json_patch::merge(
                    reference,
                    &json!({"name": draft.name, "uid": null, "resourceVersion": null}),
                );
            }
        }
        let spec = json!({
            // Left out, it would be defaulted to the minimum, or to 1.
            "replicas": 0,
            // Cluster API labels each Machine with its own MachineDeployment's name. A selector that named the source
            // would match none of them, and Cluster API would never stop making more.
            "selector": {"matchLabels": self.labels(draft)},
            "template": {"metadata": {"labels": self.labels(draft)}, "spec": machine},
        });
        let mut copy = self.renamed(&self.deployment, draft);
        json_patch::merge(&mut copy, &json!({"spec": spec}));
        shield(&mut copy, &self.deployment);
        self.note_synced(&mut copy, draft);
        copy
    }

    /// For a group whose bootstrap template has been brought in step too.
    pub fn in_step(&self, group: &Value, draft: &Draft) -> Value {
        let mut synced = passed_on(&self.deployment, group, Extent::All);
        self.note_synced(&mut synced, draft);
        synced
    }

    fn note_synced(&self, group: &mut Value, draft: &Draft) {
        let annotations = object_at(group, &["metadata", "annotations"]);
        annotations[SYNCED] = json!(settings_digest(&self.deployment));
        if let Some(original) = &draft.original {
            annotations[PVE_TEMPLATE] = json!(original).to_string().into();
        }
        if let Some(template) = &self.bootstrap_template {
            annotations[BOOTSTRAP_SYNCED] = json!(digest(&template["spec"]));
        }
    }
}

/// The kind of a bootstrap template, which can be any.
#[derive(Debug, PartialEq)]
pub struct BootstrapKind {
    pub group: String,
    pub kind: String,
}

impl BootstrapKind {
    /// `None` for a MachineDeployment with a ready-made Secret.
    pub fn of(deployment: &Value) -> Option<Self> {
        let reference = &deployment["spec"]["template"]["spec"]["bootstrap"]["configRef"];
        let of_v1beta1 = || reference["apiVersion"].as_str()?.split('/').next();
        Some(Self {
            group: reference["apiGroup"].as_str().or_else(of_v1beta1)?.to_owned(),
            kind: reference["kind"].as_str()?.to_owned(),
        })
    }

    pub fn beside(machine_template: &Value) -> Option<Self> {
        let (kind, group) = machine_template["metadata"]["annotations"][BOOTSTRAP_KIND]
            .as_str()?
            .split_once('.')?;
        Some(Self {
            group: group.to_owned(),
            kind: kind.to_owned(),
        })
    }

    fn value(&self) -> String {
        format!("{}.{}", self.kind, self.group)
    }
}

/// The JSON merge patch that turns one object into another. `None` if they are equal.
pub fn merge_patch(from: &Value, to: &Value) -> Option<Value> {
    let (Value::Object(from), Value::Object(to)) = (from, to) else {
        return (from != to).then(|| to.clone());
    };
    let keys = from.keys().chain(to.keys());
    let changes = keys.filter_map(|key| {
        let change = merge_patch(
            from.get(key).unwrap_or(&Value::Null),
            to.get(key).unwrap_or(&Value::Null),
        )?;
        Some((key.clone(), change))
    });
    Some(Map::from_iter(changes))
        .filter(|changes| !changes.is_empty())
        .map(Value::Object)
}

#[cfg(test)]
mod tests;
