//! The annotations by which users configure a node group.
//!
//! They are shared with cluster-autoscaler's built-in `clusterapi` provider, so what that one tolerates is no error here.

use std::time::Duration;

use crate::model::base::{
    labels::{Labels, Taint, items, parse_label, parse_taint},
    limit_name::LimitName,
    units::{Bytes, parse_duration, parse_milli},
};

pub const FIELD_MANAGER: &str = "pve-autoscaler";
pub const MIN_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
pub const MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
pub const IGNORE_LIMITS: &str = "pve-autoscaler/ignore-limits";
/// All that a kubelet keeps from pods, for one whose settings we cannot read.
pub const RESERVED: &str = "pve-autoscaler/reserved";
pub const CAPACITY: &str = "capacity.cluster-autoscaler.kubernetes.io/";
pub const OPTIONS: &str = "cluster.x-k8s.io/autoscaling-options-";
pub const DEFAULT_GPU: &str = "nvidia.com/gpu";

/// What a user set on a MachineDeployment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupSettings {
    pub min: u32,
    pub max: u32,
    pub ignored: Vec<LimitName>,
    /// Quantities by resource name.
    pub resources: Labels,
    /// The same for huge pages, which also take from the memory.
    pub huge_pages: Labels,
    /// From [`RESERVED`], by resource name.
    pub reserved: Labels,
    /// Its devices are a DRA driver's, and so no resource of the Node.
    pub uses_dra: bool,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub options: Options,
    /// What is wrong with each value that was passed over.
    pub disregarded: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Options {
    pub utilization: Option<f64>,
    pub gpu_utilization: Option<f64>,
    pub unneeded: Option<Duration>,
    pub unready: Option<Duration>,
    pub provision: Option<Duration>,
}

impl GroupSettings {
    pub fn parse(annotations: &Labels) -> Result<Self, String> {
        let mut reader = Reader {
            annotations,
            disregarded: Vec::new(),
        };
        let min = reader.size(MIN_SIZE)?;
        let max = reader.size(MAX_SIZE)?;
        if min > max {
            return Err(format!("the min-size annotation ({min}) is above max-size ({max})"));
        }
        Ok(Self {
            min,
            max,
            resources: reader.resources()?,
            huge_pages: reader.huge_pages()?,
            reserved: reader.reserved()?,
            uses_dra: reader.uses_dra(),
            ignored: reader.ignored_limits()?,
            labels: reader.entries("labels", "key=value", parse_label),
            taints: reader.entries("taints", "key=value:Effect", parse_taint),
            options: Options {
                utilization: reader.threshold("scaledownutilizationthreshold"),
                gpu_utilization: reader.threshold("scaledowngpuutilizationthreshold"),
                unneeded: reader.duration("scaledownunneededtime"),
                unready: reader.duration("scaledownunreadytime"),
                provision: reader.duration("maxnodeprovisiontime"),
            },
            disregarded: reader.disregarded,
        })
    }
}

pub fn parse_size(text: &str) -> Option<u32> {
    let size: i32 = text.trim().parse().ok()?;
    size.try_into().ok()
}

struct Reader<'a> {
    annotations: &'a Labels,
    disregarded: Vec<String>,
}

