//! What is done about a worker that may not go: its Node's annotations, what is read of it, and where it shows.

use serde_json::{Value, json};

use super::host_fixture::*;
use crate::{
    capi::parse::Parser,
    model::{
        plan::{
            keeping::{self, Keeping},
            tidy,
        },
        views::report::KeptReport,
    },
};

fn writes(world: &World) -> String {
    let describe = |keeping| match keeping {
        Keeping::Annotate(_, Some(why)) => format!("keep for {}", why.split(':').next().unwrap()),
        Keeping::Annotate(_, None) => "let go".to_owned(),
        Keeping::Touch(_, host) => format!("touch for {host}"),
    };
    Vec::from_iter(keeping::plan(&world.snapshot()).into_iter().map(describe)).join(", ")
}

/// Writes the annotations that are due.
fn annotate(world: &mut World) {
    for keeping in keeping::plan(&world.snapshot()) {
        if let Keeping::Annotate(node, why) = keeping {
            let node = world.node(node.meta.name());
            node.kept = why;
            node.scale_down_annotation = ScaleDownAnnotation::Ours;
        }
    }
}

fn with_data() -> World {
    let mut world = World::with_machines(&[Stage::Joined]);
    world.store_data_on("a-1");
    world
}

const FOREIGN: ScaleDownAnnotation = ScaleDownAnnotation::Foreign { disables: true };

#[test]
fn a_node_that_may_not_go_is_annotated() {
    check(
        &with_data(),
        writes,
        &[
            ("data", |_| {}, "keep for local-volume"),
            ("once", annotate, ""),
            ("no data", |w| w.inventory.volumes.clear(), ""),
            (
                "somebody else has",
                |w| w.node("a-1").scale_down_annotation = FOREIGN,
                "",
            ),
            ("a dry run", |w| w.policy.dry_run = true, ""),
            ("too late", |w| w.begin_removal("a", "a-1"), ""),
        ],
    );
}

#[test]
fn it_is_let_go_only_once_the_reason_is_known_to_have_ended() {
    fn restart_without_volumes(world: &mut World, cause: OutageCause) {
        world.inventory.volumes.clear();
        world.inventory.synced.remove(&Kind::Volume);
        world
            .inventory
            .apply(Change::Unavailable(Kind::Volume, outage(cause)), NOW);
    }
    let mut start = with_data();
    annotate(&mut start);
    check(
        &start,
        writes,
        &[
            ("the volume is gone", |w| w.inventory.volumes.clear(), "let go"),
            (
                "another reason is left",
                |w| {
                    w.inventory.volumes.clear();
                    w.vm_state(1001).protected = true;
                },
                "keep for protected",
            ),
            (
                "the volumes cannot be listed",
                |w| restart_without_volumes(w, OutageCause::Failing),
                "",
            ),
            (
                "or may not be",
                |w| restart_without_volumes(w, OutageCause::Forbidden),
                "",
            ),
            (
                "the guard was taken off",
                |w| w.node("a-1").scale_down_annotation = ScaleDownAnnotation::Absent,
                "keep for local-volume",
            ),
            (
                "it is no group any more",
                |w| w.deployment("a").annotations.clear(),
                "let go",
            ),
        ],
    );
}

#[test]
fn a_guard_is_ours_only_beside_our_reason_and_with_no_other_manager() {
    let manager = |name: &str, keys: &[&str]| {
        let owned = Value::from_iter(keys.iter().map(|key| (format!("f:{key}"), json!({}))));
        json!({"manager": name, "fieldsV1": {"f:metadata": {"f:annotations": owned}}})
    };
    let ours = manager("pve-autoscaler", &[KEPT, SCALE_DOWN_DISABLED]);
    let both = json!({KEPT: "protected: why", SCALE_DOWN_DISABLED: "true"});
    for (annotations, managers, expected) in [
        (json!({}), json!([]), ScaleDownAnnotation::Absent),
        (json!({SCALE_DOWN_DISABLED: "true"}), json!([]), FOREIGN),
        (both.clone(), json!([ours]), ScaleDownAnnotation::Ours),
        (both, json!([ours, manager("flux", &[SCALE_DOWN_DISABLED])]), FOREIGN),
    ] {
        let node = json!({"metadata": {"annotations": annotations, "managedFields": managers}});
        let Object::Node(parsed) = Parser::default().parse(Kind::Node, &node) else {
            unreachable!()
        };
        assert_eq!(parsed.scale_down_annotation, expected, "{node}");
    }
}

