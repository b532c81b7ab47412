//! Where a machine's VM would go, and what it would take there.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use crate::model::{
    base::{
        ids::{HostName, TemplateId},
        units::Bytes,
    },
    observed::{
        admission::AdmissionRule,
        infrastructure::{HostChoice, ProxmoxCluster, ProxmoxMachineSpec, TagMatch, VmSource},
        objects::{IpPoolRef, SchedulerHints},
        pve::{DEFAULT_MEMORY, Nic, PveReadings, Resources, VmConfig},
    },
};

/// A machine's spec, with what it leaves open filled in from its ProxmoxCluster and from PVE.
#[derive(Clone, Debug)]
pub struct Placement<'a> {
    pub spec: &'a ProxmoxMachineSpec,
    /// The PVE template (`None` for an image), or why it cannot be told.
    pub template: Result<Option<TemplateId>, String>,
    /// That template's configuration, once it has been read.
    pub config: Option<&'a VmConfig>,
    pub hosts: Vec<HostName>,
    /// Whether the provider's scheduler picks the host. Only then does its admission rule apply.
    pub scheduled: bool,
    /// Sockets times cores.
    pub cores: Option<u32>,
    /// What the guest has. That is fewer if its template plugs in only some.
    pub vcpus: Option<u32>,
    pub memory: Option<Bytes>,
    /// The most memory that PVE lists for the VM at any stage. A clone starts at PVE's default of 512 MiB, then has
    /// its template's memory, and gets its own only when the provider configures it.
    pub peak_memory: Bytes,
    /// A pool appears once for each address claimed from it.
    pub pools: Vec<IpPoolRef>,
    /// Its `network.zone`, if the ProxmoxCluster has no such zone.
    pub unknown_zone: Option<&'a str>,
    pub vmid_range: Option<RangeInclusive<u32>>,
}

impl<'a> Placement<'a> {
    pub fn resolve(spec: &'a ProxmoxMachineSpec, cluster: Option<&ProxmoxCluster>, pve: &'a PveReadings) -> Self {
        let template = match (&spec.source, pve.resources.get()) {
            (VmSource::Image, _) => Ok(None),
            (VmSource::Template(id), _) => Ok(Some(id.clone())),
            (VmSource::Tagged(tags, rule), Some(resources)) => select(tags, *rule, resources).map(Some),
            (VmSource::Tagged(..), None) => Err(format!("the templates are unknown: {}", pve.resources.why_not())),
        };
        let template_id = template.as_ref().ok().and_then(Option::as_ref);
        let config = template_id.and_then(|id| pve.original(id, spec.snapshot.as_deref())?.get());

        let cluster_hosts = cluster
            .map(|cluster| cluster.allowed_hosts.as_slice())
            .unwrap_or_default();
        let hosts = match &spec.hosts {
            HostChoice::Target(host) => vec![host.clone()],
            HostChoice::Allowed(hosts) => distinct(hosts),
            HostChoice::Online { pattern } => matching(online_hosts(pve), pattern.as_deref()),
            HostChoice::Inherited if cluster_hosts.is_empty() => Vec::from_iter(template_id.map(|id| id.host.clone())),
            HostChoice::Inherited => distinct(cluster_hosts),
        };
        let scheduled = match &spec.hosts {
            HostChoice::Target(_) => false,
            HostChoice::Allowed(_) | HostChoice::Online { .. } => true,
            HostChoice::Inherited => !cluster_hosts.is_empty(),
        };

        let listed_memory = || pve.resources.get()?.guests.get(&template_id?.vmid)?.memory;
        let template_memory = config.map(|config| config.memory).or_else(listed_memory);
        let memory = spec.memory.or(template_memory);
        let while_cloning = template_id.map(|_| template_memory.unwrap_or_default().max(DEFAULT_MEMORY));

        let sockets = spec.sockets.or(config.map(|config| config.sockets));
        let cores = spec.cores.or(config.map(|config| config.cores));
        let cores = sockets.zip(cores).map(|(sockets, cores)| sockets.saturating_mul(cores));
        let plugged = config.and_then(|config| config.plugged_vcpus);
        Self {
            spec,
            config,
            hosts,
            scheduled,
            cores,
            vcpus: cores.map(|cores| plugged.map_or(cores, |plugged| plugged.min(cores))),
            memory,
            peak_memory: memory.max(while_cloning).unwrap_or_default(),
            pools: pools(spec, cluster),
            vmid_range: spec.vmid_range.clone(),
            unknown_zone: spec
                .zone
                .as_deref()
                .filter(|_| cluster.is_some_and(|cluster| !cluster.pools.contains_key(&spec.zone))),
            template,
        }
    }

    /// For a Machine that has yet to be made from a MachineDeployment. CAPPX's own template cannot carry the hints:
    /// its CRD prunes the template's metadata.
    pub fn with_hints(mut self, hints: &SchedulerHints) -> Self {
        if self.spec.source == VmSource::Image {
            self.hosts = matching(self.hosts, hints.host_pattern.as_deref());
            self.vmid_range = hints.vmid_range.clone();
        }
        self
    }

    pub fn template_id(&self) -> Option<&TemplateId> {
        self.template.as_ref().ok()?.as_ref()
    }

