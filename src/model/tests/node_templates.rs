//! The Node that a group's next Machine would become.

use super::fixture::{Stage::*, *};
use crate::model::groups::{
    node_template::{NodeTemplate, drift},
    problems::ProblemCode,
};

fn node(world: &World) -> NodeTemplate {
    world.group("a").node_template.unwrap_or_else(NodeTemplate::unusable)
}

/// Has the group `a` name a bootstrap template, which need not exist.
fn bootstrapped_by(world: &mut World, kind: &str) {
    let reference = Some(ObjectRef {
        kind: kind.into(),
        key: key("a"),
    });
    world.deployment("a").template_spec.bootstrap = reference.clone();
    world.machine_set("a").template_spec.bootstrap = reference;
}

fn with_kubelet(world: &mut World, edit: fn(&mut BootstrapTemplate)) {
    bootstrapped_by(world, "TalosConfigTemplate");
    let mut kubelet = BootstrapTemplate {
        meta: meta("a"),
        ..BootstrapTemplate::default()
    };
    edit(&mut kubelet);
    world.put(Object::TalosTemplate(kubelet.into()));
}

fn with_unreadable_kubelet(world: &mut World) {
    with_kubelet(world, |kubelet| kubelet.meta.unreadable = Some("injected".into()));
}

/// The watch of Talos's templates fails, after it has listed them.
fn lose_talos(world: &mut World, cause: OutageCause) {
    world
        .inventory
        .apply(Change::Unavailable(Kind::TalosTemplate, outage(cause)), NOW);
}

/// The same, from the first attempt.
fn never_see_talos(world: &mut World, cause: OutageCause) {
    bootstrapped_by(world, "TalosConfigTemplate");
    world.inventory.synced.remove(&Kind::TalosTemplate);
    lose_talos(world, cause);
}

fn taints(texts: &[&str]) -> Vec<Taint> {
    texts.iter().map(|text| parse_taint(text).unwrap()).collect()
}

fn set(map: &mut std::sync::Arc<Labels>, key: &str, value: &str) {
    std::sync::Arc::make_mut(map).insert(key.into(), value.into());
}

/// Gives another group a Node of the same shape.
fn neighbour(world: &mut World) -> &mut Node {
    world.add_group("b", &["pv2"]);
    world.grow("b", Joined);
    world.node("b-1")
}

fn capacity_annotation(world: &mut World, name: &str, value: &str) {
    world.annotate("a", &format!("{CAPACITY}{name}"), value);
}

