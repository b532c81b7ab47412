//! What every command about the hosts asks first.

use std::collections::BTreeSet;

use anyhow::bail;
use serde::{Deserialize, Serialize};

use super::Question;
use crate::{
    app::Reader,
    model::{
        base::{
            ids::{HostName, ObjectKey},
            units::{count, counted},
        },
        observed::{host_states::HostState, inventory::Kind, neighbours::NeighbourSight, world::World},
        resolve::{guests::host_of, residents::clusters_answered_for},
    },
};

/// One management cluster can serve several PVE clusters, whose hosts often have the same names.
#[derive(Serialize, Deserialize)]
pub struct IdentifyPve {}

#[derive(Clone, Serialize, Deserialize)]
pub struct PveIdentity {
    pub hosts: BTreeSet<HostName>,
    pub fingerprints: BTreeSet<String>,
}

impl PveIdentity {
    /// One that cannot be told apart counts as the same, since to miss a cluster is worse than to move its workers.
    pub fn may_be(&self, other: &Self) -> bool {
        fn overlap<T: Ord>(ours: &BTreeSet<T>, theirs: &BTreeSet<T>) -> bool {
            ours.is_empty() || theirs.is_empty() || !ours.is_disjoint(theirs)
        }
        overlap(&self.hosts, &other.hosts) && overlap(&self.fingerprints, &other.fingerprints)
    }
}

impl Question for IdentifyPve {
    const NAME: &str = "pve";
    type Answer = PveIdentity;

    async fn answer(self, reader: &Reader) -> anyhow::Result<PveIdentity> {
        Ok(PveIdentity {
            hosts: reader.poller.readings().host_names().cloned().collect(),
            fingerprints: reader.poller.fingerprints().await,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct LookAtHost {
    pub host: HostName,
}

#[derive(Serialize, Deserialize)]
pub struct HostSight {
    /// Those that this answer is for.
    pub clusters: Vec<ObjectKey>,
    pub why_unknown: Option<String>,
    /// What the ConfigMap says.
    pub declared: HostState,
    pub may_read_states: bool,
    pub is_in_maintenance: bool,
}

impl Question for LookAtHost {
    const NAME: &str = "host";
    type Answer = HostSight;

    async fn answer(self, reader: &Reader) -> anyhow::Result<HostSight> {
        let world = &reader.cache.snapshot().world;
        Ok(HostSight {
            clusters: clusters_answered_for(world).cloned().collect(),
            why_unknown: expect_host(world, &self.host).err().map(|why| why.to_string()),
            declared: world.declared_state(&self.host),
            may_read_states: !world.inventory.is_closed_to_us(Kind::HostStates),
            is_in_maintenance: world.pve.is_in_maintenance(&self.host),
        })
    }
}

pub fn expect_host(world: &World, name: &HostName) -> anyhow::Result<()> {
    let Some(resources) = world.pve.resources.get() else {
        bail!(
            "cannot list PVE's hosts: {}; see `pve-autoscaler doctor`",
            world.pve.resources.why_not()
        );
    };
    if resources.hosts.contains_key(name) {
        return Ok(());
    }
    let machines = world.inventory.proxmox_machines.values();
    let stranded = machines.filter(|machine| host_of(machine, &world.pve) == Some(name));
    if let stranded @ 1.. = count(stranded) {
        bail!(
            "{name} has left the PVE cluster with {}; `pve-autoscaler doctor` prints the steps that clear a cluster's",
            counted(stranded, "Machine")
        );
    }
    let known = Vec::from_iter(resources.hosts.keys().map(|host| &**host));
    bail!("PVE has no host {name}; the hosts are: {}", known.join(", "))
}

/// Why the clusters of other namespaces are missing from an answer.
pub fn blind_spot(world: &World) -> Option<String> {
    match &world.inventory.neighbours {
        NeighbourSight::Closed(why) | NeighbourSight::Failing(why) => {
            Some(format!("only namespace {} is counted: {why}", world.policy.namespace))
        }
        _ => None,
    }
}
