//! A small `World` to start from, and short ways to edit it.

use std::{fmt::Debug, sync::Arc};

use jiff::Timestamp;

pub use std::time::Duration;

pub use crate::model::{
    base::{ids::*, labels::*, limit_name::LimitName, units::Bytes},
    capacity::evaluation::{Limit, LimitState},
    groups::{
        group::NodeGroup,
        verdict::{Evidence, Occasion},
    },
    observed::{
        admission::AdmissionRule, annotations::*, bootstrap::*, infrastructure::*, inventory::*, node::*, objects::*,
        policy::*, privileges::Privileges, pve::*, removals::*, table::Table, world::World,
    },
    snapshot::Snapshot,
};

pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// What is special about a case, the edit that brings it about, and what is expected then.
pub type Case<T> = (&'static str, fn(&mut World), T);

/// Applies each case's edit to a copy of `start`, and compares the answer with the case's.
#[track_caller]
pub fn check<T: Debug, A: Debug + PartialEq<T>>(start: &World, answer: impl Fn(&World) -> A, cases: &[Case<T>]) {
    for (name, edit, expected) in cases {
        let mut world = start.clone();
        edit(&mut world);
        assert_eq!(answer(&world), *expected, "{name}");
    }
}

pub fn ago(seconds: u64) -> Timestamp {
    NOW - Duration::from_secs(seconds)
}

pub const fn gib(count: u64) -> Bytes {
    Bytes::gib(count)
}

pub fn key(name: &str) -> ObjectKey {
    ObjectKey::namespaced("default", name)
}

/// Every object's UID is its name.
pub fn meta(name: &str) -> ObjectMeta {
    ObjectMeta {
        key: key(name),
        uid: name.into(),
        created: ago(600),
        ..ObjectMeta::default()
    }
}

fn owned(name: &str, owner: &str) -> ObjectMeta {
    ObjectMeta {
        owner: Some(owner.into()),
        ..meta(name)
    }
}

pub fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs
        .iter()
        .map(|(key, value)| (key.to_string(), value.to_string()))
        .collect()
}

pub fn pve_error(kind: ErrorKind) -> PveError {
    PveError {
        kind,
        message: "injected".into(),
    }
}

pub fn outage(cause: OutageCause) -> Outage {
    Outage {
        cause,
        message: "injected".into(),
    }
}

fn reading<T>(value: T) -> Reading<T> {
    let mut reading = Reading::default();
    reading.record(ago(1), Ok(value));
    reading
}

fn insert<T>(table: &mut Table<T>, key: ObjectKey, object: T) {
    table.insert(key, Arc::new(object));
}

pub fn edit<'a, T: Clone>(table: &'a mut Table<T>, key: &ObjectKey) -> &'a mut T {
    Arc::make_mut(table.get_mut(key).unwrap_or_else(|| panic!("there is no {}", key.name)))
}

/// How far a Machine has come.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Stage {
    /// The provider has not admitted it yet.
    Requested,
    /// PVE lists a nameless, locked guest of 512 MiB.
    Cloning,
    /// The guest has its name, and its template's memory and disk.
    Cloned,
    /// The VM has its own size and address, and runs.
    Running,
    Joined,
}

impl World {
    /// Cluster `lab1` on the empty hosts `pv1` and `pv2`, with 50 addresses and no reserves, all read a second ago.
    pub fn example() -> Self {
        let mut policy = Policy::new("lab1", "default");
        policy.defaults.memory_reserve = Bytes::ZERO;
        policy.defaults.storage_reserve = Reserve::Size(Bytes::ZERO);
        let mut world = Self::new(policy, NOW);
        world.inventory.synced.extend(Kind::ALL);
        world.add_cluster("lab1");

        let everything = ["VM.Audit", "Sys.Audit", "Datastore.Audit", "SDN.Audit", "Mapping.Audit"]
            .map(|name| (name.to_owned(), true));
        let granted = [("/".to_owned(), everything.into())].into();
        world.pve.privileges = reading(Privileges {
            granted,
            ..Privileges::default()
        });
        world.pve.resources = reading(Resources::default());
        world.pve.quorum = reading(Quorum::Cluster { quorate: true });
        world.pve.maintenance = reading(Default::default());
        world.pve.ha_resources = reading(Default::default());
        world.pve.replicated = reading(Default::default());
        world.notes.control_plane = ControlPlane::Hosted;
        world.add_host("pv1", 101);
        world.add_host("pv2", 102);
        world
    }

