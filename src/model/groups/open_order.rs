//! Keeps other groups from changing where CAPMOX puts the workers that a group over several hosts is waiting for.
//!
//! That group was offered them by a replay of CAPMOX's choices. Another group's VM can be placed first, and then one of
//! them may go to a host that cannot hold it. So the others wait until CAPMOX has chosen, which takes it seconds.

use std::time::Duration;

use super::{group::NodeGroup, member::Member};
use crate::model::{
    base::limit_name::LimitName,
    capacity::{
        evaluation::{Limit, LimitState},
        ledger::Ledger,
    },
    observed::world::World,
};

const LIMIT: LimitName = LimitName::ClonesInFlight;

/// A Machine that has no host by then is stuck, as for want of bootstrap data, and must not stop the other groups.
const LONGEST_WAIT: Duration = Duration::from_secs(120);

pub fn hold_back_others(groups: &mut [NodeGroup], ledger: &Ledger, world: &World) {
    let is_stuck = |member: &Member| {
        let has_a_host = member.proxmox_machine.as_ref().is_some_and(|vm| vm.host.is_some());
        !has_a_host && member.failure.is_none() && world.age_of(&member.machine.meta) >= LONGEST_WAIT
    };
    // Its unplaced workers are charged to each of its hosts. So while each has room left, any choice will do.
    let is_at_risk = |group: &&NodeGroup| {
        group.hosts.len() > 1
            && ledger.has_unplaced(&group.deployment.meta.key, &group.hosts)
            && group.demand.has_a_full_host()
            && !group.staying().any(is_stuck)
    };
    let at_risk = groups.iter().filter(is_at_risk);
    let at_risk = Vec::from_iter(at_risk.map(|group| (group.name().to_owned(), group.hosts.clone())));
    for group in groups
        .iter_mut()
        .filter(|group| !group.settings.ignored.contains(&LIMIT))
    {
        let shares_a_host = |hosts: &[_]| group.hosts.iter().any(|host| hosts.contains(host));
        let Some((other, _)) = at_risk
            .iter()
            .find(|(name, hosts)| name != group.name() && shares_a_host(hosts))
        else {
            continue;
        };
        group.limits.retain(|limit| limit.name != LIMIT);
        group.limits.push(Limit {
            name: LIMIT,
            state: LimitState::Blocked,
            nodes: Some(0),
            full: true,
            unread: false,
            detail: format!("a VM of this group could send one that {other} is waiting for to a full host"),
            fix: format!("It ends once CAPMOX has picked the hosts for {other}."),
        });
        group.limits.sort_by_key(|limit| limit.name.precedence());
        (group.headroom, group.offered) = (0, 0);
    }
}
