//! Gauges, made afresh for each scrape, so that a series goes when its group or host does.

use prometheus::{GaugeVec, Registry, proto::MetricFamily};
use strum::VariantArray;

use super::metrics::{opts, register};
use crate::model::{
    base::{limit_name::LimitName, units::count},
    observed::host_states::HostState,
    plan::replacement::WaitReason,
    views::{
        host::HostReport,
        pool::{PoolReport, Standing},
        report::{GroupReport, KeptReport, ProblemReport, Report},
    },
};

pub fn gather(report: &Report) -> prometheus::Result<Vec<MetricFamily>> {
    let registry = &Registry::new();
    of_groups(registry, &report.groups)?;
    of_hosts(registry, &report.hosts)?;
    of_pools(registry, &report.pools)?;
    of_kept(registry, &report.kept)?;
    of_problems(registry, &report.problems)?;
    Ok(registry.gather())
}

fn gauge(registry: &Registry, name: &str, help: &str, labels: &[&str]) -> prometheus::Result<GaugeVec> {
    register(registry, GaugeVec::new(opts(name, help), labels)?)
}

fn set<const LABELS: usize>(gauge: &GaugeVec, labels: [&str; LABELS], value: impl Into<f64>) {
    gauge.with_label_values(&labels).set(value.into());
}

fn of_kept(registry: &Registry, kept: &[KeptReport]) -> prometheus::Result<()> {
    let series = gauge(
        registry,
        "kept_workers",
        "Workers that may not be removed.",
        &["group", "reason"],
    )?;
    for worker in kept {
        series
            .with_label_values::<&str>(&[&worker.group, worker.reason.into_str()])
            .inc();
    }
    Ok(())
}

fn of_groups(registry: &Registry, groups: &[GroupReport]) -> prometheus::Result<()> {
    let size = gauge(
        registry,
        "group_size",
        "A group's sizes as reported, and its configured maximum.",
        &["group", "bound"],
    )?;
    let headroom = gauge(
        registry,
        "group_headroom_nodes",
        "More nodes that fit if no other group grows.",
        &["group"],
    )?;
    let allowed = gauge(
        registry,
        "group_limit_nodes",
        "More nodes that one limit allows.",
        &["group", "limit"],
    )?;
    let blocked = gauge(
        registry,
        "group_blocked",
        "1 when a limit other than max-size leaves no headroom.",
        &["group", "limit"],
    )?;
    let machines = gauge(
        registry,
        "group_machines",
        "A group's Machines by state.",
        &["group", "state"],
    )?;
    let pool = gauge(
        registry,
        "group_pool",
        "1 for the pool that sets a group's sizes.",
        &["group", "pool"],
    )?;
    for group in groups {
        if let Some(name) = &group.pool {
            set(&pool, [&group.name, name], 1);
        }
        for (bound, value) in [
            ("min", group.min),
            ("target", group.target),
            ("max", group.max),
            ("configured_max", group.configured_max),
        ] {
            set(&size, [&group.name, bound], value);
        }
        let counts = group.machines;
        for (state, value) in [
            ("running", counts.running),
            ("creating", counts.creating),
            ("failed", counts.failed),
            ("deleting", counts.deleting),
        ] {
            set(&machines, [&group.name, state], value);
        }
        set(&headroom, [&group.name], group.headroom);
        for name in LimitName::BY_PRECEDENCE {
            let nodes = group
                .limits
                .iter()
                .find(|limit| limit.name == *name)
                .and_then(|limit| limit.nodes);
            if let Some(nodes) = nodes {
                set(&allowed, [&group.name, name.into_str()], nodes);
            }
            if !name.is_a_set_size() {
                set(&blocked, [&group.name, name.into_str()], nodes == Some(0));
            }
        }
    }
    Ok(())
}

