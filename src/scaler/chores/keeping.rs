//! Keeps cluster-autoscaler away from a Node that may not go, and has CAPMOX look for a migrated VM.

use crate::{
    model::{
        observed::{
            inventory::{Kind, Object},
            node::Node,
        },
        plan::keeping::Keeping,
    },
    ports::ApiError,
    scaler::Writer,
};

impl Writer {
    pub(super) async fn keep(&self, keeping: &Keeping) -> Result<(), ApiError> {
        match keeping {
            Keeping::Annotate(node, why) => self.annotate_node(node, why.as_deref()).await,
            Keeping::Touch(machine, host) => self.api.touch(machine, host, self.cache.management_now()).await,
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
