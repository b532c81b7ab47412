//! Everything that a snapshot is made from.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{
    clocks::ApiClocks,
    infrastructure::ProxmoxMachine,
    inventory::{Inventory, Object},
    node::Node,
    notes::Notes,
    objects::{ControlPlane, MachineDeployment, ObjectMeta},
    policy::Policy,
    pve::PveReadings,
};
use crate::model::base::ids::{Claimant, ObjectKey};

/// Ample for PVE to stop a VM, and for CAPMOX to try again.
const DELETION_PATIENCE: Duration = Duration::from_secs(60);

/// What is known of Kubernetes and PVE at one moment, and what the operator has set.
///
/// It is a plain value that shares its objects with its copies. To ask "what if", clone it, edit the clone and build
/// a snapshot of that.
#[derive(Clone, Debug)]
pub struct World {
    pub inventory: Inventory,
    pub pve: PveReadings,
    pub policy: Policy,
    /// By our own clock, which dates what we saw and read. Never compare it with a time in a Kubernetes object.
    pub now: Timestamp,
    pub api_clocks: ApiClocks,
    pub autoscaler: Autoscaler,
    /// By MachineDeployment: what `replicas` will be if the patch lands that we have claimed room for.
    pub claimed_replicas: BTreeMap<ObjectKey, u32>,
    /// What our own claims are known by.
    pub claimant: Claimant,
    pub notes: Notes,
    /// By cluster. Only a command about every cluster has any.
    pub workloads: BTreeMap<ObjectKey, Arc<Workload>>,
}

/// What a command has read inside a workload cluster, where a provider has its watches.
#[derive(Clone, Debug, Default)]
pub struct Workload {
    /// Its Nodes, its volumes and their claims.
    pub objects: Vec<Object>,
    pub control_plane: ControlPlane,
}

/// What cluster-autoscaler's calls and its status have told us about it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Autoscaler {
    /// How many scans it has begun. Groups that share a budget take turns at its odd unit by this count.
    pub scans: u64,
    /// By our own clock.
    pub last_scan: Option<Timestamp>,
    /// It is version 1.35 or later, which sets a group's node start-up time to zero when we send it any options.
    pub options_lose_startup_time: bool,
    pub health: AutoscalerHealth,
}

/// What its status ConfigMap says. That is read only while a Node is unready.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum AutoscalerHealth {
    #[default]
    Scaling,
    Halted,
    /// The ConfigMap cannot be read.
    Unknown,
}

impl World {
    /// A world in which nothing has been read yet.
    pub fn new(policy: Policy, now: Timestamp) -> Self {
        Self {
            inventory: Inventory::default(),
            pve: PveReadings::default(),
            policy,
            now,
            api_clocks: ApiClocks::default(),
            autoscaler: Autoscaler::default(),
            claimed_replicas: BTreeMap::new(),
            claimant: Claimant::default(),
            notes: Notes::default(),
            workloads: BTreeMap::new(),
        }
    }

    /// The time to write into an object of the management cluster.
    pub fn management_now(&self) -> Timestamp {
        self.api_clocks.management.earliest(self.now)
    }

    /// `replicas`, or what it will be if an unanswered increase lands.
    pub fn replicas_of(&self, deployment: &MachineDeployment) -> u32 {
        let claimed = self.claimed_replicas.get(&deployment.meta.key).copied();
        deployment.replicas.max(claimed.unwrap_or(0))
    }

    /// How old an object of the management cluster is, at least.
    pub fn age_of(&self, object: &ObjectMeta) -> Duration {
        self.api_clocks.management.age(self.now, object.created)
    }

    /// How old a Node is, at least.
    pub fn age_of_node(&self, node: &Node) -> Duration {
        self.api_clocks.workload.age(self.now, node.meta.created)
    }

    /// Whether its provider reports an error, and has been deleting it for too long.
    ///
    /// The error alone says nothing. CAPMOX asks PVE to destroy a VM without waiting for it to stop, and PVE refuses.
    /// So almost every deletion has an error until it ends.
    pub fn deletion_is_failing(&self, machine: &ProxmoxMachine) -> bool {
        let is_overdue = |since| self.api_clocks.management.age(self.now, since) >= DELETION_PATIENCE;
        machine.error.is_some() && machine.deleting_since.is_some_and(is_overdue)
    }

    /// Adds a Kubernetes object, or replaces the one of its kind and name.
    pub fn put(&mut self, object: Object) {
        self.inventory.put(object, self.now);
    }
}
