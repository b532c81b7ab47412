//! The steps of a drain, and what the `drain` command makes of them.

use serde_json::json;

use super::host_fixture::*;
use crate::model::{
    plan::{
        notices::{self, Edit},
        pool,
        replacement::{Effect, Next},
    },
    views::drain::{Occupancy, Progress},
};

fn plan(world: &World) -> Next {
    let snapshot = world.clone().with_newcomers_named().snapshot();
    pool::next_in(&snapshot, snapshot.pool(POOL).map(|_| POOL))
}

pub fn next(world: &World) -> String {
    let step = match plan(world) {
        Next::Done => return "done".to_owned(),
        Next::Wait(waiting) => return format!("wait for {}", waiting.reason),
        Next::Step(step) => step,
    };
    let verb = match &step.effect {
        Effect::AddOne => "add",
        Effect::RecordOnly => "record",
        Effect::Remove(removal) if removal.machines.is_empty() => "cancel",
        Effect::Remove(_) => "remove",
    };
    format!(
        "{verb} on {}",
        world.snapshot().group(&step.group).unwrap().hosts.join(",")
    )
}

fn take_step(world: &mut World) {
    *world = world.clone().with_newcomers_named();
    let Next::Step(step) = plan(world) else {
        panic!("there is no step, only: {}", next(world))
    };
    world.write_step(*step);
}

/// Cluster API makes the Machine that was added on `pv2`.
fn arrive(world: &mut World, stage: Stage) {
    world.add_machine(&world.on("pv2"), stage);
    world.machine(&world.first_on("pv2")).meta.created = NOW;
}

fn draining_a_pool(size: u32) -> World {
    let mut world = World::with_a_pool([size, 0]).surveyed();
    world.drain("pv1");
    world
}

const ADD: &str = "add on pv2";

#[test]
fn a_worker_is_given_a_replacement_only_if_it_can_go_and_has_somewhere_to() {
    check(
        &draining_a_pool(1),
        next,
        &[
            ("draining", |_| {}, ADD),
            ("only cordoned", |w| w.declare("pv1", "cordoned"), "done"),
            ("a state that cannot be read", |w| w.declare("pv1", "drian"), "done"),
            ("a pool at its maximum", |w| w.annotate(POOL, MAX_SIZE, "1"), ADD),
            ("every host draining", |w| w.drain("pv2"), "wait for host"),
            (
                "the other host cordoned",
                |w| w.declare("pv2", "cordoned"),
                "wait for room",
            ),
            ("the other host full", |w| w.leave("pv2", gib(1)), "wait for room"),
            (
                "no address but its own, though maxUnavailable would let it go first",
                |w| {
                    w.ip_pool().addresses = Some(AddressCounts { total: 1, free: 0 });
                    w.deployment(POOL).strategy.unavailable = Amount::Count(1);
                },
                "wait for room",
            ),
            (
                "a maxSurge of 0",
                |w| {
                    let strategy = &mut w.deployment(POOL).strategy;
                    (strategy.surge, strategy.unavailable) = (Amount::Count(0), Amount::Count(1));
                },
                ADD,
            ),
            (
                "two hosts draining",
                |w| {
                    w.add_host("pv3", 103);
                    w.make_host_groups();
                    w.drain("pv2");
                },
                "add on pv3",
            ),
            ("a volume on that host", |w| w.tie(&w.first_on("pv1")), "wait for host"),
            (
                "a local volume with no pod",
                |w| {
                    w.store_data_on(&w.first_on("pv1"));
                },
                "wait for kept",
            ),
            ("a protected VM", |w| w.vm_state(1001).protected = true, "wait for kept"),
            (
                "pods that cannot be looked at",
                |w| w.note_survey(&w.first_on("pv1"), Err("403".into())),
                "wait for hold",
            ),
            ("its host offline", |w| w.set_offline("pv1"), "wait for hold"),
        ],
    );
}

#[test]
fn it_goes_only_once_its_replacement_is_ready_and_the_drain_still_stands() {
    let mut start = draining_a_pool(2);
    take_step(&mut start);
    check(
        &start,
        next,
        &[
            ("no Machine yet", |_| {}, "wait for node"),
            ("no Node yet", |w| arrive(w, Stage::Running), "wait for node"),
            ("ready", |w| arrive(w, Stage::Joined), "remove on pv1"),
            (
                "ready, and a volume has come since",
                |w| {
                    arrive(w, Stage::Joined);
                    (1..=2).for_each(|number| w.tie(&format!("{}-{number}", w.on("pv1"))));
                },
                "wait for host",
            ),
            ("uncordoned before the Machine", World::uncordon_all, "cancel on pv2"),
            (
                "uncordoned before the Node",
                |w| {
                    arrive(w, Stage::Running);
                    w.uncordon_all();
                },
                "remove on pv2",
            ),
            (
                "uncordoned after it, so that both stay",
                |w| {
                    arrive(w, Stage::Joined);
                    w.uncordon_all();
                },
                "record on pv2",
            ),
        ],
    );
}

