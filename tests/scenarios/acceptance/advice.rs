//! Runs the commands that we print, as root on the caller's hosts, and checks that each does what we say.
//!
//! It adds and removes users, a store and templates, so it is for a PVE that can be thrown away.

use std::{fs, process::Command};

use pve_autoscaler::lab::PveAccess;

use super::outside::{Outside, Template, access, json_of, setting, two_hosts};
use crate::{drains::assert_says, pools::expect_host_groups, support::*};

/// In place of the manual's, which this PVE may well have.
const USER: &str = "autoscaler-acceptance@pve";
/// A directory store that only the template's host has.
const LONE_STORE: &str = "acceptance";
const TEMPLATE_NAME: &str = "acceptance";
const POLL: &str = "--pve-poll-interval=1s";

/// Runs a script that must succeed, and returns its output.
async fn on(host: &str, script: &str) -> String {
    let shell = shlex::split(&setting("ROOT_SHELL")).unwrap();
    let mut command = Command::new(&shell[0]);
    command.args(&shell[1..]).args([host, &format!("set -e\n{script}")]);
    let ran = run(command).await;
    assert_eq!(ran.code, Some(0), "on {host}: {script}\n{}", ran.err);
    ran.out
}

/// The commands between backticks.
fn commands(fix: &Value) -> Vec<&str> {
    fix.text().split('`').skip(1).step_by(2).collect()
}

fn pveum_lines(text: &str) -> String {
    Vec::from_iter(text.lines().filter(|line| line.starts_with("pveum "))).join("\n")
}

async fn finding(lab: &Lab, check: &str) -> Value {
    let doctor = json_of(lab, &["doctor"]).await;
    let found = doctor["findings"]
        .list()
        .iter()
        .find(|finding| finding["check"] == check);
    found.unwrap_or_else(|| panic!("{doctor}")).clone()
}

#[tokio::test]
#[ignore = "needs ACCEPTANCE_ROOT_SHELL"]
async fn the_manuals_token_works_doctor_mends_it_and_uninstalling_leaves_nothing() {
    let template = Outside::new(access("")).template().await;
    let host = &template.host;
    let manual = fs::read_to_string("docs/install.md")
        .unwrap()
        .replace("autoscaler@pve", USER);
    let (installing, uninstalling) = manual.split_once("## Uninstalling").unwrap();
    let printed = on(host, &pveum_lines(installing)).await;
    let is_a_uuid = |word: &&str| word.len() == 36 && word.matches('-').count() == 4;
    let ours = PveAccess {
        token: format!("{USER}!k8s"),
        secret: printed.split_whitespace().find(is_a_uuid).unwrap().to_owned(),
        ..access("")
    };
    let as_told = |finding: &Value| format!("PROXMOX_TOKEN='{}'\n{}", ours.token, pveum_lines(finding["fix"].text()));
    let groups = vec![template.group(SOURCE, host)];
    let lab = Outside::new(ours.clone()).lab(groups.clone()).await;
    assert_eq!(finding(&lab, "privileges").await["level"], "ok");

    for holder in [format!("--users {USER}"), format!("--tokens '{}'", ours.token)] {
        on(host, &format!("pveum acl delete / --roles PVEAuditor {holder}")).await;
        let blind = finding(&lab, "privileges").await;
        assert_eq!(blind["level"], "error");
        on(host, &as_told(&blind)).await;
        assert_eq!(finding(&lab, "privileges").await["level"], "ok");
    }

    let wrong = PveAccess {
        secret: "00000000-0000-4000-8000-000000000000".to_owned(),
        ..ours.clone()
    };
    let refused = finding(&Outside::new(wrong).lab(groups).await, "token").await;
    assert!(on(host, &as_told(&refused)).await.contains("k8s"));

    on(host, &pveum_lines(uninstalling)).await;
    assert!(!on(host, "cat /etc/pve/user.cfg").await.contains(USER));
}

/// A VM with a small disk, on a store that only its host has.
async fn scratch_vm(pve: &Outside) -> Template {
    let vmid = *pve.free_vmids().await.start();
    let Template { host, bridge, .. } = pve.template().await;
    let script = format!(
        "pvesm add dir {LONE_STORE} --path /var/lib/{LONE_STORE} --content images,iso --nodes {host}
         qm create {vmid} --name {TEMPLATE_NAME} --tags acceptance --net0 virtio,bridge={bridge} --scsi0 {LONE_STORE}:0.01 --boot order=scsi0
         truncate --size 1M /var/lib/{LONE_STORE}/template/iso/install.iso"
    );
    on(&host, &script).await;
    Template { host, vmid, bridge }
}

async fn remove_scratch(Template { host, vmid, .. }: &Template) {
    on(
        host,
        &format!("qm destroy {vmid}\npvesm remove {LONE_STORE}\nrm -r /var/lib/{LONE_STORE}"),
    )
    .await;
}

/// Waits until the limit `template` says this, and returns it.
async fn template_limit(provider: &Provider, phrase: &str) -> Value {
    eventually(phrase, async || {
        let report = provider.report(SOURCE).await;
        let limit = report["limits"]
            .list()
            .iter()
            .find(|limit| limit["name"] == "template")?;
        limit["detail"].text().contains(phrase).then(|| limit.clone())
    })
    .await
}

