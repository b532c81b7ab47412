//! Which Nodes get their providerID from us.

use std::sync::Arc;

use super::fixture::{Stage::*, *};
use crate::model::{groups::problems::ProblemCode, plan::identifying};

const UUID: &str = "00000000-0000-4000-8000-000000001001";

/// `a-1` has joined as Talos's workers do.
fn with_an_empty_id() -> World {
    let mut world = World::with_machines(&[Joined, Joined]);
    world.policy.sets_provider_id = true;
    world.machine("a-1").node_ref = None;
    world.node("a-1").provider_id = None;
    world.node("a-1").system_uuid = Some(UUID.into());
    world
}

#[test]
fn an_empty_provider_id_is_filled_in_only_where_the_uuid_leaves_no_doubt() {
    fn add_a_stranger(world: &mut World, edit: fn(&mut Node)) {
        let mut node = Node::default();
        node.meta.key = ObjectKey::cluster_scoped("stranger");
        edit(&mut node);
        world.put(Object::Node(Arc::new(node)));
    }
    let filled_in = |world: &World| {
        let plan = identifying::plan(&world.snapshot());
        assert!(
            plan.iter()
                .all(|(node, id)| node.meta.name() == "a-1" && *id == format!("proxmox://{UUID}"))
        );
        !plan.is_empty()
    };
    check(
        &with_an_empty_id(),
        filled_in,
        &[
            ("its own VM's UUID", |_| {}, true),
            (
                "beside a Node that was there before",
                |w| add_a_stranger(w, |_| {}),
                true,
            ),
            ("turned off", |w| w.policy.sets_provider_id = false, false),
            ("a dry run", |w| w.policy.dry_run = true, false),
            ("a paused group", |w| w.deployment("a").paused = true, false),
            ("no group of ours", |w| w.deployment("a").annotations.clear(), false),
            (
                "it has an id",
                |w| w.node("a-1").provider_id = Some("k3s://a-1".into()),
                false,
            ),
            (
                "it waits for a cloud controller manager",
                |w| w.node("a-1").awaits_ccm = true,
                false,
            ),
            ("only its name matches", |w| w.node("a-1").system_uuid = None, false),
            (
                "another Node has the UUID",
                |w| add_a_stranger(w, |node| node.system_uuid = Some(UUID.into())),
                false,
            ),
            (
                "another Machine has it",
                |w| w.proxmox_machine("a-2").provider_id = Some(format!("proxmox://{UUID}").into()),
                false,
            ),
            (
                "its Machine is being deleted",
                |w| w.machine("a-1").meta.deleting = true,
                false,
            ),
        ],
    );
}

#[test]
fn an_id_that_we_are_about_to_fill_in_is_no_problem() {
    check(
        &with_an_empty_id(),
        |world| {
            world
                .group("a")
                .problems
                .iter()
                .any(|problem| problem.code == ProblemCode::ProviderIdMissing)
        },
        &[
            ("it has just joined", |w| w.node("a-1").meta.created = NOW, false),
            ("ten minutes later", |_| {}, true),
        ],
    );
}
