//! The questions of `rebalance`.

use anyhow::bail;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Question;
use crate::{
    app::Reader,
    model::{
        base::ids::{ObjectKey, Uid},
        groups::group::NodeGroup,
        plan::rebalance::{self, Rebalancing},
        resolve::pools::Pool,
        snapshot::Snapshot,
        views::pool::Moves,
    },
};

/// With no name, for every pool that has not ended.
#[derive(Serialize, Deserialize)]
pub struct PlanMoves {
    pub pool: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct PoolPlan {
    pub pool: String,
    pub has_ended: bool,
    /// The MachineDeployment that takes the request.
    pub source: Option<(ObjectKey, Uid)>,
    /// By the management cluster's clock.
    pub at: Timestamp,
    /// Or why it cannot be done now.
    pub rebalancing: Result<Rebalancing, String>,
}

impl Question for PlanMoves {
    const NAME: &str = "rebalance";
    type Answer = Vec<PoolPlan>;

    async fn answer(self, reader: &Reader) -> anyhow::Result<Vec<PoolPlan>> {
        let name = self.pool.as_deref();
        let before = reader.cache.snapshot();
        let groups = chosen(&before, name)?
            .into_iter()
            .flat_map(|pool| before.groups_of(pool));
        let inquiry = reader.inquire();
        inquiry
            .examine(&Vec::from_iter(groups.flat_map(NodeGroup::staying)))
            .await;
        let snapshot = Snapshot::build(inquiry.world());

        // The pools share the hosts, so each is planned on what the others leave.
        let mut world = snapshot.world.clone();
        let plan = |pool: &Pool| PoolPlan {
            pool: pool.name.clone(),
            has_ended: pool.has_ended(),
            source: pool
                .origin()
                .map(|source| (source.meta.key.clone(), source.meta.uid.clone())),
            at: snapshot.world.management_now(),
            rebalancing: rebalance::plan(&Snapshot::build(world.clone()), pool).map(|(rebalancing, after)| {
                world = after;
                rebalancing
            }),
        };
        Ok(chosen(&snapshot, name)?.into_iter().map(plan).collect())
    }
}

fn chosen<'a>(snapshot: &'a Snapshot, name: Option<&str>) -> anyhow::Result<Vec<&'a Pool>> {
    let is_chosen = |pool: &&Pool| name.map_or(!pool.has_ended(), |name| pool.name == name);
    let pools = Vec::from_iter(snapshot.pools.iter().filter(is_chosen));
    let known = Vec::from_iter(snapshot.pools.iter().map(|pool| pool.name.as_str()));
    match name {
        _ if !pools.is_empty() => Ok(pools),
        Some(name) if !known.is_empty() => bail!("there is no pool {name}; the pools are: {}", known.join(", ")),
        Some(name) => bail!("there is no pool {name}, nor any other; docs/pools.md says how to make one"),
        None => bail!("there is no pool to rebalance; docs/pools.md says how to make one"),
    }
}

/// How far has one pool's request come?
#[derive(Clone, Serialize, Deserialize)]
pub struct FollowMoves {
    pub pool: String,
    pub machines: Vec<Uid>,
    /// The source's `resourceVersion` with the request on it.
    pub written: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct MovesStanding {
    /// Those of the Machines that are still there.
    pub left: Vec<Uid>,
    pub moves: Option<Moves>,
    pub is_over: bool,
    /// With a watch down, the last thing that was seen would seem to go on for ever.
    pub is_current: bool,
}

impl Question for FollowMoves {
    const NAME: &str = "moves";
    type Answer = MovesStanding;

    async fn answer(self, reader: &Reader) -> anyhow::Result<MovesStanding> {
        let snapshot = reader.cache.snapshot();
        let pool = snapshot.pool(&self.pool);
        let written = self.written.and_then(|version| version.parse().ok());
        let is_requested = pool.and_then(Pool::origin).is_some_and(|source| {
            let has_yet_to_see_it = source.meta.version_number() < written;
            has_yet_to_see_it || snapshot.world.rebalance(source).is_some()
        });
        let members = Vec::from_iter(self.machines.iter().filter_map(|uid| Some(snapshot.member(uid)?.1)));
        Ok(MovesStanding {
            left: members.iter().map(|member| member.uid().clone()).collect(),
            moves: pool.and_then(|pool| Moves::new(pool, &snapshot)),
            is_over: !members.iter().any(|member| is_requested || member.is_being_removed()),
            is_current: snapshot.world.inventory.required_outage().is_none(),
        })
    }
}