    /// Whether the provider weighs this VM against a host's other guests. CAPMOX does not without `allowedNodes` or
    /// `memoryMiB`, nor at a `memoryAdjustment` of 0.
    pub fn is_gated(&self, admission: AdmissionRule) -> bool {
        self.scheduled && self.spec.memory.is_some() && admission.counts_guests()
    }

    /// A disk never shrinks, and a resize of one that the template lacks does nothing.
    pub fn boot_disk(&self) -> Option<Bytes> {
        let Some(config) = self.config else {
            return self.spec.boot_volume.as_ref().map(|volume| volume.size);
        };
        let resized = self.spec.boot_volume.as_ref().and_then(|volume| {
            let disk = config.disks.iter().find(|disk| disk.key == volume.disk)?;
            Some(volume.size.max(disk.size))
        });
        resized.or_else(|| Some(config.disks.first()?.size))
    }

    /// The space that one VM takes in each store of a host, with its disks at full size.
    pub fn disks(&self, host: &HostName, pve: &'a PveReadings) -> BTreeMap<&'a str, Bytes> {
        let named_store = self.spec.storage.as_deref();
        let Some(config) = self.config else {
            // All that we know of is the boot disk. With no store named, CAPPX takes the host's first active one.
            let store = match self.spec.source {
                VmSource::Image => named_store.or_else(|| first_active_store(host, pve)),
                _ => named_store,
            };
            return BTreeMap::from_iter(store.zip(self.boot_disk()));
        };
        let mut stores = BTreeMap::new();
        for disk in &config.disks {
            let size = match &self.spec.boot_volume {
                Some(volume) if volume.disk == disk.key => volume.size.max(disk.size),
                _ => disk.size,
            };
            *stores.entry(named_store.unwrap_or(&disk.store)).or_default() += size;
        }
        stores
    }

    /// The machine's own NICs, and those of its template that they do not replace.
    pub fn nics(&self) -> impl Iterator<Item = &'a Nic> {
        let spec = self.spec;
        let of_template = self.config.into_iter().flat_map(|config| &config.nics);
        let kept = of_template.filter(|(key, _)| !spec.nic_keys.contains(key));
        spec.nics.iter().chain(kept.map(|(_, nic)| nic))
    }
}

fn first_active_store<'a>(host: &HostName, pve: &'a PveReadings) -> Option<&'a str> {
    let mut stores = pve.store_figures(host)?.disk_stores();
    Some(&stores.find(|store| store.active)?.name)
}

/// In the order given, since of two equal hosts CAPMOX takes the one that is named first.
fn distinct(hosts: &[HostName]) -> Vec<HostName> {
    let mut seen = BTreeSet::new();
    hosts.iter().filter(|host| seen.insert(*host)).cloned().collect()
}

fn online_hosts(pve: &PveReadings) -> Vec<HostName> {
    let hosts = pve.resources.get().into_iter().flat_map(|resources| &resources.hosts);
    hosts
        .filter(|(_, host)| !host.offline)
        .map(|(name, _)| name.clone())
        .collect()
}

/// CAPPX skips its filter when the pattern is invalid.
fn matching(mut hosts: Vec<HostName>, pattern: Option<&str>) -> Vec<HostName> {
    if let Some(pattern) = pattern.and_then(|pattern| regex_lite::Regex::new(pattern).ok()) {
        hosts.retain(|name| pattern.is_match(name));
    }
    hosts
}

fn pools(spec: &ProxmoxMachineSpec, cluster: Option<&ProxmoxCluster>) -> Vec<IpPoolRef> {
    let mut pools = Vec::new();
    if let Some(of_zone) = cluster.and_then(|cluster| cluster.pools.get(&spec.zone)) {
        if spec.uses_cluster_pool.ipv4 {
            pools.extend(of_zone.ipv4.clone());
        }
        if spec.uses_cluster_pool.ipv6 {
            pools.extend(of_zone.ipv6.clone());
        }
    }
    pools.extend(spec.pools.iter().cloned());
    pools
}

fn select(tags: &[String], rule: TagMatch, resources: &Resources) -> Result<TemplateId, String> {
    match <[TemplateId; 1]>::try_from(tagged(tags, rule, resources, |_| true)) {
        Ok([only]) => Ok(only),
        Err(matches) => Err(format!(
            "{} templates match the tags {}, and exactly one must",
            matches.len(),
            tags.join(";")
        )),
    }
}

/// The templates that CAPMOX finds by tags, on some hosts. With `BestSubset`, a worse match listed earlier still counts.
pub fn tagged(
    tags: &[String],
    rule: TagMatch,
    resources: &Resources,
    on: impl Fn(&HostName) -> bool,
) -> Vec<TemplateId> {
    let mut most_extra = if rule == TagMatch::Exact { 0 } else { usize::MAX };
    let mut matches = Vec::new();
    for (vmid, row) in resources
        .templates
        .iter()
        .filter_map(|vmid| Some((*vmid, resources.guests.get(vmid)?)))
        .filter(|(_, row)| on(&row.host))
    {
        let extra = row.tags.len().saturating_sub(tags.len());
        if !row.tags.is_empty() && tags.iter().all(|tag| row.tags.contains(tag)) && extra <= most_extra {
            if rule == TagMatch::BestSubset {
                most_extra = extra;
            }
            matches.push(TemplateId {
                host: row.host.clone(),
                vmid,
            });
        }
    }
    matches
}
