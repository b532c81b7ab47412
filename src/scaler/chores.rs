//! The only runner of what nobody called for. It does what `plan::chores` finds due in the latest snapshot.
//!
//! Each chore is planned afresh from what Kubernetes holds, and its write is conditional on what it read. So one that
//! fails or is cut short is simply planned again, by whichever replica then leads.

mod host_groups;
mod identifying;
mod keeping;
mod notices;
mod remembering;
mod replacing;
mod tidying;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::{self, Instant};

use super::{Deadline, WriteError, Writer, cache::run_blocking, survey};
use crate::{
    model::{
        observed::notes::Duty,
        plan::chores::{Chore, chores},
    },
    ports::ApiError,
};

/// Each may build a snapshot of its own, and twenty at once would take too much memory.
pub const POOL_CHORES_AT_ONCE: usize = 2;

/// For the watches to show what a round has done. It doubles for as long as the same chores stay due.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const SHORTEST_PAUSE_AFTER_A_FAILURE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A conflict or a lost reply counts as a failure once the same chores have met one this often.
const ROUNDS_UNTIL_IT_LASTS: u32 = 8;

/// The last round of one duty's chores.
#[derive(Default)]
struct Round {
    chores: Vec<String>,
    /// How often the same chores had been due before it.
    repeats: u32,
    is_under_way: bool,
}

impl Writer {
    /// Runs for ever. Each duty's chores are done in order, and different duties side by side.
    pub async fn do_chores(self: Arc<Self>) {
        let mut snapshots = self.cache.snapshots();
        let mut rounds = BTreeMap::<Duty, Round>::new();
        let mut under_way = FuturesUnordered::new();
        loop {
            let began = Instant::now();
            let snapshot = snapshots.borrow_and_update().clone();
            let due = if self.may_do_chores() {
                run_blocking(|| chores(&snapshot))
            } else {
                BTreeMap::new()
            };
            drop(snapshot);
            rounds.retain(|duty, round| round.is_under_way || due.contains_key(duty));
            self.cache
                .note(|notes| notes.failures.retain(|duty, _| rounds.contains_key(duty)));
            for (duty, chores) in due {
                let round = rounds.entry(duty.clone()).or_default();
                if !round.is_under_way {
                    round.begin(&chores);
                    under_way.push(self.clone().do_round(duty, chores, round.repeats));
                }
            }
            // In a large cluster that waits for room, planning would otherwise take a whole core.
            let rest = time::sleep(began.elapsed());
            let news = async {
                rest.await;
                snapshots.changed().await
            };
            tokio::select! {
                biased;
                Some(duty) = under_way.next() => rounds.entry(duty).or_default().is_under_way = false,
                _ = news => {}
            }
        }
    }

    fn may_do_chores(&self) -> bool {
        self.cache.is_leading() && !self.tasks.is_closed()
    }

    /// Ends when the duty may have its next round.
    async fn do_round(self: Arc<Self>, duty: Duty, chores: Vec<Chore>, repeats: u32) -> Duty {
        let (writer, of_task) = (self.clone(), duty.clone());
        let task = self
            .tasks
            .spawn(async move { writer.do_in_order(&of_task, chores).await });
        let errors = task
            .await
            .unwrap_or_else(|panic| vec![ApiError::Unknown(panic.to_string()).into()]);

        let has_lasted = repeats >= ROUNDS_UNTIL_IT_LASTS;
        let failure = errors.iter().find(|error| has_lasted || is_refusal(error));
        // Each problem says what could not be written, so it needs only the server's answer.
        let why = failure.map(|error| match error {
            WriteError::Api(answer) => answer.to_string(),
            other => other.to_string(),
        });
        self.cache.note(|notes| match why {
            Some(why) => drop(notes.failures.insert(duty.clone(), why)),
            None => drop(notes.failures.remove(&duty)),
        });
        let mut pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(repeats));
        if !errors.iter().all(is_overtaken) {
            pause = pause.max(SHORTEST_PAUSE_AFTER_A_FAILURE);
        }
        time::sleep(pause.min(LONGEST_PAUSE)).await;
        duty
    }

    async fn do_in_order(&self, duty: &Duty, chores: Vec<Chore>) -> Vec<WriteError> {
        let mut errors = Vec::new();
        for chore in chores {
            let _turn = match duty {
                Duty::HostGroups(_) | Duty::Replacing(_) => Some(self.pool_chores.acquire().await),
                _ => None,
            };
            if !self.may_do_chores() {
                break;
            }
            let deadline = Deadline::longest();
            let error = match time::timeout_at(deadline.at(), self.do_chore(&chore, deadline)).await {
                Ok(Ok(())) => continue,
                Ok(Err(error)) => error,
                Err(_elapsed) => ApiError::Unknown("no answer in time".to_owned()).into(),
            };
            if !is_overtaken(&error) {
                tracing::warn!("cannot {chore}, and will try again: {error}");
            }
            let others_would_meet_it_too = matches!(error, WriteError::Api(ApiError::Forbidden(_)));
            errors.push(error);
            if others_would_meet_it_too {
                break;
            }
        }
        errors
    }

    async fn do_chore(&self, chore: &Chore, deadline: Deadline) -> Result<(), WriteError> {
        match chore {
            Chore::Keep(keeping) => self.keep(keeping).await?,
            Chore::Identify(node, id) => self.identify(node, id).await?,
            Chore::Remember(keeper, record) => self.remember_last_node(keeper, record).await?,
            Chore::Tidy(groups) => self.tidy(groups, deadline).await?,
            Chore::WithdrawClaims(claims) => self.withdraw_claims(claims).await?,
            Chore::Survey(nodes) => survey(&self.api, &self.cache, nodes.clone()).await,
            Chore::Forget(outdated) => self.cache.note(|notes| notes.forget(outdated)),
            Chore::Annotate(group, edit) => self.annotate(group, edit).await?,
            Chore::Upkeep(pool, upkeep) => self.keep_up(pool, upkeep).await?,
            Chore::Step(step) => self.take_step(step, deadline).await?,
            Chore::TellOfWait(pool, waiting) => self.tell_of_wait(pool, waiting.as_ref()),
        }
        Ok(())
    }
}

impl Round {
    fn begin(&mut self, chores: &[Chore]) {
        let chores = Vec::from_iter(chores.iter().map(Chore::to_string));
        self.repeats = if chores == self.chores {
            self.repeats.saturating_add(1)
        } else {
            0
        };
        self.chores = chores;
        self.is_under_way = true;
    }
}

/// Whether the plan was merely out of date.
fn is_overtaken(error: &WriteError) -> bool {
    matches!(
        error,
        WriteError::UnknownGroup(_) | WriteError::Api(ApiError::Conflict(_) | ApiError::NotFound(_))
    )
}

fn is_refusal(error: &WriteError) -> bool {
    matches!(error, WriteError::Api(ApiError::Forbidden(_) | ApiError::Rejected(_)))
}
