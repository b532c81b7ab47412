//! Which Machines `rebalance` names, and what the provider does with its request.

use serde_json::json;

use super::{
    host_fixture::*,
    moves::{next, notify},
};
use crate::model::plan::rebalance;

/// How many Machines move, and how many each host then has. Or why none does.
fn outcome(world: &World) -> String {
    let snapshot = world.snapshot();
    match rebalance::plan(&snapshot, snapshot.pool(POOL).unwrap()) {
        Ok((plan, _)) => format!("{} to {:?}", plan.moves.len(), Vec::from_iter(plan.sizes.values())),
        Err(why) => why,
    }
}

fn on_each_of_pv1(world: &mut World, edit: fn(&mut World, &str)) {
    (1..=5).for_each(|number| edit(world, &format!("{}-{number}", world.on("pv1"))));
}

#[test]
fn it_evens_the_hosts_out_with_the_fewest_moves() {
    let none = "0 to [5, 0]";
    check(
        &World::with_a_pool([5, 0]).surveyed(),
        outcome,
        &[
            ("five and none", |_| {}, "2 to [3, 2]"),
            (
                "five and four",
                |w| (0..4).for_each(|_| w.grow(&w.on("pv2"), Stage::Joined)),
                "0 to [5, 4]",
            ),
            ("room for one", |w| w.leave("pv2", gib(3)), "1 to [4, 1]"),
            (
                "one at most on a host",
                |w| w.annotate(POOL, POOL_MAX_PER_HOST, "1"),
                "1 to [4, 1]",
            ),
            ("still cordoned", |w| w.declare("pv2", "cordoned"), none),
            ("volumes", |w| on_each_of_pv1(w, World::tie), none),
            (
                "local volumes with no pod",
                |w| {
                    on_each_of_pv1(w, |w, name| {
                        w.add_volume(name, &[&format!("{HOSTNAME}={name}")]);
                    })
                },
                none,
            ),
            (
                "scale-down-disabled",
                |w| {
                    on_each_of_pv1(w, |w, name| {
                        w.node(name).scale_down_annotation = ScaleDownAnnotation::Foreign { disables: true }
                    })
                },
                none,
            ),
            (
                "pods that are not safe to evict",
                |w| {
                    on_each_of_pv1(w, |w, name| {
                        w.add_pod(name, |pod| pod.is_unevictable = true);
                    })
                },
                none,
            ),
            (
                "during an upgrade",
                World::begin_upgrade,
                "pool workers is being upgraded; try again when that is over",
            ),
            (
                "in which all are kept",
                |w| {
                    on_each_of_pv1(w, |w, name| {
                        w.add_volume(name, &[&format!("{HOSTNAME}={name}")]);
                    });
                    w.begin_upgrade();
                },
                none,
            ),
        ],
    );
}

#[test]
fn it_works_right_after_a_drain_and_its_uncordon() {
    let mut world = World::with_a_pool([4, 0]).surveyed();
    let record = &mut world.deployment(&world.on("pv1")).replacements;
    *record = record.with_move(&"deleted-just-now".into(), NOW);
    assert_eq!(outcome(&world), "2 to [2, 2]");

    // The provider sees the request before it sees the uncordon.
    world.declare("pv2", "cordoned");
    for (seconds, edits) in [(1, 0), (60, 1)] {
        let request = json!({"since": ago(seconds), "moves": {world.first_on("pv1"): "pv2"}});
        world.annotate(POOL, REBALANCE, &request.to_string());
        assert_eq!(notify(&mut world), edits, "after {seconds} s");
    }
}

#[test]
fn the_sources_own_machines_all_move() {
    let mut world = World::with_a_pool([0, 0]);
    (0..4).for_each(|_| world.grow(POOL, Stage::Joined));
    assert_eq!(outcome(&world.clone().surveyed()), "4 to [2, 2]");
    world.annotate(POOL, POOL_MAX_PER_HOST, "2");
    assert_eq!(outcome(&world.surveyed()), "4 to [2, 2]");
}

fn ended() -> World {
    let mut world = World::with_a_pool([2, 1]).surveyed();
    world.deployment(POOL).annotations.remove(POOL_HOSTS);
    world
}

#[test]
fn the_workers_of_an_ended_pool_go_back_to_its_source() {
    check(
        &ended(),
        outcome,
        &[
            ("all", |_| {}, "3 to [3]"),
            ("within its maximum", |w| w.annotate(POOL, MAX_SIZE, "2"), "2 to [2, 1]"),
            (
                "it is no group",
                |w| w.deployment(POOL).annotations.clear(),
                "pool workers has ended, and its workers can only go to a MachineDeployment workers that has the \
                 annotation cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size",
            ),
        ],
    );
}

#[test]
fn an_ended_pool_is_pointed_to_rebalance_and_not_to_a_deletion() {
    let snapshot = ended().snapshot();
    let fix = &snapshot.cluster_problems[0].fix;
    assert!(
        fix.contains("pve-autoscaler rebalance workers") && !fix.contains("delete"),
        "{fix}"
    );
}

#[test]
fn the_provider_moves_only_what_a_recent_request_names() {
    fn request(world: &mut World, machine: &str, hours_ago: u64) {
        let request = json!({"since": ago(hours_ago * 3600), "moves": {machine: "pv2"}});
        world.annotate(POOL, REBALANCE, &request.to_string());
    }
    check(
        &World::with_a_pool([3, 0]).surveyed(),
        next,
        &[
            ("no request", |_| {}, "done"),
            ("a request", |w| request(w, &w.first_on("pv1"), 0), "add on pv2"),
            ("its Machine has gone", |w| request(w, "gone", 0), "done"),
            ("six hours old", |w| request(w, &w.first_on("pv1"), 6), "done"),
            ("unreadable", |w| w.annotate(POOL, REBALANCE, "yes"), "done"),
            (
                "the host was closed since",
                |w| {
                    request(w, &w.first_on("pv1"), 0);
                    w.declare("pv2", "cordoned");
                },
                "done",
            ),
        ],
    );
}
