//! Reaching the API server where a proxy is set.

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
};

use crate::{drains::assert_says, support::*};

const PASSWORD: &str = "hunter2";
/// It resolves nowhere, so only the proxy can lead there.
const SERVER: &str = "http://api.invalid:6443";

/// Tunnels every CONNECT that has our credentials to the lab's API server. Returns its URL.
async fn start_proxy(lab: &Lab) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://user:{PASSWORD}@{}", listener.local_addr().unwrap());
    let upstream = lab.proxy.url.trim_start_matches("http://").to_owned();
    tokio::spawn(async move {
        loop {
            let mut client = BufReader::new(listener.accept().await.unwrap().0);
            let upstream = upstream.clone();
            tokio::spawn(async move {
                let mut head = String::new();
                while client.read_line(&mut head).await.unwrap() > 2 {}
                if head.starts_with("CONNECT ") && head.contains("Basic dXNlcjpodW50ZXIy") {
                    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
                    let _ = copy_bidirectional(&mut client, &mut TcpStream::connect(upstream).await.unwrap()).await;
                }
            });
        }
    });
    url
}

#[tokio::test]
async fn a_proxy_is_used_as_kubectl_would_and_its_password_is_never_shown() {
    let lab = lab_with(|_| {}).await;
    let proxy = start_proxy(&lab).await;
    let unusable = format!("ftp://user:{PASSWORD}@127.0.0.1:1");
    let direct = lab.proxy.url.as_str();
    for (server, in_kubeconfig, in_environment, no_proxy, code, phrase) in [
        (SERVER, Some(&proxy), None, "", 0, ONE),
        (SERVER, None, Some(&proxy), "", 0, ONE),
        (SERVER, None, Some(&unusable), "", 1, "must begin with http://"),
        (direct, Some(&unusable), None, "127.0.0.1", 0, ONE),
        (direct, None, Some(&unusable), "", 0, ONE),
    ] {
        let mut kubeconfig: Value =
            serde_json::from_str(&std::fs::read_to_string(lab.path("kubeconfig")).unwrap()).unwrap();
        kubeconfig["clusters"][0]["cluster"] = json!({"server": server, "proxy-url": in_kubeconfig});
        let mut status = command(
            &lab,
            &["status", "--kubeconfig", &lab.write("proxied", &kubeconfig.to_string())],
        );
        status
            .env("HTTPS_PROXY", in_environment.map_or("", |url| url))
            .env("NO_PROXY", no_proxy);
        status.env_remove("https_proxy").env_remove("no_proxy");
        let ran = run(status).await;
        assert_says(&ran, code, &[phrase]);
        assert!(!ran.err.contains(PASSWORD) && !ran.out.contains(PASSWORD));
    }
}
