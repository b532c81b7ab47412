# Installing this takes the CRDs of cert-manager and the Prometheus operator.
clusterName: lab1
proxmox:
  existingSecret: pve-autoscaler-proxmox
mode: selfManaged
topology: separate
tls:
  certManager:
    enabled: true
monitoring:
  podMonitor:
    enabled: true
  prometheusRule:
    enabled: true
    runbookUrl: https://docs.example.com/pve-autoscaler/troubleshooting
  dashboard:
    enabled: true
