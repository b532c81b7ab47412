//! Large labs, written out directly rather than grown by the stand-ins.

use futures::{StreamExt, stream};
use pve_autoscaler::lab::{
    GIB, Lab, Options,
    controllers::{Ccm, node, node_annotations, owned_by},
    kube::{Object, Write, plural_of},
    manifests::{CLUSTER, DEPLOYMENT_LABEL, GroupSpec, POOL, patched},
    neighbours::{cluster_of, name_in},
    pve::{Guest, Host},
};
use serde_json::{Value, json};

pub struct Fleet {
    pub lab: Lab,
    pub groups: Vec<String>,
    pub nodes: Vec<Value>,
}

/// Two groups a host, with room to double. Each neighbour gets as many groups and nodes again.
pub async fn build(mut options: Options, groups: usize, nodes: usize) -> Fleet {
    let each = nodes / groups;
    let clusters = Vec::from_iter([CLUSTER.to_owned()].into_iter().chain(options.neighbours.clone()));
    options.groups.clear();
    for index in 0..groups {
        let (host, template) = (format!("pv1-{}", index / 2 + 1), 9100 + (index / 2) as u32);
        let mut machine = Host::new(64, (8 * each as u64 + 16) * clusters.len() as u64 * GIB);
        machine.stores.get_mut("local-lvm").unwrap().size = 8000 * GIB;
        options.pve.hosts.insert(host.clone(), machine);
        options.pve.guests.insert(template, Guest::template(&host));
        let mut group = GroupSpec::new(
            &format!("{CLUSTER}-workers-{index:03}"),
            &host,
            template,
            2 * each as u32,
        );
        group.deployment = json!({"metadata": {"annotations": capacity_annotations()}});
        options.groups.push(group);
    }
    let of_cluster = |cluster| {
        options.groups.iter().map(move |group| GroupSpec {
            name: name_in(cluster, &group.name),
            ..group.clone()
        })
    };
    let specs = Vec::from_iter(clusters.iter().map(String::as_str).flat_map(of_cluster));
    let mut lab = Lab::start(options).await;
    lab.freeze().await;
    for cluster in &clusters {
        let counts = json!({"total": 65000, "free": 65000 - nodes, "used": nodes, "outOfRange": 0});
        lab.kube
            .write(Write::status(
                "inclusterippools",
                &name_in(cluster, POOL),
                json!({"ipAddresses": counts}),
            ))
            .await;
    }

    let sets = lab.kube.list("machinesets").await;
    let mut members = Vec::new();
    for group in &specs {
        let set = sets
            .iter()
            .find(|set| set["metadata"]["labels"][DEPLOYMENT_LABEL] == *group.name)
            .unwrap();
        for (plural, name) in [("machinedeployments", &*group.name), ("machinesets", set.name())] {
            lab.kube.patch(plural, name, json!({"spec": {"replicas": each}})).await;
            lab.kube
                .write(Write::status(plural, name, json!({"replicas": each})))
                .await;
        }
        members.extend((0..each).map(|number| (group, set, format!("{}-{number:03}", set.name()))));
    }
    let added = stream::iter((10_000..).zip(members))
        .map(|(vmid, (group, set, name))| add_worker(&lab, group, set, name, vmid));
    let nodes = added.buffered(8).collect().await;
    Fleet {
        lab,
        groups: specs.into_iter().map(|group| group.name).collect(),
        nodes,
    }
}

/// The built-in provider cannot scale from zero without these.
pub fn capacity_annotations() -> Value {
    let given = [
        ("cpu", "2"),
        ("memory", "1847Mi"),
        ("labels", "node.cluster.x-k8s.io/pool=workers"),
    ];
    given
        .into_iter()
        .map(|(key, value)| (format!("capacity.cluster-autoscaler.kubernetes.io/{key}"), value))
        .collect()
}

async fn add_worker(lab: &Lab, group: &GroupSpec, set: &Value, name: String, vmid: u32) -> Value {
    let flavour = lab.kube.flavour;
    let uuid = lab.pve().new_uuid();
    let guest = Guest {
        uuid,
        is_node: true,
        cores: 2,
        disk: 20 * GIB,
        ..Guest::running(&name, &group.host, 2 * GIB)
    };
    lab.pve().guests.insert(vmid, guest.clone());
    let provider_id = format!("proxmox://{}", guest.uuid);
    let create = async |object: Value, status: Value| {
        let object = lab
            .kube
            .create(patched(
                object,
                &json!({"metadata": {"labels": {DEPLOYMENT_LABEL: group.name}}}),
            ))
            .await;
        lab.kube.write(Write::status(&plural_of(&object), &name, status)).await
    };

    let spec = patched(
        flavour.machine_spec(&group.host, group.template, 2048),
        &json!({"virtualMachineID": vmid, "providerID": provider_id}),
    );
    let vm = create(
        flavour.object("proxmoxmachines", &name, spec),
        json!({"proxmoxNode": group.host, "initialization": {"provisioned": true}}),
    )
    .await;
    let pool = json!({"poolRef": {"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": name_in(cluster_of(&name), POOL)}});
    create(
        owned_by(flavour.object("ipaddressclaims", &name, pool), &vm),
        json!({"addressRef": {"name": name}}),
    )
    .await;
    let spec = json!({"providerID": provider_id, "infrastructureRef": flavour.reference("proxmoxmachines", &name)});
    let machine = flavour.object(
        "machines",
        &name,
        patched(set["spec"]["template"]["spec"].clone(), &spec),
    );
    let condition = |number| json!({"type": format!("Condition{number}"), "status": "True", "reason": "Fine", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let machine = create(
        owned_by(machine, set),
        json!({"phase": "Running", "nodeRef": {"name": name}, "conditions": Vec::from_iter((0..12).map(condition))}),
    )
    .await;

    // Images make up most of a real Node's size.
    let image = |number| json!({"names": [format!("registry.invalid/image-{number}@sha256:{number:064}")], "sizeBytes": 50_000_000});
    let extras = json!({"metadata": {"annotations": node_annotations(&machine)}, "spec": {"taints": null}, "status": {"images": Vec::from_iter((0..25).map(image))}});
    let node = lab.kube.create(patched(node(vmid, &guest, Ccm::Capmox), &extras)).await;
    json!({"metadata": {"name": node.name()}, "spec": node["spec"]})
}
