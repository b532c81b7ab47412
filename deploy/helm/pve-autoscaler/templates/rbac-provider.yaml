{{- if .Values.rbac.create }}
{{- $account := include "pve-autoscaler.fullname" . }}
{{- $globalName := include "pve-autoscaler.globalName" . }}
{{- $namespace := include "pve-autoscaler.clusterNamespace" . }}
{{ include "pve-autoscaler.boundRole" (dict "root" . "account" $account "name" (ternary $account $globalName (eq $namespace .Release.Namespace)) "namespace" $namespace) }}
rules:
  - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [get, list, watch]}
  - {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments], verbs: [get, list, watch, patch]}
  - {apiGroups: [cluster.x-k8s.io], resources: [machinesets, machinehealthchecks, machinedrainrules], verbs: [list, watch]}
  - {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [list, watch, patch, delete]}
  - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [proxmoxclusters, proxmoxmachinetemplates], verbs: [list, watch]}
  - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [proxmoxmachines], verbs: [get, list, watch]}
  - apiGroups: [bootstrap.cluster.x-k8s.io]
    resources: [kubeadmconfigtemplates, talosconfigtemplates, rke2configtemplates, kthreesconfigtemplates, k0sworkerconfigtemplates]
    verbs: [list, watch]
  - {apiGroups: [ipam.cluster.x-k8s.io], resources: [inclusterippools, ipaddressclaims], verbs: [list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  # To learn whether Cluster API drains Nodes in a cluster that has no control-plane Machine.
  - {apiGroups: [controlplane.cluster.x-k8s.io], resources: ["*"], verbs: [get]}
{{- if (.Values.pools).enabled }}
  - {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments], verbs: [create, delete]}
  - {apiGroups: [cluster.x-k8s.io], resources: [machinesets], verbs: [get, patch]}
  - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [proxmoxmachinetemplates], verbs: [get, create, delete]}
  - apiGroups: [bootstrap.cluster.x-k8s.io]
    resources: [kubeadmconfigtemplates, talosconfigtemplates, rke2configtemplates, kthreesconfigtemplates, k0sworkerconfigtemplates]
    verbs: [get, create, patch, delete]
  {{- range .Values.pools.extraBootstrapResources }}
  {{- $name := splitn "." 2 . }}
  - {apiGroups: [{{ $name._1 | default "bootstrap.cluster.x-k8s.io" | quote }}], resources: [{{ $name._0 | quote }}], verbs: [get, create, patch, delete]}
  {{- end }}
{{- end }}
{{- if eq .Values.mode "selfManaged" }}
{{- $status := splitList "/" (include "pve-autoscaler.caStatus" .) }}
{{ include "pve-autoscaler.boundRole" (dict "root" . "account" $account "name" (printf "%s:status" $globalName) "namespace" (first $status)) }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ last $status | quote }}], verbs: [get]}
{{- end }}
{{- if or (eq .Values.mode "selfManaged") .Values.rbac.globalIPPools }}
{{ include "pve-autoscaler.boundRole" (dict "root" . "account" $account "name" $globalName) }}
rules:
  {{- if eq .Values.mode "selfManaged" }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  # To see what a removal would destroy, or leave with nowhere to run.
  - {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  # To tell a pending pod which limit keeps it waiting.
  - {apiGroups: [""], resources: [events], verbs: [list, watch, create]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  {{- end }}
  {{- if .Values.rbac.globalIPPools }}
  - {apiGroups: [ipam.cluster.x-k8s.io], resources: [globalinclusterippools], verbs: [list, watch]}
  {{- end }}
{{- end }}
{{- end }}
