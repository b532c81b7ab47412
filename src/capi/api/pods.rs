//! The requests about pending pods, all to the workload cluster.

use std::{convert::Infallible, pin::pin, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{self as core, Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::core::params::{GetParams, ListParams, WatchParams};
use serde::Deserialize;
use tokio::time::{self, Instant};

use super::{Api, collection_of, create, decode};
use crate::{
    capi::{
        Connection, parse, retry,
        watch::{GRACE, SHORTEST_WATCH, next_event},
    },
    model::{
        base::ids::{Digest, ObjectKey},
        observed::{annotations::FIELD_MANAGER, inventory::Kind, pod::Pod},
    },
    ports::ApiError,
};

/// cluster-autoscaler's reason, on a pod for which it adds no node.
const NO_SCALE_UP: &str = "NotTriggerScaleUp";
/// What its message says of a group at its `maxSize`, which is how every limit of ours looks to it.
const AT_MAX_SIZE: &str = "max node group size reached";
const WATCH_SECONDS: u32 = 120;
/// Of the 253 characters of an Event's name, the rest are for the digest.
const LONGEST_PREFIX: usize = 200;

/// The pod of which an Event says that a group is at its maximum.
fn blocked_pod(event: &Event) -> Option<ObjectKey> {
    let pod = &event.involved_object;
    let is_blocked = event.reason.as_ref()? == NO_SCALE_UP && event.message.as_ref()?.contains(AT_MAX_SIZE);
    let key = ObjectKey::namespaced(pod.namespace.as_ref()?, pod.name.as_ref()?);
    (is_blocked && pod.kind.as_ref()? == "Pod").then_some(key)
}

impl Api {
    pub async fn pod(&self, key: &ObjectKey) -> Result<Pod, ApiError> {
        let collection = collection_of::<core::Pod>(key.namespace.as_deref());
        let reply = self
            .send(Kind::Node, collection.get(&key.name, &GetParams::default())?)
            .await?;
        Ok(parse::pod::pod(&decode(&reply)?))
    }

    /// The first `most` of the pods that wait for a Node, and how many there are.
    pub async fn pending_pods(&self, most: usize) -> Result<(Vec<Pod>, u32), ApiError> {
        let (mut first, mut all) = (Vec::new(), 0_u32);
        let keep = |pod: &core::Pod| {
            let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
            if pod.metadata.deletion_timestamp.is_none() && !matches!(phase, Some("Succeeded" | "Failed")) {
                all = all.saturating_add(1);
                first.extend((first.len() < most).then(|| parse::pod::pod(pod)));
            }
        };
        let params = ListParams::default().fields("spec.nodeName=");
        self.for_each(Kind::Node, &collection_of::<core::Pod>(None), params, keep)
            .await?;
        Ok((first, all))
    }

    /// Names each pod that cluster-autoscaler has said this of, and says it of from now on, until the watch fails.
    pub async fn follow_blocked_pods(
        &self,
        workload: &Connection,
        found: impl Fn(ObjectKey),
    ) -> Result<Infallible, ApiError> {
        let events = collection_of::<Event>(None);
        let fields = format!("reason={NO_SCALE_UP}");
        let visit = |event: &Event| blocked_pod(event).into_iter().for_each(&found);
        let mut version = self
            .for_each(Kind::Node, &events, ListParams::default().fields(&fields), &visit)
            .await?;
        loop {
            let request = events.watch(&WatchParams::default().fields(&fields).timeout(WATCH_SECONDS), &version)?;
            let mut stream = pin!(retry::while_busy(request, |request| workload.stream(request)).await?);
            let deadline = Instant::now() + Duration::from_secs(WATCH_SECONDS.into()) + GRACE;
            while let Some(change) = next_event(&mut stream, deadline).await? {
                let Ok(event) = Event::deserialize(&change["object"]) else {
                    continue;
                };
                if change["type"] != "DELETED" {
                    visit(&event);
                }
                version = event.metadata.resource_version.unwrap_or(version);
            }
            time::sleep(SHORTEST_WATCH).await;
        }
    }

    /// The Event is named after the pod and the `gist`, so no replica and no restart says the same thing twice.
    pub async fn tell_pod(&self, pod: &Pod, gist: &str, message: &str, at: Timestamp) -> Result<(), ApiError> {
        let ObjectKey { namespace, name } = &pod.key;
        let prefix = name[..name.floor_char_boundary(LONGEST_PREFIX)].trim_end_matches(['-', '.']);
        let event = Event {
            metadata: ObjectMeta {
                name: Some(format!("{prefix}.{}", Digest::of(&format!("{} {gist}", pod.uid)))),
                ..Default::default()
            },
            involved_object: ObjectReference {
                api_version: Some("v1".to_owned()),
                kind: Some("Pod".to_owned()),
                namespace: namespace.as_deref().map(String::from),
                name: Some(name.to_string()),
                uid: Some(pod.uid.to_string()),
                ..Default::default()
            },
            type_: Some("Warning".to_owned()),
            reason: Some("ScaleUpBlocked".to_owned()),
            message: Some(message.to_owned()),
            source: Some(EventSource {
                component: Some(FIELD_MANAGER.to_owned()),
                host: None,
            }),
            count: Some(1),
            first_timestamp: Some(Time(at)),
            last_timestamp: Some(Time(at)),
            ..Default::default()
        };
        let request = create(&collection_of::<Event>(namespace.as_deref()), &event)?;
        match self.send(Kind::Node, request).await {
            Ok(_) | Err(ApiError::Conflict(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}
