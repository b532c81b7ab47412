//! The answers of `plan`. This is the format of `plan -o json`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{dependence, quorum};
use crate::model::{
    base::{
        ids::{HostName, ObjectKey},
        limit_name::LimitName,
        units::Bytes,
    },
    groups::group::NodeGroup,
    observed::world::World,
    plan::{
        evacuation::{Departure, Evacuation, TakenByLoss, evacuate, lose_each_host},
        fitting::{self, VmSize},
        pool::has_role,
        what_if,
    },
    resolve::{
        pools::{Pool, Role},
        residents::clusters_answered_for,
    },
    snapshot::Snapshot,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Question {
    pub size: VmSize,
    pub without_host: Option<HostName>,
    /// By the clusters whose providers have answered already.
    pub taken: TakenByLoss,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    /// Each as if no other grew.
    pub room: Vec<Room>,
    pub losses: Vec<Loss>,
}

/// For a pool, or for a group that is in none.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Room {
    /// As `namespace/name`.
    pub cluster: String,
    pub name: String,
    pub vcpus: Option<u32>,
    pub memory_bytes: Option<Bytes>,
    /// How many more workers the hosts can hold.
    pub fits: u32,
    pub by_host: BTreeMap<HostName, u32>,
    pub limits: Vec<LimitName>,
    /// How many of those its own sizes allow.
    pub allowed: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Loss {
    pub host: HostName,
    pub fits: bool,
    #[serde(flatten)]
    pub evacuation: Evacuation,
    pub quorum_warning: Option<String>,
    /// Of each pool that has workers there.
    pub shares: Vec<Share>,
    /// What could not grow without the host's templates.
    pub template_warnings: Vec<String>,
}

/// How much of a pool one host takes with it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// As `namespace/name`.
    pub cluster: String,
    pub pool: String,
    pub workers: u32,
    /// On all hosts.
    pub of: u32,
}

impl Answer {
    /// With a host to do without, the room is what is left once its workers have been replaced.
    pub fn new(world: &World, question: &Question) -> Self {
        // Before the provider is installed, a pool has no host group yet.
        let world = &what_if::with_planned_groups(world);
        let of_cluster = |cluster| Snapshot::build(what_if::as_cluster(world, cluster));
        let snapshots = Vec::from_iter(clusters_answered_for(world).map(of_cluster));
        let dependences = Vec::from_iter(snapshots.iter().flat_map(dependence::of_all));
        let loss = |host: &HostName, evacuation: Evacuation| {
            let on_it = dependences
                .iter()
                .filter(|dependence| dependence.template.host == *host);
            Loss {
                host: host.clone(),
                fits: evacuation.fits(),
                evacuation,
                quorum_warning: quorum::of_pve(world, host).map(|lost| lost.message),
                shares: snapshots
                    .iter()
                    .flat_map(|snapshot| Share::of_all(snapshot, host))
                    .collect(),
                template_warnings: on_it.map(ToString::to_string).collect(),
            }
        };
        let (losses, after) = match &question.without_host {
            Some(host) => {
                let taken = question.taken.get(host).map_or(&[][..], Vec::as_slice);
                let (evacuation, after) = evacuate(&what_if::with_room_taken(world, taken), host, Departure::Loss);
                (vec![loss(host, evacuation)], after)
            }
            None if question.size == VmSize::default() => {
                let losses = lose_each_host(world, &question.taken).map(|(host, evacuation)| loss(host, evacuation));
                (losses.collect(), world.clone())
            }
            None => (Vec::new(), world.clone()),
        };
        let named = &world.policy.cluster;
        let clusters = clusters_answered_for(world).filter(|cluster| named.name.is_empty() || *cluster == named);
        let room = clusters.flat_map(|cluster| Room::of_cluster(&after, cluster, question.size));
        Self {
            room: room.collect(),
            losses,
        }
    }

    /// With that of a further cluster.
    pub fn add(&mut self, other: Self) {
        self.room.extend(other.room);
        for loss in other.losses {
            match self.losses.iter_mut().find(|known| known.host == loss.host) {
                Some(known) => {
                    known.fits &= loss.fits;
                    known.evacuation.add(loss.evacuation);
                    known.shares.extend(loss.shares);
                    known.template_warnings.extend(loss.template_warnings);
                }
                None => self.losses.push(loss),
            }
        }
    }
}

impl Share {
    fn of_all(snapshot: &Snapshot, host: &HostName) -> impl Iterator<Item = Self> {
        let share = |pool: &Pool| {
            let spread = snapshot.spread(pool);
            Self {
                cluster: snapshot.world.policy.cluster.to_string(),
                pool: pool.name.clone(),
                workers: spread.on(host).workers,
                of: spread
                    .workers()
                    .map(|(_, workers)| workers)
                    .fold(0, u32::saturating_add),
            }
        };
        snapshot.pools.iter().map(share).filter(|share| share.workers > 0)
    }
}

impl Room {
    fn of_cluster(world: &World, cluster: &ObjectKey, size: VmSize) -> Vec<Self> {
        let snapshot = Snapshot::build(what_if::as_cluster(world, cluster));
        let mut by_pool: BTreeMap<&str, Vec<&NodeGroup>> = BTreeMap::new();
        for group in &snapshot.groups {
            let name = group.pool.as_ref().map_or(group.name(), |membership| &membership.pool);
            by_pool.entry(name).or_default().push(group);
        }

        let room = |(name, members): (&str, Vec<&NodeGroup>)| {
            let mut groups = members.clone();
            groups.retain(|group| group.pool.is_none() || has_role(group, Role::Current));
            let ids = Vec::from_iter(groups.iter().map(|group| group.id.clone()));
            let mut world = world.clone();
            groups.iter().for_each(|group| fitting::resize(&mut world, group, size));
            let within_sizes = fitting::fill(world.clone(), cluster, name, &ids);
            fitting::lift_sizes(&mut world, &members);
            let filling = fitting::fill(world, cluster, name, &ids);
            Self {
                cluster: cluster.to_string(),
                name: name.to_owned(),
                vcpus: size.vcpus.or_else(|| groups.first()?.vcpus),
                memory_bytes: size.memory.or_else(|| groups.first()?.memory),
                fits: filling.total(),
                allowed: within_sizes.total(),
                by_host: filling.by_host,
                limits: filling.limits,
            }
        };
        by_pool.into_iter().map(room).collect()
    }
}
