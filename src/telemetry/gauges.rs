//! Gauges, made afresh for each scrape, so that a series goes when its group or host does.

use std::{
    collections::BTreeMap,
    fmt::{self, Write},
};

use strum::VariantArray;

use super::exposition::Gauge;
use crate::model::{
    base::{limit_name::LimitName, units::count},
    observed::host_states::HostState,
    plan::replacement::WaitReason,
    views::{
        host::HostReport,
        pool::PoolReport,
        report::{GroupReport, KeptReport, ProblemReport, Report},
    },
};

pub fn write(text: &mut String, report: &Report) -> fmt::Result {
    write_groups(text, &report.groups)?;
    write_hosts(text, &report.hosts)?;
    write_pools(text, &report.pools)?;
    write_kept(text, &report.kept)?;
    write_problems(text, &report.problems)
}

fn write_kept(text: &mut String, kept: &[KeptReport]) -> fmt::Result {
    let mut gauge = Gauge::new("kept_workers", "Workers that may not be removed.", ["group", "reason"]);
    let mut counts: BTreeMap<[&str; 2], u32> = BTreeMap::new();
    for worker in kept {
        *counts.entry([&worker.group, worker.reason.into_str()]).or_default() += 1;
    }
    for (labels, count) in counts {
        gauge.add(labels, count);
    }
    write!(text, "{gauge}")
}

fn write_groups(text: &mut String, groups: &[GroupReport]) -> fmt::Result {
    let mut size = Gauge::new(
        "group_size",
        "A group's sizes as reported, and its configured maximum.",
        ["group", "bound"],
    );
    let mut headroom = Gauge::new(
        "group_headroom_nodes",
        "More nodes that fit if no other group grows.",
        ["group"],
    );
    let mut allowed = Gauge::new(
        "group_limit_nodes",
        "More nodes that one limit allows.",
        ["group", "limit"],
    );
    let mut blocked = Gauge::new(
        "group_blocked",
        "1 when a limit other than max-size leaves no headroom.",
        ["group", "limit"],
    );
    let mut machines = Gauge::new("group_machines", "A group's Machines by state.", ["group", "state"]);
    for group in groups {
        for (bound, value) in [
            ("min", group.min),
            ("target", group.target),
            ("max", group.max),
            ("configured_max", group.configured_max),
        ] {
            size.add([&group.name, bound], value);
        }
        let counts = group.machines;
        for (state, value) in [
            ("running", counts.running),
            ("creating", counts.creating),
            ("failed", counts.failed),
            ("deleting", counts.deleting),
        ] {
            machines.add([&group.name, state], value);
        }
        headroom.add([&group.name], group.headroom);
        for name in LimitName::BY_PRECEDENCE {
            let nodes = group
                .limits
                .iter()
                .find(|limit| limit.name == *name)
                .and_then(|limit| limit.nodes);
            if let Some(nodes) = nodes {
                allowed.add([&group.name, name.into_str()], nodes);
            }
            if !name.is_a_set_size() {
                blocked.add([&group.name, name.into_str()], nodes == Some(0));
            }
        }
    }
    write!(text, "{size}{headroom}{allowed}{blocked}{machines}")
}

fn write_hosts(text: &mut String, hosts: &[HostReport]) -> fmt::Result {
    let mut memory = Gauge::new("host_memory_bytes", "A host's memory.", ["host", "kind"]);
    let mut age = Gauge::new(
        "host_reading_age_seconds",
        "Age of a host's last good reading.",
        ["host"],
    );
    let mut up = Gauge::new("host_up", "1 when the last try to read a host succeeded.", ["host"]);
    let mut state = Gauge::new("host_state", "1 for the state that a host is in.", ["host", "state"]);
    let mut workers = Gauge::new("host_workers", "This cluster's workers on a host.", ["host"]);
    for host in hosts {
        for known in HostState::VARIANTS {
            state.add([&host.name, known.into_str()], *known == host.state);
        }
        workers.add([&host.name], host.workers);
        if host.polled {
            up.add([&host.name], host.up);
        }
        if let Some(seconds) = host.reading_age_seconds {
            age.add([&host.name], seconds);
        }
        let Some(of) = host.memory else { continue };
        let committed = of.other_guests + of.workers;
        for (kind, bytes) in [
            ("total", of.total),
            ("used", of.used),
            ("committed", committed),
            ("in_flight", of.on_the_way),
            ("reservable", of.reservable),
        ] {
            memory.add([&host.name, kind], bytes.0 as f64);
        }
    }
    write!(text, "{memory}{age}{up}{state}{workers}")
}

