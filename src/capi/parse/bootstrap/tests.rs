//! Each adapter, on templates as people write them.

use std::io::Write;

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, write::GzEncoder};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{
    capi::parse::Parser,
    model::{
        base::units::Bytes,
        observed::{
            bootstrap::{BootstrapTemplate, Threshold},
            inventory::{Kind, Object},
        },
    },
};

const SECRET: &str = "hunter2";
const TALOS_RESERVES: &str = "cpu=50m memory=384Mi disk=256Mi";
const K3S_EVICTS: &str = "evict=0,5%";

fn parse(kind: Kind, spec: &Value) -> BootstrapTemplate {
    let object = json!({"metadata": {"name": "workers"}, "spec": {"template": {"spec": spec}}});
    match Parser::default().parse(kind, &object) {
        Object::KubeadmTemplate(template)
        | Object::TalosTemplate(template)
        | Object::Rke2Template(template)
        | Object::K3sTemplate(template)
        | Object::K0sTemplate(template) => BootstrapTemplate::clone(&template),
        other => panic!("{other:?} is no bootstrap template"),
    }
}

/// All that differs from a plain kubelet, in one line.
fn summary(template: &BootstrapTemplate) -> String {
    let plain = BootstrapTemplate::default();
    let size = |size: Bytes| {
        if size == Bytes::ZERO {
            "0".to_owned()
        } else {
            size.to_quantity()
        }
    };
    let threshold = |threshold| match threshold {
        Threshold::Size(bytes) => size(bytes),
        Threshold::Percent(percent) => format!("{percent}%"),
    };
    let BootstrapTemplate { reserved, eviction, .. } = template;
    let mut words = Vec::from_iter(template.labels.iter().map(|(key, value)| format!("{key}={value}")));
    words.extend(template.taints.iter().map(ToString::to_string));
    words.extend(template.max_pods.map(|pods| format!("pods={pods}")));
    words.extend(template.pods_per_core.map(|pods| format!("per-core={pods}")));
    words.extend((reserved.millicpus > 0).then(|| format!("cpu={}m", reserved.millicpus)));
    words.extend((reserved.memory > Bytes::ZERO).then(|| format!("memory={}", size(reserved.memory))));
    words.extend((reserved.disk > Bytes::ZERO).then(|| format!("disk={}", size(reserved.disk))));
    if *eviction != plain.eviction {
        words.push(format!(
            "evict={},{}",
            threshold(eviction.memory),
            threshold(eviction.disk)
        ));
    }
    let pages = |(name, total): (&String, &String)| format!("{name}={}", size(Bytes::from_quantity(total).unwrap()));
    words.extend(template.huge_pages.iter().map(pages));
    words.extend(template.meta.unreadable.iter().map(|why| format!("({why})")));
    words.join(" ")
}

/// Each case is what is special about it, a template's spec, and the summary expected.
#[track_caller]
fn check(kind: Kind, cases: &[(&str, Value, &str)]) {
    for (name, spec, expected) in cases {
        assert_eq!(summary(&parse(kind, spec)), *expected, "{name}");
    }
}

fn file(path: &str, content: &str) -> Value {
    json!({"path": path, "content": content})
}

fn kubeadm(args: &[(&str, &str)], files: &[Value]) -> Value {
    let args = Value::from_iter(args.iter().map(|(name, value)| json!({"name": name, "value": value})));
    let join = json!({"nodeRegistration": {"kubeletExtraArgs": args}, "patches": {"directory": "/patches/"}});
    json!({"joinConfiguration": join, "files": files})
}

/// A kubeadm template whose kubelet reads this entry of `files`.
fn kubeadm_with_config(mut entry: Value) -> Value {
    entry["path"] = "/k.yaml".into();
    kubeadm(&[("config", "/k.yaml")], &[entry])
}

fn gzipped(text: &str) -> Value {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    json!({"encoding": "gzip+base64", "content": BASE64_STANDARD.encode(encoder.finish().unwrap())})
}

