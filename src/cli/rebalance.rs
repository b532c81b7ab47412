//! The `rebalance` command. It names the Machines on each pool's source, and the provider replaces them.

use std::process::ExitCode;

use anyhow::{Context, bail};

use super::{
    args::{AskArgs, ProgressArgs},
    output::{Voice, exit_code, say},
    progress::{self, Ending, Standing},
    sources::{self, Asking, Source},
};
use crate::{
    app::questions::rebalance::{FollowMoves, PlanMoves, PoolPlan},
    capi::Api,
    model::{
        observed::{
            inventory::Kind,
            moves::{REBALANCE, Rebalance},
            objects::ObjectMeta,
        },
        plan::{
            rebalance::{PlannedMove, Rebalancing},
            replacement::WaitReason,
        },
    },
};

/// One pool's moves, once they have been asked for.
struct Work<'a> {
    plan: &'a PoolPlan,
    moves: &'a [PlannedMove],
    question: FollowMoves,
}

/// With no name, of every pool that has not ended.
pub async fn run(args: AskArgs, name: Option<String>, progress: ProgressArgs) -> anyhow::Result<ExitCode> {
    let mut asking = Asking::new(args)?;
    let mut source = sources::of_cluster(&mut asking).await?;
    let plans = source.ask(PlanMoves { pool: name.clone() }).await?;

    let mut wanted = Vec::new();
    let mut is_complete = true;
    for plan in &plans {
        match &plan.rebalancing {
            Ok(rebalancing) => {
                if name.is_none() {
                    say(&format!("Pool {}:", plan.pool))?;
                }
                describe(rebalancing).iter().try_for_each(|line| say(line))?;
                wanted.extend((!rebalancing.moves.is_empty()).then_some((plan, &rebalancing.moves)));
            }
            Err(why) if name.is_some() => bail!(why.clone()),
            Err(why) => {
                say(&format!("Pool {} is left as it is: {why}.", plan.pool))?;
                is_complete = false;
            }
        }
    }
    if progress.dry_run || wanted.is_empty() {
        return Ok(exit_code(is_complete));
    }

    let mut work = Vec::new();
    for (plan, moves) in wanted {
        let requested = Work::request(&asking.surroundings().await?.api, plan, moves).await;
        work.push(requested.with_context(|| format!("cannot annotate MachineDeployment {}", plan.pool))?);
    }
    if progress.no_wait {
        return Ok(exit_code(is_complete));
    }
    let look = async || {
        let standing = standing(&mut source, &work).await;
        if standing.is_err() {
            source.find_again(&asking.target).await;
        }
        standing
    };
    let ending = progress::follow(progress.timeout, Voice::Stdout, look).await?;
    for work in &work {
        is_complete &= work.conclude(&mut source, ending).await?;
    }
    Ok(exit_code(is_complete))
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

async fn standing(source: &mut Source, work: &[Work<'_>]) -> anyhow::Result<Standing> {
    let mut standing = Standing {
        is_over: true,
        ..Standing::default()
    };
    for work in work {
        let of_pool = source.ask(work.question.clone()).await?;
        let waiting_for = of_pool.moves.as_ref().and_then(|moves| moves.waiting_for);
        standing.left.extend(of_pool.left.iter().map(ToString::to_string));
        standing.is_moving |= of_pool.is_current && waiting_for.is_some_and(WaitReason::is_routine);
        standing.is_over &= of_pool.is_over;
        // A step that is merely due is no news.
        let waiting = of_pool.moves.filter(|_| waiting_for.is_some());
        standing.details.extend(waiting.map(|moves| moves.detail));
    }
    Ok(standing)
}

impl<'a> Work<'a> {
    async fn request(api: &Api, plan: &'a PoolPlan, moves: &'a [PlannedMove]) -> anyhow::Result<Self> {
        let source = plan.source.clone().filter(|(key, _)| key.is_well_formed());
        let (key, uid) = source.context("it is gone")?;
        let source = ObjectMeta {
            key,
            uid,
            ..ObjectMeta::default()
        };
        let entries = moves
            .iter()
            .cloned()
            .map(|planned| (planned.machine, planned.name, planned.to));
        api.discover(Kind::MachineDeployment).await?;
        let written = api
            .request_rebalance(&source, &Rebalance::new(plan.at, entries))
            .await?;
        let question = FollowMoves {
            pool: plan.pool.clone(),
            machines: moves.iter().map(|planned| planned.machine.clone()).collect(),
            written: written.meta().resource_version.clone(),
        };
        Ok(Self { plan, moves, question })
    }

    /// Returns whether every worker was moved.
    async fn conclude(&self, source: &mut Source, ending: Ending) -> anyhow::Result<bool> {
        let name = &self.plan.pool;
        let still_there = source.ask(self.question.clone()).await?.left;
        let left = self
            .moves
            .iter()
            .filter(|planned| still_there.contains(&planned.machine));
        let left = Vec::from_iter(left.map(|planned| planned.name.as_str()));
        say(&match ending {
            _ if left.is_empty() && self.plan.has_ended => {
                format!("Pool {name} has had its workers moved back to its source.")
            }
            _ if left.is_empty() => format!("Pool {name} is rebalanced."),
            Ending::Over => format!("The rebalancing is over, and these were not moved: {}", left.join(", ")),
            _ => format!("The rebalancing goes on. Removing the annotation {REBALANCE} from {name} ends it."),
        })?;
        Ok(left.is_empty())
    }
}
