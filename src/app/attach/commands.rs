//! What is left to do once the objects are applied, as comments and commands for a shell.

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::bail;

use super::{
    Draft,
    joining::{Source, TOKEN_FILE, Way},
    site::Distribution,
    vm::Vm,
};
use crate::model::{
    base::{ids::TemplateId, shell::quoted},
    observed::{pve::PveReadings, world::World},
};

/// Where the printed command takes the secret of CAPMOX's token from.
const SECRET_FILE: &str = "capmox-secret";

/// How we reach PVE, which will do for CAPMOX too.
pub struct PveLogin {
    pub url: Option<String>,
    pub ca_file: Option<PathBuf>,
}

pub fn remaining(draft: &Draft, vm: &Vm, world: &World, login: &PveLogin) -> anyhow::Result<Vec<String>> {
    let mut lines = summary(draft, vm);
    lines.extend(version_left_behind(draft, vm));
    let templates = with_its_copies(&vm.template, &world.pve);
    if draft.site.has_capmox_secret {
        let vmids = Vec::from_iter(templates.iter().map(|id| id.vmid.to_string())).join(", ");
        lines.push(format!(
            "# If CAPMOX's token has no right to a template of these yet ({vmids}), run on a PVE host:"
        ));
        lines.extend(grants_for(&templates, draft, &world.pve));
    } else {
        expect_no_isos_beside_disks(draft, &templates, &world.pve)?;
        lines.push(format!(
            "# On a PVE host, make CAPMOX a token that reaches only the guests of the pool {}:",
            draft.request.pve_pool()
        ));
        lines.extend(confined_token(draft, vm, &templates, &world.pve));
        lines.push(format!(
            "# Here, put the value that it printed in the file {SECRET_FILE}, and run:"
        ));
        lines.push(capmox_secret(draft, login));
    }
    lines.extend(join_secret(draft));
    lines.push("# Then `pve-autoscaler doctor` checks it all.".to_owned());
    Ok(lines)
}

/// CAPMOX uploads to any store for ISO images that it can see, and it must see the store of its disks. The right to
/// delete that image again would also let it delete every other guest's disks there.
fn expect_no_isos_beside_disks(draft: &Draft, templates: &[TemplateId], pve: &PveReadings) -> anyhow::Result<()> {
    for id in templates {
        let disks = pve
            .templates
            .get(id)
            .and_then(|reading| reading.get())
            .into_iter()
            .flat_map(|config| &config.disks);
        let takes_isos = |name: &&String| {
            pve.listed_stores(&id.host)
                .iter()
                .any(|store| store.name == **name && store.holds_isos)
        };
        if let Some(store) = disks.map(|disk| &disk.store).find(takes_isos) {
            bail!(
                "store {store} has the disks of template {} and takes ISO images too, so CAPMOX's token cannot be confined; \
                 take the content type iso off it, move the disks to another store, or put a token of your own in Secret {}",
                id.vmid,
                draft.request.secret("capmox")
            );
        }
    }
    Ok(())
}

fn summary(
    Draft {
        request,
        site,
        endpoint,
        ..
    }: &Draft,
    vm: &Vm,
) -> Vec<String> {
    let vlan = vm.nic.vlan.map(|tag| format!(", VLAN {tag}")).unwrap_or_default();
    vec![
        format!(
            "# Cluster {} is {} {}, with its API server at {endpoint}.",
            request.cluster, site.distribution, site.version
        ),
        format!(
            "# Pool {} gets up to {} clones of template {}, with the VMIDs {} to {}.",
            request.pool,
            request.max_size(),
            vm.template.vmid,
            vm.vmid_range.start(),
            vm.vmid_range.end()
        ),
        format!(
            "# Each has {} x {} vCPUs, {} of memory and a disk of {}, on {}{vlan}.",
            vm.sockets, vm.cores, vm.memory, vm.boot_volume.size, vm.nic.bridge
        ),
    ]
}

pub(super) fn version_left_behind(draft: &Draft, vm: &Vm) -> Option<String> {
    let version = draft.site.version_of_workers(vm.template.vmid);
    // A pool that joins from a Secret is printed with no version.
    let joins_by_kubeadm = matches!(draft.joining.way, Way::Kubeadm { .. });
    (joins_by_kubeadm && version != draft.site.version).then(|| {
        format!("# The pool stays at {version:?}. To upgrade it, give --template one that has the cluster's version.")
    })
}

/// A host that cannot clone the template clones its own of the same name.
fn with_its_copies(template: &TemplateId, pve: &PveReadings) -> Vec<TemplateId> {
    let name = |id: &TemplateId| pve.resources.get()?.guests.get(&id.vmid)?.name.as_ref();
    let is_one = |id: &&TemplateId| *id == template || (name(id).is_some() && name(id) == name(template));
    pve.templates.keys().filter(is_one).cloned().collect()
}

fn user(draft: &Draft) -> String {
    format!("capmox-{}@pve", draft.request.cluster.name)
}

