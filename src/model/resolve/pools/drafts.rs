//! What should exist: one pure function of a source and the hosts.

use std::sync::Arc;

use jiff::Timestamp;

use crate::model::{
    base::ids::{Digest, HostName, TemplateId},
    observed::{
        infrastructure::{ProxmoxMachineTemplate, VmSource},
        objects::{MachineDeployment, ObjectRef},
        pool::{KnownTemplate, PVE_TEMPLATE, PoolTie},
        world::World,
    },
    resolve::host_templates::{self, HostTemplate},
};

/// Cluster API adds twelve characters to make a Machine's name, which is a host name and so has 63 at most.
const LONGEST_NAME: usize = 51;
const HASH_LENGTH: usize = 6;
const LONGEST_HOST_PART: usize = 20;

#[derive(Clone, Debug)]
pub struct PoolHost {
    pub name: HostName,
    pub template: HostTemplate,
    /// If the host has a template to clone.
    pub draft: Option<Draft>,
}

/// A host group that should exist. Its MachineDeployment and both its templates have this name.
#[derive(Clone, Debug, PartialEq)]
pub struct Draft {
    pub name: String,
    pub pool: String,
    pub host: HostName,
    pub revision: Digest,
    /// `None` for a machine that is built from an image.
    pub template: Option<TemplateId>,
    /// For the group to remember.
    pub original: Option<KnownTemplate>,
}

impl Draft {
    pub fn existing<'a>(&self, world: &'a World) -> Option<&'a Arc<MachineDeployment>> {
        let key = world.policy.cluster.sibling(&self.name);
        let found = world.inventory.machine_deployments.get(&key)?;
        let is_ours =
            found.cluster == world.policy.cluster && found.is_host_group() && found.pool_name() == Some(&self.pool);
        is_ours.then_some(found)
    }

    /// Whether a group of another name makes the very same VMs. `original` is the source's template.
    fn is_met_by(&self, group: &MachineDeployment, original: &ProxmoxMachineTemplate, world: &World) -> bool {
        let tie = PoolTie::HostGroup {
            pool: &self.pool,
            host: &self.host,
            revision: &self.revision,
        };
        let is_its_copy = |copy: &Arc<ProxmoxMachineTemplate>| {
            let source = self.template.clone().map_or(VmSource::Image, VmSource::Template);
            copy.unpinned_digest == original.unpinned_digest && copy.spec.source == source
        };
        let copy = world.inventory.proxmox_machine_templates.get(&group.meta.key);
        group.pool_tie() == Some(tie) && !group.meta.deleting && copy.is_some_and(is_its_copy)
    }

    /// Whether an object that we did not make has its name.
    pub fn is_taken(&self, world: &World) -> bool {
        let key = world.policy.cluster.sibling(&self.name);
        let inventory = &world.inventory;
        let by_deployment = inventory.machine_deployments.contains_key(&key) && self.existing(world).is_none();
        let template = inventory.proxmox_machine_templates.get(&key);
        by_deployment || template.is_some_and(|template| template.made_for.is_none())
    }
}

