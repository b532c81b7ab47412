//! The minimum, target and maximum that cluster-autoscaler is told.

use super::fixture::{Stage::*, *};

/// Of the groups `a` on `pv1`, and `b` on `pv2`.
fn sizes(world: &World) -> [[u32; 3]; 2] {
    ["a", "b"]
        .map(|name| world.group(name))
        .map(|group| [group.min_size(), group.target(), group.max_size()])
}

#[test]
fn each_group_reports_what_it_can_reach() {
    let mut start = World::with_machines(&[Joined, Joined]);
    start.add_group("b", &["pv2"]);
    start.leave("pv1", gib(5));
    start.leave("pv2", gib(7));
    check(
        &start,
        sizes,
        &[
            ("each host's room", |_| {}, [[0, 2, 4], [0, 0, 3]]),
            (
                "a minimum beyond the room",
                |w| w.annotate("b", MIN_SIZE, "5"),
                [[0, 2, 4], [3, 0, 3]],
            ),
            (
                "a minimum that equals the maximum",
                |w| {
                    w.annotate("a", MIN_SIZE, "2");
                    w.annotate("a", MAX_SIZE, "2");
                },
                [[2, 2, 2], [0, 0, 3]],
            ),
            (
                "an offline host holds only its own group",
                |w| w.set_offline("pv1"),
                [[2, 2, 2], [0, 0, 3]],
            ),
            (
                "a migrated worker counts where it runs",
                |w| w.migrate(1001, "pv2"),
                [[0, 2, 5], [0, 0, 2]],
            ),
            (
                "a shared store is divided",
                |w| {
                    for (group, host) in [("a", "pv1"), ("b", "pv2")] {
                        w.spec(group).storage = Some("ceph".into());
                        w.store(host, "ceph").total = gib(100);
                        w.store(host, "ceph").available = gib(55);
                    }
                },
                [[0, 2, 3], [0, 0, 1]],
            ),
        ],
    );
}
