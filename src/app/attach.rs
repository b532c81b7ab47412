//! Gives a cluster that has no Cluster API control plane the objects of a pool. It only reads, and prints.
//!
//! Cluster API's core, CAPMOX and the IPAM provider run inside that cluster, and a stub stands for its control plane.

mod addresses;
pub mod audit;
mod commands;
mod earlier;
mod joining;
mod lookup;
mod manifests;
mod prerequisites;
mod site;
#[cfg(test)]
mod tests;
mod vm;

use std::net::Ipv4Addr;

use anyhow::ensure;
use serde_json::Value;

pub use self::{
    addresses::{Addresses, ApiEndpoint},
    commands::PveLogin,
    joining::JoinFile,
    site::Site,
    vm::Wishes,
};
use self::{joining::Joining, vm::Vm};
use super::Reader;
use crate::model::base::ids::ObjectKey;

const CAPI: &str = "cluster.x-k8s.io/v1beta2";
const CAPMOX: &str = "infrastructure.cluster.x-k8s.io/v1alpha2";
const KUBEADM: &str = "bootstrap.cluster.x-k8s.io/v1beta2";
const STUB: &str = "controlplane.cluster.x-k8s.io/v1";
const STUBS: &str = "attachedcontrolplanes";
const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// What Cluster API's own role lacks for working on the cluster that it runs in.
const ROLE: &str = "pve-autoscaler-attach";

const DEFAULT_MAX_SIZE: u32 = 10;

/// What the operator has said.
pub struct Request {
    pub cluster: ObjectKey,
    /// The name of the pool's source.
    pub pool: String,
    pub vm: Wishes,
    pub addresses: Addresses,
    pub gateway: Ipv4Addr,
    pub dns_servers: Vec<Ipv4Addr>,
    pub endpoint: Option<ApiEndpoint>,
    pub max_size: Option<u32>,
    pub join_secret: Option<String>,
    pub join_file: Option<JoinFile>,
}

/// All that Kubernetes has a say in, checked.
pub struct Draft {
    request: Request,
    site: Site,
    endpoint: ApiEndpoint,
    joining: Joining,
}

pub struct Attachment {
    pub objects: Vec<Value>,
    /// Comments and commands, for a shell.
    pub notes: Vec<String>,
}

impl Request {
    /// One address is kept for the worker that an upgrade adds.
    fn max_size(&self) -> u32 {
        self.max_size
            .unwrap_or(DEFAULT_MAX_SIZE.min(self.addresses.count() - 1))
    }

    fn secret(&self, suffix: &str) -> ObjectKey {
        self.cluster.sibling(&format!("{}-{suffix}", self.cluster.name))
    }

    /// The PVE pool to which CAPMOX's token is confined.
    fn pve_pool(&self) -> String {
        format!("{}-workers", self.cluster.name)
    }
}

impl Draft {
    pub async fn new(request: Request, site: Site) -> anyhow::Result<Self> {
        let endpoint = request.endpoint.clone().map_or_else(|| site.endpoint(), Ok)?;
        let mut in_use = site.addresses.clone();
        in_use.extend(
            endpoint
                .resolve()
                .await
                .into_iter()
                .map(|address| (address, "the API server".to_owned())),
        );
        in_use.extend(
            request
                .dns_servers
                .iter()
                .map(|address| (*address, "a DNS server".to_owned())),
        );
        request.addresses.check(request.gateway, &in_use)?;
        ensure!(
            request.max_size() < request.addresses.count(),
            "{} addresses are too few for {} workers and the one that an upgrade adds; widen --addresses, or lower --max-size",
            request.addresses.count(),
            request.max_size()
        );
        let joining = Joining::new(&request, &site, &endpoint)?;
        Ok(Self {
            request,
            site,
            endpoint,
            joining,
        })
    }

    /// With what PVE has a say in.
    pub async fn finish(self, reader: &Reader, login: &PveLogin) -> anyhow::Result<Attachment> {
        let inquiry = reader.inquire();
        let world = inquiry.of_every_host(|_| {}).await.world;
        let vm = Vm::new(&self.request.vm, &self.site, self.request.addresses.count(), &world)?;
        let mut notes = vm::rehearse(reader, &self, &vm).await?;
        notes.extend(commands::remaining(&self, &vm, &world, login)?);
        Ok(Attachment {
            objects: manifests::all(&self, &vm),
            notes,
        })
    }
}
