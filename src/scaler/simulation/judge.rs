//! The invariants, checked against the truth.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::Value;

use super::truth::{DOOMED, Truth};
use crate::{
    lab::{
        TWO,
        caller::id,
        kube::Object,
        manifests::{MARK, RECORD},
    },
    model::{
        base::limit_name::LimitName,
        groups::{instance_id::NodeKey, instances::InstanceState},
        snapshot::Snapshot,
    },
};

#[derive(Clone, Default)]
pub struct Judge {
    /// Machines that cluster-autoscaler asked to have removed.
    pub named: BTreeSet<String>,
    /// By group: how many never-joined Machines it gave up without naming them.
    pub given_up: BTreeMap<String, u64>,
    /// Machines that had no Node when it gave some up, and all that existed when it last did.
    pub unjoined_when_given_up: BTreeSet<String>,
    pub known_when_given_up: BTreeSet<String>,
    /// By group: how far `replicas` may still be raised, and lowered.
    pub may_raise: BTreeMap<String, u64>,
    pub may_lower: BTreeMap<String, u64>,
    /// Machines that a rollout or an operator removed, which is not our doing.
    pub not_ours: BTreeSet<String>,
    pub seen: BTreeMap<&'static str, u64>,
    marked: BTreeSet<String>,
    counted_uids: BTreeSet<String>,
    checked: usize,
}

impl Judge {
    pub fn saw(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }

    fn accept_removal(&mut self, name: &str, group: &str) {
        let never_joined = self.unjoined_when_given_up.contains(name) || !self.known_when_given_up.contains(name);
        if !self.named.contains(name) {
            assert!(never_joined, "{name} went, had joined, and was not named");
            spend(&mut self.given_up, group, 1, &format!("{name} went and was not named"));
        }
    }
}

pub fn spend(allowances: &mut BTreeMap<String, u64>, group: &str, amount: u64, otherwise: &str) {
    let left = allowances.entry(group.to_owned()).or_default();
    *left = left.checked_sub(amount).unwrap_or_else(|| panic!("{otherwise}"));
}

impl Truth {
    pub fn check(&mut self) {
        self.check_hazards();
        for removed in &self.controllers.removed[self.judge.checked..] {
            if removed.outdated && !self.judge.marked.contains(&removed.name) {
                self.judge.not_ours.insert(removed.name.clone());
            } else if !removed.outdated {
                self.judge.accept_removal(&removed.name, &removed.group);
            }
        }
        self.judge.checked = self.controllers.removed.len();
        let ours = self
            .controllers
            .destroyed_by_mistake
            .iter()
            .find(|name| !self.judge.not_ours.contains(*name) && !self.hazards.excuse(name));
        assert_eq!(ours, None, "removing this Machine destroyed another guest");
    }

    /// Judges a write of the provider's that has just landed.
    pub fn judge_write(&mut self, method: &str, old: &Value, new: &Value) {
        let group = old["metadata"]["labels"]["cluster.x-k8s.io/deployment-name"]
            .as_str()
            .unwrap_or(old.name());
        if method == "DELETE" {
            self.judge.saw("survivor deleted");
            return self.judge.accept_removal(old.name(), group);
        }
        if old["kind"] == "Machine" {
            assert_ne!(
                old["metadata"]["annotations"][MARK], "yes",
                "somebody else's mark was touched"
            );
            if new["metadata"]["annotations"][MARK].is_null() {
                self.judge.saw("mark cleared");
                self.judge.marked.remove(old.name());
                // A survivor that is kept can be removed anew.
                let kept = self.judge.counted_uids.remove(old["metadata"]["uid"].text());
                *self.judge.may_lower.entry(group.to_owned()).or_default() += u64::from(kept);
            } else {
                self.judge.marked.insert(old.name().to_owned());
            }
            return;
        }
        let entries = |object: &Value| {
            let record = object["metadata"]["annotations"][RECORD].text_or_empty();
            BTreeSet::from_iter(record.split_terminator(',').map(String::from))
        };
        // So can one that is kept under somebody else's mark, which only leaves the record.
        for uid in &entries(old) - &entries(new) {
            let has_their_mark = self
                .store
                .all("machines")
                .any(|machine| machine["metadata"]["uid"] == *uid && machine["metadata"]["annotations"][MARK] == "yes");
            let kept = has_their_mark && self.judge.counted_uids.remove(&uid);
            *self.judge.may_lower.entry(group.to_owned()).or_default() += u64::from(kept);
        }
        let (before, after) = (old["spec"]["replicas"].number(), new["spec"]["replicas"].number());
        if after != before {
            assert!(
                old["metadata"]["annotations"]["cluster.x-k8s.io/paused"].is_null(),
                "a paused group was scaled"
            );
        }
        if after > before {
            self.judge.saw("increase");
            assert_ne!(group, DOOMED, "a group grew that has no room");
            spend(
                &mut self.judge.may_raise,
                group,
                after - before,
                "an increase counted twice",
            );
        } else if after < before {
            self.judge.saw("decrement");
            assert!(!self.is_rolling_out(group), "replicas fell during a rollout");
            spend(
                &mut self.judge.may_lower,
                group,
                before - after,
                "a decrement counted twice",
            );
            let added = &entries(new) - &entries(old);
            assert_eq!(
                added.len() as u64,
                before - after,
                "the record does not account for the decrement"
            );
            for uid in added.into_iter().filter(|entry| !entry.starts_with("replica-")) {
                assert!(self.judge.counted_uids.insert(uid), "one Machine was counted twice");
            }
        }
    }
}

