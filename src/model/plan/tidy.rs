//! What is left to do after removals: finishing those that were absorbed, and clearing their traces.

use std::{sync::Arc, time::Duration};

use crate::model::{
    annotations::Record,
    group::Group,
    holds::HoldReason,
    instances::count,
    member::Member,
    objects::{Machine, MachineSet},
    snapshot::Snapshot,
    units::age,
};

/// By then no write that relied on a mark can still land, whichever replica of the provider sent it.
const MARK_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub struct Tidy {
    pub unmark: Vec<Arc<Machine>>,
    /// Recorded Machines that survived, because something else absorbed their decrement.
    pub delete: Vec<Arc<Machine>>,
    /// The record without its spent entries, if it has any.
    pub record: Option<Record>,
}

impl Tidy {
    pub fn is_empty(&self) -> bool {
        self.unmark.is_empty() && self.delete.is_empty() && self.record.is_none()
    }
}

pub fn plan(snapshot: &Snapshot, group: &Group) -> Tidy {
    if group.holds.iter().any(|hold| hold.reason.stops_growth() || hold.reason == HoldReason::DryRun) {
        return Tidy::default();
    }
    let machines =
        |keep: &dyn Fn(&Member) -> bool| group.members.iter().filter(|m| keep(m)).map(|m| m.machine.clone()).collect();
    // Taking the mark off a recorded Machine is how an operator keeps it.
    let condemned = |member: &Member| member.recorded && member.machine.mark.is_some() && !member.machine.meta.deleting;
    let absorbed =
        has_nothing_left_to_remove(group) && group.holds.iter().all(|hold| hold.reason != HoldReason::HostOffline);

    let pending = |entry: &&String| {
        let member = group.members.iter().find(|member| member.machine.meta.uid == **entry);
        let renumbers = Record::is_placeholder(entry) && !group.roster.placeholders.is_empty();
        renumbers || member.is_some_and(|member| member.machine.meta.deleting || condemned(member))
    };
    let record = Record(group.record.0.iter().filter(pending).cloned().collect());
    Tidy {
        unmark: machines(&|member| member.unrecorded_mark().is_some_and(|at| age(snapshot.at, at) > MARK_LIFETIME)),
        delete: machines(&|member| {
            absorbed && condemned(member) && member.deletion_hazard(&snapshot.pve, snapshot.at).is_none()
        }),
        record: (record != group.record).then_some(record),
    }
}

/// CAPI has seen the lower `replicas` and will delete no more. Until then, deleting a Machine ourselves could
/// free the decrement for another.
fn has_nothing_left_to_remove(group: &Group) -> bool {
    let Group { deployment, sets, members, holds, .. } = group;
    let rolling_out = holds.iter().any(|hold| hold.reason == HoldReason::Rollout);
    let adds_up = sets.iter().map(|set| u64::from(set.replicas)).sum::<u64>() == u64::from(deployment.replicas);
    let is_content = |set: &Arc<MachineSet>| {
        let machines = members.iter().map(|member| &member.machine.meta);
        set.observed
            && count(machines.filter(|m| !m.deleting && m.owner.as_ref() == Some(&set.meta.uid))) <= set.replicas
    };
    deployment.observed && (adds_up || rolling_out) && sets.iter().all(is_content)
}
