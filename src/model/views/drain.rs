//! What is still on a host, in every cluster that we see, and whether it is going.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use super::dependence;
use crate::model::{
    base::{
        ids::HostName,
        units::{count, counted},
    },
    groups::{group::NodeGroup, member::Member, verdict::Outlook},
    observed::{host_states::HOSTS_CONFIG_MAP, objects::Machine, pve::Quorum, world::World},
    plan::{evacuation::NOT_IN_A_GROUP, moves, replacement::Candidate, what_if},
    resolve::{
        guests::row_of,
        residents::{Resident, clusters_here, residents},
    },
    snapshot::Snapshot,
};

/// Ample for pods to end and volumes to detach. After it, a deletion no longer counts as progress.
const LONGEST_DELETION: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq)]
pub struct Occupancy {
    pub workers: Vec<Worker>,
    /// VMs that were asked for before the host was closed, and may yet arrive.
    pub coming: u32,
    /// In words, all else that a reboot would hit. So too whatever keeps us from knowing that.
    pub others: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Worker {
    /// As `namespace/name`.
    pub machine: String,
    pub progress: Progress,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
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
                machine: machine.meta.key.to_string(),
                progress,
                detail,
            });
        }
        let unfinished = count(here.iter().filter(|resident| !resident.proxmox_machine.provisioned));
        Self {
            workers,
            coming: snapshot.ledger.host(host).coming.saturating_sub(unfinished),
            others: others(world, host, &here),
        }
    }

    pub fn has(&self, progress: Progress) -> bool {
        self.workers.iter().any(|worker| worker.progress == progress)
    }

    /// Whether waiting may leave fewer workers on the host.
    pub fn may_change(&self) -> bool {
        self.has(Progress::Moving) || self.has(Progress::Waiting) || self.coming > 0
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
        workers.chain(coming).chain(self.others.iter().cloned()).collect()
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
    let Some(mut notice) = world.drain_notice(&group.deployment) else {
        let why = format!(
            "the provider of cluster {} is not acting on it yet. For that, cluster-autoscaler must be running, and the \
             chart's drain.enabled must let it read the ConfigMap {}/{HOSTS_CONFIG_MAP}",
            world.policy.cluster, world.policy.shared_namespace
        );
        return (Progress::Waiting, why);
    };
    if let Some(why) = notice.stays.remove(member.name()) {
        return (Progress::Staying, why);
    }
    let is_getting_its_replacement = |other: &&NodeGroup| {
        let awaited = other.newcomers.for_old(member.uid());
        awaited.is_some_and(|awaited| !awaited.newcomer.is_ready())
    };
    match snapshot.groups.iter().find(is_getting_its_replacement) {
        Some(destination) => (
            Progress::Moving,
            format!("its replacement is on its way in {}", destination.name()),
        ),
        None => match notice.waiting {
            Some(why) => (Progress::Waiting, why),
            None => (Progress::Moving, "it is in line".to_owned()),
        },
    }
}

/// A stopped guest loses nothing by a reboot.
fn others(world: &World, host: &HostName, residents: &[Resident<'_>]) -> Vec<String> {
    let control_planes = residents.iter().filter(|resident| resident.machine.control_plane);
    let mut others = Vec::from_iter(
        control_planes.map(|resident| format!("control plane {}: only workers are moved", resident.machine.meta.key)),
    );

    let reading = &world.pve.host(host).usage;
    let Some(usage) = reading.get().filter(|_| reading.error.is_none()) else {
        others.push(format!(
            "whatever else runs there, as {host} cannot be read: {}",
            reading.why_not()
        ));
        return others;
    };
    if !world.pve.saw_every_guest(reading) {
        others.push("any guest that the token may not see".to_owned());
    }
    let machines = residents.iter().map(|resident| resident.proxmox_machine);
    let named = BTreeSet::from_iter(
        machines
            .filter(|vm| row_of(vm, &world.pve).is_some())
            .filter_map(|vm| vm.vmid),
    );
    for (vmid, guest) in usage
        .guests
        .iter()
        .filter(|(vmid, guest)| guest.running && !named.contains(vmid))
    {
        others.push(format!(
            "guest {vmid} ({}): it is running, and is no Machine that we see",
            guest.name
        ));
    }
    others
}

/// What cannot grow, in any cluster, while the host is down.
pub fn dependents(world: &World, host: &HostName) -> Vec<String> {
    let snapshots = clusters_here(world).map(|cluster| Snapshot::build(what_if::as_cluster(world, cluster)));
    let all = snapshots.flat_map(|snapshot| dependence::of_all(&snapshot));
    let on_it = all.filter(|dependence| dependence.template.host == *host);
    on_it.map(|dependence| dependence.to_string()).collect()
}

/// PVE does not tell us of a QDevice, nor of hosts with several votes.
pub fn quorum_warning(world: &World, host: &HostName) -> Option<String> {
    let hosts = &world.pve.resources.get()?.hosts;
    let is_a_cluster = hosts.len() > 1 && world.pve.quorum.get() != Some(&Quorum::Standalone);
    let left = hosts
        .iter()
        .filter(|(name, member)| *name != host && !member.offline)
        .count();
    (is_a_cluster && left * 2 <= hosts.len()).then(|| {
        format!(
            "without {host}, {left} of {} hosts are up, which is no quorum unless there is a QDevice. PVE can then \
             make and start no VM",
            hosts.len()
        )
    })
}
