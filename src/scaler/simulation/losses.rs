//! Histories in which each of a pool's hosts dies and is retired in turn, the template's included.
//!
//! After each death and each retirement, the pool must grow on every host where PVE could clone its image, and offer
//! nothing on any other.

use std::time::Duration;

use serde_json::json;

use super::{History, Seen, Truth, explore, hosts::HOSTS};
use crate::lab::{
    GIB, Options,
    kube::{Flavour, Object, Write},
    manifests::{MARK, MAX_SIZE},
    pool::host_of,
    pve::Store,
};

const SHARED: &str = "ceph";
const LOCAL: &str = "local-lvm";
/// For each host, the store that its template is on, if it has one. The source names the first.
const LAYOUTS: [[Option<&str>; 3]; 4] = [
    [Some(SHARED), Some(LOCAL), None],
    [Some(SHARED), None, Some(SHARED)],
    [Some(SHARED), None, None],
    [Some(LOCAL), Some(LOCAL), Some(LOCAL)],
];

impl Truth {
    fn with_templates(stores: [Option<&str>; 3]) -> Self {
        let mut options = Options::with_a_source(Flavour::Current);
        options.addresses = 100;
        options.groups[0].deployment["metadata"] = json!({"annotations": {MAX_SIZE: "100"}});
        options.pve.join(3);
        options.pve.add_shared_store(SHARED, &Store::ceph(4000 * GIB));
        for (vmid, store) in [101, 9101, 9103].into_iter().zip(stores) {
            match store {
                Some(store) => options.pve.guest(vmid).store = store.into(),
                None => drop(options.pve.guests.remove(&vmid)),
            }
        }
        let mut truth = Self::with_a_pool(options);
        truth.loses_hosts = true;
        truth
    }

    fn living_hosts(&self) -> Vec<String> {
        let hosts = self.pve.hosts.iter().filter(|(_, host)| host.online);
        hosts.map(|(name, _)| name.clone()).collect()
    }

    fn could_clone_to(&self, host: &str) -> bool {
        let living = self.living_hosts();
        let mut templates = self
            .pve
            .guests
            .values()
            .filter(|guest| guest.template && living.contains(&guest.host));
        templates.any(|template| template.host == host || template.store == SHARED)
    }

    /// HA restarts the control plane elsewhere.
    fn kill(&mut self, host: &str) {
        self.trace(format_args!("DEATH of {host}"));
        self.pve.host(host).online = false;
        let refuge = self.living_hosts().remove(0);
        let guests = self.pve.guests.values_mut();
        guests
            .filter(|guest| guest.host == host && guest.name.contains("control-plane"))
            .for_each(|guest| guest.host.clone_from(&refuge));
    }

    /// As the printed steps do. Then the host's folder is removed, and a new host takes its place.
    fn clear(&mut self, host: &str, successor: u32, has_a_copy: bool) {
        self.trace(format_args!("CLEARING {host}"));
        let on_it = |truth: &Self, plural| {
            let objects = truth
                .of_host_groups(plural)
                .filter(|object| host_of(object) == Some(host));
            Vec::from_iter(objects.map(|object| object.name().to_owned()))
        };
        let machines = on_it(self, "machines");
        for name in &machines {
            self.judge.saw("Machine cleared");
            self.excuse_removal(name);
            self.write(&Write::patch(
                "machines",
                name,
                json!({"metadata": {"annotations": {MARK: "yes"}}}),
            ));
        }
        for name in on_it(self, "machinedeployments") {
            self.write(&Write::patch(
                "machinedeployments",
                &name,
                json!({"spec": {"replicas": 0}}),
            ));
        }
        self.reconcile_fully();
        for name in &machines {
            self.write(&Write::delete("proxmoxmachines", name));
            self.write(&Write::patch(
                "proxmoxmachines",
                name,
                json!({"metadata": {"finalizers": null}}),
            ));
        }
        self.pve.guests.retain(|_, guest| guest.host != host);
        self.pve.join(successor);
        self.pve.add_shared_store(SHARED, &Store::ceph(4000 * GIB));
        if !has_a_copy {
            self.pve.guests.remove(&(9100 + successor));
        }
    }
}

