//! A real cluster-autoscaler and `kube-scheduler` against the lab, and pods for them to place.

use serde_json::{Value, json};

use super::{
    Lab,
    kube::http_client,
    process::{Process, free_port, program, supplied},
    until,
};

/// Seconds where a production cluster has minutes.
const HASTE: &str = "--scan-interval=1s --scale-down-unneeded-time=2s --scale-down-delay-after-add=0s \
                     --scale-down-delay-after-delete=0s --scale-down-delay-after-failure=0s \
                     --unremovable-node-recheck-timeout=1s --node-delete-delay-after-taint=0s";

pub struct Autoscaler {
    process: Process,
    address: String,
}

impl Autoscaler {
    /// Runs `CLUSTER_AUTOSCALER_BIN`. `overrides` come last, and so win.
    pub fn start(lab: &Lab, flags: &[String], overrides: &[&str]) -> Self {
        let address = format!("127.0.0.1:{}", free_port());
        let listen = format!("--address={address}");
        let args = flags
            .iter()
            .map(String::as_str)
            .chain(HASTE.split(' '))
            .chain([&*listen])
            .chain(overrides.iter().copied());
        Self {
            process: Process::spawn(&supplied("CLUSTER_AUTOSCALER_BIN"), args, &[], lab.dir.path()),
            address,
        }
    }

    /// How many loops it has finished, and the seconds that they took together.
    pub async fn loops(&self) -> (f64, f64) {
        self.runs_of("main").await
    }

    /// How many of them tried to add nodes.
    pub async fn scale_ups(&self) -> f64 {
        self.runs_of("scaleUp").await.0
    }

    async fn runs_of(&self, function: &str) -> (f64, f64) {
        let Ok(reply) = http_client()
            .get(format!("http://{}/metrics", self.address))
            .send()
            .await
        else {
            let is_fatal =
                |line: &str| line.starts_with('F') && line.get(1..5).is_some_and(|day| day.parse::<u16>().is_ok());
            assert!(
                !self.process.output().lines().any(is_fatal),
                "cluster-autoscaler has exited"
            );
            return (0.0, 0.0);
        };
        let text = reply.text().await.unwrap_or_default();
        let value = |part: &str| {
            let series = format!("cluster_autoscaler_function_duration_seconds_{part}{{function=\"{function}\"}} ");
            text.lines()
                .find_map(|line| line.strip_prefix(&series)?.parse().ok())
                .unwrap_or(0.0)
        };
        (value("count"), value("sum"))
    }

    pub async fn wait_for_loops(&self, more: u32) {
        let goal = self.loops().await.0 + f64::from(more);
        until("cluster-autoscaler has looped", async || self.loops().await.0 >= goal).await;
    }
}

impl Lab {
    pub fn start_scheduler(&self) -> Process {
        let args = [
            "--kubeconfig",
            &self.path("admin-kubeconfig"),
            "--secure-port=0",
            "--leader-elect=false",
        ];
        Process::spawn(&program("kube-scheduler"), args, &[], self.dir.path())
    }

    /// A pod that cluster-autoscaler may evict. Two of 900 millicpus fill a worker.
    pub async fn add_pod(&self, name: &str, millicpus: u32, node: Option<&str>) {
        let container = json!({"name": "work", "image": "work.invalid", "resources": {"requests": {"cpu": format!("{millicpus}m"), "memory": "100Mi"}}});
        self.kube
            .create(json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": name, "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}},
                "spec": {"containers": [container], "nodeName": node, "terminationGracePeriodSeconds": 0},
            }))
            .await;
    }

    /// Returns once the scheduler has found them all unschedulable.
    pub async fn add_pending_pods(&self, count: usize) {
        for number in 0..count {
            self.add_pod(&format!("pod-{number}"), 900, None).await;
        }
        self.expect_pending_pods(count).await;
    }

    pub async fn expect_pending_pods(&self, count: usize) {
        let is_stuck = |pod: &&Value| pod["status"]["conditions"][0]["reason"] == "Unschedulable";
        until("the pods are pending", async || {
            self.kube.list("pods").await.iter().filter(is_stuck).count() == count
        })
        .await;
    }

    pub async fn placed_pods(&self) -> usize {
        self.kube
            .list("pods")
            .await
            .iter()
            .filter(|pod| pod["spec"]["nodeName"].is_string())
            .count()
    }
}
