//! The hosts on which a pool or a group cannot grow while another host is down, since they clone its template.

use std::fmt;

use crate::model::{
    base::{
        ids::{HostName, TemplateId},
        limit_name::LimitName,
        shell::quoted,
    },
    capacity::evaluation::Limit,
    groups::group::NodeGroup,
    observed::world::World,
    resolve::{
        host_templates::{self, HostTemplate},
        pools::{ActivePool, Pool},
        template_copies::spare_vmids,
    },
    snapshot::Snapshot,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Dependence {
    /// Such as `pool workers`.
    subject: String,
    hosts: Vec<HostName>,
    pub template: TemplateId,
    /// By which a pool would know a copy.
    template_name: Option<String>,
}

pub fn of_all(snapshot: &Snapshot) -> Vec<Dependence> {
    let pools = snapshot.pools.iter().filter_map(Pool::active);
    let groups = snapshot
        .groups
        .iter()
        .filter(|group| group.deployment.pool_tie().is_none());
    let of_pools = pools.filter_map(|pool| of_pool(pool, &snapshot.world));
    of_pools.chain(groups.filter_map(of_group)).collect()
}

fn of_pool(pool: &ActivePool, world: &World) -> Option<Dependence> {
    let spec = &world.inventory.proxmox_machine_template(&pool.source)?.spec;
    let drafts = pool.hosts.iter().filter_map(|host| host.draft.as_ref());
    let remote =
        drafts.filter_map(|draft| Some((&draft.host, draft.template.as_ref().filter(|id| id.host != draft.host)?)));
    let mut dependence = None;
    for (host, template) in remote {
        let mut without = pool.original.clone()?;
        without.host = template.host.clone();
        if !matches!(
            host_templates::stand_in(&without, spec, host, &world.pve),
            HostTemplate::Found(_)
        ) {
            let found = dependence.get_or_insert_with(|| Dependence {
                subject: format!("pool {}", pool.source.meta.name()),
                hosts: Vec::new(),
                template: template.clone(),
                template_name: Some(without.name),
            });
            found.hosts.push(host.clone());
        }
    }
    dependence
}

fn of_group(group: &NodeGroup) -> Option<Dependence> {
    // One that cannot clone it even now has that to mend first.
    let is_blocked = |limit: &Limit| limit.name == LimitName::Template && limit.nodes == Some(0);
    let template = group
        .pve_template
        .clone()
        .filter(|_| !group.limits.iter().any(is_blocked))?;
    let hosts = Vec::from_iter(group.hosts.iter().filter(|host| **host != template.host).cloned());
    (!hosts.is_empty()).then(|| Dependence {
        subject: group.name().to_owned(),
        hosts,
        template,
        template_name: None,
    })
}

impl Dependence {
    /// The template is on shared storage, so one copy there serves every host.
    pub fn fix(&self, world: &World) -> String {
        let (Some(name), Some(host), Some(vmid)) = (&self.template_name, self.hosts.first(), spare_vmids(world).next())
        else {
            return "Make it a pool, or give each host its own template and group with `pve-autoscaler generate`."
                .to_owned();
        };
        format!(
            "On {}: `qm clone {} {vmid} --full --name {} --target {}`. Then on {host}: \
             `qm set {vmid} --delete tags && qm template {vmid}`.",
            self.template.host,
            self.template.vmid,
            quoted(name),
            quoted(host),
        )
    }
}

impl fmt::Display for Dependence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = Vec::from_iter(self.hosts.iter().map(|host| &**host)).join(", ");
        let TemplateId { host, vmid } = &self.template;
        write!(
            f,
            "{} cannot grow on {hosts} while {host} is down, as it clones template {vmid} from there",
            self.subject
        )
    }
}
