//! What is read of the PVE cluster as a whole: its hosts and guests, its quorum, and our own privileges.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join;
use jiff::Timestamp;
use tokio::sync::watch;

use super::{Addressee, Poller, lost_any, vms::are_ha_resources_in_doubt};
use crate::{
    model::{
        base::ids::HostName,
        observed::{
            privileges::Privileges,
            pve::{ErrorKind, PollTargets, PveError, PveReadings, Quorum, Resources},
        },
    },
    pve::{Api, parse},
};

/// What seldom changes is read once in this many polls, and whenever something hints that it has changed.
const POLLS_PER_SLOW_ROUND: u32 = 15;

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// The list of hosts and guests, and the rest only where it is in doubt.
    Guests,
    Everything,
}

impl<A: Api + ?Sized> Poller<A> {
    pub(super) async fn cluster_loop(&self, targets: &watch::Receiver<PollTargets>) {
        let mut last_complaint = None;
        for poll in 1u32.. {
            self.pause().await;
            self.forget_vms(&targets.borrow());
            let has_new_credentials = self.reload_credentials(&mut last_complaint);
            // A host may cost four requests a poll. A lone one bears all of the cluster's too, so it is spared some.
            let is_list_due = targets.borrow().hosts.len() > 1 || poll % 2 == 0;
            if has_new_credentials || poll % POLLS_PER_SLOW_ROUND == 0 {
                self.poll_cluster(Depth::Everything).await;
                self.begin_slow_round();
            } else if is_list_due {
                self.poll_cluster(Depth::Guests).await;
            }
        }
    }

    pub(super) async fn ha_group_loop(&self, targets: &watch::Receiver<PollTargets>) {
        let mut last_slow_round = None;
        while targets.borrow().ha_groups {
            if self.is_slow_round_due(&mut last_slow_round) {
                self.read_ha_groups().await;
            }
            self.pause().await;
        }
    }

    /// PVE 9 refuses this once it has turned its groups into rules. The cloud controller manager then sees none either.
    pub(super) async fn read_ha_groups(&self) {
        let _lock = self.lock(Addressee::Cluster).await;
        let began = self.now();
        let reply = self.client.get(&["cluster", "ha", "groups"], None).await;
        let result = reply.and_then(|body| parse::ha_groups(&body));
        self.record("HA groups", began, result, |pve| &mut pve.ha_groups);
    }

    /// Returns whether they changed. Each fault in the files is logged once.
    fn reload_credentials(&self, last_complaint: &mut Option<String>) -> bool {
        match self.client.reload() {
            Ok(changed) => {
                if changed {
                    tracing::info!("the PVE credentials have changed");
                }
                changed
            }
            Err(error) => {
                let complaint = format!("keeping the previous PVE credentials: {error:#}");
                if last_complaint.as_ref() != Some(&complaint) {
                    tracing::warn!("{complaint}");
                }
                *last_complaint = Some(complaint);
                false
            }
        }
    }

    pub(super) async fn poll_cluster(&self, depth: Depth) {
        let everything = depth == Depth::Everything;
        let hosts_before = self.look(offline_by_host);
        let sight_was_in_doubt = self.look(|pve| pve.privileges.error.is_some() || !pve.is_sighted());
        let quorum_was_in_doubt = self.look(is_quorum_in_doubt);
        let _lock = self.lock(Addressee::Cluster).await;

        // Privileges come first, because they say how far the list of guests can be believed.
        if (everything || sight_was_in_doubt) && self.read_privileges().await.is_err_and(|error| shuts_us_out(&error)) {
            return;
        }
        if self.read_resources().await.is_err() {
            return;
        }
        let a_host_came_or_went = self.look(offline_by_host) != hosts_before;
        if everything || quorum_was_in_doubt || a_host_came_or_went {
            self.read_quorum().await;
        }
        let maintenance_was_in_doubt = self.look(|pve| pve.maintenance.get().is_none() || pve.maintenance.is_failing());
        if everything || (maintenance_was_in_doubt && !self.look(|pve| pve.may_not_audit(&pve.maintenance))) {
            self.read_maintenance().await;
        }
        if everything || self.look(|pve| !pve.ha_resources.was_tried() || are_ha_resources_in_doubt(pve)) {
            self.read_ha_resources().await;
        }
        if everything || self.look(|pve| !pve.replicated.was_tried() || pve.replicated.is_failing()) {
            self.read_replication().await;
        }
    }

    /// Quorum is read with the guests, since waiting to see whether a host has gone would take another round trip.
    pub(super) async fn reread_cluster(&self) {
        let sight = async {
            if self.look(|pve| !pve.is_sighted()) {
                // A failure is recorded.
                let _ = self.read_privileges().await;
            }
        };
        let quorum = async {
            if !self.look(|pve| pve.may_not_audit(&pve.quorum)) {
                self.read_quorum().await;
            }
        };
        let _ = join(self.read_resources(), join(sight, quorum)).await;
    }

