//! The `plan` command, which only reads.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};

use super::{
    Usage,
    args::Output,
    hosts::{known_host, warn_of_blind_spots},
    output::{self, Style, Tone, columns, plain},
};
use crate::{
    app::{Session, Settings},
    model::{
        base::{
            ids::HostName,
            units::{Bytes, counted},
        },
        plan::{
            evacuation::Evacuation,
            fitting::{MOST_COUNTED, VmSize},
        },
        resolve::residents::clusters_here,
        views::planning::{Answer, Question, Room, Share},
    },
};

/// PVE makes no smaller VM.
const LEAST_MEMORY: Bytes = Bytes(16 << 20);

pub async fn run(settings: Settings, size: VmSize, without_host: Option<&str>, format: Output) -> anyhow::Result<()> {
    if size.memory.is_some_and(|memory| memory < LEAST_MEMORY) {
        return Err(Usage(format!("no VM is that small; give --memory {LEAST_MEMORY} or more")).into());
    }
    let mut session = Session::start(settings).await?;
    let world = &session.synced().await?.world;
    let resources = &world.pve.resources;
    ensure!(
        resources.get().is_some(),
        "cannot read PVE: {}; see `pve-autoscaler doctor`",
        resources.why_not()
    );
    warn_of_blind_spots(world);
    let named = &world.policy.cluster;
    if !named.name.is_empty() && clusters_here(world).all(|cluster| cluster != named) {
        let known = Vec::from_iter(clusters_here(world).map(ToString::to_string));
        bail!(
            "there is no cluster {named} on these hosts; the clusters are: {}",
            known.join(", ")
        );
    }

    let without_host = without_host.map(|host| known_host(world, host)).transpose()?;
    let question = Question { size, without_host };
    let answer = Answer::new(world, &question);
    output::emit(&answer, format, |style| lines(&question, &answer, style))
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
