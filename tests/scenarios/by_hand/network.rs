//! The bridge that the guests are on. It has no route beyond the network namespace.

use pve_autoscaler::lab::pve::GATEWAY;
use tokio::{
    io,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::support::*;

pub const API_SERVER: &str = "192.0.2.9";
/// The Service `kubernetes`. No kube-proxy runs, so the gateway answers at it.
pub const SERVICE: &str = "10.96.0.1";
const BRIDGE: &str = "vmbr0";

pub struct Network(JoinSet<()>);

impl Network {
    pub async fn create() -> Self {
        let routes = tool("ip", &["route", "show"]).await;
        assert!(
            routes
                .lines()
                .all(|route| route.contains(&format!("dev {BRIDGE} proto kernel")) && route.contains(GATEWAY)),
            "these tests need a network namespace of their own; run them as scripts/test does"
        );
        if routes.is_empty() {
            tool("ip", &["link", "add", BRIDGE, "up", "type", "bridge"]).await;
            for address in [
                format!("{GATEWAY}/24"),
                format!("{API_SERVER}/32"),
                format!("{SERVICE}/32"),
            ] {
                tool("ip", &["address", "add", &address, "dev", BRIDGE]).await;
            }
        }
        Self(JoinSet::new())
    }

    /// Lets pods reach the API server and PVE at the usual ports.
    pub async fn forward(&mut self, lab: &Lab) {
        for (address, url) in [((SERVICE, 443), &lab.kube.url), ((GATEWAY, 8006), &lab.pve_access.url)] {
            let listener = TcpListener::bind(address).await.unwrap();
            self.0
                .spawn(relay(listener, url.trim_start_matches("https://").to_owned()));
        }
    }
}

async fn relay(listener: TcpListener, target: String) {
    let mut connections = JoinSet::new();
    while let Ok((mut caller, _)) = listener.accept().await {
        let target = target.clone();
        connections.spawn(async move {
            let mut server = TcpStream::connect(target).await?;
            caller.set_nodelay(true).and(server.set_nodelay(true))?;
            io::copy_bidirectional(&mut caller, &mut server).await
        });
    }
}
