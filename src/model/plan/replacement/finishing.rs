//! The next step of each replacement that a group has recorded.

use super::{Attempt, Campaign, Candidate, Effect, Step, WaitReason, Waiting, beginning, remove, write};
use crate::model::{
    base::limit_name::LimitName,
    groups::{
        group::NodeGroup,
        member::Member,
        newcomers::{Awaited, Newcomer},
        verdict::Occasion,
    },
    observed::{
        removals::RemovalEntry,
        replacements::{Replacement, ReplacementFailure, Replacements, Stage},
        world::World,
    },
    plan::what_if,
    snapshot::Snapshot,
};

/// An annotation is no place for a long log.
const LONGEST_CAUSE: usize = 300;

pub fn attempts(world: &World, campaign: &Campaign<'_>, group: &NodeGroup) -> Vec<Attempt> {
    let of_group = Finishing {
        world,
        campaign,
        group,
        record: &group.deployment.replacements,
    };
    let entries = of_group.record.entries.iter();
    let mut attempts = Vec::from_iter(entries.map(|entry| of_group.advance(entry)));
    attempts.extend(of_group.forget_failure());
    attempts
}

struct Finishing<'a> {
    world: &'a World,
    campaign: &'a Campaign<'a>,
    group: &'a NodeGroup,
    record: &'a Replacements,
}

