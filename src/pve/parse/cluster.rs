//! The replies that describe the PVE cluster as a whole.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{
        base::{ids::HostName, units::count},
        observed::{
            privileges::Privileges,
            pve::{
                ClusterHost, GuestRow, MappedDevice, PciAddress, PciMappings, PveError, QDevice, Quorum, Resources,
                Store, Votes,
            },
        },
    },
    pve::values::{Row, object, property, rows, unreadable},
};

/// PVE looks at these whatever its ACL says. PVE 7 does not look at `/sdn`, so that counts only if the ACL names it.
const ALWAYS_EVALUATED: [&str; 4] = ["/access", "/nodes", "/storage", "/vms"];

/// `/cluster/ha/groups`, by host. A member may have a priority, as in `pv1:2`.
pub fn ha_groups(body: &str) -> Result<BTreeMap<HostName, BTreeSet<String>>, PveError> {
    let mut by_host = BTreeMap::<HostName, BTreeSet<String>>::new();
    for row in rows(body)? {
        let row = row?;
        let group = row.text("group").ok_or_else(|| unreadable("an HA group has no name"))?;
        for member in row.words("nodes") {
            let host = member.split_once(':').map_or(&*member, |(host, _)| host);
            by_host.entry(host.into()).or_default().insert(group.clone());
        }
    }
    Ok(by_host)
}

/// `/cluster/resources`.
pub fn resources(body: &str) -> Result<Resources, PveError> {
    let mut resources = Resources::default();
    let mut stores: BTreeMap<HostName, Vec<Store>> = BTreeMap::new();
    let mut zones: BTreeMap<HostName, BTreeMap<String, String>> = BTreeMap::new();
    for row in rows(body)? {
        let row = row?;
        let Some(host) = row.host() else { continue };
        match row.str("type").as_deref() {
            Some("node") => drop(resources.hosts.insert(host, member(&row)?)),
            Some("storage") => stores.entry(host).or_default().push(store(&row)?),
            Some("sdn" | "network") => zones.entry(host).or_default().extend(zone(&row)),
            Some("qemu" | "lxc") => {
                let vmid = row.need("vmid", Row::count)?;
                if row.flag("template").unwrap_or(false) {
                    resources.templates.push(vmid);
                }
                resources.guests.insert(vmid, guest(&row, host));
            }
            _ => {}
        }
    }
    // Every token sees the hosts. To believe a list without them would be to forget that one is offline.
    if resources.hosts.is_empty() {
        return Err(unreadable("it lists no host"));
    }
    for (name, host) in &mut resources.hosts {
        host.stores = stores.remove(name).unwrap_or_default();
        host.zones = zones.remove(name).unwrap_or_default();
    }
    Ok(resources)
}

fn member(row: &Row) -> Result<ClusterHost, PveError> {
    let offline = match row.text("status").as_deref() {
        Some("offline") => true,
        // `unknown` is a member that broadcasts no figures.
        Some("online" | "unknown") => false,
        _ => return Err(unreadable("a host's `status` has an unexpected value")),
    };
    Ok(ClusterHost {
        offline,
        ha_state: row.text("hastate"),
        arch: row.text("host-arch"),
        ..ClusterHost::default()
    })
}

fn guest(row: &Row, host: HostName) -> GuestRow {
    let tags: BTreeSet<_> = row.words("tags").iter().map(|tag| tag.to_lowercase()).collect();
    GuestRow {
        host,
        name: row.text("name"),
        // This figure lags anyway. The host's own list is the one that must be readable.
        memory: row.size("maxmem").ok().flatten(),
        lock: row.text("lock"),
        tags: Vec::from_iter(tags),
    }
}

fn store(row: &Row) -> Result<Store, PveError> {
    let size = |key| row.size(key).ok().flatten();
    let (total, used) = size("maxdisk").zip(size("disk")).unwrap_or_default();
    Ok(Store {
        name: row.text("storage").unwrap_or_default(),
        plugin: row.text("plugintype").unwrap_or_default(),
        active: row.is("status", "available"),
        shared: row.flag("shared")?,
        total,
        available: total - used,
        holds_disks: row.has_word("content", "images"),
        holds_isos: row.has_word("content", "iso"),
    })
}

/// PVE 8 has rows of the type `sdn`. PVE 9 has `network`, for fabrics too. `localnetwork` holds the plain bridges.
fn zone(row: &Row) -> Option<(String, String)> {
    let name = if row.is("network-type", "zone") {
        row.text("network")
    } else {
        row.text("sdn")
    };
    name.filter(|name| name != "localnetwork").zip(row.text("status"))
}

/// `/cluster/sdn/vnets`, as the zone of each vnet.
pub fn vnet_zones(body: &str) -> Result<BTreeMap<String, String>, PveError> {
    let mut zones = BTreeMap::new();
    for row in rows(body)? {
        let row = row?;
        zones.extend(row.text("vnet").zip(row.text("zone")));
    }
    Ok(zones)
}

