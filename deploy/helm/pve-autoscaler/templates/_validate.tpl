{{/* What values.schema.json cannot say in a readable way: values that contradict each other. */}}
{{- define "pve-autoscaler.validate" -}}
{{- $v := .Values -}}
{{- if not $v.clusterName -}}
  {{- fail "Set clusterName to the name of the Cluster API Cluster to scale." -}}
{{- end -}}
{{- if not $v.proxmox.existingSecret -}}
  {{- fail "Set proxmox.existingSecret to a Secret with the keys url, token and secret." -}}
{{- end -}}

{{- if eq $v.mode "selfManaged" -}}
  {{- if or $v.workloadKubeconfig.secretName (ne $v.workloadKubeconfig.key "value") -}}
    {{- fail "workloadKubeconfig is set, but mode selfManaged scales the cluster that it runs in: remove one of the two." -}}
  {{- end -}}
{{- else -}}
  {{- if and (ne (include "pve-autoscaler.clusterNamespace" .) .Release.Namespace) (not $v.workloadKubeconfig.secretName) -}}
    {{- fail (printf "A pod in namespace %s cannot mount the Secret %s-kubeconfig from namespace %s: install the release there, or name a copy in workloadKubeconfig.secretName." .Release.Namespace $v.clusterName $v.clusterNamespace) -}}
  {{- end -}}
  {{- if $v.rbac.clusterAutoscalerExtraRules -}}
    {{- fail "rbac.clusterAutoscalerExtraRules needs mode selfManaged: in mode management, cluster-autoscaler has the rights of the workload kubeconfig." -}}
  {{- end -}}
{{- end -}}
{{- if and (not $v.rbac.create) (or $v.rbac.globalIPPools $v.rbac.clusterAutoscalerExtraRules) -}}
  {{- fail "rbac.globalIPPools and rbac.clusterAutoscalerExtraRules need rbac.create." -}}
{{- end -}}

{{- if and $v.allNamespaces (not $v.sharedNamespace) -}}
  {{- fail "allNamespaces needs sharedNamespace: name one namespace, the same in every cluster's release." -}}
{{- end -}}

{{- $ownCertificates := or $v.tls.serverSecret $v.tls.clientSecret -}}
{{- if eq $v.topology "sidecar" -}}
  {{- if or $v.tls.certManager.enabled $ownCertificates -}}
    {{- fail "tls is set, but topology sidecar talks within its pod without it: set topology to separate, or remove tls." -}}
  {{- end -}}
{{- else if and $v.tls.certManager.enabled $ownCertificates -}}
  {{- fail "Certificates come from tls.certManager or from tls.serverSecret and tls.clientSecret, not from both." -}}
{{- else if not (or $v.tls.certManager.enabled (and $v.tls.serverSecret $v.tls.clientSecret)) -}}
  {{- fail "Topology separate needs certificates: set tls.certManager.enabled, or both tls.serverSecret and tls.clientSecret." -}}
{{- end -}}

{{- $ca := include "pve-autoscaler.caFlags" . | fromYaml -}}
{{- if and (get $ca "balancing-label") (get $ca "balancing-ignore-label") -}}
  {{- fail "cluster-autoscaler takes balancing-label or balancing-ignore-label, not both: set clusterAutoscaler.flags.balancing-ignore-label to null, and leave extraBalancingIgnoreLabels empty." -}}
{{- end -}}
{{- if and (gt (int $v.replicas) 1) (not (include "pve-autoscaler.leaderElection" .)) -}}
  {{- fail "With leader-elect off, every replica would scale the cluster: set replicas to 1, or turn it back on." -}}
{{- end -}}

{{- /* A flag wins over the file, so the file's value would be dropped in silence. */ -}}
{{- $inFile := dict -}}
{{- range $key, $_ := $v.config }}{{ $_ := set $inFile (lower $key) $key }}{{ end -}}
{{- range $key, $_ := $v.config.pve }}{{ $_ := set $inFile (print "pve" $key | lower) (print "pve." $key) }}{{ end -}}
{{- range $flag, $_ := include "pve-autoscaler.providerFlags" . | fromYaml -}}
  {{- with get $inFile (replace "-" "" $flag) -}}
    {{- fail (printf "config.%s would have no effect, because the provider is started with --%s: remove it from config." . $flag) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
