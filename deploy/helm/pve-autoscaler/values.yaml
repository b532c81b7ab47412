# Required: the name of the Cluster API Cluster to scale.
clusterName: ""
# The namespace of that Cluster. Empty means the release's.
clusterNamespace: ""

proxmox:
  # Required: a Secret in the release's namespace with the keys url, token, secret and,
  # unless a public CA signed the hosts' certificates, root_ca.
  existingSecret: ""

# management:  install in the management cluster, and reach the Nodes through workloadKubeconfig.
# selfManaged: install in a cluster that holds its own Cluster API objects, as an attached one does (docs/attach.md).
mode: management
# In mode selfManaged, bring the CRD that `pve-autoscaler attach` needs. Uninstalling leaves it.
attachCRD: true

# The workload cluster's kubeconfig, for both containers. Mode management only.
workloadKubeconfig:
  # Empty means <clusterName>-kubeconfig, which Cluster API maintains.
  secretName: ""
  key: value

# sidecar:  one pod, with gRPC on a Unix socket. For a port, set provider.flags.grpc-listen to 127.0.0.1:8086.
# separate: two Deployments, with mutual TLS between them (see tls).
topology: sidecar

pools:
  # Lets the provider make and delete the MachineDeployments and templates of host groups (docs/pools.md).
  enabled: false
  # Bootstrap templates beyond those of kubeadm, Talos, RKE2, k3s and k0s, such as microk8sconfigtemplates.
  # One that is not in bootstrap.cluster.x-k8s.io is written as RESOURCE.GROUP.
  extraBootstrapResources: []

drain:
  # Lets the provider see which hosts are cordoned or draining (docs/operations.md).
  enabled: false

# For several clusters on the same hosts: the namespace in which their providers claim room, and which has the hosts' states.
# It must exist, and be the same in every release. Empty means the Cluster's own.
sharedNamespace: ""
# Also count the Machines that are on their way in other namespaces, which are only read. It needs sharedNamespace.
allNamespaces: false

# Decide, log and count, but change no Cluster API object.
dryRun: false

# The provider's configuration file (docs/configuration.md). For example:
#   defaults: {memoryReserve: 2Gi}
#   hosts:
#     pv1-1: {memoryKeptBack: 4Gi}
config: {}

# Pods per Deployment. cluster-autoscaler's lease keeps all but one on standby.
replicas: 1

provider:
  image:
    # No image is published: build deploy/Dockerfile and name your copy here.
    repository: localhost/pve-autoscaler
    # Empty means the chart's appVersion.
    tag: ""
    pullPolicy: IfNotPresent
  # Further flags of `serve`, in the form of clusterAutoscaler.flags.
  flags: {}
  env: []
  # true starts the provider before cluster-autoscaler and stops it after, which takes
  # Kubernetes 1.29. false makes it a plain container. auto goes by the cluster's version.
  nativeSidecar: auto
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {cpu: 500m, memory: 256Mi}

clusterAutoscaler:
  # Use the minor version of the workload cluster. 1.35 and later need Kubernetes 1.34 or later.
  version: v1.36.1
  image:
    repository: registry.k8s.io/autoscaling/cluster-autoscaler
    pullPolicy: IfNotPresent
  # How long it waits for each call to the provider, which has that long for a write (20s at most).
  # Its own default is 5s. Versions before 1.29 ignore this.
  grpcTimeout: 20s
  # Flags without their dashes. A list repeats the flag, and null drops a default.
  # These win over the ones that the chart works out: cloud-provider, cloud-config, address,
  # kubeconfig, namespace (where the lease is: kube-system, or in mode selfManaged the release's), and
  # max-total-unready-percentage (100, since the provider has its own brake for unready Nodes).
  flags:
    # Spreads new nodes over the hosts.
    balance-similar-node-groups: true
    balancing-ignore-label:
      # From the Proxmox cloud controller manager. The zone is the host's name.
      - topology.proxmox.sinextra.dev/zone
      - topology.proxmox.sinextra.dev/region
      - node.kubernetes.io/instance-type
      # Old aliases that live Nodes carry and an empty group's template may not.
      - beta.kubernetes.io/instance-type
      - beta.kubernetes.io/arch
      - beta.kubernetes.io/os
    # With no replicas in the manifest, this is what grows a group to a raised minimum.
    enforce-node-group-min-size: true
    # The default from 1.33, set for older versions too.
    expander: least-waste
    # Left alone, an empty group would keep the shape of its last Node for ten years.
    node-info-cache-expire-time: 10m
    # Until Cluster API lifts this taint the Node is still starting, and no reason to add another.
    startup-taint:
      - node.cluster.x-k8s.io/uninitialized
    v: 2
  # Added to balancing-ignore-label: any label of your own that differs between hosts.
  extraBalancingIgnoreLabels: []
  env: []
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {cpu: "1", memory: 1Gi}

# Topology separate only. Enable certManager, or name both Secrets.
tls:
  certManager:
    # Creates a CA for this release alone, and a certificate from it for each side.
    enabled: false
  # Secrets with tls.crt, tls.key and ca.crt, where ca.crt verifies the other side.
  # The server's certificate must be valid for <provider Service>.<namespace>.svc.
  serverSecret: ""
  clientSecret: ""

rbac:
  create: true
  # Lets the provider count addresses in GlobalInClusterIPPools, through a ClusterRole.
  globalIPPools: false
  # Added to cluster-autoscaler's ClusterRole, for its optional features. Mode selfManaged only.
  clusterAutoscalerExtraRules: []

networkPolicy:
  enabled: false
  # Peers that may reach the metrics ports. Empty means nobody.
  metricsFrom:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
  # Egress rules, which must cover DNS, both API servers and PVE. Empty leaves egress open.
  egress: []

monitoring:
  # Needs the Prometheus operator. Labels each series with cluster=<clusterName>.
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  # The alerts and the dashboard cover every cluster that Prometheus scrapes: enable them in one release.
  prometheusRule:
    enabled: false
    labels: {}
    # Where your copy of the troubleshooting page is. Each alert adds its own anchor.
    runbookUrl: docs/troubleshooting.md
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

fullnameOverride: ""
imagePullSecrets: []
priorityClassName: system-cluster-critical
podAnnotations: {}
podLabels: {}

# In mode selfManaged the pods run on control-plane nodes, unless nodeSelector or
# affinity.nodeAffinity says otherwise. Choose nodes that are never scaled down.
nodeSelector: {}
affinity: {}
tolerations: []

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
