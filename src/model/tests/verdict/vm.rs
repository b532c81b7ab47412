//! The VM must be the Machine's own, where CAPMOX looks for it, and one that PVE will destroy.

use std::sync::Arc;

use super::*;

const UUID: &str = "00000000-0000-4000-8000-000000001001";

fn add_guest_named(world: &mut World, vmid: u32, name: &str) {
    world.add_guest(
        "pv1",
        vmid,
        Guest {
            name: name.into(),
            ..Guest::default()
        },
    );
}

fn lose_pve(world: &mut World) {
    world.pve.resources.record(NOW, Err(pve_error(ErrorKind::Unreachable)));
}

#[test]
fn the_vm_must_be_its_own() {
    check(
        &start(),
        verdicts,
        &[
            ("sound", |_| {}, [GO; 2]),
            ("destroyed by hand", lose_the_vm, [GO; 2]),
            (
                "and another guest has its VMID",
                |w| {
                    lose_the_vm(w);
                    add_guest_named(w, 1001, "database");
                },
                ["vmid"; 2],
            ),
            (
                "before its Node has turned unready",
                |w| add_guest_named(w, 1001, "database"),
                ["vmid"; 2],
            ),
            (
                "only renamed",
                |w| {
                    add_guest_named(w, 1001, "pet");
                    w.vm_state(1001).uuid = Some(UUID.into());
                },
                [GO; 2],
            ),
            (
                "restored under another VMID",
                |w| {
                    w.remove_guest(1001);
                    add_guest_named(w, 2000, "a-1");
                },
                ["renumbered"; 2],
            ),
            ("PVE is down, and its Node is ready", lose_pve, [GO, "vmid"]),
            (
                "PVE is down, and its Node is not",
                |w| {
                    lose_pve(w);
                    w.node("a-1").ready = false;
                },
                ["vmid"; 2],
            ),
            (
                "a token that sees no guests",
                |w| {
                    lose_the_vm(w);
                    w.revoke("VM.Audit");
                },
                ["vmid"; 2],
            ),
            (
                "PVE was last read a minute ago",
                |w| w.now += Duration::from_secs(60),
                [GO, "vmid"],
            ),
        ],
    );
}

#[test]
fn the_provider_must_find_the_vm() {
    check(
        &start(),
        verdicts,
        &[
            ("migrated", |w| w.migrate(1001, "pv2"), ["migrated"; 2]),
            (
                "and CAPMOX has noticed",
                |w| {
                    w.migrate(1001, "pv2");
                    w.proxmox_machine("a-1").host = Some("pv2".into());
                },
                [GO; 2],
            ),
            (
                "CAPPX searches every host",
                |w| {
                    w.migrate(1001, "pv2");
                    Arc::make_mut(&mut w.proxmox_machine("a-1").spec).source = VmSource::Image;
                },
                [GO; 2],
            ),
            (
                "a restore has dropped the host",
                |w| w.proxmox_machine("a-1").host = None,
                [GO; 2],
            ),
            (
                "which was not the template's",
                |w| {
                    w.migrate(1001, "pv2");
                    w.proxmox_machine("a-1").host = None;
                },
                ["migrated"; 2],
            ),
            ("its host is offline", |w| w.set_offline("pv1"), ["host-offline"; 2]),
            (
                "its host has left PVE",
                |w| drop(w.resources().hosts.remove("pv1")),
                ["host-gone"; 2],
            ),
        ],
    );
}

