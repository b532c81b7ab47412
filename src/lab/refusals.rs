//! The simulated PVE and the stand-in for CAPMOX refuse what the real ones do, at the same stage.

use serde_json::{Value, json};

use super::{
    GIB, Options, TWO,
    kube::{Flavour, Object},
    offline::Offline,
    pve::{Bridge, BridgeState, Guest, Store, VnetState},
};

const HOST: &str = "pv1-2";
const TEMPLATE: u32 = 9101;

#[derive(Debug, PartialEq)]
pub enum Stage {
    Clone,
    Configure,
    Address,
    CloudInit,
    Start,
    Destroy,
}

/// A worker is made and removed. Where does that first go wrong, and why?
fn fate(options: Options) -> Option<(Stage, String)> {
    let mut lab = Offline::new(options);
    lab.grow(TWO, 1);
    lab.settle();
    let is_worker = |name: &str| name.starts_with(TWO);
    let has_claim = lab.store.all("ipaddressclaims").any(|claim| is_worker(claim.name()));
    let stage = match lab.pve.guests.values().find(|guest| is_worker(&guest.name)) {
        None => Stage::Clone,
        Some(guest) if guest.started.is_some() => Stage::Destroy,
        Some(guest) if guest.boot_order().ends_with(";ide0") => Stage::Start,
        Some(_) if has_claim => Stage::CloudInit,
        Some(guest) if guest.configured => Stage::Address,
        Some(_) => Stage::Configure,
    };
    if stage == Stage::Destroy {
        lab.scale(TWO, 0);
        lab.settle();
    }
    let refusal = lab.controllers.refused.into_values().next();
    let is_gone = !lab.pve.guests.values().any(|guest| is_worker(&guest.name));
    assert!(
        refusal.is_some() || (stage == Stage::Destroy && is_gone),
        "stuck at {stage:?}"
    );
    Some((stage, refusal?))
}

fn template(options: &mut Options, key: &str, value: impl Into<Value>) {
    options.pve.guest(TEMPLATE).set(key, value);
}

fn machine(options: &mut Options, patch: Value) {
    options.groups[1].machine = patch;
}

fn neighbour(options: &mut Options, guest: Guest) {
    options.pve.guests.insert(500, guest);
}

fn one_gpu(options: &mut Options) {
    options.pve.add_devices("gpu", HOST, 1);
    template(options, "hostpci0", "mapping=gpu,pcie=1");
}

fn attach_iso(options: &mut Options) {
    template(options, "ide2", "local:iso/tools.iso,media=cdrom");
    options.pve.host(HOST).store("local").isos.insert("tools.iso".into());
}

fn clone_to_the_other_host(options: &mut Options) {
    options.pve.add_shared_store("ceph", &Store::ceph(100 * GIB));
    options.pve.guest(TEMPLATE).store = "ceph".into();
    machine(options, json!({"allowedNodes": ["pv1-1"]}));
}

fn use_nic(options: &mut Options, bridge: &str, vlan: u64) {
    let nic = json!({"name": "net0", "bridge": bridge, "vlan": vlan});
    machine(options, json!({"network": {"networkDevices": [nic]}}));
}

fn use_vnet(options: &mut Options, host: &str, state: VnetState) {
    options.pve.add_vnet("vnet1", "z1", &[(host, state)]);
    use_nic(options, "vnet1", 4);
}

fn limit_a_container(options: &mut Options) {
    let container = Guest {
        container: true,
        cpulimit: Some("0.5"),
        ..Guest::stopped("dns", HOST, GIB)
    };
    neighbour(options, container);
}

pub type Case = (&'static str, fn(&mut Options), Option<(Stage, &'static str)>);

