//! No data may die with the Node, and a replacement's pods must be drained and have somewhere to run.

use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::capi::parse::Parser;

fn label(world: &mut World, node: &str, key: &str, value: &str) {
    Arc::make_mut(&mut world.node(node).labels).insert(key.into(), value.into());
}

/// A bound volume as its driver writes it, through the parser. Each term is one key and its values.
fn put_volume(world: &mut World, source: &str, terms: &[(&str, &[&str])], patch: Value) {
    let term = |(key, values): &(&str, &[&str])| match values {
        [] => json!({"matchExpressions": [{"key": key, "operator": "Exists"}]}),
        _ => json!({"matchExpressions": [{"key": key, "operator": "In", "values": values}]}),
    };
    let affinity = json!({"required": {"nodeSelectorTerms": Vec::from_iter(terms.iter().map(term))}});
    let spec = json!({source: {}, "claimRef": {"namespace": "shop", "name": "data"}, "nodeAffinity": affinity});
    let mut volume = json!({"metadata": {"name": "data"}, "spec": spec, "status": {"phase": "Bound"}});
    json_patch::merge(&mut volume, &patch);
    world.put(Parser::default().parse(Kind::Volume, &volume));
}

#[test]
fn a_volume_lives_on_the_node_that_its_affinity_singles_out() {
    const ZONE: &str = "topology.kubernetes.io/zone";
    let mut start = start();
    for (key, of_first, of_second) in [
        ("openebs.io/nodeid", "7f3a", "91bc"),
        ("topology.topolvm.io/node", "a-1", "a-2"),
        ("example.com/disk", "ssd", "ssd"),
        ("kubernetes.io/os", "linux", "linux"),
        // The first Node is alone in each of these.
        (ZONE, "rack-1", "rack-2"),
        ("topology.proxmox.sinextra.dev/node", "pv1", "pv2"),
    ] {
        label(&mut start, "a-1", key, of_first);
        label(&mut start, "a-2", key, of_second);
    }
    type Terms = &'static [(&'static str, &'static [&'static str])];
    let cases: [(&str, &str, Terms, bool); 12] = [
        ("local-path", "hostPath", &[(HOSTNAME, &["a-1"])], true),
        ("on another Node", "hostPath", &[(HOSTNAME, &["a-2"])], false),
        ("a key of the user's", "local", &[("example.com/disk", &["ssd"])], true),
        ("a shared file system", "hostPath", &[], false),
        (
            "the same as a local volume",
            "local",
            &[(HOSTNAME, &[]), ("kubernetes.io/os", &["linux"])],
            false,
        ),
        ("OpenEBS", "csi", &[("openebs.io/nodeid", &["7f3a"])], true),
        ("TopoLVM", "csi", &[("topology.topolvm.io/node", &["a-1"])], true),
        ("Longhorn's strict-local", "csi", &[(HOSTNAME, &["a-1"])], true),
        (
            "a replica on each of two Nodes",
            "csi",
            &[(HOSTNAME, &["a-2"]), (HOSTNAME, &["a-1"])],
            true,
        ),
        ("Proxmox CSI", "csi", &[(ZONE, &["rack-1"])], false),
        (
            "by the host's name",
            "csi",
            &[("topology.proxmox.sinextra.dev/node", &["pv1"])],
            false,
        ),
        (
            "a driver that many Nodes can reach",
            "csi",
            &[("example.com/disk", &["ssd"])],
            false,
        ),
    ];
    for (name, source, terms, lives_there) in cases {
        let mut world = start.clone();
        put_volume(&mut world, source, terms, json!({}));
        assert_eq!(
            verdicts(&world),
            [if lives_there { "local-volume" } else { GO }; 2],
            "{name}"
        );
    }
}

