//! Which Machine is a replacement's own, and when it is an ordinary worker.

use super::*;

#[test]
fn one_new_node_never_stands_for_two_old_machines() {
    let mut world = upgrading([2, 0]);
    allow(&mut world, 2, 0);
    let group = world.on("pv1");
    (0..2).for_each(|_| take_step(&mut world));
    for number in [1, 2] {
        world.add_machine(&group, Joined);
        world.machine(&format!("{group}-{number}")).meta.created = NOW;
    }
    let idle = NodeKey {
        name: Some(newcomer(&world).as_str().into()),
        provider_id: None,
        fake: false,
    };
    let removal = removal::plan(&world, &world.group(&group), &RemovalRequest::Nodes(vec![idle]));
    assert_eq!(removal.machines.len(), 1);
    assert_eq!(record_after(&world.group(&group), &removal).unwrap().entries.len(), 1);
}

#[test]
fn a_new_machine_that_is_overtaken_is_still_waited_for() {
    let mut world = upgrading([2, 0]);
    allow(&mut world, 2, 0);
    let group = world.on("pv1");
    take_step(&mut world);
    arrive(&mut world, Joined);
    world.still_start(&newcomer(&world));
    age_by(&mut world, 1);
    take_step(&mut world);
    world.add_machine(&group, Joined);
    world.machine(&format!("{group}-2")).meta.created = NOW;

    assert_eq!(next(&world), "remove outdated pv1 #2");
    take_step(&mut world);
    assert!(!world.group(&group).newcomers.members().any(Member::is_ready));
}

/// The entry has stayed for a day, as it does while the old Machine is kept.
#[test]
fn a_machine_that_has_been_ready_is_never_undone() {
    fn reboot(world: &mut World, machine: &str) {
        world.still_start(machine);
        world.node(machine).readiness_has_changed = true;
    }
    fn name_it(world: &mut World) {
        *world = world.clone().with_newcomers_named();
    }
    /// cluster-autoscaler has added it since.
    fn add_another(world: &mut World) -> String {
        let name = format!("{}-2", world.on("pv1"));
        world.grow(&world.on("pv1"), Joined);
        world.machine(&name).meta.created = ago(3600);
        name
    }
    let mut start = surging();
    arrive(&mut start, Joined);
    age_by(&mut start, 24 * 60);
    check(
        &start,
        next,
        &[
            ("it never was", |w| w.still_start(&newcomer(w)), "remove current pv1 #1"),
            (
                "we saw it ready",
                |w| w.node(&newcomer(w)).ready = false,
                "wait for node",
            ),
            (
                "it was while we were down",
                |w| reboot(w, &newcomer(w)),
                "wait for node",
            ),
            (
                "its kubelet is silent",
                |w| {
                    w.still_start(&newcomer(w));
                    w.node(&newcomer(w)).is_silent = true;
                },
                "wait for node",
            ),
            ("its Node is gone", |w| w.remove_node(&newcomer(w)), "wait for node"),
            (
                "only the record knows",
                |w| {
                    name_it(w);
                    w.still_start(&newcomer(w));
                },
                "wait for node",
            ),
            (
                "another one reboots",
                |w| {
                    name_it(w);
                    let other = add_another(w);
                    reboot(w, &other);
                },
                "remove outdated pv1 #1",
            ),
            (
                "the same in a record that names nobody",
                |w| {
                    let other = add_another(w);
                    reboot(w, &other);
                },
                "wait for node",
            ),
        ],
    );
}

#[test]
fn a_replacement_follows_its_replica_when_a_health_check_deletes_the_new_machine() {
    fn named(world: &World) -> (String, Option<String>) {
        let record = &world
            .clone()
            .with_newcomers_named()
            .group(&world.on("pv1"))
            .deployment
            .replacements;
        let number = record.entries[0]
            .newcomer
            .as_ref()
            .and_then(|uid| uid.rsplit('-').next());
        (next(world), number.map(String::from))
    }
    fn add_second(world: &mut World, stage: Stage) {
        world.add_machine(&world.on("pv1"), stage);
        world.machine(&format!("{}-2", world.on("pv1"))).meta.created = NOW;
    }
    let mut start = surging();
    arrive(&mut start, Running);
    let mut start = start.with_newcomers_named();
    start.machine(&newcomer(&start)).meta.deleting = true;
    let expected = |next: &str, number: &str| (next.to_owned(), Some(number.to_owned()));
    check(
        &start,
        named,
        &[
            ("no successor yet", |_| {}, expected("wait for node", "1")),
            (
                "its successor",
                |w| add_second(w, Running),
                expected("wait for node", "2"),
            ),
            (
                "a worker that may be anybody's",
                |w| add_second(w, Joined),
                expected("clear the record", "1"),
            ),
            (
                "its replica went too",
                |w| w.scale(&w.on("pv1"), 0),
                expected("clear the record", "1"),
            ),
        ],
    );
}

/// Two were under way. The first is over, and its new Machine is younger than the second's entry.
#[test]
fn a_record_that_names_no_newcomer_is_finished_once() {
    let mut world = upgrading([2, 0]);
    let (group, old) = (world.on("pv1"), world.old_machine_on("pv1"));
    let released = format!(
        r#"{{"entries":[{{"old":"{old}","stage":"surge","since":"{}"}}]}}"#,
        ago(700)
    );
    world.deployment(&group).replacements = Replacements::parse(&released).unwrap();
    world.grow(&group, Joined);
    world.grow(&group, Running);
    assert_eq!(next(&world), "wait for node");

    world.add_node(&format!("{group}-2"));
    assert_eq!(next(&world), "remove outdated pv1 #1");
    take_step(&mut world);
    assert_eq!(next(&world), "wait for drain");
    world.destroy(&old);
    assert_eq!(next(&world), "clear the record");
    assert_eq!(world.group(&group).deployment.replicas, 2);
}

/// It would try to undo an increase that it did not ask for, and skip its loops.
#[test]
fn cluster_autoscaler_does_not_see_a_newcomer_until_it_has_joined() {
    let seen = |world: &World| {
        let group = world.group(&world.on("pv1"));
        (group.target(), group.instance_list.instances.len())
    };
    check(
        &surging(),
        seen,
        &[
            ("a replica", |_| {}, (0, 0)),
            ("a VM", |w| arrive(w, Running), (0, 0)),
            (
                "a failure",
                |w| {
                    arrive(w, Requested);
                    w.fail(&newcomer(w));
                },
                (0, 0),
            ),
            ("beside an increase of its own", |w| w.scale(&w.on("pv1"), 3), (2, 2)),
            ("a Node", |w| arrive(w, Joined), (1, 1)),
        ],
    );
}
