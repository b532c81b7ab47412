//! A node template's capacity, and how much of it the kubelet leaves for pods.

use super::Sources;
use crate::model::{
    base::{
        labels::Labels,
        units::{Bytes, parse_milli},
    },
    observed::{bootstrap::BootstrapTemplate, last_node::LastNode, node::Node},
    resolve::placement::Placement,
};

const DISK: &str = "ephemeral-storage";
const DEFAULT_MAX_PODS: u32 = 110;

/// From this size up, part of a VM's memory lies above 4 GiB, and Linux sets a buffer aside for old devices.
const SMALLEST_WITH_A_BOUNCE_BUFFER: Bytes = Bytes::mib(2816);

/// VMs of one shape give Nodes of one capacity.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    pub vcpus: Option<u32>,
    pub memory: Option<Bytes>,
    pub disk: Option<Bytes>,
}

impl Shape {
    pub fn of(placement: &Placement<'_>) -> Self {
        Self {
            vcpus: placement.vcpus,
            memory: placement.memory,
            disk: placement.boot_disk(),
        }
    }
}

pub struct Resources {
    pub capacity: Labels,
    pub allocatable: Labels,
}

/// Such as `nvidia.com/gpu`. Kubernetes' own resources have no domain.
pub fn is_extended_resource(name: &str) -> bool {
    name.contains('/')
}

/// `None` while nothing gives the CPUs and the memory.
pub fn of(sources: &Sources<'_>) -> Option<Resources> {
    let measured = measured(sources);
    let is_measured = measured.is_some();
    let mut resources = measured.unwrap_or_else(|| predicted(sources));

    // A Node that is new may still wait for its device plugin.
    for (name, amount) in &sources.last_node.devices {
        if resources.allocatable.get(name).and_then(|has| parse_milli(has)) <= Some(0) {
            resources.set(name, amount);
        }
    }
    for (name, amount) in &sources.settings.resources {
        // To promise more than a real Node had would make VMs for pods that do not fit them.
        let real = resources
            .allocatable
            .get(name)
            .filter(|_| is_measured && !is_extended_resource(name));
        if real.is_none_or(|real| parse_milli(amount) <= parse_milli(real)) {
            resources.set(name, amount);
        }
    }
    if let Some(declared) = sources.settings.resources.get("memory").filter(|_| !is_measured) {
        let pages = total_of_huge_pages(&sources.settings.huge_pages);
        let usable = Bytes::from_quantity(declared)
            .filter(|_| pages > Bytes::ZERO)
            .map(|memory| memory - pages);
        resources
            .allocatable
            .extend(usable.map(|usable| ("memory".to_owned(), whole_mib(usable))));
    }

    let has_a_size = resources.capacity.contains_key("cpu") && resources.capacity.contains_key("memory");
    has_a_size.then_some(resources)
}

impl Resources {
    fn set(&mut self, name: &str, amount: &str) {
        self.capacity.insert(name.to_owned(), amount.to_owned());
        self.allocatable.insert(name.to_owned(), amount.to_owned());
    }
}

/// What a Node that was made just as the next will be has reported.
fn measured(sources: &Sources<'_>) -> Option<Resources> {
    let LastNode {
        capacity, allocatable, ..
    } = &sources.last_node;
    let of_node = |node: &Node| Resources {
        capacity: Labels::clone(&node.capacity),
        allocatable: Labels::clone(&node.allocatable),
    };
    let remembered = || {
        (!allocatable.is_empty()).then(|| Resources {
            capacity: capacity.clone(),
            allocatable: allocatable.clone(),
        })
    };
    sources
        .own_nodes
        .as_ref()
        .map(|nodes| of_node(nodes.first))
        .or_else(remembered)
}

fn predicted(sources: &Sources<'_>) -> Resources {
    let plain = BootstrapTemplate::default();
    let kubelet = sources.bootstrap().unwrap_or(&plain);
    let remembered = Some(&sources.last_node.capacity).filter(|capacity| !capacity.is_empty());
    let seen = remembered.or_else(|| Some(&sources.samples.of_shape(sources.shape)?.capacity));

    let mut hardware = seen.map_or_else(|| estimated_hardware(sources.shape), hardware_of);
    hardware.extend(kubelet.huge_pages.clone());
    hardware.extend(sources.settings.huge_pages.clone());
    under_kubelet(hardware, kubelet, &sources.settings.reserved)
}

