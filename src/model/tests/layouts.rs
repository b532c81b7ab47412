//! Random clusters for the property tests: hosts, their guests and devices, and the groups on them.

use proptest::{prelude::*, sample::select};
use serde_json::json;

use super::bench::Bench;
use crate::lab::{
    GIB, MIB, Options,
    kube::Flavour,
    manifests::{GroupSpec, MAX_SIZE},
    pve::{Guest, Host, Pve, Store},
};

const SHARED_STORE: &str = "ceph";
const FIRST_VMID: u32 = 1000;
/// A host that no group names, so the provider never reads it.
const OUTSIDE_HOST: &str = "pv1-9";
/// The MachineDeployment on that host, which is no group.
const OUTSIDERS: &str = "outsiders";
const OUTSIDER_DISK_GIB: u64 = 10;

#[derive(Clone, Debug)]
pub struct Layout {
    pub hosts: Vec<HostPlan>,
    pub groups: Vec<GroupPlan>,
    pub outside: Outside,
    pub template_mib: u64,
    /// These three are what is left for the groups, once the rest have theirs.
    pub shared_gib: u64,
    pub addresses: u32,
    pub vmids: u32,
    pub adjustment: u64,
    pub flavour: Flavour,
}

#[derive(Clone, Debug)]
pub struct HostPlan {
    pub memory_mib: u64,
    pub local_gib: u64,
    pub devices: usize,
    /// Its one guest that is no Machine.
    pub guest_gib: u64,
    pub guest_runs: bool,
    pub guest_has_device: bool,
}

#[derive(Clone, Debug)]
pub struct GroupPlan {
    /// Where its template is, and its VMs too unless it is spread.
    pub host: usize,
    /// The provider picks among all of the layout's hosts.
    pub is_spread: bool,
    pub memory_mib: u64,
    pub disk_gib: u64,
    pub uses_shared_store: bool,
    pub needs_device: bool,
}

/// What the host with no group takes from the shared store, the IP pool and the groups' VMID range.
#[derive(Clone, Debug)]
pub struct Outside {
    pub guests: u32,
    pub finished_machines: u32,
    pub coming_machines: u32,
}

prop_compose! {
    fn host_plans()(
        memory_mib in 12_000..26_000u64,
        local_gib in 80..270u64,
        devices in 1..5usize,
        guest_gib in 0..6u64,
        guest_runs: bool,
        guest_has_device: bool,
    ) -> HostPlan {
        HostPlan { memory_mib, local_gib, devices, guest_gib, guest_runs, guest_has_device }
    }
}

prop_compose! {
    fn group_plans(sizes: Vec<u64>)(
        host in 0..6usize, memory_mib in select(sizes),
        disk_gib in select(vec![10, 20, 30]),
        uses_shared_store: bool,
        needs_device in prop::bool::weighted(0.4),
    ) -> GroupPlan {
        GroupPlan { host, is_spread: false, memory_mib, disk_gib, uses_shared_store, needs_device }
    }
}

prop_compose! {
    /// Each group has one host, and VMs of one of these sizes in MiB.
    pub fn layouts(sizes: Vec<u64>)(
        hosts in prop::collection::vec(host_plans(), 1..4),
        groups in prop::collection::vec(group_plans(sizes), 1..5),
        (guests, finished_machines, coming_machines) in (0..3u32, 0..3u32, 0..3u32),
        template_mib in select(vec![1024, 3072]),
        shared_gib in 30..200u64,
        addresses in 3..22u32,
        vmids in 3..22u32,
        adjustment in select(vec![0, 90, 100, 150]),
        flavour in select(vec![Flavour::Current, Flavour::Current, Flavour::Legacy, Flavour::Cappx]),
    ) -> Layout {
        let outside = Outside { guests, finished_machines, coming_machines };
        Layout { hosts, groups, outside, template_mib, shared_gib, addresses, vmids, adjustment, flavour }
    }
}

prop_compose! {
    /// The first group is spread over two or three hosts, and any other may be.
    pub fn spread_layouts(sizes: Vec<u64>)(
        mut layout in layouts(sizes),
        hosts in prop::collection::vec(host_plans(), 2..4),
        spread: [bool; 4],
    ) -> Layout {
        layout.hosts = hosts;
        for (group, is_spread) in layout.groups.iter_mut().zip(spread) {
            group.is_spread = is_spread;
        }
        layout.groups[0].is_spread = true;
        // Each spread VM is on the shared store, which would otherwise nearly always be the first limit to be met.
        layout.shared_gib *= 3;
        layout
    }
}

prop_compose! {
    /// Two or three hosts, each with one group. The groups differ only in their host.
    pub fn even_layouts()(
        mut layout in layouts(vec![1024, 2048, 4096]),
        hosts in prop::collection::vec(host_plans(), 2..4),
    ) -> Layout {
        let first = layout.groups.remove(0);
        layout.groups = (0..hosts.len()).map(|host| GroupPlan { host, ..first.clone() }).collect();
        layout.hosts = hosts;
        layout
    }
}

