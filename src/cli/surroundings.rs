//! What a kubeconfig alone tells a command: which Clusters there are, and where their providers run.

use std::{collections::BTreeSet, sync::Arc};

use futures::future::join;

use super::{Usage, settings::Target};
use crate::{
    capi::{Api, Connection, ProviderPod},
    model::{base::ids::ObjectKey, observed::policy::Policy},
    ports::ApiError,
};

pub struct Surroundings {
    pub connection: Arc<Connection>,
    /// With the operator's own rights.
    pub api: Api,
    /// The Clusters that we may list, and those that a provider's pod names.
    pub clusters: BTreeSet<ObjectKey>,
    pub pods: Vec<ProviderPod>,
    pub why_no_clusters: Option<ApiError>,
    /// If this is set, there may be providers that `pods` lacks.
    pub why_no_pods: Option<ApiError>,
}

impl Surroundings {
    pub async fn look(target: &Target) -> anyhow::Result<Self> {
        let connection = Connection::open(target.kubeconfig.clone(), target.context.clone(), Arc::new(|_, _| {}));
        let connection = Arc::new(connection.await?);
        let namespace = target.namespace.clone().unwrap_or_else(|| connection.namespace());
        let api = Api::new(connection.clone(), connection.clone(), &Policy::new("", &namespace));

        let ((clusters, why_no_clusters), (pods, why_no_pods)) = join(
            widest(&namespace, async |namespace| api.proxmox_clusters(namespace).await),
            widest(&namespace, async |namespace| api.provider_pods(namespace).await),
        )
        .await;
        let named_by_pods = pods.iter().filter_map(|pod| pod.cluster.clone());
        Ok(Self {
            clusters: clusters.into_iter().chain(named_by_pods).collect(),
            connection,
            api,
            pods,
            why_no_clusters,
            why_no_pods,
        })
    }

    pub fn cluster(&self, target: &Target) -> anyhow::Result<ObjectKey> {
        match (
            choose(&self.clusters, target, &self.connection.namespace()),
            &self.why_no_clusters,
        ) {
            (Err(_), Some(why)) if self.clusters.is_empty() => {
                anyhow::bail!(
                    "cannot list the Clusters: {why}; check --kubeconfig and --context, or give --cluster-name"
                )
            }
            (chosen, _) => Ok(chosen?),
        }
    }

    pub fn pods_of(&self, cluster: &ObjectKey) -> impl Iterator<Item = &ProviderPod> {
        self.pods
            .iter()
            .filter(move |pod| pod.cluster.as_ref() == Some(cluster))
    }

    /// Where a cluster's provider watches the hosts' states, if its pod says.
    pub fn shared_namespace_of(&self, cluster: &ObjectKey) -> Option<String> {
        self.pods_of(cluster).find_map(|pod| pod.shared_namespace.clone())
    }
}

/// Lists every namespace, or one if that is all that we may. With why the list may be short.
async fn widest<T>(
    namespace: &str,
    list: impl AsyncFn(Option<&str>) -> Result<Vec<T>, ApiError>,
) -> (Vec<T>, Option<ApiError>) {
    match list(None).await {
        Ok(all) => (all, None),
        Err(why @ ApiError::Forbidden(_)) => (list(Some(namespace)).await.unwrap_or_default(), Some(why)),
        Err(why) => (Vec::new(), Some(why)),
    }
}

/// A name that no known Cluster has is taken as it is. Whoever then reads it says what is wrong.
fn choose(known: &BTreeSet<ObjectKey>, target: &Target, context_namespace: &str) -> Result<ObjectKey, Usage> {
    let is_in = |cluster: &ObjectKey, namespace: &str| cluster.namespace.as_deref() == Some(namespace);
    let has_the_name = |cluster: &&ObjectKey| target.name.as_deref().is_none_or(|name| *cluster.name == *name);
    let mut found = Vec::from_iter(known.iter().filter(has_the_name));
    let namespace = target.namespace.as_deref().unwrap_or(context_namespace);
    if target.namespace.is_some() || found.iter().any(|cluster| is_in(cluster, namespace)) {
        found.retain(|cluster| is_in(cluster, namespace));
    }

    let list = |clusters: Vec<&ObjectKey>| Vec::from_iter(clusters.iter().map(ToString::to_string)).join(", ");
    match (found.as_slice(), &target.name) {
        ([only], _) => Ok((*only).clone()),
        ([], Some(name)) => Ok(ObjectKey::namespaced(namespace, name)),
        ([], None) if known.is_empty() => Err(Usage(
            "there is no Cluster on Proxmox here; point --context at the management cluster, or give --cluster-name"
                .to_owned(),
        )),
        ([], None) => Err(Usage(format!(
            "namespace {namespace} has no Cluster; the Clusters are: {}",
            list(known.iter().collect())
        ))),
        _ => Err(Usage(format!(
            "there are several Clusters: {}; choose one with --namespace and --cluster-name",
            list(found)
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cluster_is_chosen_as_kubectl_users_expect() {
        // The Clusters, the two flags, the context's namespace, and the choice or a phrase of the error.
        for (known, name, namespace, context, expected) in [
            ("prod/a", None, None, "default", "prod/a"),
            ("prod/a test/b", None, None, "test", "test/b"),
            (
                "prod/a test/b",
                None,
                None,
                "default",
                "several Clusters: prod/a, test/b",
            ),
            ("prod/a test/b", Some("a"), None, "test", "prod/a"),
            ("prod/a test/a", Some("a"), None, "test", "test/a"),
            ("prod/a test/a", Some("a"), None, "default", "several Clusters"),
            ("prod/a test/b", None, Some("prod"), "test", "prod/a"),
            (
                "prod/a",
                None,
                Some("kube-system"),
                "prod",
                "kube-system has no Cluster; the Clusters are: prod/a",
            ),
            ("", Some("a"), None, "prod", "prod/a"),
            ("", None, None, "prod", "no Cluster on Proxmox"),
        ] {
            let keys = known.split_whitespace().filter_map(|key| key.split_once('/'));
            let keys = keys
                .map(|(namespace, name)| ObjectKey::namespaced(namespace, name))
                .collect();
            let target = Target {
                name: name.map(String::from),
                namespace: namespace.map(String::from),
                ..Target::default()
            };
            match choose(&keys, &target, context) {
                Ok(chosen) => assert_eq!(chosen.to_string(), expected),
                Err(Usage(why)) => assert!(expected.contains(' ') && why.contains(expected), "{why}"),
            }
        }
    }
}
