//! What is new from one snapshot to the next. A full host causes no call, so this is how anybody hears of it.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use jiff::Timestamp;

use crate::model::{
    base::{
        ids::{GroupId, Uid},
        limit_name::LimitName,
    },
    groups::{group::NodeGroup, problems::ProblemCode, verdict::KeepReason},
    observed::objects::ObjectMeta,
    plan::{
        keeping::{self, Kept},
        pool,
    },
    snapshot::Snapshot,
};

/// Something to log, and to record as an Event if it concerns a MachineDeployment.
#[derive(Clone, Debug)]
pub struct Notice {
    pub at: Timestamp,
    pub about: Option<ObjectMeta>,
    pub warning: bool,
    pub reason: &'static str,
    pub note: String,
    /// Notices with equal keys are repeats. With none, it never is one.
    pub key: Option<String>,
}

#[derive(Default)]
pub struct News {
    pub notices: Vec<Notice>,
    pub new_groups: Vec<String>,
    /// Each newly joined Machine's group, and how long it took.
    pub joined: Vec<(String, Duration)>,
}

pub struct Changes {
    started: Timestamp,
    /// Each group's binding limit, and whether it leaves no room.
    bindings: HashMap<String, Option<(LimitName, bool)>>,
    problems: HashSet<(Option<GroupId>, ProblemCode)>,
    timed_machines: HashSet<Uid>,
    upgrading: HashSet<String>,
    kept: HashSet<(Uid, KeepReason)>,
}

impl Changes {
    pub fn new(started: Timestamp) -> Self {
        Self {
            started,
            bindings: HashMap::new(),
            problems: HashSet::new(),
            timed_machines: HashSet::new(),
            upgrading: HashSet::new(),
            kept: HashSet::new(),
        }
    }

    pub fn since_last(&mut self, snapshot: &Snapshot) -> News {
        let mut news = News::default();
        let bindings = std::mem::take(&mut self.bindings);
        let timed = std::mem::take(&mut self.timed_machines);
        let clocks = snapshot.world.api_clocks;
        let started = clocks.management.earliest(self.started);
        for group in &snapshot.groups {
            let binding = group.binding().map(|limit| (limit.name, group.headroom == 0));
            let before = bindings.get(group.name());
            if before != Some(&binding) {
                news.notices.extend(binding_notice(group, snapshot.world.now));
            }
            news.new_groups
                .extend(before.is_none().then(|| group.name().to_owned()));
            self.bindings.insert(group.name().to_owned(), binding);

            for member in group
                .members
                .iter()
                .filter(|member| member.machine.meta.created.as_second() >= started.as_second())
            {
                let Some(node) = &member.node else { continue };
                if !timed.contains(&member.machine.meta.uid) {
                    // The two can be dated by different API servers.
                    let between_clocks = clocks.workload.ahead - clocks.management.ahead;
                    let took = node.meta.created.duration_since(member.machine.meta.created) - between_clocks;
                    news.joined
                        .push((group.name().to_owned(), took.try_into().unwrap_or_default()));
                }
                self.timed_machines.insert(member.machine.meta.uid.clone());
            }
        }

        news.notices.extend(self.upgrades(snapshot));
        news.notices.extend(self.newly_kept(snapshot));

        let known = std::mem::take(&mut self.problems);
        for (group, problem) in snapshot.problems() {
            let key = (group.map(|group| group.id.clone()), problem.code);
            if !known.contains(&key) {
                news.notices.push(Notice {
                    at: snapshot.world.now,
                    about: group.map(|group| group.deployment.meta.clone()),
                    warning: true,
                    reason: "Problem",
                    note: format!("{}: {}. {}", problem.code, problem.message, problem.fix),
                    key: Some(problem.code.to_string()),
                });
            }
            self.problems.insert(key);
        }
        news
    }

    fn newly_kept(&mut self, snapshot: &Snapshot) -> Vec<Notice> {
        let before = std::mem::take(&mut self.kept);
        let mut notices = Vec::new();
        for Kept {
            group,
            member,
            objection,
        } in keeping::kept(snapshot)
        {
            let key = (member.uid().clone(), objection.reason);
            if !before.contains(&key) {
                let name = member.name();
                notices.push(Notice {
                    at: snapshot.world.now,
                    about: Some(group.deployment.meta.clone()),
                    warning: false,
                    reason: "WorkerKept",
                    note: format!("Machine {name} is kept, as {}. {}", objection.message, objection.fix),
                    key: Some(format!("{name} {}", objection.reason)),
                });
            }
            self.kept.insert(key);
        }
        notices
    }

    fn upgrades(&mut self, snapshot: &Snapshot) -> Vec<Notice> {
        let before = std::mem::take(&mut self.upgrading);
        let mut notices = Vec::new();
        for pool in &snapshot.pools {
            let Some(active) = pool.active() else { continue };
            let is_upgrading = pool::is_upgrading(snapshot, pool);
            self.upgrading.extend(is_upgrading.then(|| pool.name.clone()));
            let (reason, note) = match (before.contains(&pool.name), is_upgrading) {
                (false, true) => (
                    "UpgradeStarted",
                    format!("{} Machines are to be replaced", pool::outdated(snapshot, pool).count()),
                ),
                (true, false) => ("UpgradeFinished", "no Machine is left to replace".to_owned()),
                _ => continue,
            };
            notices.push(Notice {
                at: snapshot.world.now,
                about: Some(active.source.meta.clone()),
                warning: false,
                reason,
                note,
                key: None,
            });
        }
        notices
    }
}

fn binding_notice(group: &NodeGroup, at: Timestamp) -> Option<Notice> {
    let limit = group.binding()?;
    let blocked = group.headroom == 0;
    // `pool-size` can mean a maximum, or that another group of the pool grows instead. Only its detail says which.
    let note = if blocked && limit.name == LimitName::PoolSize {
        format!("it does not grow, as {}. {}", limit.detail, limit.fix)
            .trim_end()
            .to_owned()
    } else if blocked {
        format!("no room, by {}", limit.explain())
    } else {
        format!("room for {} more, by {}: {}", group.headroom, limit.name, limit.detail)
    };
    Some(Notice {
        at,
        about: Some(group.deployment.meta.clone()),
        warning: blocked && !limit.name.is_a_set_size(),
        reason: if blocked { "GroupBlocked" } else { "LimitChanged" },
        note,
        key: Some(limit.name.to_string()),
    })
}
