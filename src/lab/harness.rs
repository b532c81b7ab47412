//! A running lab: an API server, PVE's endpoints, and the stand-ins driven in a loop.

use std::{
    collections::BTreeMap,
    env, fs,
    path::PathBuf,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use jiff::Timestamp;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{sync::Notify, task::JoinSet, time};

use super::{
    ONE, TWO,
    certs::Authority,
    controllers::{Controllers, View, WATCHED},
    kube::{ADMIN_TOKEN, Embedded, Flavour, Kube, Object, Real, Write, proxy::Proxy},
    manifests::{CLUSTER, DEPLOYMENT_LABEL, GroupSpec},
    neighbours::copy_for,
    pve::{Endpoint, GATEWAY, Hypervisor, Pve, TOKEN_ID, TOKEN_SECRET},
    until,
};

/// The stand-ins also look this often without being woken, for timers and for changes to PVE.
const IDLE_PASS: Duration = Duration::from_millis(400);

/// The way to a PVE. It has no `Debug`, as it holds a secret.
#[derive(Clone)]
pub struct PveAccess {
    pub url: String,
    pub token: String,
    pub secret: String,
    pub ca_pem: String,
}

pub struct Options {
    pub flavour: Flavour,
    pub pve: Pve,
    pub controllers: Controllers,
    pub groups: Vec<GroupSpec>,
    /// Made before the groups, which may refer to them.
    pub more_objects: Vec<Value>,
    /// A merge patch for the ProxmoxCluster's spec.
    pub infra_cluster: Value,
    pub addresses: u32,
    /// Further clusters with the same objects, such as `team1`.
    pub neighbours: Vec<String>,
    /// Use real `etcd` and `kube-apiserver`. `LAB_API=real` makes that the default.
    pub real: bool,
    /// A real server for this lab alone, prepared by the caller.
    pub server: Option<Real>,
    /// A PVE to use in place of the simulated one, whose guests the caller then keeps in step with it.
    pub outside_pve: Option<PveAccess>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            flavour: Flavour::Current,
            pve: Pve::reference(),
            controllers: Controllers::default(),
            groups: vec![
                GroupSpec::new(ONE, "pv1-1", 101, 6),
                GroupSpec::new(TWO, "pv1-2", 9101, 12),
            ],
            more_objects: Vec::new(),
            infra_cluster: json!({}),
            addresses: 20,
            neighbours: Vec::new(),
            real: env::var("LAB_API").is_ok_and(|api| api == "real"),
            server: None,
            outside_pve: None,
        }
    }
}

impl Options {
    /// Every object of the lab, in an order in which they can be created.
    pub fn objects(&self) -> Vec<Value> {
        let flavour = self.flavour;
        let pool = (flavour != Flavour::Cappx && !self.controllers.real_managers).then(|| flavour.pool(self.addresses));
        let groups = self.groups.iter().flat_map(|group| flavour.group(group));
        let own = flavour
            .cluster(CLUSTER, &self.infra_cluster)
            .into_iter()
            .chain(pool)
            .chain(flavour.control_plane())
            .chain(self.more_objects.clone())
            .chain(groups);
        let mut objects = Vec::from_iter(own.clone());
        for neighbour in &self.neighbours {
            objects.extend(own.clone().map(|object| copy_for(neighbour, &object)));
        }
        objects
    }
}

pub struct Lab {
    pub kube: Kube,
    pub proxy: Proxy,
    pub endpoints: BTreeMap<String, Endpoint>,
    /// To the first of those endpoints, or to the outside PVE.
    pub pve_access: PveAccess,
    pub(super) pve_urls: Vec<String>,
    embedded: Option<Embedded>,
    real: Option<Real>,
    reusable: bool,
    shared: Arc<Shared>,
    tasks: JoinSet<()>,
    pub dir: TempDir,
}

struct Shared {
    pve: Arc<Mutex<Pve>>,
    controllers: Mutex<Controllers>,
    wake: Notify,
    /// Passes that found nothing to do.
    quiet_passes: AtomicU64,
}

