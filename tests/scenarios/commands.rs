//! `status`, `doctor` and `generate`.

use crate::{
    proxmox::{THREE, add_third_host},
    support::*,
};

/// Both commands' output on a lab with one worker. Names are the same on every run only on the embedded server.
async fn snapshot(name: &str, doctor_code: i32, change: impl FnOnce(&mut Options), then: impl FnOnce(&Lab)) {
    let lab = lab_with(|options| {
        options.real = false;
        change(options);
    })
    .await;
    set_replicas(&lab, ONE, 1).await;
    lab.reach(ONE, 1).await;
    then(&lab);
    lab.proxy.rules().requests.clear();
    let mut text = String::new();
    for (args, code) in [
        (&["status"][..], 0),
        (&["status", if name.contains("host") { TWO } else { ONE }], 0),
        (&["doctor", "--wide"], doctor_code),
    ] {
        let ran = run(command(&lab, args)).await;
        assert_eq!(
            (ran.code, ran.err.lines().count()),
            (Some(code), 1),
            "{}{}",
            ran.out,
            ran.err
        );
        assert!(
            ran.err
                .contains("no provider is running, so this reads Kubernetes and PVE itself")
        );
        text += &format!("$ pve-autoscaler {}\n{}\n", args.join(" "), ran.out);
    }
    assert_eq!(
        lab.proxy.count("GET ") + lab.proxy.count("POST */selfsubjectaccessreviews"),
        lab.proxy.count(""),
        "they only read"
    );
    // An error names the endpoint that answered, which is the second if the first was slow.
    for endpoint in lab.endpoints.values() {
        text = text.replace(endpoint.url.trim_start_matches("https://"), "pv1-1:8006");
    }
    insta::with_settings!({omit_expression => true, prepend_module_to_snapshot => false}, {
        insta::assert_snapshot!(name, text);
    });
}

#[tokio::test]
async fn status_and_doctor_on_a_sound_lab() {
    snapshot("sound", 0, |_| {}, |_| {}).await;
}

#[tokio::test]
async fn status_and_doctor_on_a_host_filled_by_stopped_guests() {
    snapshot(
        "host_filled_by_stopped_guests",
        0,
        |_| {},
        |lab| lab.leave_room_for("pv1-2", 0),
    )
    .await;
}

#[tokio::test]
async fn status_and_doctor_with_a_template_on_one_host_only() {
    let elsewhere =
        |options: &mut Options| options.groups[1].machine = json!({"sourceNode": "pv1-1", "templateID": 101});
    snapshot("template_on_one_host", 1, elsewhere, |lab| {
        drop(lab.pve().guests.remove(&9101))
    })
    .await;
}

#[tokio::test]
async fn status_and_doctor_with_a_plain_bridge() {
    snapshot(
        "plain_bridge",
        0,
        |options| options.pve.host("pv1-1").bridges.get_mut("vmbr0").unwrap().vlan_aware = false,
        |_| {},
    )
    .await;
}

#[tokio::test]
async fn status_and_doctor_with_the_ccm_in_default_mode() {
    snapshot(
        "ccm_default_mode",
        1,
        |options| options.controllers.ccm = Ccm::RegionAndVmid,
        |_| {},
    )
    .await;
}

#[tokio::test]
async fn status_and_doctor_with_no_ccm() {
    snapshot("no_ccm", 1, |options| options.controllers.ccm = Ccm::Absent, |_| {}).await;
}

#[tokio::test]
async fn status_and_doctor_with_a_blind_token() {
    snapshot("blind_token", 1, |_| {}, |lab| lab.pve().privileges = vec!["Sys.Audit"]).await;
}

