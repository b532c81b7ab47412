//! Fills a `World` through the real poller and parsers, from replies that a test supplies.

use std::sync::Arc;

use futures::FutureExt;
use parking_lot::Mutex;

use super::fixture::*;
use crate::pve::{Api, Poller, Reply, classify};

struct Replies<F>(Mutex<F>);

impl<F: FnMut(&[&str], &str) -> Result<String, PveError> + Send> Api for Replies<F> {
    fn get<'a>(&'a self, path: &'a [&str], query: Option<&'a str>) -> Reply<'a> {
        Box::pin(async move { (self.0.lock())(path, query.unwrap_or_default()) })
    }
}

/// What the client makes of this status line.
pub fn refusal(status: u16, reason: &str) -> PveError {
    let (kind, _) = classify(status, reason);
    PveError {
        kind,
        message: format!("{status} {reason}"),
    }
}

/// Reads all that the world's groups need, at the world's time. `get` takes a path and a query, and gives a body.
pub fn read_pve(world: &mut World, get: impl FnMut(&[&str], &str) -> Result<String, PveError> + Send) {
    let now = world.now;
    let poller = Poller::new(Replies(Mutex::new(get)), Duration::from_secs(10))
        .with_clock(Arc::new(move || now))
        .with_readings(world.pve.clone());
    // One reading can show that another is needed: a tag names a template, and the template a host.
    let mut done = None;
    loop {
        let targets = world.snapshot().poll_targets;
        if done.as_ref() == Some(&targets) {
            return;
        }
        poller.read_once(&targets).now_or_never().unwrap();
        world.pve = poller.subscribe().borrow().clone();
        done = Some(targets);
    }
}
