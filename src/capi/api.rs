//! Single requests: discovery, reads, conditional writes, Events and access reviews.

mod host_groups;
mod moves;
mod pods;
mod shared;

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use kube::core::{
    self as kube_core,
    params::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions, WatchParams},
};
use parking_lot::{Mutex, MutexGuard};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    parse::Parser,
    resources::{Need, Resource},
    retry,
};
use crate::{
    model::{
        base::ids::{HostName, ObjectKey},
        observed::{
            annotations::FIELD_MANAGER,
            inventory::{Kind, Object},
            node::{KEPT, Node, SCALE_DOWN_DISABLED, ScaleDownAnnotation},
            objects::{DEPLOYMENT_LABEL, Machine, MachineDeployment, ObjectMeta, SEEN_ON},
            policy::Policy,
            removals::{DELETE_MACHINE, DeleteAnnotation, Mark, NODE_WHEN_MARKED, REMOVING},
            replacements::REPLACING,
            world::AutoscalerHealth,
        },
    },
    ports::{ApiError, ClusterApi, Reply, Scaling},
};

const PAGE_SIZE: u32 = 250;
/// The server gives a write up after this, so that one we gave up on cannot land much later.
const WRITE_TIMEOUT: &str = "10s";

pub type HttpRequest = http::Request<Vec<u8>>;

/// Carries one request to an API server, and returns the reply's body.
pub trait Transport: Send + Sync {
    fn send(&self, request: HttpRequest) -> Reply<'_, String>;
}

impl ApiError {
    pub fn from_status(code: u16, message: &str) -> Self {
        let message = message.trim().to_owned();
        match code {
            401 => Self::Unauthorized,
            403 => Self::Forbidden(message),
            404 => Self::NotFound(message),
            409 | 410 => Self::Conflict(message),
            429 => Self::Busy {
                code,
                retry_after: None,
            },
            400..500 => Self::Rejected(message),
            _ => Self::Unknown(message),
        }
    }
}

/// A request that cannot be put together is never sent.
impl From<kube_core::request::Error> for ApiError {
    fn from(error: kube_core::request::Error) -> Self {
        Self::Rejected(error.to_string())
    }
}

pub struct Api {
    management: Arc<dyn Transport>,
    workload: Arc<dyn Transport>,
    namespace: String,
    shared_namespace: String,
    versions: Mutex<BTreeMap<Kind, &'static str>>,
    pub parser: Parser,
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: PageMeta,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMeta {
    resource_version: String,
    r#continue: Option<String>,
}

/// Which objects of a kind are meant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// Those of the cluster's namespace, or the one in the shared namespace.
    Own,
    OtherNamespaces,
}

/// A whole list, and the version from which a watch follows it.
pub struct List {
    pub objects: Vec<Object>,
    pub resource_version: String,
}

/// kube has no parameter for the server's own timeout.
fn with_write_timeout(mut request: HttpRequest) -> Result<HttpRequest, kube_core::request::Error> {
    let uri = format!("{}&timeout={WRITE_TIMEOUT}", request.uri()).parse::<http::Uri>();
    *request.uri_mut() = uri.map_err(|error| kube_core::request::Error::BuildRequest(error.into()))?;
    Ok(request)
}

fn create(collection: &kube_core::Request, object: &Value) -> Result<HttpRequest, kube_core::request::Error> {
    let params = PostParams {
        field_manager: Some(FIELD_MANAGER.to_owned()),
        ..PostParams::default()
    };
    collection.create(&params, object.to_string().into_bytes())
}

fn patch_params() -> PatchParams {
    PatchParams {
        field_manager: Some(FIELD_MANAGER.to_owned()),
        ..PatchParams::default()
    }
}

fn decode<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, ApiError> {
    serde_json::from_str(text)
        .map_err(|error| ApiError::Unknown(format!("the API server's reply cannot be read: {error}")))
}

impl Api {
    pub fn new(management: Arc<dyn Transport>, workload: Arc<dyn Transport>, policy: &Policy) -> Self {
        Self {
            management,
            workload,
            namespace: policy.namespace.clone(),
            shared_namespace: policy.shared_namespace.clone(),
            versions: Mutex::default(),
            parser: Parser::default(),
        }
    }

