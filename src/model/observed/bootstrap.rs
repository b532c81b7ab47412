//! What we keep of a bootstrap template, and what we know of the one that a MachineDeployment names.

use super::{
    inventory::{Inventory, Kind},
    objects::{MachineDeployment, ObjectMeta},
    pool::MadeFor,
    table::Table,
};
use crate::model::base::{
    ids::Digest,
    labels::{Labels, Taint},
    units::Bytes,
};

/// What a bootstrap template of any kind tells the kubelet. Its files and commands may hold secrets, and are not kept.
///
/// Where `meta.unreadable` is set, the fields hold the part that could be read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BootstrapTemplate {
    pub meta: ObjectMeta,
    /// Of its whole spec.
    pub digest: Digest,
    pub made_for: Option<MadeFor>,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub max_pods: Option<u32>,
    pub pods_per_core: Option<u32>,
    pub reserved: Reserved,
    pub eviction: Eviction,
    /// Quantities by resource, such as `hugepages-2Mi`.
    pub huge_pages: Labels,
}

/// `kubeReserved` and `systemReserved` together.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reserved {
    pub millicpus: u64,
    pub memory: Bytes,
    pub disk: Bytes,
}

/// The hard eviction thresholds that the kubelet takes off what is allocatable.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Eviction {
    pub memory: Threshold,
    pub disk: Threshold,
}

/// The kubelet's own defaults.
impl Default for Eviction {
    fn default() -> Self {
        Self {
            memory: Threshold::Size(Bytes::mib(100)),
            disk: Threshold::Percent(10.0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Threshold {
    Size(Bytes),
    Percent(f64),
}

impl Threshold {
    pub const NONE: Self = Self::Size(Bytes::ZERO);

    pub fn of(self, capacity: Bytes) -> Bytes {
        match self {
            Self::Size(size) => size,
            Self::Percent(percent) => capacity.percent(percent),
        }
    }
}

/// The kinds that we have an adapter for, by their names in the API.
const READABLE_KINDS: [(&str, Kind); 5] = [
    ("KubeadmConfigTemplate", Kind::KubeadmTemplate),
    ("TalosConfigTemplate", Kind::TalosTemplate),
    ("RKE2ConfigTemplate", Kind::Rke2Template),
    ("KThreesConfigTemplate", Kind::K3sTemplate),
    ("K0sWorkerConfigTemplate", Kind::K0sTemplate),
];

impl Kind {
    pub fn of_bootstrap_template(name: &str) -> Option<Self> {
        let (_, kind) = READABLE_KINDS.iter().find(|(known, _)| *known == name)?;
        Some(*kind)
    }

    pub fn is_bootstrap_template(self) -> bool {
        READABLE_KINDS.iter().any(|(_, kind)| *kind == self)
    }
}

impl MachineDeployment {
    /// `None` if it has a ready-made Secret, or a template of a kind that we have no adapter for.
    pub fn bootstrap_kind(&self) -> Option<Kind> {
        Kind::of_bootstrap_template(&self.template_spec.bootstrap.as_ref()?.kind)
    }
}

impl Inventory {
    fn bootstrap_table(&self, kind: Kind) -> Option<&Table<BootstrapTemplate>> {
        Some(match kind {
            Kind::KubeadmTemplate => &self.kubeadm_templates,
            Kind::TalosTemplate => &self.talos_templates,
            Kind::Rke2Template => &self.rke2_templates,
            Kind::K3sTemplate => &self.k3s_templates,
            Kind::K0sTemplate => &self.k0s_templates,
            _ => return None,
        })
    }

    /// The templates that we made for host groups, as far as we watch their kinds.
    pub fn template_copies(&self) -> impl Iterator<Item = (Kind, &ObjectMeta, &MadeFor)> {
        let of_machines = self.proxmox_machine_templates.values();
        let of_machines =
            of_machines.map(|template| (Kind::ProxmoxMachineTemplate, &template.meta, &template.made_for));
        let of_bootstraps = READABLE_KINDS.into_iter().flat_map(|(_, kind)| {
            let templates = self.bootstrap_table(kind).into_iter().flat_map(|table| table.values());
            templates.map(move |template| (kind, &template.meta, &template.made_for))
        });
        of_machines
            .chain(of_bootstraps)
            .filter_map(|(kind, meta, made_for)| Some((kind, meta, made_for.as_ref()?)))
    }

    pub fn bootstrap_template(&self, deployment: &MachineDeployment) -> Option<&BootstrapTemplate> {
        let table = self.bootstrap_table(deployment.bootstrap_kind()?)?;
        let reference = deployment.template_spec.bootstrap.as_ref()?;
        table.get(&reference.key).map(AsRef::as_ref)
    }

    /// Whether its bootstrap template is known not to exist. While a watch is merely failing, its last list stands.
    pub fn lacks_bootstrap_template(&self, deployment: &MachineDeployment) -> bool {
        let can_tell = |kind| self.was_listed(kind) && !self.is_closed_to_us(kind);
        deployment.bootstrap_kind().is_some_and(can_tell) && self.bootstrap_template(deployment).is_none()
    }

    /// Whether its bootstrap template is of a kind that we may read, and have not managed to read yet.
    pub fn awaits_bootstrap_template(&self, deployment: &MachineDeployment) -> bool {
        let is_awaited = |kind| !self.was_listed(kind) && !self.is_closed_to_us(kind);
        deployment.bootstrap_kind().is_some_and(is_awaited)
    }
}
