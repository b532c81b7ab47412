clusterName: lab1
proxmox:
  existingSecret: pve-autoscaler-proxmox
mode: selfManaged
replicas: 2
rbac:
  globalIPPools: true
