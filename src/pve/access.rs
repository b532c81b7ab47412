//! Where PVE is and how to be let in: endpoints, the token and the CA, from flags and files.

use std::{
    fs, io,
    net::IpAddr,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, bail, ensure};
use secrecy::{ExposeSecret, SecretString};
use url::{Host, Url};

use super::Fingerprint;

const DEFAULT_PORT: u16 = 8006;

/// The root of one host's API.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint(pub(super) Url);

impl Endpoint {
    /// Without the API's path, as CAPMOX takes it.
    pub fn root(&self) -> &str {
        self.0.as_str().trim_end_matches("/api2/json")
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    /// The errors do not quote the text, in case it holds a password.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let text = if text.contains("://") {
            text.to_owned()
        } else {
            format!("https://{text}")
        };
        let mut url = Url::parse(&text).map_err(|_| "a PVE URL looks like https://pve1.example.org:8006")?;
        let loopback = match url.host() {
            Some(Host::Domain(name)) => name == "localhost",
            Some(Host::Ipv4(address)) => IpAddr::from(address).is_loopback(),
            Some(Host::Ipv6(address)) => IpAddr::from(address).is_loopback(),
            None => false,
        };
        if url.scheme() != "https" && !(url.scheme() == "http" && loopback) {
            return Err("a PVE URL must be https, as plain http would expose the token");
        }
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
            return Err(
                "a PVE URL takes no credentials, query or fragment; the token goes in PROXMOX_TOKEN and PROXMOX_SECRET",
            );
        }
        // `Url` drops a port that is the scheme's default, so only the text shows whether one was given.
        let authority = text.split('/').nth(2).unwrap_or_default();
        if authority
            .rsplit_once(':')
            .is_none_or(|(_, port)| port.parse::<u16>().is_err())
        {
            url.set_port(Some(DEFAULT_PORT))
                .map_err(|()| "a PVE URL needs a host")?;
        }
        let prefix = url.path().trim_end_matches('/');
        url.set_path(&format!(
            "{}/api2/json",
            prefix.strip_suffix("/api2/json").unwrap_or(prefix)
        ));
        Ok(Self(url))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Access {
    pub endpoints: Vec<Endpoint>,
    /// The token's id and secret, from the environment.
    pub token: Option<(SecretString, SecretString)>,
    pub credentials_dir: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub fingerprints: Vec<Fingerprint>,
    pub server_name: Option<String>,
    pub insecure: bool,
}

/// What the files held when they were last read.
pub struct Credentials {
    pub endpoints: Vec<Endpoint>,
    pub token_id: SecretString,
    pub secret: SecretString,
    pub ca: Option<String>,
}

impl PartialEq for Credentials {
    fn eq(&self, other: &Self) -> bool {
        (
            &self.endpoints,
            &self.ca,
            self.token_id.expose_secret(),
            self.secret.expose_secret(),
        ) == (
            &other.endpoints,
            &other.ca,
            other.token_id.expose_secret(),
            other.secret.expose_secret(),
        )
    }
}

impl Access {
    pub fn load(&self) -> anyhow::Result<Credentials> {
        let key = |name: &str| {
            self.credentials_dir
                .as_ref()
                .map_or(Ok(None), |dir| read_optional(&dir.join(name)))
        };
        let (token_id, secret) = match (&self.credentials_dir, &self.token) {
            (Some(dir), _) => key("token")?.zip(key("secret")?).with_context(|| {
                format!(
                    "{} lacks the file `token` or `secret`; mount a Secret with CAPMOX's keys there",
                    dir.display()
                )
            })?,
            (None, Some((id, secret))) => (
                id.expose_secret().trim().to_owned(),
                secret.expose_secret().trim().to_owned(),
            ),
            (None, None) => {
                bail!("there is no PVE token; set PROXMOX_TOKEN and PROXMOX_SECRET, or --pve-credentials-dir")
            }
        };
        ensure!(
            token_id.contains('@') && token_id.contains('!') && !token_id.contains('='),
            "the PVE token id must look like user@realm!name, with the secret given apart"
        );
        ensure!(
            !secret.is_empty() && secret.chars().chain(token_id.chars()).all(|c| c.is_ascii_graphic()),
            "the PVE token is empty or has spaces or control characters in it; copy it again"
        );

        let mut endpoints = self.endpoints.clone();
        if endpoints.is_empty() {
            let urls = key("url")?.context("there is no PVE URL; set --pve-url or PROXMOX_URL")?;
            endpoints = urls
                .split(',')
                .map(str::parse)
                .collect::<Result<_, _>>()
                .map_err(anyhow::Error::msg)?;
        }
        let ca = match &self.ca_file {
            Some(file) => Some(
                fs::read_to_string(file).with_context(|| format!("cannot read --pve-ca-file {}", file.display()))?,
            ),
            None => key("root_ca")?,
        };
        Ok(Credentials {
            endpoints,
            token_id: token_id.into(),
            secret: secret.into(),
            ca,
        })
    }
}

fn read_optional(path: &Path) -> anyhow::Result<Option<String>> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim().to_owned()).filter(|text| !text.is_empty())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}
