{{/*
Binds a role to a ServiceAccount and opens the role, so that its rules can follow.
Takes a dict of root, name, account and, for a Role rather than a ClusterRole, namespace.
*/}}
{{- define "pve-autoscaler.boundRole" -}}
{{- $kind := ternary "Role" "ClusterRole" (hasKey . "namespace") -}}
{{- $metadata := set (pick . "name" "namespace") "labels" (include "pve-autoscaler.labels" .root | fromYaml) -}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: {{ .account }}
    namespace: {{ .root.Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
{{- end -}}
