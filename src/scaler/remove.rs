//! The only removal: read the group, mark its Machines, and lower `replicas`.

use std::sync::Arc;

use futures::{StreamExt, stream};
use tokio::time::{self, Instant};

use super::{
    Deadline, WriteError, Writer,
    commit::{RETRY_PAUSE, commit},
    live,
    queue::{Standing, Ticket},
    writer::{Done, find, vms_of},
};
use crate::{
    capi::Scaling,
    model::{
        base::ids::GroupId,
        groups::{group::NodeGroup, instance_id::NodeKey},
        observed::{inventory::Object, objects::Machine, pve::VmLocation, replacements::Replacements, world::World},
        plan::{
            removal::{self, Removal, RemovalRequest},
            replacement,
        },
    },
    ports::ApiError,
};

/// A removal waits for somebody else's write to end for this share of its time.
const SHARE_FOR_WAITING: f64 = 0.66;

const MARKS_AT_ONCE: usize = 64;

type Deletion = Arc<Ticket<Vec<NodeKey>>>;

impl Writer {
    /// cluster-autoscaler's DeleteNodes.
    pub(super) async fn remove_named(
        &self,
        id: &GroupId,
        nodes: Vec<NodeKey>,
        deadline: Deadline,
    ) -> Result<Done, WriteError> {
        let request = RemovalRequest::Nodes(nodes.clone());
        // Before it gets in line, so that calls wait for PVE side by side, and any of them can take the others along.
        let reread = self.reread_for(id, &request, deadline).await?;
        let queue = self.queues.of(id);
        let ticket = queue.deletions.enter(nodes);
        tracing::debug!(group = &**id, "a deletion is in line");
        let _write_lock = queue.write_lock.lock().await;
        if let Some(answer) = ticket.take_turn() {
            return Ok(answer);
        }
        let others = || queue.deletions.waiting();
        self.plan_and_remove(id, &request, reread, others, deadline).await
    }

    /// cluster-autoscaler's DecreaseTargetSize.
    pub(super) async fn remove_unjoined(
        &self,
        id: &GroupId,
        count: u32,
        deadline: Deadline,
    ) -> Result<Done, WriteError> {
        let queue = self.queues.of(id);
        // The caller has not seen the last one take effect, so this asks for the same replicas again.
        let Ok(_decreasing) = queue.decreasing.try_lock() else {
            return Ok(Done::NOTHING);
        };
        let request = RemovalRequest::Unjoined(count);
        let reread = self.reread_for(id, &request, deadline).await?;
        let _write_lock = queue.write_lock.lock().await;
        self.plan_and_remove(id, &request, reread, Vec::new, deadline).await
    }

    /// Has PVE read again for the VMs that a request may cost, going by the cache. Returns those.
    async fn reread_for(
        &self,
        id: &GroupId,
        request: &RemovalRequest,
        deadline: Deadline,
    ) -> Result<Vec<VmLocation>, WriteError> {
        let vms = {
            let snapshot = self.cache.snapshot();
            vms_of(request.may_cost(&snapshot.world, find(&snapshot, id)?), &snapshot)
        };
        self.reread_vms(&vms, deadline).await;
        Ok(vms)
    }

