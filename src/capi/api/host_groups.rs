//! Makes, updates and deletes the objects of host groups. Any of it can be cut short, and done again.
//!
//! The machine template is made first and deleted last. We watch that kind, so whatever is left over can be found
//! from it, even a bootstrap template of a kind that we do not watch.

use kube::core::{
    Request,
    params::{DeleteParams, GetParams, Patch, PostParams, Preconditions},
};
use serde_json::{Value, json};

use super::{Api, Scope, create, decode, patch_params, with_write_timeout};
use crate::{
    capi::{
        copies::{self, BootstrapKind, Originals},
        resources::Resource,
    },
    model::{
        base::{
            ids::{Digest, ObjectKey},
            labels::Labels,
        },
        observed::{
            inventory::{Kind, Object},
            objects::{Machine, MachineDeployment, TOPOLOGY_FINALIZER},
            pool::{Extent, POOL_LABEL, PoolTie},
        },
        resolve::pools::drafts::Draft,
    },
    ports::ApiError,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupWrite {
    Made,
    Updated,
    Unchanged,
}

/// The objects of one kind in our namespace, as JSON.
struct Objects<'a> {
    api: &'a Api,
    collection: Request,
    /// For a kind that may hold secrets: what to call it in errors, in place of what the server says.
    secret_kind: Option<String>,
}

