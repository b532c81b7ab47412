apiVersion: v2
name: pve-autoscaler
description: cluster-autoscaler for Cluster API on Proxmox VE, scaling by the hosts' live capacity
type: application
version: 0.1.0
appVersion: "0.1.0"
keywords: [autoscaler, cluster-api, proxmox]
