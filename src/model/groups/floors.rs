//! Spreads a minimum over several groups, as each one's `minSize`: a pool's, or that of a group whose host is closed.
//!
//! cluster-autoscaler forgets that a node is idle whenever its group is at its minimum, so the floors must not move
//! from scan to scan. They do not: while the pool has its minimum they depend only on the groups' sizes, and removing a
//! node that stands above a floor changes none of them.

use super::{group::NodeGroup, look_alikes};
use crate::model::{
    observed::world::World,
    resolve::pools::{Pool, Role},
};

/// A mistyped `min-size` must not keep us counting. No cluster is this large.
const LARGEST_MINIMUM: u32 = 10_000;

struct Share<'a> {
    group: &'a mut NodeGroup,
    /// It is one that the nodes are meant to be in.
    is_current: bool,
    size: u32,
    /// The workers that its host has in the pool's other groups.
    beside: u32,
    /// How many more nodes it may be asked for.
    room: u32,
    floor: u32,
}

impl Share<'_> {
    /// Those only count for a node that would be added. The floors under existing nodes must not move with them.
    fn new_beside(&self) -> u32 {
        if self.floor >= self.size { self.beside } else { 0 }
    }
}

pub fn of_pool(pool: &Pool, groups: &mut [NodeGroup], world: &World) {
    let Some(active) = pool.active() else { return };
    // While the groups are being made, the first to be ready would be given all that the pool lacks.
    let lacks_its_set = |group: &NodeGroup| {
        group.living_pool() == Some(&pool.name)
            && group.pool_host().is_some()
            && group.sets.is_empty()
            && group.is_new(world)
    };
    let is_incomplete = pool.awaits_a_group(world) || groups.iter().any(lacks_its_set);
    let mut shares = Vec::new();
    for group in groups {
        if let Some(membership) = group.pool.as_ref().filter(|membership| membership.pool == pool.name) {
            let is_current = membership.role == Role::Current;
            shares.push(Share {
                is_current,
                size: membership.size,
                beside: group.peers.saturating_sub(membership.size),
                room: if is_incomplete { 0 } else { group.headroom },
                floor: 0,
                group,
            });
        }
    }

    spread(active.settings.min, shares);
}

/// Outside a pool, what a group on a closed host lacks of its minimum goes to its look-alikes. Otherwise
/// cluster-autoscaler would remove the workers that a drain has moved there.
pub fn of_closed_groups(groups: &mut [NodeGroup], world: &World) {
    let is_closed = |group: &NodeGroup| group.hosts.iter().any(|host| world.is_closed(host));
    for position in 0..groups.len() {
        let group = &groups[position];
        let lacking = group.settings.min.saturating_sub(group.target());
        if lacking == 0 || group.pool.is_some() || !is_closed(group) {
            continue;
        }
        let closed = group.clone();
        let heirs = groups
            .iter_mut()
            .filter(|other| !is_closed(other) && look_alikes::are(&closed, other, world));
        let shares = heirs.map(|group| Share {
            is_current: true,
            size: group.target(),
            beside: 0,
            room: group.headroom,
            floor: group.settings.min,
            group,
        });
        spread(lacking, shares.collect());
    }
}

/// First over the nodes that there are, so that no node is added while there are enough. A group that is meant to empty
/// keeps one only if the others have too few. Then over the room that there is.
fn spread(minimum: u32, mut shares: Vec<Share<'_>>) {
    let mut left = minimum.min(LARGEST_MINIMUM);
    fill(
        &mut shares,
        &mut left,
        |share| if share.is_current { share.size } else { 0 },
    );
    fill(&mut shares, &mut left, |share| share.size);
    fill(&mut shares, &mut left, |share| share.size.saturating_add(share.room));
    for share in shares {
        // A size can include a VM that is only claimed so far, as a move's is just before its patch. A floor under
        // that VM would have cluster-autoscaler order a second one.
        let asks_for_a_node = share.floor > share.size;
        share.group.settings.min = if asks_for_a_node {
            share.floor
        } else {
            share.floor.min(share.group.target())
        };
    }
}

/// Raises a floor that is below its ceiling, on the host with the least, again and again. Of equal ones the first by name goes first.
fn fill(shares: &mut [Share<'_>], left: &mut u32, ceiling: impl Fn(&Share<'_>) -> u32) {
    while *left > 0 {
        let open = shares.iter_mut().filter(|share| share.floor < ceiling(share));
        let Some(lowest) = open.min_by_key(|share| share.floor.saturating_add(share.new_beside())) else {
            return;
        };
        lowest.floor += 1;
        *left -= 1;
    }
}
