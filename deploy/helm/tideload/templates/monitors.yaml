{{- if .Values.monitoring.enabled }}
{{- $scheduler := dict "root" . "role" "scheduler" "name" (include "tideload.name" .) }}
{{- $worker := dict "root" . "role" "worker" "name" (printf "%s-worker" (include "tideload.name" .)) -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "tideload.metadata" $scheduler | nindent 2 }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "tideload.selector" $scheduler | nindent 6 }}
  endpoints:
    - port: api
      interval: {{ .Values.monitoring.interval }}
      scheme: {{ include "tideload.scheme" . }}
      authorization:
        credentials: {{ toJson .Values.monitoring.viewerToken }}
      {{- if .Values.tls.enabled }}
      tlsConfig:
        serverName: {{ include "tideload.host" . }}
        {{- with .Values.tls.caKey }}
        ca:
          secret: { name: {{ quote $.Values.tls.secretName }}, key: {{ quote . }} }
        {{- end }}
      {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "tideload.metadata" $worker | nindent 2 }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "tideload.selector" $worker | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      relabelings:
        - { sourceLabels: [__meta_kubernetes_pod_label_tideload_pool], targetLabel: pool }
{{- end }}
