//! Each group's answer to a pod, and the Event that is made of them.

use std::sync::Arc;

use serde_json::{Value, json};

use super::host_fixture::*;
use crate::{
    capi::parse::pod::pod,
    model::views::{
        pending::Pending,
        why::{Outlook, Why},
    },
};

fn ask(world: &World, spec: &Value) -> Why {
    Why::new(
        &world.snapshot(),
        &pod(
            &serde_json::from_value(json!({"metadata": {"namespace": claim("data").namespace}, "spec": spec})).unwrap(),
        ),
    )
}

fn requesting(requests: Value) -> Value {
    json!({"containers": [{"resources": {"requests": requests}}]})
}

fn taint(world: &mut World) {
    world.annotate("a", &format!("{CAPACITY}taints"), "team=a:NoSchedule");
}

#[test]
fn a_group_is_too_small_unselected_tainted_or_blocked() {
    let tolerating = |toleration: Value| json!({"tolerations": [toleration]});
    let gpu = || requesting(json!({"nvidia.com/gpu": "1"}));
    type Edit = fn(&mut World);
    let cases: [(Value, Edit, &str); _] = [
        (requesting(json!({"cpu": "2"})), |_| {}, "can-grow"),
        (requesting(json!({"cpu": "2001m"})), |_| {}, "too-small"),
        (requesting(json!({"memory": "2Gi"})), |_| {}, "too-small"),
        (gpu(), |_| {}, "too-small"),
        (
            gpu(),
            |w| {
                w.grow("a", Stage::Joined);
                Arc::make_mut(&mut w.node("a-1").allocatable).insert("nvidia.com/gpu".into(), "1".into());
            },
            "can-grow",
        ),
        (
            json!({"nodeSelector": {"kubernetes.io/os": "linux"}}),
            |_| {},
            "can-grow",
        ),
        (
            json!({"nodeSelector": {"disk": "ssd"}}),
            |w| w.leave("pv1", gib(1)),
            "selector",
        ),
        (json!({}), taint, "taint"),
        (tolerating(json!({"key": "team", "value": "b"})), taint, "taint"),
        (
            tolerating(json!({"key": "team", "value": "a", "effect": "NoExecute"})),
            taint,
            "taint",
        ),
        (tolerating(json!({"key": "team", "value": "a"})), taint, "can-grow"),
        (tolerating(json!({"operator": "Exists"})), taint, "can-grow"),
        (json!({}), |w| w.leave("pv1", gib(1)), "reservable-memory"),
    ];
    for (spec, edit, cause) in cases {
        let mut world = World::with_machines(&[]);
        edit(&mut world);
        assert_eq!(ask(&world, &spec).groups[0].cause(), cause, "{spec}");
    }
}

#[test]
fn the_event_names_what_blocks_the_groups_that_could_take_the_pod() {
    let mut world = World::with_a_pool([0, 0]);
    world.add_group("a", &["pv1"]);
    taint(&mut world);
    assert_eq!(ask(&world, &json!({})).note(), None);

    world.leave("pv1", gib(1));
    world.set_offline("pv2");
    let note = ask(&world, &json!({})).note().unwrap();
    assert!(
        note.contains("(reservable-memory): pv1: 25 GiB") && note.contains("(host-offline)"),
        "{note}"
    );
    assert!(
        !["taint", "pool-size", "database"]
            .iter()
            .any(|word| note.contains(word)),
        "{note}"
    );
    assert_eq!(ask(&world, &json!({"nodeName": "a-1"})).note(), None);

    let note = ask(&world, &requesting(json!({"cpu": "8"}))).note().unwrap();
    assert!(
        note.starts_with("No group's Node") && note.contains("requests 8 of cpu, and its Node has 2"),
        "{note}"
    );
}

