//! The kubelet and the cloud controller manager: a Node for each VM that has booted, and none for one that is gone.

use serde_json::{Value, json};

use super::{Ccm, Controllers, View, machine::UNINITIALIZED};
use crate::lab::{
    GIB, MIB,
    kube::{Object, Write},
    pve::{Guest, Pve},
};

pub fn reconcile(lab: &mut Controllers, view: &View, pve: &Pve, writes: &mut Vec<Write>) {
    for (vmid, guest) in pve.guests.iter().filter(|(_, guest)| guest.is_node) {
        let is_reachable =
            pve.hosts.get(&guest.host).is_some_and(|host| host.online) && !lab.cut_off.contains(&guest.host);
        let up =
            is_reachable && !guest.paused && guest.started.is_some_and(|started| view.now >= started + lab.boot_time);
        match view.get("nodes", &guest.name) {
            Some(node) => {
                lab.registered.insert(guest.uuid.clone());
                if (node["status"]["conditions"][0]["status"] == "True") != up {
                    writes.push(Write::status("nodes", &guest.name, json!({"conditions": ready(up)})));
                }
            }
            None if up && can_join(lab, view, guest) => {
                let mut node = node(*vmid, guest, lab.ccm);
                node["spec"]["taints"]
                    .as_array_mut()
                    .unwrap()
                    .retain(|taint| !lab.no_startup_taint || taint["key"] != UNINITIALIZED);
                writes.push(Write::create(node));
            }
            None => {}
        }
    }
    for node in view.all("nodes") {
        let uuid = node["status"]["nodeInfo"]["systemUUID"].text();
        let is_lost = !pve.guests.values().any(|guest| guest.uuid == uuid) && lab.registered.contains(uuid);
        if is_lost && !lab.keeps_lost_nodes {
            writes.push(Write::delete("nodes", node.name()));
        } else if is_lost && node["status"]["conditions"][0]["status"] == "True" {
            writes.push(Write::status("nodes", node.name(), json!({"conditions": ready(false)})));
        }
    }
}

fn can_join(lab: &Controllers, view: &View, guest: &Guest) -> bool {
    let version = view
        .get("machines", &guest.name)
        .and_then(|machine| machine["spec"]["version"].as_str());
    let is_broken = version.is_some() && version == lab.broken_version.as_deref();
    !lab.kubelets_stopped && !is_broken && !lab.registered.contains(&guest.uuid)
}

/// Cluster API counts a Node as healthy only if it also reports on each kind of pressure.
fn ready(up: bool) -> Value {
    let time = "2026-01-01T00:00:00Z";
    let conditions = [
        ("Ready", "True"),
        ("MemoryPressure", "False"),
        ("DiskPressure", "False"),
        ("PIDPressure", "False"),
    ];
    let condition = |(kind, status)| json!({"type": kind, "status": if up { status } else { "Unknown" }, "lastHeartbeatTime": time, "lastTransitionTime": time});
    conditions.map(condition).into()
}

pub fn node(vmid: u32, guest: &Guest, ccm: Ccm) -> Value {
    let provider_id = match ccm {
        Ccm::Kubelet | Ccm::Capmox => Some(format!("proxmox://{}", guest.uuid)),
        Ccm::RegionAndVmid => Some(format!("proxmox://homelab/{vmid}")),
        Ccm::Talos => Some(format!("talos://nocloud/192.0.2.{}", vmid % 256)),
        Ccm::Absent => None,
    };
    let vcpus = guest.vcpus();
    let mut labels = json!({"kubernetes.io/hostname": guest.name});
    for prefix in ["kubernetes.io", "beta.kubernetes.io"] {
        (labels[format!("{prefix}/os")], labels[format!("{prefix}/arch")]) = ("linux".into(), "amd64".into());
    }
    if matches!(ccm, Ccm::Capmox | Ccm::RegionAndVmid) {
        for prefix in ["topology.kubernetes.io", "topology.proxmox.sinextra.dev"] {
            (labels[format!("{prefix}/region")], labels[format!("{prefix}/zone")]) =
                ("homelab".into(), guest.host.as_str().into());
        }
        labels["node.kubernetes.io/instance-type"] = format!("{vcpus}VCPU-{}GB", guest.memory / GIB).into();
    }
    let mut taints = vec![json!({"key": UNINITIALIZED, "effect": "NoSchedule"})];
    if guest.name.contains("control-plane") {
        taints.push(json!({"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}));
    }
    let resources = |kept: u64, disk_share: u64| {
        let memory = (guest.memory - guest.memory / 50 - 40 * MIB - kept) / 1024;
        let disk = guest.disk / 100 * disk_share / 1024;
        json!({"cpu": vcpus.to_string(), "memory": format!("{memory}Ki"), "ephemeral-storage": format!("{disk}Ki"), "hugepages-2Mi": "0", "pods": "110"})
    };
    let mut info = json!({"systemUUID": guest.uuid, "architecture": "amd64", "operatingSystem": "linux", "kubeletVersion": "v1.34.0"});
    for key in [
        "bootID",
        "machineID",
        "kernelVersion",
        "osImage",
        "containerRuntimeVersion",
        "kubeProxyVersion",
    ] {
        info[key] = "lab".into();
    }
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": guest.name, "labels": labels},
        "spec": {"providerID": provider_id, "taints": taints},
        "status": {"capacity": resources(0, 96), "allocatable": resources(100 * MIB, 86), "conditions": ready(true), "nodeInfo": info},
    })
}
