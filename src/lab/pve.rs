//! A simulated Proxmox VE cluster.

mod access;
mod actions;
mod config;
mod devices;
mod network;
mod qemu;
mod reads;
mod server;
mod storage;
mod writes;

use std::{collections::BTreeMap, time::Duration};

pub use actions::CloneOrder;
use axum::body::Bytes;
pub use devices::Device;
use jiff::Timestamp;
pub use network::{Bridge, BridgeState, Vnet, VnetState};
pub use qemu::Hypervisor;
pub use server::{Endpoint, Mode};
pub use storage::Store;

use super::GIB;

pub const TOKEN_ID: &str = "autoscaler@pve!lab";
pub const TOKEN_SECRET: &str = "5ec2e7a1-0000-4000-8000-000000000001";

/// Where booted guests reach the lab: their gateway, and PVE.
pub const GATEWAY: &str = "192.0.2.1";

/// A status code, and the reason that PVE puts in the status line.
pub type Failure = (u16, String);

#[derive(Clone)]
pub struct Pve {
    /// The major version, which shapes the replies.
    pub version: u8,
    pub hosts: BTreeMap<String, Host>,
    pub guests: BTreeMap<u32, Guest>,
    /// PCI mappings, by name.
    pub mappings: BTreeMap<String, Vec<Device>>,
    pub vnets: BTreeMap<String, Vnet>,
    /// By name: their members, as PVE writes them.
    pub ha_groups: BTreeMap<&'static str, &'static str>,
    /// Votes beyond the hosts' own.
    pub qdevice: bool,
    /// It names the cluster, and its hosts' certificates follow from it.
    pub name: &'static str,
    /// What runs apart from clones: its host, its type and its guest.
    pub tasks: Vec<(&'static str, &'static str, u32)>,
    pub secret: String,
    /// Further tokens, which have the same secret and the same rights.
    pub other_tokens: Vec<String>,
    /// The content of the ISO images that were uploaded, by file name.
    pub uploads: BTreeMap<String, Bytes>,
    /// What the token may do on `/`.
    pub privileges: Vec<&'static str>,
    /// Guests on which the token has `NoAccess`.
    pub denied: Vec<u32>,
    /// Paths on which the token's user has an unrelated role, which replaces the inherited one.
    pub other_roles: Vec<String>,
    /// Paths on which somebody else has a role, which takes nothing from the token.
    pub strangers_roles: Vec<String>,
    /// How long each stage of a clone takes.
    pub stage: Duration,
    /// Answers to give instead, by the end of the path, with or without its query.
    pub canned: BTreeMap<String, Canned>,
    /// How long an answer takes, by the end of the path. The empty text matches every call.
    pub latency: BTreeMap<String, Duration>,
    pub requests: Vec<String>,
    /// The most requests that any one host has had open at once.
    pub most_concurrent: usize,
    open: BTreeMap<String, usize>,
    /// The guests as last broadcast, which is what `/cluster/resources` describes.
    broadcast: (Timestamp, BTreeMap<u32, Guest>),
    /// Why each failed task did, by its id.
    failed_tasks: BTreeMap<String, String>,
    serial: u64,
}

#[derive(Clone)]
pub enum Canned {
    Body(String),
    Redirect(String),
    Fail(Failure),
    /// The first half of the true reply.
    Garbled,
    Hang,
}

#[derive(Clone)]
pub struct Host {
    pub online: bool,
    pub maintenance: bool,
    /// Cut off from the other hosts, though it still answers.
    pub isolated: bool,
    pub cpus: u64,
    pub memory: u64,
    /// Memory that no guest accounts for.
    pub own_use: u64,
    /// The size to which ZFS cache grows while guests leave it room.
    pub zfs_cache: u64,
    pub stores: BTreeMap<String, Store>,
    pub bridges: BTreeMap<String, Bridge>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Guest {
    pub name: String,
    pub host: String,
    pub container: bool,
    pub template: bool,
    pub started: Option<Timestamp>,
    /// It has been told to stop, and runs until the next tick.
    pub stopping: bool,
    pub lock: Option<&'static str>,
    /// It is an HA resource.
    pub ha: bool,
    /// It has a replication job.
    pub replicated: bool,
    /// Its process is there, and its CPUs stand still.
    pub paused: bool,
    pub memory: u64,
    pub cores: u64,
    pub sockets: u64,
    /// A container's `cpulimit`, set in place of `cores`. Its host lists it as `cpus`, and as a string.
    pub cpulimit: Option<&'static str>,
    pub store: String,
    pub disk: u64,
    pub bridge: String,
    pub vlan: Option<u64>,
    pub tags: String,
    pub uuid: String,
    /// Made for a Machine, so that a kubelet runs in it.
    pub is_node: bool,
    /// Its configuration has been changed through the API.
    pub configured: bool,
    /// Further configuration keys, as they were set.
    pub extra: BTreeMap<String, serde_json::Value>,
    pub cloning: Option<actions::Cloning>,
    /// As it was at each, by name.
    pub snapshots: BTreeMap<String, Guest>,
}

impl Guest {
    pub fn stopped(name: &str, host: &str, memory: u64) -> Self {
        let (name, host, store, bridge) = (
            name.to_owned(),
            host.to_owned(),
            "local-lvm".to_owned(),
            "vmbr0".to_owned(),
        );
        Self {
            name,
            host,
            memory,
            store,
            bridge,
            cores: 1,
            sockets: 1,
            disk: 4 * GIB,
            ..Self::default()
        }
    }

