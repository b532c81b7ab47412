//! What an earlier run has left in the cluster. It is kept, so that running again replaces no worker.

use std::ops::RangeInclusive;

use anyhow::ensure;
use serde_json::Value;

use super::{
    CAPI, CAPMOX,
    lookup::{Lookup, string},
};
use crate::model::observed::objects::CLUSTER_LABEL;

#[derive(Default)]
pub struct Earlier {
    /// As `HOST:PORT`.
    pub endpoint: Option<String>,
    /// All the cluster's pools share it.
    pub vmid_range: Option<RangeInclusive<u32>>,
    pub join_secret: Option<String>,
    /// The VMID of the pool's PVE template.
    pub template: Option<u32>,
    /// Of Kubernetes, if the pool's workers join by kubeadm.
    pub version: Option<String>,
}

impl Earlier {
    pub async fn read(lookup: &Lookup<'_>, pool: &str) -> anyhow::Result<Self> {
        let cluster = lookup.cluster;
        let source = lookup.one(CAPI, "machinedeployments", &cluster.sibling(pool)).await?;
        ensure!(
            source.is_null() || source["spec"]["clusterName"] == *cluster.name,
            "another cluster has a MachineDeployment {pool}; choose another --pool"
        );
        let mut templates = lookup.beside_the_cluster(CAPMOX, "proxmoxmachinetemplates").await?;
        templates.retain(|found| found["metadata"]["labels"][CLUSTER_LABEL] == *cluster.name);
        let proxmox_cluster = lookup.one(CAPMOX, "proxmoxclusters", cluster).await?;
        Ok(Self::of(&proxmox_cluster, &source, &templates))
    }

    /// `templates` are the cluster's ProxmoxMachineTemplates.
    pub fn of(proxmox_cluster: &Value, source: &Value, templates: &[Value]) -> Self {
        let endpoint = &proxmox_cluster["spec"]["controlPlaneEndpoint"];
        let machine = &source["spec"]["template"]["spec"];
        let in_use = templates
            .iter()
            .find(|found| found["metadata"]["name"] == machine["infrastructureRef"]["name"]);
        Self {
            endpoint: endpoint["host"]
                .as_str()
                .map(|host| format!("{host}:{}", endpoint["port"])),
            vmid_range: in_use.into_iter().chain(templates).find_map(vmid_range),
            join_secret: string(&machine["bootstrap"]["dataSecretName"]),
            template: in_use.and_then(|found| vmid(&found["spec"]["template"]["spec"]["templateID"])),
            version: string(&machine["version"]),
        }
    }
}

fn vmid_range(template: &Value) -> Option<RangeInclusive<u32>> {
    let range = &template["spec"]["template"]["spec"]["vmIDRange"];
    Some(vmid(&range["start"])?..=vmid(&range["end"])?)
}

fn vmid(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}
