//! Whether PVE will clone the template, to that host and store.

use super::Context;
use crate::model::{
    base::ids::{HostName, TemplateId},
    capacity::check::Check,
    observed::pve::{ErrorKind, PveReadings, Reading, VmConfig},
    resolve::host_templates,
};

const CORRECT_REFERENCE: &str = "Correct sourceNode and templateID, or the templateSelector, in the machine template.";
const COPY_TEMPLATE: &str = "Give each host its own template and MachineDeployment: see `pve-autoscaler generate`.";

pub fn usable(context: &Context<'_>) -> Vec<Check> {
    let id = match &context.placement.template {
        Ok(Some(id)) => id,
        Ok(None) => return Vec::new(),
        Err(why) => return vec![Check::block(why, CORRECT_REFERENCE)],
    };
    if let Some(block) = out_of_reach(&context.world.pve, id) {
        return vec![block];
    }
    vec![match context.placement.config {
        Some(_) if context.placement.spec.snapshot.is_some() => {
            Check::pass(format!("the snapshot of VM {} on {} is ready", id.vmid, id.host))
        }
        Some(config) => configured(id, config),
        None => unread(context, id),
    }]
}

/// What the cluster's list of guests has against the template.
fn out_of_reach(pve: &PveReadings, TemplateId { host, vmid }: &TemplateId) -> Option<Check> {
    if pve.has_left(host) {
        let detail = format!("template {vmid} is to be on {host}, which PVE does not have");
        return Some(Check::block(detail, CORRECT_REFERENCE));
    }
    // A blind token misses the template too, which `privileges` explains better.
    if pve.saw_every_guest(&pve.resources) {
        let Some(row) = pve.resources.get()?.guests.get(vmid) else {
            return Some(Check::block(format!("there is no template {vmid}"), CORRECT_REFERENCE));
        };
        if row.host != *host {
            return Some(Check::block(
                format!("template {vmid} is on {}, not on {host}", row.host),
                CORRECT_REFERENCE,
            ));
        }
        if let Some(lock) = &row.lock {
            return Some(Check::block(
                format!("template {vmid} is locked ({lock})"),
                "Wait for that task, or run `qm unlock VMID`.",
            ));
        }
    }
    pve.is_offline(host).then(|| {
        Check::block(
            format!("template {vmid} is on {host}, which is offline"),
            "Bring that host back.",
        )
    })
}

fn configured(TemplateId { host, vmid }: &TemplateId, config: &VmConfig) -> Check {
    if config.template {
        return Check::pass(format!("template {vmid} on {host} is ready"));
    }
    Check::warn(
        format!("VM {vmid} is not a template. PVE copies it in full, with whatever it has become since it was made"),
        "Convert it with `qm template VMID`.",
    )
}

fn unread(context: &Context<'_>, id: &TemplateId) -> Check {
    let snapshot = context.placement.spec.snapshot.as_deref();
    let reading = context.world.pve.original(id, snapshot);
    let why = reading.map_or("not read yet", Reading::why_not);
    let detail = format!("template {} on {} cannot be read: {why}", id.vmid, id.host);

    if snapshot.is_some() {
        Check::block(
            detail,
            "Check snapName in the machine template, and see the limits privileges and stale.",
        )
    } else if reading.is_some_and(|reading| reading.failed_with(ErrorKind::Missing)) {
        Check::block(detail, CORRECT_REFERENCE)
    } else {
        Check::block(detail, "See the limits privileges and stale.")
    }
}

pub fn clonable(context: &Context<'_>, host: &HostName) -> Vec<Check> {
    let Context { world, placement, .. } = *context;
    let (Some(id), Some(config)) = (placement.template_id(), placement.config) else {
        return Vec::new();
    };
    let template_stores = || config.disks.iter().map(|disk| disk.store.as_str());
    let mut checks = Vec::new();

    // PVE clones to another host only if every store involved is shared.
    if id.host != *host {
        // A store that neither host lists is the `storage` limit's to report.
        let is_local = |name: &&str| {
            let store = world.pve.store(host, name).or_else(|| world.pve.store(&id.host, name));
            // A token that may see no store still knows that PVE's own `local` is never shared.
            store.map_or(*name == "local", |store| !store.shared)
        };
        let iso_stores = config.isos.iter().map(|iso| iso.store.as_str());
        let mut involved = template_stores()
            .chain(placement.spec.storage.as_deref())
            .chain(iso_stores);
        if let Some(store) = involved.find(is_local) {
            let detail = format!(
                "PVE cannot clone template {} from {} to {host}, as store {store} is local",
                id.vmid, id.host
            );
            checks.push(Check::block(detail, COPY_TEMPLATE));
        }
        if let Some(store) = &placement.spec.storage
            && !host_templates::may_have_store(&id.host, store, &world.pve)
        {
            checks.push(Check::block(
                format!("store {store} is not enabled on {}, which does the cloning", id.host),
                "Add that host to the store's nodes, or give this host its own template.",
            ));
        }
    }

    let is_thick_lvm = |name: &&str| world.pve.store(host, name).is_some_and(|store| store.plugin == "lvm");
    let linked_disks = config.disks.iter().filter(|disk| disk.is_linked_to());
    if placement.spec.linked
        && config.template
        && let Some(store) = linked_disks.map(|disk| disk.store.as_str()).find(is_thick_lvm)
    {
        checks.push(Check::block(
            format!("store {store} is thick LVM, which cannot link clones"),
            "Set `full: true`.",
        ));
    }
    checks
}
