//! How many of a group's VMs fit in the budgets that they use up.
//!
//! With one host that is a division. With several it depends on which host the provider picks for each VM, since it
//! looks only at its own admission rule: it will send a VM to a host whose store is full while another has space. So
//! we replay its choices, one VM at a time, until one would fail.

pub mod sharing;

use std::{cmp::Reverse, ops::RangeInclusive};

use foldhash::HashMap;

use crate::model::{
    base::{ids::HostName, limit_name::LimitName, units::Bytes},
    observed::objects::IpPoolRef,
};

/// Replaying stops here. cluster-autoscaler adds no more nodes in one scale-up.
pub const MAX_STEPS: u32 = 1000;

/// Something finite that VMs use up. Groups that name the same key compete for it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum BudgetKey {
    /// What one limit measures on one host, such as its free memory.
    Host(HostName, LimitName),
    /// The operator's ceiling, which CAPPX's own can stand beside.
    VcpuCommit(HostName),
    LocalStore(HostName, String),
    SharedStore(String),
    PciMapping(HostName, String),
    IpPool(IpPoolRef),
    Vmids(RangeInclusive<u32>),
    /// The `max-size` of a pool.
    Pool(String),
}

/// What each VM takes from one budget. The unit is the budget's own: bytes, addresses or ids.
#[derive(Clone, Debug, PartialEq)]
pub struct BudgetUse {
    pub key: BudgetKey,
    pub left: u64,
    pub cost: u64,
    /// It is part of the provider's admission rule, so the provider avoids a host where it has run out.
    pub affects_placement: bool,
}

impl BudgetUse {
    /// A budget that the provider knows nothing of.
    pub fn new(key: BudgetKey, left: u64, cost: u64) -> Self {
        Self {
            key,
            left,
            cost,
            affects_placement: false,
        }
    }

    pub fn fits(&self) -> u32 {
        fits(self.left, self.cost)
    }
}

fn fits(left: u64, cost: u64) -> u32 {
    let count = left.checked_div(cost).and_then(|count| count.try_into().ok());
    count.unwrap_or(u32::MAX)
}

/// A budget's use, and the limit that it is reported under.
#[derive(Clone, Debug)]
pub struct LimitedUse {
    pub limit: LimitName,
    pub budget: BudgetUse,
}

/// A host that a group's VM can go to, with everything that the VM uses if it does.
#[derive(Clone, Debug, Default)]
pub struct CandidateHost {
    pub uses: Vec<LimitedUse>,
    /// The cluster's workers that the provider has already placed there.
    pub workers: u32,
    /// The memory that the provider compares hosts by. At a `memoryAdjustment` of 0 it is all that the host has, and
    /// no budget says so.
    pub reservable: Bytes,
}

/// What one more VM of a group needs.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub hosts: Vec<CandidateHost>,
    /// Whether the provider takes the host with the fewest workers, as CAPMOX does, and we know which that will be.
    /// Otherwise we cannot foresee its choice.
    pub spreads_evenly: bool,
}

impl Demand {
    /// The position among its hosts of the one that the provider would pick for the next VM.
    pub fn next_host(&self) -> Option<usize> {
        Replay::new(self).next_host(&Spent::default())
    }

    /// Whether one of its hosts lacks something of its own that the provider does not look at.
    pub fn has_a_full_host(&self) -> bool {
        let is_everywhere = |key: &BudgetKey| {
            let has_it = |host: &CandidateHost| host.uses.iter().any(|used| used.budget.key == *key);
            self.hosts.iter().all(has_it)
        };
        let mut budgets = self.hosts.iter().flat_map(|host| &host.uses).map(|used| &used.budget);
        budgets.any(|budget| budget.fits() == 0 && !budget.affects_placement && !is_everywhere(&budget.key))
    }

    /// What that next VM would use.
    pub fn next_vm(&self) -> Option<&CandidateHost> {
        self.hosts.get(self.next_host()?)
    }

    /// Takes out what a VM of any group uses. Returns the limits that this touches.
    pub fn spend(&mut self, taken: &CandidateHost) -> Vec<LimitName> {
        let mut touched = Vec::new();
        for ours in self.hosts.iter_mut().flat_map(|host| &mut host.uses) {
            if let Some(theirs) = taken.uses.iter().find(|theirs| theirs.budget.key == ours.budget.key) {
                ours.budget.left = ours.budget.left.saturating_sub(theirs.budget.cost);
                touched.push(ours.limit);
            }
        }
        touched
    }

    /// Gives a copy of `original` back all that was taken out of it. Unlike a new copy, this allocates nothing.
    pub fn refund(&mut self, original: &Self) {
        for (host, original) in self.hosts.iter_mut().zip(&original.hosts) {
            host.workers = original.workers;
            for (used, original) in host.uses.iter_mut().zip(&original.uses) {
                used.budget.left = original.budget.left;
            }
        }
    }

