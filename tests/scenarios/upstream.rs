//! A real cluster-autoscaler, from `CLUSTER_AUTOSCALER_BIN`, started with the chart's flags.

mod bootstrap;
mod buffers;
mod dead_host;

use pve_autoscaler::lab::{autoscaler::Autoscaler, process::Process};

use crate::{release::*, support::*};

pub struct Stack<'a> {
    pub lab: &'a Lab,
    pub provider: Provider,
    release: Release<'a>,
    _scheduler: Process,
}

impl<'a> Stack<'a> {
    /// The provider reaches the management cluster through the lab's proxy.
    pub async fn start(lab: &'a Lab, values: &str, flags: &[&str]) -> Self {
        let (scheduler, release) = (lab.start_scheduler(), Release::install(lab, values).await);
        let provider = Provider::start(
            lab,
            release
                .provider()
                .await
                .args(flags)
                .env("KUBECONFIG", lab.path("kubeconfig")),
        )
        .await;
        Self {
            lab,
            provider,
            release,
            _scheduler: scheduler,
        }
    }

    /// The provider has the rights that the chart gives it, and no proxy.
    pub async fn under_its_role(lab: &'a Lab, values: &str, flags: &[&str]) -> Self {
        Self::of(lab, Release::install(lab, values).await, flags).await
    }

    /// The same for a release that is installed already.
    pub async fn of(lab: &'a Lab, release: Release<'a>, flags: &[&str]) -> Self {
        let scheduler = lab.start_scheduler();
        let provider = Provider::start(lab, release.provider().await.args(flags)).await;
        Self {
            lab,
            provider,
            release,
            _scheduler: scheduler,
        }
    }

    pub async fn autoscaler(&self, overrides: &[&str]) -> Autoscaler {
        self.release.autoscaler(&self.provider, overrides).await
    }

    pub async fn sizes(&self) -> [u64; 2] {
        [self.lab.replicas(ONE).await, self.lab.replicas(TWO).await]
    }

    pub async fn expect_placed(&self, pods: usize) {
        until("the pods are placed", async || self.lab.placed_pods().await == pods).await;
    }

    /// How many scans began between the first log line with one phrase and the last with another.
    fn scans_between(&self, from: &str, to: &str) -> usize {
        let log = self.provider.log();
        let (start, end) = (log.find(from).unwrap(), log.rfind(to).unwrap());
        assert!(start <= end, "no {to} follows {from}: {log}");
        // cluster-autoscaler begins each scan with Refresh, so a log that shows scans has one before any write.
        assert!(log[..start].contains(SCAN), "scans are not logged: {log}");
        log[start..end].matches(SCAN).count()
    }

    pub async fn sixteen_pods_give(&self, split: [u64; 2]) {
        self.lab.add_pending_pods(16).await;
        let _autoscaler = self.autoscaler(&[]).await;
        self.expect_placed(16).await;
        assert_eq!(self.sizes().await, split);
        assert_eq!(self.scans_between(INCREASE, INCREASE), 0, "all in one scan");
        assert_eq!(self.provider.metric("problems", &[]).await, None);

        self.lab.kube.purge("pods").await;
        for group in [ONE, TWO] {
            self.lab.reach(group, 0).await;
        }
        assert_eq!((self.sizes().await, self.lab.refused()), ([0, 0], Vec::new()));
        assert!(self.scans_between(INCREASE, DELETE) > 0, "later scans are counted");
    }

    pub async fn recovers_from_a_vm_refused_behind_our_back(&self) {
        self.lab.add_pending_pods(4).await;
        let mut held = self.lab.proxy.hold(&format!("{SCALE}{ONE}"));
        let _autoscaler = self.autoscaler(&[]).await;
        held.arrived().await;
        self.lab.leave_room_for("pv1-1", 0);
        held.release();
        self.expect_placed(4).await;
        assert_eq!(self.sizes().await, [0, 2]);
        // The failure is logged a moment after it shows in reads, or not at all if it is removed sooner.
        let log = self.provider.log();
        let noticed = ["machine-failed", DELETE]
            .into_iter()
            .filter(|phrase| log.contains(phrase))
            .min_by_key(|phrase| log.find(phrase));
        assert!(self.scans_between(noticed.unwrap(), INCREASE) <= 2, "{log}");
    }
}

/// The provider logs this at debug level for each Refresh, which cluster-autoscaler calls once in a scan.
const SCAN: &str = r#""message":"scan""#;
const INCREASE: &str = r#""action":"increase""#;
const DELETE: &str = r#""action":"delete""#;

#[tokio::test]
#[ignore = "needs CLUSTER_AUTOSCALER_BIN"]
async fn sixteen_pods_give_four_and_four_with_and_without_the_ccms_labels_and_then_zero() {
    for ccm in [Ccm::Kubelet, Ccm::Capmox] {
        let lab = lab_on_its_own_server(|options| options.controllers.ccm = ccm).await;
        Stack::start(&lab, "management", &[])
            .await
            .sixteen_pods_give([4, 4])
            .await;
    }
}

#[tokio::test]
#[ignore = "needs CLUSTER_AUTOSCALER_BIN"]
async fn a_live_node_and_a_template_are_balanced_alike() {
    let lab = lab_on_its_own_server(|options| options.controllers.ccm = Ccm::Capmox).await;
    set_replicas(&lab, ONE, 1).await;
    let node = lab.reach(ONE, 1).await.remove(0);
    lab.add_pod("resident", 1800, Some(node.name())).await;
    let stack = Stack::start(&lab, "management", &[]).await;
    lab.add_pending_pods(14).await;
    let _autoscaler = stack.autoscaler(&[]).await;
    stack.expect_placed(15).await;
    assert_eq!(stack.sizes().await, [4, 4]);
}

