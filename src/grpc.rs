//! The `externalgrpc` service that cluster-autoscaler calls.

mod listener;
mod observe;
mod router;
mod scan;
mod service;
mod socket;
mod tls;
mod wire;

use std::{pin::pin, sync::Arc, time::Duration};

use futures::future::join;
use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic_health::ServingStatus;

use self::{
    listener::{Acceptor, Connection},
    router::Router,
};

pub use observe::CallHook;
pub use service::Provider;
pub use socket::Address;
pub use tls::{Tls, TlsFiles};

#[allow(clippy::all, reason = "generated")]
pub mod proto {
    tonic::include_proto!("clusterautoscaler.cloudprovider.v1.externalgrpc");
}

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

    let mut acceptor = Acceptor::new(listener, tls);
    let router = Arc::new(Router::new(provider, health_service, on_call)?);
    let connections = TaskTracker::new();
    let accept = async {
        loop {
            let connection = acceptor.next().await;
            connections.spawn(serve_connection(connection, router.clone(), shutdown.clone()));
        }
    };
    shutdown.run_until_cancelled(join(follow_readiness, accept)).await;
    // A new caller is refused at once, and does not wait for an answer that will not come.
    drop(acceptor);
    connections.close();
    connections.wait().await;
    Ok(())
}

/// cluster-autoscaler makes a thousand calls in a row, each of which takes us microseconds to answer. The layers of
/// tonic's own server would cost more than the answers, so this uses hyper's.
async fn serve_connection(connection: Connection, router: Arc<Router>, shutdown: CancellationToken) {
    let peer = connection.peer.clone();
    let service = service_fn(move |request| {
        peer.note_call();
        router.clone().answer(request)
    });
    let serving = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .keep_alive_interval(KEEPALIVE)
        .serve_connection(TokioIo::new(connection), service);
    let mut serving = pin!(serving);
    let result = match shutdown.run_until_cancelled(&mut serving).await {
        Some(result) => result,
        None => {
            serving.as_mut().graceful_shutdown();
            serving.await
        }
    };
    if let Err(error) = result {
        tracing::debug!("a caller's connection has failed: {error}");
    }
}
