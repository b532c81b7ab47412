//! Which host groups a pool has, when they are made and deleted, and what is wrong with it.

use std::sync::Arc;

use super::{fixture::*, pool_fixture::*};
use crate::model::{
    base::selector::Selector,
    plan::pool::{self, Upkeep},
    resolve::pools::drafts,
    views,
};

/// What would be written, in words.
pub fn upkeep(world: &World) -> String {
    let snapshot = world.snapshot();
    let steps = snapshot.pools.iter().flat_map(|found| pool::upkeep(&snapshot, found));
    let words = steps.map(|step| match step {
        Upkeep::Write(draft) => format!("write {} from {}", draft.host, draft.template.unwrap().vmid),
        Upkeep::PassOn(_, extent) => format!("pass on {extent:?}"),
        Upkeep::ReadBootstrap => "read bootstrap".to_owned(),
        Upkeep::Shield(_) => "shield".to_owned(),
        Upkeep::Delete(id) => format!("delete {}", world.describe(&id)),
        Upkeep::Sweep(..) => "sweep".to_owned(),
    });
    Vec::from_iter(words).join(", ")
}

pub fn problems(world: &World) -> String {
    let snapshot = world.snapshot();
    Vec::from_iter(snapshot.problems().map(|(_, problem)| problem.code.to_string())).join(", ")
}

pub fn remove_template(world: &mut World, vmid: u32) {
    world.remove_guest(vmid);
    world.resources().templates.retain(|other| *other != vmid);
}

fn add_template(world: &mut World, host: &str, vmid: u32) {
    world.add_guest(
        host,
        vmid,
        Guest {
            template: true,
            ..Guest::default()
        },
    );
    world.resources().templates.push(vmid);
}

fn remove_deployment(world: &mut World, name: &str) {
    world.inventory.machine_deployments.remove(&key(name)).unwrap();
}

const BOTH: &str = "write pv1 from 101, write pv2 from 102";
const FIRST: &str = "write pv1 from 101";

#[test]
fn each_matching_host_that_can_clone_the_template_gets_a_group() {
    check(
        &World::with_a_source(),
        |world| [upkeep(world), problems(world)],
        &[
            ("every host, whatever allowedNodes says", |_| {}, [BOTH, ""]),
            (
                "a list",
                |w| w.annotate(POOL, POOL_HOSTS, "pv2"),
                ["write pv2 from 102", ""],
            ),
            ("a pattern", |w| w.annotate(POOL, POOL_HOSTS, "*v1"), [FIRST, ""]),
            (
                "a shared template",
                |w| w.template("pv1").disks[0].store = "ceph".into(),
                ["write pv1 from 101, write pv2 from 101", ""],
            ),
            (
                "a shared template that is cloned to a local store",
                |w| {
                    w.template("pv1").disks[0].store = "ceph".into();
                    w.spec(POOL).storage = Some("local-lvm".into());
                },
                [BOTH, ""],
            ),
            ("no copy", |w| remove_template(w, 102), [FIRST, "pool-host-left-out"]),
            (
                "two copies",
                |w| add_template(w, "pv2", 103),
                [FIRST, "pool-host-left-out"],
            ),
            ("a host that is down", |w| w.set_offline("pv2"), [FIRST, ""]),
            ("a paused source", |w| w.deployment(POOL).paused = true, ["", ""]),
            ("a dry run", |w| w.policy.dry_run = true, ["", ""]),
        ],
    );
}

#[test]
fn bad_input_is_a_named_problem_and_deletes_nothing() {
    check(
        &World::with_a_pool([0, 0]),
        |world| [upkeep(world), problems(world)],
        &[
            ("none", |_| {}, ["", ""]),
            (
                "an unreadable list",
                |w| w.annotate(POOL, POOL_HOSTS, "pv1; pv2"),
                ["", "pool-unreadable"],
            ),
            (
                "an empty list",
                |w| w.annotate(POOL, POOL_HOSTS, ""),
                ["", "pool-unreadable"],
            ),
            (
                "an unreadable limit",
                |w| w.annotate(POOL, POOL_MAX_PER_HOST, "few"),
                ["", "pool-unreadable"],
            ),
            (
                "a typing mistake for a host",
                |w| w.annotate(POOL, POOL_HOSTS, "pv1,pw2"),
                ["", "pool-host-unknown"],
            ),
            (
                "a minimum above the maximum",
                |w| w.annotate(POOL, MIN_SIZE, "21"),
                ["", "unreadable, pool-unreadable"],
            ),
            (
                "a taken name",
                |w| w.deployment(&w.on("pv2")).labels.clear(),
                ["", "pool-name-taken"],
            ),
            (
                "a host group as a source",
                |w| w.annotate(&w.on("pv2"), POOL_HOSTS, "*"),
                ["", "host-group-edited"],
            ),
            (
                "a host group's version edited",
                |w| w.begin_rollout(&w.on("pv2")),
                ["", "host-group-edited"],
            ),
        ],
    );
}