#[rustfmt::skip]
const CASES: &[Case] = &[
    ("the reference lab", |_| {}, None),

    ("a raw PCI address", |lab| template(lab, "hostpci0", "0000:01:00.0"), Some((Stage::Clone, "only root"))),
    ("a raw USB address", |lab| template(lab, "usb0", "host=1-2"), Some((Stage::Clone, "only root"))),
    ("a SPICE port", |lab| template(lab, "usb0", "spice"), None),
    ("a clone to another host", clone_to_the_other_host, None),
    ("the same with a local ISO", |lab| { clone_to_the_other_host(lab); attach_iso(lab) }, Some((Stage::Clone, "local storage"))),
    ("a source that is no template", |lab| lab.pve.guest(TEMPLATE).template = false, None),
    ("a linked clone", |lab| machine(lab, json!({"full": false})), None),
    ("the same of no template", |lab| { machine(lab, json!({"full": false})); lab.pve.guest(TEMPLATE).template = false }, Some((Stage::Clone, "Linked"))),
    ("the same on thick LVM", |lab| { machine(lab, json!({"full": false})); lab.pve.host(HOST).store("local-lvm").plugin = "lvm" }, Some((Stage::Clone, "Linked"))),
    ("a store that takes no disks", |lab| machine(lab, json!({"storage": "local"})), Some((Stage::Clone, "content-type"))),
    ("a container with cpulimit", limit_a_container, Some((Stage::Clone, "cannot list containers"))),
    ("the same with no memory gate", |lab| { limit_a_container(lab); lab.infra_cluster = json!({"schedulerHints": {"memoryAdjustment": 0}}) }, None),

    ("balloon above the memory", |lab| { template(lab, "memory", 4096); template(lab, "balloon", 3072) }, Some((Stage::Configure, "balloon"))),
    ("balloon at the memory", |lab| { template(lab, "memory", 4096); template(lab, "balloon", 2048) }, None),
    ("a clone that needs no change", |lab| *lab.pve.guest(TEMPLATE) = like_a_worker(), Some((Stage::Configure, "never started"))),
    ("the same on CAPMOX 0.7", |lab| { *lab.pve.guest(TEMPLATE) = like_a_worker(); lab.flavour = Flavour::Legacy }, None),

    ("a shrink", |lab| lab.pve.guest(TEMPLATE).disk = 30 * GIB, None),
    ("the same on PVE 7", |lab| { lab.pve.guest(TEMPLATE).disk = 30 * GIB; lab.pve.version = 7 }, Some((Stage::Address, "shrinking"))),
    ("a boot disk that is not there", |lab| machine(lab, json!({"disks": {"bootVolume": {"disk": "virtio0"}}})), None),
    ("an unknown zone", |lab| machine(lab, json!({"network": {"zone": "dmz"}})), Some((Stage::Address, "zone dmz not found"))),
    ("a known zone", |lab| { machine(lab, json!({"network": {"zone": "dmz"}})); lab.infra_cluster = json!({"zoneConfig": [{"zone": "dmz"}]}) }, None),

    ("no ISO store", |lab| drop(lab.pve.host(HOST).stores.remove("local")), Some((Stage::CloudInit, "unable to find"))),
    ("the same on CAPMOX 0.7", |lab| { lab.pve.host(HOST).stores.remove("local"); lab.flavour = Flavour::Legacy }, Some((Stage::CloudInit, "unable to find"))),
    ("the same on CAPPX", |lab| { lab.pve.host(HOST).stores.remove("local"); lab.flavour = Flavour::Cappx }, None),
    ("an ISO store that is down", |lab| lab.pve.host(HOST).store("local").active = false, Some((Stage::CloudInit, "not online"))),
    ("no boot order", |lab| template(lab, "boot", Value::Null), Some((Stage::CloudInit, "boot: invalid format"))),
    ("a boot order in the old form", |lab| template(lab, "boot", "c"), Some((Stage::CloudInit, "boot: invalid format"))),

    ("vcpus above the cores", |lab| template(lab, "vcpus", 3), Some((Stage::Start, "maxcpus"))),
    ("vcpus at the cores", |lab| template(lab, "vcpus", 2), None),
    ("an attached ISO", attach_iso, None),
    ("an ISO that is gone", |lab| template(lab, "ide2", "local:iso/gone.iso,media=cdrom"), Some((Stage::Start, "gone.iso"))),
    ("the same where cloud-init replaces it", |lab| template(lab, "ide0", "local:iso/gone.iso,media=cdrom"), None),
    ("a mapped device", one_gpu, None),
    ("the same, of a stopped VM", |lab| { one_gpu(lab); neighbour(lab, Guest::stopped("vm", HOST, GIB).with("hostpci0", "mapping=gpu")) }, None),
    ("the same, of a running VM", |lab| { one_gpu(lab); neighbour(lab, Guest::running("vm", HOST, GIB).with("hostpci0", "mapping=gpu")) }, Some((Stage::Start, "free device"))),
    ("the same, by its slot", |lab| { one_gpu(lab); neighbour(lab, Guest::running("vm", HOST, GIB).with("hostpci3", "01:00,pcie=1")) }, Some((Stage::Start, "free device"))),
    ("the same, wanted twice", |lab| { one_gpu(lab); template(lab, "hostpci1", "mapping=gpu") }, Some((Stage::Start, "free device"))),
    ("a device of another host", |lab| { lab.pve.add_devices("gpu", "pv1-1", 1); template(lab, "hostpci0", "mapping=gpu") }, Some((Stage::Start, "mapping not found"))),
    ("a vnet", |lab| use_vnet(lab, HOST, VnetState::Up), None),
    ("a vnet that was not applied", |lab| use_vnet(lab, HOST, VnetState::Pending), Some((Stage::Start, "'vnet1' does not exist"))),
    ("a vnet of another host", |lab| use_vnet(lab, "pv1-1", VnetState::Up), Some((Stage::Start, "'vnet1' does not exist"))),
    ("a bridge that was not applied", |lab| lab.pve.host(HOST).bridge("vmbr0").state = BridgeState::Pending, Some((Stage::Start, "'vmbr0' does not exist"))),
    ("a bridge in interfaces.d", |lab| lab.pve.host(HOST).bridge("vmbr0").state = BridgeState::Unlisted, None),
    ("a second NIC of the template", |lab| { template(lab, "net1", "virtio,bridge=vmbr1"); lab.pve.host(HOST).bridges.insert("vmbr1".into(), Bridge::default()); }, None),
    ("the same with no bridge", |lab| template(lab, "net1", "virtio,bridge=vmbr1"), Some((Stage::Start, "'vmbr1' does not exist"))),
    ("VLAN 1", |lab| use_nic(lab, "vmbr0", 1), None),
    ("a host full of ZFS cache", |lab| lab.pve.host(HOST).zfs_cache = 64 * GIB, None),

    ("protection", |lab| template(lab, "protection", 1), Some((Stage::Destroy, "protection mode"))),
];

