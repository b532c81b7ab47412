//! A VM's configuration, as it is read and set.

use serde_json::{Value, json};

use super::{Guest, Pve};
use crate::lab::{
    GIB, MIB,
    kube::{Object, store::merge},
};

const BOOT_ORDER: &str = "order=scsi0";

/// One part of a `value,key=value` string.
pub(super) fn property<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.split(',')
        .find_map(|part| part.strip_prefix(key)?.strip_prefix('='))
}

fn number(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok())
}

fn nic(text: &str) -> (&str, Option<u64>) {
    let vlan = property(text, "tag").and_then(|tag| tag.parse().ok());
    (property(text, "bridge").unwrap_or_default(), vlan)
}

impl Guest {
    /// Sets a key as `qm set` would, but checks nothing. Null takes a key away.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        let value = value.into();
        match (key, number(&value)) {
            ("memory", Some(mib)) => self.memory = mib * MIB,
            ("cores", Some(count)) => self.cores = count,
            ("sockets", Some(count)) => self.sockets = count,
            ("tags", _) => self.tags = value.text().to_owned(),
            ("net0", _) => {
                let (bridge, vlan) = nic(value.text());
                (self.bridge, self.vlan) = (bridge.to_owned(), vlan);
            }
            _ => drop(self.extra.insert(key.to_owned(), value)),
        }
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.set(key, value);
        self
    }

    pub fn boot_order(&self) -> &str {
        self.extra.get("boot").map_or(BOOT_ORDER, Value::text_or_empty)
    }

    /// Those that are plugged in.
    pub fn vcpus(&self) -> u64 {
        self.count("vcpus").unwrap_or(self.cores * self.sockets)
    }

    /// Whether the disk that it was made to boot from has made way for an ISO image.
    pub fn has_lost_its_boot_disk(&self) -> bool {
        let holds_an_iso = self
            .numbered("ide")
            .any(|(key, drive)| key == "ide0" && drive.contains(":iso/"));
        holds_an_iso && self.boot_order().starts_with("order=ide0")
    }

    pub(super) fn count(&self, key: &str) -> Option<u64> {
        number(self.extra.get(key)?)
    }

    /// Those further keys that are this prefix and a number, with their values.
    pub(super) fn numbered(&self, prefix: &'static str) -> impl Iterator<Item = (&str, &str)> {
        self.extra.iter().filter_map(move |(key, value)| {
            key.strip_prefix(prefix)?.parse::<u8>().ok()?;
            Some((key.as_str(), value.as_str()?))
        })
    }

    /// Each NIC's bridge and VLAN.
    pub(super) fn nics(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        let further = self.numbered("net").map(|(_, value)| nic(value));
        [(self.bridge.as_str(), self.vlan)].into_iter().chain(further)
    }

    /// Each attached ISO image's store and file name.
    pub(super) fn isos(&self) -> impl Iterator<Item = (&str, &str)> {
        let drives = ["ide", "sata", "scsi"].into_iter().flat_map(|bus| self.numbered(bus));
        drives.filter_map(|(_, value)| value.split(',').next()?.split_once(":iso/"))
    }

    /// The key of a host's device that is passed through with no mapping.
    pub(super) fn raw_device(&self) -> Option<&str> {
        let usb = self.numbered("usb").filter(|(_, value)| !value.contains("spice"));
        let mut devices = self.numbered("hostpci").chain(usb);
        let (key, _) = devices.find(|(_, value)| property(value, "mapping").is_none())?;
        Some(key)
    }
}

impl Pve {
    /// `/nodes/N/qemu/ID/config`.
    pub(super) fn config(&self, vmid: u32, guest: &Guest) -> Value {
        if guest.name.starts_with("VM ") {
            return json!({"lock": "clone", "description": "qmclone temporary file"});
        }
        let mib = guest.memory / MIB;
        let tag = guest.vlan.map(|tag| format!(",tag={tag}")).unwrap_or_default();
        let mut config = json!({
            "name": guest.name,
            "memory": if self.version == 7 { json!(mib) } else { json!(mib.to_string()) },
            "cores": guest.cores,
            "sockets": guest.sockets,
            "boot": BOOT_ORDER,
            "scsi0": format!("{}:vm-{vmid}-disk-0,size={}G", guest.store, guest.disk / GIB),
            "ide2": "none,media=cdrom",
            "net0": format!("virtio=BC:24:11:00:{:02X}:{:02X},bridge={}{tag}", vmid / 256 % 256, vmid % 256, guest.bridge),
            "smbios1": format!("uuid={}", guest.uuid),
            "tags": guest.tags,
        });
        merge(
            &mut config,
            &json!({"template": guest.template.then_some(1), "lock": guest.lock}),
        );
        merge(&mut config, &json!(guest.extra));
        config
    }

    /// Sets every key of an object, or none of them.
    pub fn configure(&mut self, vmid: u32, changes: &Value) -> Result<(), String> {
        let mut guest = self.guests[&vmid].clone();
        guest.ensure_unlocked()?;
        for (key, value) in changes.as_object().into_iter().flatten() {
            guest.set(key, value.clone());
        }
        let balloon = guest.count("balloon").unwrap_or(0) * MIB;
        if !changes["memory"].is_null() && balloon > guest.memory {
            return Err("balloon value too large (must be smaller than assigned memory)".to_owned());
        }
        // Only `order=` takes a list of devices. The older form is up to four letters.
        let boot = changes["boot"].text_or_empty();
        if boot.contains(';') && property(boot, "order").is_none() {
            return Err("boot: invalid format - format error".to_owned());
        }
        guest.configured = true;
        self.guests.insert(vmid, guest);
        Ok(())
    }
}