#[test]
fn kubeadms_flags() {
    let registration = |registration: Value| json!({"joinConfiguration": {"nodeRegistration": registration}});
    let batch = json!([{"key": "batch", "effect": "NoSchedule"}]);
    check(
        Kind::KubeadmTemplate,
        &[
            ("nothing", json!({}), ""),
            (
                "each setting",
                kubeadm(
                    &[
                        ("node-labels", "disk=ssd,zone={{ ds.meta_data.zone }}"),
                        ("kube-reserved", "cpu=500m,memory=1Gi"),
                        ("system-reserved", "cpu=0.1,ephemeral-storage=2Gi,pid=100"),
                        ("eviction-hard", "memory.available<5%,nodefs.available<1Gi"),
                        ("max-pods", "50"),
                        ("pods-per-core", "10"),
                    ],
                    &[],
                ),
                "disk=ssd pods=50 per-core=10 cpu=600m memory=1Gi disk=2Gi evict=5%,1Gi",
            ),
            (
                "v1beta1's map, and listed taints",
                registration(json!({"kubeletExtraArgs": {"max-pods": "50"}, "taints": batch})),
                "batch:NoSchedule pods=50",
            ),
            (
                "the flag replaces the listed taints",
                registration(json!({"kubeletExtraArgs": {"register-with-taints": "a=b:NoExecute"}, "taints": batch})),
                "a=b:NoExecute",
            ),
            (
                "a repeated number is replaced, and a repeated map grows",
                kubeadm(
                    &[
                        ("max-pods", "50"),
                        ("max-pods", "60"),
                        ("kube-reserved", "cpu=1,memory=1Gi"),
                        ("kube-reserved", "cpu=2"),
                    ],
                    &[],
                ),
                "pods=60 cpu=2000m memory=1Gi",
            ),
            (
                "one threshold drops the other's default",
                kubeadm(&[("eviction-hard", "memory.available<500Mi")], &[]),
                "evict=500Mi,0",
            ),
            (
                "a threshold turned off",
                kubeadm(&[("eviction-hard", "memory.available<100%")], &[]),
                "evict=0,0",
            ),
            (
                "whole CPUs",
                kubeadm(&[("kube-reserved", "cpu=500m"), ("reserved-cpus", "0-1,4")], &[]),
                "cpu=3000m",
            ),
            (
                "the unit's environment file",
                kubeadm(
                    &[("max-pods", "50")],
                    &[file(
                        "/etc/default/kubelet",
                        "KUBELET_EXTRA_ARGS=\"--max-pods 70 --node-labels=a=b\"\n",
                    )],
                ),
                "a=b pods=70",
            ),
        ],
    );
}

#[test]
fn kubeadms_kubelet_configuration_however_it_is_delivered() {
    let reserves = "kubeReserved: {cpu: 1, memory: 1Gi}\nmaxPods: 50\n";
    let reserved = "pods=50 cpu=1000m memory=1Gi";
    let with_config = |content: &str| kubeadm_with_config(json!({"content": content}));
    check(
        Kind::KubeadmTemplate,
        &[
            ("a file", with_config(reserves), reserved),
            (
                "a file that nothing names",
                kubeadm(&[], &[file("/k.yaml", reserves)]),
                "",
            ),
            (
                "in base64",
                kubeadm_with_config(json!({"encoding": "base64", "content": BASE64_STANDARD.encode(reserves)})),
                reserved,
            ),
            ("compressed", kubeadm_with_config(gzipped(reserves)), reserved),
            (
                "with Jinja",
                with_config("providerID: {{ ds.id }}\nmaxPods: 9"),
                "pods=9",
            ),
            (
                "in two parts",
                kubeadm(
                    &[("config", "/k.yaml")],
                    &[
                        file("/k.yaml", "maxPods: 9\n"),
                        json!({"path": "/k.yaml", "append": true, "content": "podsPerCore: 2"}),
                    ],
                ),
                "pods=9 per-core=2",
            ),
            (
                "a flag replaces its whole field",
                kubeadm(
                    &[("config", "/k.yaml"), ("kube-reserved", "cpu=2")],
                    &[file("/k.yaml", reserves)],
                ),
                "pods=50 cpu=2000m",
            ),
            (
                "its taints lose to the flag that Cluster API causes",
                with_config("registerWithTaints: [{key: a, effect: NoSchedule}]"),
                "",
            ),
            (
                "its thresholds",
                with_config("evictionHard: {memory.available: 1Gi}"),
                "evict=1Gi,0",
            ),
            (
                "its thresholds with the defaults",
                with_config("evictionHard: {memory.available: 1Gi}\nmergeDefaultEvictionSettings: true"),
                "evict=1Gi,10%",
            ),
            (
                "patches of each type, in order of name",
                kubeadm(
                    &[],
                    &[
                        file(
                            "/patches/kubeletconfiguration2+json.json",
                            r#"[{"op": "replace", "path": "/podsPerCore", "value": 5}, {"op": "remove", "path": "/maxPods"}]"#,
                        ),
                        file("/patches/kubeletconfiguration1+merge.yaml", "kubeReserved: {cpu: 200m}"),
                        file("/patches/kubeletconfiguration0.yaml", reserves),
                        file("/patches/etcd.yaml", "maxPods: 1"),
                        file("/elsewhere/kubeletconfiguration9.yaml", "maxPods: 1"),
                    ],
                ),
                "per-core=5 cpu=200m memory=1Gi",
            ),
            (
                "drop-ins, which come after the default thresholds",
                kubeadm(
                    &[("config-dir", "/k.d")],
                    &[
                        file("/k.d/1.conf", "evictionHard: {memory.available: 1Gi}"),
                        file("/k.d/2.yaml", "maxPods: 1"),
                    ],
                ),
                "evict=1Gi,10%",
            ),
        ],
    );
}

