# Values that add pve-autoscaler as a sidecar to the upstream cluster-autoscaler chart (9.58).
#
# For a release in the management cluster (Kubernetes 1.29 or later), in the namespace of the
# Cluster API Cluster. The chart does not template initContainers, so edit the lines marked EDIT.
#
# On an existing release, pass this file in place of the old values, without --reuse-values:
# a leftover extraArgs.cloud-provider or customArgs entry would come later and win.

cloudProvider: externalgrpc

# The chart names its objects after the provider. This keeps those of a clusterapi release.
nameOverride: clusterapi-cluster-autoscaler

autoDiscovery:
  # Not passed to anything, but without it the chart renders no Deployment.
  clusterName: unused

image:
  tag: v1.36.1 # EDIT: the workload cluster's minor version

# Becomes the volume cluster-api-kubeconfig, mounted at /etc/kubernetes.
clusterAPIKubeconfigSecret: lab1-kubeconfig # EDIT

extraArgs:
  cloud-config: /etc/pve-autoscaler/cloud-config/cloud-config.yaml
  # The chart sets these two for clusterapi alone. Without the first, cluster-autoscaler would
  # watch the management cluster. Without the second, its lease would move to another namespace.
  kubeconfig: /etc/kubernetes/value
  namespace: kube-system
  balance-similar-node-groups: true
  balancing-ignore-label_1: topology.proxmox.sinextra.dev/zone
  balancing-ignore-label_2: topology.proxmox.sinextra.dev/region
  balancing-ignore-label_3: node.kubernetes.io/instance-type
  balancing-ignore-label_4: beta.kubernetes.io/instance-type
  balancing-ignore-label_5: beta.kubernetes.io/arch
  balancing-ignore-label_6: beta.kubernetes.io/os
  enforce-node-group-min-size: true
  expander: least-waste
  # One dead host would halt cluster-autoscaler. The provider has the same brake, and leaves that host's Nodes out.
  max-total-unready-percentage: 100
  node-info-cache-expire-time: 10m
  startup-taint: node.cluster.x-k8s.io/uninitialized
  v: 2

initContainers:
  - name: provider
    image: localhost/pve-autoscaler:0.1.0 # EDIT: your build of deploy/Dockerfile
    restartPolicy: Always
    args:
      - serve
      - --cluster-name=lab1 # EDIT
      - --namespace=$(POD_NAMESPACE)
      - --workload-kubeconfig=/etc/kubernetes/value
      - --pve-credentials-dir=/etc/pve-autoscaler/proxmox
      - --http-listen=0.0.0.0:8087
    env:
      - name: POD_NAMESPACE
        valueFrom:
          fieldRef:
            fieldPath: metadata.namespace
    # The chart's Service leaves this port out. Scrape it with a PodMonitor.
    ports:
      - {name: provider-http, containerPort: 8087}
    startupProbe:
      httpGet: {path: /readyz, port: provider-http}
      periodSeconds: 2
      timeoutSeconds: 2
      failureThreshold: 150
    livenessProbe:
      httpGet: {path: /healthz, port: provider-http}
      timeoutSeconds: 5
    resources:
      requests: {cpu: 10m, memory: 64Mi}
      limits: {cpu: 500m, memory: 256Mi}
    securityContext: &locked-down
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities:
        drop: [ALL]
    volumeMounts:
      - {name: cluster-api-kubeconfig, mountPath: /etc/kubernetes, readOnly: true}
      - {name: proxmox, mountPath: /etc/pve-autoscaler/proxmox, readOnly: true}

extraVolumes:
  - name: proxmox
    secret:
      secretName: pve-autoscaler-proxmox # EDIT
  - name: cloud-config
    configMap:
      name: pve-autoscaler-cloud-config # EDIT here and below, if the namespace has a second release

extraVolumeMounts:
  - {name: cloud-config, mountPath: /etc/pve-autoscaler/cloud-config, readOnly: true}

extraObjects:
  - apiVersion: v1
    kind: ConfigMap
    metadata:
      name: pve-autoscaler-cloud-config
      namespace: "{{ .Release.Namespace }}"
    data:
      cloud-config.yaml: |
        address: 127.0.0.1:8086
        # Time for a write on a slow API server. The default is 5s, and versions before 1.29 ignore this.
        grpc_timeout: 20s

containerSecurityContext: *locked-down
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault

rbac:
  # Only the provider talks to the management cluster, and a Role is enough for it.
  clusterScoped: false
  additionalRules:
    - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [get, list, watch]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments], verbs: [get, list, watch, patch]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machinesets, machinehealthchecks, machinedrainrules], verbs: [list, watch]}
    - {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [list, watch, patch, delete]}
    - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [proxmoxclusters, proxmoxmachinetemplates], verbs: [list, watch]}
    - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [proxmoxmachines], verbs: [get, list, watch]}
    - apiGroups: [bootstrap.cluster.x-k8s.io]
      resources: [kubeadmconfigtemplates, talosconfigtemplates, rke2configtemplates, kthreesconfigtemplates, k0sworkerconfigtemplates]
      verbs: [list, watch]
    - {apiGroups: [ipam.cluster.x-k8s.io], resources: [inclusterippools, ipaddressclaims], verbs: [list, watch]}
    - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
    - {apiGroups: [controlplane.cluster.x-k8s.io], resources: ["*"], verbs: [get]}
    # For pools. Name your own bootstrap kind.
    # - {apiGroups: [cluster.x-k8s.io], resources: [machinesets], verbs: [get, patch]}
    # - {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments], verbs: [create, delete]}
    # - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [proxmoxmachinetemplates], verbs: [get, create, delete]}
    # - {apiGroups: [bootstrap.cluster.x-k8s.io], resources: [kubeadmconfigtemplates], verbs: [get, create, patch, delete]}
