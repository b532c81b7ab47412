{{- /* In mode management, cluster-autoscaler never talks to the cluster that it runs in. */ -}}
{{- if and .Values.rbac.create (eq .Values.mode "selfManaged") }}
{{- $flags := include "pve-autoscaler.caFlags" . | fromYaml }}
{{- $account := include "pve-autoscaler.caName" . }}
{{- $name := printf "%s:cluster-autoscaler" (include "pve-autoscaler.globalName" .) }}
{{ include "pve-autoscaler.boundRole" (dict "root" . "account" $account "name" $name) }}
rules:
  # What it simulates scheduling with.
  - apiGroups: [""]
    resources: [namespaces, nodes, persistentvolumeclaims, persistentvolumes, pods, replicationcontrollers, services]
    verbs: [get, list, watch]
  - {apiGroups: [apps], resources: [daemonsets, replicasets, statefulsets], verbs: [get, list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceclaims, resourceslices], verbs: [get, list, watch]}
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, csinodes, csistoragecapacities, storageclasses, volumeattachments]
    verbs: [get, list, watch]
  # Tainting, draining, and telling pods about it.
  - {apiGroups: [""], resources: [nodes], verbs: [update]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  {{- with .Values.rbac.clusterAutoscalerExtraRules }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{ include "pve-autoscaler.boundRole" (dict "root" . "account" $account "name" $name "namespace" (toString $flags.namespace)) }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ get $flags "leader-elect-resource-name" | default "cluster-autoscaler" | quote }}]
    verbs: [get, update]
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ get $flags "status-config-map-name" | default "cluster-autoscaler-status" | quote }}]
    verbs: [get, update, delete]
  {{- if contains "priority" (get $flags "expander" | toString) }}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
  {{- end }}
{{- end }}
