//! Every reason that VMs of one spec cannot be made.
//!
//! A limit is a function from a [`Context`] to [`Check`]s, listed in [`GROUP_CHECKS`] or [`HOST_CHECKS`].

mod addresses;
mod availability;
mod compute;
mod devices;
mod inherited;
mod memory;
pub mod network;
pub mod provider;
mod storage;
mod template;

use super::{check::Check, ledger::Ledger};
use crate::model::{
    base::{
        ids::{HostName, ObjectKey},
        limit_name::LimitName,
    },
    observed::{admission::AdmissionRule, pve::HostUsage, world::World},
    resolve::placement::Placement,
};

type GroupCheck = fn(&Context<'_>) -> Vec<Check>;
type HostCheck = fn(&Context<'_>, &HostName) -> Vec<Check>;

/// Run once, wherever the VM goes.
pub const GROUP_CHECKS: &[(LimitName, GroupCheck)] = &[
    (LimitName::HostOffline, availability::any_host),
    (LimitName::Quorum, availability::quorum),
    (LimitName::Stale, availability::neighbours),
    (LimitName::Template, template::usable),
    (LimitName::Template, inherited::settings),
    (LimitName::Network, network::zone),
    (LimitName::IpPool, addresses::ip_pools),
    (LimitName::VmidRange, addresses::vmid_range),
];

/// Run for each host that the VM can go to.
pub const HOST_CHECKS: &[(LimitName, HostCheck)] = &[
    (LimitName::Privileges, availability::privileges),
    (LimitName::HostOffline, availability::online),
    (LimitName::Maintenance, availability::cordon),
    (LimitName::Maintenance, availability::maintenance),
    (LimitName::Stale, availability::fresh),
    (LimitName::Provider, provider::containers),
    (LimitName::Template, template::clonable),
    (LimitName::Network, network::bridges),
    (LimitName::ReservableMemory, memory::reservable),
    (LimitName::MemoryCommit, memory::commit),
    (LimitName::FreeMemory, memory::free),
    (LimitName::Vcpu, compute::vcpus),
    (LimitName::Vcpu, compute::commit),
    (LimitName::Devices, devices::mapped),
    (LimitName::Storage, storage::space),
    (LimitName::Storage, storage::cloud_init),
    (LimitName::VmidRange, addresses::vmid_in_release),
    (LimitName::ClonesInFlight, compute::clones),
];

pub struct Context<'a> {
    pub world: &'a World,
    pub ledger: &'a Ledger,
    pub admission: AdmissionRule,
    pub group: &'a ObjectKey,
    pub placement: &'a Placement<'a>,
}

impl Context<'_> {
    /// Whether the provider weighs this VM against a host's other guests.
    fn is_gated(&self) -> bool {
        self.placement.is_gated(self.admission)
    }

    /// The last good reading, however old. `stale` is the limit that judges its age.
    fn usage(&self, host: &HostName) -> Option<&HostUsage> {
        self.world.pve.host(host).usage.get()
    }
}
