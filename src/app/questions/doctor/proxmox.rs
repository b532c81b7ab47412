//! Checks of the way to PVE, the token and the quorum.

use super::{Findings, Level};
use crate::model::{
    observed::{
        privileges::Privileges,
        pve::{ErrorKind, Quorum, Reading},
    },
    snapshot::Snapshot,
    views::quorum,
};

const GRANT: &str = "A token with privilege separation gets only what its user holds too. On a PVE host, with your token's id:\n\
                     pveum acl modify / --roles PVEAuditor --tokens \"$PROXMOX_TOKEN\"\n\
                     pveum acl modify / --roles PVEAuditor --users \"${PROXMOX_TOKEN%%!*}\"";

pub fn check(findings: &mut Findings, snapshot: &Snapshot, insecure: bool) {
    let pve = &snapshot.world.pve;
    let needs_devices = !snapshot.poll_targets.device_hosts.is_empty();
    if let Some(error) = &pve.resources.error {
        let (check, fix) = match error.kind {
            ErrorKind::Tls => (
                "tls",
                "scp root@HOST:/etc/pve/pve-root-ca.pem . # then pass --pve-ca-file pve-root-ca.pem",
            ),
            ErrorKind::Unauthorized => ("token", "pveum user token list \"${PROXMOX_TOKEN%%!*}\""),
            ErrorKind::Unreachable => ("reachability", "Check --pve-url, and that the port is open from here."),
            _ => ("reachability", fix_for(&pve.resources)),
        };
        return findings.add(Level::Error, check, &error.message, fix);
    }
    findings.ok("reachability", "PVE answers and accepts the token");
    if insecure {
        findings.add(
            Level::Warning,
            "tls",
            "PVE's certificate is not verified",
            "Replace --pve-insecure with --pve-ca-file.",
        );
    } else {
        findings.ok("tls", "verification is on");
    }
    match pve.privileges.get() {
        Some(granted) => privileges(findings, granted, needs_devices),
        None => findings.add(
            Level::Error,
            "privileges",
            pve.privileges.why_not(),
            fix_for(&pve.privileges),
        ),
    }
    for (what, reading) in [
        ("HA resources", &pve.ha_resources),
        ("replication jobs", &pve.replicated),
    ] {
        if reading.is_failing() {
            let message = format!(
                "the {what} cannot be read, which a removal depends on: {}",
                reading.why_not()
            );
            findings.add(Level::Warning, "removals", message, fix_for(reading));
        }
    }
    check_quorum(findings, snapshot);
}

fn fix_for<T>(reading: &Reading<T>) -> &'static str {
    if reading.failed_with(ErrorKind::Forbidden) {
        GRANT
    } else {
        reading.fix()
    }
}

fn check_quorum(findings: &mut Findings, snapshot: &Snapshot) {
    let pve = &snapshot.world.pve;
    let mut losses = pve
        .host_names()
        .filter_map(|host| quorum::of_pve(&snapshot.world, host));
    let hosts = pve.resources.get().map_or(0, |resources| resources.hosts.len());
    match pve.quorum.get() {
        None => findings.add(Level::Warning, "quorum", pve.quorum.why_not(), fix_for(&pve.quorum)),
        Some(Quorum::Standalone) => findings.ok("quorum", "a single host needs none"),
        Some(Quorum::Cluster { quorate: false }) => {
            findings.add(
                Level::Error,
                "quorum",
                "the cluster has none, so no VM can be made",
                "pvecm status",
            );
        }
        Some(_) => match losses.next() {
            Some(loss) if loss.is_avoidable => findings.add(Level::Warning, "quorum", loss.message, "pvecm status"),
            Some(loss) => findings.add(Level::Warning, "quorum", loss.message, "pvecm qdevice setup ADDRESS"),
            None => findings.ok(
                "quorum",
                format!("the cluster of {hosts} hosts has it, and keeps it without any one"),
            ),
        },
    }
}

fn privileges(findings: &mut Findings, granted: &Privileges, needs_devices: bool) {
    let lacking = |needed: &[(&str, &str)]| {
        let lacking = needed
            .iter()
            .filter(|(path, privilege)| !granted.grants(&format!("{path}/any"), privilege));
        Vec::from_iter(lacking.map(|(path, privilege)| format!("{privilege} on {path}")))
    };
    let mut essential = lacking(&[("/nodes", "Sys.Audit")]);
    essential.extend(granted.blind_spot().map(|path| format!("VM.Audit on {path}")));
    let mut optional = lacking(&[("/storage", "Datastore.Audit"), ("/sdn", "SDN.Audit")]);
    if needs_devices {
        optional.extend(lacking(&[("/mapping/pci", "Mapping.Audit")]));
    }
    if !essential.is_empty() {
        findings.add(
            Level::Error,
            "privileges",
            format!("the token lacks {}", [&essential[..], &optional].concat().join(", ")),
            GRANT,
        );
    } else if !optional.is_empty() {
        findings.add(
            Level::Warning,
            "privileges",
            format!("the token lacks {}, so checks may be skipped", optional.join(", ")),
            GRANT,
        );
    } else if granted.sees_every_acl() {
        findings.ok("privileges", "the token sees hosts, guests, stores and bridges");
    }
    if essential.is_empty() && !granted.sees_every_acl() {
        let message =
            "the token lacks Sys.Audit on /access, so an ACL entry that hides a guest from it would go unnoticed";
        findings.add(Level::Warning, "privileges", message, GRANT);
    }
}
