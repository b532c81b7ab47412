//! Which MachineDeployments make up each pool, and which host groups it should have.

pub mod drafts;

use std::{collections::BTreeMap, sync::Arc};

use self::drafts::{Draft, PoolHost};
use crate::model::{
    base::ids::{Digest, HostName},
    observed::{
        notes::Duty,
        objects::{MachineDeployment, ObjectRef},
        pool::{KnownTemplate, PoolSettings, PoolTie, SYNCED},
        world::World,
    },
};

#[derive(Clone, Debug)]
pub struct Pool {
    /// Its source's.
    pub name: String,
    pub state: PoolState,
    /// The source is one of them.
    pub members: Vec<PoolMember>,
}

#[derive(Clone, Debug)]
pub enum PoolState {
    Active(ActivePool),
    /// Its source cannot be read, so nothing is made, deleted or scaled.
    Faulty {
        source: Arc<MachineDeployment>,
        why: String,
    },
    /// The source or its annotation is gone.
    Abandoned {
        /// The source, if only its annotation is gone. It is an ordinary group again.
        former_source: Option<Arc<MachineDeployment>>,
    },
}

#[derive(Clone, Debug)]
pub struct ActivePool {
    pub source: Arc<MachineDeployment>,
    pub settings: PoolSettings,
    pub revision: Digest,
    pub original: Option<KnownTemplate>,
    /// The PVE cluster's hosts that `pool-hosts` matches.
    pub hosts: Vec<PoolHost>,
}

#[derive(Clone, Debug)]
pub struct PoolMember {
    pub deployment: Arc<MachineDeployment>,
    pub role: Role,
    /// Of a host group.
    pub host: Option<HostName>,
}

/// Only a current host group grows. All others keep their Machines until cluster-autoscaler finds them idle, except
/// that those of an outdated one are replaced.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum Role {
    Source,
    HandMade,
    Current,
    /// Of the current revision, but its host has a newer group, such as one for a template under a new VMID.
    Superseded,
    /// Of an earlier revision.
    Outdated,
    /// Its host has left the pool, or the pool is gone.
    Departed,
    /// Somebody has changed its version or a template reference, so it is no longer what we made.
    Edited,
}

/// The cluster's pools, by name. One whose source does not match `--group-selector` is another provider's.
pub fn gather(world: &World, is_wanted: impl Fn(&MachineDeployment) -> bool) -> Vec<Pool> {
    let World { inventory, policy, .. } = world;
    let mut by_name: BTreeMap<&str, Vec<&Arc<MachineDeployment>>> = BTreeMap::new();
    for deployment in inventory.machine_deployments.values().filter(|found| is_wanted(found)) {
        if let Some(name) = deployment.pool_name().filter(|_| deployment.cluster == policy.cluster) {
            by_name.entry(name).or_default().push(deployment);
        }
    }
    // Templates outlive their groups, and with the last group goes every other trace of a pool.
    for (.., made_for) in inventory.template_copies() {
        if made_for.cluster == policy.cluster {
            by_name.entry(&made_for.pool).or_default();
        }
    }
    let pools = by_name
        .into_iter()
        .map(|(name, members)| Pool::resolve(name, &members, world));
    pools.flatten().collect()
}

impl Pool {
    fn resolve(name: &str, deployments: &[&Arc<MachineDeployment>], world: &World) -> Option<Self> {
        let is_selected = |deployment: &MachineDeployment| world.policy.selector.matches(&deployment.labels);
        let source = deployments
            .iter()
            .find(|found| found.pool_tie() == Some(PoolTie::Source));
        let state = match source {
            Some(source) if !is_selected(source) => return None,
            Some(source) if source.meta.deleting => PoolState::Abandoned { former_source: None },
            None => {
                let of_that_name = world
                    .inventory
                    .machine_deployments
                    .get(&world.policy.cluster.sibling(name));
                let is_usable =
                    |found: &&Arc<MachineDeployment>| found.cluster == world.policy.cluster && !found.meta.deleting;
                PoolState::Abandoned {
                    former_source: of_that_name.filter(is_usable).cloned(),
                }
            }
            Some(source) => match ActivePool::resolve(source, deployments, world) {
                Ok(active) => PoolState::Active(active),
                Err(why) => PoolState::Faulty {
                    source: Arc::clone(source),
                    why,
                },
            },
        };

        let mut members = Vec::new();
        for deployment in deployments {
            let (role, host) = match (deployment.pool_tie()?, &state) {
                (PoolTie::HostGroup { host, revision, .. }, PoolState::Active(active)) => {
                    (active.role_of(deployment, host, revision, world), Some(host.into()))
                }
                (PoolTie::HostGroup { .. }, PoolState::Abandoned { .. }) if !is_selected(deployment) => continue,
                (PoolTie::HostGroup { host, .. }, _) => (Role::Departed, Some(host.into())),
                // With no pool to join, these are ordinary groups again.
                (_, PoolState::Abandoned { .. }) => continue,
                (PoolTie::Source, _) => (Role::Source, None),
                (PoolTie::HandMade { .. }, _) => (Role::HandMade, None),
            };
            let role = if host.is_some() && names_other_templates(deployment) {
                Role::Edited
            } else {
                role
            };
            members.push(PoolMember {
                deployment: Arc::clone(deployment),
                role,
                host,
            });
        }
        Some(Self {
            name: name.to_owned(),
            state,
            members,
        })
    }

