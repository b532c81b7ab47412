//! What `clusterctl init` would install, as processes. Each has upstream's own role, and sees what a pod would: its
//! ServiceAccount's files, and the name `kubernetes.default.svc`. So they need all that `attach` grants them.

use std::{fs, path::Path};

use pve_autoscaler::lab::{
    certs::Authority,
    process::{Process, free_port, supplied},
};

use super::network::SERVICE;
use crate::{
    attach::controller,
    real_stack::{
        apply, kubectl,
        managers::{CAPMOX_PORT, CERTIFICATES, source_tree},
        webhooks,
    },
    support::*,
};

/// Takes the folder of a pod's files, and the program.
const AS_IN_A_POD: &str = r#"mount -t tmpfs none /var/run && mkdir -p /var/run/secrets/kubernetes.io &&
cp -r "$0" /var/run/secrets/kubernetes.io/serviceaccount && mount --bind "$0/hosts" /etc/hosts && exec "$@""#;

pub async fn start(lab: &Lab, ca: &str) -> Vec<Process> {
    let authority = Authority::new("webhooks");
    let leaf = authority.issue(&["127.0.0.1"]);
    lab.write(&format!("{CERTIFICATES}/tls.crt"), &leaf.cert);
    lab.write(&format!("{CERTIFICATES}/tls.key"), &leaf.key);

    let config = |variable| supplied(variable).join("../..");
    let of_capi = "--health-addr=0 --skip-crd-migration-phases=StorageVersionMigration --skip-crd-migration-phases=CleanupManagedFields";
    let of_others = "--health-probe-bind-address=0";
    let mut processes = Vec::new();
    for (provider, program_variable, config, flags) in [
        ("cluster-api", "CAPI_BIN", config("CAPI_CRDS"), of_capi),
        (
            "bootstrap-kubeadm",
            "KUBEADM_BOOTSTRAP_BIN",
            source_tree("CAPI_CRDS").join("bootstrap/kubeadm/config"),
            of_capi,
        ),
        ("ipam-in-cluster", "IPAM_BIN", config("IPAM_CRDS"), of_others),
        ("infrastructure-proxmox", "CAPMOX_BIN", config("CAPMOX_CRDS"), of_others),
    ] {
        let token = make_account(lab, provider, &config).await;
        for (file, content) in [("token", &*token), ("ca.crt", ca), ("namespace", "kube-system")] {
            lab.write(&format!("{provider}/{file}"), content.trim());
        }
        lab.write(
            &format!("{provider}/hosts"),
            &format!("{SERVICE} kubernetes.default.svc\n"),
        );

        let mut flags = format!("--diagnostics-address=0 {flags}");
        let mut port = CAPMOX_PORT;
        if program_variable != "CAPMOX_BIN" {
            port = free_port();
            flags += &format!(" --webhook-port={port} --webhook-cert-dir={}", lab.path(CERTIFICATES));
        }
        let (files, binary) = (lab.path(provider), supplied(program_variable));
        let args = ["--mount", "sh", "-c", AS_IN_A_POD, &files, binary.to_str().unwrap()];
        let env = [
            ("KUBERNETES_SERVICE_HOST", SERVICE),
            ("KUBERNETES_SERVICE_PORT", "443"),
            ("KUBECONFIG", ""),
            ("TMPDIR", &lab.path("")),
        ];
        processes.push(Process::spawn(
            &program("unshare"),
            args.into_iter().chain(flags.split(' ')),
            &env,
            lab.dir.path(),
        ));
        until(&format!("{provider} serves its webhooks"), async || {
            tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
        webhooks::register(lab, provider, &config.join("webhook/manifests.yaml"), port, &authority).await;
    }
    webhooks::expect_in_force(lab).await;
    processes
}

/// Returns its token.
async fn make_account(lab: &Lab, provider: &str, config: &Path) -> String {
    let read =
        |file: &str| -> Option<Value> { serde_saphyr::from_str(&fs::read_to_string(config.join(file)).ok()?).ok() };
    let mut role = read("rbac/role.yaml").unwrap();
    role["metadata"] = json!({"name": provider});
    // Cluster API's own rules reach it through a role that takes in those of others.
    if let Some(mut aggregated) = read("rbac/aggregated_role.yaml") {
        role["metadata"] = json!({"name": "of-cluster-api", "labels": aggregated["aggregationRule"]["clusterRoleSelectors"][0]["matchLabels"]});
        aggregated["metadata"] = json!({"name": provider});
        apply(lab, &aggregated.to_string()).await;
    }
    apply(lab, &format!("{role}\n{}", controller(provider, provider))).await;
    let (role, account) = (
        format!("--clusterrole={provider}"),
        format!("--serviceaccount=kube-system:{provider}"),
    );
    kubectl(lab, &["create", "clusterrolebinding", provider, &role, &account]).await;
    kubectl(lab, &["-n", "kube-system", "create", "serviceaccount", provider]).await;
    kubectl(
        lab,
        &["-n", "kube-system", "create", "token", provider, "--duration=4h"],
    )
    .await
}
