//! Publishes the snapshot, and runs each write as plan, apply, record.

mod cache;
mod commit;
mod deadline;
mod live;
mod queue;
mod reservations;
mod surveying;
mod writer;

#[cfg(test)]
#[cfg(feature = "lab")]
mod simulation;

pub use cache::{Cache, Neighbours, neighbour_kinds};
pub use deadline::Deadline;
pub use surveying::{read_control_plane, survey};
pub use writer::{WriteError, Writer};