    pub fn active(&self) -> Option<&ActivePool> {
        match &self.state {
            PoolState::Active(active) => Some(active),
            _ => None,
        }
    }

    pub fn source(&self) -> Option<&Arc<MachineDeployment>> {
        match &self.state {
            PoolState::Active(ActivePool { source, .. }) | PoolState::Faulty { source, .. } => Some(source),
            PoolState::Abandoned { .. } => None,
        }
    }

    /// Its source, or the MachineDeployment that was.
    pub fn origin(&self) -> Option<&Arc<MachineDeployment>> {
        match &self.state {
            PoolState::Abandoned { former_source } => former_source.as_ref(),
            _ => self.source(),
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state, PoolState::Abandoned { .. })
    }

    /// Whether a host's group can be made, has not been yet, and is not known to be refused.
    pub fn awaits_a_group(&self, world: &World) -> bool {
        let Some(ActivePool { source, hosts, .. }) = self.active() else {
            return false;
        };
        let mut drafts = hosts.iter().filter_map(|host| host.draft.as_ref());
        let is_refused = world.notes.failures.contains_key(&Duty::HostGroups(self.name.clone()));
        let can_be_copied = !source.paused && !world.inventory.lacks_bootstrap_template(source);
        can_be_copied && !is_refused && drafts.any(|draft| draft.existing(world).is_none() && !draft.is_taken(world))
    }
    pub fn has_a_current_group(&self) -> bool {
        self.members.iter().any(|member| member.role == Role::Current)
    }

    pub fn has_host_groups(&self) -> bool {
        self.members.iter().any(|member| member.host.is_some())
    }
}

impl ActivePool {
    fn resolve(
        source: &Arc<MachineDeployment>,
        members: &[&Arc<MachineDeployment>],
        world: &World,
    ) -> Result<Self, String> {
        if let Some(why) = source.meta.why_unreadable() {
            return Err(why);
        }
        let settings = PoolSettings::parse(source)?;
        let template = world.inventory.proxmox_machine_template(source);
        let template = template.ok_or("the ProxmoxMachineTemplate of the pool's source does not exist")?;
        if let Some(why) = template.meta.why_unreadable() {
            return Err(why);
        }
        let original = drafts::original(template, members, world);
        let mut hosts = drafts::for_hosts(source, template, members, world);
        hosts.retain(|host| settings.wants(&host.name));
        Ok(Self {
            revision: drafts::revision(source),
            source: source.clone(),
            settings,
            original,
            hosts,
        })
    }

    pub fn draft_for(&self, host: &str) -> Option<&Draft> {
        self.hosts.iter().find(|found| &*found.name == host)?.draft.as_ref()
    }

    fn role_of(&self, group: &MachineDeployment, host: &str, revision: &str, world: &World) -> Role {
        let draft = self.draft_for(host);
        let is_drafted = draft.is_some_and(|draft| draft.name == group.meta.name());
        let predates_forced_rollout = drafts::forced_at(&self.source, world).is_some_and(|at| group.meta.created < at);
        if revision != &*self.revision || (predates_forced_rollout && !is_drafted) {
            return Role::Outdated;
        }
        if group.template_spec.version != self.source.template_spec.version {
            return Role::Edited;
        }
        if !self.settings.wants(host) || world.pve.has_left(host) {
            return Role::Departed;
        }
        let has_successor = draft.is_some_and(|draft| draft.existing(world).is_some());
        if has_successor && !is_drafted {
            Role::Superseded
        } else {
            Role::Current
        }
    }

    /// Whether a host group's other settings were changed, and not by us.
    pub fn has_drifted(&self, member: &PoolMember) -> bool {
        let group = &member.deployment;
        let wanted = self.source.settings_digest.as_deref();
        let is_in_step = group.annotations.get(SYNCED).map(String::as_str) == wanted;
        member.role == Role::Current && is_in_step && group.settings_digest.as_deref() != wanted
    }

    /// The entries of `pool-hosts` that may be typing mistakes.
    pub fn unmatched_patterns(&self, world: &World) -> Vec<&str> {
        let patterns = self
            .settings
            .patterns
            .iter()
            .filter(|_| world.pve.resources.get().is_some());
        let unmatched = patterns.filter(|pattern| !self.hosts.iter().any(|host| pattern.matches(&host.name)));
        unmatched.map(|pattern| pattern.text.as_str()).collect()
    }
}

/// A host group's templates bear its own name.
fn names_other_templates(group: &MachineDeployment) -> bool {
    let is_another = |reference: &ObjectRef| reference.key != group.meta.key;
    let spec = &group.template_spec;
    spec.infrastructure.as_ref().is_none_or(is_another) || spec.bootstrap.as_ref().is_some_and(is_another)
}
