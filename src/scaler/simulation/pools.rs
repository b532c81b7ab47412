//! Histories of one pool: upgrades and reverts, among hosts that come and go and an autoscaler that scales.

mod judge;

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};
use tokio::time;

pub use self::judge::PoolJudge;
use super::{History, Seen, Truth, explore, hazards::Hazard};
use crate::lab::{
    GIB, Options,
    kube::{Flavour, Object, Write},
    manifests::{MARK, RECORD},
    pool::{BOOTSTRAP, MAX_SKEW, REBALANCE, REPLACING, SOURCE, host_of},
    pve::Guest,
};

const STEPS: std::ops::RangeInclusive<usize> = 6..=18;
/// The first is the one that the pool starts with.
const VERSIONS: [&str; 3] = ["v1.34.0", "v1.34.1", BROKEN];
const BROKEN: &str = "v1.34.2";
/// `maxSurge` and `maxUnavailable`.
pub const STRATEGIES: [(u32, u32); 5] = [(1, 0), (2, 0), (1, 1), (0, 1), (0, 2)];
const THIRD_HOST: &str = "pv1-3";

impl Truth {
    /// A pool with two Machines on the first host and one on the second, as the provider itself makes it.
    pub fn with_a_pool(mut options: Options) -> Self {
        options.pve.qdevice = true;
        let mut truth = Self::new(&options);
        truth.write(&Write::pool_hosts(Some("*")));
        (truth.pool_judge, truth.faulty) = (Some(PoolJudge::default()), false);

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        let mut truth = runtime.block_on(async {
            let mut history = History::begin(truth, 0).await;
            history.settle_pool().await;
            let groups = history.truth.lock().unwrap().host_groups();
            for (group, replicas) in groups.iter().zip([2, 1]) {
                let patch = Write::patch("machinedeployments", group, json!({"spec": {"replicas": replicas}}));
                history.truth.lock().unwrap().write(&patch);
            }
            history.settle_pool().await;
            let mut truth = history.truth.lock().unwrap().clone();
            truth.start = truth.now() + Duration::from_secs(600);
            truth
        });
        truth.faulty = true;
        truth.store.history.clear();
        truth
    }

    pub fn of_host_groups(&self, plural: &str) -> impl Iterator<Item = &Value> {
        self.store
            .all(plural)
            .map(|object| &**object)
            .filter(|object| host_of(object).is_some())
    }

    pub fn host_groups(&self) -> Vec<String> {
        self.of_host_groups("machinedeployments")
            .map(|group| group.name().to_owned())
            .collect()
    }

    /// Ends the faults, and has the operator give up a version that does not work.
    fn heal_pool(&mut self) {
        self.heal();
        self.give_up_on_departed_hosts();
        self.write(&Write::pool_hosts(Some("*")));
        if self.store.get("machinedeployments", SOURCE).unwrap()["spec"]["template"]["spec"]["version"] == BROKEN {
            self.write(&Write::pool_version(VERSIONS[0]));
        }
    }

    fn why_the_pool_is_unsettled(&self) -> Option<String> {
        let source = self.store.get("machinedeployments", SOURCE).unwrap();
        let groups = || self.of_host_groups("machinedeployments");
        if let Some(hazard) = self.lingering_hazard() {
            return Some(hazard);
        }
        if !groups().filter_map(host_of).eq(self.pve.hosts.keys()) {
            return Some(format!("the groups are {:?}", self.host_groups()));
        }
        let names = |plural| BTreeSet::from_iter(self.of_host_groups(plural).map(Object::name));
        if ["proxmoxmachinetemplates", BOOTSTRAP]
            .into_iter()
            .any(|plural| names(plural) != names("machinedeployments"))
        {
            return Some("a template is missing or left over".to_owned());
        }
        let lags = |group: &&Value| {
            ["rollout", "strategy"]
                .iter()
                .any(|field| group["spec"][field] != source["spec"][field])
        };
        if let Some(group) = groups().find(lags) {
            return Some(format!("{} lacks an edit of the source", group.name()));
        }
        let workers_on = |host: &String| {
            let is_a_worker =
                |guest: &Guest| guest.name.starts_with(SOURCE) && self.store.get("machines", &guest.name).is_some();
            self.pve.on(host).filter(|(_, guest)| is_a_worker(guest)).count()
        };
        let sizes = BTreeSet::from_iter(self.pve.hosts.keys().map(workers_on));
        let annotations = &source["metadata"]["annotations"];
        let is_uneven = annotations[MAX_SKEW].is_string() && sizes.last()? - sizes.first()? > 1;
        if is_uneven || annotations[REBALANCE].is_string() {
            return Some(format!(
                "the hosts have {sizes:?} workers, and the source {annotations}"
            ));
        }
        let version = &source["spec"]["template"]["spec"]["version"];
        groups().find_map(|group| self.why_it_is_unsettled(group, version))
    }

