//! What was last read from PVE.

mod cluster;
mod devices;
mod host;
mod reading;
mod storage;
mod vm_config;
mod vm_state;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use jiff::Timestamp;

pub use self::{cluster::*, devices::*, host::*, reading::*, storage::*, vm_config::*, vm_state::*};
use super::privileges::Privileges;
use crate::model::base::ids::{HostName, TemplateId};

#[derive(Clone, Debug, Default)]
pub struct PveReadings {
    pub resources: Reading<Resources>,
    pub quorum: Reading<Quorum>,
    /// They are read only for a command.
    pub votes: Reading<Votes>,
    pub privileges: Reading<Privileges>,
    /// Hosts in HA maintenance, for versions whose resources do not say.
    pub maintenance: Reading<BTreeSet<HostName>>,
    /// By vnet: its SDN zone. It is read only once a host lists a vnet.
    pub vnet_zones: Reading<BTreeMap<String, String>>,
    /// They are read only while a group needs a mapped device.
    pub pci_mappings: Reading<PciMappings>,
    pub hosts: BTreeMap<HostName, HostReadings>,
    pub templates: BTreeMap<TemplateId, Reading<VmConfig>>,
    /// By VM and name, for the machines that are cloned from a snapshot.
    pub snapshots: BTreeMap<(TemplateId, String), Reading<VmConfig>>,
    /// The VMIDs of the HA resources, whatever their state.
    pub ha_resources: Reading<BTreeSet<u32>>,
    /// The HA groups of each host that has any. They are read only where Nodes are labelled with them.
    pub ha_groups: Reading<BTreeMap<HostName, BTreeSet<String>>>,
    /// The VMIDs that have a replication job.
    pub replicated: Reading<BTreeSet<u32>>,
    /// By VMID. Only the VMs that may be about to go are read.
    pub vms: BTreeMap<u32, Reading<VmState>>,
    /// When the token was last found blind, or found to be blind no more.
    blind_until: Option<Timestamp>,
}

impl PveReadings {
    pub fn host(&self, name: &HostName) -> &HostReadings {
        static UNREAD: LazyLock<HostReadings> = LazyLock::new(HostReadings::default);
        self.hosts.get(name).unwrap_or(&UNREAD)
    }

    pub fn host_mut(&mut self, name: &HostName) -> &mut HostReadings {
        self.hosts.entry(name.clone()).or_default()
    }

    pub fn cluster_host(&self, host: &HostName) -> Option<&ClusterHost> {
        self.resources.get()?.hosts.get(host)
    }

    /// The configuration that a clone starts from.
    pub fn original(&self, id: &TemplateId, snapshot: Option<&str>) -> Option<&Reading<VmConfig>> {
        match snapshot {
            Some(name) => self.snapshots.get(&(id.clone(), name.to_owned())),
            None => self.templates.get(id),
        }
    }

    pub fn is_offline(&self, host: &HostName) -> bool {
        self.cluster_host(host).is_some_and(|host| host.offline)
    }

    /// A host that is only offline is still in the cluster's list.
    pub fn has_left(&self, host: &str) -> bool {
        let resources = self.resources.get();
        resources.is_some_and(|resources| !resources.hosts.contains_key(host))
    }

    /// No VM can be made or destroyed there.
    pub fn is_lost(&self, host: &HostName) -> bool {
        self.is_offline(host) || self.has_left(host)
    }

    /// The hosts of the PVE cluster. There are none until its list has been read.
    pub fn host_names(&self) -> impl Iterator<Item = &HostName> {
        self.resources
            .get()
            .into_iter()
            .flat_map(|resources| resources.hosts.keys())
    }

    pub fn is_in_maintenance(&self, host: &HostName) -> bool {
        let ha_state = self.cluster_host(host).and_then(|member| member.ha_state.as_deref());
        ha_state == Some("maintenance") || self.maintenance.get().is_some_and(|hosts| hosts.contains(host))
    }

