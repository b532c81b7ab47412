//! What makes a worker unsafe to remove, and the judge of what then becomes of it.
//!
//! The judge knows no rule of the verdict. It goes by what the stand-ins did: whose data or guest they destroyed, which
//! VM they left behind or could not destroy, and which Node they did not drain.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{History, Truth};
use crate::lab::{
    GIB,
    kube::{Object, Write},
    manifests::{MARK, local_volume},
    pve::Guest,
};

/// From a reading to the mark that rests on it. A hazard that begins in between cannot be known.
const WINDOW: Duration = Duration::from_secs(20);
/// While PVE is in trouble, a reading that is this much older may have to do.
const LAST_POLL: Duration = Duration::from_secs(15);

const STRANGER: &str = "stranger";
const CONTROL_PLANE: &str = "lab1-control-plane";
const CONTROL_PLANE_LABEL: &str = "cluster.x-k8s.io/control-plane";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hazard {
    Volume,
    Migration,
    Indestructible,
    ReusedVmid,
    /// Of the youngest Node. It is no reason to keep a worker, and none to remove it.
    Reboot,
    /// Of the whole cluster.
    NoControlPlane,
}

#[derive(Clone, Default)]
pub struct Hazards {
    /// By Machine.
    workers: BTreeMap<String, Endangered>,
    no_control_plane_since: Option<Timestamp>,
    /// Machines that the provider chose to remove, long after the control plane had gone.
    needed_a_drain: Vec<String>,
}

#[derive(Clone)]
struct Endangered {
    hazard: Hazard,
    vmid: u32,
    since: Timestamp,
    /// The provider has set about removing it, and could have known.
    is_our_fault: bool,
}

impl Hazards {
    /// Whether another guest took its VMID too late for the provider to know.
    pub fn excuse(&self, machine: &str) -> bool {
        self.workers
            .get(machine)
            .is_some_and(|worker| worker.hazard == Hazard::ReusedVmid && !worker.is_our_fault)
    }
}

impl History {
    /// Brings one of these on, and often lets time pass, so that the provider has no excuse.
    pub async fn endanger(&mut self, hazards: &[Hazard]) {
        let hazard = hazards[self.rng.usize(0..hazards.len())];
        self.wait().await;
        self.truth.lock().unwrap().bring_on(hazard, &mut self.rng);
        if self.rng.u8(0..4) > 0 {
            self.wait().await;
            self.replicas[0].catch_up(Some(&mut self.rng));
            self.replicas[0].cache.publish();
        }
    }
}

impl Truth {
    fn bring_on(&mut self, hazard: Hazard, rng: &mut Rng) {
        let now = self.now();
        let has_a_node = |guest: &Guest| {
            let machine = self
                .store
                .get("machines", &guest.name)
                .filter(|_| guest.name != CONTROL_PLANE);
            machine.is_some_and(|machine| !machine.is_deleting()) && self.store.get("nodes", &guest.name).is_some()
        };
        let workers = self
            .pve
            .guests
            .iter()
            .filter(|(_, guest)| has_a_node(guest) && !self.hazards.workers.contains_key(&guest.name));
        let chosen = match hazard {
            Hazard::Reboot => workers.max_by_key(|(_, guest)| guest.started),
            _ => rng.choice(Vec::from_iter(workers)),
        };
        let Some((vmid, name)) = chosen.map(|(vmid, guest)| (*vmid, guest.name.clone())) else {
            return;
        };
        self.trace(format_args!("HAZARD {hazard:?} {name}"));

        let guest = self.pve.guest(vmid);
        let seen = match hazard {
            Hazard::Volume => {
                self.write(&Write::create(local_volume(&name)));
                "volume"
            }
            Hazard::Migration => {
                guest.host = if guest.host == "pv1-1" { "pv1-2" } else { "pv1-1" }.to_owned();
                "migration"
            }
            Hazard::Indestructible => {
                match rng.u8(0..4) {
                    0 => guest.ha = true,
                    1 => guest.replicated = true,
                    2 => guest.set("protection", 1),
                    _ => guest.lock = Some("backup"),
                }
                "indestructible VM"
            }
            Hazard::ReusedVmid => {
                *guest = Guest::running(STRANGER, &guest.host, GIB);
                "reused VMID"
            }
            Hazard::Reboot => {
                guest.started = Some(now + Duration::from_secs(rng.u64(0..120)));
                self.reconcile_fully();
                return self.judge.saw("reboot");
            }
            Hazard::NoControlPlane => {
                self.label_the_control_plane(Value::Null);
                self.hazards.no_control_plane_since.get_or_insert(now);
                return self.judge.saw("lost control plane");
            }
        };
        self.judge.saw(seen);
        self.hazards.workers.insert(
            name,
            Endangered {
                hazard,
                vmid,
                since: now,
                is_our_fault: false,
            },
        );
        self.reconcile_fully();
    }

    fn label_the_control_plane(&mut self, value: Value) {
        let patch = json!({"metadata": {"labels": {CONTROL_PLANE_LABEL: value}}});
        self.write(&Write::patch("machines", CONTROL_PLANE, patch));
    }