#[test]
fn a_selector_chooses_as_capmox_would() {
    fn tag(world: &mut World, vmid: u32, name: &str, tags: &[&str]) {
        let row = world.resources().guests.get_mut(&vmid).unwrap();
        (row.name, row.tags) = (Some(name.into()), tags.iter().map(|tag| (*tag).into()).collect());
    }
    let mut start = World::with_a_source();
    start.spec(POOL).source = VmSource::Tagged(vec!["k8s".into()], TagMatch::BestSubset);
    start.template("pv1").disks[0].store = "ceph".into();
    tag(&mut start, 101, "plain", &["k8s"]);
    check(
        &start,
        upkeep,
        &[
            ("a host's own copy", |w| tag(w, 102, "plain", &["k8s"]), BOTH),
            (
                "its variant with a further tag",
                |w| tag(w, 102, "gpu", &["gpu", "k8s"]),
                "write pv1 from 101, write pv2 from 101",
            ),
            (
                "two images for a host with neither",
                |w| {
                    tag(w, 102, "other", &["k8s"]);
                    w.add_host("pv3", 103);
                },
                BOTH,
            ),
        ],
    );
}

#[test]
fn a_group_that_no_longer_grows_is_kept_in_step_while_it_has_machines() {
    let mut start = World::with_a_pool([1, 0]);
    start.begin_upgrade();
    start.deployment(POOL).settings_digest = Some(Digest::of("new"));
    check(
        &start,
        |world| upkeep(world).contains("pass on MachineSpec"),
        &[
            ("behind", |_| {}, true),
            (
                "in step",
                |w| {
                    w.annotate(
                        &w.old_on("pv1"),
                        SYNCED,
                        &Extent::MachineSpec.synced(&Digest::of("new")),
                    )
                },
                false,
            ),
        ],
    );
}

#[test]
fn somebodys_renamed_copy_of_a_host_group_is_not_ours() {
    let mut world = World::with_a_pool([0, 0]);
    let ours = world.deployment(&world.on("pv1")).clone();
    let copy = MachineDeployment {
        meta: meta("mine"),
        ..ours
    };
    assert_eq!(copy.pool_tie(), Some(PoolTie::HandMade { pool: POOL }));
}

#[test]
fn a_faulty_pool_does_not_touch_another() {
    let mut world = World::with_a_source();
    world.add_group("other", &["pv1"]);
    world.annotate("other", POOL_HOSTS, "pv1; pv2");
    assert_eq!([upkeep(&world), problems(&world)], [BOTH, "pool-unreadable"]);
}

#[test]
fn only_an_empty_group_that_will_never_grow_again_is_deleted() {
    check(
        &World::with_a_pool([1, 0]),
        upkeep,
        &[
            ("a new revision", World::begin_upgrade, "delete outdated pv2"),
            (
                "its host left pool-hosts",
                |w| w.annotate(POOL, POOL_HOSTS, "pv1"),
                "delete departed pv2",
            ),
            (
                "the host with a Machine left pool-hosts",
                |w| w.annotate(POOL, POOL_HOSTS, "pv2"),
                "",
            ),
            (
                "its host left PVE",
                |w| drop(w.resources().hosts.remove("pv2")),
                "delete departed pv2",
            ),
            ("its host is down", |w| w.set_offline("pv2"), ""),
            ("PVE cannot be read", |w| w.pve.resources = Reading::default(), ""),
            ("its template is gone", |w| remove_template(w, 102), ""),
            (
                "the annotation is gone",
                |w| drop(w.deployment(POOL).annotations.remove(POOL_HOSTS)),
                "delete departed pv2",
            ),
            (
                "the source is gone",
                |w| remove_deployment(w, POOL),
                "delete departed pv2",
            ),
            (
                "its last Machine is still being deleted",
                |w| {
                    w.add_machine(&w.on("pv2"), Stage::Joined);
                    w.machine(&format!("{}-1", w.on("pv2"))).meta.deleting = true;
                    w.begin_upgrade();
                },
                "",
            ),
            (
                "it has a replica with no Machine",
                |w| {
                    w.scale(&w.on("pv2"), 1);
                    w.begin_upgrade();
                },
                "",
            ),
        ],
    );
}

