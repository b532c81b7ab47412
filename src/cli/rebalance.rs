//! The `rebalance` command. It names the Machines on the pool's source, and the provider replaces them.

use std::{collections::BTreeSet, process::ExitCode};

use anyhow::{Context, anyhow};

use super::{
    args::ProgressArgs,
    output::{exit_code, say},
    progress::{self, Ending, Standing},
};
use crate::{
    app::{Session, Settings},
    model::{
        groups::group::NodeGroup,
        observed::{
            inventory::Change,
            moves::{REBALANCE, Rebalance},
        },
        plan::{
            rebalance::{self, PlannedMove, Rebalancing},
            replacement::WaitReason,
        },
        resolve::pools::Pool,
        snapshot::Snapshot,
        views::pool::Moves,
    },
    ports::Observer,
};

pub async fn run(settings: Settings, name: &str, progress: ProgressArgs) -> anyhow::Result<ExitCode> {
    let mut session = Session::start(settings).await?;
    let snapshot = session.synced().await?;
    let members = snapshot
        .groups_of(known_pool(&snapshot, name)?)
        .flat_map(NodeGroup::staying);
    let snapshot = session.examine(&snapshot, members).await;
    let pool = known_pool(&snapshot, name)?;
    let goal = if pool.has_ended() {
        "has had its workers moved back to its source"
    } else {
        "is rebalanced"
    };
    let plan = rebalance::plan(&snapshot, pool).map_err(|why| anyhow!(why))?;
    describe(&plan).iter().try_for_each(|line| say(line))?;
    let Some(source) = pool.origin().filter(|_| !progress.dry_run && !plan.moves.is_empty()) else {
        return Ok(ExitCode::SUCCESS);
    };

    let request = Rebalance {
        since: snapshot.world.management_now(),
        moves: plan
            .moves
            .iter()
            .map(|planned| (planned.machine.clone(), planned.to.clone()))
            .collect(),
    };
    let written = session.api.request_rebalance(source, &request).await;
    let written = written.with_context(|| format!("cannot annotate MachineDeployment {name}"))?;
    session.cache.observe(Change::Put(written));
    session.cache.publish();
    if progress.no_wait {
        return Ok(ExitCode::SUCCESS);
    }

    let look = |snapshot: &Snapshot| standing(snapshot, name, &plan);
    let ending = progress::follow(&mut session, progress.timeout, look).await?;
    let left = Vec::from_iter(still_there(&session.cache.snapshot(), &plan).map(|planned| planned.name.clone()));
    say(&match ending {
        _ if left.is_empty() => format!("Pool {name} {goal}."),
        Ending::Over => format!("The rebalancing is over, and these were not moved: {}", left.join(", ")),
        _ => format!("The rebalancing goes on. Removing the annotation {REBALANCE} from {name} ends it."),
    })?;
    Ok(exit_code(left.is_empty()))
}

fn known_pool<'a>(snapshot: &'a Snapshot, name: &str) -> anyhow::Result<&'a Pool> {
    snapshot.pool(name).with_context(|| {
        let known = Vec::from_iter(snapshot.pools.iter().map(|pool| pool.name.as_str()));
        match known[..] {
            [] => format!("there is no pool {name}, nor any other; docs/pools.md says how to make one"),
            _ => format!("there is no pool {name}; the pools are: {}", known.join(", ")),
        }
    })
}

fn describe(plan: &Rebalancing) -> Vec<String> {
    let moved = plan
        .moves
        .iter()
        .map(|PlannedMove { name, from, to, .. }| format!("{name} goes from {from} to {to}."));
    let kept = plan.kept.iter().map(|(name, why)| format!("{name} stays: {why}."));
    let sizes = Vec::from_iter(plan.sizes.iter().map(|(host, size)| format!("{size} on {host}"))).join(", ");
    let outcome = if plan.moves.is_empty() {
        format!("No move that can be made would even out {sizes}.")
    } else {
        format!("That leaves {sizes}.")
    };
    moved.chain(kept).chain([outcome]).collect()
}

fn still_there<'a>(snapshot: &Snapshot, plan: &'a Rebalancing) -> impl Iterator<Item = &'a PlannedMove> {
    plan.moves
        .iter()
        .filter(|planned| snapshot.member(&planned.machine).is_some())
}

fn standing(snapshot: &Snapshot, name: &str, plan: &Rebalancing) -> Standing {
    let left = still_there(snapshot, plan).count();
    let pool = snapshot.pool(name);
    let is_requested = pool
        .and_then(Pool::origin)
        .is_some_and(|source| snapshot.world.rebalance(source).is_some());
    let is_being_removed = |planned: &PlannedMove| {
        snapshot
            .member(&planned.machine)
            .is_some_and(|(_, member)| member.is_being_removed())
    };
    let moves = pool.and_then(|pool| Moves::new(pool, snapshot));
    Standing {
        left,
        is_moving: moves
            .as_ref()
            .and_then(|moves| moves.waiting_for)
            .is_some_and(WaitReason::is_routine),
        is_over: left == 0 || !(is_requested || plan.moves.iter().any(is_being_removed)),
        details: BTreeSet::from_iter(moves.map(|moves| moves.detail)),
    }
}
