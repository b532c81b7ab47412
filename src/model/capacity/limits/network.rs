//! Whether the VM's bridges and VLAN tags can work on a host.

use super::Context;
use crate::model::{
    base::ids::HostName,
    capacity::check::Check,
    observed::pve::{Bridge, BridgeKind, GRANT_AUDITOR, Nic, PveReadings, Reading},
};

/// Linux allows no longer interface name.
const MAX_INTERFACE_NAME: usize = 15;
/// A VLAN-aware bridge carries this one whatever its `bridge_vids` say: PVE gives it to untagged NICs itself.
const DEFAULT_VLAN: u32 = 1;
const MAKE_VLAN_AWARE: &str = "Make the bridge VLAN-aware, or remove the VLAN from the machine template.";

/// CAPMOX looks the zone up only after it has cloned the VM.
pub fn zone(context: &Context<'_>) -> Vec<Check> {
    let block = |zone| {
        Check::block(
            format!("the ProxmoxCluster has no zone {zone}"),
            "Correct network.zone in the machine template, or add the zone to the ProxmoxCluster's zoneConfig.",
        )
    };
    Vec::from_iter(context.placement.unknown_zone.map(block))
}

pub fn bridges(context: &Context<'_>, host: &HostName) -> Vec<Check> {
    let pve = &context.world.pve;
    let reading = &pve.host(host).bridges;
    let Some(bridges) = reading.get() else {
        // Of a host that cannot be read at all, `stale` says enough.
        if context.usage(host).is_none() {
            return Vec::new();
        }
        let detail = format!("the bridges of {host} are unknown: {}", reading.why_not());
        return vec![if reading.is_denied() {
            Check::skip(detail, GRANT_AUDITOR)
        } else {
            Check::unread(detail, reading)
        }];
    };
    let check = |nic: &Nic| {
        let listed = bridges.iter().find(|bridge| bridge.name == nic.bridge);
        // PVE's list leaves out `interfaces.d` and shows edits that were never applied. A running VM is better proof.
        let is_in_use = context.ledger.host(host).bridges_in_use.contains(&nic.bridge);
        match listed {
            Some(bridge) if bridge.active && is_in_use => attach(nic, bridge, bridges, host),
            _ if is_in_use => Check::pass(format!("VMs run on {} on {host}", nic.bridge)),
            Some(bridge) => vnet_fault(bridge, host, pve).unwrap_or_else(|| attach(nic, bridge, bridges, host)),
            None => unlisted(&nic.bridge, host, pve),
        }
    };
    context.placement.nics().map(check).collect()
}

/// PVE leaves out what the token may not see. The right to see a vnet is on its zone, which we do not know.
fn unlisted(name: &str, host: &HostName, pve: &PveReadings) -> Check {
    let path = format!("/sdn/zones/localnetwork/{name}");
    if !pve.grants(&path, "SDN.Audit") && !pve.grants(&path, "SDN.Use") {
        return Check::skip(format!("the token lacks SDN.Audit on {path}"), GRANT_AUDITOR);
    }
    let may_be_a_vnet = !name.starts_with("vmbr");
    if may_be_a_vnet && !pve.grants_all_below("/sdn/zones", "SDN.Audit") {
        return Check::skip(
            format!("{name} may be a vnet, and the token lacks SDN.Audit on some zones"),
            GRANT_AUDITOR,
        );
    }
    Check::block(
        format!("{host} has no bridge {name}"),
        "Create it, or correct the machine template. If it is in /etc/network/interfaces.d, which PVE does not list, \
         ignore this limit.",
    )
}

/// PVE lists every vnet as active. Whether the host really has it shows only in the state of its zone.
fn vnet_fault(bridge: &Bridge, host: &HostName, pve: &PveReadings) -> Option<Check> {
    if bridge.kind != BridgeKind::Vnet {
        return None;
    }
    let name = &bridge.name;
    let zones = &pve.cluster_host(host)?.zones;
    let its_zone = pve.vnet_zones.get().and_then(|zones| zones.get(name));
    // While its zone is unknown, it may be in any.
    let candidates = || zones.iter().filter(|(zone, _)| its_zone.is_none_or(|its| its == *zone));
    let path = format!("/sdn/zones/{}", its_zone.map_or("any", String::as_str));

    // One broken vnet puts its whole zone in error.
    let is_sound_in = |zone: &str| {
        let sound = pve.host(host).sound_vnets.get(zone).and_then(Reading::get);
        sound.is_some_and(|sound| sound.contains(name))
    };
    let is_up_in = |zone: &str, state: &str| state == "available" || (state == "error" && is_sound_in(zone));
    let why = match candidates().find(|(zone, state)| !is_up_in(zone, state)) {
        Some((zone, state)) => format!("the state of zone {zone} there is {state}"),
        None if candidates().next().is_some() => return None,
        None if pve.grants(&path, "SDN.Audit") => "the host reports no state for its zone".to_owned(),
        None => {
            return Some(Check::skip(
                format!("the token lacks SDN.Audit on the zone of {name}"),
                GRANT_AUDITOR,
            ));
        }
    };
    Some(Check::block(
        format!("vnet {name} is not up on {host}: {why}"),
        "Apply the SDN configuration, and check that the host's /etc/network/interfaces sources interfaces.d.",
    ))
}

/// What happens when a VM with this NIC starts.
pub fn attach(nic: &Nic, bridge: &Bridge, all: &[Bridge], host: &HostName) -> Check {
    let name = format_args!("{} on {host}", bridge.name);
    let tags_natively = bridge.vlan_aware || bridge.kind == BridgeKind::Ovs;
    if !bridge.active {
        return Check::block(
            format!("{name} is not active"),
            "Apply the host's network configuration.",
        );
    }
    if nic.trunks && !tags_natively {
        return Check::block(
            format!("{name} is not VLAN-aware, so it cannot carry trunks"),
            MAKE_VLAN_AWARE,
        );
    }
    let Some(tag) = nic.vlan else {
        return Check::pass(format!("{name} is up"));
    };
    if tags_natively {
        let carried =
            tag == DEFAULT_VLAN || bridge.vlans.is_empty() || bridge.vlans.iter().any(|range| range.contains(&tag));
        return if carried {
            Check::pass(format!("{name} carries VLAN {tag}"))
        } else {
            Check::block(
                format!("VLAN {tag} is outside the bridge_vids of {name}"),
                "Add it to the bridge's VLAN IDs.",
            )
        };
    }

    // On a plain bridge PVE makes `<port>.<tag>` for each port, and joins them in a bridge of their own.
    let own = format!("{}v{tag}", bridge.name);
    let tagged: Vec<String> = bridge.ports.iter().map(|port| format!("{port}.{tag}")).collect();
    let in_use = |port: &&String| all.iter().any(|other| other.name != own && other.ports.contains(port));
    let obstacle = if bridge.kind == BridgeKind::Vnet {
        "it is a vnet".to_owned()
    } else if tagged.is_empty() {
        "it has no port".to_owned()
    } else if let Some(port) = tagged.iter().find(|port| port.len() > MAX_INTERFACE_NAME) {
        format!("the name {port} is too long for an interface")
    } else if let Some(port) = tagged.iter().find(in_use) {
        format!("{port} is already in another bridge")
    } else {
        let detail = format!("{name} is not VLAN-aware; VLAN {tag} works, through a bridge {own} that PVE makes");
        return Check::warn(detail, "Nothing is needed. A VLAN-aware bridge would silence this.");
    };
    Check::block(
        format!("{name} is not VLAN-aware and {obstacle}, so a VM on VLAN {tag} cannot start"),
        MAKE_VLAN_AWARE,
    )
}
