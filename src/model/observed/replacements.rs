//! The record by which a replacement survives our own crash. A released format: it must go on being read.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::inventory::Inventory;
use crate::model::base::ids::Uid;

/// On the MachineDeployment that gets the new Machines, as JSON. It is written in the same patch as `replicas`.
pub const REPLACING: &str = "pve-autoscaler/replacing";

/// In one record. Each entry is planned in each snapshot, with a copy of the whole record.
pub const MOST_ENTRIES: usize = 64;

/// It doubles with each failure in a row.
const FIRST_BACKOFF: Duration = Duration::from_secs(300);
const LONGEST_BACKOFF: Duration = Duration::from_secs(3600);

/// All times are by the management cluster's clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Replacements {
    /// The oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub entries: Vec<Replacement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<ReplacementFailure>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replacement {
    /// The Machine that is to go.
    pub old: Uid,
    pub stage: Stage,
    pub since: Timestamp,
    /// It is for a drain or a rebalancing, and not for an upgrade.
    #[serde(default, rename = "move", skip_serializing_if = "std::ops::Not::not")]
    pub is_move: bool,
    /// The Machine that takes its place, once there is one.
    #[serde(default, rename = "new", skip_serializing_if = "Option::is_none")]
    pub newcomer: Option<Uid>,
    /// That Machine has been seen with a ready Node.
    #[serde(default, rename = "ready", skip_serializing_if = "std::ops::Not::not")]
    pub was_ready: bool,
    /// Of those two Machines. `clusterctl move` gives each a new UID, and leaves its name.
    #[serde(default, rename = "oldName", skip_serializing_if = "Option::is_none")]
    pub old_name: Option<String>,
    #[serde(default, rename = "newName", skip_serializing_if = "Option::is_none")]
    pub newcomer_name: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// `replicas` was raised for it. The old Machine goes once the new Node is ready.
    Surge,
    /// The old Machine goes first. `replicas` has not been raised, and the room is claimed.
    Owed,
    /// The old Machine went first, and `replicas` has been raised since.
    Refill,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplacementFailure {
    /// In a row.
    pub count: u32,
    pub at: Timestamp,
    pub cause: String,
}

impl ReplacementFailure {
    pub fn retry_at(&self) -> Timestamp {
        let doubled = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(self.count.saturating_sub(1)));
        self.at.saturating_add(doubled.min(LONGEST_BACKOFF)).unwrap_or(self.at)
    }
}

impl Replacements {
    pub fn parse(value: &str) -> Option<Self> {
        serde_json::from_str(value).ok()
    }

    /// `None` when there is nothing to record.
    pub fn value(&self) -> Option<String> {
        serde_json::to_string(self).ok().filter(|_| *self != Self::default())
    }

    pub fn in_stage(&self, stage: Stage) -> impl Iterator<Item = &Replacement> {
        self.entries.iter().filter(move |entry| entry.stage == stage)
    }

    pub fn without(&self, old: &Uid) -> Self {
        let mut record = self.clone();
        record.entries.retain(|entry| entry.old != *old);
        record
    }

    /// For an upgrade. It takes the place of any entry for that Machine.
    pub fn with(&self, old: &Uid, stage: Stage, since: Timestamp) -> Self {
        self.with_entry(Replacement {
            old: old.clone(),
            stage,
            since,
            is_move: false,
            newcomer: None,
            was_ready: false,
            old_name: None,
            newcomer_name: None,
        })
    }

    /// The same for a move, whose new Machine always comes first.
    pub fn with_move(&self, old: &Uid, since: Timestamp) -> Self {
        self.with_entry(Replacement {
            old: old.clone(),
            stage: Stage::Surge,
            since,
            is_move: true,
            newcomer: None,
            was_ready: false,
            old_name: None,
            newcomer_name: None,
        })
    }

    /// With this in place of the entry for the same old Machine, and in its position.
    pub fn updated(&self, entry: Replacement) -> Self {
        let mut record = self.clone();
        if let Some(known) = record.entries.iter_mut().find(|known| known.old == entry.old) {
            *known = entry;
        }
        record
    }

    /// Notes the name of each Machine that still exists.
    pub fn add_names(&mut self, name_of: impl Fn(&Uid) -> Option<String>) {
        for entry in &mut self.entries {
            entry.old_name = name_of(&entry.old);
            entry.newcomer_name = entry.newcomer.as_ref().and_then(&name_of);
        }
    }

    fn with_entry(&self, entry: Replacement) -> Self {
        let mut record = self.without(&entry.old);
        record.entries.push(entry);
        record
    }
}

impl Inventory {
    /// Gives each record the UIDs that the Machines of its names have now. The next step writes them down.
    pub fn follow_moved_machines(&mut self) {
        let mut corrected = Vec::new();
        for (key, group) in &self.machine_deployments {
            let uid_of =
                |name: &Option<String>| Some(self.machines.get(&key.sibling(name.as_ref()?))?.meta.uid.clone());
            let mut record = group.replacements.clone();
            for entry in &mut record.entries {
                entry.old = uid_of(&entry.old_name).unwrap_or_else(|| entry.old.clone());
                entry.newcomer = uid_of(&entry.newcomer_name).or(entry.newcomer.take());
            }
            if record != group.replacements {
                corrected.push((key.clone(), record));
            }
        }
        for (key, record) in corrected {
            if let Some(group) = self.machine_deployments.get_mut(&key) {
                Arc::make_mut(group).replacements = record;
            }
        }
    }
}
