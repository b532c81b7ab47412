//! All the work that is due, and that nobody has called for.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use foldhash::HashSet;

use super::{
    decision::Action,
    identifying,
    keeping::{self, Keeping},
    moves,
    notices::{self, Edit},
    pool::{self, Upkeep},
    remembering,
    replacement::{Candidate, Next, Step, WaitReason, Waiting},
    skew, tidy,
};
use crate::model::{
    base::{
        ids::{ClaimId, GroupId},
        units::age,
    },
    groups::{group::NodeGroup, verdict::Evidence},
    observed::{
        last_node::LastNode,
        moves::SurveyTarget,
        node::Node,
        notes::{Duty, Outdated},
        objects::MachineDeployment,
    },
    resolve::pools::Pool,
    snapshot::Snapshot,
};

/// Each takes six requests at once.
const GROUPS_TIDIED_TOGETHER: usize = 16;
/// For a Node whose pods stand in the way. Any other is looked at once, and again just before each step.
const SURVEY_INTERVAL: Duration = Duration::from_secs(30);
const SURVEY_RETRY: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub enum Chore {
    Keep(Keeping),
    /// Give the Node this providerID.
    Identify(Arc<Node>, String),
    Remember(Arc<MachineDeployment>, Box<LastNode>),
    Tidy(Vec<GroupId>),
    WithdrawClaims(Vec<ClaimId>),
    Survey(Vec<SurveyTarget>),
    Forget(Outdated),
    Annotate(Arc<MachineDeployment>, Edit),
    Upkeep(Arc<Pool>, Upkeep),
    Step(DueStep),
    /// What a pool's upgrade now waits for, if that is worth telling.
    TellOfWait(String, Option<Waiting>),
}

#[derive(Clone, Debug)]
pub struct DueStep {
    /// `None` for the groups that are in no pool.
    pub pool: Option<String>,
    pub step: Box<Step>,
    /// The pool or the group whose decision it is.
    pub told_of: String,
    pub action: Action,
}

/// Each duty's chores, in the order in which to do them. A duty with none is left out.
pub fn chores(snapshot: &Snapshot) -> BTreeMap<Duty, Vec<Chore>> {
    let world = &snapshot.world;
    let mut due = BTreeMap::<Duty, Vec<Chore>>::new();
    let mut add = |duty, chore| due.entry(duty).or_default().push(chore);

    for keeping in keeping::plan(snapshot) {
        match keeping {
            Keeping::Annotate(..) => add(Duty::KeepingNodes, Chore::Keep(keeping)),
            Keeping::Touch(..) => add(Duty::TouchingMachines, Chore::Keep(keeping)),
        }
    }
    for (node, id) in identifying::plan(snapshot) {
        add(Duty::IdentifyingNodes, Chore::Identify(node, id));
    }
    for (keeper, record) in remembering::plan(snapshot) {
        add(Duty::Remembering, Chore::Remember(keeper, Box::new(record)));
    }
    let is_untidy = |group: &&NodeGroup| !tidy::plan(world, group, Evidence::LastKnown).is_empty();
    let untidy = Vec::from_iter(snapshot.groups.iter().filter(is_untidy).map(|group| group.id.clone()));
    for groups in untidy.chunks(GROUPS_TIDIED_TOGETHER) {
        add(Duty::Tidying, Chore::Tidy(groups.to_vec()));
    }
    let spent = Vec::from_iter(world.own_spent_claims().cloned());
    if !spent.is_empty() {
        add(Duty::WithdrawingClaims, Chore::WithdrawClaims(spent));
    }

    let mut candidates = pool::candidates(snapshot);
    // Until its pods have been looked at, a Machine's first step could lead to the wrong host.
    let is_unsurveyed = |candidate: &Candidate<'_>| {
        candidate.member.node.is_some() && !world.notes.surveys.contains_key(candidate.uid())
    };
    let unsurveyed = candidates.iter().filter(|candidate| is_unsurveyed(candidate));
    let unsurveyed_pools = HashSet::from_iter(unsurveyed.map(|candidate| candidate.group.living_pool()));
    candidates.extend(snapshot.pools.iter().flat_map(|pool| skew::prospects(snapshot, pool)));
    surveying(snapshot, &candidates).for_each(|chore| add(Duty::Surveying, chore));
    let may_replace_in = |pool: Option<&str>| !unsurveyed_pools.contains(&pool);
    for (group, edit) in notices::plan(snapshot) {
        if may_replace_in(group.living_pool()) {
            add(Duty::DrainNotices, Chore::Annotate(group.deployment.clone(), edit));
        }
    }
    if may_replace_in(None)
        && let Some(chore) = replacing(snapshot, None)
    {
        add(Duty::Replacing(None), chore);
    }

    for pool in &snapshot.pools {
        let duty = Duty::HostGroups(pool.name.clone());
        let upkeep = pool::upkeep(snapshot, pool);
        // A replacement would otherwise choose among too few hosts, or report that one lacks its group.
        let is_new = |upkeep: &Upkeep| matches!(upkeep, Upkeep::Write(draft) if draft.existing(world).is_none());
        let awaits_a_group = upkeep.iter().any(is_new) && !world.notes.failures.contains_key(&duty);
        if !upkeep.is_empty() {
            let pool = Arc::new(pool.clone());
            upkeep
                .into_iter()
                .for_each(|upkeep| add(duty.clone(), Chore::Upkeep(pool.clone(), upkeep)));
        }
        let may_take_a_step = may_replace_in(Some(&pool.name)) && !awaits_a_group && !pool.has_ended();
        if may_take_a_step && let Some(chore) = replacing(snapshot, Some(pool)) {
            add(Duty::Replacing(Some(pool.name.clone())), chore);
        }
    }
    due
}

