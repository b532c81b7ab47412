{{- $labels := include "pve-autoscaler.labels" . | fromYaml }}
{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "pve-autoscaler.fullname" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) .labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "pve-autoscaler.releaseLabels" $ | nindent 6 }}
  podMetricsEndpoints:
    {{- $interval := .interval }}
    {{- range list "http" "ca-http" }}
    - port: {{ . }}
      interval: {{ $interval }}
      relabelings:
        - action: replace
          targetLabel: cluster
          replacement: {{ quote $.Values.clusterName }}
    {{- end }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "pve-autoscaler.fullname" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) .labels $labels | toYaml | nindent 4 }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | replace "docs/troubleshooting.md" .runbookUrl | trim | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "pve-autoscaler.fullname" $ }}-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) .labels $labels | toYaml | nindent 4 }}
data:
  pve-autoscaler.json: |
    {{- $.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
