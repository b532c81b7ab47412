//! The status page. maud escapes everything but our own style sheet.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::model::{
    base::units::Bytes,
    capacity::evaluation::LimitState,
    plan::decision::{Decision, Outcome},
    views::{
        attention::concerns,
        host::HostReport,
        pending::Pending,
        pool::PoolReport,
        report::{GroupReport, Report},
    },
};

/// `wide` adds the pools' groups and the decisions. It comes from the URL, so it outlasts the page's reloads.
pub fn render(report: &Report, wide: bool) -> String {
    let legend = report
        .hosts
        .iter()
        .find_map(|host| host.memory)
        .map(|memory| memory.segments());
    let outside_pools = Vec::from_iter(report.groups.iter().filter(|group| group.pool.is_none()));
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content="10";
                title { (report.cluster) " - pve-autoscaler" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "pve-autoscaler: " (report.namespace) "/" (report.cluster) }
                p.dim { "As of " (report.at.strftime("%F %T UTC")) @if report.dry_run { ". Dry run: nothing is written." } }
                @if let Some(last_call) = report.last_call() { p.dim { (last_call) } }
                (problems_section(report))
                @if let Some(pending) = &report.pending { (pending_section(pending)) }
                @if !report.pools.is_empty() {
                    section {
                        h2 { "Pools" }
                        @for pool in &report.pools { (pool_entry(pool, report, wide)) }
                    }
                }
                @if !outside_pools.is_empty() || !report.skipped.is_empty() {
                    section {
                        h2 { "Groups" }
                        (groups_table(&outside_pools))
                        @for skipped in &report.skipped { p.dim { (skipped.name) " is not scaled: " (skipped.reason) } }
                    }
                }
                section {
                    h2 { "Host memory" }
                    p.dim { @for (index, (name, _)) in legend.iter().flatten().enumerate() { span class={ "key s" (index) } {} (name) } }
                    table { @for host in &report.hosts { (host_row(host)) } }
                }
                @if wide { section {
                    h2 { "Recent decisions" }
                    @if report.decisions.is_empty() { p.dim { "None since the provider started." } }
                    table { @for decision in &report.decisions { (decision_row(decision)) } }
                } } @else { p { a href="?wide" { "Show every group and the recent decisions" } } }
            }
        }
    }
    .into_string()
}

fn problems_section(report: &Report) -> Markup {
    let concerns = concerns(report);
    html! { section {
        @if concerns.is_empty() { h2.good { "No problems." } } @else { h2.bad { "Problems" } }
        table { @for concern in &concerns {
            tr {
                td.tight.bad[concern.is_grave].warn[!concern.is_grave] { (concern.code) }
                td.wide { (concern.message) p.dim { (concern.fix) } }
            }
        } }
    } }
}

fn pending_section(pending: &Pending) -> Markup {
    let is_calm = pending.pods == 0 && pending.error.is_none();
    html! { section {
        h2.good[is_calm].warn[!is_calm] { (pending.headline()) }
        table { @for cause in &pending.causes { tr { td.name { (cause.who()) } td.wide { (cause.summary) } } } }
    } }
}

fn pool_entry(pool: &PoolReport, report: &Report, wide: bool) -> Markup {
    let groups = Vec::from_iter(
        report
            .groups
            .iter()
            .filter(|group| group.pool.as_ref() == Some(&pool.name)),
    );
    html! { div.pool {
        p { strong.bad[pool.blocked] { (pool.name) } ": " (pool.summary()) }
        @if let Some(upgrade) = &pool.upgrade { p.warn { "Upgrade: " (upgrade.summary()) } }
        @if let Some(moves) = &pool.moves { p.warn { (moves.summary()) } }
        @if let Some(spread) = pool.spread() { p { span.dim { "Workers: " } (spread) } }
        p { span.dim { "Room: " } (pool.room()) }
        @if wide { (groups_table(&groups)) }
    } }
}

fn groups_table(groups: &[&GroupReport]) -> Markup {
    html! { table {
        tr { th { "Group" } th { "Hosts" } th { "Size" } th { "Range" } th { "Room" } th { "Limit" } }
        @for group in groups { (group_row(group)) }
    } }
}

fn group_row(group: &GroupReport) -> Markup {
    let blocked = group.is_blocked();
    let worth_showing = |state| matches!(state, LimitState::Blocked | LimitState::Warning | LimitState::Skipped);
    let others = group
        .limits
        .iter()
        .filter(|limit| worth_showing(limit.state) && Some(limit.name) != group.binding_limit);
    html! { tr {
        td.name { (group.name) }
        td.tight { @for host in &group.hosts { div { (host) } } }
        td.tight { (group.target) @if group.machines.creating > 0 { span.dim { " (" (group.machines.creating) " coming)" } } }
        td.tight { (group.configured_min) " to " (group.configured_max) }
        td.tight.bad[blocked] { (group.headroom) }
        td.wide {
            @if let Some(limit) = group.binding() {
                strong.bad[blocked] { (limit.name) } " " (limit.detail)
                @if group.headroom == 0 { p.dim { (limit.fix) } }
            }
            @for limit in others { p.warn { (limit.explain()) } }
            @for hold in group.holds.iter().filter(|hold| !hold.reason.stops_growth()) { p.warn { "No scale-down: " (hold.message) } }
        }
    } }
}

fn host_row(host: &HostReport) -> Markup {
    html! { tr {
        td.name { (host.name) }
        td.wide {
            @if let Some(memory) = host.memory {
                @let whole = memory.segments().iter().map(|(_, size)| *size).sum::<Bytes>().0.max(1) as f64;
                div.bar { @for (index, (name, size)) in memory.segments().iter().enumerate() {
                    span class={ "s" (index) } style=(format!("width:{:.2}%", size.0 as f64 * 100.0 / whole)) title={ (name) ": " (size) } {}
                } }
                p.dim { @for (index, guest) in host.largest_guests.iter().take(3).enumerate() {
                    (if index == 0 { "Largest: " } else { ", " })
                    (guest.name) " " (guest.memory_bytes) @if !guest.running { " (stopped)" }
                } }
            }
            @if host.clusters.len() > 1 {
                p.dim { "By cluster: " (Vec::from_iter(host.clusters.iter().map(ToString::to_string)).join(", ")) }
            }
            @if let Some(nodes) = host.of_own_nodes() { p.dim { (nodes) } }
            @if let Some(remark) = host.remark() { p.warn { (remark) } }
            @for neighbour in &host.neighbours { p.warn { (neighbour) } }
            @if let Some(error) = &host.error { p.bad { (error) } }
        }
        td.tight { @if let Some(memory) = host.memory { (memory.reservable) " free of " (memory.total) } }
    } }
}

fn decision_row(decision: &Decision) -> Markup {
    let tone = match decision.outcome {
        Outcome::Applied => "good",
        Outcome::Refused | Outcome::Failed => "bad",
        Outcome::Noop | Outcome::DryRun => "dim",
    };
    html! { tr {
        td.tight.dim { (decision.at.strftime("%T")) }
        td.name { (decision.group) }
        td.tight { (decision.action) " " span class=(tone) { (decision.outcome) } }
        td.wide { (decision.message) }
    } }
}