fn of_hosts(registry: &Registry, hosts: &[HostReport]) -> prometheus::Result<()> {
    let memory = gauge(registry, "host_memory_bytes", "A host's memory.", &["host", "kind"])?;
    let age = gauge(
        registry,
        "host_reading_age_seconds",
        "Age of a host's last good reading.",
        &["host"],
    )?;
    let up = gauge(
        registry,
        "host_up",
        "1 when the last try to read a host succeeded.",
        &["host"],
    )?;
    let state = gauge(
        registry,
        "host_state",
        "1 for the state that a host is in.",
        &["host", "state"],
    )?;
    let workers = gauge(registry, "host_workers", "This cluster's workers on a host.", &["host"])?;
    for host in hosts {
        for known in HostState::VARIANTS {
            set(&state, [&host.name, known.into_str()], *known == host.state);
        }
        set(&workers, [&host.name], host.workers);
        if host.polled {
            set(&up, [&host.name], host.up);
        }
        if let Some(seconds) = host.reading_age_seconds {
            set(&age, [&host.name], seconds);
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
            set(&memory, [&host.name, kind], bytes.0 as f64);
        }
    }
    Ok(())
}

fn of_pools(registry: &Registry, pools: &[PoolReport]) -> prometheus::Result<()> {
    let size = gauge(
        registry,
        "pool_size",
        "A pool's sizes, and how many of its Nodes are ready.",
        &["pool", "bound"],
    )?;
    let machines = gauge(
        registry,
        "pool_machines",
        "A pool's Machines by Kubernetes version.",
        &["pool", "version"],
    )?;
    let hosts = gauge(
        registry,
        "pool_hosts",
        "A pool's hosts by whether they have their group.",
        &["pool", "state"],
    )?;
    let on_host = gauge(
        registry,
        "pool_host_machines",
        "A pool's Machines by the host that they run on.",
        &["pool", "host"],
    )?;
    let outdated = gauge(
        registry,
        "pool_outdated_machines",
        "Machines that an upgrade has yet to replace.",
        &["pool"],
    )?;
    let waiting = gauge(
        registry,
        "pool_upgrade_waiting",
        "1 for what a pool's upgrade waits for.",
        &["pool", "reason"],
    )?;
    let blocked = gauge(
        registry,
        "pool_blocked",
        "1 when a pool is below its maximum, and no host has room for it.",
        &["pool"],
    )?;
    for pool in pools {
        set(&blocked, [&pool.name], pool.blocked);
        for (bound, value) in [
            ("min", pool.min),
            ("size", Some(pool.size)),
            ("max", pool.max),
            ("ready", Some(pool.ready)),
        ] {
            value
                .into_iter()
                .for_each(|value| set(&size, [&pool.name, bound], value));
        }
        for (version, value) in &pool.versions {
            set(&machines, [&pool.name, version], *value);
        }
        let planned = count(pool.hosts.iter().filter(|host| host.planned));
        let used = count(
            pool.hosts
                .iter()
                .filter(|host| host.standing == Standing::Used && !host.planned),
        );
        let lost = count(pool.hosts.iter().filter(|host| host.standing.is_lost()));
        set(&hosts, [&pool.name, "used"], used);
        set(&hosts, [&pool.name, "lost"], lost);
        for host in &pool.hosts {
            set(&on_host, [&pool.name, &host.name], host.machines);
        }
        set(&hosts, [&pool.name, "planned"], planned);
        set(&hosts, [&pool.name, "left_out"], count(pool.left_out.iter()));
        let upgrade = pool.upgrade.as_ref();
        set(&outdated, [&pool.name], upgrade.map_or(0, |upgrade| upgrade.outdated));
        for reason in WaitReason::VARIANTS {
            let is_the_reason = upgrade.is_some_and(|upgrade| upgrade.waiting_for == Some(*reason));
            set(&waiting, [&pool.name, reason.into_str()], is_the_reason);
        }
    }
    Ok(())
}

fn of_problems(registry: &Registry, problems: &[ProblemReport]) -> prometheus::Result<()> {
    let series = gauge(
        registry,
        "problems",
        "Faults that a person has to mend.",
        &["group", "code"],
    )?;
    for problem in problems {
        let group = problem.group.as_deref().unwrap_or_default();
        series
            .with_label_values::<&str>(&[group, problem.code.into_str()])
            .inc();
    }
    Ok(())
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
        let registry = Registry::new();
        of_problems(&registry, &["a", "b", "a"].map(problem)).unwrap();
        let text = prometheus::TextEncoder::new()
            .encode_to_string(&registry.gather())
            .unwrap();
        assert_eq!(
            Vec::from_iter(text.lines().filter(|line| !line.starts_with('#'))),
            [
                r#"pve_autoscaler_problems{code="provider-id-missing",group="a"} 2"#,
                r#"pve_autoscaler_problems{code="provider-id-missing",group="b"} 1"#,
            ]
        );
    }
}
