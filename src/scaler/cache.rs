//! The Kubernetes objects as last seen, and the snapshot that was last made of them and of PVE's readings.

use std::{
    any::Any,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::{Notify, watch},
    task, time,
};

use super::own_claims::{OwnClaim, OwnClaims};
use crate::{
    model::{
        base::{
            ids::{ClaimId, Claimant, Uid},
            units::age,
        },
        observed::{
            claims::Claims,
            clocks::ApiClocks,
            inventory::{Change, Inventory, Kind},
            moves::Surveyed,
            neighbours::LEDGER_KINDS,
            notes::Notes,
            objects::MachineDeployment,
            policy::Policy,
            pve::{PollTargets, PveReadings},
            world::{Autoscaler, AutoscalerHealth, World},
        },
        snapshot::Snapshot,
    },
    ports::{Clock, Observer},
};

/// Changes come in bursts, which are cheaper to take together.
const DEBOUNCE: Duration = Duration::from_millis(10);
/// cluster-autoscaler that has not scanned for this long has lost its lease, or hangs.
const LONGEST_SCAN: Duration = Duration::from_secs(120);

/// It lives for as long as a caller's connection is open.
pub type Caller = Weak<dyn Any + Send + Sync>;

pub struct Cache {
    pub policy: Policy,
    pub clock: Clock,
    pub claimant: Claimant,
    api_clocks: Box<dyn Fn(Timestamp) -> ApiClocks + Send + Sync>,
    inventory: Mutex<Inventory>,
    /// The objects of the other namespaces.
    neighbours: Mutex<Inventory>,
    /// Of anything but PVE's readings.
    changed: Notify,
    pve: watch::Receiver<PveReadings>,
    autoscaler: Mutex<Autoscaler>,
    /// Of the last scan.
    caller: Mutex<Option<Caller>>,
    own_claims: Mutex<OwnClaims>,
    notes: Mutex<Notes>,
    /// Held from reading the world to publishing, so that an older snapshot never replaces a newer.
    publishing: Mutex<()>,
    snapshot: watch::Sender<Arc<Snapshot>>,
    poll_targets: watch::Sender<PollTargets>,
    ready: AtomicBool,
}

impl Cache {
    pub fn new(policy: Policy, clock: Clock, pve: watch::Receiver<PveReadings>) -> Self {
        let of_nothing = Snapshot::build(World::new(policy.clone(), clock()));
        Self {
            neighbours: Mutex::new(Inventory::of_neighbours(&neighbour_kinds(&policy))),
            claimant: format!("{:016x}", fastrand::u64(..)).as_str().into(),
            policy,
            clock,
            api_clocks: Box::new(|_| ApiClocks::default()),
            inventory: Mutex::default(),
            changed: Notify::new(),
            pve,
            autoscaler: Mutex::default(),
            caller: Mutex::default(),
            own_claims: Mutex::default(),
            notes: Mutex::default(),
            publishing: Mutex::default(),
            snapshot: watch::Sender::new(Arc::new(of_nothing)),
            poll_targets: watch::Sender::default(),
            ready: AtomicBool::new(false),
        }
    }

    /// `relative_to` is given what our own clock shows. Without it, all clocks are taken to agree.
    pub fn with_api_clocks(self, relative_to: impl Fn(Timestamp) -> ApiClocks + Send + Sync + 'static) -> Self {
        Self {
            api_clocks: Box::new(relative_to),
            ..self
        }
    }

    /// The time to write into an object of the management cluster.
    pub fn management_now(&self) -> Timestamp {
        let now = (self.clock)();
        (self.api_clocks)(now).management.earliest(now)
    }

    /// A copy of everything that is known now, which the caller may edit.
    pub fn world(&self) -> World {
        // Our claims are judged under the inventory's lock. Otherwise one could be dropped for a newer inventory
        // than our copy, and this world would have the increase in neither.
        let (mut inventory, claimed_replicas) = {
            let inventory = self.inventory.lock();
            let replicas = self.own_claims().replicas(&inventory, (self.clock)());
            (inventory.clone(), replicas)
        };
        inventory.add_neighbours(&self.neighbours.lock());
        let pve = self.pve.borrow().clone();
        let autoscaler = *self.autoscaler.lock();
        let now = (self.clock)();
        World {
            inventory,
            claimed_replicas,
            pve,
            autoscaler,
            notes: self.notes.lock().clone(),
            claimant: self.claimant.clone(),
            api_clocks: (self.api_clocks)(now),
            ..World::new(self.policy.clone(), now)
        }
    }

    pub(super) fn lease(&self) -> Option<Arc<Claims>> {
        self.inventory.lock().claims.values().next().cloned()
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.borrow().clone()
    }

    pub fn snapshots(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshot.subscribe()
    }

    pub fn poll_targets(&self) -> watch::Receiver<PollTargets> {
        self.poll_targets.subscribe()
    }

