//! The annotations and labels that make a pool. Released formats: they must go on being read.

use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use super::{
    annotations::{GroupSettings, MAX_SIZE, parse_size},
    objects::{CLUSTER_LABEL, DEPLOYMENT_LABEL, MachineDeployment, ObjectMeta},
};
use crate::model::base::{
    ids::{Digest, HostName, ObjectKey},
    labels::{Labels, items},
    selector::Selector,
};

/// On a MachineDeployment, which it makes the source of a pool.
pub const POOL_HOSTS: &str = "pve-autoscaler/pool-hosts";
pub const POOL_MAX_PER_HOST: &str = "pve-autoscaler/pool-max-per-host";
pub const POOL_MAX_SKEW: &str = "pve-autoscaler/pool-max-skew";

/// On everything that we make for a pool. A MachineDeployment that has only the first was made by hand.
pub const POOL_LABEL: &str = "pve-autoscaler/pool";
pub const HOST_LABEL: &str = "pve-autoscaler/host";
pub const REVISION_LABEL: &str = "pve-autoscaler/revision";

/// On a host group: the digests of the source's settings and bootstrap template when we last passed them on.
pub const SYNCED: &str = "pve-autoscaler/synced";
pub const BOOTSTRAP_SYNCED: &str = "pve-autoscaler/bootstrap-synced";

/// On everything that we make: its own name. A copy that somebody makes of it has our labels, and another name.
pub const MADE_AS: &str = "pve-autoscaler/made-as";

/// On a host group, as a JSON object: the labels that its Machines get from us, and not from its template.
pub const MACHINE_LABELS: &str = "pve-autoscaler/machine-labels";

/// On a host group: a [`KnownTemplate`] as JSON.
pub const PVE_TEMPLATE: &str = "pve-autoscaler/pve-template";

/// The source's name becomes a label's value.
const LONGEST_SOURCE_NAME: usize = 63;

/// How much of a source's settings a host group gets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    All,
    /// Timeouts and taints, which Cluster API passes on to outdated Machines too.
    MachineSpec,
}

impl Extent {
    /// The value of [`SYNCED`]. A group that a revert makes current again can tell from it that it lacks the rest.
    pub fn synced(self, settings: &Digest) -> String {
        match self {
            Self::All => settings.to_string(),
            Self::MachineSpec => format!("{}-partly", &**settings),
        }
    }
}

/// What a MachineDeployment's own metadata says of its pool.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PoolTie<'a> {
    Source,
    HostGroup {
        pool: &'a str,
        host: &'a str,
        revision: &'a str,
    },
    HandMade {
        pool: &'a str,
    },
}

impl MachineDeployment {
    pub fn pool_tie(&self) -> Option<PoolTie<'_>> {
        let label = |key| self.labels.get(key).map(String::as_str);
        let is_ours = self
            .annotations
            .get(MADE_AS)
            .is_some_and(|name| name == self.meta.name());
        match (label(POOL_LABEL), label(HOST_LABEL), label(REVISION_LABEL)) {
            (Some(pool), Some(host), Some(revision)) if is_ours => Some(PoolTie::HostGroup { pool, host, revision }),
            _ if self.annotations.contains_key(POOL_HOSTS) => Some(PoolTie::Source),
            (pool, ..) => pool.map(|pool| PoolTie::HandMade { pool }),
        }
    }

    pub fn pool_name(&self) -> Option<&str> {
        Some(match self.pool_tie()? {
            PoolTie::Source => self.meta.name(),
            PoolTie::HostGroup { pool, .. } | PoolTie::HandMade { pool } => pool,
        })
    }

    pub fn is_host_group(&self) -> bool {
        matches!(self.pool_tie(), Some(PoolTie::HostGroup { .. }))
    }
}

