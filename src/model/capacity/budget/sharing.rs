//! Shares budgets out among groups that cluster-autoscaler may grow together.
//!
//! When it balances look-alike groups, it adds up the room that each one offers. Two groups on one host with room for
//! three VMs would be asked for six. So they are offered two and one.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::{BudgetKey, Demand, MAX_STEPS, Replay, Spent};

/// A group that wants a share.
pub struct Sharer<'a> {
    pub demand: &'a Demand,
    /// How many VMs it would have room for if it were alone.
    pub headroom: u32,
}

/// Each sharer's share. Rivals take one VM each in turn until none can, and `scan` decides who goes first, so that
/// an odd unit goes to another group in every scan.
pub fn divide(sharers: &[Sharer<'_>], scan: u64) -> Vec<u32> {
    let mut shares = Vec::from_iter(sharers.iter().map(|sharer| sharer.headroom));
    for rivals in rivalries(sharers) {
        let first = usize::try_from(scan % rivals.len() as u64).unwrap_or(0);
        let mut rivals = Vec::from_iter(rivals);
        rivals.rotate_left(first);

        let mut replays = Vec::from_iter(rivals.iter().map(|index| (*index, Replay::new(sharers[*index].demand))));
        let mut spent = Spent::default();
        while !replays.is_empty() {
            replays.retain_mut(|(index, replay)| {
                let wants_more = replay.placed() < sharers[*index].headroom.min(MAX_STEPS);
                let got_one = wants_more && replay.place_one(&mut spent, |_| true);
                shares[*index] = replay.placed();
                got_one
            });
        }
    }
    shares
}

/// Who uses one budget, and how much of it they would take if each grew by its whole headroom.
struct Contest {
    left: u64,
    asked: u64,
    users: BTreeSet<usize>,
}

/// The sets of sharers, by index, that are linked by budgets too small for all their users. If A and B share a host
/// and B and C share a store, all three are rivals. A sharer with no rival is in no set, and keeps its headroom.
fn rivalries(sharers: &[Sharer<'_>]) -> Vec<BTreeSet<usize>> {
    let mut contests: HashMap<&BudgetKey, Contest> = HashMap::default();
    for (index, sharer) in sharers.iter().enumerate() {
        if sharer.headroom == 0 {
            continue;
        }
        for budget in sharer
            .demand
            .hosts
            .iter()
            .flat_map(|host| &host.uses)
            .map(|used| &used.budget)
        {
            let contest = contests.entry(&budget.key).or_insert_with(|| Contest {
                left: budget.left,
                asked: 0,
                users: BTreeSet::new(),
            });
            contest.left = contest.left.min(budget.left);
            // A group's hosts can all name one budget, such as an IP pool, which it still asks for only once.
            if contest.users.insert(index) {
                let asked = budget.cost.saturating_mul(sharer.headroom.into());
                contest.asked = contest.asked.saturating_add(asked);
            }
        }
    }

    let mut sets: Vec<BTreeSet<usize>> = Vec::new();
    for Contest { left, asked, mut users } in contests.into_values() {
        if users.len() > 1 && asked > left {
            let linked: Vec<_> = sets.extract_if(.., |set| !set.is_disjoint(&users)).collect();
            users.extend(linked.into_iter().flatten());
            sets.push(users);
        }
    }
    sets
}
