# The reference lab's cluster, to compare with your own. Its control plane, one 4 GiB VM on
# pv1-1, is left out: the autoscaler needs nothing special from it.
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: lab1
  namespace: default
spec:
  clusterNetwork:
    pods:
      cidrBlocks: [10.244.0.0/16]
  controlPlaneRef:
    apiGroup: controlplane.cluster.x-k8s.io
    kind: KubeadmControlPlane
    name: lab1-control-plane
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: ProxmoxCluster
    name: lab1
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha2
kind: ProxmoxCluster
metadata:
  name: lab1
  namespace: default
spec:
  allowedNodes: [pv1-1, pv1-2]
  controlPlaneEndpoint:
    host: 10.0.4.10
    port: 6443
  dnsServers: [10.0.4.1]
  ipv4Config:
    # 20 addresses, for the control plane and up to 6 + 12 workers.
    addresses: [10.0.4.20-10.0.4.39]
    prefix: 24
    gateway: 10.0.4.1
  schedulerHints:
    # The percentage of a host's RAM that CAPMOX lets its guests add up to, stopped ones included.
    memoryAdjustment: 100
