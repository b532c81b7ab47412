//! A pool's workers over its hosts: where we put them, when we move them unasked, and what is said of a pile.

use proptest::{prelude::*, strategy::Strategy};
use serde_json::json;

use super::{host_fixture::*, moves::notify, seeded};
use crate::model::{
    groups::problems::ProblemCode,
    plan::{
        chores::{Chore, chores},
        pool, rebalance,
        replacement::{Effect, Next},
        skew,
    },
};

pub fn host(index: usize) -> String {
    format!("pv{}", index + 1)
}

/// The later a host, the more memory it has.
pub fn pool_of(sizes: &[u32]) -> World {
    let mut world = World::with_a_source();
    world.annotate(POOL, MAX_SIZE, "100");
    (2..sizes.len()).for_each(|index| world.add_host(&host(index), 101 + index as u32));
    world.make_host_groups();
    for (index, size) in sizes.iter().enumerate() {
        world.usage(&host(index)).total = gib(30 + 4 * index as u64);
        let group = world.on(&host(index));
        (0..*size).for_each(|_| world.grow(&group, Stage::Joined));
    }
    world.surveyed()
}

/// Counted from PVE's own list.
fn sizes(world: &World) -> Vec<u32> {
    let workers = |host| world.pve.host(host).usage.get().unwrap().running().count() as u32;
    world.pve.host_names().map(workers).collect()
}

/// Plays the provider, and a Cluster API that does everything at once, until nothing is due.
///
/// Returns each worker that went to another host: the two hosts' positions, and every host's size just before.
fn come_to_rest(world: &mut World) -> Vec<(usize, usize, Vec<u32>)> {
    let mut moves = Vec::new();
    for _ in 0..500 {
        let snapshot = world.snapshot();
        let Next::Step(step) = pool::next_replacement(&snapshot, &snapshot.pools[0]) else {
            if notify(world) == 0 {
                return moves;
            }
            continue;
        };
        let group = snapshot.group(&step.group).unwrap();
        let position = |name: &HostName| world.pve.host_names().position(|host| host == name).unwrap();
        let old = step.subject.as_ref().map(|subject| subject.machines(&snapshot)[0]);
        match step.effect {
            Effect::RecordOnly => world.write_step(*step),
            Effect::AddOne => {
                let (from, to) = (
                    position(old.unwrap().host(&world.pve).unwrap()),
                    position(&group.hosts[0]),
                );
                moves.extend((from != to).then(|| (from, to, sizes(world))));
                world.write_step(*step);
                let name = world.add_new_machine(group.name());
                world.note_survey(&name, Ok(Vec::new()));
            }
            Effect::Remove(_) => {
                world.write_step(*step);
                world.destroy(old.unwrap().name());
                world.deployment(group.name()).pending_removals = PendingRemovals::default();
            }
        }
    }
    panic!("it never comes to rest, and is at {:?}", sizes(world));
}

fn at_rest(world: &World) -> Vec<u32> {
    let mut world = world.clone();
    come_to_rest(&mut world);
    sizes(&world)
}

#[test]
fn a_worker_that_leaves_its_host_goes_to_the_emptiest() {
    check(
        &pool_of(&[6, 1, 2, 2, 4]),
        at_rest,
        &[
            ("a drain", |w| w.drain("pv1"), vec![0, 3, 4, 4, 4]),
            (
                "an upgrade, off a host with no room even for the first",
                |w| {
                    w.policy
                        .hosts
                        .entry("pv1".into())
                        .or_insert(w.policy.defaults.clone())
                        .paused = true;
                    w.begin_upgrade();
                },
                vec![0, 3, 4, 4, 4],
            ),
            (
                "the emptiest is full",
                |w| {
                    w.leave("pv2", gib(1));
                    w.drain("pv1");
                },
                vec![0, 1, 4, 5, 5],
            ),
            (
                "a migrated worker is upgraded where it runs",
                |w| {
                    w.migrate(1001, "pv2");
                    w.proxmox_machine(&w.first_on("pv1")).host = Some("pv2".into());
                    w.begin_upgrade();
                },
                vec![5, 2, 2, 2, 4],
            ),
        ],
    );
}

