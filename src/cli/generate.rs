//! The `generate` command: a node group for each host that lacks one.
//!
//! Each draft is put into a copy of the world as if it existed, so that its size comes from the same model as
//! everything else.

mod manifests;

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use super::output;
use crate::{
    app::{Session, Settings},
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
            pool::POOL_HOSTS,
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
use manifests::{Draft, Source};

/// No Kubernetes object can have this name.
const PROBE: &str = "(source)";
/// A MachineDeployment's name is a label's value.
const LONGEST_NAME: usize = 63;

pub async fn run(mut settings: Settings, from: &str, capacity_annotations: bool) -> anyhow::Result<()> {
    settings.policy.selector = Selector::default();
    let mut session = Session::start(settings).await?;
    let snapshot = session.synced().await?;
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

    let source = load(&session, from).await?;
    let probed = consider(&session, &[source.unchanged(PROBE)]).await;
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
            output::note(&format!("# {host} has {} already.", group.name()));
        } else if probed.world.pve.is_offline(host) {
            output::note(&format!("# {host} is offline, and is left out."));
        } else if is_taken(&snapshot.world, &name) {
            output::note(&format!("# {host} is left out, as the name {name} is taken."));
        } else if matches!(pool_host.template, HostTemplate::Several(_)) {
            output::note(&format!("# {host} is left out, as several of its templates match."));
        } else if let HostTemplate::NoDevice(mapping) = &pool_host.template {
            output::note(&format!(
                "# {host} is left out, as the PCI mapping {mapping} has no device there."
            ));
        } else {
            let template = template_for(&probed.world, &pool_host, &mut free_vmids)?;
            drafts.push(source.pinned(&name, host, template));
        }
    }

    let max_size = max_size(&snapshot.world, from)?;
    let judged = consider(&session, &drafts).await;
    for draft in &mut drafts {
        let group = named(&judged, &draft.name)?;
        note_blocks(group);
        draft.set_max_size(max_size);
        if capacity_annotations {
            draft.add_capacity(model);
        }
        for object in [&draft.template, &draft.deployment] {
            output::print(&format!("---\n{}", serde_saphyr::to_string(object)?))?;
        }
    }
    Ok(())
}

async fn load(session: &Session, name: &str) -> anyhow::Result<Source> {
    let cluster = &session.cache.policy.cluster;
    let key = cluster.sibling(name);
    let deployment = session
        .api
        .get_raw(Kind::MachineDeployment, &key)
        .await
        .context("cannot read the MachineDeployment given as --from")?;
    let cluster = &cluster.name;
    ensure!(
        deployment["spec"]["clusterName"] == **cluster,
        "{name} does not belong to cluster {cluster}; check --cluster-name"
    );
    ensure!(
        deployment["metadata"]["labels"]
            .get("topology.cluster.x-k8s.io/owned")
            .is_none(),
        "{name} is owned by a ClusterClass, which would not manage copies of it; make it a pool instead, with the \
         annotation {POOL_HOSTS} on its entry under the Cluster's spec.topology.workers"
    );
    ensure!(
        deployment["metadata"]["annotations"][POOL_HOSTS].is_null(),
        "{name} is a pool's source, and the provider makes its groups; see `pve-autoscaler status`"
    );
    let reference = &deployment["spec"]["template"]["spec"]["infrastructureRef"];
    ensure!(
        reference["kind"] == "ProxmoxMachineTemplate",
        "{name} does not use a ProxmoxMachineTemplate"
    );
    let template = session
        .api
        .get_raw(
            Kind::ProxmoxMachineTemplate,
            &key.sibling(reference["name"].as_str().unwrap_or_default()),
        )
        .await?;
    Ok(Source { deployment, template })
}

/// A snapshot in which the drafts exist.
async fn consider(session: &Session, drafts: &[Draft]) -> Snapshot {
    let build = || {
        let mut world = session.cache.world();
        for draft in drafts {
            let mut deployment = draft.deployment.clone();
            deployment["spec"]["replicas"] = Value::from(0);
            deployment["metadata"]["uid"] = Value::from(draft.name.as_str());
            world.put(session.api.parser.parse(Kind::ProxmoxMachineTemplate, &draft.template));
            world.put(session.api.parser.parse(Kind::MachineDeployment, &deployment));
        }
        Snapshot::build(world)
    };
    // Every host is being read already, but a draft can name a template that no real group uses.
    let first = build();
    for id in &first.poll_targets.templates {
        if !first.world.pve.templates.contains_key(id) {
            session.poller.read_template(id).await;
        }
    }
    build()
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
    output::note(&format!(
        "# {host} has no template named {name}, and its group cannot grow until it does. On {}:",
        original.host
    ));
    commands.on_source.iter().for_each(|line| output::note(line));
    output::note(&format!("# Then on {host}:"));
    commands.on_target.iter().for_each(|line| output::note(line));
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

fn note_blocks(group: &NodeGroup) {
    for limit in group
        .limits
        .iter()
        .filter(|limit| limit.state == LimitState::Blocked && limit.name != LimitName::Template)
    {
        output::note(&format!("# {} cannot grow yet. {}", group.name(), limit.explain()));
    }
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
