//! A stand-in for the kubelet's end of a port-forward over a WebSocket. Every pod's loopback is this machine's.

use axum::{
    Router,
    extract::Request,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use futures::{SinkExt, StreamExt};
use hyper::{server::conn::http1, upgrade::OnUpgrade};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, handshake::derive_accept_key, protocol::Role},
};
use tokio_util::task::AbortOnDropHandle;

use super::store::parameter;
use crate::lab::certs::Authority;

/// Each message begins with the number of its channel.
const DATA: u8 = 0;
const ERRORS: u8 = 1;

/// For a real API server to connect to. Returns its port.
pub async fn start_kubelet() -> (u16, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let acceptor = Authority::new("kubelet").issue(&["127.0.0.1"]).acceptor();
    let server = tokio::spawn(async move {
        loop {
            let Ok(socket) = acceptor.accept(listener.accept().await.unwrap().0).await else {
                continue;
            };
            let service = TowerToHyperService::new(Router::new().fallback(accept));
            tokio::spawn(
                http1::Builder::new()
                    .serve_connection(TokioIo::new(socket), service)
                    .with_upgrades(),
            );
        }
    });
    (port, AbortOnDropHandle::new(server))
}

/// The API server is asked for `ports`, and asks the kubelet for `port`.
pub async fn accept(mut request: Request) -> Response {
    let uri = request.uri().to_string();
    let port = parameter(&uri, "ports").or(parameter(&uri, "port")).unwrap();
    let key = derive_accept_key(request.headers()[header::SEC_WEBSOCKET_KEY].as_bytes());
    tokio::spawn(relay(hyper::upgrade::on(&mut request), port.parse().unwrap()));
    let headers = [
        (header::CONNECTION, "Upgrade"),
        (header::UPGRADE, "websocket"),
        (header::SEC_WEBSOCKET_ACCEPT, &key),
        (header::SEC_WEBSOCKET_PROTOCOL, "v4.channel.k8s.io"),
    ];
    (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
}

async fn relay(upgrade: OnUpgrade, port: u16) -> anyhow::Result<()> {
    let mut socket = WebSocketStream::from_raw_socket(TokioIo::new(upgrade.await?), Role::Server, None).await;
    let on = |channel: u8, bytes: &[u8]| Message::binary([&[channel], bytes].concat());
    for channel in [DATA, ERRORS] {
        socket.send(on(channel, &port.to_le_bytes())).await?;
    }
    let mut pod = match TcpStream::connect(("127.0.0.1", port)).await {
        Ok(pod) => pod,
        Err(error) => {
            socket.send(on(ERRORS, error.to_string().as_bytes())).await?;
            return Ok(socket.close(None).await?);
        }
    };
    let mut buffer = vec![0; 32 << 10];
    loop {
        tokio::select! {
            message = socket.next() => match message.transpose()? {
                Some(Message::Binary(bytes)) => pod.write_all(&bytes[1..]).await?,
                _ => return Ok(()),
            },
            length = pod.read(&mut buffer) => match length? {
                0 => return Ok(socket.close(None).await?),
                length => socket.send(on(DATA, &buffer[..length])).await?,
            },
        }
    }
}