    /// The versions in use.
    pub fn versions(&self) -> MutexGuard<'_, BTreeMap<Kind, &'static str>> {
        self.versions.lock()
    }

    /// Sends a request to the cluster that has this kind.
    async fn send(&self, kind: Kind, request: HttpRequest) -> Result<String, ApiError> {
        let server = if kind.is_in_workload_cluster() {
            &self.workload
        } else {
            &self.management
        };
        retry::while_busy(request, |request| server.send(request)).await
    }

    /// Finds the best version that the server has of a kind.
    pub async fn discover(&self, kind: Kind) -> Result<(), ApiError> {
        let resource = Resource::of(kind);
        for version in resource.versions {
            let request = resource.discovery(version)?;
            let listing: Value = match self.send(kind, request).await {
                Err(ApiError::NotFound(_)) => continue,
                reply => decode(&reply?)?,
            };
            if listing["resources"]
                .as_array()
                .into_iter()
                .flatten()
                .any(|served| served["name"] == resource.plural)
            {
                self.versions().insert(kind, version);
                return Ok(());
            }
        }
        let Resource {
            plural,
            group,
            versions,
            ..
        } = resource;
        Err(ApiError::NotFound(format!(
            "the server has no CRD {plural}.{group} at {}",
            versions.join(" or ")
        )))
    }

    fn collection(&self, kind: Kind, namespace: Option<&str>) -> kube_core::Request {
        let resource = Resource::of(kind);
        let version = self.versions().get(&kind).copied().unwrap_or(resource.versions[0]);
        resource.collection(version, namespace)
    }

    /// The collection to ask, and the field selector.
    fn select(&self, kind: Kind, scope: Scope) -> (kube_core::Request, Option<String>) {
        let (namespace, fields) = match (scope, kind.shared_name()) {
            (Scope::OtherNamespaces, _) => (None, Some(format!("metadata.namespace!={}", self.namespace))),
            (Scope::Own, Some(name)) => (Some(&*self.shared_namespace), Some(format!("metadata.name={name}"))),
            (Scope::Own, None) => (Some(&*self.namespace), None),
        };
        (self.collection(kind, namespace), fields)
    }

    /// An object as the server has it.
    pub async fn get_raw(&self, kind: Kind, key: &ObjectKey) -> Result<Value, ApiError> {
        let request = self
            .collection(kind, key.namespace.as_deref())
            .get(&key.name, &GetParams::default())?;
        decode(&self.send(kind, request).await?)
    }

    pub async fn list_all(&self, kind: Kind, scope: Scope, label_selector: Option<String>) -> Result<List, ApiError> {
        let (collection, field_selector) = self.select(kind, scope);
        let params = ListParams {
            label_selector,
            field_selector,
            ..ListParams::default()
        };
        let mut objects = Vec::new();
        let keep = |object: &Value| objects.push(self.parser.parse(kind, object));
        let resource_version = self.for_each(kind, &collection, params, keep).await?;
        Ok(List {
            objects,
            resource_version,
        })
    }

