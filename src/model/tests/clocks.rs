//! No verdict depends on how our clock stands to the API servers'.

use jiff::SignedDuration;

use super::fixture::{Stage::*, *};
use crate::model::{groups::holds::HoldReason, observed::clocks::ApiClock, plan::tidy};

/// Seconds by which the management cluster's clock, and the workload cluster's, are ahead of ours.
const SKEWS: [(i64, i64); 7] = [
    (0, 0),
    (10, 10),
    (-10, -10),
    (150, 150),
    (-150, -150),
    (150, -150),
    (-150, 150),
];

/// Each case is written as if all clocks agreed. Under each skew, the times in its objects are then moved to what
/// their servers would have written.
#[track_caller]
fn check_under_skew(start: &World, answer: impl Fn(&World) -> bool, cases: &[Case<bool>]) {
    let under_each = |world: &World| SKEWS.map(|(management, workload)| answer(&skewed(world, management, workload)));
    let cases = Vec::from_iter(
        cases
            .iter()
            .map(|&(name, edit, expected)| (name, edit, SKEWS.map(|_| expected))),
    );
    check(start, under_each, &cases);
}

fn skewed(world: &World, management: i64, workload: i64) -> World {
    let management = SignedDuration::from_secs(management);
    let workload = SignedDuration::from_secs(workload);
    let mut world = world.clone();
    world.api_clocks.management.ahead = management;
    world.api_clocks.workload.ahead = workload;

    world.machine_set("a").meta.created += management;
    if let Some(after) = &mut world.deployment("a").rollout_after {
        *after += management;
    }
    for key in Vec::from_iter(world.inventory.machines.keys().cloned()) {
        world.proxmox_machine(&key.name).meta.created += management;
        let machine = world.machine(&key.name);
        let is_by_our_clock = machine.node_when_marked.is_none();
        if !is_by_our_clock && let Some(DeleteAnnotation::Ours(at)) = &mut machine.delete_annotation {
            *at += management;
        }
    }
    for key in Vec::from_iter(world.inventory.nodes.keys().cloned()) {
        world.node(&key.name).meta.created += workload;
    }
    world
}

fn mark(world: &mut World, seconds_ago: u64, node: Option<&str>) {
    let machine = world.machine("a-1");
    machine.delete_annotation = Some(DeleteAnnotation::Ours(ago(seconds_ago)));
    machine.node_when_marked = node.map(NodeWhenMarked::parse);
}

#[test]
fn a_machine_with_no_vm_fails_after_two_minutes_by_its_own_servers_clock() {
    let mut start = World::with_machines(&[Requested]);
    start.proxmox_machine("a-1").error = Some("the clone was rejected".into());
    check_under_skew(
        &start,
        |world| world.group("a").members[0].failure.is_some(),
        &[
            ("new", |w| w.proxmox_machine("a-1").meta.created = ago(0), false),
            ("nearly", |w| w.proxmox_machine("a-1").meta.created = ago(119), false),
            ("overdue", |w| w.proxmox_machine("a-1").meta.created = ago(120), true),
            (
                "from before the clock was set back",
                |w| w.proxmox_machine("a-1").meta.created = NOW + Duration::from_secs(300),
                false,
            ),
        ],
    );
}

#[test]
fn a_node_waits_two_minutes_for_the_ccm_by_its_own_servers_clock() {
    let mut start = World::with_machines(&[Joined]);
    start.node("a-1").provider_id = None;
    start.node("a-1").awaits_ccm = true;
    check_under_skew(
        &start,
        |world| !world.group("a").problems.is_empty(),
        &[
            ("in time", |w| w.node("a-1").meta.created = ago(119), false),
            ("overdue", |w| w.node("a-1").meta.created = ago(121), true),
        ],
    );
}

#[test]
fn a_forced_rollout_begins_by_the_management_clusters_clock() {
    let mut start = World::with_machines(&[Joined]);
    start.deployment("a").rollout_after = Some(NOW + Duration::from_secs(1));
    check_under_skew(
        &start,
        |world| world.group("a").is_held_for(HoldReason::Rollout),
        &[
            ("in a second", |_| {}, false),
            ("a second ago", |w| w.deployment("a").rollout_after = Some(ago(1)), true),
            (
                "perhaps already",
                |w| {
                    w.api_clocks.management = ApiClock {
                        uncertainty: Duration::from_secs(1),
                        ..ApiClock::default()
                    }
                },
                true,
            ),
        ],
    );
}

#[test]
fn a_leftover_mark_ages_by_the_clock_that_dated_it() {
    let start = World::with_machines(&[Joined]);
    check_under_skew(
        &start,
        |world| world.group("a").is_held_for(HoldReason::LeftoverMark),
        &[
            ("just written", |w| mark(w, 0, Some("a-1")), false),
            ("left over", |w| mark(w, 59, Some("a-1")), true),
        ],
    );
    check_under_skew(
        &start,
        |world| !tidy::plan(world, &world.group("a"), Evidence::Fresh).unmark.is_empty(),
        &[
            ("just written", |w| mark(w, 0, Some("a-1")), false),
            ("expired", |w| mark(w, 600, Some("a-1")), true),
            ("just written by 0.1.0", |w| mark(w, 0, None), false),
            ("expired, of 0.1.0", |w| mark(w, 600, None), true),
        ],
    );
}

#[test]
fn a_survivor_is_deleted_only_with_the_node_that_it_had_when_marked() {
    let mut start = World::with_machines(&[Joined, Joined]);
    start.begin_removal("a", "a-1");
    start.machine("a-2").meta.deleting = true;
    start.node("a-1").meta.created = ago(20);
    check_under_skew(
        &start,
        |world| !tidy::plan(world, &world.group("a"), Evidence::Fresh).delete.is_empty(),
        &[
            ("it had this Node", |w| mark(w, 15, Some("a-1")), true),
            ("it had none", |w| mark(w, 25, Some("none")), false),
            (
                "it joined between our read and the mark",
                |w| mark(w, 15, Some("none")),
                false,
            ),
            (
                "its Node has registered anew",
                |w| mark(w, 15, Some("another-uid")),
                false,
            ),
            ("0.1.0 marked it after it joined", |w| mark(w, 15, None), true),
            ("0.1.0 marked it in that second", |w| mark(w, 20, None), false),
            ("0.1.0 marked it before", |w| mark(w, 25, None), false),
        ],
    );
}

#[test]
fn a_mark_names_the_node_if_there_is_one() {
    let group = World::with_machines(&[Joined, Running]).group("a");
    let marks = group.members.iter().map(|member| group.mark(&member.machine, NOW));
    assert_eq!(
        Vec::from_iter(marks.map(|mark| mark.node.value().to_owned())),
        ["a-1", "none"]
    );
}