#[test]
fn what_is_allocatable_comes_from_the_best_source_there_is() {
    let allocatable = |world: &World| ["cpu", "memory", "pods"].map(|name| node(world).allocatable[name].clone());
    check(
        &World::with_machines(&[]),
        allocatable,
        &[
            ("an estimate", |_| {}, ["2", "1847Mi", "110"]),
            (
                "the PVE template's size",
                |w| {
                    w.spec("a").memory = None;
                    w.spec("a").cores = None
                },
                ["1", "843Mi", "110"],
            ),
            (
                "the kubelet's reservations",
                |w| {
                    with_kubelet(w, |kubelet| {
                        kubelet.reserved.memory = Bytes::mib(200);
                        kubelet.reserved.millicpus = 100;
                        kubelet.max_pods = Some(50);
                    });
                },
                ["1900m", "1647Mi", "50"],
            ),
            (
                "its threshold, and its pods for each core",
                |w| {
                    with_kubelet(w, |kubelet| {
                        kubelet.eviction.memory = Threshold::Percent(25.0);
                        kubelet.pods_per_core = Some(10);
                    });
                },
                ["2", "1460Mi", "20"],
            ),
            (
                "more reserved than there is",
                |w| {
                    with_kubelet(w, |kubelet| {
                        kubelet.reserved.memory = gib(4);
                        kubelet.reserved.millicpus = 4000;
                    });
                },
                ["0", "0", "110"],
            ),
            (
                "another group's capacity, under our kubelet",
                |w| {
                    neighbour(w);
                    with_kubelet(w, |kubelet| {
                        kubelet.reserved.memory = gib(1);
                        kubelet.reserved.millicpus = 500;
                    });
                },
                ["1500m", "839Mi", "110"],
            ),
            (
                "and not under its own",
                |w| {
                    let node = neighbour(w);
                    set(&mut node.capacity, "pods", "20");
                    node.allocatable = labels(&[("cpu", "1"), ("memory", "1Gi"), ("pods", "20")]).into();
                },
                ["2", "1863Mi", "110"],
            ),
            (
                "less its huge pages",
                |w| set(&mut neighbour(w).capacity, "hugepages-2Mi", "512Mi"),
                ["2", "1351Mi", "110"],
            ),
            (
                "less the huge pages of our bootstrap template",
                |w| with_kubelet(w, |kubelet| kubelet.huge_pages = labels(&[("hugepages-2Mi", "1Gi")])),
                ["2", "823Mi", "110"],
            ),
            (
                "or of an annotation",
                |w| capacity_annotation(w, "hugepages-2Mi", "512Mi"),
                ["2", "1335Mi", "110"],
            ),
            (
                "which also come off an annotated size",
                |w| {
                    capacity_annotation(w, "hugepages-1Gi", "1Gi");
                    capacity_annotation(w, "memory", "1800Mi");
                },
                ["2", "776Mi", "110"],
            ),
            (
                "a declared reservation",
                |w| w.annotate("a", RESERVED, "cpu=50m,memory=484Mi"),
                ["1950m", "1463Mi", "110"],
            ),
            (
                "what our own Node reports",
                |w| {
                    w.grow("a", Joined);
                    w.node("a-1").allocatable = labels(&[("cpu", "1"), ("memory", "1Gi"), ("pods", "20")]).into();
                },
                ["1", "1Gi", "20"],
            ),
            (
                "no pod, until the bootstrap template has been looked for",
                |w| never_see_talos(w, OutageCause::Failing),
                ["1", "1Mi", "0"],
            ),
            (
                "an estimate, if we may not look",
                |w| never_see_talos(w, OutageCause::Forbidden),
                ["2", "1847Mi", "110"],
            ),
            (
                "the last reading, while the watch fails",
                |w| {
                    with_kubelet(w, |kubelet| kubelet.max_pods = Some(50));
                    lose_talos(w, OutageCause::Failing);
                },
                ["2", "1847Mi", "50"],
            ),
            ("a live Node", |w| w.grow("a", Joined), ["2", "1863Mi", "110"]),
            (
                "another group's, of the same shape",
                |w| {
                    w.add_group("b", &["pv2"]);
                    w.grow("b", Joined)
                },
                ["2", "1863Mi", "110"],
            ),
            (
                "but not of another",
                |w| {
                    w.add_group("b", &["pv2"]);
                    w.spec("b").memory = Some(gib(4));
                    w.grow("b", Joined)
                },
                ["2", "1847Mi", "110"],
            ),
            (
                "nor one that is not Ready",
                |w| {
                    w.grow("a", Joined);
                    w.node("a-1").ready = false
                },
                ["2", "1847Mi", "110"],
            ),
            (
                "an annotation, key by key",
                |w| capacity_annotation(w, "memory", "3Gi"),
                ["2", "3Gi", "110"],
            ),
            (
                "an unknown size takes no pod",
                |w| {
                    w.spec("a").memory = None;
                    w.spec("a").source = VmSource::Template(TemplateId {
                        host: "pv1".into(),
                        vmid: 404,
                    });
                },
                ["1", "1Mi", "0"],
            ),
        ],
    );
}

#[test]
fn the_labels_are_those_that_would_reach_the_node() {
    const ZONE: &str = "topology.kubernetes.io/zone";
    const REGION: &str = "topology.kubernetes.io/region";
    fn a_node_in_zone(world: &mut World, zone: &str) {
        world.add_group("b", &["pv2"]);
        world.grow("b", Joined);
        world.node("b-1").labels = labels(&[(ZONE, zone), (REGION, "home")]).into();
    }
    let of_interest = |world: &World| {
        let mut labels = node(world).labels;
        labels.retain(|key, _| {
            !["kubernetes.io/", "beta.", "topology.proxmox."]
                .iter()
                .any(|usual| key.starts_with(usual))
        });
        labels
    };
    check(
        &World::with_machines(&[]),
        of_interest,
        &[
            ("none", |_| {}, labels(&[])),
            (
                "those that Cluster API passes on",
                |w| {
                    w.deployment("a").machine_labels = labels(&[
                        ("node.cluster.x-k8s.io/pool", "w"),
                        ("node-role.kubernetes.io/w", ""),
                        ("team", "x"),
                    ]);
                },
                labels(&[("node.cluster.x-k8s.io/pool", "w"), ("node-role.kubernetes.io/w", "")]),
            ),
            (
                "an annotation over the kubelet's",
                |w| {
                    with_kubelet(w, |kubelet| kubelet.labels = labels(&[("disk", "ssd"), ("tier", "1")]));
                    capacity_annotation(w, "labels", "tier=2");
                },
                labels(&[("disk", "ssd"), ("tier", "2")]),
            ),
            (
                "its own host, where zones are hosts",
                |w| a_node_in_zone(w, "pv2"),
                labels(&[(ZONE, "pv1"), (REGION, "home")]),
            ),
            (
                "no zone, where they are not",
                |w| a_node_in_zone(w, "rack-2"),
                labels(&[(REGION, "home")]),
            ),
            (
                "--region",
                |w| w.policy.region = Some("attic".into()),
                labels(&[(ZONE, "pv1"), (REGION, "attic")]),
            ),
            (
                "no zone for several hosts",
                |w| {
                    w.policy.region = Some("attic".into());
                    w.add_group("a", &["pv1", "pv2"])
                },
                labels(&[(REGION, "attic")]),
            ),
        ],
    );
}