/// The provider's own verdict is held to these too, in the model's tests.
#[rustfmt::skip]
pub const FINE_POINTS: &[Case] = &[
    ("a stale entry beside a sound device", |lab| { one_gpu(lab); lab.pve.add_devices("gpu", HOST, 1); lab.pve.mappings.get_mut("gpu").unwrap()[1].is_stale = true }, Some((Stage::Start, "mapping invalid"))),
    ("the same on another host", |lab| { one_gpu(lab); lab.pve.add_devices("gpu", "pv1-1", 1); lab.pve.mappings.get_mut("gpu").unwrap()[1].is_stale = true }, None),
    ("a broken vnet", |lab| use_vnet(lab, HOST, VnetState::Error), Some((Stage::Start, "'vnet1' does not exist"))),
    ("a sound one in its zone", |lab| { use_vnet(lab, HOST, VnetState::Up); lab.pve.add_vnet("vnet2", "z1", &[(HOST, VnetState::Error)]) }, None),
    ("a lost ISO image that is named like a cloud-init drive", |lab| template(lab, "ide2", "local:iso/cloudinit-seed.iso,media=cdrom"), Some((Stage::Start, "cloudinit-seed.iso"))),
    ("the same, if it is there", |lab| { template(lab, "ide2", "local:iso/cloudinit-seed.iso,media=cdrom"); lab.pve.host(HOST).store("local").isos.insert("cloudinit-seed.iso".into()); }, None),
    ("a boot disk on ide0", |lab| { template(lab, "ide0", "local-lvm:base-9101-disk-1,size=4G"); template(lab, "boot", "order=ide0") }, Some((Stage::Start, "no bootable device"))),
    ("a cloud-init drive there", |lab| template(lab, "ide0", "local-lvm:vm-9101-cloudinit,media=cdrom"), None),
    ("a shared store that the template's host lacks", |lab| { clone_to_the_other_host(lab); lab.pve.host("pv1-1").stores.insert("nfs".into(), Store::ceph(100 * GIB)); lab.groups[1].machine["storage"] = "nfs".into() }, Some((Stage::Clone, "not available on node"))),
    ("a linked clone with a cloud-init drive on thick LVM", |lab| link_beside_thick_lvm(lab, "ide2", "thick:vm-9101-cloudinit,media=cdrom"), None),
    ("the same with TPM state", |lab| link_beside_thick_lvm(lab, "tpmstate0", "thick:vm-9101-disk-1,size=4M"), None),
    ("a sound snapshot of a protected VM", |lab| { clone_a_snapshot(lab); template(lab, "protection", 1) }, None),
    ("a snapshot from when it was protected", |lab| { template(lab, "protection", 1); clone_a_snapshot(lab); template(lab, "protection", 0) }, Some((Stage::Destroy, "protection mode"))),
    ("a snapshot that is gone", |lab| machine(lab, json!({"snapName": "base"})), Some((Stage::Clone, "does not exist"))),
    ("the host's CD-ROM drive", |lab| template(lab, "ide2", "cdrom,media=cdrom"), Some((Stage::Clone, "Sys.Console"))),
    ("memory with its key", |lab| template(lab, "memory", "current=1024"), Some((Stage::Configure, "cannot decode"))),
];

