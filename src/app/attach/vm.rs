//! The workers' VM, from the PVE template and the operator's wishes, and whether PVE would make it.

use std::ops::RangeInclusive;

use anyhow::{Context, bail, ensure};
use serde_json::json;

use super::{Draft, Site, manifests};
use crate::{
    app::Reader,
    model::{
        base::{
            ids::{Digest, TemplateId},
            limit_name::LimitName,
            units::Bytes,
        },
        capacity::evaluation::LimitState,
        observed::{
            infrastructure::BootVolume,
            inventory::Kind,
            pool::POOL_HOSTS,
            pve::{Nic, VmConfig},
            world::World,
        },
    },
};

/// A cloud image's own disk holds little more than its system.
const SMALLEST_DEFAULT_DISK: Bytes = Bytes::gib(20);
/// CAPMOX takes no smaller one.
const SMALLEST_DISK: Bytes = Bytes::gib(5);
const LEAST_MEMORY: Bytes = Bytes::gib(1);

/// PVE hands out ids below 1,000,000, and we propose those that follow for the copies of templates.
const FIRST_VMID: u32 = 2_000_000;
const BLOCKS: u32 = 8000;
const BLOCK_SIZE: u32 = 1000;

/// What these say of the template's own host would hold for any other.
const DECISIVE: [LimitName; 5] = [
    LimitName::Privileges,
    LimitName::Template,
    LimitName::Network,
    LimitName::Storage,
    LimitName::Devices,
];

/// What is `None` comes from the template.
#[derive(Default)]
pub struct Wishes {
    pub template: u32,
    pub cpus: Option<u32>,
    pub memory: Option<Bytes>,
    pub disk: Option<Bytes>,
    pub bridge: Option<String>,
    pub vlan: Option<u32>,
}

pub struct Vm {
    pub template: TemplateId,
    pub sockets: u32,
    pub cores: u32,
    pub memory: Bytes,
    pub boot_volume: BootVolume,
    pub nic: Nic,
    pub vmid_range: RangeInclusive<u32>,
}

impl Vm {
    /// `addresses` is how many there can ever be.
    pub fn new(wishes: &Wishes, site: &Site, addresses: u32, world: &World) -> anyhow::Result<Self> {
        let (template, config) = template(wishes.template, world)?;
        let vmid = template.vmid;
        if let Some(key) = config.rival_cloud_init_drive() {
            bail!(
                "{key} of template {vmid} is PVE's cloud-init drive, which a worker may read in place of CAPMOX's and then \
                 never join; use a copy of the template without it, as `qm set VMID --delete {key}` leaves it"
            );
        }
        let memory = wishes.memory.unwrap_or(config.memory);
        ensure!(
            memory >= LEAST_MEMORY,
            "{memory} of memory is too little for a worker; give --memory, such as 4Gi"
        );
        ensure!(
            memory.0.is_multiple_of(Bytes::mib(8).0),
            "CAPMOX takes memory in steps of 8 MiB; give --memory, such as 4Gi"
        );

        let disk = config.disks.iter().find(|disk| !disk.is_cloud_init);
        let disk = disk.with_context(|| format!("template {vmid} has no disk to boot from"))?;
        let size = wishes.disk.unwrap_or(disk.size.max(SMALLEST_DEFAULT_DISK));
        let least = disk.size.max(SMALLEST_DISK);
        ensure!(
            size >= least,
            "a worker's disk cannot be smaller than {least}; raise --disk"
        );

        let of_template = config.nics.get("net0");
        let bridge = wishes.bridge.clone().or_else(|| Some(of_template?.bridge.clone()));
        let inherited_vlan = of_template.filter(|_| wishes.bridge.is_none()).and_then(|nic| nic.vlan);
        Ok(Self {
            sockets: if wishes.cpus.is_some() { 1 } else { config.sockets },
            cores: wishes.cpus.unwrap_or(config.cores),
            memory,
            boot_volume: BootVolume {
                disk: disk.key.clone(),
                size: Bytes::gib(size.0.div_ceil(Bytes::gib(1).0)),
            },
            nic: Nic {
                bridge: bridge.with_context(|| format!("template {vmid} has no net0; give --bridge"))?,
                vlan: wishes.vlan.or(inherited_vlan),
                trunks: false,
            },
            vmid_range: site
                .earlier
                .vmid_range
                .clone()
                .map_or_else(|| free_range(&site.identity, addresses, world), Ok)?,
            template,
        })
    }
}

