//! PCI devices, which a VM is given when it starts.

use serde_json::{Value, json};

use super::{Guest, Pve, config::property};

/// One entry of a PCI mapping.
#[derive(Clone)]
pub struct Device {
    pub host: String,
    pub address: String,
    /// The hardware has changed since it was mapped.
    pub is_stale: bool,
}

/// An address may leave out its domain. Without a function, it means every function of the slot.
fn overlap(one: &str, other: &str) -> bool {
    fn split(address: &str) -> (&str, Option<&str>) {
        let address = address.strip_prefix("0000:").unwrap_or(address);
        match address.split_once('.') {
            Some((slot, function)) => (slot, Some(function)),
            None => (address, None),
        }
    }
    let ((slot, function), (other_slot, other_function)) = (split(one), split(other));
    slot == other_slot && function.zip(other_function).is_none_or(|(one, other)| one == other)
}

impl Pve {
    /// Gives a host this many more devices, at `0000:01:00.0`, `0000:02:00.0` and so on, and maps them.
    pub fn add_devices(&mut self, mapping: &str, host: &str, count: usize) {
        let present = self.mappings.values().flatten().filter(|device| device.host == host);
        let devices = (present.count() + 1..).take(count).map(|bus| Device {
            host: host.to_owned(),
            address: format!("0000:{bus:02x}:00.0"),
            is_stale: false,
        });
        self.mappings.entry(mapping.to_owned()).or_default().extend(devices);
    }

    /// `/cluster/mapping/pci`.
    pub(super) fn mapping_list(&self, checked_by: Option<&str>) -> Value {
        let entry = |device: &Device| format!("node={},path={},id=10de:2204", device.host, device.address);
        let row = |(name, devices): (&String, &Vec<Device>)| {
            let mut row = json!({"id": name, "type": "pci", "map": Vec::from_iter(devices.iter().map(entry))});
            if let Some(host) = checked_by {
                let stale = devices.iter().filter(|device| device.host == host && device.is_stale);
                let error = json!({"severity": "error", "message": "Invalid configuration"});
                row["checks"] = stale.map(|_| error.clone()).collect();
            }
            row
        };
        self.mappings
            .iter()
            .filter(|(name, _)| self.may(&format!("/mapping/pci/{name}"), "Mapping.Audit"))
            .map(row)
            .collect()
    }

    /// Whether the running VMs leave this one a device for each `hostpciN`.
    pub(super) fn ensure_devices_free(&self, guest: &Guest) -> Result<(), String> {
        let others = self.on(&guest.host).map(|(_, other)| other);
        let running = others.filter(|other| other.started.is_some());
        let mut held: Vec<_> = running.flat_map(|other| other.numbered("hostpci")).collect();
        // A VM that names an address runs, so no mapping can have given that address away.
        held.sort_by_key(|(_, value)| property(value, "mapping").is_some());

        let mut taken = Vec::new();
        for (key, value) in held {
            taken.extend(self.pick(&guest.host, key, value, &taken).unwrap_or_default());
        }
        for (key, value) in guest.numbered("hostpci") {
            taken.extend(self.pick(&guest.host, key, value, &taken)?);
        }
        Ok(())
    }

    /// The addresses that one `hostpciN` takes: those that it names, or those of its mapping's first free entry.
    fn pick<'a>(&'a self, host: &str, key: &str, value: &'a str, taken: &[&str]) -> Result<Vec<&'a str>, String> {
        let choices: Vec<&str> = match property(value, "mapping") {
            Some(mapping) => {
                let devices = self.mappings.get(mapping).into_iter().flatten();
                let here = devices.filter(|device| device.host == host);
                if here.clone().any(|device| device.is_stale) {
                    return Err("PCI device mapping invalid (hardware probably changed)".to_owned());
                }
                here.map(|device| &*device.address).collect()
            }
            None => Vec::from_iter(property(value, "host").or(value.split(',').next())),
        };
        if choices.is_empty() {
            return Err(format!("PCI device mapping not found for '{key}'"));
        }
        // A mediated device is a slice of a card, and the lab's cards have any number of them.
        if property(value, "mdev").is_some() {
            return Ok(Vec::new());
        }
        let is_free = |address: &&str| !taken.iter().any(|other| overlap(address, other));
        choices
            .into_iter()
            .map(|choice| Vec::from_iter(choice.split(';')))
            .find(|addresses| addresses.iter().all(is_free))
            .ok_or_else(|| format!("could not find a free device for '{key}'"))
    }
}
