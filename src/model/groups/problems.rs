//! Faults that a person has to mend, each with its fix.

use std::{ptr, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr, VariantArray};

use super::{
    advice::{to_annotate, to_end_a_contest},
    holds::{Hold, HoldReason},
    member::Member,
    node_template::unreadable_bootstrap,
    verdict::drain::{Draining, NO_CONTROL_PLANE, TO_BE_DRAINED},
};
use crate::model::{
    base::shell::quoted,
    base::units::age,
    observed::{
        annotations::{FIELD_MANAGER, GroupSettings, Options},
        claims::{CLAIM_PREFIX, CLAIMS_LEASE, LONGEST_CLAIM_BYTES, MOST_HOSTS_CLAIMED},
        host_states::{HOSTS_CONFIG_MAP, HostState},
        inventory::{Kind, RESET_MEMORY},
        neighbours::NeighbourSight,
        node::Node,
        notes::Duty,
        objects::MachineDeployment,
        world::World,
    },
    resolve::links::{MachineLinks, vmid_in},
};

/// How long a new Node may wait for its providerID, from the cloud controller manager or from us.
const CCM_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display, IntoStaticStr, VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum ProblemCode {
    AnnotationIgnored,
    AnnotationsByHand,
    ApiUnreachable,
    AutoscalerHalted,
    AutoscalerMayHalt,
    BootstrapHidden,
    BootstrapUnreadable,
    ForeignMark,
    HostGone,
    HostGroupEdited,
    HostStateUnreadable,
    KeepingFailed,
    WriteFailed,
    ClaimUnreadable,
    MachineFailed,
    NeighboursHidden,
    NeverJoined,
    NeverStarted,
    NoDrain,
    OptionsResetStartupTime,
    OrphanedNode,
    OrphanedVm,
    PoolAbandoned,
    PoolAdoptable,
    PoolConcentrated,
    PoolHostLeftOut,
    PoolHostUnknown,
    PoolNameTaken,
    PoolNotSelected,
    PoolUnreadable,
    PoolWriteFailed,
    ProviderError,
    ProviderIdMismatch,
    ProviderIdMissing,
    ReplacementFailed,
    ReplicasContested,
    UnknownHost,
    Unreadable,
    UnreadyNodes,
    VolumesHidden,
    WrongOwner,
    WrongWorkloadCluster,
}

