//! The operator's settings that shape decisions.

use std::{collections::BTreeMap, time::Duration};

use crate::model::base::{
    ids::{HostName, ObjectKey},
    labels::Labels,
    limit_name::LimitName,
    selector::Selector,
    units::Bytes,
};

#[derive(Clone, Debug)]
pub struct Policy {
    pub cluster: ObjectKey,
    pub namespace: String,
    /// Where the host states and the claims are.
    pub shared_namespace: String,
    pub all_namespaces: bool,
    pub selector: Selector,
    pub region: Option<String>,
    /// The keys of further taints that a Node sheds as it starts.
    pub startup_taints: Vec<String>,
    pub max_age: Duration,
    pub allow_stale: bool,
    pub dry_run: bool,
    /// Only a provider does, so a command has this off.
    pub sets_provider_id: bool,
    pub divide_budgets: bool,
    pub spare_addresses: u32,
    pub unready_limit: UnreadyLimit,
    /// How long the Machine that replaces another may take to become ready.
    pub replacement_timeout: Duration,
    pub defaults: HostPolicy,
    pub hosts: BTreeMap<HostName, HostPolicy>,
    /// Read every host, not only those with groups.
    pub read_all_hosts: bool,
    /// For a command that is about the hosts, and so about every cluster on them. `cluster` need not exist then.
    pub every_cluster: bool,
}

impl Policy {
    pub fn new(cluster: &str, namespace: &str) -> Self {
        Self {
            cluster: ObjectKey::namespaced(namespace, cluster),
            namespace: namespace.to_owned(),
            shared_namespace: namespace.to_owned(),
            all_namespaces: false,
            selector: Selector::default(),
            region: None,
            startup_taints: Vec::new(),
            max_age: Duration::from_secs(60),
            allow_stale: false,
            dry_run: false,
            sets_provider_id: false,
            divide_budgets: true,
            spare_addresses: 0,
            unready_limit: UnreadyLimit::default(),
            replacement_timeout: Duration::from_secs(900),
            defaults: HostPolicy::default(),
            hosts: BTreeMap::new(),
            read_all_hosts: false,
            every_cluster: false,
        }
    }

    pub fn host(&self, name: &HostName) -> &HostPolicy {
        self.hosts.get(name).unwrap_or(&self.defaults)
    }

    /// The cluster-wide reading may be taken at half the hosts' rate.
    pub fn cluster_max_age(&self) -> Duration {
        self.max_age.saturating_mul(2)
    }
}

/// How many Nodes may be unready. It is exceeded only if both numbers are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UnreadyLimit {
    pub count: u32,
    pub percent: f64,
}

/// cluster-autoscaler's own defaults.
impl Default for UnreadyLimit {
    fn default() -> Self {
        Self {
            count: 3,
            percent: 45.0,
        }
    }
}

impl UnreadyLimit {
    pub fn is_exceeded(self, unready: u32, all: u32) -> bool {
        unready > self.count && f64::from(unready) * 100.0 > self.percent * f64::from(all)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct HostPolicy {
    pub memory_reserve: Bytes,
    pub memory_kept_back: Bytes,
    pub max_memory_commit: Option<Commit>,
    pub max_vcpu_commit: Option<Commit>,
    pub storage_reserve: Reserve,
    pub max_clones: Option<u32>,
    pub paused: bool,
    /// HA maintenance means that it is draining.
    pub drain_on_maintenance: bool,
    pub ignored: Vec<LimitName>,
    pub price_weight: f64,
    /// What a Node on this host gets from others, such as its rack.
    pub labels: Labels,
}

impl Default for HostPolicy {
    fn default() -> Self {
        Self {
            memory_reserve: Bytes::gib(1),
            memory_kept_back: Bytes::ZERO,
            max_memory_commit: None,
            max_vcpu_commit: None,
            storage_reserve: Reserve::Percent(10.0),
            max_clones: None,
            paused: false,
            drain_on_maintenance: false,
            ignored: Vec::new(),
            price_weight: 1.0,
            labels: Labels::new(),
        }
    }
}

/// What guests may be given in all, as a percentage of what their host has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Commit {
    pub percent: u32,
}

impl Commit {
    pub fn of(self, total: u64) -> u64 {
        let share = u128::from(total) * u128::from(self.percent) / 100;
        share.try_into().unwrap_or(u64::MAX)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reserve {
    Size(Bytes),
    Percent(f64),
}

impl Reserve {
    pub fn of(self, total: Bytes) -> Bytes {
        match self {
            Self::Size(size) => size,
            Self::Percent(percent) => total.percent(percent),
        }
    }
}
