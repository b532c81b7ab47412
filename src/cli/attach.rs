//! The `attach` command: the objects of a pool, for a cluster that Cluster API did not make.

use std::{fs, net::Ipv4Addr, path::PathBuf};

use anyhow::{Context, bail};
use clap::Args;

use super::{
    Usage,
    args::SourceArgs,
    output,
    settings::{self, Target},
    surroundings::Surroundings,
    values::flag,
};
use crate::{
    app::{
        Session, Settings,
        attach::{Addresses, ApiEndpoint, Draft, JoinFile, PveLogin, Request, Site, Wishes},
    },
    model::base::units::Bytes,
};

/// The names that follow from these must be labels' values, and PVE's too.
const LONGEST_NAME: usize = 40;

#[derive(Args)]
pub struct AttachArgs {
    /// The PVE template that workers are cloned from
    #[arg(long, value_name = "VMID")]
    template: u32,
    /// Static addresses for the workers, which nothing else uses
    #[arg(long, value_name = "FIRST-LAST/PREFIX")]
    addresses: Addresses,
    /// The workers' gateway
    #[arg(long, value_name = "ADDRESS")]
    gateway: Ipv4Addr,
    /// Their DNS servers [default: the gateway]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    dns: Vec<Ipv4Addr>,
    /// Where they reach the API server [default: as the cluster or the kubeconfig says]
    #[arg(long, value_name = "HOST:PORT")]
    endpoint: Option<ApiEndpoint>,
    /// The Secret that they join from. A new name replaces the workers [default: POOL-join-1, or none for kubeadm]
    #[arg(long, value_name = "NAME", value_parser = name)]
    join_secret: Option<String>,
    /// What is to go into that Secret: Talos's worker.yaml, or your own user-data
    #[arg(long, value_name = "FILE")]
    join_file: Option<PathBuf>,
    /// The pool's name [default: CLUSTER-workers]
    #[arg(long, value_name = "NAME", value_parser = name)]
    pool: Option<String>,
    /// The most workers [default: 10, if the addresses allow]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    max_size: Option<u32>,
    /// A worker's vCPUs [default: the template's]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=8192))]
    cpus: Option<u32>,
    /// Its memory [default: the template's]
    #[arg(long, value_name = "SIZE", value_parser = flag::<Bytes>)]
    memory: Option<Bytes>,
    /// Its boot disk [default: the template's, and at least 20Gi]
    #[arg(long, value_name = "SIZE", value_parser = flag::<Bytes>)]
    disk: Option<Bytes>,
    /// Its bridge or vnet [default: the template's]
    #[arg(long, value_name = "NAME")]
    bridge: Option<String>,
    /// Its VLAN [default: the template's, unless --bridge is given]
    #[arg(long, value_name = "TAG", value_parser = clap::value_parser!(u32).range(1..=4094))]
    vlan: Option<u32>,
}

fn name(text: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_valid =
        text.chars().all(is_allowed) && text.starts_with(|c: char| c.is_ascii_lowercase()) && !text.ends_with('-');
    if !is_valid || text.len() > LONGEST_NAME {
        return Err(format!(
            "a name has up to {LONGEST_NAME} lower-case letters, digits and dashes, and begins with a letter"
        ));
    }
    Ok(text.to_owned())
}

pub async fn run(args: AttachArgs, mut source: SourceArgs) -> anyhow::Result<()> {
    let file = settings::load(&source)?;
    let target = Target::new(&source, &file);
    let surroundings = Surroundings::look(&target).await?;
    if target.name.is_none() && surroundings.clusters.is_empty() {
        bail!(Usage(
            "name the cluster with --cluster-name and --namespace, as in the chart's values".to_owned()
        ));
    }
    let cluster = surroundings.cluster(&target)?;
    name(&cluster.name).map_err(|why| Usage(format!("--cluster-name will not do: {why}")))?;

    let read = |path: PathBuf| {
        let content =
            fs::read_to_string(&path).with_context(|| format!("cannot read --join-file {}", path.display()))?;
        anyhow::Ok(JoinFile {
            path,
            content: content.into(),
        })
    };
    source.cluster_name = Some(cluster.name.to_string());
    source.namespace = cluster.namespace.as_deref().map(String::from);
    let request = Request {
        pool: args.pool.unwrap_or_else(|| format!("{}-workers", cluster.name)),
        cluster,
        vm: Wishes {
            template: args.template,
            cpus: args.cpus,
            memory: args.memory,
            disk: args.disk,
            bridge: args.bridge,
            vlan: args.vlan,
        },
        addresses: args.addresses,
        gateway: args.gateway,
        dns_servers: args.dns,
        endpoint: args.endpoint,
        max_size: args.max_size,
        join_secret: args.join_secret,
        join_file: args.join_file.map(read).transpose()?,
    };
    let site = Site::survey(&surroundings.api, &request, surroundings.connection.server().as_deref()).await?;
    let draft = Draft::new(request, site).await?;

    let settings = Settings::for_hosts(source, file)?;
    let login = PveLogin {
        url: settings
            .pve
            .endpoints
            .first()
            .map(|endpoint| endpoint.root().to_owned()),
        ca_file: settings.pve.ca_file.clone(),
    };
    let mut session = Session::start(settings).await?;
    session.synced().await?;
    let attachment = draft.finish(&session.reader(), &login).await?;

    output::manifests(&attachment.objects)?;
    attachment.notes.iter().for_each(|line| output::note(line));
    Ok(())
}
