//! Replacing Machines: add one in the right group, wait until its Node is ready, then remove the old one.
//!
//! It knows nothing of why. Whoever asks describes a [`Campaign`], and gets the next write, or what it waits for.
//! Each write leaves the group's record such that planning again, from any replica, goes on from there.

mod beginning;
mod candidate;
mod finishing;

use std::mem::discriminant;

use serde::{Deserialize, Serialize};

pub use self::{
    beginning::{begin, hindrance, no_room, place_with_room},
    candidate::{Candidate, Move},
};
use super::{
    refusal::Refusal,
    removal::{self, Removal, RemovalRequest},
};
use crate::model::{
    base::ids::{GroupId, Uid},
    groups::{
        group::NodeGroup,
        member::Member,
        verdict::{Evidence, KeepReason, Objection, Occasion},
    },
    observed::{
        removals::RemovalEntry,
        replacements::{Replacement, Replacements, Stage},
        world::World,
    },
    snapshot::Snapshot,
};

/// What the operator has asked for.
pub struct Campaign<'a> {
    /// Every group whose Machines or replacements count.
    pub groups: Vec<&'a NodeGroup>,
    /// Those of them that may be given new Machines.
    pub destinations: Vec<&'a NodeGroup>,
    pub candidates: Vec<Candidate<'a>>,
    /// For all the groups at once.
    pub max_surge: u32,
    pub max_unavailable: u32,
    /// Why no further replacement may begin. Those under way go on.
    pub pause: Option<Waiting>,
}

/// One conditional write to one group.
#[derive(Clone, Debug)]
pub struct Step {
    pub group: GroupId,
    pub effect: Effect,
    /// The group's record afterwards, to be written in the same patch.
    pub record: Replacements,
    /// Another group whose state this rests on.
    pub relies_on: Option<GroupId>,
    /// What it removes, or finds a replacement for.
    pub subject: Option<Subject>,
    pub summary: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Subject {
    pub group: GroupId,
    pub entry: RemovalEntry,
    pub occasion: Occasion,
}

impl Subject {
    fn request(&self) -> RemovalRequest {
        RemovalRequest::Replaced(self.entry.clone(), self.occasion.clone())
    }

    /// The Machines to look at afresh before the step is taken.
    pub fn machines<'a>(&self, snapshot: &'a Snapshot) -> Vec<&'a Member> {
        let group = snapshot.group(&self.group);
        group
            .map(|group| self.request().may_cost(&snapshot.world, group))
            .unwrap_or_default()
    }

    /// The verdict once more, on readings from about now.
    pub fn confirm(&self, snapshot: &Snapshot) -> Result<(), Refusal> {
        let world = &snapshot.world;
        match (&self.entry, snapshot.group(&self.group)) {
            (RemovalEntry::EmptyReplica(_), Some(group)) => {
                removal::no_machine_can_be_taken_instead(world, group, Evidence::Fresh)
            }
            (RemovalEntry::Machine(_), Some(group)) => self.machines(snapshot).into_iter().try_for_each(|member| {
                let objection = group.objection(world, member, &self.occasion, Evidence::Fresh);
                objection.map_or(Ok(()), |objection| Err(Refusal::of_kept(member, &objection)))
            }),
            (_, None) => Ok(()),
        }
    }
}

impl Step {
    fn new(group: &NodeGroup, effect: Effect, record: Replacements, summary: String) -> Self {
        Self {
            group: group.id.clone(),
            effect,
            record,
            relies_on: None,
            subject: None,
            summary,
        }
    }

    /// Whether what was read for one of them vouches for the other.
    pub fn rests_on_the_same_as(&self, other: &Self) -> bool {
        let is_same_effect = discriminant(&self.effect) == discriminant(&other.effect);
        self.group == other.group
            && self.relies_on == other.relies_on
            && self.subject == other.subject
            && is_same_effect
    }
}

