//! Whether a host may be rebooted now.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{
    dependence,
    drain::{Occupancy, Progress},
    quorum::{self, LostQuorum},
};
use crate::model::{
    base::ids::HostName, observed::world::World, plan::what_if, resolve::residents::clusters_answered_for,
    snapshot::Snapshot,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reboot {
    pub occupancy: Occupancy,
    /// PVE's tasks there, such as a backup.
    pub tasks: BTreeSet<String>,
    pub quorums: Vec<LostQuorum>,
    /// What cannot grow while the host is down.
    pub dependents: BTreeSet<String>,
    /// What could not be read, and might have spoken against it.
    pub doubts: BTreeSet<String>,
}

impl Reboot {
    /// The host's guests and tasks, and the votes, must just have been read.
    pub fn of(snapshot: &Snapshot, host: &HostName) -> Self {
        let world = &snapshot.world;
        let tasks = world.pve.host(host).tasks.get().into_iter().flatten();
        let tasks = tasks.filter(|task| !task.is_a_console()).map(|task| {
            let subject = task.subject.as_ref().map(|subject| format!(" of {subject}"));
            format!("task {}{}: it is running", task.kind, subject.unwrap_or_default())
        });
        Self {
            occupancy: Occupancy::of(snapshot, host),
            tasks: tasks.collect(),
            quorums: quorum::lost_with(world, host),
            dependents: dependents(world, host).into_iter().collect(),
            doubts: doubts(world, host),
        }
    }

    /// With another cluster's answer. Of two findings about one quorum, the graver stands.
    pub fn merge(mut self, other: Self) -> Self {
        self.occupancy = self.occupancy.merge(other.occupancy);
        self.tasks.extend(other.tasks);
        self.dependents.extend(other.dependents);
        self.doubts.extend(other.doubts);
        self.quorums.extend(other.quorums);
        self.quorums
            .sort_by_key(|quorum| (quorum.of.clone(), !quorum.is_avoidable));
        self.quorums.dedup_by(|a, b| a.of == b.of);
        self
    }

    /// A line for each thing on the host that a reboot would hit.
    pub fn what_stays(&self) -> Vec<String> {
        [self.occupancy.what_stays(), Vec::from_iter(self.tasks.clone())].concat()
    }

    pub fn warnings(&self) -> Vec<String> {
        let quorums = self.quorums.iter().map(|quorum| &quorum.message);
        self.dependents
            .iter()
            .chain(quorums)
            .chain(&self.doubts)
            .cloned()
            .collect()
    }

    pub fn is_safe(&self) -> bool {
        self.what_stays().is_empty() && self.warnings().is_empty()
    }

    /// A quorum that a healthy cluster would keep. One that cannot be counted may be such a one.
    pub fn would_cost_a_quorum_needlessly(&self) -> bool {
        self.quorums.iter().any(|quorum| quorum.is_avoidable) || !self.doubts.is_empty()
    }

    /// Whether a script may go on. Other people's guests do not stop it, since PVE shuts those down or migrates them.
    pub fn may_go_on(&self, accepts_downtime: bool) -> bool {
        if accepts_downtime {
            let mut workers = self.occupancy.workers.iter();
            return self.occupancy.coming == 0 && workers.all(|worker| worker.progress == Progress::Staying);
        }
        self.occupancy.is_drained() && self.tasks.is_empty() && !self.would_cost_a_quorum_needlessly()
    }
}

/// What cannot grow while the host is down.
pub fn dependents(world: &World, host: &HostName) -> Vec<String> {
    let snapshots = clusters_answered_for(world).map(|cluster| Snapshot::build(what_if::as_cluster(world, cluster)));
    let all = snapshots.flat_map(|snapshot| dependence::of_all(&snapshot));
    let on_it = all.filter(|dependence| dependence.template.host == *host);
    on_it.map(|dependence| dependence.to_string()).collect()
}

fn doubts(world: &World, host: &HostName) -> BTreeSet<String> {
    let pve = &world.pve;
    // A host that is down runs no task.
    let of_tasks = pve.host(host).tasks.error.as_ref().filter(|_| !pve.is_offline(host));
    let readings = [
        ("which hosts are up", pve.resources.error.as_ref()),
        ("who has a vote in PVE's quorum", pve.votes.error.as_ref()),
        ("which tasks run there", of_tasks),
    ];
    let of_pve = readings
        .into_iter()
        .filter_map(|(what, error)| Some(format!("it is unknown {what}: {}", error?)));
    let outage = world.inventory.required_outage();
    let of_kubernetes = outage.map(|(_, outage)| format!("what is known of the Machines may be old: {outage}"));
    of_pve.chain(of_kubernetes).collect()
}