/// `/cluster/mapping/pci`.
pub fn pci_mappings(body: &str) -> Result<PciMappings, PveError> {
    let device = |entry: &serde_json::Value| {
        let entry = entry.as_str()?;
        Some(MappedDevice {
            host: property(entry, "node")?.into(),
            addresses: PciAddress::parse_list(property(entry, "path")?),
        })
    };
    let mapping = |row: Row| {
        let entries: Vec<serde_json::Value> = row.get("map").unwrap_or_default();
        Some((row.text("id")?, entries.iter().map(device).collect::<Option<_>>()?))
    };
    let mappings = rows(body)?.map(|row| mapping(row?).ok_or_else(|| unreadable("a PCI mapping makes no sense")));
    mappings.collect()
}

/// `/cluster/status`. Only a host that is alone has no `cluster` row.
pub fn quorum(body: &str) -> Result<Quorum, PveError> {
    let mut hosts = 0;
    for row in rows(body)? {
        let row = row?;
        if row.is("type", "cluster") {
            return Ok(Quorum::Cluster {
                quorate: row.flag("quorate")?,
            });
        }
        hosts += usize::from(row.is("type", "node"));
    }
    match hosts {
        1 => Ok(Quorum::Standalone),
        _ => Err(unreadable("it shows neither a cluster nor a single host")),
    }
}

/// `/cluster/config/nodes` and `/cluster/config/qdevice`, which is empty where there is none.
pub fn votes(nodes: &str, qdevice: &str) -> Result<Votes, PveError> {
    let mut by_host = BTreeMap::new();
    for row in rows(nodes)? {
        let row = row?;
        let host = row.host().ok_or_else(|| unreadable("a member has no name"))?;
        by_host.insert(host, row.count("quorum_votes")?.unwrap_or(1));
    }
    if by_host.is_empty() {
        return Err(unreadable("it lists no member"));
    }

    // `pvecm` gives the algorithm "last man standing" a vote for every host but one, and the other algorithm one vote.
    let qdevice = object(qdevice)?;
    let all_but_one = count(by_host.keys().skip(1));
    let qdevice = qdevice.has("State").then(|| QDevice {
        votes: if qdevice.is("Algorithm", "LMS") { all_but_one } else { 1 },
        is_connected: qdevice.is("State", "Connected"),
    });
    Ok(Votes { by_host, qdevice })
}

/// `/nodes`: the fingerprints of the hosts' own certificates. No two PVE clusters share one.
pub fn fingerprints(body: &str) -> Result<BTreeSet<String>, PveError> {
    let rows: Vec<Row> = rows(body)?.collect::<Result<_, _>>()?;
    Ok(rows.iter().filter_map(|row| row.text("ssl_fingerprint")).collect())
}

/// `/cluster/ha/status/current`, where maintenance shows only in free text.
pub fn hosts_in_maintenance(body: &str) -> Result<BTreeSet<HostName>, PveError> {
    let rows: Vec<Row> = rows(body)?.collect::<Result<_, _>>()?;
    // Even with no HA at all, there is a row for the quorum.
    if !rows.iter().any(|row| row.text("type").is_some()) {
        return Err(unreadable("it has no status in it"));
    }
    let in_maintenance = |row: &&Row| {
        let status = row.text("status").unwrap_or_default();
        row.is("type", "lrm") && status.contains("maintenance mode")
    };
    Ok(rows.iter().filter(in_maintenance).filter_map(Row::host).collect())
}

/// `/access/permissions` and `/access/acl`.
pub fn privileges(permissions: &str, acl: &str) -> Result<Privileges, PveError> {
    let paths = object(permissions)?;
    let of_path = |path: &str| {
        let granted = paths.child(path);
        let with_propagation = |privilege: &str| (privilege.to_owned(), granted.flag(privilege).unwrap_or(false));
        (path.to_owned(), granted.keys().map(with_propagation).collect())
    };
    let mut privileges = Privileges {
        granted: paths.keys().map(of_path).collect(),
        evaluated: ALWAYS_EVALUATED.map(String::from).into(),
        ..Privileges::default()
    };
    for entry in rows(acl)? {
        let entry = entry?;
        let path = entry
            .text("path")
            .ok_or_else(|| unreadable("an ACL entry has no `path`"))?;
        if entry.is("roleid", "NoAccess") {
            privileges.denials.insert(path.clone());
        }
        privileges.evaluated.insert(path);
    }
    Ok(privileges)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn votes_are_the_hosts_own_and_the_qdevices_by_its_algorithm() {
        let nodes =
            r#"{"data": [{"node": "a", "quorum_votes": "2"}, {"node": "b", "quorum_votes": 1}, {"node": "c"}]}"#;
        for (qdevice, expected) in [
            ("{}", None),
            (
                r#"{"State": "Connected", "Algorithm": "Fifty-Fifty split"}"#,
                Some((1, true)),
            ),
            (r#"{"State": "Connect failed", "Algorithm": "LMS"}"#, Some((2, false))),
        ] {
            let read = votes(nodes, &format!(r#"{{"data": {qdevice}}}"#)).unwrap();
            assert_eq!(Vec::from_iter(read.by_host.into_values()), [2, 1, 1]);
            assert_eq!(read.qdevice.map(|found| (found.votes, found.is_connected)), expected);
        }
    }
}
