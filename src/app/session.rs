//! The tasks that read Kubernetes and PVE, which every command but `completions` needs.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time;

use super::{
    Reader, Settings,
    startup::{self, Absence},
    supervisor::Supervisor,
};
use crate::{
    capi::{self, Api, Connection, Scope},
    model::{
        base::ids::ObjectKey,
        groups::verdict::drain::rests_on_the_control_plane,
        observed::{
            clocks::ApiClocks,
            inventory::{Change, Kind},
            world::AutoscalerHealth,
        },
        plan::{moves, pool},
        snapshot::Snapshot,
    },
    ports::{ApiError, Observer},
    pve::{self, Poller},
    scaler::{self, Cache, Neighbours, neighbour_kinds},
    telemetry::Metrics,
};

/// How long a command waits for a fault that may pass. It is long enough for a refusal to count as lasting.
const COMMAND_PATIENCE: Duration = Duration::from_secs(10);

/// It is read again before each step that depends on it.
const CONTROL_PLANE_INTERVAL: Duration = Duration::from_secs(60);

pub struct Session {
    pub cache: Arc<Cache>,
    pub api: Arc<Api>,
    pub poller: Arc<Poller>,
    pub metrics: Arc<Metrics>,
    pub tasks: Supervisor,
    pub workload: Arc<Connection>,
    autoscaler_status: ObjectKey,
    is_pve_unverified: bool,
}

impl Session {
    pub async fn start(settings: Settings) -> anyhow::Result<Self> {
        let metrics = Arc::new(Metrics::new()?);
        let is_pve_unverified = settings.pve.insecure;
        let client = pve::Client::new(settings.pve, metrics.upstream_hook("pve"))?;
        let mut tasks = Supervisor::default();
        let mut connect = async |kubeconfig, context| {
            let connection =
                Arc::new(Connection::open(kubeconfig, context, metrics.upstream_hook("kubernetes")).await?);
            let rotating = connection.clone();
            tasks.spawn("kubeconfig", async move { rotating.follow_rotation().await });
            anyhow::Ok(connection)
        };
        let management = connect(settings.kubeconfig, settings.context).await?;
        let workload = match settings.workload_kubeconfig {
            Some(path) => connect(Some(path), None).await?,
            None => management.clone(),
        };

        let api = Arc::new(Api::new(management.clone(), workload.clone(), &settings.policy));
        let poller = Arc::new(Poller::new(client, settings.poll_interval));
        let management_clock = management.clock.clone();
        let workload_clock = workload.clock.clone();
        let cache = Cache::new(settings.policy, Arc::new(Timestamp::now), poller.subscribe());
        let cache = Arc::new(cache.with_api_clocks(move |ours| ApiClocks {
            management: management_clock.relative_to(ours),
            workload: workload_clock.relative_to(ours),
        }));
        for kind in neighbour_kinds(&cache.policy) {
            let api = api.clone();
            let cache = cache.clone();
            let connection = management.clone();
            tasks.spawn("watch", async move {
                let observer = Neighbours(&cache);
                capi::watch(
                    &api,
                    &connection,
                    kind,
                    Scope::OtherNamespaces,
                    settings.watch_timeout,
                    &observer,
                )
                .await
            });
        }
        for kind in Kind::ALL.iter().copied() {
            // Each cluster has its Nodes behind a kubeconfig of its own, so such a command takes Cluster API's word.
            if kind.is_in_workload_cluster() && cache.policy.every_cluster {
                cache.observe(Change::Listed {
                    kind,
                    objects: Vec::new(),
                    requested: Timestamp::now(),
                });
                continue;
            }
            let api = api.clone();
            let cache = cache.clone();
            let connection = if kind.is_in_workload_cluster() {
                workload.clone()
            } else {
                management.clone()
            };
            tasks.spawn("watch", async move {
                capi::watch(&api, &connection, kind, Scope::Own, settings.watch_timeout, &*cache).await
            });
        }
        let polling = poller.clone();
        let targets = cache.poll_targets();
        tasks.spawn("PVE", async move { polling.run(targets).await });
        let timing = metrics.clone();
        tasks.spawn(
            "snapshot",
            cache
                .clone()
                .keep_publishing(settings.poll_interval, move |took| timing.snapshot_built(took)),
        );
        let following = follow_autoscaler(
            api.clone(),
            cache.clone(),
            settings.autoscaler_status.clone(),
            settings.poll_interval,
        );
        tasks.spawn("cluster-autoscaler's status", following);
        tasks.spawn("control plane", follow_control_plane(api.clone(), cache.clone()));
        Ok(Self {
            autoscaler_status: settings.autoscaler_status,
            is_pve_unverified,
            cache,
            api,
            poller,
            metrics,
            tasks,
            workload,
        })
    }