fn grant(draft: &Draft, path: &str, role: &str) -> String {
    format!(
        "pveum acl modify {} --users {} --roles {role}",
        quoted(path),
        user(draft)
    )
}

fn grants_for(templates: &[TemplateId], draft: &Draft, pve: &PveReadings) -> Vec<String> {
    let configs = || templates.iter().filter_map(|id| pve.templates.get(id)?.get());
    let stores = BTreeSet::from_iter(configs().flat_map(|config| &config.disks).map(|disk| &disk.store));
    let mappings = BTreeSet::from_iter(
        configs()
            .flat_map(|config| &config.pci)
            .filter_map(|request| request.mapping()),
    );
    let of_templates = templates
        .iter()
        .map(|id| grant(draft, &format!("/vms/{}", id.vmid), "PVETemplateUser"));
    let of_stores = stores
        .into_iter()
        .map(|name| grant(draft, &format!("/storage/{name}"), "PVEDatastoreUser"));
    let of_mappings = mappings
        .into_iter()
        .map(|name| grant(draft, &format!("/mapping/pci/{name}"), "PVEMappingUser"));
    of_templates.chain(of_stores).chain(of_mappings).collect()
}

fn confined_token(draft: &Draft, vm: &Vm, templates: &[TemplateId], pve: &PveReadings) -> Vec<String> {
    let pool = draft.request.pve_pool();
    // Whoever may delete an ISO image may delete all else in that store, so CAPMOX's get a store to themselves.
    let store = format!("capmox-{}", draft.request.cluster.name);
    let mut lines = vec![
        format!("pveum pool add {pool}"),
        format!("pveum user add {}", user(draft)),
        format!("pvesm add dir {store} --path /var/lib/{store} --content iso"),
        grant(draft, "/nodes", "PVEAuditor"),
        grant(draft, &format!("/pool/{pool}"), "PVEVMAdmin"),
        grant(draft, &format!("/storage/{store}"), "PVEDatastoreAdmin"),
    ];
    // PVE checks the template's own NICs when it clones it.
    let inherited = templates
        .iter()
        .filter_map(|id| pve.templates.get(id)?.get())
        .flat_map(|config| config.nics.values());
    for bridge in BTreeSet::from_iter(inherited.chain([&vm.nic]).map(|nic| &nic.bridge)) {
        let zone = pve.vnet_zones.get().and_then(|zones| zones.get(bridge));
        let zone = zone.map_or("localnetwork", String::as_str);
        lines.push(grant(draft, &format!("/sdn/zones/{zone}/{bridge}"), "PVESDNUser"));
    }
    lines.extend(grants_for(templates, draft, pve));
    lines.push(format!("pveum user token add {} capmox --privsep 0", user(draft)));
    lines
}

/// CAPMOX verifies PVE's certificate only if `insecure` is there, and false.
fn capmox_secret(draft: &Draft, login: &PveLogin) -> String {
    let url = login.url.as_deref().unwrap_or("https://PVE-HOST:8006");
    let ca_file = login
        .ca_file
        .as_ref()
        .map(|path| format!(" --from-file=root_ca={}", quoted(&path.to_string_lossy())));
    format!(
        "{} --from-literal=url={} --from-literal=token='{}!capmox' --from-literal=insecure=false{} --from-file=secret=<(tr -d '\\r\\n' < {SECRET_FILE})",
        create_secret(draft, &draft.request.secret("capmox").name),
        quoted(url),
        user(draft),
        ca_file.unwrap_or_default()
    )
}

/// With a `format` key of any other value than CAPMOX knows, a VM starts with no user-data. So there is none.
fn join_secret(draft: &Draft) -> Vec<String> {
    let Way::Secret { name, source } = &draft.joining.way else {
        return Vec::new();
    };
    let create = create_secret(draft, name);
    match source {
        Source::Exists => Vec::new(),
        Source::File(path) => vec![
            "# Store what the workers join from:".to_owned(),
            format!("{create} --from-file=value={}", quoted(&path.to_string_lossy())),
        ],
        Source::Written(user_data) => {
            let name = if draft.site.distribution == Distribution::Rke2 {
                "rke2"
            } else {
                "k3s"
            };
            let head = [
                format!(
                    "# Copy /var/lib/rancher/{name}/server/agent-token from a server to the file {TOKEN_FILE}, and run:"
                ),
                format!("test -s {TOKEN_FILE} && {create} --from-file=value=/dev/stdin <<EOF"),
            ];
            head.into_iter()
                .chain(user_data.lines().map(String::from))
                .chain(["EOF".to_owned()])
                .collect()
        }
    }
}

fn create_secret(draft: &Draft, name: &str) -> String {
    let namespace = draft.request.cluster.namespace.as_deref().unwrap_or_default();
    format!(
        "kubectl -n {} create secret generic {}",
        quoted(namespace),
        quoted(name)
    )
}
