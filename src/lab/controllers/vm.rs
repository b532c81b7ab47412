//! The ProxmoxMachine controller. Like CAPMOX it keeps no reservations, and takes each VM one step a pass.

use serde_json::{Value, json};

use super::{
    Controllers, View, owned_by,
    scheduler::{self, Trouble},
    set_status, without_finalizers,
};
use crate::lab::{
    GIB, MIB,
    kube::{Flavour, Object, Write},
    manifests::{CLUSTER, CLUSTER_LABEL, MARK, POOL},
    neighbours::cluster_of,
    pve::{CloneOrder, Guest, Pve},
};

const PLURAL: &str = "proxmoxmachines";

pub fn is_provisioned(vm: &Value) -> bool {
    vm["status"]["ready"] == true || vm["status"]["initialization"]["provisioned"] == true
}

fn has_failed(vm: &Value) -> bool {
    let ends_by_reason = vm["status"]["conditions"][0]["type"] == "VirtualMachineProvisioned";
    !vm["status"]["failureReason"].is_null() || (ends_by_reason && reason(vm) == "VMProvisionFailed")
}

fn reason(vm: &Value) -> &str {
    vm["status"]["conditions"][0]["reason"].text_or_empty()
}

fn location(vm: &Value) -> Option<(&str, u32)> {
    let vmid = vm["spec"]["virtualMachineID"]
        .as_u64()
        .or(vm["spec"]["vmID"].as_u64())?;
    Some((
        vm["status"]["proxmoxNode"].as_str().or(vm["spec"]["node"].as_str())?,
        vmid as u32,
    ))
}

pub fn reconcile(lab: &mut Controllers, view: &View, pve: &mut Pve, writes: &mut Vec<Write>) {
    let workers = view
        .all(PLURAL)
        .filter(|vm| vm["metadata"]["labels"]["cluster.x-k8s.io/control-plane"].is_null());
    let mut placed: Vec<String> = workers.filter_map(|vm| Some(location(vm)?.0.to_owned())).collect();
    for vm in view.all(PLURAL) {
        let result = match location(vm) {
            _ if vm.is_deleting() => delete(lab, vm, view, pve),
            _ if has_failed(vm) || lab.vms_stopped => continue,
            _ if is_provisioned(vm) => Ok(Vec::from_iter(look_again(lab, vm, view, pve))),
            None if view.flavour == Flavour::Cappx => create_from_image(vm, view, pve),
            None => clone(lab, vm, view, pve, &mut placed),
            Some((_, vmid)) => advance(lab, vm, vmid, view, pve),
        };
        match result {
            Ok(steps) => writes.extend(steps),
            Err(trouble) => report(lab, vm, view, trouble, writes),
        }
    }
}