    /// Lists page by page, and decodes item by item, so that a large list is never held as JSON. It asks the cluster
    /// that has the kind `beside`, and returns the list's version.
    async fn for_each(
        &self,
        beside: Kind,
        collection: &kube_core::Request,
        params: ListParams,
        mut visit: impl FnMut(&Value),
    ) -> Result<String, ApiError> {
        let mut params = params.limit(PAGE_SIZE);
        loop {
            let body = self.send(beside, collection.list(&params)?).await?;
            let page: Page<'_> = decode(&body)?;
            for item in page.items.unwrap_or_default() {
                visit(&decode(item.get())?);
            }
            params.continue_token = page.metadata.r#continue.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(page.metadata.resource_version);
            }
        }
    }

    pub(super) fn watch_request(
        &self,
        kind: Kind,
        scope: Scope,
        version: &str,
        seconds: u32,
    ) -> Result<HttpRequest, ApiError> {
        let (collection, field_selector) = self.select(kind, scope);
        let params = WatchParams {
            field_selector,
            ..WatchParams::default().timeout(seconds)
        };
        Ok(collection.watch(&params, version)?)
    }

    async fn patch_if_unchanged(&self, kind: Kind, meta: &ObjectMeta, mut patch: Value) -> Result<Object, ApiError> {
        patch["metadata"]["resourceVersion"] = json!(version_read(meta)?);
        self.patch(kind, meta, patch).await
    }

    async fn patch(&self, kind: Kind, meta: &ObjectMeta, patch: Value) -> Result<Object, ApiError> {
        let collection = self.collection(kind, meta.key.namespace.as_deref());
        let request = collection.patch(meta.name(), &patch_params(), &Patch::Merge(patch))?;
        let reply = self.send(kind, with_write_timeout(request)?).await?;
        Ok(self.parser.parse(kind, &decode(&reply)?))
    }

    async fn delete_if_unchanged(&self, kind: Kind, meta: &ObjectMeta) -> Result<(), ApiError> {
        let preconditions = Preconditions {
            uid: Some(meta.uid.to_string()),
            resource_version: Some(version_read(meta)?.to_owned()),
        };
        let params = DeleteParams::default().preconditions(preconditions);
        let request = self
            .collection(kind, meta.key.namespace.as_deref())
            .delete(meta.name(), &params)?;
        self.send(kind, with_write_timeout(request)?).await.map(drop)
    }

    pub async fn is_allowed(&self, need: &Need) -> Result<bool, ApiError> {
        let shared_name = need.kind.shared_name();
        let namespace = if shared_name.is_some() {
            &self.shared_namespace
        } else {
            &self.namespace
        };
        let attributes = json!({
            "group": need.group,
            "resource": need.plural,
            "verb": need.verb,
            "namespace": need.namespaced.then_some(namespace),
            // RBAC does not know the name of what is about to be created.
            "name": shared_name.filter(|_| need.verb != "create"),
        });
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": attributes},
        });
        let request = create(&Resource::ACCESS_REVIEWS.collection("v1", None), &review)?;
        let reply: Value = decode(&self.send(need.kind, request).await?)?;
        Ok(reply["status"]["allowed"] == true)
    }

    /// Reads the ConfigMap in which cluster-autoscaler reports its state, beside the Nodes.
    pub async fn autoscaler_health(&self, key: &ObjectKey) -> Result<AutoscalerHealth, ApiError> {
        let collection = Resource::CONFIG_MAPS.collection("v1", key.namespace.as_deref());
        let request = collection.get(&key.name, &GetParams::default())?;
        let config_map: Value = decode(&self.send(Kind::Node, request).await?)?;
        let text = config_map["data"]["status"].as_str().unwrap_or_default();
        let status: Value = serde_saphyr::from_str(text).unwrap_or_default();
        Ok(match status["clusterWide"]["health"]["status"].as_str() {
            Some("Unhealthy") => AutoscalerHealth::Halted,
            Some("Healthy") => AutoscalerHealth::Scaling,
            _ => AutoscalerHealth::Unknown,
        })
    }

    /// Records an Event on a MachineDeployment.
    pub async fn event(
        &self,
        about: &ObjectMeta,
        warning: bool,
        reason: &str,
        note: &str,
        at: Timestamp,
    ) -> Result<(), ApiError> {
        let version = self
            .versions()
            .get(&Kind::MachineDeployment)
            .copied()
            .unwrap_or_default();
        let event = json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {"generateName": format!("{}-", about.name())},
            "eventTime": format!("{at:.6}"),
            "type": if warning { "Warning" } else { "Normal" },
            "action": "Scale",
            "reason": reason,
            "note": note[..note.floor_char_boundary(1000)],
            "reportingController": FIELD_MANAGER,
            "reportingInstance": FIELD_MANAGER,
            "regarding": {
                "apiVersion": format!("cluster.x-k8s.io/{version}"),
                "kind": "MachineDeployment",
                "namespace": self.namespace,
                "name": about.name(),
                "uid": about.uid,
            },
        });
        let request = create(&Resource::EVENTS.collection("v1", Some(&self.namespace)), &event)?;
        self.send(Kind::MachineDeployment, request).await.map(drop)
    }
}

