{{- /* The rights for draining hosts, and for sharing them with other clusters. */ -}}
{{- if .Values.rbac.create }}
{{- $account := include "pve-autoscaler.fullname" . }}
{{- $globalName := include "pve-autoscaler.globalName" . }}
{{- $drains := (.Values.drain).enabled }}
{{- if or $drains .Values.sharedNamespace }}
{{- $namespace := .Values.sharedNamespace | default (include "pve-autoscaler.clusterNamespace" .) }}
{{ include "pve-autoscaler.boundRole" (dict "root" . "account" $account "name" (printf "%s:shared" $globalName) "namespace" $namespace) }}
rules:
  {{- if $drains }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [pve-autoscaler-hosts], verbs: [list, watch]}
  {{- end }}
  {{- if .Values.sharedNamespace }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [pve-autoscaler-claims], verbs: [get, list, watch, patch]}
  # RBAC cannot limit create to one name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  {{- end }}
{{- end }}
{{- if .Values.allNamespaces }}
{{ include "pve-autoscaler.boundRole" (dict "root" . "account" $account "name" (printf "%s:neighbours" $globalName)) }}
rules:
  - {apiGroups: [cluster.x-k8s.io], resources: [clusters, machinedeployments, machinesets, machines], verbs: [list, watch]}
  - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [proxmoxclusters, proxmoxmachinetemplates, proxmoxmachines], verbs: [list, watch]}
{{- end }}
{{- end }}
