{{/* Short enough to leave room for the longest suffix, "-cluster-autoscaler". */}}
{{- define "pve-autoscaler.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 44 | trimSuffix "-" -}}
{{- end -}}

{{/* For cluster-scoped objects, which releases in different namespaces must not share. */}}
{{- define "pve-autoscaler.globalName" -}}
{{ include "pve-autoscaler.fullname" . }}:{{ .Release.Namespace }}
{{- end -}}

{{/* The Deployment and ServiceAccount that cluster-autoscaler runs under. */}}
{{- define "pve-autoscaler.caName" -}}
{{ include "pve-autoscaler.fullname" . }}{{ if eq .Values.topology "separate" }}-cluster-autoscaler{{ end }}
{{- end -}}

{{- define "pve-autoscaler.clusterNamespace" -}}
{{ .Values.clusterNamespace | default .Release.Namespace }}
{{- end -}}

{{- define "pve-autoscaler.serviceHost" -}}
{{ include "pve-autoscaler.fullname" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "pve-autoscaler.serverSecret" -}}
{{ .Values.tls.serverSecret | default (printf "%s-server-tls" (include "pve-autoscaler.fullname" .)) }}
{{- end -}}

{{- define "pve-autoscaler.clientSecret" -}}
{{ .Values.tls.clientSecret | default (printf "%s-client-tls" (include "pve-autoscaler.fullname" .)) }}
{{- end -}}

{{- define "pve-autoscaler.releaseLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "pve-autoscaler.labels" -}}
{{ include "pve-autoscaler.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* Takes (list root component). The pod with the provider in it is "provider" in both topologies. */}}
{{- define "pve-autoscaler.selector" -}}
{{ include "pve-autoscaler.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* The provider's flags, as a YAML map. */}}
{{- define "pve-autoscaler.providerFlags" -}}
{{- $flags := dict
  "cluster-name" .Values.clusterName
  "namespace" (include "pve-autoscaler.clusterNamespace" .)
  "config" "/etc/pve-autoscaler/config/config.yaml"
  "pve-credentials-dir" "/etc/pve-autoscaler/proxmox"
  "grpc-listen" "unix-abstract:pve-autoscaler"
  "http-listen" "0.0.0.0:8087" -}}
{{- if eq .Values.mode "management" -}}
  {{- $_ := set $flags "workload-kubeconfig" "/etc/pve-autoscaler/workload/kubeconfig" -}}
{{- end -}}
{{- if eq .Values.topology "separate" -}}
  {{- $_ := set $flags "grpc-listen" "0.0.0.0:8086" -}}
  {{- $_ = set $flags "tls-cert" "/etc/pve-autoscaler/tls/tls.crt" -}}
  {{- $_ = set $flags "tls-key" "/etc/pve-autoscaler/tls/tls.key" -}}
  {{- $_ = set $flags "tls-client-ca" "/etc/pve-autoscaler/tls/ca.crt" -}}
{{- end -}}
{{- $_ := set $flags "autoscaler-status" (include "pve-autoscaler.caStatus" .) -}}
{{- /* Whoever sets cluster-autoscaler's brake does not want a stricter one from the provider. */ -}}
{{- range $name, $value := pick .Values.clusterAutoscaler.flags "ok-total-unready-count" "max-total-unready-percentage" -}}
  {{- if not (kindIs "invalid" $value) }}{{ $_ := set $flags $name $value }}{{ end -}}
{{- end -}}
{{- with .Values.sharedNamespace -}}
  {{- $_ := set $flags "shared-namespace" . -}}
{{- end -}}
{{- if .Values.allNamespaces -}}
  {{- $_ := set $flags "all-namespaces" true -}}
{{- end -}}
{{- if .Values.dryRun -}}
  {{- $_ := set $flags "dry-run" true -}}
{{- end -}}
{{- range $name, $value := .Values.provider.flags -}}
  {{- if not (kindIs "invalid" $value) }}{{ $_ := set $flags $name $value }}{{ end -}}
{{- end -}}
{{- toYaml $flags -}}
{{- end -}}

{{/*
cluster-autoscaler's flags, as a YAML map. The namespace follows the rule of the upstream
chart, so that an autoscaler installed from there competes for the same lease.
Its brake for unready Nodes is off, as the provider has one that can tell a dead host from a network fault.
*/}}
{{- define "pve-autoscaler.caFlags" -}}
{{- $flags := dict
  "cloud-provider" "externalgrpc"
  "cloud-config" "/etc/pve-autoscaler/cloud-config/cloud-config.yaml"
  "address" ":8085"
  "max-total-unready-percentage" 100
  "namespace" .Release.Namespace -}}
{{- if eq .Values.mode "management" -}}
  {{- $_ := set $flags "kubeconfig" "/etc/pve-autoscaler/workload/kubeconfig" -}}
  {{- $_ = set $flags "namespace" "kube-system" -}}
{{- end -}}
{{- range $name, $value := .Values.clusterAutoscaler.flags -}}
  {{- if not (kindIs "invalid" $value) }}{{ $_ := set $flags $name $value }}{{ end -}}
{{- end -}}
{{- /* Before 1.29 that flag has only its old name. */ -}}
{{- if and (semverCompare "<1.29.0-0" .Values.clusterAutoscaler.version) (hasKey $flags "startup-taint") -}}
  {{- $taints := list -}}
  {{- range $_, $value := pick $flags "ignore-taint" "startup-taint" -}}
    {{- $taints = concat $taints (ternary $value (list $value) (kindIs "slice" $value)) -}}
  {{- end -}}
  {{- $flags = set (omit $flags "startup-taint") "ignore-taint" $taints -}}
{{- end -}}
{{- with .Values.clusterAutoscaler.extraBalancingIgnoreLabels -}}
  {{- $labels := get $flags "balancing-ignore-label" | default list -}}
  {{- $_ := set $flags "balancing-ignore-label" (concat (ternary $labels (list $labels) (kindIs "slice" $labels)) .) -}}
{{- end -}}
{{- toYaml $flags -}}
{{- end -}}

{{/* cluster-autoscaler's status ConfigMap, as namespace/name. */}}
{{- define "pve-autoscaler.caStatus" -}}
{{- $flags := include "pve-autoscaler.caFlags" . | fromYaml -}}
{{ get $flags "namespace" }}/{{ get $flags "status-config-map-name" | default "cluster-autoscaler-status" }}
{{- end -}}

{{/* Turns a map of flags into list items. toJson keeps a large number out of exponent form. */}}
{{- define "pve-autoscaler.args" -}}
{{- range $name, $value := . -}}
{{- range ternary $value (list $value) (kindIs "slice" $value) }}
- {{ printf "--%s=%s" $name (ternary . (toJson .) (kindIs "string" .)) | quote }}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Ports are read back from the flags, so that probes and policies follow an override. */}}
{{- define "pve-autoscaler.grpcPort" -}}
{{ get (include "pve-autoscaler.providerFlags" . | fromYaml) "grpc-listen" | regexFind "[0-9]+$" }}
{{- end -}}

{{- define "pve-autoscaler.httpPort" -}}
{{ get (include "pve-autoscaler.providerFlags" . | fromYaml) "http-listen" | regexFind "[0-9]+$" }}
{{- end -}}

{{- define "pve-autoscaler.caPort" -}}
{{ get (include "pve-autoscaler.caFlags" . | fromYaml) "address" | regexFind "[0-9]+$" }}
{{- end -}}

{{/* Not empty unless leader election has been turned off. */}}
{{- define "pve-autoscaler.leaderElection" -}}
{{ if ne (get .Values.clusterAutoscaler.flags "leader-elect" | toString) "false" }}true{{ end }}
{{- end -}}

{{- define "pve-autoscaler.cloudConfig" -}}
{{- $listen := get (include "pve-autoscaler.providerFlags" . | fromYaml) "grpc-listen" -}}
{{- if eq .Values.topology "separate" -}}
address: {{ include "pve-autoscaler.serviceHost" . }}:{{ include "pve-autoscaler.grpcPort" . }}
cert: /etc/pve-autoscaler/tls/tls.crt
key: /etc/pve-autoscaler/tls/tls.key
cacert: /etc/pve-autoscaler/tls/ca.crt
{{- else if hasPrefix "unix-abstract:" $listen -}}
address: {{ $listen }}
{{- else -}}
address: 127.0.0.1:{{ include "pve-autoscaler.grpcPort" . }}
{{- end -}}
{{- with .Values.clusterAutoscaler.grpcTimeout }}
grpc_timeout: {{ . }}
{{- end -}}
{{- end -}}
