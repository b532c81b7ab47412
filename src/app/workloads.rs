//! Looks into workload clusters for a command about the hosts. Their volumes and pods can keep a worker.

use std::sync::Arc;

use anyhow::Context;
use futures::future::try_join;

use super::Reader;
use crate::{
    capi::{Api, Connection},
    model::{
        base::ids::ObjectKey,
        observed::{
            inventory::{Kind, Object},
            moves::SurveyTarget,
            objects::{ControlPlane, Machine},
            world::Workload,
        },
    },
    scaler,
};

impl Reader {
    /// `workers` are the cluster's Machines on the host. The cache has their surveys afterwards.
    pub async fn look_into(&self, cluster: &ObjectKey, workers: &[&Machine]) -> anyhow::Result<Workload> {
        let (api, nodes) = self.reach(cluster, workers).await?;
        let (volumes, claims) = try_join(api.list(Kind::Volume, None), api.list(Kind::VolumeClaim, None)).await?;
        let target = |machine: &&Machine| {
            Some(SurveyTarget {
                machine: machine.meta.uid.clone(),
                node: machine.node_ref.as_ref()?.to_string(),
            })
        };
        scaler::survey(&api, &self.cache, workers.iter().filter_map(target).collect()).await;
        let world = self.cache.world();
        for survey in workers
            .iter()
            .filter_map(|machine| world.notes.surveys.get(&machine.meta.uid))
        {
            survey.result.clone().map_err(anyhow::Error::msg)?;
        }

        let reference = world
            .inventory
            .clusters
            .get(cluster)
            .and_then(|found| found.control_plane.as_ref());
        let control_plane = match reference {
            // One that cannot be read stays unknown, and is the provider's to judge.
            Some(reference) => self.api.control_plane(cluster, reference).await.unwrap_or_default(),
            None => ControlPlane::default(),
        };
        Ok(Workload {
            objects: [nodes, volumes, claims].concat(),
            control_plane,
        })
    }

    /// Through our own kubeconfigs if they lead there, and otherwise through Cluster API's. With its Nodes.
    async fn reach(&self, cluster: &ObjectKey, workers: &[&Machine]) -> anyhow::Result<(Arc<Api>, Vec<Object>)> {
        let is_one_of_them = |found: &Object| {
            let Object::Node(node) = found else { return false };
            let is_its_node = |machine: &&Machine| {
                machine.node_ref.as_deref() == Some(node.meta.name()) && machine.provider_id == node.provider_id
            };
            workers.iter().any(is_its_node)
        };
        // An attached cluster holds its own objects.
        let is_attached = self
            .cache
            .world()
            .inventory
            .clusters
            .get(cluster)
            .is_some_and(|found| found.is_attached());
        if let Ok(nodes) = self.api.list(Kind::Node, None).await
            && (is_attached || nodes.iter().any(is_one_of_them))
        {
            return Ok((self.api.clone(), nodes));
        }
        let kubeconfig = self
            .api
            .kubeconfig_of(cluster)
            .await
            .context("cannot read its kubeconfig")?;
        let connection = Arc::new(Connection::from_secret(&kubeconfig).await?);
        let api = Arc::new(Api::new(connection.clone(), connection, &self.cache.policy));
        let nodes = api.list(Kind::Node, None).await?;
        Ok((api, nodes))
    }
}