    /// The example with the group `a` on `pv1`, whose replicas have these Machines, named `a-1` and so on.
    pub fn with_machines(stages: &[Stage]) -> Self {
        let mut world = Self::example();
        world.add_group("a", &["pv1"]);
        for stage in stages {
            world.grow("a", *stage);
        }
        world
    }

    pub fn add_cluster(&mut self, name: &str) {
        let inventory = &mut self.inventory;
        let cluster = Cluster {
            meta: meta(name),
            proxmox_cluster: Some(key(name)),
            control_plane: Some(ControlPlaneRef::default()),
            ..Cluster::default()
        };
        insert(&mut inventory.clusters, key(name), cluster);
        let pools = [(
            None,
            PerFamily {
                ipv4: Some(IpPoolRef::InCluster(key(name))),
                ipv6: None,
            },
        )]
        .into();
        insert(
            &mut inventory.proxmox_clusters,
            key(name),
            ProxmoxCluster {
                meta: meta(name),
                pools,
                ..ProxmoxCluster::default()
            },
        );
        let addresses = Some(AddressCounts { total: 50, free: 50 });
        insert(
            &mut inventory.ip_pools,
            key(name),
            IpPool {
                meta: meta(name),
                addresses,
            },
        );
    }

    /// 25 GiB, 8 CPUs, the stores `local-lvm` (500 GiB), `ceph` (shared, 1,000 GiB) and `local` (for ISO images), the
    /// bridge `vmbr0`, and a template with 1 GiB of memory and 10 GiB on `local-lvm`.
    pub fn add_host(&mut self, name: &str, template: u32) {
        let store = |name: &str, size, shared| Store {
            name: name.into(),
            plugin: if shared { "rbd" } else { "lvmthin" }.into(),
            active: true,
            shared,
            total: gib(size),
            available: gib(size),
            holds_disks: true,
            holds_isos: false,
        };
        let stores = vec![store("local-lvm", 500, false), store("ceph", 1000, true)];
        let bridge = Bridge {
            name: "vmbr0".into(),
            kind: BridgeKind::Linux,
            active: true,
            vlan_aware: true,
            ports: vec!["eno1".into()],
            vlans: Vec::new(),
        };
        let readings = HostReadings {
            usage: reading(HostUsage {
                total: gib(25),
                cpus: 8,
                ..HostUsage::default()
            }),
            storage: reading(Storage {
                stores: stores.clone(),
                ..Storage::default()
            }),
            bridges: reading(vec![bridge]),
            stale_mappings: reading(Default::default()),
            ..HostReadings::default()
        };
        self.pve.hosts.insert(name.into(), readings);
        let isos = Store {
            holds_disks: false,
            holds_isos: true,
            ..store("local", 100, false)
        };
        let member = ClusterHost {
            stores: [stores, vec![isos]].concat(),
            ..ClusterHost::default()
        };
        self.resources().hosts.insert(name.into(), member);

        self.add_guest(
            name,
            template,
            Guest {
                template: true,
                memory: gib(1),
                ..Guest::default()
            },
        );
        self.resources().templates.push(template);
        let disks = vec![Disk {
            key: "scsi0".into(),
            store: "local-lvm".into(),
            size: gib(10),
            is_cloud_init: false,
        }];
        let config = VmConfig {
            template: true,
            memory: gib(1),
            sockets: 1,
            cores: 1,
            disks,
            has_boot_order: true,
            ..VmConfig::default()
        };
        self.pve.templates.insert(
            TemplateId {
                host: name.into(),
                vmid: template,
            },
            reading(config),
        );
    }

    /// Puts a guest in its host's list and in the cluster's, in place of any with that id.
    pub fn add_guest(&mut self, host: &str, vmid: u32, guest: Guest) {
        self.remove_guest(vmid);
        let row = GuestRow {
            host: host.into(),
            name: Some(guest.name.clone()),
            memory: Some(guest.memory),
            ..GuestRow::default()
        };
        self.resources().guests.insert(vmid, row);
        let state = VmState {
            name: guest.name.clone(),
            ..VmState::default()
        };
        self.pve.vms.insert(vmid, reading(state));
        self.usage(host).guests.insert(vmid, guest);
    }

    pub fn remove_guest(&mut self, vmid: u32) -> Option<Guest> {
        let host = self.resources().guests.remove(&vmid)?.host;
        self.usage(&host).guests.remove(&vmid)
    }

