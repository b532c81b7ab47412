//! The MachineSet controller, with Cluster API's order of deletion.

use serde_json::{Value, json};

use super::{Controllers, Removed, View, deployment, owned_by, set_status};
use crate::lab::{
    kube::{Flavour, Object, Write},
    manifests::{DEPLOYMENT_LABEL, MARK, patched},
};

fn is_healthy(machine: &Value, view: &View) -> bool {
    let node = view.get("nodes", machine["status"]["nodeRef"]["name"].text_or_empty());
    let conditions = node.map_or(&[][..], |node| node["status"]["conditions"].list());
    conditions
        .iter()
        .map(|condition| condition["status"].text())
        .eq(["True", "False", "False", "False"])
}

fn is_marked(machine: &Value) -> bool {
    !machine["metadata"]["annotations"][MARK].is_null()
}

/// A MachineSet does not count a Machine that its selector misses, and so makes another.
fn is_selected(machine: &Value, set: &Value) -> bool {
    let mut wanted = set["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
    wanted.all(|(key, value)| machine["metadata"]["labels"][key] == *value)
}

/// As each is after a restore.
pub fn is_up_for_adoption(object: &Value, by: &Value) -> bool {
    object["metadata"]["ownerReferences"].is_null() && !object.is_deleting() && is_selected(object, by)
}

fn lacks_its_bootstrap(set: &Value, view: &View) -> bool {
    let reference = &set["spec"]["template"]["spec"]["bootstrap"]["configRef"];
    reference["kind"] == "KubeadmConfigTemplate"
        && view.get("kubeadmconfigtemplates", reference["name"].text()).is_none()
}

pub fn reconcile(lab: &mut Controllers, view: &View, writes: &mut Vec<Write>) {
    for set in view.all("machinesets").filter(|set| !view.is_paused(set)) {
        // The real selector has a label that is the set's own. Here its Machines' names do that job.
        let is_its_orphan =
            |machine: &&Value| machine.name().starts_with(set.name()) && is_up_for_adoption(machine, set);
        let adoptions = view
            .all("machines")
            .filter(is_its_orphan)
            .map(|machine| Write::patch("machines", machine.name(), owned_by(json!({}), set)));
        let before = writes.len();
        writes.extend(adoptions);
        if writes.len() > before {
            continue;
        }
        let mut machines: Vec<&Value> = view
            .all("machines")
            .filter(|machine| machine.is_owned_by(set) && is_selected(machine, set))
            .collect();
        let ready = machines
            .iter()
            .filter(|machine| !machine.is_deleting() && is_healthy(machine, view))
            .count();
        let (group, wanted) = (
            set["metadata"]["labels"][DEPLOYMENT_LABEL].text(),
            set["spec"]["replicas"].number() as usize,
        );

        let missing = lacks_its_bootstrap(set, view)
            .then_some("spec.template.spec.bootstrap.configRef references a KubeadmConfigTemplate that does not exist");
        let blocked = lab
            .blocked
            .get(group)
            .copied()
            .or(missing)
            .filter(|_| machines.len() < wanted);
        if !lab.creation_stopped && blocked.is_none() {
            (machines.len()..wanted).for_each(|_| create(lab, view, set, writes));
        }
        // Deleting Machines count, and go first: that is how one absorbs a decrement meant for another.
        machines.sort_by_key(|machine| {
            (
                !machine.is_deleting(),
                !is_marked(machine),
                is_healthy(machine, view),
                machine.name(),
            )
        });
        for victim in machines
            .iter()
            .take(machines.len().saturating_sub(wanted))
            .filter(|machine| !machine.is_deleting())
        {
            let outdated = view
                .get("machinedeployments", group)
                .is_some_and(|owner| !deployment::is_current(set, owner));
            lab.removed.push(Removed {
                name: victim.name().to_owned(),
                group: group.to_owned(),
                marked: is_marked(victim),
                outdated,
            });
            writes.push(Write::delete("machines", victim.name()));
        }
        let generation = &set["metadata"]["generation"];
        let mut status = json!({"observedGeneration": generation, "replicas": machines.len(), "readyReplicas": ready, "conditions": null});
        if let Some(why) = blocked {
            let condition = if view.flavour == Flavour::Current {
                status["observedGeneration"] = set["status"]["observedGeneration"].clone();
                let message = format!("Scaling up to {wanted} replicas is blocked because:\n* {why}");
                json!({"type": "ScalingUp", "status": "True", "reason": "ScalingUp", "message": message, "observedGeneration": generation})
            } else {
                json!({"type": "MachinesCreated", "status": "False", "reason": "PreflightCheckFailed", "message": why})
            };
            status["conditions"] = json!([patched(
                condition,
                &json!({"lastTransitionTime": "2026-01-01T00:00:00Z"})
            )]);
        }
        set_status(writes, "machinesets", set, status);
    }
}

fn create(lab: &mut Controllers, view: &View, set: &Value, writes: &mut Vec<Write>) {
    let (template, flavour) = (&set["spec"]["template"], view.flavour);
    let Some(vm_template) = view.get(
        "proxmoxmachinetemplates",
        template["spec"]["infrastructureRef"]["name"].text(),
    ) else {
        return;
    };
    let name = format!("{}-{}", set.name(), lab.suffix());
    let mut labels = template["metadata"]["labels"].clone();
    labels[DEPLOYMENT_LABEL] = set["metadata"]["labels"][DEPLOYMENT_LABEL].clone();
    let metadata = json!({"metadata": {"labels": labels, "annotations": template["metadata"]["annotations"], "finalizers": ["lab.invalid/stand-in"]}});
    let vm = flavour.object(
        "proxmoxmachines",
        &name,
        vm_template["spec"]["template"]["spec"].clone(),
    );
    let spec = patched(
        template["spec"].clone(),
        &json!({"infrastructureRef": flavour.reference("proxmoxmachines", &name)}),
    );
    let machine = owned_by(flavour.object("machines", &name, spec), set);
    writes.extend([vm, machine].map(|object| Write::create(patched(object, &metadata))));
}