#[tokio::test]
#[ignore = "needs CLUSTER_AUTOSCALER_BIN"]
async fn with_room_for_one_they_give_one_and_seven_and_no_refused_vm() {
    let lab = lab_on_its_own_server(|_| {}).await;
    lab.leave_room_for("pv1-1", 1);
    Stack::start(&lab, "management", &[])
        .await
        .sixteen_pods_give([1, 7])
        .await;
}

#[tokio::test]
#[ignore = "needs CLUSTER_AUTOSCALER_BIN"]
async fn it_works_over_mutual_tls_and_under_the_self_managed_rbac() {
    for values in ["separate", "self-managed"] {
        let lab = lab_on_its_own_server(|_| {}).await;
        Stack::start(&lab, values, &[]).await.sixteen_pods_give([4, 4]).await;
    }
}

#[tokio::test]
#[ignore = "needs CLUSTER_AUTOSCALER_BIN"]
async fn mismatched_and_empty_provider_ids_lose_no_busy_node_and_idle_ones_scale_down() {
    for ccm in [Ccm::RegionAndVmid, Ccm::Absent] {
        let lab = lab_on_its_own_server(|options| {
            (options.controllers.ccm, options.controllers.no_startup_taint) = (ccm, true)
        })
        .await;
        set_replicas(&lab, ONE, 3).await;
        let nodes = lab.reach(ONE, 3).await;
        for busy in &nodes[..2] {
            lab.add_pod(busy.name(), 1800, Some(busy.name())).await;
        }
        let stack = Stack::start(&lab, "management", &["--set-provider-id=false"]).await;
        let autoscaler = stack.autoscaler(&["--max-node-provision-time=5s"]).await;
        lab.reach(ONE, 2).await;
        // Each scan is at least a second, so this is well past the provision timeout.
        autoscaler.wait_for_loops(20).await;
        assert_eq!(
            (lab.removed(), lab.placed_pods().await),
            (vec![nodes[2].name().to_owned()], 2)
        );
    }
}

#[tokio::test]
#[ignore = "needs CLUSTER_AUTOSCALER_BIN"]
async fn a_vm_refused_behind_our_back_has_its_pods_placed_elsewhere_within_two_scans() {
    let lab = lab_on_its_own_server(|_| {}).await;
    Stack::start(&lab, "management", &[])
        .await
        .recovers_from_a_vm_refused_behind_our_back()
        .await;
}

#[tokio::test]
#[ignore = "needs CLUSTER_AUTOSCALER_BIN"]
async fn a_dry_run_evicts_no_pod_where_a_real_run_does() {
    for dry_run in [true, false] {
        let lab = lab_on_its_own_server(|_| {}).await;
        set_replicas(&lab, ONE, 2).await;
        for node in lab.reach(ONE, 2).await {
            lab.add_pod(node.name(), 100, Some(node.name())).await;
        }
        let stack = Stack::start(&lab, "management", &[&format!("--dry-run={dry_run}")]).await;
        let autoscaler = stack.autoscaler(&[]).await;
        if dry_run {
            autoscaler.wait_for_loops(20).await;
            assert_eq!((lab.placed_pods().await, stack.sizes().await), (2, [2, 0]));
        } else {
            stack.expect_placed(1).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs CLUSTER_AUTOSCALER_BIN"]
async fn the_price_expander_gives_the_node_to_the_roomier_host() {
    for (crowded, expected) in [("pv1-1", [0, 1]), ("pv1-2", [1, 0])] {
        let lab = lab_on_its_own_server(|_| {}).await;
        lab.leave_room_for(crowded, 3);
        let stack = Stack::start(&lab, "management", &[]).await;
        lab.add_pending_pods(2).await;
        let _autoscaler = stack
            .autoscaler(&["--expander=price", "--balance-similar-node-groups=false"])
            .await;
        stack.expect_placed(2).await;
        assert_eq!(stack.sizes().await, expected);
    }
}

#[tokio::test]
#[ignore = "needs CLUSTER_AUTOSCALER_BIN"]
async fn a_group_of_unknown_size_does_not_stop_the_others() {
    let unknown = GroupSpec {
        machine: json!({"memoryMiB": null}),
        ..GroupSpec::new("unknown", "pv1-1", 404, 3)
    };
    let lab = lab_on_its_own_server(|options| options.groups.push(unknown)).await;
    Stack::start(&lab, "management", &[])
        .await
        .sixteen_pods_give([4, 4])
        .await;
}

#[tokio::test]
#[ignore = "needs CLUSTER_AUTOSCALER_BIN"]
async fn a_pod_that_full_hosts_keep_pending_is_told_the_limit() {
    let lab = lab_on_its_own_server(|_| {}).await;
    lab.leave_room_for("pv1-1", 0);
    lab.leave_room_for("pv1-2", 0);
    let stack = Stack::under_its_role(&lab, "self-managed", &[]).await;
    lab.add_pending_pods(1).await;
    let _autoscaler = stack.autoscaler(&["--scan-interval=10s"]).await;

    let (kubeconfig, cache) = (lab.path("admin-kubeconfig"), lab.path("kubectl-cache"));
    let describe = [
        "--kubeconfig",
        &kubeconfig,
        "--cache-dir",
        &cache,
        "describe",
        "pod",
        "pod-0",
    ];
    until("the pod names the limit", async || {
        tool("kubectl", &describe).await.contains("pv1-2 (reservable-memory)")
    })
    .await;
    assert!(stack.provider.log().matches(SCAN).count() <= 2);
}
