//! A report as tables and bars for a terminal.

use crate::{
    cli::output::{Style, Tone, columns, plain},
    model::{
        base::units::Bytes,
        capacity::evaluation::LimitState,
        views::{
            host::{HostMemory, HostReport},
            report::{GroupReport, Overview, Report},
        },
    },
};

const BAR_WIDTH: u128 = 30;
const BAR: [(&str, Tone); 4] = [
    ("#", Tone::Dim),
    ("=", Tone::Accent),
    ("+", Tone::Warn),
    (".", Tone::Good),
];
const DECISIONS_SHOWN: usize = 10;

/// Why a host is left out is among the problems.
pub fn pools(report: &Report, style: Style) -> Vec<String> {
    let mut lines = Vec::new();
    for pool in &report.pools {
        lines.push(style.paint(Tone::Bold, &format!("Pool {}: {}", pool.name, pool.summary())));
        if let Some(upgrade) = &pool.upgrade {
            lines.push(format!(
                "  {}",
                style.paint(Tone::Warn, &format!("Upgrade: {}", upgrade.summary()))
            ));
        }
        if let Some(moves) = &pool.moves {
            lines.push(format!("  {}", style.paint(Tone::Warn, &moves.summary())));
        }
        let hosts = pool.hosts.iter().map(|host| {
            let planned = if host.planned { " (to be made)" } else { "" };
            vec![
                host.name.to_string(),
                format!("has {}", host.machines),
                host.room(),
                format!("{}{planned}", host.group),
            ]
        });
        let left_out = pool
            .left_out
            .iter()
            .filter(|left_out| pool.hosts.iter().all(|host| host.name != left_out.host))
            .map(|left_out| vec![left_out.host.to_string(), "left out".to_owned()]);
        lines.extend(
            columns(hosts.chain(left_out))
                .into_iter()
                .map(|line| format!("  {line}")),
        );
    }
    lines
}

/// The groups, and the hosts' memory.
pub fn tables(report: &Report, style: Style) -> Vec<String> {
    paragraphs([groups(report, style), host_bars(&report.hosts, style)])
}

pub fn every_cluster(all: &Overview, style: Style) -> Vec<String> {
    let mut lines = Vec::new();
    for report in &all.clusters {
        lines.push(style.paint(
            Tone::Accent,
            &format!("Cluster {}/{}", report.namespace, report.cluster),
        ));
        lines.extend(overview(report, style));
        lines.push(String::new());
    }
    let mut shares = vec![["HOST", "CLUSTER", "WORKERS", "MEMORY"].map(String::from).to_vec()];
    for host in &all.hosts {
        shares.extend(host.clusters.iter().map(|share| {
            vec![
                host.name.to_string(),
                share.cluster.clone(),
                share.workers.to_string(),
                share.memory_bytes.to_string(),
            ]
        }));
    }
    lines.extend(paragraphs([host_bars(&all.hosts, style), columns(shares)]));
    lines
}

fn groups(report: &Report, style: Style) -> Vec<String> {
    let header = ["GROUP", "HOSTS", "MIN", "SIZE", "MAX", "ROOM", "LIMIT"]
        .map(String::from)
        .to_vec();
    let row = |group: &GroupReport| {
        let numbers =
            [group.configured_min, group.target, group.configured_max, group.headroom].map(|number| number.to_string());
        let limit = group.binding_limit.map(|limit| limit.to_string()).unwrap_or_default();
        [&[group.name.clone(), group.hosts.join(",")], &numbers[..], &[limit]].concat()
    };
    let tones = [Some(Tone::Bold)].into_iter().chain(
        report
            .groups
            .iter()
            .map(|group| group.is_blocked().then_some(Tone::Bad)),
    );
    let rows = columns([header].into_iter().chain(report.groups.iter().map(row)));
    rows.into_iter()
        .zip(tones)
        .map(|(line, tone)| tone.map_or(line.clone(), |tone| style.paint(tone, &line)))
        .collect()
}

pub fn overview(report: &Report, style: Style) -> Vec<String> {
    let mut notes = Vec::new();
    for group in &report.groups {
        if group.is_blocked()
            && let Some(limit) = group.binding()
        {
            notes.push(plain(&format!("{} cannot grow. {}", group.name, limit.explain())));
        }
        notes.extend(scale_down_holds(group));
    }
    notes.extend(
        report
            .skipped
            .iter()
            .map(|skipped| plain(&format!("{} is not scaled: {}.", skipped.name, skipped.reason))),
    );
    paragraphs([
        pools(report, style),
        tables(report, style),
        notes,
        kept(report, style),
        problems(report, style),
        decisions(report),
        Vec::from_iter(report.last_call()),
    ])
}