/// Cluster API makes the Cluster their owner, so no garbage collector would.
#[test]
fn the_templates_of_a_deleted_group_are_deleted_unless_something_uses_them() {
    let mut start = World::with_a_pool([0, 0]);
    remove_deployment(&mut start, &World::with_a_source().on("pv2"));
    start.annotate(POOL, POOL_HOSTS, "pv1");
    check(
        &start,
        upkeep,
        &[
            ("left over", |_| {}, "sweep"),
            (
                "only the bootstrap template is",
                |w| {
                    let (name, machine_template) = w.inventory.proxmox_machine_templates.pop_last().unwrap();
                    let bootstrap = BootstrapTemplate {
                        meta: machine_template.meta.clone(),
                        made_for: machine_template.made_for.clone(),
                        ..BootstrapTemplate::default()
                    };
                    w.inventory.kubeadm_templates.insert(name, Arc::new(bootstrap));
                },
                "sweep",
            ),
            (
                "wanted again",
                |w| w.annotate(POOL, POOL_HOSTS, "*"),
                "write pv2 from 102",
            ),
            (
                "borrowed",
                |w| {
                    w.add_group("mine", &["pv2"]);
                    w.deployment("mine").template_spec.infrastructure.as_mut().unwrap().key =
                        key(&World::with_a_source().on("pv2"));
                },
                "",
            ),
        ],
    );
}

/// NOT_FOUND would abort cluster-autoscaler's loop.
#[test]
fn a_deleted_group_is_remembered_for_five_minutes() {
    let mut world = World::with_a_pool([0, 0]);
    let name = world.on("pv2");
    world
        .inventory
        .apply(Change::Deleted(Kind::MachineDeployment, meta(&name)), NOW);
    let is_remembered = |world: &World| world.snapshot().has_just_departed(&GroupId::new("default", &name));
    assert!(is_remembered(&world));
    world.now += Duration::from_secs(301);
    assert!(!is_remembered(&world));
}

#[test]
fn only_what_would_roll_the_source_outdates_a_machine() {
    let outdated = |world: &World| {
        let snapshot = world.snapshot();
        pool::outdated(&snapshot, snapshot.pool(POOL).unwrap()).count()
    };
    check(
        &World::with_a_pool([1, 1]),
        outdated,
        &[
            ("the version", |w| w.set_version("v1.35.0"), 2),
            (
                "the bootstrap data",
                |w| w.deployment(POOL).template_spec.bootstrap_secret = Some("new".into()),
                2,
            ),
            (
                "the machine template",
                |w| {
                    w.add_group("new", &["pv1"]);
                    w.deployment(POOL).template_spec.infrastructure.as_mut().unwrap().key = key("new");
                },
                2,
            ),
            (
                "a rolloutAfter that has come",
                |w| w.deployment(POOL).rollout_after = Some(ago(60)),
                2,
            ),
            (
                "one that has not",
                |w| w.deployment(POOL).rollout_after = Some(NOW + Duration::from_secs(60)),
                0,
            ),
            (
                "one from before the groups",
                |w| w.deployment(POOL).rollout_after = Some(ago(900)),
                0,
            ),
            (
                "a label",
                |w| w.deployment(POOL).machine_labels = labels(&[("team", "a")]),
                0,
            ),
            (
                "a move to another cluster",
                |w| w.deployment(POOL).meta.uid = "moved".into(),
                0,
            ),
            (
                "a host's template under a new VMID",
                |w| {
                    remove_template(w, 102);
                    add_template(w, "pv2", 103);
                },
                0,
            ),
        ],
    );
}

#[test]
fn a_template_under_a_new_vmid_gives_a_sibling_group() {
    let mut world = World::with_a_pool([0, 1]);
    let first = GroupId::new("default", &world.on("pv2"));
    remove_template(&mut world, 102);
    add_template(&mut world, "pv2", 103);
    assert_eq!(upkeep(&world), "write pv2 from 103");
    world.make_host_groups();
    assert_eq!([world.describe(&first), upkeep(&world)], ["superseded pv2", ""]);
}

