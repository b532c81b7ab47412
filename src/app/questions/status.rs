//! The questions of `status`.

use futures::future::join;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Question, why};
use crate::{
    app::Reader,
    model::views::report::{Overview, Report},
};

#[derive(Serialize, Deserialize)]
pub struct Status {}

impl Question for Status {
    const NAME: &str = "status";
    type Answer = Report;

    async fn answer(self, reader: &Reader) -> anyhow::Result<Report> {
        let inquiry = reader.inquire();
        inquiry.find_own_nodes(&inquiry.world(), None).await;
        let (snapshot, pending) = join(inquiry.of_every_host(|_| {}), why::pending_in_brief(reader)).await;
        let report = match &reader.journal {
            Some(journal) => Report::of_provider(&snapshot, journal.recent(), Timestamp::now()),
            None => Report::new(&snapshot, Vec::new(), Timestamp::now()),
        };
        Ok(Report {
            pending: Some(pending),
            ..report
        })
    }
}

/// Of every cluster that is answered for, which for a provider is its own.
#[derive(Serialize, Deserialize)]
pub struct StatusOfAll {}

impl Question for StatusOfAll {
    const NAME: &str = "status-of-all";
    type Answer = Overview;

    async fn answer(self, reader: &Reader) -> anyhow::Result<Overview> {
        let snapshot = reader.inquire().of_every_host(|_| {}).await;
        Ok(Overview::new(&snapshot, Timestamp::now()))
    }
}
