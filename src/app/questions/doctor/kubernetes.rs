//! Checks of the API, our rights, and what is and is not a group.

use std::collections::BTreeMap;

use super::{Findings, Level};
use crate::model::observed::pool::POOL_HOSTS;
use crate::{
    capi::Need,
    model::{
        base::shell::quoted,
        groups::{
            advice::{proposed_sizes, to_annotate},
            problems::{Problem, ProblemCode},
            selection::{SkipReason, SkippedDeployment},
        },
        observed::{annotations::MAX_SIZE, inventory::Kind, policy::Policy},
        snapshot::Snapshot,
    },
};

pub fn check(
    findings: &mut Findings,
    snapshot: &Snapshot,
    versions: &BTreeMap<Kind, &str>,
    missing: &[Need],
    policy: &Policy,
) {
    let version = |kind| versions.get(&kind).copied().unwrap_or_default();
    findings.ok(
        "api-versions",
        format!(
            "Cluster API {}, Proxmox provider {}",
            version(Kind::MachineDeployment),
            version(Kind::ProxmoxMachine)
        ),
    );
    // A kind of bootstrap template that is rarely used shows as a problem, and not among the missing rights.
    let mut problems = snapshot.cluster_problems.iter();
    let may_lack_more = problems.any(|problem| problem.code == ProblemCode::BootstrapHidden);
    if missing.is_empty() && !may_lack_more {
        findings.ok("rbac", "these credentials have every right that the provider uses");
    }
    for need in missing {
        let resource = format!("{}.{}", need.plural, need.group);
        let (role, scope) = if need.namespaced {
            ("role", format!(" -n {}", quoted(&policy.namespace)))
        } else {
            ("clusterrole", String::new())
        };
        let verb = need.verb;
        let resource = resource.trim_end_matches('.');
        let fix = format!(
            "kubectl{scope} create {role} pve-autoscaler-{verb}-{} --verb={verb} --resource={resource} # then bind it",
            need.plural
        );
        findings.add(
            if need.optional { Level::Warning } else { Level::Error },
            "rbac",
            format!("these credentials may not {verb} {resource}"),
            fix,
        );
    }
    snapshot
        .cluster_problems
        .iter()
        .for_each(|problem| report(findings, problem));

    for SkippedDeployment { name, reason } in &snapshot.skipped {
        let deployment = snapshot
            .world
            .inventory
            .machine_deployments
            .get(&policy.cluster.sibling(name));
        let lacks_sizes = deployment.filter(|_| *reason == SkipReason::NoMaxSize);
        let fix = lacks_sizes.map(|deployment| to_annotate(deployment, &proposed_sizes(deployment)));
        findings.add(
            Level::Warning,
            "skipped",
            format!("{name} is not scaled: {reason}"),
            fix.unwrap_or_default(),
        );
    }
    if snapshot.groups.is_empty() {
        findings.add(
            Level::Error,
            "groups",
            "there is no node group",
            format!("Give a MachineDeployment the annotation {MAX_SIZE}, and {POOL_HOSTS} to make it a pool."),
        );
    }
}

pub fn check_pod_events(findings: &mut Findings, missing: &[Need]) {
    if missing.is_empty() {
        return;
    }
    let rights = Vec::from_iter(missing.iter().map(|need| format!("{} {}", need.verb, need.plural)));
    findings.add(
        Level::Warning,
        "pod-events",
        format!(
            "these credentials may not {} in the workload cluster, so a pending pod gets no Event that names its limit",
            rights.join(", ")
        ),
        "Grant that in a ClusterRole. The chart does in mode selfManaged.",
    );
}

pub fn report(findings: &mut Findings, problem: &Problem) {
    findings.add(
        if problem.code.is_error() {
            Level::Error
        } else {
            Level::Warning
        },
        problem.code.into_str(),
        &problem.message,
        &problem.fix,
    );
}