/// CAPMOX notices a migration only in a pass, and it takes a change to the Machine to start one. The changes that come
/// with a removal race with the deletion, and here they always lose.
fn look_again(lab: &mut Controllers, vm: &Value, view: &View, pve: &Pve) -> Option<Write> {
    let mut annotations = view.get("machines", vm.name())?["metadata"]["annotations"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    annotations.retain(|key, _| key != MARK && !key.ends_with("node-when-marked"));
    let before = lab.looked_at.insert(vm.name().to_owned(), annotations.clone());
    if view.flavour == Flavour::Cappx || before == Some(annotations) {
        return None;
    }
    let (recorded, vmid) = location(vm)?;
    let guest = pve
        .guests
        .get(&vmid)
        .filter(|guest| guest.name == vm.name() && guest.host != recorded)?;
    Some(Write::status(PLURAL, vm.name(), json!({"proxmoxNode": guest.host})))
}

fn delete(lab: &mut Controllers, vm: &Value, view: &View, pve: &mut Pve) -> Result<Vec<Write>, Trouble> {
    if let Some((recorded, vmid)) = location(vm) {
        let guest = pve.guests.get(&vmid);
        // CAPPX searches every host.
        let searched = guest
            .filter(|_| view.flavour == Flavour::Cappx)
            .map(|guest| guest.host.clone());
        let host = searched.as_deref().unwrap_or(recorded);
        // CAPMOX takes a paused VM for one that is not running, and does not wait for any other to stop.
        let stopping = if guest.is_some_and(|guest| guest.paused) {
            Ok(())
        } else {
            pve.begin_stop(host, vmid)
        };
        let destroyed = match stopping.and_then(|()| pve.destroy(host, vmid)) {
            Ok(destroyed) => destroyed,
            Err(why) if why.contains("protection") => return Err(Trouble::Retry("DeletionFailed", why)),
            // The rest is not the VM's own doing, or passes. So it does not count as a refused VM.
            Err(_) => {
                let is_said = reason(vm) == "DeletionFailed" || view.flavour == Flavour::Cappx;
                let failed = Write::status(PLURAL, vm.name(), condition(view, "DeletionFailed", ""));
                return Ok(Vec::from_iter((!is_said).then_some(failed)));
            }
        };
        if pve.guests.get(&vmid).is_some_and(|guest| guest.name == vm.name()) {
            lab.leaked.insert(vm.name().to_owned());
        }
        if destroyed.is_some_and(|guest| guest.name != vm.name()) {
            lab.destroyed_by_mistake.insert(vm.name().to_owned());
        }
    }
    Ok(Vec::from_iter(
        (!lab.release_stopped).then(|| without_finalizers(PLURAL, vm)),
    ))
}

fn clone(
    lab: &Controllers,
    vm: &Value,
    view: &View,
    pve: &mut Pve,
    placed: &mut Vec<String>,
) -> Result<Vec<Write>, Trouble> {
    // A VM whose id could not be written down last time is adopted.
    let adopted = pve
        .guests
        .iter()
        .find(|(_, guest)| guest.name == vm.name() && guest.cloning.is_none());
    let (vmid, target) = match adopted {
        Some((vmid, guest)) => (*vmid, guest.host.clone()),
        None => {
            let vmid = scheduler::vmid(vm, view, pve)?;
            let scheduled = scheduler::capmox_host(vm, view, pve, placed)?;
            let (source, template) = scheduler::template(vm, pve)?;
            let target = scheduled.unwrap_or(source.clone());
            if lab
                .clone_lock_limit
                .is_some_and(|limit| pve.on(&source).filter(|(_, guest)| guest.cloning.is_some()).count() >= limit)
            {
                return Err(Trouble::Terminal(
                    "CreateError",
                    "qmclone: can't lock file - got timeout".to_owned(),
                ));
            }
            let order = CloneOrder {
                source: &source,
                template,
                vmid,
                name: vm.name(),
                target: &target,
                store: vm["spec"]["storage"].as_str(),
                linked: vm["spec"]["full"] == false,
                snapshot: vm["spec"]["snapName"].as_str(),
            };
            pve.begin_clone(&order, view.now)
                .map_err(|why| Trouble::Retry("CloningFailed", why))?;
            if lab.instant_vms {
                pve.guest(vmid).finish_clone();
                // If this fails, it does again in `advance`, which reports it.
                let _ = pve.configure(vmid, &changes(&pve.guests[&vmid], &vm["spec"]));
            }
            (vmid, target)
        }
    };
    placed.push(target.clone());
    // From v0.8 the reason is the state of a state machine, and nothing leads out of `CloningFailed`.
    let is_stuck = view.flavour == Flavour::Current && reason(vm) == "CloningFailed";
    let mut status = if is_stuck {
        json!({})
    } else {
        condition(view, "Cloning", "")
    };
    status["proxmoxNode"] = target.into();
    Ok(vec![
        Write::patch(PLURAL, vm.name(), json!({"spec": {"virtualMachineID": vmid}})),
        Write::status(PLURAL, vm.name(), status),
    ])
}

fn advance(lab: &mut Controllers, vm: &Value, vmid: u32, view: &View, pve: &mut Pve) -> Result<Vec<Write>, Trouble> {
    let (name, spec) = (vm.name(), &vm["spec"]);
    let guest = pve
        .guests
        .get(&vmid)
        .ok_or_else(|| Trouble::Retry("CloningFailed", format!("unable to find VM with ID {vmid}")))?;
    if guest.cloning.is_some() {
        return Ok(Vec::new());
    }
    if guest.extra.get("memory").is_some_and(Value::is_string) {
        return Err(Trouble::Silent("cannot decode the VM's memory".to_owned()));
    }
    if guest.name != name {
        return Err(Trouble::Terminal(
            "UnkownMachine",
            format!("expected VM name to match {name:?} but it was {:?}", guest.name),
        ));
    }
    let identify = Write::patch(
        PLURAL,
        name,
        json!({"spec": {"providerID": format!("proxmox://{}", guest.uuid)}}),
    );
    if view.flavour == Flavour::Current && reason(vm) == "CloningFailed" {
        return Ok(vec![identify, provisioned(vm, view)]);
    }
    let is_stopped = guest.started.is_none();
    let changes = changes(guest, spec);
    let needs_change = changes != json!({});
    // Only a change moves that state machine on, so with none it skips every further step.
    if view.flavour == Flavour::Current && !needs_change && !guest.configured {
        let why = "the clone needs no change, so it is never started";
        lab.refused.insert(name.to_owned(), why.to_owned());
        return Ok(vec![identify, provisioned(vm, view)]);
    }
    let configuring = if needs_change && is_stopped {
        pve.configure(vmid, &changes)
    } else {
        Ok(())
    };
    // The providerID is written whether or not that worked.
    if spec["providerID"].is_null() {
        return Ok(vec![identify]);
    }
    configuring.map_err(Trouble::Silent)?;
    if view.flavour != Flavour::Cappx && is_stopped {
        resize(vmid, spec, pve)?;
        if let Some(writes) = await_address(vm, view)? {
            return Ok(writes);
        }
        attach_cloud_init(vmid, pve).map_err(|why| match view.flavour {
            Flavour::Current => Trouble::Terminal("", why),
            _ => Trouble::Retry("VMProvisionFailed", why),
        })?;
    }
    if is_stopped {
        // PVE itself would start it, and it would never boot. Here that fails at once.
        if pve.guests[&vmid].has_lost_its_boot_disk() {
            return Err(Trouble::StartFailed("no bootable device".to_owned()));
        }
        pve.start(vmid, view.now).map_err(Trouble::StartFailed)?;
    }
    Ok(vec![provisioned(vm, view)])
}

fn provisioned(vm: &Value, view: &View) -> Write {
    let status = if view.flavour == Flavour::Current {
        json!({"initialization": {"provisioned": true}, "conditions": null})
    } else {
        json!({"ready": true, "conditions": null})
    };
    Write::status(PLURAL, vm.name(), status)
}

/// The keys in which a clone differs from its ProxmoxMachine.
fn changes(guest: &Guest, spec: &Value) -> Value {
    let mut changes = json!({});
    let counts = [
        ("memory", "memoryMiB", guest.memory / MIB),
        ("cores", "numCores", guest.cores),
        ("sockets", "numSockets", guest.sockets),
    ];
    for (key, field, present) in counts {
        if let Some(wanted) = spec[field].as_u64().filter(|wanted| *wanted != present) {
            changes[key] = wanted.into();
        }
    }
    let network = &spec["network"];
    let nic = network.get("default").unwrap_or(&network["networkDevices"][0]);
    let vlan = nic["vlan"].as_u64();
    if let Some(bridge) = nic["bridge"].as_str()
        && (bridge != guest.bridge || (vlan.is_some() && vlan != guest.vlan))
    {
        let tag = vlan.map(|tag| format!(",tag={tag}")).unwrap_or_default();
        changes["net0"] = format!("virtio,bridge={bridge}{tag}").into();
    }
    let is_new = |tag: &&str| !guest.tags.split(';').any(|present| present == *tag);
    let new_tags = Vec::from_iter(spec["tags"].list_or_empty().iter().map(Value::text).filter(is_new));
    if !new_tags.is_empty() {
        changes["tags"] = format!("{};{}", guest.tags, new_tags.join(";")).into();
    }
    changes
}

fn resize(vmid: u32, spec: &Value, pve: &mut Pve) -> Result<(), Trouble> {
    let volume = &spec["disks"]["bootVolume"];
    if let Some(gib) = volume["sizeGb"].as_u64() {
        // CAPMOX never looks at how this task ends.
        let _task = pve
            .resize(vmid, volume["disk"].text(), gib * GIB)
            .map_err(Trouble::Silent)?;
    }
    Ok(())
}

/// `None` once the VM has its address, and until then what is to be written.
fn await_address(vm: &Value, view: &View) -> Result<Option<Vec<Write>>, Trouble> {
    if let Some(zone) = vm["spec"]["network"]["zone"].as_str().filter(|zone| *zone != "default") {
        let cluster = view.get("proxmoxclusters", vm["metadata"]["labels"][CLUSTER_LABEL].text());
        let zones = cluster.map_or(&[][..], |cluster| cluster["spec"]["zoneConfig"].list_or_empty());
        if !zones.iter().any(|config| config["zone"] == zone) {
            return Err(Trouble::Silent(format!("zone {zone} not found")));
        }
    }
    let name = format!("{}-net0-00-inet", vm.name());
    let Some(claim) = view.get("ipaddressclaims", &name) else {
        let pool = json!({"poolRef": {"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": POOL.replace(CLUSTER, cluster_of(&name))}});
        let claim = view.flavour.object("ipaddressclaims", &name, pool);
        return Ok(Some(vec![Write::create(owned_by(claim, vm))]));
    };
    Ok(claim["status"]["addressRef"].is_null().then(Vec::new))
}

/// CAPMOX takes the first ISO store in a list whose order PVE leaves to chance. Here the VMID picks it.
fn attach_cloud_init(vmid: u32, pve: &mut Pve) -> Result<(), String> {
    let guest = &pve.guests[&vmid];
    let file = format!("user-data-{vmid}.iso");
    if guest
        .extra
        .get("ide0")
        .is_some_and(|drive| drive.text_or_empty().contains(&file))
    {
        return Ok(());
    }
    let (host, boot) = (guest.host.clone(), format!("{};ide0", guest.boot_order()));
    let stores = pve.iso_stores(&host);
    let failed = |why| format!("unable to inject CloudInit ISO: {why}");
    let store = stores.get(vmid as usize % stores.len().max(1));
    let store = store.ok_or_else(|| failed("unable to find the item you are looking for".to_owned()))?;
    pve.upload_iso(&host, store, &file).map_err(failed)?;
    let changes = json!({"ide0": format!("{store}:iso/{file},media=cdrom"), "boot": boot});
    pve.configure(vmid, &changes).map_err(failed)
}

fn create_from_image(vm: &Value, view: &View, pve: &mut Pve) -> Result<Vec<Write>, Trouble> {
    let (host, vmid, hardware) = (
        scheduler::cappx_host(vm, pve)?,
        scheduler::cappx_vmid(vm, pve)?,
        &vm["spec"]["hardware"],
    );
    let disk = hardware["disk"].text().trim_end_matches('G').parse::<u64>().unwrap() * GIB;
    pve.allocate(&host, "local-lvm", disk).map_err(Trouble::Silent)?;
    let blank = Guest::stopped(vm.name(), &host, hardware["memory"].number() * MIB);
    let guest = Guest {
        uuid: pve.new_uuid(),
        is_node: true,
        disk,
        cores: hardware["cpu"].number(),
        ..blank
    };
    let spec = json!({"node": host, "vmID": vmid, "providerID": format!("proxmox://{}", guest.uuid)});
    pve.guests.insert(vmid, guest);
    let _ = pve.start(vmid, view.now);
    Ok(vec![Write::patch(PLURAL, vm.name(), json!({"spec": spec}))])
}

fn condition(view: &View, reason: &str, message: &str) -> Value {
    let kind = if view.flavour == Flavour::Current {
        "VirtualMachineProvisioned"
    } else {
        "VMProvisioned"
    };
    let mut condition =
        json!({"type": kind, "status": "False", "reason": reason, "lastTransitionTime": "2026-01-01T00:00:00Z"});
    // The newer schema requires a message, and the older refuses an empty one.
    if view.flavour == Flavour::Current || !message.is_empty() {
        condition["message"] = message.into();
    }
    json!({"conditions": [condition]})
}

fn report(lab: &mut Controllers, vm: &Value, view: &View, trouble: Trouble, writes: &mut Vec<Write>) {
    let (Trouble::Terminal(_, message)
    | Trouble::Retry(_, message)
    | Trouble::Silent(message)
    | Trouble::StartFailed(message)) = &trouble;
    lab.refused
        .entry(vm.name().to_owned())
        .or_insert_with(|| message.clone());
    let status = match (&trouble, view.flavour) {
        (_, Flavour::Cappx) | (Trouble::Silent(_), _) => return,
        (Trouble::StartFailed(_), Flavour::Current) => {
            condition(view, "WaitingForVMPowerUp", &format!("qmstart: {message}"))
        }
        (Trouble::StartFailed(_), Flavour::Legacy) => condition(view, "TaskFailure", message),
        (Trouble::Retry("DeletionFailed", _), Flavour::Current) => condition(view, "DeletionFailed", ""),
        (Trouble::Retry(reason, _), _) => condition(view, reason, message),
        (Trouble::Terminal(..), Flavour::Current) => condition(view, "VMProvisionFailed", message),
        (Trouble::Terminal(reason, _), Flavour::Legacy) => {
            let mut status = condition(view, "CloningFailed", message);
            (status["failureReason"], status["failureMessage"]) = (json!(reason), json!(message));
            status
        }
    };
    set_status(writes, PLURAL, vm, status);
}
