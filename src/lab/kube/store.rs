//! As much of an API server's behaviour as the provider and the stand-ins rely on, with no I/O.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Flavour, KINDS, Object, is_namespaced};

const HISTORY: usize = 4096;

#[derive(Clone)]
pub struct Event {
    pub version: u64,
    pub plural: String,
    pub kind: &'static str,
    pub object: Arc<Value>,
}

#[derive(Clone, Default)]
pub struct Store {
    pub flavour: Flavour,
    objects: BTreeMap<String, BTreeMap<String, Arc<Value>>>,
    pub version: u64,
    pub history: VecDeque<Event>,
}

pub struct Target<'a> {
    pub plural: &'a str,
    namespace: Option<&'a str>,
    name: Option<&'a str>,
    status: bool,
    /// One requirement, such as `metadata.namespace!=default`.
    field_selector: Option<String>,
}

impl Target<'_> {
    pub fn covers(&self, object: &Value) -> bool {
        let is_selected = |(left, value): (&str, &str)| {
            let field = left.trim_end_matches('!');
            let found = field.split('.').fold(object, |parent, key| &parent[key]);
            (found.text_or_empty() == value) != left.ends_with('!')
        };
        let requirement = self
            .field_selector
            .as_deref()
            .filter(|selector| !selector.contains(','));
        let is_in_namespace = |namespace| object["metadata"]["namespace"] == namespace;
        self.namespace.is_none_or(is_in_namespace)
            && requirement
                .and_then(|text| text.split_once('='))
                .is_none_or(is_selected)
    }
}

pub type Reply = (u16, Value);

pub fn failure(code: u16, message: &str) -> Reply {
    let reason = match code {
        403 => "Forbidden",
        404 => "NotFound",
        409 => "Conflict",
        410 => "Expired",
        _ => "",
    };
    (
        code,
        json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "reason": reason, "message": message}),
    )
}

pub fn parameter(uri: &str, name: &str) -> Option<String> {
    url::form_urlencoded::parse(uri.split_once('?')?.1.as_bytes())
        .find(|(key, _)| key == name)
        .map(|(_, value)| value.into_owned())
}

/// A JSON merge patch.
pub fn merge(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else {
        return target.clone_from(patch);
    };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in fields {
        if value.is_null() {
            target.as_object_mut().unwrap().remove(key);
        } else {
            merge(&mut target[key], value);
        }
    }
}

impl Store {
    pub fn new(flavour: Flavour) -> Self {
        Self {
            flavour,
            version: 1,
            ..Self::default()
        }
    }

    pub fn all(&self, plural: &str) -> impl Iterator<Item = &Arc<Value>> {
        self.objects.get(plural).into_iter().flat_map(BTreeMap::values)
    }

    pub fn get(&self, plural: &str, name: &str) -> Option<&Arc<Value>> {
        self.objects.get(plural)?.get(name)
    }

