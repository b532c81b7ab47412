//! `docs/attach.md`, run as it is written, with the chart under a real kubelet.
//!
//! `clusterctl` and PVE's commands are stand-ins, and the controllers that `clusterctl` would install run already.

use pve_autoscaler::lab::pve::GATEWAY;

use super::*;

const OWN_NODE: &str = "master";
const HASTE: &str = "--set clusterAutoscaler.flags.scale-down-unneeded-time=10s --set clusterAutoscaler.flags.scale-down-delay-after-add=10s \
                     --set clusterAutoscaler.flags.unremovable-node-recheck-timeout=10s";

/// The page's shell blocks in one section, with the lab's PVE in place of the example's.
fn steps(heading: &str) -> Vec<String> {
    let page = fs::read_to_string("docs/attach.md").unwrap();
    let section = page
        .split("\n## ")
        .find(|section| section.starts_with(heading))
        .unwrap();
    let blocks = section
        .split("```sh\n")
        .skip(1)
        .map(|rest| rest.split_once("```").unwrap().0);
    blocks
        .map(|block| block.replace("pv1-1.example.com", GATEWAY))
        .collect()
}

/// In an emulated guest, a TLS handshake with PVE can take longer than a request may.
async fn paste_until_it_passes(lab: &Lab, commands: &str) -> Ran {
    lab.write("again.sh", commands);
    let again = format!("until bash -e {}; do :; done", lab.path("again.sh"));
    paste(lab, &format!("timeout 10m bash -c '{again}'")).await
}

/// A guest that joins by `kubeadm join`, and is then dressed as a control-plane Node.
async fn join_by_hand(lab: &Lab) {
    let kubeconfig = format!("--kubeconfig={}", lab.path("admin-kubeconfig"));
    let join = tool("kubeadm", &["token", "create", "--print-join-command", &kubeconfig]).await;
    let link = json!({"match": {"driver": "virtio_net"}, "addresses": ["192.0.2.20/24"], "routes": [{"to": "0.0.0.0/0", "via": GATEWAY}]});
    lab.write(
        "seed/user-data",
        &format!("#cloud-config\nruncmd: [{:?}]\n", join.trim()),
    );
    lab.write(
        "seed/meta-data",
        &json!({"instance-id": OWN_NODE, "local-hostname": OWN_NODE}).to_string(),
    );
    lab.write(
        "seed/network-config",
        &json!({"version": 2, "ethernets": {"eth0": link}}).to_string(),
    );
    tool(
        "genisoimage",
        &[
            "-quiet",
            "-V",
            "cidata",
            "-r",
            "-o",
            &lab.path("seed.iso"),
            &lab.path("seed"),
        ],
    )
    .await;
    {
        let mut pve = lab.pve();
        pve.uploads
            .insert("seed.iso".into(), fs::read(lab.path("seed.iso")).unwrap().into());
        let guest = Guest {
            is_node: true,
            uuid: pve.new_uuid(),
            disk: 10 * GIB,
            ..Guest::running("made-by-hand", "pv1-1", 4 * GIB)
        };
        pve.guests
            .insert(200, guest.with("ide0", "local:iso/seed.iso,media=cdrom"));
    }
    expect_untainted(lab, OWN_NODE).await;
    kubectl(
        lab,
        &["label", "node", OWN_NODE, "node-role.kubernetes.io/control-plane="],
    )
    .await;
    kubectl(
        lab,
        &[
            "taint",
            "node",
            OWN_NODE,
            "node-role.kubernetes.io/control-plane:NoSchedule",
        ],
    )
    .await;
}

/// All of it that is not its kubelet's to report.
async fn own_node(lab: &Lab) -> Value {
    let node = lab.kube.get("nodes", OWN_NODE).await.unwrap();
    let metadata = &node["metadata"];
    json!([
        metadata["uid"],
        metadata["labels"],
        metadata["annotations"],
        node["spec"]
    ])
}

