//! The Kubernetes objects as last seen, and the snapshot that was last made of them and of PVE's readings.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::{Notify, watch},
    task, time,
};

use super::reservations::{Reservation, ReservationId, Reservations};
use crate::{
    model::{
        base::{
            ids::{Claimant, Uid},
            units::count,
        },
        observed::{
            claims::Claims,
            clocks::ApiClocks,
            inventory::{Change, Inventory, Kind},
            moves::Surveyed,
            neighbours::LEDGER_KINDS,
            objects::{ControlPlane, MachineDeployment},
            policy::Policy,
            pool::PoolNotes,
            pve::{PollTargets, PveReadings},
            world::{Autoscaler, AutoscalerHealth, World},
        },
        snapshot::Snapshot,
    },
    ports::{Clock, Observer},
};

/// Readings age and timers run out even when nothing changes.
const TICK: Duration = Duration::from_secs(1);
/// Changes come in bursts, which are cheaper to take together.
const SHORTEST_REST: Duration = Duration::from_millis(5);
/// A hundred hosts report without pause, and each only once in a poll interval, so their news can wait for this many
/// times as long as a build takes. Scans and writes do not wait: they build their own snapshot.
const REST_FOR_PVE: u32 = 20;
/// A build's cost grows with the Machines. So a large cluster rests this long for each, unless Kubernetes has news.
const REST_PER_MACHINE: Duration = Duration::from_millis(4);
/// Longer than cluster-autoscaler's usual scan interval, so that at rest the scans' snapshots are the only ones.
const LONGEST_REST: Duration = Duration::from_secs(15);

