//! All that a command can ask. No question writes anything.
//!
//! The same code answers in a provider and in a command that reads Kubernetes and PVE itself. So the two can differ
//! only by their settings and their rights.

pub mod doctor;
pub mod drain;
pub mod generate;
pub mod hosts;
pub mod plan;
pub mod rebalance;
pub mod status;
pub mod why;

use std::sync::Arc;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{runtime::Handle, sync::Semaphore, task};

use super::{Reader, startup};
use crate::{model::base::ids::ObjectKey, telemetry::http::Answering};

/// It goes up when a question or an answer gains something that the other side cannot do without.
pub const REVISION: u32 = 1;

/// Each answer has its own copy of the world, in a pod whose memory is limited.
const MOST_AT_ONCE: usize = 3;

pub trait Question: Serialize + DeserializeOwned {
    /// It is asked at `/questions/NAME`.
    const NAME: &str;
    type Answer: Serialize + DeserializeOwned;

    async fn answer(self, reader: &Reader) -> anyhow::Result<Self::Answer>;
}

/// Who is there? It is the one question that is answered while a provider starts.
#[derive(Serialize, Deserialize)]
pub struct Introduce {}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Introduction {
    pub revision: u32,
    pub cluster: ObjectKey,
    /// Where it watches the hosts' states.
    pub shared_namespace: String,
    /// cluster-autoscaler calls this replica.
    pub is_leading: bool,
    pub why_unready: Option<String>,
}

impl Question for Introduce {
    const NAME: &str = "introduce";
    type Answer = Introduction;

    async fn answer(self, Reader { cache, .. }: &Reader) -> anyhow::Result<Introduction> {
        Ok(Introduction {
            revision: REVISION,
            cluster: cache.policy.cluster.clone(),
            shared_namespace: cache.policy.shared_namespace.clone(),
            is_leading: cache.is_leading(),
            why_unready: (!cache.is_ready()).then(|| startup::why_unready(&cache.snapshot().world.inventory)),
        })
    }
}

/// For a provider's HTTP server. An answer can take a second of CPU, so each has a thread to itself.
pub(super) fn answering(reader: Reader) -> Answering {
    let places = Arc::new(Semaphore::new(MOST_AT_ONCE));
    Box::new(move |name, question| {
        let (reader, places) = (reader.clone(), places.clone());
        Box::pin(async move {
            // A command gives the introduction ten seconds, which must not go by behind other people's questions.
            if name == Introduce::NAME {
                return reply::<Introduce>(&reader, question).await;
            }
            let place = places.acquire_owned().await?;
            let runtime = Handle::current();
            let answering = task::spawn_blocking(move || {
                let _place = place;
                runtime.block_on(answer(&reader, &name, question))
            });
            answering.await?
        })
    })
}

async fn answer(reader: &Reader, name: &str, question: Value) -> anyhow::Result<String> {
    match name {
        _ if !reader.cache.is_ready() => bail!("the provider is still starting"),
        doctor::Examine::NAME => reply::<doctor::Examine>(reader, question).await,
        drain::Evacuate::NAME => reply::<drain::Evacuate>(reader, question).await,
        drain::FollowDrain::NAME => reply::<drain::FollowDrain>(reader, question).await,
        drain::JudgeReboot::NAME => reply::<drain::JudgeReboot>(reader, question).await,
        generate::Generate::NAME => reply::<generate::Generate>(reader, question).await,
        hosts::IdentifyPve::NAME => reply::<hosts::IdentifyPve>(reader, question).await,
        hosts::LookAtHost::NAME => reply::<hosts::LookAtHost>(reader, question).await,
        plan::Plan::NAME => reply::<plan::Plan>(reader, question).await,
        rebalance::FollowMoves::NAME => reply::<rebalance::FollowMoves>(reader, question).await,
        rebalance::PlanMoves::NAME => reply::<rebalance::PlanMoves>(reader, question).await,
        status::Status::NAME => reply::<status::Status>(reader, question).await,
        status::StatusOfAll::NAME => reply::<status::StatusOfAll>(reader, question).await,
        why::ExplainPending::NAME => reply::<why::ExplainPending>(reader, question).await,
        why::ExplainPod::NAME => reply::<why::ExplainPod>(reader, question).await,
        _ => bail!("the provider knows no such question; use the command of its own version"),
    }
}

async fn reply<Q: Question>(reader: &Reader, question: Value) -> anyhow::Result<String> {
    let question: Q = serde_json::from_value(question)
        .context("the provider cannot read the question; use the command of its own version")?;
    Ok(serde_json::to_string(&question.answer(reader).await?)?)
}