/// Those of a host group's Machine labels that must stay out of its template, given its source's selector.
///
/// A MachineSet has its template's labels, and a MachineDeployment adopts any set without an owner that its selector
/// matches. After a restore no set has an owner, so the source would take the host groups' and scale them to 0.
pub fn labels_to_withhold(source: &Selector, labels: &Labels) -> Labels {
    let required = || source.0.iter().filter(|requirement| !requirement.negated);
    // Cluster API gives each set its own MachineDeployment's name, so such a selector matches no other's.
    let names_the_source =
        required().any(|requirement| requirement.key == DEPLOYMENT_LABEL && requirement.values.is_some());
    let is_in_its_own_selector =
        |key: &str| [CLUSTER_LABEL, DEPLOYMENT_LABEL, POOL_LABEL, HOST_LABEL, REVISION_LABEL].contains(&key);
    let mut withheld = labels.clone();
    withheld.retain(|key, _| {
        !names_the_source && !is_in_its_own_selector(key) && required().any(|requirement| requirement.key == *key)
    });
    withheld
}

/// What a user set on a pool's source.
#[derive(Clone, Debug)]
pub struct PoolSettings {
    pub min: u32,
    pub max: u32,
    pub max_per_host: Option<u32>,
    /// By how many workers a host may exceed another that has room, before we move one.
    pub max_skew: Option<u32>,
    pub patterns: Vec<HostPattern>,
}

/// A host's name, in which `*` stands for any text.
#[derive(Clone, Debug)]
pub struct HostPattern {
    pub text: String,
    regex: Regex,
}

impl HostPattern {
    fn parse(text: &str) -> Option<Self> {
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-*".contains(c));
        let regex = Regex::new(&format!("^{}$", text.replace('*', ".*"))).ok()?;
        is_plain.then(|| Self {
            text: text.to_owned(),
            regex,
        })
    }

    pub fn matches(&self, host: &str) -> bool {
        self.regex.is_match(host)
    }
}

impl PoolSettings {
    pub fn parse(source: &MachineDeployment) -> Result<Self, String> {
        let annotations: &Labels = &source.annotations;
        let GroupSettings { min, max, .. } = GroupSettings::parse(annotations)?;
        if max == 0 {
            return Err(format!("a pool needs the annotation {MAX_SIZE}, above 0"));
        }
        if source.meta.name().len() > LONGEST_SOURCE_NAME {
            return Err(format!(
                "the name of a pool's source can have {LONGEST_SOURCE_NAME} characters at most"
            ));
        }

        let hosts = annotations.get(POOL_HOSTS).map_or("", String::as_str);
        let patterns: Option<Vec<_>> = items(hosts).map(HostPattern::parse).collect();
        let patterns = patterns.filter(|patterns| !patterns.is_empty()).ok_or_else(|| {
            format!("annotation {POOL_HOSTS} is {hosts:?}, but must be host names with commas, such as pv1,gpu-* or *")
        })?;

        let number = |key: &str, least: u32| {
            let Some(text) = annotations.get(key).filter(|text| !text.trim().is_empty()) else {
                return Ok(None);
            };
            let number = parse_size(text).filter(|number| *number >= least);
            let wrong = || format!("annotation {key} is {text:?}, but must be a whole number, from {least} up");
            number.ok_or_else(wrong).map(Some)
        };
        Ok(Self {
            min,
            max,
            max_per_host: number(POOL_MAX_PER_HOST, 0)?,
            // With 0, an odd worker would go back and forth for ever.
            max_skew: number(POOL_MAX_SKEW, 1)?,
            patterns,
        })
    }

    pub fn wants(&self, host: &str) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(host))
    }
}

/// The PVE template that a pool's source means. Its copies are known by its name, which PVE forgets while its host is
/// down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownTemplate {
    /// How the source names it: `HOST/VMID`, or its selector's tags.
    pub source: String,
    pub host: HostName,
    pub name: String,
}

impl MachineDeployment {
    pub fn known_template(&self) -> Option<KnownTemplate> {
        serde_json::from_str(self.annotations.get(PVE_TEMPLATE)?).ok()
    }
}

/// What the labels of a template say, if we made it.
#[derive(Clone, Debug, PartialEq)]
pub struct MadeFor {
    pub cluster: ObjectKey,
    pub pool: String,
    pub host: HostName,
}

/// A MachineHealthCheck or a MachineDrainRule.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MachineRule {
    pub meta: ObjectMeta,
    /// It applies to a Machine that any of these matches.
    pub selectors: Vec<Selector>,
    /// Of what it does to those Machines.
    pub effect: Digest,
}