#[test]
fn with_many_groups_the_event_gives_up_the_arithmetic_first() {
    let mut world = World::example();
    (0..30).for_each(|number| world.add_group(&format!("group-{number:02}"), &["pv1"]));
    world.leave("pv1", gib(1));
    let note = ask(&world, &json!({})).note().unwrap();
    assert!(note.ends_with("group-09 (reservable-memory); and 20 more."), "{note}");
}

#[test]
fn affinities_and_volumes_are_judged_and_the_outlook_owns_up_to_the_rest() {
    let needing = |key: &str, operator: &str, value: &str| {
        let term = json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]});
        json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}})
    };
    let claiming = |name: &str| json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": name}}]});
    let spreading = |when: &str| json!({"topologySpreadConstraints": [{"whenUnsatisfiable": when}]});
    let mut world = World::with_machines(&[Stage::Joined]);
    world.store_data_on("a-1");
    world.add_volume("anywhere", &[]);
    for (spec, cause, outlook) in [
        (needing("kubernetes.io/os", "In", "linux"), "can-grow", Outlook::CanGrow),
        (
            needing("kubernetes.io/os", "NotIn", "linux"),
            "affinity",
            Outlook::NoFit,
        ),
        (
            needing("kubernetes.io/hostname", "In", "a-1"),
            "affinity",
            Outlook::NoFit,
        ),
        (
            needing("kubernetes.io/hostname", "NotIn", "a-1"),
            "can-grow",
            Outlook::CanGrow,
        ),
        (needing("cores", "Gt", "4"), "can-grow", Outlook::CannotTell),
        (claiming("data"), "volume", Outlook::NoFit),
        (claiming("anywhere"), "can-grow", Outlook::CanGrow),
        (claiming("unbound"), "can-grow", Outlook::CannotTell),
        (spreading("DoNotSchedule"), "can-grow", Outlook::CannotTell),
        (spreading("ScheduleAnyway"), "can-grow", Outlook::CanGrow),
    ] {
        let why = ask(&world, &spec);
        assert_eq!(
            (why.groups[0].cause().as_str(), why.outlook),
            (cause, outlook),
            "{spec}"
        );
    }
}

#[test]
fn pending_pods_are_grouped_by_cause_and_a_pool_is_named_once() {
    let mut world = World::with_a_pool([0, 0]);
    world.leave("pv1", gib(1));
    world.leave("pv2", gib(1));
    let pods = ["1", "64", "2"].map(|cpus| {
        let found = json!({"metadata": {"namespace": "shop", "name": cpus}, "spec": requesting(json!({"cpu": cpus}))});
        pod(&serde_json::from_value(found).unwrap())
    });
    let causes = Pending::new(&world.snapshot(), &pods, 3).causes;
    assert_eq!(
        Vec::from_iter(causes.iter().map(|cause| format!("{}: {}", cause.who(), cause.summary))),
        [
            format!("shop/1 and 1 more: no room in {POOL} (reservable-memory)"),
            format!("shop/64: no new Node would do in {POOL} (too-small)"),
        ]
    );
}

#[test]
fn a_resource_that_only_a_node_would_show_comes_with_its_annotation() {
    let fix = |has_a_device: bool, requests: Value| {
        let mut world = World::with_machines(&[]);
        world
            .template("pv1")
            .pci
            .extend(has_a_device.then(|| PciRequest::Mapped("gpu".into())));
        ask(&world, &requesting(requests)).groups.remove(0).fix
    };
    assert!(fix(true, json!({"nvidia.com/gpu": "1"})).ends_with(&format!("a with {CAPACITY}gpu-count=1.")));
    assert!(fix(true, json!({"amd.com/gpu": "1"})).ends_with("gpu-type=amd.com/gpu."));
    assert!(fix(false, json!({"hugepages-2Mi": "1Gi"})).ends_with("hugepages-2Mi=1Gi."));
    assert_eq!(fix(false, json!({"nvidia.com/gpu": "1"})), "", "its VM has no device");
}
