//! Who keeps a MachineDeployment, by the traces that each tool leaves on it.

use crate::{
    capi::fields::Fields,
    model::observed::{
        annotations::{MAX_SIZE, MIN_SIZE},
        objects::Tool,
        pool::{POOL_HOSTS, POOL_MAX_PER_HOST},
    },
};

/// Each tool, a part of the keys of its labels or annotations, and the start of its field managers' names. Helm comes
/// last, since the others often render charts.
const TRACES: [(Tool, &str, &str); 4] = [
    (Tool::Flux, "kustomize.toolkit.fluxcd.io/", "kustomize-controller"),
    (Tool::ArgoCd, "argocd.argoproj.io/", "argocd"),
    (Tool::Terraform, "terraform.io/", "Terraform"),
    (Tool::Helm, "meta.helm.sh/", "helm"),
];

pub fn tool(object: Fields<'_>) -> Option<Tool> {
    let keys = || {
        object
            .pairs("metadata.labels")
            .chain(object.pairs("metadata.annotations"))
    };
    let managers = || {
        object
            .items("metadata.managedFields")
            .filter_map(|entry| entry.str("manager"))
    };
    let has_left_a_trace = |(_, key, manager): &(Tool, &str, &str)| {
        keys().any(|(found, _)| found.contains(key)) || managers().any(|found| found.starts_with(manager))
    };
    TRACES.into_iter().find(has_left_a_trace).map(|(tool, ..)| tool)
}

/// `kubectl apply` has other names, and does work from a manifest.
pub fn annotated_by_hand(object: Fields<'_>) -> Vec<&'static str> {
    let is_by_hand = |manager: &str| matches!(manager, "kubectl-annotate" | "kubectl-edit" | "kubectl-patch");
    let has_only_such = |key: &&str| {
        let mut managers = object.managers_of_annotation(key).peekable();
        managers.peek().is_some() && managers.all(is_by_hand)
    };
    [MIN_SIZE, MAX_SIZE, POOL_HOSTS, POOL_MAX_PER_HOST]
        .into_iter()
        .filter(has_only_such)
        .collect()
}
