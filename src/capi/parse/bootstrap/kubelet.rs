//! What a kubelet makes of its KubeletConfiguration and its flags.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Value, json};

use super::{Fields, files::Files, huge_pages, yaml};
use crate::{
    capi::parse::taint,
    model::{
        base::{
            labels::{Labels, Taint, items, parse_label, parse_taint},
            units::{Bytes, parse_milli},
        },
        observed::{
            bootstrap::{BootstrapTemplate, Eviction, Reserved, Threshold},
            objects::ObjectMeta,
        },
    },
};

const MEMORY_SIGNAL: &str = "memory.available";
const DISK_SIGNAL: &str = "nodefs.available";

/// A command line, as names without their dashes and values.
#[derive(Default)]
pub struct Flags(Vec<(String, String)>);

impl Flags {
    pub fn push(&mut self, name: &str, value: &str) {
        let name = name.trim_start_matches('-');
        self.0.push((name.to_owned(), value.to_owned()));
    }

    /// Adds each `--name=value` and `--name value` among these words.
    pub fn push_words(&mut self, words: &[String]) {
        for (index, word) in words.iter().enumerate().filter(|(_, word)| word.starts_with("--")) {
            let next = words.get(index + 1).filter(|next| !next.starts_with('-'));
            match word.split_once('=') {
                Some((name, value)) => self.push(name, value),
                None => self.push(word, next.map_or("", String::as_str)),
            }
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(given, _)| given != name.trim_start_matches('-'));
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        let given = self.0.iter().filter(|(given, _)| given == name);
        given.map(|(_, value)| value.as_str()).collect()
    }

    pub fn last(&self, name: &str) -> Option<&str> {
        self.all(name).pop()
    }
}

/// A KubeletConfiguration, as the kubelet holds it after loading its main file.
pub struct Config(Value);

impl Config {
    /// The default thresholds apply only if the file sets none at all, or asks for them.
    pub fn load(file: Value) -> Self {
        let takes_defaults = file["evictionHard"].is_null() || file["mergeDefaultEvictionSettings"] == true;
        let mut config = json!({});
        if takes_defaults {
            config = json!({"evictionHard": {MEMORY_SIGNAL: "100Mi", DISK_SIGNAL: "10%"}});
        }
        let mut config = Self(config);
        config.merge(without_nulls(file));
        config
    }

    pub fn load_file(files: &Files<'_>, path: &Path) -> Self {
        Self::load(files.documents(path).into_iter().next().unwrap_or_default())
    }

    /// A drop-in is a JSON merge patch: maps are merged, and all else is replaced.
    pub fn merge_drop_in(&mut self, files: &Files<'_>, path: &Path) {
        for document in files.documents(path) {
            self.merge(document);
        }
    }

    /// Merges the drop-ins that `--config-dir` names.
    pub fn merge_config_dir(&mut self, files: &Files<'_>, flags: &Flags) {
        let Some(directory) = flags.last("config-dir") else {
            return;
        };
        for path in files.under(Path::new(directory), &["conf"]) {
            self.merge_drop_in(files, path);
        }
    }

    fn merge(&mut self, patch: Value) {
        if !patch.is_null() {
            json_patch::merge(&mut self.0, &patch);
        }
    }
}

/// In a main file a null field is unset, whereas in a merge patch it would delete the default.
fn without_nulls(mut file: Value) -> Value {
    if let Some(fields) = file.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    file
}

/// Faults are noted on `spec`.
pub fn read(spec: Fields<'_>, files: &Files<'_>, config: &Config, flags: &Flags) -> BootstrapTemplate {
    let kubelet = Kubelet {
        config: spec.embedded(&config.0),
        flags,
    };
    let labels = flags.all("node-labels").into_iter().flat_map(items);
    BootstrapTemplate {
        made_for: None,
        meta: ObjectMeta::default(),
        digest: Default::default(),
        labels: labels.filter_map(parse_label).collect(),
        taints: kubelet.taints(),
        max_pods: kubelet.count("max-pods", "maxPods"),
        pods_per_core: kubelet.count("pods-per-core", "podsPerCore"),
        reserved: kubelet.reserved(),
        eviction: kubelet.eviction(),
        huge_pages: huge_pages::of_files(files),
    }
}

/// A flag replaces the whole of its field in the configuration.
struct Kubelet<'a> {
    config: Fields<'a>,
    flags: &'a Flags,
}

