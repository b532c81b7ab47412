//! What a pod that waits is told, and `why`.

use crate::{drains::assert_says, pools::scan_until, support::*};

const EVENTS: &str = "/api/v1/namespaces/default/events";

async fn full_lab() -> Lab {
    let lab = lab_with(|options| options.real = false).await;
    lab.leave_room_for("pv1-1", 0);
    lab.leave_room_for("pv1-2", 0);
    lab
}

/// As cluster-autoscaler does, for a pod that gets no node.
async fn say_of(lab: &Lab, pod: &str, message: &str) {
    let event = json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"generateName": "from-ca-"},
        "involvedObject": {"kind": "Pod", "namespace": "default", "name": pod},
        "reason": "NotTriggerScaleUp", "message": format!("pod didn't trigger scale-up: {message}"),
    });
    assert_eq!(lab.kube.send("POST", EVENTS, &event).await.0, 201);
}

async fn block(lab: &Lab, pod: &str) {
    lab.add_pod(pod, 900, None).await;
    say_of(lab, pod, "2 max node group size reached").await;
}

async fn told(lab: &Lab) -> Vec<Value> {
    let mut events = lab.kube.list("events").await;
    events.retain(|event| event["reason"] == "ScaleUpBlocked");
    events
}

#[tokio::test]
async fn a_pod_at_the_maximum_gets_one_event_however_often_that_is_said() {
    let lab = full_lab().await;
    lab.add_pod("other", 900, None).await;
    say_of(&lab, "other", "1 node(s) had untolerated taint").await;
    say_of(&lab, "gone", "2 max node group size reached").await;
    block(&lab, "first").await;

    // Pods are answered in turn, so each later one shows that those before it have been dealt with.
    for (count, later) in [(2, "second"), (3, "third")] {
        let provider = serve(&lab, &[]).await;
        scan_until(&provider, "the first is told", async || !told(&lab).await.is_empty()).await;
        say_of(&lab, "first", "2 max node group size reached").await;
        block(&lab, later).await;
        scan_until(&provider, "the later one is told", async || {
            json!(told(&lab).await).to_string().contains(later)
        })
        .await;
        assert_eq!(told(&lab).await.len(), count);
    }
    let event = told(&lab).await.remove(0);
    let message = event["message"].text();
    assert!(
        message.contains("lab1-workers-pv1-2 (reservable-memory)") && !message.contains("old-database"),
        "{message}"
    );
    assert_eq!(
        event["involvedObject"]["uid"],
        lab.kube.get("pods", "first").await.unwrap()["metadata"]["uid"]
    );
    assert_eq!(lab.proxy.count("/pods?"), 0, "pods are neither listed nor watched");
}

#[tokio::test]
async fn a_brief_refusal_costs_no_pod_its_event_and_a_lasting_one_costs_only_that_pod() {
    let lab = full_lab().await;
    lab.proxy.once("/api/v1/events", Fault::Answer(403));
    lab.proxy.once("/pods/unlucky", Fault::Answer(403));
    lab.proxy.always("/pods/hidden", 403);
    block(&lab, "hidden").await;
    block(&lab, "unlucky").await;
    let provider = serve(&lab, &[]).await;
    scan_until(&provider, "a pod is told", async || !told(&lab).await.is_empty()).await;
    assert_eq!(told(&lab).await[0]["involvedObject"]["name"], "unlucky");
}

#[tokio::test]
async fn without_the_right_it_says_nothing_and_status_says_when_it_was_last_called() {
    let lab = full_lab().await;
    lab.proxy.always("/api/v1/events", 403);
    let provider = serve(&lab, &[]).await;
    let expect_shown = async |phrase: &str| {
        assert_says(
            &run(command(&lab, &["status", "--server", &provider.http])).await,
            0,
            &[phrase],
        );
        assert!(provider.get("/").await.1.contains(phrase));
    };
    expect_shown("has never called").await;
    assert_eq!(lab.proxy.count("/api/v1/events"), 0, "a standby does not look");

    scan_until(&provider, "it has tried", async || {
        lab.proxy.count("/api/v1/events") > 0
    })
    .await;
    expect_shown("cluster-autoscaler last called").await;
    assert!(!provider.log().contains("forbidden"), "{}", provider.log());
}

#[tokio::test]
async fn why_gives_each_groups_answer() {
    let lab = full_lab().await;
    lab.kube
        .annotate(
            DEPLOYMENTS,
            ONE,
            "capacity.cluster-autoscaler.kubernetes.io/cpu",
            Some("500m"),
        )
        .await;
    lab.add_pod("web", 900, None).await;
    insta::assert_snapshot!("why", run(command(&lab, &["why", "web"])).await.out);

    let json: Value = serde_json::from_str(&run(command(&lab, &["why", "default/web", "-o=json"])).await.out).unwrap();
    assert_eq!(
        [&json["groups"][0]["verdict"], &json["groups"][1]["limit"]],
        ["too-small", "reservable-memory"]
    );
    assert_says(
        &run(command(&lab, &["why", "shop/web"])).await,
        1,
        &["there is no pod shop/web"],
    );
    assert_says(
        &run(command(&lab, &["why", "a/../secrets"])).await,
        2,
        &["NAMESPACE/POD"],
    );
}