fn template(vmid: u32, World { pve, .. }: &World) -> anyhow::Result<(TemplateId, &VmConfig)> {
    let resources = pve
        .resources
        .get()
        .with_context(|| format!("cannot read PVE: {}", pve.resources.why_not()))?;
    ensure!(
        pve.saw_every_guest(&pve.resources),
        "the PVE token cannot see every guest, so no VMID is known to be free; give it and its user PVEAuditor on /"
    );
    let row = resources.guests.get(&vmid);
    let host = row
        .with_context(|| format!("PVE has no guest {vmid}; correct --template"))?
        .host
        .clone();
    ensure!(
        !pve.is_offline(&host),
        "template {vmid} is on {host}, which is offline; try again when it is up"
    );
    // Each clone of a Node's own VM would join under that Node's identity.
    ensure!(
        resources.templates.contains(&vmid),
        "guest {vmid} is no template; convert it with `qm template {vmid}`"
    );

    let id = TemplateId { host, vmid };
    let reading = pve.templates.get(&id);
    let why = reading.map_or("not read", |reading| reading.why_not());
    let config = reading.and_then(|reading| reading.get());
    Ok((
        id,
        config.with_context(|| format!("cannot read template {vmid}: {why}"))?,
    ))
}

/// CAPMOX destroys by VMID alone, so these must stay the pool's own. Another attached cluster's range cannot be seen
/// while it has no worker. So the search starts at a block that follows from the cluster's identity.
fn free_range(identity: &str, addresses: u32, world: &World) -> anyhow::Result<RangeInclusive<u32>> {
    let number = u64::from_str_radix(&Digest::of(identity), 16).unwrap_or_default();
    let first_block = u32::try_from(number % u64::from(BLOCKS)).unwrap_or_default();
    let range = |step: u32| {
        let start = FIRST_VMID + (first_block + step) % BLOCKS * BLOCK_SIZE;
        start..=start + addresses.max(BLOCK_SIZE) - 1
    };
    let is_free = |range: &RangeInclusive<u32>| {
        let has_a_guest = world
            .pve
            .resources
            .get()
            .is_none_or(|all| all.guests.range(range.clone()).next().is_some());
        let templates = world.inventory.proxmox_machine_templates.values();
        let mut others = templates.filter_map(|template| template.spec.vmid_range.as_ref());
        !has_a_guest && others.all(|other| other.end() < range.start() || range.end() < other.start())
    };
    (0..BLOCKS)
        .map(range)
        .find(is_free)
        .context("no range of VMIDs is free")
}

/// Judges the objects as a provider would, as one group on the template's host. Returns a comment for each obstacle
/// that may pass, or that another host may not have.
pub async fn rehearse(reader: &Reader, draft: &Draft, vm: &Vm) -> anyhow::Result<Vec<String>> {
    const PROBE: &str = "(probe)";
    let mut group = manifests::source(draft, vm);
    let apart =
        json!({"metadata": {"name": PROBE, "uid": PROBE, "annotations": {POOL_HOSTS: null}}, "spec": {"replicas": 0}});
    json_patch::merge(&mut group, &apart);
    let objects = [
        (Kind::Cluster, manifests::cluster(draft)),
        (Kind::ProxmoxCluster, manifests::proxmox_cluster(draft)),
        (Kind::ProxmoxMachineTemplate, manifests::machine_template(draft, vm)),
        (Kind::MachineDeployment, group),
    ];
    let put_objects = |world: &mut World| {
        for (kind, object) in &objects {
            world.put(reader.api.parser.parse(*kind, object));
        }
    };
    let snapshot = reader.inquire().of_every_host(put_objects).await;
    let group = snapshot.groups.iter().find(|group| group.name() == PROBE);
    let limits = &group.context("--group-selector would leave the pool out")?.limits;

    // The address pool is not there before CAPMOX has made it.
    let is_foreseeable = |name: LimitName| !matches!(name, LimitName::Held | LimitName::IpPool);
    let blocks = limits
        .iter()
        .filter(|limit| limit.state == LimitState::Blocked && is_foreseeable(limit.name));
    let mut notes = Vec::new();
    for limit in blocks {
        if DECISIVE.contains(&limit.name) && !limit.full {
            bail!(
                "no worker could be made of template {}. {}",
                vm.template.vmid,
                limit.explain()
            );
        }
        notes.push(format!(
            "# {} has no room just now. {}",
            vm.template.host,
            limit.explain()
        ));
    }
    Ok(notes)
}