pub struct Cache {
    pub policy: Policy,
    pub clock: Clock,
    pub claimant: Claimant,
    api_clocks: Box<dyn Fn(Timestamp) -> ApiClocks + Send + Sync>,
    inventory: Mutex<Inventory>,
    /// The objects of the other namespaces.
    neighbours: Mutex<Inventory>,
    inventory_changed: Notify,
    pve: watch::Receiver<PveReadings>,
    autoscaler: Mutex<Autoscaler>,
    reservations: Mutex<Reservations>,
    pool_notes: Mutex<BTreeMap<String, PoolNotes>>,
    surveys: Mutex<BTreeMap<Uid, Surveyed>>,
    control_plane: Mutex<ControlPlane>,
    keeping_error: Mutex<Option<String>>,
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
            inventory_changed: Notify::new(),
            pve,
            autoscaler: Mutex::default(),
            reservations: Mutex::default(),
            pool_notes: Mutex::default(),
            surveys: Mutex::default(),
            control_plane: Mutex::default(),
            keeping_error: Mutex::default(),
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
        // The reservations are judged under the inventory's lock. Otherwise one could be dropped for a newer inventory
        // than our copy, and this world would have the increase in neither.
        let (mut inventory, unconfirmed_replicas) = {
            let inventory = self.inventory.lock();
            let replicas = self.reservations.lock().replicas(&inventory, (self.clock)());
            (inventory.clone(), replicas)
        };
        inventory.add_neighbours(&self.neighbours.lock());
        let pve = self.pve.borrow().clone();
        let autoscaler = *self.autoscaler.lock();
        let now = (self.clock)();
        World {
            inventory,
            unconfirmed_replicas,
            pve,
            autoscaler,
            pool_notes: self.pool_notes.lock().clone(),
            surveys: self.surveys.lock().clone(),
            control_plane: *self.control_plane.lock(),
            keeping_error: self.keeping_error.lock().clone(),
            claimant: self.claimant.clone(),
            api_clocks: (self.api_clocks)(now),
            ..World::new(self.policy.clone(), now)
        }
    }

    pub(super) fn claims(&self) -> Option<Arc<Claims>> {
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
        let snapshot = Arc::new(self.snapshot().successor(self.world()));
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
    pub fn begin_scan(&self) -> Arc<Snapshot> {
        {
            let mut autoscaler = self.autoscaler.lock();
            autoscaler.scans += 1;
            autoscaler.last_scan = Some((self.clock)());
        }
        self.publish()
    }

    pub fn note_options_lose_startup_time(&self) {
        self.autoscaler.lock().options_lose_startup_time = true;
    }

    pub fn note_autoscaler_health(&self, health: AutoscalerHealth) {
        self.autoscaler.lock().health = health;
    }

    pub(super) fn note_of_pool<T>(&self, pool: &str, edit: impl FnOnce(&mut PoolNotes) -> T) -> T {
        edit(self.pool_notes.lock().entry(pool.to_owned()).or_default())
    }

    pub(super) fn retain_pool_notes(&self, keep: impl Fn(&str) -> bool) {
        self.pool_notes.lock().retain(|pool, _| keep(pool));
    }

    pub(super) fn note_control_plane(&self, update: impl FnOnce(ControlPlane) -> ControlPlane) {
        let mut known = self.control_plane.lock();
        *known = update(*known);
    }

    pub(super) fn note_keeping_error(&self, error: Option<String>) {
        *self.keeping_error.lock() = error;
    }

    /// An answer that was slow does not take the place of a later one.
    pub(super) fn note_survey(&self, machine: Uid, surveyed: Surveyed) {
        let mut surveys = self.surveys.lock();
        if surveys.get(&machine).is_none_or(|known| known.at <= surveyed.at) {
            surveys.insert(machine, surveyed);
        }
    }

    pub(super) fn retain_surveys(&self, keep: impl Fn(&Uid) -> bool) {
        self.surveys.lock().retain(|machine, _| keep(machine));
    }

    /// Charges an increase to the hosts from now on, before its patch is sent.
    pub(super) fn reserve(&self, planned_on: Arc<MachineDeployment>, replicas: u32) -> ReservationId {
        let at = (self.clock)();
        self.inventory_changed.notify_one();
        self.reservations.lock().add(Reservation {
            planned_on,
            replicas,
            at,
        })
    }

    pub(super) fn release(&self, id: ReservationId) {
        self.reservations.lock().release(id);
        self.inventory_changed.notify_one();
    }

    /// Makes a MachineDeployment that was read or written directly visible to the very next read.
    pub fn remember(&self, deployment: Arc<MachineDeployment>) -> Arc<Snapshot> {
        let now = (self.clock)();
        self.inventory.lock().remember(deployment, now);
        run_blocking(|| self.publish())
    }

    /// Publishes after every change, and tells `on_publish` how long that took. Ends only if building panics.
    pub async fn keep_publishing(self: Arc<Self>, on_publish: impl Fn(Duration)) {
        let mut pve = self.pve.clone();
        let mut published = self.snapshots();
        let mut took = Duration::ZERO;
        loop {
            let rest = rest_after(&published.borrow_and_update());
            let pve_changed = async {
                time::sleep(took * REST_FOR_PVE).await;
                pve.changed().await
            };
            let is_outdated = async {
                time::sleep(rest).await;
                time::timeout(TICK, pve_changed).await
            };
            tokio::select! {
                () = self.inventory_changed.notified() => {}
                _ = is_outdated => {}
                // A scan or a write has published, so the rest begins again.
                _ = published.changed() => continue,
            }
            let cache = self.clone();
            let started = Instant::now();
            if task::spawn_blocking(move || drop(cache.publish())).await.is_err() {
                return;
            }
            took = started.elapsed();
            on_publish(took);
            time::sleep((took / 4).max(SHORTEST_REST)).await;
        }
    }
}

/// Somebody is waiting for an incomplete snapshot's successor, so that has no rest.
fn rest_after(snapshot: &Snapshot) -> Duration {
    if !snapshot.complete {
        return Duration::ZERO;
    }
    let machines = count(snapshot.world.inventory.machines.keys());
    REST_PER_MACHINE.saturating_mul(machines).min(LONGEST_REST)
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
            cache.inventory_changed.notify_one();
        }
    }
}

impl Observer for Cache {
    fn observe(&self, change: Change) {
        let now = (self.clock)();
        if self.inventory.lock().apply(change, now) {
            self.inventory_changed.notify_one();
        }
    }
}
