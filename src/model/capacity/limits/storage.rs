//! Space for the VM's disks, and a store for its cloud-init image.

use super::Context;
use crate::model::{
    base::{ids::HostName, units::Bytes},
    capacity::{
        budget::{BudgetKey, BudgetUse},
        check::Check,
    },
    observed::{
        infrastructure::VmSource,
        pve::{ErrorKind, GRANT_AUDITOR, StoreFigures},
    },
};

const FIND_HUNG_STORE: &str = "Look for a hung store with `pvesm status`.";

pub fn space(context: &Context<'_>, host: &HostName) -> Vec<Check> {
    let Context { world, placement, .. } = *context;
    let reading = &world.pve.host(host).storage;
    let Some(figures) = world.pve.store_figures(host) else {
        // Of a host that cannot be read at all, `stale` says enough.
        if context.usage(host).is_none() {
            return Vec::new();
        }
        let detail = format!("the stores of {host} are unknown: {}", reading.why_not());
        let may_not_look = reading.is_denied() || world.pve.lacks("/storage/any", "Datastore.Audit");
        return vec![if may_not_look {
            Check::skip(detail, GRANT_AUDITOR)
        } else if reading.failed_with(ErrorKind::Unreachable) {
            Check::unread(detail, reading).with_fix(FIND_HUNG_STORE)
        } else {
            Check::unread(detail, reading)
        }];
    };
    let disks = placement.disks(host, &world.pve);
    if disks.is_empty() && placement.spec.source == VmSource::Image {
        return vec![absent(
            context,
            format!("{host} has no active store for VM disks"),
            "any",
        )];
    }
    let check = |(name, size)| check_store(context, host, figures, name, size);
    let mut checks = Vec::from_iter(disks.into_iter().map(check));
    if figures.second_hand {
        let detail = format!(
            "these figures are the cluster's, which lag, as {host} does not list its stores: {}",
            reading.why_not()
        );
        checks.push(Check::warn(detail, FIND_HUNG_STORE));
    }
    checks
}

fn check_store(context: &Context<'_>, host: &HostName, figures: StoreFigures<'_>, name: &str, size: Bytes) -> Check {
    let Some(store) = figures.disk_store(name) else {
        return absent(
            context,
            format!("{host} has no enabled store {name} for VM disks"),
            name,
        );
    };
    if !store.active {
        return Check::block(
            format!("store {name} is down on {host}"),
            "Bring the store back: see `pvesm status`.",
        );
    }
    let (key, place, store, on_the_way) = if store.shared {
        let newest = context.world.pve.shared_store(name).map_or(store, |(_, newest)| newest);
        (
            BudgetKey::SharedStore(name.to_owned()),
            "shared store",
            newest,
            &context.ledger.shared_disks,
        )
    } else {
        (
            BudgetKey::LocalStore(host.clone(), name.to_owned()),
            &**host,
            store,
            &context.ledger.host(host).disks,
        )
    };
    let on_the_way = on_the_way.get(name).copied().unwrap_or_default();
    let free = store.available;
    let reserve = context.world.policy.host(host).storage_reserve.of(store.total);
    let left = free - reserve - on_the_way;
    Check::uses(
        BudgetUse::new(key, left.0, size.0),
        format_args!("{place} {name}: {free} free - {reserve} reserve - {on_the_way} on the way = {left}"),
        size,
    )
    .with_fix("Free space on the store, use another, shrink the disk, or lower storageReserve.")
}

/// CAPMOX uploads each VM's cloud-init data as an ISO image. It takes the first store of the host's list that is
/// enabled for those, whether or not it is up, and PVE gives that list in a new order every time.
pub fn cloud_init(context: &Context<'_>, host: &HostName) -> Vec<Check> {
    let pve = &context.world.pve;
    let is_cappx = context.placement.spec.source == VmSource::Image;
    // Of a host that cannot be read at all, `stale` says enough.
    if is_cappx || context.usage(host).is_none() || pve.cluster_host(host).is_none() {
        return Vec::new();
    }
    let for_isos = || pve.listed_stores(host).iter().filter(|store| store.holds_isos);
    if for_isos().next().is_none() {
        return vec![if pve.grants_all_below("/storage", "Datastore.Audit") {
            Check::block(
                format!("{host} has no store for the ISO image that CAPMOX puts cloud-init in"),
                "Add the content type `iso` to one of that host's stores.",
            )
        } else {
            Check::skip(
                "the token lacks Datastore.Audit on some stores, so none for ISO images can be seen",
                GRANT_AUDITOR,
            )
        }];
    }
    let is_down = |name: &&String| {
        let own = pve.store_figures(host).and_then(|figures| figures.disk_store(name));
        let is_listed_as_down = || !pve.is_silent(host) && pve.store(host, name).is_some_and(|store| !store.active);
        own.map_or_else(is_listed_as_down, |store| !store.active)
    };
    let block = |name| {
        Check::block(
            format!("store {name} is down on {host}, and CAPMOX may pick it for the cloud-init ISO image"),
            "Bring the store back, disable it, or take the content type `iso` off it.",
        )
    };
    for_isos().map(|store| &store.name).filter(is_down).map(block).collect()
}

/// PVE leaves out the stores that the token may not see, so a store is only known to be absent if it may.
fn absent(context: &Context<'_>, detail: String, name: &str) -> Check {
    let path = format!("/storage/{name}");
    if context.world.pve.grants(&path, "Datastore.Audit") {
        Check::block(
            detail,
            "Enable the store on that host with the content type `images`, or name another.",
        )
    } else {
        Check::skip(format!("the token lacks Datastore.Audit on {path}"), GRANT_AUDITOR)
    }
}
