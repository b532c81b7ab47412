//! The GET calls, in each version's shapes, silently filtered by privilege as PVE's are.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Failure, Guest, Host, Pve};
use crate::lab::{MIB, kube::store::merge};

impl Pve {
    /// Whether the host that was asked can see another.
    fn reaches(&self, entry: &str, host: &str) -> bool {
        entry == host || (self.hosts[host].online && !self.hosts[host].isolated && !self.hosts[entry].isolated)
    }

    /// The `data` of a reply from the host `entry`. `path` follows `/api2/json`.
    pub fn get(&mut self, entry: &str, path: &[&str], query: &str, now: Timestamp) -> Result<Value, Failure> {
        Ok(match path {
            ["version"] => {
                json!({"version": format!("{}.0.1", self.version), "release": format!("{}.0", self.version), "repoid": "lab"})
            }
            ["access", "permissions"] => self.permissions(parameter(query, "path").as_deref()),
            ["access", "acl"] => self.acl(),
            ["cluster", "mapping", "pci"] if self.version >= 8 => {
                self.mapping_list(parameter(query, "check-node").as_deref())
            }
            ["cluster", "sdn", "vnets"] => self.vnet_list(),
            ["cluster", "status"] => {
                self.require("/", "Sys.Audit")?;
                let quorate = u8::from(self.is_quorate() && !self.hosts[entry].isolated);
                let cluster = json!({"type": "cluster", "id": "cluster", "name": self.name, "nodes": self.hosts.len(), "version": 2, "quorate": quorate});
                let node = |name: &String| json!({"type": "node", "id": format!("node/{name}"), "name": name, "online": u8::from(self.reaches(entry, name))});
                (self.hosts.len() > 1)
                    .then_some(cluster)
                    .into_iter()
                    .chain(self.hosts.keys().map(node))
                    .collect()
            }
            ["cluster", "config", "nodes"] => {
                self.require("/", "Sys.Audit")?;
                let member = |name| json!({"node": name, "name": name, "quorum_votes": "1"});
                self.hosts.keys().filter(|_| self.hosts.len() > 1).map(member).collect()
            }
            ["cluster", "config", "qdevice"] => {
                self.require("/", "Sys.Audit")?;
                match self.qdevice {
                    true => json!({"State": "Connected", "Algorithm": "Fifty-Fifty split"}),
                    false => json!({}),
                }
            }
            ["nodes"] => {
                let node = |name| json!({"node": name, "ssl_fingerprint": format!("{}:{name}", self.name)});
                self.hosts.keys().map(node).collect()
            }
            ["cluster", "resources"] => {
                self.rebroadcast(now);
                self.resources(entry, parameter(query, "type").as_deref())
            }
            ["cluster", "ha", "groups"] => {
                self.require("/", "Sys.Audit")?;
                let row = |(name, members)| json!({"group": name, "type": "group", "nodes": members});
                self.ha_groups.iter().map(row).collect()
            }
            ["cluster", "ha", "resources"] => {
                self.require("/", "Sys.Audit")?;
                let managed = self.guests.iter().filter(|(_, guest)| guest.ha);
                managed
                    .map(|(vmid, _)| json!({"sid": format!("vm:{vmid}"), "type": "vm", "state": "started"}))
                    .collect()
            }
            ["cluster", "replication"] => {
                let replicated = self
                    .guests
                    .iter()
                    .filter(|(vmid, guest)| guest.replicated && self.sees(**vmid));
                replicated
                    .map(|(vmid, _)| json!({"id": format!("{vmid}-0"), "type": "local", "guest": vmid, "jobnum": 0}))
                    .collect()
            }
            ["cluster", "ha", "status", "current"] => {
                self.require("/", "Sys.Audit")?;
                let mode = |maintenance| if maintenance { "maintenance mode" } else { "idle" };
                let quorum = json!({"type": "quorum", "id": "quorum", "node": entry, "status": "OK", "quorate": u8::from(self.is_quorate())});
                let manager = |(name, host): (&String, &Host)| json!({"type": "lrm", "id": format!("lrm:{name}"), "node": name, "status": format!("{name} ({}, now)", mode(host.maintenance))});
                [quorum].into_iter().chain(self.hosts.iter().map(manager)).collect()
            }
            ["nodes", host, ..] if !self.hosts.contains_key(*host) => {
                return Err((500, format!("hostname lookup '{host}' failed")));
            }
            ["nodes", host, ..] if !self.reaches(entry, host) => return Err((595, "No route to host".to_owned())),
            ["nodes", host, rest @ ..] => self.get_on(host, rest, query, now)?,
            _ => return Err((501, "Method not implemented".to_owned())),
        })
    }

