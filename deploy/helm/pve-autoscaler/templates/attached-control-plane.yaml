{{- /*
The kind of the stub that `pve-autoscaler attach` prints. One `kubectl apply` cannot bring a CRD and its object, so the CRD
is here. It outlasts the release, since without the stub Cluster API destroys workers undrained.
*/ -}}
{{- $name := "attachedcontrolplanes.controlplane.cluster.x-k8s.io" -}}
{{- if and (eq .Values.mode "selfManaged") (ne (toString .Values.attachCRD) "false") -}}
{{- $existing := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name -}}
{{- $owner := list (dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" $existing) (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $existing) -}}
{{- /* Helm would refuse one that another release has left. */ -}}
{{- if or (not $existing) (deepEqual $owner (list .Release.Namespace .Release.Name)) }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $name }}
  labels:
    {{- include "pve-autoscaler.labels" . | nindent 4 }}
    cluster.x-k8s.io/v1beta2: v1
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: controlplane.cluster.x-k8s.io
  scope: Namespaced
  names: {kind: AttachedControlPlane, plural: attachedcontrolplanes}
  versions:
    # With no status subresource, the stub's status comes from its manifest and survives a restore.
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
{{- end }}
{{- end }}
