//! The lab's API server, embedded or real, and the ways to reach it.

mod client;
mod embedded;
pub mod port_forward;
pub mod proxy;
mod real;
pub mod store;

pub use client::{ADMIN_TOKEN, Kube, http_client};
pub use embedded::Embedded;
pub use real::Real;
use serde_json::Value;

use super::neighbours::namespace_of;

/// Which API versions the lab speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Flavour {
    /// Cluster API v1beta2 and CAPMOX v1alpha2.
    #[default]
    Current,
    /// Cluster API v1beta1 and CAPMOX v1alpha1.
    Legacy,
    /// Cluster API v1beta1 and CAPPX v1beta1.
    Cappx,
}

/// Each custom kind's plural, name, and group's first label.
pub const KINDS: &[(&str, &str, &str)] = &[
    ("clusters", "Cluster", ""),
    ("machinedeployments", "MachineDeployment", ""),
    ("machinesets", "MachineSet", ""),
    ("machines", "Machine", ""),
    ("machinehealthchecks", "MachineHealthCheck", ""),
    ("machinedrainrules", "MachineDrainRule", ""),
    ("proxmoxclusters", "ProxmoxCluster", "infrastructure."),
    ("proxmoxmachinetemplates", "ProxmoxMachineTemplate", "infrastructure."),
    ("proxmoxmachines", "ProxmoxMachine", "infrastructure."),
    ("kubeadmconfigtemplates", "KubeadmConfigTemplate", "bootstrap."),
    ("talosconfigtemplates", "TalosConfigTemplate", "bootstrap."),
    ("rke2configtemplates", "RKE2ConfigTemplate", "bootstrap."),
    ("kthreesconfigtemplates", "KThreesConfigTemplate", "bootstrap."),
    ("k0sworkerconfigtemplates", "K0sWorkerConfigTemplate", "bootstrap."),
    // The provider knows nothing of this one.
    ("microk8sconfigtemplates", "MicroK8sConfigTemplate", "bootstrap."),
    ("inclusterippools", "InClusterIPPool", "ipam."),
    ("globalinclusterippools", "GlobalInClusterIPPool", "ipam."),
    ("ipaddressclaims", "IPAddressClaim", "ipam."),
    ("ipaddresses", "IPAddress", "ipam."),
    ("kamajicontrolplanes", "KamajiControlPlane", "controlplane."),
];

pub fn is_namespaced(plural: &str) -> bool {
    !matches!(
        plural,
        "nodes" | "globalinclusterippools" | "namespaces" | "persistentvolumes"
    )
}

/// The plural of an object's kind.
pub fn plural_of(object: &Value) -> String {
    let kind = object["kind"].as_str().unwrap().to_lowercase();
    if kind.ends_with('s') { kind + "es" } else { kind + "s" }
}

impl Flavour {
    pub fn api_version(self, plural: &str) -> String {
        let Some((_, _, prefix)) = KINDS.iter().find(|(known, ..)| *known == plural) else {
            let version = match plural {
                "events" => "events.k8s.io/v1",
                "leases" => "coordination.k8s.io/v1",
                _ => "v1",
            };
            return version.to_owned();
        };
        let version = match (*prefix, self) {
            _ if plural.ends_with("ippools") => "v1alpha2",
            _ if plural == "talosconfigtemplates" => "v1alpha3",
            ("infrastructure.", Self::Current) => "v1alpha2",
            ("infrastructure.", Self::Legacy) => "v1alpha1",
            (_, Self::Current) => "v1beta2",
            _ => "v1beta1",
        };
        format!("{prefix}cluster.x-k8s.io/{version}")
    }

    /// The path of a collection, in `lab1`'s namespace.
    pub fn path(self, plural: &str) -> String {
        self.path_in(Some("default"), plural)
    }

    /// Cluster API's kinds are listed over all namespaces, so that the neighbours' objects are among them.
    pub fn list_path(self, plural: &str) -> String {
        let is_custom = KINDS.iter().any(|(known, ..)| *known == plural);
        self.path_in((!is_custom).then_some("default"), plural)
    }

