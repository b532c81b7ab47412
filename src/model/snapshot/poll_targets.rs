//! What has to be read from PVE.

use crate::model::{
    base::ids::TemplateId,
    capacity::ledger::Ledger,
    groups::{
        group::NodeGroup,
        member::Member,
        verdict::{Objection, Vm},
    },
    observed::{
        pve::{PollTargets, Reading, VmConfig, VmLocation},
        world::World,
    },
    resolve::{host_templates, pools::Pool},
};

pub fn of(groups: &[NodeGroup], pools: &[Pool], ledger: &Ledger, world: &World) -> PollTargets {
    let mut targets = PollTargets::default();
    for group in groups {
        targets.hosts.extend(group.hosts.iter().cloned());
        targets.templates.extend(group.pve_template.clone());
        let spec = world.inventory.proxmox_machine_template(&group.deployment);
        let snapshot = spec.and_then(|template| template.spec.snapshot.clone());
        targets.snapshots.extend(group.pve_template.clone().zip(snapshot));
        let going = group.members.iter().filter(|member| may_be_about_to_go(member, world));
        let vms = going.filter_map(|member| member.vm_location(&world.pve));
        targets.vms.extend(vms.filter(|vm| can_be_read(vm, world)));
        if group.pve_template.iter().any(|id| needs_mapped_device(id, world)) {
            targets.device_hosts.extend(group.hosts.iter().cloned());
        }
    }
    // These are read before their groups exist, so that a new group has its room at once.
    for active in pools.iter().filter_map(Pool::active) {
        let template = world.inventory.proxmox_machine_template(&active.source);
        let original = template.and_then(|template| host_templates::original(&template.spec, &world.pve));
        targets.templates.extend(original);
        for draft in active.hosts.iter().filter_map(|host| host.draft.as_ref()) {
            targets.hosts.insert(draft.host.clone());
            targets.templates.extend(draft.template.clone());
        }
        // Any of these may have to stand in for the original.
        let copies = active
            .original
            .iter()
            .flat_map(|original| host_templates::namesakes(original, &world.pve));
        targets.templates.extend(copies);
    }
    targets.templates.extend(ledger.templates.iter().cloned());

    if world.policy.read_all_hosts {
        let resources = world.pve.resources.get();
        targets
            .hosts
            .extend(resources.iter().flat_map(|resources| resources.hosts.keys().cloned()));
    }
    if world.policy.every_cluster {
        add_for_every_cluster(&mut targets, world);
    }
    // A host that has left would show as one that is down, for as long as any group names it.
    targets.hosts.retain(|host| !world.pve.has_left(host));
    targets.device_hosts.retain(|host| !world.pve.has_left(host));
    targets
}

/// Whether its VM's own configuration is worth reading ahead. Any other is read just before a step that concerns it.
fn may_be_about_to_go(member: &Member, world: &World) -> bool {
    if member.is_deleting() {
        return member
            .proxmox_machine
            .as_ref()
            .is_some_and(|machine| world.deletion_is_failing(machine));
    }
    // cluster-autoscaler also removes a Node that stays unready.
    let is_autoscalers_next = member
        .node
        .as_ref()
        .is_some_and(|node| node.is_unneeded || (!node.ready && member.may_have_been_ready()));
    let is_kept_for_its_vm = member
        .objection
        .as_ref()
        .is_some_and(|objection| objection.is_known() && objection.reason.is_about_the_vm());
    let rests_on_its_state = Vm::of(member, world).is_some_and(|vm| vm.rests_on_its_state());
    is_autoscalers_next || is_kept_for_its_vm || rests_on_its_state || Objection::noted_on(member).is_some()
}

fn can_be_read(vm: &VmLocation, world: &World) -> bool {
    let is_listed = world
        .pve
        .resources
        .get()
        .is_some_and(|all| all.guests.contains_key(&vm.vmid));
    is_listed && world.pve.cluster_host(&vm.host).is_some_and(|host| !host.offline)
}

fn needs_mapped_device(id: &TemplateId, world: &World) -> bool {
    let snapshots = world.pve.snapshots.iter().filter(|((of, _), _)| of == id);
    let readings = snapshots.map(|(_, config)| config).chain(world.pve.templates.get(id));
    readings.filter_map(Reading::get).any(VmConfig::needs_mapped_device)
}

/// What any cluster's groups could need, without working those groups out.
fn add_for_every_cluster(targets: &mut PollTargets, world: &World) {
    let machine_templates = world.inventory.proxmox_machine_templates.values();
    targets
        .templates
        .extend(machine_templates.filter_map(|template| host_templates::original(&template.spec, &world.pve)));
    for template in world.inventory.proxmox_machine_templates.values() {
        let of_original = |name: &String| Some((host_templates::original(&template.spec, &world.pve)?, name.clone()));
        targets
            .snapshots
            .extend(template.spec.snapshot.as_ref().and_then(of_original));
    }
    if let Some(resources) = world.pve.resources.get() {
        for &vmid in &resources.templates {
            let row = resources.guests.get(&vmid);
            targets.templates.extend(row.map(|row| TemplateId {
                host: row.host.clone(),
                vmid,
            }));
        }
    }
    if targets.templates.iter().any(|id| needs_mapped_device(id, world)) {
        targets.device_hosts.clone_from(&targets.hosts);
    }
}