    /// How many VMs the provider would place before it runs into `limit`.
    pub fn fits(&self, limit: LimitName) -> u32 {
        let is_enforced = |used: &LimitedUse| used.limit == limit;
        let mut spent = Spent::default();
        if let [only] = self.hosts.as_slice() {
            return spent.room(only, is_enforced);
        }
        let mut replay = Replay::new(self);
        while replay.placed() < MAX_STEPS && replay.place_one(&mut spent, is_enforced) {}
        replay.placed()
    }
}

/// What the VMs of a replay have taken from each budget so far.
#[derive(Default)]
struct Spent<'a>(HashMap<&'a BudgetKey, u64>);

impl<'a> Spent<'a> {
    fn left(&self, budget: &BudgetUse) -> u64 {
        let spent = self.0.get(&budget.key).copied().unwrap_or(0);
        budget.left.saturating_sub(spent)
    }

    /// How many more VMs fit on a host, by the budgets that `counts` picks.
    fn room(&self, host: &CandidateHost, counts: impl Fn(&LimitedUse) -> bool) -> u32 {
        let budgets = host.uses.iter().filter(|used| counts(used)).map(|used| &used.budget);
        budgets
            .map(|budget| fits(self.left(budget), budget.cost))
            .min()
            .unwrap_or(u32::MAX)
    }

    fn take(&mut self, host: &'a CandidateHost) {
        for LimitedUse { budget, .. } in &host.uses {
            let spent = self.0.entry(&budget.key).or_default();
            *spent = spent.saturating_add(budget.cost);
        }
    }
}

/// The provider's choices for one group's next VMs.
struct Replay<'a> {
    demand: &'a Demand,
    /// How many have gone to each of the demand's hosts.
    added: Vec<u32>,
}

/// A host as it stands at one step of a replay.
struct Prospect {
    index: usize,
    workers: u32,
    /// How many more VMs the provider's admission rule would let in.
    admits: u32,
    /// How many more VMs the other budgets would really hold.
    holds: u32,
    /// What is left of the budget that the provider compares hosts by.
    admission_left: u64,
    /// The next VM would use that budget up to the last byte.
    is_exact_fit: bool,
}

impl<'a> Replay<'a> {
    fn new(demand: &'a Demand) -> Self {
        Self {
            demand,
            added: vec![0; demand.hosts.len()],
        }
    }

    fn placed(&self) -> u32 {
        self.added.iter().sum()
    }

    /// Places one VM where the provider would. Returns false, and places none, if an enforced budget forbids it there.
    fn place_one(&mut self, spent: &mut Spent<'a>, is_enforced: impl Fn(&LimitedUse) -> bool) -> bool {
        let Some(index) = self.next_host(spent) else {
            return false;
        };
        let host = &self.demand.hosts[index];
        if spent.room(host, is_enforced) == 0 {
            return false;
        }
        spent.take(host);
        self.added[index] += 1;
        true
    }

    fn next_host(&self, spent: &Spent<'_>) -> Option<usize> {
        let prospects = || (0..self.added.len()).map(|index| self.prospect(index, spent));
        let admitting = prospects().filter(|host| host.admits > 0);
        let chosen = if self.demand.spreads_evenly {
            // CAPMOX wants strictly more than enough memory, and settles for an exact fit only if no host has that.
            // Among the rest it takes the host with the fewest workers, and then the one with the most memory left.
            admitting.min_by_key(|host| (host.is_exact_fit, host.workers, Reverse(host.admission_left)))
        } else {
            // We assume the worst choice: a host that admits more VMs than it can hold, and the one that holds fewest.
            admitting.min_by_key(|host| {
                let holds_all_it_admits = host.holds >= host.admits;
                (holds_all_it_admits, host.holds, Reverse(host.admission_left))
            })
        };
        // When no host admits the VM, the admission limit is at its end. Each other limit is worked out as if it
        // were alone, so for their sake the replay goes on, spreading evenly.
        let regardless = || prospects().min_by_key(|host| (host.workers, Reverse(host.admission_left)));
        chosen.or_else(regardless).map(|host| host.index)
    }

    fn prospect(&self, index: usize, spent: &Spent<'_>) -> Prospect {
        let host = &self.demand.hosts[index];
        let admission = host
            .uses
            .iter()
            .map(|used| &used.budget)
            .find(|budget| budget.affects_placement);
        Prospect {
            index,
            workers: host.workers + self.added[index],
            admits: spent.room(host, |used| used.budget.affects_placement),
            holds: spent.room(host, |used| !used.budget.affects_placement),
            admission_left: admission.map_or(host.reservable.0, |budget| spent.left(budget)),
            is_exact_fit: admission.is_some_and(|budget| spent.left(budget) == budget.cost),
        }
    }
}
