//! Serves HTTP within bounds, so that idle sockets cannot use up the files that Kubernetes and PVE are read with.

use std::{collections::VecDeque, time::Duration};

use axum::{Extension, Router, extract::ConnectInfo};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, time};
use tokio_util::task::AbortOnDropHandle;
use tower::Layer;

/// Beyond this the oldest is dropped. A real caller is soon done, so it is seldom the oldest.
const MAX_CONNECTIONS: usize = 64;

/// For its one request to arrive.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// With the reply. A command's question can take several readings of Kubernetes and PVE.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(120);

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Runs for ever.
pub async fn serve(listener: TcpListener, router: Router) {
    let mut oldest_first: VecDeque<AbortOnDropHandle<()>> = VecDeque::new();
    loop {
        let (socket, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept an HTTP connection: {error}");
                time::sleep(ACCEPT_RETRY).await;
                continue;
            }
        };
        oldest_first.retain(|connection| !connection.is_finished());
        if oldest_first.len() >= MAX_CONNECTIONS {
            oldest_first.pop_front();
        }
        let service = TowerToHyperService::new(Extension(ConnectInfo(peer)).layer(router.clone()));
        let exchange = http1::Builder::new()
            .keep_alive(false)
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIMEOUT)
            .serve_connection(TokioIo::new(socket), service);
        let task = tokio::spawn(async move { drop(time::timeout(CONNECTION_TIMEOUT, exchange).await) });
        oldest_first.push_back(AbortOnDropHandle::new(task));
        // The new connection gets its turn, and the dropped one is closed, before the next is taken.
        tokio::task::yield_now().await;
    }
}