/// What keeps cluster-autoscaler from skipping every loop.
pub fn check_instances(snapshot: &Snapshot) {
    let inventory = &snapshot.world.inventory;
    for group in &snapshot.groups {
        let resolves = |name: &str, id: Option<&Arc<str>>| {
            let node = NodeKey {
                name: Some(name.to_owned()),
                provider_id: id.map(Arc::to_string),
                fake: false,
            };
            snapshot.group_for_node(&node).is_some_and(|found| found.id == group.id)
        };
        let nodes = inventory
            .nodes
            .values()
            .filter(|node| resolves(node.meta.name(), node.provider_id.as_ref()));
        let nodeless = group.instance_list.instances.iter().filter(|instance| {
            inventory
                .nodes
                .values()
                .all(|node| node.provider_id.as_ref() != Some(&instance.id))
        });
        let mut counted = nodes.count();
        for instance in nodeless {
            assert!(
                resolves(&instance.id, Some(&instance.id)),
                "{} resolves to no group",
                instance.id
            );
            assert!(
                group.holds.is_empty() || !matches!(instance.state, InstanceState::Failed(_)),
                "a held group reports an error"
            );
            counted += usize::from(instance.state != InstanceState::Deleting);
        }
        assert!(
            counted >= group.target() as usize,
            "{} has {counted} instances for a target of {}",
            group.name(),
            group.target()
        );
        assert!(group.min_size() <= group.max_size());
    }
}

/// What blocks [`DOOMED`] never lifts. A limit may set no number only while what it needs has never been read, and then
/// another one blocks for that.
pub fn check_no_limit_opens(snapshot: &Snapshot) {
    let Some(group) = snapshot.group(&id(DOOMED)) else {
        return;
    };
    let limit = |name| group.limits.iter().find(|limit| limit.name == name);
    // Until its machine template is seen, the group is held and no limit is worked out.
    let is_unread = [LimitName::Stale, LimitName::Privileges, LimitName::Held]
        .into_iter()
        .any(|name| limit(name).is_some_and(|limit| limit.nodes == Some(0)));
    for name in [
        LimitName::Storage,
        LimitName::Network,
        LimitName::IpPool,
        LimitName::ReservableMemory,
    ] {
        let is_closed = limit(name)
            .and_then(|limit| limit.nodes)
            .map_or(is_unread, |nodes| nodes == 0);
        assert!(is_closed, "{name} has opened: {:?}", limit(name));
    }
}

/// Whether a snapshot knows that the second group's host is down.
pub fn shows_the_outage(snapshot: &Snapshot) -> bool {
    let mut limits = snapshot.group(&id(TWO)).into_iter().flat_map(|group| &group.limits);
    limits.any(|limit| limit.name == LimitName::HostOffline && limit.nodes == Some(0))
}
