//! Only what was named goes, once, and only where Cluster API cannot take anything else for it.

use super::fixture::{Stage::*, *};
use crate::model::{
    groups::instance_id::NodeKey,
    plan::{
        removal::{self, RemovalRequest},
        tidy,
    },
};

fn real(name: &str) -> NodeKey {
    NodeKey {
        name: Some(name.into()),
        ..NodeKey::default()
    }
}

fn made_up(tail: &str) -> NodeKey {
    let id = Some(format!("pve-autoscaler://default/{tail}"));
    NodeKey {
        name: id.clone(),
        provider_id: id,
        fake: true,
    }
}

/// What a request would add to the pending removals, then the reason of each refusal.
fn outcome(world: &World, request: RemovalRequest) -> String {
    let group = world.group("a");
    let removal = removal::plan(world, &group, &request);
    let before = &group.deployment.pending_removals;
    let mut positions = removal.pending.empty_replicas.clone();
    before
        .empty_replicas
        .iter()
        .for_each(|run| positions.remove(run.clone()));
    let added = PendingRemovals {
        machines: &removal.pending.machines - &before.machines,
        empty_replicas: positions,
    };
    let annotated = removal.machines.iter().map(|machine| machine.meta.uid.clone());
    assert_eq!(
        added.machines,
        annotated.collect(),
        "every Machine that goes is annotated"
    );
    let lowered_by = (group.deployment.replicas - removal.replicas) as usize;
    assert_eq!(
        lowered_by,
        added.machines.len() + added.empty_replicas.iter().cloned().flatten().count(),
        "each entry is one replica"
    );

    let mut parts = Vec::from_iter((!added.is_empty()).then(|| added.to_string()));
    parts.extend(
        removal
            .refusals
            .iter()
            .map(|refusal| format!("refused: {}", refusal.reason.name())),
    );
    parts.extend(removal.transient.then(|| "for now".to_owned()));
    parts.join(", ")
}

fn delete(nodes: &[NodeKey]) -> impl Fn(&World) -> String {
    move |world| outcome(world, RemovalRequest::Nodes(nodes.to_vec()))
}

fn annotate(world: &mut World, name: &str, seconds_ago: u64) {
    world.machine(name).delete_annotation = Some(DeleteAnnotation::Ours(ago(seconds_ago)));
}

#[test]
fn a_joined_machine_goes_unless_a_guard_objects() {
    check(
        &World::with_machines(&[Joined, Joined, Joined]),
        delete(&[real("a-2")]),
        &[
            ("nothing is in the way", |_| {}, "a-2"),
            ("asked again", |w| w.begin_removal("a", "a-2"), ""),
            ("it is deleting already", |w| w.machine("a-2").meta.deleting = true, ""),
            ("its Node is gone", |w| w.remove_node("a-2"), ""),
            ("another removal is under way", |w| w.begin_removal("a", "a-1"), "a-2"),
            ("above the minimum", |w| w.annotate("a", MIN_SIZE, "2"), "a-2"),
            (
                "at the minimum",
                |w| w.annotate("a", MIN_SIZE, "3"),
                "refused: min-size",
            ),
            ("paused", |w| w.cluster().paused = true, "refused: paused"),
            ("a rollout", |w| w.begin_rollout("a"), "refused: rollout"),
            ("an offline host", |w| w.set_offline("pv1"), "refused: host-offline"),
            ("a dry run", |w| w.policy.dry_run = true, "refused: dry-run"),
            (
                "somebody else's annotation",
                |w| w.machine("a-1").delete_annotation = Some(DeleteAnnotation::Foreign),
                "refused: foreign-mark",
            ),
            (
                "another write is half done",
                |w| annotate(w, "a-1", 1),
                "refused: leftover-mark, for now",
            ),
            (
                "another write never finished",
                |w| annotate(w, "a-1", 30),
                "refused: leftover-mark",
            ),
            (
                "an earlier try of this one never did",
                |w| annotate(w, "a-2", 30),
                "a-2",
            ),
            (
                "somebody else's scale-down is not carried out",
                |w| w.scale("a", 2),
                "refused: surplus, for now",
            ),
        ],
    );
}

