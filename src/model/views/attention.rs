//! What an operator should read first: the lines at the top of `status` and of the page.

use super::report::{GroupReport, Report};
use crate::model::{base::limit_name::LimitName, capacity::evaluation::Limit};

#[derive(Clone, Debug, PartialEq)]
pub struct Concern {
    /// A problem's code, a limit's name or a reason to keep a worker. The docs have each.
    pub code: &'static str,
    pub message: String,
    pub fix: String,
    /// Something that should happen does not. The rest are only worth knowing.
    pub is_grave: bool,
}

/// The grave ones first. What is the same for a whole pool is said once.
pub fn concerns(report: &Report) -> Vec<Concern> {
    let of_pools = report.pools.iter().filter(|pool| pool.blocked).map(|pool| Concern {
        code: "pool-blocked",
        message: format!("pool {} cannot grow", pool.name),
        fix: format!("`pve-autoscaler status {}` has each host's limit.", pool.name),
        is_grave: true,
    });
    let of_problems = report.problems.iter().map(|problem| Concern {
        code: problem.code.into_str(),
        message: format!(
            "{}: {}",
            problem.group.as_ref().unwrap_or(&report.cluster),
            problem.message
        ),
        fix: problem.fix.clone(),
        is_grave: true,
    });
    let of_kept = report.kept.iter().map(|kept| Concern {
        code: kept.reason.into_str(),
        message: kept.summary(),
        fix: kept.fix.clone(),
        is_grave: false,
    });
    let of_groups = report.groups.iter().flat_map(of_group);

    let mut concerns = Vec::new();
    for concern in of_pools.chain(of_problems).chain(of_groups).chain(of_kept) {
        if !concerns.contains(&concern) {
            concerns.push(concern);
        }
    }
    concerns.sort_by_key(|concern| !concern.is_grave);
    concerns
}

fn of_group(group: &GroupReport) -> Vec<Concern> {
    let name = match &group.pool {
        Some(pool) => format!("pool {pool}"),
        None => group.name.clone(),
    };
    // A pool does not mind a host that is full or closed, and its own lines name such a host.
    let is_routine =
        |limit: &Limit| limit.full || matches!(limit.name, LimitName::ClonesInFlight | LimitName::HostOffline);
    let is_closed = |limit: &Limit| limit.name == LimitName::Maintenance && !limit.unread;
    let binding = group.binding().filter(|_| group.is_blocked());
    let of_growth = binding
        .filter(|limit| group.pool.is_none() || !(is_routine(limit) || is_closed(limit)))
        .map(|limit| Concern {
            code: limit.name.into_str(),
            message: match group.pool {
                Some(_) => format!("{name} is held back: {}", limit.detail),
                None => format!("{name} cannot grow: {}", limit.detail),
            },
            fix: limit.fix.clone(),
            is_grave: true,
        });

    let holds = group.holds.iter().filter(|hold| !hold.reason.stops_growth());
    let of_holds = holds.map(|hold| Concern {
        code: "scale-down",
        message: format!("{} cannot shrink: {}", group.name, hold.message),
        fix: hold.fix.clone(),
        is_grave: false,
    });
    of_growth.into_iter().chain(of_holds).collect()
}
