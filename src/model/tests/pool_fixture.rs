//! The example `World` with a pool, and short ways to play our part and Cluster API's in it.

use super::fixture::*;
use crate::model::{
    groups::newcomers::Awaited,
    plan::replacement::{Effect, Step},
};
pub use crate::model::{observed::pool::*, resolve::pools::Role};

/// The source, which was written for `pv1`.
pub const POOL: &str = "workers";

impl World {
    /// An empty source with `pool-hosts: "*"`, and no host group yet.
    pub fn with_a_source() -> Self {
        let mut world = Self::example();
        world.add_group(POOL, &["pv1"]);
        world.annotate(POOL, POOL_HOSTS, "*");
        world.set_version("v1.34.0");
        world
    }

    /// The pool with this many joined Machines on `pv1` and `pv2`.
    pub fn with_a_pool(sizes: [u32; 2]) -> Self {
        let mut world = Self::with_a_source();
        world.make_host_groups();
        for (host, size) in ["pv1", "pv2"].into_iter().zip(sizes) {
            (0..size).for_each(|_| world.grow(&world.on(host), Stage::Joined));
        }
        world
    }

    pub fn set_version(&mut self, version: &str) {
        self.deployment(POOL).template_spec.version = Some(version.into());
        self.machine_set(POOL).template_spec.version = Some(version.into());
    }

    /// A new revision, whose host groups have been made.
    pub fn begin_upgrade(&mut self) {
        self.set_version("v1.35.0");
        self.make_host_groups();
    }

    pub fn make_host_groups(&mut self) {
        let snapshot = self.snapshot();
        let active = snapshot.pool(POOL).unwrap().active().unwrap();
        for draft in active.hosts.iter().filter_map(|host| host.draft.as_ref()) {
            if draft.existing(self).is_some() {
                continue;
            }
            let name = &draft.name;
            self.add_group(name, &[&draft.host]);
            let group = self.deployment(name);
            group.annotations = labels(&[(MADE_AS, name)]);
            let remembered = draft
                .original
                .as_ref()
                .map(|original| serde_json::json!(original).to_string());
            group
                .annotations
                .extend(remembered.map(|text| (PVE_TEMPLATE.to_owned(), text)));
            group.labels = labels(&[
                (POOL_LABEL, POOL),
                (HOST_LABEL, &draft.host),
                (REVISION_LABEL, &draft.revision),
            ]);
            group.machine_labels = group.labels.clone();
            group.template_spec.version = active.source.template_spec.version.clone();
            self.machine_set(name).template_spec.version = active.source.template_spec.version.clone();
            self.spec(name).source = draft.template.clone().map_or(VmSource::Image, VmSource::Template);
            edit(&mut self.inventory.proxmox_machine_templates, &key(name)).made_for = Some(MadeFor {
                cluster: key("lab1"),
                pool: POOL.into(),
                host: draft.host.clone(),
            });
        }
    }

    /// Cluster API passes it on to the MachineSet, and no further.
    pub fn write_step(&mut self, step: Step) {
        let name = self.snapshot().group(&step.group).unwrap().name().to_owned();
        let replicas = self.deployment(&name).replicas;
        self.deployment(&name).replacements = step.record;
        match step.effect {
            Effect::RecordOnly => {}
            Effect::AddOne => self.scale(&name, replicas + 1),
            Effect::Remove(removal) => {
                self.scale(&name, removal.replicas);
                self.deployment(&name).pending_removals = removal.pending;
            }
        }
    }

    /// After the steps that only write down which Machine is whose newcomer.
    pub fn with_newcomers_named(mut self) -> Self {
        self.inventory.follow_moved_machines();
        for group in self.snapshot().groups {
            for entry in group.newcomers.awaited.iter().filter_map(Awaited::news) {
                let record = &mut self.deployment(group.name()).replacements;
                *record = record.updated(entry);
            }
        }
        self
    }

    /// Its Node has registered, and has never been ready.
    pub fn still_start(&mut self, machine: &str) {
        let node = self.node(machine);
        node.ready = false;
        node.was_ready = false;
    }

    /// The name of the group that a host should have.
    pub fn on(&self, host: &str) -> String {
        let snapshot = self.snapshot();
        let active = snapshot.pool(POOL).unwrap().active().unwrap();
        active.draft_for(host).unwrap().name.clone()
    }

    /// The name of a host's outdated group.
    pub fn old_on(&self, host: &str) -> String {
        let snapshot = self.snapshot();
        let mut members = snapshot.pool(POOL).unwrap().members.iter();
        let old = members.find(|member| member.role == Role::Outdated && member.host.as_deref() == Some(host));
        old.unwrap().deployment.meta.name().to_owned()
    }

    /// The name of the first Machine in that group.
    pub fn old_machine_on(&self, host: &str) -> String {
        format!("{}-1", self.old_on(host))
    }

    /// A group's role and host, such as `outdated pv1`, since its name has a hash.
    pub fn describe(&self, id: &GroupId) -> String {
        let snapshot = self.snapshot();
        let member = snapshot.group(id).unwrap().pool.as_ref().unwrap();
        format!("{} {}", member.role.into_str(), member.host.as_deref().unwrap_or(POOL))
    }
}