#[test]
fn a_new_api_version_alone_gives_no_new_group() {
    fn read_anew(world: &mut World) -> &mut ProxmoxMachineTemplate {
        let template = edit(&mut world.inventory.proxmox_machine_templates, &key(POOL));
        template.digest = Digest::of("in v1alpha2");
        template
    }
    check(
        &World::with_a_pool([1, 1]),
        upkeep,
        &[
            ("the copies read the same", |w| _ = read_anew(w), ""),
            (
                "they had lost a field",
                |w| read_anew(w).unpinned_digest = Digest::of("with a zone"),
                BOTH,
            ),
        ],
    );
}

/// If these change, upgrading us replaces every Machine of every pool.
#[test]
fn the_revision_and_the_names_are_the_same_in_every_release() {
    let mut world = World::with_a_source();
    assert_eq!(
        [&*drafts::revision(world.deployment(POOL)), &world.on("pv1")],
        ["305370afcb", "workers-pv1-a3398c"]
    );
}

#[test]
fn a_name_is_lowercase_and_leaves_room_for_a_machines() {
    let mut world = World::example();
    let hosts = ["Rack-7-Proxmox-Node-Number-A", "Rack-7-Proxmox-Node-Number-B"];
    world.add_host(hosts[0], 201);
    world.add_host(hosts[1], 202);
    let source = format!("team.{}", "w".repeat(58));
    world.add_group(&source, &["pv1"]);
    world.annotate(&source, POOL_HOSTS, "Rack-*");
    let snapshot = world.snapshot();
    let names = hosts.map(|host| &snapshot.pools[0].active().unwrap().draft_for(host).unwrap().name);
    assert_ne!(names[0], names[1]);
    for name in names {
        let is_a_label = name
            .chars()
            .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
        assert!(is_a_label && name.len() <= 51, "{name}");
    }
}

#[test]
fn a_rule_that_selects_the_source_alone_is_a_problem() {
    fn rule(table: &mut Table<MachineRule>, selector: &str) {
        let name = format!("rule-{}", table.len());
        let rule = MachineRule {
            meta: meta(&name),
            selectors: vec![Selector::parse(selector).unwrap()],
            effect: Digest::of("the same"),
        };
        table.insert(key(&name), Arc::new(rule));
    }
    const BY_NAME: &str = "cluster.x-k8s.io/deployment-name=workers";
    check(
        &World::with_a_pool([0, 0]),
        problems,
        &[
            (
                "a health check",
                |w| rule(&mut w.inventory.health_checks, BY_NAME),
                "pool-not-selected",
            ),
            (
                "a drain rule",
                |w| rule(&mut w.inventory.drain_rules, BY_NAME),
                "pool-not-selected",
            ),
            (
                "one for every Machine",
                |w| rule(&mut w.inventory.health_checks, ""),
                "",
            ),
            (
                "the advice followed",
                |w| {
                    rule(&mut w.inventory.health_checks, BY_NAME);
                    rule(&mut w.inventory.health_checks, "pve-autoscaler/pool=workers");
                },
                "",
            ),
        ],
    );
}

#[test]
fn the_rule_that_is_named_is_the_one_with_no_twin() {
    let check = |name: &str, timeout: &str, key: &str| {
        let spec = serde_json::json!({"selector": {"matchLabels": {key: POOL}}, "nodeStartupTimeout": timeout});
        let check = serde_json::json!({"metadata": {"name": name, "namespace": "default"}, "spec": spec});
        crate::capi::parse::Parser::default().parse(Kind::HealthCheck, &check)
    };
    for (twinned, named) in [("5m", "slow"), ("1h", "quick")] {
        let mut world = World::with_a_pool([0, 0]);
        world.put(check("quick", "5m", "cluster.x-k8s.io/deployment-name"));
        world.put(check("slow", "1h", "cluster.x-k8s.io/deployment-name"));
        world.put(check("twin", twinned, "pve-autoscaler/pool"));
        let message = &world.group(POOL).problems[0].message;
        assert!(message.contains(&format!("MachineHealthCheck {named} ")), "{message}");
    }
}

#[test]
fn the_preview_has_the_room_that_the_groups_will_have() {
    let rooms = |world: &World| {
        let report = views::pool::of_all(&world.snapshot()).remove(0);
        Vec::from_iter(report.hosts.iter().map(|host| (host.planned, host.headroom)))
    };
    let mut world = World::with_a_source();
    world.leave("pv2", gib(5));
    assert_eq!(rooms(&world), [(true, 12), (true, 2)]);
    world.make_host_groups();
    assert_eq!(rooms(&world), [(false, 12), (false, 2)]);
}
