//! Units, ids and names, which every later stage uses.

pub mod ids;
pub mod labels;
pub mod limit_name;
pub mod selector;
pub mod shell;
pub mod units;