fn surveying(snapshot: &Snapshot, candidates: &[Candidate<'_>]) -> impl Iterator<Item = Chore> + use<> {
    let world = &snapshot.world;
    let notes = &world.notes;
    let is_due = |candidate: &&Candidate<'_>| {
        let has_a_pod_that_stays = candidate
            .moving
            .as_ref()
            .is_some_and(|moving| moving.obstacle.is_some());
        let is_hindered = !candidate.member.ties.is_empty() || has_a_pod_that_stays;
        notes.surveys.get(candidate.uid()).is_none_or(|last| match last.result {
            Ok(_) => is_hindered && age(world.now, last.at) >= SURVEY_INTERVAL,
            Err(_) => age(world.now, last.at) >= SURVEY_RETRY,
        })
    };
    let due = candidates.iter().filter(is_due);
    let due = Vec::from_iter(due.filter_map(|candidate| moves::survey_target(candidate.member)));

    // A step also surveys a newcomer that it removes, and needs that survey until it is over.
    let wanted = HashSet::from_iter(candidates.iter().map(Candidate::uid));
    let surveys = notes.surveys.iter();
    let unwanted =
        surveys.filter(|(machine, last)| !wanted.contains(machine) && age(world.now, last.at) >= SURVEY_INTERVAL);
    let outdated = Outdated {
        pools: notes
            .pools
            .keys()
            .filter(|name| snapshot.pool(name).is_none())
            .cloned()
            .collect(),
        surveys: unwanted.map(|(machine, _)| machine.clone()).collect(),
    };
    let survey = (!due.is_empty()).then_some(Chore::Survey(due));
    survey
        .into_iter()
        .chain((outdated != Outdated::default()).then_some(Chore::Forget(outdated)))
}

/// The next step, or else a change in what the upgrade waits for.
fn replacing(snapshot: &Snapshot, pool: Option<&Pool>) -> Option<Chore> {
    let name = pool.map(|pool| pool.name.clone());
    let is_upgrade = pool.is_some_and(|pool| pool::is_upgrading(snapshot, pool));
    let is_new = |group: &NodeGroup| group.is_new(&snapshot.world);
    let has_a_new_group = pool.is_some_and(|pool| snapshot.groups_of(pool).any(is_new));
    let waiting = match pool::next_in(snapshot, name.as_deref()) {
        Next::Step(step) => {
            let group = snapshot.group(&step.group).map(NodeGroup::name);
            let due = DueStep {
                told_of: name.as_deref().or(group).unwrap_or_default().to_owned(),
                action: if is_upgrade { Action::Replace } else { Action::Move },
                pool: name,
                step,
            };
            return Some(Chore::Step(due));
        }
        // Every upgrade waits for Cluster API to give its new groups their MachineSets.
        Next::Wait(waiting) if waiting.reason == WaitReason::ClusterApi && has_a_new_group => None,
        // What a drain waits for is told with its notice.
        Next::Wait(waiting) if is_upgrade && !waiting.reason.is_routine() => Some(waiting),
        Next::Wait(_) | Next::Done => None,
    };
    let is_news = |name: &String| {
        let told = snapshot.world.notes.pools.get(name).and_then(|notes| notes.told_wait);
        told != waiting.as_ref().map(|waiting| waiting.reason.into_str())
    };
    name.filter(is_news).map(|name| Chore::TellOfWait(name, waiting))
}

/// To follow "cannot". Two chores with the same words are the same work.
impl fmt::Display for Chore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Keep(Keeping::Annotate(node, _)) => write!(f, "annotate Node {}", node.meta.name()),
            Self::Keep(Keeping::Touch(machine, _)) => write!(f, "annotate Machine {}", machine.meta.name()),
            Self::Identify(node, _) => write!(f, "set the providerID of Node {}", node.meta.name()),
            Self::Remember(keeper, _) => write!(f, "note on {} what its Nodes have", keeper.meta.name()),
            Self::Tidy(groups) => write!(
                f,
                "tidy up {}",
                Vec::from_iter(groups.iter().map(|id| &**id)).join(", ")
            ),
            Self::WithdrawClaims(claims) => write!(f, "withdraw {} spent claims", claims.len()),
            Self::Survey(nodes) => write!(f, "list the pods of {} Nodes", nodes.len()),
            Self::Forget(_) => write!(f, "forget old notes"),
            Self::Annotate(group, _) => write!(f, "annotate {}", group.meta.name()),
            Self::Upkeep(_, upkeep) => upkeep.fmt(f),
            Self::Step(due) => write!(f, "write to {} that we {}", due.step.group, due.step.summary),
            Self::TellOfWait(pool, _) => write!(f, "say what pool {pool} waits for"),
        }
    }
}
