//! The handlers. They validate, look up and convert; reads never leave the snapshot.

use std::sync::Arc;

use tokio::runtime::Handle;
use tonic::{Request, Response, Status};

use super::{
    listener::Peer,
    proto::{self as pb, cloud_provider_server::CloudProvider},
    scan::Scan,
    wire,
};
use crate::{
    model::{
        groups::{group::NodeGroup, node_template::NodeTemplate},
        observed::annotations::Options,
        snapshot::Snapshot,
        views::price,
    },
    scaler::{Cache, Deadline, WriteError, Writer},
};

/// The same as the built-in `clusterapi` provider's, so that labelled Nodes need no change.
const GPU_LABEL: &str = "cluster-api/accelerator";

type Answer<T> = Result<Response<T>, Status>;

pub struct Provider {
    pub cache: Arc<Cache>,
    writer: Arc<Writer>,
    on_refresh: Arc<dyn Fn() + Send + Sync>,
    /// Where scans and writes run, so that no read waits for them.
    background: Handle,
    scan: Scan,
}

impl Provider {
    /// `on_refresh` is told of each scan. Only the active replica has any. Scans and writes run on the
    /// runtime that calls this.
    pub fn new(cache: Arc<Cache>, writer: Arc<Writer>, on_refresh: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            cache,
            writer,
            on_refresh: Arc::new(on_refresh),
            background: Handle::current(),
            scan: Scan::default(),
        }
    }

    /// An empty answer before the first sync would make cluster-autoscaler forget its groups.
    fn snapshot(&self) -> Result<Arc<Snapshot>, Status> {
        self.cache
            .is_ready()
            .then(|| self.cache.snapshot())
            .ok_or_else(|| Status::unavailable("the provider is still starting"))
    }

    async fn write<Work>(&self, work: impl FnOnce(Arc<Writer>) -> Work) -> Result<(), Status>
    where
        Work: Future<Output = Result<(), WriteError>> + Send + 'static,
    {
        let result = self.background.spawn(work(self.writer.clone())).await;
        result.map_err(wire::internal)?.map_err(wire::status)
    }

    fn with_group<T>(&self, id: &str, answer: impl FnOnce(&NodeGroup) -> Result<T, Status>) -> Result<T, Status> {
        answer(
            self.snapshot()?
                .group(id)
                .ok_or_else(|| wire::status(WriteError::UnknownGroup(id.into())))?,
        )
    }

    /// A host group that we have just deleted reads as an empty one, since NOT_FOUND would abort cluster-autoscaler's loop.
    fn read<T: Default>(&self, id: &str, answer: impl FnOnce(&NodeGroup) -> T) -> Result<T, Status> {
        let snapshot = self.snapshot()?;
        match snapshot.group(id) {
            Some(group) => Ok(answer(group)),
            None if snapshot.has_just_departed(id) => Ok(T::default()),
            None => Err(wire::status(WriteError::UnknownGroup(id.into()))),
        }
    }
}

fn deadline<T>(request: &Request<T>) -> Deadline {
    let header = request.metadata().get("grpc-timeout");
    Deadline::for_caller(header.and_then(|value| wire::timeout(value.to_str().ok()?)))
}

#[tonic::async_trait]
impl CloudProvider for Provider {
    async fn refresh(&self, request: Request<pb::RefreshRequest>) -> Answer<pb::RefreshResponse> {
        self.snapshot()?;
        let cache = self.cache.clone();
        let caller = request
            .extensions()
            .get::<Arc<Peer>>()
            .map(Arc::downgrade)
            .unwrap_or_default();
        let on_refresh = self.on_refresh.clone();
        let begin_scan = move || {
            cache.begin_scan(caller);
            on_refresh();
        };
        self.scan.begin();
        self.background
            .spawn_blocking(begin_scan)
            .await
            .map_err(wire::internal)?;
        Ok(Response::new(pb::RefreshResponse {}))
    }

    /// Sent when cluster-autoscaler exits. Its successor still needs us.
    async fn cleanup(&self, _: Request<pb::CleanupRequest>) -> Answer<pb::CleanupResponse> {
        Ok(Response::new(pb::CleanupResponse {}))
    }

