//! Single requests: reads, conditional writes and access reviews.

mod discovery;
mod events;

mod host_groups;
mod moves;
mod pods;
mod providers;
mod raw;
mod shared;

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::api::{
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec},
    core::v1::ConfigMap,
};
use kube::core::{
    self as kube_core,
    params::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions, WatchParams},
};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json, value::RawValue};

pub use self::{host_groups::GroupWrite, providers::ProviderPod};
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
            removals::{DELETE_MACHINE, DeleteAnnotation, Mark, NODE_WHEN_MARKED, PendingRemovals, REMOVING},
            replacements::{REPLACING, Replacements},
            world::AutoscalerHealth,
        },
    },
    ports::{ApiError, Reply},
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
        // An admission policy may answer 403 too. But it refuses one object, where RBAC refuses all of a kind.
        let is_by_admission = ["denied the request", "denied request", "exceeded quota"]
            .iter()
            .any(|words| message.contains(words));
        match code {
            401 => Self::Unauthorized,
            403 if is_by_admission => Self::Rejected(message),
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

/// One patch of a MachineDeployment. What is `None` stays as it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scaling<'a> {
    pub replicas: Option<u32>,
    pub pending: Option<&'a PendingRemovals>,
    pub replacements: Option<&'a Replacements>,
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

/// Of one of Kubernetes' own kinds.
fn collection_of<T: kube_core::Resource<DynamicType = ()>>(namespace: Option<&str>) -> kube_core::Request {
    kube_core::Request::new(T::url_path(&(), namespace))
}

fn create(collection: &kube_core::Request, object: &impl Serialize) -> Result<HttpRequest, kube_core::request::Error> {
    let params = PostParams {
        field_manager: Some(FIELD_MANAGER.to_owned()),
        ..PostParams::default()
    };
    let body = serde_json::to_vec(object).map_err(kube_core::request::Error::SerializeBody)?;
    collection.create(&params, body)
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

    pub(super) fn version(&self, kind: Kind) -> &'static str {
        let discovered = self.versions().get(&kind).copied();
        discovered.unwrap_or(Resource::of(kind).versions[0])
    }

    fn api_version(&self, kind: Kind) -> String {
        format!("{}/{}", Resource::of(kind).group, self.version(kind))
    }

    fn collection(&self, kind: Kind, namespace: Option<&str>) -> kube_core::Request {
        Resource::of(kind).collection(self.version(kind), namespace)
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
    async fn for_each<T: DeserializeOwned>(
        &self,
        beside: Kind,
        collection: &kube_core::Request,
        params: ListParams,
        mut visit: impl FnMut(&T),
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
        let attributes = ResourceAttributes {
            group: Some(need.group.to_owned()),
            resource: Some(need.plural.to_owned()),
            verb: Some(need.verb.to_owned()),
            namespace: need.namespaced.then(|| namespace.clone()),
            // RBAC does not know the name of what is about to be created.
            name: shared_name.filter(|_| need.verb != "create").map(String::from),
            ..Default::default()
        };
        let review = SelfSubjectAccessReview {
            spec: SelfSubjectAccessReviewSpec {
                resource_attributes: Some(attributes),
                ..Default::default()
            },
            ..Default::default()
        };
        let request = create(&collection_of::<SelfSubjectAccessReview>(None), &review)?;
        let reply: SelfSubjectAccessReview = decode(&self.send(need.kind, request).await?)?;
        Ok(reply.status.is_some_and(|status| status.allowed))
    }

    /// Reads the ConfigMap in which cluster-autoscaler reports its state, beside the Nodes.
    pub async fn autoscaler_health(&self, key: &ObjectKey) -> Result<AutoscalerHealth, ApiError> {
        let collection = collection_of::<ConfigMap>(key.namespace.as_deref());
        let request = collection.get(&key.name, &GetParams::default())?;
        let config_map: ConfigMap = decode(&self.send(Kind::Node, request).await?)?;
        let text = config_map.data.unwrap_or_default().remove("status").unwrap_or_default();
        let status: Value = serde_saphyr::from_str(&text).unwrap_or_default();
        Ok(match status["clusterWide"]["health"]["status"].as_str() {
            Some("Unhealthy") => AutoscalerHealth::Halted,
            Some("Healthy") => AutoscalerHealth::Scaling,
            _ => AutoscalerHealth::Unknown,
        })
    }
}

/// With no version, a write that is meant to be conditional would not be.
fn version_read(meta: &ObjectMeta) -> Result<&str, ApiError> {
    let unversioned = || ApiError::Rejected(format!("{} was read without its resourceVersion", meta.name()));
    meta.resource_version.as_deref().ok_or_else(unversioned)
}

/// Every write but `mark` and `touch` is conditional on the version of the object passed in.
impl Api {
    pub async fn get(&self, kind: Kind, key: &ObjectKey) -> Result<Object, ApiError> {
        Ok(self.parser.parse(kind, &self.get_raw(kind, key).await?))
    }

    /// The objects labelled as one MachineDeployment's, or all in the namespace.
    pub async fn list(&self, kind: Kind, deployment: Option<&str>) -> Result<Vec<Object>, ApiError> {
        let selector = deployment.map(|name| format!("{DEPLOYMENT_LABEL}={name}"));
        Ok(self.list_all(kind, Scope::Own, selector).await?.objects)
    }

    pub async fn scale(&self, deployment: &MachineDeployment, scaling: Scaling<'_>) -> Result<Object, ApiError> {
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
        self.patch_if_unchanged(Kind::MachineDeployment, &deployment.meta, patch)
            .await
    }

    /// Sets our `delete-machine` annotation whatever has become of the Machine, and returns the Machine as it then is.
    ///
    /// Cluster API updates a Machine's status all the time, so among fifty of them a condition on the version would
    /// always fail for one. The UID keeps the mark off a later Machine of the same name.
    pub async fn mark(&self, machine: &Machine, mark: Mark) -> Result<Object, ApiError> {
        let annotations = json!({
            DELETE_MACHINE: DeleteAnnotation::value_at(mark.at),
            NODE_WHEN_MARKED: mark.node.value(),
        });
        let patch = json!({"metadata": {"uid": machine.meta.uid, "annotations": annotations}});
        self.patch(Kind::Machine, &machine.meta, patch).await
    }

    pub async fn unmark(&self, machine: &Machine) -> Result<(), ApiError> {
        let patch = json!({"metadata": {"annotations": {DELETE_MACHINE: null, NODE_WHEN_MARKED: null}}});

        self.patch_if_unchanged(Kind::Machine, &machine.meta, patch)
            .await
            .map(drop)
    }

    pub async fn delete(&self, machine: &Machine) -> Result<(), ApiError> {
        self.delete_if_unchanged(Kind::Machine, &machine.meta).await
    }

    /// Notes where its VM now runs, whatever has become of the Machine.
    pub async fn touch(&self, machine: &Machine, host: &HostName, at: Timestamp) -> Result<(), ApiError> {
        let annotations = json!({SEEN_ON: format!("{host} {at:.0}")});
        let patch = json!({"metadata": {"uid": machine.meta.uid, "annotations": annotations}});
        self.patch(Kind::Machine, &machine.meta, patch).await.map(drop)
    }

    pub async fn set_provider_id(&self, node: &Node, id: &str) -> Result<(), ApiError> {
        let patch = json!({"spec": {"providerID": id}});
        self.patch_if_unchanged(Kind::Node, &node.meta, patch).await.map(drop)
    }

    /// Sets our `kept` and cluster-autoscaler's `scale-down-disabled`. `None` takes off what is ours of the two.
    pub async fn keep(&self, node: &Node, why: Option<&str>) -> Result<(), ApiError> {
        let mut annotations = json!({KEPT: why});
        if !matches!(node.scale_down_annotation, ScaleDownAnnotation::Foreign { .. }) {
            annotations[SCALE_DOWN_DISABLED] = json!(why.map(|_| "true"));
        }
        let patch = json!({"metadata": {"annotations": annotations}});
        self.patch_if_unchanged(Kind::Node, &node.meta, patch).await.map(drop)
    }
}
