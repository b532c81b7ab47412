//! A snapshot as people see it. This is the format of `/status.json` and `status -o json`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    host::{self, HostReport},
    pending::Pending,
    pool::{self, PoolReport},
};
use crate::model::{
    base::{
        ids::{GroupId, HostName},
        limit_name::LimitName,
        units::{Bytes, age, count},
    },
    capacity::{budget::MAX_STEPS, evaluation::Limit},
    groups::{
        group::NodeGroup,
        holds::Hold,
        member::Member,
        problems::{Problem, ProblemCode},
        selection::SkippedDeployment,
        verdict::KeepReason,
    },
    plan::{
        decision::Decision,
        keeping::{self, Kept},
        what_if,
    },
    resolve::residents::clusters_answered_for,
    snapshot::Snapshot,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub at: Timestamp,
    pub cluster: String,
    pub namespace: String,
    pub dry_run: bool,
    /// Only a running provider knows this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub autoscaler: Option<AutoscalerReport>,
    /// They are listed only for `status` and the page.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending: Option<Pending>,
    pub pools: Vec<PoolReport>,
    pub groups: Vec<GroupReport>,
    pub hosts: Vec<HostReport>,
    pub skipped: Vec<Skipped>,
    pub problems: Vec<ProblemReport>,
    pub kept: Vec<KeptReport>,
    /// The newest first.
    pub decisions: Vec<Decision>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AutoscalerReport {
    pub last_scan: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skipped {
    pub name: String,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProblemReport {
    #[serde(with = "none_as_empty")]
    pub group: Option<String>,
    pub code: ProblemCode,
    pub message: String,
    pub fix: String,
}

/// A worker that may not go.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeptReport {
    pub group: String,
    pub machine: String,
    pub reason: KeepReason,
    pub message: String,
    /// What would free it.
    pub fix: String,
}

impl KeptReport {
    pub fn of_all(snapshot: &Snapshot) -> Vec<Self> {
        let report = |Kept {
                          group,
                          member,
                          objection,
                      }| Self {
            group: group.name().to_owned(),
            machine: member.name().to_owned(),
            reason: objection.reason,
            message: objection.message,
            fix: objection.fix,
        };
        keeping::kept(snapshot).into_iter().map(report).collect()
    }

    pub fn summary(&self) -> String {
        format!("Machine {} is kept, as {}", self.machine, self.message)
    }
}

/// The JSON says `""` for a problem that concerns no group.
mod none_as_empty {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(text: &Option<String>, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(text.as_deref().unwrap_or_default())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
        Ok(Some(String::deserialize(deserializer)?).filter(|text| !text.is_empty()))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupReport {
    pub id: GroupId,
    pub name: String,
    /// The pool that sets its sizes, and its role there.
    pub pool: Option<String>,
    pub role: Option<String>,
    pub hosts: Vec<HostName>,
    pub vcpus: Option<u32>,
    pub memory_bytes: Option<Bytes>,
    pub min: u32,
    pub target: u32,
    pub max: u32,
    pub configured_min: u32,
    pub configured_max: u32,
    pub headroom: u32,
    pub binding_limit: Option<LimitName>,
    pub machines: MachineCounts,
    pub limits: Vec<Limit>,
    pub holds: Vec<Hold>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MachineCounts {
    pub running: u32,
    pub creating: u32,
    pub failed: u32,
    pub deleting: u32,
}

/// Every cluster on the hosts. This is the format of `status -A -o json`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Overview {
    /// Their `hosts` are empty.
    pub clusters: Vec<Report>,
    /// Their `workers` are those of all clusters.
    pub hosts: Vec<HostReport>,
}

impl Overview {
    /// `snapshot` has read every cluster's hosts.
    pub fn new(snapshot: &Snapshot, now: Timestamp) -> Self {
        let world = &snapshot.world;
        let mut overview = Self {
            clusters: Vec::new(),
            hosts: host::of_all(snapshot, now),
        };
        for cluster in clusters_answered_for(world) {
            let mut report = Report::new(&Snapshot::build(what_if::as_cluster(world, cluster)), Vec::new(), now);
            for seen in std::mem::take(&mut report.hosts) {
                if let Some(host) = overview.hosts.iter_mut().find(|host| host.name == seen.name) {
                    host.has_group |= seen.has_group;
                }
            }
            overview.clusters.push(report);
        }
        overview.count_workers();
        overview
    }

    /// With that of a further cluster.
    pub fn add(&mut self, other: Self) {
        self.clusters.extend(other.clusters);
        for seen in other.hosts {
            let Some(host) = self.hosts.iter_mut().find(|host| host.name == seen.name) else {
                self.hosts.push(seen);
                continue;
            };
            host.has_group |= seen.has_group;
            host.clusters.extend(seen.clusters);
            host.clusters.sort_by(|a, b| a.cluster.cmp(&b.cluster));
            host.clusters.dedup_by(|a, b| a.cluster == b.cluster);
            // Each provider counts the other clusters' workers among the other guests.
            if let Some((memory, theirs)) = host.memory.as_mut().zip(seen.memory) {
                memory.workers += theirs.workers;
                memory.other_guests = memory.other_guests - theirs.workers;
            }
        }
        self.count_workers();
    }

    fn count_workers(&mut self) {
        for host in &mut self.hosts {
            host.workers = host
                .clusters
                .iter()
                .map(|share| share.workers)
                .fold(0, u32::saturating_add);
        }
    }
}

impl Report {
    /// For a running provider.
    pub fn of_provider(snapshot: &Snapshot, decisions: Vec<Decision>, now: Timestamp) -> Self {
        let last_scan = snapshot.world.autoscaler.last_scan;
        Self {
            autoscaler: Some(AutoscalerReport { last_scan }),
            ..Self::new(snapshot, decisions, now)
        }
    }

    /// When cluster-autoscaler last called, as a sentence.
    pub fn last_call(&self) -> Option<String> {
        Some(match self.autoscaler?.last_scan {
            Some(at) => format!("cluster-autoscaler last called {} s ago.", age(self.at, at).as_secs()),
            None => {
                "cluster-autoscaler has never called this replica. It is a standby, or nothing is scaled.".to_owned()
            }
        })
    }

    pub fn new(snapshot: &Snapshot, decisions: Vec<Decision>, now: Timestamp) -> Self {
        let policy = &snapshot.world.policy;
        let skipped = |skipped: &SkippedDeployment| Skipped {
            name: skipped.name.clone(),
            reason: skipped.reason.to_string(),
        };
        let problem = |(group, problem): (Option<&NodeGroup>, &Problem)| ProblemReport {
            group: group.map(|group| group.name().to_owned()),
            code: problem.code,
            message: problem.message.clone(),
            fix: problem.fix.clone(),
        };
        Self {
            at: now,
            cluster: policy.cluster.name.to_string(),
            namespace: policy.namespace.clone(),
            dry_run: policy.dry_run,
            autoscaler: None,
            pending: None,
            pools: pool::of_all(snapshot),
            groups: snapshot.groups.iter().map(GroupReport::new).collect(),
            hosts: host::of_all(snapshot, now),
            skipped: snapshot.skipped.iter().map(skipped).collect(),
            problems: snapshot.problems().map(problem).collect(),
            kept: KeptReport::of_all(snapshot),
            decisions,
        }
    }
}

/// Over several hosts, a limit that one of them has no figure for is never met, and counting merely stops.
fn shown(limit: &Limit, group: &NodeGroup) -> Limit {
    let is_a_count = |nodes: &u32| group.hosts.len() == 1 || *nodes != MAX_STEPS || limit.name.is_a_set_size();
    Limit {
        nodes: limit.nodes.filter(is_a_count),
        ..limit.clone()
    }
}

impl GroupReport {
    fn new(group: &NodeGroup) -> Self {
        let staying = |test: fn(&Member) -> bool| count(group.staying().filter(|member| test(member)));
        Self {
            id: group.id.clone(),
            name: group.name().to_owned(),
            pool: group.pool.as_ref().map(|membership| membership.pool.clone()),
            role: group
                .pool
                .as_ref()
                .map(|membership| membership.role.into_str().to_owned()),
            hosts: group.hosts.clone(),
            vcpus: group.vcpus,
            memory_bytes: group.memory,
            min: group.min_size(),
            target: group.target(),
            max: group.max_size(),
            configured_min: group.settings.min,
            configured_max: group.settings.max,
            headroom: group.headroom,
            binding_limit: group.binding().map(|limit| limit.name),
            machines: MachineCounts {
                running: staying(|member| member.node.is_some()),
                creating: staying(|m| m.node.is_none() && m.failure.is_none())
                    + count(group.instance_list.empty_replicas.iter()),
                failed: staying(|member| member.failure.is_some()),
                deleting: count(group.members.iter().filter(|member| member.is_being_removed())),
            },
            limits: group.limits.iter().map(|limit| shown(limit, group)).collect(),
            holds: group.holds.clone(),
        }
    }

    /// Whether something other than a size that the operator has set leaves it no room.
    pub fn is_blocked(&self) -> bool {
        self.headroom == 0 && !self.binding_limit.is_some_and(LimitName::is_a_set_size)
    }

    pub fn binding(&self) -> Option<&Limit> {
        self.limits.iter().find(|limit| Some(limit.name) == self.binding_limit)
    }
}
