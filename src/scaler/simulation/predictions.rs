//! Holds each dry run's answer to what the provider then does.
//!
//! Each case puts random obstacles in the way, asks as the command would, and then lets the drain or the rebalancing run.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fastrand::Rng;
use serde_json::json;
use tokio::time;

use super::{History, Seen, Truth, explore, hosts::HOSTS, pools::STRATEGIES};
use crate::{
    lab::{
        kube::{Flavour, Object as _, Write},
        manifests::{CLUSTER, local_volume, volume},
        neighbours::cluster_of,
        pool::{REBALANCE, REPLACING, SOURCE, host_of},
    },
    model::{
        base::ids::HostName,
        observed::{
            inventory::Object,
            world::{Workload, World},
        },
        plan::{
            evacuation::{Departure, evacuate},
            moves, rebalance,
        },
        snapshot::Snapshot,
    },
    scaler::survey,
};

/// It has the most workers.
const CROWDED: &str = HOSTS[0];
const PAUSED: &str = "cluster.x-k8s.io/paused";

impl Truth {
    fn hinder(&mut self, rng: &mut Rng) {
        let (surge, unavailable) = STRATEGIES[rng.usize(0..STRATEGIES.len())];
        let strategy = json!({"spec": self.store.flavour.strategy(surge, unavailable)});
        self.write(&Write::patch("machinedeployments", SOURCE, strategy));
        for host in HOSTS {
            self.pve.leave_room_for(host, rng.u64(0..5));
        }
        for _ in 0..rng.u8(0..3) {
            let workers = self
                .of_host_groups("machines")
                .filter(|machine| host_of(machine) == Some(CROWDED));
            let worker = rng.choice(Vec::from_iter(workers)).unwrap().name().to_owned();
            let host = HOSTS[rng.usize(0..HOSTS.len())];
            let annotate = |group: &str, key: &str, value: &str| {
                Write::patch(
                    "machinedeployments",
                    group,
                    json!({"metadata": {"annotations": {key: value}}}),
                )
            };
            match rng.u8(0..9) {
                0 => self.write(&Write::create(local_volume(&worker))),
                1 => self.tie(&worker, CROWDED),
                2 => self
                    .pve
                    .guests
                    .values_mut()
                    .find(|guest| guest.name == worker)
                    .unwrap()
                    .set("protection", 1),
                3 => self.pve.host(HOSTS[rng.usize(0..2) * 2]).online = false,
                4 => self.declare(host, Some("cordoned")),
                5 => self.write(&annotate(SOURCE, PAUSED, "")),
                6 => self.write(&annotate(SOURCE, "pve-autoscaler/pool-max-per-host", "2")),
                7 => {
                    let mut groups = self.host_groups().into_iter();
                    let group = groups.find(|group| cluster_of(group) == CLUSTER && group.contains(host));
                    self.write(&annotate(&group.unwrap(), PAUSED, ""));
                }
                _ => self.write(&Write::create(pod(&worker, json!({"nodeSelector": {"zone": host}})))),
            }
        }
        self.reconcile_fully();
    }

    fn tie(&mut self, worker: &str, host: &str) {
        let driver = json!({"csi": {"driver": "csi.invalid", "volumeHandle": worker}});
        self.write(&Write::create(volume(
            worker,
            "topology.kubernetes.io/zone",
            host,
            driver,
        )));
        let volumes = json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": worker}}]});
        self.write(&Write::create(pod(worker, volumes)));
    }

    fn workers_by_host(&self) -> BTreeMap<HostName, u32> {
        let machines = || self.of_host_groups("machines");
        let on = |host: &str| machines().filter(|machine| host_of(machine) == Some(host)).count() as u32;
        HOSTS.map(|host| (host.into(), on(host))).into()
    }

    fn is_replacing(&self) -> bool {
        let mut groups = self.of_host_groups("machinedeployments");
        groups.any(|group| group["metadata"]["annotations"][REPLACING].is_string())
    }
}

fn pod(node: &str, mut spec: serde_json::Value) -> serde_json::Value {
    spec["nodeName"] = node.into();
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": node}, "spec": spec})
}

