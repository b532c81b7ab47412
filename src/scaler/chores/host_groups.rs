//! Makes a pool's host groups, keeps them in step with their source, and deletes them.

use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    capi::GroupWrite,
    model::{
        base::ids::GroupId,
        plan::{
            decision::Action,
            pool::{self, Upkeep},
            shielding::Shielding,
        },
        resolve::pools::Pool,
    },
    ports::ApiError,
    scaler::{
        WriteError, Writer, live,
        writer::{Done, find},
    },
};

const LABELS_AT_ONCE: usize = 16;

impl Writer {
    pub(super) async fn keep_up(&self, planned_on: &Pool, upkeep: &Upkeep) -> Result<(), WriteError> {
        let pool = &planned_on.name;
        let (action, done) = match (upkeep, planned_on.source()) {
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
                    .note(|notes| notes.of_pool(pool).bootstrap = digest.map(|digest| (digest, now)));
                return Ok(());
            }
            (Upkeep::Write(_) | Upkeep::PassOn(..) | Upkeep::ReadBootstrap, None) => return Ok(()),
            (Upkeep::Shield(step), _) => match self.shield(pool, step).await? {
                Some(done) => (Action::WriteGroup, done),
                None => return Ok(()),
            },
            (Upkeep::Delete(id), _) => (Action::DeleteGroup, self.delete_group(pool, id).await?),
            (Upkeep::Sweep(kind, key), _) => return Ok(self.api.delete_template(*kind, &key.name).await?),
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
        let snapshot = live::groups(&self.api, &self.cache, &[cached])
            .await?
            .snapshot(&self.cache);
        let is_still_spent = |pool: &Pool| pool::upkeep(&snapshot, pool).contains(&Upkeep::Delete(id.clone()));
        if !snapshot.pool(pool).is_some_and(is_still_spent) {
            return Err(ApiError::Conflict("the host group has changed".to_owned()).into());
        }
        let group = find(&snapshot, id)?;
        self.api.delete_group(&group.deployment).await?;
        Ok(format!("deleted the empty host group {}", group.name()))
    }
}
