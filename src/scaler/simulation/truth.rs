//! The truth: the lab's store, PVE and stand-in controllers, with no I/O.

use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{hazards::Hazards, judge::Judge, pools::PoolJudge, trouble::Spell};
use crate::lab::{
    GIB, ONE, Options, TWO,
    controllers::{Ccm, Controllers, View, WATCHED},
    kube::{Flavour, Object, Write, store::Store},
    manifests::{DEPLOYMENT_LABEL, GroupSpec, MARK, RECORD, patched},
    pve::{Pve, Store as PveStore},
};

/// A third group, which several limits block from the start of a history to its end.
pub const DOOMED: &str = "doomed";

/// 2026-01-01.
const START: Timestamp = Timestamp::constant(1_767_225_600, 0);
/// Cluster API is taken to act on a change sooner than a VM boots or is destroyed. docs/safety.md says why.
pub const LONGEST_LAG: Duration = Duration::from_millis(1500);
const BOOT_TIME: Duration = Duration::from_secs(20);
const DELETION_TIME: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Truth {
    pub store: Store,
    pub pve: Pve,
    pub controllers: Controllers,
    pub judge: Judge,
    pub hazards: Hazards,
    /// It judges the histories of a pool.
    pub pool_judge: Option<PoolJudge>,
    /// The second cluster, if one shares the hosts.
    pub neighbour: Option<&'static str>,
    /// Any host may go, so the provider fails over to another's endpoint.
    pub loses_hosts: bool,
    /// That the provider has tried.
    pub writes: u64,
    /// Those of what a Node has, which `writes` leaves out.
    pub last_node_notes: u64,
    pub rng: Rng,
    pub faulty: bool,
    pub kubernetes_spell: Option<Spell>,
    pub pve_spell: Option<Spell>,
    pub calls_open: usize,
    /// Requests that have been sent and have not landed.
    pub in_the_air: usize,
    /// What the clock shows when a history begins.
    pub start: Timestamp,
    began: Option<Instant>,
    pub reconciled: Timestamp,
    trace: bool,
}