#[test]
fn a_request_means_only_this_groups_own_nodes() {
    let mut world = World::with_machines(&[Joined, Joined, Running]);
    world.add_group("b", &["pv2"]);
    world.grow("b", Joined);
    world.annotate("a", MIN_SIZE, "2");
    let provider_id = world.node("a-1").provider_id.as_deref().map(String::from);
    let with_its_id = |key| NodeKey {
        provider_id: provider_id.clone(),
        ..key
    };
    for (nodes, expected) in [
        (vec![with_its_id(real("a-1"))], "a-1"),
        (vec![with_its_id(NodeKey::default())], "a-1"),
        (vec![with_its_id(real("its-predecessor"))], ""),
        (vec![real("a-1"), real("a-1")], "a-1"),
        (
            vec![real("b-1"), real("a-1"), real("a-2")],
            "a-1, refused: other-group, refused: min-size",
        ),
        (vec![real("a-1"), made_up("a/machine/a-3")], "a-1,a-3"),
        (vec![made_up("b/replica/1")], "refused: other-group"),
        (vec![made_up("a/machine/a-1")], "refused: joined"),
        (
            vec![with_its_id(NodeKey {
                fake: true,
                ..real("a-1")
            })],
            "refused: joined",
        ),
        (vec![made_up("a/machine/long-gone"), made_up("a/replica/3")], ""),
    ] {
        assert_eq!(delete(&nodes)(&world), expected, "{nodes:?}");
    }
}

#[test]
fn an_unjoined_machine_goes_only_if_its_vmid_is_free_or_its_own() {
    let refused = "refused: vmid";
    check(
        &World::with_machines(&[Joined, Running]),
        delete(&[made_up("a/machine/a-2")]),
        &[
            ("its own", |_| {}, "a-2"),
            ("free", |w| drop(w.remove_guest(1002)), "a-2"),
            ("it has none", |w| w.proxmox_machine("a-2").vmid = None, "a-2"),
            ("another guest's", |w| w.guest(1002).name = "payroll".into(), refused),
            (
                "the cluster's list has a stale name",
                |w| w.resources().guests.get_mut(&1002).unwrap().name = None,
                "a-2",
            ),
            (
                "free, and promised to another machine",
                |w| {
                    w.remove_guest(1002);
                    w.proxmox_machine("a-1").vmid = Some(1002)
                },
                refused,
            ),
            (
                "PVE fails",
                |w| w.pve.resources.record(NOW, Err(pve_error(ErrorKind::Unreachable))),
                refused,
            ),
            (
                "its host fails",
                |w| {
                    w.readings("pv1")
                        .usage
                        .record(NOW, Err(pve_error(ErrorKind::Unreachable)))
                },
                refused,
            ),
            (
                "the token is blind",
                |w| w.pve.record_privileges(NOW, Ok(Privileges::default())),
                refused,
            ),
            (
                "the readings are 20 s old",
                |w| w.now += Duration::from_secs(19),
                refused,
            ),
            (
                "its ProxmoxMachine cannot be read",
                |w| w.proxmox_machine("a-2").meta.unreadable = Some("why".into()),
                refused,
            ),
        ],
    );
}

#[test]
fn an_empty_replica_goes_only_if_no_machine_can_be_taken_for_it() {
    let mut start = World::with_machines(&[Joined, Running]);
    start.scale("a", 3);
    let refused = "refused: unsafe-victim";
    check(
        &start,
        delete(&[made_up("a/replica/3")]),
        &[
            ("nothing is in the way", |_| {}, "replica-3"),
            ("its Machine has been born", |w| w.add_machine("a", Requested), ""),
            (
                "the MachineSet does not have it yet",
                |w| w.machine_set("a").replicas = 2,
                refused,
            ),
            (
                "the MachineSet's controller has not seen it",
                |w| w.machine_set("a").observed = false,
                refused,
            ),
            (
                "a survivor fills it",
                |w| {
                    w.deployment("a").pending_removals.machines.insert("a-1".into());
                },
                refused,
            ),
            ("a Node is not Ready", |w| w.node("a-1").ready = false, refused),
            (
                "one is being updated in place",
                |w| w.machine("a-1").is_updating = true,
                refused,
            ),
            (
                "a Node is under pressure",
                |w| w.machine("a-1").unhealthy = true,
                refused,
            ),
            (
                "Cluster API has not matched a Node",
                |w| w.machine("a-1").node_ref = None,
                refused,
            ),
            (
                "a Machine has another guest's VMID",
                |w| w.guest(1002).name = "payroll".into(),
                refused,
            ),
        ],
    );
}

