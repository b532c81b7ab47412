//! How many VMs fit, for one group over several hosts and for several groups on one budget.

use super::fixture::{Stage::*, *};

#[test]
fn a_group_over_two_hosts_has_room_until_the_provider_would_pick_badly() {
    let mut start = World::example();
    start.template("pv1").disks[0].store = "ceph".into();
    start.add_group("a", &["pv1", "pv2"]);
    check(
        &start,
        |world| world.group("a").headroom,
        &[
            ("max-size", |_| {}, 20),
            (
                "the hosts' memory adds up",
                |w| {
                    w.leave("pv1", gib(5));
                    w.leave("pv2", gib(7))
                },
                5,
            ),
            (
                "CAPMOX avoids a host that it cannot reserve on",
                |w| w.leave("pv2", gib(0)),
                12,
            ),
            (
                "it does not avoid one whose memory is used",
                |w| w.usage("pv2").used = gib(22),
                3,
            ),
            (
                "it goes first to the host with fewer workers",
                |w| {
                    w.usage("pv2").used = gib(22);
                    w.grow("a", Joined);
                    w.grow("a", Joined)
                },
                1,
            ),
            (
                "of two equal hosts it goes first to the one named first",
                |w| {
                    w.usage("pv2").used = gib(22);
                    w.spec("a").hosts = HostChoice::Allowed(vec!["pv2".into(), "pv1".into()]);
                },
                2,
            ),
            (
                "with the gate off it goes first to the larger",
                |w| {
                    w.proxmox_cluster().admission = AdmissionRule::Configured { adjustment: 0 };
                    w.usage("pv2").total = gib(30);
                    w.usage("pv2").used = gib(27);
                },
                2,
            ),
            (
                "another group's replicas may be placed before ours or after, so the worst is assumed",
                |w| {
                    w.usage("pv2").used = gib(22);
                    w.add_group("b", &["pv1"]);
                    w.scale("b", 2);
                },
                1,
            ),
            (
                "also those that may go to either host",
                |w| {
                    w.usage("pv2").used = gib(20);
                    w.add_group("b", &["pv1", "pv2"]);
                    w.scale("b", 1);
                },
                1,
            ),
            (
                "it keeps an exact fit for last",
                |w| {
                    w.leave("pv2", gib(2));
                    w.usage("pv2").used = gib(25)
                },
                12,
            ),
            (
                "a shared store is one budget",
                |w| {
                    for host in ["pv1", "pv2"] {
                        w.store(host, "ceph").available = gib(70)
                    }
                },
                3,
            ),
            (
                "and so is the IP pool",
                |w| w.ip_pool().addresses = Some(AddressCounts { total: 50, free: 4 }),
                4,
            ),
            (
                "CAPPX may pick the worst host every time",
                |w| {
                    w.proxmox_cluster().admission = AdmissionRule::Running;
                    w.usage("pv2").used = gib(20)
                },
                2,
            ),
        ],
    );
}

#[test]
fn other_groups_wait_for_capmox_to_place_a_machine_but_not_for_ever() {
    let mut world = World::example();
    world.add_group("spread", &["pv1", "pv2"]);
    world.add_group("other", &["pv1"]);
    world.store("pv2", "local-lvm").available = gib(5);
    world.grow("spread", Requested);
    check(
        &world,
        |world| world.group("other").headroom > 0,
        &[
            ("a new one", |w| w.machine("spread-1").meta.created = ago(5), false),
            ("a stuck one", |w| w.machine("spread-1").meta.created = ago(120), true),
        ],
    );
}

#[test]
fn look_alike_groups_share_a_budget_that_is_too_small_for_both() {
    let mut start = World::with_machines(&[]);
    start.add_group("b", &["pv1"]);
    start.leave("pv1", gib(7));
    let offers = |world: &World| Vec::from_iter(world.snapshot().groups.iter().map(|group| group.offered));
    check(
        &start,
        offers,
        &[
            ("three places", |_| {}, vec![2, 1]),
            (
                "the odd one moves on with each scan",
                |w| w.autoscaler.scans += 1,
                vec![1, 2],
            ),
            (
                "what one cannot use goes to the other",
                |w| w.annotate("a", MAX_SIZE, "1"),
                vec![1, 2],
            ),
            (
                "a blocked group takes no share",
                |w| w.deployment("a").paused = true,
                vec![0, 3],
            ),
            ("dividing is off", |w| w.policy.divide_budgets = false, vec![3, 3]),
            ("they differ in size", |w| w.spec("b").cores = Some(4), vec![3, 3]),
            (
                "they differ in taints",
                |w| w.annotate("b", &format!("{CAPACITY}taints"), "gpu=yes:NoSchedule"),
                vec![3, 3],
            ),
            (
                "a third on another host keeps its room",
                |w| w.add_group("c", &["pv2"]),
                vec![2, 1, 12],
            ),
            (
                "unless it shares their addresses",
                |w| {
                    w.add_group("c", &["pv2"]);
                    w.ip_pool().addresses = Some(AddressCounts { total: 50, free: 5 });
                },
                vec![2, 1, 2],
            ),
        ],
    );
}

#[test]
fn the_tightest_limit_that_is_not_ignored_binds() {
    let mut start = World::with_machines(&[]);
    start.usage("pv1").used = gib(20);
    let binding = |world: &World| {
        let group = world.group("a");
        (group.binding().unwrap().name, group.headroom)
    };
    check(
        &start,
        binding,
        &[
            ("5 GiB free", |_| {}, (LimitName::FreeMemory, 2)),
            (
                "a tie goes by precedence",
                |w| w.annotate("a", MAX_SIZE, "2"),
                (LimitName::MaxSize, 2),
            ),
            (
                "ignored by the group",
                |w| w.annotate("a", IGNORE_LIMITS, "free-memory"),
                (LimitName::ReservableMemory, 12),
            ),
            (
                "ignored on its host",
                |w| w.policy.defaults.ignored = vec![LimitName::FreeMemory],
                (LimitName::ReservableMemory, 12),
            ),
            (
                "offline, and so stale too",
                |w| {
                    w.set_offline("pv1");
                    w.now += Duration::from_secs(90)
                },
                (LimitName::HostOffline, 0),
            ),
        ],
    );
}

#[test]
fn a_limit_is_in_the_state_of_its_worst_finding() {
    check(
        &World::with_machines(&[]),
        |world| world.limit("a", LimitName::IpPool).state,
        &[
            ("addresses to spare", |_| {}, LimitState::Ok),
            ("none left", |w| w.policy.spare_addresses = 50, LimitState::Blocked),
            ("not counted yet", |w| w.ip_pool().addresses = None, LimitState::Skipped),
            (
                "ignored",
                |w| w.annotate("a", IGNORE_LIMITS, "ip-pool"),
                LimitState::Ignored,
            ),
        ],
    );
}
