//! What we keep of the workload cluster's Nodes.

use std::sync::Arc;

use super::objects::ObjectMeta;
use crate::model::base::labels::{Labels, Taint};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub meta: ObjectMeta,
    pub provider_id: Option<Arc<str>>,
    pub system_uuid: Option<String>,
    pub ready: bool,
    /// We have seen it ready.
    pub was_ready: bool,
    /// Its `Ready` condition has changed since it registered, so it may have been ready while we were not looking.
    pub readiness_has_changed: bool,
    /// Its kubelet has stopped reporting, so its `Ready` condition is `Unknown`.
    pub is_silent: bool,
    /// It has Cluster API's start-up taint, which goes once Cluster API has matched it to its Machine.
    pub awaits_capi: bool,
    /// It has the taint that a cloud controller manager removes.
    pub awaits_ccm: bool,
    /// It has cluster-autoscaler's annotation `scale-down-disabled`.
    pub scale_down_disabled: bool,
    /// Without the hostname, so that Nodes of one kind share the map.
    pub labels: Arc<Labels>,
    pub taints: Vec<Taint>,
    pub capacity: Arc<Labels>,
    pub allocatable: Arc<Labels>,
}

impl Node {
    /// Whether its kubelet is up and has said what it has room for.
    pub fn has_reported(&self) -> bool {
        self.ready && self.allocatable.contains_key("memory")
    }
}
