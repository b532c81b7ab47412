//! The connection to one API server, rebuilt when its kubeconfig changes.

use std::{
    env,
    error::Error,
    fs,
    net::IpAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail, ensure};
use futures::AsyncBufRead;
use http::{
    Response, Uri,
    header::{DATE, RETRY_AFTER},
};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Client, Config,
    client::ClientBuilder,
    config::{Cluster, KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
    time,
};
use tower::{BoxError, util::MapFutureLayer};

use super::{ServerClock, Transport, api::HttpRequest};
use crate::{
    model::base::ids::ObjectKey,
    ports::{ApiError, Reply, RequestHook},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const FILE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub struct Connection {
    /// Kubeconfig files to merge. With none, the pod's service account is used.
    files: Vec<PathBuf>,
    /// In place of their current context.
    context: Option<String>,
    client: watch::Sender<Client>,
    fingerprint: Mutex<Vec<Vec<u8>>>,
    on_request: RequestHook,
    pub clock: Arc<ServerClock>,
}

impl Connection {
    pub async fn open(
        kubeconfig: Option<PathBuf>,
        context: Option<String>,
        on_request: RequestHook,
    ) -> anyhow::Result<Self> {
        let files = kubeconfig.map_or_else(default_files, |path| vec![path]);
        let fingerprint = Mutex::new(fingerprint(&files));
        let clock = Arc::default();
        let client = watch::Sender::new(connect(&files, context.as_deref(), &clock).await?);
        Ok(Self {
            files,
            context,
            client,
            fingerprint,
            on_request,
            clock,
        })
    }

    /// Whoever may write that Secret is not to run programs here, nor to have our files sent to their server.
    pub async fn from_secret(kubeconfig: &SecretString) -> anyhow::Result<Self> {
        let kubeconfig =
            Kubeconfig::from_yaml(kubeconfig.expose_secret()).map_err(|_| anyhow!("its kubeconfig is not valid"))?;
        let mut users = kubeconfig.auth_infos.iter().filter_map(|user| user.auth_info.as_ref());
        let mut clusters = kubeconfig.clusters.iter().filter_map(|named| named.cluster.as_ref());
        let reaches_out = users.any(|user| {
            let files = [&user.token_file, &user.client_certificate, &user.client_key];
            user.exec.is_some() || user.auth_provider.is_some() || files.iter().any(|file| file.is_some())
        }) || clusters.any(|cluster| cluster.certificate_authority.is_some());
        ensure!(
            !reaches_out,
            "its kubeconfig names a program or a file, so it is not used"
        );

        let config = config_of(kubeconfig)
            .await
            .map_err(|_| anyhow!("its kubeconfig cannot be used"))?;
        let clock = Arc::default();
        Ok(Self {
            files: Vec::new(),
            context: None,
            client: watch::Sender::new(client(config, &clock)?),
            fingerprint: Mutex::default(),
            on_request: Arc::new(|_, _| {}),
            clock,
        })
    }

    pub fn is_a_pods_own(&self) -> bool {
        self.files.is_empty()
    }

    /// The URL in the kubeconfig. A pod's own has none.
    pub fn server(&self) -> Option<String> {
        let mut configs = self.files.iter().filter_map(|file| Kubeconfig::read_from(file).ok());
        let mut merged = configs.try_fold(Kubeconfig::default(), Kubeconfig::merge).ok()?;
        merged.current_context = self.context.clone().or(merged.current_context);
        current_cluster(&merged)?.server.clone()
    }

    /// Of the context, or else `default`.
    pub fn namespace(&self) -> String {
        self.client.borrow().default_namespace().to_owned()
    }

    /// A connection to a port on a pod's own loopback, as `kubectl port-forward` makes.
    pub async fn forward(&self, pod: &ObjectKey, port: u16) -> Result<impl AsyncRead + AsyncWrite + use<>, ApiError> {
        let client = self.client.borrow().clone();
        let pods = kube::Api::<Pod>::namespaced(client, pod.namespace.as_deref().unwrap_or_default());
        let mut forwarder = self.observed(pods.portforward(&pod.name, &[port])).await?;
        let stream = forwarder.take_stream(port);
        stream.ok_or_else(|| ApiError::Unknown(format!("port {port} was not forwarded")))
    }

    /// Fires when the credentials have been replaced.
    pub fn replaced(&self) -> watch::Receiver<Client> {
        self.client.subscribe()
    }

    /// Follows a rotated kubeconfig for ever. One that cannot be used leaves the last good one in place.
    pub async fn follow_rotation(&self) {
        loop {
            time::sleep(FILE_CHECK_INTERVAL).await;
            let current = fingerprint(&self.files);
            let known = std::mem::replace(&mut *self.fingerprint.lock(), current.clone());
            if current != known {
                match connect(&self.files, self.context.as_deref(), &self.clock).await {
                    Ok(client) => {
                        tracing::info!("the kubeconfig has changed, reconnecting");
                        self.client.send_replace(client);
                    }
                    Err(error) => tracing::warn!("keeping the previous kubeconfig: {error:#}"),
                }
            }
        }
    }

    pub async fn stream(&self, request: HttpRequest) -> Result<impl AsyncBufRead + use<>, ApiError> {
        let client = self.client.borrow().clone();
        self.observed(client.request_stream(request)).await
    }

    async fn observed<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
        let started = Instant::now();
        let result = match time::timeout(REQUEST_TIMEOUT, call).await {
            Ok(result) => result.map_err(convert),
            Err(_) => Err(ApiError::Unknown(format!(
                "the API server did not answer in {REQUEST_TIMEOUT:?}"
            ))),
        };
        (self.on_request)(started.elapsed(), result.is_ok());
        result
    }
}

