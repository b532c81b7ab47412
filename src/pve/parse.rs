//! The replies of PVE 7, 8 and 9 as model types. A value that cannot be read is an error, never a zero.

mod cluster;
mod host;
mod vm_config;
mod vm_state;

pub use self::{cluster::*, host::*, vm_config::*, vm_state::*};
