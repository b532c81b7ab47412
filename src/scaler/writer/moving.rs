//! Acts on draining hosts and on requests to rebalance, unasked. A pool's own steps are taken with its upkeep.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use serde_json::json;

use super::{WriteError, Writer, steps::is_overtaken};
use crate::{
    model::{
        base::units::age,
        observed::{
            moves::{DRAINING, DrainNotice},
            objects::MachineDeployment,
        },
        plan::{
            decision::{Action, Decision, Outcome, abridged},
            moves,
            notices::{self, Edit},
            pool,
            replacement::Candidate,
        },
        snapshot::Snapshot,
    },
    scaler::{cache::run_blocking, live, survey},
};

/// For a Node whose pods stand in the way. Any other is looked at once, and again just before each step.
const SURVEY_INTERVAL: Duration = Duration::from_secs(30);

impl Writer {
    /// Only the replica that cluster-autoscaler calls does this. While nothing is to be moved, it makes no request.
    pub(super) fn keep_moving(self: &Arc<Self>, snapshot: &Snapshot) {
        let world = &snapshot.world;
        let candidates = pool::candidates(snapshot);
        let machines = BTreeSet::from_iter(candidates.iter().map(|candidate| candidate.uid()));
        self.cache.retain_surveys(|machine| machines.contains(machine));
        if candidates.is_empty() && !moves::has_record_outside_pools(snapshot) && notices::plan(snapshot).is_empty() {
            return;
        }

        let is_due = |candidate: &&Candidate<'_>| {
            let has_a_pod_that_stays = candidate
                .moving
                .as_ref()
                .is_some_and(|moving| moving.obstacle.is_some());
            let is_hindered = !candidate.member.ties.is_empty() || has_a_pod_that_stays;
            let last = world.surveys.get(candidate.uid());
            last.is_none_or(|last| last.result.is_err() || (is_hindered && age(world.now, last.at) >= SURVEY_INTERVAL))
        };
        let due = candidates.iter().filter(is_due);
        let due = Vec::from_iter(due.filter_map(|candidate| moves::survey_target(candidate.member)));
        let writer = self.clone();
        self.tasks.spawn(async move {
            let Ok(_moving) = writer.moving.try_lock() else { return };
            if !due.is_empty() {
                survey(&*writer.api, &writer.cache, due).await;
                run_blocking(|| writer.cache.publish());
            }
            writer.keep_notices().await;
            writer.replace(None).await;
        });
    }

    async fn keep_notices(&self) {
        for (group, edit) in run_blocking(|| notices::plan(&self.cache.snapshot())) {
            match self.step(|_| self.edit_annotation(&group, &edit)).await {
                Err(error) if !is_overtaken(&error) => {
                    tracing::warn!(
                        group = group.meta.name(),
                        "cannot annotate it, and will try again: {error}"
                    );
                }
                _ => {}
            }
        }
    }

    async fn edit_annotation(&self, group: &MachineDeployment, edit: &Edit) -> Result<(), WriteError> {
        let written = match edit {
            Edit::Notify { notice, .. } => self.api.annotate(group, DRAINING, Some(json!(notice).to_string())),
            Edit::Remove(key) => self.api.annotate(group, key, None),
        };
        self.cache.remember(live::as_deployment(written.await?)?);
        if let Edit::Notify { notice, is_news: true } = edit {
            self.tell_of(group, notice);
        }
        Ok(())
    }

    fn tell_of(&self, group: &MachineDeployment, notice: &DrainNotice) {
        let stays = Vec::from_iter(
            notice
                .stays
                .iter()
                .map(|(machine, why)| format!("Machine {machine} stays: {why}")),
        );
        let (reason, message) = match &notice.waiting {
            _ if !stays.is_empty() => ("stays", abridged(stays.iter().map(String::as_str), "; ")),
            Some(why) => ("waits", format!("the drain waits: {why}")),
            None => return,
        };
        (self.on_decision)(Decision {
            at: (self.cache.clock)(),
            group: group.meta.name().to_owned(),
            action: Action::Move,
            outcome: Outcome::Noop,
            reason: reason.to_owned(),
            message,
        });
    }
}
