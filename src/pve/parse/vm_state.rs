//! The replies that say whether a VM can be destroyed.

use std::collections::BTreeSet;

use crate::{
    model::observed::pve::{PveError, VmState},
    pve::values::{Row, object, property, rows, unreadable},
};

/// `/nodes/N/qemu/ID/config` and `/nodes/N/qemu/ID/status/current`.
pub fn vm_state(config: &str, status: &str) -> Result<VmState, PveError> {
    let (config, status) = (object(config)?, object(status)?);
    // Read as it is, an empty reply would be a VM that nothing protects.
    if config.keys().next().is_none() || !status.has("status") {
        return Err(unreadable("it describes no VM"));
    }
    let smbios = config.text("smbios1").unwrap_or_default();
    Ok(VmState {
        name: config.text("name").unwrap_or_default(),
        uuid: property(&smbios, "uuid").map(str::to_ascii_lowercase),
        protected: config.flag("protection")?,
        is_ha_managed: status.child("ha").flag("managed")?,
        halted_as: status
            .text("qmpstatus")
            .filter(|state| state != "running" && state != "stopped"),
    })
}

/// `/cluster/ha/resources`, whose ids are `vm:100` or `ct:100`.
pub fn ha_resources(body: &str) -> Result<BTreeSet<u32>, PveError> {
    let vmid = |row: Row| row.text("sid")?.rsplit(':').next()?.parse().ok();
    let vmids = rows(body)?.map(|row| vmid(row?).ok_or_else(|| unreadable("an HA resource has no `sid`")));
    vmids.collect()
}

/// `/cluster/replication`.
pub fn replicated_guests(body: &str) -> Result<BTreeSet<u32>, PveError> {
    rows(body)?.map(|row| row?.need("guest", Row::count)).collect()
}
