//! Reads of whatever `attach` and `doctor` need to see once, and we never watch.

use kube::core::{Request, params::GetParams};
use serde_json::Value;

use super::{Api, decode};
use crate::{
    model::{base::ids::ObjectKey, observed::inventory::Kind},
    ports::ApiError,
};

impl Api {
    /// One object, or `None` if it or its kind does not exist. `api` is such as `v1` or `apps/v1`.
    pub async fn find(&self, api: &str, plural: &str, key: &ObjectKey) -> Result<Option<Value>, ApiError> {
        // Nothing can have such a name, and it could lead the request to another path.
        if !key.is_well_formed() {
            return Ok(None);
        }
        let request = collection(api, plural, key.namespace.as_deref()).get(&key.name, &GetParams::default())?;
        match self.send(Kind::Cluster, request).await {
            Err(ApiError::NotFound(_)) => Ok(None),
            reply => decode(&reply?).map(Some),
        }
    }

    /// With no namespace, of all. `None` if the kind is not served at that version.
    pub async fn find_all(
        &self,
        api: &str,
        plural: &str,
        namespace: Option<&str>,
    ) -> Result<Option<Vec<Value>>, ApiError> {
        let mut objects = Vec::new();
        let keep = |object: &Value| objects.push(object.clone());
        match self
            .for_each(
                Kind::Cluster,
                &collection(api, plural, namespace),
                Default::default(),
                keep,
            )
            .await
        {
            Err(ApiError::NotFound(_)) => Ok(None),
            listed => listed.map(|_| Some(objects)),
        }
    }
}

fn collection(api: &str, plural: &str, namespace: Option<&str>) -> Request {
    let root = if api.contains('/') { "apis" } else { "api" };
    let scope = namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    Request::new(format!("/{root}/{api}{scope}/{plural}"))
}
