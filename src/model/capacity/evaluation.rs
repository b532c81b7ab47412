//! Runs every check for one kind of VM, and folds the findings into one result for each limit.

use serde::{Deserialize, Serialize};
use strum::Display;

use super::{
    budget::{CandidateHost, Demand, LimitedUse},
    check::{Check, Verdict},
    limits::{Context, GROUP_CHECKS, HOST_CHECKS},
};
use crate::model::base::{ids::HostName, limit_name::LimitName};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum LimitState {
    Ok,
    Ignored,
    Skipped,
    Warning,
    Blocked,
}

impl LimitState {
    fn needs_attention(self) -> bool {
        matches!(self, Self::Skipped | Self::Warning | Self::Blocked)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    pub name: LimitName,
    pub state: LimitState,
    /// How many more VMs it allows, if it sets a number.
    pub nodes: Option<u32>,
    /// It blocks only because VMs have used something up. Nothing is broken.
    pub full: bool,
    /// It blocks because something could not be read from PVE or Kubernetes.
    pub unread: bool,
    pub detail: String,
    pub fix: String,
}

impl Limit {
    pub fn explain(&self) -> String {
        format!("{}: {}. {}", self.name, self.detail, self.fix)
            .trim_end()
            .to_owned()
    }
}

pub struct Evaluation {
    /// By precedence.
    pub limits: Vec<Limit>,
    pub demand: Demand,
}

struct Finding {
    limit: LimitName,
    check: Check,
    /// The operator has switched this limit off here. The finding is still shown, and limits nothing.
    is_ignored: bool,
}

/// `given` are findings that the caller has made itself, and `ignored` are the limits switched off for this group.
/// There is no `context` when the machine template cannot be read, and then only what is given is judged.
pub fn evaluate(context: Option<&Context<'_>>, given: Vec<(LimitName, Check)>, ignored: &[LimitName]) -> Evaluation {
    let mut findings = common_findings(context, given, ignored);
    let mut demand = Demand::default();
    if let Some(context) = context {
        // A VM takes an address and a VMID wherever it goes, so those budgets are among the uses of every host.
        let common_uses = enforced_uses(&findings);
        for host in &context.placement.hosts {
            let on_host = host_findings(context, host, ignored);
            demand.hosts.push(CandidateHost {
                uses: [enforced_uses(&on_host), common_uses.clone()].concat(),
                workers: context.ledger.host(host).placed,
                reservable: context.admission.reservable_on(host, &context.world.pve),
            });
            findings.extend(on_host);
        }
        let is_order_open = context.ledger.is_order_open(context.group, &context.placement.hosts);
        demand.spreads_evenly = context.admission.spreads_evenly() && !is_order_open;
    }

    findings.sort_by_key(|finding| finding.limit.precedence());
    let by_limit = findings.chunk_by(|a, b| a.limit == b.limit);
    let limits = by_limit
        .map(|findings| summarize(findings[0].limit, findings, &demand))
        .collect();
    Evaluation { limits, demand }
}

/// The findings that hold for all hosts alike.
fn common_findings(
    context: Option<&Context<'_>>,
    mut checks: Vec<(LimitName, Check)>,
    ignored: &[LimitName],
) -> Vec<Finding> {
    if let Some(context) = context {
        for (limit, run) in GROUP_CHECKS {
            checks.extend(run(context).into_iter().map(|check| (*limit, check)));
        }
    }
    let finding = |(limit, check)| Finding {
        limit,
        check,
        is_ignored: ignored.contains(&limit) || context.is_some_and(|context| is_ignored_on_every_host(context, limit)),
    };
    checks.into_iter().map(finding).collect()
}

fn is_ignored_on_every_host(context: &Context<'_>, limit: LimitName) -> bool {
    let policy = &context.world.policy;
    match context.placement.hosts.as_slice() {
        [] => policy.defaults.ignored.contains(&limit),
        hosts => hosts.iter().all(|host| policy.host(host).ignored.contains(&limit)),
    }
}

fn host_findings(context: &Context<'_>, host: &HostName, ignored: &[LimitName]) -> Vec<Finding> {
    let ignored_on_host = &context.world.policy.host(host).ignored;
    let mut findings = Vec::new();
    for &(limit, run) in HOST_CHECKS {
        let is_ignored = ignored.contains(&limit) || ignored_on_host.contains(&limit);
        findings.extend(run(context, host).into_iter().map(|check| Finding {
            limit,
            is_ignored: is_ignored && !check.is_mandatory,
            check,
        }));
    }
    findings
}

fn enforced_uses(findings: &[Finding]) -> Vec<LimitedUse> {
    let as_use = |finding: &Finding| match &finding.check.verdict {
        Verdict::Uses(budget) => Some(LimitedUse {
            limit: finding.limit,
            budget: budget.clone(),
        }),
        _ => None,
    };
    findings
        .iter()
        .filter(|finding| !finding.is_ignored)
        .filter_map(as_use)
        .collect()
}

/// Folds the findings of one limit. The worst decides: the provider may pick any of the group's hosts, so a block on
/// one of them blocks the group.
fn summarize(name: LimitName, findings: &[Finding], demand: &Demand) -> Limit {
    let enforced = findings.iter().filter(|finding| !finding.is_ignored);
    let verdicts: Vec<&Verdict> = enforced.map(|finding| &finding.check.verdict).collect();

    let caps = verdicts.iter().filter_map(|verdict| match verdict {
        Verdict::Cap(cap) => Some(*cap),
        _ => None,
    });
    let uses_a_budget = verdicts.iter().any(|verdict| matches!(verdict, Verdict::Uses(_)));
    let nodes = caps.chain(uses_a_budget.then(|| demand.fits(name))).min();

    let state = if nodes == Some(0) {
        LimitState::Blocked
    } else if verdicts.contains(&&Verdict::Warn) {
        LimitState::Warning
    } else if verdicts.contains(&&Verdict::Skip) {
        LimitState::Skipped
    } else if verdicts.is_empty() {
        LimitState::Ignored
    } else {
        LimitState::Ok
    };

    // Where something is wrong, the checks that passed would only bury it.
    let is_shown = |check: &&Check| !state.needs_attention() || check.verdict != Verdict::Pass;
    let shown = || findings.iter().map(|finding| &finding.check).filter(is_shown);
    Limit {
        name,
        state,
        nodes,
        full: nodes == Some(0) && !verdicts.contains(&&Verdict::Cap(0)),
        unread: findings
            .iter()
            .any(|finding| finding.check.is_unread && !finding.is_ignored),
        detail: join_distinct(shown().map(|check| check.detail.as_str()), "; "),
        fix: join_distinct(shown().filter_map(|check| check.fix), " "),
    }
}

fn join_distinct<'a>(texts: impl Iterator<Item = &'a str>, separator: &str) -> String {
    let mut distinct: Vec<&str> = Vec::new();
    for text in texts {
        if !distinct.contains(&text) {
            distinct.push(text);
        }
    }
    distinct.join(separator)
}
