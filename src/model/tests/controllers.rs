//! What Cluster API and the infrastructure provider say is shown, and what they will not do is not offered.

use serde_json::{Value, json};

use super::fixture::{Stage::*, *};
use crate::{
    capi::parse::Parser,
    model::{
        groups::{
            instances::InstanceState,
            problems::ProblemCode::{self, *},
        },
        plan::removal::{self, RemovalRequest},
    },
};

fn parsed(kind: Kind, status: Value) -> Object {
    let spec = json!({"sourceNode": "pv1", "templateID": 101});
    Parser::default().parse(
        kind,
        &json!({"metadata": {"generation": 4}, "spec": spec, "status": status}),
    )
}

fn false_condition(kind: &str, reason: &str, message: &str) -> Value {
    json!({"conditions": [{"type": kind, "status": "False", "reason": reason, "message": message}]})
}

#[test]
fn a_machine_sets_block_and_progress_are_read_in_either_version() {
    let scaling_up =
        |message: &str| json!({"conditions": [{"type": "ScalingUp", "message": message, "observedGeneration": 4}]});
    let preflight = "Scaling up from 0 to 2 replicas is blocked because:\n* it is upgrading\n* X does not exist";
    let refused = false_condition("MachinesCreated", "InfrastructureTemplateCloningFailed", "denied");
    for (status, blocked, observed) in [
        (json!({"observedGeneration": 4}), None, true),
        (
            json!({"observedGeneration": 3, "conditions": [{"type": "Paused", "observedGeneration": 4}]}),
            None,
            false,
        ),
        (scaling_up("Scaling up from 0 to 2 replicas"), None, true),
        (scaling_up(preflight), Some("it is upgrading; X does not exist"), true),
        (
            scaling_up("Scaling up would be blocked because X does not exist"),
            Some("X does not exist"),
            true,
        ),
        (
            json!({"v1beta2": scaling_up(preflight)}),
            Some("it is upgrading; X does not exist"),
            true,
        ),
        (json!({"deprecated": {"v1beta1": refused}}), Some("denied"), false),
        (
            false_condition("MachinesCreated", "PreflightCheckFailed", "skew"),
            Some("skew"),
            false,
        ),
    ] {
        let Object::MachineSet(set) = parsed(Kind::MachineSet, status.clone()) else {
            panic!()
        };
        assert_eq!((set.blocked.as_deref(), set.observed), (blocked, observed), "{status}");
    }
}

#[test]
fn every_error_of_capmox_is_read_at_any_stage_in_either_version() {
    let (new, old) = ("VirtualMachineProvisioned", "VMProvisioned");
    for (kind, reason, message, expected) in [
        (new, "Cloning", "", None),
        (old, "WaitingForStaticIPAllocation", "", None),
        (
            new,
            "WaitingForVMPowerUp",
            "qmstart: no bridge",
            Some("qmstart: no bridge"),
        ),
        (
            new,
            "WaitingForStaticIPAllocation",
            "a claim conflicts",
            Some("a claim conflicts"),
        ),
        (new, "PoweringOnFailed", "locked", Some("locked")),
        (new, "DeletionFailed", "", Some("DeletionFailed")),
        (old, "PoweringOnFailed", "locked", Some("locked")),
        (old, "TaskFailure", "timeout", Some("timeout")),
        (
            old,
            "VMProvisionFailed",
            "expected VM name to match a but it was payroll",
            Some("its VMID belongs to another guest"),
        ),
    ] {
        let Object::ProxmoxMachine(machine) = parsed(Kind::ProxmoxMachine, false_condition(kind, reason, message))
        else {
            panic!()
        };
        assert_eq!(machine.error.as_deref(), expected, "{kind} {reason}");
    }
    for kind in ["ProxmoxAvailable", "ClusterReady"] {
        let Object::ProxmoxCluster(cluster) =
            parsed(Kind::ProxmoxCluster, false_condition(kind, "ProxmoxUnreachable", "401"))
        else {
            panic!()
        };
        assert_eq!(cluster.error.as_deref(), Some("401"));
    }
}

#[test]
fn cluster_apis_word_that_a_node_is_gone_is_read() {
    for (reason, is_gone) in [("NodeDeleted", true), ("NodeNotFound", true), ("NodeNotHealthy", false)] {
        let Object::Machine(machine) = parsed(Kind::Machine, false_condition("NodeHealthy", reason, "")) else {
            panic!()
        };
        assert_eq!(machine.node_is_gone, is_gone, "{reason}");
    }
}

#[test]
fn blocked_replicas_are_failed_if_they_can_be_given_back_and_otherwise_left_out() {
    let mut start = World::with_machines(&[Joined]);
    start.scale("a", 3);
    start.machine_set("a").blocked = Some("it is upgrading".into());
    check(
        &start,
        |world| {
            let group = world.group("a");
            let has_its_message = |state: &InstanceState| matches!(state, InstanceState::Failed(failure) if failure.message.ends_with("it is upgrading"));
            let failed = group
                .instance_list
                .instances
                .iter()
                .filter(|instance| has_its_message(&instance.state));
            let left = removal::plan(world, &group, &RemovalRequest::Unjoined(2)).replicas;
            (group.headroom, group.target(), failed.count(), left)
        },
        &[
            ("blocked", |_| {}, (0, 3, 2, 1)),
            ("not blocked", |w| w.machine_set("a").blocked = None, (9, 3, 0, 1)),
            ("and held", |w| w.policy.dry_run = true, (0, 1, 0, 3)),
            (
                "and Cluster API might take a Node instead",
                |w| w.node("a-1").ready = false,
                (0, 1, 0, 3),
            ),
            ("only an outdated MachineSet is", |w| w.begin_rollout("a"), (8, 3, 0, 3)),
        ],
    );
    assert!(
        start
            .limit("a", LimitName::Provider)
            .detail
            .ends_with("it is upgrading")
    );
}

