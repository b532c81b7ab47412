//! What can happen next: calls from cluster-autoscaler, and everything that goes wrong around them.

use std::time::Duration;

use serde_json::{Value, json};

use super::{History, Replica, hazards::Hazard, trouble::Spell, truth::DOOMED};
use crate::{
    lab::{
        GIB, ONE, TWO,
        caller::id,
        kube::{Object, Write},
        manifests::MARK,
        neighbours::namespace_of,
        pve::Guest,
    },
    model::{
        base::ids::GroupId,
        groups::instance_id::{NodeKey, PendingId, Subject},
        plan::refusal::RefusalReason,
    },
    scaler::{Deadline, WriteError},
};

impl History {
    pub async fn act(&mut self) {
        let group = if self.rng.bool() { ONE } else { TWO };
        match self.rng.u8(0..124) {
            0..12 => self.increase(group),
            100..102 => self.increase(DOOMED),
            102..114 => self.begin_trouble(),
            114.. => {
                use Hazard::*;
                self.endanger(&[Volume, Migration, Indestructible, ReusedVmid, Reboot])
                    .await;
            }
            12..32 => (0..self.rng.u8(1..4)).for_each(|_| self.delete_node(group)),
            32..42 => self.delete_instance(group),
            42..46 => self.decrease(group),
            46..58 => self.replicas[0].refresh(),
            58..66 => self.wait().await,
            66..69 => self.restart(),
            69..73 => self.fail_over(),
            _ => self.disturb(group),
        }
    }

    pub fn restart(&mut self) {
        self.truth.lock().unwrap().judge.saw("restart");
        self.replicas[0] = Replica::start(&self.truth, self.replicas[0].cluster);
        self.replicas[0].catch_up(None);
        self.replicas[0].cache.publish();
    }

    /// The old leader's writes go on while the standby takes over.
    pub fn fail_over(&mut self) {
        self.replicas[0].hang_up();
        self.replicas.swap(0, 1);
        self.replicas[0].catch_up(Some(&mut self.rng));
        self.replicas[0].cache.publish();
    }

    pub fn begin_trouble(&mut self) {
        let mut truth = self.truth.lock().unwrap();
        let spell = Some(Spell::random(&mut self.rng, &truth));
        if self.rng.bool() {
            truth.kubernetes_spell = spell;
        } else {
            truth.pve_spell = spell;
        }
        truth.trace(format_args!(
            "TROUBLE {:?} {:?}",
            truth.kubernetes_spell, truth.pve_spell
        ));
    }

    /// cluster-autoscaler's own, or the charts'.
    fn deadline(&mut self) -> Deadline {
        Deadline::for_caller(self.rng.bool().then_some(Deadline::LONGEST))
    }

    pub async fn wait(&mut self) {
        while self.truth.lock().unwrap().calls_open > 0 {
            self.pass(Duration::from_millis(500)).await;
        }
        tokio::time::sleep(Duration::from_secs(3)).await;
        self.truth.lock().unwrap().reconcile_fully();
        let seconds = self.rng.u64(10..70);
        tokio::time::sleep(Duration::from_secs(seconds / 2)).await;
        // Claims rest on no watch lagging by their whole lifetime. By then it has delivered, or been found dead.
        if self.truth.lock().unwrap().neighbour.is_some() {
            self.catch_both_up();
        }
        tokio::time::sleep(Duration::from_secs(seconds / 2)).await;
        self.truth.lock().unwrap().reconcile_fully();
    }

    fn call(&mut self, what: String, call: impl Future<Output = Result<(), WriteError>> + Send + 'static) {
        let truth = self.truth.clone();
        truth.lock().unwrap().trace(format_args!("CA {what}"));
        truth.lock().unwrap().calls_open += 1;
        tokio::spawn(async move {
            let result = call.await;
            let mut truth = truth.lock().unwrap();
            truth.trace(format_args!("CA {what} -> {result:?}"));
            truth.calls_open -= 1;
            if let Err(WriteError::Refused(refusal)) = result {
                truth.judge.saw("refusal");
                if matches!(refusal.reason, RefusalReason::Kept(_)) {
                    truth.judge.saw("refusal for a hazard");
                }
            }
        });
    }

