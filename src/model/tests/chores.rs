//! Which work is due unasked, and what is said when it keeps failing.

use super::host_fixture::*;
use crate::model::{
    observed::notes::Duty,
    plan::{
        chores::{Chore, chores},
        pool::Upkeep,
        replacement::WaitReason,
    },
    views::report::Report,
};

fn duties(world: &World) -> Vec<Duty> {
    let mut due = chores(&world.snapshot());
    // The fixture's groups have no digests of their source, so they always seem to be behind it.
    let is_an_update = |chore: &Chore| match chore {
        Chore::Upkeep(_, Upkeep::Write(draft)) => draft.existing(world).is_some(),
        Chore::Upkeep(_, upkeep) => !matches!(upkeep, Upkeep::Delete(_)),
        _ => false,
    };
    due.retain(|_, chores| !chores.iter().all(is_an_update));
    // Nor have they a note of their Nodes, which `last_node` tests.
    due.remove(&Duty::Remembering);
    due.into_keys().collect()
}

fn replacing() -> Duty {
    Duty::Replacing(Some(POOL.into()))
}

fn host_groups() -> Duty {
    Duty::HostGroups(POOL.into())
}

#[test]
fn each_duty_has_chores_only_while_there_is_work() {
    fn upgrade_with_a_new_host(world: &mut World) {
        world.begin_upgrade();
        world.add_host("pv3", 103);
    }
    check(
        &World::with_a_pool([1, 1]).surveyed(),
        duties,
        &[
            ("at rest", |_| {}, vec![]),
            (
                "a Node with data",
                |w| {
                    w.store_data_on(&w.first_on("pv1"));
                },
                vec![Duty::KeepingNodes],
            ),
            ("an upgrade", World::begin_upgrade, vec![replacing()]),
            (
                "whose pods have not been looked at",
                |w| {
                    w.begin_upgrade();
                    w.notes.surveys.clear();
                },
                vec![Duty::Surveying],
            ),
            (
                "beside a drain elsewhere whose pods have not",
                |w| {
                    w.begin_upgrade();
                    w.add_host("pv3", 103);
                    w.annotate(POOL, POOL_HOSTS, "pv1,pv2");
                    w.add_group("other", &["pv3"]);
                    w.grow("other", Stage::Joined);
                    w.drain("pv3");
                },
                vec![Duty::Surveying, replacing()],
            ),
            (
                "an upgrade that lacks a host group",
                upgrade_with_a_new_host,
                vec![host_groups()],
            ),
            (
                "which cannot be made",
                |w| {
                    upgrade_with_a_new_host(w);
                    w.notes.failures.insert(host_groups(), "forbidden".into());
                },
                vec![host_groups(), replacing()],
            ),
            ("a drain", |w| w.drain("pv1"), vec![Duty::DrainNotices, replacing()]),
            (
                "a dry run",
                |w| {
                    w.begin_upgrade();
                    w.policy.dry_run = true;
                    w.notes.of_pool(POOL).told_wait = Some("hold");
                },
                vec![],
            ),
        ],
    );
}

#[test]
fn a_step_that_keeps_failing_is_what_the_upgrade_waits_for() {
    let mut world = World::with_a_pool([2, 0]).surveyed();
    world.begin_upgrade();
    world.notes.failures.insert(replacing(), "denied by a webhook".into());
    let report = Report::new(&world.snapshot(), Vec::new(), NOW);
    let upgrade = report.pools[0].upgrade.as_ref().unwrap();
    assert_eq!(upgrade.waiting_for, Some(WaitReason::Write));
    assert!(
        upgrade.detail.contains("denied by a webhook") && report.problems[0].message.contains("denied by a webhook")
    );
}
