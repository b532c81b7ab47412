//! Histories of two clusters on three nearly full hosts: increases that race for the room, drains and rebalancing.
//!
//! Nothing but the two providers takes room, so no VM may ever be refused. And nothing is upgraded, so no worker may
//! go before its replacement is ready, whatever `maxUnavailable` allows.

use std::time::Duration;

use serde_json::{Map, Value, json};
use tokio::time;

use super::{
    History, Seen, Truth, explore,
    hazards::Hazard,
    pools::{PoolJudge, STRATEGIES},
};
use crate::lab::{
    Options,
    kube::{Flavour, Object, Write},
    manifests::CLUSTER,
    neighbours::{cluster_of, name_in},
    pool::{DRAINING, REBALANCE, SOURCE, host_of},
};

const STEPS: std::ops::RangeInclusive<usize> = 6..=18;
const NEIGHBOUR: &str = "team1";
pub const HOSTS: [&str; 3] = ["pv1-1", "pv1-2", "pv1-3"];
const CONFIG_MAP: &str = "pve-autoscaler-hosts";
/// It is opened and cleared at the end, and then holds every worker that there can be.
const REFUGE: &str = "pv1-2";

fn source_of(cluster: &str) -> String {
    if cluster == CLUSTER {
        SOURCE.to_owned()
    } else {
        name_in(cluster, SOURCE)
    }
}

impl Truth {
    /// Each cluster has a worker on the first and the third host, and each host has room for two more.
    fn with_two_clusters(flavour: Flavour) -> Self {
        let mut truth = Self::with_workers(flavour, |group| u32::from(!group.contains(REFUGE)));
        for host in HOSTS {
            truth.pve.leave_room_for(host, 2);
        }
        truth.faulty = true;
        truth
    }

    /// Two clusters, with so many workers in each host group, and no faults.
    pub fn with_workers(flavour: Flavour, workers_of: impl Fn(&str) -> u32) -> Self {
        let mut options = Options::with_pools(flavour, &[NEIGHBOUR]);
        options.pve.join(3);
        let mut truth = Self::new(&options);
        truth.neighbour = Some(NEIGHBOUR);
        truth.pool_judge = Some(PoolJudge::default());
        truth.faulty = false;
        let states = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": CONFIG_MAP}});
        truth.write(&Write::create(states));

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        let mut truth = runtime.block_on(async {
            let mut history = History::begin(truth, 0).await;
            history.settle_hosts().await;
            let groups = history.truth.lock().unwrap().host_groups();
            for group in &groups {
                let patch = Write::patch(
                    "machinedeployments",
                    group,
                    json!({"spec": {"replicas": workers_of(group)}}),
                );
                history.truth.lock().unwrap().write(&patch);
            }
            history.settle_hosts().await;
            let mut truth = history.truth.lock().unwrap().clone();
            truth.start = truth.now() + Duration::from_secs(600);
            truth
        });
        truth.store.history.clear();
        truth
    }

    pub fn declare(&mut self, host: &str, state: Option<&str>) {
        self.write(&Write::patch("configmaps", CONFIG_MAP, json!({"data": {host: state}})));
    }

    fn is_draining(&self, host: &str) -> bool {
        self.store.get("configmaps", CONFIG_MAP).unwrap()["data"][host] == "draining"
    }

    fn check_hosts(&mut self) {
        self.check_pool();
        assert_eq!(self.controllers.refused.first_key_value(), None, "a VM was refused");
    }

    fn why_the_hosts_are_unsettled(&self) -> Option<String> {
        if self.host_groups().len() != 2 * HOSTS.len() {
            return Some(format!("the groups are {:?}", self.host_groups()));
        }
        let has_a_note = |group: &Value| {
            [DRAINING, REBALANCE]
                .iter()
                .any(|key| group["metadata"]["annotations"][key].is_string())
        };
        if let Some(group) = self.store.all("machinedeployments").find(|group| has_a_note(group)) {
            return Some(format!("{} has {}", group.name(), group["metadata"]["annotations"]));
        }
        if let Some(machine) = self
            .of_host_groups("machines")
            .find(|machine| self.is_draining(host_of(machine).unwrap()))
        {
            return Some(format!("{} is on a draining host", machine.name()));
        }
        let mut groups = self.of_host_groups("machinedeployments");
        groups.find_map(|group| self.why_it_is_unsettled(group, &"v1.34.0".into()))
    }
}

impl History {
    async fn of_shared_hosts(truth: Truth, seed: u64) -> Seen {
        let mut history = Self::begin(truth, seed).await;
        let (surge, unavailable) = STRATEGIES[seed as usize % STRATEGIES.len()];
        for cluster in [CLUSTER, NEIGHBOUR] {
            let mut truth = history.truth.lock().unwrap();
            let strategy = json!({"spec": truth.store.flavour.strategy(surge, unavailable)});
            truth.write(&Write::patch("machinedeployments", &source_of(cluster), strategy));
        }
        history.catch_both_up();
        for _ in 0..history.rng.usize(STEPS) {
            history.act_on_the_hosts().await;
            for _ in 0..2 {
                history.replicas.swap(0, 1);
                let pause = Duration::from_millis(history.rng.u64(0..700));
                history.pass(pause).await;
                history.replicas[0].refresh();
            }
            history.truth.lock().unwrap().check_hosts();
        }
        history.settle_hosts().await;
        std::mem::take(&mut history.truth.lock().unwrap().judge.seen)
    }

