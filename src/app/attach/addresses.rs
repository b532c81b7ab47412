//! The workers' static addresses, and where they find the API server.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
};

use anyhow::{bail, ensure};
use url::Url;

/// `FIRST-LAST/PREFIX`: at least two addresses of one subnet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Addresses {
    first: Ipv4Addr,
    last: Ipv4Addr,
    pub prefix: u8,
}

impl FromStr for Addresses {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let (range, prefix) = text.split_once('/')?;
            let (first, last) = range.split_once('-')?;
            Some(Self {
                first: first.trim().parse().ok()?,
                last: last.trim().parse().ok()?,
                prefix: prefix.parse().ok().filter(|prefix| (8..=30).contains(prefix))?,
            })
        };
        let range = read().ok_or("give IPv4 addresses as FIRST-LAST/PREFIX, such as 192.0.2.100-192.0.2.139/24")?;
        if range.first >= range.last {
            return Err("the range needs two addresses or more, the lower one first".to_owned());
        }
        if !range.is_a_host_of_the_subnet(range.first) || !range.is_a_host_of_the_subnet(range.last) {
            return Err(format!(
                "the range must lie within one /{}, without that subnet's first and last address",
                range.prefix
            ));
        }
        Ok(range)
    }
}

impl Addresses {
    pub fn count(self) -> u32 {
        self.last.to_bits() - self.first.to_bits() + 1
    }

    /// As the IPAM provider takes it.
    pub fn range(self) -> String {
        format!("{}-{}", self.first, self.last)
    }

    fn is_a_host_of_the_subnet(self, address: Ipv4Addr) -> bool {
        let host_bits = u32::MAX >> self.prefix;
        let network = self.first.to_bits() & !host_bits;
        (network + 1..network | host_bits).contains(&address.to_bits())
    }

    /// `in_use` has each address with who has it.
    pub(super) fn check(self, gateway: Ipv4Addr, in_use: &[(Ipv4Addr, String)]) -> anyhow::Result<()> {
        ensure!(
            self.is_a_host_of_the_subnet(gateway),
            "the gateway {gateway} is not in the workers' subnet; correct --gateway, or the prefix of --addresses"
        );
        let of_gateway = [(gateway, "the gateway".to_owned())];
        let mut all = of_gateway.iter().chain(in_use);
        if let Some((address, owner)) = all.find(|(address, _)| (self.first..=self.last).contains(address)) {
            bail!("{owner} has the address {address}; give --addresses a range that nothing uses, DHCP included");
        }
        Ok(())
    }
}

/// `HOST:PORT` of the API server.
#[derive(Clone, Debug, PartialEq)]
pub struct ApiEndpoint {
    pub host: String,
    pub port: u16,
}

impl FromStr for ApiEndpoint {
    type Err = &'static str;

    /// The host goes into user-data and printed commands, so it may have only the letters of a name.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = || {
            let url = Url::parse(&format!("https://{}", text.trim_start_matches("https://"))).ok()?;
            let is_plain = |host: &&str| host.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
            let host = url.host_str().filter(is_plain)?.to_owned();
            // With a path it is a proxy's, such as Rancher's, which a worker cannot join through.
            (url.path() == "/" && url.username().is_empty()).then_some(Self {
                host,
                port: url.port_or_known_default()?,
            })
        };
        read().ok_or("give the API server as HOST:PORT, such as 192.0.2.9:6443")
    }
}

impl fmt::Display for ApiEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl ApiEndpoint {
    /// Whether it means another machine to each who uses it.
    pub(super) fn is_local(&self) -> bool {
        self.host == "localhost"
            || self
                .host
                .parse()
                .is_ok_and(|ip: Ipv4Addr| ip.is_loopback() || ip.is_unspecified())
    }

    /// None, if its name is known only on the workers' network.
    pub(super) async fn resolve(&self) -> Vec<Ipv4Addr> {
        let found = tokio::net::lookup_host((self.host.as_str(), self.port)).await;
        let ipv4 = |ip| match ip {
            IpAddr::V4(address) => Some(address),
            IpAddr::V6(_) => None,
        };
        found
            .into_iter()
            .flatten()
            .filter_map(|socket| ipv4(socket.ip()))
            .collect()
    }
}
