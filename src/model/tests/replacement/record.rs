//! The annotation that records a group's replacements.

use super::*;
use crate::model::plan::tidy;

#[test]
fn invented_debts_grow_no_pool_past_its_maximum() {
    let mut world = World::with_a_pool([2, 0]);
    world.annotate(POOL, MAX_SIZE, "3");
    let group = world.on("pv2");
    for number in 0..6 {
        let record = &mut world.deployment(&group).replacements;
        *record = record.with(
            &format!("invented-{number}").as_str().into(),
            replacements::Stage::Owed,
            NOW,
        );
    }
    while let Next::Step(_) = plan(&world) {
        take_step(&mut world);
    }
    assert_eq!(world.deployment(&group).replicas, 1);
}

#[test]
fn a_record_over_its_limit_holds_its_group_and_is_named() {
    let fault_with = |entries: usize| {
        let entry = serde_json::json!({"old": "a", "stage": "owed", "since": NOW});
        let record = serde_json::json!({"entries": vec![entry; entries]}).to_string();
        let metadata = serde_json::json!({"name": "a", "annotations": {replacements::REPLACING: record}});
        let group = serde_json::json!({"metadata": metadata, "spec": {"clusterName": "lab1", "replicas": 1}});
        crate::capi::parse::Parser::default()
            .parse(Kind::MachineDeployment, &group)
            .meta()
            .unreadable
            .clone()
    };
    assert_eq!(fault_with(replacements::MOST_ENTRIES), None);
    assert!(
        fault_with(3000)
            .unwrap()
            .contains("pve-autoscaler/replacing has over 64 entries")
    );
}

#[test]
fn the_record_is_read_as_it_was_released() {
    let text = r#"{"entries":[{"old":"u1","stage":"surge","since":"2026-01-01T00:00:00Z"},{"old":"u2","stage":"owed","since":"2026-01-01T00:00:00Z"},{"old":"u3","stage":"refill","since":"2026-01-01T00:00:00Z"}],"failure":{"count":1,"at":"2026-01-01T00:00:00Z","cause":"why"}}"#;
    assert_eq!(Replacements::parse(text).unwrap().value().as_deref(), Some(text));
}

/// As `clusterctl move` does.
fn give_new_uids(world: &mut World) {
    for machine in world.inventory.machines.values_mut() {
        let meta = &mut std::sync::Arc::make_mut(machine).meta;
        (meta.uid, meta.created) = (format!("{}-moved", meta.name()).as_str().into(), NOW);
    }
}

#[test]
fn a_replacement_goes_on_once_its_machines_have_new_uids() {
    let mut world = surging();
    arrive(&mut world, Joined);
    give_new_uids(&mut world);
    assert_eq!(next(&world), "remove outdated pv1 #1");
}

#[test]
fn a_moved_machine_keeps_its_mark_until_cluster_api_has_taken_it() {
    let mut world = World::with_machines(&[Joined, Joined]);
    world.begin_removal("a", "a-1");
    world.machine("a-1").delete_annotation = Some(DeleteAnnotation::Ours(ago(300)));
    give_new_uids(&mut world);
    let unmarks = |world: &World| tidy::plan(world, &world.group("a"), Evidence::Fresh).unmark.len();
    assert_eq!(unmarks(&world), 0);
    world.scale("a", 2);
    assert_eq!(unmarks(&world), 1);
}
