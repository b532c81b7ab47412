//! Cluster API's own kinds, v1beta1 and v1beta2. Where a field moved, both places are tried.

use std::sync::Arc;

use serde_json::Value;

use super::{Fields, capmox, cappx, copies, selectors::label_selector, taint, tools};
use crate::model::base::ids::Digest;
use crate::model::base::labels::Labels;
use crate::model::observed::{
    last_node::{LAST_NODE, LastNode},
    objects::{
        Amount, CONTROL_PLANE_LABEL, Cluster, ControlPlaneRef, DEPLOYMENT_LABEL, FieldManager, Machine,
        MachineDeployment, MachineSet, MachineTemplateSpec, ObjectMeta, ObjectRef, SEEN_ON, Strategy,
        TOPOLOGY_FINALIZER,
    },
    pool::{MachineRule, POOL_HOSTS, REVISION_LABEL},
    removals::{DELETE_MACHINE, DeleteAnnotation, NODE_WHEN_MARKED, NodeWhenMarked, PendingRemovals, REMOVING},
    replacements::{MOST_ENTRIES, REPLACING, Replacements},
};

/// Each API version has its own conditions in the first place, and the other version's in one of the others.
const CONDITION_LISTS: [&str; 3] = [
    "status.conditions",
    "status.v1beta2.conditions",
    "status.deprecated.v1beta1.conditions",
];

fn condition<'a>(object: Fields<'a>, kind: &str) -> Option<Fields<'a>> {
    let mut all = CONDITION_LISTS.into_iter().flat_map(|list| object.items(list));
    all.find(|condition| condition.str("type") == Some(kind))
}

fn has_paused_annotation(object: Fields<'_>) -> bool {
    object
        .entry("metadata.annotations", "cluster.x-k8s.io/paused")
        .is_some()
}

fn is_paused(object: Fields<'_>) -> bool {
    object.flag("spec.paused") || has_paused_annotation(object)
}

/// From 1.11, `status.observedGeneration` moves only after a pass with no error. `ScalingUp` is written after any pass.
fn is_observed(object: Fields<'_>) -> bool {
    let by_condition = condition(object, "ScalingUp").and_then(|condition| condition.int("observedGeneration"));
    object.int("status.observedGeneration").max(by_condition) >= object.int("metadata.generation")
}

/// `ScalingUp` tells of preflight checks and missing templates, and only in its text. The older `MachinesCreated` also
/// tells of a Machine that a webhook refuses.
fn why_blocked(set: Fields<'_>) -> Option<String> {
    let scaling_up = condition(set, "ScalingUp").and_then(|condition| condition.str("message"));
    let reasons = scaling_up.and_then(|message| Some(message.split_once("blocked because")?.1));
    if let Some(reasons) = reasons {
        let lines = reasons.lines().map(|line| line.trim_start_matches([':', '*', ' ']));
        return Some(Vec::from_iter(lines.filter(|line| !line.is_empty())).join("; "));
    }
    let creation = condition(set, "MachinesCreated").filter(|condition| condition.str("status") == Some("False"))?;
    creation.string("message").or_else(|| creation.string("reason"))
}

fn deployment_label(object: Fields<'_>) -> Option<String> {
    object.entry("metadata.labels", DEPLOYMENT_LABEL).map(String::from)
}

pub fn cluster(cluster: Fields<'_>) -> Cluster {
    let entries = cluster.items("spec.topology.workers.machineDeployments");
    Cluster {
        meta: ObjectMeta::default(),
        paused: is_paused(cluster),
        pauses_its_objects: cluster.flag("spec.paused"),
        proxmox_cluster: cluster.key("spec.infrastructureRef.name"),
        control_plane: control_plane_ref(cluster.at("spec.controlPlaneRef")),
        fixed_replicas: entries
            .filter(|entry| entry.has("replicas"))
            .map(|entry| entry.text("name"))
            .collect(),
    }
}

fn control_plane_ref(reference: Fields<'_>) -> Option<ControlPlaneRef> {
    let of_v1beta1 = || reference.str("apiVersion")?.split('/').next();
    Some(ControlPlaneRef {
        group: reference.str("apiGroup").or_else(of_v1beta1)?.to_owned(),
        kind: reference.string("kind")?,
        name: reference.string("name")?,
    })
}

fn template_spec(owner: Fields<'_>) -> MachineTemplateSpec {
    let spec = owner.at("spec.template.spec");
    MachineTemplateSpec {
        infrastructure: reference(spec.at("infrastructureRef")),
        bootstrap: reference(spec.at("bootstrap.configRef")),
        bootstrap_secret: spec.string("bootstrap.dataSecretName"),
        version: spec.string("version"),
        failure_domain: spec.string("failureDomain"),
    }
}

