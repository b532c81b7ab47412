//! Why no node is added for a pod. This is the format of `why -o json`.
//!
//! Whoever can see the pod may read this, so it names no other guest or cluster. No limit's text does.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::model::{
    base::{
        ids::ObjectKey,
        limit_name::LimitName,
        selector::{Requirement, Selector},
        units::{Bytes, parse_milli},
    },
    groups::{
        advice::to_declare,
        group::NodeGroup,
        node_template::{NodeTemplate, is_extended_resource},
    },
    observed::{
        node::{HOSTNAME, NAME_FIELD},
        pod::Pod,
        volumes::Volume,
    },
    plan::{decision::abridged, pool::has_role},
    resolve::pools::Role,
    snapshot::Snapshot,
};

/// The API server refuses a longer message.
const LONGEST_NOTE: usize = 1000;

const DAEMON_SETS: &str = "what DaemonSets take of a new Node";

/// No Node has this name, so a list of names never has a new Node's.
const UNNAMED: &str = "(new)";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Why {
    /// As `namespace/name`.
    pub pod: String,
    pub node: Option<String>,
    pub outlook: Outlook,
    /// Without a pool's members that never grow.
    pub groups: Vec<Answer>,
    /// Any of these can keep the pod off a group that seems to fit.
    pub not_judged: Vec<String>,
}

/// What the groups' answers come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outlook {
    NoRoom,
    NoFit,
    /// A group has room, and the pod asks for something that we do not judge, or the group's Node is unknown.
    CannotTell,
    CanGrow,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub group: String,
    pub pool: Option<String>,
    pub verdict: Verdict,
    pub limit: Option<LimitName>,
    pub detail: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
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
    Affinity,
    /// One of the pod's volumes cannot be reached from its Node.
    Volume,
    /// It has room, and its Node cannot be told.
    Unknown,
}

/// What any pod is held against: the groups that may grow, each with its next Node, and the volumes.
pub struct Offers<'a> {
    groups: Vec<(&'a NodeGroup, Option<NodeTemplate>)>,
    volumes_by_claim: HashMap<&'a ObjectKey, &'a Volume>,
}

impl<'a> Offers<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let grows = |group: &&NodeGroup| {
            let speaks_for_its_pool = snapshot
                .pool(group.name())
                .is_some_and(|pool| !pool.has_a_current_group());
            group.pool.is_none() || has_role(group, Role::Current) || speaks_for_its_pool
        };
        let groups = snapshot.groups.iter().filter(grows);
        // A volume that was retained still names its old claim, and a new claim of that name is not bound to it.
        let bound = snapshot
            .world
            .inventory
            .volumes
            .values()
            .filter(|volume| !volume.is_retained);
        Self {
            groups: groups.map(|group| (group, next_node(group))).collect(),
            volumes_by_claim: bound
                .filter_map(|volume| Some((volume.claim.as_ref()?, &**volume)))
                .collect(),
        }
    }

    pub fn to(&self, pod: &Pod) -> Why {
        let bound = pod
            .claims
            .iter()
            .filter_map(|claim| Some((claim, *self.volumes_by_claim.get(claim)?)));
        let volumes = Vec::from_iter(bound);
        let answer =
            |(group, node): &(&NodeGroup, Option<NodeTemplate>)| Answer::new(group, node.as_ref(), pod, &volumes);
        let groups = Vec::from_iter(self.groups.iter().map(answer));

        // Where a claim's volume will be made is its storage class's choice.
        let unbound = (volumes.len() < pod.claims.len()).then_some("volumes");
        let unjudged = Vec::from_iter(pod.other_demands.iter().copied().chain(unbound));
        let has = |verdict| groups.iter().any(|answer| answer.verdict == verdict);
        let outlook = if has(Verdict::CanGrow) && unjudged.is_empty() {
            Outlook::CanGrow
        } else if has(Verdict::CanGrow) || has(Verdict::Unknown) {
            Outlook::CannotTell
        } else if has(Verdict::Blocked) {
            Outlook::NoRoom
        } else {
            Outlook::NoFit
        };
        Why {
            pod: pod.key.to_string(),
            node: pod.node.clone(),
            outlook,
            groups,
            not_judged: unjudged.into_iter().chain([DAEMON_SETS]).map(String::from).collect(),
        }
    }
}

