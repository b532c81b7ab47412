//! Which of other providers' claims take room.

use std::sync::Arc;

use super::fixture::*;
use crate::model::{observed::claims::*, plan::claim};

/// Group `a` has room for four on `pv1`.
fn with_room_for_four() -> World {
    let mut world = World::with_machines(&[]);
    world.leave("pv1", gib(9));
    world.claimant = "us".into();
    world
}

/// For a group like `a`, in a namespace that we do not see.
fn claim_for(world: &World, count: u32) -> Claim {
    Claim {
        namespace: "team1".into(),
        cluster: "team1".into(),
        group: "theirs".into(),
        uid: "theirs".into(),
        ..claim::of(world, &world.group("a"), count).unwrap()
    }
}

fn enter(world: &mut World, id: &str, claim: Option<Claim>, seconds_ago: u64) {
    let lease = world.inventory.claims.entry(key(CLAIMS_LEASE)).or_default();
    let seen = SeenClaim {
        claim,
        first_seen: ago(seconds_ago),
    };
    Arc::make_mut(lease).entries.insert(id.into(), seen);
}

fn theirs(world: &mut World, id: &str, count: u32, edit: fn(&mut Claim)) {
    let mut claim = claim_for(world, count);
    edit(&mut claim);
    enter(world, id, Some(claim), 0);
}

/// Another provider claims three for the group `b`, which we see.
fn claim_for_b(world: &mut World) {
    world.add_group("b", &["pv1"]);
    let claim = claim::of(world, &world.group("b"), 3);
    enter(world, "them.0", claim, 0);
}

#[test]
fn a_claim_is_charged_once_until_its_patch_shows_or_it_expires() {
    check(
        &with_room_for_four(),
        |world| world.group("a").headroom,
        &[
            ("none", |_| {}, 4),
            ("for a group that we cannot see", |w| theirs(w, "them.0", 3, |_| {}), 1),
            (
                "for larger VMs",
                |w| theirs(w, "them.0", 1, |c| c.memory_bytes = Some(gib(6))),
                1,
            ),
            (
                "for another host",
                |w| theirs(w, "them.0", 3, |c| (c.hosts, c.template) = (vec!["pv2".into()], None)),
                4,
            ),
            (
                "for either host",
                |w| theirs(w, "them.0", 3, |c| c.hosts.push("pv2".into())),
                1,
            ),
            ("for absurdly many", |w| theirs(w, "them.0", u32::MAX, |_| {}), 0),
            ("our own, which counts already", |w| theirs(w, "us.0", 3, |_| {}), 4),
            ("unreadable", |w| enter(w, "them.0", None, 0), 4),
            ("59 seconds old", |w| enter(w, "them.0", Some(claim_for(w, 3)), 59), 1),
            ("60 seconds old", |w| enter(w, "them.0", Some(claim_for(w, 3)), 60), 4),
            (
                "new to us, and old by its own time",
                |w| theirs(w, "them.0", 3, |c| c.at = Some(ago(60))),
                4,
            ),
            (
                "the last release's, with no time",
                |w| theirs(w, "them.0", 3, |c| c.at = None),
                1,
            ),
            (
                "two, of which one patch can land",
                |w| {
                    theirs(w, "them.0", 1, |_| {});
                    theirs(w, "them.1", 2, |_| {});
                },
                2,
            ),
            (
                "two in a row",
                |w| {
                    theirs(w, "them.0", 1, |_| {});
                    theirs(w, "them.1", 2, |c| c.generation += 1);
                },
                1,
            ),
            ("its patch has yet to show", claim_for_b, 1),
            (
                "its patch shows",
                |w| {
                    claim_for_b(w);
                    w.scale("b", 3);
                    w.deployment("b").generation += 1;
                },
                1,
            ),
            (
                "another edit got there first",
                |w| {
                    claim_for_b(w);
                    w.deployment("b").generation += 1;
                },
                4,
            ),
        ],
    );
}

#[test]
fn a_restarted_provider_may_have_the_room_that_it_claimed_for_that_group_alone() {
    let mut world = with_room_for_four();
    claim_for_b(&mut world);
    let room = |group: &str| {
        let mut world = world.clone();
        claim::take_over(&mut world, &group.into());
        world.group(group).headroom
    };
    assert_eq!([room("a"), room("b")], [1, 4]);
}

#[test]
fn a_claim_over_a_limit_is_ignored_and_named() {
    let mut world = with_room_for_four();
    let sound = claim_for(&world, 1);
    let read = |claim: &Claim| Claim::parse(&serde_json::to_string(claim).unwrap());
    assert_eq!(read(&sound).as_ref(), Some(&sound));

    let on_many_hosts = Claim {
        hosts: vec!["pv1".into(); MOST_HOSTS_CLAIMED + 1],
        ..sound.clone()
    };
    let long = Claim {
        ip_pools: vec!["a".into(); LONGEST_CLAIM_BYTES],
        ..sound
    };
    assert_eq!([read(&on_many_hosts), read(&long)], [None, None]);

    enter(&mut world, "them.0", None, 0);
    assert!(
        world.snapshot().cluster_problems[0]
            .message
            .contains("claims.pve-autoscaler/them.0")
    );
}

#[test]
fn without_the_right_to_the_lease_nothing_is_claimed() {
    let mut world = with_room_for_four();
    world
        .inventory
        .unavailable
        .insert(Kind::Claims, outage(OutageCause::Forbidden));
    assert_eq!(
        (claim::of(&world, &world.group("a"), 1), world.group("a").headroom),
        (None, 4)
    );
}

#[test]
fn our_claim_is_withdrawn_once_it_has_expired_or_its_group_is_gone() {
    fn claim(world: &mut World, id: &str, seconds_ago: u64) {
        let claim = claim::of(world, &world.group("a"), 1);
        enter(world, id, claim, seconds_ago);
    }
    fn delete_the_group(world: &mut World) {
        world.inventory.machine_deployments.remove(&key("a"));
    }
    check(
        &with_room_for_four(),
        |world| world.own_spent_claims().count(),
        &[
            ("a neighbour's watch may still lag", |w| claim(w, "us.1", 5), 0),
            ("expired", |w| claim(w, "us.1", 60), 1),
            (
                "its group is gone",
                |w| {
                    claim(w, "us.1", 5);
                    delete_the_group(w)
                },
                1,
            ),
            (
                "or was made anew",
                |w| {
                    claim(w, "us.1", 5);
                    w.deployment("a").meta.uid = "again".into()
                },
                1,
            ),
            (
                "never another provider's",
                |w| {
                    claim(w, "them.1", 5);
                    delete_the_group(w)
                },
                0,
            ),
        ],
    );
}
