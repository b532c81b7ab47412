//! KThreesConfigTemplate, and RKE2ConfigTemplate: RKE2 starts its kubelet with k3s's agent.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{
    Fields,
    files::Files,
    kubelet::{self, Config, Flags},
    yaml,
};
use crate::model::observed::bootstrap::BootstrapTemplate;

/// Where the two differ.
pub struct Distribution {
    /// As it appears in paths on the VM.
    name: &'static str,
    /// The template's field for the kubelet's arguments.
    kubelet_args: &'static str,
}

pub const K3S: Distribution = Distribution {
    name: "k3s",
    kubelet_args: "agentConfig.kubeletArgs",
};
pub const RKE2: Distribution = Distribution {
    name: "rke2",
    kubelet_args: "agentConfig.kubelet.extraArgs",
};

pub fn read(spec: Fields<'_>, distribution: &Distribution) -> BootstrapTemplate {
    let name = distribution.name;
    let files = Files::of(spec);

    let mut agent = Agent {
        labels: spec.strings("agentConfig.nodeLabels"),
        taints: spec.strings("agentConfig.nodeTaints"),
        kubelet_args: spec.strings(distribution.kubelet_args),
    };
    let agent_drop_ins = PathBuf::from(format!("/etc/rancher/{name}/config.yaml.d"));
    for path in files.under(&agent_drop_ins, &["yaml", "yml"]) {
        for document in files.documents(path) {
            agent.merge_drop_in(&document);
        }
    }

    let data_dir = spec.string("agentConfig.dataDir");
    let data_dir = PathBuf::from(data_dir.unwrap_or_else(|| format!("/var/lib/rancher/{name}")));
    let flags = agent.kubelet_flags();
    let config = kubelet_config(&agent, &flags, &files, &data_dir);
    kubelet::read(spec, &files, &config, &flags)
}

/// The part of the agent's `config.yaml` that reaches the kubelet.
struct Agent {
    labels: Vec<String>,
    taints: Vec<String>,
    kubelet_args: Vec<String>,
}

impl Agent {
    /// A key replaces the list so far, unless it ends in `+`.
    fn merge_drop_in(&mut self, drop_in: &Value) {
        for (key, list) in [
            ("node-label", &mut self.labels),
            ("node-taint", &mut self.taints),
            ("kubelet-arg", &mut self.kubelet_args),
        ] {
            if let Some(replacement) = drop_in.get(key) {
                *list = yaml::scalars(replacement);
            }
            list.extend(yaml::scalars(&drop_in[format!("{key}+")]));
        }
    }

    fn kubelet_flags(&self) -> Flags {
        let args = Vec::from_iter(self.kubelet_args.iter().filter_map(|arg| arg.split_once('=')));
        let mut flags = Flags::default();
        // An argument replaces the agent's own flag of that name, unless its name ends in `+` or `-`.
        let first_for_labels = args
            .iter()
            .find(|(name, _)| name.trim_matches(['-', '+']) == "node-labels");
        let keeps_labels = first_for_labels.is_none_or(|(name, _)| name.ends_with(['+', '-']));
        if keeps_labels {
            flags.push("node-labels", &self.labels.join(","));
        }
        for (name, value) in args {
            flags.push(name.trim_end_matches(['+', '-']), value);
        }
        flags
    }
}

/// The agent writes its defaults into a directory of drop-ins, and copies there what `config` and `config-dir` name.
fn kubelet_config(agent: &Agent, flags: &Flags, files: &Files<'_>, data_dir: &Path) -> Config {
    // These thresholds replace the kubelet's, so there is none for memory.
    let mut config = Config::load(json!({
        "evictionHard": {"nodefs.available": "5%"},
        "registerWithTaints": kubelet::taint_list(&agent.taints),
    }));

    let directory = data_dir.join("agent/etc/kubelet.conf.d");
    let mut drop_ins = Vec::new();
    for path in files.under(&directory, &["conf"]) {
        drop_ins.push((path.to_owned(), path));
    }
    if let Some(path) = flags.last("config") {
        drop_ins.push((directory.join("10-cli-config.conf"), Path::new(path)));
    }
    if let Some(named) = flags.last("config-dir") {
        for path in files.under(Path::new(named), &["conf"]) {
            drop_ins.push((directory.join("20-cli-config-dir"), path));
        }
    }
    // They apply in the order of their places in that directory.
    drop_ins.sort();
    for (_, path) in drop_ins {
        config.merge_drop_in(files, path);
    }
    config
}
