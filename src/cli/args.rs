//! The command line. Defaults live in `settings`, since the configuration file comes before them.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::{Arg, Args, CommandFactory, Parser, Subcommand, ValueEnum};

use super::attach::AttachArgs;
use super::values::{Percentage, Setting, flag};
use crate::{
    grpc::Address,
    model::base::{ids::ObjectKey, selector::Selector, units::Bytes},
    pve::Fingerprint,
};

const WHERE: &str = "Which cluster";
const READING: &str = "Reading Kubernetes and PVE";

/// A cluster-autoscaler provider for Cluster API on Proxmox VE that scales by the hosts' live capacity.
#[derive(Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

impl Cli {
    /// With a kubeconfig, a command needs none of the flags for reading directly. So only `--help` has those.
    pub fn definition() -> clap::Command {
        let brief = |arg: Arg| {
            let is_for_reading = arg.get_help_heading() == Some(READING);
            arg.hide_short_help(is_for_reading).hide_env(!is_for_reading)
        };
        Self::command().mut_subcommands(|command| match command.get_name() {
            "serve" => command,
            _ => command.mut_args(brief),
        })
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve cluster-autoscaler's externalgrpc protocol
    #[command(after_help = "Example:\n  pve-autoscaler serve --cluster-name lab1 --pve-credentials-dir /etc/proxmox")]
    Serve {
        #[command(flatten)]
        server: ServerArgs,
        #[command(flatten)]
        source: SourceArgs,
    },
    /// Show the problems, the pending pods, the pools and the hosts
    #[command(
        after_help = "Examples:\n  pve-autoscaler status --watch\n  pve-autoscaler status workers",
        mut_arg("server", |arg| arg.env("PVE_AUTOSCALER_SERVER"))
    )]
    Status {
        #[command(flatten)]
        status: StatusArgs,
        #[command(flatten)]
        ask: AskArgs,
    },
    /// Check PVE, Kubernetes and each group, and say how to mend what is wrong
    #[command(after_help = "Example:\n  pve-autoscaler doctor --context management")]
    Doctor {
        /// Also list the checks that passed
        #[arg(long)]
        wide: bool,
        /// The format
        #[arg(short, long, value_enum, default_value_t)]
        output: Output,
        #[command(flatten)]
        ask: AskArgs,
    },
    /// Say why pods get no node
    #[command(after_help = "Examples:\n  pve-autoscaler why\n  pve-autoscaler why kube-system/coredns-0")]
    Why {
        /// POD or NAMESPACE/POD, in the workload cluster [default: every pending pod]
        pod: Option<String>,
        /// The format
        #[arg(short, long, value_enum, default_value_t)]
        output: Output,
        #[command(flatten)]
        ask: AskArgs,
    },
    /// Let no cluster make a VM on a host
    #[command(after_help = "Example:\n  pve-autoscaler cordon pve2")]
    Cordon {
        /// The PVE host to close
        host: String,
        #[command(flatten)]
        ask: AskArgs,
    },
    /// Replace every cluster's workers on a host with ones elsewhere, and say whether it may be rebooted
    #[command(after_help = "Example:\n  pve-autoscaler drain pve2 && ssh root@pve2 reboot")]
    Drain {
        #[command(flatten)]
        drain: DrainArgs,
        #[command(flatten)]
        ask: AskArgs,
    },
    /// End a host's cordon or drain
    #[command(after_help = "Example:\n  pve-autoscaler uncordon pve2")]
    Uncordon {
        /// The PVE host to open
        host: String,
        #[command(flatten)]
        ask: AskArgs,
    },
    /// Even a pool out over its hosts, once
    #[command(after_help = "Example:\n  pve-autoscaler rebalance --all")]
    Rebalance {
        /// The name of the pool's source
        #[arg(required_unless_present = "all")]
        pool: Option<String>,
        /// Every pool of the cluster
        #[arg(long, conflicts_with = "pool")]
        all: bool,
        #[command(flatten)]
        progress: ProgressArgs,
        #[command(flatten)]
        ask: AskArgs,
    },
    /// Say how many more workers fit, and whether a host's would fit on the rest
    #[command(after_help = "Example:\n  pve-autoscaler plan --memory 16Gi --without-host pve2")]
    Plan {
        /// For workers with this many vCPUs
        #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=8192))]
        cpus: Option<u32>,
        /// For workers with this much memory
        #[arg(long, value_name = "SIZE", value_parser = flag::<Bytes>)]
        memory: Option<Bytes>,
        /// As if this host were lost
        #[arg(long, value_name = "HOST")]
        without_host: Option<String>,
        /// The format
        #[arg(short, long, value_enum, default_value_t)]
        output: Output,
        #[command(flatten)]
        ask: AskArgs,
    },
    /// Print the objects that give a cluster without Cluster API a pool of workers
    #[command(
        after_help = "Example:\n  pve-autoscaler attach --template 9000 --addresses 192.0.2.100-192.0.2.139/24 --gateway 192.0.2.1 | kubectl apply -f -"
    )]
    Attach {
        #[command(flatten)]
        attach: AttachArgs,
        #[command(flatten)]
        source: SourceArgs,
    },
    /// Print a node group for each PVE host that has none like the given one
    #[command(after_help = "Example:\n  pve-autoscaler generate --from workers | kubectl apply -f -")]
    Generate {
        /// The MachineDeployment to copy
        #[arg(long, value_name = "MACHINEDEPLOYMENT")]
        from: String,
        /// Add the annotations that the built-in clusterapi provider needs to scale from zero
        #[arg(long)]
        capacity_annotations: bool,
        #[command(flatten)]
        ask: AskArgs,
    },
    /// Watch the provider scale a simulated lab
    #[cfg(feature = "lab")]
    #[command(after_help = "Example:\n  pve-autoscaler demo --keep")]
    Demo {
        /// Stay up afterwards, and print how to reach everything
        #[arg(long)]
        keep: bool,
    },
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(pve-autoscaler completions bash)")]
    Completions {
        /// The shell that is to read it
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// Whether it logs only errors. The others set up their own output.
    pub fn is_quiet(&self) -> bool {
        match self {
            Self::Serve { .. } => false,
            #[cfg(feature = "lab")]
            Self::Demo { .. } => false,
            _ => true,
        }
    }
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Output {
    #[default]
    Table,
    Json,
    Yaml,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl Setting for LogFormat {
    fn parse(text: &str) -> Result<Self, String> {
        ValueEnum::from_str(text, true).map_err(|_| format!("{text:?} is neither text nor json"))
    }
}

trait Switch {
    /// `--name`, or `--name=false` to overrule the environment or the file.
    fn switch(self, implied: &'static str) -> Self;
}

impl Switch for Arg {
    fn switch(self, implied: &'static str) -> Self {
        self.num_args(0..=1)
            .require_equals(true)
            .default_missing_value(implied)
            .value_name("BOOL")
            .value_parser(flag::<bool>)
    }
}

/// For a command whose work the providers do.
#[derive(Args, Clone, Copy)]
pub struct ProgressArgs {
    /// Only say what would be moved
    #[arg(long)]
    pub dry_run: bool,
    /// Return once it has begun
    #[arg(long, conflicts_with = "timeout")]
    pub no_wait: bool,
    /// Stop waiting after this long [default: once nothing has moved for 150s]
    #[arg(long, value_name = "DURATION", value_parser = flag::<Duration>)]
    pub timeout: Option<Duration>,
}

#[derive(Args)]
pub struct StatusArgs {
    /// Show this pool or group in full
    pub name: Option<String>,
    /// Show it again every two seconds
    #[arg(short, long)]
    pub watch: bool,
    /// Also list every group, and the recent decisions
    #[arg(long)]
    pub wide: bool,
    /// The format
    #[arg(short, long, value_enum, default_value_t)]
    pub output: Output,
}

#[derive(Args)]
pub struct DrainArgs {
    /// The PVE host to empty
    pub host: String,
    /// Begin even if not all its workers fit elsewhere. Those stay
    #[arg(long)]
    pub force: bool,
    /// Succeed though a worker cannot leave, a task runs or a quorum would go
    #[arg(long)]
    pub accept_downtime: bool,
    #[command(flatten)]
    pub progress: ProgressArgs,
    /// The format
    #[arg(short, long, value_enum, default_value_t)]
    pub output: Output,
}

/// Whom a command asks.
#[derive(Args)]
pub struct AskArgs {
    /// Read Kubernetes and PVE without a provider; --help lists the flags for that
    #[arg(long, help_heading = WHERE)]
    pub direct: bool,
    /// Ask the provider at this URL [default: found by its pod's labels]
    #[arg(long, value_name = "URL", hide_env_values = true, help_heading = WHERE)]
    pub server: Option<String>,
    #[command(flatten)]
    pub source: SourceArgs,
}

/// What to read, and how to judge it.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = READING)]
pub struct SourceArgs {
    /// The Cluster API cluster [default for a command: the only one]
    #[arg(long, value_name = "NAME", env = "PVE_AUTOSCALER_CLUSTER_NAME", help_heading = WHERE)]
    pub cluster_name: Option<String>,
    /// Its namespace [default for a command: the context's, or where it is]
    #[arg(short, long, env = "PVE_AUTOSCALER_NAMESPACE", help_heading = WHERE)]
    pub namespace: Option<String>,
    /// The kubeconfig's context for the management cluster
    #[arg(long, value_name = "NAME", env = "PVE_AUTOSCALER_CONTEXT", help_heading = WHERE)]
    pub context: Option<String>,
    /// A YAML configuration file. Flags and the environment win over it
    #[arg(long, value_name = "FILE", env = "PVE_AUTOSCALER_CONFIG")]
    pub config: Option<PathBuf>,
    /// Also count the clusters of every other namespace
    #[arg(short = 'A', long, switch = "true", env = "PVE_AUTOSCALER_ALL_NAMESPACES")]
    pub all_namespaces: Option<bool>,
    /// Where all clusters' providers find the host states and their claims [default: the cluster's namespace]
    #[arg(long, value_name = "NAMESPACE", env = "PVE_AUTOSCALER_SHARED_NAMESPACE")]
    pub shared_namespace: Option<String>,
    /// Scale only the MachineDeployments with these labels
    #[arg(long, value_name = "SELECTOR", env = "PVE_AUTOSCALER_GROUP_SELECTOR", value_parser = flag::<Selector>)]
    pub group_selector: Option<Selector>,
    /// The region label that the CCM gives Nodes [default: learnt from Nodes]
    #[arg(long, env = "PVE_AUTOSCALER_REGION")]
    pub region: Option<String>,
    /// For the management cluster [default: KUBECONFIG, ~/.kube/config, in-cluster]
    #[arg(long, value_name = "FILE", env = "PVE_AUTOSCALER_KUBECONFIG")]
    pub kubeconfig: Option<PathBuf>,
    /// For the cluster that has the Nodes [default: the management cluster]
    #[arg(long, value_name = "FILE", env = "PVE_AUTOSCALER_WORKLOAD_KUBECONFIG")]
    pub workload_kubeconfig: Option<PathBuf>,
    /// How often watches are renewed, which is how a dead one is noticed [default: 30s]
    #[arg(long, value_name = "DURATION", env = "PVE_AUTOSCALER_WATCH_TIMEOUT", value_parser = flag::<Duration>)]
    pub watch_timeout: Option<Duration>,

    /// How long the Machine that replaces another may take to become ready, before it is undone [default: 15m]
    #[arg(long, value_name = "DURATION", env = "PVE_AUTOSCALER_REPLACEMENT_TIMEOUT", value_parser = flag::<Duration>)]
    pub replacement_timeout: Option<Duration>,
    /// PVE's API; repeat it, or use commas, for failover [default: PROXMOX_URL]
    #[arg(
        long,
        value_name = "URL",
        value_delimiter = ',',
        env = "PVE_AUTOSCALER_PVE_URL",
        hide_env_values = true
    )]
    pub pve_url: Vec<String>,
    /// A mounted Secret with url, token, secret and root_ca [default: PROXMOX_TOKEN and PROXMOX_SECRET]
    #[arg(long, value_name = "DIR", env = "PVE_AUTOSCALER_PVE_CREDENTIALS_DIR")]
    pub pve_credentials_dir: Option<PathBuf>,
    /// The CA to trust for PVE [default: the system's]
    #[arg(long, value_name = "FILE", env = "PVE_AUTOSCALER_PVE_CA_FILE")]
    pub pve_ca_file: Option<PathBuf>,
    /// Trust the certificate with this SHA-256; repeat it for each host
    #[arg(long, value_name = "SHA256", value_delimiter = ',', env = "PVE_AUTOSCALER_PVE_FINGERPRINT", value_parser = flag::<Fingerprint>)]
    pub pve_fingerprint: Vec<Fingerprint>,
    /// The name to expect in PVE's certificate [default: the URL's]
    #[arg(long, value_name = "NAME", env = "PVE_AUTOSCALER_PVE_SERVER_NAME")]
    pub pve_server_name: Option<String>,
    /// Do not verify PVE's certificate
    #[arg(long, switch = "true", env = "PVE_AUTOSCALER_PVE_INSECURE")]
    pub pve_insecure: Option<bool>,
    /// How often each host is read [default: 10s]
    #[arg(long, value_name = "DURATION", env = "PVE_AUTOSCALER_PVE_POLL_INTERVAL", value_parser = flag::<Duration>)]
    pub pve_poll_interval: Option<Duration>,
    /// A host whose last reading is older does not grow [default: 60s]
    #[arg(long, value_name = "DURATION", env = "PVE_AUTOSCALER_PVE_MAX_AGE", value_parser = flag::<Duration>)]
    pub pve_max_age: Option<Duration>,
    /// Memory to leave free on each host [default: 1Gi]
    #[arg(long, value_name = "SIZE", env = "PVE_AUTOSCALER_MEMORY_RESERVE", value_parser = flag::<Bytes>)]
    pub memory_reserve: Option<Bytes>,
    /// This many Nodes may always be unready with no dead host to explain it [default: 3]
    #[arg(long, value_name = "COUNT", env = "PVE_AUTOSCALER_OK_TOTAL_UNREADY_COUNT", value_parser = flag::<u32>)]
    pub ok_total_unready_count: Option<u32>,
    /// Beyond that, scaling stops above this share of all Nodes [default: 45]
    #[arg(long, value_name = "PERCENT", env = "PVE_AUTOSCALER_MAX_TOTAL_UNREADY_PERCENTAGE", value_parser = flag::<Percentage>)]
    pub max_total_unready_percentage: Option<Percentage>,
    /// cluster-autoscaler's status ConfigMap [default: kube-system/cluster-autoscaler-status]
    #[arg(long, value_name = "NAMESPACE/NAME", env = "PVE_AUTOSCALER_AUTOSCALER_STATUS", value_parser = flag::<ObjectKey>)]
    pub autoscaler_status: Option<ObjectKey>,
}

impl SourceArgs {
    /// A flag that bears on the answer, and not only on the way to Kubernetes or PVE.
    pub fn own_setting(&self) -> Option<&'static str> {
        let settings = [
            ("--config", self.config.is_some()),
            ("--group-selector", self.group_selector.is_some()),
            ("--region", self.region.is_some()),
            ("--replacement-timeout", self.replacement_timeout.is_some()),
            ("--pve-max-age", self.pve_max_age.is_some()),
            ("--memory-reserve", self.memory_reserve.is_some()),
            ("--ok-total-unready-count", self.ok_total_unready_count.is_some()),
            (
                "--max-total-unready-percentage",
                self.max_total_unready_percentage.is_some(),
            ),
            ("--autoscaler-status", self.autoscaler_status.is_some()),
        ];
        settings.into_iter().find_map(|(flag, is_set)| is_set.then_some(flag))
    }
}

