//! Each Machine is charged to each budget exactly once, at every stage.

use super::fixture::{Stage::*, *};
use crate::model::capacity::ledger::HostCharges;

fn charges(world: &World, host: &str) -> HostCharges {
    world.snapshot().ledger.host(&host.into()).clone()
}

/// 2 GiB workers from a 4 GiB template.
fn from_a_large_template() -> World {
    let mut world = World::with_machines(&[]);
    world.template("pv1").memory = gib(4);
    world
}

#[test]
fn memory_is_reserved_until_pve_lists_the_vm_at_its_final_size() {
    let reserved = |world: &World| charges(world, "pv1").reserved;
    check(
        &from_a_large_template(),
        reserved,
        &[
            ("nothing on its way", |_| {}, gib(0)),
            ("replicas with no Machine", |w| w.scale("a", 3), gib(12)),
            ("not admitted yet", |w| w.grow("a", Requested), gib(4)),
            ("listed at 512 MiB", |w| w.grow("a", Cloning), Bytes::mib(3584)),
            ("listed at its template's size", |w| w.grow("a", Cloned), gib(0)),
            ("joined", |w| w.grow("a", Joined), gib(0)),
            (
                "failed",
                |w| {
                    w.grow("a", Requested);
                    w.fail("a-1")
                },
                gib(0),
            ),
            (
                "its ProxmoxMachine has not been seen",
                |w| {
                    w.grow("a", Requested);
                    w.inventory.proxmox_machines.clear()
                },
                gib(4),
            ),
            (
                "finished since the reading, which lacks it",
                |w| {
                    w.grow("a", Running);
                    w.remove_guest(1001);
                    w.proxmox_machine("a-1").provisioned_seen = Some(NOW);
                },
                gib(4),
            ),
            (
                "destroyed by hand after it was finished",
                |w| {
                    w.grow("a", Running);
                    w.remove_guest(1001);
                },
                gib(0),
            ),
            (
                "its VMID is another guest's",
                |w| {
                    w.grow("a", Cloned);
                    w.guest(1001).name = "payroll".into()
                },
                gib(4),
            ),
        ],
    );
}

#[test]
fn a_replica_is_charged_unless_a_machine_that_stays_fills_it() {
    let reserved = |world: &World| charges(world, "pv1").reserved;
    check(
        &World::with_machines(&[Joined, Joined]),
        reserved,
        &[
            (
                "one will be replaced",
                |w| w.machine("a-1").meta.deleting = true,
                gib(2),
            ),
            (
                "one is removed with its replica",
                |w| w.begin_removal("a", "a-1"),
                gib(0),
            ),
            ("a rollout's surge", |w| w.begin_rollout("a"), gib(2)),
            (
                "the surge has its Machine",
                |w| {
                    w.begin_rollout("a");
                    w.add_machine("a", Running)
                },
                gib(0),
            ),
            (
                "the MachineDeployment is being deleted",
                |w| {
                    w.scale("a", 5);
                    w.deployment("a").meta.deleting = true
                },
                gib(0),
            ),
            (
                "another cluster's replicas",
                |w| {
                    w.add_cluster("lab2");
                    w.add_group("theirs", &["pv1"]);
                    w.deployment("theirs").cluster = key("lab2");
                    w.scale("theirs", 3);
                },
                gib(6),
            ),
        ],
    );
}

#[test]
fn a_vm_is_charged_to_each_host_where_it_can_weigh() {
    let mut start = World::example();
    start.add_group("a", &["pv1", "pv2"]);
    let reserved = |world: &World| ["pv1", "pv2"].map(|host| charges(world, host).reserved);
    fn only_on_pv2(world: &mut World) {
        world.spec("a").hosts = HostChoice::Allowed(vec!["pv2".into()]);
    }
    check(
        &start,
        reserved,
        &[
            ("no host is picked yet", |w| w.grow("a", Requested), [gib(2), gib(2)]),
            ("a host is picked", |w| w.grow("a", Cloned), [gib(1), gib(0)]),
            (
                "to be cloned on pv1 for pv2",
                |w| {
                    only_on_pv2(w);
                    w.scale("a", 1)
                },
                [gib(1), gib(2)],
            ),
            (
                "being cloned on pv1 for pv2",
                |w| {
                    only_on_pv2(w);
                    w.grow("a", Cloning)
                },
                [Bytes::mib(512), gib(2)],
            ),
            (
                "the clone has moved to pv2",
                |w| {
                    only_on_pv2(w);
                    w.grow("a", Cloned)
                },
                [gib(0), gib(1)],
            ),
            (
                "migrated before it was configured",
                |w| {
                    w.grow("a", Cloned);
                    w.migrate(1001, "pv2");
                },
                [gib(0), gib(1)],
            ),
        ],
    );
}