    async fn read_privileges(&self) -> Result<(), PveError> {
        let began = self.now();
        let result = match self.client.get(&["access", "permissions"], None).await {
            Ok(permissions) => self
                .client
                .get(&["access", "acl"], None)
                .await
                .and_then(|acl| parse::privileges(&permissions, &acl)),
            Err(error) => Err(error),
        };
        self.record_privileges(began, result)
    }

    fn record_privileges(&self, began: Timestamp, result: Result<Privileges, PveError>) -> Result<(), PveError> {
        let error = result.as_ref().err().cloned();
        let now = self.now();
        let was_sighted = self.look(PveReadings::is_sighted);
        self.publish(|pve| {
            if !pve.privileges.has_overtaken(began, now) {
                pve.record_privileges(began, result);
            }
        });
        // A token that has just been given its privileges can now read the stores, bridges and templates too.
        if !was_sighted && self.look(PveReadings::is_sighted) {
            self.begin_slow_round();
        }
        // The list of guests would fail in the same way, and as slowly, so it is not asked for.
        if let Some(error) = error.clone().filter(shuts_us_out) {
            self.record("cluster", began, Err(error), |pve| &mut pve.resources);
        }
        error.map_or(Ok(()), Err)
    }

    /// PVE drops a guest that the token may no longer see from its lists, without an error. That looks just like a
    /// deleted guest, whose memory and VMID are free. So before we believe that one is gone, we read the privileges.
    pub(super) async fn confirm_sight(&self) -> Result<(), PveError> {
        let began = self.now();
        // A write may be waiting for this, so both requests go at once.
        let permissions = self.client.get(&["access", "permissions"], None);
        let (permissions, acl) = join(permissions, self.client.get(&["access", "acl"], None)).await;
        let privileges = permissions.and_then(|permissions| parse::privileges(&permissions, &acl?));
        let result = self.record_privileges(began, privileges);
        // With no privileges on record, nothing is believed anyway. An older record would vouch for the new list.
        let has_record = self.look(|pve| pve.privileges.get().is_some());
        if has_record { result } else { Ok(()) }
    }

    async fn read_resources(&self) -> Result<(), PveError> {
        let began = self.now();
        let reply = self.client.get(&["cluster", "resources"], None).await;

        let mut result = reply.and_then(|body| parse::resources(&body));
        if let Ok(new) = &result
            && self.look(|pve| {
                pve.resources
                    .get()
                    .is_some_and(|old| lost_any(&old.guests, &new.guests))
            })
        {
            result = self.confirm_sight().await.and(result);
        }
        let error = result.as_ref().err().cloned();
        self.record("cluster", began, result, |pve| &mut pve.resources);
        error.map_or(Ok(()), Err)
    }

    async fn read_quorum(&self) {
        let ask = async || {
            let began = self.now();
            let reply = self.client.get(&["cluster", "status"], None).await;
            (began, reply.and_then(|body| parse::quorum(&body)))
        };
        let (mut began, mut result) = ask().await;
        // A host that is cut off sees everybody else as gone. Another endpoint may be with the majority.
        for _ in 1..self.client.endpoint_count() {
            if result != Ok(Quorum::Cluster { quorate: false }) {
                break;
            }
            self.client.prefer_next_endpoint();
            if let (again, Ok(quorum @ Quorum::Cluster { quorate: true })) = ask().await {
                began = again;
                result = Ok(quorum);
                // The list of hosts that we have is the minority's too. A failure to replace it is recorded.
                let _ = self.read_resources().await;
            }
        }
        self.record("quorum", began, result, |pve| &mut pve.quorum);
    }

    /// Only for versions before 8.2.9, whose resources carry no HA state for hosts.
    async fn read_maintenance(&self) {
        let resources_say = |resources: &Resources| resources.hosts.values().any(|host| host.ha_state.is_some());
        let began = self.now();
        let result = if self.look(|pve| pve.resources.get().is_some_and(resources_say)) {
            Ok(BTreeSet::new())
        } else {
            let reply = self.client.get(&["cluster", "ha", "status", "current"], None).await;
            reply.and_then(|body| parse::hosts_in_maintenance(&body))
        };
        self.record("maintenance", began, result, |pve| &mut pve.maintenance);
    }
}

fn is_quorum_in_doubt(pve: &PveReadings) -> bool {
    let has_quorum = matches!(
        pve.quorum.get(),
        Some(Quorum::Standalone | Quorum::Cluster { quorate: true })
    );
    (pve.quorum.is_failing() || !has_quorum) && !pve.may_not_audit(&pve.quorum)
}

fn offline_by_host(pve: &PveReadings) -> BTreeMap<HostName, bool> {
    let hosts = pve.resources.get().into_iter().flat_map(|resources| &resources.hosts);
    hosts.map(|(name, host)| (name.clone(), host.offline)).collect()
}

/// Whether every other request would meet the same error.
fn shuts_us_out(error: &PveError) -> bool {
    matches!(
        error.kind,
        ErrorKind::Unreachable | ErrorKind::Tls | ErrorKind::Unauthorized
    )
}
