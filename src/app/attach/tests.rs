//! What `attach` makes of a cluster.

mod traps;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{
    earlier::Earlier,
    joining::{Source, Way},
    prerequisites::{CORE, KUBEADM_PROVIDER},
    site::Distribution,
    *,
};
use crate::model::{
    base::{ids::TemplateId, units::Bytes},
    observed::{infrastructure::BootVolume, pve::Nic},
};

const SECRET: &str = "hunter2";
const WORKER: &str = "machine: {type: worker, token: hunter2}";

fn request() -> Request {
    Request {
        cluster: ObjectKey::namespaced("workers", "home"),
        pool: "home-workers".into(),
        vm: Wishes::default(),
        addresses: "192.0.2.100-192.0.2.139/24".parse().unwrap(),
        gateway: Ipv4Addr::new(192, 0, 2, 1),
        dns_servers: Vec::new(),
        endpoint: None,
        max_size: None,
        join_secret: None,
        join_file: None,
    }
}

fn node(version: &str, os: &str) -> Value {
    json!({
        "metadata": {"name": "cp", "labels": {"node-role.kubernetes.io/control-plane": ""}},
        "status": {"nodeInfo": {"kubeletVersion": version, "osImage": os}, "addresses": [{"address": "192.0.2.20"}]},
    })
}

fn site(distribution: Distribution) -> Site {
    Site {
        distribution,
        ca_certificate: Some("public".into()),
        kubeadm_provider: Some(Ok(ObjectKey::namespaced("system", "manager"))),
        ..Site::of_nodes(&[node("v1.34.3", "Debian")], false).unwrap()
    }
}

fn vm() -> Vm {
    Vm {
        template: TemplateId {
            host: "pv1".into(),
            vmid: 9000,
        },
        sockets: 1,
        cores: 2,
        memory: Bytes::gib(4),
        boot_volume: BootVolume {
            disk: "scsi0".into(),
            size: Bytes::gib(20),
        },
        nic: Nic::default(),
        vmid_range: 2_000_000..=2_000_999,
    }
}

async fn draft(site: Site, join_file: Option<&str>) -> Result<Draft, String> {
    let join_file = join_file.map(|text| JoinFile {
        path: "worker.yaml".into(),
        content: text.into(),
    });
    let drafted = Draft::new(Request { join_file, ..request() }, site).await;
    drafted.map_err(|error| format!("{error:#}"))
}

#[track_caller]
fn assert_says(said: Option<String>, phrase: &str) {
    let said = said.unwrap_or_default();
    let is_as_expected = said.contains(phrase) && said.is_empty() == phrase.is_empty();
    assert!(is_as_expected && !said.contains(SECRET), "{said:?} for {phrase:?}");
}

#[test]
fn the_distribution_and_the_version_come_from_the_control_planes_nodes() {
    let worker = json!({"status": {"nodeInfo": {"kubeletVersion": "v1.30.0"}}});
    for (nodes, is_kubeadms, expected) in [
        (vec![node("v1.34.3", "Debian"), worker.clone()], true, "kubeadm v1.34.3"),
        (
            vec![node("v1.34.10", "Debian"), node("v1.34.9", "Debian")],
            true,
            "kubeadm v1.34.9",
        ),
        (vec![node("v1.34.3+k3s1", "Debian")], false, "k3s v1.34.3+k3s1"),
        (vec![node("v1.34.3+rke2r1", "SLES")], false, "RKE2 v1.34.3+rke2r1"),
        (vec![node("v1.34.3", "Talos (v1.12.0)")], false, "Talos v1.34.3"),
        (vec![worker], false, "Kubernetes v1.30.0"),
        (
            vec![node("v1.34.3; reboot", "Debian")],
            true,
            "no version of Kubernetes",
        ),
        (vec![], true, "has no Node"),
    ] {
        let told = Site::of_nodes(&nodes, is_kubeadms).map(|site| format!("{} {}", site.distribution, site.version));
        assert_says(Some(told.unwrap_or_else(|error| error.to_string())), expected);
    }
}

