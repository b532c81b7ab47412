//! What is remembered of a group's last Node, and what is estimated without one.

use std::sync::Arc;

use super::fixture::{Stage::*, *};
use crate::model::plan::remembering;

const GPU: &str = "nvidia.com/gpu";
const ESTIMATE: &str = "1847Mi";

impl World {
    /// Does the chore, after which nothing more may be due.
    fn remember(&mut self) {
        for (keeper, record) in remembering::plan(&self.snapshot()) {
            self.deployment(keeper.meta.name()).last_node = Some(Arc::new(record));
        }
        assert_eq!(remembering::plan(&self.snapshot()), []);
    }

    /// A Node with this much memory joins, is remembered, and stays. Its kubelet keeps 300 MiB back.
    fn join_with(&mut self, group: &str, mib: u32) -> String {
        let replicas = self.deployment(group).replicas;
        self.scale(group, replicas + 1);
        let name = self.add_new_machine(group);
        let now = self.now;
        let node = self.node(&name);
        node.meta.created = now;
        Arc::make_mut(&mut node.capacity).insert("memory".into(), format!("{mib}Mi"));
        Arc::make_mut(&mut node.allocatable).insert("memory".into(), format!("{}Mi", mib - 300));
        self.remember();
        name
    }

    fn leave_again(&mut self, group: &str, machine: &str) {
        self.destroy(machine);
        let replicas = self.deployment(group).replicas;
        self.scale(group, replicas - 1);
        self.remember();
    }

    fn visit_with(&mut self, group: &str, mib: u32) {
        let machine = self.join_with(group, mib);
        self.leave_again(group, &machine);
    }

    fn promised(&self, group: &str, resource: &str) -> String {
        let node = self.group(group).node_template.unwrap();
        node.allocatable.get(resource).cloned().unwrap_or_default()
    }
}

#[test]
fn the_estimate_errs_low_for_every_plain_boot_and_by_no_more_than_three_percent() {
    let capacity = |memory: u64, disk: u64, resource: &str| {
        let mut world = World::with_machines(&[]);
        world.template("pv1").disks[0].size = gib(4);
        world.spec("a").memory = Some(gib(memory));
        world.spec("a").boot_volume.as_mut().unwrap().size = gib(disk);
        Bytes::from_quantity(&world.group("a").node_template.unwrap().capacity[resource]).unwrap()
    };
    // In MiB: Linux 6.12 with SeaBIOS and 2 vCPUs, and Linux 6.1 with OVMF and 8.
    let boots = [
        (1, [967, 952]),
        (2, [1973, 1959]),
        (3, [2978, 2899]),
        (4, [3922, 3907]),
        (8, [7948, 7933]),
        (16, [15999, 15985]),
    ];
    for (size, reals) in boots {
        let estimate = capacity(size, 20, "memory");
        for real in reals.map(Bytes::mib) {
            assert!(
                estimate <= real && real - estimate <= gib(size).percent(3.0),
                "{size} GiB: {estimate:?} for {real:?}"
            );
        }
    }
    // With 1 GiB of boot partitions.
    for (size, real) in [(8, 6982), (10, 8998)] {
        assert!(capacity(2, size, "ephemeral-storage") <= Bytes::mib(real), "{size} GiB");
    }
}