    pub fn migrate(&mut self, vmid: u32, host: &str) {
        let guest = self.remove_guest(vmid).unwrap();
        self.add_guest(host, vmid, guest);
    }

    /// Adds a stopped guest that leaves this much of a host's memory reservable.
    pub fn leave(&mut self, host: &str, left: Bytes) {
        let memory = AdmissionRule::default().reservable(self.usage(host)) - left;
        let vmid = self.free_vmid(500);
        self.add_guest(
            host,
            vmid,
            Guest {
                name: "database".into(),
                memory,
                ..Guest::default()
            },
        );
    }

    /// An empty group of up to 20 workers with 2 vCPUs, 2 GiB and a 20 GiB disk, from its first host's template. Its
    /// MachineDeployment and its ProxmoxMachineTemplate have this name, and its MachineSet is `<name>-set`.
    pub fn add_group(&mut self, name: &str, hosts: &[&str]) {
        let template = self
            .pve
            .templates
            .keys()
            .find(|id| &*id.host == hosts[0])
            .unwrap()
            .clone();
        let spec = ProxmoxMachineSpec {
            sockets: Some(1),
            cores: Some(2),
            memory: Some(gib(2)),
            boot_volume: Some(BootVolume {
                disk: "scsi0".into(),
                size: gib(20),
            }),
            source: VmSource::Template(template),
            hosts: HostChoice::Allowed(hosts.iter().map(|host| (*host).into()).collect()),
            nics: vec![Nic {
                bridge: "vmbr0".into(),
                ..Nic::default()
            }],
            nic_keys: vec!["net0".into()],
            uses_cluster_pool: PerFamily { ipv4: true, ipv6: true },
            ..ProxmoxMachineSpec::default()
        };
        let template_spec = MachineTemplateSpec {
            infrastructure: Some(ObjectRef {
                kind: "ProxmoxMachineTemplate".into(),
                key: key(name),
            }),
            ..MachineTemplateSpec::default()
        };
        let set_name = format!("{name}-set");
        let set = MachineSet {
            meta: owned(&set_name, name),
            observed: true,
            template_spec: template_spec.clone(),
            ..MachineSet::default()
        };
        let deployment = MachineDeployment {
            meta: meta(name),
            observed: true,
            cluster: key("lab1"),
            annotations: labels(&[(MAX_SIZE, "20")]),
            template_spec,

            ..MachineDeployment::default()
        };
        let inventory = &mut self.inventory;
        insert(
            &mut inventory.proxmox_machine_templates,
            key(name),
            ProxmoxMachineTemplate {
                meta: meta(name),
                spec,
                ..ProxmoxMachineTemplate::default()
            },
        );
        insert(&mut inventory.machine_sets, key(&set_name), set);
        insert(&mut inventory.machine_deployments, key(name), deployment);
    }

    /// Sets `replicas`, as Cluster API has it once it has passed the change on.
    pub fn scale(&mut self, group: &str, replicas: u32) {
        self.deployment(group).replicas = replicas;
        self.machine_set(group).replicas = replicas;
    }

    /// Adds a replica and its Machine.
    pub fn grow(&mut self, group: &str, stage: Stage) {
        let replicas = self.deployment(group).replicas;
        self.scale(group, replicas + 1);
        self.add_machine(group, stage);
    }

    /// Adds a Machine on the group's first host, named `<group>-1` and so on. The first VMID is 1001.
    pub fn add_machine(&mut self, group: &str, stage: Stage) {
        let mut names = (1..).map(|number| format!("{group}-{number}"));
        let name = names.find(|name| !self.inventory.machines.contains_key(&key(name)));
        self.add_named_machine(group, name.unwrap(), stage);
    }

    /// A joined Machine that was made just now, with a name that none has had. Returns that name.
    pub fn add_new_machine(&mut self, group: &str) -> String {
        self.autoscaler.scans += 1;
        let name = format!("{group}-new{}", self.autoscaler.scans);
        self.add_named_machine(group, name.clone(), Stage::Joined);
        self.machine(&name).meta.created = NOW;
        name
    }

    /// It has gone, with all that it had.
    pub fn destroy(&mut self, machine: &str) {
        self.inventory.machines.remove(&key(machine));
        self.inventory.ip_address_claims.remove(&key(machine));
        self.inventory.nodes.remove(&ObjectKey::cluster_scoped(machine));
        let vm = self.inventory.proxmox_machines.remove(&key(machine)).unwrap();
        vm.vmid.map(|vmid| self.remove_guest(vmid));
    }

