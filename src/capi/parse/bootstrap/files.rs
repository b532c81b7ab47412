//! The files that a bootstrap template writes on the VM. Every provider but Talos lists them in the same way.

use std::{collections::BTreeMap, io::Read, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::read::GzDecoder;
use serde_json::Value;

use super::{Fields, templating, yaml};

/// Far above any kubelet's configuration, and it bounds what a compressed file can expand to.
const MAX_SIZE: u64 = 256 * 1024;

pub struct Files<'a> {
    spec: Fields<'a>,
    /// The entries that make up each file: the one that writes it, and those that append to it.
    by_path: BTreeMap<&'a Path, Vec<Fields<'a>>>,
}

impl<'a> Files<'a> {
    pub fn of(spec: Fields<'a>) -> Self {
        let mut by_path: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for entry in spec.items("files") {
            let Some(path) = entry.str("path") else { continue };
            let entries = by_path.entry(Path::new(path)).or_default();
            if !entry.flag("append") {
                entries.clear();
            }
            entries.push(entry);
        }
        Self { spec, by_path }
    }

    pub fn has(&self, path: &Path) -> bool {
        self.by_path.contains_key(path)
    }

    /// The files below a directory that have one of these extensions, in order of name.
    pub fn under(&self, directory: &Path, extensions: &[&str]) -> Vec<&'a Path> {
        let has_extension = |path: &Path| {
            extensions
                .iter()
                .any(|wanted| path.extension() == Some(wanted.as_ref()))
        };
        let paths = self.by_path.keys().copied();
        paths
            .filter(|path| path.starts_with(directory) && has_extension(path))
            .collect()
    }

    pub fn try_text(&self, path: &Path) -> Result<String, &'static str> {
        let entries = self.by_path.get(path).ok_or("is not among its files")?;
        let text: String = entries.iter().copied().map(content).collect::<Result<_, _>>()?;
        templating::mask_jinja(&text)
    }

    /// Notes a fault if it cannot be read.
    pub fn text(&self, path: &Path) -> Option<String> {
        self.try_text(path).inspect_err(|why| self.fault(path, why)).ok()
    }

    /// Notes a fault if they cannot be read.
    pub fn documents(&self, path: &Path) -> Vec<Value> {
        let Some(text) = self.text(path) else {
            return Vec::new();
        };
        yaml::documents(&text).unwrap_or_else(|| {
            self.fault(path, "is not valid YAML");
            Vec::new()
        })
    }

    pub fn fault(&self, path: &Path, why: &str) {
        self.spec.fault(format!("{} {why}", path.display()));
    }
}

fn content(entry: Fields<'_>) -> Result<String, &'static str> {
    if entry.has("contentFrom") {
        return Err("comes from a Secret or ConfigMap, which the provider does not read");
    }
    let content = entry.str("content").unwrap_or_default();
    let decoded = match entry.str("encoding") {
        None if entry.str("contentFormat") == Some("Template") => return templating::mask_go(content),
        None => return Ok(content.to_owned()),
        Some("base64") => from_base64(content),
        Some("gzip+base64") => from_base64(content).and_then(|packed| gunzip(&packed)),
        Some(_) => None,
    };
    let text = decoded.and_then(|bytes| String::from_utf8(bytes).ok());
    text.ok_or("cannot be decoded")
}

fn from_base64(text: &str) -> Option<Vec<u8>> {
    let unwrapped = String::from_iter(text.split_whitespace());
    BASE64_STANDARD.decode(unwrapped).ok()
}

fn gunzip(packed: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut reader = GzDecoder::new(packed).take(MAX_SIZE);
    reader.read_to_end(&mut bytes).ok()?;
    let was_cut_short = reader.limit() == 0;
    (!was_cut_short).then_some(bytes)
}
