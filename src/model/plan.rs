//! What to write, decided from a group as it was just read. Nothing here writes: a plan is a value.

pub mod chores;
pub mod claim;
pub mod decision;
pub mod evacuation;
pub mod fitting;
pub mod identifying;
pub mod increase;
pub mod keeping;
pub mod moves;
pub mod notices;
pub mod pool;
pub mod rebalance;
pub mod refusal;
pub mod remembering;
pub mod removal;
pub mod replacement;
pub mod shielding;
pub mod skew;
pub mod tidy;
pub mod what_if;