/// The part of a Node's capacity that its VM decides. Its kubelet and its devices decide the rest.
fn hardware_of(capacity: &Labels) -> Labels {
    let mut hardware = capacity.clone();
    hardware.retain(|name, _| name != "pods" && !is_extended_resource(name));
    hardware
}

fn total_of_huge_pages(resources: &Labels) -> Bytes {
    let pages = resources.iter().filter(|(name, _)| name.starts_with("hugepages-"));
    pages.filter_map(|(_, size)| Bytes::from_quantity(size)).sum()
}

/// Errs low: a pod that only just fits the estimate must fit the real Node.
fn estimated_hardware(Shape { vcpus, memory, disk }: Shape) -> Labels {
    let mut hardware = Labels::new();
    if let Some(vcpus) = vcpus {
        hardware.insert("cpu".to_owned(), vcpus.to_string());
    }
    if let Some(memory) = memory {
        // The guest kernel keeps its image and its page structures.
        let mut seen = memory - Bytes::mib(60) - memory.percent(2.0);
        if memory >= SMALLEST_WITH_A_BOUNCE_BUFFER {
            seen = seen - Bytes::mib(64);
        }
        hardware.insert("memory".to_owned(), whole_mib(seen));
    }
    if let Some(disk) = disk {
        // Boot partitions take a fixed size, and the file system a share of the rest.
        hardware.insert(DISK.to_owned(), whole_mib((disk - Bytes::gib(1)).percent(90.0)));
    }
    hardware
}

/// What a kubelet with these settings reports on this hardware. What `declared` names replaces what they keep back.
fn under_kubelet(hardware: Labels, kubelet: &BootstrapTemplate, declared: &Labels) -> Resources {
    let BootstrapTemplate { reserved, eviction, .. } = kubelet;
    let size_in = |resources: &Labels, name: &str| Bytes::from_quantity(resources.get(name)?);
    let millicpus_in = |resources: &Labels| parse_milli(resources.get("cpu")?);
    let millicpus = millicpus_in(&hardware);

    let mut allocatable = hardware.clone();
    if let Some(millicpus) = millicpus {
        let kept = millicpus_in(declared).unwrap_or(reserved.millicpus.into());
        allocatable.insert("cpu".to_owned(), cpu_quantity(millicpus.saturating_sub(kept)));
    }
    if let Some(memory) = size_in(&hardware, "memory") {
        let kept = size_in(declared, "memory").unwrap_or(reserved.memory + eviction.memory.of(memory));
        let usable = memory - kept - total_of_huge_pages(&hardware);
        allocatable.insert("memory".to_owned(), whole_mib(usable));
    }
    if let Some(disk) = size_in(&hardware, DISK) {
        let kept = size_in(declared, DISK).unwrap_or(reserved.disk + eviction.disk.of(disk));
        allocatable.insert(DISK.to_owned(), whole_mib(disk - kept));
    }

    let pods = max_pods(kubelet, millicpus).to_string();
    let mut capacity = hardware;
    capacity.insert("pods".to_owned(), pods.clone());
    allocatable.insert("pods".to_owned(), pods);
    Resources { capacity, allocatable }
}

fn max_pods(kubelet: &BootstrapTemplate, millicpus: Option<u128>) -> u128 {
    let in_all = u128::from(kubelet.max_pods.unwrap_or(DEFAULT_MAX_PODS));
    match (kubelet.pods_per_core, millicpus) {
        (Some(per_core), Some(millicpus)) => in_all.min((millicpus / 1000).saturating_mul(per_core.into())),
        _ => in_all,
    }
}

fn cpu_quantity(millicpus: u128) -> String {
    if millicpus.is_multiple_of(1000) {
        (millicpus / 1000).to_string()
    } else {
        format!("{millicpus}m")
    }
}

fn whole_mib(size: Bytes) -> String {
    match size.0 >> 20 {
        0 => "0".to_owned(),
        count => Bytes::mib(count).to_quantity(),
    }
}
