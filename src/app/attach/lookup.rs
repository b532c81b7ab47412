//! Reads objects as plain JSON, with errors that name them. What does not exist is null, or an empty list.

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use crate::{
    capi::Api,
    model::{base::ids::ObjectKey, observed::objects::ATTACHED_CONTROL_PLANE},
};

pub struct Lookup<'a> {
    pub api: &'a Api,
    pub cluster: &'a ObjectKey,
}

impl Lookup<'_> {
    pub fn namespace(&self) -> &str {
        self.cluster.namespace.as_deref().unwrap_or_default()
    }

    pub async fn one(&self, api_version: &str, plural: &str, key: &ObjectKey) -> anyhow::Result<Value> {
        let found = self.api.find(api_version, plural, key).await;
        Ok(found
            .with_context(|| format!("cannot read {plural} {key}"))?
            .unwrap_or_default())
    }

    pub async fn secret(&self, key: &ObjectKey) -> anyhow::Result<Value> {
        self.one("v1", "secrets", key).await
    }

    /// The `data` of a ConfigMap.
    pub async fn config_data(&self, namespace: &str, name: &str) -> anyhow::Result<Value> {
        let found = self
            .one("v1", "configmaps", &ObjectKey::namespaced(namespace, name))
            .await?;
        Ok(found["data"].clone())
    }

    pub async fn everywhere(&self, api_version: &str, plural: &str) -> anyhow::Result<Vec<Value>> {
        Ok(self.list(api_version, plural, None).await?.unwrap_or_default())
    }

    pub async fn beside_the_cluster(&self, api_version: &str, plural: &str) -> anyhow::Result<Vec<Value>> {
        Ok(self
            .list(api_version, plural, Some(self.namespace()))
            .await?
            .unwrap_or_default())
    }

    pub async fn is_served(&self, api_version: &str, plural: &str) -> anyhow::Result<bool> {
        Ok(self.list(api_version, plural, Some(self.namespace())).await?.is_some())
    }

    async fn list(
        &self,
        api_version: &str,
        plural: &str,
        namespace: Option<&str>,
    ) -> anyhow::Result<Option<Vec<Value>>> {
        let found = self.api.find_all(api_version, plural, namespace).await;
        found.with_context(|| format!("cannot list the {plural}"))
    }
}

pub fn is_attached(cluster: &Value) -> bool {
    cluster["spec"]["controlPlaneRef"]["kind"] == ATTACHED_CONTROL_PLANE
}

pub fn secret_value(secret: &Value, key: &str) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(secret["data"][key].as_str()?).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn string(value: &Value) -> Option<String> {
    value.as_str().map(String::from)
}
