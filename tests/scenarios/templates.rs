//! The Node that a group would make, and its options.

use prost::Message;
use pve_autoscaler::lab::kube::Kube;

use crate::support::*;

const CAPACITY: &str = "capacity.cluster-autoscaler.kubernetes.io";

/// Enough of protobuf to read a Node without the product's own definitions.
#[derive(Clone, PartialEq, Message)]
struct Any {
    #[prost(bytes = "vec", repeated, tag = "1")]
    first: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "2")]
    second: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "3")]
    third: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "5")]
    fifth: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "11")]
    eleventh: Vec<Vec<u8>>,
}

pub async fn template(provider: &Provider, group: &str) -> Value {
    let reply = provider.template(group).await.unwrap();
    assert_eq!(reply.node_info, reply.node_bytes, "both wire forms");
    let open = |fields: &[Vec<u8>]| Any::decode(&*fields.concat()).unwrap();
    let text = |fields: &[Vec<u8>]| String::from_utf8(fields.concat()).unwrap();
    let entries = |fields: &[Vec<u8>]| Vec::from_iter(fields.chunks(1).map(open));
    let quantities = |fields| {
        Value::from_iter(
            entries(fields)
                .iter()
                .map(|entry| (text(&entry.first), text(&open(&entry.second).first))),
        )
    };
    let node = open(&[reply.node_bytes]);
    let (meta, spec, status) = (open(&node.first), open(&node.second), open(&node.third));
    json!({
        "labels": Value::from_iter(entries(&meta.eleventh).iter().map(|entry| (text(&entry.first), text(&entry.second)))),
        "taints": Value::from_iter(entries(&spec.fifth).iter().map(|taint| format!("{}={}:{}", text(&taint.first), text(&taint.second), text(&taint.third)))),
        "capacity": quantities(&status.first),
        "allocatable": quantities(&status.second),
    })
}

#[tokio::test]
async fn a_group_scales_from_zero_with_its_propagated_labels_and_no_capacity_annotation() {
    let (_lab, provider) = start_with(|options| {
        options.groups[1].machine = json!({"memoryMiB": null, "numCores": null, "disks": null});
        options.pve.guest(9101).cores = 3;
    })
    .await;
    let node = template(&provider, ONE).await;
    assert_eq!(
        node["allocatable"],
        json!({"cpu": "2", "memory": "1847Mi", "ephemeral-storage": "15759Mi", "pods": "110"})
    );
    assert_eq!(node["labels"]["node.cluster.x-k8s.io/pool"], "workers");
    assert_eq!(node["labels"]["kubernetes.io/arch"], "amd64");
    assert!(
        node["labels"]["cluster.x-k8s.io/cluster-name"].is_null()
            && node["labels"]["topology.kubernetes.io/zone"].is_null()
    );
    let inherited = template(&provider, TWO).await;
    assert_eq!(
        [&inherited["capacity"]["cpu"], &inherited["capacity"]["memory"]],
        ["3", "943Mi"],
        "from the PVE template"
    );
}

#[tokio::test]
async fn a_live_node_of_the_same_shape_gives_its_capacity_and_its_topology_labels() {
    let (lab, provider) = start_with(|options| options.controllers.ccm = Ccm::Capmox).await;
    let live = &populate(&lab, &provider, ONE, 1).await[0];
    let node = template(&provider, TWO).await;
    assert_eq!(node["capacity"], live["status"]["capacity"]);
    let label = |key| node["labels"][key].text();
    assert_eq!(
        [
            label("topology.kubernetes.io/zone"),
            label("topology.proxmox.sinextra.dev/region")
        ],
        ["pv1-2", "homelab"]
    );
}

#[tokio::test]
async fn the_region_flag_gives_topology_labels_with_no_node_to_learn_from() {
    let lab = lab_with(|_| {}).await;
    let labels = &template(&serve(&lab, &["--region=home"]).await, ONE).await["labels"];
    assert_eq!(
        [
            &labels["topology.kubernetes.io/region"],
            &labels["topology.kubernetes.io/zone"]
        ],
        ["home", "pv1-1"]
    );
}

