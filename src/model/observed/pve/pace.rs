//! How often PVE needs reading.
//!
//! Every cluster has a provider of its own, and each reads the same hosts. So the more clusters there are, the less
//! often each reads a host on which it is doing nothing. So too with very many hosts, whose requests all pass through
//! one endpoint. Each increase reads its hosts afresh all the same.

use std::{collections::BTreeSet, time::Duration};

use crate::model::base::ids::HostName;

/// At the default interval, this many providers ask a host about once a second.
const CLUSTERS_AT_FULL_RATE: u32 = 4;
/// At the default interval, this many hosts cost the endpoint about six requests a second.
const HOSTS_AT_FULL_RATE: u32 = 25;
const LONGEST_STRIDE: u32 = 4;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pace {
    /// How many we see, our own included.
    pub clusters: u32,
    /// How many we read.
    pub hosts: u32,
    /// A host's reading must never get older.
    pub max_age: Duration,
    /// Those that a VM of ours is on its way to.
    pub busy_hosts: BTreeSet<HostName>,
    /// A host may have died.
    pub has_unready_node: bool,
}

impl Pace {
    /// A quiet host is read once in this many polls.
    pub fn stride(&self, interval: Duration) -> u32 {
        self.bounded(self.for_clusters().max(self.for_hosts()), interval)
    }

    fn for_hosts(&self) -> u32 {
        self.hosts.div_ceil(HOSTS_AT_FULL_RATE)
    }

    fn for_clusters(&self) -> u32 {
        self.clusters.div_ceil(CLUSTERS_AT_FULL_RATE)
    }

    fn bounded(&self, stride: u32, interval: Duration) -> u32 {
        let most_within_max_age = self.max_age.div_duration_f64(interval.mul_f64(1.5)) as u32;
        stride.min(LONGEST_STRIDE).min(most_within_max_age).max(1)
    }

    pub fn stride_of_host(&self, host: &HostName, interval: Duration) -> u32 {
        if self.busy_hosts.contains(host) {
            1
        } else {
            self.stride(interval)
        }
    }

    /// For the cluster's list of hosts and guests. It shows which hosts have changed, so their number slows it only half as much.
    pub fn stride_of_cluster(&self, interval: Duration) -> u32 {
        let is_quiet = self.busy_hosts.is_empty() && !self.has_unready_node;
        if is_quiet {
            let for_hosts = self.for_hosts().min(LONGEST_STRIDE) / 2;
            self.bounded(self.for_clusters().max(for_hosts), interval)
        } else {
            1
        }
    }
}
