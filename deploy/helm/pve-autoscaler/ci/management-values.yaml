# The two required values, and nothing else.
clusterName: lab1
proxmox:
  existingSecret: pve-autoscaler-proxmox
