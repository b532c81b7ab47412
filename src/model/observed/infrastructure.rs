//! What we keep of the infrastructure provider's objects, whether it is CAPMOX or CAPPX.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    admission::AdmissionRule,
    objects::{Failure, IpPoolRef, ObjectMeta},
    pool::MadeFor,
    pve::Nic,
};
use crate::model::base::{
    ids::{Digest, HostName, TemplateId},
    units::Bytes,
};

/// The request for one VM. The VM itself, as PVE lists it, is a [`super::pve::Guest`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProxmoxMachine {
    pub meta: ObjectMeta,
    pub spec: Arc<ProxmoxMachineSpec>,
    pub vmid: Option<u32>,
    /// Where the provider last saw the VM. After a migration that can stay wrong for hours.
    pub host: Option<HostName>,
    pub provider_id: Option<Arc<str>>,
    pub provisioned: bool,
    /// When we first saw it provisioned. PVE readings from after then show the finished VM.
    pub provisioned_seen: Option<Timestamp>,
    /// The provider has given up on it.
    pub failure: Option<Failure>,
    /// The provider reports an error, and retries.
    pub error: Option<String>,
    /// Its `deletionTimestamp`, by its API server's clock.
    pub deleting_since: Option<Timestamp>,
}

impl ProxmoxMachine {
    /// Whether the provider would ask another host than this one to destroy the VM.
    pub fn looks_elsewhere_than(&self, host: &HostName) -> bool {
        match (&self.spec.source, &self.host) {
            // That is CAPPX, which searches every host.
            (VmSource::Image, _) => false,
            (_, Some(recorded)) => recorded != host,
            // A restore drops the status, and CAPMOX then asks the template's host.
            (VmSource::Template(template), None) => template.host != *host,
            (VmSource::Tagged(..), None) => true,
        }
    }
    /// Whether its VM was already finished when a reading was taken, so that the reading accounts for all of it.
    pub fn was_finished_at(&self, reading: Option<Timestamp>) -> bool {
        match (self.provisioned_seen, reading) {
            (Some(finished), Some(read)) => finished < read,
            _ => false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProxmoxMachineTemplate {
    pub meta: ObjectMeta,
    pub spec: ProxmoxMachineSpec,
    /// Of its whole spec, with the fields that we do not read.
    pub digest: Digest,
    /// The same without the fields that say where its VMs are cloned from and to, in which a copy differs.
    pub unpinned_digest: Digest,
    pub made_for: Option<MadeFor>,
}

/// Whatever is `None` here is inherited from the PVE template.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ProxmoxMachineSpec {
    pub sockets: Option<u32>,
    pub cores: Option<u32>,
    pub memory: Option<Bytes>,
    pub boot_volume: Option<BootVolume>,
    pub source: VmSource,
    /// Of that source, to clone in place of its present state.
    pub snapshot: Option<String>,
    pub hosts: HostChoice,
    pub linked: bool,
    pub storage: Option<String>,
    pub nics: Vec<Nic>,
    /// The keys in the VM's configuration that those NICs take, such as `net0`.
    pub nic_keys: Vec<String>,
    /// Pools named by the machine itself.
    pub pools: Vec<IpPoolRef>,
    /// Whether it also claims an address from the cluster's pool.
    pub uses_cluster_pool: PerFamily<bool>,
    pub zone: Option<String>,
    pub vmid_range: Option<RangeInclusive<u32>>,
}

/// The disk that the provider resizes after cloning.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BootVolume {
    /// Its key in the VM's configuration, such as `scsi0`.
    pub disk: String,
    pub size: Bytes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PerFamily<T> {
    pub ipv4: T,
    pub ipv6: T,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum VmSource {
    Template(TemplateId),
    Tagged(Vec<String>, TagMatch),
    /// Built from a disk image: there is no PVE template.
    #[default]
    Image,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TagMatch {
    Exact,
    UniqueSubset,
    BestSubset,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum HostChoice {
    /// This host, without asking the provider's scheduler.
    Target(HostName),
    Allowed(Vec<HostName>),
    /// Any online host, or those whose name matches a regular expression.
    Online {
        pattern: Option<String>,
    },
    /// The ProxmoxCluster's hosts, else the PVE template's.
    #[default]
    Inherited,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProxmoxCluster {
    pub meta: ObjectMeta,
    /// How the provider reaches its PVE, if not in its default way: a Secret's name, or a URL. It is only compared.
    pub server: Option<String>,
    /// The provider reports that it cannot work for this cluster.
    pub error: Option<String>,
    pub allowed_hosts: Vec<HostName>,
    pub admission: AdmissionRule,
    /// The address pools of each network zone. `None` is the default zone.
    pub pools: BTreeMap<Option<String>, PerFamily<Option<IpPoolRef>>>,
}