impl Truth {
    /// Groups of three and four joined Machines.
    pub fn prepared(flavour: Flavour, ccm: Ccm) -> Self {
        let mut options = Options {
            flavour,
            ..Options::default()
        };
        options.pve.qdevice = true;
        options.groups[0].deployment = json!({"spec": {"replicas": 3}});
        options.groups[1].deployment = json!({"spec": patched(flavour.strategy(1, 0), &json!({"replicas": 4}))});
        options
            .pve
            .host("pv1-1")
            .stores
            .insert("tiny".into(), PveStore::thin(GIB));
        let pool = json!({"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "none"});
        let network = match flavour {
            Flavour::Current => json!({"networkDevices": [{"name": "net0", "bridge": "vmbr9", "ipPoolRef": [pool]}]}),
            _ => json!({"default": {"bridge": "vmbr9", "ipv4PoolRef": pool}}),
        };
        options.groups.push(GroupSpec {
            machine: json!({"storage": "tiny", "memoryMiB": 65536, "network": network}),
            ..GroupSpec::new(DOOMED, "pv1-1", 101, 6)
        });
        options.controllers.ccm = ccm;
        Self::new(&options)
    }

    pub fn new(options: &Options) -> Self {
        let mut truth = Self {
            store: Store::new(options.flavour),
            pool_judge: None,
            neighbour: None,
            loses_hosts: false,
            writes: 0,
            last_node_notes: 0,
            pve: options.pve.clone(),
            controllers: options.controllers.clone(),
            judge: Judge::default(),
            hazards: Hazards::default(),
            rng: Rng::with_seed(0),
            faulty: true,
            kubernetes_spell: None,
            pve_spell: None,
            calls_open: 0,
            in_the_air: 0,
            start: START + Duration::from_secs(600),
            began: None,
            reconciled: START,
            trace: false,
        };

        options
            .objects()
            .into_iter()
            .for_each(|object| truth.write(&Write::create(object)));
        truth.reconcile_fully();
        (truth.controllers.boot_time, truth.controllers.deletion_time) = (BOOT_TIME, DELETION_TIME);
        truth.store.history.clear();
        truth
    }

    pub fn begin(&mut self, seed: u64) {
        // The provider's own jitter.
        fastrand::seed(seed);
        self.controllers.keeps_lost_nodes = !seed.is_multiple_of(3);
        (self.rng, self.began, self.trace) = (
            Rng::with_seed(seed),
            Some(Instant::now()),
            std::env::var_os("SIM_TRACE").is_some(),
        );
    }

    pub fn age(&self) -> Duration {
        self.began.map_or(Duration::ZERO, |began| began.elapsed())
    }

    pub fn now(&self) -> Timestamp {
        self.began.map_or(START, |began| self.start + began.elapsed())
    }

    pub fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.trace {
            println!("{:.3} {:.500}", self.now(), what.to_string());
        }
    }

    pub fn write(&mut self, write: &Write) {
        self.trace(format_args!(
            "  lab {} {}{} {}",
            write.method, write.plural, write.tail, write.body
        ));
        self.store
            .handle(write.method, &write.path(self.store.flavour), &write.body, self.now());
    }

    /// One pass of every controller. Says whether there is more to do.
    pub fn reconcile(&mut self) -> bool {
        self.reconciled = self.now();
        let objects = WATCHED
            .into_iter()
            .map(|plural| (plural, self.store.all(plural).cloned().collect()))
            .collect();
        let view = View {
            flavour: self.store.flavour,
            objects,
            now: self.reconciled,
        };
        let cloning = self.pve.tick(view.now);
        let writes = self.controllers.pass(&view, &mut self.pve);
        writes.iter().for_each(|write| self.write(write));
        if self.pool_judge.is_some() {
            self.note_readiness();
        }
        cloning || !writes.is_empty()
    }

    pub fn maybe_reconcile(&mut self) {
        if self.rng.bool() || self.now() > self.reconciled + LONGEST_LAG {
            self.reconcile();
        }
    }

    pub fn reconcile_fully(&mut self) {
        assert!((0..100).any(|_| !self.reconcile()), "the stand-ins never rest");
    }

    pub fn machines(&self, group: &str) -> impl Iterator<Item = &Value> {
        self.store
            .all("machines")
            .map(|machine| &**machine)
            .filter(move |machine| machine["metadata"]["labels"][DEPLOYMENT_LABEL] == group)
    }

    /// Ends the faults, and does what an operator would about the ones that only an operator can end.
    pub fn heal(&mut self) {
        self.faulty = false;
        self.end_hazards();
        self.controllers.creation_stopped = false;
        self.pve.hosts.values_mut().for_each(|host| host.online = true);
        self.pve.guests.retain(|_, guest| guest.name != "big");
        // A failed Machine would hold a rollout up for ever.
        for name in Vec::from_iter(self.controllers.refused.keys().cloned()) {
            if self.store.get("nodes", &name).is_none() && self.store.get("machines", &name).is_some() {
                self.judge.not_ours.insert(name.clone());
                self.write(&Write::delete("machines", &name));
            }
        }
        let is_foreign = |machine: &&std::sync::Arc<Value>| machine["metadata"]["annotations"][MARK] == "yes";
        for name in Vec::from_iter(
            self.store
                .all("machines")
                .filter(is_foreign)
                .map(|machine| machine.name().to_owned()),
        ) {
            self.write(&Write::patch(
                "machines",
                &name,
                json!({"metadata": {"annotations": {MARK: null}}}),
            ));
        }
        for group in [ONE, TWO] {
            self.write(&Write::patch(
                "machinedeployments",
                group,
                json!({"metadata": {"annotations": {"cluster.x-k8s.io/paused": null}}}),
            ));
        }
    }

    pub fn unsettled(&self) -> Option<String> {
        [ONE, TWO].into_iter().find_map(|group| {
            let deployment = self.store.get("machinedeployments", group).unwrap();
            let marked = self
                .machines(group)
                .find(|machine| !machine["metadata"]["annotations"][MARK].is_null());
            let short = (self.machines(group).count() as u64) < deployment["spec"]["replicas"].number()
                && !self.is_rolling_out(group);
            let record = deployment["metadata"]["annotations"][RECORD]
                .as_str()
                .map(|record| format!("{group} has the record {record}"));
            record
                .or(marked.map(|machine| format!("{} has a mark", machine.name())))
                .or(short.then(|| format!("{group} lacks Machines")))
        })
    }

    pub fn is_rolling_out(&self, group: &str) -> bool {
        let deployment = self.store.get("machinedeployments", group).unwrap();
        let mut sets = self.store.all("machinesets").filter(|set| set.is_owned_by(deployment));
        sets.any(|set| {
            set["spec"]["template"]["spec"] != deployment["spec"]["template"]["spec"] && set["spec"]["replicas"] != 0
        })
    }
}
