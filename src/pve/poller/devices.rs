//! Reads which PCI devices are mapped and which are taken, for a host where a group needs one.
//!
//! Each running VM's configuration is read once and kept until that VM stops, so at rest this costs one request in a
//! slow round, however many guests there are.

use tokio::sync::watch;
use url::form_urlencoded::Serializer;

use super::{Addressee, Poller};
use crate::{
    model::{
        base::ids::HostName,
        observed::pve::{HeldDevices, PollTargets, PveReadings},
    },
    pve::{Api, parse},
};

impl<A: Api + ?Sized> Poller<A> {
    pub(super) async fn device_loop(&self, host: &HostName, targets: &watch::Receiver<PollTargets>) {
        let mut last_slow_round = None;
        while targets.borrow().device_hosts.contains(host) {
            let has_failed = self.look(|pve| pve.host(host).stale_mappings.is_failing());
            if self.is_slow_round_due(&mut last_slow_round) || has_failed {
                self.read_mappings(host).await;
            }
            self.read_held_devices(host).await;
            self.pause().await;
        }
        self.publish(|pve| {
            if let Some(readings) = pve.hosts.get_mut(host) {
                readings.held_devices.clear();
            }
        });
    }

    /// They are the cluster's. But only the host itself can hold its entries against its hardware, so it answers.
    pub(super) async fn read_mappings(&self, host: &HostName) {
        let _lock = self.lock(Addressee::Host(host.clone())).await;
        let began = self.now();
        let query = Serializer::new(String::new()).append_pair("check-node", host).finish();
        let reply = match self.ensure_reachable(host) {
            Ok(()) => self.client.get(&["cluster", "mapping", "pci"], Some(&query)).await,
            Err(error) => Err(error),
        };
        let mut result = reply.clone().and_then(|body| parse::pci_mappings(&body));
        if let Ok(new) = &result {
            let before = self.look(|pve| pve.pci_mappings.get().cloned()).unwrap_or_default();
            let lost = before.keys().filter(|name| !new.contains_key(*name));
            let paths = lost.map(|name| format!("/mapping/pci/{name}"));
            result = self.unless_hidden(paths.collect(), "Mapping.Audit").and(result);
        }
        let stale = result.clone().and(reply).and_then(|body| parse::stale_mappings(&body));
        self.record("PCI mappings", began, result, |pve| &mut pve.pci_mappings);
        self.record(host, began, stale, |pve| &mut pve.host_mut(host).stale_mappings);
    }

    pub(super) async fn read_held_devices(&self, host: &HostName) {
        let unread =
            self.look(|pve| Vec::from_iter(pve.vms_with_unread_devices(host).map(|(vmid, guest)| (vmid, guest.pid))));
        for (vmid, pid) in unread {
            // The lock is taken for each VM, so that the host's polls go on between hundreds of them.
            let _lock = self.lock(Addressee::Host(host.clone())).await;
            let began = self.now();
            let path = ["qemu", &vmid.to_string(), "config"];
            let reply = self.get_from(host, &path, Some("current=1")).await;
            let result = reply.and_then(|body| parse::vm_config(&body)).map(|config| config.pci);

            // One VM that is unknown closes the limit, so the others can wait for the next poll.
            let has_failed = result.is_err();
            let mut held = HeldDevices {
                pid,
                ..HeldDevices::default()
            };
            held.requests.record(began, result);
            self.publish(|pve| {
                forget_stopped(host, pve);
                pve.host_mut(host).held_devices.insert(vmid, held);
            });
            if has_failed {
                return;
            }
        }
    }
}

fn forget_stopped(host: &HostName, pve: &mut PveReadings) {
    let readings = pve.host_mut(host);
    let Some(usage) = readings.usage.get() else { return };
    readings
        .held_devices
        .retain(|vmid, _| usage.guests.get(vmid).is_some_and(|guest| guest.running));
}
