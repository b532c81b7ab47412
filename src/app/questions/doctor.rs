//! The question of `doctor`: read-only checks, each with its fix.

mod balancing;
mod groups;
mod hosts;
mod kubernetes;
mod memory;
mod node_template;
mod pools;
mod proxmox;
mod vmid_ranges;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Question;
use crate::{app::Reader, capi, model::views::report::Report};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Error,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    /// `pve`, `kubernetes`, or a group's name.
    pub subject: String,
    /// The pool of a host group. Whatever the fix edits, it edits in that pool's source.
    pub pool: Option<String>,
    pub check: String,
    pub level: Level,
    pub message: String,
    pub fix: String,
}

/// This is the format of `doctor -o json`.
#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    pub findings: Vec<Finding>,
    #[serde(skip)]
    subject: String,
    #[serde(skip)]
    pool: Option<String>,
}

impl Findings {
    /// For when nothing could be checked.
    pub fn of_setup(error: &anyhow::Error) -> Self {
        let mut findings = Self::default();
        findings
            .about("setup")
            .add(Level::Error, "access", format!("{error:#}"), "");
        findings
    }

    pub fn about(&mut self, subject: &str) -> &mut Self {
        subject.clone_into(&mut self.subject);
        self.pool = None;
        self
    }

    pub fn add(&mut self, level: Level, check: &'static str, message: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(Finding {
            subject: self.subject.clone(),
            pool: self.pool.clone(),
            check: check.to_owned(),
            level,
            message: message.into(),
            fix: fix.into(),
        });
    }

    pub fn ok(&mut self, check: &'static str, message: impl Into<String>) {
        self.add(Level::Ok, check, message, "");
    }

    pub fn count(&self, level: Level) -> usize {
        self.findings.iter().filter(|finding| finding.level == level).count()
    }
}

#[derive(Serialize, Deserialize)]
pub struct Examine {}

impl Question for Examine {
    const NAME: &str = "doctor";
    type Answer = Findings;

    async fn answer(self, reader: &Reader) -> anyhow::Result<Findings> {
        let mut findings = Findings::default();
        if let Err(error) = examine(reader, &mut findings).await {
            findings.findings.extend(Findings::of_setup(&error).findings);
        }
        Ok(findings)
    }
}

async fn examine(reader: &Reader, findings: &mut Findings) -> anyhow::Result<()> {
    let inquiry = reader.inquire();
    inquiry.pve.read_votes().await;
    let snapshot = inquiry.of_every_host(|_| {}).await;
    let policy = &reader.cache.policy;
    let report = Report::new(&snapshot, Vec::new(), Timestamp::now());

    proxmox::check(findings.about("pve"), &snapshot, reader.is_pve_unverified);
    let missing = reader.missing_rights(capi::needs()).await?;
    let versions = reader.api.versions().clone();
    kubernetes::check(findings.about("kubernetes"), &snapshot, &versions, &missing, policy);
    balancing::check(findings, &snapshot.groups);
    kubernetes::check_pod_events(findings, &reader.missing_rights(capi::pod_event_needs()).await?);
    hosts::check_sharing(findings, reader, &snapshot).await?;
    hosts::check(findings, &report);
    vmid_ranges::check(findings.about("capmox"), &snapshot);
    pools::check(findings.about("pools"), &snapshot, &report);
    for group in &snapshot.groups {
        findings.about(group.name());
        findings.pool = group.pool_host().and(group.living_pool()).map(String::from);
        groups::check(findings, &snapshot, &report, group);
    }
    Ok(())
}
