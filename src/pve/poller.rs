//! Decides what to read from PVE and when, keeps the readings, and publishes them.
//!
//! The cluster, each host and each template have a loop of their own, so that one that hangs costs only itself.

mod aside;
mod cluster;
mod devices;
mod host;
mod template;
#[cfg(test)]
mod tests;
mod vms;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::{
    StreamExt,
    future::{join, join_all},
    stream::FuturesUnordered,
};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::{self, OwnedMutexGuard, watch},
    time::{self, Instant},
};

use super::Api;
use crate::{
    model::{
        base::ids::{HostName, TemplateId},
        observed::pve::{ErrorKind, PollTargets, PveError, PveReadings, Reading, VmLocation},
    },
    ports::Clock,
};

pub struct Poller<A: ?Sized = dyn Api> {
    clock: Clock,
    interval: Duration,
    readings: watch::Sender<PveReadings>,
    /// A host answers with three worker processes, which its own users need too. So polling keeps one request open
    /// to each.
    request_locks: Mutex<HashMap<Addressee, Arc<sync::Mutex<()>>>>,
    /// When the last reading for a write ended. It is locked while the next one is under way.
    rereads: Mutex<HashMap<Addressee, Arc<sync::Mutex<Option<Instant>>>>>,
    /// Goes up by one whenever the readings that seldom change are due again.
    slow_round: AtomicU64,
    client: A,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Addressee {
    Cluster,
    Host(HostName),
    /// The readings for a removal are others than those for an increase, so neither can stand for the other.
    Obstacles,
    VmsOf(HostName),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    Host(HostName),
    Template(TemplateId),
    Devices(HostName),
    Vm(VmLocation),
    HaGroups,
}

impl<A: Api + ?Sized> Poller<A> {
    pub fn new(client: A, interval: Duration) -> Self
    where
        A: Sized,
    {
        Self {
            client,
            clock: Arc::new(Timestamp::now),
            interval,
            readings: watch::Sender::default(),
            request_locks: Mutex::default(),
            rereads: Mutex::default(),
            slow_round: AtomicU64::new(0),
        }
    }

    /// The latest readings, with a notification for each change.
    pub fn subscribe(&self) -> watch::Receiver<PveReadings> {
        self.readings.subscribe()
    }

    /// Keeps the cluster and whatever `targets` names read, for ever.
    pub async fn run(&self, targets: watch::Receiver<PollTargets>) {
        self.poll_cluster(cluster::Depth::Everything).await;
        join(self.cluster_loop(&targets), self.target_loops(targets.clone())).await;
    }

    /// Starts a loop for each new target. Each ends by itself once it is a target no more.
    async fn target_loops(&self, mut targets: watch::Receiver<PollTargets>) {
        let mut started = BTreeSet::new();
        let mut running = FuturesUnordered::new();
        loop {
            let wanted = targets.borrow_and_update().clone();
            let hosts = wanted.hosts.into_iter().map(Target::Host);
            let templates = wanted.templates.into_iter().map(Target::Template);
            let devices = wanted.device_hosts.into_iter().map(Target::Devices);
            let vms = wanted.vms.into_iter().map(Target::Vm);
            let ha_groups = wanted.ha_groups.then_some(Target::HaGroups);
            for target in hosts.chain(templates).chain(devices).chain(vms).chain(ha_groups) {
                if started.insert(target.clone()) {
                    running.push(self.target_loop(target, targets.clone()));
                }
            }
            tokio::select! {
                biased;
                Some(ended) = running.next() => drop(started.remove(&ended)),
                Ok(()) = targets.changed() => {}
                else => return,
            }
        }
    }

    async fn target_loop(&self, target: Target, targets: watch::Receiver<PollTargets>) -> Target {
        match &target {
            Target::Host(host) => self.host_loop(host, &targets).await,
            Target::Template(id) => self.template_loop(id, &targets).await,
            Target::Devices(host) => self.device_loop(host, &targets).await,
            Target::Vm(vm) => self.vm_loop(vm, &targets).await,
            Target::HaGroups => self.ha_group_loop(&targets).await,
        }
        target
    }

    /// Looks at the readings so far.
    fn look<T>(&self, question: impl FnOnce(&PveReadings) -> T) -> T {
        question(&self.readings.borrow())
    }

    fn publish(&self, change: impl FnOnce(&mut PveReadings)) {
        self.readings.send_modify(change);
    }

    /// A reading is dated by when it began: it is sure to include only what happened before that.
    fn now(&self) -> Timestamp {
        (self.clock)()
    }

    /// Polling may send requests to that addressee until this is dropped.
    async fn lock(&self, addressee: Addressee) -> OwnedMutexGuard<()> {
        let lock = self.request_locks.lock().entry(addressee).or_default().clone();
        lock.lock_owned().await
    }