impl Finishing<'_> {
    fn advance(&self, entry: &Replacement) -> Attempt {
        let awaited = self.group.newcomers.for_old(&entry.old);
        let newcomer = awaited.map_or(&Newcomer::Lost, |awaited| &awaited.newcomer);
        // A deletion on a host that has left PVE never ends by itself, and has done all that matters here.
        let has_lost_its_host = |member: &Member| member.former_host(&self.world.pve).is_some();
        let old = self.campaign.machine(&entry.old);
        let old = old.filter(|old| !(old.is_being_removed() && has_lost_its_host(old)));
        if newcomer.member().is_some_and(has_lost_its_host) {
            return self.drop_entry(entry, "the host of its new Machine has left PVE");
        }
        // A pod with a volume can have come to it since. It is then replaced anew, where that pod can run.
        let candidate = self
            .campaign
            .candidate(&entry.old)
            .filter(|candidate| !candidate.belongs_elsewhere_than(self.group));
        let is_destination = self.campaign.is_destination(self.group);

        if let Some(news) = awaited.and_then(Awaited::news) {
            return self.name_newcomer(news, newcomer);
        }
        match (entry.stage, old) {
            (Stage::Refill, _) if entry.was_ready => self.finish(entry),
            (Stage::Refill, _) => self.await_newcomer(entry, newcomer, is_destination),
            (Stage::Surge, None) => self.finish(entry),
            (Stage::Owed, None) if is_destination => self.refill(entry),
            (_, Some(old)) if old.is_being_removed() => Err(draining(old, self.world)),
            (Stage::Surge, Some(_)) if !newcomer.is_ready() => {
                self.await_newcomer(entry, newcomer, is_destination && candidate.is_some())
            }
            (Stage::Surge, Some(_)) => match candidate {
                Some(candidate) => self.retire(candidate, "its replacement is ready"),
                None => self.drop_entry(entry, "the old Machine is to stay after all"),
            },
            (Stage::Owed, _) => match candidate.filter(|_| is_destination) {
                Some(_) if self.campaign.is_stalled(entry) => self.drop_entry(entry, "the old Machine is kept"),
                Some(candidate) if !self.can_spare(candidate) => {
                    self.drop_entry(entry, "maxUnavailable no longer allows it")
                }
                Some(candidate) => self.retire(candidate, "it has to go before its replacement can come"),
                None => self.drop_entry(entry, "it is no longer wanted"),
            },
        }
    }

    /// It is written down before anything rests on it, so that every replica and every later run means the same Machine.
    fn name_newcomer(&self, entry: Replacement, newcomer: &Newcomer) -> Attempt {
        let name = newcomer.member().map_or("", Member::name);
        let state = if entry.was_ready { "is ready" } else { "is starting" };
        write(
            self.group,
            Effect::RecordOnly,
            self.record.updated(entry),
            format!("the new Machine {name} {state}"),
        )
    }

    /// A Node can have failed since the room was set aside, or another replica can have set some aside too.
    fn can_spare(&self, old: &Candidate<'_>) -> bool {
        beginning::short(self.campaign, old) <= self.campaign.max_unavailable
    }

    fn is_overdue(&self, entry: &Replacement) -> bool {
        self.world.api_clocks.management.age(self.world.now, entry.since) >= self.world.policy.replacement_timeout
    }

    fn retire(&self, old: &Candidate<'_>, why: &str) -> Attempt {
        // A hold on this group can mean that we do not see its Nodes as they are.
        if let Some(waiting) = super::held(self.group).filter(|_| !self.group.may_be_written()) {
            return Err(waiting);
        }
        if let Some(waiting) = old.obstacle().or_else(|| beginning::rolling_out(self.group)) {
            return Err(waiting);
        }
        let its_record = old.group.deployment.replacements.clone();
        let step = remove(
            self.world,
            old.group,
            RemovalEntry::Machine(old.uid().clone()),
            Occasion::Replacement(self.group.hosts.clone()),
            its_record,
            why,
        )?;
        Ok(Step {
            relies_on: Some(self.group.id.clone()),
            ..step
        })
    }

    fn finish(&self, entry: &Replacement) -> Attempt {
        let mut record = self.record.without(&entry.old);
        // If cluster-autoscaler removed the old Machine first, the new one has yet to prove anything.
        if entry.was_ready {
            record.failure = None;
        }
        write(
            self.group,
            Effect::RecordOnly,
            record,
            "a replacement is over".to_owned(),
        )
    }

    fn drop_entry(&self, entry: &Replacement, why: &str) -> Attempt {
        let record = self.record.without(&entry.old);
        let summary = format!("gave up a replacement, as {why}");
        if self.is_an_empty_shell() {
            return Ok(Step::new(self.group, Effect::RecordOnly, record, summary));
        }
        write(self.group, Effect::RecordOnly, record, summary)
    }

    /// Its one hold is that its machine template is gone, which nobody will mend in a group that is not meant to grow.
    /// It has no Machine for that hold to protect, and its record would keep it for ever.
    fn is_an_empty_shell(&self) -> bool {
        let NodeGroup {
            deployment,
            members,
            holds,
            ..
        } = self.group;
        let lacks_its_template = self.world.inventory.proxmox_machine_template(deployment).is_none();
        let is_empty = deployment.replicas == 0 && members.is_empty();
        lacks_its_template && holds.len() == 1 && is_empty && !self.campaign.is_destination(self.group)
    }

    fn refill(&self, entry: &Replacement) -> Attempt {
        // Only a pool is ever owed a Machine, and its size includes that one. So a real debt leaves it within its maximum.
        if self
            .group
            .pool
            .as_ref()
            .is_none_or(|membership| membership.is_pool_over_its_maximum)
        {
            return self.drop_entry(entry, "its Machine would be over the maximum size");
        }
        if let Some(waiting) = beginning::backing_off(self.world, self.group) {
            return Err(waiting);
        }
        // Its own entry sets aside the very room that it needs.
        let without_it = what_if::with_deployment(self.world, &self.group.deployment, |deployment| {
            deployment.replacements = self.record.without(&entry.old);
        });
        if let Some(group) = Snapshot::build(without_it)
            .group(&self.group.id)
            .filter(|group| group.room_for_surge() == 0)
        {
            // The entry counts towards the size, and so keeps cluster-autoscaler from adding that node elsewhere. After a
            // failure it stays all the same, so that no further Machine goes for a template that does not work.
            let fits_elsewhere = self
                .campaign
                .destinations
                .iter()
                .any(|other| other.room_for_surge() > 0);
            if fits_elsewhere && self.is_overdue(entry) && self.record.failure.is_none() {
                return self.drop_entry(entry, "the room that it had set aside is gone");
            }
            return Err(beginning::no_room(group));
        }
        let record = self.record.with(&entry.old, Stage::Refill, self.world.management_now());
        write(
            self.group,
            Effect::AddOne,
            record,
            "added a Machine in place of one that has gone".to_owned(),
        )
    }

    fn await_newcomer(&self, entry: &Replacement, newcomer: &Newcomer, is_wanted: bool) -> Attempt {
        const UNWANTED: &str = "it is no longer wanted";
        let take_back = |newcomer| self.remove_newcomer(newcomer, self.record.without(&entry.old), UNWANTED);
        let empty_replica = self.group.instance_list.hidden_replica.map(RemovalEntry::EmptyReplica);
        match (newcomer, empty_replica) {
            (Newcomer::Lost, _) => self.drop_entry(entry, "its new Machine was removed"),
            (Newcomer::EmptyReplica, Some(replica)) if !is_wanted => take_back(replica),
            (Newcomer::Starting(member), _) if !is_wanted && !member.has_joined() => {
                take_back(RemovalEntry::Machine(member.uid().clone()))
            }
            _ if !is_wanted => self.drop_entry(entry, UNWANTED),
            (Newcomer::EmptyReplica, replica) => self.await_machine(entry, replica),
            (Newcomer::Starting(member), _) => self.await_node(entry, member),
            // It may be rebooting. If it never comes back, cluster-autoscaler or a health check removes it.
            (Newcomer::Worker(member), _) => Err(Waiting::new(
                WaitReason::Node,
                format!("the Node of the new Machine {} is not ready just now", member.name()),
            )),
        }
    }

    fn await_node(&self, entry: &Replacement, newcomer: &Member) -> Attempt {
        let name = newcomer.name();
        let timeout = self.world.policy.replacement_timeout;
        let cause = match &newcomer.failure {
            Some(failure) => format!("Machine {name} failed: {}", failure.message),
            None if self.world.age_of(&newcomer.machine.meta) >= timeout => {
                format!("Machine {name} had no ready Node after {timeout:?}")
            }
            None => {
                return Err(Waiting::new(
                    WaitReason::Node,
                    format!("Machine {name} has no ready Node yet"),
                ));
            }
        };
        self.undo(entry, RemovalEntry::Machine(newcomer.uid().clone()), cause)
    }

    fn await_machine(&self, entry: &Replacement, empty_replica: Option<RemovalEntry>) -> Attempt {
        let group = self.group;
        let timeout = self.world.policy.replacement_timeout;
        // A preflight check, or a drain, can keep Cluster API from making the Machine for hours. That is no failure.
        let is_of_cluster_api = |name| matches!(name, LimitName::Provider | LimitName::Stalled);
        if let Some(limit) = group
            .limits
            .iter()
            .find(|limit| is_of_cluster_api(limit.name) && limit.nodes == Some(0))
        {
            return Err(Waiting::new(WaitReason::ClusterApi, &limit.detail));
        }
        match empty_replica.filter(|_| self.is_overdue(entry)) {
            Some(replica) => self.undo(entry, replica, format!("Cluster API made no Machine in {timeout:?}")),
            None => Err(Waiting::new(
                WaitReason::Node,
                format!("{} has no new, ready Node yet", group.name()),
            )),
        }
    }

    /// Where the old Machine is gone already, a new one is still owed. It goes on counting as unavailable, so that no
    /// further old one goes for a template that does not work.
    fn undo(&self, entry: &Replacement, newcomer: RemovalEntry, cause: String) -> Attempt {
        let now = self.world.management_now();
        let mut record = match entry.stage {
            Stage::Refill => self.record.with(&entry.old, Stage::Owed, entry.since),
            _ => self.record.without(&entry.old),
        };
        let earlier = record.failure.as_ref().map_or(0, |failure| failure.count);
        let cause = cause[..cause.floor_char_boundary(LONGEST_CAUSE)].to_owned();
        record.failure = Some(ReplacementFailure {
            count: earlier.saturating_add(1),
            at: now,
            cause: cause.clone(),
        });
        self.remove_newcomer(newcomer, record, &cause)
    }

    fn remove_newcomer(&self, newcomer: RemovalEntry, record: Replacements, why: &str) -> Attempt {
        remove(
            self.world,
            self.group,
            newcomer,
            Occasion::Replacement(Vec::new()),
            record,
            why,
        )
    }

    fn forget_failure(&self) -> Option<Attempt> {
        let is_still_needed = self.campaign.is_destination(self.group) && !self.campaign.candidates.is_empty();
        let is_over = self.record.failure.is_some() && self.record.entries.is_empty() && !is_still_needed;
        is_over.then(|| {
            write(
                self.group,
                Effect::RecordOnly,
                Replacements::default(),
                "nothing is left to replace".to_owned(),
            )
        })
    }
}

fn draining(old: &Member, world: &World) -> Waiting {
    let name = old.name();
    if let Some(why) = old.why_its_deletion_fails(world) {
        return Waiting::new(WaitReason::Kept, format!("Machine {name} cannot be deleted: {why}"));
    }
    match &old.machine.drain_blocked {
        Some(pods) => Waiting::new(
            WaitReason::DisruptionBudget,
            format!("Machine {name} cannot be drained: {pods}"),
        ),
        None => Waiting::new(
            WaitReason::Drain,
            format!("Machine {name} is being drained and deleted"),
        ),
    }
}