impl Kubelet<'_> {
    fn taints(&self) -> Vec<Taint> {
        if let Some(list) = self.flags.last("register-with-taints") {
            return items(list).filter_map(parse_taint).collect();
        }
        let listed = self.config.items("registerWithTaints").filter_map(taint);
        listed.filter_map(|taint| parse_taint(&taint.to_string())).collect()
    }

    /// A number for which 0 means the default.
    fn count(&self, flag: &str, field: &str) -> Option<u32> {
        let text = self.scalar(flag, field)?;
        let count = self.checked(field, "a whole number", text.parse().ok())?;
        (count > 0).then_some(count)
    }

    fn reserved(&self) -> Reserved {
        let mut reserved = Reserved::default();
        for (flag, field) in [("kube-reserved", "kubeReserved"), ("system-reserved", "systemReserved")] {
            let quantities = self.map(flag, field, '=');
            let amount = |resource: &str, parse: fn(&str) -> Option<u64>| {
                let parsed = parse(quantities.get(resource)?);
                self.checked(&format!("{field}.{resource}"), "a quantity", parsed)
            };
            let millicpus = amount("cpu", |text| parse_milli(text)?.try_into().ok());
            let size = |resource| Bytes(amount(resource, |text| Some(Bytes::from_quantity(text)?.0)).unwrap_or(0));
            reserved.millicpus = reserved.millicpus.saturating_add(millicpus.unwrap_or(0));
            reserved.memory += size("memory");
            reserved.disk += size("ephemeral-storage");
        }
        // Whole CPUs that are set aside take the place of both CPU reservations.
        if let Some(list) = self.scalar("reserved-cpus", "reservedSystemCPUs")
            && let Some(cpus) = self.checked("reservedSystemCPUs", "a list of CPUs", count_cpus(&list))
        {
            reserved.millicpus = cpus.saturating_mul(1000);
        }
        reserved
    }

    fn eviction(&self) -> Eviction {
        let thresholds = self.map("eviction-hard", "evictionHard", '<');
        let threshold = |signal: &str| {
            let parsed = parse_threshold(thresholds.get(signal)?);
            self.checked(&format!("evictionHard.{signal}"), "a size or a percentage", parsed)
        };
        Eviction {
            memory: threshold(MEMORY_SIGNAL).unwrap_or(Threshold::NONE),
            disk: threshold(DISK_SIGNAL).unwrap_or(Threshold::NONE),
        }
    }

    /// Of a repeated flag, the last counts.
    fn scalar(&self, flag: &str, field: &str) -> Option<String> {
        let text = match self.flags.last(flag) {
            Some(text) => text.to_owned(),
            None => self.config.read(field, "a single value", yaml::scalar)?,
        };
        (!text.is_empty()).then_some(text)
    }

    /// Of a repeated flag, the entries add up.
    fn map(&self, flag: &str, field: &str, separator: char) -> Labels {
        let given = self.flags.all(flag);
        let mut map = BTreeMap::new();
        if given.is_empty() {
            for (key, value) in self.config.read(field, "a map", Value::as_object).into_iter().flatten() {
                map.insert(key.clone(), yaml::scalar(value).unwrap_or_default());
            }
        }
        for entry in given.into_iter().flat_map(items) {
            if let Some((key, value)) = self.checked(field, "a list of pairs", entry.split_once(separator)) {
                map.insert(key.trim().to_owned(), value.trim().to_owned());
            }
        }
        map
    }

    fn checked<T>(&self, setting: &str, expected: &str, parsed: Option<T>) -> Option<T> {
        if parsed.is_none() {
            self.config.fault(format!("the kubelet's {setting} is not {expected}"));
        }
        parsed
    }
}

fn parse_threshold(text: &str) -> Option<Threshold> {
    // This is how a threshold is turned off.
    if text == "100%" {
        return Some(Threshold::NONE);
    }
    match text.strip_suffix('%') {
        Some(number) => {
            let percent = number.parse().ok()?;
            (0.0..=100.0).contains(&percent).then_some(Threshold::Percent(percent))
        }
        None => Bytes::from_quantity(text).map(Threshold::Size),
    }
}

/// The number of CPUs in a list such as `0-1,4`.
fn count_cpus(list: &str) -> Option<u64> {
    let count_range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let beyond_first = last.parse::<u16>().ok()?.checked_sub(first.parse().ok()?)?;
        Some(u64::from(beyond_first) + 1)
    };
    items(list).map(count_range).sum()
}

/// Taints written as `key=value:Effect`, in the form that `registerWithTaints` takes.
pub fn taint_list(lists: &[impl AsRef<str>]) -> Value {
    let taints = lists
        .iter()
        .flat_map(|list| items(list.as_ref()))
        .filter_map(parse_taint);
    let entry = |Taint { key, value, effect }| json!({"key": key, "value": value, "effect": effect});
    taints.map(entry).collect()
}
