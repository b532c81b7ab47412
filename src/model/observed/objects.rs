//! What we keep of Cluster API's objects, whatever their API version.

use std::{ops::RangeInclusive, sync::Arc};

use jiff::Timestamp;

use super::{
    last_node::LastNode,
    removals::{DeleteAnnotation, NodeWhenMarked, PendingRemovals},
    replacements::Replacements,
};
use crate::model::base::{
    ids::{Digest, HostName, ObjectKey, Uid},
    labels::{Labels, Taint},
    selector::Selector,
};

/// Cluster API puts these on MachineSets and Machines.
pub const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";
pub const DEPLOYMENT_LABEL: &str = "cluster.x-k8s.io/deployment-name";

pub const CONTROL_PLANE_LABEL: &str = "cluster.x-k8s.io/control-plane";
/// A ClusterClass's topology puts this on each MachineSet that has its label.
pub const TOPOLOGY_FINALIZER: &str = "machineset.topology.cluster.x-k8s.io";

/// On a Machine whose VM has migrated, as `<host> <time>`. Any change to a Machine makes CAPMOX look for its VM again.
pub const SEEN_ON: &str = "pve-autoscaler/seen-on";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObjectMeta {
    pub key: ObjectKey,
    pub uid: Uid,
    /// Kept only where a write needs it. Without it, an update to a field that we do not read compares equal.
    pub resource_version: Option<String>,
    /// By its API server's clock. `World::age_of` allows for that.
    pub created: Timestamp,
    pub deleting: bool,
    /// The controlling owner.
    pub owner: Option<Uid>,
    /// Why the rest of the object could not be read.
    pub unreadable: Option<String>,
}

impl ObjectMeta {
    /// Of two versions of one object, the later has the higher number.
    pub fn version_number(&self) -> Option<u128> {
        self.resource_version.as_ref()?.parse().ok()
    }
    pub fn name(&self) -> &str {
        &self.key.name
    }

    pub fn why_unreadable(&self) -> Option<String> {
        Some(format!("{} cannot be read: {}", self.name(), self.unreadable.as_ref()?))
    }

    pub fn is_owned_by(&self, owner: &Self) -> bool {
        self.owner.as_ref() == Some(&owner.uid)
    }
}

/// A reference to an object whose kind can vary.
#[derive(Clone, Debug, PartialEq)]
pub struct ObjectRef {
    pub kind: String,
    pub key: ObjectKey,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cluster {
    pub meta: ObjectMeta,
    pub paused: bool,
    /// Its `spec.paused` also stops the controllers of its MachineDeployments and MachineSets. Its annotation does not.
    pub pauses_its_objects: bool,
    pub proxmox_cluster: Option<ObjectKey>,
    pub control_plane: Option<ControlPlaneRef>,
    /// The entries of its topology that set `replicas`. The topology controller would undo any change of ours to those.
    pub fixed_replicas: Vec<String>,
}

/// The stub that stands for the control plane of a cluster which Cluster API did not make. A released format.
pub const ATTACHED_CONTROL_PLANE: &str = "AttachedControlPlane";

impl Cluster {
    pub fn is_attached(&self) -> bool {
        self.control_plane
            .as_ref()
            .is_some_and(|reference| reference.kind == ATTACHED_CONTROL_PLANE)
    }
}

/// It can be of any kind.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ControlPlaneRef {
    pub group: String,
    pub kind: String,
    pub name: String,
}

/// What a Cluster's control plane object says.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ControlPlane {
    #[default]
    Unread,
    /// It is externally managed, or of a kind that we may not read.
    Hosted,
    /// It is not externally managed, or it is gone.
    NotHosted,
    Deleting,
}

/// The part of a Machine template whose change makes Cluster API roll out new Machines.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MachineTemplateSpec {
    pub infrastructure: Option<ObjectRef>,
    pub bootstrap: Option<ObjectRef>,
    pub bootstrap_secret: Option<String>,
    pub version: Option<String>,
    pub failure_domain: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MachineDeployment {
    pub meta: ObjectMeta,
    pub generation: i64,
    /// Its controller has seen the current spec.
    pub observed: bool,
    pub cluster: ObjectKey,
    pub labels: Labels,
    pub annotations: Labels,
    pub pending_removals: PendingRemovals,
    pub replacements: Replacements,
    pub last_node: Option<Arc<LastNode>>,
    /// Of all that a pool's source and its host groups have in common. Only those have one.
    pub settings_digest: Option<Digest>,
    pub replicas: u32,
    pub paused: bool,
    /// It has the `paused` annotation. With only `spec.paused`, its controller still passes `replicas` on.
    pub controller_paused: bool,
    pub template_spec: MachineTemplateSpec,
    pub scheduler_hints: SchedulerHints,
    pub selector: Selector,
    /// Its template's, and the withheld ones.
    pub machine_labels: Labels,
    /// Of a host group: those that we put on its Machines ourselves.
    pub withheld_labels: Labels,
    pub machine_taints: Vec<Taint>,
    pub rollout_after: Option<Timestamp>,
    pub strategy: Strategy,
    /// Its entry in the Cluster's topology.
    pub topology_name: Option<String>,
    /// The tool that keeps it in step with a manifest.
    pub tool: Option<Tool>,
    /// Those of our settings that were put on it with `kubectl`, and come from no manifest.
    pub annotated_by_hand: Vec<&'static str>,
    /// Field managers that own `spec.replicas`.
    pub replica_managers: Vec<FieldManager>,
    /// Each time that another manager took `replicas` from us since we started.
    pub resets: Vec<ReplicasReset>,
}

