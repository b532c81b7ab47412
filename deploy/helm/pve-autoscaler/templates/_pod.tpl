{{- define "pve-autoscaler.providerContainer" -}}
name: provider
image: {{ printf "%s:%s" .Values.provider.image.repository (.Values.provider.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.provider.image.pullPolicy }}
args:
  - serve
  {{- include "pve-autoscaler.args" (include "pve-autoscaler.providerFlags" . | fromYaml) | trim | nindent 2 }}
env: {{- include "pve-autoscaler.providerEnv" . | nindent 2 }}
ports:
  - name: http
    containerPort: {{ include "pve-autoscaler.httpPort" . }}
  {{- if eq .Values.topology "separate" }}
  - name: grpc
    containerPort: {{ include "pve-autoscaler.grpcPort" . }}
  {{- end }}
startupProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 150
readinessProbe:
  httpGet: {path: /readyz, port: http}
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: http}
  timeoutSeconds: 5
resources: {{- include "pve-autoscaler.resources" .Values.provider.resources | nindent 2 }}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: config, mountPath: /etc/pve-autoscaler/config, readOnly: true}
  - {name: proxmox, mountPath: /etc/pve-autoscaler/proxmox, readOnly: true}
  {{- include "pve-autoscaler.commonMounts" . }}
{{- end -}}

{{/* `--reuse-values` hands a null on as it is, and the API server would read a null quantity as 0. */}}
{{- define "pve-autoscaler.resources" -}}
{{- $resources := deepCopy (. | default dict) -}}
{{- range $_, $quantities := pick $resources "requests" "limits" -}}
  {{- range $name, $quantity := $quantities -}}
    {{- if kindIs "invalid" $quantity }}{{ $_ := unset $quantities $name }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end -}}

{{/* The flags again, so that `kubectl exec ... -- pve-autoscaler doctor` needs none. */}}
{{- define "pve-autoscaler.providerEnv" -}}
{{- $env := .Values.provider.env | default list -}}
{{- $taken := dict -}}
{{- range $env }}{{ $_ := set $taken .name true }}{{ end -}}
{{- $flags := include "pve-autoscaler.providerFlags" . | fromYaml -}}
{{- range $flag, $value := omit $flags "grpc-listen" "http-listen" "tls-cert" "tls-key" "tls-client-ca" "dry-run" -}}
  {{- $name := print "PVE_AUTOSCALER_" (replace "-" "_" $flag | upper) -}}
  {{- $text := kindIs "slice" $value | ternary (join "," $value) (kindIs "string" $value | ternary $value (toJson $value)) -}}
  {{- if not (hasKey $taken $name) }}{{ $env = append $env (dict "name" $name "value" $text) }}{{ end -}}
{{- end -}}
{{- toYaml $env -}}
{{- end -}}

{{- define "pve-autoscaler.caContainer" -}}
name: cluster-autoscaler
image: {{ printf "%s:%s" .Values.clusterAutoscaler.image.repository .Values.clusterAutoscaler.version | quote }}
imagePullPolicy: {{ .Values.clusterAutoscaler.image.pullPolicy }}
{{- /* The image has no entrypoint. */}}
command: [/cluster-autoscaler]
args:
  {{- include "pve-autoscaler.args" (include "pve-autoscaler.caFlags" . | fromYaml) | trim | nindent 2 }}
{{- with .Values.clusterAutoscaler.env }}
env: {{- toYaml . | nindent 2 }}
{{- end }}
ports:
  - name: ca-http
    containerPort: {{ include "pve-autoscaler.caPort" . }}
readinessProbe:
  httpGet: {path: /health-check, port: ca-http}
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /health-check, port: ca-http}
  initialDelaySeconds: 10
  timeoutSeconds: 5
resources: {{- include "pve-autoscaler.resources" .Values.clusterAutoscaler.resources | nindent 2 }}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: cloud-config, mountPath: /etc/pve-autoscaler/cloud-config, readOnly: true}
  {{- include "pve-autoscaler.commonMounts" . }}
{{- end -}}

