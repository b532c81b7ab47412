//! Tells a pending pod which limit keeps it waiting, since its owner cannot see the management cluster.
//!
//! It is a courtesy. Without the rights it does nothing, and says so only at debug level.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{self, Instant},
};

use super::Session;
use crate::{
    capi::{Api, Connection},
    model::{base::ids::ObjectKey, views::why::Why},
    ports::ApiError,
    scaler::Cache,
};

/// Beyond this many, a pod is passed over until cluster-autoscaler speaks of it again.
const MOST_WAITING: usize = 1000;
/// So at most five pods a second cost a read and a write each.
const PAUSE: Duration = Duration::from_millis(200);
/// A pod is not looked at more often.
const REPEAT_WINDOW: Duration = Duration::from_secs(240);
/// After a pod that could not be told. It is short, as the fault may be that pod's alone, such as a quota on Events.
const PAUSE_AFTER_A_FAULT: Duration = Duration::from_secs(2);
const MOST_TRIES: u32 = 3;
/// Before the watch is tried again. It doubles for as long as the fault lasts, as a missing right does.
const FIRST_BACK_OFF: Duration = Duration::from_secs(2);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(300);
/// A watch that has lasted this long had no lasting fault.
const RECOVERED: Duration = Duration::from_secs(60);

struct Waiting {
    pod: ObjectKey,
    tries: u32,
}

pub fn start(session: &mut Session) {
    let (sender, receiver) = mpsc::channel(MOST_WAITING);
    let Session {
        api,
        cache,
        workload,
        tasks,
        ..
    } = session;
    tasks.spawn(
        "pods' Events",
        follow(api.clone(), workload.clone(), cache.clone(), sender.clone()),
    );
    tasks.spawn("pods' Events", answer(api.clone(), cache.clone(), receiver, sender));
}

async fn until_called(cache: &Cache) {
    // The sender is the cache's own, so this cannot fail.
    let _ = cache.snapshots().wait_for(|_| cache.is_leading()).await;
}

async fn follow(api: Arc<Api>, workload: Arc<Connection>, cache: Arc<Cache>, waiting: mpsc::Sender<Waiting>) {
    let queued_at = Mutex::new(HashMap::new());
    let enqueue = |pod: ObjectKey| {
        let mut queued_at = queued_at.lock();
        queued_at.retain(|_, at: &mut Instant| at.elapsed() < REPEAT_WINDOW);
        if queued_at.contains_key(&pod) {
            return;
        }
        let first_try = Waiting {
            pod: pod.clone(),
            tries: 0,
        };
        if waiting.try_send(first_try).is_ok() {
            queued_at.insert(pod, Instant::now());
        }
    };
    let mut back_off = FIRST_BACK_OFF;
    loop {
        until_called(&cache).await;
        let began = Instant::now();
        let Err(error) = api.follow_blocked_pods(&workload, &enqueue).await;
        tracing::debug!("cannot watch for pending pods: {error}");
        let had_recovered = began.elapsed() > RECOVERED;
        if had_recovered {
            back_off = FIRST_BACK_OFF;
        }
        time::sleep(back_off).await;
        back_off = (back_off * 2).min(LONGEST_BACK_OFF);
    }
}

async fn answer(api: Arc<Api>, cache: Arc<Cache>, mut waiting: mpsc::Receiver<Waiting>, again: mpsc::Sender<Waiting>) {
    while let Some(Waiting { pod, tries }) = waiting.recv().await {
        until_called(&cache).await;
        match tell(&api, &cache, &pod).await {
            Ok(()) | Err(ApiError::NotFound(_)) => time::sleep(PAUSE).await,
            Err(error) => {
                tracing::debug!("cannot tell a pending pod of its limits: {error}");
                let tries = tries + 1;
                if tries < MOST_TRIES {
                    // If the line is full, it is passed over like any other.
                    let _ = again.try_send(Waiting { pod, tries });
                }
                time::sleep(PAUSE_AFTER_A_FAULT).await;
            }
        }
    }
}

async fn tell(api: &Api, cache: &Cache, key: &ObjectKey) -> Result<(), ApiError> {
    let pod = api.pod(key).await?;
    let snapshot = cache.snapshot();
    let why = Why::new(&snapshot, &pod);
    let at = snapshot.world.api_clocks.workload.earliest(snapshot.world.now);
    drop(snapshot);
    let Some(note) = why.note() else { return Ok(()) };
    let gist = String::from_iter(why.obstacles().iter().map(|answer| answer.label()));
    api.tell_pod(&pod, &gist, &note, at).await
}
