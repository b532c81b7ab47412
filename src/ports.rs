//! What the scaler needs from the outside, and what the adapters report to.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use jiff::Timestamp;

use crate::model::{
    base::{
        ids::{ClaimId, Digest, HostName, ObjectKey},
        labels::Labels,
    },
    observed::{
        claims::{Claim, Claims},
        inventory::{Change, Kind, Object},
        moves::SurveyedPod,
        node::Node,
        objects::{ControlPlane, ControlPlaneRef, Machine, MachineDeployment},
        pool::Extent,
        pve::VmLocation,
        removals::{Mark, PendingRemovals},
        replacements::Replacements,
    },
    resolve::pools::drafts::Draft,
};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    NotFound(String),
    /// The object changed since it was read, and nothing was written.
    #[error("{0}")]
    Conflict(String),
    /// RBAC does not allow it.
    #[error("{0}")]
    Forbidden(String),
    #[error("the API server does not accept our credentials")]
    Unauthorized,
    /// The server said no, and nothing was written.
    #[error("{0}")]
    Rejected(String),
    /// The server asks us to come back later. A 429 wrote nothing. With a 5xx, a write may have landed all the same.
    #[error("the API server is busy or still starting ({code})")]
    Busy { code: u16, retry_after: Option<Duration> },
    /// No answer that can be trusted: a write may or may not have landed.
    #[error("{0}")]
    Unknown(String),
}

pub type Reply<'a, T> = BoxFuture<'a, Result<T, ApiError>>;

/// One patch of a MachineDeployment. What is `None` stays as it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scaling<'a> {
    pub replicas: Option<u32>,
    pub pending: Option<&'a PendingRemovals>,
    pub replacements: Option<&'a Replacements>,
}

/// Direct access to Kubernetes. Every write but `mark` is conditional on the version of the object passed in.
pub trait ClusterApi: HostGroupApi + ClaimsApi + MovesApi {
    fn get<'a>(&'a self, kind: Kind, key: &'a ObjectKey) -> Reply<'a, Object>;
    /// The objects labelled as one MachineDeployment's, or all in the namespace.
    fn list<'a>(&'a self, kind: Kind, deployment: Option<&'a str>) -> Reply<'a, Vec<Object>>;
    fn scale<'a>(&'a self, deployment: &'a MachineDeployment, scaling: Scaling<'a>) -> Reply<'a, Object>;
    /// Sets our `delete-machine` annotation whatever has become of the Machine, and returns the Machine as it then is.
    fn mark<'a>(&'a self, machine: &'a Machine, mark: Mark) -> Reply<'a, Object>;

    fn unmark<'a>(&'a self, machine: &'a Machine) -> Reply<'a, ()>;
    fn delete<'a>(&'a self, machine: &'a Machine) -> Reply<'a, ()>;

    /// Notes where its VM now runs, whatever has become of the Machine.
    fn touch<'a>(&'a self, machine: &'a Machine, host: &'a HostName, at: Timestamp) -> Reply<'a, ()>;
    /// Sets our `kept` and cluster-autoscaler's `scale-down-disabled`. `None` takes off what is ours of the two.
    fn keep<'a>(&'a self, node: &'a Node, why: Option<&'a str>) -> Reply<'a, ()>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupWrite {
    Made,
    Updated,
    Unchanged,
}

/// The objects that we make for pools. None of these touches an object that we did not make.
pub trait HostGroupApi: Send + Sync {
    /// The MachineDeployments that are labelled as a pool's. Its source is not.
    fn list_groups<'a>(&'a self, pool: &'a str) -> Reply<'a, Vec<Object>>;

    /// Makes whatever is missing of a host group, and brings the rest in step with its source.
    fn write_group<'a>(&'a self, source: &'a MachineDeployment, draft: &'a Draft) -> Reply<'a, GroupWrite>;

    /// Brings only a host group's MachineDeployment in step.
    fn pass_on<'a>(
        &'a self,
        source: &'a MachineDeployment,
        group: &'a ObjectKey,
        extent: Extent,
    ) -> Reply<'a, GroupWrite>;

    /// Changes only what makes a host group's MachineSet adoptable by its source or a sibling.
    fn shield<'a>(&'a self, source: &'a ObjectKey, group: &'a ObjectKey) -> Reply<'a, GroupWrite>;

    /// Makes these labels ours on a host group's Machine, so that they outlast their removal from its template.
    fn label<'a>(&'a self, machine: &'a Machine, labels: &'a Labels) -> Reply<'a, ()>;

    /// Takes a topology's finalizer off a host group's MachineSet.
    fn unfinalize<'a>(&'a self, set: &'a ObjectKey) -> Reply<'a, ()>;

    /// Conditional on the version of the object passed in.
    fn delete_group<'a>(&'a self, group: &'a MachineDeployment) -> Reply<'a, ()>;

    /// Of a host group that is gone. A machine template takes its bootstrap template with it.
    fn delete_template<'a>(&'a self, kind: Kind, key: &'a ObjectKey) -> Reply<'a, ()>;

    /// Of the source's bootstrap template, whatever its kind.
    fn bootstrap_digest<'a>(&'a self, source: &'a MachineDeployment) -> Reply<'a, Option<Digest>>;
}

pub struct ClaimsEdit<'a> {
    pub added: Vec<(&'a ClaimId, &'a Claim)>,
    pub removed: Vec<&'a ClaimId>,
}

/// The Lease on which providers claim room.
pub trait ClaimsApi: Send + Sync {
    fn read_claims(&self) -> Reply<'_, Object>;

    /// Conditional on the version of `lease`. With none, it is conditional on there being no Lease.
    fn write_claims<'a>(&'a self, lease: Option<&'a Claims>, edit: ClaimsEdit<'a>) -> Reply<'a, Object>;
}

pub trait MovesApi: Send + Sync {
    /// Those of a Node's pods that can speak against replacing it.
    fn survey<'a>(&'a self, node: &'a str) -> Reply<'a, Vec<SurveyedPod>>;
    fn control_plane<'a>(&'a self, reference: &'a ControlPlaneRef) -> Reply<'a, ControlPlane>;
    /// Conditional on the version of the object passed in. `None` removes the annotation.
    fn annotate<'a>(&'a self, group: &'a MachineDeployment, key: &'a str, value: Option<String>) -> Reply<'a, Object>;
}

pub trait HostReader: Send + Sync {
    /// Reads these hosts and the cluster's guests again. The readings are published as usual.
    fn reread<'a>(&'a self, hosts: &'a [HostName]) -> BoxFuture<'a, ()>;

    /// The same for all that bears on destroying these VMs, in half the time.
    fn reread_vms<'a>(&'a self, vms: &'a [VmLocation]) -> BoxFuture<'a, ()>;
}

/// Takes in what the watches see.
pub trait Observer: Send + Sync {
    fn observe(&self, change: Change);
}

pub type Clock = Arc<dyn Fn() -> Timestamp + Send + Sync>;

/// Told the duration and success of each request to Kubernetes or PVE.
pub type RequestHook = Arc<dyn Fn(Duration, bool) + Send + Sync>;
