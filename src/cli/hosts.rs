//! The `cordon` and `uncordon` commands, and what all commands about hosts share.

use anyhow::{Context, bail};

use super::output::{note, say};
use crate::{
    app::{Session, Settings},
    model::{
        base::{
            ids::HostName,
            units::{count, counted},
        },
        observed::{
            host_states::{HOSTS_CONFIG_MAP, HostState},
            neighbours::NeighbourSight,
            world::World,
        },
        resolve::guests::host_of,
    },
};

pub async fn cordon(settings: Settings, host: &str) -> anyhow::Result<()> {
    let mut session = Session::start(settings).await?;
    let world = &session.synced().await?.world;
    let host = known_host(world, host)?;
    set_state(&session, &host, HostState::Cordoned).await?;
    if world.declared_state(&host) == HostState::Draining {
        say("That ends its drain.")?;
    }
    Ok(())
}

pub async fn uncordon(settings: Settings, host: &str) -> anyhow::Result<()> {
    let mut session = Session::start(settings).await?;
    let world = &session.synced().await?.world;
    // A host that has been retired still has its entry.
    let has_entry = world.declared_state(&host.into()) != HostState::Open;
    let host = if has_entry {
        host.into()
    } else {
        known_host(world, host)?
    };
    set_state(&session, &host, HostState::Open).await?;
    if world.pve.is_in_maintenance(&host) {
        say("PVE has it in maintenance mode, so it takes no VM until that ends.")?;
    }
    Ok(())
}

pub fn known_host(world: &World, name: &str) -> anyhow::Result<HostName> {
    let Some(resources) = world.pve.resources.get() else {
        bail!(
            "cannot list PVE's hosts: {}; see `pve-autoscaler doctor`",
            world.pve.resources.why_not()
        );
    };
    if !resources.hosts.contains_key(name) {
        let machines = world.inventory.proxmox_machines.values();
        let stranded = machines.filter(|machine| host_of(machine, &world.pve).is_some_and(|host| **host == *name));
        if let stranded @ 1.. = count(stranded) {
            bail!(
                "{name} has left the PVE cluster with {}; `pve-autoscaler doctor` prints the steps that clear a cluster's",
                counted(stranded, "Machine")
            );
        }
        let known = Vec::from_iter(resources.hosts.keys().map(|host| &**host));
        bail!("PVE has no host {name}; the hosts are: {}", known.join(", "));
    }
    Ok(name.into())
}

/// It names the ConfigMap, since providers that watch another namespace's would not act.
pub async fn set_state(session: &Session, host: &HostName, state: HostState) -> anyhow::Result<()> {
    let config_map = format!(
        "the ConfigMap {}/{HOSTS_CONFIG_MAP}",
        session.cache.policy.shared_namespace
    );
    let written = session.api.set_host_state(host, state).await;
    written.with_context(|| format!("cannot write {config_map} (see --shared-namespace)"))?;
    Ok(say(&format!("{host} is {state}, in {config_map}."))?)
}

pub fn warn_of_blind_spots(world: &World) {
    if let NeighbourSight::Closed(why) | NeighbourSight::Failing(why) = &world.inventory.neighbours {
        note(&format!(
            "warning: only namespace {} is counted: {why}",
            world.policy.namespace
        ));
    }
}
