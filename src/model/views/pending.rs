//! The pods that wait for a Node, by cause. This is the format of `why -o json` with no pod.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::why::{Answer, Offers, Outlook, Why};
use crate::model::{
    base::units::{count, counted},
    observed::pod::Pod,
    plan::decision::abridged,
    snapshot::Snapshot,
};

/// Each pod is held against every group. Beyond this many, the rest are only counted.
pub const MOST_JUDGED: usize = 2000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pending {
    /// How many there are.
    pub pods: u32,
    /// The gravest first.
    pub causes: Vec<Cause>,
    /// Why they could not be listed.
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub outlook: Outlook,
    /// Such as `no room in workers (free-memory)`.
    pub summary: String,
    /// As `namespace/name`.
    pub pods: Vec<String>,
    /// What stands in the way of the first of them.
    pub groups: Vec<Answer>,
}

impl Pending {
    /// `pods` are the first of `all`.
    pub fn new(snapshot: &Snapshot, pods: &[Pod], all: u32) -> Self {
        let offers = Offers::new(snapshot);
        let mut causes = BTreeMap::new();
        for why in pods.iter().map(|pod| offers.to(pod)) {
            let summary = summary(&why);
            let first = || Cause {
                outlook: why.outlook,
                summary: summary.clone(),
                pods: Vec::new(),
                groups: obstacles(&why).cloned().collect(),
            };
            let cause = causes.entry((why.outlook, summary.clone())).or_insert_with(first);
            cause.pods.push(why.pod);
        }
        Self {
            pods: all,
            causes: causes.into_values().collect(),
            error: None,
        }
    }

    pub fn headline(&self) -> String {
        let judged = count(self.causes.iter().flat_map(|cause| &cause.pods));
        match (&self.error, self.pods) {
            (Some(error), _) => format!("It is unknown which pods are pending: {error}."),
            (None, 0) => "No pod is pending.".to_owned(),
            (None, pods) if judged < pods => format!("{pods} pods pending, of which the first {judged} are explained:"),
            (None, pods) => format!("{} pending:", counted(pods, "pod")),
        }
    }
}

impl Cause {
    /// Such as `shop/web-1 and 2 more`.
    pub fn who(&self) -> String {
        match self.pods.as_slice() {
            [first, rest @ ..] if !rest.is_empty() => format!("{first} and {} more", rest.len()),
            few => few.concat(),
        }
    }
}

/// While some group has room, the full ones explain nothing.
fn obstacles(why: &Why) -> impl Iterator<Item = &Answer> {
    let is_stuck = matches!(why.outlook, Outlook::NoRoom | Outlook::NoFit);
    why.obstacles().into_iter().filter(move |_| is_stuck)
}

fn summary(why: &Why) -> String {
    let mut by_pool: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    for answer in obstacles(why) {
        let name = answer.pool.as_ref().unwrap_or(&answer.group);
        by_pool.entry(name).or_default().insert(answer.cause());
    }
    let describe = |(name, causes): (&str, BTreeSet<String>)| format!("{name} ({})", Vec::from_iter(causes).join(", "));
    let named = Vec::from_iter(by_pool.into_iter().map(describe));
    let named = abridged(named.iter().map(String::as_str), ", ");
    match why.outlook {
        Outlook::NoRoom => format!("no room in {named}"),
        Outlook::NoFit if named.is_empty() => "there is no group".to_owned(),
        Outlook::NoFit => format!("no new Node would do in {named}"),
        Outlook::CannotTell => format!("cannot tell, as {}", why.doubt()),
        Outlook::CanGrow => "a node can be added".to_owned(),
    }
}