    async fn node_groups(&self, _: Request<pb::NodeGroupsRequest>) -> Answer<pb::NodeGroupsResponse> {
        let snapshot = self.snapshot()?;
        self.scan.note_listed(&snapshot.groups);
        Ok(Response::new(pb::NodeGroupsResponse {
            node_groups: snapshot.groups.iter().map(wire::group).collect(),
        }))
    }

    async fn node_group_for_node(
        &self,
        request: Request<pb::NodeGroupForNodeRequest>,
    ) -> Answer<pb::NodeGroupForNodeResponse> {
        let node = wire::node_key(request.into_inner().node.unwrap_or_default());
        let group = self.snapshot()?.group_for_node(&node).map(wire::group);
        Ok(Response::new(pb::NodeGroupForNodeResponse {
            node_group: Some(group.unwrap_or_default()),
        }))
    }

    async fn node_group_target_size(
        &self,
        request: Request<pb::NodeGroupTargetSizeRequest>,
    ) -> Answer<pb::NodeGroupTargetSizeResponse> {
        let target_size = self.read(&request.get_ref().id, |group| wire::size(self.scan.target(group)))?;
        Ok(Response::new(pb::NodeGroupTargetSizeResponse { target_size }))
    }

    async fn node_group_nodes(
        &self,
        request: Request<pb::NodeGroupNodesRequest>,
    ) -> Answer<pb::NodeGroupNodesResponse> {
        let instances = self.read(&request.get_ref().id, |group| {
            group.instance_list.instances.iter().map(wire::instance).collect()
        })?;
        Ok(Response::new(pb::NodeGroupNodesResponse { instances }))
    }

    async fn node_group_template_node_info(
        &self,
        request: Request<pb::NodeGroupTemplateNodeInfoRequest>,
    ) -> Answer<pb::NodeGroupTemplateNodeInfoResponse> {
        let node = self.read(&request.get_ref().id, |group| {
            group.node_template.as_ref().map(wire::template)
        })?;
        let node = node.unwrap_or_else(|| wire::template(&NodeTemplate::unusable()));
        Ok(Response::new(pb::NodeGroupTemplateNodeInfoResponse {
            node_info: node.clone(),
            node_bytes: node,
        }))
    }

    async fn node_group_get_options(
        &self,
        request: Request<pb::NodeGroupAutoscalingOptionsRequest>,
    ) -> Answer<pb::NodeGroupAutoscalingOptionsResponse> {
        let pb::NodeGroupAutoscalingOptionsRequest { id, defaults } = request.into_inner();
        let ours = self.read(&id, |group| group.settings.options)?;
        if ours == Options::default() {
            return Ok(Response::new(pb::NodeGroupAutoscalingOptionsResponse::default()));
        }
        let options = defaults.map(|defaults| {
            // Only 1.35 and later leave the old form out.
            if defaults.max_node_provision_time.is_none() && defaults.max_node_provision_duration.is_some() {
                self.cache.note_options_lose_startup_time();
            }
            wire::options(&ours, &defaults)
        });
        Ok(Response::new(pb::NodeGroupAutoscalingOptionsResponse {
            node_group_autoscaling_options: options,
        }))
    }

    async fn node_group_increase_size(
        &self,
        request: Request<pb::NodeGroupIncreaseSizeRequest>,
    ) -> Answer<pb::NodeGroupIncreaseSizeResponse> {
        let deadline = deadline(&request);
        let pb::NodeGroupIncreaseSizeRequest { id, delta } = request.into_inner();
        let replicas = self.with_group(&id, |group| Ok(wire::size(group.deployment.replicas)))?;
        if delta <= 0 || replicas.checked_add(delta).is_none() {
            return Err(Status::invalid_argument(format!(
                "delta is {delta}, but must be above zero and keep the size within 32 bits"
            )));
        }
        self.write(async move |writer| {
            writer
                .increase(id.as_str().into(), delta.unsigned_abs(), deadline)
                .await
        })
        .await?;
        Ok(Response::new(pb::NodeGroupIncreaseSizeResponse {}))
    }

