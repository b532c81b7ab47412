//! TalosConfigTemplate: a machine configuration, then JSON patches, then strategic merge patches.

use std::path::Path;

use serde_json::{Value, json};

use super::{
    Fields,
    files::Files,
    huge_pages,
    kubelet::{self, Config, Flags},
    yaml,
};
use crate::model::{
    base::labels::{Taint, parse_label, parse_taint},
    observed::bootstrap::BootstrapTemplate,
};

const EXTRA_ARGS: &str = "/machine/kubelet/extraArgs";
const EXTRA_CONFIG: &str = "/machine/kubelet/extraConfig";
const LABELS: &str = "/machine/nodeLabels";
const TAINTS: &str = "/machine/nodeTaints";
const SYSCTLS: &str = "/machine/sysctls";
const SYSFS: &str = "/machine/sysfs";

pub fn read(spec: Fields<'_>) -> BootstrapTemplate {
    let machine = machine_config(spec);
    let part = |pointer| machine.pointer(pointer).unwrap_or(&Value::Null);
    let entries = |pointer| part(pointer).as_object().into_iter().flatten();

    let mut flags = Flags::default();
    for (name, values) in entries(EXTRA_ARGS) {
        for value in yaml::scalars(values) {
            flags.push(name, &value);
        }
    }
    let mut template = kubelet::read(spec, &Files::of(spec), &kubelet_config(part(EXTRA_CONFIG)), &flags);

    // Talos puts these on the Node itself.
    let label = |(key, value): (&String, &Value)| parse_label(&format!("{key}={}", text_or_empty(value)));
    template.labels.extend(entries(LABELS).filter_map(label));
    template.taints.extend(entries(TAINTS).filter_map(node_taint));
    let settings = entries(SYSCTLS).chain(entries(SYSFS));
    template.huge_pages = huge_pages::of_settings(settings.map(|(name, value)| (name.clone(), text_or_empty(value))));
    template
}

fn kubelet_config(extra_config: &Value) -> Config {
    let mut config = extra_config.as_object().cloned().unwrap_or_default();
    // Any reservation of the user's replaces all of Talos's own. These are a worker's, from Talos 1.8.
    let reserved = extra_config["systemReserved"].as_object();
    if reserved.is_none_or(|reserved| reserved.is_empty()) {
        let defaults = json!({"cpu": "50m", "memory": "384Mi", "ephemeral-storage": "256Mi"});
        config.insert("systemReserved".to_owned(), defaults);
    }
    Config::load(config.into())
}

/// Its value is `value:Effect`, or the effect alone.
fn node_taint((key, value): (&String, &Value)) -> Option<Taint> {
    let text = text_or_empty(value);
    let (value, effect) = text.split_once(':').unwrap_or(("", &text));
    parse_taint(&format!("{key}={value}:{effect}"))
}

fn text_or_empty(value: &Value) -> String {
    yaml::scalar(value).unwrap_or_default()
}

fn machine_config(spec: Fields<'_>) -> Value {
    // A generated worker configuration has a `kubelet` section, and sets nothing that we read.
    let mut config = json!({"machine": {"kubelet": {}, "sysctls": {}, "sysfs": {}}});
    if spec.str("generateType") == Some("none") {
        apply_text(&mut config, spec.at("data"), "data");
    }
    for (index, operation) in spec.items("configPatches").enumerate() {
        if !apply_operation(&mut config, operation.value()) {
            spec.fault(format!("configPatches[{index}] does not apply"));
        }
    }
    for (index, patch) in spec.items("strategicPatches").enumerate() {
        apply_text(&mut config, patch, &format!("strategicPatches[{index}]"));
    }
    config
}

/// Talos tells the two kinds of patch apart by their shape.
fn apply_text(config: &mut Value, text: Fields<'_>, place: &str) {
    let Some(documents) = yaml::documents(text.str("").unwrap_or_default()) else {
        return text.fault(format!("{place} is not valid YAML"));
    };
    for document in documents {
        let applied = match &document {
            Value::Array(operations) => operations.iter().all(|each| apply_operation(config, each)),
            Value::Object(_) => {
                merge(config, as_machine_config(&document));
                true
            }
            _ => false,
        };
        if !applied {
            text.fault(format!("{place} does not apply"));
        }
    }
}

/// We lack the rest of the generated configuration, so an operation on that is passed over.
fn apply_operation(config: &mut Value, operation: &Value) -> bool {
    let target = Path::new(operation["path"].as_str().unwrap_or_default());
    let overlaps = |part: &str| target.starts_with(part) || Path::new(part).starts_with(target);
    let concerns_us = [EXTRA_ARGS, EXTRA_CONFIG, LABELS, TAINTS, SYSCTLS, SYSFS]
        .into_iter()
        .any(overlaps);
    !concerns_us || yaml::apply_operation(config, operation)
}

/// From Talos 1.14 these settings also have documents of their own.
fn as_machine_config(document: &Value) -> Value {
    let field = |name: &str| {
        let value = if is_deletion(document) {
            document
        } else {
            &document[name]
        };
        value.clone()
    };
    match document["kind"].as_str() {
        None => json!({"machine": document["machine"]}),
        Some("KubeletConfig") => {
            json!({"machine": {"kubelet": {"extraArgs": field("extraArgs"), "extraConfig": field("config")}}})
        }
        Some("KubeNodeConfig") => json!({"machine": {"nodeLabels": field("labels"), "nodeTaints": field("taints")}}),
        Some("SysctlConfig") => json!({"machine": {"sysctls": field("params")}}),
        Some("SysfsConfig") => json!({"machine": {"sysfs": field("params")}}),
        Some(_) => Value::Null,
    }
}

/// Talos's strategic merge: maps are merged, lists are joined, and all else is replaced.
fn merge(config: &mut Value, patch: Value) {
    if patch.is_object() && !config.is_object() {
        *config = json!({});
    }
    match (config, patch) {
        (_, Value::Null) => {}
        (Value::Object(fields), Value::Object(patch)) => {
            for (key, value) in patch {
                if is_deletion(&value) {
                    fields.remove(&key);
                } else {
                    merge(fields.entry(key).or_insert(Value::Null), value);
                }
            }
        }
        (Value::Array(entries), Value::Array(more)) => entries.extend(more),
        (config, patch) => *config = patch,
    }
}

fn is_deletion(patch: &Value) -> bool {
    patch["$patch"] == "delete"
}
