//! The objects of an attached cluster. None holds a secret, and none changes from one run to the next.

use serde_json::{Value, json};

use super::{
    CAPI, CAPMOX, Draft, KUBEADM, RBAC, ROLE, STUB,
    joining::{PROVIDER_ID, STARTUP_TAINT, Way},
    lookup::text,
    vm::Vm,
};
use crate::{
    capi::copies::digest,
    model::{
        base::{labels::Labels, units::Bytes},
        observed::{
            annotations::{CAPACITY, MAX_SIZE, MIN_SIZE, RESERVED},
            bootstrap::BootstrapTemplate,
            objects::{ATTACHED_CONTROL_PLANE, CLUSTER_LABEL, DEPLOYMENT_LABEL},
            pool::POOL_HOSTS,
        },
    },
};

/// It reaches the Nodes, and tells the chart's pods which to stay off.
const POOL_LABEL: &str = "node.cluster.x-k8s.io/pool";

/// Each controller that reads this signs in with its own ServiceAccount, so it holds no credential.
const KUBECONFIG: &str = "apiVersion: v1
kind: Config
clusters:
  - name: here
    cluster:
      server: https://kubernetes.default.svc
      certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
users:
  - name: self
    user:
      tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
contexts:
  - name: here
    context: {cluster: here, user: self}
current-context: here
";

/// In an order in which they can be applied.
pub fn all(draft: &Draft, vm: &Vm) -> Vec<Value> {
    let name = &*draft.request.cluster.name;
    // Without `externalManagedControlPlane` Cluster API destroys VMs undrained. A `version` would make it wait for one.
    let status = json!({"externalManagedControlPlane": true, "initialization": {"controlPlaneInitialized": true}});
    let mut objects = vec![
        never_pruned(role()),
        never_pruned(object(
            draft,
            STUB,
            ATTACHED_CONTROL_PLANE,
            name,
            json!({"status": status}),
        )),
        never_pruned(secret(draft, "kubeconfig", json!({"value": KUBECONFIG}))),
        proxmox_cluster(draft),
        cluster(draft),
    ];
    if let Way::Kubeadm {
        account,
        ca_certificate,
    } = &draft.joining.way
    {
        let subject = json!({"kind": "ServiceAccount", "name": account.name, "namespace": account.namespace});
        let join = json!({"nodeRegistration": {"kubeletExtraArgs": [{"name": "provider-id", "value": PROVIDER_ID}]}});
        let spec = json!({"spec": {"template": {"spec": {"joinConfiguration": join}}}});
        objects.extend(kubeadm_rights(&subject));
        // The provider insists on a key, and has no use for one here.
        objects.push(secret(
            draft,
            "ca",
            json!({"tls.crt": ca_certificate, "tls.key": "none"}),
        ));
        objects.push(object(
            draft,
            KUBEADM,
            "KubeadmConfigTemplate",
            &draft.request.pool,
            spec,
        ));
    }
    objects.extend([machine_template(draft, vm), source(draft, vm)]);
    objects
}

pub fn cluster(draft: &Draft) -> Value {
    let name = &*draft.request.cluster.name;
    let spec = json!({
        "controlPlaneRef": reference(STUB, ATTACHED_CONTROL_PLANE, name),
        "infrastructureRef": reference(CAPMOX, "ProxmoxCluster", name),
    });
    never_pruned(object(draft, CAPI, "Cluster", name, json!({"spec": spec})))
}

pub fn proxmox_cluster(draft: &Draft) -> Value {
    let Draft { request, endpoint, .. } = draft;
    let dns_servers = if request.dns_servers.is_empty() {
        &[request.gateway][..]
    } else {
        &request.dns_servers
    };
    let spec = json!({
        "controlPlaneEndpoint": {"host": endpoint.host, "port": endpoint.port},
        "credentialsRef": {"name": request.secret("capmox").name},
        "dnsServers": dns_servers,
        "ipv4Config": {"addresses": [request.addresses.range()], "prefix": request.addresses.prefix, "gateway": request.gateway},
    });
    never_pruned(object(
        draft,
        CAPMOX,
        "ProxmoxCluster",
        &request.cluster.name,
        json!({"spec": spec}),
    ))
}