#[tokio::test]
async fn doctor_finds_the_remaining_faults() {
    let lab = lab_with(|options| {
        options.groups[0].deployment = json!({"spec": options.flavour.strategy(1, 0)});
        options.groups.push(GroupSpec {
            deployment: json!({"metadata": {"annotations": {MAX_SIZE: null}}}),
            ..GroupSpec::new("fixed", "pv1-1", 101, 0)
        });
    })
    .await;
    set_replicas(&lab, ONE, 1).await;
    let nodes = lab.reach(ONE, 1).await;
    lab.kube
        .annotate(
            "machines",
            nodes[0].name(),
            MARK,
            Some("pve-autoscaler/2020-01-01T00:00:00Z"),
        )
        .await;
    lab.kube
        .patch(
            DEPLOYMENTS,
            &format!("{TWO}?fieldManager=argocd-controller"),
            json!({"spec": {"replicas": 1}}),
        )
        .await;
    lab.reach(TWO, 1).await;
    lab.pve().host("pv1-1").own_use = 22 * GIB;
    let checks = async |mut command: std::process::Command| {
        command.args(["-o", "json"]);
        let report: Value = serde_json::from_str(&run(command).await.out).unwrap();
        Vec::from_iter(
            report["findings"]
                .list()
                .iter()
                .filter(|found| found["level"] != "ok")
                .map(|found| found["check"].text().to_owned()),
        )
    };
    assert_eq!(
        checks(command(&lab, &["doctor"])).await,
        [
            "quorum",
            "skipped",
            "vmid-range",
            "free-memory",
            "leftover-mark",
            "host-memory",
            "surge",
            "replicas-contested"
        ]
    );
    for (variable, value, check) in [
        ("PROXMOX_SECRET", "wrong", "token"),
        ("PROXMOX_SECRET", "", "access"),
        ("PVE_AUTOSCALER_PVE_SERVER_NAME", "other", "tls"),
    ] {
        let mut doctor = command(&lab, &["doctor"]);
        doctor.env(variable, value);
        assert_eq!(checks(doctor).await[0], check);
    }
    lab.endpoints.values().for_each(|endpoint| endpoint.set(Mode::Dead));
    assert_eq!(checks(command(&lab, &["doctor"])).await[0], "reachability");
}

/// What `doctor` has against the lab under this check's name, each as its message and its fix.
async fn findings(lab: &Lab, flags: &[&str], check: &str) -> Vec<(String, String)> {
    let ran = run(command(lab, &[&["doctor", "-o", "json"], flags].concat())).await;
    let report: Value = serde_json::from_str(&ran.out).expect(&ran.err);
    let all = report["findings"].list().iter();
    all.filter(|found| found["check"] == check && found["level"] != "ok")
        .map(|found| (found["message"].text().to_owned(), found["fix"].text().to_owned()))
        .collect()
}

#[tokio::test]
async fn doctor_fails_if_it_cannot_tell_whether_the_cluster_is_attached_unless_it_may_not_look() {
    for (answer, code) in [(500, 1), (403, 0)] {
        let lab = lab_with(|_| {}).await;
        lab.proxy.always("GET */clusters/lab1", answer);
        let ran = run(command(&lab, &["doctor"])).await;
        assert_eq!(ran.code, Some(code), "{}", ran.out);
        assert_eq!(ran.out.contains("an attached cluster would need"), code == 1);
    }
}

#[tokio::test]
async fn doctor_does_not_take_a_brief_403_for_a_cluster_that_it_may_not_read() {
    let lab = lab_with(|_| {}).await;
    lab.proxy.once("GET */clusters/lab1", Fault::Answer(403));
    lab.proxy.once("GET */clusters/lab1", Fault::Answer(500));
    let ran = run(command(&lab, &["doctor"])).await;
    assert_eq!(ran.code, Some(1), "{}", ran.out);
    assert!(ran.out.contains("an attached cluster would need"), "{}", ran.out);
}

/// The last line of the one fix under this check's name, as a configuration file.
async fn advised_configuration(lab: &Lab, check: &str) -> String {
    let found = findings(lab, &[], check).await;
    let [(_, fix)] = &found[..] else { panic!("{found:?}") };
    lab.write("advised.yaml", fix.lines().last().unwrap())
}

#[tokio::test]
async fn doctor_suggests_a_ceiling_where_the_gate_is_off_and_it_keeps_the_room() {
    let lab = lab_with(|options| {
        options.groups.remove(0);
        options.infra_cluster = json!({"schedulerHints": {"memoryAdjustment": 0}});
    })
    .await;
    let flags = ["--config", &advised_configuration(&lab, "overcommit").await];
    assert_eq!(findings(&lab, &flags, "overcommit").await, []);
    let provider = serve(&lab, &flags).await;
    expect_limit_state(&provider, TWO, "memory-commit", "ok").await;
    assert_eq!(provider.sizes(TWO).await, Some([0, 0, 12]));
}

