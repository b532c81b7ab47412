//! Which Node belongs to which Machine, whatever its providerID says.

use std::sync::Arc;

use foldhash::{HashMap, HashSet, HashSetExt};

use crate::model::{
    base::ids::ObjectKey,
    observed::{infrastructure::ProxmoxMachine, inventory::Inventory, node::Node, objects::Machine},
};

/// A Machine of the cluster, with its ProxmoxMachine and its Node as far as they exist.
#[derive(Clone, Debug)]
pub struct MachineLinks {
    pub machine: Arc<Machine>,
    pub proxmox_machine: Option<Arc<ProxmoxMachine>>,
    pub node: Option<Arc<Node>>,
}

impl MachineLinks {
    /// The providerID that Cluster API looks for.
    pub fn expected_id(&self) -> Option<&str> {
        let from_provider = || self.proxmox_machine.as_ref()?.provider_id.as_deref();
        self.machine.provider_id.as_deref().or_else(from_provider)
    }

    /// The SMBIOS UUID of its VM.
    pub fn uuid(&self) -> Option<&str> {
        uuid_in(self.expected_id()?)
    }

    /// Whether the Node shows that it runs on another VM. Names are reused, so one of the right name can be a leftover.
    fn is_contradicted_by(&self, node: &Node) -> bool {
        let node_id = node.provider_id.as_deref();
        let node_uuid = node.system_uuid.as_deref().or_else(|| uuid_in(node_id?));
        let uuids_differ = self
            .uuid()
            .zip(node_uuid)
            .is_some_and(|(ours, theirs)| !same_uuid(ours, theirs));

        let vmid = self.proxmox_machine.as_ref().and_then(|machine| machine.vmid);
        let vmids_differ = vmid
            .zip(node_id.and_then(vmid_in))
            .is_some_and(|(ours, theirs)| ours != theirs);
        uuids_differ || vmids_differ
    }
}

/// Pairs a cluster's Machines with Nodes, strongest evidence first. No Node is given out twice.
///
/// Cluster API itself goes by providerID alone. We look further, because a healthy Node that we failed to recognise
/// would be reported as never having joined, and cluster-autoscaler would then have it deleted.
pub fn link_machines(inventory: &Inventory, cluster: &ObjectKey) -> Vec<MachineLinks> {
    // Names share long prefixes, which makes the sorted tables slow to search thousands of times.
    let proxmox_machines: HashMap<&ObjectKey, _> = inventory.proxmox_machines.iter().collect();
    let nodes: HashMap<&str, _> = inventory.nodes.values().map(|node| (node.meta.name(), node)).collect();
    let node_named = |name: &str| nodes.get(name).copied();

    let mut pairing = Pairing {
        machines: Vec::new(),
        taken: HashSet::with_capacity(nodes.len()),
    };
    for machine in inventory
        .machines
        .values()
        .filter(|machine| machine.cluster == *cluster)
    {
        let reference = machine.proxmox_machine.as_ref();
        pairing.machines.push(MachineLinks {
            machine: machine.clone(),
            proxmox_machine: reference.and_then(|key| proxmox_machines.get(key).copied()).cloned(),
            node: None,
        });
    }

    // 1. The Machine's own nodeRef, which in a sound cluster settles everything.
    pairing.pair_by(|links| {
        let node = node_named(links.machine.node_ref.as_deref()?)?;
        let ids_agree = node.provider_id.as_deref() == links.expected_id();
        (ids_agree || !links.is_contradicted_by(node)).then_some(node)
    });
    if pairing.machines.iter().all(|links| links.node.is_some()) {
        return pairing.machines;
    }

    let index = |key: fn(&Node) -> Option<&str>| -> HashMap<&str, &Arc<Node>> {
        let free = inventory
            .nodes
            .values()
            .filter(|node| !pairing.taken.contains(node.meta.name()));
        free.filter_map(|node| Some((key(node)?, node))).collect()
    };
    let by_provider_id = index(|node| node.provider_id.as_deref());
    let by_uuid = index(|node| node.system_uuid.as_deref());
    let by_short_name = index(|node| Some(node.meta.name().split_once('.')?.0));

    // 2. The providerID, before Cluster API has got round to it.
    pairing.pair_by(|links| by_provider_id.get(links.expected_id()?).copied());
    // 3. The SMBIOS UUID, which the kubelet reports whatever wrote the providerID.
    pairing.pair_by(|links| by_uuid.get(links.uuid()?).copied());
    // 4. The name of the VM or the Machine, unless the Node says otherwise.
    pairing.pair_by(|links| {
        let vm_name = links.machine.proxmox_machine.as_ref().map(|key| &*key.name);
        let candidates = [
            vm_name.and_then(node_named),
            node_named(links.machine.meta.name()),
            vm_name.and_then(|name| by_short_name.get(name).copied()),
        ];
        candidates
            .into_iter()
            .flatten()
            .find(|node| !links.is_contradicted_by(node))
    });
    pairing.machines
}

struct Pairing<'a> {
    machines: Vec<MachineLinks>,
    /// The names of the Nodes that have a Machine.
    taken: HashSet<&'a str>,
}

impl<'a> Pairing<'a> {
    /// Gives each Machine that still has no Node the one that `find` proposes, if that is free.
    fn pair_by(&mut self, find: impl Fn(&MachineLinks) -> Option<&'a Arc<Node>>) {
        for links in self.machines.iter_mut().filter(|links| links.node.is_none()) {
            if let Some(node) = find(links)
                && self.taken.insert(node.meta.name())
            {
                links.node = Some(node.clone());
            }
        }
    }
}

/// The UUID in `proxmox://<uuid>`.
pub fn uuid_in(provider_id: &str) -> Option<&str> {
    let uuid = provider_id.strip_prefix("proxmox://")?;
    (uuid.len() == 36 && uuid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')).then_some(uuid)
}

/// The VMID in `proxmox://<region>/<vmid>`.
pub fn vmid_in(provider_id: &str) -> Option<u32> {
    provider_id.strip_prefix("proxmox://")?.rsplit_once('/')?.1.parse().ok()
}

/// Firmware disagrees on the byte order of a UUID's first half, so the second half decides.
pub fn same_uuid(a: &str, b: &str) -> bool {
    a.get(19..)
        .zip(b.get(19..))
        .is_some_and(|(a, b)| a.eq_ignore_ascii_case(b))
}