impl History {
    async fn of_losses(truth: Truth, seed: u64) -> Seen {
        let mut history = Self::begin(truth, seed).await;
        if seed.is_multiple_of(3) {
            history.truth.lock().unwrap().write(&Write::pool_max_skew(1));
        }
        let mut hosts = HOSTS;
        history.rng.shuffle(&mut hosts);
        for (host, successor) in hosts.into_iter().zip(4..) {
            history.bustle().await;
            history.truth.lock().unwrap().kill(host);
            history.bustle().await;
            history.expect_growth().await;

            history.truth.lock().unwrap().pve.hosts.remove(host);
            history.bustle().await;
            history.expect_growth().await;
            history.truth.lock().unwrap().clear(host, successor, history.rng.bool());
        }
        history.expect_growth().await;
        let mut truth = history.truth.lock().unwrap();
        let mut groups = truth.of_host_groups("machinedeployments");
        let leftover = groups
            .find(|group| HOSTS.contains(&host_of(group).unwrap()))
            .map(Object::name);
        // With no other group, it is what remembers the template's name.
        let has_an_image = truth.living_hosts().iter().any(|host| truth.could_clone_to(host));
        assert_eq!(
            leftover.filter(|_| has_an_image),
            None,
            "a retired host's group is left"
        );
        drop(groups);
        std::mem::take(&mut truth.judge.seen)
    }

    /// A few things happen, over a network that loses requests.
    async fn bustle(&mut self) {
        self.truth.lock().unwrap().faulty = true;
        for _ in 0..self.rng.u8(0..4) {
            match self.rng.u8(0..5) {
                0..2 => self.restart(),
                2 => {
                    let mut truth = self.truth.lock().unwrap();
                    truth.judge.saw("further edit");
                    truth.write(&Write::pool_version(&format!("v1.35.{}", self.rng.u8(0..3))));
                }
                3 => self.begin_trouble(),
                _ => self.wait().await,
            }
            let pause = Duration::from_millis(self.rng.u64(0..1500));
            self.pass(pause).await;
            self.replicas[0].refresh();
        }
    }

    /// The group that cluster-autoscaler is offered a node in, on one host.
    fn offer_on(&self, host: &str) -> Option<String> {
        let snapshot = self.replicas[0].cache.snapshot();
        let mut groups = snapshot.groups.iter();
        let offering = groups.find(|group| group.hosts == [host.into()] && group.max_size() > group.target());
        offering.map(|group| group.name().to_owned())
    }

    async fn expect_growth(&mut self) {
        self.truth.lock().unwrap().faulty = false;
        self.wait().await;
        let hosts = self.truth.lock().unwrap().living_hosts();
        let is_as_it_should_be = |history: &Self| {
            let could_clone_to = |host| history.truth.lock().unwrap().could_clone_to(host);
            hosts
                .iter()
                .all(|host| history.offer_on(host).is_some() == could_clone_to(host))
        };
        for round in 0.. {
            self.scan_and_wait(15).await;
            if round >= 2 && is_as_it_should_be(self) {
                break;
            }
            let offers = Vec::from_iter(hosts.iter().map(|host| (host, self.offer_on(host))));
            assert!(round < 30, "it offers {offers:?}; {:?}", self.replicas[0].problems());
        }

        // One of those offers is taken up, and has to give a running VM.
        let offers = hosts.iter().filter_map(|host| Some((host, self.offer_on(host)?)));
        let Some((host, group)) = self.rng.clone().choice(Vec::from_iter(offers)) else {
            return self.truth.lock().unwrap().judge.saw("pool with no image left");
        };
        let running = |history: &Self| {
            let truth = history.truth.lock().unwrap();
            let guests = truth.pve.on(host).map(|(_, guest)| guest);
            let running = guests.filter(|guest| guest.name.starts_with(&group) && guest.started.is_some());
            Vec::from_iter(running.map(|guest| guest.name.clone()))
        };
        let before = running(self);
        for round in 0.. {
            assert!(round < 5, "{group} made no VM; {:?}", self.replicas[0].problems());
            // An increase is refused in the seconds in which a VMID is being freed.
            self.increase(&group);
            self.scan_and_wait(15).await;
            if running(self).iter().any(|name| !before.contains(name)) {
                break;
            }
        }
        let mut truth = self.truth.lock().unwrap();
        let has_lost_the_original = !truth.living_hosts().iter().any(|host| host == HOSTS[0]);
        truth.judge.saw(if has_lost_the_original {
            "growth from a copy"
        } else {
            "growth"
        });
    }
}

#[test]
fn loss_histories_grow_wherever_a_vm_could_be_cloned() {
    let starts = LAYOUTS.map(Truth::with_templates);
    let history = |seed| History::of_losses(starts[seed as usize % starts.len()].clone(), seed);
    let hard_cases = [
        "growth from a copy",
        "pool with no image left",
        "Machine cleared",
        "Machine replaced",
        "restart",
    ];
    explore(8, history, &hard_cases);
}