fn reference(reference: Fields<'_>) -> Option<ObjectRef> {
    Some(ObjectRef {
        kind: reference.string("kind")?,
        key: reference.key("name")?,
    })
}

pub fn deployment(deployment: Fields<'_>) -> MachineDeployment {
    let replicas = deployment.count("spec.replicas").unwrap_or_else(|| {
        deployment.fault("spec.replicas is not set".to_owned());
        0
    });
    let mut annotations = deployment.map("metadata.annotations");
    annotations.retain(|key, _| {
        ![
            "kubectl.kubernetes.io/last-applied-configuration",
            "cluster.x-k8s.io/conversion-data",
        ]
        .contains(&key.as_str())
    });
    let owns_replicas = |entry: &Fields<'_>| !entry.value()["fieldsV1"]["f:spec"]["f:replicas"].is_null();
    let manager = |entry: Fields<'_>| FieldManager {
        name: entry.text("manager"),
        applies: entry.str("operation") == Some("Apply"),
    };
    let is_copied_or_a_copy =
        annotations.contains_key(POOL_HOSTS) || deployment.entry("metadata.labels", REVISION_LABEL).is_some();
    let withheld_labels = copies::withheld_labels(deployment.value());
    let mut machine_labels = deployment.map("spec.template.metadata.labels");
    machine_labels.extend(withheld_labels.clone());
    MachineDeployment {
        meta: ObjectMeta::default(),
        replacements: replacements(deployment),
        last_node: annotations
            .get(LAST_NODE)
            .and_then(|text| LastNode::parse(text))
            .map(Arc::new),
        settings_digest: is_copied_or_a_copy.then(|| copies::settings_digest(deployment.value())),
        generation: deployment.int("metadata.generation").unwrap_or(0),
        observed: is_observed(deployment),
        cluster: deployment.key("spec.clusterName").unwrap_or_default(),
        labels: deployment.map("metadata.labels"),
        pending_removals: annotations
            .get(REMOVING)
            .map(|value| PendingRemovals::parse(value))
            .unwrap_or_default(),
        annotations,
        replicas,
        paused: is_paused(deployment),
        controller_paused: has_paused_annotation(deployment),
        scheduler_hints: cappx::scheduler_hints(deployment.at("spec.template.metadata")),
        template_spec: template_spec(deployment),
        selector: label_selector(deployment.at("spec.selector")),
        machine_labels,
        withheld_labels,
        tool: tools::tool(deployment),
        annotated_by_hand: tools::annotated_by_hand(deployment),
        machine_taints: deployment
            .items("spec.template.spec.taints")
            .filter_map(taint)
            .collect(),
        rollout_after: deployment
            .time("spec.rollout.after")
            .or_else(|| deployment.time("spec.rolloutAfter")),
        strategy: strategy(deployment),
        topology_name: deployment
            .entry("metadata.labels", "topology.cluster.x-k8s.io/deployment-name")
            .map(String::from),
        replica_managers: deployment
            .items("metadata.managedFields")
            .filter(owns_replicas)
            .map(manager)
            .collect(),
        resets: Vec::new(),
    }
}

/// To take a record that cannot be read for none would forget a Machine that was added, or one that is owed.
fn replacements(deployment: Fields<'_>) -> Replacements {
    let Some(value) = deployment.entry("metadata.annotations", REPLACING) else {
        return Replacements::default();
    };
    let fault = match Replacements::parse(value) {
        Some(record) if record.entries.len() <= MOST_ENTRIES => return record,
        Some(_) => format!("has over {MOST_ENTRIES} entries, which is more than we write"),
        None => "is not as we wrote it".to_owned(),
    };
    deployment.fault(format!("annotation {REPLACING} {fault}; remove it"));
    Replacements::default()
}

fn strategy(deployment: Fields<'_>) -> Strategy {
    let strategy = deployment.at(if deployment.has("spec.rollout.strategy") {
        "spec.rollout.strategy"
    } else {
        "spec.strategy"
    });
    let amount = |value: &Value| match value.as_str() {
        Some(share) => share.strip_suffix('%')?.parse().ok().map(Amount::Percent),
        None => value.as_u64()?.try_into().ok().map(Amount::Count),
    };
    let read = |path| strategy.read(path, "a number or a percentage", amount);
    let default = Strategy::default();
    Strategy {
        on_delete: strategy.str("type") == Some("OnDelete"),
        surge: read("rollingUpdate.maxSurge").unwrap_or(default.surge),
        unavailable: read("rollingUpdate.maxUnavailable").unwrap_or(default.unavailable),
    }
}

