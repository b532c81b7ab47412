//! CAPMOX, v1alpha1 and v1alpha2.

use std::collections::{BTreeMap, BTreeSet};

use super::{Fields, Provider, pool_ref};
use crate::model::{
    base::{ids::TemplateId, units::Bytes},
    observed::{
        admission::AdmissionRule,
        infrastructure::{
            BootVolume, HostChoice, PerFamily, ProxmoxCluster, ProxmoxMachine, ProxmoxMachineSpec, TagMatch, VmSource,
        },
        objects::{Failure, FailureCode, IpPoolRef, ObjectMeta},
        pve::Nic,
    },
};

pub const PROVIDER: Provider = Provider { spec, vm, cluster };

fn spec(spec: Fields<'_>, _metadata: Fields<'_>) -> ProxmoxMachineSpec {
    let hosts = match (spec.host("target"), spec.hosts("allowedNodes")) {
        (Some(target), _) => HostChoice::Target(target),
        (None, allowed) if allowed.is_empty() => HostChoice::Inherited,
        (None, allowed) => HostChoice::Allowed(allowed),
    };
    let default = Some(spec.at("network.default")).filter(|nic| nic.has(""));
    let devices = || {
        default
            .into_iter()
            .chain(spec.items("network.additionalDevices"))
            .chain(spec.items("network.networkDevices"))
    };
    let pools = |nic: Fields<'_>| -> Vec<IpPoolRef> {
        [nic.at("ipv4PoolRef"), nic.at("ipv6PoolRef")]
            .into_iter()
            .chain(nic.items("ipPoolRef"))
            .filter_map(pool_ref)
            .collect()
    };
    // In v1alpha1 the default NIC's own pool replaces the cluster's. In v1alpha2 it comes on top.
    let keeps_cluster_pool = |family| default.is_none_or(|nic| !nic.has(family));
    let nic = |nic: Fields<'_>| {
        Some(Nic {
            bridge: nic.string("bridge")?,
            vlan: nic.positive("vlan"),
            trunks: false,
        })
    };
    let boot_size = spec
        .positive("disks.bootVolume.sizeGb")
        .map(|size| Bytes::gib(size.into()));
    ProxmoxMachineSpec {
        sockets: spec.positive("numSockets"),
        cores: spec.positive("numCores"),
        memory: spec.positive("memoryMiB").map(|size| Bytes::mib(size.into())),
        boot_volume: spec
            .string("disks.bootVolume.disk")
            .zip(boot_size)
            .map(|(disk, size)| BootVolume { disk, size }),
        source: source(spec),
        snapshot: spec.string("snapName"),
        hosts,
        linked: spec.has("full") && !spec.flag("full"),
        storage: spec.string("storage"),
        nics: devices().filter_map(nic).collect(),
        nic_keys: devices()
            .map(|nic| nic.str("name").unwrap_or("net0").to_owned())
            .collect(),
        pools: devices().flat_map(pools).collect(),
        uses_cluster_pool: PerFamily {
            ipv4: keeps_cluster_pool("ipv4PoolRef"),
            ipv6: keeps_cluster_pool("ipv6PoolRef"),
        },
        zone: spec.string("network.zone").filter(|zone| zone != "default"),
        vmid_range: spec
            .positive("vmIDRange.start")
            .zip(spec.positive("vmIDRange.end"))
            .map(|(start, end)| start..=end),
    }
}

fn source(spec: Fields<'_>) -> VmSource {
    if let Some((host, vmid)) = spec.host("sourceNode").zip(spec.count("templateID")) {
        return VmSource::Template(TemplateId { host, vmid });
    }
    let tags: BTreeSet<_> = spec
        .strings("templateSelector.matchTags")
        .iter()
        .map(|tag| tag.to_lowercase())
        .collect();
    if tags.is_empty() {
        spec.fault("it has neither sourceNode and templateID nor a templateSelector".to_owned());
    }
    let rule = match spec.str("templateSelector.matchPolicy") {
        Some("uniqueSubset") => TagMatch::UniqueSubset,
        Some("bestSubset") => TagMatch::BestSubset,
        _ => TagMatch::Exact,
    };
    VmSource::Tagged(tags.into_iter().collect(), rule)
}