impl Lab {
    /// Returns once the control plane's Node is up, or with real managers at once and with no object.
    pub async fn start(mut options: Options) -> Self {
        let (flavour, reusable, objects) = (options.flavour, options.server.is_none(), options.objects());
        let real = match options.server.take() {
            None if options.real => Some(Real::take(flavour).await),
            given => given,
        };
        let embedded = if real.is_none() {
            Some(Embedded::start(flavour).await)
        } else {
            None
        };
        let kube = Kube::new(
            real.as_ref()
                .map(|real| &real.url)
                .or(embedded.as_ref().map(|embedded| &embedded.url))
                .unwrap(),
            flavour,
        );

        let (authority, hosts) = (
            Authority::new("homelab"),
            Vec::from_iter(options.pve.hosts.keys().cloned()),
        );
        let pve = Arc::new(Mutex::new(options.pve));
        let mut endpoints = BTreeMap::new();
        for host in hosts.into_iter().take(3) {
            let endpoint = Endpoint::start(pve.clone(), &host, authority.issue(&["127.0.0.1", GATEWAY, &host])).await;
            endpoints.insert(host, endpoint);
        }
        let pve_urls = match &options.outside_pve {
            Some(outside) => vec![outside.url.clone()],
            None => endpoints.values().map(|endpoint| endpoint.url.clone()).collect(),
        };
        let pve_access = options.outside_pve.unwrap_or_else(|| PveAccess {
            url: pve_urls[0].clone(),
            token: TOKEN_ID.to_owned(),
            secret: TOKEN_SECRET.to_owned(),
            ca_pem: authority.pem.clone(),
        });
        let real_managers = options.controllers.real_managers;
        let shared = Arc::new(Shared {
            pve,
            controllers: Mutex::new(options.controllers),
            wake: Notify::new(),
            quiet_passes: AtomicU64::new(0),
        });
        let (proxy, dir) = (
            Proxy::start(kube.clone()).await,
            tempfile::Builder::new().prefix("lab-").tempdir().unwrap(),
        );
        let mut lab = Self {
            kube,
            proxy,
            endpoints,
            pve_access,
            pve_urls,
            embedded,
            real,
            reusable,
            shared,
            tasks: JoinSet::new(),
            dir,
        };
        lab.write("pve-ca.pem", &lab.pve_access.ca_pem);
        lab.write("kubeconfig", &Kube::kubeconfig(&lab.proxy.url, "provider"));
        lab.write("admin-kubeconfig", &Kube::kubeconfig(&lab.kube.url, ADMIN_TOKEN));

        for name in &options.neighbours {
            lab.add_namespace(name).await;
        }
        // Real managers must admit each object, and can start only once PVE is up, so their caller makes the cluster.
        if !real_managers {
            for object in objects {
                lab.kube.create(object).await;
            }
        }
        for plural in WATCHED {
            lab.tasks
                .spawn(wake_on_change(lab.kube.clone(), plural, lab.shared.clone()));
        }
        lab.tasks.spawn(drive(lab.kube.clone(), lab.shared.clone()));
        if !real_managers {
            until("the control plane is up", async || {
                lab.kube.get("nodes", "lab1-control-plane").await.is_some()
            })
            .await;
            lab.settle().await;
        }
        lab
    }

    /// A server that has been passed on may have it already.
    pub async fn add_namespace(&self, name: &str) {
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        self.kube.try_write(&Write::create(namespace)).await;
    }

