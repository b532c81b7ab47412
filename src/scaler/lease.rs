//! Publishes our claims to the other clusters' providers, and withdraws them.
//!
//! A claim's write is conditional on the version of the Lease that our cache has. So if it lands, the room was checked
//! against every claim that there is, and it has cost one request.

use std::{slice, time::Duration};

use tokio::time::{self, Instant};

use super::{Deadline, Writer, commit::RETRY_PAUSE, own_claims::Publication};
use crate::{
    model::{
        base::ids::ClaimId,
        observed::{
            claims::{CLAIM_LIFETIME, Claim, Claims},
            inventory::{Change, Kind},
        },
    },
    ports::{ApiError, Observer},
};

const _: () = assert!(
    2 * Deadline::LONGEST.as_secs() < CLAIM_LIFETIME.as_secs(),
    "no patch may be sent or land once its claim has expired"
);

/// An API server that has just started refuses everything for a moment. So each claim is tried for this long.
const BRIEF_REFUSAL: Duration = Duration::from_secs(2);
const PAUSE_AFTER_A_REFUSAL: Duration = Duration::from_millis(250);
/// Once a claim has been accepted, we believe that the right is gone only after this.
const LASTING_REFUSAL: Duration = Duration::from_secs(300);

/// Whether we may write the Lease.
#[derive(Default)]
pub struct LeaseAccess {
    was_ever_granted: bool,
    refused_since: Option<Instant>,
}

impl LeaseAccess {
    /// Returns whether the refusal has lasted.
    fn note_refusal(&mut self) -> bool {
        let patience = if self.was_ever_granted {
            LASTING_REFUSAL
        } else {
            BRIEF_REFUSAL
        };
        self.refused_since.get_or_insert_with(Instant::now).elapsed() >= patience
    }
}

impl Writer {
    /// `Conflict` means that the room must be checked again. It never ends in `Unknown`: it tries for ever, so the
    /// caller ends it at the deadline.
    pub(super) async fn publish_claim(&self, id: &ClaimId) -> Result<(), ApiError> {
        if self.batch_with(id, self.cache.lease().as_deref())?.is_empty() {
            return Ok(());
        }
        let mut access = self.lease_access.lock().await;
        let mut first_refusal = None;
        loop {
            let lease = self.cache.lease();
            let batch = self.batch_with(id, lease.as_deref())?;
            if batch.is_empty() {
                *access = LeaseAccess {
                    was_ever_granted: true,
                    refused_since: None,
                };
                return Ok(());
            }
            match self.write_or_reread(lease.as_deref(), &batch).await {
                Ok(()) => {}
                Err(ApiError::Unknown(_)) => time::sleep(RETRY_PAUSE).await,
                Err(error @ (ApiError::Forbidden(_) | ApiError::Rejected(_) | ApiError::NotFound(_))) => {
                    if access.note_refusal() {
                        tracing::warn!(
                            "an increase goes ahead without a claim, as the Lease cannot be written: {error}"
                        );
                        return Ok(());
                    }
                    if first_refusal.get_or_insert_with(Instant::now).elapsed() > BRIEF_REFUSAL {
                        return Err(error);
                    }
                    time::sleep(PAUSE_AFTER_A_REFUSAL).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// This claim, and the others that wait and can go in the same write. Empty if this one needs no write.
    fn batch_with(&self, id: &ClaimId, lease: Option<&Claims>) -> Result<Vec<(ClaimId, Claim)>, ApiError> {
        let on_the_lease = || lease.into_iter().flat_map(|lease| lease.entries.keys());
        let own = self.cache.own_claims();
        let mut batch = Vec::new();
        for (id, own) in &own.by_id {
            if let Publication::Due(claim, seen) = &own.publication
                && on_the_lease().all(|other| other.is_by(&self.cache.claimant) || seen.contains(other))
            {
                batch.push((id.clone(), Claim::clone(claim)));
            }
        }
        match own.by_id.get(id).map(|own| &own.publication) {
            Some(Publication::Published | Publication::NotNeeded) => Ok(Vec::new()),
            Some(Publication::Due(..)) if batch.iter().any(|(batched, _)| batched == id) => Ok(batch),
            Some(Publication::Due(..)) => Err(ApiError::Conflict("another provider has claimed room".to_owned())),
            None => Err(ApiError::Conflict("the MachineDeployment changed".to_owned())),
        }
    }

    /// If the Lease was not as we knew it, the cache has it afterwards.
    async fn write_or_reread(&self, lease: Option<&Claims>, batch: &[(ClaimId, Claim)]) -> Result<(), ApiError> {
        let expired = Vec::from_iter(self.cache.world().expired_claims().cloned());
        let change = match (self.api.write_claims(lease, batch, &expired).await, lease) {
            (Ok(written), _) => {
                let mut own = self.cache.own_claims();
                for (id, _) in batch {
                    own.by_id
                        .entry(id.clone())
                        .and_modify(|claim| claim.publication = Publication::Published);
                }
                Change::Put(written)
            }
            (Err(ApiError::NotFound(_)), Some(gone)) => Change::Deleted(Kind::Claims, gone.meta.clone()),
            (Err(ApiError::Conflict(_)), _) => Change::Put(self.api.read_claims().await?),
            (Err(error), _) => return Err(error),
        };
        self.cache.observe(change);
        Ok(())
    }

    /// For a patch that is known not to have landed.
    pub(super) async fn release_claim(&self, id: &ClaimId) {
        self.cache.release(id);
        let is_published = self.cache.lease().is_some_and(|lease| lease.entries.contains_key(id));
        if is_published && let Err(error) = self.withdraw_claims(slice::from_ref(id)).await {
            tracing::debug!("a claim stays on the Lease until it expires: {error}");
        }
    }

    pub(super) async fn withdraw_claims(&self, claims: &[ClaimId]) -> Result<(), ApiError> {
        self.cache.observe(Change::Put(self.api.withdraw_claims(claims).await?));
        Ok(())
    }
}