#[tokio::test]
async fn addresses_that_something_has_are_refused() {
    for (addresses, gateway, expected) in [
        ("192.0.2.100-192.0.2.139/24", "192.0.2.1", ""),
        (
            "192.0.2.10-192.0.2.20/24",
            "192.0.2.1",
            "Node cp has the address 192.0.2.20",
        ),
        ("192.0.2.5-192.0.2.9/24", "192.0.2.1", "the API server has"),
        ("192.0.2.200-192.0.2.254/24", "192.0.2.254", "the gateway has"),
        (
            "192.0.2.100-192.0.2.139/24",
            "198.51.100.1",
            "not in the workers' subnet",
        ),
        ("192.0.2.100-192.0.2.102/24", "192.0.2.1", "too few for 3 workers"),
        ("192.0.2.100-192.0.2.255/24", "192.0.2.1", "within one /24"),
        ("192.0.2.100-192.0.3.5/24", "192.0.2.1", "within one /24"),
        ("192.0.2.139-192.0.2.100/24", "192.0.2.1", "the lower one first"),
        ("192.0.2.0/24", "192.0.2.1", "FIRST-LAST/PREFIX"),
    ] {
        let drafted = async {
            let request = Request {
                addresses: addresses.parse()?,
                gateway: gateway.parse().unwrap(),
                endpoint: "192.0.2.9:6443".parse().ok(),
                max_size: Some(3),
                ..request()
            };
            Draft::new(request, site(Distribution::K3s))
                .await
                .map_err(|error| error.to_string())
        };
        assert_says(drafted.await.err(), expected);
    }
}

