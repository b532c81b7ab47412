//! What is still on a host, in every cluster that we see, and whether it is going.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::own_nodes::{self, OwnNode};
use crate::model::{
    base::{
        ids::{HostName, ObjectKey},
        units::{count, counted},
    },
    groups::{group::NodeGroup, member::Member, verdict::Outlook},
    observed::{host_states::HOSTS_CONFIG_MAP, objects::Machine, world::World},
    plan::{evacuation::NOT_IN_A_GROUP, moves, replacement::Candidate, what_if},
    resolve::{
        guests::row_of,
        residents::{Resident, is_answered_for, residents},
    },
    snapshot::Snapshot,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Ample for pods to end and volumes to detach. After it, a deletion no longer counts as progress.
const LONGEST_DELETION: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Occupancy {
    pub workers: Vec<Worker>,
    /// VMs that were asked for before the host was closed, and may yet arrive.
    pub coming: u32,
    /// In words, the control planes and other Nodes there, and whatever keeps us from knowing what else runs.
    others: BTreeSet<String>,
    /// By VMID, the name of each guest that runs there. A stopped guest loses nothing by a reboot.
    running: BTreeMap<u32, String>,
    /// The VMIDs that belong to Machines, or to a cluster's own Nodes.
    of_machines: BTreeSet<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Worker {
    pub cluster: ObjectKey,
    /// This is the word of its own cluster's provider, or of a command that has read that cluster itself.
    pub is_first_hand: bool,
    /// As `namespace/name`.
    pub machine: String,
    pub progress: Progress,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Progress {
    /// Its provider has yet to take it up, as is usual in a drain's first moments.
    Unnoticed,
    Moving,
    /// Nothing is happening to it, which may change by itself.
    Waiting,
    Staying,
}

impl Occupancy {
    pub fn of(snapshot: &Snapshot, host: &HostName) -> Self {
        let world = &snapshot.world;
        let mut here = Vec::from_iter(residents(world, &snapshot.machines).filter(|resident| resident.host == host));
        here.sort_by_key(|resident| &resident.machine.meta.key);
        let mut clusters = BTreeMap::new();
        let mut workers = Vec::new();
        for Resident { machine, .. } in here.iter().filter(|resident| !resident.machine.control_plane) {
            let of_cluster = clusters
                .entry(&machine.cluster)
                .or_insert_with(|| Snapshot::build(what_if::as_cluster(world, &machine.cluster)));
            let (progress, detail) = progress(of_cluster, machine, host);
            workers.push(Worker {
                cluster: machine.cluster.clone(),
                is_first_hand: is_answered_for(world, &machine.cluster),
                machine: machine.meta.key.to_string(),
                progress,
                detail,
            });
        }
        let unfinished = count(here.iter().filter(|resident| !resident.proxmox_machine.provisioned));
        let usage = world.pve.host(host).usage.get();
        let guests = usage.into_iter().flat_map(|usage| &usage.guests);
        let running = guests.filter(|(_, guest)| guest.running);
        let vms = here.iter().map(|resident| resident.proxmox_machine);
        let listed = vms.filter(|vm| row_of(vm, &world.pve).is_some());
        let running = BTreeMap::from_iter(running.map(|(vmid, guest)| (*vmid, guest.name.clone())));
        let mut of_machines = BTreeSet::from_iter(listed.filter_map(|vm| vm.vmid));
        let mut others = others(world, host, &here);
        for OwnNode { cluster, node, vm } in own_nodes::of_all(world) {
            if let Some(vm) = vm.filter(|vm| running.contains_key(&vm.vmid)) {
                let (name, vmid) = (node.meta.name(), vm.vmid);
                others.insert(format!(
                    "Node {name} (guest {vmid}): it is cluster {cluster}'s own, and has no Machine to replace; drain it with kubectl"
                ));
                of_machines.insert(vmid);
            }
        }
        Self {
            workers,
            coming: snapshot.ledger.host(host).coming.saturating_sub(unfinished),
            others,
            running,
            of_machines,
        }
    }

    /// With another cluster's answer. Their providers may or may not see each other's Machines.
    pub fn merge(mut self, other: Self) -> Self {
        self.workers.extend(other.workers);
        self.workers
            .sort_by_key(|worker| (worker.machine.clone(), !worker.is_first_hand));
        self.workers.dedup_by(|a, b| a.machine == b.machine);
        self.coming = self.coming.max(other.coming);
        self.others.extend(other.others);
        self.running.extend(other.running);
        self.of_machines.extend(other.of_machines);
        self
    }

    pub fn has(&self, progress: Progress) -> bool {
        self.workers.iter().any(|worker| worker.progress == progress)
    }

    /// Whether waiting may leave fewer workers on the host.
    pub fn may_change(&self) -> bool {
        self.workers.iter().any(|worker| worker.progress != Progress::Staying) || self.coming > 0
    }

    pub fn is_drained(&self) -> bool {
        self.workers.is_empty() && self.coming == 0
    }

    /// A line for each thing. The host is safe to reboot only if there is none.
    pub fn what_stays(&self) -> Vec<String> {
        let workers = self
            .workers
            .iter()
            .map(|worker| format!("worker {}: {}", worker.machine, worker.detail));
        let coming = (self.coming > 0).then(|| format!("{} that may still be made there", counted(self.coming, "VM")));
        let strangers = self.running.iter().filter(|(vmid, _)| !self.of_machines.contains(vmid));
        let strangers = strangers
            .map(|(vmid, name)| format!("guest {vmid} ({name}): it is running, and is no Machine that we see"));
        let others = self.others.iter().cloned();
        workers.chain(coming).chain(others).chain(strangers).collect()
    }
}

fn progress(snapshot: &Snapshot, machine: &Machine, host: &HostName) -> (Progress, String) {
    let member = snapshot.member(&machine.meta.uid);
    if snapshot.world.pve.is_offline(host) {
        return (
            Progress::Staying,
            format!("{host} is offline, so its VM cannot be destroyed"),
        );
    }
    if let Some(pods) = &machine.drain_blocked {
        return (
            Progress::Waiting,
            format!("a PodDisruptionBudget blocks its drain: {pods}"),
        );
    }
    if let Some(since) = machine.deleting_since {
        return progress_of_deletion(snapshot, machine, since);
    }
    match member {
        Some((group, member)) => progress_in_group(snapshot, group, member),
        None => (Progress::Staying, NOT_IN_A_GROUP.to_owned()),
    }
}

fn progress_of_deletion(snapshot: &Snapshot, machine: &Machine, since: Timestamp) -> (Progress, String) {
    let world = &snapshot.world;
    let member = snapshot.member(&machine.meta.uid).map(|(_, member)| member);
    if let Some(why) = member.and_then(|member| member.why_its_deletion_fails(world)) {
        // A lock ends with its task, and the deletion then goes on.
        let objection = member.and_then(|member| member.objection.as_ref());
        let passes = objection.is_some_and(|objection| objection.outlook == Outlook::Passes);
        let progress = if passes { Progress::Waiting } else { Progress::Staying };
        return (progress, format!("its deletion keeps failing: {why}"));
    }
    if world.api_clocks.management.age(world.now, since) >= LONGEST_DELETION {
        let why = "it has been deleting for over ten minutes; the Machine's conditions say what for";
        return (Progress::Waiting, why.to_owned());
    }
    (Progress::Moving, "it is being drained and deleted".to_owned())
}

fn progress_in_group(snapshot: &Snapshot, group: &NodeGroup, member: &Member) -> (Progress, String) {
    let world = &snapshot.world;
    if member.is_being_removed() {
        return (Progress::Waiting, "Cluster API has yet to delete it".to_owned());
    }
    if moves::destinations(snapshot, group).is_empty() {
        return (Progress::Staying, moves::why_it_has_no_destination(group));
    }
    // The provider's notice adds what takes the workload cluster to see.
    if let Some(objection) = Candidate::new(world, group, member, &[]).known_objection() {
        let progress = if objection.outlook == Outlook::Lasts {
            Progress::Staying
        } else {
            Progress::Waiting
        };
        return (progress, format!("{}. {}", objection.message, objection.fix));
    }
    if let Some(hold) = group.holds.first() {
        return (Progress::Waiting, format!("{} is held: {}", group.name(), hold.message));
    }
    if !moves::is_on_a_draining_host(member, world) {
        return (Progress::Unnoticed, "the drain has not begun".to_owned());
    }
    let Some(mut notice) = world.drain_notice(&group.deployment) else {
        let why = format!(
            "the provider of cluster {} is not acting on it yet. For that, cluster-autoscaler must be running, and the \
             chart's drain.enabled must let it read the ConfigMap {}/{HOSTS_CONFIG_MAP}",
            world.policy.cluster, world.policy.shared_namespace
        );
        return (Progress::Unnoticed, why);
    };
    if let Some(why) = notice.stays.remove(member.name()) {
        return (Progress::Staying, why);
    }
    let with_its_replacement = |other| Some((NodeGroup::name(other), other.newcomers.for_old(member.uid())?));
    let replacement = snapshot.groups.iter().find_map(with_its_replacement);
    match (replacement, notice.waiting) {
        (Some((destination, awaited)), _) if !awaited.newcomer.is_ready() => (
            Progress::Moving,
            format!("its replacement is on its way in {destination}"),
        ),
        (_, Some(why)) => (Progress::Waiting, why),
        (Some(_), None) => (Progress::Moving, "its replacement is ready".to_owned()),
        (None, None) => (Progress::Moving, "it is in line".to_owned()),
    }
}

fn others(world: &World, host: &HostName, residents: &[Resident<'_>]) -> BTreeSet<String> {
    let control_planes = residents.iter().filter(|resident| resident.machine.control_plane);
    let mut others = BTreeSet::from_iter(
        control_planes.map(|resident| format!("control plane {}: only workers are moved", resident.machine.meta.key)),
    );

    let reading = &world.pve.host(host).usage;
    if reading.get().is_none() || reading.error.is_some() {
        let why = reading.why_not();
        others.insert(format!("whatever else runs there, as {host} cannot be read: {why}"));
    } else if !world.pve.saw_every_guest(reading) {
        others.insert("any guest that the token may not see".to_owned());
    }
    others
}