    fn add_named_machine(&mut self, group: &str, name: String, stage: Stage) {
        let cluster = self.deployment(group).cluster.clone();
        let spec = Arc::new(self.spec(group).clone());
        let machine = Machine {
            meta: owned(&name, &format!("{group}-set")),
            cluster,
            proxmox_machine: Some(key(&name)),
            ..Machine::default()
        };
        insert(&mut self.inventory.machines, key(&name), machine);
        insert(
            &mut self.inventory.proxmox_machines,
            key(&name),
            ProxmoxMachine {
                meta: meta(&name),
                spec,
                ..ProxmoxMachine::default()
            },
        );
        if stage >= Stage::Cloning {
            self.add_vm(&name, stage);
        }
        if stage == Stage::Joined {
            self.add_node(&name);
        }
    }

    fn add_vm(&mut self, name: &str, stage: Stage) {
        let spec = self.proxmox_machine(name).spec.clone();
        let (HostChoice::Allowed(hosts), VmSource::Template(template)) = (&spec.hosts, &spec.source) else {
            panic!("{name} needs allowedNodes and a template");
        };
        let vmid = self.free_vmid(1001);
        let blank = Guest {
            name: name.into(),
            vcpus: 2,
            ..Guest::default()
        };
        let guest = match stage {
            Stage::Cloning => Guest {
                name: format!("VM {vmid}"),
                being_made: true,
                memory: DEFAULT_MEMORY,
                ..blank
            },
            Stage::Cloned => Guest {
                memory: self.template(&template.host).memory,
                disk: gib(10),
                ..blank
            },
            _ => Guest {
                running: true,
                memory: spec.memory.unwrap(),
                disk: gib(20),
                ..blank
            },
        };
        self.add_guest(if guest.being_made { &template.host } else { &hosts[0] }, vmid, guest);

        let machine = self.proxmox_machine(name);
        machine.vmid = Some(vmid);
        machine.host = Some(hosts[0].clone());
        if stage >= Stage::Running {
            machine.provider_id = Some(format!("proxmox://00000000-0000-4000-8000-{vmid:012}").into());
            machine.provisioned = true;
            machine.provisioned_seen = Some(ago(60));
            let bound_to = Some(IpPoolRef::InCluster(self.machine(name).cluster.clone()));
            let claim = IpAddressClaim {
                meta: owned(name, name),
                bound_to,
            };
            insert(&mut self.inventory.ip_address_claims, key(name), claim);
        }
    }

    /// Lets a running Machine join.
    pub fn add_node(&mut self, name: &str) {
        let key = ObjectKey::cluster_scoped(name);
        let node = Node {
            meta: ObjectMeta {
                key: key.clone(),
                ..meta(name)
            },
            provider_id: self.proxmox_machine(name).provider_id.clone(),
            ready: true,
            was_ready: true,
            capacity: Arc::new(labels(&[("cpu", "2"), ("memory", "1963Mi"), ("pods", "110")])),
            allocatable: Arc::new(labels(&[("cpu", "2"), ("memory", "1863Mi"), ("pods", "110")])),
            ..Node::default()
        };
        insert(&mut self.inventory.nodes, key, node);
        self.machine(name).node_ref = Some(name.into());
    }

    pub fn remove_node(&mut self, name: &str) {
        self.inventory.nodes.remove(&ObjectKey::cluster_scoped(name)).unwrap();
    }

    /// The provider gives a Machine up.
    pub fn fail(&mut self, name: &str) {
        self.proxmox_machine(name).failure = Some(Failure {
            code: FailureCode::InsufficientMemory,
            message: "no room".into(),
        });
    }

    /// The state after both writes of a removal, before Cluster API has deleted anything.
    pub fn begin_removal(&mut self, group: &str, name: &str) {
        self.machine(name).delete_annotation = Some(DeleteAnnotation::Ours(ago(2)));
        self.deployment(group).pending_removals.machines.insert(name.into());
        let replicas = self.deployment(group).replicas;
        self.scale(group, replicas - 1);
    }

    /// Changes the Machine template, so that the MachineSet is outdated.
    pub fn begin_rollout(&mut self, group: &str) {
        self.deployment(group).template_spec.version = Some("v1.35.0".into());
    }