#[test]
fn promised_memory_counts_until_the_guest_has_touched_it() {
    let untouched = |world: &World| charges(world, "pv1").untouched;
    check(
        &World::with_machines(&[]),
        untouched,
        &[
            ("two replicas", |w| w.scale("a", 2), gib(4)),
            ("booting on PVE 8", |w| w.grow("a", Running), gib(2)),
            ("joined on PVE 8", |w| w.grow("a", Joined), gib(0)),
            (
                "joined on PVE 9",
                |w| {
                    w.grow("a", Joined);
                    w.guest(1001).resident = Some(Bytes::mib(512))
                },
                Bytes::mib(1536),
            ),
            (
                "shut down, and may start again",
                |w| {
                    w.grow("a", Joined);
                    w.guest(1001).running = false
                },
                gib(2),
            ),
            (
                "failed",
                |w| {
                    w.grow("a", Cloned);
                    w.fail("a-1")
                },
                gib(0),
            ),
        ],
    );
}

#[test]
fn disks_are_charged_until_a_reading_of_the_store_includes_them() {
    let disks = |world: &World| charges(world, "pv1").disks.values().copied().sum::<Bytes>();
    check(
        &World::with_machines(&[Cloned]),
        disks,
        &[
            ("not in the reading", |_| {}, gib(20)),
            (
                "in the reading, before the resize",
                |w| w.storage("pv1").includes = [(1001, gib(10))].into(),
                gib(20),
            ),
            (
                "in the reading at full size",
                |w| w.storage("pv1").includes = [(1001, gib(20))].into(),
                gib(0),
            ),
            (
                "another that was finished before the reading",
                |w| w.grow("a", Running),
                gib(20),
            ),
            ("failed", |w| w.fail("a-1"), gib(0)),
        ],
    );
}

#[test]
fn vmids_addresses_and_clones_are_wanted_until_they_are_had() {
    let wanted = |world: &World| {
        let ledger = world.snapshot().ledger;
        let vmids = ledger.vmids_wanted.iter().map(|wanted| wanted.count).sum::<u32>();
        [
            vmids,
            ledger.addresses_wanted.values().sum(),
            charges(world, "pv1").clones,
        ]
    };
    check(
        &World::with_machines(&[]),
        wanted,
        &[
            ("two replicas", |w| w.scale("a", 2), [2, 2, 2]),
            ("cloning", |w| w.grow("a", Cloning), [0, 1, 1]),
            ("cloned", |w| w.grow("a", Cloned), [0, 1, 0]),
            (
                "cloned, and the id is not written down",
                |w| {
                    w.grow("a", Cloned);
                    w.proxmox_machine("a-1").vmid = None
                },
                [0, 1, 0],
            ),
            ("running", |w| w.grow("a", Running), [0, 0, 0]),
            (
                "it has one of two addresses",
                |w| {
                    w.spec("a").pools = vec![IpPoolRef::InCluster(key("lab1"))];
                    w.grow("a", Running);
                    w.proxmox_machine("a-1").provisioned = false;
                },
                [0, 1, 0],
            ),
        ],
    );
}

#[test]
fn a_vmid_is_in_release_while_its_deletion_gets_on() {
    let mut start = World::with_machines(&[Running]);
    start.proxmox_machine("a-1").meta.deleting = true;
    start.proxmox_machine("a-1").deleting_since = Some(ago(60));
    check(
        &start,
        |world| charges(world, "pv1").releasing,
        &[
            ("being destroyed", |_| {}, Some(1001)),
            (
                "PVE will not destroy it",
                |w| w.proxmox_machine("a-1").error = Some("locked".into()),
                None,
            ),
            (
                "the first try met a VM that was still stopping",
                |w| {
                    w.proxmox_machine("a-1").error = Some("DeletionFailed".into());
                    w.proxmox_machine("a-1").deleting_since = Some(ago(59));
                },
                Some(1001),
            ),
            (
                "gone, despite an error",
                |w| {
                    w.proxmox_machine("a-1").error = Some("locked".into());
                    w.remove_guest(1001);
                },
                Some(1001),
            ),
        ],
    );
}

#[test]
fn the_last_vm_to_be_admitted_needs_only_its_own_memory() {
    let mut start = from_a_large_template();
    start.leave("pv1", gib(10));
    check(
        &start,
        |world| world.limit("a", LimitName::ReservableMemory).nodes,
        &[
            ("4 + 4 + 2", |_| {}, Some(3)),
            ("one of those is waiting", |w| w.scale("a", 1), Some(2)),
            (
                "a 4 GiB VM is waiting, and may come last",
                |w| {
                    w.add_group("b", &["pv1"]);
                    w.spec("b").memory = Some(gib(4));
                    w.scale("b", 1);
                },
                Some(1),
            ),
        ],
    );
}
