//! VMs and Nodes that a removal has left behind.

use std::sync::Arc;

use super::host_fixture::*;

const OF_THE_SOURCE: &str = "workers-b4c5d-f6g7h";

fn orphans(world: &World) -> String {
    let snapshot = world.snapshot();
    let codes = snapshot.problems().map(|(_, problem)| problem.code.into_str());
    Vec::from_iter(codes.filter(|code| code.starts_with("orphaned"))).join(",")
}

fn add_guest_named(world: &mut World, name: &str) {
    world.add_guest(
        "pv2",
        700,
        Guest {
            name: name.into(),
            ..Guest::default()
        },
    );
}

fn add_its_machine(world: &mut World) {
    world.put(Object::ProxmoxMachine(Arc::new(ProxmoxMachine {
        meta: meta(OF_THE_SOURCE),
        ..ProxmoxMachine::default()
    })));
}

fn delete_its_machine(world: &mut World, seconds_ago: u64) {
    add_its_machine(world);
    world.inventory.apply(
        Change::Deleted(Kind::ProxmoxMachine, meta(OF_THE_SOURCE)),
        ago(seconds_ago),
    );
}

#[test]
fn a_guest_that_is_named_like_a_machine_and_has_none_is_a_problem() {
    let mut start = World::with_a_pool([1, 0]);
    add_guest_named(&mut start, OF_THE_SOURCE);
    check(
        &start,
        orphans,
        &[
            ("of a group", |_| {}, "orphaned-vm"),
            (
                "of a host group that is gone",
                |w| add_guest_named(w, "workers-pv1-0a1b2c-b4c5d-f6g7h"),
                "orphaned-vm",
            ),
            (
                "of somebody else's group",
                |w| add_guest_named(w, "others-b4c5d-f6g7h"),
                "",
            ),
            (
                "a name that a person chose",
                |w| add_guest_named(w, "workers-build-cache"),
                "",
            ),
            ("it has its machine", add_its_machine, ""),
            ("a restore is under way", |w| w.cluster().paused = true, ""),
            ("which went after PVE was read", |w| delete_its_machine(w, 0), ""),
            ("or before", |w| delete_its_machine(w, 5), "orphaned-vm"),
            (
                "machines cannot be watched",
                |w| {
                    w.inventory.apply(
                        Change::Unavailable(Kind::ProxmoxMachine, outage(OutageCause::Failing)),
                        NOW,
                    );
                },
                "",
            ),
        ],
    );
}

#[test]
fn a_node_whose_machine_and_vm_are_gone_is_a_problem() {
    let mut start = World::with_a_pool([1, 0]);
    let meta = ObjectMeta {
        key: ObjectKey::cluster_scoped(OF_THE_SOURCE),
        ..meta(OF_THE_SOURCE)
    };
    start.put(Object::Node(Arc::new(Node {
        meta,
        ..Node::default()
    })));
    check(
        &start,
        orphans,
        &[
            ("both gone", |_| {}, "orphaned-node"),
            ("its VM is there", |w| add_guest_named(w, OF_THE_SOURCE), "orphaned-vm"),
            ("or may be hidden", |w| w.revoke("VM.Audit"), ""),
            ("its kubelet reports", |w| w.node(OF_THE_SOURCE).ready = true, ""),
            ("it has its machine", add_its_machine, ""),
        ],
    );

    add_guest_named(&mut start, OF_THE_SOURCE);
    let snapshot = start.snapshot();
    let mut fixes = snapshot.problems().map(|(_, problem)| &problem.fix);
    assert!(fixes.any(|fix| fix.starts_with("It is still a Node") && fix.contains("kubectl drain")));
}