#[tokio::test]
async fn under_kubeadm_the_workers_version_changes_only_with_their_template() {
    let first = draft(site(Distribution::Kubeadm), None).await.unwrap();
    let (source, template) = (
        manifests::source(&first, &vm()),
        manifests::machine_template(&first, &vm()),
    );
    let upgraded = || Site {
        version: "v1.35.0".into(),
        earlier: Earlier::of(
            &manifests::proxmox_cluster(&first),
            &source,
            std::slice::from_ref(&template),
        ),
        ..site(Distribution::Kubeadm)
    };
    let again = draft(upgraded(), None).await.unwrap();
    assert_eq!(manifests::all(&again, &vm()), manifests::all(&first, &vm()));
    assert_says(commands::version_left_behind(&again, &vm()), r#"stays at "v1.34.3""#);

    let by_secret = draft(upgraded(), Some("#cloud-config\nruncmd: [join]")).await.unwrap();
    assert_says(commands::version_left_behind(&by_secret, &vm()), "");

    let mut newer = vm();
    newer.template.vmid += 1;
    assert_says(commands::version_left_behind(&again, &newer), "");
    assert_eq!(
        manifests::source(&again, &newer)["spec"]["template"]["spec"]["version"],
        "v1.35.0"
    );
}

#[test]
fn an_endpoint_is_a_plain_host_and_port() {
    for (text, expected) in [
        ("https://k8s.example.com:6443", Some("k8s.example.com:6443")),
        ("192.0.2.9:443", Some("192.0.2.9:443")),
        ("https://rancher.example.com/k8s/clusters/c-1", None),
        ("$(reboot):6443", None),
    ] {
        assert_eq!(
            text.parse::<ApiEndpoint>()
                .ok()
                .map(|endpoint| endpoint.to_string())
                .as_deref(),
            expected
        );
    }
}

#[test]
fn a_cluster_that_cluster_api_manages_is_refused() {
    let with_control_plane = |kind: &str| json!({"spec": {"controlPlaneRef": {"kind": kind}}});
    let of = |cluster: &str| {
        let annotations =
            json!({"cluster.x-k8s.io/cluster-name": cluster, "cluster.x-k8s.io/cluster-namespace": "workers"});
        json!({"metadata": {"name": "w", "annotations": annotations}})
    };
    for (cluster, node, expected) in [
        (Value::Null, json!({}), ""),
        (with_control_plane("AttachedControlPlane"), of("home"), ""),
        (
            with_control_plane("KubeadmControlPlane"),
            json!({}),
            "already manages the Cluster workers/home",
        ),
        (Value::Null, of("home"), "by Node w"),
        (
            with_control_plane("AttachedControlPlane"),
            of("prod"),
            "as workers/prod",
        ),
    ] {
        let refusal = prerequisites::expect_unmanaged(&request().cluster, &cluster, &[node]).err();
        assert_says(refusal.map(|error| error.to_string()), expected);
    }
}

#[test]
fn a_controller_must_be_there_be_recent_and_have_no_token_of_its_own() {
    let installed = [json!({"metadata": {"labels": {"cluster.x-k8s.io/provider": "cluster-api"}}})];
    assert_says(CORE.account(&installed, true).err(), "");
    assert_says(CORE.account(&installed, false).err(), "older than 1.11");
    assert_says(KUBEADM_PROVIDER.account(&installed, true).err(), "clusterctl init");

    for (token, expected) in [("", ""), ("a@pve!b", "in place of the confined one")] {
        let secret = stored(json!({"stringData": {"url": "https://pve", "token": token, "secret": SECRET}}));
        let refusal = prerequisites::expect_no_credentials(&request().cluster, &secret).err();
        assert_says(refusal.map(|error| error.to_string()), expected);
    }
}

#[tokio::test]
async fn user_data_that_suits_one_machine_or_none_is_refused_and_never_quoted() {
    use Distribution::{K3s, Other, Talos};
    let with = |machine: &str| format!("machine: {{type: worker, token: hunter2, {machine}}}");
    let and = |document: &str| format!("{WORKER}\n---\n{document}");
    let k3s = "write_files: [{path: /c, content: 'provider-id=proxmox://{{ ds.meta_data.instance_id }} hunter2'}]";
    for (distribution, user_data, expected) in [
        (Talos, Some(WORKER.to_owned()), ""),
        (Talos, Some(and("{kind: HostnameConfig, auto: stable}")), ""),
        (
            Talos,
            Some(with("network: {interfaces: [{interface: eth0, mtu: 9000}]}")),
            "",
        ),
        (Talos, None, "--join-file worker.yaml"),
        (
            Talos,
            Some("machine: {type: controlplane, token: hunter2}".into()),
            "of type worker",
        ),
        (Talos, Some("hunter2: [".into()), "not valid YAML"),
        (
            Talos,
            Some(with("network: {hostname: hunter2}")),
            "machine.network.hostname",
        ),
        (
            Talos,
            Some(with("network: {interfaces: [{vlans: [{addresses: [a]}]}]}")),
            "an address under",
        ),
        (Talos, Some(with("kubelet: {extraArgs: {node-ip: a}}")), "node-ip"),
        (
            Talos,
            Some(and("{kind: HostnameConfig, hostname: hunter2}")),
            "HostnameConfig",
        ),
        (
            Talos,
            Some(and("{kind: LinkConfig, addresses: [{address: a}]}")),
            "LinkConfig",
        ),
        (
            Talos,
            Some(format!(
                "{WORKER}\ncluster: {{externalCloudProvider: {{enabled: true}}}}"
            )),
            "proxmox://home/100",
        ),
        (K3s, Some(format!("## template: jinja\n#cloud-config\n{k3s}")), ""),
        (K3s, Some(format!("#cloud-config\n{k3s}")), "## template: jinja"),
        (K3s, Some("#cloud-config\nruncmd: [hunter2]".into()), "no providerID"),
        (Other, Some("#cloud-config\nhostname: hunter2".into()), "a host name"),
        (Other, Some("#!/bin/sh\njoin hunter2".into()), ""),
        (Other, None, "--join-file"),
    ] {
        let site = Site {
            foreign_provider_id: Some("proxmox://home/100".into()),
            ..site(distribution)
        };
        assert_says(draft(site, user_data.as_deref()).await.err(), expected);
    }
    let site = Site {
        user_data: Some("another".into()),
        ..site(Talos)
    };
    assert_says(
        draft(site, Some(WORKER)).await.err(),
        "name a new one with --join-secret",
    );
}

#[tokio::test]
async fn what_the_kubelet_will_be_told_becomes_annotations() {
    let talos = "machine: {type: worker, token: hunter2, nodeLabels: {tier: batch}, sysctls: {vm.nr_hugepages: 64},\n  \
                 kubelet: {extraConfig: {maxPods: 50, registerWithTaints: [{key: batch, effect: NoSchedule}]}}}";
    let k3s = "#cloud-config\nwrite_files:\n- path: /etc/rancher/k3s/config.yaml\n  content: |\n    token: hunter2\n    \
               node-label: [tier=web]\n    kubelet-arg: [provider-id=proxmox://x, system-reserved=memory=1Gi]";
    for (distribution, kubelet_config, user_data, expected) in [
        (Distribution::Kubeadm, Some("cgroupDriver: systemd"), None, ""),
        (
            Distribution::Kubeadm,
            Some("kubeReserved: {cpu: 100m}"),
            None,
            "reserved=cpu=100m,memory=100Mi,ephemeral-storage=2048Mi",
        ),
        (
            Distribution::Rke2,
            None,
            None,
            "reserved=cpu=0m,memory=0Mi,ephemeral-storage=1024Mi",
        ),
        (
            Distribution::K3s,
            None,
            Some(k3s),
            "labels=tier=web reserved=cpu=0m,memory=1024Mi,ephemeral-storage=1024Mi",
        ),
        (
            Distribution::Talos,
            None,
            Some(talos),
            "hugepages-2Mi=134217728 labels=tier=batch maxPods=50 taints=batch:NoSchedule \
             reserved=cpu=50m,memory=484Mi,ephemeral-storage=2304Mi",
        ),
    ] {
        let site = Site {
            kubelet_config: kubelet_config.map(String::from),
            ..site(distribution)
        };
        let draft = draft(site, user_data).await.unwrap();
        assert!(!json!(manifests::all(&draft, &vm())).to_string().contains(SECRET));
        let source = manifests::source(&draft, &vm());
        let annotations = source["metadata"]["annotations"].as_object().unwrap().iter();
        let described = annotations.filter(|(key, _)| key.starts_with("capacity.") || key.ends_with("/reserved"));
        let short =
            |(key, value): (&String, &Value)| format!("{}={}", key.rsplit('/').next().unwrap(), lookup::text(value));
        assert_eq!(Vec::from_iter(described.map(short)).join(" "), expected);
    }
}

#[tokio::test]
async fn the_user_data_that_we_write_has_the_provider_id_and_the_startup_taint() {
    for (distribution, server) in [
        (Distribution::K3s, "https://192.0.2.20:6443"),
        (Distribution::Rke2, "https://192.0.2.20:9345"),
    ] {
        let Way::Secret {
            source: Source::Written(text),
            ..
        } = draft(site(distribution), None).await.unwrap().joining.way
        else {
            panic!("{distribution} joins from user-data of ours");
        };
        let user_data: Value = serde_saphyr::from_str(&text).unwrap();
        let config: Value = serde_saphyr::from_str(lookup::text(&user_data["write_files"][0]["content"])).unwrap();
        assert_eq!(config["server"], server);
        assert_eq!(
            config["kubelet-arg"],
            json!(["provider-id=proxmox://{{ ds.meta_data.instance_id }}"])
        );
        assert_eq!(
            config["node-taint"],
            json!(["node.cluster.x-k8s.io/uninitialized:NoSchedule"])
        );
    }
}

/// A Secret as the API server returns it.
fn stored(mut secret: Value) -> Value {
    let entries = secret["stringData"].as_object().unwrap().iter();
    secret["data"] = entries
        .map(|(key, value)| (key.clone(), BASE64_STANDARD.encode(lookup::text(value))))
        .collect();
    secret
}
