//! Host groups whose MachineSets could be adopted by another MachineDeployment, or have been.

use std::sync::Arc;

use super::host_fixture::*;
use crate::model::{
    base::selector::Selector,
    groups::{holds::HoldReason, problems::ProblemCode},
    plan::{
        pool::{self, Upkeep},
        shielding::Shielding,
    },
};

const OWNED: &str = "topology.cluster.x-k8s.io/owned";

fn upkeep(world: &World) -> String {
    let snapshot = world.snapshot();
    let describe = |step| match step {
        Upkeep::Shield(Shielding::Group { machines, labels, .. }) => {
            format!("withhold {} from {}", labels.len(), machines.len())
        }
        Upkeep::Shield(Shielding::Machine(..)) => "label".to_owned(),
        Upkeep::Shield(Shielding::Unfinalize(_)) => "unfinalize".to_owned(),
        Upkeep::Write(_) => "make".to_owned(),
        Upkeep::Delete(_) => "delete".to_owned(),
        other => format!("{other:?}"),
    };
    Vec::from_iter(
        pool::upkeep(&snapshot, snapshot.pool(POOL).unwrap())
            .into_iter()
            .map(describe),
    )
    .join(", ")
}

fn select(world: &mut World, group: &str, selector: &str) {
    world.deployment(group).selector = Selector::parse(selector).unwrap();
}

/// Its one host group has one Machine, and a label in its template that the source selects by.
fn exposed() -> World {
    let mut world = World::with_a_source();
    world.annotate(POOL, POOL_HOSTS, "pv1");
    world.make_host_groups();
    let group = world.on("pv1");
    world.grow(&group, Stage::Joined);
    select(&mut world, POOL, &format!("{CLUSTER_LABEL}=lab1,{OWNED}="));
    world
        .deployment(&group)
        .machine_labels
        .extend(labels(&[(CLUSTER_LABEL, "lab1"), (OWNED, "")]));
    world
}

fn withhold(world: &mut World) {
    world.deployment(&world.on("pv1")).withheld_labels = labels(&[(OWNED, "")]);
}

fn mend(world: &mut World) {
    withhold(world);
    world.machine(&world.first_on("pv1")).labels = Arc::new(labels(&[(OWNED, "")]));
}

#[test]
fn the_labels_that_the_source_selects_by_move_from_the_template_to_the_machines() {
    fn add_a_sibling(world: &mut World) {
        mend(world);
        let group = world.on("pv1");
        let copy = world.deployment(&group).clone();
        select(world, &group, &format!("{HOST_LABEL}=pv1"));
        world.add_group("earlier", &["pv1"]);
        world.scale("earlier", 1);
        world.annotate("earlier", MADE_AS, "earlier");
        let sibling = world.deployment("earlier");
        (sibling.labels, sibling.machine_labels, sibling.withheld_labels) =
            (copy.labels, copy.machine_labels, copy.withheld_labels);
    }
    check(
        &exposed(),
        upkeep,
        &[
            ("as a release made it", |_| {}, "withhold 1 from 1"),
            (
                "in a pool that has ended",
                |w| {
                    w.deployment(POOL).annotations.remove(POOL_HOSTS);
                },
                "withhold 1 from 1",
            ),
            (
                "a source that selects by its name",
                |w| select(w, POOL, &format!("{DEPLOYMENT_LABEL}={POOL},{OWNED}=")),
                "",
            ),
            ("a new Machine", withhold, "label"),
            ("mended", mend, ""),
            (
                "the topology's finalizer is left",
                |w| {
                    mend(w);
                    w.machine_set(&w.on("pv1")).has_stray_finalizer = true;
                },
                "unfinalize",
            ),
            ("its own selector matches a sibling", add_a_sibling, "withhold 1 from 1"),
        ],
    );
}

#[test]
fn a_selector_that_no_withholding_helps_against_is_a_problem() {
    check(
        &exposed(),
        |world| {
            world
                .snapshot()
                .problems()
                .any(|(_, problem)| problem.code == ProblemCode::PoolAdoptable)
        },
        &[
            ("one that we mend", |_| {}, false),
            (
                "the whole cluster",
                |w| select(w, POOL, &format!("{CLUSTER_LABEL}=lab1")),
                true,
            ),
            (
                "another MachineDeployment's",
                |w| {
                    w.add_group("b", &["pv2"]);
                    select(w, "b", &format!("{CLUSTER_LABEL}=lab1"));
                },
                true,
            ),
        ],
    );
}

#[test]
fn a_set_under_the_wrong_owner_is_a_problem_that_nothing_makes_worse() {
    fn adopt(world: &mut World) {
        world.machine_set(&world.on("pv1")).meta.owner = Some(POOL.into());
    }
    fn lose_the_group(world: &mut World) {
        let group = world.on("pv1");
        world.machine_set(&group).meta.owner = None;
        world.inventory.machine_deployments.remove(&key(&group));
    }
    fn outcome(world: &World) -> String {
        let has_problem = world
            .snapshot()
            .problems()
            .any(|(_, problem)| problem.code == ProblemCode::WrongOwner);
        let holds = Vec::from_iter(world.group(POOL).holds.iter().map(|hold| hold.reason));
        assert!(!holds.contains(&HoldReason::Rollout));
        format!("problem {has_problem}, holds {holds:?}, writes [{}]", upkeep(world))
    }
    let mut start = exposed();
    mend(&mut start);
    check(
        &start,
        outcome,
        &[
            ("at home", |_| {}, "problem false, holds [], writes []"),
            (
                "about to be adopted",
                |w| w.machine_set(&w.on("pv1")).meta.owner = None,
                "problem false, holds [], writes []",
            ),
            ("by the source", adopt, "problem true, holds [WrongOwner], writes []"),
            (
                "its group looks spent",
                |w| {
                    adopt(w);
                    w.deployment(&w.on("pv1")).replicas = 0;
                    w.deployment(POOL).annotations.remove(POOL_HOSTS);
                },
                "problem true, holds [WrongOwner], writes []",
            ),
            (
                "its group was not restored",
                lose_the_group,
                "problem true, holds [], writes []",
            ),
        ],
    );
}
