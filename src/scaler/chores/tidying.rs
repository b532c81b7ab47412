//! Finishes earlier removals and clears their traces.
//!
//! It never takes a group's write lock, so no call of cluster-autoscaler's waits for it. Each of its writes is
//! conditional on what it read, and so loses to any write that came in between.

use futures::future::join_all;

use crate::{
    capi::Scaling,
    model::{
        base::ids::GroupId,
        groups::{group::NodeGroup, verdict::Evidence},
        observed::world::World,
        plan::tidy,
    },
    ports::ApiError,
    scaler::{Deadline, Writer, live, writer::vms_of},
};

impl Writer {
    /// The groups are read together, and judged in one snapshot.
    pub(super) async fn tidy(&self, ids: &[GroupId], deadline: Deadline) -> Result<(), ApiError> {
        let last = self.cache.snapshot();
        let cached = Vec::from_iter(ids.iter().filter_map(|id| last.group(id)).cloned());
        let members = cached.iter().flat_map(|group| &group.members);
        let survivors = vms_of(members.filter(|member| tidy::is_still_to_be_deleted(member)), &last);
        drop(last);
        self.reread_vms(&survivors, deadline).await;

        let snapshot = live::for_removal(&self.api, &self.cache, &cached)
            .await?
            .snapshot(&self.cache);
        let groups = ids.iter().filter_map(|id| snapshot.group(id));
        let writes = Vec::from_iter(groups.map(|group| self.tidy_group(&snapshot.world, group)));
        join_all(writes).await.into_iter().collect()
    }

    async fn tidy_group(&self, world: &World, group: &NodeGroup) -> Result<(), ApiError> {
        let tidy = tidy::plan(world, group, Evidence::Fresh);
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
        // A removal that is under way would have to start again. The record can wait.
        let is_group_busy = self.queues.of(&group.id).write_lock.try_lock().is_err();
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