#[test]
fn talos() {
    let add = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
    let strategic = |patches: &[&str]| json!({"generateType": "worker", "strategicPatches": patches});
    check(
        Kind::TalosTemplate,
        &[
            (
                "its own reservations",
                json!({"generateType": "worker"}),
                TALOS_RESERVES,
            ),
            (
                "JSON patches, some to parts that we lack",
                json!({"configPatches": [
                    {"op": "replace", "path": "/machine/install/disk", "value": "/dev/sda"},
                    {"op": "replace", "path": "/machine/kubelet/extraArgs", "value": {"max-pods": "50"}},
                    add("/machine/kubelet/extraArgs/register-with-taints", json!("gpu=yes:NoSchedule")),
                    add("/machine/nodeLabels", json!({})),
                    add("/machine/nodeLabels/example.com~1pool", json!("gpu")),
                ]}),
                &format!("example.com/pool=gpu gpu=yes:NoSchedule pods=50 {TALOS_RESERVES}"),
            ),
            (
                "a JSON patch to the whole section",
                json!({"configPatches": [add("/machine/kubelet", json!({"extraConfig": {"maxPods": 50}}))]}),
                &format!("pods=50 {TALOS_RESERVES}"),
            ),
            (
                "strategic patches come after JSON ones",
                json!({
                    "strategicPatches": ["machine: {nodeLabels: {a: 2, ssd: yes}}"],
                    "configPatches": [add("/machine/nodeLabels", json!({"a": "1", "b": "1"}))],
                }),
                &format!("a=2 b=1 ssd=yes {TALOS_RESERVES}"),
            ),
            (
                "lists are joined, and keys deleted",
                strategic(&[
                    "machine: {nodeLabels: {a: b}, kubelet: {extraConfig: {registerWithTaints: [{key: x, effect: NoExecute}]}}}",
                    "machine: {kubelet: {extraConfig: {registerWithTaints: [{key: z, effect: NoExecute}]}}}",
                    "machine: {nodeLabels: {a: {$patch: delete}}}",
                ]),
                &format!("x:NoExecute z:NoExecute {TALOS_RESERVES}"),
            ),
            (
                "a JSON patch among the strategic ones",
                strategic(&["- {op: add, path: /machine/nodeTaints, value: {a: 'b:NoSchedule', c: NoExecute}}"]),
                &format!("a=b:NoSchedule c:NoExecute {TALOS_RESERVES}"),
            ),
            (
                "systemReserved replaces all of its own",
                strategic(&["machine: {kubelet: {extraConfig: {systemReserved: {cpu: 200m}}}}"]),
                "cpu=200m",
            ),
            (
                "kubeReserved adds to them",
                strategic(&["machine: {kubelet: {extraConfig: {kubeReserved: {cpu: 200m}}}}"]),
                "cpu=250m memory=384Mi disk=256Mi",
            ),
            (
                "a whole configuration, of several documents",
                json!({"generateType": "none", "data": "machine: {nodeLabels: {a: b}}\n---\nkind: HostnameConfig\nlabels: {c: d}"}),
                &format!("a=b {TALOS_RESERVES}"),
            ),
            (
                "the documents of Talos 1.14",
                strategic(&[
                    "kind: KubeletConfig\nconfig: {maxPods: 50}\nextraArgs: {node-labels: [a=b, c=d]}\n---\nkind: KubeNodeConfig\ntaints: {t: NoSchedule}",
                ]),
                &format!("a=b c=d t:NoSchedule pods=50 {TALOS_RESERVES}"),
            ),
            (
                "one of those deleted",
                strategic(&[
                    "kind: KubeNodeConfig\nlabels: {a: b}",
                    "kind: KubeNodeConfig\n$patch: delete",
                ]),
                TALOS_RESERVES,
            ),
        ],
    );
}