    fn resources(&self, entry: &str, only: Option<&str>) -> Value {
        let nodes = self.hosts.iter().map(|(name, host)| {
            let online = self.reaches(entry, name);
            let mut row = json!({"type": "node", "id": format!("node/{name}"), "node": name, "status": if online { "online" } else { "offline" }});
            if online && self.may(&format!("/nodes/{name}"), "Sys.Audit") {
                merge(&mut row, &json!({"maxmem": host.memory, "maxcpu": host.cpus}));
            }
            if self.version >= 9 {
                row["hastate"] = if host.maintenance { "maintenance" } else { "online" }.into();
            }
            row
        });
        let guests = self.guests.iter().filter(|(vmid, _)| self.sees(**vmid)).map(|(vmid, guest)| {
            let kind = if guest.container { "lxc" } else { "qemu" };
            let mut row = json!({"type": kind, "id": format!("{kind}/{vmid}"), "vmid": vmid, "node": guest.host, "status": "unknown"});
            merge(&mut row, &json!({"lock": guest.lock, "tags": if guest.tags.is_empty() { " " } else { &guest.tags }}));
            // PVE forgets what a silent host last said after five minutes, and the lab at once.
            let is_reported = self.hosts.get(&guest.host).is_some_and(|host| host.online);
            if let Some(old) = self.broadcast.1.get(vmid).filter(|_| is_reported) {
                let cpus = old.cpulimit.map_or(json!(old.vcpus()), |limit| json!(limit.parse::<f64>().unwrap()));
                merge(&mut row, &json!({"name": old.name, "maxmem": old.memory, "maxcpu": cpus, "maxdisk": boot_disk(old)}));
                merge(&mut row, &json!({"template": u8::from(old.template), "status": status(old)}));
            }
            row
        });
        let stores = self
            .hosts
            .keys()
            .flat_map(|name| self.store_resources(name, self.reaches(entry, name)));
        let zones = self.hosts.keys().flat_map(|name| self.zone_resources(name));
        let is_wanted = |row: &Value| match only {
            Some("vm") => !row["vmid"].is_null(),
            Some(kind) => row["type"] == kind,
            None => true,
        };
        nodes
            .chain(guests)
            .chain(stores)
            .chain(zones)
            .filter(is_wanted)
            .collect()
    }

