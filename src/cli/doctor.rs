//! The `doctor` command.

use std::{collections::BTreeSet, process::ExitCode};

use super::{
    Usage,
    args::{AskArgs, Output},
    output::{self, Style, Tone, plain},
    sources::{self, Asking},
};
use crate::{
    app::{
        attach::audit,
        questions::doctor::{Examine, Finding, Findings, Level},
    },
    model::base::units::{count, counted},
};

pub async fn run(args: AskArgs, wide: bool, format: Output) -> anyhow::Result<ExitCode> {
    let mut asking = Asking::new(args)?;
    let findings = match examine(&mut asking).await {
        Err(error) if error.is::<Usage>() => return Err(error),
        result => result.unwrap_or_else(|error| Findings::of_setup(&error)),
    };
    output::emit(&findings, format, |style| lines(&findings, wide, style))?;
    Ok(output::exit_code(findings.count(Level::Error) == 0))
}

async fn examine(asking: &mut Asking) -> anyhow::Result<Findings> {
    let mut source = sources::of_cluster(asking).await?;
    let mut findings = source.ask(Examine {}).await?;
    // With `--server` there need be no kubeconfig.
    if asking.server.is_none() {
        audit::check(&mut findings, &asking.surroundings().await?.api, source.cluster()).await;
    }
    Ok(findings)
}

fn lines(findings: &Findings, wide: bool, style: Style) -> Vec<String> {
    let mut shown = Vec::from_iter(
        findings
            .findings
            .iter()
            .filter(|finding| wide || finding.level != Level::Ok),
    );
    let is_alike = |a: &Finding, b: &Finding| (&a.check, &a.message, &a.fix) == (&b.check, &b.message, &b.fix);
    let heading = |finding: &Finding| {
        if wide || finding.pool.is_none() {
            return finding.subject.clone();
        }
        let alike = findings.findings.iter().filter(|other| is_alike(finding, other));
        let pools = BTreeSet::from_iter(alike.filter_map(|other| other.pool.as_deref()));
        format!(
            "host groups of {} (edit the source, not them)",
            Vec::from_iter(pools).join(", ")
        )
    };
    // The pools share the hosts, so what is wrong with a host would be said once for each pool.
    let mut said: Vec<&Finding> = Vec::new();
    shown.retain(|finding| {
        let is_new = wide || finding.pool.is_none() || !said.iter().any(|earlier| is_alike(earlier, finding));
        said.extend(is_new.then_some(*finding));
        is_new
    });

    let mut lines = Vec::new();
    for section in shown.chunk_by(|a, b| heading(a) == heading(b)) {
        lines.push(style.paint(Tone::Bold, &heading(section[0])));
        lines.extend(section.iter().flat_map(|finding| describe(finding, style)));
        lines.push(String::new());
    }
    let of_level = |level| count(shown.iter().filter(|finding| finding.level == level));
    let mut total = format!(
        "errors: {}, warnings: {}",
        of_level(Level::Error),
        of_level(Level::Warning)
    );
    if !wide && let passed @ 1.. = count(findings.findings.iter().filter(|finding| finding.level == Level::Ok)) {
        total += &format!(". --wide lists the {} that passed.", counted(passed, "check"));
    }
    lines.push(total);
    lines
}

fn describe(finding: &Finding, style: Style) -> impl Iterator<Item = String> {
    let Finding {
        check,
        level,
        message,
        fix,
        ..
    } = finding;
    let tone = match level {
        Level::Ok => Tone::Good,
        Level::Warning => Tone::Warn,
        Level::Error => Tone::Bad,
    };
    let level = style.paint(tone, &format!("{level:7}"));
    let first = format!("  {level} {}", plain(&format!("{check}: {message}")));
    [first]
        .into_iter()
        .chain(fix.lines().map(|line| format!("{:12}{}", "", plain(line))))
}
