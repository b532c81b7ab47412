//! The `plan` command, which only reads.

use std::collections::BTreeMap;

use anyhow::bail;

use super::{
    Usage,
    args::{AskArgs, Output},
    output::{self, Style, Tone, columns, plain},
    sources::{self, Asking, Source},
};
use crate::{
    app::questions::plan::Plan,
    model::{
        base::{
            ids::HostName,
            units::{Bytes, counted},
        },
        plan::{
            evacuation::{Evacuation, TakenByLoss},
            fitting::MOST_COUNTED,
        },
        views::planning::{Answer, Question, Room, Share},
    },
};

/// PVE makes no smaller VM.
const LEAST_MEMORY: Bytes = Bytes(16 << 20);

pub async fn run(args: AskArgs, question: Question, format: Output) -> anyhow::Result<()> {
    if question.size.memory.is_some_and(|memory| memory < LEAST_MEMORY) {
        bail!(Usage(format!(
            "no VM is that small; give --memory {LEAST_MEMORY} or more"
        )));
    }
    let mut asking = Asking::new(args)?;
    let mut sources = sources::of_hosts(&mut asking, question.without_host.as_ref()).await?;
    let mut answer = ask_in_turn(&mut sources, &question).await?;

    // Every cluster counts for the loss of a host, but only the named one is asked about.
    if let Some(name) = &asking.target.name {
        let named = Vec::from_iter(
            sources
                .iter()
                .map(Source::cluster)
                .filter(|cluster| *cluster.name == **name),
        );
        if named.is_empty() {
            let known = Vec::from_iter(sources.iter().map(|source| source.cluster().to_string()));
            bail!(
                "no provider of a cluster {name} is running; the clusters are: {}",
                known.join(", ")
            );
        }
        answer
            .room
            .retain(|room| named.iter().any(|cluster| cluster.to_string() == room.cluster));
    }
    output::emit(&answer, format, |style| lines(&question, &answer, style))
}

/// After a loss, each cluster gets the room that those before it leave.
async fn ask_in_turn(sources: &mut [Source], question: &Question) -> anyhow::Result<Answer> {
    let after = |others: Vec<&TakenByLoss>| {
        let mut question = question.clone();
        for (host, taken) in others.into_iter().flatten() {
            question.taken.entry(host.clone()).or_default().extend_from_slice(taken);
        }
        Plan(question)
    };
    let (mut answer, mut takings) = (Answer::default(), Vec::new());
    for source in sources.iter_mut() {
        let planned = source.ask(after(takings.iter().collect())).await?;
        answer.add(planned.answer);
        takings.push(planned.taken);
    }

    // The room that is left without a host is known only once every cluster has had its turn.
    if question.without_host.is_some() && sources.len() > 1 {
        answer.room.clear();
        for (place, source) in sources.iter_mut().enumerate() {
            let others = takings.iter().take(place).chain(takings.iter().skip(place + 1));
            answer
                .room
                .extend(source.ask(after(others.collect())).await?.answer.room);
        }
    }
    Ok(answer)
}

fn lines(question: &Question, answer: &Answer, style: Style) -> Vec<String> {
    let title = match &question.without_host {
        Some(host) => {
            format!("More workers that fit without {host}, once its own are replaced, if no other row grows:")
        }
        None => "More workers that fit, if no other row grows:".to_owned(),
    };
    let header = ["CLUSTER", "NAME", "EACH", "FIT", "WITHIN MAX", "WHERE", "LIMIT"]
        .map(String::from)
        .to_vec();
    let mut lines = vec![style.paint(Tone::Bold, &title)];
    lines.extend(columns([header].into_iter().chain(answer.room.iter().map(row))));
    for loss in &answer.losses {
        let tone = if loss.fits { Tone::Good } else { Tone::Bad };
        lines.extend([String::new(), style.paint(tone, &format!("If {} is lost:", loss.host))]);
        let shares = loss.shares.iter().map(
            |Share {
                 cluster,
                 pool,
                 workers,
                 of,
             }| {
                let percent = u64::from(*workers) * 100 / u64::from(*of);
                format!("It takes {workers} of {of} ({percent}%) from pool {pool} in cluster {cluster}.")
            },
        );
        let warnings = loss.template_warnings.iter().chain(&loss.quorum_warning);
        let details = shares
            .chain(describe(&loss.host, &loss.evacuation))
            .chain(warnings.map(|warning| format!("But {warning}.")));
        lines.extend(details.map(|line| format!("  {}", plain(&line))));
    }
    lines
}

fn row(room: &Room) -> Vec<String> {
    let number = |number: u32| format!("{number}{}", if number == MOST_COUNTED { "+" } else { "" });
    let size = room.vcpus.zip(room.memory_bytes);
    vec![
        room.cluster.clone(),
        room.name.clone(),
        size.map(|(vcpus, memory)| format!("{}, {memory}", counted(vcpus, "vCPU")))
            .unwrap_or_default(),
        number(room.fits),
        number(room.allowed),
        by_host(&room.by_host),
        Vec::from_iter(room.limits.iter().map(ToString::to_string)).join(", "),
    ]
}

fn by_host(counts: &BTreeMap<HostName, u32>) -> String {
    Vec::from_iter(counts.iter().map(|(host, count)| format!("{count} on {host}"))).join(", ")
}

/// Where a host's workers would go, and the arithmetic for those that would not fit.
pub fn describe(host: &HostName, evacuation: &Evacuation) -> Vec<String> {
    let mut summary = format!("{host} has {} to move.", counted(evacuation.workers, "worker"));
    if !evacuation.moved_to.is_empty() {
        summary += &format!(" There is room for {}.", by_host(&evacuation.moved_to));
    }
    let mut lines = vec![summary];
    for stranded in &evacuation.stranded {
        let group = stranded
            .group
            .as_ref()
            .map(|group| format!(" of {group}"))
            .unwrap_or_default();
        lines.push(format!(
            "Nowhere to go for {}{group} in cluster {}:",
            counted(stranded.workers, "worker"),
            stranded.cluster
        ));
        lines.extend(stranded.reasons.iter().map(|reason| format!("  {reason}")));
    }
    lines
}
