{{- $name := include "tideload.name" . }}
{{- $scheme := include "tideload.scheme" . }}
{{- $tlsKeys := ternary (list "tls.crt" "tls.key" .Values.tls.caKey | compact | uniq) list .Values.tls.enabled }}
{{- $it := dict "root" . "role" "scheduler" "own" .Values.scheduler "name" $name "tlsKeys" $tlsKeys -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tideload.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  selector:
    matchLabels: {{- include "tideload.selector" $it | nindent 6 }}
  template:
    {{- include "tideload.pod" $it | nindent 4 }}
      terminationGracePeriodSeconds: 30
      containers:
        - {{ include "tideload.container" $it | indent 10 | trim }}
            - { name: TIDELOAD_LISTEN, value: "0.0.0.0:7433" }
            - { name: TIDELOAD_DATABASE_URL, valueFrom: { secretKeyRef: {{ toJson .Values.secrets.databaseUrl }} } }
            - { name: TIDELOAD_TOKEN, valueFrom: { secretKeyRef: {{ toJson .Values.secrets.adminToken }} } }
            {{- if $tlsKeys }}
            - { name: TIDELOAD_TLS_CERT, value: /etc/tideload/tls/tls.crt }
            - { name: TIDELOAD_TLS_KEY, value: /etc/tideload/tls/tls.key }
            {{- end }}
          ports:
            - { name: api, containerPort: 7433 }
          startupProbe:
            httpGet: { path: /healthz, port: api, scheme: {{ upper $scheme }} }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: api, scheme: {{ upper $scheme }} }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: api, scheme: {{ upper $scheme }} }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # It serves until the Service has stopped sending it connections.
            preStop: { exec: { command: [sleep, "5"] } }
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tideload.metadata" $it | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tideload.selector" $it | nindent 4 }}
  ports:
    - { name: api, port: {{ .Values.service.port }}, targetPort: api }
{{- include "tideload.budget" $it }}
