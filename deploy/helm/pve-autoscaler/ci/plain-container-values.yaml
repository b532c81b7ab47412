# The pod that Kubernetes before 1.29 gets, with the options that need no further CRDs.
clusterName: lab1
proxmox:
  existingSecret: pve-autoscaler-proxmox
dryRun: true
provider:
  nativeSidecar: false
workloadKubeconfig:
  secretName: lab1-autoscaler-kubeconfig
  key: kubeconfig
config:
  defaults:
    memoryReserve: 2Gi
  hosts:
    pv1-1:
      maxClonesInFlight: 2
networkPolicy:
  enabled: true
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53}
        - {port: 443}
        - {port: 6443}
        - {port: 8006}
monitoring:
  dashboard:
    enabled: true
