//! Workers that may not go, with a real cluster-autoscaler that wants them gone and the provider under the chart's Role.

use super::reference_cluster;
use crate::{keeping::expect_kept, support::*, upstream::Stack};

#[tokio::test]
#[ignore = "needs the real stack"]
async fn an_idle_node_with_a_volume_is_never_evicted_and_goes_once_the_volume_does() {
    let (lab, _managers) = reference_cluster().await;
    let stack = Stack::under_its_role(&lab, "management", &[]).await;
    let nodes = populate(&lab, &stack.provider, ONE, 3).await;
    let [with_data, busy] = [nodes[0].name(), nodes[1].name()];
    lab.kube.create(local_volume(with_data)).await;
    // The small pod would fit beside the large one, so only the volume keeps its Node.
    lab.add_pod("small", 100, Some(with_data)).await;
    lab.add_pod("large", 1200, Some(busy)).await;

    let autoscaler = stack.autoscaler(&[]).await;
    lab.reach(ONE, 2).await;
    autoscaler.wait_for_loops(15).await;
    expect_kept(&lab, &stack.provider, with_data, "local-volume").await;
    let small = lab.kube.get("pods", "small").await.unwrap();
    assert!(!small.is_deleting() && small["spec"]["nodeName"] == with_data);
    assert!(
        !stack.provider.log().contains(r#""outcome":"refused""#),
        "{}",
        stack.provider.log()
    );

    delete_volume(&lab, with_data).await;
    assert_eq!(lab.reach(ONE, 1).await[0].name(), busy);
    assert!(lab.pve().guests.values().all(|guest| guest.name != with_data));
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn a_migrated_worker_is_removed_with_no_vm_left() {
    let (lab, _managers) = reference_cluster().await;
    let stack = Stack::under_its_role(&lab, "management", &[]).await;
    let nodes = populate(&lab, &stack.provider, ONE, 1).await;
    let name = nodes[0].name();
    // Any change to the Machine would make CAPMOX look by itself, and its last one comes when it is available.
    until("the Machine is at rest", async || {
        let machine = lab.kube.get("machines", name).await.unwrap();
        let conditions = machine["status"]["conditions"].list();
        conditions
            .iter()
            .any(|condition| condition["type"] == "Available" && condition["status"] == "True")
    })
    .await;
    let vmid = vmid_of(&lab, name);
    "pv1-2".clone_into(&mut lab.pve().guest(vmid).host);
    // CAPMOX may find the VM while the call is still waiting, and the removal is then in order.
    if let refusal @ Err(_) = stack.provider.delete(ONE, real(&nodes[0])).await {
        assert_refused(refusal, "has moved to pv1-2");
    }

    let _autoscaler = stack.autoscaler(&[]).await;
    lab.reach(ONE, 0).await;
    assert_eq!(lab.pve().guests.len(), 3, "the templates and the control plane");
}
