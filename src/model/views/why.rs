//! Why no node is added for a pod. This is the format of `why -o json`.
//!
//! Whoever can see the pod may read this, so it names no other guest or cluster. No limit's text does.

use serde::Serialize;

use crate::model::{
    base::{
        limit_name::LimitName,
        units::{Bytes, parse_milli},
    },
    groups::{group::NodeGroup, node_template::NodeTemplate},
    observed::pod::Pod,
    plan::{decision::abridged, pool::has_role},
    resolve::pools::Role,
    snapshot::Snapshot,
};

/// The API server refuses a longer message.
const LONGEST_NOTE: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Why {
    /// As `namespace/name`.
    pub pod: String,
    pub node: Option<String>,
    /// Without a pool's members that never grow.
    pub groups: Vec<Answer>,
    /// Any of these can keep the pod off a group that seems to fit.
    pub not_judged: Vec<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Answer {
    pub group: String,
    pub verdict: Verdict,
    pub limit: Option<LimitName>,
    pub detail: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Verdict {
    /// Its Node would take the pod, and it has room for one.
    CanGrow,
    /// Its Node would take the pod, as far as that is known, and a limit leaves no room for one.
    Blocked,
    TooSmall,
    Selector,
    Taint,
    /// It has room, and its Node cannot be told.
    Unknown,
}

impl Why {
    pub fn new(snapshot: &Snapshot, pod: &Pod) -> Self {
        let grows = |group: &&NodeGroup| {
            let speaks_for_its_pool = snapshot
                .pool(group.name())
                .is_some_and(|pool| !pool.has_a_current_group());
            group.pool.is_none() || has_role(group, Role::Current) || speaks_for_its_pool
        };
        Self {
            pod: pod.key.to_string(),
            node: pod.node.clone(),
            groups: snapshot
                .groups
                .iter()
                .filter(grows)
                .map(|group| Answer::new(group, pod))
                .collect(),
            not_judged: [&pod.other_demands[..], &["what DaemonSets take of a new Node"]].concat(),
        }
    }

    /// The answers that explain a wait: of the groups that could take the pod, or of all if none could.
    pub fn obstacles(&self) -> Vec<&Answer> {
        let could_take_it = |answer: &Answer| matches!(answer.verdict, Verdict::CanGrow | Verdict::Blocked);
        let could_any = self.groups.iter().any(could_take_it);
        let explains = |answer: &&Answer| self.node.is_none() && (answer.verdict == Verdict::Blocked || !could_any);
        self.groups.iter().filter(explains).collect()
    }

    /// The message of an Event on the pod. `None` if nothing of ours is in its way.
    pub fn note(&self) -> Option<String> {
        let obstacles = self.obstacles();
        let opening = match obstacles.first()?.verdict {
            Verdict::Blocked => "Groups that could take this pod have no room",
            _ => "No group's Node can take this pod",
        };
        let note = |describe: fn(&Answer) -> String| {
            let parts = Vec::from_iter(obstacles.iter().map(|answer| describe(answer)));
            format!("{opening}. {}.", abridged(parts.iter().map(String::as_str), "; "))
        };
        let in_full = note(|answer| format!("{}: {}", answer.label(), answer.detail));
        let note = if in_full.len() <= LONGEST_NOTE {
            in_full
        } else {
            note(Answer::label)
        };
        Some(note[..note.floor_char_boundary(LONGEST_NOTE)].to_owned())
    }
}

impl Answer {
    fn new(group: &NodeGroup, pod: &Pod) -> Self {
        let answer = |verdict, detail| Self {
            group: group.name().to_owned(),
            verdict,
            limit: None,
            detail,
            fix: String::new(),
        };
        let node = next_node(group);
        if let Some((verdict, detail)) = node.as_ref().and_then(|node| misfit(node, pod)) {
            return answer(verdict, detail);
        }
        match group.binding().filter(|_| group.headroom == 0) {
            Some(limit) => Self {
                limit: Some(limit.name),
                fix: limit.fix.clone(),
                ..answer(Verdict::Blocked, limit.detail.clone())
            },
            None if node.is_none() => answer(Verdict::Unknown, "what its Node would be like is unknown".to_owned()),
            None => answer(Verdict::CanGrow, format!("it has room for {} more", group.headroom)),
        }
    }

    /// The limit's name, or else the verdict's.
    pub fn cause(&self) -> String {
        self.limit
            .map_or_else(|| self.verdict.to_string(), |limit| limit.to_string())
    }

    /// Such as `workers-pv1 (free-memory)`. Unlike the detail, it does not change with each reading.
    pub fn label(&self) -> String {
        format!("{} ({})", self.group, self.cause())
    }
}

/// cluster-autoscaler goes by a live Node where there is one, which can have further labels and devices.
fn next_node(group: &NodeGroup) -> Option<NodeTemplate> {
    let mut node = group.node_template.clone()?;
    let mut live = group.staying().filter_map(|member| member.node.as_ref());
    if let Some(live) = live.find(|live| live.has_reported()) {
        node.labels.extend((*live.labels).clone());
        node.allocatable.extend((*live.allocatable).clone());
    }
    Some(node)
}

fn misfit(node: &NodeTemplate, pod: &Pod) -> Option<(Verdict, String)> {
    let mut wanted = pod.node_selector.iter();
    if let Some((key, value)) = wanted.find(|(key, value)| node.labels.get(*key) != Some(value)) {
        return Some((Verdict::Selector, format!("its Node lacks the label {key}={value}")));
    }
    if let Some(taint) = node.taints.iter().find(|taint| pod.is_kept_off_by(taint)) {
        return Some((Verdict::Taint, format!("the pod does not tolerate {taint}")));
    }
    pod.requests.iter().find_map(|(resource, requested)| {
        let allocatable = node
            .allocatable
            .get(resource)
            .and_then(|quantity| parse_milli(quantity));
        let allocatable = allocatable.unwrap_or(0);
        (*requested > allocatable).then(|| {
            let [requested, allocatable] = [*requested, allocatable].map(|milli| quantity(resource, milli));
            (
                Verdict::TooSmall,
                format!("the pod requests {requested} of {resource}, and its Node has {allocatable}"),
            )
        })
    })
}

fn quantity(resource: &str, milli: u128) -> String {
    let is_in_bytes = matches!(resource, "memory" | "ephemeral-storage") || resource.starts_with("hugepages-");
    match u64::try_from(milli / 1000) {
        Ok(bytes) if is_in_bytes => Bytes(bytes).to_quantity(),
        Ok(whole) if milli.is_multiple_of(1000) => whole.to_string(),
        _ => format!("{milli}m"),
    }
}
