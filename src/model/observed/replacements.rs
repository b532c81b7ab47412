//! The record by which a replacement survives our own crash. A released format: it must go on being read.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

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

    fn with_entry(&self, entry: Replacement) -> Self {
        let mut record = self.without(&entry.old);
        record.entries.push(entry);
        record
    }
}