pub fn machine_set(set: Fields<'_>) -> MachineSet {
    MachineSet {
        meta: ObjectMeta::default(),
        replicas: set.count("spec.replicas").unwrap_or(0),
        observed_replicas: set.count("status.replicas").unwrap_or(0),
        observed: is_observed(set),
        paused: has_paused_annotation(set),
        blocked: why_blocked(set),
        template_spec: template_spec(set),
        deployment_label: deployment_label(set),
        has_stray_finalizer: set
            .strings("metadata.finalizers")
            .iter()
            .any(|name| name == TOPOLOGY_FINALIZER)
            && set
                .entry("metadata.labels", "topology.cluster.x-k8s.io/owned")
                .is_none(),
    }
}

pub fn machine(machine: Fields<'_>, labels: Arc<Labels>) -> Machine {
    Machine {
        labels,
        meta: ObjectMeta::default(),
        cluster: machine.key("spec.clusterName").unwrap_or_default(),
        proxmox_machine: machine.key("spec.infrastructureRef.name"),
        provider_id: machine.name("spec.providerID"),
        node_ref: machine.name("status.nodeRef.name"),
        delete_annotation: machine
            .entry("metadata.annotations", DELETE_MACHINE)
            .map(DeleteAnnotation::parse),
        node_when_marked: machine
            .entry("metadata.annotations", NODE_WHEN_MARKED)
            .map(NodeWhenMarked::parse),
        control_plane: machine.entry("metadata.labels", CONTROL_PLANE_LABEL).is_some(),
        unhealthy: ["NodeHealthy", "HealthCheckSucceeded"]
            .iter()
            .filter_map(|kind| machine.condition(kind))
            .any(|found| found.str("status") == Some("False")),
        is_updating: is_updating(machine),
        node_is_gone: condition(machine, "NodeHealthy")
            .is_some_and(|found| matches!(found.str("reason"), Some("NodeDeleted" | "NodeNotFound"))),
        drain_blocked: drain_blocked(machine),
        skips_drain: machine
            .entry("metadata.annotations", "machine.cluster.x-k8s.io/exclude-node-draining")
            .is_some(),
        deleting_since: machine.time("metadata.deletionTimestamp"),
        seen_on: machine.entry("metadata.annotations", SEEN_ON).and_then(|value| {
            let (host, at) = value.split_once(' ')?;
            Some((host.into(), at.parse().ok()?))
        }),
        deployment_label: deployment_label(machine),
        failure: capmox::failure_fields(machine),
    }
}

fn is_updating(machine: Fields<'_>) -> bool {
    let annotation = |key| machine.entry("metadata.annotations", key);
    let hooks = annotation("runtime.cluster.x-k8s.io/pending-hooks").unwrap_or_default();
    annotation("in-place-updates.internal.cluster.x-k8s.io/update-in-progress").is_some()
        || hooks.split(',').any(|hook| hook == "UpdateMachine")
}

/// Cluster API tells of a PodDisruptionBudget only in a condition's text, with a line for the pods that it protects.
fn drain_blocked(machine: Fields<'_>) -> Option<String> {
    if !machine.has("metadata.deletionTimestamp") {
        return None;
    }
    let conditions = ["Deleting", "DrainingSucceeded"]
        .into_iter()
        .filter_map(|kind| condition(machine, kind));
    let mut lines = conditions
        .filter_map(|condition| condition.str("message"))
        .flat_map(str::lines);
    let line = lines.find(|line| line.contains("disruption budget"))?;
    Some(line.trim_start_matches(['*', ' ']).to_owned())
}

pub fn health_check(check: Fields<'_>) -> MachineRule {
    MachineRule {
        meta: ObjectMeta::default(),
        selectors: vec![label_selector(check.at("spec.selector"))],
        effect: effect_of(check),
    }
}

pub fn drain_rule(rule: Fields<'_>) -> MachineRule {
    let selectors = rule
        .items("spec.machines")
        .map(|entry| label_selector(entry.at("selector")));
    MachineRule {
        meta: ObjectMeta::default(),
        selectors: selectors.collect(),
        effect: effect_of(rule),
    }
}

/// Its spec, but for the fields that choose the Machines.
fn effect_of(rule: Fields<'_>) -> Digest {
    let mut spec = rule.at("spec").value().clone();
    copies::remove(&mut spec, &["selector", "machines"]);
    copies::digest(&spec)
}
