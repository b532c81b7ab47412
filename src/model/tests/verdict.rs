//! May this Machine go? Each case has the answer for cluster-autoscaler, and then for a replacement on `pv2`.

mod vm;
mod workload;

use super::host_fixture::*;

const GO: &str = "go";

/// Two joined Machines on `pv1`. The first is judged, and has VMID 1001.
fn start() -> World {
    World::with_machines(&[Stage::Joined; 2]).surveyed()
}

fn verdicts(world: &World) -> [&'static str; 2] {
    let group = world.group("a");
    [Occasion::ScaleDown, Occasion::Replacement(vec!["pv2".into()])].map(|occasion| {
        let objection = group.objection(world, &group.members[0], &occasion, Evidence::Fresh);
        objection.map_or(GO, |objection| objection.reason.into_str())
    })
}

fn lose_the_vm(world: &mut World) {
    world.remove_guest(1001);
    world.node("a-1").ready = false;
}
