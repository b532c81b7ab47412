//! The cache of Kubernetes objects, and the changes that keep it current.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use super::{
    annotations::FIELD_MANAGER,
    bootstrap::BootstrapTemplate,
    claims::{CLAIMS_LEASE, Claims},
    host_states::{HOSTS_CONFIG_MAP, HostStates},
    infrastructure::{ProxmoxCluster, ProxmoxMachine, ProxmoxMachineTemplate},
    neighbours::NeighbourSight,
    never_joined::NeverJoined,
    node::Node,
    objects::{Cluster, IpAddressClaim, IpPool, Machine, MachineDeployment, MachineSet, ObjectMeta, ReplicasReset},
    pool::MachineRule,
    table::Table,
    volumes::{Volume, VolumeClaim},
};
use crate::model::base::{ids::ObjectKey, units::age};

/// How long a reset of `replicas` by another manager is remembered.
pub const RESET_MEMORY: Duration = Duration::from_secs(3600);

/// cluster-autoscaler asks about a group for some minutes after it was last listed, and NOT_FOUND would abort its loop.
const DEPARTURE_MEMORY: Duration = Duration::from_secs(300);

/// Declares each kind once, and from that its variant of [`Kind`] and [`Object`] and its table in the [`Inventory`].
macro_rules! kinds {
    ($($kind:ident($object:ty) in $table:ident,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Kind { $($kind,)+ }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$kind,)+];
        }

        #[derive(Clone, Debug)]
        pub enum Object { $($kind(Arc<$object>),)+ }

        impl Object {
            pub fn meta(&self) -> &ObjectMeta {
                match self { $(Self::$kind(object) => &object.meta,)+ }
            }
        }

        /// Everything in the cluster's namespace, the workload cluster's Nodes and volumes, and what we see of other namespaces.
        #[derive(Clone, Debug, Default)]
        pub struct Inventory {
            $(pub $table: Table<$object>,)+
            /// Kinds that have been listed, or found to be unavailable.
            pub synced: BTreeSet<Kind>,
            /// Kinds whose table is not being kept current.
            pub unavailable: BTreeMap<Kind, Outage>,
            /// Kinds that were listed, and when their watch then failed.
            lost: BTreeMap<Kind, Timestamp>,
            pub never_joined: NeverJoined,
            pub neighbours: NeighbourSight,
            /// As `unavailable`, for the other namespaces.
            pub unavailable_elsewhere: BTreeMap<Kind, Outage>,
            /// Host groups that are gone, and when we noticed.
            departed: BTreeMap<ObjectKey, Timestamp>,
            /// ProxmoxMachines that are gone, and when we noticed. An older reading of PVE still lists their VMs.
            departed_machines: BTreeMap<ObjectKey, Timestamp>,
            /// When each MachineDeployment was last read or written directly, not through its watch.
            touched: BTreeMap<ObjectKey, Timestamp>,
        }

        impl Inventory {
            /// Returns whether the table changed.
            fn store(&mut self, object: Object) -> bool {
                match object {
                    $(Object::$kind(object) => self.$table.put(object.meta.key.clone(), object),)+
                }
            }

            pub(super) fn add_tables_of(&mut self, other: &Self) {
                self.departed_machines.extend(other.departed_machines.clone());
                $(self.$table.add_all(&other.$table);)+
            }

            /// Drops the objects that `keep` rejects.
            pub fn retain(&mut self, kind: Kind, mut keep: impl FnMut(&ObjectMeta) -> bool) {
                match kind { $(Kind::$kind => self.$table.retain(|_, object| keep(&object.meta)),)+ }
            }

            /// Leaves alone a later object that has taken the name.
            fn remove(&mut self, kind: Kind, gone: &ObjectMeta) -> bool {
                match kind {
                    $(Kind::$kind => {
                        let is_the_same = self.$table.get(&gone.key).is_some_and(|known| known.meta.uid == gone.uid);
                        is_the_same && self.$table.remove(&gone.key).is_some()
                    })+
                }
            }
        }
    };
}