fn skewed() -> World {
    let mut world = pool_of(&[5, 0, 1]);
    world.annotate(POOL, POOL_MAX_SKEW, "1");
    world
}

fn on_each_of_pv1(world: &mut World, edit: fn(&mut World, &str)) {
    (1..=5).for_each(|number| edit(world, &format!("{}-{number}", world.on("pv1"))));
}

#[test]
fn pool_max_skew_moves_workers_until_it_holds_or_none_can_go() {
    check(
        &skewed(),
        at_rest,
        &[
            ("one", |_| {}, vec![2, 2, 2]),
            ("three", |w| w.annotate(POOL, POOL_MAX_SKEW, "3"), vec![4, 1, 1]),
            ("none", |w| w.annotate(POOL, POOL_MAX_SKEW, ""), vec![5, 0, 1]),
            (
                "zero is refused",
                |w| w.annotate(POOL, POOL_MAX_SKEW, "0"),
                vec![5, 0, 1],
            ),
            ("a cordoned host", |w| w.declare("pv2", "cordoned"), vec![3, 0, 3]),
            ("a host with room for one", |w| w.leave("pv2", gib(3)), vec![3, 1, 2]),
            ("a lost host", |w| w.set_offline("pv3"), vec![3, 2, 1]),
            ("tied volumes", |w| on_each_of_pv1(w, World::tie), vec![5, 0, 1]),
            (
                "pods that are spread over zones",
                |w| on_each_of_pv1(w, |w, name| w.add_pod(name, |pod| pod.minds_other_pods_zones = true)),
                vec![5, 0, 1],
            ),
        ],
    );
}

#[test]
fn it_begins_a_move_only_while_nothing_else_is_under_way() {
    let begins = |world: &World| {
        let snapshot = world.snapshot();
        skew::next_move(&snapshot, &snapshot.pools[0]).is_some()
    };
    check(
        &skewed(),
        begins,
        &[
            ("at rest", |_| {}, true),
            ("a scale-up", |w| w.scale(&w.on("pv3"), 2), false),
            (
                "a Machine that is booting",
                |w| w.grow(&w.on("pv3"), Stage::Running),
                false,
            ),
            (
                "a scale-down",
                |w| w.begin_removal(&w.on("pv3"), &w.first_on("pv3")),
                false,
            ),
            (
                "a Node that is unneeded",
                |w| w.node(&w.first_on("pv1")).is_unneeded = true,
                false,
            ),
            ("an upgrade", World::begin_upgrade, false),
            ("a drain", |w| w.drain("pv3"), false),
            ("its last request", |w| assert_eq!(notify(w), 1), false),
            ("a pause", |w| w.deployment(POOL).paused = true, false),
            ("pods that have not been looked at", |w| w.notes.surveys.clear(), false),
        ],
    );
    let mut unsurveyed = skewed();
    unsurveyed.notes.surveys.clear();
    let mut due = chores(&unsurveyed.snapshot()).into_values().flatten();
    assert!(due.any(|chore| matches!(chore, Chore::Survey(nodes) if nodes.len() == 5)));
}

#[test]
fn its_request_is_taken_back_once_it_is_pointless_and_kept_through_a_failure() {
    fn fail(world: &mut World) {
        let failure = json!({"failure": {"count": 1, "at": NOW, "cause": "no boot"}});
        world.deployment(&world.on("pv2")).replacements = serde_json::from_value(failure).unwrap();
    }
    let mut start = skewed();
    notify(&mut start);
    let mut just_made = start.clone();
    just_made.leave("pv2", gib(1));
    assert_eq!(notify(&mut just_made), 0);
    start.now += Duration::from_secs(30);
    check(
        &start,
        |world| notify(&mut world.clone()) == 1,
        &[
            ("it is still wanted", |_| {}, false),
            ("the room has gone", |w| w.leave("pv2", gib(1)), true),
            ("the annotation has", |w| w.annotate(POOL, POOL_MAX_SKEW, ""), true),
            ("its new Machine has failed", fail, false),
            (
                "its own claim has closed the gap",
                |w| _ = w.claimed_replicas.insert(key(&w.on("pv2")), 4),
                false,
            ),
        ],
    );
}