#[tokio::test]
async fn zfs_cache_is_counted_on_pve_9_and_before_that_doctor_leaves_the_host_a_limit() {
    let lab = lab_with(|options| {
        options.groups.remove(0);
        options.groups[0].max = 99;
        options.addresses = 99;
        options.pve.host("pv1-2").zfs_cache = 36 * GIB;
    })
    .await;
    expect_limit(&serve(&lab, &[]).await, TWO, "free-memory", 17).await;
    for check in ["zfs-cache", "host-memory"] {
        assert_eq!(findings(&lab, &[], check).await, []);
    }

    lab.pve().version = 8;
    expect_limit(&serve(&lab, &[]).await, TWO, "free-memory", 1).await;
    let advised = advised_configuration(&lab, "zfs-cache").await;
    expect_limit(&serve(&lab, &["--config", &advised]).await, TWO, "memory-commit", 16).await;
}

#[tokio::test]
async fn doctor_asks_for_a_right_only_where_it_is_missed() {
    let lab = lab_with(|options| options.pve.privileges.retain(|privilege| *privilege != "Mapping.Audit")).await;
    let complains_of = async |right: &str| {
        let found = findings(&lab, &[], "privileges").await;
        found
            .iter()
            .any(|(message, fix)| message.contains(right) && fix.contains("pveum"))
    };
    assert_eq!(findings(&lab, &[], "privileges").await, []);
    lab.pve().guest(9101).set("hostpci0", "mapping=gpu");
    assert!(complains_of("Mapping.Audit").await);
    lab.pve().other_roles.push("/access".into());
    assert!(complains_of("Sys.Audit on /access").await);
}

#[tokio::test]
async fn status_shows_a_running_providers_view_in_each_format() {
    let (lab, provider) = start().await;
    lab.pve()
        .guests
        .insert(500, Guest::stopped("red\u{1b}[31m", "pv1-1", GIB));
    provider.increase(ONE, 1).await.unwrap();
    let status = async |args: &[&str]| {
        let mut command = std::process::Command::new(binary());
        command
            .env_clear()
            .args(["status", "--server", &provider.http])
            .args(args);
        run(command).await
    };
    let table = status(&[ONE]).await.out;
    assert!(
        table.contains("increase applied  raised replicas 0 to 1")
            && table.contains("red [31m")
            && !table.contains('\u{1b}'),
        "{table}"
    );
    let json: Value = serde_json::from_str(&status(&["-o", "json"]).await.out).unwrap();
    let yaml: Value = serde_saphyr::from_str(&status(&["-o", "yaml"]).await.out).unwrap();
    assert_eq!(
        (&json["groups"][0]["target"], &json["decisions"]),
        (&json!(1), &yaml["decisions"])
    );
    let unknown = status(&["nobody"]).await;
    assert!(unknown.code == Some(1) && unknown.err.contains(TWO), "{}", unknown.err);
}

async fn generate(lab: &Lab, flags: &[&str]) -> (Vec<Value>, Ran) {
    let ran = run(command(lab, &[&["generate", "--from", ONE], flags].concat())).await;
    assert_eq!(ran.code, Some(0), "{}", ran.err);
    (serde_saphyr::from_multiple(&ran.out).unwrap(), ran)
}

#[tokio::test]
async fn generate_gives_a_new_host_a_group_that_scales_from_zero() {
    for flavour in [Flavour::Current, Flavour::Legacy, Flavour::Cappx] {
        let (lab, provider) = start_with(|options| {
            options.flavour = flavour;
            add_third_host(options);
        })
        .await;
        let (objects, ran) = generate(&lab, &[]).await;
        let [template, deployment] = &objects[..] else {
            panic!("{}", ran.out)
        };
        assert_eq!(
            (template.name(), deployment.name(), &deployment["spec"]["replicas"]),
            (THREE, THREE, &Value::Null)
        );
        assert_eq!(
            deployment["metadata"]["annotations"],
            json!({MIN_SIZE: "0", MAX_SIZE: "6"})
        );
        assert!(!ran.err.contains("qm "), "{}", ran.err);
        for object in objects {
            lab.kube.create(object).await;
        }
        expect_sizes(&provider, THREE, [0, 0, 6]).await;
        provider.increase(THREE, 1).await.unwrap();
        let node = &lab.reach(THREE, 1).await[0];
        assert_eq!(node["metadata"]["labels"]["node.cluster.x-k8s.io/pool"], "workers");
        assert!(lab.pve().on("pv1-3").any(|(_, guest)| guest.name == node.name()));
        assert_eq!(generate(&lab, &[]).await.1.out, "", "there is nothing more to add");
    }
}

