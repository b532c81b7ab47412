//! What only a VM's own configuration and status say about destroying it.

use crate::model::base::ids::HostName;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct VmLocation {
    pub host: HostName,
    pub vmid: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct VmState {
    pub name: String,
    /// From its SMBIOS settings. A clone gets a new one.
    pub uuid: Option<String>,
    pub protected: bool,
    pub is_ha_managed: bool,
    /// QEMU's word for a VM that is neither running nor stopped, such as `paused` or `io-error`.
    pub halted_as: Option<String>,
}