    /// For a command: waits until everything has been tried once. Every request has a timeout, so this ends.
    pub async fn synced(&mut self) -> anyhow::Result<Arc<Snapshot>> {
        self.wait(|snapshot| snapshot.world.inventory.is_synced()).await?;
        let settled = self.wait(|snapshot| startup::is_settled(&snapshot.world.inventory));
        if let Ok(result) = time::timeout(COMMAND_PATIENCE, settled).await {
            result?;
        }
        startup::check(&self.cache.snapshot().world, Absence::IsAFault)?;
        self.wait(|snapshot| snapshot.complete).await?;
        read_autoscaler(&self.api, &self.cache, &self.autoscaler_status).await;
        scaler::read_control_plane(&self.api, &self.cache).await;
        // A command about the hosts has no way to any cluster's pods.
        if !self.cache.policy.every_cluster {
            let snapshot = self.cache.snapshot();
            let due = pool::candidates(&snapshot);
            let nodes = due
                .iter()
                .filter_map(|candidate| moves::survey_target(candidate.member));
            scaler::survey(&self.api, &self.cache, nodes.collect()).await;
        }
        Ok(self.cache.publish())
    }

    /// For the server: waits for as long as what keeps it from starting may pass.
    pub async fn started(&mut self) -> anyhow::Result<Arc<Snapshot>> {
        let mut last_said = None;
        let is_decided = |snapshot: &Snapshot| {
            let inventory = &snapshot.world.inventory;
            let is_decided = startup::is_decided(inventory);
            let why = (inventory.is_synced() && !is_decided).then(|| startup::why_unready(inventory));
            if why != last_said {
                why.iter().for_each(|why| tracing::warn!("still trying: {why}"));
                last_said = why;
            }
            is_decided
        };
        startup::check(&self.wait(is_decided).await?.world, Absence::MayPass)?;
        self.wait(|snapshot| snapshot.complete).await
    }

    pub async fn wait(&mut self, mut done: impl FnMut(&Snapshot) -> bool) -> anyhow::Result<Arc<Snapshot>> {
        let mut snapshots = self.cache.snapshots();
        let reached = async {
            snapshots
                .wait_for(|snapshot| done(snapshot))
                .await
                .map(|snapshot| snapshot.clone())
        };
        tokio::select! {
            snapshot = reached => Ok(snapshot?),
            failure = self.tasks.failure() => Err(failure),
        }
    }

    pub fn reader(&self) -> Reader {
        Reader {
            cache: self.cache.clone(),
            api: self.api.clone(),
            poller: self.poller.clone(),
            is_pve_unverified: self.is_pve_unverified,
            journal: None,
        }
    }
}

async fn follow_control_plane(api: Arc<Api>, cache: Arc<Cache>) {
    let mut snapshots = cache.snapshots();
    let is_wanted =
        |snapshot: &Arc<Snapshot>| snapshot.world.inventory.is_usable() && rests_on_the_control_plane(&snapshot.world);
    while snapshots.wait_for(is_wanted).await.is_ok() {
        scaler::read_control_plane(&api, &cache).await;
        time::sleep(CONTROL_PLANE_INTERVAL).await;
    }
}

async fn follow_autoscaler(api: Arc<Api>, cache: Arc<Cache>, status: ObjectKey, interval: Duration) {
    loop {
        time::sleep(interval).await;
        read_autoscaler(&api, &cache, &status).await;
    }
}

/// Only unready Nodes halt cluster-autoscaler, so a sound cluster costs no request.
async fn read_autoscaler(api: &Api, cache: &Cache, status: &ObjectKey) {
    let are_all_ready = cache.snapshot().world.inventory.nodes.values().all(|node| node.ready);
    if are_all_ready {
        return cache.note_autoscaler_health(AutoscalerHealth::Scaling);
    }
    match api.autoscaler_health(status).await {
        Ok(health) => cache.note_autoscaler_health(health),
        Err(ApiError::Forbidden(_) | ApiError::NotFound(_)) => cache.note_autoscaler_health(AutoscalerHealth::Unknown),
        Err(error) => tracing::debug!("cannot read cluster-autoscaler's status: {error}"),
    }
}
