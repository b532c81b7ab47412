# Shared by the groups of all hosts.
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: lab1-workers
  namespace: default
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration:
          kubeletExtraArgs:
            # Gives the Node the providerID that CAPMOX gives its Machine.
            - name: provider-id
              value: "proxmox://'{{ ds.meta_data.instance_id }}'"
