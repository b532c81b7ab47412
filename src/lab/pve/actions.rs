//! What can be done to a VM, and each way in which PVE refuses.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use super::{Guest, Pve};
use crate::lab::MIB;

/// Shorter than PVE's ten seconds, but still behind the hosts' own lists.
const BROADCAST_INTERVAL: Duration = Duration::from_millis(500);

pub struct CloneOrder<'a> {
    pub source: &'a str,
    pub template: u32,
    pub vmid: u32,
    pub name: &'a str,
    pub target: &'a str,
    pub store: Option<&'a str>,
    pub linked: bool,
    pub snapshot: Option<&'a str>,
}

#[derive(Clone, PartialEq)]
pub struct Cloning {
    next_stage: Timestamp,
    finished: Box<Guest>,
}

impl Guest {
    pub fn finish_clone(&mut self) {
        *self = *self.cloning.take().unwrap().finished;
    }

    pub(super) fn as_of(&self, snapshot: Option<&str>) -> Result<&Self, String> {
        let Some(name) = snapshot else { return Ok(self) };
        let found = self.snapshots.get(name);
        found.ok_or_else(|| format!("snapshot '{name}' does not exist"))
    }

    pub(super) fn ensure_unlocked(&self) -> Result<(), String> {
        self.lock.map_or(Ok(()), |lock| Err(format!("VM is locked ({lock})")))
    }
}

impl Pve {
    pub fn next_vmid(&self) -> u32 {
        (100..).find(|vmid| !self.guests.contains_key(vmid)).unwrap()
    }

    pub fn new_uuid(&mut self) -> String {
        self.serial += 1;
        format!(
            "{:08x}-0000-4000-8000-{:012x}",
            self.serial,
            self.serial.wrapping_mul(0x9e37_79b9) >> 16
        )
    }

    fn can_act(&self, host: &str) -> Result<(), String> {
        if !self.hosts.get(host).is_some_and(|host| host.online) {
            return Err(format!("No route to host {host}"));
        }
        if self.is_quorate() {
            Ok(())
        } else {
            Err("cluster not ready - no quorum?".to_owned())
        }
    }

    fn ensure_clonable(&self, template: &Guest, order: &CloneOrder<'_>) -> Result<(), String> {
        template.ensure_unlocked()?;
        if self.guests.contains_key(&order.vmid) {
            return Err(format!("VM {} already exists", order.vmid));
        }
        if order.linked && order.store.is_some() {
            return Err("parameter 'storage' not allowed for linked clones".to_owned());
        }
        // A token is never the login root@pam, not even one of root's.
        if let Some(key) = template.raw_device() {
            return Err(format!("only root can set '{key}' config for non-mapped devices"));
        }
        // The token that CAPMOX's documentation describes has no such right.
        if template.numbered("ide").any(|(_, drive)| drive.starts_with("cdrom,")) {
            return Err("Permission check failed (/, Sys.Console)".to_owned());
        }
        let is_enabled =
            |store: &&str| order.target == order.source || self.hosts[order.source].stores.contains_key(*store);
        if let Some(store) = order.store.filter(|store| !is_enabled(store)) {
            return Err(format!("storage '{store}' is not available on node '{}'", order.source));
        }
        let iso_stores = template.isos().map(|(store, _)| store);
        let mut stores = iso_stores.chain([&*template.store]).chain(order.store);
        if order.target != order.source && !stores.all(|store| self.is_shared(order.source, store)) {
            return Err(format!(
                "can't clone VM to node '{}' (VM uses local storage)",
                order.target
            ));
        }
        let store = self.hosts[order.source].stores.get(&template.store);
        let has_base_image = template.template && store.is_some_and(|store| store.plugin != "lvm");
        if order.linked && !has_base_image {
            return Err("Linked clone feature is not supported for scsi0".to_owned());
        }
        Ok(())
    }

    /// The clone begins as a nameless stub of 512 MiB on the template's host.
    pub fn begin_clone(&mut self, order: &CloneOrder<'_>, now: Timestamp) -> Result<(), String> {
        self.can_act(order.source).and(self.can_act(order.target))?;
        let missing = || {
            format!(
                "Configuration file 'nodes/{}/qemu-server/{}.conf' does not exist",
                order.source, order.template
            )
        };
        let template = self
            .guests
            .get(&order.template)
            .filter(|guest| guest.host == order.source)
            .ok_or_else(missing)?
            .as_of(order.snapshot)?
            .clone();
        self.ensure_clonable(&template, order)?;
        let store = order.store.unwrap_or(&template.store).to_owned();
        self.allocate(order.target, &store, template.disk)?;
        let (name, host) = (order.name.to_owned(), order.target.to_owned());
        let finished = Guest {
            name,
            host,
            store,
            uuid: self.new_uuid(),
            template: false,
            is_node: true,
            started: None,
            snapshots: BTreeMap::new(),
            ..template
        };
        let stub = Guest {
            name: format!("VM {}", order.vmid),
            host: order.source.to_owned(),
            memory: 512 * MIB,
            lock: Some("clone"),
            cloning: Some(Cloning {
                next_stage: now + self.stage,
                finished: Box::new(finished.clone()),
            }),
            ..finished
        };
        self.guests.insert(order.vmid, stub);
        Ok(())
    }

