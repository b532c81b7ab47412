//! The `drain` command. It writes one entry of a ConfigMap, and each cluster's provider does the rest.

use std::{process::ExitCode, time::Duration};

use anyhow::ensure;
use serde::Serialize;
use tokio::time::{self, Instant};

use super::{
    args::{AskArgs, DrainArgs, Output},
    hosts::Audience,
    output::{self, Voice, exit_code, note},
    plan::describe,
    progress::{self, Ending, Standing},
};
use crate::{
    app::questions::drain::{Evacuate, FollowDrain, JudgeReboot},
    model::{
        base::{ids::HostName, shell::quoted},
        observed::host_states::HostState,
        plan::evacuation::Evacuation,
        views::{
            drain::{Occupancy, Progress, Worker},
            quorum::LostQuorum,
            reboot::Reboot,
        },
    },
};

/// A provider that is called takes a drain up well within this.
const TIME_TO_NOTICE: Duration = Duration::from_secs(20);
/// Between fresh readings of a host that is only finishing a task.
const TASK_INTERVAL: Duration = Duration::from_secs(2);

/// The format of `drain -o json`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Outcome<'a> {
    host: &'a HostName,
    dry_run: bool,
    /// What was expected beforehand.
    #[serde(flatten)]
    evacuation: &'a Evacuation,
    /// The command's exit code is 0.
    ok: bool,
    /// No worker is on the host.
    drained: bool,
    /// A reboot would hit nothing at all.
    safe: bool,
    stays: Vec<String>,
    quorums: &'a [LostQuorum],
    warnings: Vec<String>,
}

pub async fn run(args: AskArgs, drain: DrainArgs) -> anyhow::Result<ExitCode> {
    let voice = match drain.output {
        Output::Table => Voice::Stdout,
        Output::Json | Output::Yaml => Voice::Stderr,
    };
    let host = HostName::from(drain.host.as_str());
    let mut audience = Audience::gather(args, host.clone()).await?;
    audience.expect_host()?;
    audience.expect_to_reach_all().await?;

    let (evacuation, before) = rehearse(&mut audience).await?;
    describe(&host, &evacuation)
        .iter()
        .try_for_each(|line| voice.say(line))?;
    let finish = |reboot: &Reboot, ok: bool| {
        reboot
            .warnings()
            .iter()
            .for_each(|warning| note(&format!("warning: {warning}")));
        let outcome = Outcome {
            host: &host,
            dry_run: drain.progress.dry_run,
            evacuation: &evacuation,
            ok,
            drained: reboot.occupancy.is_drained(),
            safe: reboot.is_safe(),
            stays: reboot.what_stays(),
            quorums: &reboot.quorums,
            warnings: reboot.warnings(),
        };
        if voice == Voice::Stderr {
            output::emit(&outcome, drain.output, |_| Vec::new())?;
        }
        anyhow::Ok(exit_code(ok))
    };

    let lacks_room = evacuation.stranded.iter().any(|stranded| stranded.lacks_room);
    let will_do = evacuation.fits() || (drain.accept_downtime && !lacks_room);
    if drain.progress.dry_run {
        return finish(
            &before,
            will_do && (drain.accept_downtime || !before.would_cost_a_quorum_needlessly()),
        );
    }
    // Running it again only follows the drain, so that needs no --force.
    if !will_do && !drain.force && !audience.has(HostState::Draining) {
        let code = finish(&before, false);
        note(
            "error: not every worker can be moved, so nothing was changed; mend that, or use --force to move those that can",
        );
        return code;
    }
    audience.tell(HostState::Draining, voice).await?;
    if drain.progress.no_wait {
        return finish(&before, true);
    }

    let began = Instant::now();
    let look = async || standing(&mut audience, began.elapsed(), drain.accept_downtime).await;
    let ending = progress::follow(drain.progress.timeout, voice, look).await?;
    let standings = audience
        .ask_all_patiently(|| FollowDrain { host: host.clone() })
        .await?;
    ensure!(
        standings.iter().all(|standing| standing.is_draining),
        "{host} is no longer draining, so its other workers stay"
    );
    let after = judge(&mut audience).await?;
    let may_go_on = ending != Ending::Interrupted && after.may_go_on(drain.accept_downtime);
    conclusion(&host, &after, may_go_on)
        .iter()
        .try_for_each(|line| voice.say(line))?;
    finish(&after, may_go_on)
}

