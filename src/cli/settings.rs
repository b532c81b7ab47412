//! Flags, then the environment, then the configuration file, then the defaults.

use std::{
    env,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use super::{
    Usage,
    args::{LogFormat, ServerArgs, SourceArgs},
    config::{Config, OnStale},
};
use crate::{
    app::{ServerSettings, Settings},
    grpc::{Address, TlsFiles},
    model::{
        base::{ids::ObjectKey, labels::items},
        observed::policy::Policy,
    },
    pve::{Access, Endpoint},
};

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

pub fn load(args: &SourceArgs) -> anyhow::Result<Config> {
    args.config
        .as_deref()
        .map_or_else(|| Ok(Config::default()), Config::load)
}

/// What the operator has said of which cluster is meant. A command finds out the rest.
#[derive(Clone, Default)]
pub struct Target {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub name: Option<String>,
    pub namespace: Option<String>,
    pub shared_namespace: Option<String>,
}

impl Target {
    pub fn new(args: &SourceArgs, file: &Config) -> Self {
        let given =
            |flag: &Option<String>, key: &Option<String>| flag.clone().or(key.clone()).filter(|text| !text.is_empty());
        Self {
            kubeconfig: args.kubeconfig.clone().or(file.kubeconfig.0.clone()),
            context: given(&args.context, &None),
            name: given(&args.cluster_name, &file.cluster_name.0),
            namespace: given(&args.namespace, &file.namespace.0),
            shared_namespace: given(&args.shared_namespace, &file.shared_namespace.0),
        }
    }
}

/// Providers that each went by their own namespace would never meet, and nothing would show it.
fn require_shared_namespace(args: &SourceArgs, file: &Config) -> Result<(), Usage> {
    let sees_all = args.all_namespaces.or(file.all_namespaces.0) == Some(true);
    let shared = args.shared_namespace.as_ref().or(file.shared_namespace.0.as_ref());
    if sees_all && shared.is_none_or(String::is_empty) {
        let message = "--all-namespaces needs --shared-namespace; name the same one for every cluster";
        return Err(Usage(message.to_owned()));
    }
    Ok(())
}

impl Settings {
    /// For a command about one cluster.
    pub fn for_reading(args: SourceArgs, file: Config) -> anyhow::Result<Self> {
        let mut settings = Self::merge(args, file)?;
        settings.policy.read_all_hosts = true;
        Ok(settings)
    }

    /// For a command about the hosts. It needs no cluster's name, and looks at every namespace unless it is told not to.
    pub fn for_hosts(mut args: SourceArgs, file: Config) -> anyhow::Result<Self> {
        args.all_namespaces = args.all_namespaces.or(Some(true));
        let mut settings = Self::merge_for_any_cluster(args, file)?;
        settings.policy.read_all_hosts = true;
        settings.policy.every_cluster = true;
        Ok(settings)
    }

    pub fn for_server(args: SourceArgs, server: ServerArgs) -> anyhow::Result<(Self, ServerSettings, LogFormat)> {
        let mut file = load(&args)?;
        require_shared_namespace(&args, &file)?;
        let dry_run = server.dry_run.or(file.dry_run.0).unwrap_or(false);
        let sets_provider_id = server.set_provider_id.or(file.set_provider_id.0).unwrap_or(true);
        let log_format = server.log_format.or(file.log_format.0).unwrap_or_default();
        let server = ServerSettings::merge(server, &mut file)?;
        let mut settings = Self::merge(args, file)?;
        settings.policy.dry_run = dry_run;
        settings.policy.sets_provider_id = sets_provider_id;
        Ok((settings, server, log_format))
    }

    pub(super) fn merge(args: SourceArgs, file: Config) -> Result<Self, Usage> {
        let cluster = args.cluster_name.as_ref().or(file.cluster_name.0.as_ref());
        if cluster.is_none_or(String::is_empty) {
            return Err(Usage(
                "no cluster is named; set --cluster-name to the Cluster API cluster".to_owned(),
            ));
        }
        Self::merge_for_any_cluster(args, file)
    }

    fn merge_for_any_cluster(args: SourceArgs, file: Config) -> Result<Self, Usage> {
        let target = Target::new(&args, &file);
        let pve = file.pve.unwrap_or_default();
        let cluster = target.name.unwrap_or_default();
        let mut policy = Policy::new(&cluster, target.namespace.as_deref().unwrap_or("default"));
        policy.all_namespaces = args.all_namespaces.or(file.all_namespaces.0).unwrap_or(false);
        policy.shared_namespace = target.shared_namespace.unwrap_or(policy.shared_namespace);
        policy.selector = args.group_selector.or(file.group_selector.0).unwrap_or_default();
        policy.region = args.region.or(file.region.0).filter(|region| !region.is_empty());
        policy.startup_taints = file.startup_taints.0;
        policy.max_age = args.pve_max_age.or(pve.max_age.0).unwrap_or(policy.max_age);
        let replacement_timeout = args.replacement_timeout.or(file.replacement_timeout.0);
        policy.replacement_timeout = replacement_timeout.unwrap_or(policy.replacement_timeout);
        policy.allow_stale = pve.on_stale.0 == Some(OnStale::Allow);
        policy.divide_budgets = file.divide_budgets.0.unwrap_or(policy.divide_budgets);
        policy.spare_addresses = file.spare_addresses.0.unwrap_or(policy.spare_addresses);
        let unready = &mut policy.unready_limit;
        unready.count = args
            .ok_total_unready_count
            .or(file.ok_total_unready_count.0)
            .unwrap_or(unready.count);
        let percentage = args
            .max_total_unready_percentage
            .or(file.max_total_unready_percentage.0);
        unready.percent = percentage.map_or(unready.percent, |percentage| percentage.0);
        policy.defaults = file.defaults.unwrap_or_default().over(&policy.defaults);
        policy.defaults.memory_reserve = args.memory_reserve.unwrap_or(policy.defaults.memory_reserve);
        let hosts = file.hosts.into_iter().flatten();
        policy.hosts = hosts
            .map(|(name, host)| (name, host.unwrap_or_default().over(&policy.defaults)))
            .collect();

        let poll_interval = args
            .pve_poll_interval
            .or(pve.poll_interval.0)
            .unwrap_or(Duration::from_secs(10));
        if policy.max_age < poll_interval * 3 / 2 {
            let max_age = policy.max_age;
            return Err(Usage(format!(
                "readings would go stale between polls; make --pve-max-age ({max_age:?}) at least 1.5 times --pve-poll-interval ({poll_interval:?})"
            )));
        }
        let urls = if args.pve_url.is_empty() {
            variable("PROXMOX_URL").unwrap_or_default()
        } else {
            args.pve_url.join(",")
        };
        let endpoints: Vec<Endpoint> = items(&urls)
            .map(str::parse)
            .collect::<Result<_, &str>>()
            .map_err(|why| Usage(why.to_owned()))?;
        Ok(Self {
            policy,
            kubeconfig: target.kubeconfig,
            context: target.context,
            workload_kubeconfig: args.workload_kubeconfig.or(file.workload_kubeconfig.0),
            watch_timeout: args
                .watch_timeout
                .or(file.watch_timeout.0)
                .unwrap_or(Duration::from_secs(30)),
            autoscaler_status: args
                .autoscaler_status
                .or(file.autoscaler_status.0)
                .unwrap_or_else(|| ObjectKey::namespaced("kube-system", "cluster-autoscaler-status")),
            poll_interval,
            pve: Access {
                endpoints: if endpoints.is_empty() { pve.url.0 } else { endpoints },
                token: variable("PROXMOX_TOKEN")
                    .map(Into::into)
                    .zip(variable("PROXMOX_SECRET").map(Into::into)),
                credentials_dir: args.pve_credentials_dir.or(pve.credentials_dir.0),
                ca_file: args.pve_ca_file.or(pve.ca_file.0),
                fingerprints: if args.pve_fingerprint.is_empty() {
                    pve.fingerprint.0
                } else {
                    args.pve_fingerprint
                },
                server_name: args.pve_server_name.or(pve.server_name.0),
                insecure: args.pve_insecure.or(pve.insecure.0).unwrap_or(false),
            },
        })
    }
}

impl ServerSettings {
    fn merge(args: ServerArgs, file: &mut Config) -> Result<Self, Usage> {
        let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let grpc_listen = args
            .grpc_listen
            .or(file.grpc_listen.0.take())
            .unwrap_or(Address::Tcp(loopback(8086)));
        let insecure = args.insecure_grpc.or(file.insecure_grpc.0).unwrap_or(false);
        let cert = args.tls_cert.or(file.tls_cert.0.take());
        let key = args.tls_key.or(file.tls_key.0.take());
        let tls = match (cert, key, args.tls_client_ca.or(file.tls_client_ca.0.take())) {
            (Some(cert), Some(key), Some(client_ca)) => Some(TlsFiles { cert, key, client_ca }),
            (None, None, None) if insecure || grpc_listen.is_local() => None,
            (None, None, None) => {
                return Err(Usage(format!(
                    "anybody who reaches {grpc_listen} could remove nodes; set --tls-cert, --tls-key and --tls-client-ca, or --insecure-grpc"
                )));
            }
            _ => {
                return Err(Usage(
                    "TLS needs all of --tls-cert, --tls-key and --tls-client-ca".to_owned(),
                ));
            }
        };
        Ok(Self {
            grpc_listen,
            tls,
            http_listen: args.http_listen.or(file.http_listen.0).unwrap_or(loopback(8087)),
            public_status: args.public_status.or(file.public_status.0).unwrap_or(false),
        })
    }
}
