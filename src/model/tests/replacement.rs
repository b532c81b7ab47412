//! The steps of an upgrade: which Machine is replaced, where, how many at once, and what cluster-autoscaler sees.

mod newcomers;
mod record;

use super::{fixture::Stage::*, host_fixture::*};
use crate::model::{
    groups::{instance_id::NodeKey, member::Member},
    observed::replacements::{self, Replacements},
    plan::{
        pool,
        removal::{self, RemovalRequest},
        replacement::{Effect, Next, record_after},
    },
};

fn plan(world: &World) -> Next {
    let snapshot = world.clone().with_newcomers_named().snapshot();
    pool::next_replacement(&snapshot, snapshot.pool(POOL).unwrap())
}

/// The next step in words. A Machine is called by its group and its number, such as `outdated pv1 #2`.
fn next(world: &World) -> String {
    let step = match plan(world) {
        Next::Done => return "done".to_owned(),
        Next::Wait(waiting) => return format!("wait for {}", waiting.reason),
        Next::Step(step) => step,
    };
    let machine = |name: &str| {
        let (group, number) = name.rsplit_once('-').unwrap();
        format!("{} #{number}", world.describe(&GroupId::new("default", group)))
    };
    let group = world.describe(&step.group);
    match (&step.effect, step.record.entries.last()) {
        (Effect::AddOne, Some(entry)) if entry.stage == replacements::Stage::Refill => format!("refill {group}"),
        (Effect::AddOne, entry) => format!("add to {group} for {}", machine(&entry.unwrap().old)),
        (Effect::RecordOnly, Some(entry)) => format!("claim {group} for {}", machine(&entry.old)),
        (Effect::RecordOnly, None) => "clear the record".to_owned(),
        (Effect::Remove(removal), _) => match &removal.machines[..] {
            [] => format!("cancel a replica of {group}"),
            machines => format!("remove {}", machine(machines[0].meta.name())),
        },
    }
}

fn take_step(world: &mut World) {
    *world = world.clone().with_newcomers_named();
    let Next::Step(step) = plan(world) else {
        panic!("there is no step, only: {}", next(world))
    };
    world.write_step(*step);
}

/// Cluster API makes a Machine in the new group of `pv1`.
fn arrive(world: &mut World, stage: Stage) {
    world.add_machine(&world.on("pv1"), stage);
    world.machine(&newcomer(world)).meta.created = NOW;
}

fn newcomer(world: &World) -> String {
    format!("{}-1", world.on("pv1"))
}

/// Dates the replacement on `pv1`, and its Machine, this many minutes back.
fn age_by(world: &mut World, minutes: u64) {
    world.deployment(&world.on("pv1")).replacements.entries[0].since = ago(minutes * 60);
    if world.inventory.machines.contains_key(&key(&newcomer(world))) {
        world.machine(&newcomer(world)).meta.created = ago(minutes * 60);
    }
}

fn allow(world: &mut World, surge: u32, unavailable: u32) {
    let strategy = &mut world.deployment(POOL).strategy;
    (strategy.surge, strategy.unavailable) = (Amount::Count(surge), Amount::Count(unavailable));
}

fn fill_both(world: &mut World) {
    world.leave("pv1", gib(1));
    world.leave("pv2", gib(1));
}

/// Outdated Machines, from an hour ago.
fn upgrading(sizes: [u32; 2]) -> World {
    let mut world = World::with_a_pool(sizes);
    for name in Vec::from_iter(world.inventory.machines.keys().cloned()) {
        world.machine(&name.name).meta.created = ago(3600);
    }
    world.begin_upgrade();
    world
}

/// Two outdated Machines on `pv1`, and a replica added there for the first.
fn surging() -> World {
    let mut world = upgrading([2, 0]);
    take_step(&mut world);
    world
}

const AT_HOME: &str = "add to current pv1 for outdated pv1 #1";

