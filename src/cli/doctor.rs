//! The `doctor` command: read-only checks, each with its fix.

mod balancing;
mod groups;
mod hosts;
mod kubernetes;
mod memory;
mod node_template;
mod pools;
mod proxmox;

use std::process::ExitCode;

use jiff::Timestamp;
use serde::Serialize;

use super::{
    args::Output,
    output::{self, Style, Tone, plain},
};
use crate::{
    app::{Session, Settings},
    capi,
    model::views::report::Report,
};

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Level {
    Ok,
    Warning,
    Error,
}

#[derive(Serialize)]
struct Finding {
    /// `pve`, `kubernetes`, or a group's name.
    subject: String,
    check: &'static str,
    level: Level,
    message: String,
    fix: String,
}

#[derive(Default, Serialize)]
struct Findings {
    findings: Vec<Finding>,
    #[serde(skip)]
    subject: String,
}

impl Findings {
    fn about(&mut self, subject: &str) -> &mut Self {
        subject.clone_into(&mut self.subject);
        self
    }

    fn add(&mut self, level: Level, check: &'static str, message: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(Finding {
            subject: self.subject.clone(),
            check,
            level,
            message: message.into(),
            fix: fix.into(),
        });
    }

    fn ok(&mut self, check: &'static str, message: impl Into<String>) {
        self.add(Level::Ok, check, message, "");
    }

    fn count(&self, level: Level) -> usize {
        self.findings.iter().filter(|finding| finding.level == level).count()
    }

    fn lines(&self, style: Style) -> Vec<String> {
        let mut lines = Vec::new();
        for section in self.findings.chunk_by(|a, b| a.subject == b.subject) {
            lines.push(style.paint(Tone::Bold, &section[0].subject));
            for Finding {
                check,
                level,
                message,
                fix,
                ..
            } in section
            {
                let tone = match level {
                    Level::Ok => Tone::Good,
                    Level::Warning => Tone::Warn,
                    Level::Error => Tone::Bad,
                };
                lines.push(format!(
                    "  {} {check}: {}",
                    style.paint(tone, &format!("{level:7}")),
                    plain(message)
                ));
                lines.extend(fix.lines().map(|line| format!("{:12}{}", "", plain(line))));
            }
            lines.push(String::new());
        }
        lines.push(format!(
            "errors: {}, warnings: {}",
            self.count(Level::Error),
            self.count(Level::Warning)
        ));
        lines
    }
}

pub async fn run(settings: Settings, format: Output) -> anyhow::Result<ExitCode> {
    let mut findings = Findings::default();
    if let Err(error) = examine(settings, &mut findings).await {
        findings
            .about("setup")
            .add(Level::Error, "access", format!("{error:#}"), "");
    }
    output::emit(&findings, format, |style| findings.lines(style))?;
    Ok(output::exit_code(findings.count(Level::Error) == 0))
}

async fn examine(settings: Settings, findings: &mut Findings) -> anyhow::Result<()> {
    let insecure = settings.pve.insecure;
    let mut session = Session::start(settings).await?;
    let snapshot = session.synced().await?;
    let policy = &session.cache.policy;
    let report = Report::new(&snapshot, Vec::new(), Timestamp::now());

    proxmox::check(findings.about("pve"), &snapshot, insecure);
    let missing = session.missing_rights(capi::needs()).await?;
    kubernetes::check(
        findings.about("kubernetes"),
        &snapshot,
        &session.api.versions(),
        &missing,
        policy,
    );
    balancing::check(findings, &snapshot.groups);
    kubernetes::check_pod_events(findings, &session.missing_rights(capi::pod_event_needs()).await?);
    hosts::check_sharing(findings, &session, &snapshot).await?;
    hosts::check(findings, &report);
    pools::check(findings, &snapshot, &report);
    for group in &snapshot.groups {
        groups::check(findings.about(group.name()), &snapshot, &report, group);
    }
    Ok(())
}
