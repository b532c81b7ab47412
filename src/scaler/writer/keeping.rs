//! Keeps cluster-autoscaler away from the Nodes that may not go, and has CAPMOX look for migrated VMs, unasked.

use std::sync::Arc;

use futures::{StreamExt, stream};
use tokio::time;

use super::Writer;
use crate::{
    model::{
        observed::{
            inventory::{Kind, Object},
            node::Node,
        },
        plan::keeping::{self, Keeping},
        snapshot::Snapshot,
    },
    ports::ApiError,
    scaler::Deadline,
};

const WRITES_AT_ONCE: usize = 8;

impl Writer {
    pub(super) fn keep_nodes(self: &Arc<Self>, snapshot: &Snapshot) {
        let due = keeping::plan(snapshot);
        if due.is_empty() {
            return self.cache.note_keeping_error(None);
        }
        let writer = self.clone();
        self.tasks.spawn(async move {
            let Ok(_keeping) = writer.keeping.try_lock() else {
                return;
            };
            let writes = stream::iter(due).map(|keeping| writer.write_keeping(keeping));
            let refusals = writes.buffer_unordered(WRITES_AT_ONCE).collect::<Vec<_>>();
            // What is not done by then is planned again at the next scan.
            if let Ok(refusals) = time::timeout(Deadline::LONGEST, refusals).await {
                writer.cache.note_keeping_error(refusals.into_iter().flatten().next());
            }
        });
    }

    /// Returns why a Node cannot be annotated, if that will not pass.
    async fn write_keeping(&self, keeping: Keeping) -> Option<String> {
        let (name, result) = match &keeping {
            Keeping::Annotate(node, why) => (node.meta.name(), self.annotate_node(node, why.as_deref()).await),
            Keeping::Touch(machine, host) => (
                machine.meta.name(),
                self.api.touch(machine, host, self.cache.management_now()).await,
            ),
        };
        match result {
            Ok(()) | Err(ApiError::Conflict(_) | ApiError::NotFound(_)) => None,
            Err(ApiError::Forbidden(why) | ApiError::Rejected(why)) if matches!(keeping, Keeping::Annotate(..)) => {
                Some(why)
            }
            Err(error) => {
                tracing::warn!(name, "cannot annotate it, and will try again: {error}");
                None
            }
        }
    }

    /// Somebody may have set the annotation for a reason of their own just now, so the Node is read first.
    async fn annotate_node(&self, planned: &Node, why: Option<&str>) -> Result<(), ApiError> {
        let is_as_planned = |node: &Node| {
            node.meta.uid == planned.meta.uid
                && node.kept == planned.kept
                && node.scale_down_annotation == planned.scale_down_annotation
        };
        match self.api.get(Kind::Node, &planned.meta.key).await? {
            Object::Node(node) if is_as_planned(&node) => self.api.keep(&node, why).await,
            _ => Ok(()),
        }
    }
}