#[test]
fn taints_add_up_and_the_later_source_wins() {
    let mut world = World::with_machines(&[]);
    with_kubelet(&mut world, |kubelet| kubelet.taints = taints(&["batch=old:NoSchedule"]));
    world.deployment("a").machine_taints = taints(&["spot:NoExecute"]);
    capacity_annotation(&mut world, "taints", "batch=new:NoSchedule");
    assert_eq!(node(&world).taints, taints(&["batch=new:NoSchedule", "spot:NoExecute"]));
}

#[test]
fn taints_that_a_starting_node_sheds_are_left_out() {
    let mut world = World::with_machines(&[]);
    with_kubelet(&mut world, |kubelet| {
        kubelet.taints = taints(&[
            "node.cilium.io/agent-not-ready=true:NoExecute",
            "node.cluster.x-k8s.io/uninitialized:NoSchedule",
            "startup-taint.cluster-autoscaler.kubernetes.io/driver:NoSchedule",
            "example.com/warming:NoSchedule",
        ]);
    });
    assert_eq!(node(&world).taints, taints(&["example.com/warming:NoSchedule"]));
    world.policy.startup_taints = vec!["example.com/warming".into()];
    assert_eq!(node(&world).taints, []);
}

/// Two Nodes that have the label `pool` and the taint `batch`, from a kind of template that we have no adapter for.
fn with_two_batch_nodes() -> World {
    let mut world = World::with_machines(&[Joined, Joined]);
    bootstrapped_by(&mut world, "MicroK8sConfigTemplate");
    for name in ["a-1", "a-2"] {
        world.node(name).labels = labels(&[("pool", "batch")]).into();
        world.node(name).taints = taints(&["batch:NoSchedule"]);
    }
    world
}

#[test]
fn a_groups_own_nodes_stand_in_for_a_bootstrap_template_that_cannot_be_read() {
    const BOTH: &str = "pool batch:NoSchedule";
    let learned = |world: &World| {
        let NodeTemplate { labels, taints, .. } = node(world);
        let is_usual = |key: &String| key.starts_with("kubernetes.io/") || key.starts_with("beta.");
        let mut words = Vec::from_iter(labels.into_keys().filter(|key| !is_usual(key)));
        words.extend(taints.iter().map(ToString::to_string));
        words.join(" ")
    };
    fn in_a_rack(world: &mut World) {
        for name in ["a-1", "a-2"] {
            set(&mut world.node(name).labels, "topology.kubernetes.io/zone", "rack-1");
        }
    }
    check(
        &with_two_batch_nodes(),
        learned,
        &[
            ("another kind", |_| {}, BOTH),
            (
                "a kind that we may not list",
                |w| never_see_talos(w, OutageCause::Forbidden),
                BOTH,
            ),
            (
                "or have not listed yet",
                |w| never_see_talos(w, OutageCause::Failing),
                BOTH,
            ),
            (
                "a template with a part that we cannot read",
                with_unreadable_kubelet,
                BOTH,
            ),
            ("not one that we can read", |w| with_kubelet(w, |_| {}), ""),
            (
                "not a label of one Node",
                |w| w.node("a-2").labels = labels(&[]).into(),
                "batch:NoSchedule",
            ),
            ("not a taint of one Node", |w| w.node("a-2").taints.clear(), "pool"),
            (
                "a Node that is still starting has no say",
                |w| {
                    w.node("a-2").labels = labels(&[]).into();
                    w.node("a-2").awaits_capi = true;
                },
                BOTH,
            ),
            (
                "not the name or the state of an only Node",
                |w| {
                    w.remove_node("a-2");
                    set(&mut w.node("a-1").labels, "machine", "a-1");
                    let leaving = [
                        "ToBeDeletedByClusterAutoscaler=1:NoSchedule",
                        "node.kubernetes.io/unschedulable:NoSchedule",
                    ];
                    w.node("a-1").taints.extend(taints(&leaving));
                },
                BOTH,
            ),
            (
                "not Nodes from an earlier template",
                |w| w.machine_set("a").template_spec.bootstrap = None,
                "",
            ),
            (
                "their zone, on one host",
                in_a_rack,
                "pool topology.kubernetes.io/zone batch:NoSchedule",
            ),
            (
                "but not on several",
                |w| {
                    in_a_rack(w);
                    w.spec("a").hosts = HostChoice::Allowed(vec!["pv1".into(), "pv2".into()]);
                },
                BOTH,
            ),
        ],
    );
}

