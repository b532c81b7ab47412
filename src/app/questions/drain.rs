//! The questions of `drain`: before it, during it and after it.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::Question;
use crate::{
    app::{Reader, reader::Inquiry},
    model::{
        base::ids::HostName,
        groups::group::NodeGroup,
        observed::{claims::Claim, pve::VmLocation, world::World},
        plan::{
            evacuation::{Departure, Evacuation, evacuate},
            what_if,
        },
        resolve::residents::residents,
        snapshot::Snapshot,
        views::{drain::Occupancy, reboot::Reboot},
    },
};

/// Where would the host's workers go?
#[derive(Serialize, Deserialize)]
pub struct Evacuate {
    pub host: HostName,
    /// By the clusters whose providers have answered already.
    pub taken: Vec<Claim>,
}

#[derive(Serialize, Deserialize)]
pub struct Rehearsed {
    pub evacuation: Evacuation,
    /// For the next cluster's provider.
    pub taken: Vec<Claim>,
    /// As things stand, before any worker has moved.
    pub reboot: Reboot,
    pub warnings: Vec<String>,
}

impl Question for Evacuate {
    const NAME: &str = "evacuate";
    type Answer = Rehearsed;

    async fn answer(self, reader: &Reader) -> anyhow::Result<Rehearsed> {
        let host = &self.host;
        let inquiry = reader.inquire();
        inquiry.pve.read_before_a_reboot(host).await;
        examine_workers(&inquiry, &reader.cache.snapshot(), host).await;
        let (world, warnings) = with_workloads(reader, &inquiry, host).await;

        let (mut evacuation, _) = evacuate(&what_if::with_room_taken(&world, &self.taken), host, Departure::Drain);
        Ok(Rehearsed {
            taken: std::mem::take(&mut evacuation.taken),
            evacuation,
            reboot: Reboot::of(&Snapshot::build(world), host),
            warnings,
        })
    }
}

/// How far has it come? This is answered from the caches alone.
#[derive(Serialize, Deserialize)]
pub struct FollowDrain {
    pub host: HostName,
}

#[derive(Serialize, Deserialize)]
pub struct DrainStanding {
    pub occupancy: Occupancy,
    pub is_draining: bool,
    /// With a watch down, the last thing that was seen would seem to go on for ever.
    pub is_current: bool,
}

impl Question for FollowDrain {
    const NAME: &str = "drain";
    type Answer = DrainStanding;

    async fn answer(self, reader: &Reader) -> anyhow::Result<DrainStanding> {
        let snapshot = reader.cache.snapshot();
        Ok(DrainStanding {
            occupancy: Occupancy::of(&snapshot, &self.host),
            is_draining: snapshot.world.is_draining(&self.host),
            is_current: snapshot.world.inventory.required_outage().is_none(),
        })
    }
}

/// What would a reboot hit now, by fresh readings?
#[derive(Serialize, Deserialize)]
pub struct JudgeReboot {
    pub host: HostName,
}

impl Question for JudgeReboot {
    const NAME: &str = "reboot";
    type Answer = Reboot;

    async fn answer(self, reader: &Reader) -> anyhow::Result<Reboot> {
        let inquiry = reader.inquire();
        inquiry.pve.read_before_a_reboot(&self.host).await;
        // What could not be looked into was said before the drain. Cluster API's word stands in for it.
        let (world, _) = with_workloads(reader, &inquiry, &self.host).await;
        Ok(Reboot::of(&Snapshot::build(world), &self.host))
    }
}

/// A provider looks at its own workers' VMs and pods. A command that reads directly looks at every cluster's VMs here,
/// and at their pods with the rest of their workload.
async fn examine_workers(inquiry: &Inquiry<'_>, snapshot: &Snapshot, host: &HostName) {
    let world = &snapshot.world;
    if world.policy.every_cluster {
        let workers = residents(world, &snapshot.machines);
        let workers = workers.filter(|resident| resident.host == host && !resident.machine.control_plane);
        let vms = workers
            .filter_map(|worker| worker.proxmox_machine.vmid)
            .map(|vmid| VmLocation {
                host: host.clone(),
                vmid,
            });
        return inquiry.read_vms(vms).await;
    }
    let members = snapshot.groups.iter().flat_map(NodeGroup::staying);
    let there = members.filter(|member| member.host(&world.pve) == Some(host));
    inquiry.examine(&Vec::from_iter(there)).await;
}

/// The world with the Nodes, volumes and pods of each cluster on the host, and a warning for each that is closed to us.
/// A provider watches its own cluster's anyway.
async fn with_workloads(reader: &Reader, inquiry: &Inquiry<'_>, host: &HostName) -> (World, Vec<String>) {
    let snapshot = reader.cache.snapshot();
    let mut by_cluster = BTreeMap::<_, Vec<_>>::new();
    for resident in residents(&snapshot.world, &snapshot.machines) {
        let machine = resident.machine;
        if snapshot.world.policy.every_cluster && resident.host == host && machine.node_ref.is_some() {
            by_cluster.entry(&machine.cluster).or_default().push(machine);
        }
    }
    // The control plane of an attached cluster has no Machines, so only its Nodes say whether the host has part of it.
    let attached = snapshot
        .world
        .inventory
        .clusters
        .values()
        .filter(|cluster| cluster.is_attached());
    for cluster in attached.filter(|_| snapshot.world.policy.every_cluster) {
        by_cluster.entry(&cluster.meta.key).or_default();
    }
    let looks = by_cluster
        .iter()
        .map(|(cluster, machines)| reader.look_into(cluster, machines));
    let looks = join_all(looks).await;

    let mut world = inquiry.world();
    let mut warnings = Vec::new();
    for (cluster, look) in by_cluster.into_keys().zip(looks) {
        match look {
            Ok(workload) => drop(world.workloads.insert(cluster.clone(), Arc::new(workload))),
            Err(error) => warnings.push(format!(
                "a volume or a pod may keep a worker of cluster {cluster}, which was not checked: {error:#}. \
                 --workload-kubeconfig gives another way in."
            )),
        }
    }
    inquiry.find_own_nodes(&world, Some(host)).await;
    world.pve = inquiry.pve.readings();
    (world, warnings)
}
