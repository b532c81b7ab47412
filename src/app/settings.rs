//! What the program runs with, wherever it came from.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use crate::{
    grpc::{Address, TlsFiles},
    model::{base::ids::ObjectKey, observed::policy::Policy},
    pve::Access,
};

pub struct Settings {
    pub policy: Policy,
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub workload_kubeconfig: Option<PathBuf>,
    pub watch_timeout: Duration,
    /// cluster-autoscaler's status ConfigMap, in the workload cluster.
    pub autoscaler_status: ObjectKey,
    pub pve: Access,
    pub poll_interval: Duration,
}

pub struct ServerSettings {
    pub grpc_listen: Address,
    pub tls: Option<TlsFiles>,
    pub http_listen: SocketAddr,
    pub public_status: bool,
}
