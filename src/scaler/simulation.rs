//! Drives the real polling, publishing, planning and writing code through random histories, on a paused clock.
//!
//! `SIM_HISTORIES` sets how many, and `SIM_SEED` the first seed. A seed always gives the same history.

mod actions;
mod hazards;
mod hosts;
mod judge;
mod losses;
mod pools;
mod predictions;
mod replica;
mod trouble;
mod truth;

use std::{
    collections::BTreeMap,
    env,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex},
    time::Duration,
};

use fastrand::Rng;
use tokio::time;

use crate::lab::{controllers::Ccm, kube::Flavour, manifests::CLUSTER};
use replica::Replica;
use truth::Truth;

const STEPS: std::ops::RangeInclusive<usize> = 8..=40;

type Shared = Arc<Mutex<Truth>>;

struct History {
    truth: Shared,
    /// The one that cluster-autoscaler calls, then a standby. Where two clusters share the hosts, their providers.
    replicas: [Replica; 2],
    rng: Rng,
    /// Of the second host.
    down_since: Option<time::Instant>,
}

/// How often each thing happened.
type Seen = BTreeMap<&'static str, u64>;

impl History {
    async fn begin(mut truth: Truth, seed: u64) -> Self {
        truth.begin(seed);
        let clusters = [CLUSTER, truth.neighbour.unwrap_or(CLUSTER)];
        let truth = Arc::new(Mutex::new(truth));
        let mut history = Self {
            replicas: clusters.map(|cluster| Replica::start(&truth, cluster)),
            rng: Rng::with_seed(!seed),
            down_since: None,
            truth,
        };
        history.pass(Duration::ZERO).await;
        history
    }

    async fn run(truth: Truth, seed: u64) -> Seen {
        let mut history = Self::begin(truth, seed).await;
        for _ in 0..history.rng.usize(STEPS) {
            history.act().await;
            let pause = Duration::from_millis(history.rng.u64(0..700));
            history.pass(pause).await;
        }
        history.settle().await;
        std::mem::take(&mut history.truth.lock().unwrap().judge.seen)
    }

    /// Lets time go by. Controllers and watches each take their turn only now and then.
    async fn pass(&mut self, time: Duration) {
        time::sleep(time).await;
        self.truth.lock().unwrap().maybe_reconcile();
        self.replicas[0].catch_up(Some(&mut self.rng));
        let snapshot = self.replicas[0].cache.publish();
        judge::check_instances(&snapshot);
        judge::check_no_limit_opens(&snapshot);
        let is_shown = judge::shows_the_outage(&snapshot);
        assert!(is_shown || !self.replicas[0].knows_of_outage, "host-offline has opened");
        // A reading from before the host went down can be on its way for some seconds.
        let is_long_down = self
            .down_since
            .is_some_and(|since| since.elapsed() > Duration::from_secs(10));
        self.replicas[0].knows_of_outage = is_shown && is_long_down;
        let mut truth = self.truth.lock().unwrap();
        if truth.pool_judge.is_some() {
            truth.check_pool();
        } else {
            truth.check();
        }
    }

    /// With the faults over, no mark or record may be left, and every group must have its replicas.
    async fn settle(&mut self) {
        time::sleep(Duration::from_secs(10)).await;
        for _ in 0..40 {
            self.truth.lock().unwrap().heal();
            self.truth.lock().unwrap().reconcile_fully();
            self.replicas[0].catch_up(None);
            self.replicas[0].refresh();
            time::sleep(Duration::from_secs(31)).await;
            let mut truth = self.truth.lock().unwrap();
            truth.check();
            if truth.unsettled().is_none() {
                return;
            }
        }
        let unsettled = self.truth.lock().unwrap().unsettled();
        panic!("it never settled: {unsettled:?}; {:?}", self.replicas[0].problems());
    }
}

/// Runs one history for each seed. A simulation that never reached the hard cases would pass for nothing.
fn explore<Run: Future<Output = Seen>>(usual_count: u64, history: impl Fn(u64) -> Run, hard_cases: &[&str]) {
    let number = |name, default| env::var(name).map_or(default, |value: String| value.parse::<u64>().unwrap());
    let (first, count) = (number("SIM_SEED", 0), number("SIM_HISTORIES", usual_count));
    let mut seen = Seen::new();
    for seed in first..first + count {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        let outcome = catch_unwind(AssertUnwindSafe(|| runtime.block_on(history(seed))));
        let counts = outcome.unwrap_or_else(|_| {
            panic!("history {seed} failed; repeat it with SIM_SEED={seed} SIM_HISTORIES=1 SIM_TRACE=1")
        });
        counts
            .into_iter()
            .for_each(|(what, count)| *seen.entry(what).or_default() += count);
    }
    println!("{count} histories: {seen:?}");
    for what in hard_cases {
        assert!(
            count < usual_count || seen.contains_key(what),
            "no history had a {what}"
        );
    }
}

#[test]
fn random_histories_lose_no_machine_and_settle() {
    let kinds = [
        (Flavour::Current, Ccm::Kubelet),
        (Flavour::Legacy, Ccm::Kubelet),
        (Flavour::Current, Ccm::RegionAndVmid),
        (Flavour::Legacy, Ccm::Absent),
    ];
    let starts = kinds.map(|(flavour, ccm)| Truth::prepared(flavour, ccm));
    let history = |seed| History::run(starts[[0, 1, 0, 2, 0, 1, 3][(seed % 7) as usize]].clone(), seed);
    explore(
        120,
        history,
        &[
            "decrement",
            "increase",
            "conflict",
            "lost reply",
            "survivor deleted",
            "mark cleared",
            "refusal",
            "restart",
            "slow request",
            "429",
            "401",
            "403",
            "garbled reply",
            "skewed clock",
            "volume",
            "migration",
            "indestructible VM",
            "reused VMID",
            "reboot",
            "refusal for a hazard",
            "Node kept",
            "Machine touched",
        ],
    );
}
