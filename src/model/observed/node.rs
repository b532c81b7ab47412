//! What we keep of the workload cluster's Nodes.

use std::sync::Arc;

use super::objects::ObjectMeta;
use crate::model::base::labels::{Labels, Taint};

pub const HOSTNAME: &str = "kubernetes.io/hostname";
/// The one field that a node affinity can select by. Here it counts as a label.
pub const NAME_FIELD: &str = "metadata.name";

/// With `"true"`, cluster-autoscaler neither drains nor removes the Node.
pub const SCALE_DOWN_DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
/// Beside a [`SCALE_DOWN_DISABLED`] that we set, as `<reason>: <message>`. A released format.
pub const KEPT: &str = "pve-autoscaler/kept";

/// Who has set [`SCALE_DOWN_DISABLED`] on a Node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ScaleDownAnnotation {
    #[default]
    Absent,
    Ours,
    Foreign {
        disables: bool,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub meta: ObjectMeta,
    pub provider_id: Option<Arc<str>>,
    pub system_uuid: Option<String>,
    pub kubelet_version: Option<Arc<str>>,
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
    /// cluster-autoscaler has tainted it as unneeded, or as about to be deleted.
    pub is_unneeded: bool,
    pub scale_down_annotation: ScaleDownAnnotation,
    /// The value of [`KEPT`].
    pub kept: Option<String>,
    pub discards_local_volumes: bool,
    /// Its [`HOSTNAME`] label, which is usually its name.
    pub hostname: Option<Arc<str>>,
    /// Without the hostname, so that Nodes of one kind share the map.
    pub labels: Arc<Labels>,
    pub taints: Vec<Taint>,
    pub capacity: Arc<Labels>,
    pub allocatable: Arc<Labels>,
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&str> {
        match key {
            HOSTNAME => Some(self.hostname.as_deref().unwrap_or(self.meta.name())),
            NAME_FIELD => Some(self.meta.name()),
            _ => self.labels.get(key).map(String::as_str),
        }
    }
    /// Whether its kubelet is up and has said what it has room for.
    pub fn has_reported(&self) -> bool {
        self.ready && self.allocatable.contains_key("memory")
    }
}
