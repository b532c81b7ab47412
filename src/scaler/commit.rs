//! The one write of `replicas`: compare-and-swap, and looked up when its reply is lost.

use std::{sync::Arc, time::Duration};

use tokio::time;

use super::{Deadline, live};
use crate::{
    capi::{Api, Scaling},
    model::observed::{moves::DRAINING, objects::MachineDeployment, removals::REMOVING},
    ports::ApiError,
};

/// A patch gets half of the time that is left, so that we can still find out what became of it. But no less than this.
const SHORTEST_WAIT: Duration = Duration::from_secs(2);

pub const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Returns the MachineDeployment as written.
///
/// After `Unknown` the patch may have landed, or still land. After any other error nothing was written, and `Conflict`
/// means that the plan is out of date. It tries for ever, so the caller ends it at the deadline.
pub async fn commit(
    api: &Api,
    planned_on: &Arc<MachineDeployment>,
    scaling: Scaling<'_>,
    deadline: Deadline,
) -> Result<Arc<MachineDeployment>, ApiError> {
    let mut base = planned_on.clone();
    let mut may_have_landed = false;
    loop {
        let patch = api.scale(&base, scaling);
        match time::timeout(deadline.share(0.5).max(SHORTEST_WAIT), patch).await {
            Ok(Ok(written)) => return live::as_deployment(written),
            Ok(Err(ApiError::Conflict(_))) => {}
            Ok(Err(ApiError::Unknown(why))) => {
                tracing::debug!("looking up a write whose fate is unknown: {why}");
                may_have_landed = true;
                time::sleep(RETRY_PAUSE).await;
            }
            Ok(Err(refused)) => return Err(as_final(refused, may_have_landed)),
            Err(_elapsed) => may_have_landed = true,
        }

        let current = loop {
            match live::deployment(api, &base.meta.key).await {
                Err(ApiError::Unknown(_)) => time::sleep(RETRY_PAUSE).await,
                found => break found.map_err(|error| as_final(error, may_have_landed))?,
            }
        };
        let same_spec = current.meta.uid == base.meta.uid && current.generation == base.generation;
        let has_same_record = scaling.pending.is_none() || current.pending_removals == base.pending_removals;
        if same_spec && has_same_record && has_same_settings(&current, &base) {
            // Nothing that the plan rests on has moved. Of two patches on one spec only one can land, so sending
            // again is safe.
            base = current;
        } else if same_spec || !may_have_landed {
            return Err(ApiError::Conflict("the MachineDeployment changed".to_owned()));
        } else if shows(&current, scaling, &base) {
            return Ok(current);
        } else {
            return Err(ApiError::Unknown(
                "the reply was lost, and the MachineDeployment has changed since".to_owned(),
            ));
        }
    }
}

/// Whether a MachineDeployment is as this patch would have left it.
fn shows(current: &MachineDeployment, scaling: Scaling<'_>, base: &MachineDeployment) -> bool {
    current.replicas == scaling.replicas.unwrap_or(base.replicas)
        && scaling
            .pending
            .is_none_or(|pending| current.pending_removals == *pending)
        && current.replacements == *scaling.replacements.unwrap_or(&base.replacements)
}

/// A refusal of the second try says nothing of the first.
fn as_final(error: ApiError, may_have_landed: bool) -> ApiError {
    if may_have_landed {
        ApiError::Unknown(format!("a reply was lost, and then: {error}"))
    } else {
        error
    }
}

fn has_same_settings(one: &MachineDeployment, other: &MachineDeployment) -> bool {
    let is_setting = |(key, _): &(&String, &String)| *key != REMOVING && *key != DRAINING;
    let settings = one.annotations.iter().filter(is_setting);
    settings.eq(other.annotations.iter().filter(is_setting)) && one.meta.deleting == other.meta.deleting
}