#[tokio::test]
async fn generate_adds_no_label_and_does_not_take_another_role_for_its_own() {
    let with_labels = |labels: Value| json!({"spec": {"template": {"metadata": {"labels": labels}}}});
    let lab = lab_with(|options| {
        options.groups[0].deployment = with_labels(json!({"node.cluster.x-k8s.io/pool": null}));
        options.groups[1] = GroupSpec::new("databases", "pv1-2", 9101, 3);
        options.groups[1].deployment =
            with_labels(json!({"node.cluster.x-k8s.io/pool": null, "node-role.kubernetes.io/db": ""}));
    })
    .await;
    let (objects, ran) = generate(&lab, &[]).await;
    assert_eq!(objects[1].name(), TWO);
    assert!(!ran.out.contains("node.cluster.x-k8s.io/pool"), "{}", ran.out);
}

#[tokio::test]
async fn doctor_passes_a_paused_group_and_its_advice_for_an_unscaled_one_removes_no_node() {
    let lab = lab_with(|options| {
        options.groups[1].deployment = json!({"metadata": {"annotations": {MIN_SIZE: null, MAX_SIZE: null}}})
    })
    .await;
    set_replicas(&lab, TWO, 8).await;
    lab.reach(TWO, 8).await;
    lab.kube
        .annotate(DEPLOYMENTS, ONE, "cluster.x-k8s.io/paused", Some(""))
        .await;
    assert_eq!(run(command(&lab, &["doctor"])).await.code, Some(0));

    let (_, fix) = findings(&lab, &[], "skipped").await.remove(0);
    for (key, value) in fix.split(' ').filter_map(|word| word.split_once('=')) {
        lab.kube.annotate(DEPLOYMENTS, TWO, key, Some(value)).await;
    }
    expect_sizes(&serve(&lab, &[]).await, TWO, [8, 8, 13]).await;
}

#[tokio::test]
#[ignore = "needs kubectl, etcd and kube-apiserver"]
async fn kubectl_applies_what_generate_prints() {
    let (lab, provider) = start_with(|options| {
        options.real = true;
        add_third_host(options);
    })
    .await;
    let file = lab.write(
        "generated.yaml",
        &generate(&lab, &["--capacity-annotations"]).await.1.out,
    );
    tool(
        "kubectl",
        &[
            "--kubeconfig",
            &lab.path("admin-kubeconfig"),
            "apply",
            "--validate=strict",
            "-f",
            &file,
        ],
    )
    .await;
    expect_sizes(&provider, THREE, [0, 0, 6]).await;
    provider.increase(THREE, 1).await.unwrap();
    lab.reach(THREE, 1).await;
}

#[tokio::test]
async fn generate_says_how_to_copy_a_missing_template_and_refuses_a_cluster_class() {
    let lab = lab_with(|options| {
        add_third_host(options);
        options.pve.guests.remove(&9102);
        options.groups[0].deployment = json!({"spec": options.flavour.strategy(1, 0)});
        options.pve.guest(101).name = "ubuntu; reboot".into();
    })
    .await;
    let (objects, ran) = generate(&lab, &["--capacity-annotations"]).await;
    let commands: Vec<_> = ran.err.lines().filter(|line| !line.starts_with('#')).collect();
    assert_eq!(
        commands,
        [
            "qm clone 101 1000000 --full --name 'ubuntu; reboot'",
            "qm migrate 1000000 pv1-3",
            "qm set 1000000 --delete tags",
            "qm template 1000000"
        ]
    );
    let machine = &objects[0]["spec"]["template"]["spec"];
    assert_eq!(
        [&machine["sourceNode"], &machine["templateID"], &machine["allowedNodes"]],
        [&json!("pv1-3"), &json!(1_000_000), &json!(["pv1-3"])]
    );
    assert_eq!(
        objects[1]["metadata"]["annotations"]["capacity.cluster-autoscaler.kubernetes.io/cpu"],
        "2"
    );
    assert_eq!(
        objects[1]["spec"]["rollout"]["strategy"]["rollingUpdate"],
        json!({"maxSurge": 1, "maxUnavailable": 0})
    );

    lab.kube
        .patch(
            DEPLOYMENTS,
            ONE,
            json!({"metadata": {"labels": {"topology.cluster.x-k8s.io/owned": ""}}}),
        )
        .await;
    let refused = run(command(&lab, &["generate", "--from", ONE])).await;
    assert!(
        refused.code == Some(1) && refused.out.is_empty() && refused.err.contains("ClusterClass"),
        "{}",
        refused.err
    );
}