/// With no version, a write that is meant to be conditional would not be.
fn version_read(meta: &ObjectMeta) -> Result<&str, ApiError> {
    let unversioned = || ApiError::Rejected(format!("{} was read without its resourceVersion", meta.name()));
    meta.resource_version.as_deref().ok_or_else(unversioned)
}

impl ClusterApi for Api {
    fn get<'a>(&'a self, kind: Kind, key: &'a ObjectKey) -> Reply<'a, Object> {
        Box::pin(async move { Ok(self.parser.parse(kind, &self.get_raw(kind, key).await?)) })
    }

    fn list<'a>(&'a self, kind: Kind, deployment: Option<&'a str>) -> Reply<'a, Vec<Object>> {
        let selector = deployment.map(|name| format!("{DEPLOYMENT_LABEL}={name}"));
        Box::pin(async move { Ok(self.list_all(kind, Scope::Own, selector).await?.objects) })
    }

    fn scale<'a>(&'a self, deployment: &'a MachineDeployment, scaling: Scaling<'a>) -> Reply<'a, Object> {
        // In a merge patch, null removes the annotation.
        let mut patch = json!({"metadata": {}});
        if let Some(pending) = scaling.pending {
            patch["metadata"]["annotations"][REMOVING] = json!((!pending.is_empty()).then(|| pending.to_string()));
        }
        if let Some(replacements) = scaling.replacements {
            patch["metadata"]["annotations"][REPLACING] = json!(replacements.value());
        }
        if let Some(replicas) = scaling.replicas {
            patch["spec"] = json!({"replicas": replicas});
        }
        Box::pin(self.patch_if_unchanged(Kind::MachineDeployment, &deployment.meta, patch))
    }

    /// Cluster API updates a Machine's status all the time, so among fifty of them a condition on the version would
    /// always fail for one. The UID keeps the mark off a later Machine of the same name.
    fn mark<'a>(&'a self, machine: &'a Machine, mark: Mark) -> Reply<'a, Object> {
        let annotations = json!({
            DELETE_MACHINE: DeleteAnnotation::value_at(mark.at),
            NODE_WHEN_MARKED: mark.node.value(),
        });
        let patch = json!({"metadata": {"uid": machine.meta.uid, "annotations": annotations}});
        Box::pin(self.patch(Kind::Machine, &machine.meta, patch))
    }

    fn unmark<'a>(&'a self, machine: &'a Machine) -> Reply<'a, ()> {
        let patch = json!({"metadata": {"annotations": {DELETE_MACHINE: null, NODE_WHEN_MARKED: null}}});
        Box::pin(async move {
            self.patch_if_unchanged(Kind::Machine, &machine.meta, patch)
                .await
                .map(drop)
        })
    }

    fn delete<'a>(&'a self, machine: &'a Machine) -> Reply<'a, ()> {
        Box::pin(self.delete_if_unchanged(Kind::Machine, &machine.meta))
    }

    fn touch<'a>(&'a self, machine: &'a Machine, host: &'a HostName, at: Timestamp) -> Reply<'a, ()> {
        let annotations = json!({SEEN_ON: format!("{host} {at:.0}")});
        let patch = json!({"metadata": {"uid": machine.meta.uid, "annotations": annotations}});
        Box::pin(async move { self.patch(Kind::Machine, &machine.meta, patch).await.map(drop) })
    }

    fn keep<'a>(&'a self, node: &'a Node, why: Option<&'a str>) -> Reply<'a, ()> {
        let mut annotations = json!({KEPT: why});
        if !matches!(node.scale_down_annotation, ScaleDownAnnotation::Foreign { .. }) {
            annotations[SCALE_DOWN_DISABLED] = json!(why.map(|_| "true"));
        }
        let patch = json!({"metadata": {"annotations": annotations}});
        Box::pin(async move { self.patch_if_unchanged(Kind::Node, &node.meta, patch).await.map(drop) })
    }
}
