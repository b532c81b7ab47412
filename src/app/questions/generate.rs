//! The question of `generate`: a node group for each host that lacks one.
//!
//! Each draft is put into a copy of the world as if it existed, so that its size comes from the same model as
//! everything else.

mod manifests;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Question;
use crate::{
    app::Reader,
    model::{
        base::{
            ids::{Digest, TemplateId},
            limit_name::LimitName,
            selector::Selector,
        },
        capacity::evaluation::LimitState,
        groups::{advice::proposed_max_size, group::NodeGroup, look_alikes},
        observed::{
            annotations::{MAX_SIZE, parse_size},
            inventory::Kind,
            world::World,
        },
        resolve::{
            host_templates::HostTemplate,
            pools::drafts::{PoolHost, for_hosts},
            template_copies::{CopyCommands, spare_vmids},
        },
        snapshot::Snapshot,
    },
};
use manifests::Draft;
pub use manifests::Source;

/// No Kubernetes object can have this name.
const PROBE: &str = "(source)";
/// A MachineDeployment's name is a label's value.
const LONGEST_NAME: usize = 63;

#[derive(Serialize, Deserialize)]
pub struct Generate {
    /// The name of the MachineDeployment.
    pub from: String,
    /// As the command has read it, since a provider need not have the right to.
    pub source: Source,
    pub capacity_annotations: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Generated {
    pub objects: Vec<Value>,
    /// Comments and commands, for a shell.
    pub notes: Vec<String>,
}

impl Question for Generate {
    const NAME: &str = "generate";
    type Answer = Generated;

    async fn answer(self, reader: &Reader) -> anyhow::Result<Generated> {
        generate(reader, &self.from, &self.source, self.capacity_annotations).await
    }
}

async fn generate(
    reader: &Reader,
    from: &str,
    source: &Source,
    capacity_annotations: bool,
) -> anyhow::Result<Generated> {
    let snapshot = reader.cache.snapshot();
    snapshot
        .world
        .pve
        .resources
        .get()
        .with_context(|| format!("cannot read PVE: {}", snapshot.world.pve.resources.why_not()))?;
    let sighted = snapshot.world.pve.saw_every_guest(&snapshot.world.pve.resources);
    ensure!(
        sighted,
        "the PVE token cannot see every guest, so no VMID is known to be free; run `pve-autoscaler doctor`"
    );

    let Generated { mut objects, mut notes } = Generated::default();
    let probed = consider(reader, &[source.unchanged(PROBE)]).await;
    let model = named(&probed, PROBE)?;
    let stem = model
        .hosts
        .iter()
        .find_map(|host| from.strip_suffix(&format!("-{}", dns_label(host))))
        .unwrap_or(from);
    let is_alike = |group: &&NodeGroup| look_alikes::are(model, group, &probed.world);
    let mut free_vmids = spare_vmids(&probed.world);
    let mut drafts = Vec::new();
    let template = probed.world.inventory.proxmox_machine_template(&model.deployment);
    let template = template.context("the cluster changed while it was being read; try again")?;
    for pool_host in for_hosts(&model.deployment, template, &[], &probed.world) {
        let host = &pool_host.name;
        let name = name_for(stem, host);
        let existing = probed
            .groups
            .iter()
            .filter(|group| group.name() != PROBE)
            .filter(is_alike)
            .find(|group| group.hosts.contains(host));
        if let Some(group) = existing {
            notes.push(format!("# {host} has {} already.", group.name()));
        } else if probed.world.pve.is_offline(host) {
            notes.push(format!("# {host} is offline, and is left out."));
        } else if is_taken(&snapshot.world, &name) {
            notes.push(format!("# {host} is left out, as the name {name} is taken."));
        } else if matches!(pool_host.template, HostTemplate::Several(_)) {
            notes.push(format!("# {host} is left out, as several of its templates match."));
        } else if let HostTemplate::NoDevice(mapping) = &pool_host.template {
            notes.push(format!(
                "# {host} is left out, as the PCI mapping {mapping} has no device there."
            ));
        } else {
            let template = template_for(&probed.world, &pool_host, &mut free_vmids, &mut notes)?;
            drafts.push(source.pinned(&name, host, template));
        }
    }

    let max_size = max_size(&snapshot.world, from)?;
    let judged = consider(reader, &drafts).await;
    for draft in &mut drafts {
        let group = named(&judged, &draft.name)?;
        notes.extend(blocks(group));
        draft.set_max_size(max_size);
        if capacity_annotations {
            draft.add_capacity(model);
        }
        objects.extend([draft.template.clone(), draft.deployment.clone()]);
    }
    Ok(Generated { objects, notes })
}

/// A snapshot in which the drafts exist.
async fn consider(reader: &Reader, drafts: &[Draft]) -> Snapshot {
    let parser = &reader.api.parser;
    let add_drafts = |world: &mut World| {
        world.policy.selector = Selector::default();
        for draft in drafts {
            let mut deployment = draft.deployment.clone();
            deployment["spec"]["replicas"] = Value::from(0);
            deployment["metadata"]["uid"] = Value::from(draft.name.as_str());
            world.put(parser.parse(Kind::ProxmoxMachineTemplate, &draft.template));
            world.put(parser.parse(Kind::MachineDeployment, &deployment));
        }
    };
    reader.inquire().of_every_host(add_drafts).await
}

fn named<'a>(snapshot: &'a Snapshot, name: &str) -> anyhow::Result<&'a NodeGroup> {
    snapshot
        .groups
        .iter()
        .find(|group| group.name() == name)
        .context("the cluster changed while it was being read; try again")
}