    fn remove(&mut self, group: &str, node: NodeKey) {
        let id = GroupId::new(namespace_of(group), group);
        let (writer, deadline) = (self.replicas[0].writer.clone(), self.deadline());
        self.call(format!("delete {}", node.label()), async move {
            writer.delete(id, vec![node], deadline).await
        });
    }

    pub fn increase(&mut self, group: &str) {
        let group = group.to_owned();
        let (delta, writer, truth) = (self.rng.u32(1..3), self.replicas[0].writer.clone(), self.truth.clone());
        *truth.lock().unwrap().judge.may_raise.entry(group.clone()).or_default() += u64::from(delta);
        let deadline = self.deadline();
        self.call(format!("increase {group} by {delta}"), async move {
            let result = writer
                .increase(GroupId::new(namespace_of(&group), &group), delta, deadline)
                .await;
            if matches!(result, Err(WriteError::NoRoom(_))) {
                let mut truth = truth.lock().unwrap();
                let left = truth.judge.may_raise.get_mut(&group).unwrap();
                *left = left.saturating_sub(delta.into());
            }
            result
        });
    }

    /// Any Node of the group, even one that is already going, as a retry would name.
    pub fn delete_node(&mut self, group: &str) {
        let key = {
            let truth = self.truth.lock().unwrap();
            let nodes: Vec<_> = truth
                .store
                .all("nodes")
                .filter(|node| node.name().starts_with(group))
                .collect();
            self.rng.choice(nodes).map(|node| NodeKey {
                name: Some(node.name().into()),
                provider_id: node["spec"]["providerID"].as_str().map(String::from),
                fake: false,
            })
        };
        if let Some(key) = key {
            self.name(group, key.label());
            self.remove(group, key);
        }
    }

    fn name(&mut self, group: &str, machine: &str) {
        let judge = &mut self.truth.lock().unwrap().judge;
        *judge.may_lower.entry(group.to_owned()).or_default() += u64::from(judge.named.insert(machine.to_owned()));
    }

    /// A made-up node for any Machine or placeholder. cluster-autoscaler's list can be minutes old, so some have joined.
    fn delete_instance(&mut self, group: &'static str) {
        let snapshot = self.replicas[0].cache.snapshot();
        let Some(listed) = snapshot.group(&id(group)) else {
            return;
        };
        let unjoined = listed
            .members
            .iter()
            .filter(|member| member.node.is_none() || self.rng.u8(0..4) == 0);
        let subjects: Vec<_> = unjoined
            .map(|member| Subject::Machine(member.name()))
            .chain(
                listed
                    .instance_list
                    .empty_replicas
                    .iter()
                    .map(|n| Subject::EmptyReplica(*n)),
            )
            .collect();
        let Some(subject) = self.rng.choice(subjects) else {
            return;
        };
        match subject {
            Subject::Machine(name) if self.truth.lock().unwrap().store.get("nodes", name).is_some() => {}
            Subject::Machine(name) => self.name(group, name),
            Subject::EmptyReplica(_) => self.give_up(group, 1),
        }
        let instance = PendingId {
            namespace: "default",
            group,
            subject,
        }
        .to_string();
        self.remove(
            group,
            NodeKey {
                name: Some(instance.clone()),
                provider_id: Some(instance),
                fake: true,
            },
        );
    }

    fn decrease(&mut self, group: &'static str) {
        let count = self.rng.u32(1..4);
        self.give_up(group, count.into());
        let writer = self.replicas[0].writer.clone();
        // With the longest deadline, the call is open for as long as its write goes on.
        self.call(format!("decrease {group} by {count}"), async move {
            writer
                .decrease(GroupId::new("default", group), count, Deadline::longest())
                .await;
            Ok(())
        });
    }

    fn give_up(&mut self, group: &str, count: u64) {
        let mut truth = self.truth.lock().unwrap();
        for (name, joined) in Vec::from_iter(
            truth
                .machines(group)
                .map(|m| (m.name().to_owned(), truth.store.get("nodes", m.name()).is_some())),
        ) {
            let born_since =
                truth.judge.given_up.contains_key(group) && !truth.judge.known_when_given_up.contains(&name);
            truth
                .judge
                .unjoined_when_given_up
                .extend((!joined || born_since).then(|| name.clone()));
            truth.judge.known_when_given_up.insert(name);
        }
        *truth.judge.given_up.entry(group.to_owned()).or_default() += count;
        *truth.judge.may_lower.entry(group.to_owned()).or_default() += count;
    }

