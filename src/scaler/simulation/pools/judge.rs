//! What may become of a pool's Machines and objects, checked against the truth.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    lab::{
        kube::{Object, Write},
        manifests::{DEPLOYMENT_LABEL, MARK, RECORD},
        pool::{LAST_NODE, MAX_SKEW, REBALANCE, REPLACING, host_of},
    },
    scaler::simulation::{Truth, judge::spend},
};

/// From a read to the landing of the write that rests on it. What changes in between cannot be known.
const WINDOW: Duration = Duration::from_secs(25);

#[derive(Clone, Default)]
pub struct PoolJudge {
    pub max_unavailable: usize,
    /// By Machine.
    readiness: BTreeMap<String, Readiness>,
    /// Ready Machines that have been counted as another's replacement.
    spent: BTreeSet<String>,
    /// Machines that the provider has marked, with good reason.
    approved: BTreeSet<String>,
    /// By group: how many replicas it has cancelled that had no Machine.
    cancelled: BTreeMap<String, u64>,
    /// Replacements that have left their group's record, and when.
    ended: Vec<(Timestamp, (String, Value))>,
    checked: usize,
}

#[derive(Clone)]
struct Readiness {
    group: String,
    first_ready: Option<Timestamp>,
    /// When it last became ready, or ceased to be.
    changed: Timestamp,
    is_ready: bool,
}

impl Readiness {
    fn was_lately(&self, ready: bool, now: Timestamp) -> bool {
        self.is_ready == ready || (self.first_ready.is_some() && now <= self.changed + WINDOW)
    }
}

fn replacements(group: &Value) -> Vec<Value> {
    let record = group["metadata"]["annotations"][REPLACING].as_str();
    let record: Value = record.map_or(Value::Null, |text| serde_json::from_str(text).unwrap());
    record["entries"].list_or_empty().to_vec()
}

fn removals(group: &Value) -> BTreeSet<&str> {
    group["metadata"]["annotations"][RECORD]
        .text_or_empty()
        .split_terminator(',')
        .collect()
}

impl Truth {
    pub fn is_ready(&self, machine: &Value) -> bool {
        let node = self
            .store
            .get("nodes", machine["status"]["nodeRef"]["name"].text_or_empty());
        !machine.is_deleting() && node.is_some_and(|node| node["status"]["conditions"][0]["status"] == "True")
    }

    pub fn note_readiness(&mut self) {
        let mut judge = self.pool_judge.take().unwrap();
        let now = self.now();
        for machine in self.of_host_groups("machines") {
            let is_ready = self.is_ready(machine);
            let known = judge
                .readiness
                .entry(machine.name().to_owned())
                .or_insert_with(|| Readiness {
                    group: machine["metadata"]["labels"][DEPLOYMENT_LABEL].text().to_owned(),
                    first_ready: None,
                    changed: now,
                    is_ready: false,
                });
            if known.is_ready != is_ready {
                (known.is_ready, known.changed) = (is_ready, now);
                known.first_ready.get_or_insert(now);
            }
        }
        self.pool_judge = Some(judge);
    }

    /// As cluster-autoscaler would. It can grow a group by PVE's last readings just after the host has left.
    pub fn give_up_on_departed_hosts(&mut self) {
        for name in self.host_groups() {
            let group = self.store.get("machinedeployments", &name).unwrap();
            let replicas = group["spec"]["replicas"].number();
            let has_left = !self.pve.hosts.contains_key(host_of(group).unwrap());
            if has_left && replicas > 0 && replacements(group).is_empty() {
                let patch = json!({"spec": {"replicas": 0}});
                self.write(&Write::patch("machinedeployments", &name, patch));
                *self.pool_judge.as_mut().unwrap().cancelled.entry(name).or_default() += replicas;
            }
        }
    }

    /// Its operator has removed it.
    pub fn excuse_removal(&mut self, machine: &str) {
        self.pool_judge.as_mut().unwrap().approved.insert(machine.to_owned());
        self.judge.named.insert(machine.to_owned());
    }

