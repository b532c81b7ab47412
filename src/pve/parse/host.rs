//! The replies that describe one host.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::{
    model::{
        base::units::Bytes,
        observed::pve::{Bridge, BridgeKind, Guest, HostUsage, PveError, Store, Task},
    },
    pve::values::{Row, object, rows, unreadable},
};

/// `/nodes/N/qemu`.
pub fn vms(body: &str) -> Result<BTreeMap<u32, Guest>, PveError> {
    guests(body, false)
}

/// `/nodes/N/lxc`.
pub fn containers(body: &str) -> Result<BTreeMap<u32, Guest>, PveError> {
    guests(body, true)
}

fn guests(body: &str, container: bool) -> Result<BTreeMap<u32, Guest>, PveError> {
    let with_vmid = |row: Row| Ok((row.need("vmid", Row::count)?, guest(&row, container)?));
    rows(body)?.map(|row| with_vmid(row?)).collect()
}

/// All three replies at once.
#[cfg(test)]
pub fn host(qemu: &str, lxc: &str, status: &str) -> Result<HostUsage, PveError> {
    usage(status, vms(qemu)?.into_iter().chain(containers(lxc)?).collect())
}

/// `/nodes/N/status`.
pub fn usage(status: &str, guests: BTreeMap<u32, Guest>) -> Result<HostUsage, PveError> {
    let status = object(status)?;
    let memory = status.child("memory");
    Ok(HostUsage {
        total: memory.need("total", Row::size)?,
        // `free` leaves out the cache on newer versions, so only `used` means the same everywhere.
        used: memory.need("used", Row::size)?,
        cpus: status.child("cpuinfo").need("cpus", Row::count)?,
        guests,
    })
}

fn guest(row: &Row, container: bool) -> Result<Guest, PveError> {
    Ok(Guest {
        name: row.text("name").unwrap_or_default(),
        container,
        template: row.flag("template")?,
        running: row.is("status", "running"),
        pid: row.count("pid")?,
        being_made: row.is("lock", "clone") || row.is("lock", "create"),
        memory: row.need("maxmem", Row::size)?,
        resident: row.size(if container { "mem" } else { "memhost" })?,
        vcpus: row.count("cpus")?.unwrap_or(0),
        has_odd_cpus: row
            .get("cpus")
            .is_some_and(|cpus: Value| !cpus.is_null() && !cpus.is_i64()),
        disk: row.size("maxdisk")?.unwrap_or_default(),
    })
}

/// `/nodes/N/rrddata?timeframe=hour`, which has a row of means for each minute. The last can still be empty.
pub fn zfs_cache(body: &str) -> Result<Option<Bytes>, PveError> {
    const MINUTES: usize = 3;
    let sizes: Vec<Option<Bytes>> = rows(body)?.map(|row| row?.size("arcsize")).collect::<Result<_, _>>()?;
    Ok(sizes.into_iter().rev().take(MINUTES).flatten().min())
}

/// `/nodes/N/storage`: the stores that can hold VM disks.
pub fn stores(body: &str) -> Result<Vec<Store>, PveError> {
    let mut stores = Vec::new();
    for row in rows(body)? {
        let row = row?;
        let enabled = !row.has("enabled") || row.flag("enabled")?;
        let holds_disks = row.has_word("content", "images");
        let Some(name) = row.text("storage") else { continue };
        if !enabled || !holds_disks {
            continue;
        }
        let active = row.flag("active")?;
        let size = |key| {
            if active {
                row.need(key, Row::size)
            } else {
                Ok(Default::default())
            }
        };
        let plugin = row.text("type").unwrap_or_default();
        stores.push(Store {
            name,
            plugin,
            active,
            shared: row.flag("shared")?,
            total: size("total")?,
            available: size("avail")?,
            holds_disks,
            holds_isos: row.has_word("content", "iso"),
        });
    }
    Ok(stores)
}

/// `/nodes/N/storage/S/content`, without the store's name in front of each.
pub fn volumes(body: &str) -> Result<BTreeSet<String>, PveError> {
    let volume = |row: Row| Some(row.text("volid")?.split_once(':')?.1.to_owned());
    let volumes = rows(body)?.map(|row| volume(row?).ok_or_else(|| unreadable("a volume has no `volid`")));
    volumes.collect()
}

/// `/nodes/N/sdn/zones/Z/content`: the vnets that are up.
pub fn sound_vnets(body: &str) -> Result<BTreeSet<String>, PveError> {
    let rows: Vec<Row> = rows(body)?.collect::<Result<_, _>>()?;
    let sound = rows.iter().filter(|row| row.is("status", "available"));
    Ok(sound.filter_map(|row| row.text("vnet")).collect())
}

/// `/cluster/mapping/pci?check-node=N`: the mappings with an entry that the host finds invalid.
pub fn stale_mappings(body: &str) -> Result<BTreeSet<String>, PveError> {
    let rows: Vec<Row> = rows(body)?.collect::<Result<_, _>>()?;
    let has_an_error = |row: &&Row| {
        let checks: Vec<Row> = row.get("checks").unwrap_or_default();
        checks.iter().any(|check| check.is("severity", "error"))
    };
    Ok(rows
        .iter()
        .filter(has_an_error)
        .filter_map(|row| row.text("id"))
        .collect())
}

/// `/nodes/N/network?type=any_bridge`.
pub fn bridges(body: &str) -> Result<Vec<Bridge>, PveError> {
    let range = |word: &String| {
        let (first, last) = word.split_once('-').unwrap_or((word, word));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let mut bridges = Vec::new();
    for row in rows(body)? {
        let row = row?;
        let kind = match row.text("type").as_deref() {
            Some("bridge") => BridgeKind::Linux,
            Some("OVSBridge") => BridgeKind::Ovs,
            Some("vnet") => BridgeKind::Vnet,
            _ => continue,
        };
        bridges.push(Bridge {
            name: row.text("iface").unwrap_or_default(),
            kind,
            active: row.flag("active")?,
            vlan_aware: row.flag("bridge_vlan_aware")? || row.flag("vlanaware")?,
            ports: row
                .words("bridge_ports")
                .into_iter()
                .filter(|port| port != "none")
                .collect(),
            // A list that we cannot read must not block anything.
            vlans: row
                .words("bridge_vids")
                .iter()
                .map(range)
                .collect::<Option<_>>()
                .unwrap_or_default(),
        });
    }
    Ok(bridges)
}

/// `/nodes/HOST/tasks?source=active`.
pub fn tasks(body: &str) -> Result<Vec<Task>, PveError> {
    let task = |row: Result<Row<'_>, PveError>| {
        let row = row?;
        Ok(Task {
            kind: row.text("type").ok_or_else(|| unreadable("a task has no type"))?,
            subject: row.text("id").filter(|id| !id.is_empty()),
        })
    };
    rows(body)?.map(task).collect()
}
