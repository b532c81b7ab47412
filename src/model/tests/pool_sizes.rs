//! One minimum and one maximum for a whole pool, and how groups join it and leave it.

use super::{
    fixture::{Stage::Joined, *},
    pool_fixture::*,
};
use crate::model::{groups::holds::HoldReason, observed::notes::Duty};

fn of_hosts(world: &World, figure: fn(&NodeGroup) -> u32) -> [u32; 2] {
    ["pv1", "pv2"].map(|host| figure(&world.group(&world.on(host))))
}

fn sizes(group: &NodeGroup) -> [u32; 3] {
    [group.min_size(), group.target(), group.max_size()]
}

#[test]
fn the_maximum_is_one_budget_for_every_group() {
    let mut start = World::with_a_pool([3, 1]);
    start.annotate(POOL, MAX_SIZE, "7");
    check(
        &start,
        |world| of_hosts(world, |group| group.headroom),
        &[
            ("either host can have all that is left", |_| {}, [3, 3]),
            ("the source's Machines count", |w| w.grow(POOL, Joined), [2, 2]),
            (
                "so do those of a hand-made member",
                |w| {
                    w.add_group("mine", &["pv1"]);
                    w.deployment("mine").labels = labels(&[(POOL_LABEL, POOL)]);
                    w.grow("mine", Joined);
                },
                [2, 2],
            ),
            ("and outdated ones", World::begin_upgrade, [3, 3]),
            (
                "a limit for each host",
                |w| w.annotate(POOL, POOL_MAX_PER_HOST, "3"),
                [0, 2],
            ),
            (
                "which outdated Machines count against",
                |w| {
                    w.annotate(POOL, POOL_MAX_PER_HOST, "3");
                    w.begin_upgrade();
                },
                [0, 2],
            ),
            (
                "and so do the source's, where they run",
                |w| {
                    w.annotate(POOL, POOL_MAX_PER_HOST, "3");
                    w.grow(POOL, Joined);
                    w.migrate(1005, "pv2");
                },
                [0, 1],
            ),
            ("a paused source", |w| w.deployment(POOL).paused = true, [0, 0]),
        ],
    );
    assert_eq!(
        of_hosts(&start, |group| group.offered).iter().sum::<u32>(),
        3,
        "one scan cannot overshoot"
    );
}

#[test]
fn machines_on_an_offline_host_do_not_count_against_the_maximum() {
    let mut world = World::with_a_pool([1, 3]);
    world.annotate(POOL, MAX_SIZE, "4");
    assert_eq!(world.group(&world.on("pv1")).headroom, 0);
    world.set_offline("pv2");
    assert_eq!(world.group(&world.on("pv1")).headroom, 3);
}

#[test]
fn the_minimum_is_spread_by_where_nodes_are_and_where_they_fit() {
    let mut start = World::with_a_pool([0, 0]);
    start.annotate(POOL, MIN_SIZE, "4");
    check(
        &start,
        |world| of_hosts(world, NodeGroup::min_size),
        &[
            ("evenly", |_| {}, [2, 2]),
            ("an odd one", |w| w.annotate(POOL, MIN_SIZE, "3"), [2, 1]),
            ("one host has room for one", |w| w.leave("pv1", gib(3)), [1, 3]),
            (
                "one host has them all already",
                |w| (0..4).for_each(|_| w.grow(&w.on("pv2"), Joined)),
                [0, 4],
            ),
            (
                "a move from there has claimed its room",
                |w| {
                    (0..4).for_each(|_| w.grow(&w.on("pv2"), Joined));
                    w.claimed_replicas.insert(key(&w.on("pv1")), 1);
                },
                [0, 3],
            ),
            (
                "the source has three on the first",
                |w| (0..3).for_each(|_| w.grow(POOL, Joined)),
                [0, 1],
            ),
            (
                "a further host's group is being made",
                |w| w.add_host("pv3", 103),
                [0, 0],
            ),
        ],
    );
}

/// cluster-autoscaler forgets that a node is idle whenever its group is at its minimum.
#[test]
fn the_floors_stay_put_while_idle_nodes_go() {
    let floors = |sizes, scans| {
        let mut world = World::with_a_pool(sizes);
        world.annotate(POOL, MIN_SIZE, "3");
        world.autoscaler.scans = scans;
        of_hosts(&world, NodeGroup::min_size)
    };
    for (scan, sizes) in (0..).zip([[4, 4], [4, 3], [2, 3], [2, 2], [2, 1]]) {
        assert_eq!(floors(sizes, scan), [2, 1], "{sizes:?}");
    }
}

#[test]
fn the_source_grows_only_if_its_host_groups_cannot_be_made() {
    let mut start = World::with_a_source();
    start.grow(POOL, Joined);
    start.annotate(POOL, MIN_SIZE, "4");
    check(
        &start,
        |world| sizes(&world.group(POOL)),
        &[
            ("they are being made", |_| {}, [1, 1, 1]),
            ("they exist", World::make_host_groups, [1, 1, 1]),
            (
                "they are refused",
                |w| drop(w.notes.failures.insert(Duty::HostGroups(POOL.into()), "no".into())),
                [4, 1, 12],
            ),
            ("no host is meant", |w| w.annotate(POOL, POOL_HOSTS, "none"), [4, 1, 12]),
            ("a dry run", |w| w.policy.dry_run = true, [1, 1, 12]),
        ],
    );
}

#[test]
fn a_source_whose_replicas_another_manager_applies_is_held() {
    let mut world = World::with_a_pool([0, 0]);
    world.grow(POOL, Joined);
    world.deployment(POOL).replica_managers = vec![FieldManager {
        name: "kustomize-controller".into(),
        applies: true,
    }];
    assert!(world.group(POOL).is_held_for(HoldReason::Contested));
    assert!(!world.group(&world.on("pv1")).is_held());
}

#[test]
fn without_its_annotation_a_pool_keeps_its_machines_and_only_shrinks() {
    let mut world = World::with_a_pool([2, 0]);
    world.annotate(POOL, MIN_SIZE, "2");
    let group = world.on("pv1");
    world.deployment(POOL).annotations.remove(POOL_HOSTS);
    assert_eq!(sizes(&world.group(&group)), [0, 2, 2]);
    let snapshot = world.snapshot();
    let [problem] = &snapshot.cluster_problems[..] else {
        panic!("{:?}", snapshot.cluster_problems)
    };
    assert_eq!(problem.code.into_str(), "pool-abandoned");
}
