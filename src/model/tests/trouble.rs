//! Trouble with PVE never opens a limit, and never closes one that the last good reading left open.

use super::fixture::*;
use ErrorKind::*;
use LimitState::*;

fn fail<T>(reading: &mut Reading<T>, kind: ErrorKind) {
    reading.record(NOW, Err(pve_error(kind)));
}

fn never_read<T>(reading: &mut Reading<T>, kind: ErrorKind) {
    *reading = Reading::default();
    fail(reading, kind);
}

fn refuse_for<T>(reading: &mut Reading<T>, seconds: u64) {
    reading.record(ago(seconds), Err(pve_error(Forbidden)));
    fail(reading, Forbidden);
}

fn state_of(name: LimitName) -> impl Fn(&World) -> LimitState {
    move |world| world.limit("a", name).state
}

#[test]
fn no_failure_lifts_a_block_or_makes_one() {
    type Edit = fn(&mut World);
    let blocks: [(LimitName, Edit); 6] = [
        (LimitName::Storage, |w| w.store("pv1", "local-lvm").available = gib(1)),
        (LimitName::Quorum, |w| {
            *w.pve.quorum.get_mut().unwrap() = Quorum::Cluster { quorate: false }
        }),
        (LimitName::HostOffline, |w| w.set_offline("pv1")),
        (LimitName::Maintenance, |w| {
            w.pve.maintenance.record(NOW, Result::Ok(["pv1".into()].into()))
        }),
        (LimitName::Network, |w| w.spec("a").nics[0].bridge = "vmbr7".into()),
        (LimitName::ReservableMemory, |w| w.leave("pv1", gib(1))),
    ];
    for kind in [
        Unreachable,
        Tls,
        Unauthorized,
        Forbidden,
        Unsupported,
        Unreadable,
        Other,
    ] {
        let fail_everything = |world: &mut World| {
            fail(&mut world.pve.resources, kind);
            fail(&mut world.pve.quorum, kind);
            fail(&mut world.pve.maintenance, kind);
            fail(&mut world.pve.privileges, kind);
            fail(&mut world.readings("pv1").usage, kind);
            fail(&mut world.readings("pv1").storage, kind);
            fail(&mut world.readings("pv1").bridges, kind);
        };
        let mut open = World::with_machines(&[]);
        fail_everything(&mut open);
        assert_eq!(open.group("a").headroom, 12, "{kind:?}");

        for (limit, block) in blocks {
            let mut world = World::with_machines(&[Stage::Joined]);
            block(&mut world);
            let was_held = world.group("a").is_held();
            fail_everything(&mut world);
            assert_eq!(world.limit("a", limit).state, Blocked, "{limit} after {kind:?}");
            assert_eq!(world.group("a").is_held(), was_held, "{limit} after {kind:?}");
        }
    }
}

#[test]
fn quorum_is_skipped_only_where_we_may_not_look() {
    check(
        &World::with_machines(&[]),
        state_of(LimitName::Quorum),
        &[
            ("never read", |w| never_read(&mut w.pve.quorum, Unreadable), Blocked),
            (
                "a first 403, which the privileges do not explain",
                |w| never_read(&mut w.pve.quorum, Forbidden),
                Blocked,
            ),
            (
                "a first 403, which they do",
                |w| {
                    never_read(&mut w.pve.quorum, Forbidden);
                    w.revoke("Sys.Audit");
                },
                Skipped,
            ),
            ("403 for four minutes", |w| refuse_for(&mut w.pve.quorum, 240), Ok),
            ("403 for five", |w| refuse_for(&mut w.pve.quorum, 300), Skipped),
        ],
    );
}

#[test]
fn what_has_never_been_read_allows_no_growth() {
    let mut start = World::with_machines(&[]);
    start.policy.allow_stale = true;
    check(
        &start,
        |world| world.group("a").headroom,
        &[
            (
                "an old reading does, with onStale: allow",
                |w| w.now += Duration::from_secs(3600),
                12,
            ),
            ("the host", |w| never_read(&mut w.readings("pv1").usage, Unreachable), 0),
            ("the cluster", |w| never_read(&mut w.pve.resources, Unreachable), 0),
            (
                "the template",
                |w| {
                    w.pve
                        .templates
                        .values_mut()
                        .for_each(|config| never_read(config, Other))
                },
                0,
            ),
            ("the bridges", |w| never_read(&mut w.readings("pv1").bridges, Other), 0),
            ("maintenance", |w| never_read(&mut w.pve.maintenance, Other), 0),
            (
                "maintenance, on a PVE with no such call",
                |w| never_read(&mut w.pve.maintenance, Unsupported),
                12,
            ),
            ("all of PVE", |w| w.pve = PveReadings::default(), 0),
        ],
    );
}