impl Why {
    pub fn new(snapshot: &Snapshot, pod: &Pod) -> Self {
        Offers::new(snapshot).to(pod)
    }

    /// Why the outlook cannot be told, such as `topology spread is not judged`.
    pub fn doubt(&self) -> String {
        let demands = self.not_judged.iter().map(String::as_str);
        let demands = Vec::from_iter(demands.filter(|demand| *demand != DAEMON_SETS));
        if demands.is_empty() {
            "what a new Node would be like is unknown".to_owned()
        } else {
            format!("we do not judge its {}", demands.join(" and "))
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
    fn new(group: &NodeGroup, node: Option<&NodeTemplate>, pod: &Pod, volumes: &[(&ObjectKey, &Volume)]) -> Self {
        let answer = |verdict, detail| Self {
            group: group.name().to_owned(),
            pool: group.pool.as_ref().map(|membership| membership.pool.clone()),
            verdict,
            limit: None,
            detail,
            fix: String::new(),
        };
        if let Some((verdict, detail)) = node.and_then(|node| misfit(node, pod, volumes)) {
            let fix = node
                .filter(|_| verdict == Verdict::TooSmall)
                .and_then(|node| undeclared(group, node, pod));
            return Self {
                fix: fix.unwrap_or_default(),
                ..answer(verdict, detail)
            };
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

/// The fix for a resource that the group's Node may well have, though nothing has told us so yet.
fn undeclared(group: &NodeGroup, node: &NodeTemplate, pod: &Pod) -> Option<String> {
    let mut unknown = pod
        .requests
        .iter()
        .filter(|(resource, _)| !node.allocatable.contains_key(*resource));
    unknown.find_map(|(resource, requested)| {
        if is_extended_resource(resource) && node.unnamed_devices > 0 {
            return Some(to_declare(group, resource, &node.unnamed_devices.to_string()));
        }
        resource
            .starts_with("hugepages-")
            .then(|| to_declare(group, resource, &quantity(resource, *requested)))
    })
}

/// cluster-autoscaler goes by a live Node where there is one, which can have further labels and devices.
fn next_node(group: &NodeGroup) -> Option<NodeTemplate> {
    let mut node = group.node_template.clone()?;
    let mut live = group.staying().filter_map(|member| member.node.as_ref());
    if let Some(live) = live.find(|live| live.has_reported()) {
        node.labels.extend((*live.labels).clone());
        node.allocatable.extend((*live.allocatable).clone());
    }
    node.labels.insert(HOSTNAME.to_owned(), UNNAMED.to_owned());
    Some(node)
}

/// `None` if the Node matches one of the terms, or there is none. Otherwise what it lacks of the first.
fn unmet<'a>(terms: &'a [Selector], node: &NodeTemplate) -> Option<&'a Requirement> {
    let label = |key: &str| match key {
        NAME_FIELD => Some(UNNAMED),
        _ => node.labels.get(key).map(String::as_str),
    };
    if terms.iter().any(|term| term.matches_by(label)) {
        return None;
    }
    let mut requirements = terms.first()?.0.iter();
    requirements.find(|requirement| !requirement.allows(label(&requirement.key)))
}

fn misfit(node: &NodeTemplate, pod: &Pod, volumes: &[(&ObjectKey, &Volume)]) -> Option<(Verdict, String)> {
    let mut wanted = pod.node_selector.iter();
    if let Some((key, value)) = wanted.find(|(key, value)| node.labels.get(*key) != Some(value)) {
        return Some((Verdict::Selector, format!("its Node lacks the label {key}={value}")));
    }
    if let Some(taint) = node.taints.iter().find(|taint| pod.is_kept_off_by(taint)) {
        return Some((Verdict::Taint, format!("the pod does not tolerate {taint}")));
    }
    if let Some(requirement) = unmet(&pod.node_affinity, node) {
        return Some((Verdict::Affinity, format!("the pod needs a Node with {requirement}")));
    }
    for (claim, volume) in volumes {
        if let Some(requirement) = unmet(&volume.affinity, node) {
            let detail = format!("the volume of claim {} needs a Node with {requirement}", claim.name);
            return Some((Verdict::Volume, detail));
        }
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