kinds! {
    Cluster(Cluster) in clusters,
    MachineDeployment(MachineDeployment) in machine_deployments,
    MachineSet(MachineSet) in machine_sets,
    Machine(Machine) in machines,
    ProxmoxCluster(ProxmoxCluster) in proxmox_clusters,
    ProxmoxMachineTemplate(ProxmoxMachineTemplate) in proxmox_machine_templates,
    ProxmoxMachine(ProxmoxMachine) in proxmox_machines,
    Node(Node) in nodes,
    Volume(Volume) in volumes,
    VolumeClaim(VolumeClaim) in volume_claims,
    KubeadmTemplate(BootstrapTemplate) in kubeadm_templates,
    TalosTemplate(BootstrapTemplate) in talos_templates,
    Rke2Template(BootstrapTemplate) in rke2_templates,
    K3sTemplate(BootstrapTemplate) in k3s_templates,
    K0sTemplate(BootstrapTemplate) in k0s_templates,
    IpPool(IpPool) in ip_pools,
    GlobalIpPool(IpPool) in global_ip_pools,
    IpAddressClaim(IpAddressClaim) in ip_address_claims,
    HealthCheck(MachineRule) in health_checks,
    DrainRule(MachineRule) in drain_rules,
    HostStates(HostStates) in host_states,
    Claims(Claims) in claims,
}

impl Kind {
    /// Whether we can work without it.
    pub fn is_optional(self) -> bool {
        self.is_bootstrap_template()
            || self.shared_name().is_some()
            || matches!(self, Self::Volume | Self::VolumeClaim)
            || matches!(
                self,
                Self::IpPool | Self::GlobalIpPool | Self::IpAddressClaim | Self::HealthCheck | Self::DrainRule
            )
    }

    /// The one object of this kind that we read, if that is in the shared namespace.
    pub fn shared_name(self) -> Option<&'static str> {
        match self {
            Self::HostStates => Some(HOSTS_CONFIG_MAP),
            Self::Claims => Some(CLAIMS_LEASE),
            _ => None,
        }
    }

    /// Whether it lives in the workload cluster. All the rest is in the management cluster.
    pub fn is_in_workload_cluster(self) -> bool {
        matches!(self, Self::Node | Self::Volume | Self::VolumeClaim)
    }

    /// The cluster that it lives in, in a word.
    pub fn side(self) -> &'static str {
        if self.is_in_workload_cluster() {
            "workload"
        } else {
            "management"
        }
    }
}

/// Why a kind cannot be watched.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Outage {
    pub cause: OutageCause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutageCause {
    /// The server has no such CRD, at any version that we can read.
    NotInstalled,
    /// RBAC does not let us, and keeps saying so.
    Forbidden,
    /// The server keeps refusing our credentials.
    Unauthorized,
    /// Anything that may pass: the network, a busy server, or a refusal that has not lasted yet.
    Failing,
}

impl Outage {
    /// Whether we are not meant to see this kind, so that what depends on it is to be skipped.
    pub fn may_not_look(&self) -> bool {
        matches!(self.cause, OutageCause::NotInstalled | OutageCause::Forbidden)
    }
}

#[derive(Clone, Debug)]
pub enum Change {
    Put(Object),
    Deleted(Kind, ObjectMeta),
    Listed {
        kind: Kind,
        objects: Vec<Object>,
        requested: Timestamp,
    },
    Unavailable(Kind, Outage),
}

impl Inventory {
    pub fn is_synced(&self) -> bool {
        self.synced.len() == Kind::ALL.len() && self.neighbours != NeighbourSight::Untried
    }

    /// Whether we are not meant to see a kind, so that what depends on it is to be skipped.
    pub fn is_closed_to_us(&self, kind: Kind) -> bool {
        self.unavailable.get(&kind).is_some_and(Outage::may_not_look)
    }

    /// Whether its table holds a list, current or not.
    pub fn was_listed(&self, kind: Kind) -> bool {
        self.synced.contains(&kind) && (!self.unavailable.contains_key(&kind) || self.lost.contains_key(&kind))
    }

    /// Whether there is enough to answer cluster-autoscaler from. With less, it would forget its groups.
    pub fn is_usable(&self) -> bool {
        let mut required = Kind::ALL.iter().filter(|kind| !kind.is_optional());
        self.is_synced() && required.all(|kind| self.was_listed(*kind))
    }

    /// Since when a table that we still go by has not been kept current.
    pub fn stale_since(&self, kind: Kind) -> Option<Timestamp> {
        let outage = self.unavailable.get(&kind)?;
        self.lost.get(&kind).copied().filter(|_| !outage.may_not_look())
    }

    /// A kind that we cannot work without, and cannot watch.
    pub fn required_outage(&self) -> Option<(Kind, &Outage)> {
        let mut outages = self.unavailable.iter().map(|(kind, outage)| (*kind, outage));
        outages.find(|(kind, _)| !kind.is_optional())
    }

