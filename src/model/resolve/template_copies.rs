//! The `qm` commands that give a host its own copy of a template.

use rangemap::RangeInclusiveSet;

use crate::model::{
    base::{
        ids::{HostName, TemplateId},
        shell::quoted,
    },
    observed::{
        pve::{Store, VmConfig},
        world::World,
    },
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
        // PVE migrates no VM that has an ISO image from a local store in a drive.
        let is_shared = |store: &str| world.pve.store(host, store).is_some_and(|store| store.shared);
        let isos = config.iter().flat_map(|config| &config.isos);
        let ejections = isos
            .filter(|iso| !is_shared(&iso.store))
            .map(|iso| format!("qm set {vmid} --{} none,media=cdrom", quoted(&iso.key)));
        let untag = format!("qm set {vmid} --delete tags");
        let convert = format!("qm template {vmid}");

        let other_store = config.and_then(|config| store_in_place_of_a_missing_one(world, config, host));
        if let Some((config, store)) = config.zip(other_store)
            && !can_migrate(world, &original.host, config, store)
        {
            let restore = format!("qmrestore - {vmid} --unique 1 --storage {}", quoted(&store.name));
            let backup = format!(
                "vzdump {} --stdout | ssh {} {}",
                original.vmid,
                quoted(host),
                quoted(&restore)
            );
            // The backup of a template is restored as one.
            let convert = (!config.template).then_some(convert);
            return Self {
                on_source: vec![backup],
                on_target: [untag].into_iter().chain(ejections).chain(convert).collect(),
            };
        }
        let clone = format!("qm clone {} {vmid} --full --name {}", original.vmid, quoted(name));
        let mapping = other_store.map(|store| format!(" --targetstorage {}", quoted(&store.name)));
        let migrate = format!("qm migrate {vmid} {}{}", quoted(host), mapping.unwrap_or_default());
        Self {
            on_source: [clone].into_iter().chain(ejections).chain([migrate]).collect(),
            on_target: vec![untag, convert],
        }
    }
}

/// A migration never moves a disk off a shared store, and sends it in its store's own format, which another kind of
/// store may not read. A backup has neither limit.
fn can_migrate(world: &World, from: &HostName, config: &VmConfig, target: &Store) -> bool {
    config.disks.iter().all(|disk| {
        let store = world.pve.store(from, &disk.store);
        store.is_some_and(|store| !store.shared && store.plugin == target.plugin)
    })
}

/// The host's roomiest store for disks, if it lacks one that the template is on.
fn store_in_place_of_a_missing_one<'a>(world: &'a World, config: &VmConfig, host: &HostName) -> Option<&'a Store> {
    let stores = &world.pve.resources.get()?.hosts.get(host)?.stores;
    let usable = || stores.iter().filter(|store| store.active && store.holds_disks);
    let has_every_store = config
        .disks
        .iter()
        .all(|disk| usable().any(|store| store.name == disk.store));
    let roomiest = usable().max_by_key(|store| (!store.shared, store.available));
    roomiest.filter(|_| !has_every_store)
}