    pub fn why_it_is_unsettled(&self, group: &Value, version: &Value) -> Option<String> {
        let annotations = &group["metadata"]["annotations"];
        let machines = Vec::from_iter(self.machines(group.name()));
        let is_sound = |machine: &&Value| self.is_ready(machine) && machine["metadata"]["annotations"][MARK].is_null();
        let is_settled = group["spec"]["template"]["spec"]["version"] == *version
            && annotations[RECORD].is_null()
            && annotations[REPLACING].is_null()
            && group["spec"]["replicas"] == machines.len()
            && machines.iter().all(is_sound);
        (!is_settled).then(|| format!("{} has {} Machines and {annotations}", group.name(), machines.len()))
    }
}

impl History {
    async fn of_a_pool(mut truth: Truth, seed: u64) -> Seen {
        let (surge, unavailable) = STRATEGIES[seed as usize % STRATEGIES.len()];
        truth.controllers.broken_version = Some(BROKEN.into());
        truth.pool_judge.as_mut().unwrap().max_unavailable = unavailable as usize;
        let mut history = Self::begin(truth, seed).await;
        {
            let mut truth = history.truth.lock().unwrap();
            let strategy = json!({"spec": truth.store.flavour.strategy(surge, unavailable)});
            truth.write(&Write::patch("machinedeployments", SOURCE, strategy));
            truth.write(&Write::pool_version(VERSIONS[history.rng.usize(1..3)]));
            if seed.is_multiple_of(3) {
                truth.write(&Write::pool_max_skew(1));
            }
        }
        for _ in 0..history.rng.usize(STEPS) {
            history.act_on_the_pool().await;
            let pause = Duration::from_millis(history.rng.u64(0..1500));
            history.pass(pause).await;
            history.replicas[0].refresh();
        }
        history.settle_pool().await;
        std::mem::take(&mut history.truth.lock().unwrap().judge.seen)
    }

    async fn act_on_the_pool(&mut self) {
        let groups = self.truth.lock().unwrap().host_groups();
        let group = self.rng.choice(groups).unwrap_or_else(|| SOURCE.to_owned());
        match self.rng.u8(0..120) {
            100.. => {
                use Hazard::*;
                self.endanger(&[Volume, Migration, Indestructible, ReusedVmid, Reboot, NoControlPlane])
                    .await;
            }
            0..40 => {
                self.wait().await;
                self.replicas[0].catch_up(None);
            }
            40..50 => {}
            50..55 => self.increase(&group),
            55..60 => self.delete_node(&group),
            60..65 => self.restart(),
            65..72 => self.fail_over(),
            72..77 => self.begin_trouble(),
            _ => self.disturb_the_pool(&group),
        }
    }