    pub fn pve(&self) -> MutexGuard<'_, Pve> {
        self.shared.wake.notify_one();
        self.shared.pve.lock().unwrap()
    }

    pub fn controllers(&self) -> MutexGuard<'_, Controllers> {
        self.shared.wake.notify_one();
        self.shared.controllers.lock().unwrap()
    }

    /// Stops the stand-ins for good, so that they take no part in a measurement.
    pub async fn freeze(&mut self) {
        self.tasks.shutdown().await;
    }

    /// From now on a VM that starts is a real guest, and no stand-in plays its kubelet.
    pub async fn boot_guests(&mut self, hypervisor: Hypervisor) {
        self.freeze().await;
        self.tasks.spawn(hypervisor.run(self.shared.pve.clone()));
    }

    pub fn path(&self, name: &str) -> String {
        self.dir.path().join(name).to_str().unwrap().to_owned()
    }

    /// Replaces a file in the lab's folder in one step, as the kubelet does a mounted Secret.
    pub fn write(&self, name: &str, contents: &str) -> String {
        let (path, staged) = (PathBuf::from(self.path(name)), self.path("staged"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&staged, contents).unwrap();
        fs::rename(staged, path).unwrap();
        self.path(name)
    }

    pub async fn restart_api_server(&mut self) {
        self.embedded.iter().for_each(Embedded::restart);
        if let Some(real) = &mut self.real {
            real.restart().await;
        }
    }

    /// Waits until the stand-ins have done all that they can do now.
    pub async fn settle(&self) {
        let before = self.shared.quiet_passes.load(Ordering::SeqCst);
        until("the stand-ins rest", async || {
            self.shared.wake.notify_one();
            self.shared.quiet_passes.load(Ordering::SeqCst) >= before + 2
        })
        .await;
    }

    pub fn leave_room_for(&self, host: &str, workers: u64) {
        self.pve().leave_room_for(host, workers);
    }

    pub async fn replicas(&self, group: &str) -> u64 {
        self.kube.get("machinedeployments", group).await.unwrap()["spec"]["replicas"].number()
    }

    pub async fn machines(&self, group: &str) -> Vec<Value> {
        let mut machines = self.kube.list("machines").await;
        machines.retain(|machine| machine["metadata"]["labels"][DEPLOYMENT_LABEL] == group);
        machines
    }

    pub async fn nodes(&self, group: &str) -> Vec<Value> {
        let mut nodes = self.kube.list("nodes").await;
        nodes.retain(|node| node.name().starts_with(&format!("{group}-")));
        nodes
    }

    /// Waits until the group has exactly this many Machines and Nodes, and returns the Nodes.
    pub async fn reach(&self, group: &str, size: usize) -> Vec<Value> {
        until(&format!("{group} has {size} nodes"), async || {
            self.nodes(group).await.len() == size && self.machines(group).await.len() == size
        })
        .await;
        self.settle().await;
        self.nodes(group).await
    }

    pub fn removed(&self) -> Vec<String> {
        self.controllers()
            .removed
            .iter()
            .map(|removed| removed.name.clone())
            .collect()
    }

    pub fn refused(&self) -> Vec<String> {
        self.controllers().refused.values().cloned().collect()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        // Stand-ins that have panicked do nothing more, which would pass a test that expects nothing to happen.
        let mut ended = std::iter::from_fn(|| self.tasks.try_join_next());
        let has_panicked = ended.any(|task| task.is_err_and(|error| error.is_panic()));
        assert!(!has_panicked || std::thread::panicking(), "a stand-in has panicked");
        self.tasks.abort_all();
        if let Some(real) = self.real.take().filter(|_| self.reusable && !std::thread::panicking()) {
            real.pass_on();
        }
    }
}

async fn wake_on_change(kube: Kube, plural: &str, shared: Arc<Shared>) {
    loop {
        if let Ok(mut watch) = kube
            .request("GET", &format!("{}?watch=true", kube.flavour.list_path(plural)))
            .send()
            .await
        {
            while let Ok(Some(_)) = watch.chunk().await {
                shared.wake.notify_one();
            }
        }
        time::sleep(IDLE_PASS).await;
    }
}

async fn drive(kube: Kube, shared: Arc<Shared>) {
    'passes: loop {
        let _ = time::timeout(IDLE_PASS, shared.wake.notified()).await;
        let mut objects = BTreeMap::new();
        for plural in WATCHED {
            let Some(list) = kube.try_list(plural).await else {
                continue 'passes;
            };
            objects.insert(plural, list.into_iter().map(Arc::new).collect());
        }
        let view = View {
            flavour: kube.flavour,
            objects,
            now: Timestamp::now(),
        };
        let (cloning, writes) = {
            let (mut controllers, mut pve) = (shared.controllers.lock().unwrap(), shared.pve.lock().unwrap());
            (pve.tick(view.now), controllers.pass(&view, &mut pve))
        };
        for write in &writes {
            let (code, reply) = kube.try_write(write).await;
            assert!(
                code != 400 && code != 422,
                "the stand-in's {} of {}{} is invalid: {}",
                write.method,
                write.plural,
                write.tail,
                reply["message"]
            );
        }
        if cloning {
            time::sleep(Duration::from_millis(20)).await;
            shared.wake.notify_one();
        } else if writes.is_empty() {
            shared.quiet_passes.fetch_add(1, Ordering::SeqCst);
        }
    }
}
