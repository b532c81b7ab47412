//! Whether the provider would destroy the Machine's own VM, and no other.
//!
//! CAPMOX asks the host that it has on record to destroy whichever guest has the VMID. So it destroys a stranger that
//! has taken the id, and calls a VM that has migrated gone. If PVE refuses, it has stopped the VM by then, and fails
//! for ever.

use jiff::Timestamp;

use super::{Evidence, FRESH, KeepReason, Objection, Outlook};
use crate::model::{
    base::{ids::HostName, shell::quoted, units::age},
    groups::member::Member,
    observed::{
        infrastructure::ProxmoxMachine,
        pve::{GuestRow, Reading, VmState},
        world::World,
    },
    resolve::other_pves::clusters_elsewhere,
};

const RESTORE_PVE: &str = "Restore access to PVE; `pve-autoscaler doctor` says what fails.";

/// A Machine's VMID, and what PVE last said of it.
pub struct Vm<'a> {
    world: &'a World,
    member: &'a Member,
    machine: &'a ProxmoxMachine,
    /// `None` if its ProxmoxMachine cannot be read.
    vmid: Option<u32>,
    /// In the cluster's list, unless that is from during its clone.
    row: Option<&'a GuestRow>,
    holder: Holder,
}

/// Who has the VMID.
#[derive(Clone, Copy, PartialEq)]
enum Holder {
    Itself,
    /// With when that was read.
    Another(Option<Timestamp>),
    /// A row has no name in its first seconds, nor once its host has been silent for minutes. One from during the clone
    /// counts as such too: it shows that the id is in use, and not by whom.
    Nameless,
    Nobody,
}

impl<'a> Vm<'a> {
    /// `None` if it has no VMID yet, so that its removal destroys nothing.
    pub fn of(member: &'a Member, world: &'a World) -> Option<Self> {
        let machine = member.proxmox_machine.as_deref()?;
        let vmid = match machine.meta.unreadable {
            Some(_) => None,
            None => Some(machine.vmid?),
        };
        let resources = &world.pve.resources;
        let listed = resources.get().and_then(|resources| resources.guests.get(&vmid?));
        // A clone is locked, has no name, and sits on its template's host. None of that holds for a finished VM, so such a
        // row is set aside if we saw the VM finished only after the list was read. In a later list it is a stranger's.
        let was_finished_since = machine.provisioned && !machine.was_finished_at(resources.at());
        let is_of_its_clone = |row: &GuestRow| was_finished_since && vmid.is_some_and(|vmid| row.shows_a_clone(vmid));
        let row = listed.filter(|row| !is_of_its_clone(row));
        let mut vm = Self {
            world,
            member,
            machine,
            vmid,
            row,
            holder: Holder::Nobody,
        };
        vm.holder = vm.find_holder(listed.is_some());
        Some(vm)
    }