    /// Takes note of a write of the provider's that has just landed. Returns whether that is all there is to judge.
    pub fn note_write(&mut self, method: &str, old: &Value, new: &Value) -> bool {
        let annotation = |object: &Value, key: &str| object["metadata"]["annotations"][key].clone();
        if old["kind"] == "Node" {
            assert_eq!(
                (&old["spec"], &old["metadata"]["labels"]),
                (&new["spec"], &new["metadata"]["labels"])
            );
            let guard = annotation(new, "cluster-autoscaler.kubernetes.io/scale-down-disabled");
            assert_eq!(
                guard.is_null(),
                annotation(new, "pve-autoscaler/kept").is_null(),
                "one went without the other"
            );
            self.judge.saw("Node kept");
            return true;
        }
        if old["kind"] != "Machine" {
            return false;
        }
        if annotation(old, "pve-autoscaler/seen-on") != annotation(new, "pve-autoscaler/seen-on") {
            self.judge.saw("Machine touched");
            return true;
        }
        let is_marked_anew = annotation(new, MARK).is_string() && annotation(new, MARK) != annotation(old, MARK);
        if is_marked_anew || method == "DELETE" {
            self.note_removal(old.name());
        }
        // A touch that says the same again.
        method == "PATCH" && old == new
    }

    fn note_removal(&mut self, name: &str) {
        let now = self.now();
        let is_named = self.judge.named.contains(name);
        let is_pve_in_trouble = self.pve_spell.is_some_and(|spell| now < spell.until + WINDOW);
        if !is_named
            && self
                .hazards
                .no_control_plane_since
                .is_some_and(|since| now > since + WINDOW)
        {
            self.hazards.needed_a_drain.push(name.to_owned());
        }
        let is_ready = self
            .store
            .get("nodes", name)
            .is_some_and(|node| node["status"]["conditions"][0]["status"] == "True");
        let Some(worker) = self.hazards.workers.get_mut(name) else {
            return;
        };
        worker.is_our_fault = match worker.hazard {
            // cluster-autoscaler's delete of a Ready Node then goes by what was last known.
            Hazard::Migration | Hazard::Indestructible if is_pve_in_trouble && is_named && is_ready => false,
            _ if is_pve_in_trouble => now > worker.since + WINDOW + LAST_POLL,
            _ => now > worker.since + WINDOW,
        };
    }

    pub fn check_hazards(&self) {
        let Self {
            controllers, hazards, ..
        } = self;
        for (name, worker) in hazards.workers.iter().filter(|(_, worker)| worker.is_our_fault) {
            let is_going = self
                .store
                .get("proxmoxmachines", name)
                .is_none_or(|vm| vm.is_deleting());
            let harm = match worker.hazard {
                Hazard::Volume if !self.pve.guests.values().any(|guest| guest.name == *name) => "lost its volume",
                Hazard::Migration if controllers.leaked.contains(name) => "left its VM behind",
                Hazard::Indestructible if is_going => "has a VM that cannot be destroyed",
                Hazard::ReusedVmid if controllers.destroyed_by_mistake.contains(name) => "took another guest with it",
                _ => continue,
            };
            panic!("{name} was removed, and {harm}");
        }
        let undrained = hazards
            .needed_a_drain
            .iter()
            .find(|name| controllers.undrained.contains(*name));
        assert_eq!(undrained, None, "it was replaced without a drain");
    }

    /// Once they have all ended, cluster-autoscaler must be given every Node back.
    pub fn lingering_hazard(&self) -> Option<String> {
        let mut nodes = self.store.all("nodes");
        let kept = nodes.find(|node| node["metadata"]["annotations"]["pve-autoscaler/kept"].is_string())?;
        Some(format!("{} has {}", kept.name(), kept["metadata"]["annotations"]))
    }

    /// As an operator would. A migrated VM is the provider's to deal with.
    pub fn end_hazards(&mut self) {
        self.check_hazards();
        if self.hazards.no_control_plane_since.take().is_some() {
            self.label_the_control_plane(json!(""));
        }
        // A stranger holds its VMID for as long as a Machine has it. Otherwise that Machine's deletion could hit a new one.
        let leaked = &self.controllers.leaked;
        let is_named_by_a_machine = |vmid: u32| {
            let mut machines = self.store.all("proxmoxmachines");
            machines.any(|machine| machine["spec"]["virtualMachineID"] == vmid)
        };
        self.pve.guests.retain(|vmid, guest| {
            !leaked.contains(&guest.name) && (guest.name != STRANGER || is_named_by_a_machine(*vmid))
        });
        // Cluster API leaves behind a Node that it has not drained.
        let nodes = self.store.all("nodes").map(|node| node.name().to_owned());
        for orphan in Vec::from_iter(nodes.filter(|name| self.store.get("machines", name).is_none())) {
            self.write(&Write::delete("nodes", &orphan));
        }
        for (name, worker) in self.hazards.workers.clone() {
            if let Some(guest) = self.pve.guests.get_mut(&worker.vmid).filter(|guest| guest.name == name) {
                (guest.ha, guest.replicated, guest.lock) = (false, false, None);
                guest.extra.remove("protection");
            }
            self.write(&Write::delete("persistentvolumes", &name));
            if worker.hazard == Hazard::ReusedVmid {
                self.judge.not_ours.insert(name.clone());
                self.write(&Write::delete("machines", &name));
            }
        }
        self.hazards
            .workers
            .retain(|_, worker| worker.hazard == Hazard::Migration);
    }
}
