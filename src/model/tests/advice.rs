//! What we tell people to do, where following it to the letter could do harm.

use serde_json::json;

use super::fixture::*;
use crate::capi::parse::Parser;
use crate::model::{
    groups::{
        advice::{proposed_sizes, to_annotate, to_end_a_contest},
        problems::ProblemCode,
    },
    resolve::template_copies::{CopyCommands, spare_vmids},
    views::report::Report,
};

fn group_of_eight() -> World {
    let mut world = World::with_machines(&[]);
    world.scale("a", 8);
    world
}

#[test]
fn replicas_is_removed_only_after_the_annotations_that_keep_the_size() {
    let asked_first = |world: &World| {
        let advice = to_end_a_contest(&world.group("a").deployment);
        [advice.contains("min-size=0"), advice.contains("max-size=8")]
    };
    check(
        &group_of_eight(),
        asked_first,
        &[
            ("no min-size", |_| {}, [true, false]),
            ("both", |w| w.annotate("a", MIN_SIZE, "2"), [false, false]),
            (
                "a max-size below the size",
                |w| w.annotate("a", MAX_SIZE, "5"),
                [true, true],
            ),
        ],
    );
}

#[test]
fn proposed_sizes_remove_no_node_and_contradict_no_minimum() {
    let values = |world: &World| {
        let sizes = proposed_sizes(&world.inventory.machine_deployments[&key("a")]);
        Vec::from_iter(sizes.into_iter().map(|(_, value)| value)).join(" to ")
    };
    check(
        &group_of_eight(),
        values,
        &[
            ("none yet", |_| {}, "8 to 13"),
            ("a minimum", |w| w.annotate("a", MIN_SIZE, "20"), "20"),
        ],
    );
}

#[test]
fn a_templates_copy_gets_an_id_that_no_vm_will_and_a_store_that_its_host_has() {
    let commands = |world: &World| {
        let original = TemplateId {
            host: "pv1".into(),
            vmid: 101,
        };
        let vmid = spare_vmids(world).next().unwrap();
        let mut commands = CopyCommands::new(world, &original, "ubuntu", &"pv2".into(), vmid).on_source;
        commands.retain(|command| !command.starts_with("qm clone"));
        commands.join(" && ")
    };
    check(
        &World::with_machines(&[]),
        commands,
        &[
            ("the same stores", |_| {}, "qm migrate 1000000 pv2"),
            (
                "an id that is taken",
                |w| w.add_guest("pv1", 1_000_000, Guest::default()),
                "qm migrate 1000001 pv2",
            ),
            (
                "a vmIDRange up there",
                |w| w.spec("a").vmid_range = Some(999_000..=1_000_500),
                "qm migrate 1000501 pv2",
            ),
            (
                "a vmIDRange that ends at the last id",
                |w| w.spec("a").vmid_range = Some(2_000_000..=999_999_999),
                "qm migrate 1000000 pv2",
            ),
            (
                "a vmIDRange of every id",
                |w| w.spec("a").vmid_range = Some(100..=999_999_999),
                "qm migrate 999999999 pv2",
            ),
            (
                "another store",
                |w| w.listed_store("pv2", "local-lvm").name = "tank".into(),
                "qm migrate 1000000 pv2 --targetstorage tank",
            ),
            (
                "of another kind",
                |w| {
                    w.listed_store("pv2", "local-lvm").name = "tank".into();
                    w.store("pv1", "local-lvm").plugin = "zfspool".into();
                },
                "vzdump 101 --stdout | ssh pv2 'qmrestore - 1000000 --unique 1 --storage tank'",
            ),
            (
                "a shared store that the host lacks",
                |w| {
                    w.template("pv1").disks[0].store = "ceph".into();
                    w.cluster_host("pv2").stores.retain(|store| store.name != "ceph");
                },
                "vzdump 101 --stdout | ssh pv2 'qmrestore - 1000000 --unique 1 --storage local-lvm'",
            ),
            (
                "a local ISO image",
                |w| {
                    let iso = AttachedIso {
                        key: "ide2".into(),
                        store: "local".into(),
                        volume: "iso/debian.iso".into(),
                    };
                    w.template("pv1").isos.push(iso);
                },
                "qm set 1000000 --ide2 none,media=cdrom && qm migrate 1000000 pv2",
            ),
        ],
    );
}

