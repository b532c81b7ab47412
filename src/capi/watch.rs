//! Keeps the cache of one kind current, and says so when it cannot.
//!
//! kube's own watcher reconnects silently, which would hide a cache that has gone stale.

use std::{pin::pin, time::Duration};

use futures::{AsyncBufRead, AsyncBufReadExt};
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::{self, Instant};

use super::{Api, Connection, Need, Scope, api::List, resources::needs_of, retry, trouble::Trouble};
use crate::{
    model::observed::inventory::{Change, Kind},
    ports::{ApiError, Observer},
};

/// How long past its own timeout a watch may stay open before it counts as dead.
pub(super) const GRACE: Duration = Duration::from_secs(3);
/// A server that ends every watch at once must not make us spin.
pub(super) const SHORTEST_WATCH: Duration = Duration::from_millis(250);

/// For a kind whose newest version the server does not have.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(300);

/// Runs for ever. The server is asked to end each watch after `timeout`, so silence beyond that is a fault.
pub async fn watch(
    api: &Api,
    connection: &Connection,
    kind: Kind,
    scope: Scope,
    timeout: Duration,
    observer: &dyn Observer,
) {
    let mut watch = Watch {
        api,
        connection,
        kind,
        scope,
        timeout,
        observer,
        discovered: false,
        trouble: Trouble::default(),
    };
    let mut replaced = connection.replaced();
    loop {
        // New credentials may be for another cluster, so everything is listed again.
        tokio::select! {
            () = watch.run_until_fault() => {}
            _ = replaced.changed() => {}
        }
    }
}

struct Watch<'a> {
    api: &'a Api,
    connection: &'a Connection,
    kind: Kind,
    scope: Scope,
    timeout: Duration,
    observer: &'a dyn Observer,
    discovered: bool,
    trouble: Trouble,
}

impl Watch<'_> {
    async fn run_until_fault(&mut self) {
        let Err(error) = self.list_and_watch().await;
        if matches!(error, ApiError::NotFound(_)) {
            self.discovered = false;
        }
        // A version that is too old to watch from is routine, and only calls for a new list.
        if matches!(error, ApiError::Conflict(_)) {
            return time::sleep(SHORTEST_WATCH).await;
        }
        tracing::debug!(kind = ?self.kind, "watch failed: {error}");
        let is_denied = self.trouble.wants_review(&error) && self.is_denied_by_review().await;
        let outage = self.trouble.failed(&error, is_denied);
        self.observer.observe(Change::Unavailable(self.kind, outage));

        let mut pause = self
            .trouble
            .pause(self.kind.is_optional() || self.scope == Scope::OtherNamespaces);
        pause = pause.mul_f64(0.75 + fastrand::f64() / 2.0);
        if let ApiError::Busy {
            retry_after: Some(asked),
            ..
        } = error
        {
            pause = pause.max(asked.min(retry::LONGEST_PAUSE));
        }
        time::sleep(pause).await;
    }

    async fn is_denied_by_review(&self) -> bool {
        for need in needs_of(self.kind).filter(|need| matches!(need.verb, "list" | "watch")) {
            let namespaced = need.namespaced && self.scope == Scope::Own;
            if self.api.is_allowed(&Need { namespaced, ..need }).await == Ok(false) {
                return true;
            }
        }
        false
    }

    async fn list_and_watch(&mut self) -> Result<std::convert::Infallible, ApiError> {
        let Self { api, kind, .. } = *self;
        if !self.discovered {
            api.discover(kind).await?;
            // A kind keeps its version through an outage. Only a 404 says that the version is gone.
            self.discovered = true;
        } else {
            // Its provider may have been upgraded during that outage.
            let _ = api.follow_upgrade(kind).await;
        }
        let requested = Timestamp::now();
        let api_version = api.version(kind);
        let mut last_discovery = Instant::now();

        let List {
            objects,
            resource_version: mut version,
        } = api.list_all(kind, self.scope, None).await?;
        let mut listed = Some(Change::Listed {
            kind,
            objects,
            requested,
        });
        loop {
            let opened = Instant::now();
            self.follow(&mut version, &mut listed).await?;
            // The server ends a kind's watches when its CRD changes.
            let has_ended_early = opened.elapsed() < self.timeout;
            time::sleep_until(opened + SHORTEST_WATCH).await;
            if has_ended_early || last_discovery.elapsed() >= DISCOVERY_INTERVAL {
                last_discovery = Instant::now();
                // If that fails, the version that we have still works.
                let _ = api.follow_upgrade(kind).await;
            }
            if api.version(kind) != api_version {
                return Err(ApiError::Conflict("a newer API version is served".to_owned()));
            }
        }
    }

    /// Follows one watch request to its end. The list counts only once its watch is open.
    async fn follow(&mut self, version: &mut String, listed: &mut Option<Change>) -> Result<(), ApiError> {
        let Self { api, kind, .. } = *self;
        let seconds = u32::try_from(self.timeout.as_secs().max(1)).unwrap_or(u32::MAX);
        let request = api.watch_request(kind, self.scope, version, seconds)?;
        let connection = self.connection;
        let mut stream = pin!(retry::while_busy(request, |request| connection.stream(request)).await?);
        let deadline = Instant::now() + Duration::from_secs(seconds.into()) + GRACE;
        if let Some(listed) = listed.take() {
            self.trouble.listed();
            self.observer.observe(listed);
        }
        while let Some(event) = next_event(&mut stream, deadline).await? {
            let object = &event["object"];
            match event["type"].as_str() {
                Some("ADDED" | "MODIFIED") => self.observer.observe(Change::Put(api.parser.parse(kind, object))),
                Some("DELETED") => {
                    self.observer
                        .observe(Change::Deleted(kind, api.parser.parse(kind, object).meta().clone()));
                }
                _ => {}
            }
            if let Some(seen) = object["metadata"]["resourceVersion"].as_str() {
                seen.clone_into(version);
            }
        }
        Ok(())
    }
}

/// `None` once the watch has ended, and can be resumed.
pub(super) async fn next_event(
    stream: &mut (impl AsyncBufRead + Unpin),
    deadline: Instant,
) -> Result<Option<Value>, ApiError> {
    // A backlog of events must not starve the tasks that share this thread.
    tokio::task::consume_budget().await;
    let mut line = Vec::new();
    let read = time::timeout_at(deadline, stream.read_until(b'\n', &mut line)).await;
    let read = read.map_err(|_| ApiError::Unknown("the watch has gone silent".to_owned()))?;
    // A broken connection is resumed from the last version. If the server is gone, that fails.
    if read.is_err() || line.last() != Some(&b'\n') {
        return Ok(None);
    }
    let event: Value = serde_json::from_slice(&line)
        .map_err(|error| ApiError::Unknown(format!("a watch event cannot be read: {error}")))?;
    if event["type"] != "ERROR" {
        return Ok(Some(event));
    }
    let status = &event["object"];
    let code = status["code"]
        .as_u64()
        .and_then(|code| code.try_into().ok())
        .unwrap_or(500);
    if let Some(seconds) = status["details"]["retryAfterSeconds"].as_u64() {
        let retry_after = Some(Duration::from_secs(seconds));
        return Err(ApiError::Busy { code, retry_after });
    }
    Err(ApiError::from_status(
        code,
        status["message"].as_str().unwrap_or("the watch failed"),
    ))
}