#[test]
fn data_keeps_a_machine_until_it_is_gone_or_given_up() {
    const KEPT: [&str; 2] = ["local-volume"; 2];
    fn store(world: &mut World, patch: Value) {
        put_volume(world, "hostPath", &[(HOSTNAME, &["a-1"])], patch);
    }
    fn release(world: &mut World, policy: &str) {
        store(
            world,
            json!({"spec": {"persistentVolumeReclaimPolicy": policy}, "status": {"phase": "Released"}}),
        );
    }
    fn own_the_claim(world: &mut World, kind: &str) {
        let metadata =
            json!({"namespace": "shop", "name": "data", "ownerReferences": [{"kind": kind, "controller": true}]});
        world.put(Parser::default().parse(Kind::VolumeClaim, &json!({"metadata": metadata})));
    }
    let mut start = start();
    store(&mut start, json!({}));
    check(
        &start,
        verdicts,
        &[
            ("with no pod", |_| {}, KEPT),
            ("a StatefulSet's claim", |w| own_the_claim(w, "StatefulSet"), KEPT),
            ("a pod's ephemeral volume", |w| own_the_claim(w, "Pod"), [GO; 2]),
            (
                "never claimed",
                |w| store(w, json!({"spec": {"claimRef": null}})),
                [GO; 2],
            ),
            ("released, to be deleted", |w| release(w, "Delete"), [GO; 2]),
            ("released, and retained", |w| release(w, "Retain"), KEPT),
            (
                "given up on the Node",
                |w| w.node("a-1").discards_local_volumes = true,
                [GO; 2],
            ),
            (
                "given up on the group",
                |w| w.annotate("a", DISCARD_LOCAL_VOLUMES, "true"),
                [GO; 2],
            ),
            (
                "by another word than true",
                |w| w.annotate("a", DISCARD_LOCAL_VOLUMES, "false"),
                KEPT,
            ),
            (
                "given up under its pod",
                |w| {
                    w.annotate("a", DISCARD_LOCAL_VOLUMES, "true");
                    w.add_pod("a-1", |pod| pod.claims = vec![claim("data")]);
                },
                [GO; 2],
            ),
            ("its Node is unready", |w| w.node("a-1").ready = false, KEPT),
            ("its Node was deleted", |w| w.remove_node("a-1"), KEPT),
            ("its VM is gone, and the data with it", lose_the_vm, [GO; 2]),
            (
                "or is only hidden from the token",
                |w| {
                    lose_the_vm(w);
                    w.revoke("VM.Audit");
                },
                KEPT,
            ),
        ],
    );
}

#[test]
fn a_source_gives_up_the_data_of_its_outdated_host_groups_too() {
    let mut world = World::with_a_pool([1, 0]);
    world.store_data_on(&world.first_on("pv1"));
    world.begin_upgrade();
    let is_kept = |world: &World| world.group(&world.old_on("pv1")).members[0].objection.is_some();
    assert!(is_kept(&world));
    world.annotate(POOL, DISCARD_LOCAL_VOLUMES, "true");
    assert!(!is_kept(&world));
}

#[test]
fn volumes_that_cannot_be_seen_stop_every_replacement() {
    fn lose(world: &mut World, cause: OutageCause) {
        world
            .inventory
            .apply(Change::Unavailable(Kind::Volume, outage(cause)), NOW);
    }
    check(
        &start(),
        verdicts,
        &[
            (
                "we may not list them",
                |w| lose(w, OutageCause::Forbidden),
                [GO, "volumes-unread"],
            ),
            (
                "we have not managed to yet",
                |w| {
                    w.inventory.synced.remove(&Kind::Volume);
                    lose(w, OutageCause::Failing);
                },
                ["volumes-unread"; 2],
            ),
            (
                "the last list stands",
                |w| {
                    w.store_data_on("a-1");
                    lose(w, OutageCause::Failing);
                },
                ["local-volume"; 2],
            ),
        ],
    );
}

#[test]
fn a_replacement_needs_cluster_api_to_drain() {
    const KEPT: [&str; 2] = [GO, "no-drain"];
    fn add_control_plane(world: &mut World, cluster: &str, deleting: bool) {
        let meta = ObjectMeta {
            deleting,
            ..meta("control-plane")
        };
        world.put(Object::Machine(Arc::new(Machine {
            meta,
            cluster: key(cluster),
            control_plane: true,
            ..Machine::default()
        })));
    }
    let mut start = start();
    start.notes.control_plane = ControlPlane::NotHosted;
    check(
        &start,
        verdicts,
        &[
            ("no control plane", |_| {}, KEPT),
            (
                "no reference to one",
                |w| {
                    w.notes.control_plane = ControlPlane::Hosted;
                    w.cluster().control_plane = None;
                },
                KEPT,
            ),
            (
                "one that has not been read",
                |w| w.notes.control_plane = ControlPlane::Unread,
                KEPT,
            ),
            (
                "a hosted one",
                |w| w.notes.control_plane = ControlPlane::Hosted,
                [GO; 2],
            ),
            (
                "a control-plane Machine",
                |w| add_control_plane(w, "lab1", false),
                [GO; 2],
            ),
            ("that is being deleted", |w| add_control_plane(w, "lab1", true), KEPT),
            (
                "whose control plane is being deleted",
                |w| {
                    add_control_plane(w, "lab1", false);
                    w.notes.control_plane = ControlPlane::Deleting;
                },
                KEPT,
            ),
            (
                "a Node that Cluster API has never let pods onto",
                |w| {
                    w.machine("a-1").node_ref = None;
                    w.node("a-1").awaits_capi = true;
                },
                [GO; 2],
            ),
            ("of another cluster", |w| add_control_plane(w, "lab2", false), KEPT),
            (
                "its operator wants no drain",
                |w| w.machine("a-1").skips_drain = true,
                [GO; 2],
            ),
            (
                "no nodeRef",
                |w| {
                    w.notes.control_plane = ControlPlane::Hosted;
                    w.machine("a-1").node_ref = None;
                },
                KEPT,
            ),
        ],
    );
}