/// Every host of the PVE cluster, with the group that this source would have there. `groups` are those that it has.
pub fn for_hosts(
    source: &MachineDeployment,
    template: &ProxmoxMachineTemplate,
    groups: &[&Arc<MachineDeployment>],
    world: &World,
) -> Vec<PoolHost> {
    let revision = revision(source);
    let forced_at = forced_at(source, world);
    let forced_text = forced_at.map(|at| at.to_string()).unwrap_or_default();
    let original = original(template, groups, world);

    let draft_for = |host: &HostName, pve_template: &Option<TemplateId>| {
        // A group never changes its template, so whatever would change it gives another name.
        let vmid = pve_template.as_ref().map(|id| format!("{}/{}", id.host, id.vmid));
        let identity = [
            source.meta.name(),
            host,
            &revision,
            &forced_text,
            &template.digest,
            &vmid.unwrap_or_default(),
        ];
        let mut draft = Draft {
            name: name(source.meta.name(), host, &Digest::of(&identity.join("\n"))),
            pool: source.meta.name().to_owned(),
            host: host.clone(),
            revision: revision.clone(),
            template: pve_template.clone(),
            original: original.clone(),
        };
        // The digest also changes with the API version that the template is read in, which calls for no new group.
        let is_as_good = |group: &&&Arc<MachineDeployment>| {
            draft.is_met_by(group, template, world) && forced_at.is_none_or(|at| at <= group.meta.created)
        };
        if draft.existing(world).is_none()
            && let Some(group) = groups.iter().find(is_as_good)
        {
            group.meta.name().clone_into(&mut draft.name);
        }
        draft
    };
    let on_host = |host: &HostName| {
        let choice = host_templates::choose(&template.spec, original.as_ref(), host, &world.pve);
        PoolHost {
            name: host.clone(),
            draft: match &choice {
                HostTemplate::Found(pve_template) => Some(draft_for(host, pve_template)),
                _ => None,
            },
            template: choice,
        }
    };
    let hosts = world.pve.host_names();
    hosts.map(on_host).collect()
}

/// The PVE template that a source means. `groups` are those of its pool.
pub fn original(
    template: &ProxmoxMachineTemplate,
    groups: &[&Arc<MachineDeployment>],
    world: &World,
) -> Option<KnownTemplate> {
    let remembering = groups
        .iter()
        .filter(|group| group.annotations.contains_key(PVE_TEMPLATE));
    let newest = remembering.max_by_key(|group| group.meta.created);
    let remembered = newest.and_then(|group| group.known_template());
    host_templates::identify(&template.spec, remembered, &world.pve)
}

/// Stands for what makes Cluster API roll a MachineDeployment. If this ever changed, an upgrade of ours would replace
/// every Machine of every pool.
pub fn revision(source: &MachineDeployment) -> Digest {
    let spec = &source.template_spec;
    let named = |reference: &Option<ObjectRef>| {
        reference
            .as_ref()
            .map(|found| format!("{}/{}", found.kind, found.key.name))
    };
    let parts = [
        spec.version.clone(),
        named(&spec.infrastructure),
        named(&spec.bootstrap),
        spec.bootstrap_secret.clone(),
        spec.failure_domain.clone(),
    ];
    Digest::of(&parts.map(Option::unwrap_or_default).join("\n"))
}

/// The source's `rolloutAfter`, once it has surely come. It outdates the groups from before it, and is no part of the
/// revision: taking it away again, or moving it on, would otherwise replace every Machine a second time.
pub fn forced_at(source: &MachineDeployment, world: &World) -> Option<Timestamp> {
    source.rollout_after.filter(|after| *after <= world.management_now())
}

/// Whether any revision of a pool could have had a group of this name on a host.
pub fn could_be_named(group: &str, source: &str, host: &str) -> bool {
    let is_a_hash = |hash: &&str| hash.len() == HASH_LENGTH && hash.chars().all(|c| c.is_ascii_hexdigit());
    let hash = group.rsplit('-').next().filter(is_a_hash);
    hash.is_some_and(|hash| name(source, host, &hash.into()) == group)
}

fn name(source: &str, host: &str, identity: &Digest) -> String {
    let host = shortened(host, LONGEST_HOST_PART);
    let source = shortened(source, LONGEST_NAME - HASH_LENGTH - host.len() - "--".len());
    format!("{source}-{host}-{}", &identity[..HASH_LENGTH])
}

/// As a DNS label of at most this length.
pub fn shortened(name: &str, length: usize) -> String {
    let plain = name.chars().map(|c| {
        if c.is_ascii_alphanumeric() {
            c.to_ascii_lowercase()
        } else {
            '-'
        }
    });
    String::from_iter(plain.take(length)).trim_end_matches('-').to_owned()
}