fn link_beside_thick_lvm(options: &mut Options, key: &str, drive: &str) {
    let thick = Store {
        plugin: "lvm",
        ..Store::thin(100 * GIB)
    };
    options.pve.host(HOST).stores.insert("thick".into(), thick);
    template(options, key, drive);
    machine(options, json!({"full": false}));
}

fn clone_a_snapshot(options: &mut Options) {
    let original = options.pve.guest(TEMPLATE);
    original.template = false;
    original.snapshots.insert("base".into(), original.clone());
    machine(options, json!({"snapName": "base"}));
}

fn like_a_worker() -> Guest {
    Guest {
        memory: 2 * GIB,
        cores: 2,
        vlan: Some(4),
        ..Guest::template(HOST)
    }
}

#[test]
fn each_fault_stops_a_vm_at_its_stage_and_nothing_else_does() {
    for (name, change, expected) in CASES.iter().chain(FINE_POINTS) {
        let mut options = Options::default();
        change(&mut options);
        let found = fate(options);
        let as_expected = match (&found, expected) {
            (Some((stage, why)), Some((expected, phrase))) => stage == expected && why.contains(phrase),
            (found, expected) => found.is_none() && expected.is_none(),
        };
        assert!(as_expected, "{name}: expected {expected:?}, got {found:?}");
    }
}

#[test]
fn after_a_failed_clone_call_capmox_calls_a_vm_provisioned_that_it_never_started() {
    for (flavour, starts) in [(Flavour::Current, false), (Flavour::Legacy, true)] {
        let mut lab = Offline::new(Options {
            flavour,
            ..Options::default()
        });
        lab.pve.guest(TEMPLATE).lock = Some("backup");
        lab.grow(TWO, 1);
        lab.settle();
        lab.pve.guest(TEMPLATE).lock = None;
        lab.settle();
        assert!(
            lab.store
                .all("machines")
                .all(|machine| machine["spec"]["providerID"].is_string())
        );
        let worker = lab.pve.guests.values().find(|guest| guest.name.starts_with(TWO));
        assert_eq!(worker.unwrap().started.is_some(), starts);
    }
}
