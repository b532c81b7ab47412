# The group for the host pv1-2.
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha2
kind: ProxmoxMachineTemplate
metadata:
  name: lab1-workers-pv1-2
  namespace: default
spec:
  template:
    spec:
      # Without shared storage a clone must stay on its template's host.
      # sourceNode finds the template, and allowedNodes keeps the clone there.
      sourceNode: pv1-2
      templateID: 9101
      allowedNodes: [pv1-2]
      full: true
      storage: local-lvm
      format: raw
      numSockets: 1
      numCores: 2
      memoryMiB: 2048
      disks:
        bootVolume:
          disk: scsi0
          sizeGb: 20
      network:
        networkDevices:
          - name: net0
            bridge: vmbr0
            vlan: 4
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: lab1-workers-pv1-2
  namespace: default
  labels:
    cluster.x-k8s.io/cluster-name: lab1
  annotations:
    cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size: "0"
    cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size: "12"
spec:
  clusterName: lab1
  # No replicas: the autoscaler owns that field.
  rollout:
    strategy:
      type: RollingUpdate
      # Remove before adding, so that a full host can still roll.
      rollingUpdate:
        maxSurge: 0
        maxUnavailable: 1
  selector:
    matchLabels:
      cluster.x-k8s.io/cluster-name: lab1
      cluster.x-k8s.io/deployment-name: lab1-workers-pv1-2
  template:
    metadata:
      labels:
        cluster.x-k8s.io/cluster-name: lab1
        cluster.x-k8s.io/deployment-name: lab1-workers-pv1-2
        # Reaches the Nodes. Keep it the same on every host, or the groups will not balance.
        node.cluster.x-k8s.io/pool: workers
    spec:
      clusterName: lab1
      version: v1.36.1
      bootstrap:
        configRef:
          apiGroup: bootstrap.cluster.x-k8s.io
          kind: KubeadmConfigTemplate
          name: lab1-workers
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: ProxmoxMachineTemplate
        name: lab1-workers-pv1-2
