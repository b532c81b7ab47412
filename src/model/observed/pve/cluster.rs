//! What PVE says of the cluster as a whole.

use std::collections::BTreeMap;

use super::Store;
use crate::model::base::{ids::HostName, units::Bytes};

pub const LOWEST_VMID: u32 = 100;

/// `/cluster/resources`. Which guests exist, where, and their locks and tags are live; the rest lags.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resources {
    pub hosts: BTreeMap<HostName, ClusterHost>,
    pub guests: BTreeMap<u32, GuestRow>,
    /// The QEMU templates' ids, in PVE's order.
    pub templates: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterHost {
    pub offline: bool,
    pub ha_state: Option<String>,
    pub arch: Option<String>,
    pub stores: Vec<Store>,
    /// By SDN zone: the state that the host reports, such as `available`, `pending` or `error`.
    pub zones: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GuestRow {
    pub host: HostName,
    pub name: Option<String>,
    pub memory: Option<Bytes>,
    pub lock: Option<String>,
    pub tags: Vec<String>,
}

impl GuestRow {
    pub fn is_being_made(&self) -> bool {
        matches!(self.lock.as_deref(), Some("clone" | "create"))
    }

    /// PVE calls a guest with no name `VM 105`. A row's name lags, so that outlasts the clone's lock by seconds.
    pub fn shows_a_clone(&self, vmid: u32) -> bool {
        let has_a_stand_in_name = self.name == Some(format!("VM {vmid}"));
        self.is_being_made() || (self.lock.is_none() && has_a_stand_in_name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Quorum {
    Standalone,
    Cluster { quorate: bool },
}

/// Who has a say in corosync's quorum. PVE shows neither `two_node` nor an override of the expected votes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Votes {
    pub by_host: BTreeMap<HostName, u32>,
    pub qdevice: Option<QDevice>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QDevice {
    pub votes: u32,
    pub is_connected: bool,
}
