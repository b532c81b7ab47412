//! Readings that only a command needs. They are taken on a copy, since a provider would never renew them.

use std::collections::BTreeSet;

use futures::future::{join, join_all, try_join};

use super::{Poller, host::Depth};
use crate::{
    model::{
        base::ids::HostName,
        observed::pve::{PollTargets, PveReadings},
    },
    pve::{Api, parse},
};

impl<A: Api + ?Sized> Poller<A> {
    /// It begins with our readings, and what it reads does not come back.
    pub fn aside(&self) -> Poller<&A> {
        let aside = Poller {
            clock: self.clock.clone(),
            ..Poller::new(&self.client, self.interval)
        };
        aside.publish(|pve| *pve = self.readings());
        aside
    }

    pub fn readings(&self) -> PveReadings {
        self.look(PveReadings::clone)
    }

    /// Reads those hosts and templates that have never been tried. Returns whether there were any.
    pub async fn read_untried(&self, targets: &PollTargets) -> bool {
        let before = self.readings();
        let hosts = Vec::from_iter(targets.hosts.iter().filter(|host| !before.host(host).was_tried()));
        let templates = Vec::from_iter(targets.templates.iter().filter(|id| !before.templates.contains_key(id)));
        let device_hosts = targets.device_hosts.iter();
        let device_hosts = Vec::from_iter(device_hosts.filter(|host| !before.host(host).stale_mappings.was_tried()));

        join_all(hosts.iter().map(|host| self.poll_host(host, Depth::Everything))).await;
        join_all(templates.iter().map(|id| self.read_template(id))).await;
        let snapshots = Vec::from_iter(targets.snapshots.iter().filter(|id| !before.snapshots.contains_key(id)));
        join_all(snapshots.iter().map(|id| self.read_snapshot(id))).await;
        for host in &device_hosts {
            self.read_mappings(host).await;
            self.read_held_devices(host).await;
        }
        !(hosts.is_empty() && templates.is_empty() && snapshots.is_empty() && device_hosts.is_empty())
    }

    pub async fn read_votes(&self) {
        if self.look(|pve| pve.host_names().count() < 2 || pve.resources.error.is_some()) {
            return;
        }
        let began = self.now();
        let replies = try_join(
            self.client.get(&["cluster", "config", "nodes"], None),
            self.client.get(&["cluster", "config", "qdevice"], None),
        );
        let votes = replies
            .await
            .and_then(|(nodes, qdevice)| parse::votes(&nodes, &qdevice));
        self.publish(|pve| pve.votes.record(began, votes));
    }

    /// All that a reboot of the host would interrupt, as it is now.
    pub async fn read_before_a_reboot(&self, host: &HostName) {
        self.reread_cluster().await;
        let tasks = async {
            let began = self.now();
            let reply = self.get_from(host, &["tasks"], Some("source=active")).await;
            let tasks = reply.and_then(|body| parse::tasks(&body));
            self.publish(|pve| pve.host_mut(host).tasks.record(began, tasks));
        };
        join(self.reread_host(host), join(tasks, self.read_votes())).await;
    }

    /// They tell one PVE cluster from another that has the same host names. There are none if PVE does not say.
    pub async fn fingerprints(&self) -> BTreeSet<String> {
        let reply = self.client.get(&["nodes"], None).await;
        reply.and_then(|body| parse::fingerprints(&body)).unwrap_or_default()
    }
}
