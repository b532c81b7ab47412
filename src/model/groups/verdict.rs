//! May this Machine go? Every removal, every prediction and every view asks [`judge`].

pub mod drain;
mod vm;
mod workload;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use self::drain::Draining;
pub use self::vm::Vm;
use super::member::Member;
use crate::model::{base::ids::HostName, observed::world::World};

/// PVE and the pods are read again before a removal. If PVE is too slow for that, the last regular poll will do.
const FRESH: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq)]
pub enum Occasion {
    /// cluster-autoscaler removes it, and has moved its pods first.
    ScaleDown,
    /// We remove it, and rely on Cluster API to drain it. Its pods' new Node may be on any of these hosts.
    Replacement(Vec<HostName>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    /// For planning and showing. What is read only just before a removal counts as far as it has been read.
    LastKnown,
    /// For the write itself.
    Fresh,
}

/// Why a Machine stays. The names are in annotations, JSON and metrics.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display, EnumString, IntoStaticStr, VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum KeepReason {
    /// Its VMID is another guest's, or may be.
    Vmid,
    /// Its VM has another VMID by now.
    Renumbered,
    Migrated,
    HostOffline,
    HostGone,
    HaResource,
    Protected,
    Replicated,
    Locked,
    VmPaused,
    /// PVE cannot say whether one of the above holds.
    VmUnread,
    LocalVolume,
    VolumesUnread,
    NoDrain,
    TiedPod,
    PodsUnread,
}

impl KeepReason {
    /// Whether it takes PVE to learn that it has ended.
    pub fn is_about_the_vm(self) -> bool {
        !matches!(
            self,
            Self::LocalVolume | Self::VolumesUnread | Self::NoDrain | Self::TiedPod | Self::PodsUnread
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outlook {
    /// It holds until a person acts.
    Lasts,
    /// It ends by itself, as a backup's lock does.
    Passes,
    /// Nothing is known against the removal, and too little for it.
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Objection {
    pub reason: KeepReason,
    pub outlook: Outlook,
    /// A clause about the Machine, such as "its VM 105 is protected".
    pub message: String,
    /// What would free it.
    pub fix: String,
}

impl Objection {
    fn new(reason: KeepReason, outlook: Outlook, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            reason,
            outlook,
            message: message.into(),
            fix: fix.into(),
        }
    }

    pub fn is_known(&self) -> bool {
        self.outlook != Outlook::Unknown
    }

    /// The value of a Node's `kept` annotation.
    pub fn annotation(&self) -> String {
        format!("{}: {}", self.reason, self.message)
    }

    /// What was last known of a Node's VM, perhaps by an earlier run of ours.
    pub fn noted_on(member: &Member) -> Option<Self> {
        let (reason, message) = member.node.as_ref()?.kept.as_ref()?.split_once(": ")?;
        let reason = reason
            .parse()
            .ok()
            .filter(|reason: &KeepReason| reason.is_about_the_vm())?;
        Some(Self::new(
            reason,
            Outlook::Passes,
            message,
            "It stays until PVE shows that this has ended.",
        ))
    }
}

/// What is the same for all the Machines of a group.
#[derive(Clone, Copy, Debug)]
pub struct Grounds {
    pub discards_local_volumes: bool,
    pub draining: Draining,
}

/// `None` if it may go. Otherwise the objection that will last longest, so that nobody waits for a lesser one to pass.
pub fn judge(
    world: &World,
    grounds: Grounds,
    member: &Member,
    occasion: &Occasion,
    evidence: Evidence,
) -> Option<Objection> {
    let is_ready = member.node.as_ref().is_some_and(|node| node.ready);
    let vm = Vm::of(member, world);
    let mut objections = Vec::from_iter(vm.as_ref().and_then(Vm::objection));

    // A Ready Node shows that its VM is there, so idle nodes still go while PVE is down.
    let goes_by_the_last_known = is_ready && *occasion == Occasion::ScaleDown;
    let doubt = || vm.as_ref()?.doubt(evidence);
    if goes_by_the_last_known {
        objections.extend(Objection::noted_on(member).filter(|_| vm.as_ref().is_some_and(Vm::is_unconfirmed)));
    } else {
        objections.extend(doubt());
    }

    // With its VM, its data and its pods have gone too.
    let is_lost = !is_ready && vm.as_ref().is_some_and(Vm::is_destroyed);
    if !is_lost {
        objections.extend(workload::data(world, grounds, member, occasion));
        if let Occasion::Replacement(hosts) = occasion {
            objections.extend(drain::objection(grounds.draining, member));
            objections.extend(workload::pods(world, member, hosts, evidence));
        }
    }
    objections.into_iter().min_by_key(|objection| objection.outlook as u8)
}