    fn host(&self) -> Option<&'a HostName> {
        self.row.map(|row| &row.host).or(self.machine.host.as_ref())
    }

    fn state(&self) -> Option<&'a Reading<VmState>> {
        self.world.pve.vms.get(&self.vmid?)
    }

    /// A host's own list has live names. The cluster's can still show the id's previous holder.
    fn find_holder(&self, is_listed: bool) -> Holder {
        let World { pve, policy, now, .. } = self.world;
        let by_host = self.host().and_then(|host| {
            let usage = &pve.host(host).usage;
            let current = usage.within(policy.max_age, *now).filter(|_| usage.error.is_none())?;
            Some((current.guests.get(&self.vmid?)?.name.as_str(), usage.at()))
        });
        let by_row = || Some((self.row?.name.as_deref()?, pve.resources.at()));
        match by_host.or_else(by_row) {
            Some((name, _)) if name == self.machine.meta.name() || self.was_renamed_to(name) => Holder::Itself,
            Some((_, read)) => Holder::Another(read),
            None if is_listed => Holder::Nameless,
            None => Holder::Nobody,
        }
    }

    /// A guest with the UUID of a Node that is Ready is that Node's VM, whatever it is called.
    fn was_renamed_to(&self, name: &str) -> bool {
        let state = self.state().and_then(Reading::get).filter(|state| state.name == name);
        let uuids = state.and_then(|state| state.uuid.as_deref()).zip(self.member.uuid());
        self.member.is_ready() && uuids.is_some_and(|(found, ours)| found.eq_ignore_ascii_case(ours))
    }

    /// What speaks against it, by the last readings, however old.
    pub fn objection(&self) -> Option<Objection> {
        let Some(vmid) = self.vmid else {
            let why = "its ProxmoxMachine cannot be read";
            return Some(Objection::new(
                KeepReason::Vmid,
                Outlook::Lasts,
                why,
                "Correct that object.",
            ));
        };
        match self.holder {
            Holder::Another(read) => Some(self.taken(vmid, read)),
            Holder::Nobody => self
                .renumbered(vmid)
                .or_else(|| self.promised_to_another(vmid))
                .or_else(|| self.out_of_reach()),
            Holder::Itself | Holder::Nameless => self
                .out_of_reach()
                .or_else(|| self.indestructible(vmid))
                .or_else(|| self.locked(vmid))
                .or_else(|| self.migrated()),
        }
    }

    fn taken(&self, vmid: u32, read: Option<Timestamp>) -> Objection {
        // Its own clone has no name at first, and a reading from before that can show an earlier holder.
        let may_be_its_own = if self.machine.provisioned {
            !self.machine.was_finished_at(read)
        } else {
            self.is_being_made()
        };
        Objection::new(
            KeepReason::Vmid,
            if may_be_its_own {
                Outlook::Unknown
            } else {
                Outlook::Lasts
            },
            format!("VMID {vmid} belongs to a guest that does not bear its name"),
            "Do not delete the Machine, as CAPMOX would destroy that guest. If it is this Machine's VM, give it its name back. \
             Otherwise follow docs/troubleshooting.md#a-machine-whose-vmid-is-taken.",
        )
    }

    fn is_being_made(&self) -> bool {
        // Either list can be the later one.
        let usage = self.host().and_then(|host| self.world.pve.host(host).usage.get());
        let by_host = usage.and_then(|usage| usage.guests.get(&self.vmid?));
        let by_row = self.row.is_some_and(GuestRow::is_being_made);
        by_row || by_host.is_some_and(|guest| guest.being_made)
    }

    /// As after a restore from a backup into a new VMID.
    fn renumbered(&self, vmid: u32) -> Option<Objection> {
        let name = self.machine.meta.name();
        let mut guests = self
            .world
            .pve
            .resources
            .get()
            .filter(|_| self.machine.provisioned)?
            .guests
            .iter();
        let (found, _) = guests.find(|(_, row)| row.name.as_deref() == Some(name))?;
        Some(Objection::new(
            KeepReason::Renumbered,
            Outlook::Lasts,
            format!("its VM {vmid} is gone, and guest {found} bears its name, so that one would be left running"),
            format!("Restore it as VMID {vmid}. Or drain the Node, and then destroy or rename guest {found}."),
        ))
    }

    /// The id is free now, but another machine that has it written down is about to clone into it.
    fn promised_to_another(&self, vmid: u32) -> Option<Objection> {
        let inventory = &self.world.inventory;
        let is_on_another_pve = |other: &ProxmoxMachine| {
            let mut machines = inventory.machines.values();
            let owner = machines.find(|owner| owner.proxmox_machine.as_ref() == Some(&other.meta.key));
            owner.is_some_and(|owner| clusters_elsewhere(self.world).contains(&owner.cluster))
        };
        let mut others = inventory
            .proxmox_machines
            .values()
            .filter(|other| other.meta.uid != self.machine.meta.uid);
        others
            .any(|other| other.vmid == Some(vmid) && !is_on_another_pve(other))
            .then(|| {
                let why = format!("another machine has also been given VMID {vmid}");
                Objection::new(KeepReason::Vmid, Outlook::Unknown, why, "Wait until PVE lists that VM.")
            })
    }

    fn out_of_reach(&self) -> Option<Objection> {
        let host = self.host()?;
        let (reason, message, fix) = match self.world.pve.resources.get()?.hosts.get(host) {
            Some(member) if !member.offline => return None,
            Some(_) => (
                KeepReason::HostOffline,
                format!("{host} is offline, so its VMs cannot be destroyed"),
                "Bring it back. If it never will be, follow docs/operations.md#a-host-that-never-returns.",
            ),
            None => (
                KeepReason::HostGone,
                format!("{host} has left the PVE cluster, so its VMs cannot be destroyed"),
                "`pve-autoscaler doctor` prints the steps that clear its Machines.",
            ),
        };
        Some(Objection::new(reason, Outlook::Lasts, message, fix))
    }

    fn indestructible(&self, vmid: u32) -> Option<Objection> {
        let pve = &self.world.pve;
        // A reading of the id's previous holder says nothing of this VM.
        let is_its_own = |state: &&VmState| state.name == self.machine.meta.name() || self.was_renamed_to(&state.name);
        let state = self.state().and_then(Reading::get).filter(is_its_own);
        let is_an_ha_resource = pve.ha_resources.get().is_some_and(|vmids| vmids.contains(&vmid))
            || state.is_some_and(|state| state.is_ha_managed);
        let on_its_host = || format!("On {}", self.host().map_or("its host", |host| host));

        let (reason, what, fix) = if is_an_ha_resource {
            (
                KeepReason::HaResource,
                "is an HA resource".to_owned(),
                format!("On any host: `ha-manager remove vm:{vmid}`."),
            )
        } else if pve.replicated.get().is_some_and(|vmids| vmids.contains(&vmid)) {
            (
                KeepReason::Replicated,
                "has a replication job".to_owned(),
                "Find the job with `pvesr list`, and end it with `pvesr delete JOB`.".to_owned(),
            )
        } else if state?.protected {
            (
                KeepReason::Protected,
                "is protected".to_owned(),
                format!("{}: `qm set {vmid} --protection 0`.", on_its_host()),
            )
        } else {
            let what = format!("is in the state {}", state?.halted_as.as_ref()?);
            (
                KeepReason::VmPaused,
                what,
                format!("{}: `qm resume {vmid}`, or `qm stop {vmid}`.", on_its_host()),
            )
        };
        Some(Objection::new(
            reason,
            Outlook::Lasts,
            format!("its VM {vmid} {what}, so PVE would refuse to destroy it"),
            fix,
        ))
    }

    fn locked(&self, vmid: u32) -> Option<Objection> {
        // PVE does destroy a VM that was suspended to disk.
        let lock = self.row?.lock.as_ref().filter(|lock| *lock != "suspended")?;
        Some(Objection::new(
            KeepReason::Locked,
            if self.is_being_made() {
                Outlook::Unknown
            } else {
                Outlook::Passes
            },
            format!("its VM {vmid} is locked ({lock})"),
            format!("Wait for that task. If PVE shows none, run `qm unlock {vmid}` on its host."),
        ))
    }

    fn migrated(&self) -> Option<Objection> {
        let host = &self.row?.host;
        if !self.machine.looks_elsewhere_than(host) {
            return None;
        }
        let key = &self.machine.meta.key;
        let patch = format!(r#"{{"status":{{"proxmoxNode":{:?}}}}}"#, &**host);
        Some(Objection::new(
            KeepReason::Migrated,
            Outlook::Passes,
            format!("its VM has moved to {host}, where CAPMOX would not look for it"),
            format!(
                "The provider asks CAPMOX to look again. If this lasts: kubectl -n {} patch proxmoxmachine {} \
                 --subresource=status --type=merge -p {}",
                quoted(key.namespace.as_deref().unwrap_or_default()),
                quoted(&key.name),
                quoted(&patch),
            ),
        ))
    }

    /// Why the lack of an objection cannot be trusted.
    pub fn doubt(&self, evidence: Evidence) -> Option<Objection> {
        let World { pve, policy, now, .. } = self.world;
        let vmid = self.vmid?;
        let unknown = |reason, why: String| Some(Objection::new(reason, Outlook::Unknown, why, RESTORE_PVE));
        let is_old =
            |read: Option<Timestamp>| evidence == Evidence::Fresh && read.is_none_or(|read| age(*now, read) > FRESH);

        let usage = self
            .host()
            .map(|host| &pve.host(host).usage)
            .filter(|usage| usage.was_tried());
        let is_failing = pve.resources.error.is_some() || usage.is_some_and(|usage| usage.error.is_some());
        let is_listed =
            pve.resources.within(policy.cluster_max_age(), *now).is_some() && pve.saw_every_guest(&pve.resources);
        if is_failing || !is_listed || self.holder == Holder::Nameless {
            return unknown(
                KeepReason::Vmid,
                format!("PVE cannot tell us which guest has VMID {vmid}"),
            );
        }
        if is_old(pve.resources.at()) || usage.is_some_and(|usage| is_old(usage.at())) {
            return unknown(
                KeepReason::Vmid,
                format!("PVE did not confirm just now which guest has VMID {vmid}"),
            );
        }
        if self.holder != Holder::Itself {
            return None;
        }

        let unread = Reading::default();
        let state = self.state().unwrap_or(&unread);
        let needed = [
            (
                pve.may_not_audit(&pve.ha_resources),
                pve.ha_resources.at(),
                &pve.ha_resources.error,
            ),
            (pve.replicated.is_denied(), pve.replicated.at(), &pve.replicated.error),
            (state.is_denied(), state.at(), &state.error),
        ];
        let (.., error) = needed
            .into_iter()
            .find(|(may_not_look, read, error)| !may_not_look && (error.is_some() || is_old(*read)))?;
        let why = error.as_ref().map_or("no answer in time", |error| &error.message);
        unknown(
            KeepReason::VmUnread,
            format!("PVE cannot tell us whether VM {vmid} can be destroyed: {why}"),
        )
    }

    /// Whether something that once spoke against it may still hold, for all that we can see.
    pub fn is_unconfirmed(&self) -> bool {
        let is_unread = self.holder == Holder::Itself && !self.state().is_some_and(Reading::was_tried);
        is_unread || self.doubt(Evidence::LastKnown).is_some()
    }

    /// Whether the verdict would change if its own reading were forgotten: that has failed, or has cleared a new name.
    pub fn rests_on_its_state(&self) -> bool {
        let is_renamed = |state: &VmState| state.name != self.machine.meta.name();
        let state = self.state();
        state.is_some_and(|state| state.is_failing() || state.get().is_some_and(is_renamed))
    }

    /// Whether PVE, read since the VM was finished, has it no more.
    pub fn is_destroyed(&self) -> bool {
        let was_read_since = self.machine.was_finished_at(self.world.pve.resources.at());
        self.holder == Holder::Nobody && was_read_since && self.doubt(Evidence::LastKnown).is_none()
    }
}
