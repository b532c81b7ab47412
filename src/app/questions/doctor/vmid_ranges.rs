//! Whether CAPMOX's VMIDs are apart from everybody else's.

use std::collections::BTreeSet;

use super::{Findings, Level};
use crate::model::{observed::infrastructure::VmSource, plan::decision::abridged, snapshot::Snapshot};

pub fn check(findings: &mut Findings, snapshot: &Snapshot) {
    // A host group's template is a copy of its source's.
    let groups = snapshot.groups.iter().filter(|group| !group.deployment.is_host_group());
    let templates = groups.filter_map(|group| snapshot.world.inventory.proxmox_machine_template(&group.deployment));
    let unbounded =
        templates.filter(|template| template.spec.source != VmSource::Image && template.spec.vmid_range.is_none());
    let names = BTreeSet::from_iter(unbounded.map(|template| template.meta.name()));
    if names.is_empty() {
        return;
    }
    findings.add(
        Level::Warning,
        "vmid-range",
        format!(
            "with no vmIDRange in {}, PVE can give a removed worker's VMID to another guest, and CAPMOX destroys by VMID alone",
            abridged(names.into_iter(), ", ")
        ),
        "With your next change of ProxmoxMachineTemplate, which replaces the workers, set a vmIDRange from 2000000 up. PVE hands out none there.",
    );
}
