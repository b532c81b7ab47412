//! Whether a host is there, takes VMs, and can be seen well enough to judge.

use super::Context;
use crate::model::{
    base::{ids::HostName, units::age},
    capacity::check::{Check, Verdict},
    observed::{
        host_states::HostState,
        neighbours::NeighbourSight,
        privileges::Privileges,
        pve::{CHECK_PVE, ErrorKind, GRANT_AUDITOR, Quorum},
    },
};

const CHECK_API_SERVER: &str = "Check the API server. The provider keeps trying.";

pub fn privileges(context: &Context<'_>, host: &HostName) -> Vec<Check> {
    let pve = &context.world.pve;
    let usage = &pve.host(host).usage;
    let detail = if let Some(path) = pve.privileges.get().and_then(Privileges::blind_spot) {
        format!("the token lacks VM.Audit on {path}, so it cannot see every guest")
    } else if usage.failed_with(ErrorKind::Forbidden) && usage.get().is_none() {
        format!("{host} cannot be read: {}", usage.why_not())
    } else if pve.privileges.get().is_none() {
        // With no reading to mistrust, `stale` is the limit to name.
        if usage.get().is_none() {
            return Vec::new();
        }
        let detail = format!("the token's privileges are unknown: {}", pve.privileges.why_not());
        return vec![Check::unread(detail, &pve.privileges)];
    } else if usage.get().is_some() && !pve.saw_every_guest(usage) {
        format!("{host} has not been read since the token was given its privileges")
    } else if !pve.privileges.get().is_some_and(Privileges::sees_every_acl) {
        let detail =
            "the token lacks Sys.Audit on /access, so an ACL entry that hides a guest from it would go unnoticed";
        return vec![Check::warn(detail, GRANT_AUDITOR)];
    } else {
        return vec![Check::pass("the token sees every guest")];
    };
    vec![Check::block(detail, GRANT_AUDITOR)]
}

/// A group whose hosts are chosen by a pattern can be left with none.
pub fn any_host(context: &Context<'_>) -> Vec<Check> {
    let none = context.placement.hosts.is_empty() && context.placement.template.is_ok();
    Vec::from_iter(none.then(|| Check::block("no online host can take this group's VMs", CHECK_PVE)))
}

pub fn online(context: &Context<'_>, host: &HostName) -> Vec<Check> {
    let Some(resources) = context.world.pve.resources.get() else {
        return Vec::new();
    };
    vec![match resources.hosts.get(host) {
        None => Check::block(
            format!("PVE has no host named {host}"),
            "If it was retired, a pool drops it by itself. Outside a pool, take it out of allowedNodes, or delete a \
             group that has no other host. Otherwise correct its name in the machine template.",
        ),
        Some(member) if member.offline => Check::block(
            format!("{host} is offline"),
            "Bring it back. A pool grows on its other hosts meanwhile, and any other group once it is out of allowedNodes.",
        ),
        Some(_) => Check::pass(format!("{host} is online")),
    }]
}

pub fn quorum(context: &Context<'_>) -> Vec<Check> {
    let pve = &context.world.pve;
    let quorum = &pve.quorum;
    vec![match quorum.get() {
        Some(Quorum::Standalone) => Check::pass("a single host needs no quorum"),
        Some(Quorum::Cluster { quorate: true }) => Check::pass("the PVE cluster has quorum"),
        Some(Quorum::Cluster { quorate: false }) => Check::block(
            "the PVE cluster has no quorum, so it can neither clone nor start a VM",
            "Bring the missing hosts back. A two-host cluster needs a QDevice to outlive one.",
        ),
        None if pve.may_not_audit(quorum) => {
            Check::skip(format!("quorum is unknown: {}", quorum.why_not()), GRANT_AUDITOR)
        }
        // Of a cluster that cannot be read at all, `stale` says enough.
        None if pve.resources.get().is_none() => return Vec::new(),
        None => Check::unread(format!("quorum is unknown: {}", quorum.why_not()), quorum),
    }]
}

