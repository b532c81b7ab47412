//! The `qm` commands that give a host its own copy of a template.

use rangemap::RangeInclusiveSet;

use crate::model::{
    base::{
        ids::{HostName, TemplateId},
        shell::quoted,
    },
    observed::{pve::VmConfig, world::World},
};

/// PVE gives out the lowest free id, and by default none from here on. So no VM is given the id before the commands are
/// run, and no Machine's VM that CAPMOX is still destroying has had it.
const FIRST_UNOFFERED_VMID: u32 = 1_000_000;
const LAST_VMID: u32 = 999_999_999;

/// Ids that nothing has, and that neither PVE nor CAPMOX will give to a VM.
pub fn spare_vmids(world: &World) -> impl Iterator<Item = u32> {
    let templates = world.inventory.proxmox_machine_templates.values();
    let ranges = templates.filter_map(|template| template.spec.vmid_range.clone());
    let of_capmox = RangeInclusiveSet::from_iter(ranges.filter(|range| !range.is_empty()));
    let unoffered = FIRST_UNOFFERED_VMID..=LAST_VMID;
    let outside_ranges = Vec::from_iter(of_capmox.gaps(&unoffered)).into_iter().flatten();
    // CAPMOX takes the lowest free id of a range, so the highest are the next best.
    let inside_ranges = unoffered.rev().filter(move |vmid| of_capmox.contains(vmid));
    let resources = world.pve.resources.get();
    let candidates = outside_ranges.chain(inside_ranges);
    // Until PVE's list has been read, no id is known to be free.
    let free = resources.map(|resources| candidates.filter(|vmid| !resources.guests.contains_key(vmid)));
    free.into_iter().flatten()
}

pub struct CopyCommands {
    /// To be run first, where the original is.
    pub on_source: Vec<String>,
    pub on_target: Vec<String>,
}

impl CopyCommands {
    /// The copy loses the tags before it is a template, since a `templateSelector` fails once two templates match it.
    pub fn new(world: &World, original: &TemplateId, name: &str, host: &HostName, vmid: u32) -> Self {
        let config = world.pve.templates.get(original).and_then(|reading| reading.get());
        let mut on_source = vec![format!(
            "qm clone {} {vmid} --full --name {}",
            original.vmid,
            quoted(name)
        )];
        // PVE migrates no VM that has an ISO image from a local store in a drive.
        let is_shared = |store: &str| world.pve.store(host, store).is_some_and(|store| store.shared);
        for iso in config
            .iter()
            .flat_map(|config| &config.isos)
            .filter(|iso| !is_shared(&iso.store))
        {
            on_source.push(format!("qm set {vmid} --{} none,media=cdrom", quoted(&iso.key)));
        }
        let other_store = config.and_then(|config| store_in_place_of_a_missing_one(world, config, host));
        let mapping = other_store.map(|store| format!(" --targetstorage {}", quoted(store)));
        on_source.push(format!(
            "qm migrate {vmid} {}{}",
            quoted(host),
            mapping.unwrap_or_default()
        ));
        Self {
            on_source,
            on_target: vec![format!("qm set {vmid} --delete tags"), format!("qm template {vmid}")],
        }
    }
}

/// The host's roomiest store for disks, if it lacks one that the template is on.
fn store_in_place_of_a_missing_one<'a>(world: &'a World, config: &VmConfig, host: &HostName) -> Option<&'a str> {
    let stores = &world.pve.resources.get()?.hosts.get(host)?.stores;
    let usable = || stores.iter().filter(|store| store.active && store.holds_disks);
    let has_every_store = config
        .disks
        .iter()
        .all(|disk| usable().any(|store| store.name == disk.store));
    let roomiest = usable().max_by_key(|store| (!store.shared, store.available));
    roomiest.filter(|_| !has_every_store).map(|store| store.name.as_str())
}
