//! One provider process: the real cache, poller, writer and API client with their loops, over a network that misbehaves.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use fastrand::Rng;
use http::Method;
use jiff::SignedDuration;
use serde_json::Value;
use tokio::{task::JoinSet, time};

use super::{Shared, trouble::SimulatedPve, truth::LONGEST_LAG};
use crate::{
    capi::{Api, HttpRequest, Scope, Transport, Trouble},
    lab::{
        kube::Object,
        neighbours::{cluster_of, namespace_of},
        pool::LAST_NODE,
    },
    model::observed::{
        clocks::{ApiClock, ApiClocks},
        inventory::{Change, Kind, Outage, OutageCause},
        neighbours::LEDGER_KINDS,
        policy::Policy,
    },
    ports::{ApiError, Clock, Observer, Reply},
    pve::Poller,
    scaler::{Cache, Neighbours, Writer},
};

const POLL_INTERVAL: Duration = Duration::from_secs(10);

/// Seconds by which a replica's clock can be ahead of the API server's.
const SKEWS: [i64; 6] = [0, 0, 10, -10, 150, -150];

const KINDS: [(Kind, &str); 13] = [
    (Kind::Cluster, "clusters"),
    (Kind::MachineDeployment, "machinedeployments"),
    (Kind::MachineSet, "machinesets"),
    (Kind::Machine, "machines"),
    (Kind::ProxmoxCluster, "proxmoxclusters"),
    (Kind::ProxmoxMachineTemplate, "proxmoxmachinetemplates"),
    (Kind::ProxmoxMachine, "proxmoxmachines"),
    (Kind::Node, "nodes"),
    (Kind::Volume, "persistentvolumes"),
    (Kind::VolumeClaim, "persistentvolumeclaims"),
    (Kind::IpPool, "inclusterippools"),
    (Kind::IpAddressClaim, "ipaddressclaims"),
    (Kind::KubeadmTemplate, "kubeadmconfigtemplates"),
];

/// Watched only where clusters share the hosts.
const SHARED_KINDS: [(Kind, &str); 2] = [(Kind::HostStates, "configmaps"), (Kind::Claims, "leases")];

