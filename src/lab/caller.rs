//! A small gRPC client that plays cluster-autoscaler's part.

use std::time::Duration;

use serde_json::Value;
use tonic::{
    Request, Status,
    transport::{Channel, ClientTlsConfig, Endpoint},
};

use super::{
    kube::Object,
    neighbours::namespace_of,
    proto::{self as pb, cloud_provider_client::CloudProviderClient},
};

#[derive(Clone)]
pub struct Caller {
    pub channel: Channel,
    /// The `grpc-timeout` of its writes, if they have one.
    timeout: Option<Duration>,
}

/// For `--grpc-listen`, and of no other provider on this machine.
pub fn free_socket() -> String {
    format!("unix-abstract:lab-{}", fastrand::u64(..))
}

pub fn id(group: &str) -> String {
    format!("MachineDeployment/{}/{group}", namespace_of(group))
}

/// A Node as cluster-autoscaler sends it.
pub fn real(node: &Value) -> pb::ExternalGrpcNode {
    pb::ExternalGrpcNode {
        name: node.name().to_owned(),
        provider_id: node["spec"]["providerID"].text_or_empty().to_owned(),
        ..Default::default()
    }
}

/// The node that cluster-autoscaler makes up for an instance that has none.
pub fn fake(instance: &str) -> pb::ExternalGrpcNode {
    let annotations = [(
        "k8s.io/cluster-autoscaler/fake-node-reason".to_owned(),
        "unregistered".to_owned(),
    )]
    .into();
    pb::ExternalGrpcNode {
        name: instance.to_owned(),
        provider_id: instance.to_owned(),
        annotations,
        ..Default::default()
    }
}

impl Caller {
    pub fn new(address: &str, tls: Option<ClientTlsConfig>) -> Self {
        let endpoint = match tls {
            Some(tls) => Endpoint::from_shared(format!("https://{address}"))
                .unwrap()
                .tls_config(tls),
            None => Endpoint::from_shared(match address.strip_prefix("unix-abstract:") {
                Some(name) => format!("unix:\0{name}"),
                None => format!("http://{address}"),
            }),
        };
        Self {
            channel: endpoint.unwrap().connect_lazy(),
            timeout: None,
        }
    }

    /// A caller that hangs up on a write after this long, and says so beforehand, as cluster-autoscaler does.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self.clone()
        }
    }

    fn timed<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(timeout) = self.timeout {
            request.set_timeout(timeout);
        }
        request
    }

    pub fn rpc(&self) -> CloudProviderClient<Channel> {
        CloudProviderClient::new(self.channel.clone())
    }

    pub async fn refresh(&self) -> Result<(), Status> {
        self.rpc().refresh(pb::RefreshRequest {}).await.map(drop)
    }

    pub async fn groups(&self) -> Vec<pb::NodeGroup> {
        self.rpc()
            .node_groups(pb::NodeGroupsRequest {})
            .await
            .unwrap()
            .into_inner()
            .node_groups
    }

    pub async fn target(&self, group: &str) -> i32 {
        self.rpc()
            .node_group_target_size(pb::NodeGroupTargetSizeRequest { id: id(group) })
            .await
            .unwrap()
            .get_ref()
            .target_size
    }

    /// The minimum, target and maximum.
    pub async fn sizes(&self, group: &str) -> Option<[i32; 3]> {
        let found = self.groups().await.into_iter().find(|found| found.id == id(group))?;
        Some([found.min_size, self.target(group).await, found.max_size])
    }

    pub async fn instances(&self, group: &str) -> Vec<pb::Instance> {
        self.rpc()
            .node_group_nodes(pb::NodeGroupNodesRequest { id: id(group) })
            .await
            .unwrap()
            .into_inner()
            .instances
    }

    pub async fn group_for(&self, node: pb::ExternalGrpcNode) -> String {
        self.rpc()
            .node_group_for_node(pb::NodeGroupForNodeRequest { node: Some(node) })
            .await
            .unwrap()
            .into_inner()
            .node_group
            .unwrap()
            .id
    }

    pub async fn template(&self, group: &str) -> Result<pb::NodeGroupTemplateNodeInfoResponse, Status> {
        Ok(self
            .rpc()
            .node_group_template_node_info(pb::NodeGroupTemplateNodeInfoRequest { id: id(group) })
            .await?
            .into_inner())
    }

    pub async fn increase(&self, group: &str, delta: i32) -> Result<(), Status> {
        self.rpc()
            .node_group_increase_size(self.timed(pb::NodeGroupIncreaseSizeRequest { id: id(group), delta }))
            .await
            .map(drop)
    }

    pub async fn decrease(&self, group: &str, delta: i32) -> Result<(), Status> {
        self.rpc()
            .node_group_decrease_target_size(
                self.timed(pb::NodeGroupDecreaseTargetSizeRequest { id: id(group), delta }),
            )
            .await
            .map(drop)
    }

    pub async fn delete(&self, group: &str, node: pb::ExternalGrpcNode) -> Result<(), Status> {
        self.delete_all(group, vec![node]).await
    }

    /// In one call, as cluster-autoscaler does with instances that have failed.
    pub async fn delete_all(&self, group: &str, nodes: Vec<pb::ExternalGrpcNode>) -> Result<(), Status> {
        self.rpc()
            .node_group_delete_nodes(self.timed(pb::NodeGroupDeleteNodesRequest { id: id(group), nodes }))
            .await
            .map(drop)
    }

    /// One scan that wants more nodes: each goes to the smallest group with room. Returns what each group was given.
    pub async fn scale_up(&self, nodes: usize) -> Result<Vec<(String, i32)>, Status> {
        self.refresh().await?;
        let mut groups = Vec::new();
        for group in self.groups().await {
            let name = group.id.rsplit('/').next().unwrap().to_owned();
            groups.push((self.target(&name).await, group.max_size, 0, name));
        }
        for _ in 0..nodes {
            if let Some((size, _, added, _)) = groups.iter_mut().filter(|(size, max, ..)| size < max).min() {
                (*size, *added) = (*size + 1, *added + 1);
            }
        }
        for (.., added, name) in groups.iter().filter(|(_, _, added, _)| *added > 0) {
            self.increase(name, *added).await?;
        }
        Ok(groups.into_iter().map(|(.., added, name)| (name, added)).collect())
    }
}
