//! When cluster-autoscaler must leave a group alone, and how that shows in its sizes.

use super::fixture::{Stage::*, *};
use crate::model::groups::holds::HoldReason::{self, *};

fn holds(world: &World) -> Vec<HoldReason> {
    world.group("a").holds.iter().map(|hold| hold.reason).collect()
}

fn annotated(world: &mut World, annotation: DeleteAnnotation) {
    world.machine("a-1").delete_annotation = Some(annotation);
}

#[test]
fn each_cause_has_its_hold() {
    check(
        &World::with_machines(&[Joined, Joined]),
        holds,
        &[
            ("nothing", |_| {}, vec![]),
            (
                "Nodes cannot be watched",
                |w| drop(w.inventory.unavailable.insert(Kind::Node, outage(OutageCause::Failing))),
                vec![ApiUnreachable],
            ),
            (
                "an optional kind cannot",
                |w| {
                    drop(
                        w.inventory
                            .unavailable
                            .insert(Kind::IpPool, outage(OutageCause::Forbidden)),
                    )
                },
                vec![],
            ),
            (
                "only another cluster's Node can be seen",
                |w| {
                    let mut stranger = w.node("a-1").clone();
                    stranger.meta.key = ObjectKey::cluster_scoped("stranger");
                    stranger.provider_id = None;
                    w.inventory.nodes.clear();
                    w.put(Object::Node(stranger.into()))
                },
                vec![WrongWorkloadCluster],
            ),
            (
                "no Node at all, not even the control plane's",
                |w| {
                    w.machine("a-1").control_plane = true;
                    w.inventory.nodes.clear()
                },
                vec![WrongWorkloadCluster],
            ),
            (
                "none, with a hosted control plane",
                |w| w.inventory.nodes.clear(),
                vec![NoNodes],
            ),
            (
                "and Cluster API misses them too",
                |w| {
                    w.inventory.nodes.clear();
                    w.machine("a-1").node_is_gone = true;
                    w.machine("a-2").node_is_gone = true
                },
                vec![],
            ),
            ("one Node has vanished", |w| w.remove_node("a-1"), vec![]),
            ("the Cluster is paused", |w| w.cluster().paused = true, vec![Paused]),
            (
                "the Cluster is being deleted",
                |w| w.cluster().meta.deleting = true,
                vec![Paused],
            ),
            (
                "the MachineDeployment is paused",
                |w| w.deployment("a").paused = true,
                vec![Paused],
            ),
            (
                "a topology leaves replicas to us",
                |w| w.deployment("a").topology_name = Some("small".into()),
                vec![],
            ),
            (
                "a topology fixes them",
                |w| {
                    w.deployment("a").topology_name = Some("small".into());
                    w.cluster().fixed_replicas = vec!["small".into()]
                },
                vec![Topology],
            ),
            (
                "a bad annotation",
                |w| w.annotate("a", MIN_SIZE, "two"),
                vec![Unreadable],
            ),
            (
                "a Machine cannot be read",
                |w| w.machine("a-1").meta.unreadable = Some("why".into()),
                vec![Unreadable],
            ),
            (
                "no machine template",
                |w| w.inventory.proxmox_machine_templates.clear(),
                vec![Unreadable],
            ),
            ("a new template", |w| w.begin_rollout("a"), vec![Rollout]),
            (
                "a forced rollout",
                |w| w.deployment("a").rollout_after = Some(ago(1)),
                vec![Rollout],
            ),
            (
                "one that is still to come",
                |w| w.deployment("a").rollout_after = Some(NOW + Duration::from_secs(1)),
                vec![],
            ),
            (
                "our own write is not observed yet",
                |w| {
                    w.deployment("a").replicas = 3;
                    w.deployment("a").observed = false
                },
                vec![],
            ),
            ("its host is offline", |w| w.set_offline("pv1"), vec![HostOffline]),
            ("another host is", |w| w.set_offline("pv2"), vec![]),
            (
                "and a worker had been migrated there",
                |w| {
                    w.migrate(1001, "pv2");
                    w.set_offline("pv2")
                },
                vec![HostOffline],
            ),
            (
                "its workers have left the offline host, and are kept one by one until the provider has noticed",
                |w| {
                    w.migrate(1001, "pv2");
                    w.migrate(1002, "pv2");
                    w.set_offline("pv1")
                },
                vec![],
            ),
            (
                "an allowed host with none of its VMs is offline",
                |w| {
                    w.spec("a").hosts = HostChoice::Allowed(vec!["pv1".into(), "pv2".into()]);
                    w.set_offline("pv2")
                },
                vec![],
            ),
            (
                "somebody else's annotation",
                |w| annotated(w, DeleteAnnotation::Foreign),
                vec![ForeignMark],
            ),
            (
                "on a Machine that is going anyway",
                |w| {
                    annotated(w, DeleteAnnotation::Foreign);
                    w.machine("a-1").meta.deleting = true
                },
                vec![],
            ),
            (
                "ours, of a write under way",
                |w| annotated(w, DeleteAnnotation::Ours(ago(4))),
                vec![],
            ),
            (
                "ours, left over",
                |w| annotated(w, DeleteAnnotation::Ours(ago(6))),
                vec![LeftoverMark],
            ),
            (
                "the most far-reaching comes first",
                |w| {
                    w.policy.dry_run = true;
                    w.begin_rollout("a");
                    w.deployment("a").paused = true
                },
                vec![Paused, Rollout, DryRun],
            ),
        ],
    );
}

#[test]
fn a_hold_shows_in_the_minimum_target_and_maximum() {
    let mut start = World::with_machines(&[Joined, Joined]);
    start.annotate("a", MIN_SIZE, "1");
    start.annotate("a", MAX_SIZE, "6");
    let sizes = |world: &World| {
        let group = world.group("a");
        [group.min_size(), group.target(), group.max_size()]
    };
    check(
        &start,
        sizes,
        &[
            ("no hold", |_| {}, [1, 2, 6]),
            ("one that stops scale-down", |w| w.begin_rollout("a"), [2, 2, 6]),
            ("the last Nodes are lost", |w| w.inventory.nodes.clear(), [2, 2, 6]),
            ("one that stops growth too", |w| w.cluster().paused = true, [2, 2, 2]),
            (
                "held above max-size",
                |w| {
                    w.policy.dry_run = true;
                    w.annotate("a", MAX_SIZE, "1")
                },
                [2, 2, 2],
            ),
            (
                "a minimum that there is no room for",
                |w| {
                    w.annotate("a", MIN_SIZE, "5");
                    w.leave("pv1", gib(3))
                },
                [3, 2, 3],
            ),
        ],
    );
}
