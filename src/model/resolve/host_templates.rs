//! Which PVE template a host clones, for a machine that was written with another host in mind.

use super::placement::tagged;
use crate::model::{
    base::ids::{HostName, TemplateId},
    observed::{
        infrastructure::{ProxmoxMachineSpec, TagMatch, VmSource},
        pool::KnownTemplate,
        pve::{PciRequest, PveReadings, Resources, VmConfig},
    },
};

#[derive(Clone, Debug, PartialEq)]
pub enum HostTemplate {
    /// `None` for a machine that is built from an image.
    Found(Option<TemplateId>),
    /// The host has no copy of this template, which has this name.
    Uncopied(TemplateId, String),
    /// It has no copy, and no use for one: the template needs a device of this PCI mapping.
    NoDevice(String),
    /// The original is on this lost host, and nothing stands in for it. With its name, if that is known.
    OutOfReach(HostName, Option<String>),
    /// These all match, and we cannot tell which is meant.
    Several(Vec<u32>),
    /// There is nothing to copy either. The text says what was looked for.
    NoOriginal(String),
    /// PVE has not told us enough just now.
    Unknown,
}

/// The machine's own template where PVE can clone it to the host. Otherwise the host's copy: the one with the
/// selector's tags, or with the same name.
pub fn choose(
    spec: &ProxmoxMachineSpec,
    known: Option<&KnownTemplate>,
    host: &HostName,
    pve: &PveReadings,
) -> HostTemplate {
    // The rows of a host that is down lose their names, and with them every sign of being a template.
    let is_clear = pve.resources.error.is_none() && pve.saw_every_guest(&pve.resources) && !pve.is_offline(host);
    let Some(resources) = pve.resources.get().filter(|_| is_clear) else {
        return HostTemplate::Unknown;
    };
    let lost = known.filter(|known| pve.is_lost(&known.host));
    match &spec.source {
        VmSource::Image => HostTemplate::Found(None),
        VmSource::Template(original) if pve.is_lost(&original.host) => match lost {
            Some(lost) => stand_in(lost, spec, host, pve),
            None => HostTemplate::OutOfReach(original.host.clone(), None),
        },
        VmSource::Template(original) => from_original(original, spec, host, resources, pve),
        VmSource::Tagged(tags, rule) => {
            // Ranked over the whole cluster, as CAPMOX does: a host's own variant with a further tag is not the best match.
            let mut best = tagged(tags, *rule, resources, |on| !pve.is_lost(on));
            if let Some(lost) = lost {
                // While the best match is out of sight, a variant of it would pass for the best.
                let may_mislead = *rule == TagMatch::BestSubset && pve.is_offline(&lost.host);
                if best.is_empty() || may_mislead {
                    return stand_in(lost, spec, host, pve);
                }
            }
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

/// The template that a machine means, as PVE shows it or else as it was `remembered`.
pub fn identify(
    spec: &ProxmoxMachineSpec,
    remembered: Option<KnownTemplate>,
    pve: &PveReadings,
) -> Option<KnownTemplate> {
    let source = match &spec.source {
        VmSource::Image => return None,
        VmSource::Template(id) => format!("{}/{}", id.host, id.vmid),
        VmSource::Tagged(tags, _) => tags.join(";"),
    };
    let remembered = remembered.filter(|remembered| remembered.source == source);
    if remembered
        .as_ref()
        .is_some_and(|remembered| pve.is_lost(&remembered.host))
    {
        return remembered;
    }
    let shown = || {
        let TemplateId { host, vmid } = original(spec, pve)?;
        let row = pve.resources.get()?.guests.get(&vmid).filter(|row| row.host == host)?;
        let name = row.name.clone()?;
        Some(KnownTemplate { source, host, name })
    };
    shown().or(remembered)
}

/// The templates of that name on the other hosts that are up.
pub fn namesakes<'a>(original: &'a KnownTemplate, pve: &'a PveReadings) -> impl Iterator<Item = TemplateId> + 'a {
    let resources = pve.resources.get();
    let vmids = resources.into_iter().flat_map(|resources| &resources.templates);
    vmids.filter_map(move |&vmid| {
        let row = resources?.guests.get(&vmid)?;
        let is_one = row.name.as_ref() == Some(&original.name) && row.host != original.host && !pve.is_lost(&row.host);
        is_one.then(|| TemplateId {
            host: row.host.clone(),
            vmid,
        })
    })
}

/// What a host clones while the original's own host is lost: its own copy, or else another's on shared storage.
pub fn stand_in(
    original: &KnownTemplate,
    spec: &ProxmoxMachineSpec,
    host: &HostName,
    pve: &PveReadings,
) -> HostTemplate {
    let (own, others): (Vec<_>, Vec<_>) = namesakes(original, pve).partition(|id| id.host == *host);
    if let Some(own) = only(own) {
        return own;
    }
    let config = |id: &TemplateId| pve.templates.get(id).and_then(|reading| reading.get());
    let is_usable = |id: &&TemplateId| config(id).is_some_and(|config| is_clonable(id, config, host, spec, pve));
    match others.iter().find(is_usable) {
        Some(id) => HostTemplate::Found(Some(id.clone())),
        None if others.iter().any(|id| config(id).is_none()) => HostTemplate::Unknown,
        None => HostTemplate::OutOfReach(original.host.clone(), Some(original.name.clone())),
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
    if is_clonable(original, config, host, spec, pve) {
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
    only(ids.collect()).unwrap_or_else(|| match missing_mapping(config, host, pve) {
        Some(mapping) => HostTemplate::NoDevice(mapping.to_owned()),
        None => HostTemplate::Uncopied(original.clone(), name.clone()),
    })
}

/// A PCI mapping that the template needs, and that is known to have no device on the host.
pub fn missing_mapping<'a>(config: &'a VmConfig, host: &HostName, pve: &PveReadings) -> Option<&'a str> {
    let mappings = pve.pci_mappings.get()?;
    let is_missing = |name: &&str| {
        let devices = mappings.get(*name);
        devices.is_some_and(|devices| devices.iter().all(|device| device.host != *host))
    };
    config.pci.iter().filter_map(PciRequest::mapping).find(is_missing)
}

/// PVE clones to another host only if every store involved is shared, and the template's own host has them too.
fn is_clonable(
    template: &TemplateId,
    config: &VmConfig,
    host: &HostName,
    spec: &ProxmoxMachineSpec,
    pve: &PveReadings,
) -> bool {
    let of_disks = config.disks.iter().map(|disk| &disk.store);
    let of_images = config.isos.iter().map(|iso| &iso.store);
    let mut involved = of_disks.chain(of_images).chain(&spec.storage);
    let can_be_written = |name: &String| may_have_store(&template.host, name, pve);
    spec.storage.iter().all(can_be_written)
        && involved.all(|name| pve.store(host, name).is_some_and(|store| store.shared))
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