{{- define "pve-autoscaler.commonMounts" -}}
  {{- if eq .Values.mode "management" }}
  - {name: workload, mountPath: /etc/pve-autoscaler/workload, readOnly: true}
  {{- end }}
  {{- if eq .Values.topology "separate" }}
  - {name: tls, mountPath: /etc/pve-autoscaler/tls, readOnly: true}
  {{- end }}
{{- end -}}

{{/*
The terms and tolerations that put a pod on the control plane, whatever the distribution calls it. Where Helm can see the
Nodes, it also tolerates their own taints, and makes do with any Node outside a pool if none has a role.
*/}}
{{- define "pve-autoscaler.controlPlane" -}}
{{- $roles := list "node-role.kubernetes.io/control-plane" "node-role.kubernetes.io/master" "node-role.kubernetes.io/controlplane" "node.kubernetes.io/microk8s-controlplane" -}}
{{- $taints := concat (initial $roles) (list "node-role.kubernetes.io/etcd" "CriticalAddonsOnly") -}}
{{- /* The API server warns of the old names, so they are used only where a Node has them. */ -}}
{{- $inUse := list (first $roles) -}}
{{- $nodes := list -}}
{{- if .Values.rbac.create }}{{ $nodes = (lookup "v1" "Node" "" "").items }}{{ end -}}
{{- $hasControlPlane := false -}}
{{- range $node := $nodes -}}
  {{- range $roles -}}
    {{- if hasKey ($node.metadata.labels | default dict) . -}}
      {{- $hasControlPlane = true -}}
      {{- if not (hasKey $node.metadata.labels (first $roles)) }}{{ $inUse = append $inUse . }}{{ end -}}
      {{- range ($node.spec).taints -}}
        {{- /* These say that a Node is unwell or cordoned just now. */ -}}
        {{- if not (regexMatch "^node\\.(cloudprovider\\.)?kubernetes\\.io/" .key) }}{{ $taints = append $taints .key }}{{ end -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- $terms := list -}}
{{- range $inUse | uniq -}}
  {{- $terms = append $terms (dict "matchExpressions" (list (dict "key" . "operator" "Exists"))) -}}
{{- end -}}
{{- if and $nodes (not $hasControlPlane) -}}
  {{- $terms = append $terms (dict "matchExpressions" (list (dict "key" "node.cluster.x-k8s.io/pool" "operator" "DoesNotExist"))) -}}
{{- end -}}

{{- $tolerations := list -}}
{{- range $taints | uniq | sortAlpha }}{{ $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}{{ end -}}
{{- toYaml (dict "terms" $terms "tolerations" $tolerations) -}}
{{- end -}}

{{/* Takes (list root component). */}}
{{- define "pve-autoscaler.scheduling" -}}
{{- $values := (first .).Values -}}
{{- $affinity := deepCopy $values.affinity -}}
{{- $tolerations := $values.tolerations -}}
{{- if and (eq $values.mode "selfManaged") (not $values.nodeSelector) (not $affinity.nodeAffinity) -}}
  {{- $home := include "pve-autoscaler.controlPlane" (first .) | fromYaml -}}
  {{- $_ := set $affinity "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $home.terms)) -}}
  {{- $tolerations = concat $tolerations $home.tolerations -}}
{{- end -}}
{{- if and (gt (int $values.replicas) 1) (not $affinity.podAntiAffinity) -}}
  {{- $peers := dict "matchLabels" (include "pve-autoscaler.selector" . | fromYaml) -}}
  {{- $term := dict "weight" 100 "podAffinityTerm" (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $peers) -}}
  {{- $_ := set $affinity "podAntiAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" (list $term)) -}}
{{- end -}}
{{- range $field, $value := dict "affinity" $affinity "tolerations" $tolerations "nodeSelector" $values.nodeSelector "priorityClassName" $values.priorityClassName -}}
{{- if $value }}
{{ toYaml (dict $field $value) }}
{{- end -}}
{{- end -}}
{{- end -}}
