//! `attach` and `doctor` against a real API server, with no controller running.

use std::process::Command;

use pve_autoscaler::lab::kube::Real;

use crate::{
    drains::assert_says,
    real_stack::{apply, kubectl},
    release::*,
    support::*,
};

pub const FLAGS: [&str; 4] = [
    "attach",
    "--template=101",
    "--addresses=192.0.2.100-192.0.2.139/24",
    "--gateway=192.0.2.1",
];

/// As `clusterctl init` leaves one, but with no pod.
pub fn controller(provider: &str, account: &str) -> Value {
    let labels = json!({"cluster.x-k8s.io/provider": provider});
    let pod = json!({"serviceAccountName": account, "containers": [{"name": "manager", "image": "manager.invalid"}]});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": provider, "namespace": "kube-system", "labels": labels},
        "spec": {"replicas": 0, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    })
}

/// The only Node of a cluster that Cluster API did not make, with its guest.
pub async fn add_control_plane(lab: &Lab, version: &str, os: &str) {
    let guest = Guest {
        uuid: "c0c0c0c0-0000-4000-8000-c0c0c0c0c0c0".into(),
        ..Guest::running("made-by-terraform", "pv1-1", 4 * GIB)
    };
    let mut node = pve_autoscaler::lab::controllers::node(200, &guest, Ccm::Absent);
    node["metadata"] = json!({"name": "master", "labels": {"node-role.kubernetes.io/control-plane": "true"}});
    node["spec"]["taints"] = json!([{"key": "example.com/masters-only", "effect": "NoSchedule"}]);
    node["status"]["addresses"] = json!([{"type": "InternalIP", "address": "192.0.2.9"}]);
    node["status"]["nodeInfo"]["kubeletVersion"] = version.into();
    node["status"]["nodeInfo"]["osImage"] = os.into();
    lab.pve().guests.insert(200, guest);
    lab.kube.create(node).await;
}

/// Runs commands as somebody would who pastes them into a shell in the lab's folder. PVE's own only make a token known.
pub async fn paste(lab: &Lab, commands: &str) -> Ran {
    let stand_ins = "pveum() { :; }; pvesm() { :; }; clusterctl() { :; }";
    let tokens = commands
        .lines()
        .filter_map(|line| line.strip_prefix("pveum user token add "));
    let ids = tokens.map(|rest| Vec::from_iter(rest.split(' ').take(2)).join("!"));
    lab.pve().other_tokens.extend(ids);
    lab.write("capmox-secret", &format!("{}\n", lab.pve_access.secret));

    let folders =
        [binary().to_owned(), program("kubectl"), program("helm")].map(|file| file.parent().unwrap().to_owned());
    let mut shell = Command::new(program("bash"));
    shell.args(["-eo", "pipefail", "-c", &format!("{stand_ins}\n{commands}")]);
    shell
        .env_clear()
        .current_dir(lab.dir.path())
        .env("HOME", lab.dir.path());
    shell.env(
        "PATH",
        std::env::join_paths(folders.into_iter().chain(["/usr/bin".into(), "/bin".into()])).unwrap(),
    );
    shell.env("KUBECONFIG", lab.path("admin-kubeconfig"));
    let ran = run(shell).await;
    assert_eq!(ran.code, Some(0), "{commands}\n{}{}", ran.out, ran.err);
    ran
}

pub async fn as_admin(lab: &Lab, args: &[&str]) -> Ran {
    let mut command = command(lab, args);
    command.env("KUBECONFIG", lab.path("admin-kubeconfig"));
    run(command).await
}

