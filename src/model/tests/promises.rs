//! No doomed Machine and no wasted room, with the lab's stand-ins as the judge.

use std::sync::Arc;

use proptest::{prelude::*, sample::Index};
use serde_json::{Value, json};

use super::{
    bench::Bench,
    layouts::{GroupPlan, HostPlan, Layout, Outside, layouts, spread_layouts},
    parsers::any_json,
    seeded,
};
use crate::{
    lab::{GIB, Options, controllers::WATCHED, kube::Flavour, manifests::GroupSpec, pve::Guest, refusals::FINE_POINTS},
    model::{base::limit_name::LimitName, plan::increase, views::report::Report},
};

/// Before a scan: how many passes the stand-ins make, and whether PVE is read again.
type Pace = (usize, bool);

const AT_REST: Pace = (usize::MAX, true);

/// How much of what is offered each scan takes.
#[derive(Clone, Copy, PartialEq)]
enum Appetite {
    /// Every offer that one plan could take: those of a group and all its look-alikes.
    LookAlikes,
    OneGroup,
    OneVm,
}

/// Scans until nothing is offered. `paces` leave earlier VMs at any stage in the first scans.
fn fill(bench: &mut Bench, appetite: Appetite, paces: &[Pace]) -> Result<(), TestCaseError> {
    for scan in 0..60 {
        let is_hurried = scan < paces.len();
        let (passes, reread) = paces.get(scan).copied().unwrap_or(AT_REST);
        bench.lab.run(passes);
        if reread {
            bench.read_pve();
        }
        let snapshot = bench.snapshot(scan as u64);
        let open = Vec::from_iter(snapshot.groups.iter().filter(|group| group.max_size() > group.target()));
        let Some(chosen) = open.get(scan % open.len().max(1)) else {
            if is_hurried { continue } else { return Ok(()) }
        };
        let growing = open.iter().filter(|group| match appetite {
            Appetite::LookAlikes => group.balancing_key() == chosen.balancing_key(),
            Appetite::OneGroup | Appetite::OneVm => group.id == chosen.id,
        });
        for group in growing {
            let offer = group.max_size() - group.target();
            let delta = match appetite {
                Appetite::OneVm => 1,
                _ if is_hurried => offer.div_ceil(2),
                _ => offer,
            };
            let current = bench.snapshot(scan as u64);
            let planned = increase::plan(current.group(&group.id).unwrap(), delta);
            prop_assert!(planned.is_ok(), "an offer was then refused: {planned:?}");
            bench.lab.grow(group.name(), delta);
        }
    }
    Err(TestCaseError::fail("there was always more on offer"))
}

fn check_promises(layout: &Layout, appetite: Appetite, paces: &[Pace]) -> Result<(), TestCaseError> {
    let mut bench = layout.bench();
    fill(&mut bench, appetite, paces)?;
    let refused = &bench.lab.controllers.refused;
    prop_assert!(refused.is_empty(), "doomed: {refused:?}");

    for (group, plan) in bench.snapshot(0).groups.iter().zip(&layout.groups) {
        // CAPPX's choice of host cannot be foreseen, so such a group stops once any of its hosts would fail a VM.
        let may_leave_room = plan.is_spread && layout.flavour == Flavour::Cappx;
        prop_assert!(
            may_leave_room || bench.would_refuse(group.name()),
            "{} wasted room: {:?}",
            group.name(),
            group.binding()
        );
    }
    Ok(())
}

#[test]
fn a_vm_is_offered_exactly_where_the_lab_makes_it_in_each_of_pves_fine_points() {
    for (name, change, refusal) in FINE_POINTS {
        let mut options = Options::default();
        change(&mut options);
        let snapshot = Bench::new(options).snapshot(0);
        let group = &snapshot.groups[1];
        assert_eq!(group.headroom > 0, refusal.is_none(), "{name}: {:?}", group.binding());
    }
}

#[test]
fn a_node_is_promised_only_the_vcpus_that_its_template_plugs_in() {
    let mut options = Options::default();
    options.pve.guest(9101).set("vcpus", 1);
    let node = Bench::new(options).snapshot(0).groups.remove(1).node_template;
    assert_eq!(node.unwrap().capacity["cpu"], "1");
}