    pub fn annotate(&mut self, group: &str, key: &str, value: &str) {
        self.deployment(group).annotations.insert(key.into(), value.into());
    }

    pub fn revoke(&mut self, privilege: &str) {
        for granted in self.pve.privileges.get_mut().unwrap().granted.values_mut() {
            granted.remove(privilege);
        }
    }

    pub fn set_offline(&mut self, host: &str) {
        self.resources().hosts.get_mut(host).unwrap().offline = true;
    }

    fn free_vmid(&mut self, from: u32) -> u32 {
        (from..)
            .find(|vmid| !self.resources().guests.contains_key(vmid))
            .unwrap()
    }
}

/// Each part of the world, to edit.
impl World {
    pub fn cluster(&mut self) -> &mut Cluster {
        edit(&mut self.inventory.clusters, &key("lab1"))
    }

    pub fn proxmox_cluster(&mut self) -> &mut ProxmoxCluster {
        edit(&mut self.inventory.proxmox_clusters, &key("lab1"))
    }

    pub fn ip_pool(&mut self) -> &mut IpPool {
        edit(&mut self.inventory.ip_pools, &key("lab1"))
    }

    pub fn deployment(&mut self, group: &str) -> &mut MachineDeployment {
        edit(&mut self.inventory.machine_deployments, &key(group))
    }

    pub fn machine_set(&mut self, group: &str) -> &mut MachineSet {
        edit(&mut self.inventory.machine_sets, &key(&format!("{group}-set")))
    }

    pub fn spec(&mut self, group: &str) -> &mut ProxmoxMachineSpec {
        &mut edit(&mut self.inventory.proxmox_machine_templates, &key(group)).spec
    }

    pub fn machine(&mut self, name: &str) -> &mut Machine {
        edit(&mut self.inventory.machines, &key(name))
    }

    pub fn proxmox_machine(&mut self, name: &str) -> &mut ProxmoxMachine {
        edit(&mut self.inventory.proxmox_machines, &key(name))
    }

    pub fn node(&mut self, name: &str) -> &mut Node {
        edit(&mut self.inventory.nodes, &ObjectKey::cluster_scoped(name))
    }

    pub fn resources(&mut self) -> &mut Resources {
        self.pve.resources.get_mut().unwrap()
    }

    pub fn cluster_host(&mut self, host: &str) -> &mut ClusterHost {
        self.resources().hosts.get_mut(host).unwrap()
    }

    /// A store as the cluster's list has it.
    pub fn listed_store(&mut self, host: &str, name: &str) -> &mut Store {
        self.cluster_host(host)
            .stores
            .iter_mut()
            .find(|store| store.name == name)
            .unwrap()
    }

    pub fn readings(&mut self, host: &str) -> &mut HostReadings {
        self.pve.hosts.get_mut(host).unwrap()
    }

    pub fn usage(&mut self, host: &str) -> &mut HostUsage {
        self.readings(host).usage.get_mut().unwrap()
    }

    pub fn storage(&mut self, host: &str) -> &mut Storage {
        self.readings(host).storage.get_mut().unwrap()
    }

    pub fn store(&mut self, host: &str, name: &str) -> &mut Store {
        self.storage(host)
            .stores
            .iter_mut()
            .find(|store| store.name == name)
            .unwrap()
    }

    pub fn guest(&mut self, vmid: u32) -> &mut Guest {
        let host = self.resources().guests[&vmid].host.clone();
        self.usage(&host).guests.get_mut(&vmid).unwrap()
    }

    pub fn row(&mut self, vmid: u32) -> &mut GuestRow {
        self.resources().guests.get_mut(&vmid).unwrap()
    }

    pub fn vm_state(&mut self, vmid: u32) -> &mut VmState {
        self.pve.vms.get_mut(&vmid).unwrap().get_mut().unwrap()
    }

    pub fn template(&mut self, host: &str) -> &mut VmConfig {
        let (_, config) = self.pve.templates.iter_mut().find(|(id, _)| &*id.host == host).unwrap();
        config.get_mut().unwrap()
    }
}

/// What the model makes of it.
impl World {
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::build(self.clone())
    }

    pub fn group(&self, name: &str) -> NodeGroup {
        self.snapshot().group(&GroupId::new("default", name)).unwrap().clone()
    }

    pub fn limit(&self, group: &str, name: LimitName) -> Limit {
        self.group(group)
            .limits
            .into_iter()
            .find(|limit| limit.name == name)
            .unwrap()
    }
}
