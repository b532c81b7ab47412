//! The `externalgrpc` service that cluster-autoscaler calls.

mod listener;
mod observe;
mod scan;
mod service;
mod socket;
mod tls;
mod wire;

use std::{convert::Infallible, future, time::Duration};

use futures::stream;
use tokio_util::sync::CancellationToken;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tower::layer::layer_fn;

use self::{listener::Acceptor, observe::Observed, proto::cloud_provider_server::CloudProviderServer};

pub use observe::CallHook;
pub use service::Provider;
pub use socket::Address;
pub use tls::{Tls, TlsFiles};

#[allow(clippy::all, reason = "generated")]
pub mod proto {
    tonic::include_proto!("clusterautoscaler.cloudprovider.v1.externalgrpc");
}

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
/// Room for the largest Pod that etcd stores, sent in both its wire forms.
const MAX_MESSAGE_BYTES: usize = 4 << 20;
const MAX_STREAMS: u32 = 256;
/// grpc-go's clients answer pings, so a peer that does not is gone.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// Serves until `shutdown`, then lets the calls under way finish.
pub async fn serve(
    bound: socket::Bound,
    tls: Option<Tls>,
    provider: Provider,
    on_call: CallHook,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let listener = socket::Listener::new(bound)?;
    let (health, health_service) = tonic_health::server::health_reporter();
    let set_health = async |status| {
        for service in ["", proto::cloud_provider_server::SERVICE_NAME] {
            health.set_service_status(service, status).await;
        }
    };
    set_health(ServingStatus::NotServing).await;
    let cache = provider.cache.clone();
    let follow_readiness = async {
        let _ = cache.snapshots().wait_for(|_| cache.is_ready()).await;
        set_health(ServingStatus::Serving).await;
    };

    // The socket closes with this stream. So a new caller is refused at once, while the calls under way finish.
    let connections = stream::unfold(Acceptor::new(listener, tls), async |mut acceptor| {
        let connection = shutdown.run_until_cancelled(acceptor.next()).await?;
        Some((Ok::<_, Infallible>(connection), acceptor))
    });
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let serving = Server::builder()
        .max_concurrent_streams(MAX_STREAMS)
        .http2_keepalive_interval(Some(KEEPALIVE))
        .layer(layer_fn(|inner| Observed::new(inner, on_call.clone())))
        .add_service(CloudProviderServer::new(provider).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming_shutdown(connections, future::pending());
    let (served, _) = tokio::join!(serving, shutdown.run_until_cancelled(follow_readiness));
    Ok(served?)
}