#[test]
fn a_learned_taint_does_not_part_a_group_from_its_empty_look_alike() {
    let mut world = with_two_batch_nodes();
    world.add_group("b", &["pv2"]);
    assert!(world.group("a").balancing_key() == world.group("b").balancing_key());
}

#[test]
fn nodes_are_compared_with_the_template_of_their_group_once_it_is_empty() {
    let differences = |world: &World| {
        let differences = drift::differences(world, &world.group("a"));
        Vec::from_iter(differences.iter().map(ToString::to_string)).join("; ")
    };
    let mut described = with_two_batch_nodes();
    assert_eq!(
        differences(&described),
        "only the Nodes have the label pool=batch; only the Nodes have the taint batch:NoSchedule"
    );
    let mut orphaned = described.clone();
    bootstrapped_by(&mut orphaned, "TalosConfigTemplate");
    assert_eq!(differences(&orphaned), "", "its bootstrap template is gone");

    capacity_annotation(&mut described, "labels", "pool=batch");
    capacity_annotation(&mut described, "taints", "batch:NoSchedule");
    check(
        &described,
        differences,
        &[
            ("annotations mend it", |_| {}, ""),
            (
                "automatic labels and passing taints do not count",
                |w| {
                    w.remove_node("a-2");
                    set(
                        &mut w.node("a-1").labels,
                        "feature.node.kubernetes.io/cpu-model.id",
                        "85",
                    );
                    w.node("a-1")
                        .taints
                        .extend(taints(&["node.cilium.io/agent-not-ready:NoSchedule"]));
                },
                "",
            ),
            (
                "what the bootstrap template promises and does not deliver",
                |w| {
                    with_kubelet(w, |kubelet| {
                        kubelet.labels = labels(&[("node-role.kubernetes.io/worker", "yes")]);
                        kubelet.taints = taints(&["spot:NoExecute"]);
                    });
                },
                "only the template has the label node-role.kubernetes.io/worker=yes; only the template has the taint spot:NoExecute",
            ),
            (
                "a reservation that we cannot see",
                |w| set(&mut w.node("a-1").allocatable, "cpu", "1950m"),
                "allocatable cpu is 1950m on the Nodes and 2 in the template",
            ),
            (
                "an annotation that is out of date",
                |w| capacity_annotation(w, "memory", "1Gi"),
                "allocatable memory is 1863Mi on the Nodes and 1Gi in the template",
            ),
            (
                "a device",
                |w| set(&mut w.node("a-1").allocatable, "nvidia.com/gpu", "1"),
                "allocatable nvidia.com/gpu is 1 on the Nodes and 0 in the template",
            ),
        ],
    );
}

#[test]
fn a_bootstrap_template_that_cannot_be_read_is_a_problem_where_a_group_uses_it() {
    let problems = |world: &World| Vec::from_iter(world.snapshot().problems().map(|(_, problem)| problem.code));
    check(
        &World::with_machines(&[]),
        problems,
        &[
            (
                "a kind that nobody uses",
                |w| lose_talos(w, OutageCause::Forbidden),
                vec![],
            ),
            (
                "one in use",
                |w| never_see_talos(w, OutageCause::Forbidden),
                vec![ProblemCode::BootstrapHidden],
            ),
            (
                "one that another cluster uses",
                |w| {
                    never_see_talos(w, OutageCause::Forbidden);
                    w.deployment("a").cluster = key("lab2");
                },
                vec![],
            ),
            (
                "a part of one",
                with_unreadable_kubelet,
                vec![ProblemCode::BootstrapUnreadable],
            ),
            (
                "unless annotations make up for it",
                |w| {
                    with_unreadable_kubelet(w);
                    capacity_annotation(w, "maxPods", "50");
                },
                vec![],
            ),
        ],
    );
}

