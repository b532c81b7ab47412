//! Only replicas that will get a Machine on our PVE take our room.

use super::fixture::{Stage::*, *};
use crate::model::{observed::host_states::HostState, views::report::Report};

/// `pv1` has room for 12 workers. Cluster `lab2` has the group `theirs` there, with three empty replicas.
fn beside_another_cluster() -> World {
    let mut world = World::with_machines(&[]);
    world.add_cluster("lab2");
    world.add_group("theirs", &["pv1"]);
    world.deployment("theirs").cluster = key("lab2");
    world.scale("theirs", 3);
    world
}

fn their_cluster(world: &mut World) -> &mut Cluster {
    edit(&mut world.inventory.clusters, &key("lab2"))
}

fn give_own_credentials(world: &mut World) {
    edit(&mut world.inventory.proxmox_clusters, &key("lab2")).server = Some("default/other".into());
}

fn finish_a_vm_elsewhere(world: &mut World) {
    world.grow("theirs", Joined);
    world.remove_guest(1001);
    // Only that cluster's own provider sees its Nodes.
    world.remove_node("theirs-1");
}

#[test]
fn replicas_take_room_only_if_they_will_get_a_vm_here() {
    check(
        &beside_another_cluster(),
        |world| world.group("a").headroom,
        &[
            ("they will", |_| {}, 9),
            (
                "their Cluster is paused",
                |w| their_cluster(w).pauses_its_objects = true,
                12,
            ),
            (
                "only by its annotation, which stops no MachineSet",
                |w| their_cluster(w).paused = true,
                9,
            ),
            (
                "their MachineSet is paused",
                |w| w.machine_set("theirs").paused = true,
                12,
            ),
            (
                "spec.paused, which still scales",
                |w| w.deployment("theirs").paused = true,
                9,
            ),
            (
                "the paused annotation, before two were passed on",
                |w| {
                    w.deployment("theirs").controller_paused = true;
                    w.machine_set("theirs").replicas = 1
                },
                11,
            ),
            (
                "a preflight check blocks them",
                |w| w.machine_set("theirs").blocked = Some("upgrading".into()),
                12,
            ),
            ("other credentials, and nothing to tell by", give_own_credentials, 9),
            (
                "other credentials, and a VM here",
                |w| {
                    give_own_credentials(w);
                    w.grow("theirs", Running)
                },
                8,
            ),
            (
                "other credentials, and their VM is not here",
                |w| {
                    give_own_credentials(w);
                    finish_a_vm_elsewhere(w)
                },
                12,
            ),
            (
                "and one of our guests has its VMID",
                |w| {
                    give_own_credentials(w);
                    finish_a_vm_elsewhere(w);
                    w.add_guest(
                        "pv1",
                        1001,
                        Guest {
                            name: "dns".into(),
                            ..Guest::default()
                        },
                    )
                },
                12,
            ),
            (
                "our credentials, and their VM was destroyed by hand",
                finish_a_vm_elsewhere,
                9,
            ),
        ],
    );
}

#[test]
fn a_cluster_on_another_pve_takes_no_vmid_and_still_its_addresses() {
    let mut world = beside_another_cluster();
    give_own_credentials(&mut world);
    world.spec("theirs").pools = vec![IpPoolRef::InCluster(key("lab1"))];
    finish_a_vm_elsewhere(&mut world);
    world.spec("a").vmid_range = Some(1001..=1010);
    assert_eq!(world.limit("a", LimitName::VmidRange).nodes, Some(10));
    assert_eq!(world.limit("a", LimitName::IpPool).nodes, Some(47));
}

#[test]
fn the_status_names_the_neighbour_and_the_limit_does_not() {
    let world = beside_another_cluster();
    let report = Report::new(&world.snapshot(), Vec::new(), NOW);
    let named = Vec::from_iter(report.hosts[0].neighbours.iter().map(ToString::to_string));
    assert_eq!(named, ["3 on the way for cluster lab2"]);
    assert!(!world.limit("a", LimitName::ReservableMemory).explain().contains("lab2"));
}

#[test]
fn a_surge_is_at_most_the_replicas_and_the_old_machines() {
    let mut start = World::with_machines(&[Joined]);
    start.deployment("a").strategy.surge = Amount::Count(10);
    start.begin_rollout("a");
    check(
        &start,
        |world| {
            (
                world.group("a").deployment.surge(),
                world.snapshot().ledger.host(&"pv1".into()).reserved,
            )
        },
        &[
            ("one Machine", |_| {}, (1, gib(2))),
            ("two", |w| w.grow("a", Joined), (2, gib(4))),
            (
                "one old Machine for three replicas",
                |w| w.deployment("a").replicas = 3,
                (3, gib(6)),
            ),
        ],
    );
}

#[test]
fn cappx_takes_its_hosts_and_vmids_from_the_machine_deployment() {
    let mut start = World::with_machines(&[]);
    start.proxmox_cluster().admission = AdmissionRule::Running;
    start.spec("a").source = VmSource::Image;
    start.spec("a").hosts = HostChoice::Online { pattern: None };
    start.add_guest(
        "pv1",
        500,
        Guest {
            running: true,
            memory: gib(24),
            ..Guest::default()
        },
    );
    fn pin(world: &mut World, pattern: &str) {
        world.deployment("a").scheduler_hints.host_pattern = Some(pattern.into());
    }
    check(
        &start,
        |world| world.group("a").headroom,
        &[
            ("any host", |_| {}, 12),
            ("pinned to the full one", |w| pin(w, "^pv1$"), 0),
            ("a pattern that CAPPX cannot read", |w| pin(w, "("), 12),
            (
                "four VMIDs, one taken",
                |w| w.deployment("a").scheduler_hints.vmid_range = Some(500..=503),
                3,
            ),
        ],
    );
}

#[test]
fn a_draining_host_counts_the_workers_of_every_cluster() {
    let mut world = beside_another_cluster();
    world.grow("a", Joined);
    world.grow("theirs", Joined);
    let mut host = Report::new(&world.snapshot(), Vec::new(), NOW).hosts.remove(0);
    host.state = HostState::Draining;
    assert_eq!(
        (host.workers, host.remark().unwrap()),
        (1, "draining, 2 workers left".to_owned())
    );
}