    fn disturb_the_pool(&mut self, group: &str) {
        let mut truth = self.truth.lock().unwrap();
        let choice = self.rng.u8(0..16);
        truth.trace(format_args!("DISTURB {choice} {group}"));
        match choice {
            0..6 => {
                truth.judge.saw("further edit");
                truth.write(&Write::pool_version(VERSIONS[self.rng.usize(0..3)]));
            }
            6..8 => truth.write(&Write::pool_hosts(self.rng.choice(["*", "pv1-1", "pv1-2,pv1-3"]))),
            8..10 if !truth.pve.hosts.contains_key(THIRD_HOST) => truth.pve.join(3),
            // An operator empties a host before taking it out of the cluster.
            8..10 => {
                let is_in_use = |group: &Value| host_of(group) == Some(THIRD_HOST) && group["spec"]["replicas"] != 0;
                let is_empty =
                    truth.pve.on(THIRD_HOST).count() == 1 && !truth.of_host_groups("machinedeployments").any(is_in_use);
                if is_empty && truth.in_the_air == 0 {
                    truth.pve.guests.retain(|_, guest| guest.host != THIRD_HOST);
                    truth.pve.hosts.remove(THIRD_HOST);
                }
            }
            10 => truth.pve.host("pv1-2").online ^= true,
            11..14 => {
                let (vmid, host) = if self.rng.bool() {
                    (900, "pv1-1")
                } else {
                    (901, "pv1-2")
                };
                if truth.pve.guests.remove(&vmid).is_none() {
                    truth.pve.guests.insert(vmid, Guest::stopped("big", host, 64 * GIB));
                }
            }
            14 => truth.controllers.creation_stopped ^= true,
            // A health check replaces a Machine.
            _ => {
                let names = Vec::from_iter(truth.machines(group).map(|machine| machine.name().to_owned()));
                if let Some(name) = self.rng.choice(names) {
                    truth.judge.not_ours.insert(name.clone());
                    truth.write(&Write::delete("machines", &name));
                }
            }
        }
    }

    pub async fn scan_and_wait(&mut self, seconds: u64) {
        self.truth.lock().unwrap().reconcile_fully();
        self.replicas[0].catch_up(None);
        time::sleep(Duration::from_millis(100)).await;
        self.replicas[0].refresh();
        time::sleep(Duration::from_secs(5)).await;
        self.truth.lock().unwrap().reconcile_fully();
        time::sleep(Duration::from_secs(seconds)).await;
        self.truth.lock().unwrap().check_pool();
    }

    /// With the faults over, the pool must come to rest, and then write nothing.
    async fn settle_pool(&mut self) {
        self.wait().await;
        for round in 0..120 {
            self.truth.lock().unwrap().heal_pool();
            // By then it is waiting out the pause after a failure.
            self.scan_and_wait(if round < 20 { 26 } else { 120 }).await;
            if self.truth.lock().unwrap().why_the_pool_is_unsettled().is_none() {
                let writes = self.truth.lock().unwrap().writes;
                // The provider may only now see the last Node join. It notes that once.
                self.scan_and_wait(0).await;
                let notes = self.truth.lock().unwrap().last_node_notes;
                self.scan_and_wait(0).await;
                let truth = self.truth.lock().unwrap();
                return assert_eq!(
                    (truth.writes, truth.last_node_notes),
                    (writes, notes),
                    "a pool at rest was written to"
                );
            }
        }
        let why = self.truth.lock().unwrap().why_the_pool_is_unsettled();
        panic!("it never settled: {why:?}; {:?}", self.replicas[0].problems());
    }
}

#[test]
fn pool_histories_lose_no_machine_and_come_to_rest() {
    let starts = [Flavour::Current, Flavour::Legacy].map(|flavour| Truth::with_a_pool(Options::with_a_source(flavour)));
    let history = |seed| History::of_a_pool(starts[seed as usize % starts.len()].clone(), seed);
    explore(
        40,
        history,
        &[
            "Machine replaced",
            "Machine removed first",
            "newcomer undone",
            "group deleted",
            "further edit",
            "move for the skew",
            "volume",
            "migration",
            "indestructible VM",
            "reused VMID",
            "reboot",
            "lost control plane",
            "increase",
            "named Machine removed",
            "conflict",
            "lost reply",
            "restart",
        ],
    );
}
