//! Which quorums the reboot of a host would cost: PVE's own, and that of each cluster's control plane.

use serde::{Deserialize, Serialize};

use super::own_nodes::{self, OwnNode};
use crate::model::{
    base::{
        ids::{HostName, ObjectKey},
        units::counted,
    },
    observed::{
        pve::{Quorum, Votes},
        world::World,
    },
    plan::what_if,
    resolve::{
        links::link_machines,
        residents::{Resident, clusters_here, residents},
    },
};

/// Part of the format of `drain -o json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LostQuorum {
    /// `pve`, or a cluster as `namespace/name`.
    pub of: String,
    /// It would be kept if every other voter were up.
    pub is_avoidable: bool,
    pub message: String,
}

struct Voter {
    name: String,
    votes: u32,
    is_on_the_host: bool,
    is_up: bool,
}

/// A vote that falls short of a majority.
struct Shortfall {
    left: u32,
    all: u32,
    /// The other voters that are down. Empty if their return would not help.
    missing: Vec<String>,
}

pub fn lost_with(world: &World, host: &HostName) -> Vec<LostQuorum> {
    let own_nodes = own_nodes::of_all(world);
    let of_clusters = clusters_here(world).filter_map(|cluster| {
        of_control_plane(world, cluster, host).or_else(|| of_own_nodes(&own_nodes, cluster, host))
    });
    of_pve(world, host).into_iter().chain(of_clusters).collect()
}

/// Where the votes cannot be read, each host is taken to have one, and there is no QDevice.
pub fn of_pve(world: &World, host: &HostName) -> Option<LostQuorum> {
    let pve = &world.pve;
    let hosts = &pve.resources.get()?.hosts;
    if hosts.len() == 1 || pve.quorum.get() == Some(&Quorum::Standalone) {
        return None;
    }
    let one_each = || Votes {
        by_host: hosts.keys().map(|name| (name.clone(), 1)).collect(),
        qdevice: None,
    };
    let Votes { by_host, qdevice } = pve.votes.get().cloned().unwrap_or_else(one_each);
    let of_hosts = by_host.iter().map(|(name, votes)| Voter {
        name: name.to_string(),
        votes: *votes,
        is_on_the_host: name == host,
        is_up: !pve.is_lost(name),
    });
    let of_qdevice = qdevice.map(|qdevice| Voter {
        name: "the QDevice".to_owned(),
        votes: qdevice.votes,
        is_on_the_host: false,
        is_up: qdevice.is_connected,
    });

    let shortfall = Shortfall::of(&Vec::from_iter(of_hosts.chain(of_qdevice)))?;
    let message = format!(
        "without {host}, PVE has {} of its {}, which is no quorum, so it can make and start no VM. {}",
        shortfall.left,
        counted(shortfall.all, "vote"),
        shortfall.why(host)
    );
    Some(shortfall.into_loss("pve".to_owned(), message))
}

/// Each control-plane Machine that has joined is taken to be a member of etcd.
fn of_control_plane(world: &World, cluster: &ObjectKey, host: &HostName) -> Option<LostQuorum> {
    let world = what_if::as_cluster(world, cluster);
    let machines = link_machines(&world.inventory, cluster);
    let voter = |resident: Resident<'_>| {
        let machine = resident.machine;
        let is_a_member = machine.cluster == *cluster && machine.control_plane;
        let node = ObjectKey::cluster_scoped(machine.node_ref.as_ref().filter(|_| is_a_member)?);
        let is_ready = world.inventory.nodes.get(&node).is_some_and(|node| node.ready);
        Some(Voter {
            name: machine.meta.name().to_owned(),
            votes: 1,
            is_on_the_host: resident.host == host,
            is_up: is_ready && !machine.unhealthy && !machine.meta.deleting && !world.pve.is_lost(resident.host),
        })
    };

    of_etcd(
        &Vec::from_iter(residents(&world, &machines).filter_map(voter)),
        "control-plane Machine",
        cluster,
        host,
    )
}

/// For a control plane that has no Machines. k3s and RKE2 say which Nodes run etcd. Elsewhere all of its Nodes do.
fn of_own_nodes(own_nodes: &[OwnNode], cluster: &ObjectKey, host: &HostName) -> Option<LostQuorum> {
    let voters_by = |role: &str| {
        let members = own_nodes
            .iter()
            .filter(|own| own.cluster == *cluster && own.has_role(role));
        Vec::from_iter(members.map(|own| Voter {
            name: own.node.meta.name().to_owned(),
            votes: 1,
            is_on_the_host: own.is_on(host),
            is_up: own.node.ready,
        }))
    };
    let voters = ["etcd", "control-plane", "master"]
        .into_iter()
        .map(voters_by)
        .find(|voters| !voters.is_empty())?;
    of_etcd(&voters, "control-plane Node", cluster, host)
}

fn of_etcd(voters: &[Voter], noun: &str, cluster: &ObjectKey, host: &HostName) -> Option<LostQuorum> {
    let shortfall = Shortfall::of(voters)?;
    let message = format!(
        "without {host}, cluster {cluster} has {} of its {}, which is no quorum, so its API does not answer. {}",
        shortfall.left,
        counted(shortfall.all, noun),
        shortfall.why(host)
    );
    Some(shortfall.into_loss(cluster.to_string(), message))
}

impl Shortfall {
    /// `None` if a majority is left, or the host has no vote to take away.
    fn of(voters: &[Voter]) -> Option<Self> {
        let sum = |counts: fn(&Voter) -> bool| {
            let counted = voters.iter().filter(|voter| counts(voter));
            counted.map(|voter| voter.votes).fold(0, u32::saturating_add)
        };
        let all = sum(|_| true);
        let left = sum(|voter| !voter.is_on_the_host && voter.is_up);
        let left_if_healthy = sum(|voter| !voter.is_on_the_host);
        let is_a_majority = |votes: u32| votes > all / 2;
        if is_a_majority(left) || left_if_healthy == all {
            return None;
        }
        let down = voters.iter().filter(|voter| !voter.is_on_the_host && !voter.is_up);
        let missing = down.filter(|_| is_a_majority(left_if_healthy));
        Some(Self {
            left,
            all,
            missing: missing.map(|voter| voter.name.clone()).collect(),
        })
    }

    fn why(&self, host: &HostName) -> String {
        if self.missing.is_empty() {
            format!("Every reboot of {host} costs that")
        } else {
            format!("First bring back {}", self.missing.join(", "))
        }
    }

    fn into_loss(self, of: String, message: String) -> LostQuorum {
        LostQuorum {
            of,
            is_avoidable: !self.missing.is_empty(),
            message,
        }
    }
}
