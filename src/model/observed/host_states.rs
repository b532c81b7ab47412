//! What the operator has said of each host, in one ConfigMap that every cluster's provider watches.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr, VariantArray};

use super::{
    inventory::{Kind, Outage},
    objects::ObjectMeta,
    world::World,
};
use crate::model::base::ids::HostName;

/// In the shared namespace.
pub const HOSTS_CONFIG_MAP: &str = "pve-autoscaler-hosts";

/// Without it, `clusterctl move` leaves the ConfigMap behind, and every host is open again.
pub const MOVE_LABEL: &str = "clusterctl.cluster.x-k8s.io/move";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, Display, IntoStaticStr, VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum HostState {
    #[default]
    Open,
    /// It takes no VM.
    Cordoned,
    /// Its workers are also replaced elsewhere.
    Draining,
}

impl HostState {
    /// An open host has no entry.
    pub fn parse(entry: &str) -> Option<Self> {
        [Self::Cordoned, Self::Draining]
            .into_iter()
            .find(|state| state.into_str() == entry.trim())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostStates {
    pub meta: ObjectMeta,
    /// As written.
    pub entries: BTreeMap<HostName, String>,
    pub has_move_label: bool,
}

impl World {
    /// `None` if there is no ConfigMap, or we may not see it.
    pub fn host_states(&self) -> Option<&HostStates> {
        let states = self.inventory.host_states.values().next()?;
        (!self.inventory.is_closed_to_us(Kind::HostStates)).then_some(states)
    }

    /// Why we have yet to learn whether any host is cordoned.
    pub fn why_host_states_are_unknown(&self) -> Option<&Outage> {
        let outage = self.inventory.unavailable.get(&Kind::HostStates)?;
        (!outage.may_not_look() && !self.inventory.was_listed(Kind::HostStates)).then_some(outage)
    }

    /// What the ConfigMap says. Whoever wrote an entry that cannot be read meant to close the host, at least.
    pub fn declared_state(&self, host: &HostName) -> HostState {
        match self.host_states().and_then(|states| states.entries.get(host)) {
            Some(entry) => HostState::parse(entry).unwrap_or(HostState::Cordoned),
            None => HostState::Open,
        }
    }

    pub fn host_state(&self, host: &HostName) -> HostState {
        if self.policy.host(host).drain_on_maintenance && self.pve.is_in_maintenance(host) {
            return HostState::Draining;
        }
        self.declared_state(host)
    }

    pub fn is_draining(&self, host: &HostName) -> bool {
        self.host_state(host) == HostState::Draining
    }

    /// It spares a look at every Machine while no host is draining.
    pub fn is_any_host_draining(&self) -> bool {
        let declared = self.host_states().into_iter().flat_map(|states| states.entries.keys());
        let known = self.pve.host_names();
        declared.chain(known).any(|host| self.is_draining(host))
    }

    pub fn is_closed(&self, host: &HostName) -> bool {
        self.host_state(host) != HostState::Open
    }
}