    fn disturb(&mut self, group: &str) {
        let mut truth = self.truth.lock().unwrap();
        let machine = self.rng.choice(Vec::from_iter(
            truth.machines(group).filter(|machine| !machine.is_deleting()).cloned(),
        ));
        let annotate = |plural, name: &str, key: &str, value: Value| {
            Write::patch(plural, name, json!({"metadata": {"annotations": {key: value}}}))
        };
        let host = if group == ONE { "pv1-1" } else { "pv1-2" };
        let choice = self.rng.u8(0..27);
        truth.trace(format_args!("DISTURB {choice} {group}"));
        match (choice, machine) {
            (0..2, _) => {
                let version = format!("v1.34.{}", truth.store.version);
                truth.write(&Write::patch(
                    "machinedeployments",
                    group,
                    json!({"spec": {"template": {"spec": {"version": version}}}}),
                ));
            }
            // A health check replaces a Machine.
            (2..8, Some(machine)) => {
                truth.judge.not_ours.insert(machine.name().to_owned());
                truth.write(&Write::delete("machines", machine.name()));
            }
            // Somebody fills the host, or frees it, so that VMs are refused.
            (8..11, _) => {
                let vmid = if group == ONE { 900 } else { 901 };
                if truth.pve.guests.remove(&vmid).is_none() {
                    truth.pve.guests.insert(vmid, Guest::stopped("big", host, 64 * GIB));
                }
            }
            // Nodes that turn unhealthy just as an empty replica is cancelled are one of the known windows.
            (11..13, _) if !truth.judge.given_up.contains_key(TWO) || is_quiet(&mut truth) => {
                truth.pve.host("pv1-2").online ^= true;
                self.down_since = (!truth.pve.hosts["pv1-2"].online).then(tokio::time::Instant::now);
                self.replicas
                    .iter_mut()
                    .for_each(|replica| replica.knows_of_outage = false);
            }
            (13..16, _) => truth.controllers.creation_stopped ^= true,
            // A pause between a decrement and its effect would suspend Cluster API for longer than is assumed.
            (16, _) => {
                truth.reconcile_fully();
                truth.write(&annotate(
                    "machinedeployments",
                    group,
                    "cluster.x-k8s.io/paused",
                    json!(""),
                ));
            }
            (17..20, _) => truth.write(&annotate(
                "machinedeployments",
                group,
                "cluster.x-k8s.io/paused",
                Value::Null,
            )),
            // What follows would race with Cluster API itself, so it waits for a quiet moment.
            (20..22, Some(machine)) if is_quiet(&mut truth) && machine["metadata"]["annotations"][MARK].is_null() => {
                truth.write(&annotate("machines", machine.name(), MARK, json!("yes")));
            }
            (22.., _) if is_quiet(&mut truth) => {
                let is_unjoined = |name: &str| {
                    let unmarked = truth
                        .store
                        .get("machines", name)
                        .is_some_and(|m| !m.is_deleting() && m["metadata"]["annotations"][MARK].is_null());
                    unmarked && truth.store.get("nodes", name).is_none()
                };
                let vmid = truth
                    .pve
                    .on(host)
                    .find(|(_, guest)| guest.cloning.is_none() && is_unjoined(&guest.name))
                    .map(|(vmid, _)| *vmid);
                truth
                    .pve
                    .guests
                    .extend(vmid.map(|vmid| (vmid, Guest::running("somebody-elses", host, GIB))));
            }
            _ => {}
        }
    }
}

/// No call is open, nothing is in the air, and Cluster API has acted on every decrement.
fn is_quiet(truth: &mut super::Truth) -> bool {
    let paused = truth
        .store
        .all("machinedeployments")
        .any(|group| !group["metadata"]["annotations"]["cluster.x-k8s.io/paused"].is_null());
    let quiet = truth.calls_open == 0 && truth.in_the_air == 0 && !paused;
    if quiet {
        truth.reconcile_fully();
    }
    quiet
}