    pub fn catch_both_up(&mut self) {
        for replica in &mut self.replicas {
            replica.catch_up(None);
            replica.cache.publish();
        }
    }

    /// Of the cluster whose provider comes first.
    fn group_on(&self, host: &str) -> String {
        let groups = self.truth.lock().unwrap().host_groups();
        let is_it = |group: &String| cluster_of(group) == self.replicas[0].cluster && group.contains(host);
        groups.into_iter().find(is_it).unwrap()
    }

    async fn act_on_the_hosts(&mut self) {
        if self.rng.bool() {
            self.replicas.swap(0, 1);
        }
        let host = HOSTS[self.rng.usize(0..HOSTS.len())];
        match self.rng.u8(0..112) {
            // The other hazards change what is on a host, which only the providers may do here.
            100.. => {
                self.endanger(&[Hazard::Volume, Hazard::Indestructible, Hazard::Reboot])
                    .await
            }
            0..30 => {
                self.wait().await;
                self.catch_both_up();
            }
            30..50 => {
                for _ in 0..2 {
                    self.replicas.swap(0, 1);
                    self.increase(&self.group_on(host));
                }
            }
            50..55 => self.delete_node(&self.group_on(host)),
            55..62 => self.restart(),
            62..68 => self.begin_trouble(),
            68..75 => self.ask_for_a_move_to(host),
            75..90 => self.truth.lock().unwrap().declare(host, Some("draining")),
            _ => {
                let state = [None, None, Some("cordoned"), Some("unreadable")][self.rng.usize(0..4)];
                self.truth.lock().unwrap().declare(host, state);
            }
        }
    }

    fn ask_for_a_move_to(&mut self, host: &str) {
        let cluster = self.replicas[0].cluster;
        let mut truth = self.truth.lock().unwrap();
        let machines = truth
            .of_host_groups("machines")
            .filter(|machine| cluster_of(machine.name()) == cluster);
        let chosen = machines.filter(|machine| host_of(machine) != Some(host) && self.rng.bool());
        let moves = Map::from_iter(chosen.map(|machine| (machine["metadata"]["uid"].text().to_owned(), host.into())));
        let request = json!({"since": truth.now(), "moves": moves}).to_string();
        truth.judge.saw("rebalancing");
        let patch = json!({"metadata": {"annotations": {REBALANCE: request}}});
        truth.write(&Write::patch("machinedeployments", &source_of(cluster), patch));
    }

    pub async fn scan_both_and_wait(&mut self, seconds: u64) {
        self.truth.lock().unwrap().reconcile_fully();
        self.catch_both_up();
        time::sleep(Duration::from_millis(100)).await;
        self.replicas.iter().for_each(|replica| replica.refresh());
        time::sleep(Duration::from_secs(5)).await;
        self.truth.lock().unwrap().reconcile_fully();
        time::sleep(Duration::from_secs(seconds)).await;
        self.truth.lock().unwrap().check_hosts();
    }

    /// With the faults over and room to go to, every draining host must empty. Then nothing more may be written.
    async fn settle_hosts(&mut self) {
        self.wait().await;
        {
            let mut truth = self.truth.lock().unwrap();
            truth.faulty = false;
            truth.end_hazards();
            truth.declare(REFUGE, None);
            truth.pve.guests.retain(|_, guest| guest.is_node || guest.template);
        }
        for round in 0..120 {
            self.scan_both_and_wait(if round < 40 { 26 } else { 120 }).await;
            if self.truth.lock().unwrap().why_the_hosts_are_unsettled().is_none() {
                let writes = self.truth.lock().unwrap().writes;
                // A provider may only now see the last Node join. It notes that once.
                self.scan_both_and_wait(0).await;
                let notes = self.truth.lock().unwrap().last_node_notes;
                self.scan_both_and_wait(0).await;
                let truth = self.truth.lock().unwrap();
                return assert_eq!(
                    (truth.writes, truth.last_node_notes),
                    (writes, notes),
                    "there was a write at rest"
                );
            }
        }
        let why = self.truth.lock().unwrap().why_the_hosts_are_unsettled();
        panic!("it never settled: {why:?}");
    }
}

#[test]
fn host_histories_overbook_no_host_and_lose_no_worker() {
    let starts = [Flavour::Current, Flavour::Legacy].map(Truth::with_two_clusters);
    let history = |seed| History::of_shared_hosts(starts[seed as usize % starts.len()].clone(), seed);
    let hard_cases = [
        "Machine replaced",
        "newcomer undone",
        "rebalancing",
        "volume",
        "indestructible VM",
        "increase",
        "claim",
        "claim that lost a race",
        "lost reply",
        "restart",
    ];
    explore(40, history, &hard_cases);
}
