//! What `doctor` finds once the output of `attach` is spoilt.

use super::*;
use crate::app::attach::audit::Objects;

/// Our own output, applied, with the Secrets that its commands make.
async fn applied(distribution: Distribution) -> Objects {
    let all = manifests::all(&draft(site(distribution), None).await.unwrap(), &vm());
    let of_kind = |kind: &str| Vec::from_iter(all.iter().filter(|object| object["kind"] == kind).cloned());
    let by_hand = [
        (
            "home-capmox",
            json!({"url": "https://pve", "token": "a@pve!b", "secret": SECRET}),
        ),
        ("home-workers-join-1", json!({"value": SECRET})),
    ];
    let by_hand = by_hand.map(|(name, data)| json!({"metadata": {"name": name}, "stringData": data}));
    let secrets = of_kind("Secret").into_iter().chain(by_hand).map(stored);
    Objects {
        cluster: of_kind("Cluster").remove(0),
        stub: of_kind("AttachedControlPlane").remove(0),
        proxmox_cluster: of_kind("ProxmoxCluster").remove(0),
        deployments: of_kind("MachineDeployment"),
        proxmox_machines: Vec::new(),
        role: Some(of_kind("ClusterRole").remove(0)),
        secrets: Some(
            secrets
                .map(|secret| (lookup::text(&secret["metadata"]["name"]).to_owned(), secret))
                .collect(),
        ),
    }
}

#[tokio::test]
async fn our_output_falls_into_no_trap_and_doctor_knows_each() {
    use Distribution::{K3s, Kubeadm};
    fn secret<'a>(objects: &'a mut Objects, name: &str) -> &'a mut Value {
        objects.secrets.as_mut().unwrap().get_mut(name).unwrap()
    }
    fn in_the_pod(objects: &mut Objects) {
        objects.secrets = None;
        objects.role = None;
    }
    type Edit = fn(&mut Objects);
    let cases: [(Distribution, Edit, &str); _] = [
        (K3s, |_| {}, ""),
        (Kubeadm, |_| {}, ""),
        (K3s, in_the_pod, ""),
        (K3s, |o| o.stub = Value::Null, "is missing, so no Machine is made"),
        (
            K3s,
            |o| o.stub["status"]["externalManagedControlPlane"] = Value::Null,
            "would not drain",
        ),
        (
            K3s,
            |o| o.stub["status"]["initialization"] = Value::Null,
            "controlPlaneInitialized",
        ),
        (
            K3s,
            |o| o.cluster["metadata"]["deletionTimestamp"] = "now".into(),
            "being deleted",
        ),
        (
            K3s,
            |o| o.cluster["spec"]["controlPlaneRef"]["apiGroup"] = "example.com".into(),
            "API group",
        ),
        (K3s, |o| o.stub["spec"]["version"] = "v1.34.3".into(), "names a version"),
        (
            K3s,
            |o| o.proxmox_cluster["metadata"]["annotations"]["cluster.x-k8s.io/managed-by"] = "".into(),
            "stay Pending",
        ),
        (
            K3s,
            |o| secret(o, "home-kubeconfig")["metadata"]["labels"] = Value::Null,
            "lacks the label",
        ),
        (K3s, |o| o.role.as_mut().unwrap()["rules"][0] = Value::Null, "get /"),
        (
            K3s,
            |o| {
                in_the_pod(o);
                o.cluster["status"]["conditions"] = json!([{"type": "RemoteConnectionProbe", "status": "False"}]);
            },
            "cannot reach the cluster",
        ),
        (
            K3s,
            |o| *secret(o, "home-workers-join-1") = Value::Null,
            "join Secret home-workers-join-1 is missing",
        ),
        (
            K3s,
            |o| {
                in_the_pod(o);
                let conditions = json!([{"message": "failed to retrieve bootstrap data secret: not found"}]);
                o.proxmox_machines
                    .push(json!({"metadata": {"name": "w"}, "status": {"conditions": conditions}}));
            },
            "join Secret of Machine w",
        ),
        (
            K3s,
            |o| secret(o, "home-workers-join-1")["data"]["format"] = BASE64_STANDARD.encode("talos").into(),
            "a format",
        ),
        (
            K3s,
            |o| *secret(o, "home-capmox") = Value::Null,
            "CAPMOX cannot reach PVE",
        ),
        (
            Kubeadm,
            |o| secret(o, "home-ca")["data"]["tls.key"] = Value::Null,
            "tls.key",
        ),
        (
            Kubeadm,
            |o| o.deployments[0]["spec"]["template"]["spec"]["version"] = Value::Null,
            "has no version",
        ),
    ];
    for (distribution, edit, expected) in cases {
        let mut objects = applied(distribution).await;
        edit(&mut objects);
        let mut faults = objects.faults();
        assert_says(faults.pop().map(|(message, _)| message), expected);
        assert_eq!(faults, [], "only {expected:?}");
    }

    let cluster = applied(K3s).await.cluster;
    assert_eq!(
        cluster["metadata"]["annotations"]["kustomize.toolkit.fluxcd.io/prune"],
        "disabled"
    );
}
