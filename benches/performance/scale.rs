//! Reads, freshness and memory as the cluster grows.

use std::time::{Duration, Instant};

use futures::future::join_all;
use pve_autoscaler::lab::{
    Options,
    caller::{self, Caller},
    kube::{Object, Write},
    proto as pb,
    provider::Provider,
};
use serde_json::json;
use tokio::{runtime, task, time};
use tokio_util::sync::CancellationToken;

use crate::{
    Binary,
    fleet::{self, Fleet},
    footprint,
};

/// Each of these changes something that the provider keeps, so each forces a new snapshot.
const CHURN_INTERVAL: Duration = Duration::from_millis(20);
const READS: usize = 20_000;
const CHANGES: usize = 400;
const INCREASES: usize = 100;

fn p99(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() * 99 / 100]
}

async fn timed<T>(times: &mut Vec<Duration>, call: impl Future<Output = T>) -> T {
    let started = Instant::now();
    let result = call.await;
    times.push(started.elapsed());
    result
}

pub async fn run() {
    // The largest rests for long enough to read everything once more.
    for (groups, nodes, idle_scans) in [(12, 300, 3), (20, 500, 3), (200, 5000, 16)] {
        let fleet = fleet::build(
            Options {
                real: false,
                ..Options::default()
            },
            groups,
            nodes,
        )
        .await;
        let mut providers = Vec::new();
        for binary in Binary::all() {
            providers.push(crate::serve_with(&binary, &fleet.lab, "admin-kubeconfig", &[]).await);
        }
        let idle = join_all(
            providers
                .iter()
                .map(|provider| footprint::idle_cpu(provider, idle_scans)),
        )
        .await;
        let provider = providers.remove(0);
        drop(providers);
        let builds = async || {
            let sum = provider.metric("snapshot_build_seconds_sum", &[]).await.unwrap();
            (sum, provider.metric("snapshot_build_seconds_count", &[]).await.unwrap())
        };
        let before = builds().await;
        let measure = async { (reads(&fleet, &provider).await, freshness(&fleet, &provider).await) };
        let ([empty, node, group], visible) = tokio::select! {
            results = measure => results,
            () = churn(&fleet) => unreachable!(),
        };
        let after = builds().await;
        let beside_writes = reads_beside_writes(&fleet, &provider).await;
        let ratio = |read: Duration| read.as_secs_f64() / empty.as_secs_f64();
        println!("{} hosts, {groups} groups, {nodes} nodes:", groups / 2);
        println!(
            "  p99 of reads: empty {empty:.2?}, per node {node:.2?} ({:.2}x), per group {group:.2?} ({:.2}x)",
            ratio(node),
            ratio(group)
        );
        println!("  p99 of a per-node read during increases: {beside_writes:.2?}");
        println!("  p99 until a change shows: {visible:.1?}");
        println!(
            "  snapshot: {:.2} ms; peak memory {:.1} MiB",
            (after.0 - before.0) / (after.1 - before.1) * 1000.0,
            footprint::memory(&provider, "VmHWM")
        );
        for (binary, cpu) in Binary::all().iter().zip(idle) {
            println!("  idle, with {}: {cpu:.2}% of a core", binary.name);
        }
    }
}

async fn churn(fleet: &Fleet) {
    let mut ticks = time::interval(CHURN_INTERVAL);
    for (round, node) in fleet.nodes.iter().cycle().enumerate() {
        ticks.tick().await;
        let status = if (round / fleet.nodes.len()).is_multiple_of(2) {
            "False"
        } else {
            "True"
        };
        let conditions = json!([{"type": "NodeHealthy", "status": status}]);
        fleet
            .lab
            .kube
            .write(Write::status(
                "machines",
                node.name(),
                json!({"conditions": conditions}),
            ))
            .await;
    }
}

/// Interleaved on one connection. The per-group read is the largest, NodeGroupNodes.
async fn reads(fleet: &Fleet, provider: &Provider) -> [Duration; 3] {
    let [mut empty, mut per_node, mut per_group] = [(); 3].map(|()| Vec::new());
    for (node, group) in fleet.nodes.iter().cycle().zip(fleet.groups.iter().cycle()).take(READS) {
        timed(&mut empty, provider.rpc().cleanup(pb::CleanupRequest {}))
            .await
            .unwrap();
        assert!(
            !timed(&mut per_node, provider.group_for(caller::real(node)))
                .await
                .is_empty()
        );
        assert_eq!(
            timed(&mut per_group, provider.instances(group)).await.len(),
            fleet.nodes.len() / fleet.groups.len()
        );
    }
    [empty, per_node, per_group].map(p99)
}

/// One read a millisecond, while groups grow one after another.
///
/// The reader has a thread and a connection of its own. Otherwise it would also wait while the lab answers the writes.
async fn reads_beside_writes(fleet: &Fleet, provider: &Provider) -> Duration {
    let is_done = CancellationToken::new();
    let (address, nodes) = (
        provider.grpc.clone(),
        Vec::from_iter(fleet.nodes.iter().map(caller::real)),
    );
    let writes_are_done = is_done.clone();
    let read = async move {
        let caller = Caller::new(&address, None);
        let mut times = Vec::new();
        for node in nodes.iter().cycle().take_while(|_| !writes_are_done.is_cancelled()) {
            timed(&mut times, caller.group_for(node.clone())).await;
            time::sleep(Duration::from_millis(1)).await;
        }
        times
    };
    let reader = task::spawn_blocking(|| {
        runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(read)
    });
    for group in fleet.groups.iter().cycle().take(INCREASES) {
        provider.increase(group, 1).await.unwrap();
    }
    is_done.cancel();
    p99(reader.await.unwrap())
}

/// From before the write is sent until a read has it.
async fn freshness(fleet: &Fleet, provider: &Provider) -> Duration {
    let mut times = Vec::new();
    for group in fleet.groups.iter().cycle().take(CHANGES) {
        let replicas = provider.target(group).await ^ 1;
        time::sleep(Duration::from_millis(fastrand::u64(0..30))).await;
        timed(&mut times, async {
            fleet
                .lab
                .kube
                .patch("machinedeployments", group, json!({"spec": {"replicas": replicas}}))
                .await;
            while provider.target(group).await != replicas {
                time::sleep(Duration::from_millis(1)).await;
            }
        })
        .await;
    }
    p99(times)
}