    async fn node_group_delete_nodes(
        &self,
        request: Request<pb::NodeGroupDeleteNodesRequest>,
    ) -> Answer<pb::NodeGroupDeleteNodesResponse> {
        let deadline = deadline(&request);
        let pb::NodeGroupDeleteNodesRequest { id, nodes } = request.into_inner();
        self.with_group(&id, |_| Ok(()))?;
        let nodes = Vec::from_iter(nodes.into_iter().map(wire::node_key));
        if nodes
            .iter()
            .any(|node| node.name.is_none() && node.provider_id.is_none())
        {
            return Err(Status::invalid_argument("each node needs a name or a providerID"));
        }

        self.write(async move |writer| writer.delete(id.as_str().into(), nodes, deadline).await)
            .await?;
        Ok(Response::new(pb::NodeGroupDeleteNodesResponse {}))
    }

    async fn node_group_decrease_target_size(
        &self,
        request: Request<pb::NodeGroupDecreaseTargetSizeRequest>,
    ) -> Answer<pb::NodeGroupDecreaseTargetSizeResponse> {
        let deadline = deadline(&request);
        let pb::NodeGroupDecreaseTargetSizeRequest { id, delta } = request.into_inner();
        self.with_group(&id, |_| Ok(()))?;
        if delta >= 0 || delta == i32::MIN {
            return Err(Status::invalid_argument(format!(
                "delta is {delta}, but must be below zero and above {}",
                i32::MIN
            )));
        }
        self.write(async move |writer| {
            writer
                .decrease(id.as_str().into(), delta.unsigned_abs(), deadline)
                .await;
            Ok(())
        })
        .await?;
        Ok(Response::new(pb::NodeGroupDecreaseTargetSizeResponse {}))
    }

    async fn pricing_node_price(
        &self,
        request: Request<pb::PricingNodePriceRequest>,
    ) -> Answer<pb::PricingNodePriceResponse> {
        let request = request.into_inner();
        let snapshot = self.snapshot()?;
        let node = wire::node_key(request.node.unwrap_or_default());
        let group = price::group_of_simulated(&snapshot, &node).or_else(|| snapshot.group_for_node(&node));
        let group = group.ok_or_else(|| Status::not_found(format!("node {:?} is in no node group", node.label())))?;
        let hours = wire::hours(
            [request.start_timestamp, request.end_timestamp],
            [request.start_time, request.end_time],
        );
        Ok(Response::new(pb::PricingNodePriceResponse {
            price: hours * price::node_per_hour(&snapshot, group),
        }))
    }

    async fn pricing_pod_price(
        &self,
        request: Request<pb::PricingPodPriceRequest>,
    ) -> Answer<pb::PricingPodPriceResponse> {
        let request = request.get_ref();
        let hours = wire::hours(
            [request.start_timestamp, request.end_timestamp],
            [request.start_time, request.end_time],
        );
        Ok(Response::new(pb::PricingPodPriceResponse {
            price: hours * price::POD_PER_HOUR,
        }))
    }

    async fn gpu_label(&self, _: Request<pb::GpuLabelRequest>) -> Answer<pb::GpuLabelResponse> {
        Ok(Response::new(pb::GpuLabelResponse {
            label: GPU_LABEL.to_owned(),
        }))
    }

    /// cluster-autoscaler keeps the first answer for good, and uses it only to label its metrics.
    async fn get_available_gpu_types(
        &self,
        _: Request<pb::GetAvailableGpuTypesRequest>,
    ) -> Answer<pb::GetAvailableGpuTypesResponse> {
        let snapshot = self.cache.snapshot();
        let types = snapshot
            .groups
            .iter()
            .filter_map(|group| group.node_template.as_ref()?.labels.get(GPU_LABEL));
        Ok(Response::new(pb::GetAvailableGpuTypesResponse {
            gpu_types: types.map(|name| (name.clone(), Default::default())).collect(),
        }))
    }
}
