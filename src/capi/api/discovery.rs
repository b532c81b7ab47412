//! Finds the version at which the server has a kind. Providers share API groups, and each serves its own versions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResource, APIResourceList};
use kube::core::{ApiResource, DynamicObject, GroupVersionKind, Request, Resource as _, params::GetParams};

use super::{Api, decode};
use crate::{capi::resources::Resource, model::observed::inventory::Kind, ports::ApiError};

impl Api {
    /// For a kind that we watch. Later requests use the best version that we can read.
    pub async fn discover(&self, kind: Kind) -> Result<(), ApiError> {
        let Resource {
            group,
            plural,
            versions,
            ..
        } = Resource::of(kind);
        let found = self
            .first_version_with(kind, group, versions, |served| served.name == plural)
            .await?;
        let missing = || format!("the server has no CRD {plural}.{group} at {}", versions.join(" or "));
        let (version, _) = found.ok_or_else(|| ApiError::NotFound(missing()))?;
        self.versions().insert(kind, version);
        Ok(())
    }

    /// After an upgrade of its provider the old version is still served, and silently lacks the new fields. So no
    /// error tells us to move on. Returns whether we now have.
    pub async fn follow_upgrade(&self, kind: Kind) -> Result<bool, ApiError> {
        let before = self.version(kind);
        if Resource::of(kind).versions.first() != Some(&before) {
            self.discover(kind).await?;
        }
        Ok(self.version(kind) != before)
    }

    /// For any other kind that an object refers to.
    pub(super) async fn discover_collection(
        &self,
        group: &str,
        kind: &str,
        namespace: Option<&str>,
    ) -> Result<Request, ApiError> {
        let request = Request::new("/apis").get(group, &GetParams::default())?;
        let served: APIGroup = decode(&self.send(Kind::Cluster, request).await?)?;
        let versions = Vec::from_iter(served.versions.iter().map(|served| served.version.as_str()));
        // A subresource, such as `machines/status`, has its object's kind.
        let is_it = |served: &APIResource| served.kind == kind && !served.name.contains('/');
        let found = self.first_version_with(Kind::Cluster, group, &versions, is_it).await?;
        let missing = || format!("the server has no kind {kind} in {group}");
        let (version, found) = found.ok_or_else(|| ApiError::NotFound(missing()))?;
        let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), &found.name);
        Ok(Request::new(DynamicObject::url_path(&resource, namespace)))
    }

    /// Asks the cluster that has the kind `beside`.
    async fn first_version_with<'a>(
        &self,
        beside: Kind,
        group: &str,
        versions: &[&'a str],
        is_wanted: impl Fn(&APIResource) -> bool,
    ) -> Result<Option<(&'a str, APIResource)>, ApiError> {
        // The core group, which has no name, is the one that is not under `/apis`.
        let path = if group.is_empty() {
            "/api".to_owned()
        } else {
            format!("/apis/{group}")
        };
        for &version in versions {
            let request = Request::new(&path).get(version, &GetParams::default())?;
            let listing: APIResourceList = match self.send(beside, request).await {
                Err(ApiError::NotFound(_)) => continue,
                reply => decode(&reply?)?,
            };
            if let Some(found) = listing.resources.into_iter().find(&is_wanted) {
                return Ok(Some((version, found)));
            }
        }
        Ok(None)
    }
}