#[test]
fn pve_must_be_willing_to_destroy_it() {
    fn fail_its_reading(world: &mut World) {
        world
            .pve
            .vms
            .get_mut(&1001)
            .unwrap()
            .record(NOW, Err(pve_error(ErrorKind::Other)));
    }
    check(
        &start(),
        verdicts,
        &[
            (
                "an HA resource",
                |w| w.pve.ha_resources.get_mut().unwrap().extend([1001]),
                ["ha-resource"; 2],
            ),
            (
                "by its own status",
                |w| w.vm_state(1001).is_ha_managed = true,
                ["ha-resource"; 2],
            ),
            (
                "another VM is",
                |w| w.pve.ha_resources.get_mut().unwrap().extend([1002]),
                [GO; 2],
            ),
            ("protected", |w| w.vm_state(1001).protected = true, ["protected"; 2]),
            (
                "replicated",
                |w| w.pve.replicated.get_mut().unwrap().extend([1001]),
                ["replicated"; 2],
            ),
            ("locked", |w| w.row(1001).lock = Some("backup".into()), ["locked"; 2]),
            (
                "suspended to disk",
                |w| w.row(1001).lock = Some("suspended".into()),
                [GO; 2],
            ),
            (
                "paused",
                |w| w.vm_state(1001).halted_as = Some("io-error".into()),
                ["vm-paused"; 2],
            ),
            (
                "its configuration was not read",
                |w| w.pve.vms.clear(),
                [GO, "vm-unread"],
            ),
            ("or cannot be", fail_its_reading, [GO, "vm-unread"]),
            (
                "it was protected when it last could",
                |w| {
                    w.vm_state(1001).protected = true;
                    fail_its_reading(w);
                },
                ["protected"; 2],
            ),
            (
                "as only its Node still says, after a restart",
                |w| {
                    w.pve.vms.clear();
                    w.node("a-1").kept = Some("protected: why".into());
                },
                ["protected", "vm-unread"],
            ),
            (
                "and that has ended",
                |w| w.node("a-1").kept = Some("protected: why".into()),
                [GO; 2],
            ),
            (
                "we may not list HA resources",
                |w| {
                    w.revoke("Sys.Audit");
                    w.pve.ha_resources = Reading::default();
                    w.pve.ha_resources.record(NOW, Err(pve_error(ErrorKind::Forbidden)));
                },
                [GO; 2],
            ),
        ],
    );
}

#[test]
fn a_list_from_during_its_clone_says_nothing_against_a_finished_vm() {
    fn finish_before_the_reading(world: &mut World) {
        world.proxmox_machine("a-1").provisioned_seen = Some(ago(60));
    }
    let mut start = start();
    start.proxmox_machine("a-1").provisioned_seen = Some(NOW);
    start.row(1001).lock = Some("clone".into());
    start.row(1001).name = Some("VM 1001".into());
    check(
        &start,
        verdicts,
        &[
            ("its host lists it by name", |_| {}, [GO; 2]),
            (
                "the clone was on its template's host",
                |w| w.row(1001).host = "pv2".into(),
                [GO; 2],
            ),
            (
                "the list is from after it was finished",
                finish_before_the_reading,
                ["locked"; 2],
            ),
            (
                "any other lock may still hold",
                |w| w.row(1001).lock = Some("backup".into()),
                ["locked"; 2],
            ),
        ],
    );

    start.pve.hosts.clear();
    check(
        &start,
        verdicts,
        &[
            ("only its Node vouches for it", |_| {}, [GO, "vmid"]),
            ("and PVE is down", lose_pve, [GO, "vmid"]),
            ("nothing does", |w| w.node("a-1").ready = false, ["vmid"; 2]),
            ("its row had no name yet", |w| w.row(1001).name = None, [GO, "vmid"]),
            (
                "its name lagged behind its lock",
                |w| w.row(1001).lock = None,
                [GO, "vmid"],
            ),
            (
                "a guest with a name is no clone",
                |w| {
                    w.row(1001).lock = None;
                    w.row(1001).name = Some("database".into());
                },
                ["vmid"; 2],
            ),
            ("a later clone is a stranger's", finish_before_the_reading, ["vmid"; 2]),
            (
                "it is not finished",
                |w| {
                    w.proxmox_machine("a-1").provisioned = false;
                    w.proxmox_machine("a-1").provisioned_seen = None;
                },
                ["vmid"; 2],
            ),
        ],
    );
}
