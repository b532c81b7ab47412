//! Workers that have been asked for and have no host yet.
//!
//! CAPMOX sends each VM to the host with the fewest workers, of whichever group. So these change where a VM that we
//! offer now goes. Within one group the order makes no difference. Between groups it does, and nobody knows it.

use std::cmp::Reverse;

use super::{Ledger, arrivals::Arrival};
use crate::model::{
    base::{
        ids::{HostName, ObjectKey},
        units::Bytes,
    },
    observed::{admission::AdmissionRule, pve::PveReadings},
};

/// No more of one group's replicas are placed. `replicas` can be any number, and each one takes a step.
const MOST_PLACED: u32 = 1000;

pub struct Unplaced {
    group: Option<ObjectKey>,
    hosts: Vec<HostName>,
    memory: Bytes,
    count: u32,
}

impl Unplaced {
    pub fn of(arrival: &Arrival<'_>) -> Option<Self> {
        let has_host = arrival.proxmox_machine.is_some_and(|machine| machine.host.is_some());
        (arrival.is_our_worker && !has_host && !arrival.has_ended).then(|| Self {
            group: arrival.group.cloned(),
            hosts: arrival.placement.hosts.clone(),
            memory: arrival.placement.memory.unwrap_or_default(),
            count: arrival.count,
        })
    }
}

impl Ledger {
    /// Whether another group's workers may be placed on these hosts before this group's next VM, or after it.
    pub fn is_order_open(&self, group: &ObjectKey, hosts: &[HostName]) -> bool {
        let mut unplaced = hosts.iter().flat_map(|host| &self.host(host).unplaced);
        hosts.len() > 1 && unplaced.any(|other| other.as_ref() != Some(group))
    }

    pub fn has_unplaced(&self, group: &ObjectKey, hosts: &[HostName]) -> bool {
        let mut unplaced = hosts.iter().flat_map(|host| &self.host(host).unplaced);
        unplaced.any(|other| other.as_ref() == Some(group))
    }

    /// Counts each as placed where CAPMOX is likely to put it. Their order is unknown, so those with least choice go first.
    pub(super) fn place(&mut self, mut unplaced: Vec<Unplaced>, admission: AdmissionRule, pve: &PveReadings) {
        unplaced.sort_by_key(|workers| workers.hosts.len());
        for Unplaced {
            group,
            hosts,
            memory,
            count,
        } in unplaced
        {
            for host in &hosts {
                self.host_mut(host).unplaced.insert(group.clone());
            }
            let hosts = Vec::from_iter(hosts.iter().map(|host| (host, admission.reservable_on(host, pve))));
            for _ in 0..count.min(MOST_PLACED) {
                let chosen = hosts.iter().min_by_key(|(host, reservable)| {
                    let is_full = *reservable <= memory;
                    (is_full, self.host(host).placed, Reverse(*reservable))
                });
                if let Some((host, _)) = chosen {
                    self.host_mut(host).placed += 1;
                }
            }
        }
    }
}