#[test]
fn decreasing_the_target_takes_what_never_joined_from_the_cheapest_up() {
    let decrease_by_one = |world: &World| outcome(world, RemovalRequest::Unjoined(1));
    check(
        &World::with_machines(&[Joined, Running, Running]),
        decrease_by_one,
        &[
            ("the oldest", |w| w.machine("a-3").meta.created = ago(900), "a-3"),
            ("before that a failed one", |w| w.fail("a-3"), "a-3"),
            (
                "before that the last empty replica",
                |w| {
                    w.fail("a-3");
                    w.scale("a", 5)
                },
                "replica-5",
            ),
            (
                "before that one that an earlier try annotated",
                |w| {
                    annotate(w, "a-3", 1);
                    w.scale("a", 5)
                },
                "a-3",
            ),
            (
                "nothing, if Cluster API has taken that already",
                |w| {
                    annotate(w, "a-3", 1);
                    w.machine("a-3").meta.deleting = true
                },
                "",
            ),
            (
                "the next, if one is refused",
                |w| w.guest(1002).name = "payroll".into(),
                "a-3, refused: vmid",
            ),
            (
                "never one that has had a Node",
                |w| {
                    w.add_node("a-2");
                    w.add_node("a-3");
                    w.remove_node("a-3")
                },
                "",
            ),
        ],
    );
}

#[test]
fn tidying_finishes_what_was_begun_and_clears_what_is_over() {
    let tidying = |world: &World| {
        let tidy = tidy::plan(world, &world.group("a"), Evidence::Fresh);
        let mut steps = Vec::from_iter(
            tidy.delete
                .iter()
                .map(|machine| format!("delete {}", machine.meta.name())),
        );
        steps.extend(
            tidy.unmark
                .iter()
                .map(|machine| format!("unmark {}", machine.meta.name())),
        );
        steps.extend(tidy.pending.map(|pending| format!("keep [{pending}]")));
        steps.join(", ")
    };
    /// A health check's deletion of `a-1` used up the decrement that was meant for `a-2`.
    fn absorbed(world: &mut World) {
        world.begin_removal("a", "a-2");
        world.machine("a-1").meta.deleting = true;
    }
    check(
        &World::with_machines(&[Joined, Joined]),
        tidying,
        &[
            ("nothing was begun", |_| {}, ""),
            ("Cluster API has yet to act", |w| w.begin_removal("a", "a-2"), ""),
            ("a survivor", absorbed, "delete a-2"),
            (
                "before Cluster API has seen replicas",
                |w| {
                    absorbed(w);
                    w.deployment("a").observed = false
                },
                "",
            ),
            (
                "on an offline host",
                |w| {
                    absorbed(w);
                    w.set_offline("pv1")
                },
                "",
            ),
            (
                "while paused",
                |w| {
                    absorbed(w);
                    w.cluster().paused = true
                },
                "",
            ),
            (
                "in a dry run",
                |w| {
                    absorbed(w);
                    w.policy.dry_run = true
                },
                "",
            ),
            (
                "one that has joined since",
                |w| {
                    absorbed(w);
                    w.node("a-2").meta.created = ago(1)
                },
                "unmark a-2",
            ),
            (
                "one that the operator keeps",
                |w| {
                    absorbed(w);
                    w.machine("a-2").delete_annotation = None
                },
                "keep []",
            ),
            (
                "one with another guest's VMID",
                |w| {
                    absorbed(w);
                    w.grow("a", Joined);
                    w.remove_node("a-2");
                    w.guest(1002).name = "payroll".into()
                },
                "unmark a-2",
            ),
            ("a young annotation", |w| annotate(w, "a-1", 59), ""),
            ("an old one", |w| annotate(w, "a-1", 61), "unmark a-1"),
            (
                "entries that are over",
                |w| w.deployment("a").pending_removals = PendingRemovals::parse("gone,replica-3"),
                "keep []",
            ),
            (
                "one that keeps other replicas' ids steady",
                |w| {
                    w.scale("a", 3);
                    w.deployment("a").pending_removals = PendingRemovals::parse("gone,replica-3")
                },
                "keep [replica-3]",
            ),
        ],
    );
}

#[test]
fn cancelling_ten_thousand_replicas_again_and_again_keeps_the_record_and_the_message_short() {
    let mut world = World::with_machines(&[]);
    world.scale("a", 50_000);
    for left in [40_000, 30_000, 20_000] {
        let group = world.group("a");
        let removal = removal::plan(&world, &group, &RemovalRequest::Unjoined(10_000));
        assert_eq!(removal.replicas, left);
        assert!(removal.summary(&group).ends_with(", and 9990 more"));
        assert_eq!(removal.pending.to_string(), format!("replica-1..{}", 50_000 - left));
        world.deployment("a").pending_removals = removal.pending;
        world.scale("a", left);
    }
}