#[test]
fn a_limit_is_full_only_if_nothing_is_broken() {
    let is_full = |world: &World| world.limit("a", LimitName::Storage).full;
    check(
        &World::with_machines(&[]),
        is_full,
        &[
            ("room", |_| {}, false),
            ("used up", |w| w.store("pv1", "local-lvm").available = gib(1), true),
            ("down", |w| w.store("pv1", "local-lvm").active = false, false),
        ],
    );
}

#[test]
fn a_host_that_cannot_be_read_gives_its_group_no_placeholder_for_room() {
    let mut world = World::example();
    world.add_group("a", &["pv1", "pv2"]);
    world.set_offline("pv2");
    world.pve.hosts.remove("pv2");
    let counts = |limits: &[Limit]| limits.iter().filter(|limit| limit.nodes == Some(1000)).count();
    let report = Report::new(&world.snapshot(), Vec::new(), NOW);
    assert!(counts(&world.group("a").limits) > 0 && counts(&report.groups[0].limits) == 0);
}

/// A MachineDeployment of 8 whose size annotations `by` has set, and whose `replicas` is `manager`'s.
fn kept_by(manager: &str, by: &str) -> World {
    let owned = json!({"f:metadata": {"f:annotations": {format!("f:{MIN_SIZE}"): {}, format!("f:{MAX_SIZE}"): {}}}});
    let managers = json!([
        {"manager": manager, "operation": "Apply", "fieldsV1": {"f:spec": {"f:replicas": {}}}},
        {"manager": by, "fieldsV1": owned},
    ]);
    let metadata = json!({"name": "a", "namespace": "default", "annotations": {MIN_SIZE: "2", MAX_SIZE: "20"}, "managedFields": managers});
    let mut world = group_of_eight();
    let deployment = json!({"metadata": metadata, "spec": {"clusterName": "lab1", "replicas": 8}});
    world.put(Parser::default().parse(Kind::MachineDeployment, &deployment));
    world
}

#[test]
fn annotations_are_advised_in_the_form_that_their_keeper_leaves_alone() {
    for (manager, expected) in [
        ("kubectl", "kubectl -n default annotate machinedeployment a key=2"),
        (
            "kustomize-controller",
            "In Git, add to the metadata.annotations of a:\nkey: \"2\"",
        ),
        ("argocd-controller", "ignoreDifferences"),
        ("helm", "In its Helm chart"),
        ("Terraform", "\n\"key\" = \"2\""),
    ] {
        let advice = to_annotate(&kept_by(manager, manager).group("a").deployment, &[("key", "2".into())]);
        assert!(advice.contains(expected), "{manager}: {advice}");
    }
}

#[test]
fn no_advice_takes_replicas_out_of_a_manifest_that_lacks_a_size() {
    let mut deployment = (*kept_by("helm", "helm").group("a").deployment).clone();
    deployment.annotations.remove(MIN_SIZE);
    deployment.annotations.insert(MAX_SIZE.into(), "5".into());
    let advice = to_annotate(&deployment, &[("key", "2".into()), (MAX_SIZE, "5".into())]);
    assert!(
        advice.contains("min-size: \"0\"") && advice.contains("max-size: \"8\""),
        "{advice}"
    );
}

/// Flux takes off what `kubectl annotate` has added. With `replicas` gone too, Cluster API would make 8 workers 1.
#[test]
fn sizes_that_were_set_by_hand_go_into_the_manifest_before_replicas_leaves_it() {
    for (by, is_by_hand) in [("kubectl-annotate", true), ("kustomize-controller", false)] {
        let group = kept_by("kustomize-controller", by).group("a");
        let advice = to_end_a_contest(&group.deployment);
        assert_eq!(
            advice.contains("min-size=2 and") && advice.contains("max-size=20"),
            is_by_hand,
            "{advice}"
        );
        let problem = group
            .problems
            .iter()
            .find(|problem| problem.code == ProblemCode::AnnotationsByHand);
        assert_eq!(
            problem.is_some_and(|problem| problem.fix.contains("max-size: \"20\"")),
            is_by_hand
        );
    }
}