fn vm(vm: Fields<'_>) -> ProxmoxMachine {
    let condition = vm
        .condition("VirtualMachineProvisioned")
        .or_else(|| vm.condition("VMProvisioned"));
    let condition = condition.filter(|condition| condition.str("status") == Some("False"));
    let reason = condition
        .and_then(|condition| condition.str("reason"))
        .unwrap_or_default();
    let message = || {
        condition
            .and_then(|condition| condition.string("message"))
            .unwrap_or_else(|| reason.to_owned())
    };
    // A failed task is not formally the end, but from v0.8.1 nothing recovers from it.
    let ended = matches!(reason, "VMProvisionFailed" | "TaskFailed") && vm.condition("VMProvisioned").is_none();
    // CAPMOX writes a message only when something went wrong, and often leaves the stage's own reason beside it.
    let has_message = condition.is_some_and(|condition| condition.str("message").is_some());
    let has_error = has_message || reason.ends_with("Failed") || reason.ends_with("Failure");
    ProxmoxMachine {
        // -1 also means that there is none.
        vmid: vm
            .int("spec.virtualMachineID")
            .and_then(|vmid| u32::try_from(vmid).ok())
            .filter(|vmid| *vmid > 0),
        host: vm.host("status.proxmoxNode"),
        provider_id: vm.name("spec.providerID"),
        provisioned: vm.flag("status.ready") || vm.flag("status.initialization.provisioned"),
        failure: failure_fields(vm).or_else(|| ended.then(|| classify("", &message()))),
        error: has_error.then(|| classify("", &message()).message),
        deleting_since: vm.time("metadata.deletionTimestamp"),
        ..ProxmoxMachine::default()
    }
}

/// The failure fields of the v1beta1 contract.
pub fn failure_fields(object: Fields<'_>) -> Option<Failure> {
    let reason = object.str("status.failureReason");
    let message = object.str("status.failureMessage");
    Some(classify(reason.unwrap_or_default(), message.or(reason)?))
}

/// From v0.8 only the message tells the causes apart.
fn classify(reason: &str, message: &str) -> Failure {
    let says = |phrase: &str| message.contains(phrase);
    let code = match reason {
        _ if says("No free vmid") => FailureCode::NoFreeVmid,
        _ if reason == "InsufficientResources" || says("cannot reserve") => FailureCode::InsufficientMemory,
        _ if reason == "VMTemplateNotFound" || says("VM template not found") => FailureCode::TemplateNotFound,
        _ if reason == "BootstrapFailed" || says("cloud-init failed") => FailureCode::BootstrapFailed,
        // CAPMOX's own spelling.
        _ if reason == "UnkownMachine" || says("expected VM name to match") => FailureCode::VmidConflict,
        _ => FailureCode::Other,
    };
    // CAPMOX's text would carry the other guest's name to cluster-autoscaler and into Events.
    let message = if code == FailureCode::VmidConflict {
        "its VMID belongs to another guest"
    } else {
        message
    };
    Failure {
        code,
        message: message.to_owned(),
    }
}

fn cluster(cluster: Fields<'_>) -> ProxmoxCluster {
    let name = cluster.text("metadata.name");
    let pools = |config: Fields<'_>, prefix: &str| {
        // CAPMOX makes a pool for each family that is configured, and names it so.
        let pool = |field, family| {
            let key = cluster.sibling(&format!("{prefix}-{family}-icip"));
            config.has(field).then_some(IpPoolRef::InCluster(key))
        };
        PerFamily {
            ipv4: pool("ipv4Config", "v4"),
            ipv6: pool("ipv6Config", "v6"),
        }
    };
    let mut by_zone = BTreeMap::from([(None, pools(cluster.at("spec"), &name))]);
    for config in cluster.items("spec.zoneConfig") {
        let zone = config.text("zone");
        by_zone.insert(Some(zone.clone()), pools(config, &format!("{name}-{zone}")));
    }
    let secret = cluster.at("spec.credentialsRef");
    let availability = cluster
        .condition("ProxmoxAvailable")
        .or_else(|| cluster.condition("ClusterReady"));
    let complaint = availability
        .filter(|condition| condition.str("status") == Some("False"))
        .and_then(|condition| condition.string("message"));
    ProxmoxCluster {
        meta: ObjectMeta::default(),
        server: secret
            .str("name")
            .map(|name| format!("{}/{name}", secret.text("namespace"))),
        error: cluster.string("status.failureMessage").or(complaint),
        allowed_hosts: cluster.hosts("spec.allowedNodes"),
        admission: AdmissionRule::Configured {
            adjustment: cluster
                .count("spec.schedulerHints.memoryAdjustment")
                .unwrap_or(100)
                .into(),
        },
        pools: by_zone,
    }
}