#[test]
fn hand_made_groups_take_each_others_workers_if_their_nodes_look_the_same() {
    fn label(world: &mut World, values: [&str; 2]) {
        for (group, value) in ["a", "b"].into_iter().zip(values) {
            world.deployment(group).machine_labels = labels(&[("node.cluster.x-k8s.io/kind", value)]);
        }
    }
    let mut start = World::with_look_alikes(1).surveyed();
    start.drain("pv1");
    let stays = "wait for host";
    check(
        &start,
        next,
        &[
            ("alike", |_| {}, ADD),
            ("a label that names the host", |w| label(w, ["on-pv1", "on-pv2"]), ADD),
            ("another role", |w| label(w, ["web", "database"]), stays),
            ("another size", |w| w.spec("b").memory = Some(gib(4)), stays),
            (
                "a taint",
                |w| {
                    w.annotate(
                        "b",
                        "capacity.cluster-autoscaler.kubernetes.io/taints",
                        "gpu=yes:NoSchedule",
                    )
                },
                stays,
            ),
            ("another version", |w| w.begin_rollout("b"), stays),
            (
                "it may use the draining host too",
                |w| w.spec("b").hosts = HostChoice::Allowed(vec!["pv1".into(), "pv2".into()]),
                stays,
            ),
            (
                "at its maximum",
                |w| {
                    w.grow("b", Stage::Joined);
                    w.annotate("b", MAX_SIZE, "1");
                },
                "wait for room",
            ),
        ],
    );
}

/// Writes the notices that are due, as a provider that is acting does.
pub fn notify(world: &mut World) -> usize {
    let snapshot = world.snapshot();
    let edits = notices::plan(&snapshot);
    for (group, edit) in &edits {
        let annotations = &mut world.deployment(group.name()).annotations;
        match edit {
            Edit::Notify { notice, .. } => annotations.insert(DRAINING.into(), json!(notice).to_string()),
            Edit::Request(request) => annotations.insert(REBALANCE.into(), json!(request).to_string()),
            Edit::Remove(key) => annotations.remove(*key),
        };
    }
    edits.len()
}

#[test]
fn a_notice_is_written_when_it_is_news_or_a_minute_old_and_removed_at_the_end() {
    let mut start = draining_a_pool(1);
    assert_eq!(notify(&mut start), 1);
    check(
        &start,
        |world| notify(&mut world.clone()),
        &[
            ("nothing new", |_| {}, 0),
            ("a minute on", |w| w.now += NOTICE_RENEWAL, 1),
            ("a worker stays", |w| w.tie(&w.first_on("pv1")), 1),
            ("uncordoned", World::uncordon_all, 1),
            (
                "in a dry run",
                |w| {
                    w.uncordon_all();
                    w.policy.dry_run = true;
                },
                0,
            ),
        ],
    );
}

#[test]
fn the_command_learns_why_a_worker_is_still_there() {
    fn acting(world: &mut World, edit: fn(&mut World)) {
        edit(world);
        notify(world);
    }
    let cases: [Case<(Progress, &str)>; 7] = [
        ("no notice", |_| {}, (Progress::Unnoticed, "is not acting")),
        (
            "a notice that has lapsed",
            |w| {
                notify(w);
                w.now += NOTICE_LIFETIME;
            },
            (Progress::Unnoticed, "is not acting"),
        ),
        ("in line", |w| acting(w, |_| {}), (Progress::Moving, "in line")),
        ("under way", |w| acting(w, take_step), (Progress::Moving, "on its way")),
        (
            "no room",
            |w| acting(w, |w| w.leave("pv2", gib(1))),
            (Progress::Waiting, "reservable-memory"),
        ),
        (
            "a volume",
            |w| acting(w, |w| w.tie(&w.first_on("pv1"))),
            (Progress::Staying, "pod shop/db"),
        ),
        (
            "every host",
            |w| w.drain("pv2"),
            (Progress::Staying, "cannot avoid the host"),
        ),
    ];
    for (case, edit, (progress, phrase)) in cases {
        let mut world = draining_a_pool(1);
        edit(&mut world);
        let worker = Occupancy::of(&world.snapshot(), &"pv1".into()).workers.remove(0);
        assert!(
            worker.progress == progress && worker.detail.contains(phrase),
            "{case}: {worker:?}"
        );
    }
}

#[test]
fn a_host_is_safe_to_reboot_only_if_nothing_stays_and_all_of_it_can_be_seen() {
    let is_safe = |world: &World| Occupancy::of(&world.snapshot(), &"pv1".into()).what_stays().is_empty();
    check(
        &draining_a_pool(0),
        is_safe,
        &[
            ("empty", |_| {}, true),
            ("a stopped guest", |w| w.leave("pv1", gib(1)), true),
            (
                "a running guest",
                |w| {
                    w.add_guest(
                        "pv1",
                        500,
                        Guest {
                            running: true,
                            ..Guest::default()
                        },
                    )
                },
                false,
            ),
            ("a worker", |w| w.grow(&w.on("pv1"), Stage::Joined), false),
            (
                "a control plane",
                |w| {
                    w.grow(&w.on("pv1"), Stage::Joined);
                    w.machine(&w.first_on("pv1")).control_plane = true;
                },
                false,
            ),
            (
                "a worker that was migrated there",
                |w| {
                    w.grow(&w.on("pv2"), Stage::Joined);
                    w.migrate(1001, "pv1");
                },
                false,
            ),
            ("a replica with no VM yet", |w| w.scale(&w.on("pv1"), 1), false),
            ("a token that misses guests", |w| w.revoke("VM.Audit"), false),
            (
                "a reading that failed",
                |w| w.readings("pv1").usage.record(NOW, Err(pve_error(ErrorKind::Other))),
                false,
            ),
        ],
    );
}
