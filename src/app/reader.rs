//! What a question is answered from: the caches of a provider, or those that a command has filled itself.

use std::sync::Arc;

use anyhow::Context;
use futures::future::try_join_all;

use crate::{
    capi::{Api, Need},
    model::{
        base::ids::HostName,
        groups::member::Member,
        observed::{pve::VmLocation, world::World},
        plan::moves,
        snapshot::Snapshot,
        views::own_nodes,
    },
    pve::{self, Poller},
    scaler::{self, Cache},
    telemetry::Journal,
};

const VMS_AT_ONCE: usize = 16;

/// Each takes a connection of its own. On a slow CPU, fifty handshakes at once would all time out.
const REVIEWS_AT_ONCE: usize = 8;

/// A host names its templates, and a template its devices.
const MOST_ROUNDS: usize = 3;

#[derive(Clone)]
pub struct Reader {
    pub cache: Arc<Cache>,
    pub api: Arc<Api>,
    pub poller: Arc<Poller>,
    pub is_pve_unverified: bool,
    /// Only a provider has one.
    pub journal: Option<Arc<Journal>>,
}

/// For the further readings of PVE that one question needs. A provider's own decisions never rest on them.
pub struct Inquiry<'a> {
    reader: &'a Reader,
    pub pve: Poller<&'a (dyn pve::Api + 'static)>,
}

impl Reader {
    pub fn inquire(&self) -> Inquiry<'_> {
        Inquiry {
            reader: self,
            pve: self.poller.aside(),
        }
    }

    /// Those of these rights that our identity lacks.
    pub async fn missing_rights(&self, needs: Vec<Need>) -> anyhow::Result<Vec<Need>> {
        let mut allowed = Vec::new();
        for some in needs.chunks(REVIEWS_AT_ONCE) {
            let reviews = try_join_all(some.iter().map(|need| self.api.is_allowed(need)));
            allowed.extend(reviews.await.context("cannot review our own RBAC")?);
        }
        Ok(needs
            .into_iter()
            .zip(allowed)
            .filter(|(_, allowed)| !allowed)
            .map(|(need, _)| need)
            .collect())
    }
}

impl Inquiry<'_> {
    pub fn world(&self) -> World {
        World {
            pve: self.pve.readings(),
            ..self.reader.cache.world()
        }
    }

    /// With every host read, though a provider polls only those that have a group. `edit` may add groups.
    pub async fn of_every_host(&self, edit: impl Fn(&mut World)) -> Snapshot {
        let build = || {
            let mut world = self.world();
            world.policy.read_all_hosts = true;
            edit(&mut world);
            Snapshot::build(world)
        };
        let mut snapshot = build();
        for _ in 0..MOST_ROUNDS {
            let can_be_read = snapshot.world.pve.resources.error.is_none();
            if !can_be_read || !self.pve.read_untried(&snapshot.poll_targets).await {
                break;
            }
            snapshot = build();
        }
        snapshot
    }

    /// Looks at the VMs and the pods of these Machines, as a provider will before it replaces one.
    pub async fn examine(&self, members: &[&Member]) {
        let pve = self.pve.readings();
        self.read_vms(members.iter().filter_map(|member| member.vm_location(&pve)))
            .await;
        let nodes = members.iter().copied().filter_map(moves::survey_target);
        scaler::survey(&self.reader.api, &self.reader.cache, nodes.collect()).await;
    }

    /// Reads the UUIDs that may tell which guests the Nodes without a Machine are. With no host, on any.
    pub async fn find_own_nodes(&self, world: &World, host: Option<&HostName>) {
        let vms = own_nodes::worth_reading(world).into_iter();
        self.read_vms(vms.filter(|vm| host.is_none_or(|host| vm.host == *host)))
            .await;
    }

    /// For what would keep them from being destroyed.
    pub async fn read_vms(&self, vms: impl Iterator<Item = VmLocation>) {
        for some in Vec::from_iter(vms).chunks(VMS_AT_ONCE) {
            self.pve.reread_vms(some).await;
        }
    }
}