/// Each cluster gets the room that those before it leave.
async fn rehearse(audience: &mut Audience) -> anyhow::Result<(Evacuation, Reboot)> {
    let (mut evacuation, mut reboot, mut taken) = (Evacuation::default(), Reboot::default(), Vec::new());
    for source in &mut audience.sources {
        let question = Evacuate {
            host: audience.host.clone(),
            taken: taken.clone(),
        };
        let rehearsed = source.ask(question).await?;
        rehearsed
            .warnings
            .iter()
            .for_each(|warning| note(&format!("warning: {warning}")));
        evacuation.add(rehearsed.evacuation);
        reboot = reboot.merge(rehearsed.reboot);
        taken.extend(rehearsed.taken);
    }
    for worker in reboot.occupancy.workers.iter().filter(|worker| !worker.is_first_hand) {
        evacuation.strand(
            &worker.cluster,
            "no provider of that cluster was asked, or none is running",
        );
    }
    Ok((evacuation, reboot))
}

async fn judge(audience: &mut Audience) -> anyhow::Result<Reboot> {
    let host = audience.host.clone();
    let answers = audience
        .ask_all_patiently(|| JudgeReboot { host: host.clone() })
        .await?;
    Ok(answers.into_iter().fold(Reboot::default(), Reboot::merge))
}

async fn standing(audience: &mut Audience, elapsed: Duration, accepts_downtime: bool) -> anyhow::Result<Standing> {
    let host = audience.host.clone();
    let answers = audience.ask_all_again(|| FollowDrain { host: host.clone() }).await?;
    let is_current = answers.iter().all(|answer| answer.is_current);
    let is_draining = answers.iter().all(|answer| answer.is_draining);
    let occupancy = answers.into_iter().map(|answer| answer.occupancy);
    let occupancy = occupancy.fold(Occupancy::default(), Occupancy::merge);

    let is_worth_saying = |worker: &&Worker| worker.progress != Progress::Unnoticed || elapsed >= TIME_TO_NOTICE;
    let details = occupancy.workers.iter().filter(is_worth_saying);
    let mut standing = Standing {
        left: occupancy.workers.iter().map(|worker| worker.machine.clone()).collect(),
        is_moving: is_current && occupancy.has(Progress::Moving),
        is_over: !occupancy.may_change() || !is_draining,
        details: details
            .map(|worker| format!("{}: {}", worker.machine, worker.detail))
            .collect(),
    };
    // A backup, or the destruction of the last VM, is often over in a moment.
    if is_draining && occupancy.is_drained() && !accepts_downtime {
        standing.details = judge(audience).await?.tasks;
        if !standing.details.is_empty() {
            standing.is_over = false;
            time::sleep(TASK_INTERVAL).await;
        }
    }
    Ok(standing)
}

fn conclusion(host: &HostName, reboot: &Reboot, may_go_on: bool) -> Vec<String> {
    let stays = reboot.what_stays();
    let mut lines = vec![if reboot.is_safe() {
        format!("{host} is empty, and safe to reboot.")
    } else if stays.is_empty() {
        format!("{host} is empty.")
    } else {
        format!("Still on {host}:")
    }];
    lines.extend(stays.iter().map(|line| format!("  {line}")));
    if !may_go_on {
        let why = match reboot.occupancy.is_drained() {
            true => "Do not reboot it yet, unless you --accept-downtime.",
            false => "The drain goes on.",
        };
        lines.push(format!(
            "{why} `pve-autoscaler uncordon {}` ends the drain.",
            quoted(host)
        ));
    }
    lines
}
