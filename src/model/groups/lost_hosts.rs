//! The Machines of a host that has left the PVE cluster, and the steps that clear them.
//!
//! CAPMOX would ask that host for ever. Pointed at another, it would destroy whichever guest has the VMID by then. So
//! the steps take its finalizer off, and no guest is touched.

use super::{
    holds::{Hold, HoldReason},
    member::Member,
    problems::{Problem, ProblemCode},
};
use crate::model::{
    base::{
        shell::quoted,
        units::{count, counted},
    },
    observed::{objects::MachineDeployment, removals::DELETE_MACHINE, world::World},
};

/// No kubelet is left to end a pod or to give a volume back.
const SKIP_THE_DRAIN: &str = "machine.cluster.x-k8s.io/exclude-node-draining=true \
                              machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach=true";

pub fn of_group(world: &World, deployment: &MachineDeployment, members: &[Member], holds: &[Hold]) -> Option<Problem> {
    let host = members.iter().find_map(|member| member.former_host(&world.pve))?;
    let is_stranded = |member: &&Member| member.former_host(&world.pve) == Some(host);
    let stranded = Vec::from_iter(members.iter().filter(is_stranded));
    let message = format!(
        "{host} has left the PVE cluster, and CAPMOX cannot delete the {} there",
        counted(count(stranded.iter()), "Machine")
    );
    let mut nodes = stranded.iter().filter_map(|member| member.node.as_ref());
    let fix = match nodes.find(|node| node.ready) {
        Some(node) => format!(
            "Node {} is Ready, so its VM still runs. Drain it and shut that VM down. The further steps then show here.",
            node.meta.name()
        ),
        None => format!(
            "If it is off for good, run: {}",
            steps(world, deployment, &stranded, holds).join(" && ")
        ),
    };
    Some(Problem::new(ProblemCode::HostGone, message, fix))
}

fn steps(world: &World, deployment: &MachineDeployment, stranded: &[&Member], holds: &[Hold]) -> Vec<String> {
    let list = |names: Vec<&str>| Vec::from_iter(names.into_iter().map(quoted)).join(" ");
    let machines = list(stranded.iter().map(|member| member.name()).collect());
    let vms = stranded.iter().filter_map(|member| member.proxmox_machine.as_ref());
    let vms = list(vms.map(|vm| vm.meta.name()).collect());

    let replicas = deployment.replicas;
    let still_counted = count(stranded.iter().filter(|member| !member.is_being_removed()));
    // In a rollout, Cluster API would take a lower `replicas` out of whichever MachineSet it likes.
    let removal = if still_counted == 0 || holds.iter().any(|hold| hold.reason == HoldReason::Rollout) {
        format!("delete machine {machines} --wait=false")
    } else {
        format!(
            "scale machinedeployment {} --current-replicas={replicas} --replicas={}",
            quoted(deployment.meta.name()),
            replicas.saturating_sub(still_counted)
        )
    };
    let steps = [
        format!("annotate --overwrite machine {machines} {DELETE_MACHINE}=yes {SKIP_THE_DRAIN}"),
        removal,
        format!("wait proxmoxmachine {vms} --for=jsonpath='{{.metadata.deletionTimestamp}}' --timeout=5m"),
        format!(r#"patch proxmoxmachine {vms} --type=merge -p '{{"metadata":{{"finalizers":null}}}}'"#),
    ];
    let namespace = quoted(&world.policy.namespace);
    steps.map(|step| format!("kubectl -n {namespace} {step}")).into()
}
