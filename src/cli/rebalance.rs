//! The `rebalance` command. It names the Machines on each pool's source, and the provider replaces them.

use std::process::ExitCode;

use anyhow::{Context, bail};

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

/// One pool's moves.
struct Work<'a> {
    pool: &'a Pool,
    moves: Vec<PlannedMove>,
}

/// With no name, of every pool that has not ended.
pub async fn run(settings: Settings, name: Option<&str>, progress: ProgressArgs) -> anyhow::Result<ExitCode> {
    let mut session = Session::start(settings).await?;
    let snapshot = session.synced().await?;
    let groups = chosen(&snapshot, name)?
        .into_iter()
        .flat_map(|pool| snapshot.groups_of(pool));
    let snapshot = session.examine(&snapshot, groups.flat_map(NodeGroup::staying)).await;

    // The pools share the hosts, so each is planned on what the others leave.
    let mut world = snapshot.world.clone();
    let mut work = Vec::new();
    let mut is_complete = true;
    for pool in chosen(&snapshot, name)? {
        match rebalance::plan(&Snapshot::build(world.clone()), pool) {
            Ok((plan, after)) => {
                if name.is_none() {
                    say(&format!("Pool {}:", pool.name))?;
                }
                describe(&plan).iter().try_for_each(|line| say(line))?;
                work.extend((!plan.moves.is_empty()).then_some(Work {
                    pool,
                    moves: plan.moves,
                }));
                world = after;
            }
            Err(why) if name.is_some() => bail!(why),
            Err(why) => {
                say(&format!("Pool {} is left as it is: {why}.", pool.name))?;
                is_complete = false;
            }
        }
    }
    if progress.dry_run || work.is_empty() {
        return Ok(exit_code(is_complete));
    }

    for work in &work {
        work.request(&session).await?;
    }
    if progress.no_wait {
        return Ok(exit_code(is_complete));
    }
    let ending = progress::follow(&mut session, progress.timeout, |snapshot| standing(snapshot, &work)).await?;
    for work in &work {
        is_complete &= work.conclude(&session.cache.snapshot(), ending)?;
    }
    Ok(exit_code(is_complete))
}

fn chosen<'a>(snapshot: &'a Snapshot, name: Option<&str>) -> anyhow::Result<Vec<&'a Pool>> {
    let is_chosen = |pool: &&Pool| name.map_or(!pool.has_ended(), |name| pool.name == name);
    let pools = Vec::from_iter(snapshot.pools.iter().filter(is_chosen));
    let known = Vec::from_iter(snapshot.pools.iter().map(|pool| pool.name.as_str()));
    match name {
        _ if !pools.is_empty() => Ok(pools),
        Some(name) if !known.is_empty() => bail!("there is no pool {name}; the pools are: {}", known.join(", ")),
        Some(name) => bail!("there is no pool {name}, nor any other; docs/pools.md says how to make one"),
        None => bail!("there is no pool to rebalance; docs/pools.md says how to make one"),
    }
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

fn standing(snapshot: &Snapshot, work: &[Work<'_>]) -> Standing {
    let moves = work
        .iter()
        .filter_map(|work| Moves::new(snapshot.pool(&work.pool.name)?, snapshot));
    let moves = Vec::from_iter(moves);
    Standing {
        left: work.iter().map(|work| work.still_there(snapshot).count()).sum(),
        is_moving: moves
            .iter()
            .filter_map(|moves| moves.waiting_for)
            .any(WaitReason::is_routine),
        is_over: work.iter().all(|work| work.is_over(snapshot)),
        details: moves.into_iter().map(|moves| moves.detail).collect(),
    }
}

impl Work<'_> {
    async fn request(&self, session: &Session) -> anyhow::Result<()> {
        let cannot = || format!("cannot annotate MachineDeployment {}", self.pool.name);
        let moves = self.moves.iter().cloned();
        let moves = moves.map(|planned| (planned.machine, planned.name, planned.to));
        let request = Rebalance::new(session.cache.management_now(), moves);
        let source = self.pool.origin().with_context(cannot)?;
        let written = session.api.request_rebalance(source, &request).await;
        session.cache.observe(Change::Put(written.with_context(cannot)?));
        session.cache.publish();
        Ok(())
    }

    fn still_there(&self, snapshot: &Snapshot) -> impl Iterator<Item = &PlannedMove> {
        let moves = self.moves.iter();
        moves.filter(|planned| snapshot.member(&planned.machine).is_some())
    }

    fn is_over(&self, snapshot: &Snapshot) -> bool {
        let source = snapshot.pool(&self.pool.name).and_then(Pool::origin);
        let is_requested = source.is_some_and(|source| snapshot.world.rebalance(source).is_some());
        let mut members = self
            .moves
            .iter()
            .filter_map(|planned| snapshot.member(&planned.machine));
        !members.any(|(_, member)| is_requested || member.is_being_removed())
    }

    /// Returns whether every worker was moved.
    fn conclude(&self, snapshot: &Snapshot, ending: Ending) -> std::io::Result<bool> {
        let name = &self.pool.name;
        let left = Vec::from_iter(self.still_there(snapshot).map(|planned| planned.name.as_str()));
        say(&match ending {
            _ if left.is_empty() && self.pool.has_ended() => {
                format!("Pool {name} has had its workers moved back to its source.")
            }
            _ if left.is_empty() => format!("Pool {name} is rebalanced."),
            Ending::Over => format!("The rebalancing is over, and these were not moved: {}", left.join(", ")),
            _ => format!("The rebalancing goes on. Removing the annotation {REBALANCE} from {name} ends it."),
        })?;
        Ok(left.is_empty())
    }
}