impl ProblemCode {
    /// Whether it stops nodes from being added or used, rather than merely risking it.
    pub fn is_error(self) -> bool {
        match self {
            Self::ApiUnreachable
            | Self::AutoscalerHalted
            | Self::KeepingFailed
            | Self::WriteFailed
            | Self::MachineFailed
            | Self::NoDrain
            | Self::WrongOwner
            | Self::NeverJoined
            | Self::NeverStarted
            | Self::PoolUnreadable
            | Self::PoolWriteFailed
            | Self::ReplacementFailed
            | Self::UnreadyNodes
            | Self::ProviderIdMismatch
            | Self::ProviderIdMissing
            | Self::Unreadable
            | Self::WrongWorkloadCluster => true,
            Self::AnnotationIgnored
            | Self::BootstrapHidden
            | Self::AutoscalerMayHalt
            | Self::ProviderError
            | Self::BootstrapUnreadable
            | Self::HostGone
            | Self::HostGroupEdited
            | Self::HostStateUnreadable
            | Self::NeighboursHidden
            | Self::PoolAbandoned
            | Self::PoolHostLeftOut
            | Self::PoolHostUnknown
            | Self::PoolNameTaken
            | Self::PoolNotSelected
            | Self::ForeignMark
            | Self::OptionsResetStartupTime
            | Self::ReplicasContested
            | Self::AnnotationsByHand
            | Self::OrphanedNode
            | Self::ClaimUnreadable
            | Self::OrphanedVm
            | Self::PoolAdoptable
            | Self::PoolConcentrated
            | Self::VolumesHidden
            | Self::UnknownHost => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub code: ProblemCode,
    pub message: String,
    pub fix: String,
}

impl Problem {
    pub fn new(code: ProblemCode, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            fix: fix.into(),
        }
    }
}

pub fn of_group(
    world: &World,
    deployment: &MachineDeployment,
    settings: &GroupSettings,
    members: &[Member],
    holds: &[Hold],
) -> Vec<Problem> {
    let is_ours_to_fill_in = |links: &&MachineLinks| {
        let is_new_and_empty = |node: &Arc<Node>| node.provider_id.is_none() && world.age_of_node(node) <= CCM_PATIENCE;
        world.policy.sets_provider_id && links.node.as_ref().is_some_and(is_new_and_empty)
    };
    let links = members.iter().map(|member| &**member);
    let mut problems = provider_ids(links.filter(|links| !is_ours_to_fill_in(links)), world);
    problems.extend(holds.iter().filter_map(of_hold));

    if let Some(failure) = &deployment.replacements.failure {
        problems.push(Problem::new(
            ProblemCode::ReplacementFailed,
            format!(
                "a new Machine was undone, and the one that it was to replace stays: {}",
                failure.cause
            ),
            format!(
                "Mend the cause, or revert the change. The next try is at {:.0}.",
                failure.retry_at()
            ),
        ));
    }
    if let Some(manager) = rival_manager(deployment, world.now) {
        problems.push(Problem::new(
            ProblemCode::ReplicasContested,
            format!("field manager {manager} also sets replicas"),
            to_end_a_contest(deployment),
        ));
    }
    if let Some(tool) = deployment.tool.filter(|_| !deployment.annotated_by_hand.is_empty()) {
        let with_its_value = |key: &&'static str| Some((*key, deployment.annotations.get(*key)?.clone()));
        problems.push(Problem::new(
            ProblemCode::AnnotationsByHand,
            format!("{tool} keeps it, and can take off the annotations that were set with kubectl"),
            to_annotate(
                deployment,
                &Vec::from_iter(deployment.annotated_by_hand.iter().filter_map(with_its_value)),
            ),
        ));
    }
    if !settings.disregarded.is_empty() {
        problems.push(Problem::new(
            ProblemCode::AnnotationIgnored,
            settings.disregarded.join("; "),
            "Correct or remove that value. Until then it has no effect.",
        ));
    }
    problems.extend(unreadable_bootstrap(world, deployment));
    if settings.options != Options::default() && world.autoscaler.options_lose_startup_time {
        problems.push(Problem::new(
            ProblemCode::OptionsResetStartupTime,
            "with autoscaling-options annotations, cluster-autoscaler 1.35 and later counts booting Nodes as unready",
            "Remove those annotations and use cluster-autoscaler's own flags.",
        ));
    }
    problems
}

/// Problems outside any group. `others` are the cluster's remaining Machines, the control plane's among them.
pub fn of_cluster(world: &World, others: &[MachineLinks]) -> Vec<Problem> {
    let World { pve, policy, .. } = world;
    let mut problems = provider_ids(others.iter(), world);
    if !policy.every_cluster && world.inventory.is_usable() && world.inventory.clusters.is_empty() {
        problems.push(Problem::new(
            ProblemCode::Unreadable,
            format!("there is no Cluster {} yet", policy.cluster),
            "Check --cluster-name and --namespace. For a cluster that Cluster API did not make, run `pve-autoscaler attach`.",
        ));
    }
    let proxmox_cluster = world.inventory.proxmox_cluster(&policy.cluster);
    if let Some(error) = proxmox_cluster.and_then(|cluster| cluster.error.as_ref()) {
        problems.push(Problem::new(
            ProblemCode::ProviderError,
            format!("the infrastructure provider says of the ProxmoxCluster: {error}"),
            "Check its PVE URL and token, and its log.",
        ));
    }
    if let Some(resources) = pve.resources.get() {
        for host in policy.hosts.keys().filter(|host| !resources.hosts.contains_key(*host)) {
            problems.push(Problem::new(
                ProblemCode::UnknownHost,
                format!("the configuration names a host {host}, which PVE does not have"),
                "Correct or remove it under `hosts`.",
            ));
        }
    }
    problems.extend(of_host_states(world));
    if let NeighbourSight::Closed(why) = &world.inventory.neighbours {
        problems.push(Problem::new(
            ProblemCode::NeighboursHidden,
            format!("the Machines that other namespaces have on their way are not counted: {why}"),
            "Set the chart's allNamespaces, which grants the rights to list and watch them.",
        ));
    }
    problems
}

/// What makes every removal in the cluster less safe than it should be.
pub fn of_removals(world: &World, draining: Draining) -> Vec<Problem> {
    let mut problems = Vec::new();
    if draining == Draining::IsSkipped && !world.inventory.nodes.is_empty() {
        let message = format!("{NO_CONTROL_PLANE}, so Cluster API drains no Node, and we replace no worker");
        problems.push(Problem::new(ProblemCode::NoDrain, message, TO_BE_DRAINED));
    }
    if world.inventory.is_closed_to_us(Kind::Volume) {
        problems.push(Problem::new(
            ProblemCode::VolumesHidden,
            "we may not list persistentvolumes, so no worker is replaced, and a scale-down can destroy a local volume",
            "Grant list and watch on persistentvolumes and persistentvolumeclaims in the workload cluster, as the chart does.",
        ));
    }
    if let Some(error) = world.notes.failures.get(&Duty::KeepingNodes) {
        problems.push(Problem::new(
            ProblemCode::KeepingFailed,
            format!("cluster-autoscaler may evict pods from a Node that cannot be removed, as it cannot be annotated: {error}"),
            "Grant patch on nodes in the workload cluster, as the chart does.",
        ));
    }
    problems
}

/// The failures that have no problem of their own.
pub fn of_chores(world: &World) -> impl Iterator<Item = Problem> {
    world.notes.failures.iter().filter_map(|(duty, error)| {
        let what = match duty {
            Duty::KeepingNodes | Duty::HostGroups(_) | Duty::Surveying => return None,
            Duty::TouchingMachines => "the Machine of a migrated VM cannot be annotated".to_owned(),
            Duty::IdentifyingNodes => "a Node's empty providerID cannot be filled in".to_owned(),
            Duty::Remembering => "what a group's Nodes have cannot be noted on it".to_owned(),
            Duty::Tidying => "earlier removals cannot be finished".to_owned(),
            Duty::WithdrawingClaims => "our expired claims cannot be taken off the Lease".to_owned(),
            Duty::DrainNotices => "the annotations of a drain or a rebalancing cannot be written".to_owned(),
            Duty::Replacing(Some(pool)) => format!("the workers of pool {pool} cannot be replaced"),
            Duty::Replacing(None) => "workers cannot be moved".to_owned(),
        };
        let fix =
            "We keep trying. If a webhook, a policy or RBAC refuses the write, let it through for our service account.";
        Some(Problem::new(ProblemCode::WriteFailed, format!("{what}: {error}"), fix))
    })
}

/// The first that we do not charge.
pub fn of_claims(world: &World) -> Option<Problem> {
    let (id, _) = world.seen_claims().find(|(_, entry)| entry.claim.is_none())?;
    let annotation = format!("{CLAIM_PREFIX}{id}");
    Some(Problem::new(
        ProblemCode::ClaimUnreadable,
        format!(
            "annotation {annotation} of Lease {CLAIMS_LEASE} is ignored, as it is no claim of at most \
             {LONGEST_CLAIM_BYTES} bytes and {MOST_HOSTS_CLAIMED} hosts"
        ),
        format!(
            "kubectl -n {} annotate lease {CLAIMS_LEASE} {}",
            quoted(&world.policy.shared_namespace),
            quoted(&format!("{annotation}-"))
        ),
    ))
}

/// The first fault in the ConfigMap.
fn of_host_states(world: &World) -> Option<Problem> {
    let entries = || world.host_states().into_iter().flat_map(|states| &states.entries);
    let unreadable = entries().find(|(_, entry)| HostState::parse(entry).is_none());
    let unreadable = unreadable.map(|(host, entry)| {
        Problem::new(
            ProblemCode::HostStateUnreadable,
            format!("the ConfigMap {HOSTS_CONFIG_MAP} says {entry:?} of {host}, which counts as cordoned"),
            "Write cordoned or draining, or remove the entry.",
        )
    });
    let unknown = entries().find(|(host, _)| world.pve.has_left(host));
    let unknown = unknown.map(|(host, _)| {
        Problem::new(
            ProblemCode::HostStateUnreadable,
            format!("the ConfigMap {HOSTS_CONFIG_MAP} names a host {host}, which PVE does not have"),
            "Correct the name. If the host was retired, remove the entry with `pve-autoscaler uncordon`.",
        )
    });
    unreadable.or(unknown)
}

/// A hold is a problem unless it was asked for, or passes by itself.
fn of_hold(hold: &Hold) -> Option<Problem> {
    let code = match hold.reason {
        HoldReason::ApiUnreachable => ProblemCode::ApiUnreachable,
        HoldReason::WrongWorkloadCluster => ProblemCode::WrongWorkloadCluster,
        HoldReason::Unreadable => ProblemCode::Unreadable,
        HoldReason::UnreadyNodes => ProblemCode::UnreadyNodes,
        HoldReason::Topology => ProblemCode::ReplicasContested,
        HoldReason::ForeignMark => ProblemCode::ForeignMark,
        _ => return None,
    };
    Some(Problem::new(code, &hold.message, &hold.fix))
}

/// A reason why Cluster API will never match a Node to its Machine.
pub struct ProviderIdFault {
    pub code: ProblemCode,
    pub fix: &'static str,
}

pub fn provider_id_fault(links: &MachineLinks, world: &World) -> Option<ProviderIdFault> {
    let node = links.node.as_ref()?;
    let Some(actual) = node.provider_id.as_deref() else {
        let ccm_may_still_come = node.awaits_ccm && world.age_of_node(node) <= CCM_PATIENCE;
        return (!ccm_may_still_come).then_some(ProviderIdFault {
            code: ProblemCode::ProviderIdMissing,
            fix: "Install the Proxmox CCM with config.features.provider: capmox, or give the kubelet \
                  --provider-id=proxmox://<SMBIOS UUID>. A running provider fills it in for a worker whose kubelet \
                  waits for no CCM.",
        });
    };
    let expected = links.expected_id()?;
    // Equal names are one copy, and not reading them spares a large cluster thousands of waits for memory.
    if ptr::eq(actual, expected) || actual == expected {
        return None;
    }
    let is_the_ccms_default_form = vmid_in(actual).is_some();
    let fix = if is_the_ccms_default_form {
        "Set config.features.provider: capmox in the Proxmox CCM. A providerID cannot be changed, so then replace \
         the Nodes."
    } else {
        "Have the kubelet or the CCM write proxmox://<SMBIOS UUID> (for Talos, set \
         metadataSettings.providerIDInjection). Then replace the Nodes."
    };
    Some(ProviderIdFault {
        code: ProblemCode::ProviderIdMismatch,
        fix,
    })
}

/// One problem for each kind of fault, however many Machines have it.
fn provider_ids<'a>(machines: impl Iterator<Item = &'a MachineLinks>, world: &World) -> Vec<Problem> {
    let mut problems: Vec<Problem> = Vec::new();
    for links in machines.filter(|links| !links.machine.meta.deleting) {
        let (Some(fault), Some(node)) = (provider_id_fault(links, world), &links.node) else {
            continue;
        };
        if problems.iter().any(|problem| problem.code == fault.code) {
            continue;
        }
        let role = if links.machine.control_plane {
            "control-plane Node"
        } else {
            "Node"
        };
        let actual = node
            .provider_id
            .as_ref()
            .map_or("no providerID".to_owned(), |id| format!("providerID {id}"));
        let expected = links.expected_id().unwrap_or("one");
        let message = format!(
            "{role} {} has {actual}, and Cluster API waits for {expected}",
            node.meta.name()
        );
        problems.push(Problem::new(fault.code, message, fault.fix));
    }
    problems
}

/// A field manager that has taken `replicas` from us more than once, or is of a kind that always will.
pub fn rival_manager(deployment: &MachineDeployment, now: Timestamp) -> Option<&str> {
    let recent = deployment
        .resets
        .iter()
        .filter(|reset| age(now, reset.at) < RESET_MEMORY);
    let resetters: Vec<&str> = recent.map(|reset| reset.manager.as_str()).collect();
    let did_so_twice = |name: &&str| resetters.iter().filter(|other| *other == name).count() > 1;
    if let Some(name) = resetters.iter().copied().find(did_so_twice) {
        return Some(name);
    }
    let mut others = deployment
        .replica_managers
        .iter()
        .filter(|manager| manager.name != FIELD_MANAGER);
    let insistent = others.find(|manager| manager.applies || manager.name.starts_with("argocd"))?;
    Some(&insistent.name)
}
