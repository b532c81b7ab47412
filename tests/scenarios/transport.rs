//! The gRPC port: mutual TLS, its bounds, health and reflection.

use pve_autoscaler::lab::{
    caller::{Caller, free_socket},
    certs::Authority,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use crate::support::*;

fn install(lab: &Lab, authority: &Authority) -> [String; 3] {
    let leaf = authority.issue(&["127.0.0.1"]);
    [("cert", &leaf.cert), ("key", &leaf.key), ("client-ca", &authority.pem)]
        .map(|(name, pem)| format!("--tls-{name}={}", lab.write(name, pem)))
}

fn caller(provider: &Provider, trusted: &Authority, own: Option<&Authority>) -> Caller {
    let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&trusted.pem));
    let identity = own
        .map(|authority| authority.issue(&["caller"]))
        .map(|leaf| Identity::from_pem(leaf.cert, leaf.key));
    Caller::new(
        &provider.grpc,
        Some(identity.into_iter().fold(tls, ClientTlsConfig::identity)),
    )
}

async fn start_with_tls() -> (Lab, Provider, Authority) {
    let (lab, authority) = (lab_with(|_| {}).await, Authority::new("first"));
    let provider = serve(&lab, &install(&lab, &authority).each_ref().map(String::as_str)).await;
    (lab, provider, authority)
}

#[tokio::test]
async fn only_a_caller_with_a_certificate_from_the_client_ca_is_served() {
    let (_lab, provider, authority) = start_with_tls().await;
    caller(&provider, &authority, Some(&authority)).refresh().await.unwrap();
    assert!(caller(&provider, &authority, None).refresh().await.is_err());
    assert!(
        caller(&provider, &authority, Some(&Authority::new("first")))
            .refresh()
            .await
            .is_err()
    );
    assert!(provider.refresh().await.is_err(), "plain gRPC");
}

#[tokio::test]
async fn certificates_and_the_client_ca_are_replaced_without_a_restart() {
    let (lab, provider, old) = start_with_tls().await;
    let new = Authority::new("second");
    lab.write("cert", &new.issue(&["127.0.0.1"]).cert);
    caller(&provider, &old, Some(&old))
        .refresh()
        .await
        .expect("half a rotation keeps the last good set");
    install(&lab, &new);
    caller(&provider, &new, Some(&new)).refresh().await.unwrap();
    assert!(caller(&provider, &new, Some(&old)).refresh().await.is_err());
}

#[tokio::test]
async fn a_flood_of_slow_handshakes_is_dropped_and_locks_nobody_out() {
    let (_lab, provider, authority) = start_with_tls().await;
    let sockets = flood(&provider.grpc, 300, &[0x16, 3, 1]).await;
    caller(&provider, &authority, Some(&authority)).refresh().await.unwrap();
    expect_bounded_and_dropped(&provider, sockets, 150.0).await;
}

async fn flood(address: &str, count: usize, greeting: &[u8]) -> Vec<TcpStream> {
    let mut sockets = Vec::new();
    for _ in 0..count {
        let mut socket = TcpStream::connect(address).await.unwrap();
        let _ = socket.write_all(greeting).await;
        sockets.push(socket);
    }
    sockets
}

async fn expect_bounded_and_dropped(provider: &Provider, sockets: Vec<TcpStream>, most_files: f64) {
    let open = provider.metric("process_open_fds", &[]).await.unwrap();
    assert!(open < most_files, "{open} files are open");
    for mut socket in sockets {
        let closed =
            tokio::time::timeout(std::time::Duration::from_secs(60), socket.read_to_end(&mut Vec::new())).await;
        assert!(closed.is_ok(), "a socket was left open");
    }
}

#[tokio::test]
async fn sockets_that_make_no_call_lock_nobody_out_of_plain_grpc_and_cost_no_caller_its_connection() {
    let (_lab, provider) = start().await;
    provider.refresh().await.unwrap();
    let at_rest = provider.metric("process_open_fds", &[]).await.unwrap_or_default();
    let mut sockets = flood(&provider.grpc, 150, b"P").await;
    sockets.extend(flood(&provider.grpc, 150, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await);
    Caller::new(&provider.grpc, None).refresh().await.unwrap();
    // 128 connections and 64 handshakes, and a few that are being closed.
    expect_bounded_and_dropped(&provider, sockets, at_rest + 230.0).await;
    provider.refresh().await.unwrap();
}

#[tokio::test]
async fn idle_sockets_on_the_http_port_use_up_no_files() {
    let (_lab, provider) = start().await;
    let address = provider.http.trim_start_matches("http://");
    let mut sockets = flood(address, 200, b"").await;
    sockets.extend(flood(address, 200, b"GET /metrics HTTP/1.1\r\n").await);
    assert_eq!(provider.get("/readyz").await.0, 200);
    expect_bounded_and_dropped(&provider, sockets, 150.0).await;
}

#[tokio::test]
async fn connections_and_messages_are_bounded() {
    let (_lab, provider) = start().await;
    let huge = pb::NodeGroupNodesRequest {
        id: "x".repeat(5 << 20),
    };
    assert_fails(
        provider.rpc().node_group_nodes(huge).await,
        Code::OutOfRange,
        "too large",
    );
    let callers = Vec::from_iter((0..140).map(|_| Caller::new(&provider.grpc, None)));
    let mut served = 0;
    for caller in &callers {
        served += usize::from(caller.refresh().await.is_ok());
    }
    assert_eq!(served, 127);
    provider.refresh().await.unwrap();
}

#[tokio::test]
async fn health_and_reflection_are_served() {
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
    use tonic_reflection::pb::v1::{
        ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
        server_reflection_request::MessageRequest,
    };

    let (_lab, provider) = start().await;
    let mut health = HealthClient::new(provider.channel.clone());
    until("it is serving", async || {
        health
            .check(HealthCheckRequest::default())
            .await
            .unwrap()
            .get_ref()
            .status
            == 1
    })
    .await;
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let mut replies = ServerReflectionClient::new(provider.channel.clone())
        .server_reflection_info(futures::stream::iter([request]))
        .await
        .unwrap();
    assert!(format!("{:?}", replies.get_mut().message().await).contains("externalgrpc.CloudProvider"));
}

#[tokio::test]
async fn a_unix_socket_has_one_provider_and_is_free_again_once_that_is_killed() {
    let lab = lab_with(|_| {}).await;
    let address = free_socket();
    let flags = ["--grpc-listen", &address];
    let first = serve(&lab, &flags).await;
    assert_eq!((&first.grpc, first.groups().await.len()), (&address, 2));

    let second = run(command(
        &lab,
        &["serve", "--http-listen=127.0.0.1:0", flags[0], flags[1]],
    ))
    .await;
    assert!(
        second.code == Some(1) && second.err.contains("choose another --grpc-listen"),
        "{}",
        second.err
    );

    drop(first);
    assert_eq!(serve(&lab, &flags).await.groups().await.len(), 2);
}