#[test]
fn rke2_and_k3s() {
    for (kind, name) in [(Kind::Rke2Template, "rke2"), (Kind::K3sTemplate, "k3s")] {
        let spec = |args: &[&str], files: &[Value]| {
            let mut agent = json!({"nodeLabels": ["pool=batch"], "nodeTaints": ["batch=yes:NoSchedule"]});
            match kind {
                Kind::Rke2Template => agent["kubelet"] = json!({"extraArgs": args}),
                _ => agent["kubeletArgs"] = json!(args),
            }
            json!({"agentConfig": agent, "files": files})
        };
        let agent_drop_in = |content| file(&format!("/etc/rancher/{name}/config.yaml.d/50.yaml"), content);
        let kubelet_drop_in = |file_name: &str, content| {
            file(
                &format!("/var/lib/rancher/{name}/agent/etc/kubelet.conf.d/{file_name}"),
                content,
            )
        };
        check(
            kind,
            &[
                ("no threshold for memory", json!({}), K3S_EVICTS),
                (
                    "arguments, with and without dashes",
                    spec(
                        &[
                            "max-pods=50",
                            "--kube-reserved=cpu=1",
                            "eviction-hard=memory.available<1Gi",
                        ],
                        &[],
                    ),
                    "pool=batch batch=yes:NoSchedule pods=50 cpu=1000m evict=1Gi,0",
                ),
                (
                    "arguments replace the agent's own",
                    spec(&["node-labels=a=b", "register-with-taints=c:NoExecute"], &[]),
                    &format!("a=b c:NoExecute {K3S_EVICTS}"),
                ),
                (
                    "or add to them",
                    spec(&["node-labels+=a=b"], &[]),
                    &format!("a=b pool=batch batch=yes:NoSchedule {K3S_EVICTS}"),
                ),
                (
                    "a drop-in for the agent",
                    spec(
                        &[],
                        &[agent_drop_in(
                            "node-label+: [a=b]\nnode-taint: []\nkubelet-arg: max-pods=50",
                        )],
                    ),
                    &format!("a=b pool=batch pods=50 {K3S_EVICTS}"),
                ),
                (
                    "a configuration file takes its place among the kubelet's drop-ins",
                    spec(
                        &["config=/k.yaml"],
                        &[
                            kubelet_drop_in("05.conf", "maxPods: 1\nevictionHard: {memory.available: 1Gi}"),
                            file("/k.yaml", "maxPods: 50\npodsPerCore: 1"),
                            kubelet_drop_in("99.conf", "podsPerCore: 9"),
                        ],
                    ),
                    "pool=batch batch=yes:NoSchedule pods=50 per-core=9 evict=1Gi,5%",
                ),
            ],
        );
    }
}