#[derive(Clone, Debug)]
pub enum Effect {
    RecordOnly,
    AddOne,
    Remove(Removal),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Waiting {
    pub reason: WaitReason,
    pub detail: String,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display, strum::IntoStaticStr, strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum WaitReason {
    Room,
    Node,
    Drain,
    DisruptionBudget,
    ClusterApi,
    /// The time after a failure.
    Retry,
    /// A hold or a guard.
    Hold,
    /// A host's template or its group, or what ties a Machine to its host.
    Host,
    /// Something that keeps a Machine from being removed.
    Kept,
    /// They have paused it, or chosen `OnDelete`.
    Operator,
    /// The step is due, and its write keeps failing.
    Write,
}

impl WaitReason {
    /// Every replacement waits for these for a while.
    pub fn is_routine(self) -> bool {
        matches!(self, Self::Node | Self::Drain)
    }
}

impl Waiting {
    pub fn new(reason: WaitReason, detail: impl Into<String>) -> Self {
        Self {
            reason,
            detail: detail.into(),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Next {
    Step(Box<Step>),
    Wait(Waiting),
    Done,
}

/// A step that can be taken, or why it cannot.
type Attempt = Result<Step, Waiting>;

/// What is under way comes before anything new. One replacement that waits does not keep the others.
pub fn next(world: &World, campaign: &Campaign<'_>) -> Next {
    let under_way = campaign
        .groups
        .iter()
        .flat_map(|group| finishing::attempts(world, campaign, group));
    let mut first_wait = None;
    for attempt in under_way.chain(beginning::attempts(world, campaign)) {
        match attempt {
            Ok(mut step) => {
                step.record
                    .add_names(|uid| Some(campaign.machine(uid)?.name().to_owned()));
                return Next::Step(Box::new(step));
            }
            Err(waiting) => drop(first_wait.get_or_insert(waiting)),
        }
    }
    first_wait.map_or(Next::Done, Next::Wait)
}

/// The group's record once cluster-autoscaler has removed these Machines, if that changes it.
///
/// A newcomer that it takes ends that replacement, since the replica goes too.
pub fn record_after(group: &NodeGroup, removal: &Removal) -> Option<Replacements> {
    let is_removed = |member: &Member| removal.machines.iter().any(|machine| machine.meta.uid == *member.uid());
    let awaited = group.newcomers.awaited.iter();
    let ended = awaited.filter(|awaited| awaited.newcomer.member().is_some_and(is_removed));
    let before = &group.deployment.replacements;
    let record = ended.fold(before.clone(), |record, awaited| record.without(&awaited.entry.old));
    (record != *before).then_some(record)
}

impl<'a> Campaign<'a> {
    fn candidate(&self, uid: &Uid) -> Option<&Candidate<'a>> {
        self.candidates.iter().find(|candidate| candidate.uid() == uid)
    }

    fn machine(&self, uid: &Uid) -> Option<&'a Member> {
        let mut members = self.groups.iter().flat_map(|group| &group.members);
        members.find(|member| member.machine.meta.uid == *uid)
    }

    /// Whether a replacement waits for an old Machine that may not go, or for a new one whose host has died. It then
    /// holds up no other.
    fn is_stalled(&self, entry: &Replacement) -> bool {
        let is_kept = |old: &Member| old.objection.as_ref().is_some_and(Objection::is_known);
        let has_to_stay = |old: &Candidate<'_>| old.known_objection().is_some() || old.why_it_stays().is_some();
        let has_lost_its_host = |new: &Member| {
            let reason = new.objection.as_ref().map(|objection| objection.reason);
            matches!(reason, Some(KeepReason::HostOffline | KeepReason::HostGone))
        };
        let newcomer = self
            .groups
            .iter()
            .find_map(|group| group.newcomers.for_old(&entry.old)?.newcomer.member());
        self.machine(&entry.old).is_some_and(is_kept)
            || self.candidate(&entry.old).is_some_and(has_to_stay)
            || (entry.stage == Stage::Surge && newcomer.is_some_and(has_lost_its_host))
    }

    fn is_destination(&self, group: &NodeGroup) -> bool {
        self.destinations.iter().any(|destination| destination.id == group.id)
    }
}

fn held(group: &NodeGroup) -> Option<Waiting> {
    let hold = group.holds.first()?;
    Some(Waiting::new(
        WaitReason::Hold,
        format!("{} is held: {}", group.name(), hold.message),
    ))
}

/// A step that removes nothing.
fn write(group: &NodeGroup, effect: Effect, record: Replacements, summary: String) -> Attempt {
    match held(group).filter(|_| !group.may_be_written()) {
        Some(waiting) => Err(waiting),
        None => Ok(Step::new(group, effect, record, summary)),
    }
}

/// A step that goes through the guards of any other removal.
fn remove(
    world: &World,
    group: &NodeGroup,
    entry: RemovalEntry,
    occasion: Occasion,
    record: Replacements,
    why: &str,
) -> Attempt {
    // With a second Machine marked, Cluster API could take that one for the first decrement, and keep its replica.
    let is_yet_to_go = |member: &&Member| member.removal_pending && !member.is_deleting();
    if let Some(earlier) = group.members.iter().find(is_yet_to_go) {
        return Err(Waiting::new(
            WaitReason::Drain,
            format!("Cluster API has yet to delete Machine {}", earlier.name()),
        ));
    }
    let subject = Subject {
        group: group.id.clone(),
        entry,
        occasion,
    };
    let removal = removal::plan(world, group, &subject.request());
    if removal.removed.is_empty() {
        let detail = removal
            .refusal()
            .map_or("an earlier removal has yet to take effect".to_owned(), |refusal| {
                refusal.message
            });
        return Err(Waiting::new(WaitReason::Hold, detail));
    }
    Ok(Step {
        group: group.id.clone(),
        summary: format!("{}, as {why}", removal.summary(group)),
        effect: Effect::Remove(removal),
        record,
        relies_on: None,
        subject: Some(subject),
    })
}
