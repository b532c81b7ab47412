//! Whether cluster-autoscaler will spread new nodes over look-alike groups.

use std::collections::{BTreeMap, BTreeSet};

use super::{Findings, Level};
use crate::model::{
    base::{labels::Labels, shell::quoted},
    groups::{
        group::NodeGroup,
        node_template::{REGIONS, ZONES},
    },
    observed::node::HOSTNAME,
};

const IGNORED_BY_THE_CHART: [&str; 6] = [
    "topology.proxmox.sinextra.dev/zone",
    "topology.proxmox.sinextra.dev/region",
    "node.kubernetes.io/instance-type",
    "beta.kubernetes.io/instance-type",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/os",
];

pub fn check(findings: &mut Findings, groups: &[NodeGroup]) {
    let (ignored, differing): (Vec<&str>, Vec<&str>) = labels_that_differ(groups)
        .into_iter()
        .partition(|label| IGNORED_BY_THE_CHART.contains(label));
    if !differing.is_empty() {
        let message = format!(
            "cluster-autoscaler will not balance look-alike groups that differ in {}",
            differing.join(", ")
        );
        let flags = Vec::from_iter(
            differing
                .iter()
                .map(|label| format!("--balancing-ignore-label={}", quoted(label))),
        );
        let fix = format!(
            "If it should, list them in the chart's clusterAutoscaler.extraBalancingIgnoreLabels, or pass it:\n{}",
            flags.join(" ")
        );
        findings.add(Level::Warning, "balancing", message, fix);
    } else if ignored.is_empty() {
        findings.ok("balancing", "no label sets look-alike groups apart");
    } else {
        let labels = ignored.join(", ");
        findings.ok(
            "balancing",
            format!("look-alike groups differ only in {labels}, which the chart's flags ignore"),
        );
    }
}

/// Compares what cluster-autoscaler would: a live Node where the group has one, else its template.
fn labels_that_differ(groups: &[NodeGroup]) -> BTreeSet<&str> {
    fn labels(group: &NodeGroup) -> Option<&Labels> {
        let live = group
            .members
            .iter()
            .find_map(|member| Some(&*member.node.as_ref()?.labels));
        live.or(group.node_template.as_ref().map(|template| &template.labels))
    }
    let ignored_anyway = [HOSTNAME, ZONES[0], ZONES[2], REGIONS[0], REGIONS[2]];
    let mut first_of_kind = BTreeMap::new();
    let mut differing = BTreeSet::new();
    for (group, ours) in groups.iter().filter_map(|group| Some((group, labels(group)?))) {
        let theirs: &Labels = first_of_kind.entry(group.balancing_key()).or_insert(ours);
        let keys = ours.keys().chain(theirs.keys()).map(String::as_str);
        differing.extend(keys.filter(|key| ours.get(*key) != theirs.get(*key) && !ignored_anyway.contains(key)));
    }
    differing
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn the_labels_are_the_charts() {
        let values = std::fs::read_to_string("deploy/helm/pve-autoscaler/values.yaml").unwrap();
        let values: Value = serde_saphyr::from_str(&values).unwrap();
        assert_eq!(
            values["clusterAutoscaler"]["flags"]["balancing-ignore-label"],
            json!(super::IGNORED_BY_THE_CHART)
        );
    }
}