#[test]
fn a_new_machine_goes_to_the_same_host_if_it_can() {
    check(
        &upgrading([2, 0]),
        next,
        &[
            ("though the other has more room", |_| {}, AT_HOME),
            (
                "though the pool is at its maximum",
                |w| w.annotate(POOL, MAX_SIZE, "2"),
                AT_HOME,
            ),
            (
                "or the host at its own",
                |w| w.annotate(POOL, POOL_MAX_PER_HOST, "2"),
                AT_HOME,
            ),
            (
                "a full host",
                |w| w.leave("pv1", gib(1)),
                "add to current pv2 for outdated pv1 #1",
            ),
            (
                "the roomiest other one",
                |w| {
                    w.add_host("pv3", 103);
                    w.make_host_groups();
                    w.leave("pv1", gib(1));
                    w.leave("pv2", gib(9));
                },
                "add to current pv3 for outdated pv1 #1",
            ),
            (
                "a host that has left the pool",
                |w| w.annotate(POOL, POOL_HOSTS, "pv2"),
                "add to current pv2 for outdated pv1 #1",
            ),
        ],
    );
}

#[test]
fn a_host_that_lacks_the_new_template_keeps_its_machines() {
    let mut world = World::with_a_pool([0, 2]);
    world.remove_guest(102);
    world.begin_upgrade();
    assert_eq!(next(&world), "wait for host");
}

#[test]
fn broken_machines_go_first_and_some_never() {
    fn second(world: &World) -> String {
        format!("{}-2", world.old_on("pv1"))
    }
    const FOR_THE_SECOND: &str = "add to current pv1 for outdated pv1 #2";
    check(
        &upgrading([2, 0]),
        next,
        &[
            ("an unready Node", |w| w.node(&second(w)).ready = false, FOR_THE_SECOND),
            (
                "an unhealthy Machine",
                |w| w.machine(&second(w)).unhealthy = true,
                FOR_THE_SECOND,
            ),
            (
                "one that never joined",
                |w| w.grow(&w.old_on("pv1"), Running),
                "add to current pv1 for outdated pv1 #3",
            ),
            (
                "one that would not be drained is passed over",
                |w| w.machine(&w.old_machine_on("pv1")).node_ref = None,
                FOR_THE_SECOND,
            ),
            (
                "none would be drained",
                |w| {
                    w.machine(&w.old_machine_on("pv1")).node_ref = None;
                    w.machine(&second(w)).node_ref = None;
                },
                "wait for hold",
            ),
            ("their host is down", |w| w.set_offline("pv1"), "wait for hold"),
        ],
    );
}

#[test]
fn an_upgrade_passes_over_a_kept_worker_and_goes_on_with_the_others() {
    const FOR_THE_SECOND: &str = "add to current pv1 for outdated pv1 #2";
    fn store_data(world: &mut World) {
        world.store_data_on(&world.old_machine_on("pv1"));
    }
    fn tie_to_a_full_host(world: &mut World) {
        world.tie(&world.old_machine_on("pv1"));
        world.annotate(POOL, MAX_SIZE, "2");
        world.leave("pv1", gib(1));
    }
    fn tie_both(world: &mut World) {
        tie_to_a_full_host(world);
        world.tie(&format!("{}-2", world.old_on("pv1")));
    }
    fn begin(world: &mut World) {
        take_step(world);
        arrive(world, Joined);
    }
    check(
        &upgrading([2, 0]),
        next,
        &[
            ("a local volume", store_data, FOR_THE_SECOND),
            (
                "one that came while its replacement started",
                |w| {
                    begin(w);
                    store_data(w);
                },
                FOR_THE_SECOND,
            ),
            (
                "an HA resource",
                |w| w.vm_state(1001).is_ha_managed = true,
                FOR_THE_SECOND,
            ),
            ("a migrated VM", |w| w.migrate(1001, "pv2"), FOR_THE_SECOND),
            (
                "a pod that is tied to a host with room",
                |w| w.tie(&w.old_machine_on("pv1")),
                AT_HOME,
            ),
            (
                "to a full host",
                tie_to_a_full_host,
                "add to current pv2 for outdated pv1 #2",
            ),
            ("with no other worker left", tie_both, "wait for room"),
            (
                "which may go first",
                |w| {
                    tie_both(w);
                    allow(w, 1, 1);
                },
                "claim current pv1 for outdated pv1 #1",
            ),
            (
                "a pod that came while its replacement started elsewhere",
                |w| {
                    w.leave("pv1", gib(1));
                    take_step(w);
                    w.tie(&w.old_machine_on("pv1"));
                },
                "cancel a replica of current pv2",
            ),
            ("no drain", |w| w.cluster().control_plane = None, "wait for kept"),
            (
                "room that was claimed for it",
                |w| {
                    allow(w, 0, 1);
                    take_step(w);
                    store_data(w);
                },
                "clear the record",
            ),
        ],
    );
}