    /// The ProxmoxCluster of a Cluster.
    pub fn proxmox_cluster(&self, cluster: &ObjectKey) -> Option<&ProxmoxCluster> {
        let key = self.clusters.get(cluster)?.proxmox_cluster.as_ref()?;
        self.proxmox_clusters.get(key).map(Arc::as_ref)
    }

    /// The ProxmoxMachineTemplate of a MachineDeployment.
    pub fn proxmox_machine_template(&self, deployment: &MachineDeployment) -> Option<&ProxmoxMachineTemplate> {
        let reference = deployment.template_spec.infrastructure.as_ref()?;
        self.proxmox_machine_templates.get(&reference.key).map(Arc::as_ref)
    }

    /// Returns whether anything that we care about changed.
    pub fn apply(&mut self, change: Change, now: Timestamp) -> bool {
        match change {
            // We write to a Machine only after reading it live, so the cache has no use for its version. Without it,
            // most updates to a Machine change nothing here, and cost no new snapshot.
            Change::Put(Object::Machine(mut machine)) => {
                Arc::make_mut(&mut machine).meta.resource_version = None;
                self.put(Object::Machine(machine), now)
            }
            // So too for a Node.
            Change::Put(Object::Node(mut node)) => {
                Arc::make_mut(&mut node).meta.resource_version = None;
                self.put(Object::Node(node), now)
            }
            Change::Put(object) => !self.is_outdated(&object) && self.put(object, now),
            Change::Deleted(kind, meta) => {
                self.note_departures(kind, |key| *key == meta.key, now);
                self.remove(kind, &meta)
            }
            Change::Listed {
                kind,
                objects,
                requested,
            } => {
                self.replace_all(kind, objects, requested, now);
                true
            }
            Change::Unavailable(kind, outage) => {
                if self.was_listed(kind) {
                    self.lost.entry(kind).or_insert(now);
                }
                self.synced.insert(kind);
                self.unavailable.insert(kind, outage.clone()) != Some(outage)
            }
        }
    }

    fn note_departures(&mut self, kind: Kind, is_gone: impl Fn(&ObjectKey) -> bool, now: Timestamp) {
        if kind == Kind::ProxmoxMachine {
            self.departed_machines.retain(|_, at| age(now, *at) < DEPARTURE_MEMORY);
            let gone = self.proxmox_machines.keys().filter(|key| is_gone(key));
            self.departed_machines.extend(gone.map(|key| (key.clone(), now)));
        }
        if kind != Kind::MachineDeployment {
            return;
        }
        self.departed.retain(|_, at| age(now, *at) < DEPARTURE_MEMORY);
        for (key, deployment) in &self.machine_deployments {
            if is_gone(key) && deployment.is_host_group() {
                self.departed.insert(key.clone(), now);
            }
        }
    }

    /// The names of the ProxmoxMachines that went in the last five minutes, and after this time.
    pub fn machines_departed_since(&self, since: Timestamp) -> impl Iterator<Item = &str> {
        let later = self.departed_machines.iter().filter(move |(_, at)| **at >= since);
        later.map(|(key, _)| &*key.name)
    }

    /// The host groups that went in the last five minutes.
    pub fn recently_departed(&self, now: Timestamp) -> impl Iterator<Item = &ObjectKey> {
        let recent = self
            .departed
            .iter()
            .filter(move |(_, at)| age(now, **at) < DEPARTURE_MEMORY);
        recent.map(|(key, _)| key)
    }

    fn replace_all(&mut self, kind: Kind, objects: Vec<Object>, requested: Timestamp, now: Timestamp) {
        let listed: BTreeSet<&ObjectKey> = objects.iter().map(|object| &object.meta().key).collect();
        self.note_departures(kind, |key| !listed.contains(key), now);
        self.retain(kind, |meta| listed.contains(&meta.key));
        self.touched.retain(|key, _| self.machine_deployments.contains_key(key));
        for object in objects {
            // A list is the truth even if versions went back, as after an etcd restore. The one exception is an object
            // that we wrote while the list was on its way.
            let touched_since = self.touched.get(&object.meta().key).is_some_and(|at| *at >= requested);
            let is_overtaken = touched_since && self.is_outdated(&object);
            if !is_overtaken {
                self.put(object, now);
            }
        }
        self.synced.insert(kind);

        self.unavailable.remove(&kind);
        self.lost.remove(&kind);
    }

