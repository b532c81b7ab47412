//! Finds a group by its id or by one of its Nodes. cluster-autoscaler asks for the group of every Node several times in
//! each loop.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use crate::model::{base::ids::GroupId, groups::group::NodeGroup};

/// Positions among the groups.
#[derive(Clone, Debug)]
pub struct GroupIndex {
    pub by_id: HashMap<GroupId, usize>,
    pub by_node_name: HashMap<Arc<str>, usize>,
    pub by_provider_id: HashMap<Arc<str>, usize>,
}

impl GroupIndex {
    pub fn new(groups: &[NodeGroup]) -> Self {
        let machines = groups.iter().map(|group| group.members.len()).sum();
        let mut index = Self {
            by_id: HashMap::with_capacity(groups.len()),
            by_node_name: HashMap::with_capacity(machines),
            by_provider_id: HashMap::with_capacity(machines),
        };
        for (position, group) in groups.iter().enumerate() {
            index.by_id.insert(group.id.clone(), position);
            for node in group.members.iter().filter_map(|member| member.node.as_ref()) {
                index.by_node_name.insert(node.meta.key.name.clone(), position);
                index
                    .by_provider_id
                    .extend(node.provider_id.clone().map(|id| (id, position)));
            }
        }
        index
    }
}
