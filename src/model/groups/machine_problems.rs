//! Machines that do not become Nodes, and what the infrastructure provider says of them.

use std::time::Duration;

use super::{
    member::Member,
    problems::{Problem, ProblemCode},
};
use crate::model::{
    base::units::{age, count},
    observed::{
        infrastructure::ProxmoxMachine,
        objects::{Failure, MachineDeployment},
        world::World,
    },
    resolve::{guests::host_of, owners::Owners, rollout::current_set},
};

/// Shorter than the ten minutes after which a MachineHealthCheck replaces the Machine, and hides the fault.
const JOIN_PATIENCE: Duration = Duration::from_secs(300);

/// One Machine that was given up may only have been slow.
const LOSSES_THAT_TELL: u32 = 2;

pub fn of_group(
    world: &World,
    owners: &Owners<'_>,
    deployment: &MachineDeployment,
    members: &[Member],
) -> Vec<Problem> {
    let staying = || members.iter().filter(|member| !member.is_being_removed());
    let mut problems = Vec::from_iter(staying().filter_map(failed));
    problems.extend(provider_errors(members, world));

    let (stopped, booted): (Vec<_>, Vec<_>) = staying()
        .filter_map(provisioned_and_unjoined)
        .partition(|machine| is_stopped(machine, world));
    problems.extend(stopped.first().map(|machine| never_started(machine)));

    let is_overdue = |machine: &&ProxmoxMachine| {
        machine
            .provisioned_seen
            .is_some_and(|seen| age(world.now, seen) >= JOIN_PATIENCE)
    };
    let overdue = count(booted.into_iter().filter(is_overdue));
    let set = current_set(deployment, owners, world);
    let lost = set.map_or(0, |set| world.inventory.never_joined.of(&set.meta, world.now));
    if overdue > 0 || lost >= LOSSES_THAT_TELL {
        problems.push(never_joined(overdue, lost));
    }
    problems
}

fn failed(member: &Member) -> Option<Problem> {
    let Failure { code, message } = member.failure.as_ref()?;
    Some(Problem::new(
        ProblemCode::MachineFailed,
        format!("Machine {} has failed ({code}): {message}", member.name()),
        "cluster-autoscaler removes it unless the group is stalled. Mend the cause before it tries again.",
    ))
}

/// What `machine-failed` does not show: errors that the provider retries, and any on a Machine that has joined or
/// cannot be deleted. Each text is shown once, however many Machines have it.
fn provider_errors(members: &[Member], world: &World) -> Vec<Problem> {
    let mut seen: Vec<&str> = Vec::new();
    let mut problems = Vec::new();
    for member in members {
        let Some(machine) = &member.proxmox_machine else {
            continue;
        };
        let is_shown_as_failed = member.failure.is_some() && !member.is_being_removed();
        // A failure is old news once its Machine is being removed for it.
        let is_dealt_with = member.is_being_removed() && !machine.meta.deleting;
        let may_yet_be_deleted = machine.meta.deleting && !world.deletion_is_failing(machine);
        let failure = machine.failure.as_ref().filter(|_| !machine.meta.deleting);
        if let Some(error) = machine.error.as_ref().or(failure.map(|failure| &failure.message))
            && !is_shown_as_failed
            && !is_dealt_with
            && !may_yet_be_deleted
            && !seen.contains(&error.as_str())
        {
            seen.push(error);
            problems.push(Problem::new(
                ProblemCode::ProviderError,
                format!("the infrastructure provider says of Machine {}: {error}", member.name()),
                "Its log and PVE's task list have more.",
            ));
        }
    }
    problems
}

fn provisioned_and_unjoined(member: &Member) -> Option<&ProxmoxMachine> {
    let has_never_joined = !member.has_joined() && member.machine.node_ref.is_none();
    let machine = member.proxmox_machine.as_deref()?;
    (machine.provisioned && has_never_joined && member.failure.is_none()).then_some(machine)
}

/// Only a reading from after it was provisioned counts. Before that, the VM is meant to be stopped.
fn is_stopped(machine: &ProxmoxMachine, world: &World) -> bool {
    let Some(host) = host_of(machine, &world.pve) else {
        return false;
    };
    let usage = &world.pve.host(host).usage;
    let guest = machine.vmid.and_then(|vmid| usage.get()?.guests.get(&vmid));
    machine.was_finished_at(usage.at())
        && guest.is_some_and(|guest| guest.name == machine.meta.name() && !guest.running)
}

fn never_started(machine: &ProxmoxMachine) -> Problem {
    Problem::new(
        ProblemCode::NeverStarted,
        format!(
            "Machine {} is called provisioned, and its VM is not running",
            machine.meta.name()
        ),
        "CAPMOX 0.8 and later skip the start after a clone call that failed once, and when the clone needs no change. \
         Give the PVE template another memory size than the machine's, and look for failed tasks in PVE.",
    )
}

fn never_joined(overdue: u32, lost: u32) -> Problem {
    Problem::new(
        ProblemCode::NeverJoined,
        format!(
            "VMs are made and do not join the cluster: {overdue} without a Node after five minutes, and {lost} removed \
             without one in the last hour"
        ),
        "Open a VM's console. Likely causes: no way to the control plane (bridge, VLAN, gateway, DNS), a template \
         without cloud-init or with another Kubernetes version, a bootstrap configuration that fails, or a \
         --max-node-provision-time shorter than a boot.",
    )
}
