//! Takes one step of a replacement: read all that it rests on, plan it again, and write.

use futures::future::{join4, try_join, try_join_all};

use super::is_overtaken;
use crate::{
    capi::Scaling,
    model::{
        base::ids::ObjectKey,
        groups::group::NodeGroup,
        observed::inventory::{Kind, Object},
        plan::{
            chores::DueStep,
            moves,
            pool::next_in,
            replacement::{Effect, Next, Step},
        },
        snapshot::Snapshot,
    },
    ports::ApiError,
    scaler::{
        Deadline, WriteError, Writer,
        cache::run_blocking,
        commit::commit,
        live::{self, Reads},
        raise::Increase,
        read_control_plane, survey,
        writer::{Done, find, vms_of},
    },
};

impl Writer {
    pub(super) async fn take_step(&self, due: &DueStep, deadline: Deadline) -> Result<(), WriteError> {
        let result = self.read_and_write(due, deadline).await;
        let done = match &result {
            Ok(summary) => Done::applied(summary),
            Err(error) if is_overtaken(error) => return result.map(drop),
            Err(error) => Done::failed(error.clone()),
        };
        self.record(due.told_of.clone(), due.action, &done);
        result.map(drop)
    }

    /// Returns what was done, in words.
    async fn read_and_write(&self, due: &DueStep, deadline: Deadline) -> Result<String, WriteError> {
        let planned = &due.step;
        let cached = self.cache.snapshot();
        let group = find(&cached, &planned.group)?.clone();
        let mut groups = vec![group.clone()];
        if let Some(other) = planned.relies_on.as_ref().filter(|other| **other != planned.group) {
            groups.push(find(&cached, other)?.clone());
        }
        drop(cached);
        let caveat = self.reread_for_step(planned, &group, deadline).await;

        // With both locks, cluster-autoscaler cannot remove the new Node between our look at it and our write. They
        // are always taken in the same order.
        groups.sort_by(|one, other| one.id.cmp(&other.id));
        let queues = Vec::from_iter(groups.iter().map(|group| self.queues.of(&group.id)));
        let mut locks = Vec::new();
        for queue in &queues {
            locks.push(queue.write_lock.lock().await);
        }
        let reads = self.read_for_step(due, &groups).await?;

        let summary = if matches!(planned.effect, Effect::AddOne) {
            let plan = |snapshot: &Snapshot| {
                let step = confirmed(due, snapshot)?;
                Ok(Increase {
                    count: 1,
                    record: Some(step.record),
                    summary: step.summary,
                })
            };
            self.raise(&group, reads, deadline, plan).await?
        } else {
            self.remove_or_record(due, reads, deadline).await?
        };
        Ok(format!("{}: {summary}{caveat}", group.name()))
    }

    async fn remove_or_record(&self, due: &DueStep, reads: Reads, deadline: Deadline) -> Result<String, WriteError> {
        let snapshot = reads.snapshot(&self.cache);
        let step = run_blocking(|| confirmed(due, &snapshot))?;
        let group = find(&snapshot, &step.group)?.clone();
        drop(snapshot);
        if let Effect::Remove(removal) = &step.effect {
            self.remove(&group, removal, Some(&step.record), deadline).await?;
        } else {
            let scaling = Scaling {
                replacements: Some(&step.record),
                ..Scaling::default()
            };
            self.cache
                .show(commit(&self.api, &group.deployment, scaling, deadline).await?);
        }
        Ok(step.summary)
    }

    /// What no watch shows. A pod with a volume can have come to the old Machine while the new Node was starting.
    /// Returns what to add to the summary.
    async fn reread_for_step(&self, step: &Step, group: &NodeGroup, deadline: Deadline) -> &'static str {
        let (vms, nodes) = {
            let snapshot = self.cache.snapshot();
            let machines = Vec::from_iter(step.subject.iter().flat_map(|subject| subject.machines(&snapshot)));
            let nodes = Vec::from_iter(machines.iter().filter_map(|member| moves::survey_target(member)));
            (vms_of(machines, &snapshot), nodes)
        };
        let room = async {
            match step.effect {
                Effect::AddOne => self.reread_hosts(group, deadline).await,
                Effect::RecordOnly | Effect::Remove(_) => "",
            }
        };
        let control_plane = async {
            if step.subject.is_some() {
                read_control_plane(&self.api, &self.cache).await;
            }
        };
        let pods = survey(&self.api, &self.cache, nodes);
        let (caveat, ..) = join4(room, self.reread_vms(&vms, deadline), pods, control_plane).await;
        caveat
    }

    async fn read_for_step(&self, due: &DueStep, groups: &[NodeGroup]) -> Result<Reads, ApiError> {
        let deployments = self.deployments(due.pool.as_deref()).await?;
        let of_groups = live::groups(&self.api, &self.cache, groups).await?;
        let for_the_verdict = async {
            if due.step.subject.is_none() {
                return Ok((None, None));
            }
            let both = try_join(live::volumes(&self.api, &self.cache), self.api.control_plane_machines());
            both.await.map(|(volumes, machines)| (volumes, Some(machines)))
        };
        let (nodes, (volumes, control_plane_machines)) = try_join(self.new_nodes(groups), for_the_verdict).await?;
        Ok(Reads {
            deployments,
            nodes,
            volumes,
            control_plane_machines,
            ..of_groups
        })
    }

    /// Every MachineDeployment whose record or settings count for the next step.
    async fn deployments(&self, pool: Option<&str>) -> Result<Vec<Object>, ApiError> {
        let Some(name) = pool else {
            return self.api.list(Kind::MachineDeployment, None).await;
        };
        let source = live::look_up(
            &self.api,
            Kind::MachineDeployment,
            self.cache.policy.cluster.sibling(name),
        );
        let (mut groups, source) = try_join(self.api.list_groups(name), source).await?;
        groups.extend(source);
        Ok(groups)
    }

    /// No Machine goes on a cache's word that its replacement is ready.
    async fn new_nodes(&self, groups: &[NodeGroup]) -> Result<Vec<(ObjectKey, Option<Object>)>, ApiError> {
        let newcomers = groups.iter().flat_map(|group| group.newcomers.members());
        let keys = Vec::from_iter(newcomers.filter_map(|member| Some(member.node.as_ref()?.meta.key.clone())));
        let found = try_join_all(keys.iter().map(|key| live::look_up(&self.api, Kind::Node, key.clone()))).await?;
        Ok(keys.into_iter().zip(found).collect())
    }
}

/// The step as it is planned on what was just read. `Conflict` means that it is no longer the one to take.
fn confirmed(due: &DueStep, snapshot: &Snapshot) -> Result<Box<Step>, WriteError> {
    let step = match next_in(snapshot, due.pool.as_deref()) {
        Next::Step(step) if step.rests_on_the_same_as(&due.step) => step,
        _ => return Err(ApiError::Conflict("the next step has changed".to_owned()).into()),
    };
    if let Some(subject) = &step.subject {
        subject.confirm(snapshot).map_err(WriteError::Refused)?;
    }
    Ok(step)
}
