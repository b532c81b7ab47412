//! The Node that a group's next Machine would become, so that it can scale from zero.

pub mod drift;
mod labels;
pub mod memory;
mod own_nodes;
mod problems;
mod resources;
mod samples;
mod taints;
mod topology;

use self::resources::{Resources, Shape};
pub use self::{
    labels::declared as declared_labels,
    own_nodes::OwnNodes,
    problems::{hidden_bootstrap, unreadable_bootstrap},
    resources::is_extended_resource,
    samples::Samples,
    topology::{REGIONS, ZONES},
};
use crate::model::{
    base::{
        ids::HostName,
        labels::{Labels, Taint},
        units::count,
    },
    observed::{
        annotations::GroupSettings, bootstrap::BootstrapTemplate, last_node::LastNode, objects::MachineDeployment,
        world::World,
    },
    resolve::placement::Placement,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeTemplate {
    pub name: String,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// Without those learned from its Nodes, so that they are the same whether or not the group is empty.
    pub declared_taints: Vec<Taint>,
    pub capacity: Labels,
    pub allocatable: Labels,
    /// The PCI devices that its VM will have, while neither a Node nor an annotation has said what resource they are.
    pub unnamed_devices: u32,
}

impl NodeTemplate {
    /// For a group whose Node cannot be told: one that takes no pod. With no template at all, even as UNIMPLEMENTED,
    /// cluster-autoscaler 1.30 fails the scale-up of every group.
    pub fn unusable() -> Self {
        let resources: Labels = [("cpu", "1"), ("memory", "1Mi"), ("pods", "0")]
            .map(|(k, v)| (k.to_owned(), v.to_owned()))
            .into();
        Self {
            name: "unknown-size".to_owned(),
            capacity: resources.clone(),
            allocatable: resources,
            ..Self::default()
        }
    }

    /// `None` while the CPUs or the memory are unknown, or the bootstrap template has yet to be read.
    pub fn build(
        world: &World,
        samples: &Samples<'_>,
        deployment: &MachineDeployment,
        settings: &GroupSettings,
        placement: Option<&Placement<'_>>,
        own_nodes: Option<OwnNodes<'_>>,
        last_node: LastNode,
    ) -> Option<Self> {
        // The template may hold a taint, and a guess without it would make VMs for pods that cannot run on them.
        if own_nodes.is_none() && world.inventory.awaits_bootstrap_template(deployment) {
            return None;
        }
        let sources = Sources {
            world,
            samples,
            deployment,
            settings,
            shape: placement.map(Shape::of).unwrap_or_default(),
            hosts: placement.map_or(&[], |placement| &placement.hosts),
            own_nodes,
            last_node,
        };
        let mut template = sources.template()?;
        let has_seen_a_node = sources.own_nodes.is_some() || !sources.last_node.capacity.is_empty();
        let are_named =
            has_seen_a_node || settings.uses_dra || template.capacity.keys().any(|name| is_extended_resource(name));
        let config = placement.and_then(|placement| placement.config).filter(|_| !are_named);
        template.unnamed_devices = count(config.iter().flat_map(|config| &config.pci));
        Some(template)
    }
}

/// Everything that has a say in one group's template.
struct Sources<'a> {
    world: &'a World,
    samples: &'a Samples<'a>,
    deployment: &'a MachineDeployment,
    settings: &'a GroupSettings,
    shape: Shape,
    hosts: &'a [HostName],
    own_nodes: Option<OwnNodes<'a>>,
    last_node: LastNode,
}

impl Sources<'_> {
    fn template(&self) -> Option<NodeTemplate> {
        let Resources { capacity, allocatable } = resources::of(self)?;
        let name = format!("{}-template", self.deployment.meta.name());
        Some(NodeTemplate {
            labels: labels::of(self, &name),
            taints: taints::of(self, self.stand_ins()),
            declared_taints: taints::of(self, None),
            name,
            capacity,
            allocatable,
            unnamed_devices: 0,
        })
    }

    fn bootstrap(&self) -> Option<&BootstrapTemplate> {
        self.world.inventory.bootstrap_template(self.deployment)
    }

    /// The Nodes whose labels and taints stand in for a bootstrap template that we cannot read in full.
    ///
    /// Anybody may label or taint a Node after it has joined, so a template that we can read is the better guide.
    fn stand_ins(&self) -> Option<&OwnNodes<'_>> {
        let is_read_in_full = self.bootstrap().is_some_and(|found| found.meta.unreadable.is_none());
        self.own_nodes.as_ref().filter(|_| !is_read_in_full)
    }
}
