//! The limits that come from a group's own state, where the rest come from the hosts.

use super::{holds::Hold, instances::InstanceList, member::Member, problems::provider_id_fault, readiness::Readiness};
use crate::model::{
    base::limit_name::LimitName,
    capacity::check::{Check, Verdict},
    observed::{
        annotations::GroupSettings,
        objects::{FailureCode, MachineDeployment},
        world::World,
    },
};

pub fn max_size(settings: &GroupSettings, deployment: &MachineDeployment) -> Check {
    let max = settings.max;
    let replicas = deployment.replicas;
    let left = max.saturating_sub(replicas);
    Check::new(
        Verdict::Cap(left),
        format!("at most {max} - {replicas} replicas = {left}"),
    )
    .with_fix("Raise the MachineDeployment's max-size annotation.")
}

/// `blocked` is why Cluster API makes no Machine.
pub fn of_state(
    world: &World,
    deployment: &MachineDeployment,
    members: &[Member],
    instances: &InstanceList,
    holds: &[Hold],
    blocked: Option<String>,
) -> impl Iterator<Item = (LimitName, Check)> {
    let checks = [
        (LimitName::Held, held(holds)),
        (LimitName::Stalled, stalled(members, instances, world)),
        (LimitName::Stalled, Readiness::of_group(world, members).check(world)),
        (LimitName::Stalled, blocked_drain(members)),
        (LimitName::Provider, bootstrap_unread(deployment, world)),
        (LimitName::Provider, blocked.map(|why| blocked_by_cluster_api(&why))),
    ];
    checks.into_iter().filter_map(|(limit, check)| Some((limit, check?)))
}

fn held(holds: &[Hold]) -> Option<Check> {
    let hold = holds.iter().find(|hold| hold.reason.stops_growth())?;
    Some(Check::new(
        Verdict::Cap(0),
        format!("{}. {}", hold.message, hold.fix.trim_end_matches('.')),
    ))
}

/// `why` is in Cluster API's words.
fn blocked_by_cluster_api(why: &str) -> Check {
    Check::block(
        format!("Cluster API makes no Machine: {why}"),
        "Mend what that names. A preflight check passes by itself once the control plane is stable and the versions agree.",
    )
}

/// Without it, the node template would lack the group's taints, and attract pods that its Nodes will not take.
fn bootstrap_unread(deployment: &MachineDeployment, world: &World) -> Option<Check> {
    world.inventory.awaits_bootstrap_template(deployment).then(|| {
        Check::block(
            "its bootstrap template has not been read yet",
            "Check the API server and the bootstrap provider's webhook. The provider keeps trying.",
        )
    })
}

/// A Machine that is being deleted keeps its replica, so a raised `replicas` would bring no Machine until it is gone.
fn blocked_drain(members: &[Member]) -> Option<Check> {
    members.iter().find_map(|member| {
        let pods = member.machine.drain_blocked.as_ref()?;
        Some(Check::block(
            format!(
                "Cluster API makes no Machine here until {} is drained: {pods}",
                member.name()
            ),
            "Let that pod be evicted, or set a node drain timeout.",
        ))
    })
}

/// Blocks growth while one Machine is in a state that the next ones would only share.
fn stalled(members: &[Member], instances: &InstanceList, world: &World) -> Option<Check> {
    members
        .iter()
        .filter(|member| !member.is_being_removed())
        .find_map(|member| {
            let name = member.name();
            if instances.stuck.contains(&member.machine.meta.uid) {
                let (why, fix) = match &member.objection {
                    Some(objection) => (
                        objection.message.as_str(),
                        "It is among the kept workers, with what would free it.",
                    ),
                    None => ("the group is held", "Lift the hold."),
                };
                return Some(Check::block(
                    format!("Machine {name} has failed and cannot be removed: {why}"),
                    fix,
                ));
            }
            if let Some(failure) = member
                .failure
                .as_ref()
                .filter(|failure| failure.code == FailureCode::NoVm)
            {
                let fix = "Check the infrastructure provider's PVE URL and token, and its log.";
                return Some(Check::block(format!("Machine {name} has {}", failure.message), fix));
            }
            // Cluster API takes its start-up taint off a Node only once it has matched the providerID.
            let fault = provider_id_fault(member, world)?;
            let takes_no_pods = member.node.as_ref().is_some_and(|node| node.awaits_capi);
            takes_no_pods.then(|| {
                Check::block(
                    format!("the Node of {name} takes no pods until Cluster API can match its providerID"),
                    fault.fix,
                )
            })
        })
}
