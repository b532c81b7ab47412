//! Keeps the two annotations about moves: each draining group's notice, and a pool's request to be rebalanced.

use std::{collections::BTreeMap, time::Duration};

use super::{
    moves, pool,
    replacement::{Candidate, Next},
    skew,
};
use crate::model::{
    groups::{group::NodeGroup, holds::HoldReason},
    observed::moves::{DRAINING, DrainNotice, NOTICE_RENEWAL, REBALANCE, Rebalance},
    snapshot::Snapshot,
};

/// An annotation is no place for a long list. The rest show once these have been dealt with.
const MOST_NAMED: usize = 100;

/// A request can reach us before the end of the cordon that came just ahead of it, as each has its own watch.
const WATCH_LAG: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub enum Edit {
    /// Ask for a move that `pool-max-skew` calls for.
    Request(Rebalance),
    /// With whether it says something that the last one did not.
    Notify {
        notice: DrainNotice,
        is_news: bool,
    },
    Remove(&'static str),
}

pub fn plan(snapshot: &Snapshot) -> Vec<(&NodeGroup, Edit)> {
    let is_draining = snapshot.world.is_any_host_draining();
    // By pool, and once for all other groups.
    let mut waits = BTreeMap::new();
    let mut edits = Vec::new();
    for group in snapshot.groups.iter().filter(|group| may_be_annotated(group)) {
        let candidates = if is_draining {
            moves::draining(snapshot, group)
        } else {
            Vec::new()
        };
        let edit = if candidates.is_empty() {
            group
                .deployment
                .annotations
                .contains_key(DRAINING)
                .then_some(Edit::Remove(DRAINING))
        } else {
            let pool = group.living_pool();
            let waiting = waits.entry(pool).or_insert_with(|| waiting(snapshot, pool));
            notify(snapshot, group, &candidates, waiting.clone())
        };
        let edit = edit.or_else(|| is_rebalancing_over(snapshot, group).then_some(Edit::Remove(REBALANCE)));
        let edit = edit.or_else(|| skew::next_move(snapshot, snapshot.pool(group.name())?).map(Edit::Request));
        edits.extend(edit.map(|edit| (group, edit)));
    }
    edits
}

/// Under most holds the notice is still written, since it is how the operator learns of them.
fn may_be_annotated(group: &NodeGroup) -> bool {
    let forbidding = [HoldReason::DryRun, HoldReason::Paused, HoldReason::ApiUnreachable];
    !forbidding.into_iter().any(|reason| group.is_held_for(reason))
}

fn waiting(snapshot: &Snapshot, pool: Option<&str>) -> Option<String> {
    match pool::next_in(snapshot, pool) {
        Next::Wait(waiting) if !waiting.reason.is_routine() => Some(waiting.detail),
        _ => None,
    }
}

fn notify(
    snapshot: &Snapshot,
    group: &NodeGroup,
    candidates: &[Candidate<'_>],
    waiting: Option<String>,
) -> Option<Edit> {
    let world = &snapshot.world;
    let stays =
        |candidate: &Candidate<'_>| Some((candidate.member.name().to_owned(), candidate.why_it_stays()?.to_owned()));
    let notice = DrainNotice {
        at: world.management_now(),
        stays: candidates.iter().filter_map(stays).take(MOST_NAMED).collect(),
        waiting,
    };
    let last = world.drain_notice(&group.deployment);
    let is_old = last
        .as_ref()
        .is_none_or(|last| world.api_clocks.management.age(world.now, last.at) >= NOTICE_RENEWAL);
    let last = last.unwrap_or_default();
    // A limit's arithmetic changes with every reading, which is no news.
    let is_news = notice.stays != last.stays || notice.waiting.is_some() != last.waiting.is_some();
    (is_old || is_news).then_some(Edit::Notify { notice, is_news })
}

/// Every Machine that it names has gone or has to stay. So it is too for a request that is too old, or cannot be read.
fn is_rebalancing_over(snapshot: &Snapshot, group: &NodeGroup) -> bool {
    if !group.deployment.annotations.contains_key(REBALANCE) {
        return false;
    }
    let world = &snapshot.world;
    let Some((pool, request)) = snapshot.pool(group.name()).zip(world.rebalance(&group.deployment)) else {
        return true;
    };
    let is_new = world.api_clocks.management.age(world.now, request.since) < WATCH_LAG;
    if is_new && !request.is_for_skew && request.moves.values().any(|host| world.is_closed(host)) {
        return false;
    }
    let is_to_go = |candidate: &Candidate<'_>| {
        candidate.why_it_stays().is_none()
            && (!request.is_for_skew || skew::is_still_wanted(snapshot, pool, candidate, is_new))
    };
    !moves::rebalancing(snapshot, pool).iter().any(is_to_go)
}
