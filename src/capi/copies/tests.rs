use super::*;

fn draft() -> Draft {
    Draft {
        name: "workers-pv2-abc123".into(),
        pool: "workers".into(),
        host: "pv2".into(),
        revision: Digest::of(""),
        template: Some(TemplateId {
            host: "pv2".into(),
            vmid: 102,
        }),
        original: None,
    }
}

/// What a topology, Helm, Flux and Argo CD would all have left on one source.
fn originals() -> Originals {
    let selector = json!({
        CLUSTER_LABEL: "lab1",
        "topology.cluster.x-k8s.io/owned": "",
        "topology.cluster.x-k8s.io/deployment-name": "md-0",
    });
    let mut labels = selector.clone();
    json_patch::merge(
        &mut labels,
        &json!({"team": "a", "app.kubernetes.io/managed-by": "Helm", "kustomize.toolkit.fluxcd.io/name": "apps"}),
    );
    let annotations = json!({
        "note": "kept",
        MIN_SIZE: "2",
        MAX_SIZE: "9",
        "pve-autoscaler/pool-hosts": "*",
        "machinedeployment.clusters.x-k8s.io/revision": "3",
        "meta.helm.sh/release-name": "lab1",
        "argocd.argoproj.io/tracking-id": "lab1",
    });
    let metadata = json!({
        "name": "workers",
        "namespace": "default",
        "uid": "u1",
        "resourceVersion": "7",
        "labels": labels,
        "annotations": annotations,
        "finalizers": ["machinedeployment.topology.cluster.x-k8s.io"],
        "ownerReferences": [{"kind": "Cluster", "name": "lab1"}],
    });
    let machine = json!({
        "version": "v1.34.0",
        "infrastructureRef": {"kind": "ProxmoxMachineTemplate", "name": "vm"},
        "bootstrap": {"configRef": {"apiGroup": "example.org", "kind": "OddTemplate", "name": "boot"}},
        "deletion": {"nodeDrainTimeoutSeconds": 60},
    });
    let spec = json!({
        "clusterName": "lab1",
        "replicas": 4,
        "rollout": {"after": "2026-01-01T00:00:00Z"},
        "selector": {"matchLabels": selector},
        "template": {"metadata": {"labels": selector, "annotations": annotations}, "spec": machine},
    });
    let vm = json!({"templateSelector": {"matchTags": ["k8s"]}, "allowedNodes": ["pv1"], "numCores": 2});
    Originals {
        deployment: json!({"metadata": metadata, "spec": spec, "status": {"replicas": 4}}),
        machine_template: json!({"metadata": metadata, "spec": {"template": {"spec": vm}}}),
        bootstrap_template: Some(json!({"metadata": metadata, "spec": {"anything": [1]}})),
    }
}

#[test]
fn a_copy_is_empty_and_selects_only_its_own_machines() {
    let copy = originals().deployment_for(&draft());
    assert_eq!(copy["spec"]["replicas"], 0);
    let own = json!({CLUSTER_LABEL: "lab1", POOL_LABEL: "workers", HOST_LABEL: "pv2", REVISION_LABEL: draft().revision, DEPLOYMENT_LABEL: draft().name});
    assert_eq!(copy["spec"]["selector"], json!({"matchLabels": own}));
}

#[test]
fn no_copy_keeps_what_would_have_it_claimed_sized_or_rolled() {
    let originals = originals();
    let group = originals.deployment_for(&draft());
    let templates = [
        originals.machine_template_for(&draft()),
        originals.bootstrap_template_for(&draft()).unwrap(),
    ];
    let keys = |object: &Value| {
        let keys = object
            .as_object()
            .unwrap()
            .keys()
            .filter(|key| !key.starts_with("pve-autoscaler/"));
        let mut keys = Vec::from_iter(keys.cloned());
        keys.sort();
        keys
    };
    for copy in templates.iter().chain([&group]) {
        let metadata = &copy["metadata"];
        assert_eq!(keys(metadata), ["annotations", "labels", "name", "namespace"]);
        assert_eq!(keys(&metadata["labels"]), [CLUSTER_LABEL, "team"]);
        assert_eq!(keys(&metadata["annotations"]), ["note"]);
        assert!(!copy.to_string().contains("pool-hosts"));
    }
    assert_eq!(
        keys(&group["spec"]),
        ["clusterName", "replicas", "selector", "template"]
    );
    assert_eq!(
        group["spec"]["template"]["metadata"]["annotations"],
        json!({"note": "kept"})
    );
}

