//! Why a request is not carried out, or not in full.

use crate::model::{
    base::limit_name::LimitName,
    groups::{
        holds::HoldReason,
        member::Member,
        verdict::{KeepReason, Objection},
    },
};

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub reason: RefusalReason,
    pub message: String,
}

impl Refusal {
    pub fn of_kept(member: &Member, objection: &Objection) -> Self {
        let message = format!("Machine {} is not safe to delete: {}", member.name(), objection.message);
        Self::new(RefusalReason::Kept(objection.reason), message)
    }
    pub fn new(reason: RefusalReason, message: impl Into<String>) -> Self {
        Self {
            reason,
            message: message.into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RefusalReason {
    Limit(LimitName),
    Hold(HoldReason),
    /// The node is not this group's.
    OtherGroup,
    /// cluster-autoscaler takes the Machine for one that never joined, and it has.
    Joined,
    MinSize,
    Kept(KeepReason),
    /// Cluster API might remove a Machine where we mean an empty replica.
    UnsafeVictim,
    /// The group has more Machines than replicas, from a scale-down that is not ours.
    Surplus,
}

impl RefusalReason {
    /// As the `reason` of a decision, in logs, JSON and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Limit(limit) => limit.into_str(),
            Self::Hold(hold) => hold.into_str(),
            Self::OtherGroup => "other-group",
            Self::Joined => "joined",
            Self::MinSize => "min-size",
            Self::Kept(reason) => reason.into_str(),
            Self::UnsafeVictim => "unsafe-victim",
            Self::Surplus => "surplus",
        }
    }
}
