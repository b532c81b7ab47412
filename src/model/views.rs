//! A snapshot as people and the price expander see it.

pub mod dependence;
pub mod drain;
pub mod host;
pub mod overcommit;
pub mod planning;
pub mod pool;
pub mod price;
pub mod report;
pub mod why;
