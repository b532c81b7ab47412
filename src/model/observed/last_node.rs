//! What a group's last real Node had. A released format: it must go on being read.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::base::{ids::Digest, labels::Labels};

/// On a pool's source, or on a group that is no host group: a [`LastNode`] as JSON.
pub const LAST_NODE: &str = "pve-autoscaler/last-node";

/// Room for about a hundred kinds of device.
pub const LONGEST_LAST_NODE_BYTES: usize = 8 << 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastNode {
    /// Of the size that the machine template asks for.
    pub size: Digest,
    /// Of the PVE template's configuration.
    pub template: Digest,
    /// Of whatever sets up the kubelet.
    pub bootstrap: Digest,
    /// When one of those three last changed, by the workload cluster's clock. An older Node was made in another way.
    pub since: Timestamp,
    /// The PVE template that the Node was cloned from, as `HOST/VMID`. In a pool that can be a copy.
    pub from: String,
    /// Without its devices. Empty until a Node of this size and template has been seen.
    pub capacity: Labels,
    /// The same, and also empty until a Node of this bootstrap has been seen.
    pub allocatable: Labels,
    /// Its extended resources, such as `nvidia.com/gpu`.
    pub devices: Labels,
}

impl LastNode {
    /// One that cannot be read is as good as none, and the next Node replaces it.
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(Some(text).filter(|text| text.len() <= LONGEST_LAST_NODE_BYTES)?).ok()
    }
}
