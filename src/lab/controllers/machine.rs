//! The Machine controller. It finds a Node only by the exact providerID.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Controllers, View, set_status, vm::is_provisioned, without_finalizers};
use crate::lab::kube::{Flavour, Object, Write};

pub const UNINITIALIZED: &str = "node.cluster.x-k8s.io/uninitialized";
const MACHINE: &str = "cluster.x-k8s.io/machine";

pub fn reconcile(lab: &mut Controllers, view: &View, writes: &mut Vec<Write>) {
    for machine in view.all("machines") {
        let vm = view.get("proxmoxmachines", machine["spec"]["infrastructureRef"]["name"].text());
        if let Ok(since) = machine["metadata"]["deletionTimestamp"]
            .text_or_empty()
            .parse::<Timestamp>()
        {
            let is_drained = drains(lab, view, machine);
            if !is_drained && machine["status"]["nodeRef"].is_object() && vm.is_some_and(|vm| !vm.is_deleting()) {
                lab.undrained.insert(machine.name().to_owned());
            }
            if is_drained && lab.undrainable.contains(machine.name()) {
                set_status(writes, "machines", machine, blocked_drain(view.flavour));
            } else if !lab.deletion_stopped && view.now >= since + lab.deletion_time {
                delete(view, machine, vm, is_drained, writes);
            }
        } else if let Some(vm) = vm {
            follow(view, machine, vm, writes);
        }
    }
}

/// Without a control plane that it knows of, Cluster API neither drains a Node nor deletes it.
fn drains(lab: &Controllers, view: &View, machine: &Value) -> bool {
    let is_its_control_plane = |other: &Value| {
        let is_control_plane = !other["metadata"]["labels"]["cluster.x-k8s.io/control-plane"].is_null();
        is_control_plane && !other.is_deleting() && other["spec"]["clusterName"] == machine["spec"]["clusterName"]
    };
    lab.hosted_control_plane || view.all("machines").any(is_its_control_plane)
}

fn blocked_drain(flavour: Flavour) -> Value {
    let message = "Drain not completed yet:\n* Pod default/guarded: cannot evict pod as it would violate the pod's disruption budget.";
    let (kind, status, reason) = match flavour {
        Flavour::Current => ("Deleting", "True", "DrainingNode"),
        _ => ("DrainingSucceeded", "False", "Draining"),
    };
    let since = "2026-01-01T00:00:00Z";
    json!({"conditions": [{"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": since}]})
}

fn delete(view: &View, machine: &Value, vm: Option<&Value>, with_its_node: bool, writes: &mut Vec<Write>) {
    match vm {
        Some(vm) if vm.is_deleting() => {}
        Some(vm) => writes.push(Write::delete("proxmoxmachines", vm.name())),
        None => {
            writes.extend(
                view.get("nodes", machine["status"]["nodeRef"]["name"].text_or_empty())
                    .filter(|_| with_its_node)
                    .map(|node| Write::delete("nodes", node.name())),
            );
            writes.push(without_finalizers("machines", machine));
        }
    }
}

fn follow(view: &View, machine: &Value, vm: &Value, writes: &mut Vec<Write>) {
    if view.flavour != Flavour::Current && !vm["status"]["failureReason"].is_null() {
        let status = json!({"phase": "Failed", "failureReason": vm["status"]["failureReason"], "failureMessage": vm["status"]["failureMessage"]});
        set_status(writes, "machines", machine, status);
    }
    let provider_id = &vm["spec"]["providerID"];
    if !is_provisioned(vm) || !machine["status"]["nodeRef"].is_null() {
        return;
    }
    if machine["spec"]["providerID"] != *provider_id {
        writes.push(Write::patch(
            "machines",
            machine.name(),
            json!({"spec": {"providerID": provider_id}}),
        ));
    }
    let Some(node) = view
        .all("nodes")
        .find(|node| node["spec"]["providerID"] == *provider_id)
    else {
        return;
    };
    let taints: Vec<_> = node["spec"]["taints"]
        .list_or_empty()
        .iter()
        .filter(|taint| taint["key"] != UNINITIALIZED)
        .collect();
    let is_annotated = node["metadata"]["annotations"][MACHINE] == machine.name();
    if is_annotated && taints.len() == node["spec"]["taints"].list_or_empty().len() {
        return writes.push(Write::status(
            "machines",
            machine.name(),
            json!({"phase": "Running", "nodeRef": {"name": node.name()}}),
        ));
    }
    let mut labels = machine["metadata"]["labels"].as_object().cloned().unwrap_or_default();
    labels.retain(|key, _| key.starts_with("node.cluster.x-k8s.io/"));
    let metadata = json!({"labels": labels, "annotations": node_annotations(machine), "resourceVersion": node["metadata"]["resourceVersion"]});
    writes.push(Write::patch(
        "nodes",
        node.name(),
        json!({"metadata": metadata, "spec": {"taints": taints}}),
    ));
}

/// How cluster-autoscaler's built-in provider finds a Node's Machine.
pub fn node_annotations(machine: &Value) -> Value {
    let owner = &machine["metadata"]["ownerReferences"][0];
    let mut annotations = json!({
        MACHINE: machine.name(),
        "cluster.x-k8s.io/cluster-name": machine["spec"]["clusterName"],
        "cluster.x-k8s.io/cluster-namespace": machine["metadata"]["namespace"],
        "cluster.x-k8s.io/owner-kind": owner["kind"],
        "cluster.x-k8s.io/owner-name": owner["name"],
    });
    annotations.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    annotations
}