/// Its name follows from its content, so any change makes another template, which is an upgrade.
pub fn machine_template(draft: &Draft, vm: &Vm) -> Value {
    let mut nic = json!({"name": "net0", "bridge": vm.nic.bridge});
    if let Some(vlan) = vm.nic.vlan {
        nic["vlan"] = vlan.into();
    }
    let spec = json!({
        "sourceNode": vm.template.host,
        "templateID": vm.template.vmid,
        "pool": draft.request.pve_pool(),
        "vmIDRange": {"start": vm.vmid_range.start(), "end": vm.vmid_range.end()},
        // CAPMOX never starts a clone that needs no change at all, and this is always one.
        "description": format!("A worker of Kubernetes cluster {}. It is made and destroyed automatically.", draft.request.cluster.name),
        "numSockets": vm.sockets,
        "numCores": vm.cores,
        "memoryMiB": vm.memory.0 >> 20,
        "disks": {"bootVolume": {"disk": vm.boot_volume.disk, "sizeGb": vm.boot_volume.size.0 >> 30}},
        "network": {"networkDevices": [nic]},
        // Both take a guest agent, which Talos and most cloud images lack. The Node's arrival says enough.
        "checks": {"skipQemuGuestAgent": true, "skipCloudInitStatus": true},
    });
    let name = format!("{}-{}", draft.request.pool, digest(&spec));
    object(
        draft,
        CAPMOX,
        "ProxmoxMachineTemplate",
        &name,
        json!({"spec": {"template": {"spec": spec}}}),
    )
}

/// The pool's source. It has no `replicas`, which are the autoscaler's.
pub fn source(draft: &Draft, vm: &Vm) -> Value {
    let Draft {
        request, joining, site, ..
    } = draft;
    let (cluster, pool) = (&*request.cluster.name, &request.pool);
    let template = machine_template(draft, vm);
    let template = text(&template["metadata"]["name"]);
    let mut machine =
        json!({"clusterName": cluster, "infrastructureRef": reference(CAPMOX, "ProxmoxMachineTemplate", template)});
    match &joining.way {
        Way::Kubeadm { .. } => {
            machine["bootstrap"] = json!({"configRef": reference(KUBEADM, "KubeadmConfigTemplate", pool)});
            machine["version"] = site.version_of_workers(vm.template.vmid).into();
        }
        Way::Secret { name, .. } => machine["bootstrap"] = json!({"dataSecretName": name}),
    }

    let mut annotations = described(&joining.kubelet, vm);
    annotations.insert(POOL_HOSTS.to_owned(), "*".to_owned());
    annotations.insert(MIN_SIZE.to_owned(), "0".to_owned());
    annotations.insert(MAX_SIZE.to_owned(), request.max_size().to_string());
    let spec = json!({
        "clusterName": cluster,
        // A selector that names its source matches no host group, so a restore cannot make it adopt one.
        "selector": {"matchLabels": {CLUSTER_LABEL: cluster, DEPLOYMENT_LABEL: pool}},
        "template": {"metadata": {"labels": {CLUSTER_LABEL: cluster, DEPLOYMENT_LABEL: pool, POOL_LABEL: pool}}, "spec": machine},
    });
    object(
        draft,
        CAPI,
        "MachineDeployment",
        pool,
        json!({"metadata": {"annotations": annotations}, "spec": spec}),
    )
}

