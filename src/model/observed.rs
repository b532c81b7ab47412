//! What was read from Kubernetes and PVE, and what the operator has set. Nothing here is derived.

pub mod admission;
pub mod annotations;
pub mod bootstrap;
pub mod claims;
pub mod clocks;
pub mod host_states;
pub mod infrastructure;
pub mod inventory;
pub mod last_node;
pub mod moves;
pub mod neighbours;
pub mod never_joined;
pub mod node;
pub mod notes;
pub mod objects;
pub mod pod;
pub mod policy;
pub mod pool;
pub mod privileges;
pub mod pve;
pub mod removals;
pub mod replacements;
pub mod table;
pub mod volumes;
pub mod world;
