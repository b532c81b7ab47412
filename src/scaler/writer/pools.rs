//! Keeps each pool's host groups and drives its replacements, unasked.
//!
//! Every step is planned afresh from what Kubernetes holds, so a step that fails is simply planned again at the next
//! scan, by whichever replica cluster-autoscaler then calls.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::{Done, WriteError, Writer, find, steps::is_overtaken};
use crate::{
    model::{
        base::ids::GroupId,
        observed::objects::MachineDeployment,
        plan::{
            decision::{Action, Decision, Outcome},
            pool::{self, Upkeep},
            replacement::Waiting,
            shielding::Shielding,
        },
        resolve::pools::Pool,
        snapshot::Snapshot,
    },
    ports::{ApiError, GroupWrite},
    scaler::live,
};

const LABELS_AT_ONCE: usize = 16;

impl Writer {
    /// Starts work on the pools that seem to need it. Only the replica that cluster-autoscaler calls does this.
    pub(super) fn keep_pools(self: &Arc<Self>, snapshot: &Snapshot) {
        self.cache.retain_pool_notes(|name| snapshot.pool(name).is_some());
        self.waits.lock().retain(|name, _| snapshot.pool(name).is_some());
        for pool in snapshot
            .pools
            .iter()
            .filter(|pool| pool::needs_attention(snapshot, pool))
        {
            let writer = self.clone();
            let name = pool.name.clone();
            let has_ended = pool.has_ended();
            let queue = self.queues.of(&GroupId::new(&self.cache.policy.namespace, &name));
            self.tasks.spawn(async move {
                let Ok(_keeping) = queue.keeping.try_lock() else {
                    return;
                };
                // The cache has yet to see a group that was made just now, so an upgrade would report that it lacks one.
                let has_made_a_group = writer.keep_groups(&name).await;
                if !has_made_a_group && !has_ended {
                    writer.replace(Some(&name)).await;
                }
            });
        }
    }

    /// Returns whether it made a group.
    async fn keep_groups(&self, name: &str) -> bool {
        let snapshot = self.cache.snapshot();
        let Some(pool) = snapshot.pool(name) else { return false };
        let steps = pool::upkeep(&snapshot, pool);
        let source = pool.source().cloned();
        let is_new =
            |upkeep: &Upkeep| matches!(upkeep, Upkeep::Write(draft) if draft.existing(&snapshot.world).is_none());
        let steps = Vec::from_iter(steps.into_iter().map(|upkeep| (is_new(&upkeep), upkeep)));
        drop(snapshot);

        let mut has_made_a_group = false;
        let mut refusal = None;
        for (is_new, upkeep) in &steps {
            match self.step(|_| self.carry_out(name, source.as_deref(), upkeep)).await {
                Ok(()) => has_made_a_group |= is_new,
                // The others would meet the same answer.
                Err(WriteError::Api(ApiError::Forbidden(why))) => {
                    refusal = Some(why);
                    break;
                }
                Err(WriteError::Api(ApiError::Rejected(why))) => refusal = refusal.or(Some(why)),
                Err(error) => log_unless_overtaken(name, &error),
            }
        }
        // It shows as a problem of the pool, which is logged and recorded as an Event once.
        self.cache.note_of_pool(name, |notes| notes.write_error = refusal);
        has_made_a_group
    }