#[tokio::test]
async fn the_kubelets_own_labels_taints_and_reserves_come_from_the_bootstrap_template() {
    for flavour in [Flavour::Current, Flavour::Legacy] {
        let bootstrap =
            json!({"dataSecretName": null, "configRef": flavour.reference("kubeadmconfigtemplates", "workers")});
        let lab = lab_with(|options| {
            options.flavour = flavour;
            options.groups[0].deployment = json!({"spec": {"template": {"spec": {"bootstrap": bootstrap}}}});
        })
        .await;
        let args = [
            ("node-labels", "disk=ssd,zone={{ ds.meta_data.zone }}"),
            ("kube-reserved", "cpu=100m,memory=200Mi"),
            ("max-pods", "50"),
        ];
        let args = if flavour == Flavour::Current {
            args.map(|(name, value)| json!({"name": name, "value": value})).into()
        } else {
            Value::from_iter(args)
        };
        let registration = json!({"kubeletExtraArgs": args, "taints": [{"key": "batch", "effect": "NoSchedule"}]});
        let spec = json!({"template": {"spec": {"joinConfiguration": {"nodeRegistration": registration}}}});
        lab.kube
            .create(flavour.object("kubeadmconfigtemplates", "workers", spec))
            .await;

        let node = template(&serve(&lab, &[]).await, ONE).await;
        assert_eq!(
            (&node["labels"]["disk"], &node["labels"]["zone"], &node["taints"]),
            (&json!("ssd"), &Value::Null, &json!(["batch=:NoSchedule"]))
        );
        assert_eq!(
            ["cpu", "memory", "pods"].map(|name| node["allocatable"][name].text()),
            ["1900m", "1647Mi", "50"]
        );
    }
}

/// The first group names the bootstrap template `workers` of this kind.
async fn lab_bootstrapped_by(plural: &str, spec: Value) -> Lab {
    let lab = lab_with(|options| options.groups[0].deployment = bootstrap_patch(plural, "workers")).await;
    add_bootstrap_template(&lab, plural, "workers", spec).await;
    lab
}

/// A patch for a MachineDeployment.
pub fn bootstrap_patch(plural: &str, name: &str) -> Value {
    let bootstrap = json!({"dataSecretName": null, "configRef": Flavour::Current.reference(plural, name)});
    json!({"spec": {"template": {"spec": {"bootstrap": bootstrap}}}})
}

pub async fn add_bootstrap_template(lab: &Lab, plural: &str, name: &str, spec: Value) {
    let object = Flavour::Current.object(plural, name, json!({"template": {"spec": spec}}));
    lab.kube.create(object).await;
}

#[tokio::test]
async fn each_other_kind_of_bootstrap_template_is_watched() {
    let agent = json!({"agentConfig": {"nodeTaints": ["batch:NoSchedule"]}});
    let talos = json!({"strategicPatches": ["machine: {nodeTaints: {batch: NoSchedule}}"]});
    for (plural, spec) in [
        ("talosconfigtemplates", talos),
        ("rke2configtemplates", agent.clone()),
        ("kthreesconfigtemplates", agent),
        (
            "k0sworkerconfigtemplates",
            json!({"args": ["--taints=batch:NoSchedule"]}),
        ),
    ] {
        let (lab, provider) =
            start_with(|options| options.groups[0].deployment = bootstrap_patch(plural, "late")).await;
        add_bootstrap_template(&lab, plural, "late", spec).await;
        until(&format!("the taint of {plural} shows"), async || {
            template(&provider, ONE).await["taints"] == json!(["batch=:NoSchedule"])
        })
        .await;
    }
}

#[tokio::test]
async fn without_the_right_or_the_crd_a_groups_own_nodes_stand_in_and_doctor_compares_them() {
    for code in [403, 404] {
        let lab = lab_bootstrapped_by("rke2configtemplates", json!({})).await;
        for plural in ["talos", "rke2", "kthrees", "k0sworker"].map(|name| format!("/{name}configtemplates")) {
            lab.proxy.rules().always.push((plural, code));
        }
        let provider = serve_configured(&lab, "startupTaints: [warming]").await;
        let problem = expect_problem(&provider, "bootstrap-hidden").await;
        assert!(problem["fix"].text().contains("rke2configtemplates"), "{problem}");
        assert_eq!(
            provider.status().await["problems"].list().len(),
            1,
            "none for the unused kinds"
        );

        let node = populate(&lab, &provider, ONE, 1).await.remove(0);
        let taints = ["batch", "warming"].map(|key| json!({"key": key, "effect": "NoSchedule"}));
        lab.kube
            .patch("nodes", node.name(), json!({"spec": {"taints": taints}}))
            .await;
        until("the Node's lasting taint shows", async || {
            template(&provider, ONE).await["taints"] == json!(["batch=:NoSchedule"])
        })
        .await;

        let said = run(command(&lab, &["doctor", "-o", "json"])).await.out;
        assert!(
            said.contains("only the Nodes have the taint batch:NoSchedule"),
            "{said}"
        );
    }
}

