//! What a clone inherits from its template, and would fail by. CAPMOX sets a clone's CPUs, memory, NICs and boot disk,
//! and resets nothing else.

use super::Context;
use crate::model::{
    base::ids::TemplateId,
    capacity::check::Check,
    observed::{
        infrastructure::BootVolume,
        pve::{AttachedIso, CLOUD_INIT_DRIVE, Disk, GRANT_AUDITOR, PveReadings, Reading, VmConfig},
    },
    resolve::placement::Placement,
};

const EJECT: &str = "Take the image out of the template's drive with `qm set VMID --DRIVE none,media=cdrom`.";

pub fn settings(context: &Context<'_>) -> Vec<Check> {
    let placement = context.placement;
    let (Some(id), Some(config)) = (placement.template_id(), placement.config) else {
        return Vec::new();
    };
    let mut checks = fatal_settings(id.vmid, config, placement);
    checks.extend(resize(id.vmid, config, placement));
    checks.extend(displaced_disk(id.vmid, config));
    // Which drive Linux finds last depends on the guest, so this need not fail.
    checks.extend(config.rival_cloud_init_drive().map(|key| {
        Check::warn(
            format!(
                "{key} of template {} is PVE's cloud-init drive, which a clone may read in place of CAPMOX's",
                id.vmid
            ),
            "If its workers never join, remove that drive with `qm set VMID --delete DRIVE`.",
        )
    }));
    let isos = config.isos.iter().filter(|iso| iso.key != CLOUD_INIT_DRIVE);
    checks.extend(isos.filter_map(|iso| image(id, iso, &context.world.pve)));
    checks
}

fn fatal_settings(vmid: u32, config: &VmConfig, placement: &Placement<'_>) -> Vec<Check> {
    let mut checks = Vec::new();
    if config.protected {
        checks.push(Check::block(
            format!("template {vmid} has `protection: 1`, so its clones could never be deleted"),
            "Turn it off with `qm set VMID --protection 0`.",
        ));
    }
    if let Some((balloon, memory)) = config.balloon.zip(placement.memory)
        && balloon > memory
    {
        checks.push(Check::block(
            format!("template {vmid} has a `balloon` of {balloon}, so PVE will not give a clone only {memory}"),
            "Lower it with `qm set VMID --balloon MIB`, or raise memoryMiB.",
        ));
    }
    if let Some((plugged, vcpus)) = config.plugged_vcpus.zip(placement.cores)
        && plugged > vcpus
    {
        checks.push(Check::block(
            format!("template {vmid} has `vcpus: {plugged}`, so a clone with {vcpus} cores in all will not start"),
            "Remove it with `qm set VMID --delete vcpus`, or raise numCores.",
        ));
    }
    if !config.raw_devices.is_empty() {
        let keys = config.raw_devices.join(", ");
        checks.push(Check::block(
            format!("template {vmid} names a device of its host in {keys}, and no API token may clone that"),
            "Use a resource mapping (`mapping=NAME`) for a PCI or USB device, or remove the device.",
        ));
    }
    if let Some(key) = &config.physical_cdrom {
        checks.push(Check::block(
            format!("{key} of template {vmid} is the host's own CD-ROM drive, and cloning that takes Sys.Console"),
            EJECT,
        ));
    }
    if config.has_keyed_memory {
        checks.push(Check::block(
            format!("template {vmid} has its memory as `current=...`, which CAPMOX cannot read"),
            "Set it as a plain number, with `qm set VMID --memory MIB`.",
        ));
    }
    // CAPMOX appends its drive to `boot`, which PVE accepts only after `order=`.
    if !config.has_boot_order {
        checks.push(Check::block(
            format!("template {vmid} has no `boot: order=...`, so CAPMOX cannot attach its cloud-init image"),
            "Set it with `qm set VMID --boot order=DISK`, where DISK is the boot disk, such as scsi0.",
        ));
    }
    checks
}

/// Without its boot disk a clone never joins. It may do without another.
fn displaced_disk(vmid: u32, config: &VmConfig) -> Option<Check> {
    let is_displaced = |disk: &Disk| disk.key == CLOUD_INIT_DRIVE && !disk.is_cloud_init;
    let place = config.disks.iter().position(is_displaced)?;
    let detail = format!("template {vmid} has a disk on {CLOUD_INIT_DRIVE}, which CAPMOX's cloud-init image replaces");
    let fix = "Attach that disk to another drive, such as scsi0, and correct the boot order.";
    Some(if place == 0 {
        Check::block(detail, fix)
    } else {
        Check::warn(detail, fix)
    })
}

/// A resize that PVE refuses fails inside a task, whose end CAPMOX ignores. The VM starts with its template's disks.
fn resize(vmid: u32, config: &VmConfig, placement: &Placement<'_>) -> Option<Check> {
    let BootVolume { disk: key, size } = placement.spec.boot_volume.as_ref()?;
    match config.disks.iter().find(|disk| disk.key == *key) {
        None => Some(Check::warn(
            format!("template {vmid} has no disk {key} to resize, so VMs keep its disks as they are"),
            "Correct disks.bootVolume.disk.",
        )),
        Some(disk) if *size < disk.size => Some(Check::warn(
            format!(
                "disk {key} of template {vmid} cannot shrink to {size}, so VMs keep its {}",
                disk.size
            ),
            "Raise disks.bootVolume.sizeGb to that.",
        )),
        Some(_) => None,
    }
}

/// A VM does not start while one of its drives names an image that cannot be opened.
fn image(TemplateId { host, vmid }: &TemplateId, iso: &AttachedIso, pve: &PveReadings) -> Option<Check> {
    let AttachedIso { key, store, volume } = iso;
    let drive = format!("{key} of template {vmid} holds {store}:{volume}");
    let path = format!("/storage/{store}");
    let images = pve.host(host).iso_images.get(store);
    let is_there = images.and_then(Reading::get).map(|images| images.contains(volume));
    let is_store_up = pve.store(host, store).map(|store| store.active || pve.is_silent(host));
    let may_not_look = pve.lacks(&path, "Datastore.Audit") || images.is_some_and(Reading::is_denied);

    Some(match (is_store_up, is_there) {
        (_, Some(false)) => Check::block(format!("{drive}, which is gone, so a clone will not start"), EJECT),
        (Some(true), Some(true)) => return None,
        (Some(false), _) => Check::block(format!("{drive}, and that store is down on {host}"), EJECT),
        _ if may_not_look => Check::skip(
            format!("{drive}, and the token lacks Datastore.Audit on {path}"),
            GRANT_AUDITOR,
        ),
        (None, _) => Check::block(format!("{drive}, and {host} has no such store"), EJECT),
        (Some(true), None) => {
            let why = images.map_or("not read yet", Reading::why_not);
            Check::unread(
                format!("{drive}, and that store's images are unknown: {why}"),
                images.unwrap_or(&Reading::default()),
            )
        }
    })
}