impl Transport for Connection {
    fn send(&self, request: HttpRequest) -> Reply<'_, String> {
        let client = self.client.borrow().clone();
        Box::pin(async move { self.observed(client.request_text(request)).await })
    }
}

fn convert(error: kube::Error) -> ApiError {
    match error {
        kube::Error::Api(status) => ApiError::from_status(status.code, &status.message),
        kube::Error::Service(ref error) if let Some(busy) = error.downcast_ref::<ApiError>() => busy.clone(),
        // Its own message has the proxy's password.
        kube::Error::ProxyProtocolUnsupported { .. } | kube::Error::ProxyProtocolDisabled { .. } => ApiError::Rejected(
            "the proxy in HTTPS_PROXY or the kubeconfig's proxy-url must begin with http://, https:// or socks5://"
                .to_owned(),
        ),
        // A credential plugin's error can quote its output.
        kube::Error::Auth(_) => ApiError::Rejected("the kubeconfig's credentials cannot be loaded".to_owned()),
        other => {
            let cause = std::iter::successors(Some(&other as &dyn Error), |error| (*error).source()).last();
            ApiError::Unknown(format!("the API server cannot be reached: {}", cause.unwrap_or(&other)))
        }
    }
}

fn default_files() -> Vec<PathBuf> {
    let listed = env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty());
    let files: Vec<PathBuf> = match &listed {
        Some(paths) => env::split_paths(paths).collect(),
        None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
    };
    let present: Vec<PathBuf> = files.iter().filter(|file| file.exists()).cloned().collect();
    // A KUBECONFIG that names nothing is an error, not a reason to use other credentials.
    if present.is_empty() && listed.is_some() {
        files
    } else {
        present
    }
}

/// The kubeconfigs' contents, and those of the certificate files that they name.
fn fingerprint(files: &[PathBuf]) -> Vec<Vec<u8>> {
    let mut paths = files.to_vec();
    for config in files.iter().filter_map(|file| Kubeconfig::read_from(file).ok()) {
        let users = config.auth_infos.into_iter().filter_map(|user| user.auth_info);
        let authorities = config
            .clusters
            .into_iter()
            .filter_map(|cluster| cluster.cluster?.certificate_authority);
        paths.extend(
            users
                .flat_map(|user| [user.client_certificate, user.client_key])
                .flatten()
                .chain(authorities)
                .map(PathBuf::from),
        );
    }
    paths.iter().map(|path| fs::read(path).unwrap_or_default()).collect()
}