    /// Ends each stop, and moves each clone on by at most one stage. Says whether any clone is still under way.
    pub fn tick(&mut self, now: Timestamp) -> bool {
        let mut busy = false;
        for guest in self.guests.values_mut() {
            if std::mem::take(&mut guest.stopping) {
                guest.started = None;
            }
            let Some(cloning) = &mut guest.cloning else { continue };
            busy = true;
            if now < cloning.next_stage {
            } else if guest.name == cloning.finished.name {
                guest.finish_clone();
            } else {
                cloning.next_stage = now + self.stage;
                (guest.name, guest.memory) = (cloning.finished.name.clone(), cloning.finished.memory);
            }
        }
        busy
    }

    pub(super) fn rebroadcast(&mut self, now: Timestamp) {
        if now >= self.broadcast.0 + BROADCAST_INTERVAL {
            self.broadcast = (now, self.guests.clone());
        }
    }

    /// The outer error refuses the call. The inner one ends the task, in which a resize runs from PVE 8.
    pub fn resize(&mut self, vmid: u32, disk: &str, size: u64) -> Result<Result<(), String>, String> {
        let guest = &self.guests[&vmid];
        let failure = match size.checked_sub(guest.disk) {
            _ if disk != "scsi0" => format!("disk '{disk}' does not exist"),
            None => "shrinking disks is not supported".to_owned(),
            Some(growth) => {
                self.allocate(&guest.host, &guest.store, growth)?;
                self.guest(vmid).disk = size;
                return Ok(Ok(()));
            }
        };
        if self.version >= 8 {
            Ok(Err(failure))
        } else {
            Err(failure)
        }
    }

    /// PVE itself would start a VM that later runs the host out of memory, or in maintenance. Here that fails at once.
    pub fn start(&mut self, vmid: u32, now: Timestamp) -> Result<(), String> {
        let guest = &self.guests[&vmid];
        self.can_act(&guest.host)?;
        for (store, file) in guest.isos() {
            self.ensure_iso_exists(&guest.host, store, file)?;
        }
        for (bridge, vlan) in guest.nics() {
            self.plug(&guest.host, bridge, vlan)?;
        }
        self.ensure_devices_free(guest)?;

        let host = &self.hosts[&guest.host];
        let running = self.on(&guest.host).filter(|(_, other)| other.started.is_some());
        let promised: u64 = running.map(|(_, other)| other.memory).sum();
        let most_vcpus = guest.cores * guest.sockets;
        if most_vcpus > host.cpus {
            return Err(format!("MAX {} vcpus allowed per VM on this node", host.cpus));
        } else if guest.count("vcpus").is_some_and(|vcpus| vcpus > most_vcpus) {
            return Err("maxcpus must be equal to or greater than smp".to_owned());
        } else if host.unyielding() + promised + guest.memory > host.memory {
            return Err("out of memory".to_owned());
        } else if host.maintenance {
            return Err("the host is in maintenance".to_owned());
        }
        self.guest(vmid).started = Some(now);
        Ok(())
    }

    /// The call returns before the VM has stopped.
    pub fn begin_stop(&mut self, host: &str, vmid: u32) -> Result<(), String> {
        self.can_act(host)?;
        if let Some(guest) = self.guests.get_mut(&vmid).filter(|guest| guest.host == host) {
            guest.ensure_unlocked()?;
            guest.stopping = guest.started.is_some();
        }
        Ok(())
    }

    /// By id alone, whoever has it.
    pub fn destroy(&mut self, host: &str, vmid: u32) -> Result<Option<Guest>, String> {
        self.can_act(host)?;
        let Some(guest) = self.guests.get(&vmid).filter(|guest| guest.host == host) else {
            return Ok(None);
        };
        guest.ensure_unlocked()?;
        if guest.count("protection") == Some(1) {
            return Err(format!("can't remove VM {vmid} - protection mode enabled"));
        }
        if guest.ha || guest.replicated {
            let by = if guest.ha { "HA resources" } else { "a replication job" };
            return Err(format!("unable to remove VM {vmid} - used in {by}"));
        }
        if guest.started.is_some() {
            return Err(format!("VM {vmid} is running - destroy failed"));
        }
        Ok(self.guests.remove(&vmid))
    }
}
