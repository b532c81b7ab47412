//! Finishes earlier removals and clears their traces, unasked.
//!
//! It never takes a group's write lock, so no call of cluster-autoscaler's waits for it. Each of its writes is
//! conditional on what it read, and so loses to any write that came in between.

use std::sync::Arc;

use tokio::time;

use super::{WriteError, Writer, find, vms_of};
use crate::{
    model::{base::ids::GroupId, groups::verdict::Evidence, plan::tidy, snapshot::Snapshot},
    ports::{ApiError, Scaling},
    scaler::{Deadline, live},
};

impl Writer {
    /// Starts tidying the groups that seem to need it. Only the replica that cluster-autoscaler calls does this.
    pub(super) fn tidy(self: &Arc<Self>, snapshot: &Snapshot) {
        for group in snapshot
            .groups
            .iter()
            .filter(|group| !tidy::plan(&snapshot.world, group, Evidence::LastKnown).is_empty())
        {
            let writer = self.clone();
            let id = group.id.clone();
            let queue = self.queues.of(&id);
            self.tasks.spawn(async move {
                let Ok(_tidying) = queue.tidying.try_lock() else {
                    return;
                };
                let deadline = Deadline::longest();
                match time::timeout_at(deadline.at(), writer.tidy_group(&id, deadline)).await {
                    Ok(Ok(()) | Err(WriteError::Api(ApiError::Conflict(_) | ApiError::NotFound(_)))) | Err(_) => {}
                    Ok(Err(error)) => tracing::warn!(group = &*id, "cannot tidy up, and will try again: {error}"),
                }
            });
        }
    }

    async fn tidy_group(&self, id: &GroupId, deadline: Deadline) -> Result<(), WriteError> {
        let last = self.cache.snapshot();
        let cached = find(&last, id)?.clone();
        let survivors = vms_of(
            cached
                .members
                .iter()
                .filter(|member| tidy::is_still_to_be_deleted(member)),
            &last,
        );
        drop(last);
        self.reread_vms(&survivors, deadline).await;
        let snapshot = live::read_for_removal(&*self.api, &self.cache, &cached).await?;
        let group = find(&snapshot, id)?;
        let tidy = tidy::plan(&snapshot.world, group, Evidence::Fresh);
        for machine in &tidy.delete {
            self.api.delete(machine).await?;
            tracing::info!(
                group = group.name(),
                machine = machine.meta.name(),
                "deleted a Machine whose decrement was absorbed"
            );
        }
        for machine in &tidy.unmark {
            self.api.unmark(machine).await?;
            tracing::info!(
                group = group.name(),
                machine = machine.meta.name(),
                "cleared the mark of an unfinished removal"
            );
        }
        // A removal that is under way would have to start again. The record can wait for the next scan.
        let is_group_busy = self.queues.of(id).write_lock.try_lock().is_err();
        if let Some(pending) = tidy.pending.as_ref().filter(|_| !is_group_busy) {
            let scaling = Scaling {
                pending: Some(pending),
                ..Scaling::default()
            };
            let written = self.api.scale(&group.deployment, scaling).await?;
            self.cache.remember(live::as_deployment(written)?);
        }
        Ok(())
    }
}