    pub fn record_privileges(&mut self, at: Timestamp, result: Result<Privileges, PveError>) {
        let was_blind = self
            .privileges
            .get()
            .is_some_and(|privileges| privileges.blind_spot().is_some());
        if was_blind && result.is_ok() {
            self.blind_until = Some(at);
        }
        self.privileges.record(at, result);
    }

    /// Whether the token is known to hold a privilege.
    pub fn grants(&self, path: &str, privilege: &str) -> bool {
        self.privileges
            .get()
            .is_some_and(|privileges| privileges.grants(path, privilege))
    }

    pub fn grants_all_below(&self, path: &str, privilege: &str) -> bool {
        self.privileges
            .get()
            .is_some_and(|privileges| privileges.grants_all_below(path, privilege))
    }

    /// Whether the token is known to lack a privilege.
    pub fn lacks(&self, path: &str, privilege: &str) -> bool {
        self.privileges.get().is_some() && !self.grants(path, privilege)
    }

    /// Whether a reading that takes `Sys.Audit` on `/` is not to be had. A refusal that the token's privileges
    /// explain is believed at once.
    pub fn may_not_audit<T>(&self, reading: &Reading<T>) -> bool {
        let is_explained = reading.failed_with(ErrorKind::Forbidden) && self.lacks("/", "Sys.Audit");
        reading.is_denied() || (is_explained && reading.get().is_none())
    }

    /// Whether the token's privileges, as last read, hide no guest.
    pub fn is_sighted(&self) -> bool {
        self.privileges
            .get()
            .is_some_and(|privileges| privileges.blind_spot().is_none())
    }

    /// Whether this list of guests has been read, and is complete.
    pub fn saw_every_guest<T>(&self, list: &Reading<T>) -> bool {
        self.is_sighted()
            && list
                .at()
                .is_some_and(|at| self.blind_until.is_none_or(|until| at >= until))
    }

    /// The running VMs of a host whose devices we need and have not read. Where no device is mapped, none matter.
    pub fn vms_with_unread_devices(&self, name: &HostName) -> impl Iterator<Item = (u32, &Guest)> {
        let mut mapped = self.pci_mappings.get().into_iter().flat_map(BTreeMap::values).flatten();
        let has_devices = mapped.any(|device| device.host == *name);
        let host = self.host(name);
        let guests = host
            .usage
            .get()
            .filter(|_| has_devices)
            .into_iter()
            .flat_map(|usage| &usage.guests);
        guests
            .map(|(vmid, guest)| (*vmid, guest))
            .filter(|(vmid, guest)| guest.may_hold_devices() && host.devices_of(*vmid).is_none())
    }

    /// Whether every target has been asked for once.
    pub fn has_tried(&self, targets: &PollTargets) -> bool {
        self.resources.was_tried()
            && self.privileges.was_tried()
            && (!targets.ha_groups || self.ha_groups.was_tried())
            && targets.hosts.iter().all(|host| self.host(host).was_tried())
            && targets
                .templates
                .iter()
                .all(|id| self.templates.get(id).is_some_and(Reading::was_tried))
            && targets
                .snapshots
                .iter()
                .all(|id| self.snapshots.get(id).is_some_and(Reading::was_tried))
            && targets.device_hosts.iter().all(|host| self.has_tried_devices(host))
            && targets
                .vms
                .iter()
                .all(|vm| self.vms.get(&vm.vmid).is_some_and(Reading::was_tried))
    }

    fn has_tried_devices(&self, host: &HostName) -> bool {
        let has_failed = self
            .host(host)
            .held_devices
            .values()
            .any(|held| held.requests.error.is_some());
        self.host(host).stale_mappings.was_tried()
            && (has_failed || self.vms_with_unread_devices(host).next().is_none())
    }
}

/// What the groups need read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PollTargets {
    pub hosts: BTreeSet<HostName>,
    pub templates: BTreeSet<TemplateId>,
    /// Of some of those templates, by name.
    pub snapshots: BTreeSet<(TemplateId, String)>,
    /// The hosts of groups whose VMs need a mapped PCI device.
    pub device_hosts: BTreeSet<HostName>,
    /// Those that may be about to go.
    pub vms: BTreeSet<VmLocation>,
    pub ha_groups: bool,
}
