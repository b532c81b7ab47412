//! The questions of `why`.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::time;

use super::Question;
use crate::{
    app::Reader,
    model::{
        base::ids::ObjectKey,
        views::{
            pending::{MOST_JUDGED, Pending},
            why::Why,
        },
    },
    ports::ApiError,
};

/// `status` is needed most when the workload cluster does not answer.
const BRIEF_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub struct ExplainPod {
    pub pod: ObjectKey,
}

impl Question for ExplainPod {
    const NAME: &str = "why";
    type Answer = Why;

    async fn answer(self, reader: &Reader) -> anyhow::Result<Why> {
        let key = &self.pod;
        ensure!(key.is_well_formed(), "{key} is no pod's name");
        let pod = match reader.api.pod(key).await {
            Err(ApiError::NotFound(_)) => {
                bail!("there is no pod {key}; give it as NAMESPACE/POD, and check --workload-kubeconfig")
            }
            read => read.with_context(|| format!("cannot read pod {key} in the workload cluster"))?,
        };
        Ok(Why::new(&reader.cache.snapshot(), &pod))
    }
}

#[derive(Serialize, Deserialize)]
pub struct ExplainPending {}

impl Question for ExplainPending {
    const NAME: &str = "pending";
    type Answer = Pending;

    async fn answer(self, reader: &Reader) -> anyhow::Result<Pending> {
        let listed = reader.api.pending_pods(MOST_JUDGED).await;
        let (pods, all) = listed.context("cannot list the workload cluster's pods")?;
        Ok(Pending::new(&reader.cache.snapshot(), &pods, all))
    }
}

/// For a view that is of use without them.
pub async fn pending_in_brief(reader: &Reader) -> Pending {
    let error = match time::timeout(BRIEF_PATIENCE, ExplainPending {}.answer(reader)).await {
        Ok(Ok(pending)) => return pending,
        Ok(Err(error)) => format!("{error:#}"),
        Err(_elapsed) => "the workload cluster did not answer in time".to_owned(),
    };
    Pending {
        error: Some(error),
        ..Pending::default()
    }
}
