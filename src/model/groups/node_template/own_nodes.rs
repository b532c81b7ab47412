//! What a group's own Nodes show of its next one.

use std::sync::Arc;

use crate::model::{
    base::labels::{Labels, Taint},
    groups::member::Member,
    observed::{
        node::Node,
        objects::{MachineDeployment, MachineSet},
    },
};

/// At least one Node that was made as the next will be, and has finished starting.
pub struct OwnNodes<'a> {
    pub first: &'a Node,
    others: Vec<&'a Node>,
}

impl<'a> OwnNodes<'a> {
    pub fn among(deployment: &MachineDeployment, sets: &[Arc<MachineSet>], members: &'a [Member]) -> Option<Self> {
        let next = &deployment.template_spec;
        let has_the_same_templates = |set: &MachineSet| {
            let made = &set.template_spec;
            made.infrastructure == next.infrastructure
                && made.bootstrap == next.bootstrap
                && made.bootstrap_secret == next.bootstrap_secret
        };
        let alike_sets = Vec::from_iter(sets.iter().filter(|set| has_the_same_templates(set)));
        let is_alike = |member: &&Member| alike_sets.iter().any(|set| member.machine.meta.is_owned_by(&set.meta));
        // Cluster API and the CCM each add their labels as they remove their taint.
        let has_started = |node: &&Node| node.has_reported() && !node.awaits_capi && !node.awaits_ccm;

        let alike = members.iter().filter(is_alike);
        let mut nodes = alike.filter_map(|member| member.node.as_deref()).filter(has_started);
        Some(Self {
            first: nodes.next()?,
            others: nodes.collect(),
        })
    }

    pub fn all(self) -> impl Iterator<Item = &'a Node> {
        [self.first].into_iter().chain(self.others)
    }

    /// The labels that all of them have. One that holds a Node's own name is that Node's alone.
    pub fn common_labels(&self) -> Labels {
        let mut common = Labels::clone(&self.first.labels);
        common.retain(|_, value| value != self.first.meta.name());
        for other in &self.others {
            // Nodes with equal labels share one map, so most need no comparing.
            if !Arc::ptr_eq(&other.labels, &self.first.labels) {
                common.retain(|key, value| other.labels.get(key) == Some(value));
            }
        }
        common
    }

    /// The taints that all of them have.
    pub fn common_taints(&self) -> impl Iterator<Item = &Taint> {
        let is_common = |taint: &&Taint| self.others.iter().all(|other| other.taints.contains(taint));
        self.first.taints.iter().filter(is_common)
    }
}
