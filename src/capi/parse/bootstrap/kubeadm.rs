//! KubeadmConfigTemplate.
//!
//! `kubeadm join` starts from the workload cluster's `kubelet-config` ConfigMap. We do not read that, and take it to
//! leave our settings at their defaults.

use std::path::Path;

use serde_json::{Value, json};

use super::{
    Fields,
    files::Files,
    kubelet::{self, Config, Flags},
    yaml,
};
use crate::{capi::parse::taint, model::observed::bootstrap::BootstrapTemplate};

/// kubeadm writes its own configuration here, over any file of that name.
const OWN_CONFIG: &str = "/var/lib/kubelet/config.yaml";
/// The kubelet's systemd unit reads one of these: the first from a deb package, the second from an RPM.
const ENVIRONMENT_FILES: [&str; 2] = ["/etc/default/kubelet", "/etc/sysconfig/kubelet"];

pub fn read(spec: Fields<'_>) -> BootstrapTemplate {
    let join = spec.at("joinConfiguration");
    let files = Files::of(spec);

    let mut flags = registration_flags(join.at("nodeRegistration"));
    flags.push_words(&environment_args(&files));

    let mut config = match flags.last("config") {
        None | Some(OWN_CONFIG) => Config::load(patched_config(join, &files)),
        Some(path) => Config::load_file(&files, Path::new(path)),
    };
    config.merge_config_dir(&files, &flags);
    kubelet::read(spec, &files, &config, &flags)
}

fn registration_flags(registration: Fields<'_>) -> Flags {
    let mut flags = Flags::default();
    // Cluster API adds a taint of its own to this list. So the flag is always there, and `registerWithTaints` in a
    // KubeletConfiguration never counts.
    let taints = registration.items("taints").filter_map(taint);
    let taints = Vec::from_iter(taints.map(|taint| taint.to_string()));
    flags.push("register-with-taints", &taints.join(","));

    // A list of names and values in v1beta2, and a map before.
    let extra = registration.at("kubeletExtraArgs");
    if extra.value().is_array() {
        for arg in extra.items("") {
            flags.push(&arg.text("name"), &arg.text("value"));
        }
    } else {
        for (name, value) in extra.pairs("") {
            flags.push(name, value);
        }
    }
    flags
}

/// The words of `KUBELET_EXTRA_ARGS`, which come last on the command line.
fn environment_args(files: &Files<'_>) -> Vec<String> {
    let path = ENVIRONMENT_FILES
        .into_iter()
        .map(Path::new)
        .find(|path| files.has(path));
    let text = path.and_then(|path| files.text(path)).unwrap_or_default();
    let joined = text.replace("\\\n", " ");
    let mut lines = joined.lines().rev();
    let value = lines.find_map(|line| line.trim().strip_prefix("KUBELET_EXTRA_ARGS="));
    let words = value.unwrap_or_default().split_whitespace();
    words.map(|word| word.replace(['"', '\''], "")).collect()
}

fn patched_config(join: Fields<'_>, files: &Files<'_>) -> Value {
    let mut config = json!({});
    let Some(directory) = join.str("patches.directory") else {
        return config;
    };
    let is_for_the_kubelet = |path: &&Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("kubeletconfiguration")
    };
    let patches = files.under(Path::new(directory), &["json", "yaml"]);
    for path in patches.into_iter().filter(is_for_the_kubelet) {
        for patch in files.documents(path) {
            if !apply_patch(&mut config, &patch) {
                files.fault(path, "is not a patch that applies to an empty KubeletConfiguration");
            }
        }
    }
    config
}

fn apply_patch(config: &mut Value, patch: &Value) -> bool {
    match patch {
        Value::Array(operations) => operations.iter().all(|each| yaml::apply_operation(config, each)),
        // None of our settings has a merge key, so a strategic patch acts on them as a plain merge patch does.
        Value::Object(_) => {
            json_patch::merge(config, patch);
            true
        }
        _ => false,
    }
}
