//! Short ways to close a host in the example `World`, and to say what is on its Nodes.

use std::sync::Arc;

pub use super::{fixture::*, pool_fixture::*};
use crate::model::base::selector::Selector;
pub use crate::model::observed::{host_states::*, moves::*, volumes::*};

pub fn claim(name: &str) -> ObjectKey {
    ObjectKey::namespaced("shop", name)
}

pub fn affinity(terms: &[&str]) -> Vec<Selector> {
    terms.iter().map(|term| Selector::parse(term).unwrap()).collect()
}

impl World {
    /// Writes the host's entry in the ConfigMap.
    pub fn declare(&mut self, host: &str, entry: &str) {
        let mut states = self.host_states().cloned().unwrap_or_default();
        states.meta = meta(HOSTS_CONFIG_MAP);
        states.entries.insert(host.into(), entry.to_owned());
        self.put(Object::HostStates(Arc::new(states)));
    }

    pub fn drain(&mut self, host: &str) {
        self.declare(host, "draining");
    }

    pub fn uncordon_all(&mut self) {
        self.inventory.host_states.clear();
    }

    /// Every Machine is an hour old, and nothing on its Node speaks against moving it.
    pub fn surveyed(mut self) -> Self {
        for key in Vec::from_iter(self.inventory.machines.keys().cloned()) {
            self.machine(&key.name).meta.created = ago(3600);
            self.note_survey(&key.name, Ok(Vec::new()));
        }
        self
    }

    pub fn note_survey(&mut self, machine: &str, result: Result<Vec<SurveyedPod>, String>) {
        let result = result.map(Arc::from);
        self.notes.surveys.insert(machine.into(), Surveyed { at: NOW, result });
    }

    /// Gives its Node a pod with a volume that no other host can reach.
    pub fn tie(&mut self, machine: &str) {
        let host = self.proxmox_machine(machine).host.clone().unwrap();
        self.add_volume("data", &[&format!("topology.kubernetes.io/zone={host}")]);
        self.add_pod(machine, |pod| pod.claims = vec![claim("data")]);
    }

    /// `shop/db` is the one pod of its Node.
    pub fn add_pod(&mut self, machine: &str, edit: impl FnOnce(&mut SurveyedPod)) {
        let mut pod = SurveyedPod {
            key: ObjectKey::namespaced("shop", "db"),
            ..SurveyedPod::default()
        };
        edit(&mut pod);
        self.note_survey(machine, Ok(vec![pod]));
    }

    /// A CSI volume that is bound to the claim of its own name. A Node must match one of the terms to reach it.
    pub fn add_volume(&mut self, name: &str, terms: &[&str]) -> &mut Volume {
        let key = ObjectKey::cluster_scoped(name);
        self.put(Object::Volume(Arc::new(Volume {
            meta: ObjectMeta {
                key: key.clone(),
                ..meta(name)
            },
            claim: Some(claim(name)),
            affinity: affinity(terms),
            ..Volume::default()
        })));
        edit(&mut self.inventory.volumes, &key)
    }

    /// Gives its Node a volume as local-path makes them.
    pub fn store_data_on(&mut self, machine: &str) -> &mut Volume {
        let volume = self.add_volume("data", &[&format!("{HOSTNAME}={machine}")]);
        volume.is_a_path = true;
        volume
    }

    /// The name of the first Machine in a host's group.
    pub fn first_on(&self, host: &str) -> String {
        format!("{}-1", self.on(host))
    }

    /// Group `a` on `pv1` with this many joined Machines, and its empty look-alike `b` on `pv2`.
    pub fn with_look_alikes(size: usize) -> Self {
        let mut world = Self::with_machines(&vec![Stage::Joined; size]);
        world.add_group("b", &["pv2"]);
        world
    }
}
