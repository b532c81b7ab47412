{{- /* The provider obeys any client that its CA signed, so the CA is this release's own. */ -}}
{{- if .Values.tls.certManager.enabled }}
{{- $fullname := include "pve-autoscaler.fullname" . }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $fullname }}-self-signed
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pve-autoscaler.labels" . | nindent 4 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $fullname }}-root
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pve-autoscaler.labels" . | nindent 4 }}
spec:
  isCA: true
  commonName: {{ $fullname }}-root
  secretName: {{ $fullname }}-root-tls
  duration: 87600h
  # The key outlives a renewal, so certificates from before and after it trust each other.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: {{ $fullname }}-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $fullname }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pve-autoscaler.labels" . | nindent 4 }}
spec:
  ca:
    secretName: {{ $fullname }}-root-tls
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $fullname }}-server
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pve-autoscaler.labels" . | nindent 4 }}
spec:
  commonName: {{ $fullname }}
  dnsNames: [{{ include "pve-autoscaler.serviceHost" . }}]
  secretName: {{ include "pve-autoscaler.serverSecret" . }}
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {kind: Issuer, name: {{ $fullname }}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $fullname }}-client
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pve-autoscaler.labels" . | nindent 4 }}
spec:
  commonName: cluster-autoscaler
  secretName: {{ include "pve-autoscaler.clientSecret" . }}
  # cluster-autoscaler reads this only when it starts, so it always starts with a year or more left.
  duration: 17520h
  renewBefore: 8760h
  usages: [digital signature, client auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {kind: Issuer, name: {{ $fullname }}}
{{- end }}