#[test]
fn the_source_says_how_many_at_once() {
    let under_way = |world: &World| {
        let mut world = world.clone();
        while matches!(plan(&world), Next::Step(_)) {
            take_step(&mut world);
        }
        ["pv1", "pv2"].map(|host| world.group(&world.on(host)).deployment.replicas)
    };
    check(
        &upgrading([5, 5]),
        under_way,
        &[
            ("one for the whole pool", |_| {}, [1, 0]),
            ("two", |w| allow(w, 2, 0), [2, 0]),
            (
                "a share of the pool",
                |w| w.deployment(POOL).strategy.surge = Amount::Percent(35),
                [3, 1],
            ),
            ("never more than three in a group", |w| allow(w, 10, 0), [3, 3]),
            ("OnDelete", |w| w.deployment(POOL).strategy.on_delete = true, [0, 0]),
            ("paused", |w| w.deployment(POOL).paused = true, [0, 0]),
            ("a dry run", |w| w.policy.dry_run = true, [0, 0]),
        ],
    );
}

#[test]
fn cluster_api_rolls_the_sources_own_machines_first_unless_it_is_stuck() {
    let mut start = upgrading([2, 0]);
    start.grow(POOL, Joined);
    start.machine_set(POOL).template_spec.version = Some("v1.34.0".into());
    check(
        &start,
        next,
        &[
            ("rolling", |_| {}, "wait for cluster-api"),
            (
                "stuck",
                |w| {
                    w.add_machine(POOL, Requested);
                    w.fail("workers-2");
                },
                AT_HOME,
            ),
        ],
    );
}

#[test]
fn with_no_room_an_old_machine_goes_first_only_if_that_is_allowed_and_enough() {
    const CLAIM: &str = "claim current pv1 for outdated pv1 #1";
    check(
        &upgrading([2, 0]),
        next,
        &[
            ("not allowed", fill_both, "wait for room"),
            (
                "allowed",
                |w| {
                    fill_both(w);
                    allow(w, 1, 1);
                },
                CLAIM,
            ),
            ("no surge, whatever the room", |w| allow(w, 0, 1), CLAIM),
            (
                "the new size would still not fit",
                |w| {
                    fill_both(w);
                    allow(w, 1, 1);
                    for host in ["pv1", "pv2"] {
                        w.spec(&w.on(host)).memory = Some(gib(4));
                    }
                },
                "wait for room",
            ),
            (
                "several are broken, and so take no Node with them",
                |w| {
                    for number in [1, 2] {
                        w.node(&format!("{}-{number}", w.old_on("pv1"))).ready = false;
                    }
                    allow(w, 0, 1);
                },
                CLAIM,
            ),
            (
                "a Node is missing already",
                |w| {
                    w.grow(&w.on("pv2"), Running);
                    fill_both(w);
                    allow(w, 1, 1);
                },
                "wait for room",
            ),
        ],
    );
}

#[test]
fn a_claim_is_given_up_if_a_node_fails_before_its_machine_has_gone() {
    let mut claimed = upgrading([2, 1]);
    allow(&mut claimed, 0, 1);
    take_step(&mut claimed);
    check(
        &claimed,
        next,
        &[
            ("all are ready", |_| {}, "remove outdated pv1 #1"),
            (
                "another has failed",
                |w| w.node(&w.old_machine_on("pv2")).ready = false,
                "clear the record",
            ),
        ],
    );
}

