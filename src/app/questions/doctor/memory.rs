//! Advice on the memory of a group's hosts: what takes room needlessly, and what nothing guards.

use super::{Findings, Level};
use crate::model::{
    base::{ids::HostName, limit_name::LimitName, shell::quoted, units::Bytes},
    groups::group::NodeGroup,
    observed::admission::AdmissionRule,
    snapshot::Snapshot,
    views::{host::HostMemory, overcommit::suggested_ceiling, report::Report},
};

/// The share of a host's memory that PVE itself may use before we look for another cause.
const OWN_USE_PERCENT: u8 = 20;

pub fn check(findings: &mut Findings, snapshot: &Snapshot, report: &Report, group: &NodeGroup) {
    for host in report.hosts.iter().filter(|host| group.hosts.contains(&host.name)) {
        let Some(memory) = &host.memory else { continue };
        if is_tight(group, LimitName::ReservableMemory) {
            stopped_guests(findings, snapshot, &host.name, memory);
        }
        if is_tight(group, LimitName::FreeMemory) {
            unexplained_use(findings, snapshot, &host.name);
        }
        overcommit(findings, snapshot, group, &host.name);
    }
}

/// No other limit leaves the group less room.
fn is_tight(group: &NodeGroup, name: LimitName) -> bool {
    let binds = group.binding().is_some_and(|limit| limit.name == name);
    binds
        || group
            .limits
            .iter()
            .any(|limit| limit.name == name && limit.nodes == Some(0))
}

fn stopped_guests(findings: &mut Findings, snapshot: &Snapshot, host: &HostName, memory: &HostMemory) {
    let world = &snapshot.world;
    let proxmox_cluster = world.inventory.proxmox_cluster(&world.policy.cluster);
    let (AdmissionRule::Configured { adjustment }, Some(proxmox_cluster)) = (snapshot.admission, proxmox_cluster)
    else {
        return;
    };
    let stopped = memory.stopped_guests;
    if stopped == Bytes::ZERO {
        return;
    }
    let their_percent = stopped.0.saturating_mul(100).div_ceil(memory.total.0.max(1));
    let raised = adjustment.saturating_add(their_percent);
    let message = format!(
        "stopped guests hold {stopped} on {host}. CAPMOX counts them as if they ran, against memoryAdjustment ({adjustment}%) of the host's memory"
    );
    let fix = format!(
        "Remove them, or allow for them on every host (free-memory still guards the real use):\n\
         kubectl -n {} patch proxmoxcluster {} --type=merge -p '{{\"spec\":{{\"schedulerHints\":{{\"memoryAdjustment\":{raised}}}}}}}'",
        quoted(&world.policy.namespace),
        quoted(proxmox_cluster.meta.name()),
    );
    findings.add(Level::Warning, "stopped-guests", message, fix);
}

/// PVE 9 says how much is ZFS cache, and `free-memory` allows for that already. On older versions we can only suspect it.
fn unexplained_use(findings: &mut Findings, snapshot: &Snapshot, host: &HostName) {
    let readings = snapshot.world.pve.host(host);
    let Some(usage) = readings.usage.get() else { return };
    let in_guests: Bytes = usage.running().map(|guest| guest.memory).sum();
    let cache = readings.zfs_cache.get().copied().flatten();
    let unexplained = usage.used - in_guests - cache.unwrap_or_default();
    if unexplained <= usage.total.percent(OWN_USE_PERCENT.into()) {
        return;
    }
    if cache.is_some() {
        let message = format!("{host} uses {unexplained} more than its running guests and its ZFS cache have");
        let fix = "Look for the process that has it, such as Ceph's, with `top -o RES` on that host.";
        return findings.add(Level::Warning, "host-memory", message, fix);
    }
    // With `free-memory` ignored the ceiling is the only guard, so it has to leave the host its own share.
    let ceiling = 100 - OWN_USE_PERCENT;
    let message = format!("{host} uses {unexplained} more than its running guests have, which may be ZFS cache");
    let fix = format!(
        "If `arc_summary` agrees, lower zfs_arc_max. Or ignore free-memory, but only with a ceiling in its place:\n\
         hosts: {{{:?}: {{ignoreLimits: [free-memory], maxMemoryCommit: {ceiling}%}}}}",
        &**host
    );
    findings.add(Level::Warning, "zfs-cache", message, fix);
}

fn overcommit(findings: &mut Findings, snapshot: &Snapshot, group: &NodeGroup, host: &HostName) {
    let Some(ceiling) = suggested_ceiling(snapshot, group, host) else {
        return;
    };
    let message =
        format!("nothing bounds the memory that guests on {host} are given, so it can run out as they grow into it");
    let fix = format!(
        "Set a ceiling. This one keeps the room that the host has today:\nhosts: {{{:?}: {{maxMemoryCommit: {}%}}}}",
        &**host, ceiling.percent
    );
    findings.add(Level::Warning, "overcommit", message, fix);
}
