clusterName: lab1
proxmox:
  existingSecret: pve-autoscaler-proxmox
topology: separate
tls:
  serverSecret: pve-autoscaler-server-tls
  clientSecret: pve-autoscaler-client-tls
networkPolicy:
  enabled: true
