//! What the reboot of `pv1` would cost, and whether a script may go on.

use super::host_fixture::*;
use crate::model::{
    observed::pve::{QDevice, Task, Votes},
    views::{own_nodes, reboot::Reboot},
};

fn with_three_hosts() -> World {
    let mut world = World::example();
    world.add_host("pv3", 103);
    world
}

/// Each host's votes, in the order of their names.
fn vote(world: &mut World, votes: &[u32], qdevice: Option<(u32, bool)>) {
    let votes = Votes {
        by_host: world.pve.host_names().cloned().zip(votes.iter().copied()).collect(),
        qdevice: qdevice.map(|(votes, is_connected)| QDevice { votes, is_connected }),
    };
    world.pve.votes.record(NOW, Ok(votes));
}

fn run_task(world: &mut World, kind: &str) {
    let task = Task {
        kind: kind.to_owned(),
        subject: None,
    };
    world.readings("pv1").tasks.record(NOW, Ok(vec![task]));
}

fn verdict(world: &World) -> &'static str {
    let reboot = Reboot::of(&world.snapshot(), &"pv1".into());
    assert!(
        reboot.may_go_on(true),
        "with no worker there, accepting the downtime always does"
    );
    match (reboot.is_safe(), reboot.may_go_on(false), reboot.quorums.is_empty()) {
        (true, ..) => "safe",
        (false, true, true) => "go on",
        (false, true, false) => "costs it anyway",
        (false, false, _) => "stop",
    }
}

#[test]
fn pves_quorum_is_counted_by_votes_and_tasks_are_waited_for() {
    fn with_two_hosts(world: &mut World, qdevice: Option<(u32, bool)>) {
        world.resources().hosts.remove("pv3");
        vote(world, &[1, 1], qdevice);
    }
    check(
        &with_three_hosts(),
        verdict,
        &[
            ("two of three are left", |_| {}, "safe"),
            ("another is down", |w| w.set_offline("pv2"), "stop"),
            (
                "two of four are left",
                |w| {
                    w.add_host("pv4", 104);
                    w.set_offline("pv2");
                },
                "stop",
            ),
            (
                "it has most of the votes",
                |w| vote(w, &[3, 1, 1], None),
                "costs it anyway",
            ),
            (
                "the host that is left has most",
                |w| {
                    vote(w, &[1, 1, 3], None);
                    w.set_offline("pv2");
                },
                "safe",
            ),
            ("two hosts", |w| with_two_hosts(w, None), "costs it anyway"),
            ("two with a QDevice", |w| with_two_hosts(w, Some((1, true))), "safe"),
            (
                "two whose QDevice is gone",
                |w| with_two_hosts(w, Some((1, false))),
                "stop",
            ),
            (
                "votes that cannot be read",
                |w| w.pve.votes.record(NOW, Err(pve_error(ErrorKind::Other))),
                "stop",
            ),
            ("a backup", |w| run_task(w, "vzdump"), "stop"),
            ("an open console", |w| run_task(w, "termproxy"), "safe"),
            (
                "tasks that cannot be read",
                |w| w.readings("pv1").tasks.record(NOW, Err(pve_error(ErrorKind::Other))),
                "stop",
            ),
        ],
    );
}

#[test]
fn the_control_planes_quorum_counts_too() {
    let mut start = with_three_hosts();
    for (group, host) in [("a", "pv1"), ("b", "pv2"), ("c", "pv3")] {
        start.add_group(group, &[host]);
        start.grow(group, Stage::Joined);
        start.machine(&format!("{group}-1")).control_plane = true;
    }
    fn migrate(world: &mut World, machine: &str, host: &str) {
        let vmid = world.proxmox_machine(machine).vmid.unwrap();
        world.migrate(vmid, host);
    }
    check(
        &start,
        verdict,
        &[
            ("one on each host", |_| {}, "go on"),
            ("another's Node is unready", |w| w.node("b-1").ready = false, "stop"),
            (
                "another fails its health check",
                |w| w.machine("b-1").unhealthy = true,
                "stop",
            ),
            ("its own is the unready one", |w| w.node("a-1").ready = false, "go on"),
            ("two are on this host", |w| migrate(w, "b-1", "pv1"), "costs it anyway"),
            (
                "none is on this host",
                |w| {
                    migrate(w, "a-1", "pv2");
                    w.node("a-1").ready = false;
                    w.node("b-1").ready = false;
                },
                "safe",
            ),
        ],
    );
}

/// A control plane with no Machines: `cp-N` is guest 20N on `pvN`.
fn with_own_nodes() -> World {
    let mut world = with_three_hosts();
    for number in 1..=3 {
        let name = format!("cp-{number}");
        let guest = Guest {
            name: name.clone(),
            running: true,
            memory: gib(4),
            ..Guest::default()
        };
        world.add_guest(&format!("pv{number}"), 200 + number, guest);
        let mut node = Node {
            ready: true,
            system_uuid: Some(format!("00000000-0000-4000-8000-{number:012}")),
            labels: labels(&[("node-role.kubernetes.io/control-plane", "")]).into(),
            capacity: labels(&[("memory", "3900Mi")]).into(),
            ..Node::default()
        };
        node.meta.key = ObjectKey::cluster_scoped(&name);
        world.put(Object::Node(node.into()));
    }
    world
}

#[test]
fn a_node_without_a_machine_is_the_clusters_own_and_has_a_vote() {
    fn rename_its_vm(world: &mut World) {
        world.row(201).name = Some("talos".into());
    }
    let told = |world: &World| {
        let stays = Reboot::of(&world.snapshot(), &"pv1".into()).what_stays();
        assert_eq!(stays.len(), 1, "{stays:?}");
        (
            stays[0].contains("Node cp-1 (guest 201): it is cluster default/lab1's own"),
            verdict(world),
        )
    };
    check(
        &with_own_nodes(),
        told,
        &[
            ("by its name", |_| {}, (true, "go on")),
            (
                "another of the three is down",
                |w| w.node("cp-2").ready = false,
                (true, "stop"),
            ),
            ("a VM of another name", rename_its_vm, (false, "go on")),
            (
                "by its providerID",
                |w| {
                    rename_its_vm(w);
                    w.node("cp-1").provider_id = Some("proxmox://home/201".into())
                },
                (true, "go on"),
            ),
            (
                "by its UUID",
                |w| {
                    rename_its_vm(w);
                    w.vm_state(201).uuid = w.node("cp-1").system_uuid.clone()
                },
                (true, "go on"),
            ),
            (
                "not a namesake with another UUID",
                |w| w.vm_state(201).uuid = Some("00000000-0000-4000-8000-000000000099".into()),
                (false, "go on"),
            ),
        ],
    );

    let mut world = with_own_nodes();
    assert_eq!(own_nodes::worth_reading(&world), []);
    rename_its_vm(&mut world);
    world.row(202).memory = Some(gib(16));
    let vmids = Vec::from_iter(own_nodes::worth_reading(&world).iter().map(|vm| vm.vmid));
    assert_eq!(vmids, [201, 203], "the guests of about its size");
}