#[test]
fn a_bootstrap_template_is_lacking_only_if_we_have_looked() {
    let mut start = World::with_machines(&[]);
    bootstrapped_by(&mut start, "TalosConfigTemplate");
    check(
        &start,
        |world| world.inventory.lacks_bootstrap_template(&world.group("a").deployment),
        &[
            ("not in the list", |_| {}, true),
            ("nor in the last list", |w| lose_talos(w, OutageCause::Failing), true),
            ("there", |w| with_kubelet(w, |_| {}), false),
            (
                "only one of another kind has its name",
                |w| {
                    with_kubelet(w, |_| {});
                    bootstrapped_by(w, "RKE2ConfigTemplate");
                },
                true,
            ),
            ("never listed", |w| never_see_talos(w, OutageCause::Failing), false),
            (
                "listed at last",
                |w| {
                    never_see_talos(w, OutageCause::Failing);
                    let listed = Change::Listed {
                        kind: Kind::TalosTemplate,
                        objects: Vec::new(),
                        requested: NOW,
                    };
                    w.inventory.apply(listed, NOW);
                },
                true,
            ),
            ("forbidden", |w| lose_talos(w, OutageCause::Forbidden), false),
            ("no CRD", |w| lose_talos(w, OutageCause::NotInstalled), false),
            ("another kind", |w| bootstrapped_by(w, "MicroK8sConfigTemplate"), false),
            (
                "a ready-made Secret",
                |w| w.deployment("a").template_spec.bootstrap = None,
                false,
            ),
        ],
    );
}

#[test]
fn an_empty_hosts_group_gets_the_labels_that_follow_its_host() {
    const ZONE: &str = "topology.kubernetes.io/zone";
    /// Adds a Node of another group.
    fn join_on(world: &mut World, host: &str, zone: &str, ha_group: Option<&str>) -> String {
        world.add_group(zone, &[host]);
        world.grow(zone, Joined);
        let name = format!("{zone}-1");
        let node = world.node(&name);
        node.labels = labels(&[(ZONE, zone), ("topology.kubernetes.io/region", "home")]).into();
        if let Some(group) = ha_group {
            set(
                &mut node.labels,
                &format!("group.topology.proxmox.sinextra.dev/{group}"),
                "",
            );
        }
        name
    }
    fn in_ha_groups(world: &mut World, groups: &[&str]) {
        let by_host = [("pv1".into(), groups.iter().map(ToString::to_string).collect())];
        world.pve.ha_groups.record(NOW, Ok(by_host.into()));
    }
    fn declare_a_rack(world: &mut World) {
        let policy = HostPolicy {
            labels: labels(&[("example.com/rack", "7")]),
            ..world.policy.defaults.clone()
        };
        world.policy.hosts.insert("pv1".into(), policy);
    }
    let of_host = |world: &World| {
        let short = |(key, value): (String, String)| {
            let is_of_interest = key == ZONE || key.starts_with("group.") || key.starts_with("example.");
            is_of_interest.then(|| format!("{}={value}", key.rsplit('/').next().unwrap()))
        };
        Vec::from_iter(node(world).labels.into_iter().filter_map(short)).join(" ")
    };
    check(
        &World::with_machines(&[]),
        of_host,
        &[
            (
                "from a Node on that host",
                |w| drop(join_on(w, "pv1", "attic", None)),
                "zone=attic",
            ),
            (
                "not if two disagree",
                |w| {
                    join_on(w, "pv1", "attic", None);
                    join_on(w, "pv1", "cellar", None);
                },
                "",
            ),
            (
                "not from one that was migrated there",
                |w| {
                    join_on(w, "pv2", "attic", None);
                    w.migrate(1001, "pv1")
                },
                "",
            ),
            (
                "not a zone that was set by hand",
                |w| {
                    let name = join_on(w, "pv1", "attic", None);
                    w.node(&name).labels = labels(&[(ZONE, "attic")]).into();
                },
                "",
            ),
            (
                "its first HA group, where zones are that",
                |w| {
                    join_on(w, "pv2", "west", Some("west"));
                    in_ha_groups(w, &["fast", "east"])
                },
                "east= fast= zone=east",
            ),
            (
                "its name beside its HA groups",
                |w| {
                    join_on(w, "pv2", "pv2", Some("west"));
                    in_ha_groups(w, &["east"])
                },
                "east= zone=pv1",
            ),
            (
                "no HA group that no Node is labelled with",
                |w| in_ha_groups(w, &["east"]),
                "",
            ),
            (
                "not its name, though --region is set",
                |w| {
                    w.policy.region = Some("home".into());
                    join_on(w, "pv2", "attic", None);
                },
                "",
            ),
            ("from the configuration", declare_a_rack, "rack=7"),
            (
                "which must hold for each of its hosts",
                |w| {
                    declare_a_rack(w);
                    w.add_group("a", &["pv1", "pv2"])
                },
                "",
            ),
        ],
    );
}