impl<'a> Reader<'a> {
    /// An empty value counts as unset.
    fn text(&self, key: &str) -> Option<&'a str> {
        let text = self.annotations.get(key)?.trim();
        (!text.is_empty()).then_some(text)
    }

    /// An empty size is an error, as to take it for 0 could empty the group.
    fn size(&self, key: &str) -> Result<u32, String> {
        match self.annotations.get(key) {
            Some(text) => parse_size(text).ok_or_else(|| complaint(key, text, "a whole number")),
            None => Ok(0),
        }
    }

    fn ignored_limits(&self) -> Result<Vec<LimitName>, String> {
        let text = self.text(IGNORE_LIMITS).unwrap_or_default();
        let limits: Option<_> = items(text).map(LimitName::ignorable).collect();
        let expected = || format!("a list out of {}", LimitName::ignorable_names());
        limits.ok_or_else(|| complaint(IGNORE_LIMITS, text, &expected()))
    }

    fn resources(&self) -> Result<Labels, String> {
        let mut resources = Labels::new();
        for (name, resource) in [
            ("cpu", Some("cpu")),
            ("memory", Some("memory")),
            ("ephemeral-disk", Some("ephemeral-storage")),
            ("maxPods", Some("pods")),
            ("gpu-count", self.gpu_resource()),
        ] {
            let key = format!("{CAPACITY}{name}");
            let (Some(text), Some(resource)) = (self.text(&key), resource) else {
                continue;
            };
            let amount = parse_milli(text).ok_or_else(|| complaint(&key, text, "a quantity such as 2 or 4Gi"))?;
            // Zero counts as unset.
            if amount > 0 {
                resources.insert(resource.to_owned(), text.to_owned());
            }
        }
        Ok(resources)
    }

    fn huge_pages(&self) -> Result<Labels, String> {
        let mut pages = Labels::new();
        for resource in ["hugepages-2Mi", "hugepages-1Gi"] {
            let key = format!("{CAPACITY}{resource}");
            if let Some(text) = self.text(&key) {
                Bytes::from_quantity(text).ok_or_else(|| complaint(&key, text, "a size such as 1Gi"))?;
                pages.insert(resource.to_owned(), text.to_owned());
            }
        }
        Ok(pages)
    }

    fn reserved(&self) -> Result<Labels, String> {
        let text = self.text(RESERVED).unwrap_or_default();
        let entry = |item: &str| {
            let (name, amount) = item.split_once('=')?;
            let is_valid = ["cpu", "memory", "ephemeral-storage"].contains(&name) && parse_milli(amount).is_some();
            is_valid.then(|| (name.to_owned(), amount.to_owned()))
        };
        let reserved: Option<_> = items(text).map(entry).collect();
        reserved.ok_or_else(|| {
            complaint(
                RESERVED,
                text,
                "a list such as cpu=50m,memory=484Mi,ephemeral-storage=2Gi",
            )
        })
    }

    fn uses_dra(&self) -> bool {
        self.text(&format!("{CAPACITY}dra-driver")).is_some()
    }

    /// With a DRA driver, `gpu-count` counts that driver's devices, which are no resource of the Node.
    fn gpu_resource(&self) -> Option<&'a str> {
        let named = self.text(&format!("{CAPACITY}gpu-type"));
        named.or((!self.uses_dra()).then_some(DEFAULT_GPU))
    }

    /// A bad entry is passed over. That includes a taint with no effect, which would keep no pod away.
    fn entries<T, C: Default + Extend<T>>(&mut self, name: &str, expected: &str, parse: fn(&str) -> Option<T>) -> C {
        let key = format!("{CAPACITY}{name}");
        let mut entries = C::default();
        for entry in items(self.text(&key).unwrap_or_default()) {
            match parse(entry) {
                Some(parsed) => entries.extend([parsed]),
                None => {
                    let why = format!("annotation {key} has {entry:?}, but each entry must be {expected}");
                    self.disregarded.push(why);
                }
            }
        }
        entries
    }

    /// One above 1 is a way to say that any Node may go.
    fn threshold(&mut self, name: &str) -> Option<f64> {
        let parse = |text: &str| text.parse().ok().filter(|share: &f64| share.is_finite());
        self.option(name, "a number such as 0.5", parse)
    }

    fn duration(&mut self, name: &str) -> Option<Duration> {
        self.option(name, "a duration such as 10m", parse_duration)
    }

    /// Case does not matter, and a bad value leaves cluster-autoscaler's default in force.
    fn option<T>(&mut self, name: &str, expected: &str, parse: fn(&str) -> Option<T>) -> Option<T> {
        let key = format!("{OPTIONS}{name}");
        let text = self.text(&key)?;
        let parsed = parse(&text.to_lowercase());
        if parsed.is_none() {
            self.disregarded.push(complaint(&key, text, expected));
        }
        parsed
    }
}

fn complaint(key: &str, text: &str, expected: &str) -> String {
    format!("annotation {key} is {text:?}, but must be {expected}")
}