#[test]
fn k0s() {
    let args = |args: &[&str]| json!({"args": args});
    check(
        Kind::K0sTemplate,
        &[
            ("nothing", json!({}), ""),
            (
                "each way to write a flag",
                args(&[
                    "--labels=a=b,z={{ ds.zone }}",
                    "--debug --labels 'c=d'",
                    "--taints",
                    "t=u:NoSchedule",
                ]),
                "a=b c=d t=u:NoSchedule",
            ),
            (
                "the kubelet's arguments, where a later one replaces an earlier",
                args(&[
                    "--labels=a=b",
                    "--kubelet-extra-args=\"--max-pods=50 --kube-reserved=cpu=1\"",
                    "--kubelet-extra-args='--kube-reserved=memory=1Gi --node-labels=c=d'",
                ]),
                "c=d pods=50 memory=1Gi",
            ),
            (
                "a configuration file in place of its own",
                json!({
                    "args": ["--taints=t:NoSchedule", "--kubelet-extra-args=--config=/k.yaml"],
                    "files": [file("/k.yaml", "maxPods: 50")],
                }),
                "pods=50",
            ),
        ],
    );
}

#[test]
fn a_part_that_cannot_be_read_is_named_and_never_quoted_and_the_rest_is_kept() {
    let broken = format!("token: [{SECRET}");
    check(
        Kind::KubeadmTemplate,
        &[
            (
                "not YAML",
                kubeadm(&[("config", "/k.yaml"), ("max-pods", "9")], &[file("/k.yaml", &broken)]),
                "pods=9 (/k.yaml is not valid YAML)",
            ),
            (
                "in a Secret",
                kubeadm_with_config(json!({"contentFrom": {"secret": {"name": "k", "key": "k"}}})),
                "(/k.yaml comes from a Secret or ConfigMap, which the provider does not read)",
            ),
            (
                "in the image",
                kubeadm(&[("config", "/k.yaml")], &[]),
                "(/k.yaml is not among its files)",
            ),
            (
                "too large once unpacked",
                kubeadm_with_config(gzipped(&"#".repeat(300_000))),
                "(/k.yaml cannot be decoded)",
            ),
            (
                "no quantity",
                kubeadm(&[("kube-reserved", &format!("cpu=1,memory={SECRET}"))], &[]),
                "cpu=1000m (the kubelet's kubeReserved.memory is not a quantity)",
            ),
            (
                "a file that is not the kubelet's",
                kubeadm(&[], &[file("/etc/other.yaml", &broken)]),
                "",
            ),
        ],
    );
    check(
        Kind::TalosTemplate,
        &[
            (
                "not YAML",
                json!({"strategicPatches": ["machine: {nodeLabels: {a: b}}", broken]}),
                &format!("a=b {TALOS_RESERVES} (strategicPatches[1] is not valid YAML)"),
            ),
            (
                "a patch with no parent",
                json!({"configPatches": [{"op": "add", "path": "/machine/nodeLabels/a", "value": SECRET}]}),
                &format!("{TALOS_RESERVES} (configPatches[0] does not apply)"),
            ),
        ],
    );
    check(
        Kind::K0sTemplate,
        &[(
            "a worker profile",
            json!({"args": ["--profile=small --labels=a=b"]}),
            "a=b (args names a worker profile, which only the control plane holds)",
        )],
    );
}

