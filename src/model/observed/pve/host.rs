//! What one host says of itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use super::{HeldDevices, PciRequest, Reading, Storage};
use crate::model::base::units::Bytes;

#[derive(Clone, Debug, Default)]
pub struct HostReadings {
    pub usage: Reading<HostUsage>,
    pub storage: Reading<Storage>,
    pub bridges: Reading<Vec<Bridge>>,
    /// The least that ZFS has had in its cache in the last minutes. Before version 9, PVE does not say.
    pub zfs_cache: Reading<Option<Bytes>>,
    /// By store: the volumes that are ISO images. Only stores that a template's drives name are read.
    pub iso_images: BTreeMap<String, Reading<BTreeSet<String>>>,
    /// The PCI mappings with an entry that does not match this host's hardware. No VM with one starts here.
    pub stale_mappings: Reading<BTreeSet<String>>,
    /// By SDN zone that is in error here: its vnets that are up all the same.
    pub sound_vnets: BTreeMap<String, Reading<BTreeSet<String>>>,
    /// What it is doing now. They are read only for `drain`.
    pub tasks: Reading<Vec<Task>>,
    /// By VMID, on a host where a group needs a mapped device.
    pub held_devices: BTreeMap<u32, HeldDevices>,
}

impl HostReadings {
    /// What a running VM holds, if its configuration has been read since it started.
    pub fn devices_of(&self, vmid: u32) -> Option<&[PciRequest]> {
        let guest = self
            .usage
            .get()?
            .guests
            .get(&vmid)
            .filter(|guest| guest.may_hold_devices())?;
        let held = self.held_devices.get(&vmid).filter(|held| held.pid == guest.pid)?;
        held.requests.get().map(Vec::as_slice)
    }

    /// The rest is not asked of a host whose guests cannot be read.
    pub fn was_tried(&self) -> bool {
        self.usage.error.is_some() || (self.usage.was_tried() && self.storage.was_tried() && self.bridges.was_tried())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    /// Such as `vzdump` or `qmclone`.
    pub kind: String,
    /// A VMID or a store, if it is about one.
    pub subject: Option<String>,
}

impl Task {
    /// Somebody has a window open, which a reboot merely closes.
    pub fn is_a_console(&self) -> bool {
        ["vncproxy", "vncshell", "termproxy", "spiceproxy", "spiceshell"].contains(&self.kind.as_str())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostUsage {
    pub total: Bytes,
    pub used: Bytes,
    pub cpus: u32,
    pub guests: BTreeMap<u32, Guest>,
}

impl HostUsage {
    pub fn running(&self) -> impl Iterator<Item = &Guest> {
        self.guests.values().filter(|guest| guest.running)
    }
}

/// The boot disk's size for each guest that is not being made.
pub fn boot_disks(guests: &BTreeMap<u32, Guest>) -> BTreeMap<u32, Bytes> {
    let finished = guests.iter().filter(|(_, guest)| !guest.being_made);
    finished.map(|(vmid, guest)| (*vmid, guest.disk)).collect()
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guest {
    pub name: String,
    pub container: bool,
    pub template: bool,
    pub running: bool,
    /// Its process on the host, while it runs.
    pub pid: Option<u32>,
    /// It is locked for cloning or creation.
    pub being_made: bool,
    pub memory: Bytes,
    /// What it really occupies on the host, where PVE says.
    pub resident: Option<Bytes>,
    pub vcpus: u32,
    /// PVE lists its `cpus` as something other than an integer, such as `"0.5"` for a container's `cpulimit`.
    pub has_odd_cpus: bool,
    pub disk: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Bridge {
    pub name: String,
    pub kind: BridgeKind,
    pub active: bool,
    pub vlan_aware: bool,
    pub ports: Vec<String>,
    /// The VLANs that it carries. Empty means all.
    pub vlans: Vec<RangeInclusive<u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BridgeKind {
    Linux,
    Ovs,
    Vnet,
}
