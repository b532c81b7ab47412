//! What belongs to what: Machines to MachineDeployments, Nodes to Machines, VMs to hosts.

pub mod adoption;
pub mod guests;
pub mod host_templates;
pub mod known_machines;
pub mod links;
pub mod other_pves;
pub mod owners;
pub mod placement;
pub mod pools;
pub mod residents;
pub mod rollout;
pub mod template_copies;
pub mod ties;
pub mod volumes;
