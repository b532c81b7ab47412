//! Checks of pools, and the way to a first one.

use super::{Findings, Level};
use crate::model::{
    groups::advice::{proposed_sizes, to_annotate},
    observed::{annotations::MAX_SIZE, pool::POOL_HOSTS},
    snapshot::Snapshot,
    views::{dependence, report::Report},
};

pub fn check(findings: &mut Findings, snapshot: &Snapshot, report: &Report) {
    suggest_a_pool(findings, snapshot);
    for dependence in dependence::of_all(snapshot) {
        let fix = dependence.fix(&snapshot.world);
        findings.add(Level::Warning, "template-host", dependence.to_string(), fix);
    }
    for pool in &report.pools {
        let name = &pool.name;
        findings.ok("pool", format!("{name}: {}", pool.summary()));
        let planned = Vec::from_iter(pool.hosts.iter().filter(|host| host.planned).map(|host| &*host.name));
        if !planned.is_empty() {
            let message = format!("pool {name} has no group yet on {}", planned.join(", "));
            let fix = "The provider makes them while cluster-autoscaler runs, if the chart's pools.enabled is set.";
            findings.add(Level::Warning, "pool", message, fix);
        }
        if let Some(upgrade) = &pool.upgrade {
            findings.add(
                Level::Warning,
                "upgrade",
                format!("pool {name} has {}", upgrade.summary()),
                "",
            );
        }
    }
}

/// With more MachineDeployments than one, the operator has probably spread them over the hosts already.
fn suggest_a_pool(findings: &mut Findings, snapshot: &Snapshot) {
    let world = &snapshot.world;
    let cluster = &world.policy.cluster;
    let deployments = world.inventory.machine_deployments.values();
    let deployments = Vec::from_iter(deployments.filter(|deployment| deployment.cluster == *cluster));
    let hosts = world.pve.resources.get().map_or(0, |resources| resources.hosts.len());
    let [only] = deployments[..] else { return };
    if hosts < 2 || only.pool_tie().is_some() {
        return;
    }

    let mut annotations = vec![(POOL_HOSTS, "*".to_owned())];
    if !only.annotations.contains_key(MAX_SIZE) {
        annotations.extend(proposed_sizes(only));
    }
    let name = only.meta.name();
    let how = to_annotate(only, &annotations);
    findings.add(
        Level::Warning,
        "pool",
        format!(
            "{name} is the only MachineDeployment, and PVE has {hosts} hosts; as a pool it would have a group on each"
        ),
        format!("{how}\nThen set the chart's pools.enabled. No node is replaced."),
    );
}
