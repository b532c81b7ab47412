//! The `status` command.

pub mod text;

use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;

use super::{
    args::{Output, SourceArgs},
    output,
};
use crate::app::{Session, Settings};
use crate::model::views::report::{Overview, Report};

pub async fn run(
    source: SourceArgs,
    server: Option<String>,
    group: Option<String>,
    format: Output,
) -> anyhow::Result<()> {
    // A provider reports only its own cluster, and its pod has -A in the environment.
    if source.all_namespaces == Some(true) && group.is_none() && server.is_none() {
        let mut session = Session::start(Settings::for_hosts(source)?).await?;
        let snapshot = session.synced().await?;
        super::hosts::warn_of_blind_spots(&snapshot.world);
        let overview = Overview::new(&snapshot, Timestamp::now());
        return output::emit(&overview, format, |style| text::every_cluster(&overview, style));
    }
    let mut report = match server {
        Some(url) => fetch(&url)
            .await
            .context("cannot get the status from --server; give the provider's HTTP address")?,
        None => {
            let mut session = Session::start(Settings::for_reading(source)?).await?;
            Report::new(&*session.synced().await?, Vec::new(), Timestamp::now())
        }
    };
    match group {
        None => output::emit(&report, format, |style| text::overview(&report, style)),
        Some(name) => {
            narrow(&mut report, &name)?;
            output::emit(&report, format, |style| {
                report
                    .groups
                    .iter()
                    .flat_map(|group| text::detail(&report, group, style))
                    .collect()
            })
        }
    }
}

pub async fn fetch(server: &str) -> anyhow::Result<Report> {
    let scheme = if server.contains("://") { "" } else { "http://" };
    let url = format!(
        "{scheme}{}/status.json",
        server.trim_end_matches("/status.json").trim_end_matches('/')
    );
    let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(10));
    // Plain HTTP must work in an image that has no system roots.
    let client = if url.starts_with("http://") {
        client.tls_certs_only([])
    } else {
        client
    };
    let response = client
        .build()?
        .get(url)
        .send()
        .await
        .map_err(reqwest::Error::without_url)?;
    let status = response.status();
    let body = response.text().await.map_err(reqwest::Error::without_url)?;
    ensure!(
        status.is_success(),
        "{status}: {}",
        body.chars().take(200).collect::<String>().trim()
    );
    Ok(serde_json::from_str(&body)?)
}

fn narrow(report: &mut Report, name: &str) -> anyhow::Result<()> {
    let group = report
        .groups
        .iter()
        .find(|group| group.name == name || &*group.id == name)
        .cloned();
    let group = group.with_context(|| match report.skipped.iter().find(|skipped| skipped.name == name) {
        Some(skipped) => format!("{name} is no node group: {}", skipped.reason),
        None => format!(
            "there is no group {name}; the groups are: {}",
            Vec::from_iter(report.groups.iter().map(|g| &*g.name)).join(", ")
        ),
    })?;
    report.hosts.retain(|host| group.hosts.contains(&host.name));
    report
        .problems
        .retain(|problem| problem.group.as_ref() == Some(&group.name));
    report.decisions.retain(|decision| decision.group == group.name);
    report.kept.retain(|kept| kept.group == group.name);
    report.skipped.clear();
    report
        .pools
        .retain(|pool| pool.name == group.name || Some(&pool.name) == group.pool.as_ref());
    report.groups = vec![group];
    Ok(())
}
