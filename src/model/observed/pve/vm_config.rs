//! The configuration of one VM or template.

use std::collections::BTreeMap;

use super::PciRequest;
use crate::model::base::{ids::Digest, units::Bytes};

/// What PVE gives a VM whose configuration names no memory, as a clone's does at first.
pub const DEFAULT_MEMORY: Bytes = Bytes::mib(512);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct VmConfig {
    /// Of all that a guest could notice. A template that is built anew has another UUID, and so another digest.
    pub digest: Digest,
    pub template: bool,
    pub memory: Bytes,
    pub sockets: u32,
    pub cores: u32,
    /// The volumes that a clone copies, in boot order.
    pub disks: Vec<Disk>,
    pub isos: Vec<AttachedIso>,
    /// By key, such as `net0`.
    pub nics: BTreeMap<String, Nic>,
    /// It cannot be deleted.
    pub protected: bool,
    /// The least memory that ballooning may leave it.
    pub balloon: Option<Bytes>,
    /// How many of its vCPUs are plugged in at the start.
    pub plugged_vcpus: Option<u32>,
    /// Its `boot` is a list of devices, `order=scsi0;net0`, and neither absent nor in the old form, `c`.
    pub has_boot_order: bool,
    /// The keys that name a PCI or USB device, or a disk, by its address on the host.
    pub raw_devices: Vec<String>,
    pub pci: Vec<PciRequest>,
    /// The drive that is the host's own CD-ROM drive.
    pub physical_cdrom: Option<String>,
    /// Its `memory` is written as `current=2048`, and not as a number.
    pub has_keyed_memory: bool,
}

/// CAPMOX puts its cloud-init image in this drive, in place of whatever was there.
pub const CLOUD_INIT_DRIVE: &str = "ide0";

impl VmConfig {
    /// PVE's own cloud-init drive, if a clone would have it beside CAPMOX's. Of two, cloud-init reads only the last.
    pub fn rival_cloud_init_drive(&self) -> Option<&str> {
        let rival = self
            .disks
            .iter()
            .find(|disk| disk.is_cloud_init && disk.key != CLOUD_INIT_DRIVE)?;
        Some(&rival.key)
    }

    pub fn needs_mapped_device(&self) -> bool {
        self.pci.iter().any(|request| request.mapping().is_some())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttachedIso {
    /// The drive, such as `ide2`.
    pub key: String,
    pub store: String,
    /// Its name in the store, such as `iso/debian.iso`.
    pub volume: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Disk {
    pub key: String,
    pub store: String,
    pub size: Bytes,
    /// PVE's own cloud-init drive, which it makes anew for a clone.
    pub is_cloud_init: bool,
}

impl Disk {
    /// Whether a linked clone would share it with its template, and not get a copy.
    pub fn is_linked_to(&self) -> bool {
        !self.is_cloud_init && self.key != "tpmstate0"
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Nic {
    pub bridge: String,
    pub vlan: Option<u32>,
    pub trunks: bool,
}