    /// Any built-in resource exists, so that a real cluster-autoscaler can list what it likes.
    pub fn target<'a>(&self, uri: &'a str) -> Option<Target<'a>> {
        let parts: Vec<&str> = uri.split('?').next()?.split('/').skip(1).collect();
        let (version, rest) = match parts.as_slice() {
            ["api", version, rest @ ..] => (version.to_string(), rest),
            ["apis", group, version, rest @ ..] => (format!("{group}/{version}"), rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (Some(*namespace), rest),
            _ => (None, rest),
        };
        let target = Target {
            plural: rest.first()?,
            namespace,
            name: rest.get(1).copied(),
            status: rest.get(2) == Some(&"status"),
            field_selector: parameter(uri, "fieldSelector"),
        };
        (!version.contains("x-k8s.io") || self.flavour.api_version(target.plural) == version).then_some(target)
    }

    pub fn handle(&mut self, method: &str, uri: &str, body: &Value, now: Timestamp) -> Reply {
        let Some(target) = self.target(uri) else {
            return self.discovery(uri.split('?').next().unwrap_or_default());
        };
        let manager = parameter(uri, "fieldManager").unwrap_or_else(|| "lab".to_owned());
        let visible = |object: &&Arc<Value>| target.covers(object);
        let Some(name) = target.name else {
            if method == "POST" {
                return self.create(&target, body.clone(), &manager, now);
            }
            let selector = parameter(uri, "labelSelector");
            let selected = |object: &&Arc<Value>| {
                let labels = &object["metadata"]["labels"];
                let mut requirements = selector.iter().flat_map(|selector| selector.split(','));
                requirements.all(|requirement| match requirement.split_once('=') {
                    Some((key, value)) => labels[key] == value,
                    None => !labels[requirement].is_null(),
                })
            };
            let start = parameter(uri, "continue").unwrap_or_default();
            let (version, after) = start
                .split_once('/')
                .map_or((self.version.to_string(), ""), |(at, name)| (at.to_owned(), name));
            let mut rest = self
                .all(target.plural)
                .filter(visible)
                .filter(selected)
                .skip_while(|object| object.name() <= after);
            let limit = parameter(uri, "limit")
                .and_then(|limit| limit.parse().ok())
                .unwrap_or(usize::MAX);
            let items: Vec<_> = rest.by_ref().take(limit).collect();
            let next = rest
                .next()
                .and(items.last())
                .map(|last| format!("{version}/{}", last.name()))
                .unwrap_or_default();
            let mut list = json!({"metadata": {"resourceVersion": version, "continue": next}, "items": items});
            if target.plural == "pods" {
                // cluster-autoscaler cannot decode this one list without being told its kind.
                (list["kind"], list["apiVersion"]) = ("PodList".into(), "v1".into());
            } else if let Some(first) = items.first() {
                (list["kind"], list["apiVersion"]) = (
                    format!("{}List", first["kind"].text()).into(),
                    first["apiVersion"].clone(),
                );
            }
            return (200, list);
        };
        let Some(old) = self.get(target.plural, name).filter(visible).cloned() else {
            return failure(404, &format!("{} \"{name}\" not found", target.plural));
        };
        let expected = if method == "DELETE" {
            &body["preconditions"]
        } else {
            &body["metadata"]
        };
        if ["resourceVersion", "uid"]
            .iter()
            .any(|key| !expected[key].is_null() && expected[key] != old["metadata"][key])
        {
            return failure(409, "the object has been modified");
        }
        let mut new = (*old).clone();
        match method {
            "PATCH" | "PUT" => {
                if method == "PUT" {
                    new = body.clone();
                }
                merge(&mut new, body);
                // The status is a subresource of its own.
                if target.status {
                    let status = new["status"].take();
                    new = (*old).clone();
                    new["status"] = status;
                } else {
                    merge(&mut new, &json!({"status": null}));
                    merge(&mut new, &json!({"status": old["status"]}));
                }
            }
            "DELETE" if !old.is_deleting() => new["metadata"]["deletionTimestamp"] = format!("{now:.0}").into(),
            _ => {}
        }
        if new == *old {
            return (200, new);
        }
        if new["spec"] != old["spec"] || new.is_deleting() != old.is_deleting() {
            new["metadata"]["generation"] = (old["metadata"]["generation"].number() + 1).into();
        }
        if new["spec"]["replicas"] != old["spec"]["replicas"] {
            own_replicas(&mut new, &manager);
        }
        let gone = new.is_deleting() && new["metadata"]["finalizers"].list_or_empty().is_empty();
        (
            200,
            self.commit(target.plural, if gone { "DELETED" } else { "MODIFIED" }, new),
        )
    }

    fn create(&mut self, target: &Target<'_>, mut object: Value, manager: &str, now: Timestamp) -> Reply {
        if target.plural == "selfsubjectaccessreviews" {
            return (201, json!({"status": {"allowed": true}}));
        }
        let generated = format!("{}{}", object["metadata"]["generateName"].text_or_empty(), self.version);
        let name = object["metadata"]["name"].as_str().map_or(generated, String::from);
        if self.get(target.plural, &name).is_some() {
            return failure(409, &format!("{} \"{name}\" already exists", target.plural));
        }
        let uid = format!("00000000-0000-4000-8000-{:012}", self.version);
        let metadata = json!({"name": name, "namespace": target.namespace, "uid": uid, "generation": 1, "creationTimestamp": format!("{now:.0}")});
        merge(&mut object, &json!({"metadata": metadata}));
        if KINDS.iter().any(|(plural, ..)| *plural == target.plural) {
            merge(&mut object, &json!({"status": null}));
        }
        if !object["spec"]["replicas"].is_null() {
            own_replicas(&mut object, manager);
        }
        (201, self.commit(target.plural, "ADDED", object))
    }

    /// Stores an object as it is, with a new version.
    pub fn commit(&mut self, plural: &str, kind: &'static str, mut object: Value) -> Value {
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        let (shared, objects) = (
            Arc::new(object.clone()),
            self.objects.entry(plural.to_owned()).or_default(),
        );
        if kind == "DELETED" {
            objects.remove(object.name());
        } else {
            objects.insert(object.name().to_owned(), shared.clone());
        }
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(Event {
            version: self.version,
            plural: plural.to_owned(),
            kind,
            object: shared,
        });
        object
    }

    /// What happened after a version, or `None` if that is no longer known.
    pub fn since(&self, version: u64) -> Option<impl Iterator<Item = &Event>> {
        let missed = usize::try_from(self.version.saturating_sub(version)).ok()?;
        Some(self.history.range(self.history.len().checked_sub(missed)?..))
    }

    fn discovery(&self, path: &str) -> Reply {
        let built_in = [
            ("nodes", "Node", ""),
            ("persistentvolumes", "PersistentVolume", ""),
            ("persistentvolumeclaims", "PersistentVolumeClaim", ""),
            ("events", "Event", ""),
            ("configmaps", "ConfigMap", ""),
            ("leases", "Lease", ""),
        ];
        let kinds = || {
            KINDS
                .iter()
                .chain(&built_in)
                .map(|(plural, kind, _)| (self.flavour.api_version(plural), *plural, *kind))
        };
        let describe = |(_, plural, kind): (String, &str, &str)| {
            let verbs = ["get", "list", "watch", "create", "patch", "delete"];
            json!({"name": plural, "singularName": kind.to_lowercase(), "kind": kind, "namespaced": is_namespaced(plural), "verbs": verbs})
        };
        let version = path.trim_start_matches("/apis/").trim_start_matches("/api/");
        let resources: Vec<_> = kinds().filter(|(served, ..)| served == version).map(describe).collect();
        let mut groups: BTreeMap<String, BTreeMap<String, Value>> = BTreeMap::new();
        for (full, ..) in kinds() {
            if let Some((group, version)) = full.split_once('/') {
                groups
                    .entry(group.to_owned())
                    .or_default()
                    .insert(full.clone(), json!({"groupVersion": full, "version": version}));
            }
        }
        let group = |name: &str| {
            let versions = Vec::from_iter(groups[name].values());
            json!({"kind": "APIGroup", "name": name, "versions": versions, "preferredVersion": versions.last()})
        };
        match path {
            "/version" => (200, json!({"major": "1", "minor": "34", "gitVersion": "v1.34.0-lab"})),
            "/api" => (200, json!({"kind": "APIVersions", "versions": ["v1"]})),
            "/apis" => {
                let all = Vec::from_iter(groups.keys().map(|name| group(name)));
                (200, json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": all}))
            }
            _ if groups.contains_key(version) => (200, group(version)),
            _ if resources.is_empty() => failure(404, "the server could not find the requested resource"),
            _ => (
                200,
                json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": version, "resources": resources}),
            ),
        }
    }
}

fn own_replicas(object: &mut Value, manager: &str) {
    object["metadata"]["managedFields"] =
        json!([{"manager": manager, "operation": "Update", "fieldsV1": {"f:spec": {"f:replicas": {}}}}]);
}
