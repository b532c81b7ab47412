//! The long-running provider: gRPC for cluster-autoscaler, HTTP for everybody else.

use std::{fmt::Display, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use jiff::Timestamp;
use tokio::{
    net::TcpListener,
    runtime,
    signal::unix::{SignalKind, signal},
    task, time,
};
use tokio_util::sync::CancellationToken;

use super::{
    Reader, pod_events, questions,
    session::Session,
    settings::{ServerSettings, Settings},
    startup,
};
use crate::{
    capi::{self, Need},
    grpc::{self, Provider, Tls},
    model::{groups::selection::SkippedDeployment, observed::world::World, snapshot::Snapshot, views::report::Report},
    ports::ApiError,
    scaler::{Deadline, Writer},
    telemetry::{Journal, Notice, http},
};

const REVIEW_RETRY: Duration = Duration::from_secs(2);

/// Resolves on SIGTERM or Ctrl-C.
pub fn termination() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

pub async fn run(settings: Settings, server: ServerSettings) -> anyhow::Result<()> {
    let terminated = termination()?;
    let tls = server.tls.map(Tls::load).transpose()?;
    let insecure = settings.pve.insecure;
    let mut session = Session::start(settings).await?;
    let (grpc_listener, grpc) = server
        .grpc_listen
        .bind()
        .await
        .with_context(|| cannot_listen(&server.grpc_listen, "--grpc-listen"))?;
    let http_listener = TcpListener::bind(server.http_listen)
        .await
        .with_context(|| cannot_listen(&server.http_listen, "--http-listen"))?;
    let http = http_listener.local_addr()?;
    tracing::info!(%grpc, %http, version = env!("CARGO_PKG_VERSION"), "listening");
    if insecure {
        tracing::warn!("PVE's certificate is not verified, so the token can be intercepted");
    }

    let journal = Arc::new(Journal::new(session.metrics.clone(), session.cache.snapshots()));
    start_telemetry(&mut session, &journal, http_listener, server.public_status);
    let deciding = journal.clone();
    let writer = Writer::new(
        session.cache.clone(),
        session.api.clone(),
        session.poller.clone(),
        move |decision| deciding.decided(decision),
    );
    let writer = Arc::new(writer);
    session.tasks.spawn("chores", writer.clone().do_chores());
    let refreshing = journal.clone();
    let provider = Provider::new(session.cache.clone(), writer.clone(), move || refreshing.refreshed());
    let metrics = session.metrics.clone();
    let on_call = Arc::new(move |method, code, took| metrics.call(method, code, took));
    let shutdown = CancellationToken::new();
    // Reads have a thread to themselves, so that none waits while a reply of PVE's is parsed or a scrape is rendered.
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    session.metrics.count_tasks_of(runtime.metrics());
    let serving = grpc::serve(grpc_listener, tls, provider, on_call, shutdown.clone());
    let mut grpc = task::spawn_blocking(move || runtime.block_on(serving));

    let result = tokio::select! {
        () = terminated => Ok(()),
        result = supervise(&mut session) => result,
        ended = &mut grpc => return Err(anyhow!("the gRPC server has died: {ended:?}")),
    };
    tracing::info!("shutting down");
    shutdown.cancel();
    let _ = time::timeout(Deadline::LONGEST, grpc).await;
    writer.finish().await;
    result
}

fn cannot_listen(address: &impl Display, flag: &str) -> String {
    format!("cannot listen on {address}; choose another {flag}")
}

/// Returns only on a failure.
async fn supervise(session: &mut Session) -> anyhow::Result<()> {
    let snapshot = session.started().await?;
    let dry_run = session.cache.policy.dry_run;
    let missing = review_rights(session)
        .await?
        .into_iter()
        .filter(|need| !(dry_run && need.writes()));
    let (optional, required): (Vec<_>, Vec<_>) = missing.partition(|need| need.optional);
    let names =
        |needs: &[Need]| Vec::from_iter(needs.iter().map(|need| format!("{} {}", need.verb, need.plural))).join(", ");
    ensure!(
        required.is_empty(),
        "RBAC does not let us {}; grant the rules that the Helm chart does",
        names(&required)
    );
    if !optional.is_empty() {
        tracing::warn!(
            "RBAC does not let us {}, so what needs that is skipped",
            names(&optional)
        );
    }
    for SkippedDeployment { name, reason } in &snapshot.skipped {
        tracing::info!(name, reason = reason.to_string(), "not scaling a MachineDeployment");
    }
    tracing::info!(
        groups = snapshot.groups.len(),
        hosts = snapshot.poll_targets.hosts.len(),
        dry_run,
        "ready"
    );
    drop(snapshot);
    Err(session.tasks.failure().await)
}

/// Keeps trying for as long as the failure may pass.
async fn review_rights(session: &Session) -> anyhow::Result<Vec<Need>> {
    loop {
        match session.reader().missing_rights(capi::needs()).await {
            Err(error)
                if matches!(
                    error.downcast_ref(),
                    Some(ApiError::Unknown(_) | ApiError::Unauthorized)
                ) =>
            {
                tracing::warn!("still trying: {error:#}");
                time::sleep(REVIEW_RETRY).await;
            }
            result => return result,
        }
    }
}

fn start_telemetry(session: &mut Session, journal: &Arc<Journal>, listener: TcpListener, public_status: bool) {
    let cache = session.cache.clone();
    let probed = session.cache.clone();
    let recent = journal.clone();
    let nothing_read = Snapshot::build(World::new(cache.policy.clone(), Timestamp::now()));
    let reader = Reader {
        journal: Some(journal.clone()),
        ..session.reader()
    };
    let listing = reader.clone();
    let pages = http::Pages {
        pending: Box::new(move || {
            let reader = listing.clone();
            Box::pin(async move { questions::why::pending_in_brief(&reader).await })
        }),
        answer: questions::answering(reader),
        metrics: session.metrics.clone(),
        empty: Report::new(&nothing_read, Vec::new(), Timestamp::now()),
        report: Box::new(move || {
            cache
                .is_ready()
                .then(|| Report::of_provider(&cache.snapshot(), recent.recent(), Timestamp::now()))
        }),
        why_unready: Box::new(move || {
            (!probed.is_ready()).then(|| startup::why_unready(&probed.snapshot().world.inventory))
        }),
        public_status,
    };
    session.tasks.spawn("HTTP", http::serve(listener, pages));
    let following = journal.clone();
    session
        .tasks
        .spawn("journal", async move { following.follow_snapshots().await });
    if session.cache.policy.dry_run {
        return;
    }
    pod_events::start(session);
    let journal = journal.clone();
    let api = session.api.clone();
    let cache = session.cache.clone();
    session.tasks.spawn("Events", async move {
        loop {
            for Notice {
                at,
                about,
                warning,
                reason,
                note,
                ..
            } in journal.next_events().await
            {
                let at = cache.snapshot().world.api_clocks.management.earliest(at);
                if let Some(about) = about
                    && let Err(error) = api.event(&about, warning, reason, &note, at).await
                {
                    tracing::warn!("cannot record an Event: {error}");
                }
            }
        }
    });
}