    async fn carry_out(
        &self,
        pool: &str,
        source: Option<&MachineDeployment>,
        upkeep: &Upkeep,
    ) -> Result<(), WriteError> {
        let (action, done) = match (upkeep, source) {
            (Upkeep::Write(draft), Some(source)) => match self.api.write_group(source, draft).await? {
                GroupWrite::Made => (
                    Action::WriteGroup,
                    format!("made host group {} on {}", draft.name, draft.host),
                ),
                GroupWrite::Updated => (Action::WriteGroup, format!("brought host group {} in step", draft.name)),
                GroupWrite::Unchanged => return Ok(()),
            },
            (Upkeep::PassOn(group, extent), Some(source)) => match self.api.pass_on(source, group, *extent).await? {
                GroupWrite::Unchanged => return Ok(()),
                _ => (Action::WriteGroup, format!("brought host group {} in step", group.name)),
            },
            (Upkeep::ReadBootstrap, Some(source)) => {
                let digest = self.api.bootstrap_digest(source).await?;
                let now = (self.cache.clock)();
                self.cache
                    .note_of_pool(pool, |notes| notes.bootstrap = digest.map(|digest| (digest, now)));
                return Ok(());
            }
            (Upkeep::Write(_) | Upkeep::PassOn(..) | Upkeep::ReadBootstrap, None) => return Ok(()),
            (Upkeep::Shield(step), _) => match self.shield(pool, step).await? {
                Some(done) => (Action::WriteGroup, done),
                None => return Ok(()),
            },
            (Upkeep::Delete(id), _) => (Action::DeleteGroup, self.delete_group(pool, id).await?),
            (Upkeep::Sweep(kind, key), _) => return Ok(self.api.delete_template(*kind, key).await?),
        };
        self.record(pool.to_owned(), action, &Done::applied(done));
        Ok(())
    }

    /// Returns what was done, if that is worth telling.
    async fn shield(&self, pool: &str, step: &Shielding) -> Result<Option<String>, ApiError> {
        match step {
            Shielding::Machine(machine, labels) => self.api.label(machine, labels).await.map(|()| None),
            Shielding::Unfinalize(set) => self.api.unfinalize(set).await.map(|()| None),
            Shielding::Group {
                group,
                machines,
                labels,
            } => {
                let writes = Vec::from_iter(machines.iter().map(|machine| self.api.label(machine, labels)));
                stream::iter(writes)
                    .buffer_unordered(LABELS_AT_ONCE)
                    .try_collect::<()>()
                    .await?;
                let written = self.api.shield(&group.sibling(pool), group).await?;
                Ok((written != GroupWrite::Unchanged)
                    .then(|| format!("made host group {} safe to restore", group.name)))
            }
        }
    }

    /// Its Machines would go with it, so the server has to confirm that it has none.
    async fn delete_group(&self, pool: &str, id: &GroupId) -> Result<String, WriteError> {
        let cached = find(&self.cache.snapshot(), id)?.clone();
        let snapshot = live::read(&*self.api, &self.cache, &cached).await?;
        let is_still_spent = |pool: &Pool| pool::upkeep(&snapshot, pool).contains(&Upkeep::Delete(id.clone()));
        if !snapshot.pool(pool).is_some_and(is_still_spent) {
            return Err(ApiError::Conflict("the host group has changed".to_owned()).into());
        }
        let group = find(&snapshot, id)?;
        self.api.delete_group(&group.deployment).await?;
        Ok(format!("deleted the empty host group {}", group.name()))
    }

    /// Once for each new reason, and not for what every replacement waits for.
    pub(super) fn tell_of_wait(&self, pool: &str, waiting: Option<Waiting>) {
        let Some(waiting) = waiting.filter(|waiting| !waiting.reason.is_routine()) else {
            self.waits.lock().remove(pool);
            return;
        };
        if self.waits.lock().insert(pool.to_owned(), waiting.reason) == Some(waiting.reason) {
            return;
        }
        (self.on_decision)(Decision {
            at: (self.cache.clock)(),
            group: pool.to_owned(),
            action: Action::Replace,
            outcome: Outcome::Noop,
            reason: waiting.reason.to_string(),
            message: format!("the upgrade waits: {}", waiting.detail),
        });
    }
}

fn log_unless_overtaken(pool: &str, error: &WriteError) {
    if !is_overtaken(error) {
        tracing::warn!(pool, "cannot keep the pool's host groups, and will try again: {error}");
    }
}