#[tokio::test]
#[ignore = "needs ACCEPTANCE_ROOT_SHELL"]
async fn each_fault_of_a_template_is_mended_by_the_command_that_we_give() {
    let pve = Outside::new(access(""));
    let scratch = scratch_vm(&pve).await;
    let Template { host, vmid, .. } = &scratch;
    let lab = pve.lab(vec![scratch.group(SOURCE, host)]).await;
    let provider = serve(&lab, &[POLL]).await;
    let lose_image =
        format!("qm set VMID --ide2 {LONE_STORE}:iso/install.iso,media=cdrom\nrm /var/lib/{LONE_STORE}/template/iso/*");
    let faults = [
        ("true", "is not a template"),
        ("qm set VMID --protection 1", "protection"),
        ("qm set VMID --memory 4096 --balloon 2048", "balloon"),
        ("qm set VMID --cores 4 --vcpus 4", "vcpus"),
        ("qm set VMID --delete boot", "boot"),
        (&lose_image, "which is gone"),
        ("qm set VMID --lock backup", "locked"),
    ];
    let filled_in = |script: &str| {
        let blanks = [
            ("VMID", &*vmid.to_string()),
            ("MIB", "512"),
            ("DISK", "scsi0"),
            ("DRIVE", "ide2"),
        ];
        blanks
            .iter()
            .fold(script.to_owned(), |script, (blank, value)| script.replace(blank, value))
    };
    for (fault, phrase) in faults {
        on(host, &filled_in(fault)).await;
        let limit = template_limit(&provider, phrase).await;
        on(host, &filled_in(commands(&limit["fix"])[0])).await;
        template_limit(&provider, "is ready").await;
    }
    remove_scratch(&scratch).await;
}

/// Its copies get the ids that we print, which are not in `ACCEPTANCE_VMIDS`.
#[tokio::test]
#[ignore = "needs ACCEPTANCE_ROOT_SHELL"]
async fn the_printed_commands_give_a_host_a_template_that_it_can_use() {
    let pve = Outside::new(access(""));
    let scratch = scratch_vm(&pve).await;
    let [first, second] = two_hosts(&scratch);
    let vmid = scratch.vmid;
    on(
        &first,
        &format!("qm set {vmid} --ide2 {LONE_STORE}:iso/install.iso,media=cdrom\nqm template {vmid}"),
    )
    .await;
    let copies = async || {
        let mut guests = pve.guests().await;
        guests.retain(|guest| guest["name"] == TEMPLATE_NAME && guest["vmid"] != vmid && guest["template"] == 1);
        guests
    };
    until("PVE lists the template", async || {
        pve.guests()
            .await
            .iter()
            .any(|guest| guest["vmid"] == vmid && guest["template"] == 1)
    })
    .await;
    let lab = pve.lab(vec![scratch.group(SOURCE, &first)]).await;

    let generated = run(command(&lab, &["generate", "--from", SOURCE])).await;
    assert_says(&generated, 0, &["--targetstorage"]);
    let for_second = generated
        .err
        .split_once(&format!("# {second} has no template"))
        .unwrap()
        .1;
    let mut scripts = for_second.split("\n#").map(|part| part.split_once('\n').unwrap().1);
    for host in [&first, &second] {
        on(host, scripts.next().unwrap()).await;
    }
    let copy = eventually("PVE lists the copy", async || copies().await.pop()).await;
    assert_eq!(
        (copy["node"].text(), copy["tags"].text_or_empty().trim()),
        (&*second, "")
    );
    assert!(generated.out.contains(&format!("templateID: {}", copy["vmid"])));

    // Under another name it is no copy, so the pool asks for one.
    let spare = &copy["vmid"];
    on(&second, &format!("qm set {spare} --name other")).await;
    lab.kube
        .write(Write::pool_hosts(Some(&format!("{first},{second}"))))
        .await;
    let provider = serve(&lab, &[POLL]).await;
    let left_out = expect_problem(&provider, "pool-host-left-out").await;
    for (host, script) in [&first, &second].into_iter().zip(commands(&left_out["fix"])) {
        on(host, script).await;
    }
    let mut hosts = [&*first, &*second];
    hosts.sort_unstable();
    for group in expect_host_groups(&lab, &provider, &hosts).await {
        until("the group has room", async || {
            provider.report(&group).await["headroom"] != 0
        })
        .await;
    }

    on(&second, &format!("qm set {spare} --name {TEMPLATE_NAME}")).await;
    let several = eventually("two templates match", async || {
        Some(expect_problem(&provider, "pool-host-left-out").await)
            .filter(|problem| problem["message"].text().contains("several"))
    })
    .await;
    on(
        &second,
        &commands(&several["fix"])[0]
            .replace("VMID", &spare.to_string())
            .replace("NAME", "other"),
    )
    .await;
    until("no problem is left", async || {
        provider.status().await["problems"] == json!([])
    })
    .await;

    // The cluster's list can be ten seconds behind a rename, so this asks the host.
    let on_second = pve.get(&format!("nodes/{second}/qemu")).await;
    let is_a_copy = |guest: &Value| guest["name"] == TEMPLATE_NAME && guest["template"] == 1;
    let is_ours = |guest: &&Value| is_a_copy(guest) || guest["vmid"] == *spare;
    for copy in on_second.list().iter().filter(is_ours) {
        on(&second, &format!("qm destroy {}", copy["vmid"])).await;
    }
    remove_scratch(&scratch).await;
}