/// We remove a provisioned Machine for not joining, and it goes.
fn give_up(world: &mut World, created: u64) {
    let machine = Machine {
        meta: ObjectMeta {
            owner: Some("a-set".into()),
            created: ago(created),
            ..meta(&format!("lost-{created}"))
        },
        provider_id: Some("proxmox://x".into()),
        node_when_marked: Some(NodeWhenMarked(None)),
        ..Machine::default()
    };
    world.inventory.never_joined.note(&machine, NOW);
}

fn give_up_two(world: &mut World) {
    give_up(world, 100);
    give_up(world, 200);
}

fn join(world: &mut World, created: u64) {
    world.add_node("a-1");
    world.machine("a-1").meta.created = ago(created);
    let machine = world.machine("a-1").clone();
    world.put(Object::Machine(machine.into()));
}

#[test]
fn vms_that_do_not_become_nodes_are_named() {
    fn report(world: &mut World) {
        world.proxmox_machine("a-1").error = Some("qmstart: no bridge".into());
    }
    fn report_deletion(world: &mut World, seconds: u64) {
        report(world);
        world.machine("a-1").meta.deleting = true;
        world.proxmox_machine("a-1").meta.deleting = true;
        world.proxmox_machine("a-1").deleting_since = Some(ago(seconds));
    }
    check(
        &World::with_machines(&[Running]),
        |world| Vec::<ProblemCode>::from_iter(world.snapshot().problems().map(|(_, problem)| problem.code)),
        &[
            ("booting", |_| {}, vec![]),
            (
                "for five minutes",
                |w| w.proxmox_machine("a-1").provisioned_seen = Some(ago(300)),
                vec![NeverJoined],
            ),
            ("one was given up", |w| give_up(w, 100), vec![]),
            ("two", give_up_two, vec![NeverJoined]),
            (
                "and an older Machine has a Node",
                |w| {
                    give_up_two(w);
                    join(w, 600)
                },
                vec![NeverJoined],
            ),
            (
                "and a newer one has joined",
                |w| {
                    give_up_two(w);
                    join(w, 50)
                },
                vec![],
            ),
            (
                "and the template has been changed",
                |w| {
                    give_up_two(w);
                    w.begin_rollout("a")
                },
                vec![],
            ),
            (
                "an hour ago",
                |w| {
                    give_up_two(w);
                    join(w, 600);
                    w.now += Duration::from_secs(3600)
                },
                vec![],
            ),
            (
                "provisioned and stopped",
                |w| w.guest(1001).running = false,
                vec![NeverStarted],
            ),
            (
                "in a reading from before that",
                |w| {
                    w.guest(1001).running = false;
                    w.proxmox_machine("a-1").provisioned_seen = Some(NOW)
                },
                vec![],
            ),
            ("an error that is retried", report, vec![ProviderError]),
            (
                "on a Machine that has joined",
                |w| {
                    report(w);
                    join(w, 50)
                },
                vec![ProviderError],
            ),
            (
                "on one whose deletion has just begun",
                |w| report_deletion(w, 59),
                vec![],
            ),
            (
                "on one that cannot be deleted",
                |w| report_deletion(w, 60),
                vec![ProviderError],
            ),
            (
                "on one that has failed",
                |w| {
                    report(w);
                    w.fail("a-1")
                },
                vec![MachineFailed],
            ),
            (
                "a failure after it joined",
                |w| {
                    join(w, 50);
                    w.fail("a-1")
                },
                vec![ProviderError],
            ),
            (
                "an error of the whole cluster",
                |w| w.proxmox_cluster().error = Some("401".into()),
                vec![ProviderError],
            ),
        ],
    );
}

#[test]
fn a_bootstrap_template_that_is_missing_or_unread_blocks_and_one_that_is_hidden_does_not() {
    fn never_list(world: &mut World, cause: OutageCause) {
        world.inventory.synced.remove(&Kind::TalosTemplate);
        world
            .inventory
            .apply(Change::Unavailable(Kind::TalosTemplate, outage(cause)), NOW);
    }
    let mut start = World::with_machines(&[]);
    let reference = ObjectRef {
        kind: "TalosConfigTemplate".into(),
        key: key("workers"),
    };
    start.deployment("a").template_spec.bootstrap = Some(reference);
    let template = BootstrapTemplate {
        meta: meta("other"),
        ..BootstrapTemplate::default()
    };
    start.put(Object::TalosTemplate(template.into()));
    check(
        &start,
        |world| world.group("a").binding().unwrap().name == LimitName::Provider,
        &[
            ("missing", |_| {}, true),
            (
                "there",
                |w| w.deployment("a").template_spec.bootstrap.as_mut().unwrap().key = key("other"),
                false,
            ),
            ("not read yet", |w| never_list(w, OutageCause::Failing), true),
            ("we may not look", |w| never_list(w, OutageCause::Forbidden), false),
        ],
    );
}
