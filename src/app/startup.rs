//! Whether the provider can start, must wait, or never will.

use anyhow::bail;

use crate::model::observed::{
    inventory::{Inventory, Kind, Outage, OutageCause},
    neighbours::NeighbourSight,
    world::World,
};

/// Every kind has been listed, or is known not to be had.
pub fn is_settled(inventory: &Inventory) -> bool {
    let awaits_neighbours = matches!(inventory.neighbours, NeighbourSight::Failing(_));
    let mut outages = inventory
        .unavailable
        .values()
        .chain(inventory.unavailable_elsewhere.values());
    inventory.is_synced() && !awaits_neighbours && !outages.any(may_pass)
}

/// Waiting longer would change nothing: we can start, or we never can.
pub fn is_decided(inventory: &Inventory) -> bool {
    inventory.is_usable() || (inventory.is_synced() && required_outages(inventory).any(|(_, outage)| !may_pass(outage)))
}

pub fn why_unready(inventory: &Inventory) -> String {
    fault(inventory).unwrap_or_else(|| "still reading Kubernetes and PVE".to_owned())
}

/// What it means that there is no Cluster at all.
#[derive(Clone, Copy, PartialEq)]
pub enum Absence {
    IsAFault,
    /// The chart is installed before `attach` makes the Cluster, and GitOps applies things in any order.
    MayPass,
}

/// Fails with one line that names the cause and the fix.
pub fn check(World { inventory, policy, .. }: &World, absence: Absence) -> anyhow::Result<()> {
    if let Some(fault) = fault(inventory) {
        bail!(fault);
    }
    let is_awaited = absence == Absence::MayPass && inventory.clusters.is_empty();
    if !is_awaited && !policy.every_cluster && !inventory.clusters.contains_key(&policy.cluster) {
        let in_its_namespace = inventory
            .clusters
            .keys()
            .filter(|key| key.namespace == policy.cluster.namespace);
        let others = Vec::from_iter(in_its_namespace.map(|key| &*key.name));
        let others = if others.is_empty() {
            "none".to_owned()
        } else {
            others.join(", ")
        };
        bail!(
            "namespace {} has no Cluster {} (it has {others}); check --cluster-name and --namespace",
            policy.namespace,
            policy.cluster.name
        );
    }
    Ok(())
}

fn may_pass(outage: &Outage) -> bool {
    outage.cause == OutageCause::Failing
}

/// Of the kinds that we cannot work without, and have never listed.
fn required_outages(inventory: &Inventory) -> impl Iterator<Item = (&Kind, &Outage)> {
    inventory
        .unavailable
        .iter()
        .filter(|(kind, _)| !kind.is_optional() && !inventory.was_listed(**kind))
}

/// A lasting fault comes before one that may pass.
fn fault(inventory: &Inventory) -> Option<String> {
    let (kind, outage) = required_outages(inventory).min_by_key(|(_, outage)| may_pass(outage))?;
    let flag = if kind.is_in_workload_cluster() {
        "--workload-kubeconfig"
    } else {
        "--kubeconfig"
    };
    let fix = match outage.cause {
        OutageCause::NotInstalled => {
            format!("install Cluster API and its Proxmox provider, or point {flag} at the cluster that has them")
        }
        OutageCause::Forbidden => "grant the RBAC rules that the Helm chart does".to_owned(),
        OutageCause::Unauthorized => format!("renew the credentials in {flag}"),
        OutageCause::Failing => format!("check {flag} and the network"),
    };
    Some(format!("cannot read the {} cluster: {outage}; {fix}", kind.side()))
}
