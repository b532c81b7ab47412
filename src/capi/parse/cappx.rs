//! CAPPX (k8s-proxmox), v1beta1. It builds VMs from a disk image and does not clone.

use super::{Fields, Provider, capmox};
use crate::model::{
    base::units::{Bytes, parse_disk_size},
    observed::{
        admission::AdmissionRule,
        infrastructure::{BootVolume, HostChoice, ProxmoxCluster, ProxmoxMachine, ProxmoxMachineSpec},
        objects::SchedulerHints,
        pve::Nic,
    },
};

pub const PROVIDER: Provider = Provider { spec, vm, cluster };

/// Takes the metadata of a ProxmoxMachine, or of the Machine template that it is copied from.
pub fn scheduler_hints(metadata: Fields<'_>) -> SchedulerHints {
    let annotation = |key| metadata.entry("annotations", key);
    let range = |text: &str| {
        let (first, last) = text.split_once('-')?;
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    SchedulerHints {
        host_pattern: annotation("node.qemu-scheduler/regex").map(String::from),
        vmid_range: annotation("vmid.qemu-scheduler/range").and_then(range),
    }
}

fn spec(spec: Fields<'_>, metadata: Fields<'_>) -> ProxmoxMachineSpec {
    let hardware = spec.at("hardware");
    let nic = hardware.at("networkDevice");
    let hints = scheduler_hints(metadata);
    let disk = hardware.read("disk", "a size such as 50G", |size| parse_disk_size(size.as_str()?));
    ProxmoxMachineSpec {
        sockets: hardware.positive("sockets").or(Some(1)),
        cores: hardware.positive("cpu").or(Some(2)),
        memory: Some(Bytes::mib(hardware.positive("memory").unwrap_or(4096).into())),
        boot_volume: Some(BootVolume {
            disk: "scsi0".to_owned(),
            size: disk.unwrap_or(Bytes::gib(50)),
        }),
        hosts: match spec.host("node") {
            Some(host) => HostChoice::Allowed(vec![host]),
            None => HostChoice::Online {
                pattern: hints.host_pattern,
            },
        },
        storage: spec.string("storage"),
        vmid_range: hints.vmid_range,
        nics: vec![Nic {
            bridge: nic.str("bridge").unwrap_or("vmbr0").to_owned(),
            vlan: nic.positive("tag"),
            trunks: nic.items("trunks").next().is_some(),
        }],
        ..ProxmoxMachineSpec::default()
    }
}

fn vm(vm: Fields<'_>) -> ProxmoxMachine {
    ProxmoxMachine {
        vmid: vm.positive("spec.vmID"),
        host: vm.host("spec.node"),
        provider_id: vm.name("spec.providerID"),
        provisioned: vm.flag("status.ready"),
        failure: capmox::failure_fields(vm),
        ..ProxmoxMachine::default()
    }
}

fn cluster(cluster: Fields<'_>) -> ProxmoxCluster {
    ProxmoxCluster {
        server: cluster.string("spec.serverRef.endpoint"),
        admission: AdmissionRule::Running,
        ..ProxmoxCluster::default()
    }
}