    /// Judges what Cluster API and the garbage collector have deleted.
    pub fn check_pool(&mut self) {
        self.check_hazards();
        let judge = self.pool_judge.as_mut().unwrap();
        for removed in self.controllers.removed[judge.checked..]
            .iter()
            .filter(|removed| !judge.approved.contains(&removed.name))
        {
            let name = &removed.name;
            assert_eq!(
                judge.readiness[name].first_ready, None,
                "{name} had joined, and went for no reason"
            );
            spend(
                &mut judge.cancelled,
                &removed.group,
                1,
                &format!("{name} went for no reason"),
            );
        }
        judge.checked = self.controllers.removed.len();
        let mut destroyed = self.controllers.destroyed_by_mistake.iter();
        assert_eq!(
            destroyed.find(|name| !self.judge.not_ours.contains(*name) && !self.hazards.excuse(name)),
            None,
            "it destroyed another guest"
        );
    }

    /// Judges a change or a deletion of the provider's that has just landed.
    pub fn judge_pool_write(&mut self, method: &str, old: &Value, new: &Value) {
        let name = old.name();
        let request = |group: &Value| group["metadata"]["annotations"][REBALANCE].is_string();
        let may_ask = old["metadata"]["annotations"][MAX_SKEW].is_string();
        let ends_a_rebalancing = request(old) && !request(new);
        let begins_one = may_ask && !request(old) && request(new);
        if begins_one {
            self.judge.saw("move for the skew");
        }
        let last_node = |group: &Value| group["metadata"]["annotations"][LAST_NODE].clone();
        let is_a_note = ends_a_rebalancing || begins_one || last_node(old) != last_node(new);
        assert!(
            host_of(old).is_some() || (old["spec"] == new["spec"] && is_a_note),
            "{name} is not ours to write to"
        );
        let is_approved = self.pool_judge.as_ref().unwrap().approved.contains(name);
        match (method, old["kind"].text()) {
            ("DELETE", "Machine") => assert!(is_approved, "{name} was deleted"),
            ("DELETE", "MachineDeployment") => {
                self.judge.saw("group deleted");
                assert!(
                    old["spec"]["replicas"] == 0 && self.machines(name).count() == 0,
                    "{name} was not empty"
                );
            }
            // From its mark on, Cluster API may take it for any decrement.
            ("PATCH", "Machine") if !new["metadata"]["annotations"][MARK].is_null() && !is_approved => {
                let group = self
                    .store
                    .get("machinedeployments", old["metadata"]["labels"][DEPLOYMENT_LABEL].text())
                    .unwrap()
                    .clone();
                self.judge_removal(name, old["metadata"]["uid"].text(), &group);
            }
            ("PATCH", "MachineDeployment") => self.judge_scaling(old, new),
            _ => {}
        }
    }

    fn judge_scaling(&mut self, old: &Value, new: &Value) {
        let group = old.name();
        assert_eq!(
            old["spec"]["template"]["spec"], new["spec"]["template"]["spec"],
            "{group} would be rolled"
        );
        let (before, after) = (old["spec"]["replicas"].number(), new["spec"]["replicas"].number());
        if after > before && replacements(old) == replacements(new) {
            self.judge.saw("increase");
            spend(
                &mut self.judge.may_raise,
                group,
                after - before,
                "an increase that nobody asked for",
            );
        }
        let now = self.now();
        let ended = replacements(old).into_iter().filter(|entry| {
            replacements(new)
                .iter()
                .all(|left| left["old"] != entry["old"] || left["since"] != entry["since"])
        });
        self.pool_judge
            .as_mut()
            .unwrap()
            .ended
            .extend(ended.map(|entry| (now, (group.to_owned(), entry))));

        let removed = &removals(new) - &removals(old);
        assert!(
            before.saturating_sub(after) <= removed.len() as u64,
            "the record does not account for the decrement"
        );
        for entry in removed {
            let machine = self.machines(group).find(|machine| machine["metadata"]["uid"] == entry);
            match machine.map(|machine| machine.name().to_owned()) {
                Some(name) => {
                    let (seen, replacement) = self.judge_removal(&name, entry, old);
                    self.judge.saw(seen);
                    self.pool_judge.as_mut().unwrap().spent.extend(replacement);
                }
                // An empty replica, or a Machine that has gone meanwhile.
                None => {
                    *self
                        .pool_judge
                        .as_mut()
                        .unwrap()
                        .cancelled
                        .entry(group.to_owned())
                        .or_default() += 1
                }
            }
        }
    }

