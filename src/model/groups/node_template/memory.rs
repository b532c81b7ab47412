//! How much of what was remembered of a last Node still holds.

use std::sync::Arc;

use crate::model::{
    base::ids::Digest,
    observed::{
        infrastructure::VmSource, last_node::LastNode, objects::MachineDeployment, pool::PoolTie, world::World,
    },
    resolve::{host_templates, pools::Role},
};

/// The MachineDeployment that remembers for a group. A pool's source outlasts its host groups, so it remembers for all
/// that grow. Those that no longer grow need no memory.
pub fn keeper<'a>(
    group: &'a Arc<MachineDeployment>,
    role: Option<Role>,
    world: &'a World,
) -> Option<&'a Arc<MachineDeployment>> {
    match (group.pool_tie(), role) {
        (Some(PoolTie::HostGroup { pool, .. }), Some(Role::Current)) => {
            world.inventory.machine_deployments.get(&group.meta.key.sibling(pool))
        }
        (Some(PoolTie::HostGroup { .. }), _) => None,
        _ => Some(group),
    }
}

/// What a keeper's next Node will be made of. A part that cannot be read just now is `None`, and counts as unchanged.
pub struct Recipe {
    size: Option<Digest>,
    template: Option<Digest>,
    bootstrap: Option<Digest>,
}

impl Recipe {
    pub fn of(keeper: &MachineDeployment, world: &World) -> Self {
        let machine = world.inventory.proxmox_machine_template(keeper);
        let size = machine.map(|machine| {
            let spec = &machine.spec;
            let disk = spec.boot_volume.as_ref().map(|volume| volume.size.0);
            let parts = [
                spec.sockets.map(u64::from),
                spec.cores.map(u64::from),
                spec.memory.map(|size| size.0),
                disk,
            ];
            Digest::of(&parts.map(|part| part.unwrap_or(0).to_string()).join(" "))
        });
        let template = machine.and_then(|machine| {
            if machine.spec.source == VmSource::Image {
                return Some(machine.unpinned_digest.clone());
            }
            let original = host_templates::original(&machine.spec, &world.pve)?;
            let config = world.pve.original(&original, machine.spec.snapshot.as_deref())?.get()?;
            Some(config.digest.clone())
        });
        Self {
            size,
            template,
            bootstrap: bootstrap(keeper, world),
        }
    }

    /// A record for its first Node to be written into. `None` while a part is unknown.
    pub fn blank(&self) -> Option<LastNode> {
        Some(LastNode {
            size: self.size.clone()?,
            template: self.template.clone()?,
            bootstrap: self.bootstrap.clone()?,
            ..LastNode::default()
        })
    }

    /// The record without what a change has outdated.
    pub fn what_holds(&self, record: &LastNode, world: &World) -> LastNode {
        let current = |part: &Option<Digest>, recorded: &Digest| part.as_ref().unwrap_or(recorded).clone();
        let emptied = LastNode {
            size: current(&self.size, &record.size),
            template: current(&self.template, &record.template),
            bootstrap: current(&self.bootstrap, &record.bootstrap),
            since: world.api_clocks.workload.earliest(world.now),
            ..LastNode::default()
        };
        if emptied.size != record.size || emptied.template != record.template {
            emptied
        } else if emptied.bootstrap != record.bootstrap {
            LastNode {
                capacity: record.capacity.clone(),
                devices: record.devices.clone(),
                ..emptied
            }
        } else {
            record.clone()
        }
    }
}

/// What its keeper remembers for a group. Empty if that is nothing.
pub fn recall(group: &Arc<MachineDeployment>, role: Option<Role>, world: &World) -> LastNode {
    let recalled = |keeper: &Arc<MachineDeployment>| {
        let record = keeper.last_node.as_ref()?;
        Some(Recipe::of(keeper, world).what_holds(record, world))
    };
    keeper(group, role, world).and_then(recalled).unwrap_or_default()
}

/// A Secret, or a template that we may not read, is known by its name alone.
fn bootstrap(keeper: &MachineDeployment, World { inventory, .. }: &World) -> Option<Digest> {
    if inventory.awaits_bootstrap_template(keeper) || inventory.lacks_bootstrap_template(keeper) {
        return None;
    }
    let spec = &keeper.template_spec;
    let parts = [
        spec.bootstrap_secret.as_deref(),
        spec.bootstrap.as_ref().map(|reference| &*reference.key.name),
        inventory.bootstrap_template(keeper).map(|template| &*template.digest),
    ];
    Some(Digest::of(&parts.map(Option::unwrap_or_default).join("\n")))
}
