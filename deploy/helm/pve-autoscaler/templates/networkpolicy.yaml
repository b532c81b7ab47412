{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "pve-autoscaler.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pve-autoscaler.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "pve-autoscaler.releaseLabels" . | nindent 6 }}
  policyTypes: [Ingress{{ if .Values.networkPolicy.egress }}, Egress{{ end }}]
  {{- if or .Values.networkPolicy.metricsFrom (eq .Values.topology "separate") }}
  ingress:
    {{- with .Values.networkPolicy.metricsFrom }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - port: {{ include "pve-autoscaler.httpPort" $ }}
        - port: {{ include "pve-autoscaler.caPort" $ }}
    {{- end }}
    {{- if eq .Values.topology "separate" }}
    - from:
        - podSelector:
            matchLabels: {{- include "pve-autoscaler.selector" (list . "cluster-autoscaler") | nindent 14 }}
      ports:
        - port: {{ include "pve-autoscaler.grpcPort" . }}
    {{- end }}
  {{- end }}
  {{- with .Values.networkPolicy.egress }}
  egress:
    {{- toYaml . | nindent 4 }}
    {{- if eq $.Values.topology "separate" }}
    - to:
        - podSelector:
            matchLabels: {{- include "pve-autoscaler.selector" (list $ "provider") | nindent 14 }}
      ports:
        - port: {{ include "pve-autoscaler.grpcPort" $ }}
    {{- end }}
  {{- end }}
{{- end }}