    /// Runs `read`, unless another write's reading of that addressee is under way: then we wait for that one. So
    /// twenty increases at once cost PVE what one does, and none waits for more than one reading.
    async fn share(&self, addressee: Addressee, read: impl Future<Output = ()>) {
        let asked = Instant::now();
        let last_ended = self.rereads.lock().entry(addressee).or_default().clone();
        let mut last_ended = last_ended.lock().await;
        if last_ended.is_none_or(|ended| ended <= asked) {
            read.await;
            *last_ended = Some(Instant::now());
        }
    }

    /// Publishes one result, unless a later request has been answered first. Logs when a reading starts failing,
    /// fails in another way, or recovers.
    fn record<T>(
        &self,
        subject: &str,
        began: Timestamp,
        result: Result<T, PveError>,
        pick: impl FnOnce(&mut PveReadings) -> &mut Reading<T>,
    ) {
        let now = self.now();
        self.publish(|pve| {
            let reading = pick(pve);
            if reading.has_overtaken(began, now) {
                return;
            }
            match &result {
                Err(error) if !reading.failed_with(error.kind) => tracing::warn!(subject, "cannot read PVE: {error}"),
                Ok(_) if reading.error.is_some() => tracing::info!(subject, "PVE can be read again"),
                _ => {}
            }
            reading.record(began, result);
        });
    }

    /// PVE leaves what a token may not see out of its lists, without an error. Where that explains why a list has lost
    /// the things at these paths, it is a refusal like any other: the last reading stands until it has lasted.
    fn unless_hidden(&self, lost: Vec<String>, privilege: &str) -> Result<(), PveError> {
        match lost.iter().find(|path| self.look(|pve| pve.lacks(path, privilege))) {
            Some(path) => Err(PveError {
                kind: ErrorKind::Forbidden,
                message: format!("the token has lost {privilege} on {path}"),
            }),
            None => Ok(()),
        }
    }

    /// One interval, give or take a tenth, so that the loops drift apart and PVE sees no bursts.
    async fn pause(&self) {
        time::sleep(self.interval * fastrand::u32(90..=110) / 100).await;
    }

    fn begin_slow_round(&self) {
        self.slow_round.fetch_add(1, Ordering::Relaxed);
    }

    /// Whether a slow round has begun since a loop last asked, or it never has. `last_seen` is that loop's memory.
    fn is_slow_round_due(&self, last_seen: &mut Option<u64>) -> bool {
        let round = self.slow_round.load(Ordering::Relaxed);
        last_seen.replace(round) != Some(round)
    }
    /// Reads these hosts and the cluster's guests again, for an increase. It takes two round trips, and does not queue
    /// behind polling: at a second for each call, the caller would have given up.
    pub async fn reread(&self, hosts: &[HostName]) {
        let of_hosts = hosts
            .iter()
            .map(|host| self.share(Addressee::Host(host.clone()), self.reread_host(host)));
        let of_cluster = self.share(Addressee::Cluster, self.reread_cluster());
        join(of_cluster, join_all(of_hosts)).await;
    }

    /// The same for all that bears on destroying these VMs, in one round trip.
    pub async fn reread_vms(&self, vms: &[VmLocation]) {
        let of_cluster = self.share(Addressee::Cluster, self.reread_cluster());
        join(of_cluster, self.reread_for_removal(vms)).await;
    }
}

#[cfg(test)]
impl<A: Api> Poller<A> {
    pub fn with_clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// Goes on from these readings.
    pub fn with_readings(self, readings: PveReadings) -> Self {
        self.publish(|pve| *pve = readings);
        self
    }

    /// What the loops read in their first round, one thing after another.
    pub async fn read_once(&self, targets: &PollTargets) {
        self.poll_cluster(cluster::Depth::Everything).await;
        for host in &targets.hosts {
            self.poll_host(host, host::Depth::Everything).await;
        }
        for id in &targets.templates {
            self.read_template(id).await;
        }
        for snapshot in &targets.snapshots {
            self.read_snapshot(snapshot).await;
        }
        for host in &targets.device_hosts {
            self.read_mappings(host).await;
            self.read_held_devices(host).await;
        }
        for vm in &targets.vms {
            self.read_vm_in_turn(vm).await;
        }
        if targets.ha_groups {
            self.read_ha_groups().await;
        }
        self.forget_vms(targets);
    }
}

/// Whether a guest has vanished from one list to the next.
fn lost_any<T>(before: &BTreeMap<u32, T>, after: &BTreeMap<u32, T>) -> bool {
    before.keys().any(|vmid| !after.contains_key(vmid))
}