impl History {
    async fn of_a_prediction(truth: Truth, seed: u64) -> Seen {
        let mut history = Self::begin(truth, seed).await;
        history.truth.lock().unwrap().hinder(&mut history.rng);
        // For the polls to see it all.
        history.scan_both_and_wait(15).await;
        history.scan_both_and_wait(0).await;
        let before = history.truth.lock().unwrap().workers_by_host();
        let world = history.examine().await;

        let expected = if seed.is_multiple_of(3) {
            history.rebalance(world, before)
        } else {
            history.drain(world, before)
        };
        let mut quiet_rounds = 0;
        for _ in 0..60 {
            history.scan_both_and_wait(20).await;
            quiet_rounds = if history.truth.lock().unwrap().is_replacing() {
                0
            } else {
                quiet_rounds + 1
            };
            if quiet_rounds == 3 {
                break;
            }
        }
        let mut truth = history.truth.lock().unwrap();
        assert_eq!(truth.workers_by_host(), expected, "the dry run said otherwise");
        std::mem::take(&mut truth.judge.seen)
    }

    /// Reads the VMs and the pods as a command does, which leaves the provider's own notes as they were.
    async fn examine(&self) -> World {
        let replica = &self.replicas[0];
        let snapshot = replica.cache.snapshot();
        let members = Vec::from_iter(snapshot.groups.iter().flat_map(|group| &group.members));
        let vms = Vec::from_iter(
            members
                .iter()
                .filter_map(|member| member.vm_location(&snapshot.world.pve)),
        );
        replica.poller.reread_vms(&vms).await;
        survey(
            &replica.api,
            &replica.cache,
            members.into_iter().filter_map(moves::survey_target).collect(),
        )
        .await;
        let world = replica.cache.world();
        replica.cache.note(|notes| notes.surveys.clear());
        time::sleep(Duration::from_secs(45)).await;
        world
    }

    /// Returns how many workers the dry run leaves on each host.
    fn drain(&self, mut world: World, mut sizes: BTreeMap<HostName, u32>) -> BTreeMap<HostName, u32> {
        // The command has no watch in the workload cluster.
        let nodes = std::mem::take(&mut world.inventory.nodes);
        let volumes = std::mem::take(&mut world.inventory.volumes);
        let objects = nodes
            .values()
            .cloned()
            .map(Object::Node)
            .chain(volumes.values().cloned().map(Object::Volume));
        let workload = Workload {
            objects: objects.collect(),
            ..Workload::default()
        };
        world.workloads.insert(world.policy.cluster.clone(), Arc::new(workload));
        world.policy.every_cluster = true;

        let (evacuation, _) = evacuate(&world, &CROWDED.into(), Departure::Drain);
        let mut truth = self.truth.lock().unwrap();
        truth.trace(format_args!("PREDICTED {evacuation:?}"));
        truth
            .judge
            .saw(match (evacuation.fits(), evacuation.moved_to.is_empty()) {
                (true, _) => "drain that fits",
                (false, false) => "drain that strands some",
                (false, true) => "drain that strands all",
            });
        truth.declare(CROWDED, Some("draining"));
        sizes.insert(
            CROWDED.into(),
            evacuation.stranded.iter().map(|stranded| stranded.workers).sum(),
        );
        for (host, count) in evacuation.moved_to {
            *sizes.entry(host).or_default() += count;
        }
        sizes
    }

    fn rebalance(&self, world: World, mut sizes: BTreeMap<HostName, u32>) -> BTreeMap<HostName, u32> {
        let snapshot = Snapshot::build(world);
        let mut truth = self.truth.lock().unwrap();
        let plan = rebalance::plan(&snapshot, snapshot.pool(SOURCE).unwrap()).map(|(plan, _)| plan);
        truth.trace(format_args!("PREDICTED {plan:?}"));
        let Ok(plan) = plan else { return sizes };
        truth.judge.saw(if plan.moves.is_empty() {
            "rebalancing with no move"
        } else {
            "rebalancing"
        });
        let moves = BTreeMap::from_iter(plan.moves.iter().map(|planned| (&planned.machine, &planned.to)));
        let request = json!({"since": truth.now(), "moves": moves}).to_string();
        let patch = json!({"metadata": {"annotations": {REBALANCE: request}}});
        truth.write(&Write::patch("machinedeployments", SOURCE, patch));
        sizes.extend(plan.sizes);
        sizes
    }
}

#[test]
fn each_dry_run_says_what_then_happens() {
    let workers_of = |group: &str| match cluster_of(group) {
        CLUSTER if group.contains(CROWDED) => 4,
        CLUSTER if group.contains(HOSTS[2]) => 1,
        _ => 0,
    };
    let start = Truth::with_workers(Flavour::Current, workers_of);
    let hard_cases = [
        "drain that fits",
        "drain that strands some",
        "drain that strands all",
        "rebalancing",
        "rebalancing with no move",
    ];
    explore(30, |seed| History::of_a_prediction(start.clone(), seed), &hard_cases);
}
