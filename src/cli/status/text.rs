//! A report as tables and bars for a terminal.

use crate::{
    cli::output::{Style, Tone, columns, plain},
    model::{
        base::{limit_name::LimitName, units::Bytes},
        capacity::evaluation::LimitState,
        views::{
            attention::{Concern, concerns},
            host::{HostMemory, HostReport},
            pool::{Moves, PoolReport},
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
const CAUSES_SHOWN: usize = 3;

/// Problems, then pending pods, then the pools and the hosts.
pub fn overview(report: &Report, wide: bool, style: Style) -> Vec<String> {
    let shown = Vec::from_iter(report.groups.iter().filter(|group| wide || group.pool.is_none()));
    let skipped = report.skipped.iter();
    let skipped = skipped.map(|skipped| plain(&format!("{} is not scaled: {}.", skipped.name, skipped.reason)));
    paragraphs([
        [problems(report, style), pending(report, style)].concat(),
        pools(report, style),
        groups(&shown, style).into_iter().chain(skipped).collect(),
        host_bars(&report.hosts, style),
        if wide { decisions(report) } else { Vec::new() },
        Vec::from_iter(report.last_call()),
    ])
}

fn problems(report: &Report, style: Style) -> Vec<String> {
    let line = |concern: &Concern| {
        let tone = if concern.is_grave { Tone::Bad } else { Tone::Warn };
        let text = plain(&format!("{}. {}", concern.message, concern.fix));
        format!("{} {}", style.paint(tone, concern.code), text.trim_end())
    };
    let lines = Vec::from_iter(concerns(report).iter().map(line));
    if lines.is_empty() {
        vec![style.paint(Tone::Good, "No problems.")]
    } else {
        lines
    }
}

fn pending(report: &Report, style: Style) -> Vec<String> {
    let Some(pending) = &report.pending else {
        return Vec::new();
    };
    let is_calm = pending.pods == 0 && pending.error.is_none();
    let mut lines = vec![style.paint(if is_calm { Tone::Good } else { Tone::Warn }, &pending.headline())];
    let causes = pending.causes.iter().take(CAUSES_SHOWN);
    lines.extend(causes.map(|cause| plain(&format!("  {}: {}", cause.who(), cause.summary))));
    if pending.causes.len() > CAUSES_SHOWN {
        lines.push("  `pve-autoscaler why` has the rest.".to_owned());
    }
    lines
}

fn pools(report: &Report, style: Style) -> Vec<String> {
    let mut lines = Vec::new();
    for pool in &report.pools {
        lines.extend(pool_heading(pool, style));
        lines.extend(pool.spread().map(|spread| plain(&format!("  Workers: {spread}"))));
        let planned = pool.hosts.iter().any(|host| host.planned);
        let remark = if planned { ", once its groups are made" } else { "" };
        lines.push(plain(&format!("  Room{remark}: {}", pool.room())));
    }
    lines
}

fn pool_heading(pool: &PoolReport, style: Style) -> Vec<String> {
    let upgrade = pool
        .upgrade
        .iter()
        .map(|upgrade| format!("Upgrade: {}", upgrade.summary()));
    let work = upgrade.chain(pool.moves.iter().map(Moves::summary));
    let title = style.paint(Tone::Bold, &format!("Pool {}: {}", pool.name, pool.summary()));
    [title]
        .into_iter()
        .chain(work.map(|line| format!("  {}", style.paint(Tone::Warn, &line))))
        .collect()
}

/// A row for each host. Why a host is left out is among the problems.
pub fn pools_by_host(report: &Report, style: Style) -> Vec<String> {
    let mut lines = Vec::new();
    for pool in &report.pools {
        lines.extend(pool_heading(pool, style));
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
            .hosts_left_out()
            .map(|host| vec![host.to_string(), "left out".to_owned()]);
        lines.extend(
            columns(hosts.chain(left_out))
                .into_iter()
                .map(|line| format!("  {line}")),
        );
    }
    lines
}

/// `report` has been narrowed to one pool.
pub fn pool_in_full(report: &Report, style: Style) -> Vec<String> {
    let full = report.groups.iter().filter(|group| group.is_blocked());
    let mut limits = Vec::from_iter(full.filter_map(|group| Some(plain(&group.binding()?.explain()))));
    limits.dedup();
    paragraphs([
        problems(report, style),
        pools_by_host(report, style),
        limits,
        host_bars(&report.hosts, style),
        decisions(report),
        Vec::from_iter(report.last_call()),
    ])
}

/// The groups, and the hosts' memory.
#[cfg(feature = "lab")]
pub fn tables(report: &Report, style: Style) -> Vec<String> {
    paragraphs([
        groups(&Vec::from_iter(&report.groups), style),
        host_bars(&report.hosts, style),
    ])
}

pub fn every_cluster(all: &Overview, wide: bool, style: Style) -> Vec<String> {
    let mut lines = Vec::new();
    for report in &all.clusters {
        lines.push(style.paint(
            Tone::Accent,
            &format!("Cluster {}/{}", report.namespace, report.cluster),
        ));
        lines.extend(overview(report, wide, style));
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

fn groups(groups: &[&GroupReport], style: Style) -> Vec<String> {
    if groups.is_empty() {
        return Vec::new();
    }
    let header = ["GROUP", "HOSTS", "MIN", "SIZE", "MAX", "ROOM", "LIMIT"]
        .map(String::from)
        .to_vec();
    let row = |group: &&GroupReport| {
        let numbers =
            [group.configured_min, group.target, group.configured_max, group.headroom].map(|number| number.to_string());
        let limit = group.binding().map(|limit| match limit.name {
            LimitName::PoolSize => limit.detail.clone(),
            name => name.to_string(),
        });
        [
            &[group.name.clone(), group.hosts.join(",")],
            &numbers[..],
            &[limit.unwrap_or_default()],
        ]
        .concat()
    };
    let of_rows = groups.iter().map(|group| group.is_blocked().then_some(Tone::Bad));
    let rows = columns([header].into_iter().chain(groups.iter().map(row)));
    rows.into_iter()
        .zip([Some(Tone::Bold)].into_iter().chain(of_rows))
        .map(|(line, tone)| tone.map_or(line.clone(), |tone| style.paint(tone, &line)))
        .collect()
}

pub fn detail(report: &Report, group: &GroupReport, style: Style) -> Vec<String> {
    let shape = group
        .vcpus
        .zip(group.memory_bytes)
        .map(|(vcpus, memory)| format!(", {vcpus} vCPUs and {memory} each"))
        .unwrap_or_default();
    let machines = group.machines;
    let summary = vec![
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
        problems(report, style),
        pools_by_host(report, style),
        summary,
        limits,
        host_bars(&report.hosts, style),
        guests,
        decisions(report),
        Vec::from_iter(report.last_call()),
    ])
}

fn paragraphs<const N: usize>(parts: [Vec<String>; N]) -> Vec<String> {
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(&String::new())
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
            .chain(host.of_own_nodes().map(|nodes| style.paint(Tone::Dim, &nodes)))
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