/// A kind, its plural, and which of its objects are watched.
type Watch = (Kind, &'static str, Scope);

pub struct Replica {
    pub cluster: &'static str,
    watches: Vec<Watch>,
    pub cache: Arc<Cache>,
    pub writer: Arc<Writer>,
    pub api: Arc<Api>,
    link: Arc<Link>,
    /// How far each watch has got, by its place among them.
    watched: BTreeMap<usize, u64>,
    /// What the watches of the optional kinds have met.
    troubles: BTreeMap<Kind, Trouble>,
    /// When the process began, until those have been listed.
    starting_since: Option<time::Instant>,
    pub poller: Arc<Poller<SimulatedPve>>,
    /// They end with it.
    _loops: JoinSet<()>,
    /// Stands for cluster-autoscaler's connection.
    caller: Arc<()>,
    /// It has seen that a host is down, and that host has been ever since.
    pub knows_of_outage: bool,
}

struct Link {
    truth: Shared,

    killed: AtomicBool,
}

impl Replica {
    pub fn start(truth: &Shared, cluster: &'static str) -> Self {
        let skew = SignedDuration::from_secs(SKEWS[truth.lock().unwrap().rng.usize(0..SKEWS.len())]);
        if !skew.is_zero() {
            truth.lock().unwrap().judge.saw("skewed clock");
        }
        let (start, started) = (truth.lock().unwrap().now() + skew, time::Instant::now());
        let clock: Clock = Arc::new(move || start + started.elapsed());
        let servers = ApiClock {
            ahead: -skew,
            ..ApiClock::default()
        };
        let poller = Poller::new(SimulatedPve(truth.clone()), POLL_INTERVAL).with_clock(clock.clone());
        let poller = Arc::new(poller);
        let is_shared = truth.lock().unwrap().neighbour.is_some();
        let policy = Policy {
            all_namespaces: is_shared,
            shared_namespace: "default".into(),
            replacement_timeout: Duration::from_secs(60),
            ..Policy::new(cluster, namespace_of(cluster))
        };
        let cache = Cache::new(policy, clock, poller.subscribe());
        let cache = Arc::new(cache.with_api_clocks(move |_| ApiClocks {
            management: servers,
            workload: servers,
        }));
        let link = Arc::new(Link {
            truth: truth.clone(),
            killed: AtomicBool::new(false),
        });
        let api = Arc::new(Api::new(link.clone(), link.clone(), &cache.policy));
        let flavour = truth.lock().unwrap().store.flavour;
        for (kind, plural) in KINDS {
            let versions = ["v1", "v1alpha1", "v1alpha2", "v1beta1", "v1beta2"];
            api.versions().insert(
                kind,
                versions
                    .into_iter()
                    .find(|version| flavour.api_version(plural).ends_with(version))
                    .unwrap(),
            );
        }

        let writer = Arc::new(Writer::new(cache.clone(), api.clone(), poller.clone(), drop));
        let mut loops = JoinSet::new();
        let (polling, targets) = (poller.clone(), cache.poll_targets());
        loops.spawn(async move { polling.run(targets).await });
        loops.spawn(cache.clone().keep_publishing(POLL_INTERVAL, drop));
        loops.spawn(writer.clone().do_chores());

        let mut watches = Vec::from(KINDS.map(|(kind, plural)| (kind, plural, Scope::Own)));
        if is_shared {
            let of_the_ledger = KINDS.into_iter().filter(|(kind, _)| LEDGER_KINDS.contains(kind));
            watches.extend(of_the_ledger.map(|(kind, plural)| (kind, plural, Scope::OtherNamespaces)));
            watches.extend(SHARED_KINDS.map(|(kind, plural)| (kind, plural, Scope::Own)));
        }
        for &kind in Kind::ALL
            .iter()
            .filter(|kind| watches.iter().all(|(watched, ..)| watched != *kind))
        {
            let outage = Outage {
                cause: OutageCause::NotInstalled,
                message: String::new(),
            };
            cache.observe(Change::Unavailable(kind, outage));
        }
        Self {
            cluster,
            watches,
            cache,
            writer,
            api,
            link,
            watched: BTreeMap::new(),
            troubles: BTreeMap::new(),
            starting_since: Some(started),
            poller,
            _loops: loops,
            caller: Arc::default(),
            knows_of_outage: false,
        }
    }

    /// Each watch delivers some of its backlog, or with no `rng` all. Kinds overtake each other.
    pub fn catch_up(&mut self, mut rng: Option<&mut Rng>) {
        let mut changes = Vec::new();
        let mut truth = self.link.truth.lock().unwrap();
        // One spell can follow another. A provider that is refused for so long at its start exits, and is started again.
        if self
            .starting_since
            .is_some_and(|since| since.elapsed() >= Duration::from_secs(6))
        {
            self.troubles.clear();
            self.starting_since = Some(time::Instant::now());
        }
        for (place, (kind, plural, scope)) in self.watches.iter().copied().enumerate() {
            let mut deliver = |change| changes.push((scope, change));
            let is_watched = |object: &Value| {
                let is_own = kind.shared_name().is_some() || cluster_of(object.name()) == self.cluster;
                is_own == (scope == Scope::Own)
            };
            if kind.is_optional() && scope == Scope::Own {
                let trouble = self.troubles.entry(kind).or_default();
                if let Err(error) = truth.kubernetes_delay() {
                    deliver(Change::Unavailable(kind, trouble.failed(&error, false)));
                    self.watched.remove(&place);
                    continue;
                }
                trouble.listed();
                self.starting_since = None;
            }
            let parse = |object: &Value| self.api.parser.parse(kind, object);
            let Some(events) = self.watched.get(&place).and_then(|version| truth.store.since(*version)) else {
                deliver(Change::Listed {
                    kind,
                    objects: truth
                        .store
                        .all(plural)
                        .filter(|object| is_watched(object))
                        .map(|object| parse(object))
                        .collect(),
                    requested: (self.cache.clock)(),
                });
                self.watched.insert(place, truth.store.version);
                continue;
            };
            let share = rng
                .as_mut()
                .map_or(usize::MAX, |rng| [0, 1, 3, usize::MAX][rng.usize(0..4)]);
            let mut reached = truth.store.version;
            for (index, event) in events
                .filter(|event| event.plural == plural && is_watched(&event.object))
                .enumerate()
            {
                if index == share {
                    reached = event.version - 1;
                    break;
                }
                let object = parse(&event.object);
                deliver(if event.kind == "DELETED" {
                    Change::Deleted(kind, object.meta().clone())
                } else {
                    Change::Put(object)
                });
            }
            self.watched.insert(place, reached);
        }
        drop(truth);
        for (scope, change) in changes {
            match scope {
                Scope::Own => self.cache.observe(change),
                Scope::OtherNamespaces => Neighbours(&self.cache).observe(change),
            }
        }
    }

    /// For the message of a history that has failed.
    pub fn problems(&self) -> Vec<String> {
        let snapshot = self.cache.snapshot();
        let holds = snapshot
            .groups
            .iter()
            .flat_map(|group| &group.holds)
            .map(|hold| &hold.message);
        let problems = snapshot.problems().map(|(_, problem)| &problem.message);
        holds.chain(problems).cloned().collect()
    }

    pub fn refresh(&self) {
        self.cache.begin_scan(Arc::<()>::downgrade(&self.caller));
    }

    /// cluster-autoscaler exits when it loses its lease.
    pub fn hang_up(&mut self) {
        self.caller = Arc::default();
    }
}

impl Drop for Replica {
    /// Killed between any two requests: those already sent still land.
    fn drop(&mut self) {
        self.link.killed.store(true, Ordering::SeqCst);
    }
}

impl Link {
    fn roll(&self, range: std::ops::Range<u64>) -> u64 {
        self.truth.lock().unwrap().rng.u64(range)
    }
}

/// A write that is judged wrong panics here, which poisons the truth and so fails the history.
fn land(truth: &Shared, method: &Method, path: &str, body: &Value) -> Result<String, ApiError> {
    let mut truth = truth.lock().unwrap();
    let now = truth.now();
    let old = (method != Method::GET).then(|| truth.store.handle("GET", path, &Value::Null, now).1);
    let (code, reply) = truth.store.handle(method.as_str(), path, body, now);
    if let Some(old) = old {
        // The object may be gone, and then `old` is a refusal with no name.
        let name = old["metadata"]["name"].text_or_empty();
        truth.trace(format_args!("PROVIDER {method} {name} {body} -> {code}"));
        // A claim is withdrawn a minute after its patch, when all else may be at rest.
        let mut annotations = body["metadata"]["annotations"].as_object().into_iter().flatten();
        let is_a_withdrawal = path.contains("/leases") && annotations.all(|(_, claim)| claim.is_null());
        let is_a_note = method == Method::PATCH && body["metadata"]["annotations"][LAST_NODE].is_string();
        truth.writes += u64::from(!is_a_withdrawal && !is_a_note);
        truth.last_node_notes += u64::from(is_a_note);
        let is_judged = code == 200 && truth.note_write(method.as_str(), &old, &reply);
        match code {
            _ if is_judged => {}
            200 if old["kind"] == "Lease" => truth.judge.saw("claim"),
            409 if path.contains("/leases") => truth.judge.saw("claim that lost a race"),
            200 if truth.pool_judge.is_some() => truth.judge_pool_write(method.as_str(), &old, &reply),
            200 => truth.judge_write(method.as_str(), &old, &reply),
            409 => truth.judge.saw("conflict"),
            _ => {}
        }
    }
    if code == 200 || code == 201 {
        Ok(reply.to_string())
    } else {
        Err(ApiError::from_status(code, reply["message"].text()))
    }
}

/// A chore can write while the history only waits. Cluster API does not sleep through that.
async fn reconcile_in_time(truth: Shared) {
    let written = truth.lock().unwrap().now();
    time::sleep(LONGEST_LAG).await;
    let mut truth = truth.lock().unwrap();
    if truth.reconciled <= written {
        truth.reconcile_fully();
    }
}

impl Transport for Link {
    fn send(&self, request: HttpRequest) -> Reply<'_, String> {
        let method = request.method().clone();
        let path = request.uri().to_string();
        let body = serde_json::from_slice::<Value>(request.body()).ok();
        Box::pin(async move {
            let lost = || Err(ApiError::Unknown("lost".into()));
            if self.killed.load(Ordering::SeqCst) {
                return std::future::pending().await;
            }
            let slowness = self.truth.lock().unwrap().kubernetes_delay()?;
            let faulty = self.truth.lock().unwrap().faulty;
            let fate = if faulty {
                self.roll(0..if method == Method::GET { 120 } else { 16 })
            } else {
                u64::MAX
            };
            // A request travels on whether or not its sender waits, for as long as the server's timeout allows.
            let delay = slowness / 2 + Duration::from_millis(self.roll(1..if fate == 0 { 3000 } else { 200 }));
            let truth = self.truth.clone();
            truth.lock().unwrap().in_the_air += 1;
            let landing = tokio::spawn(async move {
                time::sleep(delay).await;
                truth.lock().unwrap().in_the_air -= 1;
                if fate == 1 {
                    return lost();
                }
                if method != Method::GET {
                    tokio::spawn(reconcile_in_time(truth.clone()));
                }
                land(&truth, &method, &path, &body.unwrap_or_default())
            });
            if fate == 2 {
                return lost();
            }
            let reply = landing.await.unwrap();
            time::sleep(slowness / 2 + Duration::from_millis(self.roll(1..100))).await;
            if fate == 3 {
                self.truth.lock().unwrap().judge.saw("lost reply");
                return lost();
            }
            reply
        })
    }
}
