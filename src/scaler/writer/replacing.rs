//! Takes the steps of replacements. For each: plan it on the cache, read all that it rests on, plan it again, and write.

use futures::future::{join4, try_join, try_join_all};

use super::{Done, WriteError, Writer, find, steps::is_overtaken, vms_of, wait_for_pve};
use crate::{
    model::{
        base::ids::ObjectKey,
        groups::group::NodeGroup,
        observed::{
            inventory::{self, Kind, Object},
            world::World,
        },
        plan::{
            decision::Action,
            moves,
            pool::{is_upgrading, next_in},
            replacement::{Change, Next, Step},
        },
        snapshot::Snapshot,
    },
    ports::{ApiError, Scaling},
    scaler::{Deadline, cache::run_blocking, commit::commit, live, read_control_plane, survey},
};

/// Then the host groups get their turn again.
const STEPS_IN_A_SCAN: usize = 10;

impl Writer {
    /// Takes the steps that are due in a pool, or with `None` in the groups that are in no pool.
    pub(super) async fn replace(&self, pool: Option<&str>) {
        for _ in 0..STEPS_IN_A_SCAN {
            let snapshot = self.cache.snapshot();
            let is_upgrade = pool
                .and_then(|name| snapshot.pool(name))
                .is_some_and(|pool| is_upgrading(&snapshot, pool));
            let planned = match (run_blocking(|| next_in(&snapshot, pool)), pool) {
                (Next::Step(planned), _) => planned,
                // What a drain waits for is told with its notice.
                (Next::Wait(waiting), Some(pool)) if is_upgrade => return self.tell_of_wait(pool, Some(waiting)),
                (_, Some(pool)) => return self.tell_of_wait(pool, None),
                (_, None) => return,
            };
            let group = snapshot.group(&planned.group).map(NodeGroup::name);
            let subject = pool.or(group).unwrap_or_default().to_owned();
            let action = if is_upgrade { Action::Replace } else { Action::Move };
            drop(snapshot);

            match self.step(|deadline| self.take_step(&planned, pool, deadline)).await {
                Ok(done) => self.record(subject, action, &Done::applied(done)),
                Err(error) if is_overtaken(&error) => return,
                Err(error) => return self.record(subject, action, &Done::failed(error)),
            }
        }
    }

    /// Every MachineDeployment whose record or settings count for the next step.
    async fn deployments(&self, pool: Option<&str>) -> Result<Vec<Object>, ApiError> {
        let Some(name) = pool else {
            return self.api.list(Kind::MachineDeployment, None).await;
        };
        let source = live::look_up(
            &*self.api,
            Kind::MachineDeployment,
            self.cache.policy.cluster.sibling(name),
        );
        let (mut groups, source) = try_join(self.api.list_groups(name), source).await?;
        groups.extend(source);
        Ok(groups)
    }

