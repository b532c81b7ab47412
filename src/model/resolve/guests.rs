//! Which of PVE's guests is the VM of a ProxmoxMachine.

use super::{links::MachineLinks, placement::Placement};
use crate::model::{
    base::ids::HostName,
    observed::{
        infrastructure::ProxmoxMachine,
        pve::{Guest, GuestRow, PveReadings, VmLocation},
    },
};

/// A guest, and the host whose list has it.
#[derive(Clone, Copy, Debug)]
pub struct ListedGuest<'a> {
    pub host: &'a HostName,
    pub guest: &'a Guest,
}

/// PVE gives a freed VMID out again within seconds, so the name has to match as well as the id.
pub fn locate<'a>(
    machine: &'a ProxmoxMachine,
    placement: &'a Placement<'_>,
    pve: &'a PveReadings,
) -> Option<ListedGuest<'a>> {
    let guests_on = |host: &HostName| pve.host(host).usage.get().map(|usage| &usage.guests);
    let bears_its_name = |guest: &Guest| guest.name == machine.meta.name();

    let Some(vmid) = machine.vmid else {
        // The provider starts the clone first and writes the id down afterwards.
        return placement.hosts.iter().find_map(|host| {
            let guest = guests_on(host)?.values().find(|guest| bears_its_name(guest))?;
            Some(ListedGuest { host, guest })
        });
    };

    // Until a clone is done, PVE lists it as "VM <id>".
    let is_its_clone = |guest: &Guest| guest.being_made && !machine.provisioned && guest.name.starts_with("VM ");
    let on_host = |host: &'a HostName| {
        let guest = guests_on(host)?.get(&vmid)?;
        (bears_its_name(guest) || is_its_clone(guest)).then_some(ListedGuest { host, guest })
    };
    if let Some(found) = machine.host.as_ref().and_then(on_host) {
        return Some(found);
    }

    // It has migrated, or it is still being cloned on its template's host.
    let row = pve.resources.get().and_then(|resources| resources.guests.get(&vmid));
    let migrated_to = row.map(|row| &row.host);
    let cloned_on = placement.template_id().map(|template| &template.host);
    migrated_to
        .into_iter()
        .chain(cloned_on)
        .chain(&placement.hosts)
        .find_map(on_host)
}

/// Its VM in the cluster's list. A row has no name in its first seconds, nor once its host has been silent for minutes.
pub fn row_of<'a>(machine: &ProxmoxMachine, pve: &'a PveReadings) -> Option<&'a GuestRow> {
    let row = pve.resources.get()?.guests.get(&machine.vmid?)?;
    let bears_another_name = row.name.as_deref().is_some_and(|name| name != machine.meta.name());
    (!bears_another_name).then_some(row)
}

/// Where its VM is now. The provider can take hours to learn of a migration.
pub fn host_of<'a>(machine: &'a ProxmoxMachine, pve: &'a PveReadings) -> Option<&'a HostName> {
    host_by(row_of(machine, pve), machine)
}

/// The same, for whoever has its row already.
pub fn host_by<'a>(row: Option<&'a GuestRow>, machine: &'a ProxmoxMachine) -> Option<&'a HostName> {
    row.map(|row| &row.host).or(machine.host.as_ref())
}

impl MachineLinks {
    /// The host that has its VMID, if the provider would ask another.
    pub fn unnoticed_host<'a>(&self, pve: &'a PveReadings) -> Option<&'a HostName> {
        let machine = self.proxmox_machine.as_deref()?;
        let row = pve.resources.get()?.guests.get(&machine.vmid?)?;
        machine.looks_elsewhere_than(&row.host).then_some(&row.host)
    }

    /// Where to ask about the guest that has its VMID, whoever's that is.
    pub fn vm_location(&self, pve: &PveReadings) -> Option<VmLocation> {
        let machine = self.proxmox_machine.as_deref()?;
        let vmid = machine.vmid?;
        let row = pve.resources.get().and_then(|resources| resources.guests.get(&vmid));
        let host = host_by(row, machine)?.clone();
        Some(VmLocation { host, vmid })
    }
    /// Where its VM is now, once it has been given a host.
    pub fn host<'a>(&'a self, pve: &'a PveReadings) -> Option<&'a HostName> {
        host_of(self.proxmox_machine.as_deref()?, pve)
    }

    /// The same, but an unfinished clone counts where it will run. PVE lists it on its template's host.
    pub fn settled_host<'a>(&'a self, pve: &'a PveReadings) -> Option<&'a HostName> {
        let machine = self.proxmox_machine.as_deref()?;
        let chosen = machine.host.as_ref().filter(|_| !machine.provisioned);
        chosen.or_else(|| host_of(machine, pve))
    }

    pub fn is_on_a_lost_host(&self, pve: &PveReadings) -> bool {
        self.host(pve).is_some_and(|host| pve.is_lost(host))
    }

    /// Its host, if that has left the PVE cluster.
    pub fn former_host<'a>(&'a self, pve: &'a PveReadings) -> Option<&'a HostName> {
        self.host(pve).filter(|host| pve.has_left(host))
    }
}
