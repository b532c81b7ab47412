//! The only increase: read the hosts again, plan, claim the room, patch `replicas`, and release the claim if that fails.

use std::sync::Arc;

use super::{
    Deadline, WriteError, Writer,
    cache::run_blocking,
    commit::commit,
    live::{self, Reads},
    own_claims::{OwnClaim, Publication},
    queue::{Line, Standing, Ticket},
    writer::{DRY_RUN, Done, find, wait_for_pve},
};
use crate::{
    capi::Scaling,
    model::{
        base::ids::GroupId,
        groups::group::NodeGroup,
        observed::replacements::Replacements,
        plan::{claim, increase, refusal::Refusal},
        snapshot::Snapshot,
    },
    ports::ApiError,
};

/// A waiting call, with its delta, that another's patch includes.
type Passenger = Arc<Ticket<u32>>;

pub struct Increase {
    pub count: u32,
    /// To be written in the same patch.
    pub record: Option<Replacements>,
    pub summary: String,
}

impl Writer {
    /// The caller holds the group's write lock. `plan` is shown the cache with `reads` laid over it. Returns its summary.
    ///
    /// After `Unknown` the patch may have landed. After any other error nothing was written.
    pub(super) async fn raise(
        &self,
        group: &NodeGroup,
        reads: Reads,
        deadline: Deadline,
        plan: impl FnOnce(&Snapshot) -> Result<Increase, WriteError>,
    ) -> Result<String, WriteError> {
        let planning = self.planning.lock().await;
        let (increase, planned_on, replicas, claim) = run_blocking(|| {
            let mut world = reads.laid_over(self.cache.world());
            claim::take_over(&mut world, &group.deployment.meta.uid);
            let snapshot = Snapshot::build(world);
            let increase = plan(&snapshot)?;
            let claim = own_claim(&snapshot, find(&snapshot, &group.id)?, increase.count);
            Ok::<_, WriteError>((
                increase,
                claim.planned_on.clone(),
                claim.replicas,
                self.cache.claim(claim),
            ))
        })?;
        drop(planning);

        let scaling = Scaling {
            replicas: Some(replicas),
            pending: None,
            replacements: increase.record.as_ref(),
        };
        let write = async {
            self.publish_claim(&claim).await?;
            commit(&self.api, &planned_on, scaling, deadline).await
        };
        match write.await {
            Ok(written) => self.cache.show(written),
            Err(error @ ApiError::Unknown(_)) => return Err(error.into()),
            Err(nothing_written) => {
                self.release_claim(&claim).await;
                return Err(nothing_written.into());
            }
        }
        Ok(increase.summary)
    }

    /// It comes before the write lock, so that increases wait for PVE side by side. Returns what to add to the summary.
    pub(super) async fn reread_hosts(&self, group: &NodeGroup, deadline: Deadline) -> &'static str {
        let was_in_time = wait_for_pve(self.poller.reread(&group.hosts), deadline).await;
        let pve = self.cache.world().pve;
        let has_failed = group.hosts.iter().any(|host| pve.host(host).usage.error.is_some());
        if was_in_time && !has_failed && pve.resources.error.is_none() {
            return "";
        }
        tracing::warn!(
            group = group.name(),
            "cannot read PVE again in time, so an increase goes by the last readings"
        );
        "; PVE could not be read again, so that is by its last readings"
    }

    /// cluster-autoscaler's IncreaseSize.
    pub(super) async fn raise_for_call(
        &self,
        id: &GroupId,
        delta: u32,
        deadline: Deadline,
    ) -> Result<Done, WriteError> {
        let cached = find(&self.cache.snapshot(), id)?.clone();
        let caveat = self.reread_hosts(&cached, deadline).await;
        let queue = self.queues.of(id);
        let ticket = queue.increases.enter(delta);
        let _write_lock = queue.write_lock.lock().await;
        if let Some(answer) = ticket.take_turn() {
            return Ok(answer);
        }
        loop {
            self.cache
                .remember(live::deployment(&self.api, &cached.deployment.meta.key).await?);
            let mut passengers = Vec::new();
            let plan = |snapshot: &Snapshot| {
                let (increase, taken) = plan_together(snapshot, id, delta, &queue.increases)?;
                passengers = taken;
                // If we run out of time in the middle of the patch, they must not add their deltas once more.
                Ticket::set_all(&passengers, &Standing::Answered(Done::unanswered()));
                Ok(increase)
            };
            match self.raise(&cached, Reads::default(), deadline, plan).await {
                Ok(summary) => {
                    let answer = Done::applied("raised together with a parallel call");
                    Ticket::set_all(&passengers, &Standing::Answered(answer));
                    return Ok(Done::applied(summary + caveat));
                }
                Err(error @ WriteError::Api(ApiError::Unknown(_))) => return Err(error),
                Err(nothing_written) => {
                    Ticket::set_all(&passengers, &Standing::Waiting);
                    if !matches!(nothing_written, WriteError::Api(ApiError::Conflict(_))) {
                        return Err(nothing_written);
                    }
                }
            }
        }
    }
}

/// `snapshot` is the one in which the room for `count` more VMs was found.
fn own_claim(snapshot: &Snapshot, group: &NodeGroup, count: u32) -> OwnClaim {
    let world = &snapshot.world;
    let seen = world.seen_claims().map(|(id, _)| id);
    OwnClaim {
        planned_on: group.deployment.clone(),
        replicas: group.deployment.replicas.saturating_add(count),
        at: world.now,
        publication: match claim::of(world, group, count) {
            Some(claim) => Publication::Due(Box::new(claim), seen.cloned().collect()),
            None => Publication::NotNeeded,
        },
    }
}

/// With the waiting calls that it includes. A call that does not fit stays in line, and gets its own refusal.
fn plan_together(
    snapshot: &Snapshot,
    id: &GroupId,
    delta: u32,
    line: &Line<u32>,
) -> Result<(Increase, Vec<Passenger>), WriteError> {
    let group = find(snapshot, id)?;
    let from = group.deployment.replicas;
    let mut replicas = increase::plan(group, delta).map_err(WriteError::NoRoom)?;
    if snapshot.world.policy.dry_run {
        let message = format!("dry run: would have raised replicas {from} to {replicas}");
        return Err(WriteError::Refused(Refusal::new(DRY_RUN, message)));
    }
    let mut count = delta;
    let mut passengers = Vec::new();
    for other in line.waiting() {
        let together = count.saturating_add(other.request);
        if let Ok(raised) = increase::plan(group, together) {
            (count, replicas) = (together, raised);
            passengers.push(other);
        }
    }
    let room = group
        .binding()
        .map(|limit| format!("; {} allowed {} more", limit.name, group.headroom));
    let increase = Increase {
        count,
        record: None,
        summary: format!("raised replicas {from} to {replicas}{}", room.unwrap_or_default()),
    };
    Ok((increase, passengers))
}