#[tokio::test]
#[ignore = "needs the real stack, GUEST_IMAGE and genisoimage"]
async fn the_walk_through_attaches_a_kubeadm_cluster_and_leaves_it_as_it_was() {
    let (lab, _cluster) = Cluster::start(Kubelets::Booted(images::of_the_chart)).await;
    let _scheduler = lab.start_scheduler();
    join_by_hand(&lab).await;
    let before = own_node(&lab).await;
    std::os::unix::fs::symlink(fs::canonicalize("deploy").unwrap(), lab.path("deploy")).unwrap();
    lab.write("token-secret", &format!("{}\n", lab.pve_access.secret));
    lab.write("pve-root-ca.pem", &lab.pve_access.ca_pem);

    let (installing, attaching) = ([steps("1."), steps("2.")].concat().concat(), steps("3."));
    let installing = installing.replace("helm install", &format!("helm install {HASTE}"));
    let attached = paste(&lab, &(installing + &attaching[0])).await;
    paste(&lab, &attached.err).await;
    // From here on the commands have only the kubeconfig, and so must reach the provider in its pod.
    until("the pod is ready", async || {
        kubectl(
            &lab,
            &[
                "-n",
                "workers",
                "get",
                "deployment",
                "-o=jsonpath={.items[0].status.readyReplicas}",
            ],
        )
        .await
            == "1"
    })
    .await;
    assert_says(&paste_until_it_passes(&lab, &attaching[1]).await, 0, &["errors: 0"]);
    let in_the_pod = "kubectl -n workers exec deployment/pve-autoscaler -c provider -- pve-autoscaler doctor";
    assert_says(
        &paste_until_it_passes(&lab, in_the_pod).await,
        0,
        &["errors: 0", "may not read Secrets"],
    );

    deploy(&lab, "work", 1, json!({"cpu": "100m"}), json!({})).await;
    let worker = expect_running(&lab, "work", 1).await[0]["spec"]["nodeName"].take();
    // Only its VM's UUID places the own Node, and a provider in an emulated guest may fail to read that in time.
    until(
        "status names the worker's version and the cluster's own Node",
        async || {
            let status = paste(&lab, "pve-autoscaler status").await.out;
            status.contains("1 ready, 1 on v1.34.3") && status.contains("this cluster's own: master")
        },
    )
    .await;

    // This pod could go to the control plane, so only its budget keeps the worker.
    let on_a_worker = json!({"weight": 100, "preference": {"matchExpressions": [{"key": "node.cluster.x-k8s.io/pool", "operator": "Exists"}]}});
    let anywhere = json!({
        "tolerations": [{"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [on_a_worker]}},
    });
    deploy(&lab, "web", 1, json!({"cpu": "10m"}), anywhere).await;
    let web = expect_running(&lab, "web", 1).await.remove(0);
    assert_eq!(web["spec"]["nodeName"], worker);
    protect(&lab, "web").await;
    kubectl(&lab, &["delete", "deployment", "work"]).await;
    // To ask a slow kubelet again and again would starve it, so the log is followed.
    let follow = "kubectl -n workers logs --follow deployment/pve-autoscaler -c cluster-autoscaler";
    paste(
        &lab,
        &format!("timeout 10m grep --quiet 'disruption budget' <({follow} 2>&-)"),
    )
    .await;
    assert_eq!(pods_of(&lab, "web").await[0].name(), web.name());
    kubectl(&lab, &["delete", "poddisruptionbudget", "web"]).await;
    expect_no_worker(&lab).await;
    assert_eq!(expect_running(&lab, "web", 1).await[0]["spec"]["nodeName"], OWN_NODE);

    // Leaving drains a worker that is in use.
    deploy(&lab, "work", 1, json!({"cpu": "100m"}), json!({})).await;
    expect_running(&lab, "work", 1).await;
    protect(&lab, "work").await;
    let allow_it_once_it_is_asked = async {
        expect_a_budget_to_hold_a_drain(&lab).await;
        assert_eq!(lab.kube.list("nodes").await.len(), 2);
        kubectl(&lab, &["delete", "poddisruptionbudget", "work"]).await;
    };
    let leaving = steps("Leaving").concat();
    tokio::join!(paste(&lab, &leaving), allow_it_once_it_is_asked);
    expect_no_worker(&lab).await;
    assert_eq!(own_node(&lab).await, before);
    let left = kubectl(
        &lab,
        &["get", "crd,clusterrole,clusterrolebinding,namespace", "-o=name"],
    )
    .await;
    let is_ours = |name: &&str| {
        ["pve-autoscaler", "attachedcontrolplanes", "/workers"]
            .iter()
            .any(|ours| name.contains(ours))
    };
    assert_eq!(Vec::from_iter(left.lines().filter(is_ours)), [""; 0]);
}