#[test]
fn the_machine_of_a_migrated_vm_is_touched() {
    let mut start = World::with_machines(&[Stage::Joined]);
    start.migrate(1001, "pv2");
    annotate(&mut start);
    check(
        &start,
        writes,
        &[
            ("at once", |_| {}, "touch for pv2"),
            (
                "not again",
                |w| w.machine("a-1").seen_on = Some(("pv2".into(), ago(60))),
                "",
            ),
            (
                "but for a long silence",
                |w| w.machine("a-1").seen_on = Some(("pv2".into(), ago(300))),
                "touch for pv2",
            ),
            (
                "or another migration",
                |w| w.machine("a-1").seen_on = Some(("pv3".into(), ago(60))),
                "touch for pv2",
            ),
            (
                "while it is being drained",
                |w| w.machine("a-1").meta.deleting = true,
                "touch for pv2",
            ),
            (
                "CAPMOX has noticed",
                |w| w.proxmox_machine("a-1").host = Some("pv2".into()),
                "let go",
            ),
        ],
    );
}

#[test]
fn only_a_vm_that_may_be_about_to_go_is_read() {
    check(
        &World::with_machines(&[Stage::Joined; 3]),
        |world| world.snapshot().poll_targets.vms.len(),
        &[
            ("at rest", |_| {}, 0),
            ("cluster-autoscaler's taint", |w| w.node("a-1").is_unneeded = true, 1),
            ("an unready Node", |w| w.node("a-1").ready = false, 1),
            (
                "one that could not be read",
                |w| {
                    w.pve
                        .vms
                        .entry(1001)
                        .or_default()
                        .record(NOW, Err(pve_error(ErrorKind::Unreachable)))
                },
                1,
            ),
            ("one that has another name", |w| w.vm_state(1001).name = "pet".into(), 1),
            ("found to be protected", |w| w.vm_state(1001).protected = true, 1),
            (
                "by an earlier run",
                |w| w.node("a-1").kept = Some("protected: why".into()),
                1,
            ),
            (
                "kept for its data",
                |w| {
                    w.store_data_on("a-1");
                    annotate(w);
                },
                0,
            ),
        ],
    );
}

#[test]
fn a_survivor_that_has_been_given_data_is_reprieved() {
    let mut world = World::with_machines(&[Stage::Joined; 2]);
    world.begin_removal("a", "a-1");
    world.machine("a-2").meta.deleting = true;
    let tidied = |world: &World| {
        let tidy = tidy::plan(world, &world.group("a"), Evidence::Fresh);
        (tidy.delete.len(), tidy.unmark.len())
    };
    assert_eq!(tidied(&world), (1, 0));
    world.store_data_on("a-1");
    assert_eq!(tidied(&world), (0, 1));

    // A mark that somebody has put in place of ours stays, and only our record of the removal goes.
    world.machine("a-1").delete_annotation = Some(crate::model::observed::removals::DeleteAnnotation::Foreign);
    assert_eq!(tidied(&world), (0, 0));
    let pending = tidy::plan(&world, &world.group("a"), Evidence::Fresh).pending.unwrap();
    assert!(pending.machines.is_empty());
}

#[test]
fn a_worker_shows_as_kept_for_what_stands_in_its_way_now() {
    fn upgrade_tied(world: &mut World) {
        world.tie(&world.first_on("pv1"));
        world.begin_upgrade();
    }
    check(
        &World::with_a_pool([1, 0]).surveyed(),
        |world| {
            Vec::from_iter(
                KeptReport::of_all(&world.snapshot())
                    .iter()
                    .map(|kept| kept.reason.into_str()),
            )
            .join(",")
        },
        &[
            ("sound", |_| {}, ""),
            (
                "data",
                |w| {
                    w.store_data_on(&w.first_on("pv1"));
                },
                "local-volume",
            ),
            ("a tied pod, and nothing to do", |w| w.tie(&w.first_on("pv1")), ""),
            (
                "on a draining host",
                |w| {
                    w.tie(&w.first_on("pv1"));
                    w.drain("pv1");
                },
                "tied-pod",
            ),
            ("in an upgrade on its own host", upgrade_tied, ""),
            (
                "which is full",
                |w| {
                    upgrade_tied(w);
                    w.leave("pv1", gib(1));
                },
                "tied-pod",
            ),
            (
                "no drain, and an upgrade",
                |w| {
                    w.cluster().control_plane = None;
                    w.begin_upgrade();
                },
                "no-drain",
            ),
        ],
    );
}
