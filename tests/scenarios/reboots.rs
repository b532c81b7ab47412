//! What `drain` says of a reboot, and the manual's script that goes by it.

use std::{env, fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use pve_autoscaler::lab::manifests::CLUSTER;

use crate::{
    asking::{bare, serve_in_a_pod},
    drains::{CONFIG_MAP, assert_says, workers_on},
    pools::{expect_host_groups, scan_until},
    spread::{HOSTS, on_three_hosts},
    support::*,
};

/// A host is down while its file `.down` is there. Its boot id is the number of its reboots.
const SSH: &str = r#"#!/bin/sh
for word; do case $word in root@*) host=$HOME/${word#root@} ;; esac; done
case $* in
  *reboot*) echo >>"$host.boots" && : >"$host.down" && until [ ! -e "$host.down" ] || [ -e "$host.dead" ]; do sleep; done ;;
  *) [ ! -e "$host.down" ] && : >>"$host.boots" && wc -l <"$host.boots" ;;
esac
"#;

async fn scanned(provider: &Provider, command: Command) -> Ran {
    tokio::select! {
        ran = run(command) => ran,
        () = scan_until(provider, "the command ends", async || false) => unreachable!(),
    }
}

#[tokio::test]
async fn a_drain_is_safe_only_with_the_quorum_kept_and_nothing_at_work() {
    let lab = Lab::start(on_three_hosts()).await;
    let provider = serve_in_a_pod(&lab, "provider", CLUSTER, &[]).await;
    let groups = expect_host_groups(&lab, &provider, &HOSTS).await;
    let drain = async |flags: &[&str]| scanned(&provider, bare(&lab, &[&["drain", "pv1-2"], flags].concat())).await;
    lab.pve().tasks.push(("pv1-2", "vncshell", 0));
    assert_says(&drain(&[]).await, 0, &["pv1-2 is empty, and safe to reboot"]);

    lab.pve().tasks.push(("pv1-2", "vzdump", 300));
    assert_says(
        &drain(&["--timeout=1s"]).await,
        1,
        &["task vzdump of 300", "Do not reboot"],
    );
    lab.pve().tasks.clear();

    lab.pve().host("pv1-3").online = false;
    assert_says(
        &drain(&["--dry-run"]).await,
        1,
        &["1 of its 3 votes", "First bring back pv1-3"],
    );
    for (flags, code) in [(&["-ojson"][..], 1), (&["-ojson", "--accept-downtime"], 0)] {
        let ran = drain(flags).await;
        let said: Value = serde_json::from_str(&ran.out).unwrap();
        let found = json!([
            ran.code,
            said["drained"],
            said["safe"],
            said["quorums"][0]["isAvoidable"]
        ]);
        assert_eq!(found, json!([code, true, false, true]));
    }

    // With a QDevice, two hosts keep it.
    lab.pve().hosts.remove("pv1-3");
    assert_says(
        &drain(&[]).await,
        0,
        &["pv1-2 is empty.", "Every reboot of pv1-2 costs that"],
    );
    lab.pve().qdevice = true;
    assert_says(&drain(&[]).await, 0, &["safe to reboot"]);

    assert_says(&run(bare(&lab, &["uncordon", "pv1-2"])).await, 0, &[]);
    let nodes = populate(&lab, &provider, &groups[1], 2).await;
    lab.kube.create(local_volume(nodes[0].name())).await;
    until("it is kept", async || provider.status().await["kept"] != json!([])).await;
    assert_says(&drain(&[]).await, 1, &["nothing was changed"]);
    assert_says(
        &drain(&["--accept-downtime"]).await,
        0,
        &["1 of 2 moved", "Still on pv1-2"],
    );
    assert_eq!(workers_on(&lab, "pv1-2"), 1);
}

#[tokio::test]
async fn the_manuals_script_reboots_three_hosts_in_turn_and_stops_when_one_stays_down() {
    let lab = Lab::start(on_three_hosts()).await;
    let provider = serve_in_a_pod(&lab, "provider", CLUSTER, &[]).await;
    let groups = expect_host_groups(&lab, &provider, &HOSTS).await;
    populate(&lab, &provider, &groups[0], 1).await;

    let manual = fs::read_to_string("docs/operations.md").unwrap();
    let script = manual
        .split("```sh\n")
        .find(|block| block.starts_with("#!/bin/sh"))
        .unwrap();
    let script = lab.write("reboot.sh", script.split("```").next().unwrap());
    for (name, text) in [("ssh", SSH), ("sleep", "#!/bin/sh\nexec /bin/sleep 0.02")] {
        fs::set_permissions(
            lab.write(&format!("bin/{name}"), text),
            fs::Permissions::from_mode(0o755),
        )
        .unwrap();
    }
    let folders = [
        lab.path("bin"),
        binary().parent().unwrap().display().to_string(),
        env::var("PATH").unwrap(),
    ];
    let file = |host: &str, suffix: &str| lab.path(&format!("{host}.{suffix}"));

    let reboot_all = async || {
        let mut shell = Command::new("sh");
        shell.env_clear().arg(&script).args(HOSTS);
        shell.envs([
            ("PATH", folders.join(":")),
            ("HOME", lab.path("")),
            ("KUBECONFIG", lab.path("kubeconfig")),
        ]);
        let playing_the_hosts = scan_until(&provider, "the script ends", async || {
            for host in HOSTS.into_iter().filter(|host| Path::new(&file(host, "down")).exists()) {
                assert_eq!(workers_on(&lab, host), 0);
                let is_dead = Path::new(&file(host, "dead")).exists();
                lab.pve().host(host).online = !is_dead;
                if !is_dead {
                    fs::remove_file(file(host, "down")).unwrap();
                }
            }
            false
        });
        tokio::select! {
            ran = run(shell) => ran,
            () = playing_the_hosts => unreachable!(),
        }
    };
    let outcome = async || {
        let boots = HOSTS.map(|host| fs::read_to_string(file(host, "boots")).unwrap().lines().count());
        let states = lab.kube.get("configmaps", CONFIG_MAP).await.unwrap()["data"].take();
        (boots, states.as_object().cloned().unwrap_or_default().into())
    };
    assert_says(&reboot_all().await, 0, &[]);
    assert_eq!(outcome().await, ([1, 1, 1], json!({})));

    lab.write("pv1-2.dead", "");
    assert_says(&reboot_all().await, 1, &["gave up", "pv1-2"]);
    assert_eq!(outcome().await, ([2, 2, 1], json!({"pv1-2": "draining"})));
    assert_eq!(lab.ready_workers().await, 1);
}