#[test]
fn a_replacement_must_be_where_the_pods_can_run() {
    const TIED: [&str; 2] = [GO, "tied-pod"];
    fn require(world: &mut World, terms: &[&str]) {
        world.add_pod("a-1", |pod| pod.affinity = affinity(terms));
    }
    fn mount(world: &mut World, terms: &[&str]) {
        world.add_volume("data", terms);
        world.add_pod("a-1", |pod| pod.claims = vec![claim("data")]);
    }
    fn select_ssd(world: &mut World, nodes: &[&str]) {
        nodes.iter().for_each(|node| label(world, node, "disk", "ssd"));
        require(world, &["disk=ssd"]);
    }
    /// The second Machine moves to `pv2`.
    fn put_in_racks(world: &mut World, of_pv2: &str) {
        world.migrate(1002, "pv2");
        label(world, "a-1", "k8s.io/zone", "rack-1");
        label(world, "a-2", "k8s.io/zone", of_pv2);
        mount(world, &["k8s.io/zone=rack-1"]);
    }
    check(
        &start(),
        verdicts,
        &[
            (
                "a disk on the host's own store",
                |w| mount(w, &["k8s.io/region=homelab,k8s.io/zone=pv1"]),
                TIED,
            ),
            ("a shared store", |w| mount(w, &["k8s.io/region=homelab"]), [GO; 2]),
            (
                "a copy on that other host",
                |w| mount(w, &["k8s.io/zone=pv1", "k8s.io/zone=pv2"]),
                [GO; 2],
            ),
            ("a zone that both hosts are in", |w| put_in_racks(w, "rack-1"), [GO; 2]),
            ("a zone that only one is in", |w| put_in_racks(w, "rack-2"), TIED),
            (
                "a selector for the host",
                |w| require(w, &["example.com/host=pv1"]),
                TIED,
            ),
            (
                "an affinity against the other",
                |w| require(w, &["k8s.io/zone!=pv2"]),
                TIED,
            ),
            (
                "a selector for the Node",
                |w| require(w, &["kubernetes.io/hostname=a-1"]),
                TIED,
            ),
            (
                "or for a second one",
                |w| require(w, &["kubernetes.io/hostname in (a-1,a-2)"]),
                [GO; 2],
            ),
            (
                "a label of the whole group",
                |w| select_ssd(w, &["a-1", "a-2"]),
                [GO; 2],
            ),
            ("one that was set by hand", |w| select_ssd(w, &["a-1"]), TIED),
            (
                "the only zone there is, and a host with no Node",
                |w| {
                    label(w, "a-1", "k8s.io/zone", "dc1");
                    label(w, "a-2", "k8s.io/zone", "dc1");
                    mount(w, &["k8s.io/zone=dc1"]);
                },
                [GO; 2],
            ),
            (
                "an HA group that the other host is not in",
                |w| {
                    w.migrate(1002, "pv2");
                    label(w, "a-1", "group.topology.proxmox.sinextra.dev/fast", "");
                    require(w, &["group.topology.proxmox.sinextra.dev/fast"]);
                },
                TIED,
            ),
            (
                "pods that were not looked at",
                |w| w.notes.surveys.clear(),
                [GO, "pods-unread"],
            ),
            (
                "or cannot be",
                |w| w.note_survey("a-1", Err("403".into())),
                [GO, "pods-unread"],
            ),
        ],
    );
}
