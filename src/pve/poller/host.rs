//! What is read of one host: its guests and memory in every poll, its stores and bridges less often.

use std::collections::BTreeMap;

use futures::future::join;
use jiff::Timestamp;
use tokio::sync::watch;

use super::{Addressee, Poller, lost_any};
use crate::{
    model::{
        base::{
            ids::HostName,
            units::{Bytes, age},
        },
        observed::pve::{
            BridgeKind, ErrorKind, Guest, HostReadings, HostUsage, PollTargets, PveError, Reading, Storage, boot_disks,
        },
    },
    pve::{Api, parse},
};

type Guests = BTreeMap<u32, Guest>;

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// The VMs and the memory. The containers are taken to be as they were.
    Vms,
    Guests,
    Everything,
}

impl<A: Api + ?Sized> Poller<A> {
    pub(super) async fn host_loop(&self, host: &HostName, targets: &watch::Receiver<PollTargets>) {
        let mut last_slow_round = None;
        let mut depth = Depth::Vms;
        while targets.borrow().hosts.contains(host) {
            // A host that has just come back may have come back with other bridges or stores.
            let was_down = self.look(|pve| pve.host(host).usage.error.is_some());
            let is_all_due = self.is_slow_round_due(&mut last_slow_round) || was_down;
            // No worker is a container, so their list can be spared every second time.
            depth = match depth {
                _ if is_all_due => Depth::Everything,
                Depth::Vms => Depth::Guests,
                Depth::Guests | Depth::Everything => Depth::Vms,
            };
            self.poll_host(host, depth).await;
            self.pause().await;
        }
        self.publish(|pve| drop(pve.hosts.remove(host)));
    }

    pub(super) async fn poll_host(&self, host: &HostName, depth: Depth) {
        let _lock = self.lock(Addressee::Host(host.clone())).await;
        let began = self.now();
        let usage = self.fetch_usage(host, depth, began).await;
        let disks = usage.as_ref().ok().map(|usage| boot_disks(&usage.guests));
        self.record_usage(host, began, usage);
        let Some(disks) = disks else { return };

        let everything = depth == Depth::Everything;
        if everything {
            self.read_zfs_cache(host).await;
        }
        if everything || self.look(|pve| pve.host(host).bridges.is_failing()) {
            self.read_bridges(host).await;
        }
        self.read_broken_zones(host, depth).await;
        if everything || self.look(|pve| are_stores_due(pve.host(host), &disks)) {
            self.read_storage(host, disks).await;
        }
    }

    /// What can have changed since the last poll, in two round trips, for a write that is waiting.
    pub(super) async fn reread_host(&self, host: &HostName) {
        let began = self.now();
        let (vms, containers) = join(self.list_vms(host), self.list_containers(host)).await;
        let guests = match vms.and_then(|vms| Ok(vms.into_iter().chain(containers?).collect())) {
            Ok(guests) => guests,
            Err(error) => return self.record_usage(host, began, Err(error)),
        };
        let disks = boot_disks(&guests);
        let stores = async {
            if !self.look(|pve| do_stores_hang(pve.host(host))) {
                self.read_storage(host, disks).await;
            }
        };
        let usage = async {
            let sight = self.vouch_for(host, &guests, began);
            let (sight, status) = join(sight, self.get_from(host, &["status"], None)).await;
            let usage = sight.and(status).and_then(|status| parse::usage(&status, guests));
            self.record_usage(host, began, usage);
        };
        join(usage, stores).await;
    }

    /// The VMs in one round trip, for a removal that is waiting. The cluster's list shows any new container.
    pub(super) async fn reread_vm_list(&self, host: &HostName) {
        let Some(mut guests) = self.look(|pve| pve.host(host).usage.get().map(containers_of)) else {
            return self.reread_host(host).await;
        };
        let began = self.now();
        let (vms, status) = join(self.list_vms(host), self.get_from(host, &["status"], None)).await;
        let usage = async {
            guests.extend(vms?);
            self.vouch_for(host, &guests, began).await?;
            parse::usage(&status?, guests)
        };
        self.record_usage(host, began, usage.await);
    }

