//! Between model types and messages.

use std::{collections::BTreeMap, time::Duration};

use prost::Message;
use prost_types::Timestamp;
use tonic::Status;

use super::proto::{self, instance_status::InstanceState as WireState};
use crate::{
    model::{
        base::labels::Labels,
        groups::{
            group::NodeGroup,
            instance_id::NodeKey,
            instances::{Instance, InstanceState},
            node_template::NodeTemplate,
        },
        observed::annotations::Options,
    },
    scaler::WriteError,
};

mod node {
    tonic::include_proto!("pveautoscaler.node");
}

const FAKE_NODE_ANNOTATION: &str = "k8s.io/cluster-autoscaler/fake-node-reason";
const OUT_OF_RESOURCES: i32 = 1;
const OTHER_ERROR: i32 = 99;

pub fn size(count: u32) -> i32 {
    count.try_into().unwrap_or(i32::MAX)
}

pub fn group(group: &NodeGroup) -> proto::NodeGroup {
    let debug = group.binding().map(|limit| limit.name.to_string()).unwrap_or_default();
    proto::NodeGroup {
        id: group.id.to_string(),
        min_size: size(group.min_size()),
        max_size: size(group.max_size()),
        debug,
    }
}

pub fn node_key(node: proto::ExternalGrpcNode) -> NodeKey {
    // Protobuf has no way to tell an absent string from an empty one.
    let given = |text: String| Some(text).filter(|text| !text.is_empty());
    NodeKey {
        fake: node.annotations.contains_key(FAKE_NODE_ANNOTATION),
        name: given(node.name),
        provider_id: given(node.provider_id),
    }
}

pub fn instance(instance: &Instance) -> proto::Instance {
    let (state, failure) = match &instance.state {
        InstanceState::Running => (WireState::InstanceRunning, None),
        InstanceState::Creating => (WireState::InstanceCreating, None),
        InstanceState::Failed(failure) => (WireState::InstanceCreating, Some(failure)),
        InstanceState::Deleting => (WireState::InstanceDeleting, None),
    };
    let error_info = failure.map(|failure| proto::InstanceErrorInfo {
        error_code: failure.code.to_string(),
        error_message: failure.message.clone(),
        instance_error_class: if failure.code.is_out_of_resources() {
            OUT_OF_RESOURCES
        } else {
            OTHER_ERROR
        },
    });
    proto::Instance {
        id: instance.id.to_string(),
        status: Some(proto::InstanceStatus {
            instance_state: state.into(),
            error_info,
        }),
    }
}

/// A core/v1 Node in protobuf, with no envelope.
pub fn template(template: &NodeTemplate) -> Vec<u8> {
    let quantities = |resources: &Labels| -> BTreeMap<_, _> {
        resources
            .iter()
            .map(|(name, value)| (name.clone(), node::Quantity { string: value.clone() }))
            .collect()
    };
    let taints = template.taints.iter().map(|t| node::Taint {
        key: t.key.clone(),
        value: t.value.clone(),
        effect: t.effect.clone(),
    });
    let node = node::Node {
        metadata: Some(node::ObjectMeta {
            name: template.name.clone(),
            labels: template.labels.clone(),
        }),
        spec: Some(node::NodeSpec {
            taints: taints.collect(),
        }),
        status: Some(node::NodeStatus {
            capacity: quantities(&template.capacity),
            allocatable: quantities(&template.allocatable),
            conditions: vec![node::NodeCondition {
                r#type: "Ready".to_owned(),
                status: "True".to_owned(),
            }],
        }),
    };
    node.encode_to_vec()
}

/// A reply replaces every value, so it starts from the caller's defaults. Each time goes in both its forms.
pub fn options(ours: &Options, defaults: &proto::NodeGroupAutoscalingOptions) -> proto::NodeGroupAutoscalingOptions {
    let time = |ours: Option<Duration>, old: Option<proto::LegacyDuration>, new: Option<prost_types::Duration>| {
        let old = old
            .and_then(|old| u64::try_from(old.nanoseconds).ok())
            .map(Duration::from_nanos);
        let time = ours.or_else(|| new?.try_into().ok()).or(old).unwrap_or_default();
        let nanoseconds = time.as_nanos().try_into().unwrap_or(i64::MAX);
        (
            Some(proto::LegacyDuration { nanoseconds }),
            Duration::from_nanos(nanoseconds.unsigned_abs()).try_into().ok(),
        )
    };
    let mut options = *defaults;
    options.scale_down_utilization_threshold = ours.utilization.unwrap_or(defaults.scale_down_utilization_threshold);
    options.scale_down_gpu_utilization_threshold = ours
        .gpu_utilization
        .unwrap_or(defaults.scale_down_gpu_utilization_threshold);
    (options.scale_down_unneeded_time, options.scale_down_unneeded_duration) = time(
        ours.unneeded,
        defaults.scale_down_unneeded_time,
        defaults.scale_down_unneeded_duration,
    );
    (options.scale_down_unready_time, options.scale_down_unready_duration) = time(
        ours.unready,
        defaults.scale_down_unready_time,
        defaults.scale_down_unready_duration,
    );
    (options.max_node_provision_time, options.max_node_provision_duration) = time(
        ours.provision,
        defaults.max_node_provision_time,
        defaults.max_node_provision_duration,
    );
    options
}

/// The length of a pricing period, given in the new fields or the old. One hour if it is in neither.
pub fn hours(new: [Option<Timestamp>; 2], old: [Option<Timestamp>; 2]) -> f64 {
    let length =
        |[start, end]: [Option<Timestamp>; 2]| end?.seconds.checked_sub(start?.seconds).filter(|seconds| *seconds > 0);
    length(new)
        .or(length(old))
        .map_or(1.0, |seconds| seconds as f64 / 3600.0)
}

/// A `grpc-timeout` header, such as `19999m`.
pub fn timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}

pub fn internal(error: tokio::task::JoinError) -> Status {
    Status::internal(error.to_string())
}

pub fn status(error: WriteError) -> Status {
    let message = error.to_string();
    match error {
        WriteError::UnknownGroup(_) => Status::not_found(message),
        WriteError::NoRoom(_) => Status::resource_exhausted(message),
        WriteError::Refused(_) => Status::failed_precondition(message),
        WriteError::Api(_) => Status::unavailable(message),
    }
}
