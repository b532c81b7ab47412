//! Keeps the configuration of a PVE template read.

use std::collections::BTreeSet;

use tokio::sync::watch;
use url::form_urlencoded::Serializer;

use super::{Addressee, Poller};
use crate::{
    model::{
        base::ids::{HostName, TemplateId},
        observed::pve::{GuestRow, PollTargets, PveReadings, Reading, VmConfig},
    },
    pve::{Api, parse},
};

/// What the cluster's list, which is read anyway, says of a template. A change hints at a new configuration.
#[derive(PartialEq)]
struct Listing {
    row: Option<GuestRow>,
    is_template: bool,
}

impl Listing {
    fn of(id: &TemplateId, pve: &PveReadings) -> Option<Self> {
        let resources = pve.resources.get()?;
        Some(Self {
            row: resources.guests.get(&id.vmid).cloned(),
            is_template: resources.templates.contains(&id.vmid),
        })
    }

    fn is_on(&self, host: &HostName) -> bool {
        self.row.as_ref().is_some_and(|row| row.host == *host)
    }
}

impl<A: Api + ?Sized> Poller<A> {
    pub(super) async fn template_loop(&self, id: &TemplateId, targets: &watch::Receiver<PollTargets>) {
        let mut last_slow_round = None;
        let mut last_listing = None;
        while targets.borrow().templates.contains(id) {
            let listing = self.look(|pve| Listing::of(id, pve));
            let last_try_failed = self.look(|pve| has_failed(id, pve));
            // There is no use in asking again and again for a template that the list says is not there.
            let may_be_there = listing.as_ref().is_none_or(|listing| listing.is_on(&id.host));
            let is_due = self.is_slow_round_due(&mut last_slow_round);
            let may_have_changed = is_due || listing != last_listing;
            if may_have_changed || (last_try_failed && may_be_there) {
                self.read_template(id).await;
            }
            let snapshots = Vec::from_iter(targets.borrow().snapshots.iter().filter(|(of, _)| of == id).cloned());
            for snapshot in &snapshots {
                let is_read = self.look(|pve| pve.snapshots.get(snapshot).is_some_and(|read| read.get().is_some()));
                if may_have_changed || (!is_read && may_be_there) {
                    self.read_snapshot(snapshot).await;
                }
            }
            last_listing = listing;
            self.pause().await;
        }
        self.publish(|pve| {
            pve.templates.remove(id);
            pve.snapshots.retain(|(of, _), _| of != id);
        });
    }

    /// Reads one template once, whether or not it is a target.
    pub async fn read_template(&self, id: &TemplateId) {
        self.read_config(id, "current=1", |pve| pve.templates.entry(id.clone()).or_default())
            .await;
    }

    pub(super) async fn read_snapshot(&self, snapshot: &(TemplateId, String)) {
        let (id, name) = snapshot;
        let query = Serializer::new(String::new()).append_pair("snapshot", name).finish();
        self.read_config(id, &query, |pve| pve.snapshots.entry(snapshot.clone()).or_default())
            .await;
    }

    async fn read_config(
        &self,
        id: &TemplateId,
        query: &str,
        pick: impl FnOnce(&mut PveReadings) -> &mut Reading<VmConfig>,
    ) {
        let _lock = self.lock(Addressee::Host(id.host.clone())).await;
        let began = self.now();
        let path = ["qemu", &id.vmid.to_string(), "config"];
        let reply = self.get_from(&id.host, &path, Some(query)).await;
        let result = reply.and_then(|body| parse::vm_config(&body));
        // The images come first, so that no snapshot has the template without them.
        let isos = result.iter().flat_map(|config| &config.isos);
        for store in BTreeSet::from_iter(isos.map(|iso| &iso.store)) {
            self.read_iso_images(&id.host, store).await;
        }
        self.record(&id.host, began, result, pick);
    }

    async fn read_iso_images(&self, host: &HostName, store: &str) {
        // Asking a store that is down would tie up one of the host's workers.
        if !self.look(|pve| is_up(host, store, pve)) {
            return;
        }
        let began = self.now();
        let reply = self
            .get_from(host, &["storage", store, "content"], Some("content=iso"))
            .await;
        let result = reply.and_then(|body| parse::volumes(&body));
        self.record(host, began, result, |pve| {
            pve.host_mut(host).iso_images.entry(store.to_owned()).or_default()
        });
    }
}

fn is_up(host: &HostName, store: &str, pve: &PveReadings) -> bool {
    pve.store(host, store).is_some_and(|store| store.active) || pve.is_silent(host)
}

/// Whether the template, or the images in one of its stores, could be read now and were not.
fn has_failed(id: &TemplateId, pve: &PveReadings) -> bool {
    let Some(config) = pve.templates.get(id).filter(|config| config.error.is_none()) else {
        return true;
    };
    let mut isos = config.get().into_iter().flat_map(|config| &config.isos);
    isos.any(|iso| {
        let images = pve.host(&id.host).iso_images.get(&iso.store);
        images.is_none_or(Reading::is_failing) && is_up(&id.host, &iso.store, pve)
    })
}
