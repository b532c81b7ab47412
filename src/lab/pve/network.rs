//! Bridges and SDN vnets: what PVE lists, and what a starting VM finds.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::Pve;
use crate::lab::kube::store::merge;

#[derive(Clone)]
pub struct Bridge {
    pub vlan_aware: bool,
    pub port: Option<String>,
    pub state: BridgeState,
}

#[derive(Clone, Copy, PartialEq)]
pub enum BridgeState {
    Applied,
    /// Listed, though the edit was never applied.
    Pending,
    /// Up, but defined in `interfaces.d`, which PVE does not read.
    Unlisted,
}

impl Default for Bridge {
    fn default() -> Self {
        Self {
            vlan_aware: true,
            port: Some("eno1".to_owned()),
            state: BridgeState::Applied,
        }
    }
}

#[derive(Clone)]
pub struct Vnet {
    pub zone: String,
    pub vlan_aware: bool,
    /// The hosts of its zone.
    pub hosts: BTreeMap<String, VnetState>,
}

/// In each state the host lists the vnet as active. A zone has the last state that any of its vnets has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum VnetState {
    Up,
    /// The host tried to make it, and failed.
    Error,
    /// The host has not applied the SDN configuration.
    Pending,
    /// The host lacks it, and sends no row for the zone either.
    Unreported,
}

impl Pve {
    /// Adds a VLAN-aware vnet whose zone has these hosts.
    pub fn add_vnet(&mut self, name: &str, zone: &str, hosts: &[(&str, VnetState)]) {
        let vnet = Vnet {
            zone: zone.to_owned(),
            vlan_aware: true,
            hosts: hosts.iter().map(|(host, state)| ((*host).to_owned(), *state)).collect(),
        };
        self.vnets.insert(name.to_owned(), vnet);
    }

    /// Plugs in a NIC of a VM that is starting.
    pub(super) fn plug(&self, host: &str, name: &str, vlan: Option<u64>) -> Result<(), String> {
        let absent = || format!("bridge '{name}' does not exist");
        if let Some(vnet) = self.vnets.get(name) {
            if vnet.hosts.get(host) != Some(&VnetState::Up) {
                return Err(absent());
            }
            if vlan.is_some() && !vnet.vlan_aware {
                return Err(format!("vm vlans are not allowed on vnet {name}"));
            }
            return Ok(());
        }
        let bridge = self.hosts[host].bridges.get(name);
        let bridge = bridge
            .filter(|bridge| bridge.state != BridgeState::Pending)
            .ok_or_else(absent)?;
        if vlan.is_some() && !bridge.vlan_aware && bridge.port.is_none() {
            return Err(format!("no physical interface on bridge '{name}'"));
        }
        Ok(())
    }

    fn visible_vnets(&self) -> impl Iterator<Item = (&String, &Vnet)> {
        let vnets = self.vnets.iter();
        vnets.filter(|(name, vnet)| self.may(&format!("/sdn/zones/{}/{name}", vnet.zone), "SDN.Audit"))
    }

    /// `/nodes/N/network`, which has vnets only if asked for `any_bridge`.
    pub(super) fn bridge_list(&self, host: &str, with_vnets: bool) -> Value {
        let is_listed = |(name, bridge): &(&String, &Bridge)| {
            let may_see = self.version == 7 || self.may(&format!("/sdn/zones/localnetwork/{name}"), "SDN.Audit");
            may_see && bridge.state != BridgeState::Unlisted
        };
        let bridge_row = |(name, bridge): (&String, &Bridge)| {
            let mut row =
                json!({"iface": name, "type": "bridge", "bridge_ports": bridge.port.as_deref().unwrap_or("")});
            if bridge.state == BridgeState::Applied {
                row["active"] = 1.into();
            }
            if bridge.vlan_aware {
                merge(&mut row, &json!({"bridge_vlan_aware": 1, "bridge_vids": "2-4094"}));
            }
            row
        };
        let vnet_row = |(name, vnet): (&String, &Vnet)| json!({"iface": name, "type": "vnet", "active": "1", "vlanaware": u8::from(vnet.vlan_aware), "ipam": 0, "comments": null});
        let bridges = self.hosts[host].bridges.iter().filter(is_listed);
        let vnets = self
            .visible_vnets()
            .filter(|(_, vnet)| with_vnets && vnet.hosts.contains_key(host));
        bridges.map(bridge_row).chain(vnets.map(vnet_row)).collect()
    }

    /// `/cluster/sdn/vnets`.
    pub(super) fn vnet_list(&self) -> Value {
        let row = |(name, vnet): (&String, &Vnet)| {
            let mut row = json!({"vnet": name, "type": "vnet", "zone": vnet.zone});
            merge(&mut row, &json!({"vlanaware": vnet.vlan_aware.then_some(1)}));
            row
        };
        self.visible_vnets().map(row).collect()
    }

    /// `/nodes/N/sdn/zones/Z/content`.
    pub(super) fn zone_content(&self, host: &str, zone: &str) -> Value {
        let row = |(name, vnet): (&String, &Vnet)| {
            let status = match vnet.hosts.get(host).filter(|_| vnet.zone == zone)? {
                VnetState::Up => "available",
                VnetState::Error => "error",
                VnetState::Pending | VnetState::Unreported => "pending",
            };
            Some(json!({"vnet": name, "status": status}))
        };
        self.vnets.iter().filter_map(row).collect()
    }

    /// A host's zones in `/cluster/resources`.
    pub(super) fn zone_resources(&self, host: &str) -> Vec<Value> {
        let zones: BTreeSet<&str> = self.vnets.values().map(|vnet| &*vnet.zone).collect();
        let status = |zone| {
            let vnets = self.vnets.values().filter(|vnet| vnet.zone == zone);
            match vnets.filter_map(|vnet| vnet.hosts.get(host)).max()? {
                VnetState::Up => Some((zone, "available")),
                VnetState::Error => Some((zone, "error")),
                VnetState::Pending => Some((zone, "pending")),
                VnetState::Unreported => None,
            }
        };
        let row = |(zone, status)| {
            if self.version >= 9 {
                json!({"type": "network", "id": format!("network/{host}/zone/{zone}"), "node": host, "network-type": "zone", "network": zone, "status": status})
            } else {
                json!({"type": "sdn", "id": format!("sdn/{host}/{zone}"), "node": host, "sdn": zone, "status": status})
            }
        };
        let built_in = (self.version >= 8).then_some(("localnetwork", "ok"));
        built_in
            .into_iter()
            .chain(zones.into_iter().filter_map(status))
            .filter(|(zone, _)| self.may(&format!("/sdn/zones/{zone}"), "SDN.Audit"))
            .map(row)
            .collect()
    }
}
