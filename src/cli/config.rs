//! The configuration file.

use std::{
    collections::BTreeMap,
    fmt,
    fs::File,
    io::Read,
    marker::PhantomData,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use serde::{Deserialize, Deserializer, de};

use super::{
    args::LogFormat,
    values::{Percentage, Setting},
};
use crate::{
    grpc::Address,
    model::{
        base::{
            ids::{HostName, ObjectKey},
            labels::{Labels, items, parse_label},
            limit_name::LimitName,
            selector::Selector,
            units::Bytes,
        },
        observed::policy::{Commit, HostPolicy, Reserve},
    },
    pve::{Endpoint, Fingerprint},
};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Far more than a real file's aliases expand to, and little enough to refuse a bomb at once.
const MAX_ALIAS_EVENTS: usize = 50_000;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    version: One<Version>,
    pub cluster_name: One<String>,
    pub namespace: One<String>,
    pub all_namespaces: One<bool>,
    pub shared_namespace: One<String>,
    pub group_selector: One<Selector>,
    pub region: One<String>,
    pub kubeconfig: One<PathBuf>,
    pub workload_kubeconfig: One<PathBuf>,
    pub watch_timeout: One<Duration>,
    pub replacement_timeout: One<Duration>,
    pub grpc_listen: One<Address>,
    pub tls_cert: One<PathBuf>,
    pub tls_key: One<PathBuf>,
    pub tls_client_ca: One<PathBuf>,
    pub insecure_grpc: One<bool>,
    pub http_listen: One<SocketAddr>,
    pub public_status: One<bool>,
    pub dry_run: One<bool>,
    pub set_provider_id: One<bool>,
    pub log_format: One<LogFormat>,
    pub spare_addresses: One<u32>,
    pub divide_budgets: One<bool>,
    pub ok_total_unready_count: One<u32>,
    pub max_total_unready_percentage: One<Percentage>,
    pub autoscaler_status: One<ObjectKey>,
    pub startup_taints: Many<String>,
    pub pve: Option<PveConfig>,
    pub defaults: Option<HostConfig>,
    pub hosts: Option<BTreeMap<HostName, Option<HostConfig>>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PveConfig {
    pub url: Many<Endpoint>,
    pub credentials_dir: One<PathBuf>,
    pub ca_file: One<PathBuf>,
    pub fingerprint: Many<Fingerprint>,
    pub server_name: One<String>,
    pub insecure: One<bool>,
    pub poll_interval: One<Duration>,
    pub max_age: One<Duration>,
    pub on_stale: One<OnStale>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct HostConfig {
    memory_reserve: One<Bytes>,
    memory_kept_back: One<Bytes>,
    max_memory_commit: One<Commit>,
    max_vcpu_commit: One<Commit>,
    storage_reserve: One<Reserve>,
    max_clones_in_flight: One<u32>,
    paused: One<bool>,
    drain_on_maintenance: One<bool>,
    ignore_limits: Many<LimitName>,
    price_weight: One<f64>,
    labels: Option<LabelMap>,
}

impl HostConfig {
    pub fn over(self, base: &HostPolicy) -> HostPolicy {
        let ceiling =
            |own: One<Commit>, inherited: Option<Commit>| own.0.or(inherited).filter(|commit| commit.percent > 0);
        HostPolicy {
            memory_reserve: self.memory_reserve.0.unwrap_or(base.memory_reserve),
            memory_kept_back: self.memory_kept_back.0.unwrap_or(base.memory_kept_back),
            max_memory_commit: ceiling(self.max_memory_commit, base.max_memory_commit),
            max_vcpu_commit: ceiling(self.max_vcpu_commit, base.max_vcpu_commit),
            storage_reserve: self.storage_reserve.0.unwrap_or(base.storage_reserve),
            max_clones: self
                .max_clones_in_flight
                .0
                .map_or(base.max_clones, |cap| (cap > 0).then_some(cap)),
            paused: self.paused.0.unwrap_or(base.paused),
            drain_on_maintenance: self.drain_on_maintenance.0.unwrap_or(base.drain_on_maintenance),
            ignored: [base.ignored.clone(), self.ignore_limits.0].concat(),
            price_weight: self.price_weight.0.unwrap_or(base.price_weight),
            labels: base
                .labels
                .clone()
                .into_iter()
                .chain(self.labels.unwrap_or_default().0)
                .collect(),
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, One<String>>")]
struct LabelMap(Labels);

impl TryFrom<BTreeMap<String, One<String>>> for LabelMap {
    type Error = String;

    fn try_from(entries: BTreeMap<String, One<String>>) -> Result<Self, String> {
        let label = |(key, One(value)): (String, One<String>)| {
            let text = format!("{key}={}", value.unwrap_or_default());
            parse_label(&text).ok_or_else(|| format!("{text:?} is no label; use only letters, digits, - _ and ."))
        };
        entries.into_iter().map(label).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Debug, PartialEq)]
pub enum OnStale {
    Block,
    Allow,
}

impl Setting for OnStale {
    fn parse(text: &str) -> Result<Self, String> {
        match text {
            "block" => Ok(Self::Block),
            "allow" => Ok(Self::Allow),
            _ => Err(format!("{text:?} is neither block nor allow")),
        }
    }
}

/// The file's format. A file that names none has this one.
#[derive(Debug)]
struct Version;

impl Setting for Version {
    fn parse(text: &str) -> Result<Self, String> {
        (text == "1")
            .then_some(Self)
            .ok_or_else(|| format!("this release reads version 1, not {text:?}; upgrade pve-autoscaler"))
    }
}

impl Config {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
            ensure!(
                bytes.len() as u64 <= MAX_FILE_BYTES,
                "it is larger than 1 MiB; check that it is the right file"
            );
            Self::parse(
                str::from_utf8(&bytes)
                    .ok()
                    .filter(|text| !text.contains('\0'))
                    .context("it is not UTF-8; save it in that encoding")?,
            )
        };
        read().with_context(|| format!("cannot use the configuration file {}", path.display()))
    }

    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let mut options = serde_saphyr::Options::default();
        options.with_snippet = false;
        options.alias_limits.max_total_replayed_events = MAX_ALIAS_EVENTS;
        let mut track = serde_path_to_error::Track::new();
        let parsed = serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
            Option::<Self>::deserialize(serde_path_to_error::Deserializer::new(yaml, &mut track))
        });
        parsed
            .map(Option::unwrap_or_default)
            .map_err(|error| match track.path() {
                key if key.iter().next().is_some() => anyhow!("{key}: {error}"),
                _ => {
                    anyhow!("{error}; the file must be plain YAML, with ordinary spaces after colons and for indenting")
                }
            })
    }
}

/// A scalar, read from its text so that quoting makes no difference. Empty is the same as absent.
#[derive(Debug)]
pub struct One<T>(pub Option<T>);

/// A list, or one scalar with commas.
#[derive(Debug)]
pub struct Many<T>(pub Vec<T>);

impl<T> Default for One<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Default for Many<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Setting> Deserialize<'de> for One<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Option::<String>::deserialize(deserializer)?;
        let text = text.as_deref().map(str::trim).filter(|text| !text.is_empty());
        text.map(T::parse).transpose().map(Self).map_err(de::Error::custom)
    }
}

impl<'de, T: Setting> Deserialize<'de> for Many<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ManyVisitor(PhantomData)).map(Self)
    }
}

struct ManyVisitor<T>(PhantomData<T>);

impl<'de, T: Setting> de::Visitor<'de> for ManyVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Vec<T>, E> {
        Ok(Vec::new())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        items(text).map(T::parse).collect::<Result<_, _>>().map_err(E::custom)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut list: A) -> Result<Vec<T>, A::Error> {
        let mut values = Vec::new();
        while let Some(One(value)) = list.next_element()? {
            values.extend(value);
        }
        Ok(values)
    }
}

#[cfg(test)]
mod tests;
