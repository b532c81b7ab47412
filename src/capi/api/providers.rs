//! What a command looks for in the management cluster: the Clusters, and the pods of their providers.

use k8s_openapi::api::{
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
    core::v1::{Container, Pod},
};
use kube::{ResourceExt, core::params::ListParams};
use serde_json::Value;

use super::{Api, collection_of, create, decode};
use crate::{
    model::{
        base::ids::ObjectKey,
        observed::{host_states::HOSTS_CONFIG_MAP, inventory::Kind},
    },
    ports::ApiError,
};

/// The chart's labels.
const SELECTOR: &str = "app.kubernetes.io/name=pve-autoscaler,app.kubernetes.io/component=provider";
const CONTAINER: &str = "provider";
const DEFAULT_HTTP_PORT: u16 = 8087;

#[derive(Clone, Debug, PartialEq)]
pub struct ProviderPod {
    pub key: ObjectKey,
    pub is_running: bool,
    pub http_port: u16,
    pub service_account: String,
    /// `None` if its flags and environment do not say, as when a configuration file does.
    pub cluster: Option<ObjectKey>,
    pub shared_namespace: Option<String>,
}

impl Api {
    /// With no namespace, of all.
    pub async fn provider_pods(&self, namespace: Option<&str>) -> Result<Vec<ProviderPod>, ApiError> {
        let mut pods = Vec::new();
        let params = ListParams::default().labels(SELECTOR);
        let keep = |pod: &Pod| pods.extend(ProviderPod::of(pod));
        self.for_each(Kind::Cluster, &collection_of::<Pod>(namespace), params, keep)
            .await?;
        Ok(pods)
    }

    /// The Clusters that are on any PVE. With no namespace, of all.
    pub async fn proxmox_clusters(&self, namespace: Option<&str>) -> Result<Vec<ObjectKey>, ApiError> {
        self.discover(Kind::Cluster).await?;
        let mut clusters = Vec::new();
        let keep = |cluster: &Value| {
            if cluster["spec"]["infrastructureRef"]["kind"] == "ProxmoxCluster" {
                clusters.push(self.parser.parse(Kind::Cluster, cluster).meta().key.clone());
            }
        };
        let collection = self.collection(Kind::Cluster, namespace);
        self.for_each(Kind::Cluster, &collection, ListParams::default(), keep)
            .await?;
        Ok(clusters)
    }

    /// Whether RBAC lets a provider see the hosts' states. `None` if we may not ask that.
    pub async fn may_watch_host_states(&self, pod: &ProviderPod, shared_namespace: &str) -> Option<bool> {
        let namespace = pod.key.namespace.as_ref()?;
        let review = SubjectAccessReview {
            spec: SubjectAccessReviewSpec {
                user: Some(format!("system:serviceaccount:{namespace}:{}", pod.service_account)),
                groups: Some(vec![
                    "system:authenticated".to_owned(),
                    "system:serviceaccounts".to_owned(),
                    format!("system:serviceaccounts:{namespace}"),
                ]),
                resource_attributes: Some(ResourceAttributes {
                    resource: Some("configmaps".to_owned()),
                    verb: Some("watch".to_owned()),
                    namespace: Some(shared_namespace.to_owned()),
                    name: Some(HOSTS_CONFIG_MAP.to_owned()),
                    ..Default::default()
                }),
                ..Default::default()
            },
            ..Default::default()
        };
        let request = create(&collection_of::<SubjectAccessReview>(None), &review).ok()?;
        let reply: SubjectAccessReview = decode(&self.send(Kind::Cluster, request).await.ok()?).ok()?;
        Some(reply.status?.allowed)
    }
}

impl ProviderPod {
    fn of(pod: &Pod) -> Option<Self> {
        let spec = pod.spec.as_ref()?;
        // As a native sidecar it is among the init containers.
        let mut containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let container = containers.find(|container| container.name == CONTAINER)?;
        let mut ports = container.ports.iter().flatten();
        let http = ports.find(|port| port.name.as_deref() == Some("http"));

        let namespace = setting(container, "namespace").unwrap_or("default");
        let cluster = setting(container, "cluster-name").map(|name| ObjectKey::namespaced(namespace, name));
        let cluster = cluster.filter(ObjectKey::is_well_formed);
        let shared_namespace = setting(container, "shared-namespace").or(cluster.as_ref().map(|_| namespace));
        Some(Self {
            key: ObjectKey::namespaced(&pod.namespace()?, &pod.name_any()),
            is_running: pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Running"),
            http_port: http.map_or(Some(DEFAULT_HTTP_PORT), |port| port.container_port.try_into().ok())?,
            service_account: spec
                .service_account_name
                .clone()
                .unwrap_or_else(|| "default".to_owned()),
            cluster,
            shared_namespace: shared_namespace.map(String::from),
        })
    }
}

/// The value of a flag, or else of its variable.
fn setting<'a>(container: &'a Container, flag: &str) -> Option<&'a str> {
    let args = container.args.as_deref().unwrap_or_default();
    let long = format!("--{flag}");
    let joined = args.iter().find_map(|arg| arg.strip_prefix(&long)?.strip_prefix('='));
    let apart = args.iter().skip_while(|arg| **arg != long).nth(1);

    let name = format!("PVE_AUTOSCALER_{}", flag.to_uppercase().replace('-', "_"));
    let variable = container.env.iter().flatten().find(|variable| variable.name == name);
    let of_variable = variable.and_then(|variable| variable.value.as_deref());
    joined
        .or(apart.map(String::as_str))
        .or(of_variable)
        .filter(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_says_whose_provider_it_is_and_where_it_watches() {
        let name = json!([{"name": "PVE_AUTOSCALER_CLUSTER_NAME", "value": "b"}]);
        for (args, env, expected) in [
            (
                json!(["--cluster-name=a", "--namespace=prod"]),
                &name,
                Some(("prod/a", "prod")),
            ),
            (
                json!(["--namespace", "prod", "--shared-namespace", "hosts"]),
                &name,
                Some(("prod/b", "hosts")),
            ),
            (json!([]), &name, Some(("default/b", "default"))),
            (json!(["--config=config.yaml"]), &json!([]), None),
            (json!(["--cluster-name=a", "--namespace=$(NAMESPACE)"]), &name, None),
        ] {
            let spec = json!({"initContainers": [{"name": "provider", "args": args, "env": env}]});
            let pod = json!({"metadata": {"namespace": "system", "name": "provider"}, "spec": spec});
            let pod = ProviderPod::of(&serde_json::from_value(pod).unwrap()).unwrap();
            let found = pod.cluster.map(|key| key.to_string()).zip(pod.shared_namespace);
            assert_eq!(
                found.as_ref().map(|(a, b)| (a.as_str(), b.as_str())),
                expected,
                "{args}"
            );
        }
    }
}
