//! Which PVE template a host clones, for a machine that was written with another host in mind.

use super::placement::tagged;
use crate::model::{
    base::ids::{HostName, TemplateId},
    observed::{
        infrastructure::{ProxmoxMachineSpec, TagMatch, VmSource},
        pve::{PveReadings, Resources, VmConfig},
    },
};

#[derive(Clone, Debug, PartialEq)]
pub enum HostTemplate {
    /// `None` for a machine that is built from an image.
    Found(Option<TemplateId>),
    /// The host has no copy of this template, which has this name.
    Uncopied(TemplateId, String),
    /// These all match, and we cannot tell which is meant.
    Several(Vec<u32>),
    /// There is nothing to copy either. The text says what was looked for.
    NoOriginal(String),
    /// PVE has not told us enough just now.
    Unknown,
}

/// The machine's own template where PVE can clone it to the host. Otherwise the host's copy: the one with the
/// selector's tags, or with the same name.
pub fn choose(spec: &ProxmoxMachineSpec, host: &HostName, pve: &PveReadings) -> HostTemplate {
    // The rows of a host that is down lose their names, and with them every sign of being a template.
    let is_clear = pve.resources.error.is_none() && pve.saw_every_guest(&pve.resources) && !pve.is_offline(host);
    let Some(resources) = pve.resources.get().filter(|_| is_clear) else {
        return HostTemplate::Unknown;
    };
    match &spec.source {
        VmSource::Image => HostTemplate::Found(None),
        VmSource::Template(original) => from_original(original, spec, host, resources, pve),
        VmSource::Tagged(tags, rule) => {
            // Ranked over the whole cluster, as CAPMOX does: a host's own variant with a further tag is not the best match.
            let mut best = tagged(tags, *rule, resources, |_| true);
            if *rule == TagMatch::BestSubset {
                let tag_count = |id: &TemplateId| resources.guests.get(&id.vmid).map(|row| row.tags.len());
                let fewest = best.iter().filter_map(tag_count).min();
                best.retain(|id| tag_count(id) == fewest);
            }
            if let Some(own) = only(best.iter().filter(|id| id.host == *host).cloned().collect()) {
                return own;
            }
            let name = |id: &TemplateId| resources.guests.get(&id.vmid).map(|row| &row.name);
            match best.first() {
                None => HostTemplate::NoOriginal(format!("a template with the tags {}", tags.join(";"))),
                Some(first) if best.iter().all(|other| name(other) == name(first)) => {
                    from_original(first, spec, host, resources, pve)
                }
                Some(_) => HostTemplate::Several(best.iter().map(|id| id.vmid).collect()),
            }
        }
    }
}

/// The template whose configuration [`choose`] may need.
pub fn original(spec: &ProxmoxMachineSpec, pve: &PveReadings) -> Option<TemplateId> {
    match &spec.source {
        VmSource::Image => None,
        VmSource::Template(original) => Some(original.clone()),
        VmSource::Tagged(tags, rule) => tagged(tags, *rule, pve.resources.get()?, |_| true).into_iter().next(),
    }
}

fn from_original(
    original: &TemplateId,
    spec: &ProxmoxMachineSpec,
    host: &HostName,
    resources: &Resources,
    pve: &PveReadings,
) -> HostTemplate {
    let row = resources.guests.get(&original.vmid);
    let Some(row) = row.filter(|row| row.host == original.host) else {
        return HostTemplate::NoOriginal(format!("template {} on {}", original.vmid, original.host));
    };
    if original.host == *host {
        return HostTemplate::Found(Some(original.clone()));
    }
    let config = pve.templates.get(original).and_then(|reading| reading.get());
    let (Some(config), Some(name)) = (config, &row.name) else {
        return HostTemplate::Unknown;
    };
    let can_write_there = spec
        .storage
        .iter()
        .all(|store| may_have_store(&original.host, store, pve));
    if can_write_there && is_clonable_to(host, config, spec, pve) {
        return HostTemplate::Found(Some(original.clone()));
    }

    let is_its_copy = |vmid: &&u32| {
        let copy = resources.guests.get(vmid);
        copy.is_some_and(|copy| copy.host == *host && copy.name.as_ref() == Some(name))
    };
    let copies = resources.templates.iter().filter(is_its_copy);
    let ids = copies.map(|vmid| TemplateId {
        host: host.clone(),
        vmid: *vmid,
    });
    only(ids.collect()).unwrap_or_else(|| HostTemplate::Uncopied(original.clone(), name.clone()))
}

/// PVE clones to another host only if every store involved is shared.
fn is_clonable_to(host: &HostName, config: &VmConfig, spec: &ProxmoxMachineSpec, pve: &PveReadings) -> bool {
    let of_disks = config.disks.iter().map(|disk| &disk.store);
    let of_images = config.isos.iter().map(|iso| &iso.store);
    let mut involved = of_disks.chain(of_images).chain(&spec.storage);
    involved.all(|name| pve.store(host, name).is_some_and(|store| store.shared))
}

/// PVE leaves out the stores that the token may not see, so a store is only known to be absent if it may.
pub fn may_have_store(host: &HostName, name: &str, pve: &PveReadings) -> bool {
    pve.store(host, name).is_some() || !pve.grants(&format!("/storage/{name}"), "Datastore.Audit")
}

/// `None` if there is no candidate.
fn only(mut candidates: Vec<TemplateId>) -> Option<HostTemplate> {
    if candidates.len() > 1 {
        return Some(HostTemplate::Several(candidates.iter().map(|id| id.vmid).collect()));
    }
    candidates.pop().map(|id| HostTemplate::Found(Some(id)))
}
