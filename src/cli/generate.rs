//! The `generate` command: a node group for each host that lacks one.

use anyhow::{Context, ensure};

use super::{
    args::AskArgs,
    output,
    sources::{self, Asking},
};
use crate::{
    app::questions::generate::{Generate, Source},
    capi::Api,
    model::{
        base::ids::ObjectKey,
        observed::{inventory::Kind, pool::POOL_HOSTS},
    },
};

pub async fn run(args: AskArgs, from: String, capacity_annotations: bool) -> anyhow::Result<()> {
    let mut asking = Asking::new(args)?;
    let mut source = sources::of_cluster(&mut asking).await?;
    let question = Generate {
        source: load(&asking.surroundings().await?.api, source.cluster(), &from).await?,
        from,
        capacity_annotations,
    };
    let generated = source.ask(question).await?;
    generated.notes.iter().for_each(|line| output::note(line));
    output::manifests(&generated.objects)
}

async fn load(api: &Api, cluster: &ObjectKey, name: &str) -> anyhow::Result<Source> {
    api.discover(Kind::MachineDeployment).await?;
    api.discover(Kind::ProxmoxMachineTemplate).await?;
    let key = cluster.sibling(name);
    let deployment = api
        .get_raw(Kind::MachineDeployment, &key)
        .await
        .context("cannot read the MachineDeployment given as --from")?;
    let cluster = &cluster.name;
    ensure!(
        deployment["spec"]["clusterName"] == **cluster,
        "{name} does not belong to cluster {cluster}; check --cluster-name"
    );
    ensure!(
        deployment["metadata"]["labels"]
            .get("topology.cluster.x-k8s.io/owned")
            .is_none(),
        "{name} is owned by a ClusterClass, which would not manage copies of it; make it a pool instead, with the \
         annotation {POOL_HOSTS} on its entry under the Cluster's spec.topology.workers"
    );
    ensure!(
        deployment["metadata"]["annotations"][POOL_HOSTS].is_null(),
        "{name} is a pool's source, and the provider makes its groups; see `pve-autoscaler status`"
    );
    let reference = &deployment["spec"]["template"]["spec"]["infrastructureRef"];
    ensure!(
        reference["kind"] == "ProxmoxMachineTemplate",
        "{name} does not use a ProxmoxMachineTemplate"
    );
    let template = api
        .get_raw(
            Kind::ProxmoxMachineTemplate,
            &key.sibling(reference["name"].as_str().unwrap_or_default()),
        )
        .await?;
    Ok(Source { deployment, template })
}
