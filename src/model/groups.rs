//! What cluster-autoscaler is told about each MachineDeployment.

pub mod advice;
pub mod floors;
pub mod group;
pub mod holds;
pub mod instance_id;
pub mod instances;
pub mod look_alikes;
mod lost_hosts;
pub mod machine_problems;
pub mod member;
pub mod newcomers;
pub mod node_template;
pub mod open_order;
pub mod orphans;
pub mod own_limits;
pub mod pools;
pub mod problems;
pub mod readiness;
pub mod selection;
pub mod verdict;
