//! Runs the writes that cluster-autoscaler asks for, each in a task of its own, and records what came of them.

mod claiming;
mod growing;
mod keeping;
mod moving;
mod pools;
mod replacing;
mod shrinking;
mod steps;
mod tidying;

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, Semaphore},
    time,
};
use tokio_util::task::TaskTracker;

use super::{Cache, Deadline, queue::Queues};
use crate::{
    model::{
        base::ids::GroupId,
        groups::{group::NodeGroup, holds::HoldReason, instance_id::NodeKey, member::Member},
        observed::pve::VmLocation,
        plan::{
            decision::{Action, Decision, Outcome},
            refusal::{Refusal, RefusalReason},
            replacement::WaitReason,
        },
        snapshot::Snapshot,
    },
    ports::{ApiError, ClusterApi, HostReader},
};

/// Reading PVE again may take this share of a write's time: 2.7 of the usual 4.5 seconds, or two calls of a second.
const SHARE_FOR_PVE: f64 = 0.6;
const LONGEST_REREAD: Duration = Duration::from_secs(7);

const DRY_RUN: RefusalReason = RefusalReason::Hold(HoldReason::DryRun);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum WriteError {
    #[error("there is no node group {0}")]
    UnknownGroup(GroupId),
    #[error("{}", .0.message)]
    NoRoom(Refusal),
    #[error("{}", .0.message)]
    Refused(Refusal),
    #[error("cannot write to Kubernetes: {0}")]
    Api(#[from] ApiError),
}

/// What was done in words, if anything, and why not everything.
#[derive(Clone, Default)]
pub struct Done {
    applied: Option<String>,
    error: Option<WriteError>,
}

impl Done {
    fn applied(what: impl Into<String>) -> Self {
        Self {
            applied: Some(what.into()),
            error: None,
        }
    }

    fn failed(error: WriteError) -> Self {
        Self {
            applied: None,
            error: Some(error),
        }
    }

    fn unanswered() -> Self {
        Self::failed(ApiError::Unknown("no answer in time, so the change may still land".to_owned()).into())
    }
}

pub struct Writer {
    cache: Arc<Cache>,
    api: Arc<dyn ClusterApi>,
    hosts: Arc<dyn HostReader>,
    on_decision: Box<dyn Fn(Decision) + Send + Sync>,
    queues: Queues,
    /// Increases share budgets, so each is checked with the previous one already reserved. No request is made under it.
    reserving: Mutex<()>,
    claiming: claiming::Claiming,
    steps: Semaphore,
    /// Held while drains are being acted on.
    moving: Mutex<()>,
    /// Held while Nodes are being kept or let go.
    keeping: Mutex<()>,
    /// By pool: what we last said that its upgrade waits for.
    waits: parking_lot::Mutex<HashMap<String, WaitReason>>,
    tasks: TaskTracker,
}

impl Writer {
    pub fn new(
        cache: Arc<Cache>,
        api: Arc<dyn ClusterApi>,
        hosts: Arc<dyn HostReader>,
        on_decision: impl Fn(Decision) + Send + Sync + 'static,
    ) -> Self {
        Self {
            cache,
            api,
            hosts,
            on_decision: Box::new(on_decision),
            queues: Queues::default(),
            reserving: Mutex::default(),
            claiming: claiming::Claiming::default(),
            steps: Semaphore::new(steps::STEPS_AT_ONCE),
            moving: Mutex::default(),
            keeping: Mutex::default(),
            waits: parking_lot::Mutex::default(),
            tasks: TaskTracker::new(),
        }
    }

    pub async fn increase(self: &Arc<Self>, id: GroupId, delta: u32, deadline: Deadline) -> Result<(), WriteError> {
        let writer = self.clone();
        let group = id.clone();
        let write = async move { writer.grow(&group, delta, deadline).await };
        self.detach(&id, Action::Increase, deadline, write).await
    }

    pub async fn delete(
        self: &Arc<Self>,
        id: GroupId,
        nodes: Vec<NodeKey>,
        deadline: Deadline,
    ) -> Result<(), WriteError> {
        let writer = self.clone();
        let group = id.clone();
        let write = async move { writer.remove_named(&group, nodes, deadline).await };
        self.detach(&id, Action::Delete, deadline, write).await
    }

    /// An error from DecreaseTargetSize would abort cluster-autoscaler's whole loop. So it has no outcome to report,
    /// and a write that is not done by the caller's deadline goes on without the caller.
    pub async fn decrease(self: &Arc<Self>, id: GroupId, count: u32, answer_by: Deadline) {
        let writer = self.clone();
        let group = id.clone();
        let deadline = Deadline::longest();
        let write = async move { writer.remove_unjoined(&group, count, deadline).await };
        let _ = time::timeout_at(answer_by.at(), self.detach(&id, Action::Decrease, deadline, write)).await;
    }

    /// Waits for the writes under way.
    pub async fn finish(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Runs a write in a task of its own, which goes on if the caller hangs up.
    async fn detach(
        self: &Arc<Self>,
        id: &GroupId,
        action: Action,
        deadline: Deadline,
        write: impl Future<Output = Result<Done, WriteError>> + Send + 'static,
    ) -> Result<(), WriteError> {
        let writer = self.clone();
        let group = find(&self.cache.snapshot(), id)?.name().to_owned();
        let task = self.tasks.spawn(async move {
            let done = match time::timeout_at(deadline.at(), write).await {
                Ok(result) => result.unwrap_or_else(Done::failed),
                Err(_elapsed) => Done::unanswered(),
            };
            writer.record(group, action, &done);
            done.error.map_or(Ok(()), Err)
        });
        task.await.map_err(|error| ApiError::Unknown(error.to_string()))?
    }

    /// Has PVE read again for a removal.
    async fn reread_vms(&self, vms: &[VmLocation], deadline: Deadline) {
        if !vms.is_empty() {
            wait_for_pve(self.hosts.reread_vms(vms), deadline).await;
        }
    }

    fn record(&self, group: String, action: Action, done: &Done) {
        let (outcome, reason) = match (&done.applied, &done.error) {
            (Some(_), _) => (Outcome::Applied, "requested"),
            (None, None) => (Outcome::Noop, "nothing-to-do"),
            (None, Some(WriteError::Refused(refusal))) if refusal.reason == DRY_RUN => {
                (Outcome::DryRun, refusal.reason.name())
            }
            (None, Some(WriteError::Refused(refusal) | WriteError::NoRoom(refusal))) => {
                (Outcome::Refused, refusal.reason.name())
            }
            (None, Some(_)) => (Outcome::Failed, "api-error"),
        };
        let parts: Vec<String> = done
            .applied
            .iter()
            .cloned()
            .chain(done.error.iter().map(ToString::to_string))
            .collect();
        let message = if parts.is_empty() {
            "nothing was left to remove".to_owned()
        } else {
            parts.join("; refused: ")
        };
        (self.on_decision)(Decision {
            at: (self.cache.clock)(),
            group,
            action,
            outcome,
            reason: reason.to_owned(),
            message,
        });
    }
}

/// Returns whether the reading ended in time. If not, the last one is used for as long as it is not stale.
async fn wait_for_pve(reading: impl Future<Output = ()>, deadline: Deadline) -> bool {
    let patience = deadline.share(SHARE_FOR_PVE).min(LONGEST_REREAD);
    time::timeout(patience, reading).await.is_ok()
}

fn vms_of<'a>(members: impl IntoIterator<Item = &'a Member>, snapshot: &Snapshot) -> Vec<VmLocation> {
    members
        .into_iter()
        .filter_map(|member| member.vm_location(&snapshot.world.pve))
        .collect()
}

fn find<'a>(snapshot: &'a Snapshot, id: &GroupId) -> Result<&'a NodeGroup, WriteError> {
    snapshot.group(id).ok_or_else(|| WriteError::UnknownGroup(id.clone()))
}