    pub(super) async fn get_from(
        &self,
        host: &HostName,
        path: &[&str],
        query: Option<&str>,
    ) -> Result<String, PveError> {
        self.ensure_reachable(host)?;
        self.client.get(&[&["nodes", host], path].concat(), query).await
    }

    /// PVE would wait thirty seconds for a host that it knows to be gone.
    pub(super) fn ensure_reachable(&self, host: &HostName) -> Result<(), PveError> {
        if self.look(|pve| pve.is_lost(host)) {
            return Err(PveError {
                kind: ErrorKind::Unreachable,
                message: format!("{host} is offline"),
            });
        }
        Ok(())
    }

    fn record_usage(&self, host: &HostName, began: Timestamp, result: Result<HostUsage, PveError>) {
        self.record(host, began, result, |pve| &mut pve.host_mut(host).usage);
    }

    /// Guests come before the host's used memory. Memory that a guest touches in between then counts twice, as
    /// untouched and as used. In the other order it would count as neither.
    async fn fetch_usage(&self, host: &HostName, depth: Depth, began: Timestamp) -> Result<HostUsage, PveError> {
        let mut guests = self.list_vms(host).await?;
        let known_containers = self.look(|pve| Some(containers_of(pve.host(host).usage.get()?)));
        let containers = match known_containers {
            Some(known) if depth == Depth::Vms => known,
            _ => self.list_containers(host).await?,
        };
        // A VM may have been given the id of a container that is gone.
        for (vmid, container) in containers {
            guests.entry(vmid).or_insert(container);
        }
        let status = self.get_from(host, &["status"], None).await?;
        self.vouch_for(host, &guests, began).await?;
        parse::usage(&status, guests)
    }

    /// Reads the privileges again if this list may be short for want of them.
    async fn vouch_for(&self, host: &HostName, guests: &Guests, began: Timestamp) -> Result<(), PveError> {
        let guests_may_be_hidden = self.look(|pve| match pve.host(host).usage.get() {
            Some(before) => lost_any(&before.guests, guests),
            // With no earlier list to compare, only privileges that were read just now vouch for this one.
            None => pve.privileges.at().is_some_and(|read| age(began, read) > self.interval),
        });
        if guests_may_be_hidden {
            self.confirm_sight().await
        } else {
            Ok(())
        }
    }

    async fn list_vms(&self, host: &HostName) -> Result<Guests, PveError> {
        parse::vms(&self.list_guests(host, "qemu").await?)
    }

    async fn list_containers(&self, host: &HostName) -> Result<Guests, PveError> {
        parse::containers(&self.list_guests(host, "lxc").await?)
    }

    /// A guest that is destroyed while PVE is listing fails the whole list, so that gets a second try.
    async fn list_guests(&self, host: &HostName, kind: &str) -> Result<String, PveError> {
        let may_have_lost_a_guest = |error: &PveError| matches!(error.kind, ErrorKind::Missing | ErrorKind::Other);
        let reply = match self.get_from(host, &[kind], None).await {
            Err(error) if may_have_lost_a_guest(&error) => self.get_from(host, &[kind], None).await,
            reply => reply,
        };
        // What is missing then is one guest. The host's last reading still stands.
        reply.map_err(|error| match error.kind {
            ErrorKind::Missing => PveError {
                kind: ErrorKind::Other,
                ..error
            },
            _ => error,
        })
    }