/// JSON that is made of the adapters' own words, so that it gets past their first checks.
fn likely_json() -> impl Strategy<Value = Value> {
    let words = |words: &'static str| prop::sample::select(Vec::from_iter(words.split(' ')));
    let key = words(
        "machine kubelet extraArgs extraConfig nodeLabels nodeTaints $patch kind op path value maxPods kubeReserved \
         systemReserved evictionHard memory.available cpu registerWithTaints reservedSystemCPUs node-label+ kubelet-arg",
    );
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<i64>().prop_map(Value::from),
        words("add replace remove copy delete / /machine /machine/kubelet KubeletConfig 9-1 NaN% 1e99 max-pods=é {{ '")
            .prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 24, 4, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((key.clone(), inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn nothing_panics_an_adapter_or_keeps_a_secret(value in likely_json()) {
        let text = format!("{value}\n---\ntoken: {SECRET}");
        let paths = ["/patches/kubeletconfiguration.yaml", "/etc/rancher/k3s/config.yaml.d/a.yaml", "/etc/default/kubelet", "/k.yaml"];
        let spec = json!({
            "joinConfiguration": {"nodeRegistration": {"kubeletExtraArgs": value}, "patches": {"directory": "/patches"}},
            "files": paths.map(|path| file(path, &text)),
            "configPatches": [value],
            "strategicPatches": [text, json!({"machine": {"kubelet": {"extraConfig": value}}}).to_string()],
            "agentConfig": {"nodeTaints": value, "kubelet": {"extraArgs": ["config=/k.yaml"]}},
            "args": [value, "--kubelet-extra-args=--config=/k.yaml"],
        });
        for kind in Kind::ALL.iter().filter(|kind| kind.is_bootstrap_template()) {
            let kept = format!("{:?} {:?}", parse(*kind, &spec), parse(*kind, &value));
            prop_assert!(!kept.contains(SECRET));
        }
    }
}

#[test]
fn huge_pages_are_read_from_talos_patches_and_from_sysctl_files() {
    let with = |pages: &str| format!("{TALOS_RESERVES} {pages}");
    let patched = |patch: &str| json!({"strategicPatches": [patch]});
    let operation = json!({"op": "add", "path": "/machine/sysctls/vm.nr_hugepages", "value": "256"});
    check(
        Kind::TalosTemplate,
        &[
            (
                "a sysctl",
                patched("machine: {sysctls: {vm.nr_hugepages: '512'}}"),
                &with("hugepages-2Mi=1Gi"),
            ),
            (
                "by a JSON patch",
                json!({"configPatches": [operation]}),
                &with("hugepages-2Mi=512Mi"),
            ),
            (
                "in a document of its own",
                patched("{kind: SysctlConfig, params: {vm/nr_hugepages: 4}}"),
                &with("hugepages-2Mi=8Mi"),
            ),
            (
                "large ones",
                patched("machine: {sysfs: {kernel.mm.hugepages.hugepages-1048576kB.nr_hugepages: 2}}"),
                &with("hugepages-1Gi=2Gi"),
            ),
        ],
    );
    let from_a_secret = json!({"path": "/etc/sysctl.d/9.conf", "contentFrom": {"secret": {"name": "a"}}});
    check(
        Kind::KubeadmTemplate,
        &[
            (
                "the later file wins, and a comment does not count",
                kubeadm(
                    &[],
                    &[
                        file("/etc/sysctl.d/2.conf", "vm.nr_hugepages = 64\n# vm.nr_hugepages = 1"),
                        file("/etc/sysctl.d/1.conf", "vm.nr_hugepages=8"),
                    ],
                ),
                "hugepages-2Mi=128Mi",
            ),
            (
                "most such files are about something else",
                kubeadm(&[], &[from_a_secret]),
                "",
            ),
        ],
    );
}

#[test]
fn go_templates_are_read_as_jinja_is() {
    const HAS_LOGIC: &str = "(/k.yaml has a condition or a loop, which the provider does not evaluate)";
    let go = |content: &str| kubeadm_with_config(json!({"contentFormat": "Template", "content": content}));
    check(
        Kind::KubeadmTemplate,
        &[
            (
                "a value",
                go("maxPods: 50\nnote: {{ .controlPlane.version }}"),
                "pods=50",
            ),
            (
                "Jinja that is passed on",
                go("maxPods: 50\nproviderID: {{ \"{{ ds.id }}\" }}\nb: {{`{{ ds.b }}`}}"),
                "pods=50",
            ),
            (
                "a comment and a variable",
                go("{{/* it's \"odd */}}\n{{- $v := .controlPlane.version -}}\nmaxPods: 50"),
                "pods=50",
            ),
            (
                "a condition",
                go("{{- if .controlPlane }}\nmaxPods: 50\n{{- end }}"),
                HAS_LOGIC,
            ),
            (
                "one of Jinja's",
                kubeadm_with_config(json!({"content": "{% if a %}\nmaxPods: 50\n{% endif %}"})),
                HAS_LOGIC,
            ),
        ],
    );
}
