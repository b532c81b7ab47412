//! The answers of `plan`, and the check that comes before a drain.

use proptest::prelude::*;

use super::{host_fixture::*, seeded, spread};
use crate::model::{
    plan::{
        evacuation::{Departure, evacuate},
        fitting::VmSize,
    },
    views::planning::{Answer, Question},
};

/// Two workers on `pv1`, and room for three more on each host.
fn with_room_for_three_each() -> World {
    let mut world = World::with_a_pool([2, 0]);
    world.leave("pv1", gib(7));
    world.leave("pv2", gib(7));
    world
}

/// How many fit, and how many of those the pool's sizes allow.
fn room(world: &World, question: &Question) -> [u32; 2] {
    let room = Answer::new(world, question).room.remove(0);
    [room.fits, room.allowed]
}

#[test]
fn it_counts_what_fits_in_all() {
    check(
        &with_room_for_three_each(),
        |world| room(world, &Question::default()),
        &[
            ("each host's room", |_| {}, [6, 6]),
            ("a maximum", |w| w.annotate(POOL, MAX_SIZE, "3"), [6, 1]),
            (
                "addresses that the hosts share",
                |w| w.ip_pool().addresses = Some(AddressCounts { total: 50, free: 4 }),
                [4, 4],
            ),
            ("a cordoned host", |w| w.declare("pv2", "cordoned"), [3, 3]),
            ("a replica on its way", |w| w.scale(&w.on("pv2"), 1), [5, 5]),
        ],
    );
}

#[test]
fn before_installation_it_counts_the_groups_that_a_pool_will_have() {
    let mut world = World::with_a_source();
    world.annotate(POOL, POOL_HOSTS, "*");
    world.leave("pv1", gib(7));
    world.leave("pv2", gib(7));
    assert_eq!(room(&world, &Question::default()), [6, 6]);
}

#[test]
fn a_drain_strands_each_worker_that_the_planner_would_not_move() {
    fn under_flux(world: &mut World) {
        let flux = FieldManager {
            name: "kustomize-controller".into(),
            applies: true,
        };
        world.deployment(&world.on("pv1")).replica_managers = vec![flux];
    }
    let stranded = |world: &World| {
        let (evacuation, _) = evacuate(world, &"pv1".into(), Departure::Drain);
        let reasons = String::from_iter(evacuation.stranded.iter().map(|stranded| stranded.reasons.concat()));
        let cause = ["tied", "offline", "paused", "kustomize-controller"]
            .into_iter()
            .find(|cause| reasons.contains(cause));
        (
            evacuation.stranded.iter().map(|stranded| stranded.workers).sum::<u32>(),
            cause,
        )
    };
    check(
        &with_room_for_three_each().surveyed(),
        stranded,
        &[
            ("nothing in the way", |_| {}, (0, None)),
            ("a tied volume", |w| w.tie(&w.first_on("pv1")), (1, Some("tied"))),
            ("an offline host", |w| w.set_offline("pv1"), (2, Some("offline"))),
            (
                "a paused group",
                |w| w.deployment(&w.on("pv1")).paused = true,
                (2, Some("paused")),
            ),
            (
                "a paused source",
                |w| w.deployment(POOL).paused = true,
                (2, Some("paused")),
            ),
            ("replicas that Flux owns", under_flux, (2, Some("kustomize-controller"))),
            (
                "a backup's lock, which passes",
                |w| w.row(1001).lock = Some("backup".into()),
                (0, None),
            ),
        ],
    );
}

#[test]
fn it_answers_for_another_size_or_without_a_host() {
    let sized = |vcpus, memory| Question {
        size: VmSize { vcpus, memory },
        ..Question::default()
    };
    let without = |host: &str| Question {
        without_host: Some(host.into()),
        ..Question::default()
    };
    for (question, fits) in [
        (sized(None, Some(gib(3))), 4),
        (sized(None, Some(gib(8))), 0),
        (sized(Some(9), None), 0),
        (without("pv1"), 1),
        (without("pv2"), 3),
    ] {
        assert_eq!(room(&with_room_for_three_each(), &question)[0], fits, "{question:?}");
    }
}

#[test]
fn a_drained_worker_gives_its_address_back_and_a_lost_one_does_not() {
    let moved = |world: &World| {
        [Departure::Drain, Departure::Loss].map(|departure| {
            let (evacuation, _) = evacuate(world, &"pv1".into(), departure);
            let stranded: u32 = evacuation.stranded.iter().map(|stranded| stranded.workers).sum();
            assert_eq!(evacuation.moved_to.values().sum::<u32>() + stranded, 2);
            2 - stranded
        })
    };
    check(
        &with_room_for_three_each(),
        moved,
        &[
            ("room for both", |_| {}, [2, 2]),
            ("room for one", |w| w.leave("pv2", gib(3)), [1, 1]),
            (
                "one free address",
                |w| w.ip_pool().addresses = Some(AddressCounts { total: 50, free: 1 }),
                [2, 1],
            ),
            (
                "one at most on a host",
                |w| w.annotate(POOL, POOL_MAX_PER_HOST, "1"),
                [1, 1],
            ),
            ("the other host is draining", |w| w.drain("pv2"), [0, 0]),
            (
                "a host that drains already takes the room first",
                |w| {
                    w.add_host("pv3", 103);
                    w.make_host_groups();
                    (0..2).for_each(|_| w.grow(&w.on("pv3"), Stage::Joined));
                    w.drain("pv3");
                },
                [1, 1],
            ),
        ],
    );
}

proptest! {
    #![proptest_config(seeded(24))]

    /// Among all hosts a loss is worked out on a snapshot that is shared, and alone on one of its own.
    #[test]
    fn each_loss_comes_out_as_if_it_were_asked_about_alone(
        hosts in proptest::collection::vec((0..4u32, 1..9u64), 3..6),
        addresses in 0..8i64,
        most_per_host in 3..6u32,
    ) {
        let (sizes, room): (Vec<_>, Vec<_>) = hosts.into_iter().unzip();
        let mut world = spread::pool_of(&sizes);
        for (index, room) in room.into_iter().enumerate() {
            world.leave(&spread::host(index), gib(room));
        }
        world.ip_pool().addresses = Some(AddressCounts { total: 50, free: addresses });
        world.annotate(POOL, POOL_MAX_PER_HOST, &most_per_host.to_string());

        for among_all in Answer::new(&world, &Question::default()).losses {
            let question = Question { without_host: Some(among_all.host.clone()), ..Question::default() };
            let alone = Answer::new(&world, &question).losses.remove(0);
            prop_assert_eq!(among_all.evacuation, alone.evacuation, "{}", alone.host);
        }
    }
}