    fn get_on(&self, name: &str, path: &[&str], query: &str, now: Timestamp) -> Result<Value, Failure> {
        let host = &self.hosts[name];
        Ok(match path {
            ["status"] => {
                self.require(&format!("/nodes/{name}"), "Sys.Audit")?;
                let (used, _) = self.memory_use(name);
                let free = if self.version >= 8 {
                    (host.memory - used) / 16
                } else {
                    host.memory - used
                };
                let cpus =
                    json!({"cpus": host.cpus, "cores": host.cpus / 2, "sockets": 1, "mhz": "3400.000", "hvm": "1"});
                json!({"memory": {"total": host.memory, "used": used, "free": free}, "cpuinfo": cpus, "loadavg": ["0.40", "0.30", "0.30"]})
            }
            ["tasks"] if parameter(query, "source").as_deref() == Some("active") => {
                let may_see = self.may(&format!("/nodes/{name}"), "Sys.Audit");
                let running = self.tasks.iter().filter(|(host, ..)| may_see && *host == name);
                running
                    .map(|(_, kind, vmid)| json!({"type": kind, "id": vmid.to_string(), "status": "RUNNING"}))
                    .collect()
            }
            [kind @ ("qemu" | "lxc")] => {
                let listed = self
                    .on(name)
                    .filter(|(vmid, guest)| guest.container == (*kind == "lxc") && self.sees(**vmid));
                listed.map(|(vmid, guest)| self.guest_row(*vmid, guest, now)).collect()
            }
            ["qemu", vmid, rest @ ..] => {
                let missing = || {
                    (
                        500,
                        format!("Configuration file 'nodes/{name}/qemu-server/{vmid}.conf' does not exist"),
                    )
                };
                self.require(&format!("/vms/{vmid}"), "VM.Audit")?;
                let (vmid, guest) = self
                    .on(name)
                    .find(|(id, guest)| id.to_string() == *vmid && !guest.container)
                    .ok_or_else(missing)?;
                match rest {
                    ["config"] => {
                        let state = guest.as_of(parameter(query, "snapshot").as_deref());
                        self.config(*vmid, state.map_err(|why| (500, why))?)
                    }
                    ["status", "current"] => {
                        let mut row = self.guest_row(*vmid, guest, now);
                        let is_paused = guest.paused && guest.started.is_some();
                        row["qmpstatus"] = if is_paused { "paused" } else { status(guest) }.into();
                        row["ha"] = json!({"managed": u8::from(guest.ha)});
                        row
                    }
                    _ => return Err((501, "Method not implemented".to_owned())),
                }
            }
            ["storage"] => self.store_list(name, parameter(query, "content").as_deref()),
            ["storage", store, "content"] => self.iso_list(name, store)?,
            ["network"] => self.bridge_list(name, parameter(query, "type").as_deref() == Some("any_bridge")),
            ["sdn", "zones", zone, "content"] => {
                self.require(&format!("/sdn/zones/{zone}"), "SDN.Audit")?;
                self.zone_content(name, zone)
            }
            ["rrddata"] => {
                self.require(&format!("/nodes/{name}"), "Sys.Audit")?;
                parameter(query, "timeframe").ok_or((400, "Parameter verification failed.".to_owned()))?;
                self.last_hour(name, now)
            }
            _ => return Err((501, "Method not implemented".to_owned())),
        })
    }

    /// A mean for each minute. Those from before the host began to record have only their time.
    fn last_hour(&self, name: &str, now: Timestamp) -> Value {
        const MINUTES_RECORDED: i64 = 20;
        let (used, cache) = self.memory_use(name);
        let means = json!({"memtotal": self.hosts[name].memory, "memused": used as f64, "arcsize": (self.version >= 9).then_some(cache as f64)});
        let row = |minutes_ago| {
            let mut row = json!({"time": (now.as_second() / 60 - minutes_ago) * 60});
            if minutes_ago < MINUTES_RECORDED {
                merge(&mut row, &means);
            }
            row
        };
        (0..60).rev().map(row).collect()
    }

    fn guest_row(&self, vmid: u32, guest: &Guest, now: Timestamp) -> Value {
        let id = if guest.container && self.version == 7 {
            json!(vmid.to_string())
        } else {
            json!(vmid)
        };
        let cpus = guest.cpulimit.map_or(json!(guest.vcpus()), Value::from);
        let uptime = guest.started.map_or(0, |started| now.duration_since(started).as_secs());
        let mut row = json!({"vmid": id, "name": guest.name, "status": status(guest), "maxmem": guest.memory, "mem": guest.resident(),
                             "cpus": cpus, "maxdisk": boot_disk(guest), "uptime": uptime});

        let resident = (self.version >= 9 && !guest.container).then(|| guest.resident());
        let balloon = guest.count("balloon").filter(|mib| *mib > 0).map(|mib| mib * MIB);
        // Each start has a process of its own.
        let pid = guest
            .started
            .map(|started| 1000 + (started.as_millisecond() + i64::from(vmid)) % 4_000_000);
        merge(
            &mut row,
            &json!({"template": guest.template.then_some(1), "lock": guest.lock, "memhost": resident, "balloon_min": balloon, "pid": pid}),
        );
        row
    }
}

fn parameter(query: &str, name: &str) -> Option<String> {
    let (_, value) = url::form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name)?;
    Some(value.into_owned())
}

/// A clone has none until its first disk is copied.
fn boot_disk(guest: &Guest) -> u64 {
    if guest.name.starts_with("VM ") { 0 } else { guest.disk }
}

fn status(guest: &Guest) -> &'static str {
    if guest.started.is_some() { "running" } else { "stopped" }
}