    /// `includes` are the boot disks that were listed just before.
    async fn read_storage(&self, host: &HostName, includes: BTreeMap<u32, Bytes>) {
        let began = self.now();
        // Without the filter PVE also probes backup shares, which can hang.
        let reply = self.get_from(host, &["storage"], Some("content=images")).await;
        let mut result = reply
            .and_then(|body| parse::stores(&body))
            .map(|stores| Storage { stores, includes });
        if let Ok(new) = &result {
            let before = self.look(|pve| pve.host(host).storage.get().map(|old| old.stores.clone()));
            let lost = before
                .into_iter()
                .flatten()
                .filter(|store| new.store(&store.name).is_none());
            let paths = lost.map(|store| format!("/storage/{}", store.name));
            result = self.unless_hidden(paths.collect(), "Datastore.Audit").and(result);
        }
        self.record(host, began, result, |pve| &mut pve.host_mut(host).storage);
    }

    async fn read_zfs_cache(&self, host: &HostName) {
        let began = self.now();
        let reply = self.get_from(host, &["rrddata"], Some("timeframe=hour")).await;
        let result = reply.and_then(|body| parse::zfs_cache(&body));
        self.record(host, began, result, |pve| &mut pve.host_mut(host).zfs_cache);
    }

    /// A zone that is in error can still have sound vnets.
    async fn read_broken_zones(&self, host: &HostName, depth: Depth) {
        let zones = self.look(|pve| pve.cluster_host(host).map(|member| member.zones.clone()));
        let mut broken = zones.unwrap_or_default();
        broken.retain(|_, state| state == "error");
        let is_broken = |zone: &String| broken.contains_key(zone);
        if !self.look(|pve| pve.host(host).sound_vnets.keys().all(is_broken)) {
            self.publish(|pve| pve.host_mut(host).sound_vnets.retain(|zone, _| is_broken(zone)));
        }
        for zone in broken.keys() {
            let is_unread = self.look(|pve| pve.host(host).sound_vnets.get(zone).is_none_or(Reading::is_failing));
            if depth == Depth::Everything || is_unread {
                let began = self.now();
                let reply = self.get_from(host, &["sdn", "zones", zone, "content"], None).await;
                let result = reply.and_then(|body| parse::sound_vnets(&body));
                self.record(host, began, result, |pve| {
                    pve.host_mut(host).sound_vnets.entry(zone.clone()).or_default()
                });
            }
        }
    }

    async fn read_bridges(&self, host: &HostName) {
        let began = self.now();
        let reply = self.get_from(host, &["network"], Some("type=any_bridge")).await;
        let mut result = reply.and_then(|body| parse::bridges(&body));
        if let Ok(new) = &result {
            let before = self.look(|pve| pve.host(host).bridges.get().cloned());
            let lost = before
                .into_iter()
                .flatten()
                .filter(|old| new.iter().all(|bridge| bridge.name != old.name));
            let paths = lost.map(|bridge| format!("/sdn/zones/localnetwork/{}", bridge.name));
            result = self.unless_hidden(paths.collect(), "SDN.Audit").and(result);
        }
        if result.iter().flatten().any(|bridge| bridge.kind == BridgeKind::Vnet) {
            let reply = self.client.get(&["cluster", "sdn", "vnets"], None).await;
            let zones = reply.and_then(|body| parse::vnet_zones(&body));
            self.record("vnets", began, zones, |pve| &mut pve.vnet_zones);
        }
        self.record(host, began, result, |pve| &mut pve.host_mut(host).bridges);
    }
}

fn containers_of(usage: &HostUsage) -> Guests {
    let containers = usage.guests.iter().filter(|(_, guest)| guest.container);
    containers.map(|(vmid, guest)| (*vmid, guest.clone())).collect()
}

/// A store that hangs ties up one of the host's workers each time, so it is left alone until the next slow round.
fn do_stores_hang(readings: &HostReadings) -> bool {
    readings.storage.failed_with(ErrorKind::Unreachable)
}

/// The last try failed, or a disk was added, resized or removed since.
fn are_stores_due(readings: &HostReadings, disks: &BTreeMap<u32, Bytes>) -> bool {
    let disks_have_changed = readings.storage.get().is_some_and(|storage| storage.includes != *disks);
    (readings.storage.is_failing() || disks_have_changed) && !do_stores_hang(readings)
}
