//! The requests that go with replacing workers: a look at their pods and at the control plane, and our two annotations.

use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::core::params::{GetParams, ListParams};
use secrecy::SecretString;
use serde_json::{Value, json};

use super::{Api, Scope, collection_of, decode};
use crate::{
    capi::parse::survey,
    model::base::ids::ObjectKey,
    model::observed::{
        inventory::{Kind, Object},
        moves::{REBALANCE, Rebalance, SurveyedPod},
        objects::{CONTROL_PLANE_LABEL, ControlPlane, ControlPlaneRef, MachineDeployment, ObjectMeta},
    },
    ports::ApiError,
};

impl Api {
    /// It takes the place of any earlier request, so it needs no condition on the version.
    pub async fn request_rebalance(&self, source: &ObjectMeta, request: &Rebalance) -> Result<Object, ApiError> {
        let annotations = json!({REBALANCE: json!(request).to_string()});
        let patch = json!({"metadata": {"uid": source.uid, "annotations": annotations}});
        self.patch(Kind::MachineDeployment, source, patch).await
    }

    /// Of every cluster in our namespace.
    pub async fn control_plane_machines(&self) -> Result<Vec<Object>, ApiError> {
        let selector = Some(CONTROL_PLANE_LABEL.to_owned());
        Ok(self.list_all(Kind::Machine, Scope::Own, selector).await?.objects)
    }

    /// The one that Cluster API keeps for a cluster.
    pub async fn kubeconfig_of(&self, cluster: &ObjectKey) -> Result<SecretString, ApiError> {
        let name = format!("{}-kubeconfig", cluster.name);
        let request = collection_of::<Secret>(cluster.namespace.as_deref()).get(&name, &GetParams::default())?;
        // The decoder's own message could quote it.
        let secret = decode::<Secret>(&self.send(Kind::Cluster, request).await?).ok();
        let value = secret.and_then(|secret| String::from_utf8(secret.data?.remove("value")?.0).ok());
        Ok(value
            .ok_or_else(|| ApiError::Rejected(format!("Secret {name} has no kubeconfig as its value")))?
            .into())
    }

    async fn get_control_plane(&self, cluster: &ObjectKey, reference: &ControlPlaneRef) -> Result<Value, ApiError> {
        let namespace = cluster.namespace.as_deref();
        let collection = self
            .discover_collection(&reference.group, &reference.kind, namespace)
            .await?;
        let request = collection.get(&reference.name, &GetParams::default())?;
        decode(&self.send(Kind::Cluster, request).await?)
    }

    /// Those of a Node's pods that can speak against replacing it.
    pub async fn survey(&self, node: &str) -> Result<Vec<SurveyedPod>, ApiError> {
        let params = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let mut pods = Vec::new();
        let keep = |pod: &Pod| pods.extend(survey::pod(pod));
        self.for_each(Kind::Node, &collection_of::<Pod>(None), params, keep)
            .await?;
        Ok(pods)
    }

    pub async fn control_plane(
        &self,
        cluster: &ObjectKey,
        reference: &ControlPlaneRef,
    ) -> Result<ControlPlane, ApiError> {
        match self.get_control_plane(cluster, reference).await {
            Ok(found) if !found["metadata"]["deletionTimestamp"].is_null() => Ok(ControlPlane::Deleting),
            Ok(found) if found["status"]["externalManagedControlPlane"] == true => Ok(ControlPlane::Hosted),
            Ok(_) | Err(ApiError::NotFound(_)) => Ok(ControlPlane::NotHosted),
            Err(error) => Err(error),
        }
    }

    /// Conditional on the version of the object passed in. `None` removes the annotation.
    pub async fn annotate(
        &self,
        group: &MachineDeployment,
        key: &str,
        value: Option<String>,
    ) -> Result<Object, ApiError> {
        let patch = json!({"metadata": {"annotations": {key: value}}});
        self.patch_if_unchanged(Kind::MachineDeployment, &group.meta, patch)
            .await
    }
}
