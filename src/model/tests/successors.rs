//! A snapshot takes nothing over from the one before that has since changed.

use super::fixture::*;
use crate::model::{base::selector::Selector, groups::instance_id::NodeKey};

/// The group of Node `b-1`, and whether its Machine is linked to it.
fn place_of_node(snapshot: &Snapshot) -> (Option<String>, bool) {
    let node = NodeKey {
        name: Some("b-1".into()),
        ..NodeKey::default()
    };
    let group = snapshot.group_for_node(&node).map(|group| group.name().to_owned());
    (group, snapshot.machines.iter().any(|links| links.node.is_some()))
}

#[test]
fn a_successor_has_each_node_in_the_group_that_it_is_in_now() {
    let mut start = World::with_machines(&[]);
    start.add_group("b", &["pv2"]);
    start.grow("b", Stage::Joined);
    start.deployment("b").labels = labels(&[("only", "b")]);
    let earlier = start.snapshot();
    let in_group = |name: &str| (Some(name.to_owned()), true);

    let cases: &[Case<_>] = &[
        ("nothing has changed", |_| {}, in_group("b")),
        ("the Node is gone", |world| world.remove_node("b-1"), (None, false)),
        (
            "its MachineSet has another owner",
            |world| world.machine_set("b").meta.owner = Some(world.deployment("a").meta.uid.clone()),
            in_group("a"),
        ),
        (
            "the same objects make fewer groups",
            |world| world.policy.selector = Selector::parse("only=b").unwrap(),
            in_group("b"),
        ),
        (
            "the same objects are seen for another cluster",
            |world| world.policy.cluster = key("lab2"),
            (None, false),
        ),
    ];
    check(&start, |world| place_of_node(&earlier.successor(world.clone())), cases);
}

#[test]
fn the_links_are_not_worked_out_again_for_news_from_pve() {
    let mut world = World::with_machines(&[Stage::Joined]);
    let earlier = world.snapshot();
    world.set_offline("pv1");
    let later = earlier.successor(world);
    assert!(std::sync::Arc::ptr_eq(&earlier.machines, &later.machines));
    assert!(later.groups[0].is_held());
}