/// What the provider would read from a bootstrap template, as annotations.
fn described(kubelet: &BootstrapTemplate, vm: &Vm) -> Labels {
    let labels = Vec::from_iter(kubelet.labels.iter().map(|(key, value)| format!("{key}={value}")));
    let lasting = kubelet.taints.iter().filter(|taint| taint.key != STARTUP_TAINT);
    let taints = Vec::from_iter(lasting.map(ToString::to_string));
    let pods = kubelet.max_pods.map(|pods| pods.to_string()).unwrap_or_default();
    let capacity = [
        ("labels".to_owned(), labels.join(",")),
        ("taints".to_owned(), taints.join(",")),
        ("maxPods".to_owned(), pods),
    ];
    let capacity = capacity
        .into_iter()
        .chain(kubelet.huge_pages.clone())
        .filter(|(_, value)| !value.is_empty());
    let mut annotations = Labels::from_iter(capacity.map(|(name, value)| (format!("{CAPACITY}{name}"), value)));

    let BootstrapTemplate { reserved, eviction, .. } = kubelet;
    let plain = BootstrapTemplate::default();
    if *reserved != plain.reserved || *eviction != plain.eviction {
        let mib = |size: Bytes| size.0.div_ceil(Bytes::mib(1).0);
        let memory = mib(reserved.memory + eviction.memory.of(vm.memory));
        let disk = mib(reserved.disk + eviction.disk.of(vm.boot_volume.size));
        let text = format!(
            "cpu={}m,memory={memory}Mi,ephemeral-storage={disk}Mi",
            reserved.millicpus
        );
        annotations.insert(RESERVED.to_owned(), text);
    }
    annotations
}

/// Cluster API drains and deletes Nodes, and takes a cluster for unreachable unless it may get `/`.
fn role() -> Value {
    json!({
        "apiVersion": RBAC,
        "kind": "ClusterRole",
        "metadata": {"name": ROLE, "labels": {"cluster.x-k8s.io/aggregate-to-manager": "true"}},
        "rules": [
            {"nonResourceURLs": ["/"], "verbs": ["get"]},
            {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch", "patch", "delete"]},
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list"]},
            {"apiGroups": [""], "resources": ["pods/eviction"], "verbs": ["create"]},
            {"apiGroups": ["apps"], "resources": ["daemonsets"], "verbs": ["get"]},
            {"apiGroups": [""], "resources": ["persistentvolumes"], "verbs": ["list"]},
            {"apiGroups": ["storage.k8s.io"], "resources": ["volumeattachments"], "verbs": ["list"]},
        ],
    })
}

/// The bootstrap provider's own role covers its tokens, and takes in no other.
fn kubeadm_rights(subject: &Value) -> [Value; 2] {
    let name = format!("{ROLE}-kubeadm");
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name});
    [
        json!({"apiVersion": RBAC, "kind": "ClusterRole", "metadata": {"name": name}, "rules": [{"nonResourceURLs": ["/"], "verbs": ["get"]}]}),
        json!({"apiVersion": RBAC, "kind": "ClusterRoleBinding", "metadata": {"name": name}, "roleRef": role, "subjects": [subject]}),
    ]
}

fn secret(draft: &Draft, suffix: &str, data: Value) -> Value {
    object(
        draft,
        "v1",
        "Secret",
        &draft.request.secret(suffix).name,
        json!({"stringData": data}),
    )
}

/// Cluster API sees a Secret only if it has the cluster's label.
fn object(draft: &Draft, api_version: &str, kind: &str, name: &str, rest: Value) -> Value {
    let cluster = &draft.request.cluster;
    let metadata = json!({"name": name, "namespace": cluster.namespace, "labels": {CLUSTER_LABEL: cluster.name}});
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
    json_patch::merge(&mut object, &rest);
    object
}

fn reference(api_version: &str, kind: &str, name: &str) -> Value {
    json!({"apiGroup": api_version.split('/').next(), "kind": kind, "name": name})
}

/// Without any one of these, workers are destroyed undrained or not at all. So GitOps must not delete it in passing.
fn never_pruned(mut object: Value) -> Value {
    object["metadata"]["annotations"] = json!({
        "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
        "helm.sh/resource-policy": "keep",
        "kustomize.toolkit.fluxcd.io/prune": "disabled",
    });
    object
}
