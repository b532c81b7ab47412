//! The requests that go with replacing workers: a look at their pods and at the control plane, and our two annotations.

use kube::core::params::{GetParams, ListParams};
use serde_json::{Value, json};

use super::{Api, decode};
use crate::{
    capi::{parse::survey, resources::Resource},
    model::observed::{
        inventory::{Kind, Object},
        moves::{REBALANCE, Rebalance, SurveyedPod},
        objects::{ControlPlane, ControlPlaneRef, MachineDeployment},
    },
    ports::{ApiError, MovesApi, Reply},
};

impl Api {
    /// It takes the place of any earlier request, so it needs no condition on the version.
    pub async fn request_rebalance(&self, source: &MachineDeployment, request: &Rebalance) -> Result<Object, ApiError> {
        let annotations = json!({REBALANCE: json!(request).to_string()});
        let patch = json!({"metadata": {"uid": source.meta.uid, "annotations": annotations}});
        self.patch(Kind::MachineDeployment, &source.meta, patch).await
    }

    async fn get_control_plane(&self, reference: &ControlPlaneRef) -> Result<Value, ApiError> {
        let collection = self.discover_collection(&reference.group, &reference.kind).await?;
        let request = collection.get(&reference.name, &GetParams::default())?;
        decode(&self.send(Kind::Cluster, request).await?)
    }
}

impl MovesApi for Api {
    fn survey<'a>(&'a self, node: &'a str) -> Reply<'a, Vec<SurveyedPod>> {
        Box::pin(async move {
            let params = ListParams::default().fields(&format!("spec.nodeName={node}"));
            let mut pods = Vec::new();
            let keep = |pod: &Value| pods.extend(survey::pod(pod));
            self.for_each(Kind::Node, &Resource::PODS.collection("v1", None), params, keep)
                .await?;
            Ok(pods)
        })
    }

    fn control_plane<'a>(&'a self, reference: &'a ControlPlaneRef) -> Reply<'a, ControlPlane> {
        Box::pin(async move {
            match self.get_control_plane(reference).await {
                Ok(found) if !found["metadata"]["deletionTimestamp"].is_null() => Ok(ControlPlane::Deleting),
                Ok(found) if found["status"]["externalManagedControlPlane"] == true => Ok(ControlPlane::Hosted),
                Ok(_) | Err(ApiError::NotFound(_)) => Ok(ControlPlane::NotHosted),
                Err(error) => Err(error),
            }
        })
    }

    fn annotate<'a>(&'a self, group: &'a MachineDeployment, key: &'a str, value: Option<String>) -> Reply<'a, Object> {
        let patch = json!({"metadata": {"annotations": {key: value}}});
        Box::pin(self.patch_if_unchanged(Kind::MachineDeployment, &group.meta, patch))
    }
}
