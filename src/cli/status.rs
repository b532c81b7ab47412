//! The `status` command.

pub mod text;

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::Context;
use tokio::time;

use super::{
    args::{AskArgs, StatusArgs},
    output::{self, Style},
    remote::{NotLocal, Route},
    sources::{self, Asking, Source, ask_all},
};
use crate::{
    app::questions::status::{Status, StatusOfAll},
    model::views::report::{GroupReport, Overview, Report},
};

const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

enum Subject {
    Cluster(Source),
    /// A provider with `--public-status`, which shows us only that.
    Public(Route),
    EveryCluster(Vec<Source>),
}

pub async fn run(args: AskArgs, status: StatusArgs) -> anyhow::Result<()> {
    let is_of_all = args.source.all_namespaces == Some(true) && status.name.is_none();
    let mut asking = Asking::new(args)?;
    // The provider's pod has -A in its environment, and asks its own provider by --server.
    let mut subject = if is_of_all && asking.server.is_none() {
        Subject::EveryCluster(sources::of_hosts(&mut asking, None).await?)
    } else {
        match (sources::of_cluster(&mut asking).await, &asking.server) {
            (Err(error), Some(url)) if error.is::<NotLocal>() => Subject::Public(Route::Url(url.clone())),
            (source, _) => Subject::Cluster(source?),
        }
    };
    let mut shown = subject.render(&status).await?;
    if !status.watch {
        return Ok(output::print(&shown)?);
    }

    // Unlike `print`, this ends when the reader has gone.
    let opening = if io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
    while io::Write::write_all(&mut io::stdout(), format!("{opening}{shown}\n").as_bytes()).is_ok() {
        time::sleep(WATCH_INTERVAL).await;
        shown = match subject.render(&status).await {
            Ok(text) => text,
            Err(error) => {
                for source in subject.sources() {
                    source.find_again(&asking.target).await;
                }
                output::plain(&format!("error: {error:#}"))
            }
        };
    }
    Ok(())
}

impl Subject {
    fn sources(&mut self) -> &mut [Source] {
        match self {
            Self::Cluster(source) => std::slice::from_mut(source),
            Self::Public(_) => &mut [],
            Self::EveryCluster(sources) => sources,
        }
    }

    async fn render(&mut self, status: &StatusArgs) -> anyhow::Result<String> {
        let mut report = match self {
            Self::Cluster(source) => source.ask(Status {}).await?,
            Self::Public(route) => route.report().await?,
            Self::EveryCluster(sources) => {
                let mut all = Overview::default();
                ask_all(sources, || StatusOfAll {})
                    .await?
                    .into_iter()
                    .for_each(|one| all.add(one));
                return output::render(&all, status.output, |style| {
                    text::every_cluster(&all, status.wide, style)
                });
            }
        };
        if let Some(name) = &status.name {
            narrow(&mut report, name)?;
        }
        let lines = |style: Style| match (&status.name, report.groups.as_slice()) {
            (Some(_), [_, _, ..]) => text::pool_in_full(&report, style),
            (Some(_), [group]) => text::detail(&report, group, style),
            _ => text::overview(&report, status.wide, style),
        };
        output::render(&report, status.output, lines)
    }
}

/// The group of that name comes first. A pool's source has the pool's other groups after it.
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
    let is_of_its_pool = |other: &&GroupReport| other.name != group.name && other.pool.as_ref() == Some(&group.name);
    let groups = Vec::from_iter(
        [&group]
            .into_iter()
            .chain(report.groups.iter().filter(is_of_its_pool))
            .cloned(),
    );
    let is_kept = |name: &String| groups.iter().any(|group| group.name == *name);
    report
        .hosts
        .retain(|host| groups.iter().any(|group| group.hosts.contains(&host.name)));
    report
        .problems
        .retain(|problem| problem.group.as_ref().is_some_and(is_kept));
    report.decisions.retain(|decision| is_kept(&decision.group));
    report.kept.retain(|kept| is_kept(&kept.group));
    report.skipped.clear();
    report
        .pools
        .retain(|pool| pool.name == group.name || Some(&pool.name) == group.pool.as_ref());
    report.groups = groups;
    Ok(())
}