fn is_taken(World { inventory, policy, .. }: &World, name: &str) -> bool {
    let key = policy.cluster.sibling(name);
    inventory.machine_deployments.contains_key(&key) || inventory.proxmox_machine_templates.contains_key(&key)
}

fn name_for(stem: &str, host: &str) -> String {
    let name = format!("{stem}-{}", dns_label(host));
    if name.len() <= LONGEST_NAME {
        return name;
    }
    let digest = Digest::of(&name);
    let kept = &name[..name.floor_char_boundary(LONGEST_NAME - digest.len() - 1)];
    format!("{}-{digest}", kept.trim_end_matches(['-', '.']))
}

fn dns_label(host: &str) -> String {
    host.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-")
}

/// The template that the host would clone in a pool. If it has none, says how to make it.
fn template_for(
    world: &World,
    PoolHost {
        name: host, template, ..
    }: &PoolHost,
    free_vmids: &mut impl Iterator<Item = u32>,
    notes: &mut Vec<String>,
) -> anyhow::Result<Option<TemplateId>> {
    let (original, name) = match template {
        HostTemplate::Found(id) => return Ok(id.clone()),
        HostTemplate::Uncopied(original, name) => (original, name),
        HostTemplate::NoOriginal(wanted) => bail!("PVE lacks {wanted}; run `pve-autoscaler doctor`"),
        HostTemplate::OutOfReach(lost, _) => bail!("the template is on {lost}, which is down; try again when it is up"),
        HostTemplate::Several(_) | HostTemplate::NoDevice(_) | HostTemplate::Unknown => {
            bail!("cannot tell which template {host} would clone; run `pve-autoscaler doctor`")
        }
    };
    let vmid = free_vmids.next().context("no VMID is free")?;
    let commands = CopyCommands::new(world, original, name, host, vmid);
    notes.push(format!(
        "# {host} has no template named {name}, and its group cannot grow until it does. On {}:",
        original.host
    ));
    notes.extend(commands.on_source);
    notes.push(format!("# Then on {host}:"));
    notes.extend(commands.on_target);
    Ok(Some(TemplateId {
        host: host.clone(),
        vmid,
    }))
}

/// The source's own. What a host can hold changes, and the live limits see to that.
fn max_size(world: &World, source: &str) -> anyhow::Result<u32> {
    let source = world
        .inventory
        .machine_deployments
        .get(&world.policy.cluster.sibling(source));
    let source = source.context("the cluster changed while it was being read; try again")?;
    let own = source.annotations.get(MAX_SIZE).and_then(|size| parse_size(size));
    Ok(own
        .filter(|size| *size > 0)
        .unwrap_or_else(|| proposed_max_size(source)))
}

fn blocks(group: &NodeGroup) -> impl Iterator<Item = String> {
    let limits = group.limits.iter();
    let blocking = limits.filter(|limit| limit.state == LimitState::Blocked && limit.name != LimitName::Template);
    blocking.map(|limit| format!("# {} cannot grow yet. {}", group.name(), limit.explain()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_is_cut_to_a_labels_length_and_stays_its_hosts_own() {
        assert_eq!(name_for("workers", "PV_1"), "workers-pv-1");
        let names = ["pv1", "pv2"].map(|host| name_for(&"long-".repeat(13), host));
        assert!(
            names[0] != names[1] && names.iter().all(|name| name.len() <= 63),
            "{names:?}"
        );
    }
}
