//! How to put annotations on a MachineDeployment so that they stay.

use crate::model::{base::shell::quoted, observed::objects::MachineDeployment};

pub fn instructions(deployment: &MachineDeployment, annotations: &[(&str, String)]) -> String {
    let cluster = &deployment.cluster;
    match &deployment.topology_name {
        // The topology controller owns the MachineDeployment, and passes its entry's annotations on. Without the sizes,
        // Cluster API would answer the loss of `replicas` with 1.
        Some(entry) => format!(
            "In Cluster {}, add to the metadata.annotations of the entry {entry} of \
             spec.topology.workers.machineDeployments:{}\nOnce that is applied, take replicas off the entry.",
            cluster.name,
            String::from_iter(annotations.iter().map(|(key, value)| format!("\n{key}: {value:?}"))),
        ),
        None => format!(
            "kubectl -n {} annotate machinedeployment {}{}",
            quoted(cluster.namespace.as_deref().unwrap_or_default()),
            quoted(deployment.meta.name()),
            String::from_iter(
                annotations
                    .iter()
                    .map(|(key, value)| format!(" {key}={}", quoted(value)))
            ),
        ),
    }
}
