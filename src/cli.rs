//! Arguments, configuration and commands.

mod args;
mod attach;
mod config;
#[cfg(feature = "lab")]
mod demo;
mod doctor;
mod drain;
mod generate;
mod hosts;
mod output;
mod plan;
mod progress;
mod rebalance;
mod remote;
mod settings;
mod sources;
mod status;
mod surroundings;
mod values;
mod why;

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use clap::{FromArgMatches, error::ErrorKind};
use tracing_subscriber::EnvFilter;

use crate::{
    app::{self, Settings},
    model::{plan::fitting::VmSize, views::planning::Question},
};
use args::{Cli, Command, LogFormat};

/// The command line itself is wrong, which exits with 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

/// Runs the program with the process's arguments and environment.
pub fn run() -> ExitCode {
    execute().unwrap_or_else(|error| {
        output::note(&format!("error: {error:#}"));
        ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
    })
}

fn execute() -> anyhow::Result<ExitCode> {
    let matches = Cli::definition().try_get_matches();
    let cli = matches
        .and_then(|matches| Cli::from_arg_matches(&matches))
        .map_err(|error| {
            if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
                error.exit();
            }
            let text = error.to_string();
            let lines = text
                .lines()
                .map(str::trim)
                .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
            let cause = Vec::from_iter(lines.filter(|line| !line.is_empty())).join(" ");
            Usage(format!("{} (see --help)", cause.trim_start_matches("error: ")))
        })?;
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    // Snapshots are built on the blocking pool, and gRPC has a thread of its own. The rest is light.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()?;
    let result = runtime.block_on(dispatch(cli.command));
    runtime.shutdown_background();
    result
}

async fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    if command.is_quiet() {
        start_logging(LogFormat::Text, "error");
    }
    match command {
        Command::Serve { source, server } => {
            let (settings, server, log_format) = Settings::for_server(source, server)?;
            start_logging(log_format, "info");
            app::server::run(settings, server).await?;
        }
        Command::Status { status, ask } => status::run(ask, status).await?,
        Command::Doctor { wide, output, ask } => return doctor::run(ask, wide, output).await,
        Command::Why { pod, output, ask } => why::run(ask, pod, output).await?,
        Command::Cordon { host, ask } => hosts::cordon(ask, host.as_str().into()).await?,
        Command::Uncordon { host, ask } => hosts::uncordon(ask, host.as_str().into()).await?,
        Command::Drain { drain, ask } => return drain::run(ask, drain).await,
        Command::Rebalance {
            pool, progress, ask, ..
        } => return rebalance::run(ask, pool, progress).await,
        Command::Plan {
            cpus,
            memory,
            without_host,
            output,
            ask,
        } => {
            let question = Question {
                size: VmSize { vcpus: cpus, memory },
                without_host: without_host.as_deref().map(Into::into),
                ..Question::default()
            };
            plan::run(ask, question, output).await?;
        }
        Command::Attach { attach, source } => attach::run(attach, source).await?,
        Command::Generate {
            from,
            capacity_annotations,
            ask,
        } => generate::run(ask, from, capacity_annotations).await?,
        #[cfg(feature = "lab")]
        Command::Demo { keep } => demo::run(keep).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::definition(), env!("CARGO_PKG_NAME"), &mut script);
            output::print(&String::from_utf8_lossy(&script))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn start_logging(format: LogFormat, default_level: &str) {
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new(format!("{default_level},kube_client=off")));
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_target(false);
    match format {
        LogFormat::Json => logs.json().flatten_event(true).init(),
        LogFormat::Text => logs.with_ansi(output::wants_colour(io::stderr().is_terminal())).init(),
    }
}
