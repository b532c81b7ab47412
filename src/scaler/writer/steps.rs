//! What the writes that nobody asked for have in common: when they start, their turn and their deadline.

use std::sync::Arc;

use tokio::time;

use super::{WriteError, Writer};
use crate::{model::snapshot::Snapshot, ports::ApiError, scaler::Deadline};

/// Each step builds a snapshot of its own, and twenty at once would take too much memory.
pub const STEPS_AT_ONCE: usize = 2;

impl Writer {
    /// Starts whatever is due. It is called for each of cluster-autoscaler's scans, so a standby writes nothing.
    pub fn begin_upkeep(self: &Arc<Self>, snapshot: &Snapshot) {
        self.keep_nodes(snapshot);
        self.tidy(snapshot);
        self.keep_pools(snapshot);
        self.keep_moving(snapshot);
    }

    /// Runs one step in its turn, and within the time that any write has.
    pub(super) async fn step<T, Work>(&self, work: impl FnOnce(Deadline) -> Work) -> Result<T, WriteError>
    where
        Work: Future<Output = Result<T, WriteError>>,
    {
        let _turn = self.steps.acquire().await;
        if self.tasks.is_closed() {
            return Err(ApiError::Conflict("the provider is shutting down".to_owned()).into());
        }
        let deadline = Deadline::longest();
        let unanswered = || ApiError::Unknown("no answer in time".to_owned());
        time::timeout_at(deadline.at(), work(deadline))
            .await
            .map_err(|_| unanswered())?
    }
}

/// Whether the plan was merely out of date.
pub fn is_overtaken(error: &WriteError) -> bool {
    matches!(
        error,
        WriteError::UnknownGroup(_) | WriteError::Api(ApiError::Conflict(_) | ApiError::NotFound(_))
    )
}
