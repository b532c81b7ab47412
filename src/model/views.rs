//! A snapshot as people and the price expander see it.

pub mod attention;
pub mod dependence;
pub mod drain;
pub mod host;
pub mod overcommit;
pub mod own_nodes;
pub mod pending;
pub mod planning;
pub mod pool;
pub mod price;
pub mod quorum;
pub mod reboot;
pub mod report;
pub mod why;