    /// Returns why the Machine may go, and the one that replaces it.
    fn judge_removal(&mut self, name: &str, uid: &str, group_before: &Value) -> (&'static str, Option<String>) {
        let now = self.now();
        let mut entries = Vec::new();
        for group in self.of_host_groups("machinedeployments") {
            entries.extend(
                replacements(group)
                    .into_iter()
                    .map(|entry| (group.name().to_owned(), entry)),
            );
        }
        let judge = self.pool_judge.as_mut().unwrap();
        judge.approved.insert(name.to_owned());

        // A Machine in the entry's group that has become ready since, and stands for no other.
        let replacement_for = |(group, entry): &(String, Value)| {
            let since: Timestamp = entry["since"].text().parse().unwrap();
            let machines = judge
                .readiness
                .iter()
                .filter(|(name, known)| known.group == *group && !judge.spent.contains(*name));
            let fitting = machines.filter(|(_, known)| known.first_ready >= Some(since) && known.was_lately(true, now));
            // Of several that would do, the one that the entry names. Another may be needed for its own old Machine.
            let is_named = |name: &str| {
                let machine = self.store.get("machines", name);
                machine.is_some_and(|machine| machine["metadata"]["uid"] == entry["new"])
            };
            fitting
                .min_by_key(|(name, known)| (!is_named(name), known.first_ready))
                .map(|(name, _)| name.clone())
        };
        // Another replica can end a replacement while this one is acting on it.
        let just_ended = judge
            .ended
            .iter()
            .rev()
            .filter(|(at, _)| now <= *at + WINDOW)
            .map(|(_, entry)| entry);
        let was_never_ready = judge.readiness[name]
            .first_ready
            .is_none_or(|first| now <= first + WINDOW);
        let is_a_newcomer = !replacements(group_before).is_empty() && was_never_ready;
        let its_entry = entries.iter().chain(just_ended).find(|(_, entry)| entry["old"] == uid);
        match its_entry {
            _ if self.judge.named.contains(name) => ("named Machine removed", None),
            _ if is_a_newcomer => ("newcomer undone", None),
            Some(surge) if surge.1["stage"] == "surge" => {
                // Two replicas can each add a Machine for the same one, and either will do.
                let is_another = |other: &&(String, Value)| other.1["old"] == uid && other.1["stage"] == "surge";
                let replacement =
                    replacement_for(surge).or_else(|| entries.iter().filter(is_another).find_map(replacement_for));
                assert!(replacement.is_some(), "{name} went with no ready replacement");
                ("Machine replaced", replacement)
            }
            Some(_) => {
                let is_missing = |found: &&(String, Value)| match found.1["stage"].text() {
                    "owed" => self.store.all("machines").all(|machine| {
                        machine["metadata"]["uid"] != found.1["old"] || judge.approved.contains(machine.name())
                    }),
                    "refill" => replacement_for(found).is_none(),
                    _ => false,
                };
                // Two replicas can each claim room for the same Machine.
                let missing =
                    BTreeSet::from_iter(entries.iter().filter(is_missing).map(|(_, entry)| entry["old"].text()));
                assert!(missing.len() <= judge.max_unavailable, "{name} was one too many");
                ("Machine removed first", None)
            }
            None => panic!("{name} went, and was neither named nor replaced"),
        }
    }
}
