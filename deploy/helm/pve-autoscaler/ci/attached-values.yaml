# For a cluster that Cluster API did not make.
clusterName: lab1
proxmox:
  existingSecret: pve-autoscaler-proxmox
mode: selfManaged
pools:
  enabled: true
drain:
  enabled: true
