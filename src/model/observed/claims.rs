//! The room that providers have claimed on one Lease, each for an increase that it is about to write.
//!
//! A watch shows another cluster's increase only after it has landed, so two providers could both be given the last
//! place. Each therefore writes a claim first, conditional on the Lease's version. Of two that race, one has to look
//! again, and then sees the other's claim. A released format: it must go on being read.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    infrastructure::{BootVolume, HostChoice, ProxmoxMachineSpec, VmSource},
    inventory::Kind,
    objects::{IpPoolRef, ObjectMeta},
    world::World,
};
use crate::model::base::{
    ids::{ClaimId, HostName, ObjectKey, TemplateId, Uid},
    units::{Bytes, age},
};

/// In the shared namespace.
pub const CLAIMS_LEASE: &str = "pve-autoscaler-claims";

/// Each claim is one annotation: this, and its id.
pub const CLAIM_PREFIX: &str = "claims.pve-autoscaler/";

/// By then its patch has landed or been given up, since no write takes half as long.
pub const CLAIM_LIFETIME: Duration = Duration::from_secs(60);

/// Every provider replays each claim in each snapshot. No PVE cluster has as many hosts.
pub const MOST_HOSTS_CLAIMED: usize = 256;
pub const LONGEST_CLAIM_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claims {
    pub meta: ObjectMeta,
    pub entries: BTreeMap<ClaimId, SeenClaim>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SeenClaim {
    /// `None` if it cannot be read, or is over a limit.
    pub claim: Option<Claim>,
    /// By our own clock. It ends a claim that has no time, or one in the future.
    pub first_seen: Timestamp,
}

/// It says enough to be charged by a provider that cannot see the group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub namespace: String,
    pub cluster: String,
    pub group: String,
    pub uid: Uid,
    /// The MachineDeployment's, once the patch has landed.
    pub generation: i64,
    /// By the management cluster's clock.
    pub at: Option<Timestamp>,
    pub count: u32,
    /// Each VM goes to one of these.
    pub hosts: Vec<HostName>,
    pub vcpus: Option<u32>,
    pub memory_bytes: Option<Bytes>,
    pub template: Option<TemplateId>,
    pub store: Option<String>,
    pub boot_volume: Option<BootVolume>,
    pub vmid_range: Option<RangeInclusive<u32>>,
    /// A pool is named once for each address. Those of the first list are in the claimant's namespace.
    #[serde(default)]
    pub ip_pools: Vec<String>,
    #[serde(default)]
    pub global_ip_pools: Vec<String>,
}

impl Claim {
    pub fn parse(text: &str) -> Option<Self> {
        let claim: Self = serde_json::from_str(Some(text).filter(|text| text.len() <= LONGEST_CLAIM_BYTES)?).ok()?;
        (claim.hosts.len() <= MOST_HOSTS_CLAIMED).then_some(claim)
    }
    pub fn key_of(&self, name: &str) -> ObjectKey {
        ObjectKey::namespaced(&self.namespace, name)
    }

    /// A machine that takes what each of its VMs will.
    pub fn spec(&self) -> ProxmoxMachineSpec {
        let own_pools = self.ip_pools.iter().map(|name| IpPoolRef::InCluster(self.key_of(name)));
        let global_pools = self.global_ip_pools.iter();
        let global_pools = global_pools.map(|name| IpPoolRef::Global(ObjectKey::cluster_scoped(name)));
        ProxmoxMachineSpec {
            sockets: Some(1),
            cores: self.vcpus,
            memory: self.memory_bytes,
            boot_volume: self.boot_volume.clone(),
            source: self.template.clone().map_or(VmSource::Image, VmSource::Template),
            hosts: HostChoice::Allowed(self.hosts.clone()),
            storage: self.store.clone(),
            pools: own_pools.chain(global_pools).collect(),
            vmid_range: self.vmid_range.clone(),
            ..ProxmoxMachineSpec::default()
        }
    }
}

impl Claims {
    /// Dates the claims of a version that has just arrived.
    pub(super) fn date(&mut self, earlier: Option<&Self>, now: Timestamp) {
        for (id, entry) in &mut self.entries {
            let known = earlier.and_then(|earlier| earlier.entries.get(id));
            entry.first_seen = known.map_or(now, |known| known.first_seen);
        }
    }
}

impl World {
    /// Whoever writes next takes these out. That our own cache shows a claim's patch is not enough for it, since
    /// another provider's may lag.
    pub fn expired_claims(&self) -> impl Iterator<Item = &ClaimId> {
        self.seen_claims()
            .filter(|(_, entry)| self.has_expired(entry))
            .map(|(id, _)| id)
    }

    /// Those of ours that have expired, or whose group has been deleted. Nothing shows any more that the patch of such a
    /// claim has landed, so everybody else would charge it again.
    pub fn own_spent_claims(&self) -> impl Iterator<Item = &ClaimId> {
        let has_lost_its_group = |claim: &Claim| {
            let group = self.inventory.machine_deployments.get(&claim.key_of(&claim.group));
            group.is_none_or(|group| group.meta.uid != claim.uid)
        };
        self.seen_claims()
            .filter(|(id, _)| id.is_by(&self.claimant))
            .filter(move |(_, entry)| self.has_expired(entry) || entry.claim.as_ref().is_some_and(has_lost_its_group))
            .map(|(id, _)| id)
    }

    pub fn seen_claims(&self) -> impl Iterator<Item = (&ClaimId, &SeenClaim)> {
        self.inventory.claims.values().flat_map(|lease| &lease.entries)
    }

    fn has_expired(&self, entry: &SeenClaim) -> bool {
        let written = entry.claim.as_ref().and_then(|claim| claim.at);
        let by_its_own_time = written.map(|at| self.api_clocks.management.age(self.now, at));
        age(self.now, entry.first_seen).max(by_its_own_time.unwrap_or_default()) >= CLAIM_LIFETIME
    }
    /// Without the right to the Lease, increases are made without a claim.
    pub fn uses_claims(&self) -> bool {
        self.inventory.synced.contains(&Kind::Claims) && !self.inventory.is_closed_to_us(Kind::Claims)
    }

    /// Other providers' claims whose patch may land, or has landed without our seeing it. Our own increases are
    /// in [`Self::claimed_replicas`].
    pub fn open_claims(&self) -> impl Iterator<Item = &Claim> {
        let open = self
            .seen_claims()
            .filter(|(id, entry)| !id.is_by(&self.claimant) && !self.has_expired(entry))
            .filter_map(|(_, entry)| entry.claim.as_ref())
            .filter(|claim| !self.shows_outcome_of(claim));

        // Of several patches on one generation only one can land, so the largest counts.
        let mut largest: BTreeMap<(&Uid, i64), &Claim> = BTreeMap::new();
        for claim in open {
            let known = largest.entry((&claim.uid, claim.generation)).or_insert(claim);
            if claim.count > known.count {
                *known = claim;
            }
        }
        largest.into_values()
    }

    /// The patch is conditional. Once the spec has moved on, it has either landed, and is counted there, or never will.
    fn shows_outcome_of(&self, claim: &Claim) -> bool {
        let group = self.inventory.machine_deployments.get(&claim.key_of(&claim.group));
        group.is_some_and(|group| group.meta.uid == claim.uid && group.generation >= claim.generation)
    }
}
