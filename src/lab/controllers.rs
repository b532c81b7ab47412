//! Stand-ins for Cluster API, the Proxmox providers, IPAM and the kubelet. Each pass turns a view into writes.

mod deployment;
mod garbage;
mod ipam;
mod kubelet;
mod machine;
mod machine_set;
mod scheduler;
mod vm;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
pub use kubelet::node;
pub use machine::node_annotations;
use serde_json::{Map, Value, json};

use super::{
    kube::{Flavour, Object, Write},
    manifests::patched,
    pve::Pve,
};

/// Listed in this order, so that a mark is never older than the `replicas` that follows it.
pub const WATCHED: [&str; 11] = [
    "clusters",
    "machinedeployments",
    "machinesets",
    "machines",
    "proxmoxclusters",
    "proxmoxmachinetemplates",
    "proxmoxmachines",
    "inclusterippools",
    "ipaddressclaims",
    "nodes",
    "kubeadmconfigtemplates",
];

pub struct View {
    pub flavour: Flavour,
    /// Each kind in order of name, as lists come.
    pub objects: BTreeMap<&'static str, Vec<Arc<Value>>>,
    pub now: Timestamp,
}

impl View {
    pub fn all(&self, plural: &str) -> impl Iterator<Item = &Value> + Clone {
        self.objects[plural].iter().map(|object| &**object)
    }

    pub fn get(&self, plural: &str, name: &str) -> Option<&Value> {
        let sorted = &self.objects[plural];
        sorted
            .binary_search_by(|object| object.name().cmp(name))
            .ok()
            .map(|index| &*sorted[index])
    }

    fn is_paused(&self, object: &Value) -> bool {
        let cluster = self.get("clusters", object["spec"]["clusterName"].text());
        !object["metadata"]["annotations"]["cluster.x-k8s.io/paused"].is_null()
            || cluster.is_some_and(|cluster| cluster["spec"]["paused"] == true)
    }
}

/// What writes a Node's providerID.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ccm {
    /// The kubelet, from cloud-init. No topology labels.
    #[default]
    Kubelet,
    /// The Proxmox CCM with `provider: capmox`.
    Capmox,
    /// The Proxmox CCM as it comes.
    RegionAndVmid,
    Talos,
    Absent,
}

/// A Machine that a MachineSet deleted.
#[derive(Clone, Debug)]
pub struct Removed {
    pub name: String,
    pub group: String,
    pub marked: bool,
    /// A rollout was replacing its set.
    pub outdated: bool,
}

/// The stand-ins' settings, and what they have to report.
#[derive(Clone, Default)]
pub struct Controllers {
    pub ccm: Ccm,
    /// Real Cluster API and CAPMOX are running, so only IPAM and the kubelet stand in.
    pub real_managers: bool,
    /// So is the real IPAM provider.
    pub real_ipam: bool,
    /// Like a bootstrap provider other than kubeadm's, which leaves no taint for Cluster API to remove.
    pub no_startup_taint: bool,
    pub deployments_stopped: bool,
    /// Like a MachineSet controller that has yet to get to it.
    pub creation_stopped: bool,
    /// By group: why every pass of its MachineSet fails. It makes no Machine, and says so only in a condition.
    pub blocked: BTreeMap<String, &'static str>,
    /// Hosts that are up, and whose guests cannot reach the API server.
    pub cut_off: BTreeSet<String>,
    /// Like a drain that does not end.
    pub deletion_stopped: bool,
    /// Machines whose drain a PodDisruptionBudget blocks.
    pub undrainable: BTreeSet<String>,
    /// Machines of this Kubernetes version boot and never join.
    pub broken_version: Option<String>,
    /// Like the ten seconds for which CAPMOX keeps a machine after destroying its VM, and then destroys the id again.
    pub release_stopped: bool,
    pub vms_stopped: bool,
    pub kubelets_stopped: bool,
    /// Each VM has its full size before the next is scheduled, so that a burst cannot slip past the memory gate.
    pub instant_vms: bool,
    pub boot_time: Duration,
    pub deletion_time: Duration,
    /// A host's clones fail on the store's lock beyond this many at once.
    pub clone_lock_limit: Option<usize>,
    /// Each Machine whose VM was refused or failed, and why.
    pub refused: BTreeMap<String, String>,
    pub removed: Vec<Removed>,
    /// Machines whose deletion destroyed a guest of another name.
    pub destroyed_by_mistake: BTreeSet<String>,
    /// Machines whose deletion left their VM behind, on another host than CAPMOX asked.
    pub leaked: BTreeSet<String>,
    /// Machines that had a Node, and were destroyed without a drain.
    pub undrained: BTreeSet<String>,
    /// The Cluster's control plane says that it is externally managed.
    pub hosted_control_plane: bool,
    /// Like a cluster with no cloud controller manager, where a Node outlasts its VM.
    pub keeps_lost_nodes: bool,
    /// By ProxmoxMachine: its Machine's annotations when CAPMOX last looked for its VM.
    looked_at: BTreeMap<String, Map<String, Value>>,
    /// Guests whose Node has been made, which happens once.
    registered: BTreeSet<String>,
    serial: u64,
}

impl Controllers {
    pub fn pass(&mut self, view: &View, pve: &mut Pve) -> Vec<Write> {
        let mut writes = Vec::new();
        if !self.real_managers {
            deployment::reconcile(self, view, &mut writes);
            machine_set::reconcile(self, view, &mut writes);
            machine::reconcile(self, view, &mut writes);
            garbage::collect(self, view, &mut writes);
            vm::reconcile(self, view, pve, &mut writes);
        }
        if !self.real_ipam {
            ipam::reconcile(self, view, &mut writes);
        }
        kubelet::reconcile(self, view, pve, &mut writes);
        writes
    }

    /// Five letters that sort in no useful order.
    fn suffix(&mut self) -> String {
        self.serial += 1;
        let mixed = self.serial.wrapping_mul(2_654_435_761) % 20u64.pow(5);
        (0..5)
            .map(|place| b"bcdfghjklmnpqrstvwxz"[(mixed / 20u64.pow(place) % 20) as usize] as char)
            .collect()
    }
}

pub fn owned_by(object: Value, owner: &Value) -> Value {
    let reference = json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner.name(), "uid": owner["metadata"]["uid"], "controller": true});
    patched(object, &json!({"metadata": {"ownerReferences": [reference]}}))
}

/// A status write, unless it would change nothing.
fn set_status(writes: &mut Vec<Write>, plural: &str, object: &Value, status: Value) {
    if status
        .as_object()
        .unwrap()
        .iter()
        .any(|(key, value)| object["status"][key] != *value)
    {
        writes.push(Write::status(plural, object.name(), status));
    }
}

fn without_finalizers(plural: &str, object: &Value) -> Write {
    Write::patch(plural, object.name(), json!({"metadata": {"finalizers": null}}))
}