#[tokio::test]
async fn a_broken_bootstrap_template_is_named_and_its_secrets_are_not_shown() {
    let spec = json!({"strategicPatches": ["machine: {token: [hunter2"]});
    let lab = lab_bootstrapped_by("talosconfigtemplates", spec).await;
    let provider = serve(&lab, &[]).await;
    let problem = expect_problem(&provider, "bootstrap-unreadable").await;
    assert!(problem["message"].text().contains("strategicPatches[0]"), "{problem}");
    expect_sizes(&provider, ONE, [0, 0, 6]).await;

    let doctor = run(command(&lab, &["doctor"])).await.out;
    assert!(doctor.contains("bootstrap-unreadable"), "{doctor}");
    for shown in [doctor, provider.status().await.to_string(), provider.log()] {
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

fn with_gpus(options: &mut Options) {
    let given = [
        ("memory", "3Gi"),
        ("gpu-count", "1"),
        ("labels", "kubernetes.io/arch=arm64,gpu=a2"),
        ("taints", "gpu=yes:NoSchedule"),
    ];
    options.groups[0].deployment = json!({"metadata": {"annotations": Value::from_iter(given.map(|(key, value)| (format!("{CAPACITY}/{key}"), value)))}});
}

#[tokio::test]
async fn capacity_annotations_override_key_by_key() {
    let (_lab, provider) = start_with(with_gpus).await;
    let node = template(&provider, ONE).await;
    assert_eq!(
        ["cpu", "memory", "nvidia.com/gpu"].map(|name| node["allocatable"][name].text()),
        ["2", "3Gi", "1"]
    );
    assert_eq!(
        ["kubernetes.io/arch", "kubernetes.io/os", "gpu"].map(|key| node["labels"][key].text()),
        ["arm64", "linux", "a2"]
    );
    assert_eq!(node["taints"], json!(["gpu=yes:NoSchedule"]));
}

#[tokio::test]
async fn a_group_of_unknown_size_has_a_template_that_takes_no_pod() {
    let (_lab, provider) =
        start_with(|options| options.groups[0].machine = json!({"memoryMiB": null, "templateID": 404})).await;
    assert_eq!(template(&provider, ONE).await["allocatable"]["pods"], "0");
}

#[tokio::test]
#[ignore = "needs etcd and kube-apiserver"]
async fn a_real_api_server_takes_the_template_nodes_bytes_and_returns_the_same_fields() {
    let (lab, provider) = start_with(|options| {
        options.real = true;
        with_gpus(options);
    })
    .await;
    let type_meta = Any {
        first: vec![b"v1".into()],
        second: vec![b"Node".into()],
        ..Any::default()
    };
    let envelope = Any {
        first: vec![type_meta.encode_to_vec()],
        second: vec![provider.template(ONE).await.unwrap().node_bytes],
        ..Any::default()
    };
    let request =
        Kube::request(&lab.kube, "POST", "/api/v1/nodes").header("content-type", "application/vnd.kubernetes.protobuf");
    let reply = request
        .header("accept", "application/json")
        .body([b"k8s\0".to_vec(), envelope.encode_to_vec()].concat())
        .send()
        .await
        .unwrap();
    let (node, expected): (Value, _) = (reply.json().await.unwrap(), template(&provider, ONE).await);
    assert_eq!(node["metadata"]["labels"], expected["labels"], "{node}");
    assert_eq!(
        node["spec"]["taints"],
        json!([{"key": "gpu", "value": "yes", "effect": "NoSchedule"}])
    );
    assert_eq!(
        [&node["status"]["capacity"], &node["status"]["allocatable"]],
        [&expected["capacity"], &expected["allocatable"]]
    );
    assert_eq!(
        [
            &node["status"]["conditions"][0]["type"],
            &node["status"]["conditions"][0]["status"]
        ],
        ["Ready", "True"]
    );
}

async fn options(
    provider: &Provider,
    defaults: pb::NodeGroupAutoscalingOptions,
) -> Option<pb::NodeGroupAutoscalingOptions> {
    let request = pb::NodeGroupAutoscalingOptionsRequest {
        id: id(ONE),
        defaults: Some(defaults),
    };
    provider
        .rpc()
        .node_group_get_options(request)
        .await
        .unwrap()
        .into_inner()
        .node_group_autoscaling_options
}

#[tokio::test]
async fn no_options_are_sent_by_default_since_any_would_zero_the_startup_time() {
    let (_lab, provider) = start().await;
    assert_eq!(
        options(&provider, pb::NodeGroupAutoscalingOptions::default()).await,
        None
    );
}

#[tokio::test]
async fn options_start_from_the_callers_defaults_and_carry_each_time_in_both_forms() {
    let annotations = json!({"cluster.x-k8s.io/autoscaling-options-scaledownunneededtime": "2m"});
    let (_lab, provider) =
        start_with(|options| options.groups[0].deployment = json!({"metadata": {"annotations": annotations}})).await;
    let old = |seconds: i64| {
        Some(pb::LegacyDuration {
            nanoseconds: seconds * 1_000_000_000,
        })
    };
    let new = |seconds| Some(prost_types::Duration { seconds, nanos: 0 });
    let base = pb::NodeGroupAutoscalingOptions {
        scale_down_utilization_threshold: 0.5,
        ..Default::default()
    };
    for defaults in [
        pb::NodeGroupAutoscalingOptions {
            max_node_provision_time: old(900),
            ..base
        },
        pb::NodeGroupAutoscalingOptions {
            max_node_provision_duration: new(900),
            ..base
        },
    ] {
        let sent = options(&provider, defaults).await.unwrap();
        assert_eq!(
            (sent.max_node_provision_time, sent.max_node_provision_duration),
            (old(900), new(900))
        );
        assert_eq!(
            (sent.scale_down_unneeded_time, sent.scale_down_unneeded_duration),
            (old(120), new(120))
        );
        assert_eq!(
            (sent.scale_down_unready_time, sent.scale_down_utilization_threshold),
            (old(0), 0.5)
        );
    }
    expect_problem(&provider, "options-reset-startup-time").await;
}

#[tokio::test]
async fn what_the_last_node_had_outlasts_it_and_a_restart_until_the_pve_template_changes() {
    let (lab, provider, nodes) = start_with_workers(1).await;
    let with_a_crash_kernel = json!({"capacity": {"memory": "1653Mi"}, "allocatable": {"memory": "1553Mi"}});
    lab.kube
        .write(Write::status("nodes", nodes[0].name(), with_a_crash_kernel))
        .await;
    until("it is noted", async || {
        provider.refresh().await.unwrap();
        let group = lab.kube.get(DEPLOYMENTS, ONE).await.unwrap();
        group["metadata"]["annotations"]["pve-autoscaler/last-node"]
            .text_or_empty()
            .contains("1553Mi")
    })
    .await;
    drop(provider);
    set_replicas(&lab, ONE, 0).await;
    lab.reach(ONE, 0).await;

    lab.pve().guest(101).set("description", "only a remark");
    let provider = serve(&lab, &[]).await;
    assert_eq!(template(&provider, ONE).await["allocatable"]["memory"], "1553Mi");
    lab.pve().guest(101).set("vmgenid", "built anew");
    until("it is forgotten", async || {
        template(&provider, ONE).await["allocatable"]["memory"] == "1847Mi"
    })
    .await;
}

#[tokio::test]
async fn an_empty_hosts_zone_comes_from_pves_ha_groups_or_from_the_configuration() {
    let lab = lab_with(|options| options.pve.ha_groups = [("east", "pv1-1"), ("west", "pv1-2:2")].into()).await;
    let labels = json!({
        "topology.kubernetes.io/region": "homelab",
        "topology.kubernetes.io/zone": "east",
        "group.topology.proxmox.sinextra.dev/east": "",
    });
    lab.kube
        .patch("nodes", "lab1-control-plane", json!({"metadata": {"labels": labels}}))
        .await;
    let provider = serve_configured(&lab, "hosts: {pv1-2: {labels: {example.com/rack: 7}}}").await;
    let labels = &template(&provider, TWO).await["labels"];
    assert_eq!(
        [&labels["topology.kubernetes.io/zone"], &labels["example.com/rack"]],
        ["west", "7"]
    );
}
