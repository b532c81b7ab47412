//! What this process has learned by its own requests, which no watch shows.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{moves::Surveyed, objects::ControlPlane};
use crate::model::base::ids::{Digest, Uid};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Notes {
    /// By the pool's name.
    pub pools: BTreeMap<String, PoolNotes>,
    /// By Machine. Only the Nodes of those that are to be replaced are surveyed.
    pub surveys: BTreeMap<Uid, Surveyed>,
    pub control_plane: ControlPlane,
    /// Why a duty's chores are not getting done.
    pub failures: BTreeMap<Duty, String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolNotes {
    /// The digest of a bootstrap template whose kind we do not watch, and when it was read.
    pub bootstrap: Option<(Digest, Timestamp)>,
    /// What we last said that its upgrade waits for.
    pub told_wait: Option<&'static str>,
}

/// A kind of work that nobody calls for. One duty's failure holds up no other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Duty {
    KeepingNodes,
    TouchingMachines,
    IdentifyingNodes,
    Remembering,
    Tidying,
    WithdrawingClaims,
    Surveying,
    DrainNotices,
    /// Of the pool with this name.
    HostGroups(String),
    /// In a pool, or with `None` in the groups that are in no pool.
    Replacing(Option<String>),
}

/// The notes on what is gone, or is no longer to be replaced.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outdated {
    pub pools: Vec<String>,
    pub surveys: Vec<Uid>,
}

impl Notes {
    pub fn of_pool(&mut self, name: &str) -> &mut PoolNotes {
        self.pools.entry(name.to_owned()).or_default()
    }

    /// An answer that was slow does not take the place of a later one.
    pub fn add_survey(&mut self, machine: Uid, surveyed: Surveyed) {
        if self.surveys.get(&machine).is_none_or(|known| known.at <= surveyed.at) {
            self.surveys.insert(machine, surveyed);
        }
    }

    pub fn forget(&mut self, outdated: &Outdated) {
        self.pools.retain(|pool, _| !outdated.pools.contains(pool));
        self.surveys.retain(|machine, _| !outdated.surveys.contains(machine));
    }
}