fn host_name(index: usize) -> String {
    format!("pv1-{}", index + 1)
}

impl Layout {
    pub fn bench(&self) -> Bench {
        let Outside {
            finished_machines,
            coming_machines,
            ..
        } = self.outside;
        let mut options = Options {
            flavour: self.flavour,
            addresses: self.addresses + finished_machines + coming_machines,
            infra_cluster: json!({"schedulerHints": {"memoryAdjustment": self.adjustment}}),
            groups: Vec::new(),
            ..Options::default()
        };
        options.pve.hosts.clear();
        options.pve.guests.clear();
        for (index, plan) in self.hosts.iter().enumerate() {
            plan.add_to(&mut options.pve, index);
        }
        // The control plane's.
        options.pve.guests.insert(101, Guest::template("pv1-1"));
        for (number, plan) in (0..).zip(&self.groups) {
            self.add_group(&mut options, number, plan);
        }
        self.add_outside(&mut options);
        self.add_shared_store(&mut options.pve);

        let mut bench = Bench::new(options);
        bench.lab.grow(OUTSIDERS, coming_machines);
        bench
    }

    fn add_group(&self, options: &mut Options, number: u32, plan: &GroupPlan) {
        let host = host_name(plan.host % self.hosts.len());
        let mut template = Guest {
            memory: self.template_mib * MIB,
            ..Guest::template(&host)
        };
        if plan.needs_device {
            template.set("hostpci0", "mapping=gpu");
        }
        // PVE clones to another host only from a shared store.
        if plan.is_spread {
            template.store = SHARED_STORE.into();
        }
        options.pve.guests.insert(300 + number, template);

        let mut group = GroupSpec::new(&format!("group-{number}"), &host, 300 + number, 99);
        let hosts = if plan.is_spread {
            Vec::from_iter((0..self.hosts.len()).map(host_name))
        } else {
            vec![host.clone()]
        };
        group.machine = match self.flavour {
            Flavour::Cappx => json!({
                "node": (!plan.is_spread).then_some(host),
                "hardware": {"memory": plan.memory_mib, "disk": format!("{}G", plan.disk_gib)},
            }),
            _ => json!({
                "allowedNodes": hosts,
                "memoryMiB": plan.memory_mib,
                "disks": {"bootVolume": {"sizeGb": plan.disk_gib}},
                "storage": plan.uses_shared_store.then_some(SHARED_STORE),
                "vmIDRange": {"start": FIRST_VMID, "end": FIRST_VMID + self.outside.guests + self.vmids - 1},
            }),
        };
        options.groups.push(group);
    }

    fn add_outside(&self, options: &mut Options) {
        let pve = &mut options.pve;
        pve.hosts.insert(OUTSIDE_HOST.into(), Host::new(4, 16 * GIB));
        pve.guests.insert(109, Guest::template(OUTSIDE_HOST));
        for number in 0..self.outside.guests {
            let guest = Guest {
                store: SHARED_STORE.into(),
                ..Guest::running("other", OUTSIDE_HOST, GIB)
            };
            pve.guests.insert(FIRST_VMID + number, guest);
        }

        let mut outsiders = GroupSpec::new(OUTSIDERS, OUTSIDE_HOST, 109, 0);
        outsiders.deployment = json!({
            "metadata": {"annotations": {MAX_SIZE: null}},
            "spec": {"replicas": self.outside.finished_machines},
        });
        if self.flavour != Flavour::Cappx {
            outsiders.machine =
                json!({"storage": SHARED_STORE, "disks": {"bootVolume": {"sizeGb": OUTSIDER_DISK_GIB}}});
        }
        options.groups.push(outsiders);
    }

    fn add_shared_store(&self, pve: &mut Pve) {
        let on_it = pve.guests.values().filter(|guest| guest.store == SHARED_STORE);
        let of_guests: u64 = on_it.map(|guest| guest.disk).sum();
        let outsiders = self.outside.finished_machines + self.outside.coming_machines;
        let of_outsiders = u64::from(outsiders) * OUTSIDER_DISK_GIB * GIB;
        let size = self.shared_gib * GIB + of_guests + of_outsiders;
        pve.add_shared_store(SHARED_STORE, &Store::ceph(size));
    }
}

impl HostPlan {
    fn add_to(&self, pve: &mut Pve, index: usize) {
        let name = host_name(index);
        let mut host = Host::new(4, self.memory_mib * MIB);
        host.store("local-lvm").size = self.local_gib * GIB;
        pve.hosts.insert(name.clone(), host);
        pve.add_devices("gpu", &name, self.devices);

        let make = if self.guest_runs {
            Guest::running
        } else {
            Guest::stopped
        };
        let mut guest = make("other", &name, self.guest_gib * GIB);
        if self.guest_has_device {
            guest.set("hostpci0", "mapping=gpu");
        }
        pve.guests.insert(200 + index as u32, guest);
    }
}