#[test]
fn the_clusters_figures_stand_in_for_a_list_of_stores_that_hangs() {
    fn read_long_ago(world: &mut World) {
        let storage = world.storage("pv1").clone();
        world.readings("pv1").storage.record(ago(400), Result::Ok(storage));
    }
    // The host's own list has room for 25 disks of 20 GiB, and the cluster's for 2.
    let mut start = World::with_machines(&[]);
    start.listed_store("pv1", "local-lvm").available = gib(40);
    check(
        &start,
        |world| {
            let limit = world.limit("a", LimitName::Storage);
            (limit.state, limit.nodes)
        },
        &[
            ("it answers", |_| {}, (Ok, Some(25))),
            (
                "it has just begun to hang",
                |w| fail(&mut w.readings("pv1").storage, Unreachable),
                (Ok, Some(25)),
            ),
            (
                "it has hung for long",
                |w| {
                    read_long_ago(w);
                    fail(&mut w.readings("pv1").storage, Unreachable);
                },
                (Warning, Some(2)),
            ),
            (
                "it never answered",
                |w| never_read(&mut w.readings("pv1").storage, Unreachable),
                (Warning, Some(2)),
            ),
            (
                "and a finished Machine is in the cluster's figures",
                |w| {
                    w.grow("a", Stage::Joined);
                    never_read(&mut w.readings("pv1").storage, Unreachable);
                },
                (Warning, Some(2)),
            ),
            (
                "and one on its way is not",
                |w| {
                    w.grow("a", Stage::Requested);
                    never_read(&mut w.readings("pv1").storage, Unreachable);
                },
                (Warning, Some(1)),
            ),
            (
                "and the host broadcasts nothing either",
                |w| {
                    never_read(&mut w.readings("pv1").storage, Unreachable);
                    w.cluster_host("pv1")
                        .stores
                        .iter_mut()
                        .for_each(|store| store.active = false);
                },
                (Blocked, Some(0)),
            ),
            (
                "and the token may see no store",
                |w| {
                    never_read(&mut w.readings("pv1").storage, Unreachable);
                    w.cluster_host("pv1").stores.clear();
                    w.revoke("Datastore.Audit");
                },
                (Skipped, None),
            ),
        ],
    );
}

#[test]
fn a_reply_that_is_json_and_says_nothing_is_no_reading() {
    use crate::pve::parse;
    for body in [
        r#"{"data":[]}"#,
        r#"{"data":[{}]}"#,
        r#"{"data":null}"#,
        r#"{"data":[{"ty"#,
        "<html>",
    ] {
        assert!(parse::resources(body).is_err(), "{body}");
        assert!(parse::quorum(body).is_err(), "{body}");
        assert!(parse::hosts_in_maintenance(body).is_err(), "{body}");
    }
    assert!(parse::resources(r#"{"data":[{"type":"node","node":"pv1"}]}"#).is_err());
    assert!(parse::quorum(r#"{"data":[{"type":"node"},{"type":"node"}]}"#).is_err());
}

#[test]
fn a_failed_reading_gets_the_fix_for_its_own_cause_and_is_no_mere_maintenance() {
    fn forget_privileges(world: &mut World, kind: ErrorKind) {
        world.pve.privileges = Default::default();
        world.pve.privileges.record(NOW, Err(pve_error(kind)));
    }
    fn forget_usage(world: &mut World, kind: ErrorKind) {
        world.readings("pv1").usage = Default::default();
        world.readings("pv1").usage.record(NOW, Err(pve_error(kind)));
    }
    let advice = |world: &World| {
        let limit = world.group("a").binding().cloned().unwrap();
        let topic = ["role", "host is up", "expired", "that value"]
            .into_iter()
            .find(|topic| limit.fix.contains(topic));
        topic.filter(|_| limit.unread)
    };
    check(
        &World::with_machines(&[]),
        advice,
        &[
            (
                "privileges that time out",
                |w| forget_privileges(w, ErrorKind::Unreachable),
                Some("host is up"),
            ),
            (
                "privileges that are refused",
                |w| forget_privileges(w, ErrorKind::Forbidden),
                Some("role"),
            ),
            ("a 401", |w| forget_usage(w, ErrorKind::Unauthorized), Some("expired")),
            (
                "an unreadable HA status",
                |w| {
                    w.pve.maintenance = Default::default();
                    w.pve.maintenance.record(NOW, Err(pve_error(ErrorKind::Unreadable)));
                },
                Some("that value"),
            ),
        ],
    );
}
