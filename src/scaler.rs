//! Publishes the snapshot, and makes every write: `raise` is the only increase, `remove` the only removal, and `chores`
//! the only runner of what nobody called for.

mod cache;
mod chores;
mod commit;
mod deadline;
mod lease;
mod live;
mod own_claims;
mod queue;
mod raise;
mod remove;
mod surveying;
mod writer;

#[cfg(test)]
#[cfg(feature = "lab")]
mod simulation;

pub use cache::{Cache, Neighbours, neighbour_kinds};
pub use deadline::Deadline;
pub use surveying::{read_control_plane, survey};
pub use writer::{WriteError, Writer};
