//! Writes to the two objects of the shared namespace. Whoever writes first makes them.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{coordination::v1::Lease, core::v1::ConfigMap},
    apimachinery::pkg::apis::meta::v1 as meta,
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Api, create, decode, with_write_timeout};
use crate::{
    model::{
        base::ids::{ClaimId, HostName, ObjectKey},
        observed::{
            claims::{CLAIM_PREFIX, CLAIMS_LEASE, Claim, Claims},
            host_states::{HOSTS_CONFIG_MAP, HostState, MOVE_LABEL},
            inventory::{Kind, Object},
            objects::ObjectMeta,
        },
    },
    ports::ApiError,
};

impl Api {
    fn shared(&self, name: &str) -> ObjectMeta {
        ObjectMeta {
            key: ObjectKey::namespaced(&self.shared_namespace, name),
            ..ObjectMeta::default()
        }
    }

    async fn create_in(&self, namespace: &str, kind: Kind, object: &impl Serialize) -> Result<Object, ApiError> {
        let request = create(&self.collection(kind, Some(namespace)), object)?;
        let reply = self.send(kind, with_write_timeout(request)?).await?;
        Ok(self.parser.parse(kind, &decode(&reply)?))
    }

    /// It touches that one entry, so it needs no condition.
    pub async fn set_host_state(&self, namespace: &str, host: &HostName, state: HostState) -> Result<(), ApiError> {
        let config_map = ObjectMeta {
            key: ObjectKey::namespaced(namespace, HOSTS_CONFIG_MAP),
            ..ObjectMeta::default()
        };
        if !config_map.key.is_well_formed() {
            return Err(ApiError::Rejected(format!("{namespace:?} is no namespace's name")));
        }
        let entry = (state != HostState::Open).then_some(state);
        let patch = json!({"metadata": {"labels": {MOVE_LABEL: ""}}, "data": {&**host: entry}});
        let new = ConfigMap {
            metadata: meta::ObjectMeta {
                labels: Some([(MOVE_LABEL.to_owned(), String::new())].into()),
                ..named(HOSTS_CONFIG_MAP)
            },
            data: Some([(host.to_string(), state.to_string())].into()),
            ..ConfigMap::default()
        };
        match self.patch(Kind::HostStates, &config_map, patch.clone()).await {
            Err(ApiError::NotFound(_)) if entry.is_none() => return Ok(()),
            Err(ApiError::NotFound(_)) => {}
            patched => return patched.map(drop),
        }
        match self.create_in(namespace, Kind::HostStates, &new).await {
            // Somebody has made it since.
            Err(ApiError::Conflict(_)) => self.patch(Kind::HostStates, &config_map, patch).await.map(drop),
            created => created.map(drop),
        }
    }

    pub async fn read_claims(&self) -> Result<Object, ApiError> {
        self.get(Kind::Claims, &self.shared(CLAIMS_LEASE).key).await
    }

    /// Conditional on the version of `lease`. With none, it is conditional on there being no Lease.
    pub async fn write_claims(
        &self,
        lease: Option<&Claims>,
        added: &[(ClaimId, Claim)],
        removed: &[ClaimId],
    ) -> Result<Object, ApiError> {
        let added = added
            .iter()
            .map(|(id, claim)| (annotation(id), json!(claim).to_string()));
        let Some(lease) = lease else {
            let metadata = meta::ObjectMeta {
                annotations: Some(added.collect()),
                ..named(CLAIMS_LEASE)
            };
            return self
                .create_in(&self.shared_namespace, Kind::Claims, &Lease { metadata, spec: None })
                .await;
        };
        let mut patch = removal_of(removed);
        added.for_each(|(key, claim)| patch["metadata"]["annotations"][key] = claim.into());
        self.patch_if_unchanged(Kind::Claims, &lease.meta, patch).await
    }

    /// It takes no room, so it needs no condition.
    pub async fn withdraw_claims(&self, claims: &[ClaimId]) -> Result<Object, ApiError> {
        self.patch(Kind::Claims, &self.shared(CLAIMS_LEASE), removal_of(claims))
            .await
    }
}

fn named(name: &str) -> meta::ObjectMeta {
    meta::ObjectMeta {
        name: Some(name.to_owned()),
        ..Default::default()
    }
}

fn annotation(claim: &ClaimId) -> String {
    format!("{CLAIM_PREFIX}{claim}")
}

/// In a merge patch, null removes the annotation.
fn removal_of(claims: &[ClaimId]) -> Value {
    let annotations = BTreeMap::from_iter(claims.iter().map(|id| (annotation(id), Value::Null)));
    json!({"metadata": {"annotations": annotations}})
}
