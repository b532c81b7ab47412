{{- include "pve-autoscaler.validate" . -}}
{{- $fullname := include "pve-autoscaler.fullname" . -}}
{{- $separate := eq .Values.topology "separate" -}}
{{- $native := .Values.provider.nativeSidecar -}}
{{- if kindIs "string" $native -}}
  {{- $native = semverCompare ">=1.29.0-0" .Capabilities.KubeVersion.Version -}}
{{- end -}}
{{- $native = and $native (not $separate) -}}

{{- range $component := ternary (list "provider" "cluster-autoscaler") (list "provider") $separate }}
{{- $hasProvider := eq $component "provider" }}
{{- $hasCA := or (not $separate) (not $hasProvider) }}
{{- $name := ternary $fullname (include "pve-autoscaler.caName" $) $hasProvider }}
{{- $selector := include "pve-autoscaler.selector" (list $ $component) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "pve-autoscaler.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
spec:
  replicas: {{ $.Values.replicas }}
  {{- if and $hasCA (not (include "pve-autoscaler.leaderElection" $)) }}
  {{- /* The old pod is told to stop before the new one starts. Server-side apply cannot turn a Deployment into Recreate. */}}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (fromYaml $selector) $.Values.podLabels | toYaml | nindent 8 }}
      {{- $annotations := dict "kubectl.kubernetes.io/default-container" $component }}
      {{- if $hasProvider }}
        {{- $_ := set $annotations "checksum/config" (toYaml $.Values.config | sha256sum) }}
      {{- end }}
      {{- if $hasCA }}
        {{- $_ := set $annotations "checksum/cloud-config" (include "pve-autoscaler.cloudConfig" $ | sha256sum) }}
      {{- end }}
      {{- if eq $.Values.mode "selfManaged" }}
        {{- $_ := set $annotations "cluster-autoscaler.kubernetes.io/safe-to-evict" "false" }}
      {{- end }}
      annotations: {{- mergeOverwrite $annotations $.Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: {{ or $hasProvider (eq $.Values.mode "selfManaged") }}
      {{- /* A Service named like this chart would otherwise put PVE_AUTOSCALER_* into the environment. */}}
      enableServiceLinks: false
      securityContext: {{- toYaml $.Values.podSecurityContext | nindent 8 }}
      {{- with $.Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- include "pve-autoscaler.scheduling" (list $ $component) | trim | nindent 6 }}
      {{- if $native }}
      initContainers:
        - {{ include "pve-autoscaler.providerContainer" $ | indent 10 | trim }}
          restartPolicy: Always
      {{- end }}
      containers:
        {{- if and $hasProvider (not $native) }}
        - {{ include "pve-autoscaler.providerContainer" $ | indent 10 | trim }}
        {{- end }}
        {{- if $hasCA }}
        - {{ include "pve-autoscaler.caContainer" $ | indent 10 | trim }}
        {{- end }}
      volumes:
        {{- if $hasProvider }}
        - name: config
          configMap:
            name: {{ $fullname }}
            items: [{key: config.yaml, path: config.yaml}]
        - name: proxmox
          secret:
            secretName: {{ $.Values.proxmox.existingSecret | quote }}
        {{- end }}
        {{- if $hasCA }}
        - name: cloud-config
          configMap:
            name: {{ $fullname }}
            items: [{key: cloud-config.yaml, path: cloud-config.yaml}]
        {{- end }}
        {{- if eq $.Values.mode "management" }}
        - name: workload
          secret:
            secretName: {{ $.Values.workloadKubeconfig.secretName | default (printf "%s-kubeconfig" $.Values.clusterName) | quote }}
            items: [{key: {{ quote $.Values.workloadKubeconfig.key }}, path: kubeconfig}]
        {{- end }}
        {{- if $separate }}
        - name: tls
          secret:
            secretName: {{ include (ternary "pve-autoscaler.serverSecret" "pve-autoscaler.clientSecret" $hasProvider) $ | quote }}
        {{- end }}
{{- if gt (int $.Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "pve-autoscaler.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- end }}
{{- end }}