    pub fn running(name: &str, host: &str, memory: u64) -> Self {
        Self {
            started: Some(Timestamp::UNIX_EPOCH),
            ..Self::stopped(name, host, memory)
        }
    }

    pub fn template(host: &str) -> Self {
        Self {
            template: true,
            tags: "k8s;ubuntu".to_owned(),
            ..Self::stopped("ubuntu-k8s", host, GIB)
        }
    }

    /// A fresh node has touched only half of what it was promised.
    fn resident(&self) -> u64 {
        self.started
            .map_or(0, |_| if self.is_node { self.memory / 2 } else { self.memory })
    }
}

impl Host {
    pub fn new(cpus: u64, memory: u64) -> Self {
        let stores = [("local", Store::for_isos()), ("local-lvm", Store::thin(800 * GIB))];
        Self {
            online: true,
            maintenance: false,
            isolated: false,
            cpus,
            memory,
            own_use: GIB * 3 / 2,
            zfs_cache: 0,
            stores: stores.map(|(name, store)| (name.to_owned(), store)).into(),
            bridges: [("vmbr0".to_owned(), Bridge::default())].into(),
        }
    }

    pub fn store(&mut self, name: &str) -> &mut Store {
        self.stores.get_mut(name).unwrap()
    }

    pub fn bridge(&mut self, name: &str) -> &mut Bridge {
        self.bridges.get_mut(name).unwrap()
    }

    /// The memory that no guest can have. OpenZFS keeps at least a thirty-second of the host's for its cache.
    fn unyielding(&self) -> u64 {
        self.own_use + self.zfs_cache.min(self.memory / 32)
    }
}

impl Pve {
    /// Adds a stopped guest that leaves CAPMOX room for this many workers on a host, and half of one more. Returns its id.
    pub fn leave_room_for(&mut self, host: &str, workers: u64) -> u32 {
        let counted: u64 = self
            .on(host)
            .filter(|(_, guest)| !guest.template)
            .map(|(_, guest)| guest.memory)
            .sum();
        let size = ((self.hosts[host].memory - counted) / GIB - workers * 2 - 1) * GIB;
        let vmid = (500..).find(|vmid| !self.guests.contains_key(vmid)).unwrap();
        self.guests.insert(vmid, Guest::stopped("old-database", host, size));
        vmid
    }

    /// The reference lab, `homelab`.
    pub fn reference() -> Self {
        let hosts = [
            ("pv1-1", Host::new(16, 31_353_262_080)),
            ("pv1-2", Host::new(12, 43_916_042_240)),
        ];
        Self {
            version: 9,
            hosts: hosts.map(|(name, host)| (name.to_owned(), host)).into(),
            guests: [(101, Guest::template("pv1-1")), (9101, Guest::template("pv1-2"))].into(),
            mappings: BTreeMap::new(),
            vnets: BTreeMap::new(),
            ha_groups: BTreeMap::new(),
            qdevice: false,
            name: "homelab",
            tasks: Vec::new(),
            secret: TOKEN_SECRET.to_owned(),
            other_tokens: Vec::new(),
            uploads: BTreeMap::new(),
            privileges: vec!["Sys.Audit", "VM.Audit", "Datastore.Audit", "SDN.Audit", "Mapping.Audit"],
            denied: Vec::new(),
            other_roles: Vec::new(),
            strangers_roles: Vec::new(),
            stage: Duration::ZERO,
            canned: BTreeMap::new(),
            latency: BTreeMap::new(),
            requests: Vec::new(),
            most_concurrent: 0,
            open: BTreeMap::new(),
            broadcast: Default::default(),
            failed_tasks: BTreeMap::new(),
            serial: 0,
        }
    }

    pub fn host(&mut self, name: &str) -> &mut Host {
        self.hosts.get_mut(name).unwrap()
    }

    pub fn guest(&mut self, vmid: u32) -> &mut Guest {
        self.guests.get_mut(&vmid).unwrap()
    }

    pub fn on(&self, host: &str) -> impl Iterator<Item = (&u32, &Guest)> {
        self.guests.iter().filter(move |(_, guest)| guest.host == host)
    }

    pub fn is_quorate(&self) -> bool {
        let votes =
            self.hosts.values().filter(|host| host.online && !host.isolated).count() + usize::from(self.qdevice);
        votes * 2 > self.hosts.len() + usize::from(self.qdevice)
    }

    /// A host's memory in use, and how much of that is ZFS cache.
    fn memory_use(&self, name: &str) -> (u64, u64) {
        let host = &self.hosts[name];
        let resident: u64 = self.on(name).map(|(_, guest)| guest.resident()).sum();
        let without_cache = host.memory.min(host.own_use + resident);
        let cache = host.zfs_cache.min(host.memory - without_cache);
        (without_cache + cache, cache)
    }
}