/// The second group's VMs were placed before the first's, which then went to a host whose devices were all taken.
#[test]
fn no_group_grows_while_it_could_send_anothers_vm_to_a_full_host() {
    let host = |rank: u64, devices, guest_runs, guest_has_device| HostPlan {
        memory_mib: rank * 200 * 1024,
        local_gib: 80,
        devices,
        guest_gib: 0,
        guest_runs,
        guest_has_device,
    };
    let group = |host, is_spread, needs_device| GroupPlan {
        host,
        is_spread,
        memory_mib: if is_spread { 1024 } else { 2048 },
        disk_gib: 10,
        uses_shared_store: false,
        needs_device,
    };
    let layout = Layout {
        hosts: vec![
            host(1, 1, false, false),
            host(2, 2, true, true),
            host(3, 4, true, false),
        ],
        groups: vec![group(0, true, true), group(0, true, false), group(2, false, true)],
        outside: Outside {
            guests: 0,
            finished_machines: 0,
            coming_machines: 0,
        },
        template_mib: 1024,
        shared_gib: 171,
        addresses: 12,
        vmids: 11,
        adjustment: 0,
        flavour: Flavour::Current,
    };
    let paces = [(1, true), (3, false), (1, false), (1, false), (2, false)];
    check_promises(&layout, Appetite::OneGroup, &paces).unwrap();
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn what_look_alike_groups_are_offered_fits_together_and_no_further_vm_would(layout in layouts(vec![2048])) {
        check_promises(&layout, Appetite::LookAlikes, &[])?;
    }

    #[test]
    fn the_same_holds_for_mixed_sizes_with_vms_under_way_and_old_readings(
        layout in layouts(vec![1024, 2048, 4096]),
        paces in prop::collection::vec((0..7usize, any::<bool>()), 0..6),
    ) {
        check_promises(&layout, Appetite::LookAlikes, &paces)?;
    }

    #[test]
    fn the_same_holds_for_groups_over_several_hosts_that_grow_by_one_vm_at_a_time(
        layout in spread_layouts(vec![1024, 2048, 4096]),
    ) {
        check_promises(&layout, Appetite::OneVm, &[])?;
    }

    /// In a burst CAPMOX sees unfinished clones as small, which no reading foretells. So here memory is plentiful, and
    /// differs too much between hosts for a clone to change their order.
    #[test]
    fn the_same_holds_for_bursts_over_several_hosts_where_memory_decides_nothing(
        mut layout in spread_layouts(vec![1024, 2048, 4096]),
        paces in prop::collection::vec((1..7usize, any::<bool>()), 0..6),
    ) {
        for (rank, host) in (1..).zip(&mut layout.hosts) {
            host.memory_mib = rank * 200 * 1024;
        }
        check_promises(&layout, Appetite::OneGroup, &paces)?;
    }

    #[test]
    fn one_scan_offers_look_alike_groups_all_the_room_there_is(mut layout in layouts(vec![2048])) {
        layout.template_mib = 1024;
        let mut bench = layout.bench();
        bench.snapshot(0).groups.iter().for_each(|group| bench.lab.grow(group.name(), group.offered));
        prop_assert!(bench.snapshot(1).groups.iter().all(|group| group.headroom == 0));
    }

    #[test]
    fn no_value_in_any_object_panics_the_model(flavour in 0..3usize, edits in prop::collection::vec((any::<Index>(), any::<Index>(), any_json()), 1..12)) {
        static BENCHES: std::sync::LazyLock<[Bench; 3]> = std::sync::LazyLock::new(|| [Flavour::Current, Flavour::Legacy, Flavour::Cappx].map(|flavour| {
            let mut options = Options { flavour, ..Options::default() };
            options.groups[0].deployment = json!({"spec": {"replicas": 2}});
            Bench::new(options)
        }));
        let mut bench = BENCHES[flavour].clone();
        let objects: Vec<(&str, Arc<Value>)> = WATCHED.into_iter().flat_map(|plural| bench.lab.store.all(plural).map(move |object| (plural, object.clone()))).collect();
        for (object, field, value) in edits {
            let (plural, object) = object.get(&objects);
            let mut object = (**object).clone();
            let paths = [pointers(&object["spec"], "/spec"), pointers(&object["status"], "/status"), pointers(&object["metadata"]["annotations"], "/metadata/annotations")].concat();
            if let Some(slot) = object.pointer_mut(field.get::<String>(&paths)) {
                *slot = value;
            }
            bench.lab.store.commit(plural, "MODIFIED", object);
        }
        let snapshot = bench.snapshot(0);
        Report::new(&snapshot, Vec::new(), bench.world.now);
        prop_assert!(snapshot.groups.iter().all(|group| group.min_size() <= group.max_size()));
    }
}

fn pointers(value: &Value, at: &str) -> Vec<String> {
    let fields = value
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, child)| (key.replace('/', "~1"), child));
    let children = fields.chain(
        value
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
            .map(|(index, child)| (index.to_string(), child)),
    );
    children
        .flat_map(|(key, child)| pointers(child, &format!("{at}/{key}")))
        .chain([at.to_owned()])
        .collect()
}

fn two_groups_on_a_host_with_room_for(proxmox_machines: u64) -> Bench {
    let mut options = Options {
        groups: ["a", "b"].map(|name| GroupSpec::new(name, "pv1-2", 9101, 99)).into(),
        ..Options::default()
    };
    options
        .pve
        .guests
        .insert(500, Guest::stopped("big", "pv1-2", (40 - 2 * proxmox_machines) * GIB));
    Bench::new(options)
}

#[test]
fn a_machine_is_charged_exactly_once_at_every_stage() {
    for version in [8, 9] {
        let mut bench = two_groups_on_a_host_with_room_for(5);
        bench.lab.pve.version = version;
        let budgets = [LimitName::ReservableMemory, LimitName::IpPool];
        let room = |bench: &mut Bench| {
            let limits = bench.snapshot(0).groups.remove(1).limits;
            budgets.map(|name| limits.iter().find(|limit| limit.name == name).unwrap().nodes.unwrap())
        };
        let before = room(&mut bench);
        bench.lab.grow("a", 2);
        for pass in 0..20 {
            assert_eq!(
                room(&mut bench),
                before.map(|room| room - 2),
                "after {pass} passes, on the old reading"
            );
            bench.read_pve();
            assert_eq!(room(&mut bench), before.map(|room| room - 2), "after {pass} passes");
            bench.lab.run(1);
        }
        assert_eq!(bench.lab.store.all("nodes").count(), 3);
    }
}
