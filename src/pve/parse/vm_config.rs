//! A VM's configuration, with its `value,key=value` strings.

use crate::{
    model::{
        base::{
            ids::Digest,
            units::{Bytes, parse_disk_size},
        },
        observed::pve::{AttachedIso, DEFAULT_MEMORY, Disk, Nic, PciAddress, PciRequest, PveError, VmConfig},
    },
    pve::values::{Row, main_property, object, property, unreadable},
};

const DRIVE_PREFIXES: [&str; 6] = ["scsi", "virtio", "sata", "ide", "efidisk", "tpmstate"];

/// The keys that only describe a VM to PVE and its users.
const BOOKKEEPING: [&str; 7] = ["description", "digest", "lock", "name", "parent", "protection", "tags"];

fn is_numbered(key: &str, prefix: &str) -> bool {
    key.strip_prefix(prefix)
        .is_some_and(|number| number.parse::<u8>().is_ok())
}

/// `/nodes/N/qemu/ID/config`.
pub fn vm_config(body: &str) -> Result<VmConfig, PveError> {
    let row = object(body)?;
    // Even a clone's stub has a lock. Read as it is, nothing would be a sound VM of 512 MiB with no disk.
    if row.keys().next().is_none() {
        return Err(unreadable("the configuration is empty"));
    }
    let boot = row.text("boot").unwrap_or_default();
    let boot_order = property(&boot, "order");
    let mut config = VmConfig {
        digest: digest(&row),
        template: row.flag("template")?,
        memory: memory(&row)?,
        sockets: row.count("sockets")?.unwrap_or(1),
        cores: row.count("cores")?.unwrap_or(1),
        protected: row.flag("protection")?,
        balloon: row.count("balloon")?.map(|mib| Bytes::mib(mib.into())),
        plugged_vcpus: row.count("vcpus")?,
        has_boot_order: boot_order.is_some(),
        has_keyed_memory: row.text("memory").is_some_and(|text| text.contains('=')),
        ..VmConfig::default()
    };
    for key in row.keys() {
        let Some(text) = &row.get::<String>(key) else { continue };
        if is_numbered(key, "net") {
            config.nics.extend(nic(text).map(|nic| (key.to_owned(), nic)));
        } else if is_numbered(key, "hostpci") || is_numbered(key, "usb") {
            // `spice` is a USB port of the console, not of the host.
            if main_property(text, "host").is_some_and(|address| !address.eq_ignore_ascii_case("spice")) {
                config.raw_devices.push(key.to_owned());
            }
            if is_numbered(key, "hostpci") {
                config.pci.extend(pci_request(text));
            }
        } else if DRIVE_PREFIXES.iter().any(|prefix| is_numbered(key, prefix)) {
            add_drive(&mut config, key, text)?;
        }
    }
    let order: Vec<&str> = boot_order.unwrap_or_default().split(';').collect();
    config.disks.sort_by_key(|disk| {
        (
            order.iter().position(|key| *key == disk.key).unwrap_or(usize::MAX),
            std::cmp::Reverse(disk.size),
        )
    });
    Ok(config)
}

fn digest(row: &Row) -> Digest {
    let keys = row.keys().filter(|key| !BOOKKEEPING.contains(key));
    let lines = keys.map(|key| format!("{key}: {}\n", row.str(key).unwrap_or_default()));
    Digest::of(&String::from_iter(lines))
}

fn nic(text: &str) -> Option<Nic> {
    Some(Nic {
        bridge: property(text, "bridge")?.to_owned(),
        vlan: property(text, "tag").and_then(|tag| tag.parse().ok()),
        trunks: property(text, "trunks").is_some(),
    })
}

fn pci_request(text: &str) -> Option<PciRequest> {
    match (property(text, "mapping"), property(text, "mdev")) {
        (Some(name), None) => Some(PciRequest::Mapped(name.to_owned())),
        (Some(name), Some(_)) => Some(PciRequest::Mediated(name.to_owned())),
        (None, _) => main_property(text, "host")
            .map(PciAddress::parse_list)
            .map(PciRequest::Raw),
    }
}

fn memory(row: &Row) -> Result<Bytes, PveError> {
    let Some(text) = row.text("memory") else {
        return Ok(DEFAULT_MEMORY);
    };
    main_property(&text, "current")
        .and_then(|mib| mib.parse().ok())
        .map(Bytes::mib)
        .ok_or_else(|| unreadable("`memory` has an unexpected value"))
}

fn add_drive(config: &mut VmConfig, key: &str, text: &str) -> Result<(), PveError> {
    let file = main_property(text, "file").unwrap_or_default();
    if file.starts_with('/') {
        config.raw_devices.push(key.to_owned());
        return Ok(());
    }
    if file == "cdrom" {
        config.physical_cdrom = Some(key.to_owned());
    }
    // An empty drive has no store.
    let Some((store, volume)) = file.split_once(':') else {
        return Ok(());
    };
    if property(text, "media") == Some("cdrom") && !is_cloud_init(volume) {
        config.isos.push(AttachedIso {
            key: key.to_owned(),
            store: store.to_owned(),
            volume: volume.to_owned(),
        });
        return Ok(());
    }
    let size = property(text, "size").map(|size| {
        parse_disk_size(size).ok_or_else(|| unreadable(format_args!("the size of `{key}` makes no sense")))
    });
    config.disks.push(Disk {
        key: key.to_owned(),
        store: store.to_owned(),
        size: size.transpose()?.unwrap_or_default(),
        is_cloud_init: is_cloud_init(volume),
    });
    Ok(())
}

/// Such as `vm-101-cloudinit` or `101/vm-101-cloudinit.qcow2`. An ISO image may have that word in its name too.
fn is_cloud_init(volume: &str) -> bool {
    let file = volume.rsplit('/').next().unwrap_or(volume);
    let (stem, format) = file.split_once('.').unwrap_or((file, "raw"));
    let is_named_so = stem == "cloudinit" || (stem.starts_with("vm-") && stem.ends_with("-cloudinit"));
    is_named_so && matches!(format, "raw" | "qcow" | "qcow2" | "qed" | "vmdk" | "cloop")
}
