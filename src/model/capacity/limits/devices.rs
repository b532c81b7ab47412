//! Mapped PCI devices: those of the host, less those of running and coming VMs.

use std::collections::BTreeMap;

use super::Context;
use crate::model::{
    base::{ids::HostName, units::count},
    capacity::{
        budget::{BudgetKey, BudgetUse},
        check::Check,
    },
    observed::pve::{MappedDevice, PciMappings, PciRequest},
};

const GRANT_MAPPING_AUDIT: &str = "Add Mapping.Audit to the role that the token and its user have on /.";

pub fn mapped(context: &Context<'_>, host: &HostName) -> Vec<Check> {
    let Some(config) = context.placement.config.filter(|config| config.needs_mapped_device()) else {
        return Vec::new();
    };
    // Of a host that cannot be read at all, `stale` says enough.
    if context.usage(host).is_none() {
        return Vec::new();
    }
    let reading = &context.world.pve.pci_mappings;
    let Some(mappings) = reading.get() else {
        let detail = format!("the PCI mappings are unknown: {}", reading.why_not());
        let may_not_look = reading.is_denied() || context.world.pve.lacks("/mapping/pci/any", "Mapping.Audit");
        return vec![if may_not_look {
            Check::skip(detail, GRANT_MAPPING_AUDIT)
        } else {
            Check::unread(detail, reading)
        }];
    };

    // By mapping: how many whole devices one VM takes. A share of a device takes none.
    let mut needs: BTreeMap<&str, u32> = BTreeMap::new();
    for request in &config.pci {
        if let Some(name) = request.mapping() {
            *needs.entry(name).or_default() += u32::from(matches!(request, PciRequest::Mapped(_)));
        }
    }
    let check = |(name, needed)| check_mapping(context, host, mappings, name, needed);
    needs.into_iter().map(check).collect()
}

fn check_mapping(context: &Context<'_>, host: &HostName, mappings: &PciMappings, name: &str, needed: u32) -> Check {
    let pve = &context.world.pve;
    let path = format!("/mapping/pci/{name}");
    if !mappings.contains_key(name) && !pve.grants(&path, "Mapping.Audit") {
        return Check::skip(format!("the token lacks Mapping.Audit on {path}"), GRANT_MAPPING_AUDIT);
    }
    let devices = Devices { mappings, host, name };
    let total = count(devices.of(name));
    if total == 0 {
        return Check::block(
            format!("the PCI mapping {name} has no device on {host}"),
            "Add one under Datacenter > Resource Mappings, or take the host out of pool-hosts or allowedNodes.",
        );
    }
    let stale = &pve.host(host).stale_mappings;
    match stale.get() {
        Some(names) if names.contains(name) => {
            return Check::block(
                format!("an entry of the PCI mapping {name} does not match {host}'s hardware, so no VM with it starts"),
                "Correct or remove that entry under Datacenter > Resource Mappings.",
            );
        }
        None if !stale.is_denied() => {
            let detail = format!("{host} has not checked the PCI mapping {name}: {}", stale.why_not());
            return Check::unread(detail, stale);
        }
        _ => {}
    }
    if needed == 0 {
        return Check::skip(
            format!("the shares (mdev) that are left of the PCI mapping {name} are not counted"),
            "Keep max-size within what the devices can hold.",
        );
    }

    // A Machine's devices are known from its template. Any other VM that has just started may hold one.
    let charges = context.ledger.host(host);
    let mut unread = pve.vms_with_unread_devices(host).map(|(vmid, _)| vmid);
    if let Some(vmid) = unread.find(|vmid| !charges.device_holders.contains(vmid)) {
        let held = pve.host(host).held_devices.get(&vmid);
        // The error itself would name the guest.
        let why = if held.is_some_and(|held| held.requests.error.is_some()) {
            "cannot be read"
        } else {
            "has not been read yet"
        };
        return Check::block(
            format!("a running VM on {host} may hold a device of {name}, and its configuration {why}"),
            "Wait for the next poll. If this lasts, look at the host's pvedaemon.",
        );
    }

    let readings = pve.host(host);
    let held = readings
        .held_devices
        .keys()
        .filter_map(|vmid| readings.devices_of(*vmid))
        .flatten();
    let in_use: u32 = held.map(|request| devices.taken_by(request)).sum();
    let coming = charges
        .devices
        .iter()
        .map(|(request, vms)| devices.taken_by(request).saturating_mul(*vms));
    let on_the_way = coming.fold(0, u32::saturating_add);
    let left = total.saturating_sub(in_use).saturating_sub(on_the_way);
    Check::uses(
        BudgetUse::new(
            BudgetKey::PciMapping(host.clone(), name.to_owned()),
            left.into(),
            needed.into(),
        ),
        format_args!("{host}: {total} of {name} - {in_use} in running VMs - {on_the_way} on the way = {left}"),
        needed,
    )
    .with_fix("Stop a VM that holds one, or add a device to the mapping.")
}

/// The devices of one mapping on one host.
struct Devices<'a> {
    mappings: &'a PciMappings,
    host: &'a HostName,
    name: &'a str,
}

impl<'a> Devices<'a> {
    fn of(&self, mapping: &str) -> impl Iterator<Item = &'a MappedDevice> {
        let all = self.mappings.get(mapping).into_iter().flatten();
        all.filter(|device| device.host == *self.host)
    }

    /// The most of them that one `hostpciN` can hold. Two mappings can name the same device, and we cannot see which
    /// one a VM was given, so we assume that it was ours.
    fn taken_by(&self, request: &PciRequest) -> u32 {
        let overlapping = |addresses| count(self.of(self.name).filter(|device| device.overlaps(addresses)));
        match request {
            PciRequest::Raw(addresses) => overlapping(addresses),
            PciRequest::Mapped(other) | PciRequest::Mediated(other) => {
                let by_candidate = self.of(other).map(|device| overlapping(&device.addresses));
                by_candidate.max().unwrap_or(0)
            }
        }
    }
}
