//! Notes on a MachineDeployment what its last Node had.

use serde_json::json;

use crate::{
    model::{
        base::ids::GroupId,
        observed::{
            last_node::{LAST_NODE, LastNode},
            objects::MachineDeployment,
        },
    },
    ports::ApiError,
    scaler::{Writer, live},
};

impl Writer {
    pub(super) async fn remember_last_node(
        &self,
        keeper: &MachineDeployment,
        record: &LastNode,
    ) -> Result<(), ApiError> {
        // A write of cluster-autoscaler's that is under way would have to start again. The note can wait.
        let id = GroupId::new(&self.cache.policy.namespace, keeper.meta.name());
        if self.queues.of(&id).write_lock.try_lock().is_err() {
            return Ok(());
        }
        let written = self.api.annotate(keeper, LAST_NODE, Some(json!(record).to_string()));
        self.cache.remember(live::as_deployment(written.await?)?);
        Ok(())
    }
}