impl Objects<'_> {
    async fn send(&self, request: super::HttpRequest) -> Result<Value, ApiError> {
        let method = request.method().clone();
        let reply = self.api.send(Kind::MachineDeployment, request).await;
        let Some(kind) = &self.secret_kind else {
            return decode(&reply?);
        };
        // A webhook's refusal can quote the whole object.
        let what = format!("the {method} of a {kind}");
        match reply {
            Ok(body) => decode(&body),
            Err(ApiError::Forbidden(_)) => Err(ApiError::Forbidden(format!("{what} is forbidden"))),
            Err(ApiError::Rejected(_)) => Err(ApiError::Rejected(format!(
                "{what} was refused; its provider's log may say why"
            ))),
            Err(ApiError::Unknown(_)) => Err(ApiError::Unknown(format!("{what} failed"))),
            Err(other) => Err(other),
        }
    }

    async fn get(&self, name: &str) -> Result<Value, ApiError> {
        self.send(self.collection.get(name, &GetParams::default())?).await
    }

    async fn find(&self, name: &str) -> Result<Option<Value>, ApiError> {
        match self.get(name).await {
            Err(ApiError::NotFound(_)) => Ok(None),
            found => found.map(Some),
        }
    }

    /// The copy that we made for a draft, if there is one. Anything else of that name is an error.
    async fn find_copy(&self, originals: &Originals, draft: &Draft) -> Result<Option<Value>, ApiError> {
        match self.find(&draft.name).await? {
            Some(found) if !originals.is_copy(&found, draft) => {
                let kind = found["kind"].as_str().unwrap_or_default();
                Err(ApiError::Rejected(format!(
                    "a {kind} that we did not make is named {}",
                    draft.name
                )))
            }
            Some(found) if !found["metadata"]["deletionTimestamp"].is_null() => {
                Err(ApiError::Conflict(format!("{} is still being deleted", draft.name)))
            }
            found => Ok(found),
        }
    }

    async fn create(&self, object: &Value) -> Result<(), ApiError> {
        self.send(with_write_timeout(create(&self.collection, object)?)?)
            .await
            .map(drop)
    }

    /// Conditional on the version of `current`. Returns whether there was anything to change.
    async fn update(&self, name: &str, current: &Value, wanted: &Value) -> Result<bool, ApiError> {
        let Some(mut patch) = copies::merge_patch(current, wanted) else {
            return Ok(false);
        };
        copies::object_at(&mut patch, &["metadata"])["resourceVersion"] =
            current["metadata"]["resourceVersion"].clone();
        let request = self.collection.patch(name, &patch_params(), &Patch::Merge(patch))?;
        self.send(with_write_timeout(request)?).await.map(|_| true)
    }

    /// Gives a template the spec of `wanted`. Returns whether there was anything to change.
    ///
    /// Some providers, such as Talos's, refuse any change to one. It is then made anew under its name, which rolls nothing.
    async fn update_spec(&self, name: &str, current: &Value, wanted: &Value) -> Result<bool, ApiError> {
        let mut updated = current.clone();
        copies::object_at(&mut updated, &[])["spec"] = wanted["spec"].clone();
        match self.update(name, current, &updated).await {
            Err(ApiError::Rejected(_)) => {}
            result => return result,
        }
        // The new spec itself may be what is refused. Admission comes first, so a taken name means that it is not.
        let dry_run = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        match self
            .send(self.collection.create(&dry_run, wanted.to_string().into())?)
            .await
        {
            Ok(_) | Err(ApiError::Conflict(_)) => {}
            Err(error) => return Err(error),
        }
        self.delete_copy(name, current).await?;
        self.create(wanted).await.map(|()| true)
    }

    /// Leaves alone an object that we did not make.
    async fn delete_copy(&self, name: &str, current: &Value) -> Result<(), ApiError> {
        let metadata = &current["metadata"];
        if !copies::is_ours(current) {
            return Ok(());
        }
        let uid = metadata["uid"].as_str().map(String::from);
        let params = DeleteParams::default().preconditions(Preconditions {
            uid,
            resource_version: None,
        });
        match self
            .send(with_write_timeout(self.collection.delete(name, &params)?)?)
            .await
        {
            Ok(_) | Err(ApiError::NotFound(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

impl Api {
    fn objects(&self, kind: Kind) -> Objects<'_> {
        Objects {
            api: self,
            collection: self.collection(kind, Some(&self.namespace)),
            secret_kind: kind.is_bootstrap_template().then(|| "bootstrap template".to_owned()),
        }
    }

    /// A kind that we watch is read at the watch's version, so that both give the same digest.
    async fn bootstrap_templates(&self, wanted: &BootstrapKind) -> Result<Objects<'_>, ApiError> {
        let is_watched = |kind: &Kind| Resource::of(*kind).group == wanted.group && self.versions().contains_key(kind);
        let collection = match Kind::of_bootstrap_template(&wanted.kind).filter(is_watched) {
            Some(kind) => self.collection(kind, Some(&self.namespace)),
            None => {
                self.discover_collection(&wanted.group, &wanted.kind, Some(&self.namespace))
                    .await?
            }
        };
        Ok(Objects {
            api: self,
            collection,
            secret_kind: Some(wanted.kind.clone()),
        })
    }

    /// The source as it is now, if it would still give the drafts that were made of it.
    async fn unchanged_source(&self, source: &MachineDeployment) -> Result<Value, ApiError> {
        let raw = self.get_raw(Kind::MachineDeployment, &source.meta.key).await?;
        let is_unchanged = |now: &MachineDeployment| {
            now.pool_tie() == Some(PoolTie::Source) && now.template_spec == source.template_spec && !now.paused
        };
        match self.parser.parse(Kind::MachineDeployment, &raw) {
            Object::MachineDeployment(now) if is_unchanged(&now) => Ok(raw),
            _ => Err(ApiError::Conflict("the pool's source has changed".to_owned())),
        }
    }

    /// The source's bootstrap template, and where its copies go.
    async fn bootstrap_of(&self, source: &Value) -> Result<Option<(Objects<'_>, Value)>, ApiError> {
        let Some(kind) = BootstrapKind::of(source) else {
            return Ok(None);
        };
        let name = source["spec"]["template"]["spec"]["bootstrap"]["configRef"]["name"]
            .as_str()
            .unwrap_or_default();
        let read = async {
            let templates = self.bootstrap_templates(&kind).await?;
            let original = templates.get(name).await?;
            Ok(Some((templates, original)))
        };
        match read.await {
            Err(ApiError::NotFound(_)) => Err(ApiError::Rejected(format!("there is no {} {name}", kind.kind))),
            read => read,
        }
    }

    /// Makes whatever is missing of a host group, and brings the rest in step with its source.
    pub async fn write_group(&self, source: &MachineDeployment, draft: &Draft) -> Result<GroupWrite, ApiError> {
        let deployments = self.objects(Kind::MachineDeployment);
        let machine_templates = self.objects(Kind::ProxmoxMachineTemplate);

        // Everything is read before anything is written, so that a missing right or a taken name leaves nothing behind.
        let deployment = self.unchanged_source(source).await?;
        let template_name = source
            .template_spec
            .infrastructure
            .as_ref()
            .map_or("", |reference| &reference.key.name);
        let machine_template = machine_templates.get(template_name).await?;
        let (bootstrap_templates, bootstrap_template) = self.bootstrap_of(&deployment).await?.unzip();
        let originals = Originals {
            deployment,
            machine_template,
            bootstrap_template,
        };
        for kind in originals.converted_kinds() {
            if self.follow_upgrade(kind).await? {
                return Err(ApiError::Conflict("a newer API version is served".to_owned()));
            }
        }
        let group = deployments.find_copy(&originals, draft).await?;
        let has_machine_template = machine_templates.find_copy(&originals, draft).await?.is_some();
        let bootstrap_copy = match &bootstrap_templates {
            Some(templates) => templates.find_copy(&originals, draft).await?,
            None => None,
        };

        let mut has_changed = !has_machine_template;
        if !has_machine_template {
            machine_templates.create(&originals.machine_template_for(draft)).await?;
        }
        if let Some((templates, wanted)) = bootstrap_templates.zip(originals.bootstrap_template_for(draft)) {
            let written = match bootstrap_copy {
                Some(current) => templates.update_spec(&draft.name, &current, &wanted).await,
                None => templates.create(&wanted).await.map(|()| true),
            };
            // Labels, taints and timeouts do not depend on it.
            if let (Err(_), Some(group)) = (&written, &group) {
                let wanted = copies::passed_on(&originals.deployment, group, Extent::All);
                deployments.update(&draft.name, group, &wanted).await?;
            }
            has_changed |= written?;
        }
        let Some(group) = group else {
            deployments.create(&originals.deployment_for(draft)).await?;
            return Ok(GroupWrite::Made);
        };
        has_changed |= deployments
            .update(&draft.name, &group, &originals.in_step(&group, draft))
            .await?;
        Ok(if has_changed {
            GroupWrite::Updated
        } else {
            GroupWrite::Unchanged
        })
    }

    /// Of a host group that is gone. A machine template takes its bootstrap template with it.
    pub async fn delete_template(&self, kind: Kind, name: &str) -> Result<(), ApiError> {
        let of_its_kind = self.objects(kind);
        let Some(template) = of_its_kind.find(name).await? else {
            return Ok(());
        };
        if self.objects(Kind::MachineDeployment).find(name).await?.is_some() {
            return Err(ApiError::Conflict(format!("{name} has been made again")));
        }
        if let Some(kind) = BootstrapKind::beside(&template) {
            match self.bootstrap_templates(&kind).await {
                Ok(templates) => {
                    if let Some(copy) = templates.find(name).await? {
                        templates.delete_copy(name, &copy).await?;
                    }
                }
                // The kind is gone, and its objects with it.
                Err(ApiError::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        of_its_kind.delete_copy(name, &template).await
    }

    /// The MachineDeployments that are labelled as a pool's. Its source is not.
    pub async fn list_groups(&self, pool: &str) -> Result<Vec<Object>, ApiError> {
        let selector = format!("{POOL_LABEL}={pool}");

        Ok(self
            .list_all(Kind::MachineDeployment, Scope::Own, Some(selector))
            .await?
            .objects)
    }

    /// Brings only a host group's MachineDeployment in step.
    pub async fn pass_on(
        &self,
        source: &MachineDeployment,
        group: &ObjectKey,
        extent: Extent,
    ) -> Result<GroupWrite, ApiError> {
        let deployments = self.objects(Kind::MachineDeployment);
        let source = self.unchanged_source(source).await?;
        let current = deployments.get(&group.name).await?;
        let wanted = copies::passed_on(&source, &current, extent);
        let has_changed = copies::is_ours(&current) && deployments.update(&group.name, &current, &wanted).await?;
        Ok(if has_changed {
            GroupWrite::Updated
        } else {
            GroupWrite::Unchanged
        })
    }

    /// Changes only what makes a host group's MachineSet adoptable by its source or a sibling.
    pub async fn shield(&self, source: &ObjectKey, group: &ObjectKey) -> Result<GroupWrite, ApiError> {
        let deployments = self.objects(Kind::MachineDeployment);
        let current = deployments.get(&group.name).await?;
        let mut wanted = current.clone();
        copies::shield(&mut wanted, &deployments.find(&source.name).await?.unwrap_or_default());
        let has_changed = copies::is_ours(&current) && deployments.update(&group.name, &current, &wanted).await?;
        Ok(if has_changed {
            GroupWrite::Updated
        } else {
            GroupWrite::Unchanged
        })
    }

    /// Makes these labels ours on a host group's Machine, so that they outlast their removal from its template.
    ///
    /// Only an apply shares a field that already has the value. The UID keeps it from making a Machine that is gone.
    pub async fn label(&self, machine: &Machine, labels: &Labels) -> Result<(), ApiError> {
        let name = machine.meta.name();
        let applied = json!({
            "apiVersion": self.api_version(Kind::Machine),
            "kind": "Machine",
            "metadata": {"name": name, "uid": machine.meta.uid, "labels": labels},
        });
        let machines = self.objects(Kind::Machine);
        let request = machines
            .collection
            .patch(name, &patch_params().force(), &Patch::Apply(applied))?;
        machines.send(with_write_timeout(request)?).await.map(drop)
    }

    /// Takes a topology's finalizer off a host group's MachineSet.
    pub async fn unfinalize(&self, set: &ObjectKey) -> Result<(), ApiError> {
        let sets = self.objects(Kind::MachineSet);
        let current = sets.get(&set.name).await?;
        let mut wanted = current.clone();
        if let Some(finalizers) = wanted.pointer_mut("/metadata/finalizers").and_then(Value::as_array_mut) {
            finalizers.retain(|name| name != TOPOLOGY_FINALIZER);
        }
        sets.update(&set.name, &current, &wanted).await.map(drop)
    }

    /// Conditional on the version of the object passed in.
    pub async fn delete_group(&self, group: &MachineDeployment) -> Result<(), ApiError> {
        self.delete_if_unchanged(Kind::MachineDeployment, &group.meta).await
    }

    /// Of the source's bootstrap template, whatever its kind.
    pub async fn bootstrap_digest(&self, source: &MachineDeployment) -> Result<Option<Digest>, ApiError> {
        let bootstrap = self.bootstrap_of(&self.unchanged_source(source).await?).await?;
        Ok(bootstrap.map(|(_, template)| copies::digest(&template["spec"])))
    }
}
