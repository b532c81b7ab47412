//! Runs the writes that cluster-autoscaler asks for, each in a task of its own, and records what came of them.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, Semaphore},
    time,
};
use tokio_util::task::TaskTracker;

use super::{Cache, Deadline, chores::POOL_CHORES_AT_ONCE, lease::LeaseAccess, queue::Queues};
use crate::{
    capi::Api,
    model::{
        base::ids::GroupId,
        groups::{group::NodeGroup, holds::HoldReason, instance_id::NodeKey, member::Member},
        observed::pve::VmLocation,
        plan::{
            decision::{Action, Decision, Outcome},
            refusal::{Refusal, RefusalReason},
        },
        snapshot::Snapshot,
    },
    ports::ApiError,
    pve::Poller,
};

/// Reading PVE again may take this share of a write's time: 2.7 of the usual 4.5 seconds, or two calls of a second.
const SHARE_FOR_PVE: f64 = 0.6;
const LONGEST_REREAD: Duration = Duration::from_secs(7);

pub const DRY_RUN: RefusalReason = RefusalReason::Hold(HoldReason::DryRun);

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
#[derive(Clone)]
pub struct Done {
    pub applied: Option<String>,
    pub error: Option<WriteError>,
}

impl Done {
    /// There was nothing to do.
    pub const NOTHING: Self = Self {
        applied: None,
        error: None,
    };

    pub fn applied(what: impl Into<String>) -> Self {
        Self {
            applied: Some(what.into()),
            error: None,
        }
    }

    pub fn failed(error: WriteError) -> Self {
        Self {
            applied: None,
            error: Some(error),
        }
    }

    pub fn unanswered() -> Self {
        Self::failed(ApiError::Unknown("no answer in time, so the change may still land".to_owned()).into())
    }
}

pub struct Writer {
    pub(super) cache: Arc<Cache>,
    pub(super) api: Arc<Api>,
    pub(super) poller: Arc<Poller>,
    on_decision: Box<dyn Fn(Decision) + Send + Sync>,
    pub(super) queues: Queues,
    /// Increases share budgets, so each is planned with the previous one's room claimed. No request is made under it.
    pub(super) planning: Mutex<()>,
    /// Held while the Lease is written. Whoever has it writes the claims of those who wait, too.
    pub(super) lease_access: Mutex<LeaseAccess>,
    pub(super) pool_chores: Semaphore,
    pub(super) tasks: TaskTracker,
}

impl Writer {
    pub fn new(
        cache: Arc<Cache>,
        api: Arc<Api>,
        poller: Arc<Poller>,
        on_decision: impl Fn(Decision) + Send + Sync + 'static,
    ) -> Self {
        Self {
            cache,
            api,
            poller,
            on_decision: Box::new(on_decision),
            queues: Queues::default(),
            planning: Mutex::default(),
            lease_access: Mutex::default(),
            pool_chores: Semaphore::new(POOL_CHORES_AT_ONCE),
            tasks: TaskTracker::new(),
        }
    }

    pub async fn increase(self: &Arc<Self>, id: GroupId, delta: u32, deadline: Deadline) -> Result<(), WriteError> {
        let writer = self.clone();
        let group = id.clone();
        let write = async move { writer.raise_for_call(&group, delta, deadline).await };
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
    pub(super) async fn reread_vms(&self, vms: &[VmLocation], deadline: Deadline) {
        if !vms.is_empty() {
            wait_for_pve(self.poller.reread_vms(vms), deadline).await;
        }
    }

    pub(super) fn record(&self, group: String, action: Action, done: &Done) {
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
        self.tell(group, action, outcome, reason, message);
    }

    pub(super) fn tell(&self, group: String, action: Action, outcome: Outcome, reason: &str, message: String) {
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
pub async fn wait_for_pve(reading: impl Future<Output = ()>, deadline: Deadline) -> bool {
    let patience = deadline.share(SHARE_FOR_PVE).min(LONGEST_REREAD);
    time::timeout(patience, reading).await.is_ok()
}

pub fn vms_of<'a>(members: impl IntoIterator<Item = &'a Member>, snapshot: &Snapshot) -> Vec<VmLocation> {
    members
        .into_iter()
        .filter_map(|member| member.vm_location(&snapshot.world.pve))
        .collect()
}

pub fn find<'a>(snapshot: &'a Snapshot, id: &GroupId) -> Result<&'a NodeGroup, WriteError> {
    snapshot.group(id).ok_or_else(|| WriteError::UnknownGroup(id.clone()))
}
