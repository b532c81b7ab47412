apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "pve-autoscaler.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pve-autoscaler.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
  cloud-config.yaml: |
    {{- include "pve-autoscaler.cloudConfig" . | nindent 4 }}
