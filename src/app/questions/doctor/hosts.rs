//! Checks of the hosts' states, and of what clusters need in order to share the hosts.

use super::{Findings, Level};
use crate::{
    app::Reader,
    capi,
    model::{
        base::shell::quoted,
        observed::{
            claims::CLAIMS_LEASE,
            host_states::{HOSTS_CONFIG_MAP, HostState, MOVE_LABEL},
            inventory::Kind,
        },
        resolve::residents::clusters_here,
        snapshot::Snapshot,
        views::report::Report,
    },
};

/// A cluster that has the hosts to itself needs neither right, so only others are warned.
pub async fn check_sharing(findings: &mut Findings, reader: &Reader, snapshot: &Snapshot) -> anyhow::Result<()> {
    let policy = &snapshot.world.policy;
    let namespace = &policy.shared_namespace;
    let is_shared =
        policy.all_namespaces || *namespace != policy.namespace || clusters_here(&snapshot.world).count() > 1;
    let level = if is_shared { Level::Warning } else { Level::Ok };

    if !reader
        .missing_rights(capi::needs_of(Kind::Claims).collect())
        .await?
        .is_empty()
    {
        let message = format!(
            "these credentials may not use the Lease {namespace}/{CLAIMS_LEASE}, so two clusters can be given the same room"
        );
        findings.add(
            level,
            "claims",
            message,
            "Set the chart's sharedNamespace, if clusters share the hosts.",
        );
    }
    if !reader
        .missing_rights(capi::needs_of(Kind::HostStates).collect())
        .await?
        .is_empty()
    {
        let message = format!(
            "these credentials may not read the ConfigMap {namespace}/{HOSTS_CONFIG_MAP}, so cordon and drain have no effect"
        );
        findings.add(
            level,
            "host-states",
            message,
            "Set the chart's drain.enabled to use them.",
        );
    }
    let states = snapshot.world.host_states();
    if states.is_some_and(|states| !states.entries.is_empty() && !states.has_move_label) {
        findings.add(
            Level::Warning,
            "host-states",
            format!("`clusterctl move` would leave the ConfigMap {HOSTS_CONFIG_MAP} behind, and so reopen its hosts"),
            format!(
                "kubectl -n {} label configmap {HOSTS_CONFIG_MAP} {MOVE_LABEL}= # or add that label in Git",
                quoted(namespace)
            ),
        );
    }
    Ok(())
}

pub fn check(findings: &mut Findings, report: &Report) {
    for host in &report.hosts {
        let name = &host.name;
        if host.state != HostState::Open {
            let message = format!("{name} is {}", host.remark().unwrap_or_default());
            let fix = format!("pve-autoscaler uncordon {} # once it is back in service", quoted(name));
            findings.about("hosts").add(Level::Warning, "host-state", message, fix);
        } else if !host.has_group {
            let room = host.memory.map(|memory| format!(", and {} free", memory.reservable));
            findings
                .about("hosts")
                .ok("no-group", format!("{name} has no group{}", room.unwrap_or_default()));
        }
    }
}