    pub fn path_in(self, namespace: Option<&str>, plural: &str) -> String {
        let version = self.api_version(plural);
        let namespace = namespace.filter(|_| is_namespaced(plural));
        let scope = namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        format!(
            "/{}/{version}{scope}/{plural}",
            if version == "v1" { "api" } else { "apis" }
        )
    }
}

/// One request that changes something.
#[derive(Clone, Debug)]
pub struct Write {
    pub method: &'static str,
    pub plural: String,
    /// What follows the collection's path.
    pub tail: String,
    pub body: Value,
}

impl Write {
    pub fn create(object: Value) -> Self {
        Self {
            method: "POST",
            plural: plural_of(&object),
            tail: String::new(),
            body: object,
        }
    }

    pub fn patch(plural: &str, name: &str, patch: Value) -> Self {
        Self {
            method: "PATCH",
            plural: plural.to_owned(),
            tail: format!("/{name}"),
            body: patch,
        }
    }

    pub fn status(plural: &str, name: &str, status: Value) -> Self {
        Self::patch(plural, &format!("{name}/status"), serde_json::json!({"status": status}))
    }

    pub fn delete(plural: &str, name: &str) -> Self {
        Self {
            method: "DELETE",
            ..Self::patch(plural, name, serde_json::json!({}))
        }
    }

    pub fn path(&self, flavour: Flavour) -> String {
        let created = || self.body["metadata"]["name"].text_or_empty();
        let name = self.tail.split(['/', '?']).nth(1).unwrap_or_else(created);
        flavour.path_in(Some(namespace_of(name)), &self.plural) + &self.tail
    }
}

/// Shorthand for the lab's own, trusted objects.
///
/// A misspelt field that read as empty would let a test pass, so a missing or mistyped one panics.
/// Where a field may be left out, the `_or_` forms say so. They still panic on the wrong type.
pub trait Object {
    fn name(&self) -> &str;
    fn text(&self) -> &str;
    fn number(&self) -> u64;
    fn list(&self) -> &[Value];
    fn text_or_empty(&self) -> &str;
    fn number_or_zero(&self) -> u64;
    fn list_or_empty(&self) -> &[Value];
    fn is_deleting(&self) -> bool;
    fn is_owned_by(&self, owner: &Value) -> bool;
}

impl Object for Value {
    #[track_caller]
    fn name(&self) -> &str {
        self["metadata"]["name"].text()
    }

    #[track_caller]
    fn text(&self) -> &str {
        required(self.as_str(), "text", self)
    }

    #[track_caller]
    fn number(&self) -> u64 {
        required(self.as_u64(), "a whole number", self)
    }

    #[track_caller]
    fn list(&self) -> &[Value] {
        required(self.as_array(), "a list", self).as_slice()
    }

    #[track_caller]
    fn text_or_empty(&self) -> &str {
        if self.is_null() { "" } else { self.text() }
    }

    #[track_caller]
    fn number_or_zero(&self) -> u64 {
        if self.is_null() { 0 } else { self.number() }
    }

    #[track_caller]
    fn list_or_empty(&self) -> &[Value] {
        if self.is_null() { &[] } else { self.list() }
    }

    fn is_deleting(&self) -> bool {
        !self["metadata"]["deletionTimestamp"].is_null()
    }

    fn is_owned_by(&self, owner: &Value) -> bool {
        self["metadata"]["ownerReferences"][0]["uid"] == owner["metadata"]["uid"]
    }
}

#[track_caller]
fn required<T>(read: Option<T>, expected: &str, field: &Value) -> T {
    match read {
        Some(read) => read,
        None if field.is_null() => panic!("expected {expected}, but the field is missing"),
        None => panic!("expected {expected}, but the field is {field}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    #[should_panic(expected = "expected a list, but the field is missing")]
    fn a_missing_field_is_not_read_as_empty() {
        json!({"holds": []})["hold"].list();
    }

    #[test]
    #[should_panic(expected = "expected a whole number, but the field is \"2\"")]
    fn a_field_that_may_be_left_out_must_still_have_its_type() {
        json!({"replicas": "2"})["replicas"].number_or_zero();
    }
}