    async fn plan_and_remove(
        &self,
        id: &GroupId,
        own: &RemovalRequest,
        mut reread: Vec<VmLocation>,
        others: impl Fn() -> Vec<Deletion>,
        deadline: Deadline,
    ) -> Result<Done, WriteError> {
        let patient_until = Instant::now() + deadline.share(SHARE_FOR_WAITING);
        loop {
            let cached = find(&self.cache.snapshot(), id)?.clone();
            let snapshot = live::for_removal(&self.api, &self.cache, &[cached])
                .await?
                .snapshot(&self.cache);
            let group = find(&snapshot, id)?;
            // The read can show a VM that the cache lacked, or had on another host.
            let mut unread = vms_of(own.may_cost(&snapshot.world, group), &snapshot);
            unread.retain(|vm| !reread.contains(vm));
            if !unread.is_empty() {
                self.reread_vms(&unread, deadline).await;
                reread.extend(unread);
                continue;
            }

            let (removal, passengers) = plan_together(&snapshot.world, group, own, others());
            if removal.transient && Instant::now() < patient_until {
                time::sleep(RETRY_PAUSE).await;
                continue;
            }
            let error = removal.refusal().map(WriteError::Refused);
            if removal.removed.is_empty() {
                Ticket::set_all(&passengers, &Standing::Answered(Done::NOTHING));
                return Ok(Done { applied: None, error });
            }
            let record = replacement::record_after(group, &removal);
            match self.remove(group, &removal, record.as_ref(), deadline).await {
                Err(ApiError::Conflict(_)) => time::sleep(RETRY_PAUSE / 5).await,
                result => {
                    result?;
                    let answer = Done::applied("removed together with a parallel call");
                    Ticket::set_all(&passengers, &Standing::Answered(answer));
                    let applied = Some(removal.summary(group));
                    return Ok(Done { applied, error });
                }
            }
        }
    }

    /// The caller holds the group's write lock. Every mark is confirmed before `replicas` falls. It is always written
    /// afresh, so that tidying, which goes by its age, leaves it alone.
    pub(super) async fn remove(
        &self,
        group: &NodeGroup,
        removal: &Removal,
        replacements: Option<&Replacements>,
        deadline: Deadline,
    ) -> Result<(), ApiError> {
        let marks = Vec::from_iter(removal.machines.iter().map(|machine| self.mark(group, machine)));
        // All are awaited even after a failure, so that none is still on its way when we plan again.
        let results: Vec<_> = stream::iter(marks).buffer_unordered(MARKS_AT_ONCE).collect().await;
        results.into_iter().collect::<Result<(), _>>()?;
        let scaling = Scaling {
            replicas: Some(removal.replicas),
            pending: Some(&removal.pending),
            replacements,
        };
        let written = commit(&self.api, &group.deployment, scaling, deadline).await?;
        self.cache.show(written);
        Ok(())
    }

    /// `Conflict` means that the removal has to be planned again.
    async fn mark(&self, group: &NodeGroup, planned: &Machine) -> Result<(), ApiError> {
        let mark = group.mark(planned, self.cache.management_now());
        match self.api.mark(planned, mark).await {
            Ok(Object::Machine(marked)) if removal::still_applies_to(planned, &marked) => Ok(()),
            Ok(_) => Err(ApiError::Conflict(format!("Machine {} changed", planned.meta.name()))),
            Err(ApiError::NotFound(why) | ApiError::Unknown(why)) => Err(ApiError::Conflict(why)),
            Err(error) => Err(error),
        }
    }
}

/// Calls go together only if none of them is refused, so that each refusal reaches its own caller.
fn plan_together(
    world: &World,
    group: &NodeGroup,
    own: &RemovalRequest,
    others: Vec<Deletion>,
) -> (Removal, Vec<Deletion>) {
    let RemovalRequest::Nodes(own_nodes) = own else {
        return (removal::plan(world, group, own), Vec::new());
    };
    let plan_with = |calls: &[Deletion]| {
        let nodes = own_nodes.iter().chain(calls.iter().flat_map(|call| &call.request));
        removal::plan(world, group, &RemovalRequest::Nodes(nodes.cloned().collect()))
    };
    let of_all = plan_with(&others);
    if of_all.refusals.is_empty() {
        return (of_all, others);
    }

    let mut removal = plan_with(&[]);
    let mut passengers = Vec::new();
    for call in others {
        passengers.push(call);
        match plan_with(&passengers) {
            together if together.refusals.is_empty() => removal = together,
            _ => drop(passengers.pop()),
        }
    }
    (removal, passengers)
}