pub fn detail(report: &Report, group: &GroupReport, style: Style) -> Vec<String> {
    let shape = group
        .vcpus
        .zip(group.memory_bytes)
        .map(|(vcpus, memory)| format!(", {vcpus} vCPUs and {memory} each"))
        .unwrap_or_default();
    let machines = group.machines;
    let mut summary = vec![
        style.paint(
            Tone::Bold,
            &format!("{} on {}{shape}", group.name, group.hosts.join(", ")),
        ),
        format!(
            "Size {} in {} to {}, with room for {} more.",
            group.target, group.configured_min, group.configured_max, group.headroom
        ),
        format!(
            "Machines: {} running, {} creating, {} failed, {} deleting.",
            machines.running, machines.creating, machines.failed, machines.deleting
        ),
    ];
    summary.extend(scale_down_holds(group));

    let mut limits = vec![style.paint(Tone::Bold, &format!("{:19}{:9}DETAIL", "LIMIT", "ROOM"))];
    for limit in &group.limits {
        let room = match limit.nodes {
            Some(nodes) if limit.state != LimitState::Warning => nodes.to_string(),
            _ => limit.state.to_string(),
        };
        let line = format!("{:19}{room:9}{}", limit.name, limit.detail);
        let tone = match limit.state {
            LimitState::Blocked => Some(Tone::Bad),
            LimitState::Warning | LimitState::Skipped => Some(Tone::Warn),
            _ => (Some(limit.name) == group.binding_limit).then_some(Tone::Bold),
        };
        limits.push(tone.map_or_else(|| plain(&line), |tone| style.paint(tone, &line)));
        limits.extend((tone.is_some() && !limit.fix.is_empty()).then(|| plain(&format!("{:28}-> {}", "", limit.fix))));
    }

    let mut guests = Vec::new();
    for host in report.hosts.iter().filter(|host| !host.largest_guests.is_empty()) {
        guests.push(plain(&format!("Largest guests on {}:", host.name)));
        let state = |running| if running { "running" } else { "stopped" }.to_owned();
        let rows = host.largest_guests.iter().map(|g| {
            vec![
                g.vmid.to_string(),
                g.name.clone(),
                g.memory_bytes.to_string(),
                state(g.running),
            ]
        });
        guests.extend(columns(rows).into_iter().map(|line| format!("  {line}")));
    }
    paragraphs([
        pools(report, style),
        summary,
        limits,
        host_bars(&report.hosts, style),
        guests,
        kept(report, style),
        problems(report, style),
        decisions(report),
        Vec::from_iter(report.last_call()),
    ])
}

fn paragraphs<const N: usize>(parts: [Vec<String>; N]) -> Vec<String> {
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(&String::new())
}

fn scale_down_holds(group: &GroupReport) -> impl Iterator<Item = String> {
    let holds = group.holds.iter().filter(|hold| !hold.reason.stops_growth());
    holds.map(|hold| plain(&format!("{} cannot shrink: {}. {}", group.name, hold.message, hold.fix)))
}

fn host_bars(hosts: &[HostReport], style: Style) -> Vec<String> {
    let width = hosts.iter().map(|host| host.name.len()).max().unwrap_or(0);
    let line = |host: &HostReport| {
        let memory = host.memory.map(|memory| {
            format!(
                "[{}] {} free of {}",
                bar(&memory, style),
                memory.reservable,
                memory.total
            )
        });
        let parts: Vec<_> = memory
            .into_iter()
            .chain(host.remark().map(|remark| style.paint(Tone::Warn, &remark)))
            .chain(
                host.neighbours
                    .iter()
                    .map(|neighbour| style.paint(Tone::Warn, &neighbour.to_string())),
            )
            .chain(host.error.iter().map(|error| style.paint(Tone::Bad, error)))
            .collect();
        format!("{:width$}  {}", plain(&host.name), parts.join("  "))
    };
    let legend = hosts.iter().find_map(|host| host.memory).map(|memory| {
        let keys = memory
            .segments()
            .into_iter()
            .zip(BAR)
            .map(|((name, _), (mark, tone))| format!("{} {name}", style.paint(tone, mark)));
        format!("{:width$}  {}", "", Vec::from_iter(keys).join("  "))
    });
    hosts.iter().map(line).chain(legend).collect()
}

fn bar(memory: &HostMemory, style: Style) -> String {
    let whole = u128::from(memory.segments().iter().map(|(_, size)| *size).sum::<Bytes>().0.max(1));
    let (mut sum, mut drawn) = (0, 0);
    let segment = |((_, size), (mark, tone)): ((&str, Bytes), (&str, Tone))| {
        sum += u128::from(size.0);
        let end = usize::try_from(((sum * BAR_WIDTH + whole / 2) / whole).min(BAR_WIDTH)).unwrap_or(drawn);
        style.paint(tone, &mark.repeat(end - std::mem::replace(&mut drawn, end)))
    };
    memory.segments().into_iter().zip(BAR).map(segment).collect()
}

fn kept(report: &Report, style: Style) -> Vec<String> {
    let lines = report.kept.iter().map(|kept| {
        let text = plain(&format!("{}. {}", kept.summary(), kept.fix));
        format!("{} {text}", style.paint(Tone::Warn, kept.reason.into_str()))
    });
    lines.collect()
}

fn problems(report: &Report, style: Style) -> Vec<String> {
    let lines = report.problems.iter().map(|problem| {
        let subject = problem.group.as_ref().unwrap_or(&report.cluster);
        let text = plain(&format!("{subject}: {}. {}", problem.message, problem.fix));
        format!("{} {text}", style.paint(Tone::Bad, problem.code.into_str()))
    });
    lines.collect()
}

fn decisions(report: &Report) -> Vec<String> {
    let recent = report.decisions.iter().take(DECISIONS_SHOWN);
    columns(recent.map(|d| {
        vec![
            d.at.strftime("%T UTC").to_string(),
            d.group.clone(),
            format!("{} {}", d.action, d.outcome),
            d.message.clone(),
        ]
    }))
}
