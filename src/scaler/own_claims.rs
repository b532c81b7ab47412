//! Our claims: the room of each increase from its plan until its patch shows or fails.
//!
//! A claim counts in our own snapshots from the start. Where clusters share the hosts it is also published on the Lease.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use crate::model::{
    base::{
        ids::{ClaimId, Claimant, ObjectKey},
        units::age,
    },
    observed::{
        claims::{CLAIM_LIFETIME, Claim},
        inventory::Inventory,
        objects::MachineDeployment,
    },
};

pub struct OwnClaim {
    pub planned_on: Arc<MachineDeployment>,
    /// What the patch sets.
    pub replicas: u32,
    /// By our own clock.
    pub at: Timestamp,
    pub publication: Publication,
}

pub enum Publication {
    /// With the other providers' claims that the room was checked against.
    Due(Box<Claim>, BTreeSet<ClaimId>),
    Published,
    /// We have no Lease.
    NotNeeded,
}

impl OwnClaim {
    /// The patch is conditional. Once the spec has moved on, it has either landed, and is counted there, or never will.
    fn may_still_land(&self, inventory: &Inventory, now: Timestamp) -> bool {
        let planned_on = &self.planned_on;
        let current = inventory.machine_deployments.get(&planned_on.meta.key);
        let is_unchanged = current.is_some_and(|current| {
            current.meta.uid == planned_on.meta.uid && current.generation <= planned_on.generation
        });
        is_unchanged && age(now, self.at) < CLAIM_LIFETIME
    }
}

#[derive(Default)]
pub struct OwnClaims {
    pub by_id: BTreeMap<ClaimId, OwnClaim>,
    made: u64,
}

impl OwnClaims {
    pub fn add(&mut self, claimant: &Claimant, claim: OwnClaim) -> ClaimId {
        self.made += 1;
        let id = ClaimId::new(claimant, self.made);
        self.by_id.insert(id.clone(), claim);
        id
    }

    /// Forgets those that are over. Of several patches on one spec only one can land, so the largest counts.
    pub fn replicas(&mut self, inventory: &Inventory, now: Timestamp) -> BTreeMap<ObjectKey, u32> {
        self.by_id.retain(|_, claim| claim.may_still_land(inventory, now));
        let mut replicas = BTreeMap::new();
        for claim in self.by_id.values() {
            let most = replicas.entry(claim.planned_on.meta.key.clone()).or_default();
            *most = claim.replicas.max(*most);
        }
        replicas
    }
}
