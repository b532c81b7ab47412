//! A pool while one of its hosts is down or has left PVE, the template's host included.

use super::{
    host_fixture::*,
    pools::{problems, remove_template, upkeep},
};
use crate::model::{
    groups::problems::ProblemCode,
    observed::pod::Pod,
    plan::{
        pool, rebalance,
        replacement::{Effect, Next},
    },
    views::{
        self, dependence,
        planning::{Answer, Question},
        report::Report,
        why::Why,
    },
};

/// Three hosts that all clone template 101 of `pv1`, from shared storage. Only `pv2` has a copy, on a local store.
fn with_a_shared_template() -> World {
    let mut world = World::with_a_source();
    world.add_host("pv3", 103);
    world.template("pv1").disks[0].store = "ceph".into();
    world.row(103).name = Some("another-image".into());
    world.make_host_groups();
    world
}

/// As a provider sees it that starts minutes later: PVE has forgotten its guests' names, and nothing of it can be read.
fn lose(world: &mut World, host: &str) {
    world.set_offline(host);
    world.pve.templates.retain(|id, _| &*id.host != host);
    let resources = world.resources();
    for (vmid, row) in resources.guests.iter_mut().filter(|(_, row)| &*row.host == host) {
        row.name = None;
        resources.templates.retain(|template| template != vmid);
    }
    for (name, vm) in &*world.inventory.proxmox_machines.clone() {
        if vm.host.as_deref() == Some(host) && vm.provisioned {
            world.node(&name.name).ready = false;
        }
    }
}

/// As by `pvecm delnode`, after which its guests stay listed.
fn retire(world: &mut World, host: &str) {
    lose(world, host);
    world.resources().hosts.remove(host);
}

#[test]
fn without_the_templates_host_each_other_uses_what_copy_it_can() {
    check(
        &with_a_shared_template(),
        upkeep,
        &[
            ("it is up", |_| {}, ""),
            ("it has just gone down", |w| w.set_offline("pv1"), "write pv2 from 102"),
            ("we have restarted since", |w| lose(w, "pv1"), "write pv2 from 102"),
            (
                "it has left",
                |w| retire(w, "pv1"),
                "write pv2 from 102, delete departed pv1",
            ),
            (
                "that copy is on shared storage",
                |w| {
                    w.template("pv2").disks[0].store = "ceph".into();
                    lose(w, "pv1");
                },
                "write pv2 from 102, write pv3 from 102",
            ),
            (
                "a new version, for which no old group goes yet",
                |w| {
                    lose(w, "pv1");
                    w.set_version("v1.35.0");
                },
                "write pv2 from 102",
            ),
            (
                "a new image, whose name we never saw",
                |w| {
                    lose(w, "pv1");
                    w.spec(POOL).source = VmSource::Template(TemplateId {
                        host: "pv1".into(),
                        vmid: 200,
                    });
                },
                "",
            ),
        ],
    );
}

#[test]
fn a_selector_is_not_misled_by_the_loss_of_its_best_match() {
    let mut world = World::with_a_source();
    world.add_host("pv3", 103);
    world.spec(POOL).source = VmSource::Tagged(vec!["k8s".into()], TagMatch::BestSubset);
    world.row(101).tags = vec!["k8s".into()];
    world.row(103).tags = vec!["gpu".into(), "k8s".into()];
    world.row(103).name = Some("gpu".into());
    world.make_host_groups();
    lose(&mut world, "pv1");
    world.set_version("v1.35.0");
    assert_eq!(upkeep(&world), "write pv2 from 102");
}

#[test]
fn a_pool_that_can_make_no_group_says_why_to_a_pod() {
    let mut world = with_a_shared_template();
    remove_template(&mut world, 102);
    lose(&mut world, "pv1");
    world.set_version("v1.35.0");
    let note = Why::new(&world.snapshot(), &Pod::default()).note().unwrap();
    assert!(note.contains("the template's host pv1 is down"), "{note}");
}

#[test]
fn the_hosts_that_depend_on_another_are_named_beforehand() {
    let said =
        |world: &World| Vec::from_iter(dependence::of_all(&world.snapshot()).iter().map(ToString::to_string)).concat();
    check(
        &with_a_shared_template(),
        said,
        &[
            (
                "one has no copy",
                |_| {},
                "pool workers cannot grow on pv3 while pv1 is down, as it clones template 101 from there",
            ),
            (
                "a second copy is shared",
                |w| w.template("pv2").disks[0].store = "ceph".into(),
                "",
            ),
        ],
    );

    let mut world = with_a_shared_template();
    (0..2).for_each(|_| world.grow(&world.on("pv1"), Stage::Joined));
    world.grow(&world.on("pv3"), Stage::Joined);
    let loss = Answer::new(&world, &Question::default()).losses.remove(0);
    assert_eq!(loss.evacuation.moved_to, [("pv2".into(), 2)].into());
    assert_eq!(loss.template_warnings, [said(&world)]);
    assert_eq!((loss.shares[0].workers, loss.shares[0].of), (2, 3));
}