impl MachineDeployment {
    /// Machines that a rollout adds before it removes any. The new MachineSet never has more than `replicas`.
    pub fn surge(&self) -> u32 {
        if self.strategy.on_delete {
            return 0;
        }
        self.strategy.max_surge(self.replicas).min(self.replicas)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Tool {
    Flux,
    #[strum(serialize = "Argo CD")]
    ArgoCd,
    Helm,
    Terraform,
}

/// How fast Machines may be replaced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Strategy {
    /// Only when somebody deletes them.
    pub on_delete: bool,
    pub surge: Amount,
    pub unavailable: Amount,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Count(u32),
    Percent(u32),
}

/// Cluster API's defaults.
impl Default for Strategy {
    fn default() -> Self {
        Self {
            on_delete: false,
            surge: Amount::Count(1),
            unavailable: Amount::Count(0),
        }
    }
}

impl Strategy {
    /// A percentage of `size` is rounded up.
    pub fn max_surge(self, size: u32) -> u32 {
        match self.surge {
            Amount::Count(count) => count,
            Amount::Percent(percent) => percent.saturating_mul(size).div_ceil(100),
        }
    }

    /// A percentage is rounded down. Where nothing could move otherwise, Cluster API allows one.
    pub fn max_unavailable(self, size: u32) -> u32 {
        let allowed = match self.unavailable {
            Amount::Count(count) => count,
            Amount::Percent(percent) => percent.saturating_mul(size) / 100,
        };
        allowed.max(u32::from(self.max_surge(size) == 0))
    }
}

/// What CAPPX's scheduler reads from the annotations that a Machine template passes on to each ProxmoxMachine.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SchedulerHints {
    /// A regular expression for the hosts' names.
    pub host_pattern: Option<String>,
    pub vmid_range: Option<RangeInclusive<u32>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FieldManager {
    pub name: String,
    /// It uses server-side apply, so it will assert its value again.
    pub applies: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ReplicasReset {
    pub at: Timestamp,
    pub manager: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MachineSet {
    pub meta: ObjectMeta,
    pub replicas: u32,
    pub observed_replicas: u32,
    /// Its controller has seen the current spec.
    pub observed: bool,
    pub paused: bool,
    /// Why its controller makes no Machine, in Cluster API's words.
    pub blocked: Option<String>,
    pub template_spec: MachineTemplateSpec,
    pub deployment_label: Option<String>,
    /// It has a topology's finalizer and not its label, so nothing will ever take that finalizer off.
    pub has_stray_finalizer: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    pub meta: ObjectMeta,
    pub cluster: ObjectKey,
    /// Its name is also the VM's, and usually the Node's.
    pub proxmox_machine: Option<ObjectKey>,
    pub provider_id: Option<Arc<str>>,
    pub node_ref: Option<Arc<str>>,
    pub delete_annotation: Option<DeleteAnnotation>,
    /// Missing beside a mark that version 0.1.0 wrote.
    pub node_when_marked: Option<NodeWhenMarked>,
    pub labels: Arc<Labels>,
    pub control_plane: bool,
    /// A condition, such as disk pressure, makes Cluster API prefer it when it scales down.
    pub unhealthy: bool,
    /// It is being updated in place, which makes Cluster API prefer it even more.
    pub is_updating: bool,
    /// Cluster API has noticed that the Node of its `nodeRef` is gone.
    pub node_is_gone: bool,
    /// The pods that a PodDisruptionBudget keeps its drain from evicting, in Cluster API's words.
    pub drain_blocked: Option<String>,
    /// Its operator has told Cluster API not to drain it.
    pub skips_drain: bool,
    /// Its `deletionTimestamp`, by its API server's clock.
    pub deleting_since: Option<Timestamp>,
    /// The value of [`SEEN_ON`], with the time by the management cluster's clock.
    pub seen_on: Option<(HostName, Timestamp)>,
    pub deployment_label: Option<String>,
    pub failure: Option<Failure>,
}

/// Why a Machine failed. The names become a metric label in cluster-autoscaler.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::IntoStaticStr)]
#[strum(const_into_str)]
pub enum FailureCode {
    InsufficientMemory,
    #[strum(serialize = "NoFreeVMID")]
    NoFreeVmid,
    TemplateNotFound,
    BootstrapFailed,
    #[strum(serialize = "VMIDConflict")]
    VmidConflict,
    #[strum(serialize = "VMNotCreated")]
    NoVm,
    #[strum(serialize = "MachineNotCreated")]
    NoMachine,
    #[strum(serialize = "ProvisioningFailed")]
    Other,
}

impl FailureCode {
    pub fn is_out_of_resources(self) -> bool {
        matches!(self, Self::InsufficientMemory | Self::NoFreeVmid)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub code: FailureCode,
    pub message: String,
}

/// A pool of the in-cluster IPAM provider.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum IpPoolRef {
    InCluster(ObjectKey),
    Global(ObjectKey),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct IpPool {
    pub meta: ObjectMeta,
    /// `None` until the IPAM provider has counted them.
    pub addresses: Option<AddressCounts>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AddressCounts {
    pub total: i64,
    pub free: i64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct IpAddressClaim {
    pub meta: ObjectMeta,
    /// The pool that gave it an address.
    pub bound_to: Option<IpPoolRef>,
}
