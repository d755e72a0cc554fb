{{- define "tideload.name" -}}
{{ ternary .Release.Name (printf "%s-tideload" .Release.Name) (contains "tideload" .Release.Name) }}
{{- end }}

{{- define "tideload.host" -}}
{{ include "tideload.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "tideload.scheme" -}}
{{ ternary "https" "http" .Values.tls.enabled }}
{{- end }}

{{/* This and those below take `root`, `role`, the role's values as `own`, and for a worker `pool`. */}}
{{- define "tideload.selector" -}}
app.kubernetes.io/name: tideload
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .role }}
{{- with .pool }}
tideload/pool: {{ quote . }}
{{- end }}
{{- end }}

{{- define "tideload.metadata" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "tideload.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{/* A pod's template, up to the containers. */}}
{{- define "tideload.pod" -}}
metadata:
  labels:
    {{- include "tideload.selector" . | nindent 4 }}
    {{- with .own.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with .own.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  {{- /* A Service named tideload-… would set variables that look like Tideload's settings. */}}
  enableServiceLinks: false
  securityContext: {{- toYaml .root.Values.podSecurityContext | nindent 4 }}
  {{- with .root.Values.image.pullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $key, $value := pick .own "serviceAccountName" "nodeSelector" "tolerations" "affinity" }}
  {{- if $value }}
  {{ $key }}: {{- toYaml $value | nindent 4 }}
  {{- end }}
  {{- end }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "tideload.selector" . | nindent 10 }}
  volumes:
    - name: scratch
      {{- /* Values are merged, so another kind of volume arrives beside the default's emptyDir. */}}
      {{- toYaml (omit .own.scratch "emptyDir" | default .own.scratch) | nindent 6 }}
    {{- with .tlsKeys }}
    - name: tls
      secret:
        secretName: {{ $.root.Values.tls.secretName | quote }}
        defaultMode: 288 # 0440
        items:
          {{- range . }}
          - { key: {{ quote . }}, path: {{ quote . }} }
          {{- end }}
    {{- end }}
    {{- with .own.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{/* A container, ending in the variables that both roles have. */}}
{{- define "tideload.container" -}}
{{- $values := .root.Values -}}
name: {{ .role }}
image: "{{ required "set image.repository to where you have pushed the image" $values.image.repository }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
imagePullPolicy: {{ $values.image.pullPolicy }}
args: [{{ .role }}]
securityContext: {{- toYaml $values.securityContext | nindent 2 }}
resources: {{- toYaml .own.resources | nindent 2 }}
volumeMounts:
  - { name: scratch, mountPath: /tmp }
  {{- if .tlsKeys }}
  - { name: tls, mountPath: /etc/tideload/tls, readOnly: true }
  {{- end }}
  {{- with .own.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- with .own.envFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
env:
  - { name: TIDELOAD_AMQP_URL, valueFrom: { secretKeyRef: {{ toJson $values.secrets.amqpUrl }} } }
  - { name: TIDELOAD_LOG_FORMAT, value: {{ quote $values.logFormat }} }
  {{- if not $values.tls.enabled }}
  - { name: TIDELOAD_PLAINTEXT, value: "true" }
  {{- end }}
  {{- with $values.otlpEndpoint }}
  - { name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }} }
  {{- end }}
  {{- with .own.env }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "tideload.budget" -}}
{{- if .own.maxUnavailable }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tideload.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .own.maxUnavailable }}
  selector:
    matchLabels: {{- include "tideload.selector" . | nindent 6 }}
{{- end }}
{{- end }}
