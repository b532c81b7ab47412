//! Fills in a Node's empty providerID.

use crate::{
    model::observed::{
        inventory::{Kind, Object},
        node::Node,
    },
    ports::ApiError,
    scaler::Writer,
};

impl Writer {
    /// Another Node may have taken its name since the plan, so it is read first. The write is conditional on that.
    pub(super) async fn identify(&self, planned: &Node, id: &str) -> Result<(), ApiError> {
        let Object::Node(node) = self.api.get(Kind::Node, &planned.meta.key).await? else {
            return Ok(());
        };
        let is_the_same = node.meta.uid == planned.meta.uid && node.system_uuid == planned.system_uuid;
        if is_the_same && node.provider_id.is_none() && !node.awaits_ccm {
            self.api.set_provider_id(&node, id).await?;
            tracing::info!(node = node.meta.name(), id, "filled in an empty providerID");
        }
        Ok(())
    }
}
