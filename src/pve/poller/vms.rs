//! Reads what would keep a VM from being destroyed.
//!
//! Two lists cover the whole cluster. The rest takes two requests for each VM, so it is read only for those that may
//! be about to go: when they become that, in each slow round, and just before a removal.

use std::time::Duration;

use futures::future::{join, join_all, join3};
use tokio::sync::watch;

use super::{Addressee, Poller};
use crate::{
    model::{
        base::units::age,
        observed::pve::{PollTargets, PveError, PveReadings, Reading, VmLocation, VmState},
    },
    pve::{Api, parse},
};

/// A reading that was taken for a removal outlasts that write, though its VM is no target.
const LONGEST_UNWANTED: Duration = Duration::from_secs(30);

impl<A: Api + ?Sized> Poller<A> {
    pub(super) async fn vm_loop(&self, vm: &VmLocation, targets: &watch::Receiver<PollTargets>) {
        let mut last_slow_round = None;
        while targets.borrow().vms.contains(vm) {
            let is_in_doubt = self.look(|pve| pve.vms.get(&vm.vmid).is_none_or(Reading::is_failing));
            if self.is_slow_round_due(&mut last_slow_round) || is_in_doubt {
                self.read_vm_in_turn(vm).await;
            }
            self.pause().await;
        }
    }

    pub(super) fn forget_vms(&self, targets: &PollTargets) {
        let now = self.now();
        let is_wanted = |vmid: u32, reading: &Reading<VmState>| {
            let is_recent = reading.at().is_some_and(|at| age(now, at) < LONGEST_UNWANTED);
            is_recent || targets.vms.iter().any(|vm| vm.vmid == vmid)
        };
        if !self.look(|pve| pve.vms.iter().all(|(vmid, reading)| is_wanted(*vmid, reading))) {
            self.publish(|pve| pve.vms.retain(|vmid, reading| is_wanted(*vmid, reading)));
        }
    }

    /// With one request open to its host at a time.
    pub(super) async fn read_vm_in_turn(&self, vm: &VmLocation) {
        let _lock = self.lock(Addressee::Host(vm.host.clone())).await;
        let began = self.now();
        let state = async { parse::vm_state(&self.get_config(vm).await?, &self.get_status(vm).await?) };
        self.record("VM", began, state.await, |pve| pve.vms.entry(vm.vmid).or_default());
    }

    /// All that bears on these VMs but the cluster's list, in one round trip.
    pub(super) async fn reread_for_removal(&self, vms: &[VmLocation]) {
        let lists = async {
            join(self.read_ha_resources(), self.read_replication()).await;
        };
        let guests = vms
            .iter()
            .map(|vm| self.share(Addressee::VmsOf(vm.host.clone()), self.reread_vm_list(&vm.host)));
        let states = vms.iter().map(|vm| async move {
            let began = self.now();
            let (config, status) = join(self.get_config(vm), self.get_status(vm)).await;
            let state = config.and_then(|config| parse::vm_state(&config, &status?));
            self.record("VM", began, state, |pve| pve.vms.entry(vm.vmid).or_default());
        });
        join3(
            self.share(Addressee::Obstacles, lists),
            join_all(guests),
            join_all(states),
        )
        .await;
    }

    async fn get_config(&self, vm: &VmLocation) -> Result<String, PveError> {
        self.get_from(&vm.host, &["qemu", &vm.vmid.to_string(), "config"], Some("current=1"))
            .await
    }

    async fn get_status(&self, vm: &VmLocation) -> Result<String, PveError> {
        self.get_from(&vm.host, &["qemu", &vm.vmid.to_string(), "status", "current"], None)
            .await
    }

    pub(super) async fn read_ha_resources(&self) {
        let began = self.now();
        let reply = self.client.get(&["cluster", "ha", "resources"], None).await;
        let result = reply.and_then(|body| parse::ha_resources(&body));
        self.record("HA resources", began, result, |pve| &mut pve.ha_resources);
    }

    pub(super) async fn read_replication(&self) {
        let began = self.now();
        let reply = self.client.get(&["cluster", "replication"], None).await;
        let result = reply.and_then(|body| parse::replicated_guests(&body));
        self.record("replication", began, result, |pve| &mut pve.replicated);
    }
}

pub(super) fn are_ha_resources_in_doubt(pve: &PveReadings) -> bool {
    pve.ha_resources.is_failing() && !pve.may_not_audit(&pve.ha_resources)
}