#[test]
fn a_host_without_the_device_is_not_told_to_copy_the_template() {
    let mut start = World::with_a_source();
    remove_template(&mut start, 102);
    start.template("pv1").pci = vec![PciRequest::Mapped("gpu".into())];
    let device = MappedDevice {
        host: "pv1".into(),
        addresses: PciAddress::parse_list("01:00"),
    };
    start
        .pve
        .pci_mappings
        .record(NOW, Ok([("gpu".into(), vec![device])].into()));
    check(
        &start,
        problems,
        &[
            ("matched by a pattern", |_| {}, ""),
            (
                "named",
                |w| w.annotate(POOL, POOL_HOSTS, "pv1,pv2"),
                "pool-host-left-out",
            ),
        ],
    );
    let left_out = views::pool::of_all(&start.snapshot()).remove(0).left_out.remove(0);
    assert!(left_out.message.contains("no device") && !left_out.fix.contains("qm "));
}

#[test]
fn a_retired_hosts_machines_hold_nothing_up() {
    let mut world = World::with_a_pool([0, 5]).surveyed();
    world.annotate(POOL, MAX_SIZE, "5");
    world.begin_upgrade();
    retire(&mut world, "pv2");
    let snapshot = world.snapshot();
    let pool = &snapshot.pools[0];
    assert!(!pool::is_upgrading(&snapshot, pool) && rebalance::why_not_now(&snapshot, pool).is_none());
    assert_eq!(snapshot.cluster_holds, [], "its Nodes do not count towards the brake");
    assert_eq!(world.group(&world.on("pv1")).headroom, 5);
    let report = Report::new(&snapshot, Vec::new(), NOW);
    assert_eq!(Vec::from_iter(report.hosts.iter().map(|host| &*host.name)), ["pv1"]);
}

#[test]
fn a_replacement_is_begun_anew_if_its_new_machines_host_leaves() {
    let mut world = World::with_a_pool([1, 0]).surveyed();
    world.add_host("pv3", 103);
    world.make_host_groups();
    world.drain("pv1");
    let step = |world: &World| {
        let snapshot = world.snapshot();
        match pool::next_replacement(&snapshot, &snapshot.pools[0]) {
            Next::Step(step) => *step,
            other => panic!("{other:?}"),
        }
    };
    world.write_step(step(&world));
    world.add_new_machine(&world.on("pv2"));
    retire(&mut world, "pv2");
    world.write_step(step(&world));
    let anew = step(&world);
    assert!(matches!(anew.effect, Effect::AddOne) && world.describe(&anew.group) == "current pv3");
}

#[test]
fn a_lost_host_keeps_its_row_and_shows_in_the_summary() {
    let summary = |world: &World| {
        let report = views::pool::of_all(&world.snapshot()).remove(0);
        assert_eq!(report.hosts.len(), 2);
        report.summary()
    };
    check(
        &World::with_a_pool([1, 2]),
        summary,
        &[
            (
                "offline",
                |w| lose(w, "pv2"),
                "size 1 in 0 to 20, 1 ready, 3 on v1.34.0; pv2 is offline with 2",
            ),
            (
                "gone",
                |w| retire(w, "pv2"),
                "size 1 in 0 to 20, 1 ready, 3 on v1.34.0; pv2 is gone with 2",
            ),
        ],
    );
}

#[test]
fn the_steps_that_clear_a_host_are_given_only_once_its_vms_are_silent() {
    let mut start = World::with_machines(&[Stage::Joined; 3]);
    start.migrate(1001, "pv2");
    retire(&mut start, "pv1");
    start.node("a-1").ready = true;
    let removal = |world: &World| {
        let mut problems = world.group("a").problems.into_iter();
        let fix = problems
            .find(|problem| problem.code == ProblemCode::HostGone)
            .unwrap()
            .fix;
        assert!(!fix.contains("a-1"), "{fix}");
        fix.split(" && kubectl -n default ")
            .nth(1)
            .map(String::from)
            .unwrap_or_default()
    };
    check(
        &start,
        removal,
        &[
            (
                "two of three",
                |_| {},
                "scale machinedeployment a --current-replicas=3 --replicas=1",
            ),
            (
                "one was being removed",
                |w| w.begin_removal("a", "a-2"),
                "scale machinedeployment a --current-replicas=2 --replicas=1",
            ),
            (
                "in a rollout",
                |w| w.begin_rollout("a"),
                "delete machine a-2 a-3 --wait=false",
            ),
            ("one still runs", |w| w.node("a-3").ready = true, ""),
        ],
    );
}

#[test]
fn the_last_groups_that_know_the_templates_name_stay_until_another_does() {
    let mut world = with_a_shared_template();
    ["pv1", "pv2", "pv3"]
        .into_iter()
        .for_each(|host| retire(&mut world, host));
    assert_eq!(upkeep(&world), "");
    world.add_host("pv4", 104);
    world.make_host_groups();
    assert_eq!(upkeep(&world).matches("delete").count(), 3, "{}", upkeep(&world));
}

#[test]
fn a_pool_is_blocked_only_if_no_host_has_room_below_its_sizes() {
    check(
        &World::with_a_pool([1, 1]),
        |world| Report::new(&world.snapshot(), Vec::new(), NOW).pools[0].blocked,
        &[
            ("one host is full", |w| w.leave("pv1", gib(1)), false),
            (
                "both are",
                |w| ["pv1", "pv2"].into_iter().for_each(|host| w.leave(host, gib(1))),
                true,
            ),
            ("it is at its maximum", |w| w.annotate(POOL, MAX_SIZE, "2"), false),
            (
                "each host is at its own",
                |w| w.annotate(POOL, "pve-autoscaler/pool-max-per-host", "1"),
                false,
            ),
            ("it cannot be read", |w| w.annotate(POOL, MAX_SIZE, "many"), true),
            ("it matches no host", |w| w.annotate(POOL, POOL_HOSTS, "none"), true),
        ],
    );
}
