{{- range $pool, $overrides := .Values.pools }}
{{- if not (kindIs "invalid" $overrides) }}
{{- if not (regexMatch "^[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$" $pool) }}
{{- fail (printf "the pool %q needs a name that can be a label's value" $pool) }}
{{- end }}
{{- $own := mergeOverwrite (deepCopy $.Values.worker) $overrides }}
{{- $name := printf "%s-worker-%s" (include "tideload.name" $) (regexReplaceAll "[_.]" (lower $pool) "-") }}
{{- $tlsKeys := ternary (compact (list $.Values.tls.caKey)) list $.Values.tls.enabled }}
{{- $it := dict "root" $ "role" "worker" "pool" $pool "own" $own "name" $name "tlsKeys" $tlsKeys }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tideload.metadata" $it | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "tideload.selector" $it | nindent 6 }}
  template:
    {{- include "tideload.pod" $it | nindent 4 }}
      terminationGracePeriodSeconds: {{ add $own.drainSeconds 20 }}
      containers:
        - {{ include "tideload.container" $it | indent 10 | trim }}
            - { name: TIDELOAD_SERVER, value: "{{ include "tideload.scheme" $ }}://{{ include "tideload.host" $ }}:{{ $.Values.service.port }}" }
            - { name: TIDELOAD_TOKEN, valueFrom: { secretKeyRef: {{ toJson $.Values.secrets.workerToken }} } }
            - { name: TIDELOAD_POOL, value: {{ quote $pool }} }
            - { name: TIDELOAD_SLOTS, value: {{ quote $own.slots }} }
            - { name: TIDELOAD_DRAIN, value: "{{ int $own.drainSeconds }}s" }
            - { name: TIDELOAD_METRICS_LISTEN, value: "0.0.0.0:7435" }
            {{- range $tlsKeys }}
            - { name: TIDELOAD_TLS_CA, value: "/etc/tideload/tls/{{ . }}" }
            {{- end }}
          ports:
            - { name: metrics, containerPort: 7435 }
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
{{- include "tideload.budget" $it }}
{{- with $own.autoscaling }}
{{- if .enabled }}
{{- $url := .amqpUrl | default $.Values.secrets.amqpUrl }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: {{- include "tideload.metadata" $it | nindent 2 }}
spec:
  secretTargetRef:
    - { parameter: host, name: {{ quote $url.name }}, key: {{ quote $url.key }} }
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "tideload.metadata" $it | nindent 2 }}
spec:
  scaleTargetRef: { name: {{ $name }} }
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  {{- if not .minReplicas }}
  cooldownPeriod: {{ .scaleDownSeconds }}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ min .scaleDownSeconds 3600 }}
          policies:
            - { type: Pods, value: 1, periodSeconds: 60 }
  triggers:
    - type: rabbitmq
      authenticationRef: { name: {{ $name }} }
      metadata:
        protocol: amqp
        queueName: "tideload.{{ $pool }}"
        mode: QueueLength
        value: {{ quote .queueLength }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
