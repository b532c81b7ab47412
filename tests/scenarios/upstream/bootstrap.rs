//! Empty groups whose labels, taints and reservations only their bootstrap templates tell.

use super::Stack;
use crate::{
    release::*,
    support::*,
    templates::{add_bootstrap_template, bootstrap_patch},
};

const TALOS_PATCH: &str = "
machine:
  nodeLabels: {pool: talos}
  kubelet:
    extraConfig:
      registerWithTaints:
        - {key: talos, effect: NoSchedule}
        - {key: node.cilium.io/agent-not-ready, effect: NoExecute}
";

/// A pod that selects a pool, and tolerates one taint.
async fn add_pod(lab: &Lab, name: &str, pool: &str, tolerated: &str, memory: &str) {
    let container = json!({"name": "work", "image": "work.invalid", "resources": {"requests": {"memory": memory}}});
    let spec = json!({
        "containers": [container],
        "nodeSelector": {"pool": pool},
        "tolerations": [{"key": tolerated, "operator": "Exists"}],
    });
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
    lab.kube.create(pod).await;
}

/// Waits until cluster-autoscaler has decided about a pod, and returns the reason of its Event.
async fn verdict(lab: &Lab, pod: &str) -> String {
    eventually(&format!("cluster-autoscaler decides about {pod}"), async || {
        let events = lab.kube.list("events").await;
        let about_pod = events.iter().filter(|event| event["regarding"]["name"] == pod);
        let mut reasons = about_pod.map(|event| event["reason"].text());
        reasons.find(|reason| reason.ends_with("ScaleUp")).map(String::from)
    })
    .await
}

#[tokio::test]
#[ignore = "needs CLUSTER_AUTOSCALER_BIN"]
async fn a_talos_and_an_rke2_group_scale_from_zero_only_for_the_pods_that_they_can_take() {
    let lab = lab_on_its_own_server(|options| {
        options.groups[0].deployment = bootstrap_patch("talosconfigtemplates", "talos");
        options.groups[1].deployment = bootstrap_patch("rke2configtemplates", "rke2");
    })
    .await;
    // The lab's kubelet reads no bootstrap data, so its Nodes would contradict the templates.
    lab.controllers().kubelets_stopped = true;
    let talos = json!({"generateType": "worker", "strategicPatches": [TALOS_PATCH]});
    add_bootstrap_template(&lab, "talosconfigtemplates", "talos", talos).await;
    let rke2 = json!({"agentConfig": {"nodeLabels": ["pool=rke2"], "nodeTaints": ["rke2=yes:NoSchedule"]}});
    add_bootstrap_template(&lab, "rke2configtemplates", "rke2", rke2).await;
    let stack = Stack::start(&lab, "management", &[]).await;
    let _autoscaler = stack.autoscaler(&[]).await;

    // Of 2 GiB, Talos leaves pods 1463Mi and RKE2 1947Mi.
    let misfits = [
        ("intolerant-of-talos", "talos", "rke2", "100Mi"),
        ("intolerant-of-rke2", "rke2", "talos", "100Mi"),
        ("too-large-for-talos", "talos", "talos", "1600Mi"),
    ];
    for (name, pool, tolerated, memory) in misfits {
        add_pod(&lab, name, pool, tolerated, memory).await;
    }
    for (name, ..) in misfits {
        assert_eq!(verdict(&lab, name).await, "NotTriggerScaleUp", "{name}");
    }
    assert_eq!(stack.sizes().await, [0, 0]);

    for (pool, memory, sizes) in [("talos", "1400Mi", [1, 0]), ("rke2", "1900Mi", [1, 1])] {
        add_pod(&lab, pool, pool, pool, memory).await;
        until(&format!("the {pool} group grows"), async || {
            stack.sizes().await == sizes
        })
        .await;
    }
}
