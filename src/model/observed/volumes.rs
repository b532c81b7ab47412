//! What we keep of the workload cluster's PersistentVolumes and their claims.

use super::objects::ObjectMeta;
use crate::model::base::{ids::ObjectKey, selector::Selector};

/// On a pool's source, a group or a Node. With `"true"`, the data on its Nodes' own disks may be destroyed.
pub const DISCARD_LOCAL_VOLUMES: &str = "pve-autoscaler/discard-local-volumes";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volume {
    pub meta: ObjectMeta,
    /// `None` if it has never held data, or its data is only waiting to be deleted.
    pub claim: Option<ObjectKey>,
    /// Its claim is gone, and its reclaim policy keeps the data.
    pub is_retained: bool,
    /// It is a `local` or `hostPath` volume: a path on the Node itself.
    pub is_a_path: bool,
    /// A Node must match one of these to reach it. With none, any Node can.
    pub affinity: Vec<Selector>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct VolumeClaim {
    pub meta: ObjectMeta,
    /// A pod owns it, so it is deleted with that pod.
    pub is_ephemeral: bool,
}
