//! Whether data would die with the Machine, or a pod be left with nowhere to run.

use std::time::Duration;

use super::{Evidence, Grounds, KeepReason, Objection, Occasion, Outlook};
use crate::model::{
    base::{ids::HostName, shell::quoted, units::age},
    groups::member::Member,
    observed::{inventory::Kind, volumes::DISCARD_LOCAL_VOLUMES, world::World},
    resolve::ties::Tie,
};

/// Longer than a write may take, so the survey that was made for it counts to its end.
const FRESH_SURVEY: Duration = Duration::from_secs(20);

pub fn data(world: &World, grounds: Grounds, member: &Member, occasion: &Occasion) -> Option<Objection> {
    let has_had_a_node = member.has_joined() || member.machine.node_ref.is_some();
    let is_given_up =
        grounds.discards_local_volumes || member.node.as_ref().is_some_and(|node| node.discards_local_volumes);
    if !has_had_a_node || is_given_up {
        return None;
    }
    local_volume(member).or_else(|| unread_volumes(world, occasion))
}

fn local_volume(member: &Member) -> Option<Objection> {
    let volume = member.local_volumes.first()?;
    let name = volume.meta.name();
    let claim = volume.claim.as_ref()?;
    let (whose, removal) = if volume.is_retained {
        (format!("retained from the claim {claim}"), "delete the volume")
    } else {
        (format!("of the claim {claim}"), "delete the claim and its volume")
    };
    let giving_up = match &member.node {
        Some(node) => format!(
            "kubectl annotate node {} {DISCARD_LOCAL_VOLUMES}=true",
            quoted(node.meta.name())
        ),
        None => "delete the volume".to_owned(),
    };
    Some(Objection::new(
        KeepReason::LocalVolume,
        Outlook::Lasts,
        format!("volume {name}, {whose}, would be destroyed with it"),
        format!("Move the data, and then {removal}. To give the data up instead: {giving_up}"),
    ))
}

/// A list that was read once stands until the next.
fn unread_volumes(world: &World, occasion: &Occasion) -> Option<Objection> {
    let inventory = &world.inventory;
    let (outlook, message, fix) = if inventory.is_closed_to_us(Kind::Volume) {
        // Without the right, scale-down works as it does with any other provider.
        if *occasion == Occasion::ScaleDown {
            return None;
        }
        (
            Outlook::Lasts,
            "we may not list persistentvolumes, so data may be destroyed with it",
            "Grant list and watch on persistentvolumes in the workload cluster, as the chart does.",
        )
    } else if inventory.was_listed(Kind::Volume) {
        return None;
    } else {
        (
            Outlook::Unknown,
            "the volumes have not been listed yet",
            "Restore access to the workload cluster.",
        )
    };
    Some(Objection::new(KeepReason::VolumesUnread, outlook, message, fix))
}

/// `hosts` are where its replacement may be.
pub fn pods(world: &World, member: &Member, hosts: &[HostName], evidence: Evidence) -> Option<Objection> {
    let node = member.node.as_ref()?.meta.name();
    let is_broken = |tie: &&Tie| tie.hosts.is_empty() || hosts.iter().any(|host| !tie.hosts.contains(host));
    if let Some(tie) = member.ties.iter().find(is_broken) {
        return Some(tied(tie, node));
    }
    let why = match world.notes.surveys.get(member.uid()) {
        Some(surveyed) => match &surveyed.result {
            Err(why) => why,
            Ok(_) if evidence == Evidence::Fresh && age(world.now, surveyed.at) > FRESH_SURVEY => "no answer in time",
            Ok(_) => return None,
        },
        None if evidence == Evidence::Fresh => "no answer in time",
        None => return None,
    };
    Some(Objection::new(
        KeepReason::PodsUnread,
        Outlook::Unknown,
        format!("the pods of Node {node} cannot be looked at: {why}"),
        "Let the provider list pods in the workload cluster.",
    ))
}

fn tied(Tie { pod, claim, hosts }: &Tie, node: &str) -> Objection {
    let (cause, cure) = match claim {
        Some(claim) => (format!("the volume of its claim {claim}"), "Move that volume"),
        None => ("its node selector or affinity".to_owned(), "Let the pod run elsewhere"),
    };
    let (place, fix) = if hosts.is_empty() {
        (format!("Node {node}"), format!("{cure}, or stop the pod."))
    } else {
        let hosts = hosts.iter().map(|host| &**host).collect::<Vec<_>>().join(" or ");
        let fix = format!(
            "{cure}, or stop the pod. An upgrade goes on once there is room on {hosts}, or maxUnavailable allows 1."
        );
        (hosts, fix)
    };
    Objection::new(
        KeepReason::TiedPod,
        Outlook::Lasts,
        format!("pod {pod} is tied to {place} by {cause}"),
        fix,
    )
}