#[test]
fn the_room_that_an_old_machine_frees_is_kept_for_its_replacement() {
    let mut world = upgrading([2, 0]);
    world.add_group("rival", &["pv1"]);
    fill_both(&mut world);
    allow(&mut world, 1, 1);
    let old = world.old_machine_on("pv1");
    take_step(&mut world);
    assert_eq!(next(&world), "remove outdated pv1 #1");
    take_step(&mut world);
    assert_eq!(next(&world), "wait for drain");
    world.destroy(&old);
    assert_eq!(world.group("rival").headroom, 0);
    assert_eq!(next(&world), "refill current pv1");
}

#[test]
fn the_old_machine_goes_only_once_the_new_node_is_ready() {
    const UNDO: &str = "remove current pv1 #1";
    check(
        &surging(),
        next,
        &[
            ("no Machine yet", |_| {}, "wait for node"),
            ("a VM", |w| arrive(w, Running), "wait for node"),
            (
                "an unready Node",
                |w| {
                    arrive(w, Joined);
                    w.node(&newcomer(w)).ready = false;
                },
                "wait for node",
            ),
            (
                "a Node that takes no pods yet",
                |w| {
                    arrive(w, Joined);
                    w.node(&newcomer(w)).awaits_capi = true;
                },
                "wait for node",
            ),
            ("a ready Node", |w| arrive(w, Joined), "remove outdated pv1 #1"),
            (
                "while another old Machine is about to go",
                |w| {
                    arrive(w, Joined);
                    let group = w.old_on("pv1");
                    w.begin_removal(&group, &format!("{group}-2"));
                },
                "wait for drain",
            ),
            (
                "which may be cluster-autoscaler's",
                |w| {
                    arrive(w, Joined);
                    w.scale(&w.on("pv1"), 2);
                },
                "wait for node",
            ),
            (
                "a failure",
                |w| {
                    arrive(w, Requested);
                    w.fail(&newcomer(w));
                },
                UNDO,
            ),
            (
                "no Node in time",
                |w| {
                    arrive(w, Running);
                    age_by(w, 15);
                },
                UNDO,
            ),
            (
                "no Machine in time",
                |w| age_by(w, 15),
                "cancel a replica of current pv1",
            ),
            (
                "a preflight check",
                |w| {
                    age_by(w, 120);
                    w.machine_set(&w.on("pv1")).blocked = Some("the control plane is upgrading".into());
                },
                "wait for cluster-api",
            ),
            (
                "the source is reverted",
                |w| {
                    arrive(w, Running);
                    w.set_version("v1.34.0");
                },
                "remove outdated pv1 #1",
            ),
            (
                "cluster-autoscaler has removed the old one",
                |w| {
                    arrive(w, Running);
                    w.destroy(&w.old_machine_on("pv1"));
                    w.scale(&w.old_on("pv1"), 1);
                },
                "clear the record",
            ),
        ],
    );
}

#[test]
fn a_host_that_dies_in_mid_replacement_does_not_stop_the_others() {
    let mut world = upgrading([1, 1]);
    take_step(&mut world);
    arrive(&mut world, Running);
    world.set_offline("pv1");
    assert_eq!(next(&world), "add to current pv2 for outdated pv2 #1");
}

#[test]
fn nor_does_one_that_has_only_the_new_machine() {
    let mut world = upgrading([2, 0]);
    world.leave("pv1", gib(1));
    take_step(&mut world);
    world.add_machine(&world.on("pv2"), Running);
    world.machine(&format!("{}-1", world.on("pv2"))).meta.created = NOW;
    world = world.with_newcomers_named();
    world.remove_guest(500);
    assert!(next(&world).starts_with("wait"), "{}", next(&world));
    world.set_offline("pv2");
    assert_eq!(next(&world), "add to current pv1 for outdated pv1 #2");
}

#[test]
fn a_claim_whose_room_is_gone_is_given_up_in_the_end() {
    let mut start = upgrading([1, 0]);
    allow(&mut start, 0, 1);
    let old = start.old_machine_on("pv1");
    (0..2).for_each(|_| take_step(&mut start));
    start.destroy(&old);
    start.leave("pv1", gib(1));
    check(
        &start,
        next,
        &[
            ("at first", |_| {}, "wait for room"),
            ("later", |w| age_by(w, 15), "clear the record"),
            (
                "with no room elsewhere",
                |w| {
                    age_by(w, 15);
                    w.leave("pv2", gib(1));
                },
                "wait for room",
            ),
        ],
    );
}