    /// Takes a MachineDeployment that came straight from the API server, ahead of its watch.
    pub fn remember(&mut self, deployment: Arc<MachineDeployment>, now: Timestamp) {
        // The watch may have reported its deletion already, and would not do so again.
        if self.machine_deployments.contains_key(&deployment.meta.key) {
            self.touched.insert(deployment.meta.key.clone(), now);
            self.apply(Change::Put(Object::MachineDeployment(deployment)), now);
        }
    }

    /// Stores an object, keeping what we noted about its earlier version. Returns whether anything changed.
    pub fn put(&mut self, mut object: Object, now: Timestamp) -> bool {
        match &mut object {
            Object::ProxmoxMachine(machine) if machine.provisioned => {
                let known = self.proxmox_machines.get(&machine.meta.key);
                let known = known.filter(|known| known.meta.uid == machine.meta.uid);
                let first_seen = known.and_then(|known| known.provisioned_seen).unwrap_or(now);
                Arc::make_mut(machine).provisioned_seen = Some(first_seen);
            }
            Object::MachineDeployment(deployment) => {
                if let Some(known) = self.machine_deployments.get(&deployment.meta.key) {
                    Arc::make_mut(deployment).resets = resets(known, deployment, now);
                }
            }
            Object::Node(node) if !node.was_ready => {
                let known = self.nodes.get(&node.meta.key);
                Arc::make_mut(node).was_ready =
                    known.is_some_and(|known| known.meta.uid == node.meta.uid && known.was_ready);
            }
            Object::Machine(machine) => self.never_joined.note(machine, now),
            Object::Claims(lease) => {
                let known = self.claims.get(&lease.meta.key);
                Arc::make_mut(lease).date(known.map(Arc::as_ref), now);
            }
            _ => {}
        }
        self.store(object)
    }

    /// A watch can lag behind our own write, and must not undo it.
    fn is_outdated(&self, object: &Object) -> bool {
        let new = object.meta();
        let known = match object {
            Object::MachineDeployment(_) => self.machine_deployments.get(&new.key).map(|known| &known.meta),
            Object::Claims(_) => self.claims.get(&new.key).map(|known| &known.meta),
            _ => None,
        };
        match (new.version_number(), known.and_then(ObjectMeta::version_number)) {
            (Some(new), Some(known)) => new < known,
            _ => false,
        }
    }
}

/// The recent resets, with one more if this update took `replicas` from us and changed it.
fn resets(old: &MachineDeployment, new: &MachineDeployment, now: Timestamp) -> Vec<ReplicasReset> {
    let we_own_replicas = |deployment: &MachineDeployment| {
        let mut managers = deployment.replica_managers.iter();
        managers.any(|manager| manager.name == FIELD_MANAGER)
    };
    let mut resets = old.resets.clone();
    resets.retain(|reset| age(now, reset.at) < RESET_MEMORY);

    let was_taken = we_own_replicas(old) && !we_own_replicas(new) && old.replicas != new.replicas;
    if was_taken && let Some(manager) = new.replica_managers.first() {
        resets.push(ReplicasReset {
            at: now,
            manager: manager.name.clone(),
        });
    }
    resets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lagging_watch_or_list_does_not_undo_our_write_but_a_later_list_does() {
        let at = |second| Timestamp::constant(second, 0);
        let key = ObjectKey::namespaced("default", "workers");
        let version = |number: u32| {
            let meta = ObjectMeta {
                key: key.clone(),
                resource_version: Some(number.to_string()),
                ..ObjectMeta::default()
            };
            Arc::new(MachineDeployment {
                meta,
                replicas: number,
                ..MachineDeployment::default()
            })
        };
        let listed = |number, requested| Change::Listed {
            kind: Kind::MachineDeployment,
            objects: vec![Object::MachineDeployment(version(number))],
            requested: at(requested),
        };
        let mut inventory = Inventory::default();
        inventory.apply(listed(8, 0), at(0));
        inventory.remember(version(10), at(5));
        for (change, expected) in [
            (Change::Put(Object::MachineDeployment(version(9))), 10),
            (listed(9, 4), 10),
            (listed(3, 6), 3),
        ] {
            inventory.apply(change, at(7));
            assert_eq!(inventory.machine_deployments[&key].replicas, expected);
        }
    }
}
