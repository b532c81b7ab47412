//! Checks of one group, all read off the model's own limits.

use super::{Findings, Level, kubernetes, memory, node_template};
use crate::model::{
    base::{limit_name::LimitName, shell::quoted},
    capacity::evaluation::{Limit, LimitState},
    groups::{group::NodeGroup, holds::HoldReason},
    observed::removals::DELETE_MACHINE,
    plan::pool::has_role,
    resolve::pools::Role,
    snapshot::Snapshot,
    views::report::Report,
};

/// A host that is full, or that the operator has closed or paused, must not fail a pipeline that runs `doctor`.
fn is_in_order(limit: &Limit, group: &NodeGroup) -> bool {
    let mut stopping = group.holds.iter().filter(|hold| hold.reason.stops_growth());
    match limit.name {
        LimitName::Maintenance | LimitName::ClonesInFlight => !limit.unread,
        LimitName::Held => stopping.all(|hold| hold.reason == HoldReason::Paused),
        _ => limit.full,
    }
}

pub fn check(findings: &mut Findings, snapshot: &Snapshot, report: &Report, group: &NodeGroup) {
    if let Some(limit) = group
        .binding()
        .filter(|limit| group.headroom > 0 || limit.name.is_a_set_size())
    {
        let room = match limit.name {
            LimitName::PoolSize => format!("{} more, as {}", group.headroom, limit.detail),
            name => format!("{} more, by {name}", group.headroom),
        };
        findings.ok("room", room);
    }
    for limit in group.limits.iter().filter(|limit| !limit.name.is_a_set_size()) {
        match limit.state {
            LimitState::Blocked if !is_in_order(limit, group) => {
                findings.add(Level::Error, limit.name.into_str(), &limit.detail, &limit.fix)
            }
            LimitState::Blocked | LimitState::Warning | LimitState::Skipped => {
                findings.add(Level::Warning, limit.name.into_str(), &limit.detail, &limit.fix)
            }
            LimitState::Ok | LimitState::Ignored => {}
        }
    }
    group
        .problems
        .iter()
        .for_each(|problem| kubernetes::report(findings, problem));
    for hold in group
        .holds
        .iter()
        .filter(|hold| matches!(hold.reason, HoldReason::Rollout | HoldReason::HostOffline))
    {
        findings.add(Level::Warning, "scale-down", &hold.message, &hold.fix);
    }
    for kept in report.kept.iter().filter(|kept| kept.group == group.name()) {
        findings.add(Level::Warning, "kept", kept.summary(), &kept.fix);
    }
    let namespace = quoted(&report.namespace);
    for member in group
        .members
        .iter()
        .filter(|member| member.unrecorded_delete_annotation().is_some())
    {
        let fix = format!(
            "A running provider clears it after a minute. Otherwise:\nkubectl -n {namespace} annotate machine {} {DELETE_MACHINE}-",
            quoted(member.name())
        );
        findings.add(
            Level::Warning,
            "leftover-mark",
            format!(
                "Machine {} has our delete-machine mark, and is not being removed",
                member.name()
            ),
            fix,
        );
    }
    // No limit is judged for a pool's source or its outdated groups, since they get no further VM.
    if group.pool.is_none() || has_role(group, Role::Current) {
        memory::check(findings, snapshot, report, group);
        node_template::check(findings, snapshot, group);
    }
    // Cluster API never rolls a host group, and a pool's own upgrade can use another host.
    if group.pool.is_none() {
        check_surge(findings, group);
    }
}

fn check_surge(findings: &mut Findings, group: &NodeGroup) {
    let mut budgets = group.limits.iter().filter(|limit| limit.name.is_used_up_by_vms());
    let surge = group.deployment.surge();
    let too_tight = budgets.find(|limit| limit.nodes.is_some_and(|nodes| nodes < surge));
    if group.target() > 0
        && let Some(limit) = too_tight
    {
        let message = format!(
            "a rollout adds {surge} before it removes any, and {} leaves no room for that",
            limit.name
        );
        let fix = "Set the rollout's maxSurge to 0 and maxUnavailable to 1, or set memoryKeptBack for the host.";
        findings.add(Level::Warning, "surge", message, fix);
    }
}