#[test]
fn a_machine_that_comes_from_another_host_counts_against_the_limit_for_each() {
    let mut world = upgrading([3, 0]);
    allow(&mut world, 3, 0);
    world.annotate(POOL, POOL_HOSTS, "pv2");
    world.annotate(POOL, POOL_MAX_PER_HOST, "1");
    take_step(&mut world);
    assert_eq!(
        (next(&world).starts_with("wait"), world.group(&world.on("pv2")).headroom),
        (true, 0)
    );
}

#[test]
fn after_a_failure_the_old_machine_stays_and_tries_back_off() {
    let mut world = surging();
    for pause in [300, 600] {
        arrive(&mut world, Requested);
        let failed = newcomer(&world);
        world.fail(&failed);
        take_step(&mut world);
        world.destroy(&failed);
        let group = world.on("pv1");
        world.deployment(&group).pending_removals = PendingRemovals::default();
        assert!(
            world
                .group(&group)
                .problems
                .iter()
                .any(|problem| problem.message.contains("no room"))
        );

        world.deployment(&group).replacements.failure.as_mut().unwrap().at = ago(pause - 5);
        assert_eq!(next(&world), "wait for retry");
        world.deployment(&group).replacements.failure.as_mut().unwrap().at = ago(pause + 5);
        assert_eq!(next(&world), AT_HOME);
        take_step(&mut world);
    }
}

/// It would count on the idle newcomer, and remove an unrelated node.
#[test]
fn cluster_autoscaler_may_remove_nothing_until_the_drain_ends() {
    let mut start = upgrading([1, 0]);
    start.grow(&start.on("pv2"), Joined);
    take_step(&mut start);
    arrive(&mut start, Joined);
    check(
        &start,
        |world| world.group(&world.on("pv2")).min_size(),
        &[
            ("the newcomer is idle", |_| {}, 1),
            ("the old Machine is being drained", take_step, 1),
            (
                "for over half an hour",
                |w| {
                    take_step(w);
                    age_by(w, 31);
                },
                0,
            ),
            (
                "it is gone",
                |w| {
                    take_step(w);
                    w.destroy(&w.old_machine_on("pv1"));
                    take_step(w);
                },
                0,
            ),
        ],
    );
}

#[test]
fn a_surge_does_not_count_against_the_maximum() {
    let mut world = surging();
    world.annotate(POOL, MAX_SIZE, "3");
    assert_eq!(world.group(&world.on("pv2")).headroom, 1);
}

#[test]
fn a_blocked_drain_is_waited_for_and_its_group_offers_no_growth() {
    fn block(world: &mut World, name: &str) {
        world.machine(name).meta.deleting = true;
        world.machine(name).drain_blocked = Some("Pod default/guarded".into());
    }
    let mut world = surging();
    arrive(&mut world, Joined);
    take_step(&mut world);
    let (old, new) = (world.old_machine_on("pv1"), newcomer(&world));
    block(&mut world, &old);
    assert_eq!(next(&world), "wait for disruption-budget");

    assert!(world.group(&world.on("pv1")).headroom > 0);
    block(&mut world, &new);
    assert_eq!(world.group(&world.on("pv1")).headroom, 0);
}

#[test]
fn a_claim_is_given_up_though_its_empty_group_has_lost_its_template() {
    let mut start = upgrading([1, 0]);
    allow(&mut start, 0, 1);
    take_step(&mut start);
    let template = key(&start.on("pv1"));
    start.set_version("v1.34.0");
    start.inventory.proxmox_machine_templates.remove(&template);
    check(
        &start,
        next,
        &[
            ("after a revert", |_| {}, "clear the record"),
            ("not in a dry run", |w| w.policy.dry_run = true, "wait for hold"),
        ],
    );
}