#[test]
fn the_labels_that_the_source_selects_by_are_kept_for_the_machines_and_out_of_the_template() {
    const OWNED: &str = "topology.cluster.x-k8s.io/owned";
    let mut originals = originals();
    let copy = originals.deployment_for(&draft());
    assert!(!copy["spec"].to_string().contains("topology."), "{copy}");
    assert_eq!(Vec::from_iter(withheld_labels(&copy).into_values()), ["md-0", ""]);

    // A group that a release made gets there by a change in place, and is still in step with its source.
    let mut released = copy.clone();
    remove(&mut released["metadata"]["annotations"], &[MACHINE_LABELS]);
    released["spec"]["template"]["metadata"]["labels"] =
        originals.deployment["spec"]["template"]["metadata"]["labels"].clone();
    json_patch::merge(
        &mut released["spec"]["template"]["metadata"]["labels"],
        &originals.labels(&draft()),
    );
    assert_eq!(settings_digest(&released), settings_digest(&copy));
    shield(&mut released, &originals.deployment);
    assert_eq!(released, copy);

    originals.deployment["spec"]["selector"]["matchLabels"][DEPLOYMENT_LABEL] = "workers".into();
    let copy = originals.in_step(&copy, &draft());
    assert_eq!(copy["spec"]["template"]["metadata"]["labels"][OWNED], "");
    assert_eq!(withheld_labels(&copy), Labels::new());
}

#[test]
fn a_group_has_templates_of_its_own() {
    let (originals, draft) = (originals(), draft());
    let machine = &originals.deployment_for(&draft)["spec"]["template"]["spec"];
    assert_eq!(
        [
            &machine["infrastructureRef"]["name"],
            &machine["bootstrap"]["configRef"]["name"]
        ],
        [&draft.name; 2]
    );
    assert_eq!(
        originals.bootstrap_template_for(&draft).unwrap()["spec"],
        json!({"anything": [1]})
    );

    let template = originals.machine_template_for(&draft);
    let pinned = json!({"sourceNode": "pv2", "templateID": 102, "allowedNodes": ["pv2"], "numCores": 2});
    assert_eq!(template["spec"]["template"]["spec"], pinned);
    assert_eq!(
        BootstrapKind::beside(&template),
        BootstrapKind::of(&originals.deployment)
    );
}

#[test]
fn what_changes_in_place_is_passed_on_and_nothing_else() {
    let mut originals = originals();
    let mut group = originals.deployment_for(&draft());
    group["spec"]["replicas"] = 3.into();
    assert_eq!(merge_patch(&group, &originals.in_step(&group, &draft())), None);

    let machine = json!({"version": "v1.35.0", "deletion": {"nodeDrainTimeoutSeconds": 5}});
    let edit = json!({"metadata": {"labels": {"team": null}}, "spec": {"replicas": 0, "template": {"spec": machine}}});
    json_patch::merge(&mut originals.deployment, &edit);
    let expected = json!({
        "metadata": {"labels": {"team": null}, "annotations": {SYNCED: settings_digest(&originals.deployment)}},
        "spec": {"template": {"spec": {"deletion": {"nodeDrainTimeoutSeconds": 5}}}},
    });
    let synced = originals.in_step(&group, &draft());
    assert_eq!(merge_patch(&group, &synced), Some(expected));
    assert_eq!(settings_digest(&synced), settings_digest(&originals.deployment));
}

#[test]
fn an_outdated_group_gets_the_timeouts_and_not_the_labels() {
    let group = originals().deployment_for(&draft());
    let mut source = originals().deployment;
    let timeouts = json!({"deletion": {"nodeDrainTimeoutSeconds": 5}});
    json_patch::merge(
        &mut source["spec"]["template"],
        &json!({"metadata": {"labels": {"image": "2"}}, "spec": timeouts}),
    );
    let patch = merge_patch(&group, &passed_on(&source, &group, Extent::MachineSpec)).unwrap();
    assert_eq!(patch["spec"], json!({"template": {"spec": timeouts}}));
}

#[test]
fn somebodys_renamed_copy_of_our_template_is_not_ours() {
    let mut template = originals().machine_template_for(&draft());
    assert!(is_ours(&template));
    template["metadata"]["name"] = "mine".into();
    assert!(!is_ours(&template));
}
