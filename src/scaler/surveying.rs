//! Reads what no watch shows and a replacement depends on: the pods of a Node, and the control plane.

use futures::{StreamExt, stream};
use tokio::time;

use super::{Cache, Deadline};
use crate::{
    capi::Api,
    model::{
        groups::verdict::drain::control_plane_ref,
        observed::{
            moves::{SurveyTarget, Surveyed},
            objects::ControlPlane,
        },
    },
    ports::ApiError,
};

const NODES_AT_ONCE: usize = 8;

/// The next snapshot has the answers, or why there are none.
pub async fn survey(api: &Api, cache: &Cache, targets: Vec<SurveyTarget>) {
    let look = |target: SurveyTarget| async move {
        let at = (cache.clock)();
        let result = match time::timeout(Deadline::LONGEST, api.survey(&target.node)).await {
            Ok(Ok(pods)) => Ok(pods.into()),
            Ok(Err(ApiError::Forbidden(_))) => Err("RBAC does not let us list pods".to_owned()),
            Ok(Err(error)) => Err(error.to_string()),
            Err(_elapsed) => Err("no answer in time".to_owned()),
        };
        cache.note_survey(target.machine, Surveyed { at, result });
    };
    stream::iter(targets).for_each_concurrent(NODES_AT_ONCE, look).await;
}

/// After a failure the last answer stands.
pub async fn read_control_plane(api: &Api, cache: &Cache) {
    let Some(reference) = control_plane_ref(&cache.snapshot().world).cloned() else {
        return;
    };
    match api.control_plane(&cache.policy.cluster, &reference).await {
        Ok(found) => cache.note(|notes| notes.control_plane = found),
        // A kind that we may not read counts as hosted. But a refusal must not undo what we have seen.
        Err(ApiError::Forbidden(_)) => cache.note(|notes| {
            if notes.control_plane == ControlPlane::Unread {
                notes.control_plane = ControlPlane::Hosted;
            }
        }),
        Err(error) => tracing::debug!("cannot read the control plane: {error}"),
    }
}