    /// Returns what was done, in words. `Conflict` means that `planned` is no longer the step to take.
    async fn take_step(&self, planned: &Step, pool: Option<&str>, deadline: Deadline) -> Result<String, WriteError> {
        let cached = self.cache.snapshot();
        let mut groups = vec![find(&cached, &planned.group)?.clone()];
        if let Some(other) = planned.relies_on.as_ref().filter(|other| **other != planned.group) {
            groups.push(find(&cached, other)?.clone());
        }
        drop(cached);
        self.reread_for_step(planned, &groups[0], deadline).await;

        // With both locks, cluster-autoscaler cannot remove the new Node between our look at it and our write. They
        // are always taken in the same order.
        groups.sort_by(|one, other| one.id.cmp(&other.id));
        let queues = Vec::from_iter(groups.iter().map(|group| self.queues.of(&group.id)));
        let mut locks = Vec::new();
        for queue in &queues {
            locks.push(queue.write_lock.lock().await);
        }

        let deployments = self.deployments(pool).await?;
        let fetched = try_join_all(groups.iter().map(|group| live::fetch(&*self.api, &self.cache, group))).await?;
        let volumes = async {
            match planned.subject {
                Some(_) => live::volumes(&*self.api, &self.cache).await,
                None => Ok(live::ListedVolumes::default()),
            }
        };
        let (new_nodes, volumes) = try_join(self.new_nodes(&groups), volumes).await?;

        let reserving = self.reserving.lock().await;
        let mut world = self.cache.world();
        for deployment in deployments {
            // The cache may have a later version, from an increase that landed since.
            world.inventory.apply(inventory::Change::Put(deployment), world.now);
        }
        fetched.into_iter().for_each(|group| group.put_into(&mut world));
        new_nodes.put_into(&mut world);
        volumes.put_into(&mut world);
        let (snapshot, next) = run_blocking(|| {
            let snapshot = Snapshot::build(world);
            let next = next_in(&snapshot, pool);
            (snapshot, next)
        });
        let step = match next {
            Next::Step(step) if step.rests_on_the_same_as(planned) => step,
            _ => return Err(ApiError::Conflict("the next step has changed".to_owned()).into()),
        };
        if let Some(subject) = &step.subject {
            subject.confirm(&snapshot).map_err(WriteError::Refused)?;
        }
        let group = find(&snapshot, &step.group)?.clone();
        let raised = matches!(step.change, Change::AddOne).then(|| group.deployment.replicas.saturating_add(1));
        let intent = raised.and_then(|_| self.intend(&snapshot.world, &group, 1));
        drop(snapshot);
        let reservation = raised.map(|replicas| self.cache.reserve(group.deployment.clone(), replicas));
        drop(reserving);

        if let Change::Remove(removal) = &step.change {
            self.apply(&group, removal, Some(&step.record), deadline).await?;
        } else {
            let scaling = Scaling {
                replicas: raised,
                pending: None,
                replacements: Some(&step.record),
            };
            let write = async {
                self.claim(intent.as_ref()).await?;
                commit(&*self.api, &group.deployment, scaling, deadline).await
            };
            let written = write.await;
            let wrote_nothing = written
                .as_ref()
                .is_err_and(|error| !matches!(error, ApiError::Unknown(_)));
            if let Some(reservation) = reservation.filter(|_| wrote_nothing) {
                self.cache.release(reservation);
            }
            self.cache.remember(written?);
        }
        Ok(format!("{}: {}", group.name(), step.summary))
    }

    /// What no watch shows. A pod with a volume can have come to the old Machine while the new Node was starting.
    async fn reread_for_step(&self, step: &Step, group: &NodeGroup, deadline: Deadline) {
        let (vms, nodes) = {
            let snapshot = self.cache.snapshot();
            let machines = Vec::from_iter(step.subject.iter().flat_map(|subject| subject.machines(&snapshot)));
            let nodes = Vec::from_iter(machines.iter().filter_map(|member| moves::survey_target(member)));
            (vms_of(machines, &snapshot), nodes)
        };
        let room = async {
            if matches!(step.change, Change::AddOne) {
                wait_for_pve(self.hosts.reread(&group.hosts), deadline).await;
            }
        };
        let control_plane = async {
            if step.subject.is_some() {
                read_control_plane(&*self.api, &self.cache).await;
            }
        };
        join4(
            room,
            self.reread_vms(&vms, deadline),
            survey(&*self.api, &self.cache, nodes),
            control_plane,
        )
        .await;
    }

    /// No Machine goes on a cache's word that its replacement is ready.
    async fn new_nodes(&self, groups: &[NodeGroup]) -> Result<NewNodes, ApiError> {
        let mut asked = Vec::new();
        for group in groups {
            let newcomers = group.newcomers.members();
            asked.extend(newcomers.filter_map(|member| Some(member.node.as_ref()?.meta.key.clone())));
        }
        let found = try_join_all(
            asked
                .iter()
                .map(|key| live::look_up(&*self.api, Kind::Node, key.clone())),
        )
        .await?;
        Ok(NewNodes {
            asked,
            found: found.into_iter().flatten().collect(),
        })
    }
}

struct NewNodes {
    asked: Vec<ObjectKey>,
    found: Vec<Object>,
}

impl NewNodes {
    fn put_into(self, world: &mut World) {
        let was_found = |key: &ObjectKey| self.found.iter().any(|node| node.meta().key == *key);
        world.inventory.retain(Kind::Node, |node| {
            !self.asked.contains(&node.key) || was_found(&node.key)
        });
        self.found.into_iter().for_each(|node| world.put(node));
    }
}