async fn connect(files: &[PathBuf], context: Option<&str>, clock: &Arc<ServerClock>) -> anyhow::Result<Client> {
    let config = match files.first() {
        None if context.is_some() => bail!("--context needs a kubeconfig, and none was found; set --kubeconfig"),
        None => {
            Config::incluster().map_err(|_| anyhow!("no kubeconfig was found, and this is no pod; set --kubeconfig"))?
        }
        Some(first) => {
            let mut merged = Kubeconfig::default();
            for file in files {
                fs::File::open(file).with_context(|| format!("cannot open the kubeconfig {}", file.display()))?;
                // The parser's own message quotes the file, which holds secrets.
                let invalid = |_| anyhow!("{} is not a valid kubeconfig; try it with kubectl", file.display());
                merged = Kubeconfig::read_from(file)
                    .and_then(|config| merged.merge(config))
                    .map_err(invalid)?;
            }
            if let Some(context) = context {
                let known = Vec::from_iter(merged.contexts.iter().map(|named| named.name.as_str()));
                ensure!(
                    known.contains(&context),
                    "the kubeconfig has no context {context}; its contexts are: {}",
                    known.join(", ")
                );
                merged.current_context = Some(context.to_owned());
            }
            let config = config_of(merged).await;
            config.map_err(|error| anyhow!("the kubeconfig {} cannot be used: {error}", first.display()))?
        }
    };
    client(config, clock)
}

async fn config_of(kubeconfig: Kubeconfig) -> Result<Config, KubeconfigError> {
    let names_a_proxy = current_cluster(&kubeconfig).is_some_and(|cluster| cluster.proxy_url.is_some());
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    // As for kubectl, the environment's proxy is not for this machine's own addresses.
    if is_loopback(&config.cluster_url) && !names_a_proxy {
        config.proxy_url = None;
    }
    Ok(config)
}

fn client(mut config: Config, clock: &Arc<ServerClock>) -> anyhow::Result<Client> {
    // kube would repeat a write for minutes. Ours are looked up instead.
    config.default_retry = false;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    config.read_timeout = None;
    let builder = ClientBuilder::try_from(config);
    let builder = builder.map_err(|error| anyhow!("cannot set up the Kubernetes client: {}", convert(error)))?;
    let clock = clock.clone();
    let reading = MapFutureLayer::new(move |reply| read_headers(reply, clock.clone()));
    Ok(builder.with_layer(&reading).build())
}

fn current_cluster(config: &Kubeconfig) -> Option<&Cluster> {
    let mut contexts = config.contexts.iter();
    let current = contexts.find(|named| Some(&named.name) == config.current_context.as_ref())?;
    let name = &current.context.as_ref()?.cluster;
    config
        .clusters
        .iter()
        .find(|named| named.name == *name)?
        .cluster
        .as_ref()
}

fn is_loopback(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// kube keeps a reply's headers to itself, so the two that we need are read on their way in.
async fn read_headers<Body>(
    reply: impl Future<Output = Result<Response<Body>, BoxError>>,
    clock: Arc<ServerClock>,
) -> Result<Response<Body>, BoxError> {
    let sent = time::Instant::now();
    let reply = reply.await?;
    let code = reply.status().as_u16();
    let seconds = reply
        .headers()
        .get(RETRY_AFTER)
        .and_then(|value| value.to_str().ok()?.parse().ok());
    if let (429 | 500.., Some(seconds)) = (code, seconds) {
        let retry_after = Some(Duration::from_secs(seconds));
        return Err(ApiError::Busy { code, retry_after }.into());
    }
    // An error can come from a load balancer, which has a clock of its own.
    if reply.status().is_success()
        && let Some(date) = reply.headers().get(DATE)
    {
        clock.learn(date.as_bytes(), sent);
    }
    Ok(reply)
}