    /// Whether there has ever been a complete snapshot.
    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Acquire)
    }

    pub fn publish(&self) -> Arc<Snapshot> {
        let _publishing = self.publishing.lock();
        let snapshot = Arc::new(Snapshot::build(self.world()));
        // A VM's charge ends with a reading from after we saw it finished. If its host were read before Kubernetes had
        // been listed, every existing VM would be charged as still coming until the next poll.
        if snapshot.world.inventory.is_usable() && *self.poll_targets.borrow() != snapshot.poll_targets {
            self.poll_targets.send_replace(snapshot.poll_targets.clone());
        }
        // The old snapshot is freed after the swap, not while readers wait.
        let mut swapped = snapshot.clone();
        self.snapshot.send_modify(|current| {
            std::mem::swap(current, &mut swapped);
            self.ready.fetch_or(current.complete, Ordering::Release);
        });
        snapshot
    }

    /// Begins a scan of cluster-autoscaler's.
    pub fn begin_scan(&self, caller: Caller) {
        *self.caller.lock() = Some(caller);
        {
            let mut autoscaler = self.autoscaler.lock();
            autoscaler.scans += 1;
            autoscaler.last_scan = Some((self.clock)());
        }
        self.publish();
    }

    /// Whether the cluster-autoscaler that calls us is the one that leads. Its lease is our only leader election.
    pub fn is_leading(&self) -> bool {
        let is_connected = self
            .caller
            .lock()
            .as_ref()
            .is_some_and(|caller| caller.strong_count() > 0);
        let last_scan = self.autoscaler.lock().last_scan;
        is_connected && last_scan.is_some_and(|at| age((self.clock)(), at) < LONGEST_SCAN)
    }

    pub fn note_options_lose_startup_time(&self) {
        self.autoscaler.lock().options_lose_startup_time = true;
    }

    pub fn note_autoscaler_health(&self, health: AutoscalerHealth) {
        self.autoscaler.lock().health = health;
    }

    pub fn note(&self, edit: impl FnOnce(&mut Notes)) {
        let mut notes = self.notes.lock();
        let before = notes.clone();
        edit(&mut notes);
        if *notes != before {
            self.changed.notify_one();
        }
    }

    /// Unlike [`Self::note`] it copies nothing, since a large upgrade has hundreds of these.
    pub(super) fn note_survey(&self, machine: Uid, surveyed: Surveyed) {
        self.notes.lock().add_survey(machine, surveyed);
        self.changed.notify_one();
    }

    pub(super) fn own_claims(&self) -> MutexGuard<'_, OwnClaims> {
        self.own_claims.lock()
    }

    /// Charges an increase to the hosts from now on, before its patch is sent.
    pub(super) fn claim(&self, claim: OwnClaim) -> ClaimId {
        let id = self.own_claims().add(&self.claimant, claim);
        self.changed.notify_one();
        id
    }

    pub(super) fn release(&self, id: &ClaimId) {
        self.own_claims().by_id.remove(id);
        self.changed.notify_one();
    }

    /// Takes in a MachineDeployment that was read or written directly, ahead of its watch.
    pub(super) fn remember(&self, deployment: Arc<MachineDeployment>) {
        self.inventory.lock().remember(deployment, (self.clock)());
        self.changed.notify_one();
    }

    /// The same, and the very next read has it.
    pub fn show(&self, deployment: Arc<MachineDeployment>) {
        self.inventory.lock().remember(deployment, (self.clock)());
        run_blocking(|| self.publish());
    }

    /// Publishes for ever, and tells `on_publish` how long each snapshot took.
    ///
    /// PVE's readings change without pause, and age even when they do not, so they wait for the next snapshot. Every scan
    /// and every write builds one. A timer stands in for those where scans are rare, or go to another replica.
    pub async fn keep_publishing(self: Arc<Self>, poll_interval: Duration, on_publish: impl Fn(Duration)) {
        // By default scans are a little over one poll interval apart. A shorter timer would double their cost.
        let longest_gap = poll_interval.saturating_add(poll_interval / 2);
        let mut pve = self.pve.clone();
        let mut published = self.snapshots();
        loop {
            let latest = published.borrow_and_update().clone();
            let targets = self.poll_targets.borrow().clone();
            let lacks_a_reading = !latest.world.pve.has_tried(&targets);
            // Held while we wait, it would stay in memory beside its successor.
            drop(latest);
            // First readings come one by one, and a snapshot for each would cost the square of the hosts' number.
            let has_them_all = async { pve.wait_for(|readings| readings.has_tried(&targets)).await.is_ok() };
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                true = has_them_all, if lacks_a_reading => {}
                // A scan or a write has published, so the timer starts again.
                Ok(()) = published.changed() => continue,
                () = time::sleep(longest_gap) => {}
            }
            let started = Instant::now();
            run_blocking(|| self.publish());
            on_publish(started.elapsed());
            time::sleep(DEBOUNCE).await;
        }
    }
}

/// A large cluster's snapshot takes tens of milliseconds, for which the tasks that share this thread move to another.
pub(super) fn run_blocking<T>(build: impl FnOnce() -> T) -> T {
    let has_threads = Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread);
    if has_threads {
        task::block_in_place(build)
    } else {
        build()
    }
}

/// What is watched in the other namespaces. A command that shows their groups needs more than the ledger does.
pub fn neighbour_kinds(policy: &Policy) -> Vec<Kind> {
    let describes_a_group =
        |kind: &Kind| kind.is_bootstrap_template() || matches!(kind, Kind::IpPool | Kind::IpAddressClaim);
    let is_watched = |kind: &Kind| LEDGER_KINDS.contains(kind) || (policy.every_cluster && describes_a_group(kind));
    let kinds = Kind::ALL.iter().copied().filter(|_| policy.all_namespaces);
    kinds.filter(is_watched).collect()
}

/// Takes in what the watches of the other namespaces see.
pub struct Neighbours<'a>(pub &'a Cache);

impl Observer for Neighbours<'_> {
    fn observe(&self, change: Change) {
        let Self(cache) = self;
        if cache.neighbours.lock().apply(change, (cache.clock)()) {
            cache.changed.notify_one();
        }
    }
}

impl Observer for Cache {
    fn observe(&self, change: Change) {
        let now = (self.clock)();
        if self.inventory.lock().apply(change, now) {
            self.changed.notify_one();
        }
    }
}