fn write_pools(text: &mut String, pools: &[PoolReport]) -> fmt::Result {
    let mut size = Gauge::new(
        "pool_size",
        "A pool's sizes, and how many of its Nodes are ready.",
        ["pool", "bound"],
    );
    let mut machines = Gauge::new(
        "pool_machines",
        "A pool's Machines by Kubernetes version.",
        ["pool", "version"],
    );
    let mut hosts = Gauge::new(
        "pool_hosts",
        "A pool's hosts by whether they have their group.",
        ["pool", "state"],
    );
    let mut outdated = Gauge::new(
        "pool_outdated_machines",
        "Machines that an upgrade has yet to replace.",
        ["pool"],
    );
    let mut waiting = Gauge::new(
        "pool_upgrade_waiting",
        "1 for what a pool's upgrade waits for.",
        ["pool", "reason"],
    );
    for pool in pools {
        for (bound, value) in [
            ("min", pool.min),
            ("size", Some(pool.size)),
            ("max", pool.max),
            ("ready", Some(pool.ready)),
        ] {
            value.into_iter().for_each(|value| size.add([&pool.name, bound], value));
        }
        for (version, value) in &pool.versions {
            machines.add([&pool.name, version], *value);
        }
        let planned = count(pool.hosts.iter().filter(|host| host.planned));
        hosts.add([&pool.name, "used"], count(pool.hosts.iter()) - planned);
        hosts.add([&pool.name, "planned"], planned);
        hosts.add([&pool.name, "left_out"], count(pool.left_out.iter()));
        let upgrade = pool.upgrade.as_ref();
        outdated.add([&pool.name], upgrade.map_or(0, |upgrade| upgrade.outdated));
        for reason in WaitReason::VARIANTS {
            let is_the_reason = upgrade.is_some_and(|upgrade| upgrade.waiting_for == Some(*reason));
            waiting.add([&pool.name, reason.into_str()], is_the_reason);
        }
    }
    write!(text, "{size}{machines}{hosts}{outdated}{waiting}")
}

fn write_problems(text: &mut String, problems: &[ProblemReport]) -> fmt::Result {
    let mut gauge = Gauge::new("problems", "Faults that a person has to mend.", ["group", "code"]);
    let mut counts: BTreeMap<[&str; 2], u32> = BTreeMap::new();
    for problem in problems {
        let group = problem.group.as_deref().unwrap_or_default();
        *counts.entry([group, problem.code.into_str()]).or_default() += 1;
    }
    for (labels, count) in counts {
        gauge.add(labels, count);
    }
    write!(text, "{gauge}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::groups::problems::ProblemCode;

    /// Prometheus keeps only one sample of a series that is written twice.
    #[test]
    fn like_problems_of_one_group_are_counted_in_one_series() {
        let problem = |group: &str| ProblemReport {
            group: Some(group.to_owned()),
            code: ProblemCode::ProviderIdMissing,
            message: String::new(),
            fix: String::new(),
        };
        let mut text = String::new();
        write_problems(&mut text, &["a", "b", "a"].map(problem)).unwrap();
        assert_eq!(
            Vec::from_iter(text.lines().filter(|line| !line.starts_with('#'))),
            [
                r#"pve_autoscaler_problems{code="provider-id-missing",group="a"} 2"#,
                r#"pve_autoscaler_problems{code="provider-id-missing",group="b"} 1"#,
            ]
        );
    }
}
