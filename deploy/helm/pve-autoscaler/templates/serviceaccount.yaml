{{- range list (include "pve-autoscaler.fullname" .) (include "pve-autoscaler.caName" .) | uniq }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ . }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "pve-autoscaler.labels" $ | nindent 4 }}
{{- end }}