#[test]
fn a_pool_that_one_hosts_loss_would_more_than_halve_is_a_problem() {
    let is_a_problem = |world: &World| {
        let snapshot = world.snapshot();
        let mut problems = snapshot.problems();
        problems.any(|(_, problem)| problem.code == ProblemCode::PoolConcentrated)
    };
    for (sizes, expected) in [
        (&[8, 0][..], true),
        (&[3, 1], true),
        (&[2, 1, 0], true),
        (&[1, 0], false),
        (&[2, 1], false),
        (&[4, 2, 2], false),
    ] {
        assert_eq!(is_a_problem(&pool_of(sizes)), expected, "{sizes:?}");
    }
    check(
        &pool_of(&[8, 0]),
        is_a_problem,
        &[
            ("no other host has room", |w| w.leave("pv2", gib(1)), false),
            ("the skew is set", |w| w.annotate(POOL, POOL_MAX_SKEW, "9"), false),
        ],
    );
}

#[derive(Clone, Debug)]
enum Act {
    Upgrade,
    Drain(usize),
    Uncordon,
    Rebalance,
}

fn acts() -> impl Strategy<Value = Vec<Act>> {
    let act = prop_oneof![
        Just(Act::Upgrade),
        (0..3usize).prop_map(Act::Drain),
        Just(Act::Uncordon),
        Just(Act::Rebalance),
    ];
    prop::collection::vec(act, 1..5)
}

fn play(world: &mut World, act: &Act, number: usize) {
    match act {
        Act::Upgrade => {
            world.set_version(&format!("v1.35.{number}"));
            world.make_host_groups();
        }
        Act::Drain(index) => {
            world.uncordon_all();
            world.drain(&host(*index));
        }
        Act::Uncordon => world.uncordon_all(),
        Act::Rebalance => {
            let snapshot = world.snapshot();
            let (plan, _) = rebalance::plan(&snapshot, &snapshot.pools[0]).unwrap();
            let moves = plan
                .moves
                .into_iter()
                .map(|found| (found.machine, found.name, found.to));
            world.annotate(POOL, REBALANCE, &json!(Rebalance::new(NOW, moves)).to_string());
        }
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn no_choice_widens_the_gap_needlessly_and_a_skew_holds_at_rest(
        start in prop::collection::vec(0..4u32, 3..5),
        acts in acts(),
        max_skew in prop::option::of(1..3u32),
    ) {
        let mut world = pool_of(&start);
        world.annotate(POOL, POOL_MAX_SKEW, &max_skew.map(|skew| skew.to_string()).unwrap_or_default());
        for (number, act) in acts.iter().enumerate() {
            play(&mut world, act, number);
            let is_open = |index: &usize| !world.is_closed(&host(*index).as_str().into());
            let open = Vec::from_iter((0..start.len()).filter(is_open));
            let of_open = |sizes: &[u32]| Vec::from_iter(open.iter().map(|index| sizes[*index]));

            for (from, to, before) in come_to_rest(&mut world) {
                // A rebalancing's moves are made in any order, so only its end is held to that.
                let is_forced = !open.contains(&from);
                let is_chosen_now = is_forced || !matches!(act, Act::Rebalance);
                prop_assert!(!is_chosen_now || of_open(&before).iter().all(|size| before[to] <= *size), "{before:?} to {to}");
                prop_assert!(is_forced || before[from] > before[to] + 1, "{before:?} from {from} to {to}");
            }
            let after = of_open(&sizes(&world));
            prop_assert_eq!(after.iter().sum::<u32>(), start.iter().sum::<u32>());
            let gap = after.iter().max().unwrap() - after.iter().min().unwrap();
            let allowed = if matches!(act, Act::Rebalance) { Some(1) } else { max_skew };
            prop_assert!(allowed.is_none_or(|allowed| gap <= allowed), "{after:?} after {act:?}");
            prop_assert!(!world.deployment(POOL).annotations.contains_key(REBALANCE));
        }
    }
}