#[test]
fn an_empty_group_remembers_its_last_node_until_the_template_or_the_size_changes() {
    fn rebuild_the_template(world: &mut World) {
        world.template("pv1").digest = "rebuilt".into();
    }
    let mut start = World::with_machines(&[]);
    start.visit_with("a", 1650);
    check(
        &start,
        |world| world.promised("a", "memory"),
        &[
            ("with a crash kernel", |_| {}, "1350Mi"),
            (
                "while the template cannot be read",
                |w| w.pve.templates.clear(),
                "1350Mi",
            ),
            ("the next Node has more", |w| w.visit_with("a", 1900), "1600Mi"),
            ("but not for a few MiB", |w| w.visit_with("a", 1653), "1350Mi"),
            ("though for a few less", |w| w.visit_with("a", 1649), "1349Mi"),
            (
                "over a Node of another group",
                |w| {
                    w.add_group("b", &["pv2"]);
                    w.grow("b", Joined)
                },
                "1350Mi",
            ),
            ("another template", rebuild_the_template, ESTIMATE),
            ("another size", |w| w.spec("a").cores = Some(4), ESTIMATE),
            (
                "another bootstrap leaves only the hardware known",
                |w| w.deployment("a").template_spec.bootstrap_secret = Some("join-2".into()),
                "1550Mi",
            ),
            (
                "a Node from before the change says nothing of the next",
                |w| {
                    w.grow("a", Joined);
                    rebuild_the_template(w);
                    w.remember();
                    w.leave_again("a", "a-1");
                },
                ESTIMATE,
            ),
            (
                "an annotation can promise less",
                |w| w.annotate("a", &format!("{CAPACITY}memory"), "1Gi"),
                "1Gi",
            ),
            (
                "and not more",
                |w| w.annotate("a", &format!("{CAPACITY}memory"), "2Gi"),
                "1350Mi",
            ),
        ],
    );
}

#[test]
fn a_pool_remembers_for_all_its_hosts_and_over_an_upgrade() {
    let mut start = World::with_a_pool([0, 0]);
    start.visit_with(&start.on("pv1"), 1650);
    check(
        &start,
        |world| ["pv1", "pv2"].map(|host| world.promised(&world.on(host), "memory")),
        &[
            ("a host that never had a Node", |_| {}, ["1350Mi"; 2]),
            ("new host groups", |w| w.begin_upgrade(), ["1350Mi"; 2]),
            (
                "a roomier copy of the template says nothing of the first",
                |w| w.visit_with(&w.on("pv2"), 1900),
                ["1350Mi"; 2],
            ),
            (
                "a tighter one counts",
                |w| w.visit_with(&w.on("pv2"), 1500),
                ["1200Mi"; 2],
            ),
        ],
    );
}

#[test]
fn nothing_is_written_to_a_group_that_is_paused_or_in_a_dry_run() {
    check(
        &World::with_machines(&[Joined]),
        |world| remembering::plan(&world.snapshot()).len(),
        &[
            ("a first Node", |_| {}, 1),
            ("paused", |w| w.deployment("a").paused = true, 0),
            ("a dry run", |w| w.policy.dry_run = true, 0),
            ("one that is not ready", |w| w.node("a-1").ready = false, 0),
        ],
    );
}

#[test]
fn a_device_is_learned_from_a_node_and_not_lost_to_one_that_is_starting() {
    fn visit_with_a_gpu(world: &mut World) {
        let machine = world.join_with("a", 1900);
        Arc::make_mut(&mut world.node(&machine).capacity).insert(GPU.into(), "1".into());
        world.remember();
        world.leave_again("a", &machine);
    }
    let mut start = World::with_machines(&[]);
    start.template("pv1").pci = vec![PciRequest::Mapped("gpu".into())];
    check(
        &start,
        |world| {
            format!(
                "{} unnamed, {:?} promised",
                world.group("a").node_template.unwrap().unnamed_devices,
                world.promised("a", GPU)
            )
        },
        &[
            ("no Node yet", |_| {}, r#"1 unnamed, "" promised"#),
            (
                "annotated",
                |w| w.annotate("a", &format!("{CAPACITY}gpu-count"), "1"),
                r#"0 unnamed, "1" promised"#,
            ),
            ("learned", visit_with_a_gpu, r#"0 unnamed, "1" promised"#),
            (
                "the next Node is starting",
                |w| {
                    visit_with_a_gpu(w);
                    w.join_with("a", 1900);
                },
                r#"0 unnamed, "1" promised"#,
            ),
            (
                "it has had its time",
                |w| {
                    visit_with_a_gpu(w);
                    let machine = w.join_with("a", 1900);
                    w.node(&machine).meta.created = ago(1000);
                    w.remember();
                },
                r#"0 unnamed, "" promised"#,
            ),
            (
                "a network card is no resource",
                |w| w.visit_with("a", 1900),
                r#"0 unnamed, "" promised"#,
            ),
        ],
    );
}
