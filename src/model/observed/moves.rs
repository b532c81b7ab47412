//! What is written down and looked up in order to move workers between hosts.
//!
//! Both annotations hold JSON, with times by the management cluster's clock. They are released formats, and must go on
//! being read.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    objects::{MachineDeployment, ObjectMeta},
    world::World,
};
use crate::model::base::{
    ids::{HostName, ObjectKey, Uid},
    selector::Selector,
};

/// On a group that has Machines on a draining host.
pub const DRAINING: &str = "pve-autoscaler/draining";

/// On a pool's source.
pub const REBALANCE: &str = "pve-autoscaler/rebalance";

/// A provider writes its notice again after this long, even if nothing has changed.
pub const NOTICE_RENEWAL: Duration = Duration::from_secs(60);

/// A provider that has missed two renewals is not acting.
pub const NOTICE_LIFETIME: Duration = Duration::from_secs(150);

/// A rebalancing that has got stuck must not move a worker days later, when nobody expects it.
const REBALANCE_LIFETIME: Duration = Duration::from_secs(6 * 3600);

/// A provider's word that it is draining a group. It tells the `drain` command what only the provider can see.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DrainNotice {
    pub at: Timestamp,
    /// What it waits for, unless every replacement waits for that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<String>,
    /// By Machine: why it will not be moved.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub stays: BTreeMap<String, String>,
}

/// A request to even a pool out. It names the Machines, so each is moved once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rebalance {
    pub since: Timestamp,
    /// By Machine: the host that it is to be replaced on.
    pub moves: BTreeMap<Uid, HostName>,
    /// Of those Machines. `clusterctl move` gives each a new UID, and leaves its name.
    #[serde(default)]
    pub names: BTreeMap<Uid, String>,
    /// The provider has asked for it, and not the operator.
    #[serde(default, rename = "skew", skip_serializing_if = "std::ops::Not::not")]
    pub is_for_skew: bool,
}

impl Rebalance {
    /// Each move is a Machine's UID and name, and its new host.
    pub fn new(since: Timestamp, moves: impl IntoIterator<Item = (Uid, String, HostName)>) -> Self {
        let entries = moves
            .into_iter()
            .map(|(uid, name, host)| ((uid.clone(), host), (uid, name)));
        let (moves, names) = entries.unzip();
        Self {
            since,
            moves,
            names,
            is_for_skew: false,
        }
    }

    pub fn destination_of(&self, machine: &ObjectMeta) -> Option<&HostName> {
        let by_name = self.names.iter().find(|(_, name)| *name == machine.name());
        self.moves.get(by_name.map_or(&machine.uid, |(uid, _)| uid))
    }
}

#[derive(Clone, Debug)]
pub struct SurveyTarget {
    pub machine: Uid,
    pub node: String,
}

/// A pod that a drain would evict, as far as it can speak against that.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SurveyedPod {
    pub key: ObjectKey,
    /// It says `safe-to-evict: "false"`.
    pub is_unevictable: bool,
    /// Where it may run depends on the zones that other pods are in.
    pub minds_other_pods_zones: bool,
    pub claims: Vec<ObjectKey>,
    /// Its node selector and its required affinity together. A Node must match one of these, if there are any.
    pub affinity: Vec<Selector>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Surveyed {
    /// By our own clock.
    pub at: Timestamp,
    pub result: Result<Arc<[SurveyedPod]>, String>,
}

impl World {
    /// `None` also if it cannot be read, or is too old to count.
    pub fn drain_notice(&self, group: &MachineDeployment) -> Option<DrainNotice> {
        let notice: DrainNotice = serde_json::from_str(group.annotations.get(DRAINING)?).ok()?;
        (self.api_clocks.management.age(self.now, notice.at) < NOTICE_LIFETIME).then_some(notice)
    }

    /// `None` also if it cannot be read, or is too old to count.
    pub fn rebalance(&self, source: &MachineDeployment) -> Option<Rebalance> {
        let request: Rebalance = serde_json::from_str(source.annotations.get(REBALANCE)?).ok()?;
        (self.api_clocks.management.age(self.now, request.since) < REBALANCE_LIFETIME).then_some(request)
    }
}
