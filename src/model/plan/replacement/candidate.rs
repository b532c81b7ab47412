//! A Machine that is to be replaced, with where it may go and what keeps it.

use super::{WaitReason, Waiting};
use crate::model::{
    base::ids::Uid,
    groups::{
        group::NodeGroup,
        member::Member,
        verdict::{Evidence, KeepReason, Objection, Occasion, Outlook},
    },
    observed::world::World,
};

pub struct Candidate<'a> {
    pub group: &'a NodeGroup,
    pub member: &'a Member,
    /// The destinations in which its pods could run.
    pub to: Vec<&'a NodeGroup>,
    /// The other destinations, each with why not.
    pub not_to: Vec<(&'a NodeGroup, Objection)>,
    /// The one of `to` to prefer, since it is on the same host.
    pub home: Option<&'a NodeGroup>,
    /// Why it may not go, wherever there is room.
    pub objection: Option<Objection>,
    pub moving: Option<Move>,
}

/// What is special about a Machine that is sound, and only in the wrong place. It never goes before its replacement
/// is ready, whatever `maxSurge` and `maxUnavailable` say.
pub struct Move {
    /// Why it is not worth moving, or has nowhere to go.
    pub obstacle: Option<String>,
    /// A `maxSurge` for its own group's Machines, in place of the campaign's.
    pub own_max_surge: Option<u32>,
}

impl<'a> Candidate<'a> {
    pub fn new(world: &World, group: &'a NodeGroup, member: &'a Member, destinations: &[&'a NodeGroup]) -> Self {
        let objection_to = |hosts: &[_]| {
            group.objection(
                world,
                member,
                &Occasion::Replacement(hosts.to_vec()),
                Evidence::LastKnown,
            )
        };
        let mut candidate = Self {
            group,
            member,
            to: Vec::new(),
            not_to: Vec::new(),
            home: None,
            objection: objection_to(&[]),
            moving: None,
        };
        for destination in destinations {
            let objection = (!member.ties.is_empty())
                .then(|| objection_to(&destination.hosts))
                .flatten();
            match objection.filter(|objection| objection.reason == KeepReason::TiedPod) {
                Some(tie) => candidate.not_to.push((destination, tie)),
                None => candidate.to.push(destination),
            }
        }
        if let ([], [(_, tie), ..]) = (&candidate.to[..], &candidate.not_to[..]) {
            candidate.objection = Some(tie.clone());
        }
        candidate
    }

    pub fn uid(&self) -> &Uid {
        self.member.uid()
    }

    pub fn known_objection(&self) -> Option<&Objection> {
        self.objection.as_ref().filter(|objection| objection.is_known())
    }

    /// Why it is neither given a replacement nor removed for now.
    pub fn obstacle(&self) -> Option<Waiting> {
        if let Some(why) = self.moving.as_ref().and_then(|moving| moving.obstacle.as_ref()) {
            return Some(Waiting::new(WaitReason::Host, why));
        }
        let objection = self.objection.as_ref()?;
        let reason = match objection.reason {
            KeepReason::TiedPod => WaitReason::Host,
            KeepReason::HostOffline => WaitReason::Hold,
            _ if objection.is_known() => WaitReason::Kept,
            _ => WaitReason::Hold,
        };
        Some(Waiting::new(
            reason,
            format!("Machine {} is kept, as {}", self.member.name(), objection.message),
        ))
    }

    /// Why it cannot be replaced, if waiting will not change that.
    pub fn why_it_stays(&self) -> Option<&str> {
        let of_move = self.moving.as_ref().and_then(|moving| moving.obstacle.as_deref());
        let lasting = self
            .objection
            .as_ref()
            .filter(|objection| objection.outlook == Outlook::Lasts);
        of_move.or(lasting.map(|objection| objection.message.as_str()))
    }

    /// Whether its pods could run in another destination, and not in this one.
    pub fn belongs_elsewhere_than(&self, destination: &NodeGroup) -> bool {
        !self.to.is_empty() && self.not_to.iter().any(|(other, _)| other.id == destination.id)
    }
}