/// No setting lifts it. The provider would otherwise move the very VMs that it goes on offering there.
pub fn cordon(context: &Context<'_>, host: &HostName) -> Vec<Check> {
    let world = context.world;
    let check = match (world.host_state(host), world.why_host_states_are_unknown()) {
        (HostState::Open, None) => return Vec::new(),
        (HostState::Open, Some(outage)) => Check {
            is_unread: true,
            ..Check::block(
                format!("it is unknown whether {host} is cordoned: {outage}"),
                CHECK_API_SERVER,
            )
        },
        // `maintenance` says how to end that.
        (state, _) if world.declared_state(host) == HostState::Open => {
            Check::new(Verdict::Cap(0), format!("{host} is {state}"))
        }
        (state, _) => Check::block(format!("{host} is {state}"), "End that with `pve-autoscaler uncordon`."),
    };
    vec![Check {
        is_mandatory: true,
        ..check
    }]
}

/// Any of the hosts may be full of other clusters' Machines that are on their way.
pub fn neighbours(context: &Context<'_>) -> Vec<Check> {
    let NeighbourSight::Failing(why) = &context.world.inventory.neighbours else {
        return Vec::new();
    };
    let detail = format!("the other namespaces have not been read yet: {why}");
    vec![Check::block(detail, CHECK_API_SERVER)]
}

pub fn maintenance(context: &Context<'_>, host: &HostName) -> Vec<Check> {
    let pve = &context.world.pve;
    // An idle HA manager leaves its other states stale, so only these two count.
    let ha_state = pve.cluster_host(host).and_then(|member| member.ha_state.as_deref());

    let is_unknown = ha_state.is_none() && pve.maintenance.get().is_none() && pve.maintenance.is_failing();
    vec![if context.world.policy.host(host).paused {
        Check::block(
            format!("{host} is paused in the configuration"),
            "Remove its `paused` setting.",
        )
    } else if ha_state == Some("fence") {
        Check::block(
            format!("{host} is being fenced"),
            "Wait for the host to rejoin the cluster.",
        )
    } else if pve.is_in_maintenance(host) {
        Check::block(
            format!("{host} is in HA maintenance"),
            "End it with `ha-manager crm-command node-maintenance disable`.",
        )
    } else if is_unknown && !pve.may_not_audit(&pve.maintenance) {
        let why = pve.maintenance.why_not();
        Check::unread(
            format!("it is unknown whether {host} is in HA maintenance: {why}"),
            &pve.maintenance,
        )
    } else {
        Check::pass(format!("{host} is in service"))
    }]
}

/// `onStale: allow` lets an old reading do. With no reading at all, there is nothing to judge a VM by.
pub fn fresh(context: &Context<'_>, host: &HostName) -> Vec<Check> {
    let world = context.world;
    let reading = &world.pve.host(host).usage;
    let resources = &world.pve.resources;
    let max_age = world.policy.max_age;
    let check = match reading.at() {
        None if reading.failed_with(ErrorKind::Unreadable) => {
            let detail = format!("the state of {host} is unknown: {}", reading.why_not());
            return vec![Check::unread(detail, reading)];
        }
        None => {
            return vec![Check::unread(
                format!("{host} has no reading: {}", reading.why_not()),
                reading,
            )];
        }
        _ if resources.get().is_none() => {
            let detail = format!("the PVE cluster has no reading: {}", resources.why_not());
            return vec![Check::unread(detail, resources)];
        }
        Some(at) if age(world.now, at) > max_age => {
            let why = reading.why_not();
            Check::unread(
                format!("the last reading of {host} is older than {max_age:?}: {why}"),
                reading,
            )
        }
        _ if resources.within(world.policy.cluster_max_age(), world.now).is_none() => Check::unread(
            format!("the PVE cluster has no recent reading: {}", resources.why_not()),
            resources,
        ),
        _ => return vec![Check::pass(format!("{host} was read within {max_age:?}"))],
    };
    vec![if world.policy.allow_stale {
        Check {
            verdict: Verdict::Warn,
            is_unread: false,
            ..check
        }
    } else {
        check
    }]
}
