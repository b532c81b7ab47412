{{- if eq .Values.topology "separate" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "pve-autoscaler.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pve-autoscaler.labels" . | nindent 4 }}
spec:
  selector: {{- include "pve-autoscaler.selector" (list . "provider") | nindent 4 }}
  ports:
    - name: grpc
      port: {{ include "pve-autoscaler.grpcPort" . }}
      targetPort: grpc
      {{- /* Keeps a service mesh from reading the port's name as plain gRPC. */}}
      appProtocol: tls
{{- end }}