#[tokio::test]
#[ignore = "needs helm, kubectl, etcd and kube-apiserver"]
async fn a_k3s_cluster_is_refused_until_it_is_ready_and_then_attached_once_and_for_all() {
    let server = Real::with_lab_crds(Flavour::Current).await;
    let mut lab = lab_with(|options| {
        options.server = Some(server);
        options.controllers.real_managers = true;
    })
    .await;
    lab.freeze().await;
    add_control_plane(&lab, "v1.34.3+k3s1", "Debian").await;
    lab.pve().guest(101).vlan = Some(4);
    let attach = async |more: &[&str]| as_admin(&lab, &[&FLAGS[..], more].concat()).await;

    assert_says(
        &attach(&[]).await,
        1,
        &["cluster-api is not installed", "clusterctl init"],
    );
    for provider in ["cluster-api", "infrastructure-proxmox", "ipam-in-cluster"] {
        apply(&lab, &controller(provider, "default").to_string()).await;
    }
    assert_says(&attach(&[]).await, 1, &["the chart must come first"]);
    let release = Release::install(&lab, "attached").await;
    let tolerations = release.pods[0]["spec"]["tolerations"].list();
    assert!(
        tolerations
            .iter()
            .any(|toleration| toleration["key"] == "example.com/masters-only")
    );
    let provider = Provider::start(&lab, &mut release.provider().await).await;
    assert!(
        expect_problem(&provider, "unreadable").await["fix"]
            .text()
            .contains("attach")
    );

    lab.pve().guest(101).set("protection", 1);
    let refused = attach(&[]).await;
    assert_says(&refused, 1, &["no worker could be made", "--protection 0"]);
    assert_eq!(refused.out, "");
    lab.pve().guest(101).set("protection", 0);
    assert_says(&attach(&["--bridge=vmbr9"]).await, 1, &["no bridge vmbr9"]);

    lab.pve()
        .guest(101)
        .set("ide2", "local-lvm:vm-101-cloudinit,media=cdrom");
    assert_says(&attach(&[]).await, 1, &["PVE's cloud-init drive", "--delete ide2"]);
    lab.pve().guest(101).set("ide2", "none,media=cdrom");
    lab.pve().guest(9101).store = "local".into();
    assert_says(
        &attach(&[]).await,
        1,
        &["store local has the disks of template 9101", "cannot be confined"],
    );
    lab.pve().guest(9101).store = "local-lvm".into();

    let first = attach(&[]).await;
    assert_says(
        &first,
        0,
        &["is k3s v1.34.3+k3s1", "192.0.2.9:6443", "vmbr0, VLAN 4", "/vms/9101"],
    );
    apply(&lab, &first.out).await;
    assert_says(
        &as_admin(&lab, &["doctor"]).await,
        1,
        &["join Secret lab1-workers-join-1 is missing"],
    );
    lab.write("join-token", "hunter2\n");
    paste(&lab, &first.err).await;
    let template = "--template={{.data.value | base64decode}}";
    assert!(
        kubectl(&lab, &["get", "secret", "lab1-workers-join-1", template])
            .await
            .contains("token: \"hunter2\"")
    );

    // A worker now has the first of its VMIDs.
    let templates = lab.kube.list("proxmoxmachinetemplates").await;
    let vmid = templates[0]["spec"]["template"]["spec"]["vmIDRange"]["start"].number();
    lab.pve()
        .guests
        .insert(vmid.try_into().unwrap(), Guest::stopped("worker", "pv1-2", GIB));
    let again = attach(&[]).await;
    assert_eq!(again.out, first.out);
    assert!(vmid >= 1_000_000 && !again.err.contains("hunter2") && !again.err.contains("create secret"));

    // What the controllers would do.
    set_replicas(&lab, "lab1-workers", 0).await;
    lab.kube.create(Flavour::Current.pool(40)).await;
    let mut in_the_pod = release.exec().await;
    in_the_pod.arg("doctor");
    assert_says(&run(in_the_pod).await, 0, &["may not read Secrets"]);
    assert_says(&as_admin(&lab, &["status"]).await, 0, &["this cluster's own: master"]);
    let drained = as_admin(
        &lab,
        &[
            "drain",
            "pv1-1",
            "--dry-run",
            "--shared-namespace=default",
            "-o",
            "json",
        ],
    )
    .await;
    assert_says(
        &drained,
        0,
        &[
            "Node master (guest 200): it is cluster default/lab1's own",
            "0 of its 1 control-plane Node",
        ],
    );

    helm(&lab, &["uninstall", "lab"]).await;
    kubectl(&lab, &["delete", "attachedcontrolplane", "lab1"]).await;
    assert_says(
        &as_admin(&lab, &["doctor"]).await,
        1,
        &["AttachedControlPlane is missing"],
    );
}
