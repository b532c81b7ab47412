//! The question of `plan`.

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Question, hosts::expect_host};
use crate::{
    app::Reader,
    model::{plan::evacuation::TakenByLoss, resolve::residents::clusters_here, views::planning},
};

#[derive(Serialize, Deserialize)]
pub struct Plan(pub planning::Question);

#[derive(Serialize, Deserialize)]
pub struct Planned {
    pub answer: planning::Answer,
    /// For the next cluster's provider.
    pub taken: TakenByLoss,
}

impl Question for Plan {
    const NAME: &str = "plan";
    type Answer = Planned;

    async fn answer(self, reader: &Reader) -> anyhow::Result<Planned> {
        let Self(question) = self;
        let inquiry = reader.inquire();
        inquiry.pve.read_votes().await;
        let world = &inquiry.world();
        let resources = &world.pve.resources;
        ensure!(
            resources.get().is_some(),
            "cannot read PVE: {}; see `pve-autoscaler doctor`",
            resources.why_not()
        );
        let named = &world.policy.cluster;
        if !named.name.is_empty() && clusters_here(world).all(|cluster| cluster != named) {
            let known = Vec::from_iter(clusters_here(world).map(ToString::to_string));
            bail!(
                "there is no cluster {named} on these hosts; the clusters are: {}",
                known.join(", ")
            );
        }
        question
            .without_host
            .iter()
            .try_for_each(|host| expect_host(world, host))?;

        let mut answer = planning::Answer::new(world, &question);
        let losses = answer.losses.iter_mut();
        let taken = losses.map(|loss| (loss.host.clone(), std::mem::take(&mut loss.evacuation.taken)));
        Ok(Planned {
            taken: taken.collect(),
            answer,
        })
    }
}
