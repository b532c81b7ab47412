//! Turns objects of any supported version into model types. It never fails: a fault is noted on the object.

mod bootstrap;
mod capmox;
mod cappx;
mod cluster_api;
mod node;
pub mod pod;
pub mod selectors;
mod shared;
pub mod survey;
mod tools;

use std::{cell::OnceCell, sync::Arc};

use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::bootstrap::yaml::documents as yaml_documents;
use super::{copies, fields::Fields, interner::Interner};
use crate::model::{
    base::{
        ids::{ObjectKey, Uid},
        labels::{Labels, Taint},
    },
    observed::{
        infrastructure::{ProxmoxCluster, ProxmoxMachine, ProxmoxMachineSpec, ProxmoxMachineTemplate},
        inventory::{Kind, Object},
        objects::{AddressCounts, CLUSTER_LABEL, IpAddressClaim, IpPool, IpPoolRef, ObjectMeta},
        pool::{HOST_LABEL, MADE_AS, MadeFor, POOL_LABEL},
    },
};

/// How one infrastructure provider's objects are read.
struct Provider {
    /// Takes the machine's spec, and the metadata beside it.
    spec: fn(Fields<'_>, Fields<'_>) -> ProxmoxMachineSpec,
    /// Fills in everything but the metadata and the spec.
    vm: fn(Fields<'_>) -> ProxmoxMachine,
    cluster: fn(Fields<'_>) -> ProxmoxCluster,
}

/// The two providers use the same group and kinds, and differ only by version.
fn provider(object: Fields<'_>) -> &'static Provider {
    if object
        .str("apiVersion")
        .is_some_and(|version| version.ends_with("/v1beta1"))
    {
        &cappx::PROVIDER
    } else {
        &capmox::PROVIDER
    }
}

#[derive(Default)]
pub struct Parser {
    specs: Interner<ProxmoxMachineSpec>,
    maps: Interner<Labels>,
    /// A Machine, its ProxmoxMachine, its Node and its claim repeat each other's names and ids.
    names: Interner<str>,
}

impl Parser {
    pub fn parse(&self, kind: Kind, value: &Value) -> Object {
        let fault = OnceCell::new();
        let namespace = value["metadata"]["namespace"].as_str().map(|name| self.names.get(name));
        let object = Fields::new(value, namespace.as_ref(), &self.names, &fault);
        // The metadata is read last, so that it carries any fault found in the rest.
        macro_rules! with_meta {
            ($variant:ident, $body:expr) => {{
                let mut parsed = $body;
                parsed.meta = ObjectMeta {
                    unreadable: fault.get().cloned(),
                    ..meta(kind, object)
                };
                Object::$variant(Arc::new(parsed))
            }};
        }
        match kind {
            Kind::Cluster => with_meta!(Cluster, cluster_api::cluster(object)),
            Kind::MachineDeployment => with_meta!(MachineDeployment, cluster_api::deployment(object)),
            Kind::MachineSet => with_meta!(MachineSet, cluster_api::machine_set(object)),
            Kind::Machine => with_meta!(
                Machine,
                cluster_api::machine(object, self.maps.get(object.map("metadata.labels")))
            ),
            Kind::ProxmoxCluster => with_meta!(ProxmoxCluster, (provider(object).cluster)(object)),
            Kind::ProxmoxMachineTemplate => with_meta!(ProxmoxMachineTemplate, machine_template(object)),
            Kind::ProxmoxMachine => {
                let spec = self
                    .specs
                    .get((provider(object).spec)(object.at("spec"), object.at("metadata")));
                with_meta!(
                    ProxmoxMachine,
                    ProxmoxMachine {
                        spec,
                        ..(provider(object).vm)(object)
                    }
                )
            }
            Kind::Node => with_meta!(Node, self.node(object)),
            Kind::Volume => with_meta!(Volume, survey::volume(typed(object))),
            Kind::VolumeClaim => with_meta!(VolumeClaim, survey::volume_claim(&typed(object))),
            Kind::KubeadmTemplate => with_meta!(KubeadmTemplate, bootstrap::kubeadm(object)),
            Kind::TalosTemplate => with_meta!(TalosTemplate, bootstrap::talos(object)),
            Kind::Rke2Template => with_meta!(Rke2Template, bootstrap::rke2(object)),
            Kind::K3sTemplate => with_meta!(K3sTemplate, bootstrap::k3s(object)),
            Kind::K0sTemplate => with_meta!(K0sTemplate, bootstrap::k0s(object)),
            Kind::IpPool => with_meta!(IpPool, pool(object)),
            Kind::GlobalIpPool => with_meta!(GlobalIpPool, pool(object)),
            Kind::IpAddressClaim => with_meta!(IpAddressClaim, claim(object)),
            Kind::HealthCheck => with_meta!(HealthCheck, cluster_api::health_check(object)),
            Kind::DrainRule => with_meta!(DrainRule, cluster_api::drain_rule(object)),
            Kind::HostStates => with_meta!(HostStates, shared::host_states(typed(object))),
            Kind::Claims => with_meta!(Claims, shared::claims(&typed(object))),
        }
    }
}

/// As one of Kubernetes' own types.
fn typed<T: DeserializeOwned + Default>(object: Fields<'_>) -> T {
    T::deserialize(object.value()).unwrap_or_else(|error| {
        object.fault(error.to_string());
        T::default()
    })
}

fn meta(kind: Kind, object: Fields<'_>) -> ObjectMeta {
    let meta = object.at("metadata");
    let owners = || meta.items("ownerReferences");
    let written = matches!(
        kind,
        Kind::MachineDeployment | Kind::Machine | Kind::Node | Kind::Claims
    );
    ObjectMeta {
        key: meta.key("name").unwrap_or_default(),
        uid: meta.name("uid").map(Uid::from).unwrap_or_default(),
        resource_version: if written { meta.string("resourceVersion") } else { None },
        created: meta.time("creationTimestamp").unwrap_or_default(),
        deleting: meta.has("deletionTimestamp"),
        owner: owners()
            .find(|owner| owner.flag("controller"))
            .or_else(|| owners().next())
            .and_then(|owner| owner.name("uid").map(Uid::from)),
        unreadable: None,
    }
}

fn machine_template(template: Fields<'_>) -> ProxmoxMachineTemplate {
    ProxmoxMachineTemplate {
        meta: ObjectMeta::default(),
        spec: (provider(template).spec)(template.at("spec.template.spec"), template.at("spec.template.metadata")),
        digest: copies::digest(template.at("spec").value()),
        unpinned_digest: copies::unpinned_digest(template.value()),
        made_for: made_for(template),
    }
}

fn made_for(template: Fields<'_>) -> Option<MadeFor> {
    let label = |key| template.entry("metadata.labels", key);
    template
        .entry("metadata.annotations", MADE_AS)
        .filter(|name| Some(*name) == template.str("metadata.name"))?;
    Some(MadeFor {
        cluster: template.sibling(label(CLUSTER_LABEL)?),
        pool: label(POOL_LABEL)?.to_owned(),
        host: label(HOST_LABEL)?.into(),
    })
}

fn pool(pool: Fields<'_>) -> IpPool {
    let total = pool.int("status.ipAddresses.total");
    let free = pool.int("status.ipAddresses.free");
    IpPool {
        meta: ObjectMeta::default(),
        addresses: total.zip(free).map(|(total, free)| AddressCounts { total, free }),
    }
}

fn claim(claim: Fields<'_>) -> IpAddressClaim {
    let is_bound = claim.str("status.addressRef.name").is_some();
    let pool = pool_ref(claim.at("spec.poolRef"));
    IpAddressClaim {
        meta: ObjectMeta::default(),
        bound_to: if is_bound { pool } else { None },
    }
}

/// Pools of other IPAM providers cannot be counted, and are left out.
fn pool_ref(reference: Fields<'_>) -> Option<IpPoolRef> {
    match reference.str("kind")? {
        "InClusterIPPool" => reference.key("name").map(IpPoolRef::InCluster),
        "GlobalInClusterIPPool" => reference
            .str("name")
            .map(ObjectKey::cluster_scoped)
            .map(IpPoolRef::Global),
        _ => None,
    }
}

fn taint(taint: Fields<'_>) -> Option<Taint> {
    Some(Taint {
        key: taint.string("key")?,
        value: taint.text("value"),
        effect: taint.string("effect")?,
    })
}