#[derive(Args)]
pub struct ServerArgs {
    /// HOST:PORT, or unix-abstract:NAME for a socket. Beyond loopback it needs the three TLS flags or --insecure-grpc [default: 127.0.0.1:8086]
    #[arg(long, value_name = "ADDRESS", env = "PVE_AUTOSCALER_GRPC_LISTEN", value_parser = flag::<Address>)]
    pub grpc_listen: Option<Address>,
    /// The gRPC server's certificate
    #[arg(long, value_name = "FILE", env = "PVE_AUTOSCALER_TLS_CERT")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", env = "PVE_AUTOSCALER_TLS_KEY")]
    pub tls_key: Option<PathBuf>,
    /// The CA that callers' certificates must come from
    #[arg(long, value_name = "FILE", env = "PVE_AUTOSCALER_TLS_CLIENT_CA")]
    pub tls_client_ca: Option<PathBuf>,
    /// Let anybody who reaches the gRPC port remove nodes
    #[arg(long, switch = "true", env = "PVE_AUTOSCALER_INSECURE_GRPC")]
    pub insecure_grpc: Option<bool>,
    /// For metrics, probes and the status page [default: 127.0.0.1:8087]
    #[arg(long, value_name = "ADDRESS", env = "PVE_AUTOSCALER_HTTP_LISTEN", value_parser = flag::<SocketAddr>)]
    pub http_listen: Option<SocketAddr>,
    /// Show the status page to callers beyond loopback
    #[arg(long, switch = "true", env = "PVE_AUTOSCALER_PUBLIC_STATUS")]
    pub public_status: Option<bool>,
    /// Decide, log and count, but write nothing
    #[arg(long, switch = "true", env = "PVE_AUTOSCALER_DRY_RUN")]
    pub dry_run: Option<bool>,
    /// Fill in the empty providerID of a worker's Node [default: true]
    #[arg(long, switch = "true", env = "PVE_AUTOSCALER_SET_PROVIDER_ID")]
    pub set_provider_id: Option<bool>,
    /// RUST_LOG sets the levels [default: text]
    #[arg(long, value_enum, value_name = "FORMAT", env = "PVE_AUTOSCALER_LOG_FORMAT")]
    pub log_format: Option<LogFormat>,
}
